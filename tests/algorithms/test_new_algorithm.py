"""A new algorithm needs only its class and an entry in the table."""

import numpy as np
import pytest

import layerwise
from layerwise import algorithms
from layerwise.algorithms.base import Algorithm, layers_below
from layerwise.cli import main
from layerwise.network.losses import hidden_layers
from layerwise.optim.rules import RULES
from layerwise.options import help

from ..helpers import (
    assert_same_weights,
    ignore_advice,
    randomized,
    regression,
    regressor,
    weights,
)

pytestmark = ignore_advice

DATA = regression()
OPTIONS = {"epochs": 2, "learning_rate": 0.01, "shuffle": False}


class TopDown(Algorithm):
    """Unfreezes one more hidden layer in each stage, starting from the top."""

    name = "topdown"
    other_names = ("unfreezing",)
    unused_options = frozenset({"contractive"})
    is_staged = True

    def layers(self, model):
        return hidden_layers(model.losses, model.network)[::-1]

    def frozen(self, model, options, layers, index):
        is_last = index == len(layers) - 1
        return frozenset() if is_last else layers_below(model, layers[index:], 0)


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    monkeypatch.setitem(algorithms.ALGORITHMS, TopDown.name, TopDown())


def test_its_stages_equal_finetuning_more_and_more_layers():
    net = randomized(regressor()).pretrain(DATA, algo="Unfreezing", **OPTIONS)
    expected = randomized(regressor())
    for trainable in ["hid3", "out"], ["hid[23]", "out"], ["*"]:
        expected.finetune(DATA, trainable=trainable, **OPTIONS)
    assert_same_weights(net, expected, tolerance=1e-12)
    stages = [(row["algo"], row["layer"]) for row in net.history[::2]]
    assert stages == [("topdown", "hid3"), ("topdown", "hid2"), ("topdown", "hid1")]


def test_it_is_planned_and_its_options_are_chosen():
    net = regressor()
    plan = net.plan("topdown", rows=len(DATA[0]))
    assert [stage.layer for stage in plan.stages] == ["hid3", "hid2", "hid1"]
    assert dict(net.pretrain(DATA, algo="topdown").chosen) == plan.chosen
    assert net.predict(DATA[0]).shape == DATA[1].shape


def test_the_help_and_the_warnings_know_its_options():
    text = help.applicability("contractive", RULES, algorithms.ALGORITHMS)
    assert text == 'Not for ``algo="rbm"`` or ``algo="topdown"``.'
    for name, value in {"contractive": 0.1, "gibbs_steps": 3}.items():
        with pytest.warns(layerwise.TrainingWarning, match=f"{name} has no effect .*'topdown'"):
            regressor().plan("topdown", **{name: value})
    with pytest.raises(layerwise.ConfigurationError, match="topdown"):
        regressor().plan("topdwn")


def test_its_run_resumes(tmp_path):
    saving = {"save_progress": tmp_path / "progress.pkl", "save_every": 1, "resume": True}
    stopped = regressor()
    epochs = stopped.itertrain(DATA, algo="topdown", **OPTIONS, **saving)
    for _ in range(3):
        next(epochs)
    with pytest.warns(layerwise.TrainingWarning, match="never trained hid1"):
        epochs.close()
    resumed, unbroken = regressor(), regressor()
    assert len(list(resumed.itertrain(DATA, algo="topdown", **OPTIONS, **saving))) == 3
    unbroken.train(DATA, algo="topdown", **OPTIONS)
    assert_same_weights(resumed, unbroken)


def test_the_command_runs_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("d.npz", x=DATA[0], y=DATA[1])
    line = "train --x d.npz:x --y d.npz:y --layers 6,9,8,3 --device cpu --output net.pkl"
    assert main([*line.split(), "--algo", "topdown", "--epochs", "2"]) == 0
    expected = layerwise.Regressor([6, 9, 8, 3], device="cpu")
    expected.finetune(DATA, algo="topdown", epochs=2)
    assert_same_weights(layerwise.load("net.pkl"), weights(expected))
