import io

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from torch import nn

import layerwise
from layerwise import plots

from .helpers import ignore_advice, regression, regressor
from .zoo import ZOO

pytestmark = ignore_advice
matplotlib.use("agg")


@pytest.fixture(autouse=True)
def closing():
    yield
    pyplot.close("all")


def test_curves_break_between_stages_which_are_named():
    net = regressor([6, {"size": 5, "name": r"$\oops$"}, 4, 3]).pretrain(
        regression(), 0.2, epochs=2
    )
    net.finetune(regression(), 0.2, epochs=2, validate_every=2)
    figure = plots.history(net)
    figure.savefig(io.BytesIO())
    train, valid = (line.get_xydata() for line in figure.axes[0].lines)
    np.testing.assert_array_equal(train[:, 0], [1, 2, np.nan, 3, 4, np.nan, 5, 6])
    np.testing.assert_array_equal(valid[-1], [6, net.history[-1]["valid"]["loss"]])
    assert [text.get_text() for text in figure.axes[0].texts] == [r"\$\oops\$", "hid2", "rmsprop"]
    assert len(plots.history(net, net, labels=["a", "b"]).axes[0].lines) == 4


def test_runs_are_compared_by_updates_or_seconds_from_the_loss_before_training(tmp_path):
    train, valid = regression(64), regression(seed=1)
    start = regressor().evaluate(valid)["loss"]
    first = (
        regressor().finetune(train, valid, epochs=2, batch_size=16).finetune(train, valid, epochs=1)
    )
    second = regressor().finetune(train, epochs=1, save_progress=tmp_path / "run.pkl")
    runs = {"_first": first, "second": tmp_path / "run.pkl"}
    axes = plots.history(runs).axes[0]
    _, validated, trained, _ = (line.get_xydata() for line in axes.lines)
    np.testing.assert_array_equal(validated[:, 0], [0, 4, 8, np.nan, 8, 10])
    assert validated[0, 1] == pytest.approx(start)
    assert trained[0].tolist() == pytest.approx([0, regressor().evaluate(train)["loss"]])
    assert axes.get_legend().get_texts()[0].get_text() == "_first training"
    timed = plots.history(runs, x="seconds").axes[0].lines[2].get_xdata()
    assert timed.tolist() == [0, second.history[0]["seconds"]]


def test_a_plan_shows_each_stages_peak_and_the_budget():
    plan = regressor([600, 900, 800, 3]).plan("layerwise", memory_budget="1GiB")
    peaks, budget = plots.plan(plan).axes[0].collections
    assert [x[0, 1] * 2**20 for x in peaks.get_segments()] == [x.peak_bytes for x in plan.stages]
    assert budget.get_segments()[0][0, 1] == 1024


def test_a_filter_is_a_units_incoming_weights():
    net = regressor([6, 4, 3])
    sheet = plots.filters(net, "hid1", (2, 3)).axes[0].images[0].get_array()
    unit = net.find("hid1", "w").get_value()[:, 1].reshape(2, 3)
    np.testing.assert_allclose(sheet[:2, 4:], 0.5 + unit / np.abs(unit).max() / 2)
    for other in ZOO["conv2"].new(), ZOO["conv1"].new(), regressor([(3, 8, 8), nn.Conv2d(3, 5, 3)]):
        plots.filters(other).savefig(io.BytesIO())


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (lambda: plots.history(regressor()), "no history"),
        (
            lambda: plots.history(regressor().finetune(regression(), epochs=1), metric="acc"),
            "it has loss, err",
        ),
        (lambda: plots.filters(regressor(), 1, (2, 2)), "6 weights"),
        (lambda: plots.filters(regressor(), "in"), "no weights"),
        (lambda: plots.plan(regressor()), "net.plan"),
    ],
)
def test_what_cannot_be_drawn_is_named_and_leaves_no_figure(draw, words):
    with pytest.raises(layerwise.Error, match=words):
        draw()
    assert not pyplot.get_fignums()
