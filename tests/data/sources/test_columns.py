"""Columns go by name, in whatever form they come."""

import contextlib

import numpy as np
import pandas as pd
import pytest

import layerwise
from layerwise import DataError

from ...helpers import assert_same_weights, ignore_advice, regression, regressor

pytestmark = ignore_advice

X, Y = regression(20)
FRAME, TARGETS = pd.DataFrame(X, columns=[*"abcdef"]), pd.DataFrame(Y, columns=[*"uvw"])
BACKWARDS = FRAME[[*"fedcba"]]


class Items:
    def __init__(self, *frames):
        self.frames = frames

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return tuple(frame.iloc[row] for frame in self.frames)


def series(frame):
    return [row for _, row in frame.iterrows()]


FORMS = {
    "series": series,
    "series with text": lambda frame: series(frame.assign(note="text")),
    "mixed orders": lambda frame: series(frame)[:9] + series(frame.iloc[9:, ::-1]),
    "named tuples": lambda frame: list(frame.itertuples()),
    "subset": lambda frame: layerwise.rows(series(frame), slice(None)),
    "dataset": Items,
}


@pytest.fixture(scope="module")
def net():
    return regressor().finetune((FRAME, TARGETS), epochs=1)


@pytest.mark.parametrize("form", FORMS)
def test_rows_with_names_are_matched(form, net):
    np.testing.assert_array_equal(net.predict(FORMS[form](BACKWARDS)), net.predict(X))


@pytest.mark.parametrize("form", [series, Items])
def test_a_row_without_a_column_is_refused_and_one_without_names_goes_by_position(form, net):
    with pytest.raises(DataError, match="no column 'a'"):
        net.predict(form(FRAME.rename(columns={"a": "z"})))
    np.testing.assert_array_equal(net.predict(form(pd.DataFrame(X))), net.predict(X))


@pytest.mark.parametrize("data", [(series(FRAME), series(TARGETS)), Items(FRAME, TARGETS)])
def test_names_are_learned_from_rows(data, net):
    other = regressor().finetune(data, epochs=1)
    assert other.evaluate((BACKWARDS, TARGETS[[*"wvu"]])) == net.evaluate((X, Y))


def test_sequences_may_be_frames():
    net = regressor([6, {"form": "rnn", "size": 2}, 3])
    net.finetune(([FRAME, BACKWARDS], np.stack([Y, Y])), epochs=1)
    np.testing.assert_array_equal(net.predict([BACKWARDS]), net.predict(X[None]))


def test_weights_follow_the_targets_of_their_names():
    net, weights = regressor(weighted=True), TARGETS.abs()
    assert net.evaluate((X, TARGETS, weights[[*"wvu"]])) == net.evaluate((X, Y, np.abs(Y)))


def test_a_resumed_run_matches_columns_by_the_saved_names(path):
    options = {
        "epochs": 2,
        "learning_rate": 1e-3,
        "keep_best": False,
        "save_progress": path,
        "resume": True,
        "validate_every": 1,
        "min_improvement": 0.001,
    }
    with contextlib.closing(regressor().itertrain((FRAME, TARGETS), **options)) as epochs:
        next(epochs)
    resumed = regressor().finetune((BACKWARDS, TARGETS[[*"wvu"]]), **options)
    unsaved = options | {"resume": False, "save_progress": None}
    assert_same_weights(resumed, regressor().finetune((X, Y), **unsaved))


def test_series_with_none_of_the_names_go_by_position_with_a_warning():
    x, y = regression(20)
    net = regressor().finetune(([pd.Series(row, list("abcdef")) for row in x], y), epochs=1)
    with pytest.warns(layerwise.TrainingWarning, match="go by position"):
        found = net.predict([pd.Series(row, list("ghijkl")) for row in x])
    np.testing.assert_array_equal(found, net.predict(x))
