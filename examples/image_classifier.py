"""Classify Fashion-MNIST with a small convolutional net, grown a layer at a time."""

import fashion_mnist

import layerwise


def convolution(size, stride):
    return {
        "form": "conv2",
        "size": size,
        "filter_size": 3,
        "stride": stride,
        "border_mode": "same",
    }


def main():
    parser = fashion_mnist.parser(__doc__)
    parser.add_argument("--epochs", type=int, default=4, help="of finetuning")
    parser.add_argument("--stage-batches", type=int, default=100, help="in each stage")
    args = parser.parse_args()
    train, valid, test = ((x.reshape(-1, 28, 28), y) for x, y in fashion_mnist.load(args.folder))

    layers = [(28, 28, 1), convolution(16, 1), convolution(32, 2), convolution(32, 2), "flat"]
    net = layerwise.Classifier([*layers, 128, 10], standardize=True)
    shared = {"batch_size": 128, "learning_rate": 2e-3, "dropout": {"hid[45]": 0.2}}
    net.pretrain(
        train, valid, subalgo="adamw", epochs=1, train_batches=args.stage_batches, **shared
    )
    net.finetune(train, valid, "adamw", epochs=args.epochs, schedule="cosine", **shared)

    for row in net.history:
        print(f"{row['algo']:10} up to {row['layer']:5} validation {row['valid']['acc']:.1%}")
    print(f"Accuracy on {len(test[0]):,} test images: {net.score(*test):.1%}")


if __name__ == "__main__":
    main()
