"""Metrics, what training follows, the plateau, and weights by class."""

import logging

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch.nn import functional

import layerwise

from ..helpers import (
    assert_same_weights,
    classification,
    classifier,
    ignore_advice,
    learned,
    randomized,
    regression,
    regressor,
    weights,
)
from ..zoo import ZOO

pytestmark = ignore_advice
X, LABELS = classification()
NAMES = np.array(["ant", "bee", "cat"])
QUICK = {"algo": "adam", "lr": 0.02, "epochs": 2, "keep_best": False}


def last(net):
    return net.history[-1]["valid"]


def test_a_regressors_metrics_are_in_the_callers_units():
    y, scores = regression()[1][:, 0] * 100 + 1000, {"mae": metrics.mean_absolute_error}
    scores["axes"] = lambda y_true, y_pred: y_true.ndim + y_pred.ndim
    scores["is exact"] = lambda y_true, _: np.array_equal(y_true, y[80:])
    net = regressor([6, 8, 1], standardize=True, dtype="float32")
    net.finetune((X[:80], y[:80]), (X[80:], y[80:]), metrics=scores, micro_batch=5, **QUICK)
    assert last(net)["mae"] == pytest.approx(
        np.abs(net.predict(X[80:])[:, 0] - y[80:]).mean(), rel=1e-5
    )
    assert (last(net)["axes"], last(net)["is exact"]) == (2, 1)


def test_a_classifiers_metrics_get_its_labels_or_its_probabilities():
    y, w = NAMES[LABELS % 2], np.arange(len(X)) % 3
    scores = {
        "f1": lambda a, b: metrics.f1_score(a, b, pos_label="bee"),
        "auc": metrics.roc_auc_score,
    }
    net = classifier([6, 8, 2], weighted=True).finetune(
        (X, y, w), (X, y, w), metrics=scores, **QUICK
    )
    x, y = X[w > 0], y[w > 0]
    assert last(net)["f1"] == scores["f1"](y, net.predict(x))
    assert last(net)["auc"] == metrics.roc_auc_score(y, net.predict_proba(x)[:, 1])


@pytest.mark.parametrize("options", [{"algo": "local"}, {"algo": "layerwise", "freeze": True}])
def test_every_stage_scores_each_step_of_a_sequence(options):
    net, scores = ZOO["lstm"].new(), {"hits": metrics.accuracy_score}
    net.pretrain(*[ZOO["lstm"].data()] * 2, epochs=1, metrics=scores, select_by="hits", **options)
    assert all(row["valid"]["hits"] == pytest.approx(row["valid"]["acc"]) for row in net.history)


def scripted(*values):
    left = iter(values)
    return {"metrics": {"m": lambda *_: next(left)}, "select_by": "m", "epochs": len(values) - 1}


def test_the_best_weights_and_the_patience_follow_the_chosen_score():
    options = QUICK | scripted(np.nan, -3, 5, 5, 4, np.nan, 9) | {"keep_best": True, "patience": 2}
    net = classifier().finetune((X, LABELS), (X, LABELS), **options)
    assert [row["best"] for row in net.history] == [True, True, False, False, False]
    assert_same_weights(net, classifier().finetune((X, LABELS), **QUICK))


def test_a_plateau_halves_the_rate():
    factors = [1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25]
    shared = QUICK | {"batch_size": 0, "epochs": 8}
    options = shared | scripted(0, 1, 1, 0, 2, 2, 2, 2, 2)
    net = classifier().finetune((X, LABELS), (X, LABELS), schedule="plateau", **options)
    assert_same_weights(
        net, classifier().finetune((X, LABELS), schedule=factors.__getitem__, **shared)
    )


def followed(rank=0, epochs=12, **options):
    scores = {"f1": lambda a, b: metrics.f1_score(a, b, average="macro")}
    options |= {"metrics": scores, "select_by": "f1", "schedule": "plateau", "plateau_patience": 1}
    options |= {"class_weight": "balanced", "label_smoothing": 0.1, "lr": {"out": 0.3, "*": 0.1}}
    net = classifier(["auto", 8, 7, "auto"], prepare=True)
    x = np.where(X > 2, np.nan, X)
    net.finetune((x, LABELS * 2 - 1), 0.3, "adam", epochs=epochs, trainable="[ho]*[1t]", **options)
    return weights(net), learned(net)


@pytest.mark.parametrize("stop", [1, 4, 9])
def test_such_a_run_resumes_bit_for_bit(stop, path, caplog):
    with caplog.at_level(logging.INFO, "layerwise"):
        want = followed()
    assert "the rate is now 0.125" in caplog.text
    assert f"epoch 3: loss {want[1][2]['train']['loss']:.4g}; valid loss " in caplog.text
    followed(epochs=stop, save_progress=path)
    found = followed(save_progress=path, resume=True)
    assert_same_weights(found[0], want[0])
    assert found[1] == want[1]


def test_two_processes_agree_with_one(worker_pools):
    want, scores = followed()
    for found, history in worker_pools[2].results(followed):
        assert_same_weights(found, want, 1e-9)
        assert [row["valid"]["f1"] for row in history] == [row["valid"]["f1"] for row in scores]


def test_a_metric_that_fails_loses_nothing(path):
    with pytest.raises(ZeroDivisionError):
        left = iter([1, 1, 0])
        scores = {"m": lambda *_: 1 / next(left)}
        classifier().finetune((X, LABELS), (X, LABELS), metrics=scores, save_progress=path, **QUICK)
    net = classifier().finetune((X, LABELS), (X, LABELS), save_progress=path, resume=True, **QUICK)
    assert_same_weights(net, classifier().finetune((X, LABELS), **QUICK))


BALANCED = len(LABELS) / 3 / np.bincount(LABELS)


@pytest.mark.parametrize("is_batches", [False, True])
@pytest.mark.parametrize(
    ("given", "table"), [("balanced", BALANCED), ({"ant": 3, "cat": 0}, np.array([3, 1, 0]))]
)
def test_class_weights_equal_the_same_weights_by_row(given, table, is_batches):
    def trained(parts, **options):
        net = classifier(weighted=len(parts) > 2, standardize=True)
        halves = [tuple(part[rows] for part in parts) for rows in (slice(50), slice(50, None))]
        return net.finetune(halves if is_batches else parts, halves[0], **QUICK | options)

    net, want = trained((X, NAMES[LABELS]), class_weight=given), trained((X, LABELS, table[LABELS]))
    assert_same_weights(net, want, 1e-12)
    assert last(net) == pytest.approx(last(want))


def test_class_weights_multiply_those_of_rows():
    w = np.arange(len(X)) % 3
    net = classifier(weighted=True).finetune((X, LABELS, w), class_weight={1: 5}, **QUICK)
    want = classifier(weighted=True).finetune((X, LABELS, w * np.where(LABELS == 1, 5, 1)), **QUICK)
    assert_same_weights(net, want, 1e-12)


FLAGS = (regression()[1] > 0).astype(int)
LOSSES = {
    "class_weight": (
        {"class_weight": "balanced"},
        lambda z: functional.cross_entropy(z, torch.tensor(LABELS), torch.tensor(BALANCED)),
    ),
    "label_smoothing": (
        {"label_smoothing": 0.2},
        lambda z: functional.cross_entropy(z, torch.tensor(LABELS), label_smoothing=0.2),
    ),
    "bce": (
        {},
        lambda z: functional.binary_cross_entropy_with_logits(z, torch.tensor(FLAGS * 1.0)),
    ),
}


@pytest.mark.parametrize("scale", [1, 300])
@pytest.mark.parametrize("name", LOSSES)
def test_a_full_batch_agrees_with_torch(name, scale):
    (options, loss_of), is_bce = LOSSES[name], name == "bce"
    net = randomized(classifier([6, 3], loss="bce" if is_bce else None))
    net.find("out", "w").set_value(net.find("out", "w").get_value() * scale)
    w, b = (torch.tensor(value, requires_grad=True) for value in weights(net).values())
    (loss := loss_of(torch.tensor(X).double() @ w + b)).backward()
    data = X, FLAGS if is_bce else LABELS
    net.finetune(data, algo="sgd", lr=1, epochs=1, batch_size=0, keep_best=False, **options)
    assert net.history[0]["train"]["loss"] == pytest.approx(loss.item(), rel=1e-12)
    assert_same_weights(
        net, {"out.w": (w - w.grad).detach(), "out.b": (b - b.grad).detach()}, 1e-12
    )


@pytest.mark.parametrize("output", ["auto", (3, "linear")])
def test_under_bce_a_classifier_has_several_labels_a_row(output):
    net, scores = classifier(["auto", 16, output], loss="bce"), {"hits": metrics.accuracy_score}
    net.finetune((X, FLAGS.astype(bool)), (X, FLAGS), metrics=scores, **QUICK | {"epochs": 30})
    predicted = net.predict(X)
    np.testing.assert_array_equal(
        predicted, (net.predict_logit(X) > 0).astype(np.int64), strict=True
    )
    right = (predicted == FLAGS).all(axis=1).mean()
    assert right > 0.85
    assert [net.score(X, FLAGS), last(net)["acc"], last(net)["hits"]] == pytest.approx([right] * 3)


def test_under_bce_a_regressors_targets_are_shares_and_stay_unscaled():
    y = (regression()[1] + 1) / 2
    net = regressor([6, 3], loss="bce", standardize=True).finetune((X, y), **QUICK)
    want = functional.binary_cross_entropy(torch.tensor(net.predict(X)), torch.tensor(y).double())
    assert net.evaluate((X, y))["loss"] == pytest.approx(want.item())


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: classifier().finetune((X, LABELS), select_by="f1"), "unknown metric 'f1'"),
        (lambda: regressor().finetune(regression(), select_by="acc"), "for a Classifier"),
        (lambda: classifier().finetune((X, LABELS), metrics={"loss": max}), "other names"),
        (lambda: classifier().finetune((X, LABELS), metrics={"m": np.add}), "one number"),
        (lambda: classifier().finetune((X, LABELS), class_weight={7: 2}), "unknown label 7"),
        (lambda: regressor().finetune(regression(), class_weight="balanced"), "for a Classifier"),
        (lambda: regressor().finetune(regression(), label_smoothing=0.1), "the loss 'xe'"),
        (lambda: classifier().set_loss("bce"), "needs a logistic output"),
        (lambda: classifier(loss="bce").finetune((X, FLAGS * 2)), "must be 0 or 1"),
        (lambda: regressor(loss="bce").finetune(regression()), "from 0 to 1"),
        (lambda: regressor().predict(X, hiden_dropout=0.1), "did you mean 'hidden_dropout'"),
    ],
)
def test_bad_options(call, words):
    with pytest.raises(layerwise.Error, match=words):
        call()
