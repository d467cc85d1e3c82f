"""One read from the device for each update, and a replayed step that equals a direct one."""

import gc
import weakref

import numpy as np
import pytest
import torch

import layerwise
from layerwise import DivergenceError
from layerwise.backend import replay
from layerwise.network import noise
from layerwise.optim.rules import RULES
from layerwise.training import recorded_step

from ..helpers import (
    assert_same_weights,
    classification,
    ignore_advice,
    learned,
    randomized,
    regression,
    regressor,
    same_options_for_all_rules,
)
from ..zoo import ROWS, ZOO

pytestmark = ignore_advice

ALL_ON = {"hidden_dropout": 0.2, "max_global_norm": 0.1, "weight_l2": 0.1}
AND_MORE = ALL_ON | {
    "input_noise": 0.1,
    "hidden_l1": 0.1,
    "weight_l1": 0.1,
    "adaptive_clipping": 0.1,
    "monitors": {"hid*": 0.1},
    "monitor_gradients": True,
}
OPTIONS = {"epochs": 3, "batch_size": 5, "learning_rate": 0.01, "keep_best": False}


def reads_in_ten_updates(card, options, is_data_on_card):
    data, reads = classification(640), []
    data = [torch.from_numpy(part).to("card") for part in data] if is_data_on_card else data

    def schedule(updates):
        reads.append(card.reads)
        return 1.0

    net = layerwise.Classifier([6, 90, 80, 3], device="card")
    net.finetune(data, epochs=1, batch_size=16, schedule=schedule, **options)
    return reads[15] - reads[5]


@pytest.mark.parametrize("is_data_on_card", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        ALL_ON,
        AND_MORE | {"contractive": 0.1},
        ALL_ON | {"micro_batch": 3, "recompute": True, "precision": "fp16"},
    ],
    ids=["dropout, clipping and a penalty", "and more", "in pieces"],
)
def test_an_update_reads_from_the_card_once(on_card, options, is_data_on_card):
    assert on_card(reads_in_ten_updates, options, is_data_on_card) == 10


@pytest.fixture
def both_ways(monkeypatch):
    """Trains directly and by replay, asserts the same bits, and gives the number of replays."""

    def compare(train):
        replays, gradients = [], recorded_step.RecordedStep.gradients

        def counting(*args):
            replays.append(1)
            return gradients(*args)

        monkeypatch.setattr(recorded_step, "RECORDED_FROM_BATCHES", 10**9)
        direct = train()
        monkeypatch.setattr(recorded_step, "RECORDED_FROM_BATCHES", 2)
        monkeypatch.setattr(recorded_step.RecordedStep, "gradients", counting)
        replayed = train()
        assert_same_weights(replayed, direct)
        assert learned(replayed) == learned(direct)
        return len(replays)

    return compare


# Of 15 batches, the first of each of two shapes is direct. Each recording is also tried once.
ALL_REPLAYED = 15


@pytest.mark.parametrize("compile", [None, False])
@pytest.mark.parametrize("rule", RULES)
@same_options_for_all_rules
def test_a_replayed_step_is_bit_equal_for_every_rule(both_ways, rule, compile):
    options = OPTIONS | {"algo": rule, "momentum": 0.5, "schedule": "cosine", "compile": compile}
    layers = [6, 400, 350, 3]  # With products products, and both forms of gradient.
    count = both_ways(lambda: randomized(regressor(layers)).finetune(regression(ROWS), **options))
    assert count == ALL_REPLAYED


@pytest.mark.parametrize("name", ZOO)
def test_and_for_every_form_with_every_option(both_ways, name):
    specimen = ZOO[name]
    data = *specimen.data(), 1 + np.arange(ROWS) % 3
    options = OPTIONS | AND_MORE | {"input_noise": 0.1 * (not specimen.has_ids)}
    count = both_ways(
        lambda: specimen.random(weighted=True, dtype="float32").finetune(data, **options)
    )
    assert count == ALL_REPLAYED


@pytest.mark.parametrize(
    ("options", "stages"),
    [
        ({"algo": "layerwise", "freeze": True}, 3),
        ({"algo": "pretrain", "input_dropout": 0.2}, 3),
        ({"algo": "local", "similarity": 0.5}, 1),
        ({"algo": "adam", "recompute": True, "offload": "disk", "offload_weights": "disk"}, 1),
        ({"algo": "adam", "contractive": 0.1}, 1),
    ],
    ids=str,
)
def test_and_for_every_kind_of_stage(both_ways, options, stages):
    count = both_ways(
        lambda: randomized(regressor()).pretrain(regression(ROWS), **OPTIONS | options)
    )
    assert count == stages * ALL_REPLAYED


def test_weights_that_a_callback_sets_reach_the_replay(both_ways):
    def train():
        net = randomized(regressor())
        return net.finetune(
            regression(ROWS), callback=lambda row: randomized(net) and None, **OPTIONS
        )

    assert both_ways(train) == ALL_REPLAYED


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({"loss": lambda output, target: (output - target).square()}, {}),
        ({}, {"micro_batch": 2}),
        ({}, {"precision": "fp16"}),
    ],
    ids=["the caller's code", "pieces", "half precision"],
)
def test_other_steps_run_directly(both_ways, arguments, options):
    assert not both_ways(
        lambda: regressor(**arguments).finetune(regression(ROWS), **OPTIONS | options)
    )


def test_a_recording_that_has_baked_in_a_mask_is_not_used(both_ways, monkeypatch):
    class Unseen:
        @staticmethod
        def call(function, variables):
            return function(*variables.values())

    monkeypatch.setattr(noise, "replay", Unseen)
    options = OPTIONS | {"hidden_dropout": 0.3}
    assert both_ways(lambda: randomized(regressor()).finetune(regression(ROWS), **options)) == 2


def test_a_read_of_a_value_cannot_be_recorded():
    with (recording := replay.Recording()).capturing():
        torch.ones(3).sum().item()
    assert not recording.is_complete


def test_a_replayed_batch_that_overflows_changes_nothing():
    x, y = regression(200)
    y[190] = 1e30
    net, before = regressor(dtype="float32"), regressor(dtype="float32")
    options = {"batch_size": 5, "shuffle": False, "epochs": 1, "keep_best": False, "lr": 1e-4}
    with pytest.raises(DivergenceError, match="at update 39"):
        net.finetune((x, y), regression(), **options)
    assert_same_weights(net, before.finetune((x[:190], y[:190]), **options))


def test_the_plan_counts_a_recording_and_does_without_where_it_must():
    net = regressor([6, 400, 350, 3])
    (free,) = net.plan().stages
    (tight,) = net.plan(memory_budget=free.peak_bytes - 1).stages
    assert free.layout.replays and not tight.layout.replays
    assert tight.layout.choices == free.layout.choices


def test_a_stage_frees_its_recordings(monkeypatch):
    def noting(self):
        made.append(weakref.ref(self))
        return capturing(self)

    made, capturing = [], replay.Recording.capturing
    monkeypatch.setattr(replay.Recording, "capturing", noting)
    gc.disable()
    try:
        regressor().pretrain(regression(), batch_size=2, epochs=1)
        assert made and not any(recording() for recording in made)
    finally:
        gc.enable()
