"""Memory on the simulated card, with the garbage collector off."""

import contextlib
import copy
import logging

import numpy as np
import pytest

import layerwise

from ..helpers import Watched, assert_same_weights, regression, weight_bytes, weights

LAYERS = [512, 700, 600, 500, 16]
DATA = regression(64, 512, 16)
OPTIONS = {"epochs": 1, "momentum": 0.9}


def in_use_when_freed(card, way_out):
    """Bytes on the card as each stage logs its end, and while the caller holds any exception."""
    seen, caches_emptied = [], card.empty_cache_calls
    handler = logging.Handler()
    handler.emit = lambda record: "freed" in record.msg and seen.append(card.memory_allocated())
    logger = logging.getLogger("layerwise")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    net, held = layerwise.Regressor(LAYERS, device="card"), None
    try:
        way_out(card, net)
    except Exception as error:
        held = error
    logger.removeHandler(handler)
    assert card.empty_cache_calls - caches_emptied >= len(seen)
    return seen, card.memory_allocated(), type(held).__name__


def finish(card, net):
    net.pretrain(DATA, **OPTIONS).finetune(DATA, **OPTIONS)


def close_early(card, net):
    with contextlib.closing(net.itertrain(DATA, algo="layerwise", **OPTIONS)) as epochs:
        next(epochs)


def raise_in_callback(card, net):
    net.pretrain(DATA, callback=lambda row: 1 / (row["stage"] - 2) > 0, **OPTIONS)


def raise_in_loss(card, net):
    def divide(output, target):
        return 1 / 0 if output.requires_grad else output - target

    def loss(output, target):
        try:
            return divide(output, target)
        except ZeroDivisionError as error:
            raise KeyError from error

    net.set_loss(loss)
    net.pretrain(DATA, **OPTIONS)


def raise_in_second_piece(card, net):
    def fail(rows):
        if rows[0] == 8:
            raise ZeroDivisionError

    x, y = DATA
    net.pretrain((x, Watched(y, fail)), DATA, shuffle=False, micro_batch=8, **OPTIONS)


def diverge(card, net):
    net.pretrain(DATA, subalgo="sgd", learning_rate=1e6, epochs=9)


@pytest.mark.parametrize(
    ("way_out", "depths", "error"),
    [
        (finish, [1, 2, 4, 4], "NoneType"),
        (close_early, [1], "NoneType"),
        (raise_in_callback, [1, 2], "ZeroDivisionError"),
        (raise_in_loss, [1], "KeyError"),
        (raise_in_second_piece, [1], "ZeroDivisionError"),
        (diverge, [1], "DivergenceError"),
    ],
)
def test_after_each_stage_only_weights_remain(on_card, way_out, depths, error):
    expected = [weight_bytes(LAYERS[: depth + 1]) for depth in depths]
    assert on_card(in_use_when_freed, way_out) == (expected, expected[-1], error)


def peak_of_finetuning(card, rows, options):
    net = layerwise.Regressor([2048, 3072, 2048, 16], device="card")
    net.finetune(regression(rows, 2048, 16), valid_batches=1, lr=1e-4, **OPTIONS | options)
    return card.max_memory_allocated(), net.history[-1]["peak_bytes"]


def test_a_small_batch_holds_weights_and_state_but_no_gradient(on_card):
    peak, reported = on_card(peak_of_finetuning, 32, {})
    assert reported == peak < 4 * weight_bytes([2048, 3072, 2048, 16]) + 20 * 2**20


def peak_of_accumulating(card, accum_steps):
    net = layerwise.Regressor([64, 64, 16], device="card")
    net.finetune(regression(2048, 64, 16), batch_size=32, accum_steps=accum_steps, **OPTIONS)
    return card.max_memory_allocated()


def test_accumulating_more_batches_takes_no_more_memory(on_card):
    assert on_card(peak_of_accumulating, 64) == on_card(peak_of_accumulating, 2)


def peak_of_validating(card, rows):
    valid = regression(rows, 512, 16)
    layerwise.Regressor(LAYERS, device="card").finetune(DATA, valid, **OPTIONS).predict(valid[0])
    return card.max_memory_allocated()


def test_a_large_validation_set_takes_no_more_memory(on_card):
    assert on_card(peak_of_validating, 50 * 64) == on_card(peak_of_validating, 64)


def left_after_each_model(card):
    left = []
    for _ in range(20):
        layerwise.Regressor([6, 9, 9, 3], device="card").pretrain(regression(8), **OPTIONS)
        left.append(card.memory_allocated())
    return left


def test_twenty_models_leave_nothing(on_card):
    assert on_card(left_after_each_model) == [0] * 20


def whole_job(card, device, path):
    x, y = regression()
    data = x, y.argmax(axis=1), np.linspace(0, 2, len(x))
    options = OPTIONS | {
        "hidden_dropout": 0.2,
        "input_noise": 0.1,
        "weight_l2": 0.1,
        "micro_batch": 9,
    }
    options |= {
        "max_global_norm": 0.1,
        "save_progress": path,
        "resume": True,
        "learning_rate": 0.01,
    }
    for epochs in 1, 2:
        net = layerwise.Classifier([6, 80, 80, 3], weighted=True, device=device, standardize=True)
        net.pretrain(data, **options | {"stage_options": [{}, {"epochs": epochs}]})
    twin = copy.deepcopy(net).to("cpu")
    assert twin.score(*data) == net.score(*data) == layerwise.load(path, device).score(*data)
    result = weights(net)
    net.to("cpu")
    assert card.memory_allocated() == 0
    return result


def test_the_card_gives_the_cpus_result_and_its_files_open_without_it(on_card, tmp_path):
    on_device = on_card(whole_job, "card", tmp_path / "card.pkl")
    assert_same_weights(on_device, on_card(whole_job, "cpu", tmp_path / "cpu.pkl"), 1e-5)
    assert_same_weights(on_device, layerwise.load(tmp_path / "card.pkl"))
