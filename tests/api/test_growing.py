"""``widen`` and ``deepen`` keep what a model computes, and its new units can learn."""

import numpy as np
import pandas as pd
import pytest
from torch import nn

import layerwise
from layerwise import ConfigurationError, TrainingWarning

from ..helpers import assert_same_weights, ignore_advice, randomized, regression, regressor, weights

pytestmark = ignore_advice
CONV1, CONV2 = ({"form": form, "size": 4, "filter_size": 2} for form in ("conv1", "conv2"))
BOTH = {"inputs": ("hid1", "in")}
# The layers, and the shape of a row. The first hidden layer grows.
NETS = {
    **{x: ([3, (4, x), 5, 2], (3,)) for x in ("relu", "tanh", "logistic", "lgrelu", "maxout:2")},
    "two readers": ([3, 4, 5, {"size": 2, "inputs": ("hid2", "hid1:pre", "hid1")}], (3,)),
    "concat": ([3, 4, {"form": "concat", "activation": "prelu", **BOTH}, 2], (3,)),
    "images": ([(4, 4, 2), CONV2, CONV2 | {"size": 3}, "pool", 2], (4, 4, 2)),
    "flattened": ([(5, 2), CONV1, "flat", 2], (5, 2)),
    "pooled": ([2, CONV1, "pool", 2], (5, 2)),
    **{x: ([3, (4, x), (3, "gru"), 2], (5, 3)) for x in ("rnn", "gru", "lstm", "rrnn", "mut1")},
    "peepholes": ([3, {"form": "lstm", "size": 4, "peepholes": True}, 2], (5, 3)),
    "both ways": ([3, {"form": "bidirectional", "worker": "gru", "size": 4}, 2], (5, 3)),
    **{
        x: ([3, 4, {"form": x, "size": 4, **BOTH}, 2], (5, 3))
        for x in ("mrnn", "scrn", "bidirectional")
    },
    "embedding": ([1, {"form": "embedding", "size": 4, "vocabulary": 2}, (3, "lstm"), 2], (5, 1)),
    "below a module": ([3, 4, 5, nn.Linear(5, 2)], (3,)),
}


@pytest.mark.parametrize("how", ["widen", "deepen"])
@pytest.mark.parametrize("name", NETS)
def test_a_grown_model_predicts_the_same_and_all_of_it_learns(name, how, tmp_path):
    (layers, shape), random = NETS[name], np.random.default_rng(0)
    net, x = randomized(regressor(layers)), random.normal(size=(40, *shape))
    x = (x > 0).astype(int) if name == "embedding" else x
    before, wanted = weights(net), net.predict(x)
    grown = getattr(net, how)("hid1", 6)
    assert grown.layers[1 + (how == "deepen")].size == 6
    np.testing.assert_allclose(grown.predict(x), wanted, atol=1e-12)
    start = weights(grown)
    grown.finetune((x, random.normal(size=wanted.shape)), algo="sgd", lr=0.01, epochs=3)
    assert_same_weights(net, before)
    layer = grown.layers[1 + (how == "deepen")]
    for param in set(layer.params) - set(layer.learned.values()):
        assert (param.get_value() != start[param.name]).mean() > 0.8, param.name
    grown.save(tmp_path / "net.pkl")
    loaded = layerwise.load(tmp_path / "net.pkl", modules=grown._state.network.modules)
    np.testing.assert_array_equal(loaded.predict(x), grown.predict(x))


def test_tensors_of_many_tiles_grow_too():
    net, x = randomized(regressor([700, 600, 500, 2])), regression(4, 700)[0]
    np.testing.assert_allclose(net.widen(1, 900).deepen(1).predict(x), net.predict(x), atol=1e-12)


def test_scaling_labels_and_history_stay_and_only_new_stages_train():
    x, y = regression(200)
    table = pd.DataFrame(x * 100).assign(y=np.where(y[:, 0] > 0, "up", "down"))
    net = layerwise.Classifier(["auto", 4, 4, "auto"], device="cpu").finetune(table, target="y")
    grown = net.deepen("hid1").widen("hid2", 9)
    np.testing.assert_allclose(grown.predict_proba(table), net.predict_proba(table), atol=1e-5)
    assert grown.classes.tolist() == ["down", "up"] and grown.history == net.history
    grown.pretrain(table, target="y")
    rows = grown.history[len(net.history) :]
    assert list(dict.fromkeys(row["layer"] for row in rows)) == ["hid3", "hid2"]
    best = min(row["valid"]["loss"] for row in net.history)
    assert rows[0]["before"]["loss"] == pytest.approx(best, rel=1e-3, abs=1e-6)
    grown.finetune(table, target="y", epochs=1).pretrain(table, target="y", epochs=1)
    assert [row["layer"] for row in grown.history[-3:]] == ["hid1", "hid3", "hid2"]


def test_an_untrained_model_that_has_grown_still_learns_its_scaling(prices):
    assert layerwise.Regressor([4, 2, 1]).widen(1, 32).finetune(prices[0]).score(*prices[1]) > 0.9


@pytest.mark.parametrize(
    ("layers", "call", "words"),
    [
        ([3, 4, 2], ("widen", "out", 5), "out cannot be widened: it is an output"),
        ([3, 4, 2], ("widen", "in", 5), "in cannot be widened: it is the input"),
        ([3, 4, 2], ("widen", 1, 4), "hid1 .* 4 units already"),
        ([3, (4, "relu+norm:z"), 2], ("widen", 1, 5), "hid1 .* norm:z"),
        ([3, 4, "layernorm", 2], ("widen", 1, 5), "hid1 .* 'layernorm' layer hid2"),
        ([3, 3, {"form": "add", **BOTH}, 2], ("widen", 1, 5), "hid1 .* 'add' layer hid2"),
        ([3, 4, 2, "tied", "tied"], ("widen", 1, 5), "hid1 .* 'tied' layer hid3"),
        ([3, 4, nn.Linear(4, 2)], ("widen", 1, 5), "hid1 .* 'module' layer out"),
        ([3, (4, "mrnn"), 2], ("widen", 1, 5), "hid1 .* its cell"),
        ([3, 4, 2], ("deepen", 1, 3), "3 units cannot pass on the 4 values of hid1"),
        ([3, 4, 2], ("deepen", "out"), "no layer can follow out"),
    ],
)
def test_growth_that_cannot_be_exact_is_refused_by_name(layers, call, words):
    with pytest.raises(ConfigurationError, match=words):
        getattr(regressor(layers), call[0])(*call[1:])


def test_a_partial_load_leaves_what_lies_above_a_layer_that_does_not_fit():
    old, new = randomized(regressor([6, 5, 4, 4, 3])), regressor([6, 5, 8, 4, 3])
    with pytest.warns(TrainingWarning, match="out would fit, but hid2 below.*widen"):
        new.load(old, strict=False)
    assert not new.find("out", "w").get_value().any()
    np.testing.assert_array_equal(new.encode(regression()[0], 1), old.encode(regression()[0], 1))
