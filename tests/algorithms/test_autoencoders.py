"""Autoencoders, the growth of tied ones, unsupervised pretraining and sampling."""

import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score

import layerwise
from layerwise import ConfigurationError, DataError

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
from ..zoo import ZOO, reading

pytestmark = ignore_advice

X, Y = regression()
TIED = [6, (5, "tanh"), (3, "tanh"), ("tied", "tanh"), "tied"]
ONE_STEP = {"subalgo": "sgd", "learning_rate": 1, "batch_size": 0, "epochs": 1, "keep_best": False}


def autoencoder(layers=TIED, **arguments):
    return layerwise.Autoencoder(layers, **{"device": "cpu", "dtype": "float64"} | arguments)


def descended(start, *losses):
    """One step of SGD on each loss in turn. A loss gets the parameters by name, and the rows."""
    params = {name: torch.tensor(value) for name, value in start.items()}
    for loss in losses:
        slopes = torch.func.grad(loss)(params, torch.tensor(X).double())
        params = {name: value - slopes[name] for name, value in params.items()}
    return {name: value.numpy() for name, value in params.items()}


def up(p, layer, x):
    return (x @ p[f"{layer}.w"] + p[f"{layer}.b"]).tanh()


@pytest.mark.parametrize("freeze", [False, True])
def test_a_tied_autoencoder_grows_from_its_outermost_pair(freeze):
    def outer(p, x):
        return (up(p, "hid1", x) @ p["hid1.w"].T + p["out.b"] - x).square().mean()

    def whole(p, x):
        if freeze:
            p = p | {name: p[name].detach() for name in ("hid1.w", "hid1.b", "out.b")}
        decoded = (up(p, "hid2", up(p, "hid1", x)) @ p["hid2.w"].T + p["hid3.b"]).tanh()
        return (decoded @ p["hid1.w"].T + p["out.b"] - x).square().mean()

    net = randomized(autoencoder())
    expected = descended(weights(net), outer, whole)
    assert_same_weights(net.pretrain(X, freeze=freeze, **ONE_STEP), expected, 1e-12)


@pytest.mark.parametrize("freeze", [False, True])
def test_unsupervised_stages_reconstruct_through_tied_decoders(freeze):
    def first(p, x):
        return (up(p, "hid1", x) @ p["hid1.w"].T - x).square().mean()

    def second(p, x):
        below = up(p, "hid1", x).detach() if freeze else up(p, "hid1", x)
        decoded = up(p, "hid2", below) @ p["hid2.w"].T
        error = decoded - below if freeze else decoded.tanh() @ p["hid1.w"].T - x
        return error.square().mean()

    for data in X, [X], (X, Y), X.tolist():
        net = randomized(regressor([6, (5, "tanh"), (4, "tanh"), 3]))
        expected = descended(weights(net), first, second)
        net.pretrain(data, algo="unsupervised", freeze=freeze, **ONE_STEP)
        assert_same_weights(net, expected, 1e-12)


@pytest.mark.parametrize("corruption", [{"input_noise": 0.5}, {"input_dropout": 0.5}])
def test_denoising_compares_with_the_clean_input(corruption):
    net, x = regressor([6, (6, "linear"), 3]), np.ones((4000, 6))
    net.find("hid1", "w").set_value(np.eye(6))
    train, valid = net.train(x, algo="pretrain", **ONE_STEP | {"learning_rate": 0}, **corruption)
    assert valid["loss"] == 0
    assert train["loss"] == pytest.approx(0.25 if "input_noise" in corruption else 1, rel=0.05)


def test_a_classifier_pretrains_without_labels_and_then_on_request():
    x, labels = classification()
    direct = classifier().pretrain(x, algo="pretrain", epochs=2, learning_rate=0.01)
    assert not direct.find("out", "w").get_value().any()
    assert set(direct.history[0]["train"]) == {"loss", "err"}
    requested = classifier().pretrain(algo="pretrain", epochs=2, learning_rate=0.01)
    assert_same_weights(*(net.finetune((x, labels), epochs=1) for net in (direct, requested)))


def test_targets_are_standardized_at_the_first_call_that_has_them():
    net = regressor(standardize=True).pretrain(X, algo="pretrain", epochs=1)
    net.finetune((X, Y + 1000), epochs=1)
    assert net.predict(X).mean() == pytest.approx(1000, abs=1)


@pytest.mark.parametrize("name", ["conv2", "lstm", "several inputs", "images from a code"])
def test_other_forms_pretrain_through_a_head(name):
    net, (x, *_) = ZOO[name].new(), ZOO[name].data()
    net.pretrain(x, x, algo="pretrain", epochs=3, learning_rate=0.003, batch_size=12)
    losses = np.reshape([row["valid"]["loss"] for row in net.history], (-1, 3))
    assert (losses[:, -1] < losses[:, 0]).all()


@pytest.mark.parametrize("standardize", [False, True])
def test_decode_continues_where_encode_stops(standardize):
    x = X * 3 + 5
    net = autoencoder(standardize=standardize).finetune([x], epochs=2, learning_rate=0.01)
    assert net.encode(x).shape == (103, 3)
    for layer in None, 0, 1, "hid3", "hid1:out", net.layers[2], -1:
        np.testing.assert_allclose(net.decode(net.encode(x, layer), layer), net.predict(x))
    assert net.score(x) == pytest.approx(r2_score(x, net.predict(x)), rel=1e-5)
    with pytest.raises(DataError, match=r"\(rows, 3\)"):
        net.decode(x)
    with pytest.raises(KeyError, match="hid9"):
        net.encode(x, "hid9")


def test_decode_says_when_a_layer_above_needs_more_than_the_code():
    net = autoencoder([6, 4, 3, reading("hid1", "hid2", size=6)])
    with pytest.raises(ConfigurationError, match="also read hid1:out"):
        net.decode(X[:, :3], "hid2")


def test_a_weighted_autoencoder_leaves_out_masked_values():
    net, mask = randomized(autoencoder(weighted=True)), X > 0
    expected = ((net.predict(X) - X)[mask] ** 2).mean()
    assert net.evaluate([X, mask])["loss"] == pytest.approx(expected)


def test_an_autoencoder_refuses_another_shape_or_other_targets():
    with pytest.raises(ConfigurationError, match=r"\(out\).*\(rows, 5\).*\(rows, 6\)"):
        autoencoder([6, 3, 5])
    with pytest.raises(DataError, match="use a Regressor"):
        autoencoder().finetune((X, X))


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def test_sample_gives_each_unit_another_row_of_what_it_reads():
    net, counted = regressor([6, 20, (10, "tanh"), 3], weighted=True), np.arange(103) < 50
    train, valid = net.train((X, Y, counted), algo="sample", batch_size=7)
    assert train == valid == pytest.approx(net.evaluate((X, Y, counted)))
    found, outputs = weights(net), net.feed_forward(X)
    for units, rows in (
        (found["hid1.w"].T, outputs["in:out"]),
        (found["hid2.w"].T, outputs["hid1:out"]),
        (found["out.w"], Y.astype(float)),
    ):
        cosines = units @ unit(rows[:50]).T
        np.testing.assert_allclose(cosines.max(axis=1), 1)
        assert len(set(cosines.argmax(axis=1))) == len(units)


def test_sample_keeps_units_apart_when_rows_run_out_whatever_the_split():
    nets = [autoencoder([6, 40, "tied"]) for _ in range(2)]
    for net, micro_batch in zip(nets, (2, 32), strict=True):
        net.train(X[:5], algo="sample", micro_batch=micro_batch)
    assert_same_weights(*nets)
    assert len(np.unique(weights(nets[0])["hid1.w"][0])) == 40


def test_a_pretrained_tied_autoencoder_answers_in_the_callers_units():
    x, net = X * 50 + 300, autoencoder([6, (6, "linear"), "tied"], standardize=True)
    assert net.pretrain(x, algo="pretrain", epochs=30, learning_rate=0.01).score(x) > 0.9


def test_freeze_trains_a_side_layer_that_no_earlier_stage_did():
    layers = [6, 8, {"name": "side", "size": 3}, reading("hid1", size=8), 3]
    net = regressor(layers)
    net.add_loss("mse", output_name="side:pre")
    start = weights(net)
    net.pretrain((X, Y), freeze=True, epochs=2, learning_rate=0.01)
    assert all((start[name] != value).any() for name, value in weights(net).items())


def test_sample_refuses_a_net_without_dense_layers():
    with pytest.raises(ConfigurationError, match="has none"):
        regressor([6, (3, "lstm")]).pretrain(algo="sample")
