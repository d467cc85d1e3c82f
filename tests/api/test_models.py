import copy

import numpy as np
import pytest
from sklearn.metrics import r2_score

import layerwise

from ..helpers import (
    assert_same_weights,
    classification,
    classifier,
    randomized,
    regression,
    regressor,
    weights,
)
from ..oracle import PlainNet


def test_a_regressor_learns_and_scores_each_column_about_its_own_mean():
    x, y = regression(600)
    y = y + np.float32([0, 1, 2])
    net = regressor([6, 32, 32, 3], dtype="float32")
    net.pretrain((x, y), epochs=3, learning_rate=3e-3).finetune(
        (x, y), epochs=15, learning_rate=3e-3
    )
    predicted = net.predict(x)
    assert predicted.dtype == np.float32
    np.testing.assert_allclose(predicted, PlainNet(net)(x).detach(), atol=1e-5)
    assert net.score(x, y) == pytest.approx(r2_score(y, predicted))
    assert net.score(x, y) > 0.9
    assert net.predict(x[:0]).shape == (0, 3)


def test_a_classifier_learns_and_its_outputs_agree():
    x, labels = classification(600)
    net = classifier([6, 32, 32, 3]).pretrain((x, labels), epochs=5, learning_rate=3e-3)
    probabilities, logits, hits = (
        net.predict_proba(x),
        net.predict_logit(x),
        net.predict(x) == labels,
    )
    np.testing.assert_allclose(probabilities, np.exp(logits) / np.exp(logits).sum(1, keepdims=True))
    np.testing.assert_array_equal(net.classify(x), net.classes[probabilities.argmax(axis=1)])
    assert net.score(x, labels) == net.evaluate((x, labels))["acc"] == hits.mean() > 0.85
    assert net.score(x, labels, np.arange(600)) == pytest.approx(
        np.average(hits, weights=np.arange(600))
    )


def test_a_deep_copy_keeps_its_loss_and_shares_nothing():
    data = regression()
    net = randomized(regressor(loss=lambda output, target: (output - target) ** 4))
    start, twin = weights(net), copy.deepcopy(net)
    twin.finetune(data, epochs=1)
    assert_same_weights(net, start)
    assert net.history == []
    assert_same_weights(net.finetune(data, epochs=1), twin)


def test_repr_shows_layers_shapes_and_counts():
    layers = [(5, 2), (4, "gru"), "flat", {"size": 3, "inputs": "hid2"}]
    assert repr(layerwise.Classifier(layers, device="cpu")).splitlines() == [
        "Classifier of 147 parameters: loss xe, float32 on cpu",
        "  layer  form   activation  shape  parameters",
        "  in     input              5 x 2",
        "  hid1   gru    tanh        5 x 4          84",
        "  hid2   flat                  20",
        "  out    ff     softmax         3          63",
    ]
