"""A run resumes only with the data and the code that it had, and then draws on where it was."""

import itertools
import random

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler

from layerwise.core.errors import MismatchError

from ..helpers import assert_same_weights, ignore_advice, learned, regression, regressor

pytestmark = ignore_advice

X, Y = regression(64)
VALID = regression(16, seed=3)


def seed(value):
    torch.manual_seed(value), np.random.seed(value), random.seed(value)


class Items(Dataset):
    def __init__(self, y, noise=lambda: 0.0):
        self.y, self.noise = y, noise

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return X[index % 64] + np.float32(self.noise()), self.y[index]


class Flowing(IterableDataset):
    def __init__(self, y):
        self.y = y

    def __iter__(self):
        return ((X[row], self.y[row]) for row in random.sample(range(64), 64))


def sampling(y, choose):
    return lambda: (X[rows := choose(64, 16)], y[rows])


def cycling(y):
    return itertools.cycle([(X[n : n + 16], y[n : n + 16]) for n in range(0, 64, 16)]).__next__


def shuffled(y, **options):
    return DataLoader(Items(y), 16, shuffle=True, **options)


DRAWING = {
    "shuffled loader": shuffled,
    "loader with a generator": lambda y: shuffled(y, generator=torch.Generator().manual_seed(1)),
    "augmenting loader": lambda y: DataLoader(Items(y, random.random), 16, shuffle=True),
    "subset": lambda y: DataLoader(Items(y), 16, sampler=SubsetRandomSampler(range(3, 64))),
    "iterable": lambda y: DataLoader(Flowing(y), 16),
    "augmenting dataset": lambda y: Items(y, lambda: torch.rand(())),
    "callable": lambda y: sampling(y, np.random.choice),
}
OTHERS = {
    "list": lambda y: [(X[n : n + 16], y[n : n + 16]) for n in range(0, 64, 16)],
    "dataset with its own noise": lambda y: Items(y, np.random.default_rng().random),
    "callable with its own seed": lambda y: sampling(y, np.random.default_rng(0).choice),
    "cycle": cycling,
}


def train(path, data=(X, Y), net=None, valid=VALID, **options):
    saving = {"save_progress": path, "resume": True} if path else {}
    options = {"epochs": 1, "algo": "sgd", "learning_rate": 0.05} | saving | options
    return (net or regressor()).finetune(data, valid, **options)


@pytest.mark.parametrize("form", DRAWING | OTHERS)
def test_other_targets_are_refused_and_the_same_ones_resume_under_any_seed(form, path):
    make = (DRAWING | OTHERS)[form]
    seed(0)
    train(path, make(Y), train_batches=2)
    seed(1)
    with pytest.raises(MismatchError, match="training data holds other values, in its targets"):
        train(path, make(-Y), train_batches=2)
    seed(2)
    assert len(train(path, make(Y), train_batches=2, epochs=2).history) == 2


def test_a_callable_with_an_unseeded_generator_resumes(path):
    for epochs in 1, 2:
        data = sampling(Y, np.random.default_rng().choice)
        assert len(train(path, data, train_batches=2, epochs=epochs).history) == epochs


@pytest.mark.parametrize("form", [Items, lambda y: DataLoader(Items(y), 4096, shuffle=True)])
def test_one_changed_item_is_noticed(form, path):
    y = np.tile(Y, (270, 1))
    train(path, form(y), train_batches=1)
    y[66] += 1  # Between the sampled rows.
    with pytest.raises(MismatchError, match="other values"):
        train(path, form(y), train_batches=1)


def test_a_loader_with_other_batches_is_refused(path):
    train(path, shuffled(Y))
    with pytest.raises(MismatchError, match="had 4 batches and now has 8"):
        train(path, DataLoader(Items(Y), 8))


@pytest.mark.parametrize("form", DRAWING)
@pytest.mark.parametrize("options", [{}, {"train_batches": 6, "accum_steps": 3}], ids=str)
def test_a_seeded_script_resumes_exactly_from_any_save(form, options, path, snapshots, monkeypatch):
    def script(file, **saving):
        seed(0)
        is_callable = form == "callable"
        given = {"epochs": 3, "train_batches": 3 if is_callable else None} | options | saving
        return train(file, DRAWING[form](Y), valid=shuffled(Y), **given)

    unbroken = script(path, save_every=1e-9)
    monkeypatch.undo()
    for net in script(None), *map(script, snapshots):
        assert_same_weights(net, unbroken)
        assert learned(net) == learned(unbroken)


def test_a_finished_call_leaves_the_generators_where_it_did_at_first(path):
    draws = []
    for _ in range(2):
        seed(0)
        train(path, shuffled(Y))
        draws.append(torch.rand(()))
    assert draws[0] == draws[1]


def huber(delta):
    return nn.HuberLoss("none", delta)


def with_module(*parts):
    return {"net": regressor([6, nn.Sequential(nn.Linear(6, 8), *parts), 3])}


def with_head(kind):
    def head(shape, size):
        return nn.Sequential(kind(), nn.Linear(*shape, size))

    return {"algo": "layerwise", "head": head}


CODE = {
    "loss": (lambda x: {"net": regressor(loss=lambda y, t: (y - t).abs() ** x)}, 2, 1.5),
    "threshold": (lambda x: {"net": regressor(loss=huber(x))}, 500.0, 1000.0),
    "activation": (lambda kind: with_module(kind()), nn.ReLU, nn.GELU),
    "dropout": (lambda x: with_module(nn.Dropout(x)), 0.1, 0.5),
    "head": (with_head, nn.Tanh, nn.Sigmoid),
    "schedule": (lambda x: {"schedule": lambda updates: x**updates}, 0.9, 0.99),
}


@pytest.mark.parametrize("kind", CODE)
def test_other_code_is_refused_by_name_and_the_same_code_resumes(kind, path):
    make, first, second = CODE[kind]
    train(path, **make(first))
    name = {"threshold": "loss", "activation": "module hid1", "dropout": "module hid1"}
    with pytest.raises(MismatchError, match=f"cannot resume.* {name.get(kind, kind)}"):
        train(path, **make(second))
    assert train(path, **make(first), epochs=2).history[-1]["epoch"] == 2


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, t: (y * y - 2 * y * t + t * t) * (1 + 1e-6),
        lambda y, t: (y - t) ** 2 * torch.rand_like(y),
    ],
)
def test_a_loss_that_differs_by_rounding_or_by_chance_resumes(loss, path):
    train(path, net=regressor(loss=lambda y, t: (y - t) ** 2))
    assert len(train(path, net=regressor(loss=loss), epochs=2).history) == 2


TABLE = pd.DataFrame({"size": X[:, 0].astype(float), "colour": ["red", "blue"] * 31 + ["a", "b"]})


def train_on_table(path, table, **options):
    return train(path, (table, Y), regressor(["auto", 8, 3], prepare=True), None, **options)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("colour", TABLE.colour.str.title()),
        ("colour", TABLE.colour.replace("a", "c")),  # Both are too rare to get an input.
        ("size", TABLE["size"] * 2),
    ],
)
def test_a_table_is_refused_by_the_column_that_differs(column, values, path):
    train_on_table(path, TABLE)
    with pytest.raises(MismatchError, match=f"other values, in the column '{column}'"):
        train_on_table(path, TABLE.assign(**{column: values}))
    assert len(train_on_table(path, TABLE.iloc[:, ::-1].astype(str), epochs=2).history) == 2
