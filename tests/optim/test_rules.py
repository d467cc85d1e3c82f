"""The rules that theanets left no numbers for, against torch.optim or the papers' formulas."""

import pytest
import torch

from layerwise import ConfigurationError, TrainingWarning

from ..helpers import assert_same_weights, ignore_advice
from .test_update import DATA, UPDATES, ours

pytestmark = ignore_advice


@pytest.mark.parametrize("options", [{}, {"betas": (0.8, 0.9), "weight_decay": 0.5}])
def test_adamw_agrees_with_torch_under_a_schedule(options):
    net, plain = ours(algo="adamw", learning_rate=0.05, schedule=lambda n: 0.8**n, **options)
    optimizer = torch.optim.AdamW(plain.params, **options)
    for update in range(UPDATES):
        optimizer.param_groups[0]["lr"] = 0.05 * 0.8**update
        plain.descend(optimizer, plain.mse(*DATA))
    assert_same_weights(net, plain.weights(), 1e-12)


def test_weight_decay_takes_its_meaning_from_each_stages_rule():
    stages = [{"subalgo": "adamw", "weight_l2": 0, "weight_decay": 0.5}, {"weight_l2": 0.5}]
    expected, _ = ours(algo="layerwise", stage_options=stages)
    with pytest.warns(TrainingWarning, match="weight_decay means weight_l2"):
        net, _ = ours(algo="layerwise", weight_decay=0.5, stage_options=[{"subalgo": "adamw"}])
    assert_same_weights(net, expected)


def test_a_stages_weight_decay_overrides_the_calls_weight_l2():
    with pytest.warns(TrainingWarning, match="weight_decay means weight_l2"):
        net, _ = ours(weight_l2=0.1, stage_options=[{"weight_decay": 0.7}])
    assert_same_weights(net, ours(weight_l2=0.7)[0])


@pytest.mark.parametrize("rule", ["adabound", "amsbound"])
def test_the_bounded_rules_follow_luo_et_al(rule):
    options = {"final_lr": 0.3, "gamma": 0.4, "betas": (0.9, 0.5), "schedule": lambda n: 0.9**n}
    net, plain = ours(algo=rule, learning_rate=0.003, **options)
    state, sides = {w: (0, 0, torch.tensor(0)) for w in plain.params}, set()
    for t in range(1, UPDATES + 1):
        gradients = torch.autograd.grad(plain.mse(*DATA), plain.params)
        final, size = (
            0.3 * 0.9 ** (t - 1),
            0.003 * 0.9 ** (t - 1) * (1 - 0.5**t) ** 0.5 / (1 - 0.9**t),
        )
        least, most = final * (1 - 1 / (0.4 * t + 1)), final * (1 + 1 / (0.4 * t))
        for w, g in zip(plain.params, gradients, strict=True):
            m, s = 0.9 * state[w][0] + 0.1 * g, 0.5 * state[w][1] + 0.5 * g**2
            state[w] = m, s, torch.maximum(state[w][2], s) if rule == "amsbound" else s
            free = size / (state[w][2].sqrt() + 1e-8)
            sides |= set(((free > least).int() + (free > most)).flatten().tolist())
            w.data -= m * free.clamp(least, most)
    assert sides == {0, 1, 2}  # Below, between and above the bounds.
    assert_same_weights(net, plain.weights(), 1e-12)


def test_the_bounded_rules_have_torchs_betas():
    given, _ = ours(algo="adabound", betas=(0.9, 0.999), final_lr=0.1, gamma=1e-3)
    assert_same_weights(ours(algo="adabound")[0], given, 1e-12)


def test_adaptive_clipping_holds_each_unit_to_a_share_of_its_weights():
    net, plain = ours(algo="sgd", learning_rate=1, adaptive_clipping=0.1)
    outcomes = set()

    def clip():
        for param in plain.params:  # A matrix has a column per unit, and a vector is one unit.
            scales = 0.1 * param.detach().norm(dim=0).clamp(min=1e-3) / param.grad.norm(dim=0)
            outcomes.update((scales < 1).flatten().tolist())
            param.grad *= scales.clamp(max=1)

    for _ in range(UPDATES):
        plain.descend(torch.optim.SGD(plain.params, lr=1), plain.mse(*DATA), clip)
    assert outcomes == {False, True}
    assert_same_weights(net, plain.weights(), 1e-12)


@pytest.mark.parametrize("rule", ["rprop", "adadelta"])
def test_a_schedule_scales_the_rules_that_set_their_own_step(rule):
    net, plain = ours(algo=rule, schedule=lambda n: 0)
    assert_same_weights(net, plain.weights())


@pytest.mark.parametrize(
    "options", [{"gamma": 0}, {"rprop_increase": 0.5}, {"rprop_min_step": 2, "rprop_max_step": 1}]
)
def test_impossible_settings_of_a_rule_are_refused(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        ours(**options)
