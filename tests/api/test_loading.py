"""A loaded model predicts what the saved one did, or the load is refused."""

import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import layerwise

from ..helpers import assert_same_weights, ignore_advice, randomized, regression, regressor, weights
from ..theanets import old_pickles as old

pytestmark = ignore_advice

X = regression()[0]


class Prices(layerwise.Regressor):
    def predict(self, x):
        return np.exp(super().predict(x))


class Shaped(layerwise.Regressor):
    def __init__(self):
        super().__init__([6, 4, 3])

    def total(self, x):
        return self.predict(x).sum()


def saved(net):
    net.save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("protocol", [None, 0, 2, 5])
def test_a_subclass_is_never_loaded_as_its_base(protocol):
    net = randomized(Prices([6, 4, 3]))
    data = saved(net) if protocol is None else pickle.dumps(net, protocol)
    for load in layerwise.load, layerwise.Regressor.load:
        with pytest.raises(layerwise.CheckpointError, match=r"Prices\.load.*pickle\.load"):
            load(io.BytesIO(data))
    again = Prices.load(io.BytesIO(data))
    np.testing.assert_array_equal(again.predict(X), net.predict(X))
    with pytest.raises(layerwise.CheckpointError, match="Prices"):
        pickle.loads(saved(again))


def test_a_progress_file_names_the_subclass_too(path):
    Prices([6, 4, 3]).finetune(regression(), epochs=1, save_progress=path)
    with pytest.raises(layerwise.CheckpointError, match="Prices"):
        layerwise.load(path)


def test_a_subclass_that_replaces_no_method_is_saved_as_its_base():
    net = randomized(Shaped())
    np.testing.assert_array_equal(layerwise.load(io.BytesIO(saved(net))).predict(X), net.predict(X))


def test_a_subclass_of_theanets_needs_one_here():
    data = old.dumps(old.net(path="__main__.Mine"))
    with pytest.raises(layerwise.CheckpointError, match=r"Mine\.load"):
        layerwise.load(io.BytesIO(data))
    assert type(Prices.load(io.BytesIO(data))) is Prices


def test_pickle_does_not_drop_a_class_that_matters():
    class Local(Prices):
        def predict(self, x):
            return 2 * super().predict(x)

    with pytest.raises(layerwise.CheckpointError, match="cannot write the class Local"):
        pickle.dumps(Local([6, 3]))


def test_nor_a_method_or_a_constant_that_a_base_would_stand_in_for():
    class Local(Shaped):
        def total(self, x):
            return 0

    with pytest.raises(layerwise.CheckpointError, match="cannot write the class Local"):
        pickle.dumps(Local())
    net = Shaped()
    net.predict = lambda x: 0
    with pytest.raises(layerwise.CheckpointError, match="cannot write the attribute predict"):
        pickle.dumps(net)


class Gain(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.gain, self.linear = gain, nn.Linear(6, 4)

    def forward(self, x):
        return self.linear(x) * self.gain


class Projection(nn.Module):
    def __init__(self, seed):
        super().__init__()
        fixed = torch.randn(6, 4, generator=torch.Generator().manual_seed(int(seed)))
        self.register_buffer("fixed", fixed, persistent=False)

    def forward(self, x):
        return x @ self.fixed


class Noisy(Gain):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x + torch.randn_like(x)), 0.2, training=True)


CHANGES = {
    "an attribute of a module that always draws": lambda is_same: Noisy(5.0 if is_same else 5.1),
    "a limit far from zero": lambda is_same: nn.Hardtanh(-20, 20 if is_same else 10),
    "an attribute": lambda is_same: Gain(5.0 if is_same else 5.1),
    "a buffer that is not saved": Projection,
    "an activation": lambda is_same: nn.ReLU() if is_same else nn.LeakyReLU(),
}


@pytest.mark.parametrize("budget", [None, "1GB"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_module_that_computes_something_else_is_refused(name, budget):
    make = CHANGES[name]
    net = randomized(regressor([6, make(True), 3]))
    data, other = saved(net), randomized(regressor([6, make(False), 3], memory_budget=budget))
    other.find("out", "b").set_value([1, 2, 3])
    before = weights(other)
    with pytest.raises(layerwise.CheckpointError, match=r"hid1 computes.*strict=False"):
        layerwise.load(io.BytesIO(data), "cpu", budget, {"hid1": make(False)})
    with pytest.raises(layerwise.CheckpointError, match="hid1 computes"):
        other.load(io.BytesIO(data))
    assert_same_weights(weights(other), before)
    assert_same_weights(other.load(io.BytesIO(data), strict=False), net)
    same = layerwise.load(io.BytesIO(data), "cpu", budget, {"hid1": make(True)})
    np.testing.assert_array_equal(same.predict(X), net.predict(X))


def test_a_net_that_fits_nowhere_is_refused_at_once(path):
    net = layerwise.Regressor([4, 10**7, 10**7, 1])
    with pytest.raises(layerwise.CheckpointError, match=r"381,4.* its disk has"):
        net.save(path)
    calls = net.to_torch, net.find("hid2", "w").get_value, lambda: saved(net), net.__reduce__
    for call in calls:
        with pytest.raises(layerwise.MemoryBudgetError, match="381,4"):
            call()
    with pytest.raises(layerwise.ConfigurationError, match="the limit is 10,000"):
        layerwise.Regressor([{"form": "arrnn"}] * 10_001)


def test_save_points_to_export_for_its_suffixes(tmp_path):
    with pytest.raises(layerwise.ConfigurationError, match="call export"):
        layerwise.Regressor([2, 1]).save(tmp_path / "net.ONNX")
    assert not list(tmp_path.iterdir())
