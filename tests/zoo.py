"""One small net of each form, with data for it. Tests of every property run over all of them."""

from dataclasses import dataclass, field

import numpy as np

import layerwise

from .helpers import randomized

ROWS = 23


def conv(form, size, filter_size, **more):
    return {"form": form, "size": size, "filter_size": filter_size, "activation": "tanh", **more}


def reading(*inputs, **more):
    return {"inputs": inputs, **more}


def cell(form, size=4, **more):
    return {"form": form, "size": size, "activation": "tanh", **more}


EMBEDDING = {"form": "embedding", "size": 4, "vocabulary": 9}


@dataclass(frozen=True)
class Specimen:
    kind: str
    layers: list
    row: tuple
    stages: int
    arguments: dict = field(default_factory=dict)
    needs_length: bool = False  # To be exported, as torch lacks its cells.

    def new(self, **arguments):
        defaults = {"device": "cpu", "dtype": "float64"} | self.arguments
        return getattr(layerwise, self.kind)(self.layers, **defaults | arguments)

    def random(self, **arguments):
        return randomized(self.new(**arguments))

    @property
    def has_ids(self):
        return EMBEDDING in self.layers

    def data(self, rows=ROWS, seed=0):
        """The targets are what another net of this form gives, so they can be learned."""
        random, shape = np.random.default_rng(seed), (rows, *self.row)
        x = random.integers(9, size=shape) if self.has_ids else random.normal(size=shape)
        return (x,) if self.kind == "Autoencoder" else (x, self.random().predict(x))


ZOO = {
    "dense over time": Specimen("Regressor", [4, 7, (6, "tanh"), 2], (5, 4), 2),
    "learned activations": Specimen(
        "Regressor", [4, (7, "prelu"), (6, "maxout:3"), (5, "lgrelu+norm:z"), 2], (4,), 3
    ),
    "tied": Specimen("Autoencoder", [6, 5, (3, "tanh"), "tied", "tied"], (6,), 2),
    "several inputs": Specimen(
        "Regressor",
        [
            4,
            (6, "tanh"),
            reading("in", size=6, activation="softplus"),
            reading("hid1", "hid2", form="product"),
            reading("in", "hid1:pre", "hid3", size=5),
            reading("hid4", "hid2", form="concat"),
            2,
        ],
        (4,),
        3,
    ),
    "residual": Specimen(
        "Regressor",
        [4, (6, "gelu"), "layernorm", (6, "silu"), reading("hid1", "hid3", form="add"), 2],
        (4,),
        3,
    ),
    "conv1": Specimen(
        "Regressor", [3, conv("conv1", 4, 3), conv("conv1", 5, 2, stride=2), 2], (9, 3), 2
    ),
    "conv2": Specimen(
        "Classifier",
        [(7, 6, 2), conv("conv2", 4, 2, border_mode="same"), conv("conv2", 3, (3, 2)), "flat", 3],
        (7, 6, 2),
        2,
    ),
    "images from a code": Specimen(
        "Autoencoder",
        [(4, 3, 2), "flat", 7, (24, "tanh"), ((4, 3, 2), "reshape"), conv("conv2", 2, 1)],
        (4, 3, 2),
        2,
    ),
    "rnn": Specimen(
        "Regressor", [3, (5, "rnn", "tanh"), (4, "rnn", "prelu"), 2], (6, 3), 2, needs_length=True
    ),
    "gru": Specimen("Classifier", [3, (5, "gru"), (4, "tanh"), "pool", 3], (6, 3), 2),
    "lstm": Specimen("Classifier", [3, (5, "lstm"), (4, "lstm"), 3], (6, 3), 2),
    "bidirectional": Specimen(
        "Regressor", [3, {"form": "bidirectional", "size": 6, "worker": "gru"}, 4, 2], (6, 3), 2
    ),
    "cells with rates": Specimen(
        "Regressor",
        [3, cell("scrn", rate="log"), cell("rrnn"), cell("mut1"), 2],
        (3, 3),
        3,
        needs_length=True,
    ),
    "cells with factors and periods": Specimen(
        "Regressor",
        [3, cell("mrnn"), cell("clockwork", periods=(1, 2)), cell("lstm", peepholes=True), 2],
        (3, 3),
        3,
        needs_length=True,
    ),
    "embedding": Specimen("Classifier", [1, EMBEDDING, (5, "lstm"), 9], (6,), 2),
    "embedded words": Specimen("Regressor", [5, EMBEDDING, "flat", (6, "tanh"), 2], (5,), 2),
    "gll": Specimen(
        "Regressor",
        [
            4,
            (6, "tanh"),
            (5, "tanh"),
            {"name": "covar", "size": 2, "activation": "softplus"},
            reading("hid2", name="mean", size=2),
        ],
        (4,),
        2,
        {"loss": "gll"},
    ),
}
