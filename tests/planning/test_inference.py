"""Budgets outside training: predicting, moving, copying and loading."""

import copy

import numpy as np
import pytest

import layerwise
from layerwise import MemoryBudgetError
from layerwise.inference import settling
from layerwise.planning import inference

from ..helpers import (
    assert_same_weights,
    ignore_advice,
    randomized,
    regression,
    regressor,
    weight_bytes,
)

LAYERS = [300, 500, 400, 10]
WEIGHTS = weight_bytes(LAYERS)
X, Y = regression(600, 300, 10)


def on(device, **arguments):
    return randomized(regressor(LAYERS, device=device, dtype="float32", **arguments))


def peak_of_applying(card, budget):
    net, rows = on("card", memory_budget=budget), budget // 5000
    x, y = X[:rows], Y[:rows]  # More than the budget could hold at once.
    np.testing.assert_allclose(net.predict(x), on("cpu").predict(x), atol=1e-5)
    assert net.evaluate((x, y)) == pytest.approx(on("cpu").evaluate((x, y)))
    return card.max_memory_allocated()


def test_applying_a_model_stays_inside_any_budget_that_is_accepted(on_card):
    with pytest.raises(MemoryBudgetError) as caught:
        on_card(peak_of_applying, 1000)
    for budget in caught.value.needed_bytes, WEIGHTS // 2, WEIGHTS + 100_000, 2 * WEIGHTS:
        assert on_card(peak_of_applying, budget) <= budget


def copied_on_a_small_card(card):
    card.capacity = WEIGHTS * 3 // 2
    net = on("card")
    net.predict(X)
    assert_same_weights(copy.deepcopy(net), net)
    return card.memory_allocated()


def test_a_copy_that_does_not_fit_the_card_waits_on_the_host(on_card):
    assert on_card(copied_on_a_small_card) == WEIGHTS


def held_after_loading(card, path):
    net, held = on("card"), []
    net.save(path)
    with pytest.raises(MemoryBudgetError):
        net.load(path, memory_budget=10)
    for then in lambda: net.predict(X), lambda: net.load(path, memory_budget=WEIGHTS // 4):
        then()
        held.append(card.memory_allocated())
    card.capacity = 0
    assert_same_weights(net.load(path, "cpu", "1GB"), on("cpu"))
    return *held, card.memory_allocated()


def test_loading_into_a_model_applies_its_new_budget_and_device(on_card, path):
    assert on_card(held_after_loading, path) == (WEIGHTS, 4 * sum(LAYERS[1:]), 0)


def predicting_on_a_crowded_card(card, room):
    def look(row):
        card.capacity = card.memory_allocated() + room
        return net.predict(X).shape == Y.shape

    net = on("card")
    return len(net.finetune((X, Y), train_batches=1, valid_batches=1, callback=look).history)


def test_predicting_during_a_run_takes_only_what_is_free(on_card):
    assert on_card(predicting_on_a_crowded_card, 200_000) == 1
    with pytest.raises(MemoryBudgetError, match="running stage leaves only"):
        on_card(predicting_on_a_crowded_card, 100)


@ignore_advice
def test_layers_made_for_a_prediction_during_a_run_go_where_its_plan_keeps_them():
    net = layerwise.Regressor([6, 9, 3000, 3000, 3], device="cpu", memory_budget="48MiB")
    x, y = regression()
    epochs = net.itertrain((x, y), algo="layerwise")
    next(epochs)
    with pytest.warns(layerwise.TrainingWarning, match="has not reached the output layer"):
        net.predict(x)
    assert net.find("hid3", "w").place.folder
    with pytest.warns(layerwise.TrainingWarning, match="never trained"):
        epochs.close()


def test_predict_plans_once_for_a_shape_and_again_when_its_settings_change(monkeypatch):
    def counting(model, shape, start):
        planned.append(shape)
        return plan(model, shape=shape, start=start)

    planned, plan = [], inference.plan_inference
    monkeypatch.setattr(settling, "plan_inference", counting)
    net = layerwise.Regressor([16, 64, 1], device="cpu")
    for shape in (1, 16), (500, 16), (3, 7, 16), (1, 16), (1, 7, 16):
        net.predict(np.ones(shape))
    assert planned == [(16,), (7, 16)]
    net.to("cpu", memory_budget="1GB").predict(np.ones((1, 16)))
    assert planned[2:] == [(16,)]


def predicted_on_a_shrinking_card(card):
    net, x = layerwise.Regressor([50, 3000, 50], device="card"), np.ones((256, 50))
    expected = randomized(net).predict(x)
    card.capacity = card.memory_allocated() + 500_000
    return net.predict(x), expected


def test_a_kept_plan_gives_way_when_its_room_is_gone(on_card):
    np.testing.assert_allclose(*on_card(predicted_on_a_shrinking_card), atol=1e-5)
