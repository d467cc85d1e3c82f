"""Seconds to a given validation loss, by rule: python -m benchmarks.time_to_error

Every run follows a cosine to its end. For each seed, it finds the shortest run that ends at the
target, among lengths that grow by √2. The plain loops first get the best of several rates; the
whitened rule has 0.05. It needs scikit-learn, and Fashion-MNIST as the examples do.
"""

import argparse
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from sklearn import datasets, preprocessing
from torch import nn

import layerwise

from .contenders import hardware, plain_net

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import character_model
import fashion_mnist
import stft_denoise

SEEDS = 0, 1, 2
PLAIN = {
    "Adam": partial(torch.optim.Adam, fused=True),
    "RMSprop": partial(torch.optim.RMSprop, foreach=False),
}


@cache
def speech():
    train, valid, _ = stft_denoise.splits()
    pairs = stft_denoise.dataset(train, range(4)), stft_denoise.dataset(valid)
    return [(x[:], y[:]) for x, y in pairs]


@cache
def fashion():
    return [(x, y.astype(np.int64)) for x, y in fashion_mnist.load(fashion_mnist.FOLDER)[:2]]


def table(load):
    x, y = load(return_X_y=True)
    y = y if y.dtype.kind == "i" else preprocessing.scale(y)[:, None].astype(np.float32)
    x, is_held = preprocessing.scale(x).astype(np.float32), np.arange(len(x)) % 4 == 0
    return (x[~is_held], y[~is_held]), (x[is_held], y[is_held])


@cache
def characters():
    text = layerwise.recurrent.Text(character_model.NOVEL.read_text("utf-8-sig"), min_count=10)
    ids, steps = np.array(text.encode(text.text), np.int64), character_model.STEPS
    x, y = (ids[start:][: (len(ids) - 1) // steps * steps].reshape(-1, steps) for start in (0, 1))
    return (x[:-640], y[:-640]), (x[-640:], y[-640:])


class CharacterModel(nn.Module):
    def __init__(self, labels):
        super().__init__()
        self.table, self.out = nn.Embedding(labels, 32), nn.Linear(256, labels)
        self.lstm = nn.LSTM(32, 256, batch_first=True)

    def forward(self, x):
        return self.out(self.lstm(self.table(x))[0]).movedim(-1, 1)


@dataclass
class Task:
    """Rates are tuned on runs of ``updates``, where the search starts too."""

    data: Callable
    hidden: list | None  # The character model has none.
    target: float
    updates: int
    rates: tuple = (3e-4, 1e-3, 3e-3, 1e-2)
    batch_size: int = 32
    longest: int = 4  # Times ``updates``.

    @property
    def layers(self):
        x, y = self.data()[0]
        outputs = int(y.max()) + 1 if y.dtype.kind == "i" else y.shape[1]
        table = {"form": "embedding", "size": 32, "vocabulary": outputs}
        return (
            [x.shape[1], *self.hidden, outputs]
            if self.hidden
            else [1, table, (256, "lstm"), outputs]
        )


SMALL_RATES = 1e-3, 3e-3, 1e-2, 3e-2
TASKS = {
    "speech": Task(speech, [512, 512], 0.030, 800, (1e-4, 3e-4, 1e-3, 3e-3), longest=2),
    "fashion": Task(fashion, [256, 256], 0.36, 1000),
    "fashion, long": Task(fashion, [256, 256], 0.30, 2000, batch_size=128, longest=2),
    "digits": Task(partial(table, datasets.load_digits), [100], 0.15, 100, SMALL_RATES),
    "diabetes": Task(partial(table, datasets.load_diabetes), [32, 32], 0.65, 50, SMALL_RATES),
    "characters": Task(characters, None, 1.9, 200, (1e-3, 3e-3, 1e-2, 3e-2), longest=2),
}


def whitened(task, updates, seed):
    """Return the seconds of a run, with building its net, and its validation loss."""
    (train, valid), layers = task.data(), task.layers
    kind = layerwise.Classifier if train[1].dtype.kind == "i" else layerwise.Regressor
    options = {"batch_size": task.batch_size, "train_batches": updates, "epochs": 1}
    options |= {"schedule": "cosine", "learning_rate": 0.05, "keep_best": False, "progress": False}
    started, net = time.perf_counter(), kind(layers, rng=seed, device="cpu", standardize=False)
    net.finetune(train, [part[:1] for part in valid], "whitened", **options)
    return time.perf_counter() - started, net.evaluate(valid)["loss"]


def plain(make_optimizer, rate, task, updates, seed):
    (x, y), valid = ([torch.from_numpy(part) for part in pair] for pair in task.data())
    loss = nn.functional.mse_loss if y.is_floating_point() else nn.functional.cross_entropy
    layers, started = task.layers, time.perf_counter()
    torch.manual_seed(seed)
    net = plain_net(layers, seed=seed) if task.hidden else CharacterModel(layers[-1])
    optimizer, batches = make_optimizer(net.parameters(), rate), []
    for update in range(updates):
        batches = batches or list(torch.randperm(len(x)).split(task.batch_size))
        rows = batches.pop(0)
        optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * update / updates)) / 2
        loss(net(x[rows]), y[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return time.perf_counter() - started, loss(net(valid[0]), valid[1]).item()


def shortest(run, task, rung):
    """Return the rung of the shortest run that reaches the target, or else of the longest."""

    def reaches(rung):
        return run(rung)[1] <= task.target

    while not reaches(rung) and updates_at(task, rung) > 4 and run(rung - 1)[1] < run(rung)[1]:
        rung -= 1  # It overfits.
    while not reaches(rung) and 2 ** ((rung + 1) / 2) <= task.longest:
        rung += 1
    while reaches(rung) and updates_at(task, rung) > 4 and reaches(rung - 1):
        rung -= 1
    return rung


def updates_at(task, rung):
    return round(task.updates * 2 ** (rung / 2))


def report(name, task, trainer, first_run=None):
    @cache
    def run(seed, rung):
        is_known = first_run and (seed, rung) == (SEEDS[0], 0)
        return first_run if is_known else trainer(task, updates_at(task, rung), seed)

    rung, seconds, cells = 0, [], []
    for seed in SEEDS:
        rung = shortest(partial(run, seed), task, rung)
        took, loss = run(seed, rung)
        seconds.append(took if loss <= task.target else math.inf)
        missed = "" if loss <= task.target else f" (only {loss:.4f})"
        missed = missed or f" ({loss:.4f}, after {run(seed, rung - 1)[1]:.4f})"
        cells.append(f"{took:.3g} s for {updates_at(task, rung)}{missed}")
    print(f"  {name:16}median {statistics.median(seconds):6.3g} s: {', '.join(cells)}", flush=True)
    return statistics.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    warnings.simplefilter("ignore", layerwise.TrainingWarning)
    # State of dead units turns denormal, and would slow the plain loops.
    torch.set_flush_denormal(True)
    print(hardware())
    for title in parser.parse_args().tasks:
        task = TASKS[title]
        print(f"{title}, to a loss of {task.target}; seconds and updates for each seed")
        whitened(task, 2, 0)  # It may compile its kernel.
        ours, theirs = report("whitened", task, whitened), []
        for name, make in PLAIN.items():
            runs = {rate: plain(make, rate, task, task.updates, SEEDS[0]) for rate in task.rates}
            print(f"  {name}, by rate:", *(f"{k:g}: {run[1]:.4f};" for k, run in runs.items()))
            rate = min(runs, key=lambda rate: np.nan_to_num(runs[rate][1], nan=np.inf))
            theirs.append(report(f"{name} {rate:g}", task, partial(plain, make, rate), runs[rate]))
        print(f"  whitened is {min(theirs) / ours:.2f} times as fast as the better of them")


if __name__ == "__main__":
    main()
