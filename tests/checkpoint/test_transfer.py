"""From a pretrained net to a new task: ``load(strict=False)``, ``trainable`` and rates by layer."""

import logging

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
from ..zoo import ZOO

pytestmark = ignore_advice
X, Y = regression()
QUICK = {"algo": "adam", "lr": 0.02, "epochs": 2, "keep_best": False}


def changed(net, before):
    return {name for name, value in weights(net).items() if not np.array_equal(value, before[name])}


@pytest.mark.parametrize("name", ZOO)
def test_only_the_trainable_layers_change_and_as_under_a_rate_of_0_for_the_rest(name):
    net, twin = ZOO[name].random(), ZOO[name].random()
    data = ZOO[name].data(seed=1)[0], *ZOO[name].data()[1:]
    before, layer = weights(net), [x for x in net.layers if x.params][1]
    net.finetune(data, trainable=[layer.name], **QUICK)
    assert changed(net, before) == {param.name for param in layer.params}
    twin.finetune(data, **QUICK | {"lr": {layer.name: 0.02, "*": 0}})
    assert_same_weights(net, twin, 1e-12)


@pytest.mark.parametrize(
    "options",
    [
        *({"algo": algo} for algo in ("layerwise", "pretrain", "local", "sample", "whitened")),
        {"algo": "layerwise", "freeze": True},
        {"algo": "adamw", "weight_l2": 0.1, "recompute": True, "offload_weights": "disk"},
    ],
)
def test_under_any_algo_the_others_keep_their_bits(options):
    before = weights(net := randomized(regressor()))
    net.finetune((X, Y), epochs=1, keep_best=False, trainable=["hid[23]"], **options)
    assert {name[:4] for name in changed(net, before)} == {"hid2", "hid3"}


def test_a_frozen_module_keeps_its_running_averages_and_drops_nothing():
    module = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Dropout(0.5))
    net = regressor([6, module, 3])
    before = {name: value.clone() for name, value in module.state_dict().items()}
    features = net.feed_forward(X)["hid1:out"]
    net.finetune((X, Y), trainable="out", micro_batch=5, **QUICK)
    assert all(value.equal(before[name]) for name, value in module.state_dict().items())
    want = regressor([5, 3]).finetune((features, Y), **QUICK)
    np.testing.assert_allclose(net.predict(X), want.predict(features), atol=1e-12)


def test_a_module_is_taken_with_its_running_averages(path):
    source, net = (
        regressor([6, nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5)), n]) for n in (3, 1)
    )
    source.finetune((X, Y), **QUICK).save(path)
    net.load(path, strict=False)
    np.testing.assert_array_equal(*(x.feed_forward(X)["hid1:out"] for x in (net, source)))


def peak_and_plan(card, trainable):
    net = layerwise.Regressor([512, 1024, 1024, 4], device="card")
    options = {"algo": "adam", "lr": 1e-3, "trainable": trainable}
    stage = net.plan(rows=64, **options).stages[0]
    card.reset_peak_memory_stats()
    net.finetune(regression(64, 512, 4), epochs=1, **options)
    return card.max_memory_allocated(), stage.peak_bytes, stage.footprint


def test_frozen_layers_have_no_state_and_no_gradient_in_the_plan_or_on_the_card(on_card):
    peak, planned, footprint = on_card(peak_and_plan, ["out"])
    assert footprint.state == 2 * 4 * 1025 * 4
    assert footprint.gradients == 4 * 1025 * 4
    assert footprint.idle == 4 * 1024 * (513 + 1025)
    assert peak <= planned < 1.2 * 4 * 1024 * (512 + 1024)


@pytest.mark.parametrize("native", [False, None])
def test_the_first_matching_rate_counts_and_the_schedule_scales_all(native):
    def step(**options):
        before = weights(net := randomized(regressor()))
        net.finetune((X, Y), algo="sgd", epochs=1, batch_size=0, keep_best=False, **options)
        return {name: value - before[name] for name, value in weights(net).items()}

    rates = {"hid1": 0.3, "hid[12]": 0.2, "out": 0.1}
    found, unit = step(lr=rates, schedule=lambda _: 0.5, compile=native), step(learning_rate=1)
    wanted = {"hid1": 0.3, "hid2": 0.2, "hid3": 1e-4, "out": 0.1}
    for name in found:
        np.testing.assert_allclose(found[name], unit[name] * wanted[name[:-2]] / 2, atol=1e-14)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"trainable": ["hid9"]}, "trainable: unknown layer with weights 'hid9'"),
        ({"trainable": []}, "trainable must be a list"),
        ({"lr": {"ouy": 1}}, "did you mean 'out'"),
        ({"lr": 1, "learning_rate": 1}, "give only one"),
    ],
)
def test_bad_patterns(options, words):
    with pytest.raises(layerwise.ConfigurationError, match=words):
        regressor().finetune((X, Y), **options)


def test_resuming_needs_the_same_rates_and_layers(path):
    given = QUICK | {"lr": {"out": 0.1}, "trainable": "*", "save_progress": path, "resume": True}
    regressor().finetune((X, Y), **given)
    for change in {"lr": {"out": 0.2}}, {"trainable": "out"}:
        with pytest.raises(layerwise.CheckpointError, match="cannot resume"):
            regressor().finetune((X, Y), **given | change)


FRAME = pd.DataFrame(X * 50 + 7).add_prefix("c").assign(kind=np.where(X[:, 0] > 0, "a", "b"))


@pytest.mark.parametrize("is_file", [False, True])
def test_a_classifier_takes_an_autoencoders_layers_and_keeps_its_preparation(is_file, path, caplog):
    source = layerwise.Autoencoder(["auto", 8, 5, "tied", "tied"], prepare=True)
    source.finetune(FRAME, **QUICK).save(path)
    net = classifier(["auto", 8, 5, "auto"], prepare=True)
    with caplog.at_level(logging.INFO, "layerwise"):
        assert net.load(path if is_file else source, strict=False) is net
    assert "loaded hid1, hid2; not loaded: out; left in the source: hid3, out" in caplog.text
    few = FRAME[FRAME["kind"] == "a"].iloc[:20, ::-1]
    net.finetune((few, few["c1"] > 7), trainable=["out"], **QUICK)
    np.testing.assert_allclose(net.feed_forward(FRAME)["hid2:out"], source.encode(FRAME), atol=1e-5)
    assert [row["call"] for row in net.history] == [1, 1]


def test_layers_that_learned_from_raw_inputs_go_on_getting_them():
    source = regressor([6, 8, 3]).finetune((X + 1, Y), **QUICK)
    net = regressor([6, 8, 1], standardize=True).load(source, strict=False)
    net.finetune((X + 1, Y[:, 0]), trainable="out", **QUICK)
    np.testing.assert_array_equal(*(x.feed_forward(X)["hid1:out"] for x in (net, source)))


def test_a_borrowed_output_predicts_as_it_did_until_it_learns_a_new_meaning():
    labels, names = classification()[1], np.array(["a", "b", "c"])
    source = classifier().finetune((X, names[labels]), **QUICK)
    for new, classes in [
        (names[labels % 2], names),
        (names[labels] + "!", names + "!"),
        (labels, range(3)),
    ]:
        net = classifier().load(source, strict=False)
        np.testing.assert_array_equal(net.predict(X), source.predict(X))
        assert list(net.finetune((X, new), **QUICK).classes) == list(classes)
    source = regressor(standardize=True).finetune((X, Y * 1000), **QUICK)
    net = regressor(standardize=True).load(source, strict=False)
    np.testing.assert_array_equal(net.predict(X), source.predict(X))
    assert net.finetune((X, Y - 5), **QUICK).score(X, Y - 5) > 0.3


@pytest.mark.parametrize("standardize", [False, True])
def test_a_borrowed_outputs_units_stay_while_they_fit_or_it_is_frozen(standardize):
    y, few = Y * 1000 + 500, Y[:, 0] > 0.5
    source = regressor(standardize=True).finetune((X, y), **QUICK)

    def loaded():
        return regressor(standardize=standardize).load(source, strict=False)

    for targets, trainable in (y[few], None), (Y[few], "hid1"):
        net = loaded().finetune((X[few], targets), **QUICK | {"lr": 0, "trainable": trainable})
        np.testing.assert_array_equal(net.predict(X), source.predict(X))
    assert loaded().finetune((X, Y - 5), **QUICK).score(X, Y - 5) > 0.3


def test_an_autoencoder_that_takes_a_scaling_gives_back_the_callers_units():
    source = regressor([6, 16, 3], standardize=True).finetune((X * 50 + 900, Y), **QUICK)
    net = layerwise.Autoencoder([6, 16, 6], device="cpu").load(source, strict=False)
    assert net.finetune(X * 50 + 900, **QUICK | {"epochs": 10}).score(X * 50 + 900) > 0.8


def test_layers_from_a_plain_model_still_get_their_gaps_filled():
    net = regressor(prepare=True).load(regressor().finetune((X, Y), **QUICK), strict=False)
    with pytest.raises(layerwise.DataError, match="loaded from a model without prepare"):
        net.finetune((FRAME.iloc[:, 1:], Y), **QUICK)
    x = np.where(X > 2, np.nan, X)
    filled = np.where(X > 2, np.nanmean(x, axis=0), X)
    np.testing.assert_allclose(net.finetune((x, Y), **QUICK).prepared(x), filled, atol=1e-6)


def test_a_load_that_finds_nothing_raises_and_changes_nothing(path):
    regressor([5, 4, 2]).save(path)
    net = regressor(["auto", 8, 3])
    with pytest.raises(layerwise.CheckpointError, match="no layer has the same name and shapes"):
        net.load(path, strict=False)
    with pytest.raises(layerwise.CheckpointError, match="strict=False"):
        net.load(path)
    with pytest.raises(layerwise.ConfigurationError, match="Build one"):
        layerwise.Regressor.load(path, strict=False)
    assert_same_weights(*(x.finetune((X, Y), **QUICK) for x in (net, regressor([6, 8, 3]))))
