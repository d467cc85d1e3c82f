"""Validation never uses a row that trains, or one that overlaps such a row."""

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import layerwise
from layerwise.data.sources.selections import hold_out_stretches

from ..helpers import ignore_advice, is_training, regressor

pytestmark = ignore_advice

ROWS = 1000
X = np.random.default_rng(0).normal(size=(ROWS, 6))
NUMBERS = np.arange(2.0, ROWS + 2)[:, None]  # As targets, they tell the rows apart.


def rows_used(data, calls=("finetune",), inputs=6, **options):
    """Return the rows that trained, those that were only evaluated, and the net."""
    trained, evaluated = set(), set()

    def loss(output, target):
        if target.min() >= 2:  # Or it is a trial on dummy rows.
            (trained if is_training(output) else evaluated).update(target[:, 0].tolist())
        return (output - target / ROWS) ** 2

    net = regressor([inputs, 4, 1], loss=loss)
    for call in calls:
        getattr(net, call)(data, callback=lambda row: row["epoch"] == 2, **options)
    return trained, evaluated, net


def batches(size=20):
    return [
        (X[start : start + size], NUMBERS[start : start + size]) for start in range(0, ROWS, size)
    ]


class WithoutLength:
    def __iter__(self):
        return iter(batches())


def loader(**arguments):
    return DataLoader(TensorDataset(torch.tensor(X), torch.tensor(NUMBERS)), 20, **arguments)


FORMS = {
    "arrays": lambda: (X, NUMBERS),
    "a list of batches": batches,
    "batches without a length": WithoutLength,
    "a loader": loader,
    "a loader that shuffles": lambda: loader(shuffle=True, generator=torch.Generator()),
}


@pytest.mark.parametrize("form", FORMS)
def test_both_calls_hold_out_the_same_rows(form):
    trained, validated, net = rows_used(FORMS[form](), ("pretrain", "finetune"))
    assert not trained & validated
    assert len(validated) == 200 and 700 <= len(trained) <= 800
    assert all(row["valid"] for row in net.history)


def test_a_file_is_split_as_an_array_is(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        x = file.create_dataset("x", data=X, chunks=(50, 6))
        assert rows_used((x, NUMBERS))[:2] == rows_used((X, NUMBERS))[:2]


@pytest.mark.parametrize("valid", [None, 0.1])
@pytest.mark.parametrize("order", [slice(None), np.random.default_rng(0).permutation(985)])
def test_no_held_out_window_shares_a_frame_with_a_training_one(valid, order):
    data = layerwise.rows((layerwise.windows(X, 16), NUMBERS[:985]), order)
    trained, validated, _ = rows_used(data, inputs=96, valid=valid)
    assert np.abs(np.subtract.outer(list(trained), list(validated))).min() == 16
    assert len(trained) > 700 and len(validated) > 90


def test_windows_that_leave_no_room_for_a_gap_all_train_or_are_refused():
    data = layerwise.windows(X[:160], 100), NUMBERS[:61]
    trained, _, net = rows_used(data, inputs=600)
    assert len(trained) == 61 and net.history[-1]["valid"] is None
    with pytest.raises(layerwise.DataError, match="61 windows with a gap of 99"):
        rows_used(data, inputs=600, valid=0.2)


def test_batches_that_differ_at_each_pass_are_never_called_validation():
    random = np.random.default_rng(0)

    def draw():
        rows = random.integers(ROWS, size=20)
        return X[rows], NUMBERS[rows]

    class Reshuffled:
        def __iter__(self):
            return (draw() for _ in range(50))

    for data in draw, Reshuffled():
        assert not any(row["valid"] for row in rows_used(data)[2].history)


def test_an_iterable_without_an_end_gets_epochs_that_end():
    class Endless:
        def __iter__(self):
            while True:
                yield X[:2], NUMBERS[:2]

    assert [row["updates"] for row in rows_used(Endless())[2].history] == [100, 200]


def test_a_loader_over_sorted_classes_trains_on_every_class():
    shuffled = FORMS["a loader that shuffles"]()
    assert rows_used(shuffled)[:2] == rows_used((X, NUMBERS))[:2]


def test_a_short_series_holds_out_its_end():
    data = layerwise.windows(X[:400], 100), NUMBERS[:301]
    trained, validated, _ = rows_used(data, inputs=600, valid=0.1)
    assert (max(trained) + 100, max(validated)) == (min(validated), NUMBERS[300])


@pytest.mark.parametrize("options", [{"epochs": 1}, {"callback": bool}], ids=["all", "a share"])
def test_a_few_rows_with_weight_are_enough(options):
    weights = np.arange(ROWS) == 501
    for seed in range(8):
        net = regressor([6, 1], weighted=True, rng=seed).finetune((X, NUMBERS, weights), **options)
        assert net.predict(X[501:502]) > 0


def test_with_epochs_all_rows_train_and_none_validate():
    trained, _, net = rows_used((X, NUMBERS), epochs=2)
    assert len(trained) == ROWS
    assert [(row["valid"], row["best"]) for row in net.history] == [(None, False)] * 2


@pytest.mark.parametrize(
    "option",
    [{"patience": 3}, {"schedule": "plateau"}, {"metrics": {"m": lambda a, b: 0}}],
    ids=["patience", "plateau", "metrics"],
)
def test_unless_an_option_needs_validation(option):
    trained, validated, _ = rows_used((X, NUMBERS), epochs=2, **option)
    assert (len(trained), len(validated), trained & validated) == (800, 200, set())


@pytest.mark.parametrize("total", [7, 50, 333, 10_000])
@pytest.mark.parametrize("gap", [0, 1, 7])
def test_stretches_are_sorted_apart_and_waste_only_the_gaps(total, gap):
    if (found := hold_out_stretches(0.2, total, gap, seed=1)) is None:
        assert total < 6 * gap
        return
    kept, held = (part.all_rows() for part in found)
    assert all(
        (np.diff(rows) > 0).all() and rows[0] >= 0 and rows[-1] < total for rows in (kept, held)
    )
    nearest = np.abs(np.arange(total)[:, None] - held).min(axis=1)
    np.testing.assert_array_equal(kept, np.flatnonzero(nearest > gap))
