"""Draws the manual's pictures into docs/pictures: python -m benchmarks.pictures"""

from pathlib import Path

import layerwise
from examples import fashion_mnist
from layerwise import plots
from tests import simulated_card

from .contenders import MOMENTUM, REFERENCE

FOLDER = Path(__file__).parents[1] / "docs/pictures"


def main():
    train, valid, _ = fashion_mnist.load(fashion_mnist.parser(__doc__).parse_args().folder)
    shared = {"batch_size": 256, "learning_rate": 1e-3, "epochs": 5}
    net = layerwise.Classifier([784, 128, 128, 128, 10], device="cpu")
    net.pretrain(train, valid, subalgo="adam", **shared)
    net.finetune(train, valid, "adam", schedule="cosine", **shared)
    plots.history(net).savefig(FOLDER / "history.png", dpi=90)

    coder = layerwise.Autoencoder([784, 256, ("tied", "logistic")], device="cpu")
    coder.finetune(
        train[0], valid[0], "adam", input_dropout=0.5, **shared | {"learning_rate": 3e-3}
    )
    plots.filters(coder).savefig(FOLDER / "filters.png", dpi=80)

    simulated_card.install(4 * 2**30)
    wide = layerwise.Regressor(REFERENCE, device="card", memory_budget="1.5GiB")
    plots.plan(wide.plan("layerwise", momentum=MOMENTUM)).savefig(FOLDER / "plan.png", dpi=90)


if __name__ == "__main__":
    main()
