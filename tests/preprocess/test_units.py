"""Standardizing works in the precision of the caller's data."""

import numpy as np
import pandas as pd
import pytest
import torch

import layerwise
from layerwise.sklearn import LayerwiseRegressor

from ..helpers import ignore_advice, regression, regressor

pytestmark = ignore_advice

X, Y = regression(80)
SMALL = np.round(30 * X[:, :1]).astype(np.int64)
OFFSET = 1_700_000_000
QUICK = {"algo": "adam", "learning_rate": 0.02, "epochs": 5, "batch_size": 16}


def trained(x, y):
    net = regressor([x.shape[1], 8, y.shape[1]], standardize=True, dtype="float32")
    return net.finetune((x, y), **QUICK)


@pytest.mark.parametrize("dtype", [np.int64, np.uint32, np.float64])
def test_an_offset_of_the_targets_only_shifts_the_predictions(dtype):
    dates = (OFFSET + SMALL).astype(dtype)
    net, near = trained(X, dates), trained(X, SMALL)
    want = near.predict(X)
    assert want.dtype == np.float32
    exported = net.to_torch()(torch.from_numpy(X)).detach().numpy()
    for found in net.predict(X), net.feed_forward(X)["out:out"], exported:
        np.testing.assert_allclose(found - OFFSET, want, atol=1e-3)
    assert net.score(X, dates) == pytest.approx(near.score(X, SMALL), abs=1e-5)
    with pytest.warns(layerwise.TrainingWarning, match="out has dtype float32"):
        net.predict(X, out=np.empty((80, 1), np.float32))


def test_an_offset_of_the_inputs_changes_nothing(tmp_path):
    dates = (OFFSET + SMALL).astype(np.float64)
    net, want = trained(dates, Y), trained(SMALL, Y).predict(SMALL)
    np.testing.assert_allclose(net.predict(dates), want, atol=1e-5)
    np.testing.assert_allclose(net.to_torch()(torch.from_numpy(dates)).detach(), want, atol=1e-5)


def test_onnx_takes_and_gives_dates_in_float64(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    dates = (OFFSET + SMALL).astype(np.float64)
    (net := trained(dates, -dates)).export(tmp_path / "net.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"x": dates})
    np.testing.assert_allclose(found, net.predict(dates), rtol=0, atol=1e-3)


def test_an_autoencoder_gives_dates_back():
    def made(x):
        net = layerwise.Autoencoder([1, 4, 1], standardize=True, device="cpu").finetune(x, **QUICK)
        return net.decode(net.encode(x))

    np.testing.assert_allclose(made(OFFSET + SMALL) - OFFSET, made(SMALL), atol=1e-3)


def test_an_estimator_predicts_whole_dates():
    model = LayerwiseRegressor((8,), epochs=3, batch_size=16, random_state=0)
    want = model.fit(X, SMALL[:, 0]).predict(X)
    found = model.fit(X, OFFSET + SMALL[:, 0]).predict(X)
    np.testing.assert_allclose(found - OFFSET, want, atol=1e-3)


def as_frame(x):
    return pd.DataFrame(x).astype({0: np.float64})


@pytest.mark.parametrize(
    ("form", "step"),
    [
        (np.float32, 2.0**-23),
        (as_frame, 2.0**-23),
        (np.float16, 2.0**-11),
        (lambda x: torch.tensor(x).bfloat16(), 2.0**-8),
    ],
)
def test_a_column_that_differs_by_its_own_rounding_is_constant(form, step):
    x, later = X.copy(), X.copy()
    x[:, 5], later[:, 5] = 1 - step * (X[:, 5] > 0), 1 - 4 * step - 1e-3
    net = trained(form(x), Y)
    assert np.abs(net.predict(form(later)) - net.predict(form(x))).max() < 0.02


def test_the_same_differences_are_signal_in_float64():
    x, y = 1 - 2.0**-23 * (X[:, :1] > 0).astype(np.float64), 1.0 * (X[:, :1] > 0)
    assert trained(x, y).score(x, y) > 0.9


@pytest.mark.parametrize(
    ("dtype", "start", "step"), [(np.float32, OFFSET, 128), (np.float16, 2021, 1)]
)
def test_steps_of_whole_numbers_are_signal_in_any_dtype(dtype, start, step):
    y = np.arange(80)[:, None] % 3
    x = (start + step * y).astype(dtype)
    assert trained(x, y).score(x, y) > 0.9


def test_a_constant_that_is_in_doubt_draws_a_warning():
    with pytest.warns(layerwise.TrainingWarning, match="column 0 differs only in the last bits"):
        trained((1 + 2.0**-23 * (np.arange(80)[:, None] % 5)).astype(np.float32), Y)


def test_only_data_that_is_too_fine_for_float32_leaves_it(path):
    latitudes = 37.77 + 0.02 * X[:, :1].astype(np.float64)
    for y in latitudes, (OFFSET + 100 * SMALL).astype(np.float32), np.full((80, 1), OFFSET):
        assert trained(X, y).predict(X).dtype == np.float32
    trained(X, OFFSET + SMALL).save(path)
    assert layerwise.load(path).predict(X).dtype == np.float64
