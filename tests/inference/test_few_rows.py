"""A few rows of a small net take a shortcut, which must never show."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import layerwise
from layerwise import DataError, TrainingWarning
from layerwise.inference.predictor import Predictor

from ..helpers import ignore_advice, regression, regressor

X, Y = regression(64)


def assert_as_the_long_way(predict, rows=X[:3]):
    for _ in range(8):  # Enough to record, and then to replay.
        found, wanted = predict(rows), predict(rows.tolist())
        np.testing.assert_array_equal(found, wanted, strict=True)


@ignore_advice
def test_it_follows_every_change_of_the_model(tmp_path):
    net = regressor(dtype="float32")
    changes = [
        lambda: net.finetune((X * 3, Y + 5), epochs=1),
        lambda: net.save(tmp_path / "net.pkl"),
        lambda: net.finetune((X * 3, Y), epochs=1, offload_weights="disk"),
        lambda: net.find("out", "b").set_value(np.ones(3)),
        lambda: net.load(tmp_path / "net.pkl"),
        lambda: net.to("cpu", "1GB"),
    ]
    for change in changes:
        assert_as_the_long_way(net.predict)
        change()
    assert_as_the_long_way(net.predict)


@ignore_advice
def test_labels_and_probabilities_are_the_same_under_any_mode():
    labels = np.array(["no", "yes"])[(Y[:, 0] > 0).astype(int)]
    net = layerwise.Classifier([6, 8, 2], device="cpu").finetune((X, labels), epochs=1)
    for mode in torch.enable_grad(), torch.inference_mode(), torch.autocast("cpu"):
        with mode:
            assert_as_the_long_way(net.predict)
            assert_as_the_long_way(net.predict_proba)


@ignore_advice
def test_threads_get_their_own_results_without_the_long_way(monkeypatch):
    net = regressor().finetune((X, Y), epochs=1)
    wanted = net.predict(X)
    monkeypatch.delattr(Predictor, "output")
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(net.predict, np.tile(X[:, None], (20, 1, 1))))
    np.testing.assert_allclose(np.concatenate(found), np.tile(wanted, (20, 1)), atol=1e-12)


def test_bad_and_far_rows_are_still_named(prices):
    (x, y), _ = prices
    net = regressor([4, 8, 1], standardize=True).finetune((x, y), epochs=3)
    assert_as_the_long_way(net.predict, x[:1])
    with pytest.raises(DataError, match="NaN in row 0, column 2"):
        net.predict(x[:1] * [1, 1, np.nan, 1])
    for _ in range(2):
        with pytest.warns(TrainingWarning, match="deviations"):
            net.predict(x[:1] * 1e4)


def test_a_deleted_model_is_freed_at_once():
    assert_as_the_long_way((net := regressor()).predict)
    weights = weakref.ref(net._state.network.params[0])
    gc.disable()
    try:
        del net
        assert weights() is None
    finally:
        gc.enable()
