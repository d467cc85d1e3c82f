import errno

import numpy as np
import pytest

from layerwise.planning import placement
from layerwise.system import host

from ..helpers import (
    Watched,
    assert_same_weights,
    ignore_advice,
    randomized,
    regression,
    regressor,
    weights,
)

DATA = regression()
VALID = regression(37, seed=3)


def test_three_epochs_with_defaults_keep_the_trained_weights():
    net = regressor()
    train, valid = net.train(DATA, DATA, epochs=3)
    assert [row["valid"] is not None for row in net.history] == [False, False, True]
    assert (train, valid) == (net.history[-1]["train"], net.history[-1]["valid"])
    assert net.evaluate(DATA) == pytest.approx(valid)
    assert valid["loss"] < regressor().evaluate(DATA)["loss"]


def test_itertrain_yields_the_latest_validation():
    net = regressor()
    yielded = [valid["loss"] for _, valid in net.itertrain(DATA, DATA, epochs=5, validate_every=2)]
    seen = [row["valid"]["loss"] for row in net.history if row["valid"]]
    start = regressor().evaluate(DATA)["loss"]
    assert yielded == pytest.approx([start, seen[0], seen[0], seen[1], seen[2]])


@ignore_advice
@pytest.mark.parametrize(
    ("method", "options", "epochs"),
    [
        ("finetune", {}, 11),
        ("train", {}, 60),
        ("finetune", {"patience": 0}, 1),
        ("finetune", {"patience": 2, "validate_every": 3}, 9),
        ("finetune", {"patience": None, "epochs": 14}, 14),
        ("finetune", {"patience": 2, "learning_rate": 1e-4, "min_improvement": 0.5}, 3),
    ],
)
def test_a_stage_stops_once_more_than_patience_validations_miss(method, options, epochs):
    net = regressor([6, 3])
    getattr(net, method)(DATA, **{"learning_rate": 0, "batch_size": 0} | options)
    assert len(net.history) == epochs


@ignore_advice
@pytest.mark.parametrize("keep_best", [True, False])
def test_keep_best_ends_with_the_lowest_validation_loss(keep_best):
    net, by_epoch = regressor(), []
    net.finetune(
        DATA,
        VALID,
        learning_rate=0.05,
        patience=2,
        min_improvement=0.3,
        keep_best=keep_best,
        callback=lambda row: by_epoch.append(weights(net)),
    )
    losses = [row["valid"]["loss"] for row in net.history]
    best = int(np.argmin(losses))
    assert best < len(losses) - 1
    assert [row["best"] for row in net.history] == [
        x == min(losses[: i + 1]) for i, x in enumerate(losses)
    ]
    assert_same_weights(net, by_epoch[best if keep_best else -1])


def test_a_callback_ends_the_stage_which_is_then_validated():
    net = regressor()
    net.train(DATA, DATA, algo="layerwise", callback=lambda row: row["epoch"] == 2)
    assert [(row["stage"], row["valid"] is not None) for row in net.history] == [
        (stage, is_last) for stage in (1, 2, 3) for is_last in (False, True)
    ]


@ignore_advice
@pytest.mark.parametrize("batch_size", [0, 32, 1000])
def test_the_validation_loss_does_not_depend_on_the_batch_size(batch_size):
    net = randomized(regressor())
    _, valid = net.train(regression(100), VALID, epochs=1, learning_rate=0, batch_size=batch_size)
    assert valid["loss"] == pytest.approx(
        ((net.predict(VALID[0]) - VALID[1]) ** 2).mean(), abs=1e-12
    )


def batches_read(calls=1, **options):
    reads, net = [], regressor()
    x, y = DATA
    for _ in range(calls):
        net.finetune((x, Watched(y, reads.append)), VALID, **options)
    return [rows.tolist() for rows in reads]


def test_each_epoch_and_each_call_has_its_own_order_of_all_rows():
    batches = batches_read(calls=2, epochs=2)
    assert [len(rows) for rows in batches] == [32, 32, 32, 7] * 4
    assert sorted(np.concatenate(batches[4:8])) == list(range(103))
    assert len({tuple(rows) for rows in batches}) == 16


def test_short_epochs_go_on_where_the_last_one_ended():
    batches = batches_read(epochs=2, train_batches=3, shuffle=False)
    assert [rows[0] for rows in batches] == [0, 32, 64, 96, 0, 32]


def test_valid_batches_takes_the_same_rows_from_all_over():
    reads = []
    x, y = DATA
    regressor().finetune(
        DATA, (x, Watched(y, reads.append)), epochs=1, batch_size=4, valid_batches=1
    )
    del reads[0]  # The call first looks for rows that it trains on.
    assert [rows.tolist() for rows in reads] == [[0, 25, 51, 77]] * 2


@ignore_advice
@pytest.mark.parametrize("is_refused", [False, True])
def test_best_weights_take_one_scratch_file_or_else_memory(monkeypatch, is_refused):
    def train():
        x, y = regression()
        return regressor().finetune((x, y), (x, y / 2), epochs=12, learning_rate=0.002)

    def reserving(file, size):
        sizes.append(size)
        if is_refused:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        reserve(file, size)

    expected, sizes, reserve = train(), [], host.reserve
    monkeypatch.setattr(placement, "_BEST_ON_DISK_FROM_BYTES", 1)
    monkeypatch.setattr(host, "reserve", reserving)
    assert_same_weights(train(), expected)
    # After a refusal in a file that other stores have begun, it tries a new one.
    assert sizes[: 1 if is_refused else None] == [8 * sum(param.size for param in expected.params)]
    assert not expected.history[-1]["best"] and any(row["best"] for row in expected.history)
