"""Decoupled decay under any rule, and the running average of the weights."""

import numpy as np
import pytest
import torch

import layerwise
from layerwise.optim.rules import RULES

from ..helpers import (
    assert_same_weights,
    ignore_advice,
    randomized,
    regression,
    regressor,
    same_options_for_all_rules,
    weights,
)
from ..oracle import PlainNet

pytestmark = ignore_advice

DATA = regression()
STEPS = {"batch_size": 0, "epochs": 14, "learning_rate": 0.01, "momentum": 0.5}


@pytest.mark.parametrize("compile", [True, False])
def test_decoupled_decay_shrinks_the_weights_beside_the_step(compile):
    net = randomized(regressor())
    plain = PlainNet(net)
    optimizer = torch.optim.SGD(plain.params, lr=0.01, momentum=0.5)
    for _ in range(14):
        shrink = lambda: [param.data.mul_(1 - 0.01 * 3) for param in plain.params]  # noqa: E731
        plain.descend(optimizer, plain.mse(*DATA), shrink)
    options = {"weight_decay": 3, "decoupled_weight_decay": True, "compile": compile}
    net.finetune(DATA, algo="sgd", **STEPS, **options)
    assert_same_weights(net, plain.weights(), 1e-12)


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("rule", RULES)
@same_options_for_all_rules
def test_the_model_ends_with_the_average_of_the_weights_that_it_had(rule, compile):
    net, seen = randomized(regressor()), []
    options = STEPS | {"algo": rule, "compile": compile}
    net.finetune(DATA, average=0.5, callback=lambda row: seen.append(weights(net)), **options)
    assert_same_weights(seen[-1], randomized(regressor()).finetune(DATA, **options), 1e-12)
    want = seen[0]
    for update, now in enumerate(seen, start=1):
        share = max(0.5, 9 / (update + 8))
        want = {name: want[name] + share * (now[name] - want[name]) for name in now}
    assert_same_weights(net, want, 1e-12)


@pytest.mark.parametrize("where", [{}, {"offload": "disk", "offload_weights": "disk"}], ids=str)
def test_validation_is_of_the_average_and_the_best_one_is_kept(where):
    valid, options = regression(30, seed=1), STEPS | {"learning_rate": 0.1}
    net = randomized(regressor()).finetune(DATA, valid, average=True, **options, **where)
    losses = [row["valid"]["loss"] for row in net.history]
    assert np.argmin(losses) < 13
    assert net.evaluate(valid)["loss"] == pytest.approx(min(losses))


def test_the_plan_counts_the_average():
    without, with_it = (
        regressor().plan(learning_rate=0.1, average=flag).stages[0].footprint.state
        for flag in (False, True)
    )
    assert with_it - without == 8 * regressor().num_params


def test_given_parameters_the_optimizer_has_torchs_rate():
    layer = torch.nn.Linear(2, 2)
    with layerwise.Optimizer(layer.parameters()) as ours:
        assert ours.defaults["lr"] == torch.optim.AdamW(layer.parameters()).defaults["lr"]
