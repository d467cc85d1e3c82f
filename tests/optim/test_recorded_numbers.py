import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import layerwise

from ..helpers import assert_same_weights

NUMBERS = json.loads((Path(__file__).parents[1] / "fixtures/theanets/numbers.json").read_text())
FORWARD, TRAINING = ([case["name"] for case in NUMBERS[part]] for part in ("forward", "training"))


def build(section, name):
    (case,) = [case for case in NUMBERS[section] if case["name"] == name]
    model = getattr(layerwise, case["model"])
    net = model(case["layers"], **case.get("model_options", {}), dtype="float64", device="cpu")
    assert {param.name for param in net.params} == set(case["before"])
    for param in net.params:
        param.set_value(case["before"][param.name])
    return case, net


@pytest.mark.parametrize("name", FORWARD)
def test_predictions_agree_with_theanets(name):
    case, net = build("forward", name)
    np.testing.assert_allclose(
        net.predict(NUMBERS["data"]["x"]), case["predict"], atol=2e-6, rtol=0
    )


@pytest.mark.parametrize("name", TRAINING)
def test_training_agrees_with_theanets(name):
    case, net = build("training", name)
    epochs = net.itertrain(
        [np.array(NUMBERS["data"][key]) for key in case["data"]], **case["options"]
    )
    losses = [train["loss"] for train, _ in itertools.islice(epochs, 6)]
    np.testing.assert_allclose(losses, case["train_loss"], atol=2e-6, rtol=0)
    assert_same_weights(net, {p.name: case["after"][p.name] for p in net.params}, 2e-6)
