"""Intervals by split conformal prediction, and the variance of "gll"."""

import io

import numpy as np
import pandas as pd
import pytest

import layerwise
from layerwise import ConfigurationError, DataError
from layerwise.cli import main
from layerwise.sklearn import LayerwiseRegressor

from ..helpers import ignore_advice

pytestmark = ignore_advice


def noisy(rows, seed):
    """Two targets in unlike units, whose noise grows with the first input."""
    random = np.random.default_rng(seed)
    x = random.uniform(0, 1, (rows, 3))
    noise = (0.03 + 0.3 * x[:, :1]) * random.normal(size=(rows, 2))
    return x, (x[:, 1:] + noise) * [1e-3, 1e4] + [0, 5e4]


TRAIN, VALID, TEST = noisy(1500, 0), noisy(499, 1), noisy(3000, 2)


def trained(valid=VALID, loss=None, **options):
    net = layerwise.Regressor([3, 32, "auto"], loss, device="cpu")
    return net.finetune(TRAIN, valid, **{"epochs": 3} | options)


def is_covered(net, x, y):
    lower, upper = net.predict_interval(x)
    return (lower <= y) & (y <= upper)


@pytest.mark.parametrize("loss", [None, lambda y, t: (y - t).abs() / t.new_tensor([1e-3, 1e4])])
def test_the_width_is_the_conformal_quantile_of_the_validation_errors_and_is_saved(loss):
    net = trained(loss=loss)
    net.save(file := io.BytesIO())
    for model in net, layerwise.load(io.BytesIO(file.getvalue())), net.widen(1, 40):
        lower, upper = model.predict_interval(TEST[0], coverage=0.8)
        wanted = np.sort(abs(net.predict(VALID[0]) - VALID[1]), axis=0)[399]
        np.testing.assert_allclose(upper - net.predict(TEST[0]), np.tile(wanted, (3000, 1)), 1e-4)
        np.testing.assert_allclose(upper - lower, np.tile(2 * wanted, (3000, 1)), 1e-4)


def test_gll_covers_quiet_and_noisy_rows_alike_in_the_callers_units():
    net, (x, y) = trained(loss="gll", epochs=40), TEST
    for third in x[:, 0] < 1 / 3, x[:, 0] > 2 / 3:
        assert is_covered(net, x[third], y[third]).mean(axis=0) == pytest.approx(0.9, abs=0.05)
    mean, std = net.predict(x, return_std=True)
    np.testing.assert_array_equal(mean, net.predict(x))
    truth = (0.03 + 0.3 * x[:, :1]) * [1e-3, 1e4]
    assert np.median(std / truth, axis=0) == pytest.approx(1, abs=0.12)


def test_the_reported_variance_is_the_one_that_the_loss_used():
    net = layerwise.Regressor([3, 4, 2], "gll", covar_eps=0.04, standardize=False)
    net.find("covar", "b").set_value([-30, 50])
    np.testing.assert_allclose(
        net.predict(TEST[0][:1], return_std=True)[1] ** 2, [[0.04, 50]], 1e-6
    )
    np.testing.assert_allclose(net.feed_forward(TEST[0][:1])["covar:out"], [[0.04, 50]], 1e-6)


def test_stale_intervals_are_made_again_or_refused():
    net = trained()
    first = net.predict_interval(TEST[0])[0]
    assert (
        net.finetune(TRAIN, VALID, keep_best=False, epochs=2).predict_interval(TEST[0])[0] != first
    ).all()
    net.find("out", "b").set_value([1, 1])
    with pytest.raises(DataError, match=r"weights have changed.*calibrate"):
        net.predict_interval(TEST[0])
    with pytest.raises(DataError, match="no call has validated"):
        net.finetune(TRAIN, epochs=1).predict_interval(TEST[0])
    with pytest.raises(DataError, match="has trained on the rows of the last validation"):
        net.finetune(VALID, epochs=1).predict_interval(TEST[0])
    with pytest.raises(DataError, match="has trained on these rows"):
        net.calibrate(VALID)
    assert is_covered(net.calibrate(noisy(999, 3)), *TEST).mean() == pytest.approx(0.9, abs=0.025)


def test_a_finished_run_keeps_its_intervals(path):
    first, second = (trained(save_progress=path, resume=True) for _ in range(2))
    np.testing.assert_array_equal(first.predict_interval(TEST[0]), second.predict_interval(TEST[0]))


def test_rows_without_weight_do_not_count_and_too_few_are_refused_with_the_number():
    x, y = noisy(30, 5)
    net, y[19:] = layerwise.Regressor([3, 2], weighted=True), np.nan
    net.calibrate((x, y, np.arange(30) < 19))
    np.testing.assert_allclose(
        net.predict_interval(x[:1], 0.95)[1], [abs(y[:19]).max(axis=0)], 1e-6
    )
    with pytest.raises(DataError, match=r"0.99 needs 99 calibration rows, and the model has 19"):
        net.predict_interval(x, 0.99)
    for call in lambda: net.predict_interval(x, 90), lambda: net.predict(x, return_std=True):
        with pytest.raises(ConfigurationError, match=r"between 0 and 1|loss='gll'"):
            call()


def test_many_errors_are_sampled_evenly():
    y = np.linspace(0, 1, 200_000)
    net = layerwise.Regressor([1, 1]).calibrate((y, y))
    assert len(net._state.calibration.scores) == 2**16
    assert net.predict_interval([[0]])[1].item() == pytest.approx(0.9, abs=0.005)


def test_the_estimator_and_the_command_give_intervals(tmp_path, monkeypatch):
    (x, y), (tx, ty) = ((x, y[:, 1]) for x, y in (TRAIN, TEST))
    estimator = LayerwiseRegressor((8, 8), 0).fit(x, y)
    assert is_covered(estimator, tx, ty).mean() == pytest.approx(0.9, abs=0.05)
    assert is_covered(estimator.calibrate(tx, ty), tx, ty).mean() == pytest.approx(0.9, abs=0.002)
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(x, columns=list("abc")).assign(y=y).to_csv("t.csv", index=False)
    line = "train t.csv --target y --valid 0.2 --epochs 2 --output net.pkl"
    assert main(line.split()) == 0
    for output in "y.csv", "y.npy":
        assert main(f"predict net.pkl --x t.csv --interval 0.9 --output {output}".split()) == 0
    net = layerwise.load("net.pkl")
    wanted = np.hstack([net.predict("t.csv"), *net.predict_interval("t.csv")])
    np.testing.assert_allclose(pd.read_csv("y.csv")[["y", "y_lower", "y_upper"]], wanted, 1e-6)
    np.testing.assert_array_equal(np.load("y.npy")[:, 0], wanted)


def test_a_part_of_the_trained_rows_is_known_in_any_order():
    net, some = trained(), tuple(part[900:600:-1] for part in TRAIN)
    with pytest.raises(DataError, match="has trained on these rows"):
        net.calibrate(some)
    with pytest.warns(layerwise.TrainingWarning, match="earlier call has trained"):
        net.finetune(tuple(part[:500] for part in TRAIN), some, epochs=1)
    for model in net, trained(valid=some):
        with pytest.raises(DataError, match="has trained on the rows of the last validation"):
            model.predict_interval(TEST[0])
    mixed = tuple(np.concatenate([a, b[:20]]) for a, b in zip(VALID, TRAIN, strict=True))
    assert 0.85 < is_covered(net.calibrate(mixed), *TEST).mean() < 0.95


def test_rows_that_repeat_by_nature_are_not_taken_for_trained_ones():
    x, y = (part.round() for part in (TRAIN[0], TRAIN[0][:, :2] * 3))
    net = layerwise.Regressor([3, 8, 2]).finetune((x[:900], y[:900]), (x[900:], y[900:]), epochs=3)
    assert is_covered(net, x, y).mean() > 0.85


def test_another_loss_or_any_edited_weight_ends_the_intervals():
    (net := trained(loss="gll")).set_loss("mse")
    with pytest.raises(DataError, match="no intervals"):
        net.predict_interval(TEST[0])
    weight = net.calibrate(VALID).find(1, "w")
    (values := weight.get_value())[-1, -1] += 1
    weight.set_value(values)
    with pytest.raises(DataError, match="weights have changed"):
        net.predict_interval(TEST[0])


def test_recordings_with_another_lookahead_are_refused():
    def data(x, y, lookahead):
        return layerwise.recordings([x], [y], window=3, lookahead=lookahead)

    net = layerwise.Regressor(["auto", 8, "auto"]).finetune(data(*TRAIN, 1), epochs=1)
    with pytest.raises(DataError, match="lookahead=1, but these recordings have 0"):
        net.calibrate(data(*VALID, 0))
