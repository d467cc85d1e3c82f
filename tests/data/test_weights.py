"""What a weight means: so many copies of a row, and at 0, no row at all."""

import numpy as np
import pandas as pd
import pytest
from torch import nn

import layerwise

from ..helpers import (
    assert_same_weights,
    classification,
    classifier,
    ignore_advice,
    randomized,
    regression,
    regressor,
    weights,
)

pytestmark = ignore_advice

X, Y = (part.astype(float) for part in regression(24))
W = np.where(np.arange(24) % 7, 0.5, 9.0)
SGD = {"algo": "sgd", "learning_rate": 0.01, "epochs": 1, "shuffle": False, "keep_best": False}


def by_hand(batch_size, divisor):
    """One epoch of a linear model, with each batch's weighted sum over ``divisor(its weights)``."""
    w, b = weights(randomized(regressor([6, 3]))).values()
    for start in range(0, len(X), batch_size):
        x, y, weight = (part[start : start + batch_size] for part in (X, Y, W))
        deltas = 2 * (x @ w + b - y) / 3 * weight[:, None] / divisor(weight)
        w, b = w - 0.01 * x.T @ deltas, b - 0.01 * deltas.sum(axis=0)
    return {"out.w": w, "out.b": b}


def linear():
    return randomized(regressor([6, 3], weighted=True))


@pytest.mark.parametrize("size", [1, 5, 8, 24])
@pytest.mark.parametrize("form", ["arrays", "steps", "batches"])
def test_a_batch_is_divided_by_its_rows_times_the_mean_weight(size, form):
    data, options = (X, Y, W), {"batch_size": size, "micro_batch": min(size, 3)}
    if form == "steps":
        data = tuple(np.stack([part, part], axis=1) for part in data)
    if form == "batches":
        parts = [tuple(part[i : i + size] for part in data) for i in range(0, 24, size)]
        data, options = type("Loader", (), {"__iter__": lambda self: iter(parts)})(), {}
    net = linear().finetune(data, **SGD | options | {"shuffle": form == "batches"})
    assert_same_weights(net, by_hand(size, lambda some: len(some) * W.mean()), 1e-12)


def test_a_callable_has_no_mean_and_is_divided_by_its_own_weight():
    net = linear().finetune(lambda: (X, Y, W), train_batches=1, **SGD | {"shuffle": True})
    assert_same_weights(net, by_hand(24, np.sum), 1e-12)


def test_a_rare_heavy_class_is_learned_as_its_copies_are():
    # With no inputs to go by, the best guess is each class's share of the weight.
    x, labels = np.zeros((400, 1)), (np.arange(400) % 100 == 0).astype(int)
    net = classifier([1, 2], weighted=True, standardize=True)
    options = {"algo": "sgd", "learning_rate": 0.05, "epochs": 12, "schedule": "cosine"}
    net.finetune((x, labels, np.where(labels, 99.0, 1.0)), batch_size=8, **options)
    assert net.predict_proba(x[:1])[0, 1] == pytest.approx(0.5, abs=0.05)


def test_a_resumed_run_keeps_its_mean_weight(path):
    options = SGD | {"batch_size": 5, "epochs": 2}
    linear().finetune((X, Y, W), save_progress=path, **options | {"epochs": 1})
    net = linear().finetune((X, Y, W), save_progress=path, resume=True, **options)
    assert_same_weights(net, linear().finetune((X, Y, W), **options))


HIDDEN = np.arange(24) % 5 == 1
QUICK = {"epochs": 2, "batch_size": 6, "learning_rate": 0.01}


def under(padding, values):
    result = values.astype(object if padding is None else np.result_type(values, np.array(padding)))
    result[HIDDEN] = padding
    return result


@pytest.mark.parametrize("padding", [-1, -100, 3, 0.5, np.nan, np.inf, None])
@pytest.mark.parametrize("loss", ["xe", "hinge", nn.CrossEntropyLoss(reduction="none")])
@pytest.mark.parametrize("is_one_hot", [False, True])
def test_anything_may_stand_for_a_label_of_weight_0(padding, loss, is_one_hot):
    x, labels = classification(24)
    labels = np.eye(3)[labels] if is_one_hot else labels
    clean, padded = ((x, y, ~HIDDEN) for y in (labels, under(padding, labels)))
    want, net = (classifier(loss=loss, weighted=True).finetune(d, **QUICK) for d in (clean, padded))
    assert_same_weights(net, want)
    assert net.score(*padded) == want.score(*clean)
    assert net.evaluate(padded) == want.evaluate(clean)


@pytest.mark.parametrize("padding", [-100, 1e300, -np.inf, np.nan, None])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("loss", ["mse", "kl", nn.BCELoss(reduction="none")])
def test_anything_may_stand_for_a_target_of_weight_0(padding, standardize, loss, path):
    def trained(y, **options):
        layers = [6, 5, (3, "linear" if loss == "mse" else "logistic")]
        net = regressor(layers, loss=loss, weighted=True, standardize=standardize, dtype="float32")
        return net.finetune((X, y, ~HIDDEN), **QUICK | options)

    y = np.abs(Y)
    assert_same_weights(trained(under(padding, y), save_progress=path), trained(y))


def test_a_hidden_target_takes_nothing_from_a_column_of_other_units():
    y = pd.DataFrame({"nanoseconds": 1.7e18 + 1e9 * Y[:, 0], "tiny": 1e-6 * Y[:, 1]})
    weight = np.stack([np.ones(24), ~HIDDEN], axis=1)
    net = regressor([6, 5, 2], weighted=True, standardize=True, dtype="float32")
    assert net.finetune((X, y, weight), **QUICK).evaluate((X, y, weight))["loss"] < 1.1


def test_a_target_that_counts_is_still_checked():
    x, labels = classification(24)
    labels = np.where(np.arange(24) == 7, -100, under(-100, labels))
    with pytest.raises(layerwise.DataError, match="row 7"):
        classifier(weighted=True).finetune((x, labels, ~HIDDEN), **QUICK)


@pytest.mark.parametrize("rows", [24, 5])
def test_a_later_loss_of_whole_rows_gets_the_real_targets(rows):
    net, weight = linear(), (np.arange(72).reshape(24, 3) % 4 > 0) * 1.0
    net.add_loss(lambda y, t: (y - t).abs().sum(dim=1))
    errors = net.predict(X) - Y
    want = (weight * errors**2).sum() + weight.sum(axis=1) @ np.abs(errors).sum(axis=1)
    net.finetune((X, Y, weight), micro_batch=rows, **SGD | {"learning_rate": 0})
    assert net.history[-1]["train"]["loss"] == pytest.approx(want / weight.sum(), abs=1e-12)


def test_the_mean_weight_follows_weights_that_the_caller_changes():
    def trained(factor):
        net, weight = linear(), W.copy()
        for _ in net.itertrain((X, Y, weight), **SGD | {"epochs": 3, "batch_size": 5}):
            weight *= factor
        return net

    assert_same_weights(trained(1e-3), trained(1), 1e-12)


def test_a_long_loader_is_not_read_to_its_end_for_a_short_epoch():
    read = []

    class Long:
        def __len__(self):
            return 5000

        def __iter__(self):
            return (read.append(1) or (X, Y, W) for _ in range(5000))

    linear().finetune(Long(), (X, Y, W), epochs=1, train_batches=5)
    assert len(read) < 110
