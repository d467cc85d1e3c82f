"""Classify Fashion-MNIST from a few labels, after a Boltzmann machine has seen all the images."""

import fashion_mnist
import numpy as np

import layerwise

MACHINE = [784, (1000, "logistic"), 10]


def some_of(data, count, seed):
    """Return so many rows, the same number of each class."""
    (x, y), random = data, np.random.default_rng(seed)
    rows = [random.permutation(np.flatnonzero(y == label))[: count // 10] for label in range(10)]
    return x[np.concatenate(rows)], y[np.concatenate(rows)]


def pretrained(images, valid, seed, epochs=8):
    net = layerwise.Classifier(MACHINE, rng=seed)
    return net.pretrain(images, valid, "rbm", lr=6e-3, schedule="cosine", epochs=epochs)


def finetuned(net, few, **options):
    """With so few labels, none is held out: the run has a fixed length."""
    updates = 200 if len(few[1]) <= 100 else 500
    shared = {"batch_size": 50, "epochs": 1, "train_batches": updates, "schedule": "cosine"}
    return net.finetune(few, algo="adam", keep_best=False, **shared | options)


def main():
    parser = fashion_mnist.parser(__doc__)
    parser.add_argument("--labels", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=8, help="of pretraining")
    args = parser.parse_args()
    train, valid, test = fashion_mnist.load(args.folder)
    few = some_of(train, args.labels, seed=0)

    alone = finetuned(layerwise.Classifier([784, 1000, 10]), few, lr=1e-3, label_smoothing=0.1)
    net = finetuned(pretrained(train[0], valid[0], 0, args.epochs), few, lr=1e-2, trainable=["out"])

    print(f"Accuracy on {len(test[1]):,} test images, from {len(few[1]):,} labels")
    print(f"a relu net alone   {alone.score(*test):.1%}")
    print(f"after pretraining  {net.score(*test):.1%}")


if __name__ == "__main__":
    main()
