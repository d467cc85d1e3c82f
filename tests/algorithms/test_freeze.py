import shutil
from types import SimpleNamespace
from unittest import mock

import numpy as np

import layerwise
from layerwise.system import limits

from ..helpers import (
    Watched,
    assert_same_weights,
    ignore_advice,
    regression,
    regressor,
    weight_bytes,
    weights,
)

pytestmark = ignore_advice

DATA, VALID = regression(), regression(37, seed=3)
OPTIONS = {"epochs": 2, "learning_rate": 0.01, "momentum": 0.5, "freeze": True}


def test_frozen_stages_equal_shallow_nets_trained_on_the_features():
    net = regressor([6, 9, (8, "tanh"), 3])
    expected, (x, y) = weights(net), DATA
    options = {"epochs": 2, "learning_rate": 0.01, "shuffle": False, "weight_l2": 0.1}
    for name, hidden in ("hid1", 9), ("hid2", (8, "tanh")):
        shallow = regressor([x.shape[1], hidden, 3])
        shallow.params[0].set_value(expected[f"{name}.w"])
        w, b, head_w, head_b = weights(shallow.finetune((x, y), **options)).values()
        expected |= {f"{name}.w": w, f"{name}.b": b, "out.w": head_w, "out.b": head_b}
        x = np.maximum(x @ w + b, 0)
    assert_same_weights(net.pretrain(DATA, freeze=True, **options), expected, 1e-12)


def features_kept(card, host_bytes, disk_bytes):
    """Where the features went, how often the inputs were read in stage 2, and the result."""
    net, reads = regressor([6, 40, 8, 3], device="card"), []
    x, y = regression(1000)
    x = Watched(x, lambda rows: len(net.history) >= 2 and reads.append(len(rows)))
    options = OPTIONS | {
        "batch_size": 250,
        "valid_batches": 1,
        "hidden_dropout": 0.1,
        "input_noise": 0.1,
    }
    with (
        mock.patch.object(limits, "free_bytes", lambda: host_bytes),
        mock.patch.object(shutil, "disk_usage", lambda folder: SimpleNamespace(free=disk_bytes)),
    ):
        layout = net.plan("layerwise", rows=1000, **options).stages[1].layout
        net.pretrain((x, y), regression(400, seed=3), **options)
    return layout.choices.cached_features and layout.placement.features, sum(reads), weights(net)


def test_features_go_to_the_host_else_to_disk_else_are_recomputed(on_card):
    results = [on_card(features_kept, *room) for room in [(10**9, 0), (10**5, 10**9), (10**5, 0)]]
    assert [result[:2] for result in results] == [("cpu", 1000), ("disk", 1000), (False, 2000)]
    assert_same_weights(results[1][2], results[0][2])
    assert_same_weights(results[2][2], results[0][2], 1e-9)


def on_card_in_each_stage(card, layers):
    net, seen = layerwise.Regressor(layers, device="card", standardize=False), []
    options = {"epochs": 1, "subalgo": "sgd", "lr": 1e-4, "batch_size": 2, "freeze": True}
    net.pretrain(
        regression(4, 50, 20), callback=lambda row: seen.append(card.memory_allocated()), **options
    )
    return seen


def test_only_the_trained_layer_and_its_head_are_on_the_card(on_card):
    assert on_card(on_card_in_each_stage, [50, 60, 70, 80, 20]) == [
        weight_bytes([inputs, width, 20]) for inputs, width in [(50, 60), (60, 70), (70, 80)]
    ]


def test_input_noise_falls_on_each_stages_own_input():
    def second_stage_with(**noise):
        return regressor([6, 9, 8, 3]).pretrain(DATA, stage_options=[{}, noise], **OPTIONS)

    noisy = second_stage_with(input_noise=0.5)
    assert_same_weights(noisy, second_stage_with(noise={"hid1:out": 0.5}))
    assert (weights(noisy)["hid2.w"] != weights(second_stage_with())["hid2.w"]).any()
