"""What each algorithm reaches on Fashion-MNIST: python -m benchmarks.quality

The net has three hidden layers of 1024. With --recipe, one long run as Nøkland and Eidnes
(2019) made it takes the place of the comparison; stop it at any time, and it resumes.
"""

import time
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

import layerwise
from examples import fashion_mnist
from tests import simulated_card

from .contenders import hardware
from .peak_memory import in_new_process, resident_bytes

WIDTH, LAYERS = 1024, 3
MEAN, SPREAD = 0.286, 0.353
ADAM = {"subalgo": "adam", "betas": (0.9, 0.999), "patience": None, "keep_best": False}
LEARNING_RATES = 1e-3, 3e-3
# With the number of stages, among which the epochs are divided.
METHODS = {
    "end to end": ({"algo": "adam"}, 1),
    "layerwise": ({"algo": "layerwise"}, LAYERS),
    "frozen": ({"algo": "layerwise", "freeze": True}, LAYERS),
    "local": ({"algo": "local"}, 1),
}
RECIPES = {"backprop": {"algo": "adam"}, "local": {"algo": "local"}}
RECIPES["similarity"] = {"algo": "local", "similarity": 0.99}


def new_net(device, activation=nn.ReLU):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(inputs, WIDTH), nn.BatchNorm1d(WIDTH), activation())
        for inputs in [784, *[WIDTH] * (LAYERS - 1)]
    ]
    return layerwise.Classifier([784, *blocks, 10], device=device)


def centred(splits):
    return [((x - np.float32(MEAN)) / np.float32(SPREAD), y) for x, y in splits]


def trained(method, train, valid, epochs, device="cpu", **options):
    warnings.simplefilter("ignore", layerwise.TrainingWarning)
    own, stages = METHODS[method]
    options |= {"epochs": epochs // stages, "validate_every": epochs, "schedule": "cosine"}
    options |= {"batch_size": 256, "hidden_dropout": 0.1, "progress": False}
    return new_net(device).pretrain(train, valid, **ADAM | own | options)


def chosen_rate(method, folder):
    """By the validation accuracy after three epochs."""
    train, valid, _ = centred(fashion_mnist.load(folder))
    trials = {rate: trained(method, train, valid, 3, learning_rate=rate) for rate in LEARNING_RATES}
    return max(trials, key=lambda rate: trials[rate].history[-1]["valid"]["acc"])


def measured(method, folder, epochs, rate):
    train, valid, test = centred(fashion_mnist.load(folder))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak, which loading has raised.
    before, started = resident_bytes("VmRSS"), time.perf_counter()
    net = trained(method, train, valid, epochs, learning_rate=rate)
    seconds, grown = time.perf_counter() - started, resident_bytes("VmHWM") - before
    return net.score(*valid), net.score(*test), seconds, grown


def peak_on_card(method):
    card = simulated_card.install(2**30)
    data = np.ones((512, 784), np.float32), np.arange(512) % 10
    trained(method, data, None, LAYERS, "card")
    return card.max_memory_allocated()


def compare(folder, epochs):
    print(f"{'':12}{'rate':>7}{'valid':>8}{'test':>8}{'seconds':>9}{'CPU MiB':>9}{'card MiB':>10}")
    for method in METHODS:
        rate = in_new_process(chosen_rate, method, folder)
        valid, test, seconds, grown = in_new_process(measured, method, folder, epochs, rate)
        memory = f"{grown / 2**20:9.0f}{in_new_process(peak_on_card, method) / 2**20:10.1f}"
        print(f"{method:12}{rate:7g}{valid:8.2%}{test:8.2%}{seconds:9.0f}{memory}", flush=True)


class Augmented:
    """Shuffled batches of 128 images, each shifted by up to two pixels and mirrored or not."""

    def __init__(self, x, y):
        padded = np.pad(x.reshape(-1, 28, 28), [(0, 0), (2, 2), (2, 2)])
        ((padded, self._labels),) = centred([(padded, y)])
        self._crops = np.lib.stride_tricks.sliding_window_view(padded, (28, 28), (1, 2))
        self._random = np.random.default_rng(0)

    def __len__(self):
        return -(-len(self._labels) // 128)

    def __iter__(self):
        order = self._random.permutation(len(self._labels))
        for rows in np.split(order, range(128, len(order), 128)):
            images = self._crops[(rows, *self._random.integers(5, size=(2, len(rows))))]
            is_mirrored = self._random.random(len(rows)) < 0.5
            images[is_mirrored] = images[is_mirrored, :, ::-1]
            yield images.reshape(-1, 784), self._labels[rows]


def follow_recipe(name, folder, device, progress_file):
    """On all 60,000 images. Nothing is chosen, so the last weights are the ones tested."""
    train, valid, test = fashion_mnist.load(folder)
    batches = Augmented(*map(np.concatenate, zip(train, valid, strict=True)))
    net = new_net(device, nn.LeakyReLU if name == "similarity" else nn.ReLU)
    net.pretrain(
        batches,
        centred([valid])[0],
        epochs=200,
        validate_every=20,
        learning_rate=5e-4,
        schedule=lambda n: 0.25 ** sum(n >= len(batches) * end for end in (100, 150, 175, 188)),
        hidden_dropout=0.025,
        save_progress=progress_file,
        save_every=10,
        resume=True,
        callback=lambda row: row["valid"] and print(row["epoch"], row["train"], flush=True),
        **ADAM | RECIPES[name],
    )
    print(f"{name}: {net.score(*centred([test])[0]):.2%} on the test set")


def main():
    parser = fashion_mnist.parser(__doc__)
    parser.add_argument("--epochs", type=int, default=18, help="of each method in the comparison")
    parser.add_argument("--recipe", choices=RECIPES)
    parser.add_argument("--device", default="cpu", help="for the recipe")
    args = parser.parse_args()
    print(hardware(args.device))
    if args.recipe:
        Path("output").mkdir(exist_ok=True)
        follow_recipe(args.recipe, args.folder, args.device, f"output/recipe-{args.recipe}.pkl")
    else:
        compare(args.folder, args.epochs)


if __name__ == "__main__":
    main()
