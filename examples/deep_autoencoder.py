"""Squeeze Fashion-MNIST into 30 numbers an image, with a deep tied autoencoder and with PCA."""

import fashion_mnist
import numpy as np

import layerwise

CODE = 30


def pca_error(train, test):
    mean = train.mean(axis=0)
    components = np.linalg.eigh(np.cov(train, rowvar=False))[1][:, -CODE:]
    return np.mean((mean + (test - mean) @ components @ components.T - test) ** 2)


def main():
    parser = fashion_mnist.parser(__doc__)
    parser.add_argument("--epochs", type=int, default=8, help="of finetuning")
    args = parser.parse_args()
    (train, _), (valid, _), (test, _) = fashion_mnist.load(args.folder)

    encoder = [784, 512, 256, (CODE, "linear")]
    net = layerwise.Autoencoder([*encoder, "tied", "tied", ("tied", "logistic")])
    shared = {"batch_size": 128, "learning_rate": 1e-3}
    # Each stage learns to undo the dropout of a fifth of the pixels.
    net.pretrain(train, valid, "pretrain", subalgo="adam", epochs=1, input_dropout=0.2, **shared)
    net.finetune(train, valid, "adam", epochs=args.epochs, schedule="cosine", **shared)

    restored = net.decode(net.encode(test))
    print(f"Mean squared error on {len(test):,} test images, from codes of {CODE} numbers")
    print(f"PCA          {pca_error(train, test):.5f}")
    print(f"autoencoder  {np.mean((restored - test) ** 2):.5f}")


if __name__ == "__main__":
    main()
