import math
import warnings

import numpy as np
import pytest
import torch

from layerwise import ConfigurationError, DivergenceError, TrainingWarning
from layerwise.optim.rules import RULES
from layerwise.planning import search

from ..helpers import (
    assert_same_weights,
    ignore_advice,
    randomized,
    regression,
    regressor,
    same_options_for_all_rules,
    suited,
)
from ..oracle import PlainNet

pytestmark = ignore_advice

DATA = regression()
UPDATES = 6


def ours(layers=(6, 9, (8, "tanh"), 3), **options):
    net = randomized(regressor(layers))
    plain = PlainNet(net)
    net.finetune(DATA, **{"batch_size": 0, "epochs": UPDATES, "keep_best": False} | options)
    return net, plain


@pytest.mark.parametrize(
    ("options", "betas"),
    [({}, (2 ** (-1 / 7), 2 ** (-1 / 69))), ({"betas": (0.8, 0.9)}, (0.8, 0.9))],
)
def test_adam_agrees_with_torch(options, betas):
    net, plain = ours(algo="adam", learning_rate=0.01, rms_regularizer=1e-4, **options)
    optimizer = torch.optim.Adam(plain.params, lr=0.01, betas=betas, eps=1e-4)
    for _ in range(UPDATES):
        plain.descend(optimizer, plain.mse(*DATA))
    assert_same_weights(net, plain.weights(), 1e-12)


def test_clipping_goes_by_element_then_parameter_then_all_and_follows_the_penalty():
    limits = {"max_gradient_elem": 0.05, "max_gradient_norm": 0.12, "max_global_norm": 0.1}
    net, plain = ours(algo="sgd", learning_rate=0.5, weight_l1=0.3, weight_l2=0.7, **limits)

    def clip():
        for param in plain.params:
            param.grad.clamp_(-0.05, 0.05)
            param.grad *= min(1, 0.12 / param.grad.norm())
        total = torch.cat([param.grad.flatten() for param in plain.params]).norm()
        assert total > 0.1
        for param in plain.params:
            param.grad *= 0.1 / total

    for row in net.history:
        error = plain.mse(*DATA)
        penalty = sum(0.3 * w.abs().mean() + 0.7 * w.square().mean() for w in plain.params[::2]) / 3
        assert row["train"] == pytest.approx(
            {"err": error.item(), "loss": (error + penalty).item()}
        )
        plain.descend(torch.optim.SGD(plain.params, lr=0.5), error + penalty, clip)
    assert_same_weights(net, plain.weights(), 1e-12)


@pytest.mark.parametrize(
    ("options", "factor"),
    [
        ({"schedule": "cosine"}, lambda n: (1 + math.cos(math.pi * n / UPDATES)) / 2),
        ({"schedule": lambda n: 0.5**n}, lambda n: 0.5**n),
        ({"warmup_steps": 4}, lambda n: min(1, (n + 1) / 4)),
    ],
)
def test_schedules_scale_each_update(options, factor):
    net, plain = ours(algo="sgd", learning_rate=0.1, **options)
    for update in range(UPDATES):
        plain.descend(torch.optim.SGD(plain.params, lr=0.1 * factor(update)), plain.mse(*DATA))
    assert_same_weights(net, plain.weights(), 1e-12)


def test_a_schedule_that_gives_no_number_is_refused():
    with pytest.raises(ConfigurationError, match="schedule gave None"):
        ours(schedule=lambda n: None)


@pytest.mark.parametrize("compile", [None, False])
@pytest.mark.parametrize("rule", RULES)
@same_options_for_all_rules
def test_the_tile_size_changes_nothing(rule, compile, monkeypatch):
    options = {
        "compile": compile,
        "algo": rule,
        "momentum": 0.5,
        "batch_size": 4,
        "train_batches": 6,
        "epochs": 1,
        "learning_rate": 0.01,
    }
    options = suited(
        options | {"weight_l2": 0.1, "max_global_norm": 0.5, "layers": [6, 3000, 7, 3]}
    )
    whole, _ = ours(**options)
    monkeypatch.setattr(search.devices, "tile_elements", lambda device, rows: 5000)
    assert_same_weights(ours(**options)[0], whole, 1e-12)


def test_validation_counts_the_weight_penalty_once():
    net, _ = ours(weight_l2=0.5, epochs=1, micro_batch=10)
    squares = [np.mean(param.get_value() ** 2) for param in net.params if len(param.shape) == 2]
    valid = net.train(regression(), weight_l2=0.5, epochs=1, micro_batch=10, learning_rate=0)[1]
    assert valid["loss"] - valid["err"] == pytest.approx(0.5 * np.mean(squares))


@pytest.mark.parametrize(
    ("size", "weight", "options"),
    [(1e12, 1, {"micro_batch": 1}), (1, 1e-42, {}), (0, 1, {"learning_rate": 1e39})],
    ids=["a product of sound factors", "the divisor", "the learning rate"],
)
def test_what_would_overflow_in_the_rule_changes_no_weight(size, weight, options):
    net = regressor([40, 40], dtype="float32", weighted=True)
    data = np.full((2, 40), size), np.full((2, 40), size), np.full(2, weight)
    with warnings.catch_warnings(), pytest.raises(DivergenceError, match="at update 1"):
        warnings.simplefilter("ignore", TrainingWarning)
        net.finetune(data, epochs=1, keep_best=False, **options)
    assert not net.find("out", "w").get_value().any()
