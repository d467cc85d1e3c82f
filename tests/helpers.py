import itertools
import math
import shutil

import numpy as np
import pytest

import layerwise

LAYERS = [6, 9, (8, "tanh"), 7, 3]
# Unscaled, so that an oracle sees the same numbers. tests/defaults has the automatic scaling.
EXACT = {"device": "cpu", "dtype": "float64", "standardize": False}

# For tests whose few updates on made-up data need not learn anything.
ignore_advice = pytest.mark.filterwarnings(
    "ignore:.*(no better than its start|most units are dead):layerwise.TrainingWarning"
)

# For tests that give one set of options to every rule.
same_options_for_all_rules = pytest.mark.filterwarnings("ignore:.* has no effect with the rule")

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def suited(options):
    """The options, less the ones that their rule refuses."""
    is_whitened = "whitened" in (options.get("algo"), options.get("subalgo"))
    refused = ("weight_l1", "weight_l2", "max_gradient_elem", "contractive") * is_whitened
    return {name: value for name, value in options.items() if name not in refused}


def regression(rows=103, inputs=6, outputs=3, seed=0):
    """Values that float16 holds exactly, so that every dtype can keep the same data."""
    x = np.random.default_rng(seed).normal(size=(rows, inputs))
    y = np.tanh(x @ np.random.default_rng(1).normal(size=(inputs, outputs)))
    return x.astype(np.float16).astype(np.float32), y.astype(np.float16).astype(np.float32)


def classification(rows=103, inputs=6, classes=3, seed=0):
    x, scores = regression(rows, inputs, classes, seed)
    return x, scores.argmax(axis=1)


def regressor(layers=LAYERS, **arguments):
    return layerwise.Regressor(layers, **EXACT | arguments)


def classifier(layers=LAYERS, **arguments):
    return layerwise.Classifier(layers, **EXACT | arguments)


def randomized(net):
    """With no zero layer, so that the first gradient reaches every parameter."""
    random = np.random.default_rng(5)
    for param in net.params:
        param.set_value(random.normal(size=param.shape) / math.sqrt(param.shape[0]))
    return net


def weights(net):
    return {param.name: param.get_value() for param in net.params}


def weight_bytes(layers, itemsize=4):
    return itemsize * sum((a + 1) * b for a, b in itertools.pairwise(layers))


def assert_same_weights(first, second, tolerance=0.0):
    first, second = (net if isinstance(net, dict) else weights(net) for net in (first, second))
    assert list(first) == list(second)
    for name in first:
        np.testing.assert_allclose(
            first[name], second[name], rtol=0, atol=tolerance, equal_nan=False, err_msg=name
        )


def learned(net):
    """The history, less what depends on the machine's load."""
    return [
        {k: v for k, v in row.items() if k not in ("seconds", "peak_bytes")} for row in net.history
    ]


def is_training(output):
    """Whether a loss has been given this output by a training pass, and not by a trial."""
    return output.grad_fn is not None


def train_losses(net):
    return [row["train"]["loss"] for row in net.history]


class Watched:
    """An array that calls ``on_read`` with the rows of each read."""

    def __init__(self, array, on_read):
        self.array, self.on_read = array, on_read
        self.shape, self.dtype = array.shape, array.dtype

    def __getitem__(self, rows):
        self.on_read(np.arange(len(self.array))[rows])
        return self.array[rows]
