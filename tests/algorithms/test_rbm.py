"""Boltzmann machines, reconstruction under "bce", and stages under the real output layer."""

import contextlib

import numpy as np
import pytest
import torch
from torch.nn import functional

import layerwise
from layerwise.network.noise import bernoulli

from ..helpers import (
    assert_same_weights,
    classifier,
    ignore_advice,
    learned,
    randomized,
    regression,
    regressor,
    weights,
)

pytestmark = ignore_advice
X, Y = regression()
SHARES = 1 / (1 + np.exp(-3 * X[:, [0, 0, 1, 1, 2, 2]].astype(float)))
DEEP = [6, (9, "logistic"), (5, "logistic"), 3]
ONE_STEP = {
    "subalgo": "sgd",
    "lr": 0.1,
    "epochs": 1,
    "batch_size": 0,
    "shuffle": False,
    "keep_best": False,
}


def logistic(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize(("visible", "data"), [("binary", SHARES), ("gaussian", X.astype(float))])
def test_an_update_is_contrastive_divergence_on_the_same_samples(visible, data, steps):
    net = randomized(
        layerwise.Autoencoder([6, (9, "logistic"), "tied"], dtype="float64", device="cpu")
    )
    w, b, c = weights(net).values()
    net.pretrain(data, data, algo="rbm", visible=visible, gibbs_steps=steps, **ONE_STEP)
    down = logistic if visible == "binary" else lambda x: x
    first = hidden = logistic(data @ w + b)
    errors = []
    for step in range(steps):
        drawn = bernoulli((13, 1, 1, 0), ("gibbs", step), 0, torch.tensor(hidden)).numpy()
        reached = down(drawn @ w.T + c)
        hidden = logistic(reached @ w + b)
        errors.append(np.mean((reached - data) ** 2))
    w = w + 0.1 * (data.T @ first - reached.T @ hidden) / len(data)
    b, c = b + 0.1 * (first - hidden).mean(0), c + 0.1 * (data - reached).mean(0)
    assert_same_weights(net, {"hid1.w": w, "hid1.b": b, "out.b": c}, 1e-12)
    assert net.history[0]["train"]["loss"] == pytest.approx(errors[0])
    restored = down(logistic(data @ w + b) @ w.T + c)
    assert net.history[0]["valid"]["loss"] == pytest.approx(np.mean((restored - data) ** 2))


def test_samples_have_their_probabilities():
    probabilities = torch.tensor([0, 0.1, 0.7, 1]).expand(20000, 4)
    assert bernoulli((0,), (), 0, probabilities).mean(0).tolist() == pytest.approx(
        [0, 0.1, 0.7, 1], abs=0.01
    )


def machines(rank=0, x=SHARES, **options):
    options = {"epochs": 3, "batch_size": 16, "gibbs_steps": 2} | options
    return weights(classifier(DEEP).pretrain(x, algo="rbm", **options))


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"micro_batch": 3}, 1e-10),
        ({"batch_size": 4, "accum_steps": 4}, 1e-10),
        ({"compile": False}, 1e-10),
        ({"offload": "disk", "offload_weights": "disk"}, 0),
    ],
)
@pytest.mark.parametrize("rule", ["adam", "whitened"])
def test_any_split_gives_the_same_machines(options, tolerance, rule):
    assert_same_weights(machines(subalgo=rule, **options), machines(subalgo=rule), tolerance)


def test_two_processes_give_the_same_machines(worker_pools):
    for found in worker_pools[2].results(machines):
        assert_same_weights(found, machines(), 1e-10)


@pytest.mark.parametrize(
    "options",
    [
        {"algo": "rbm"},
        {"algo": "pretrain", "reconstruction_loss": "bce", "freeze": True},
        {"algo": "layerwise", "head": "output"},
    ],
)
@pytest.mark.parametrize("stop", [1, 3])
def test_it_resumes_bit_for_bit(options, stop, path):
    def trained(**more):
        net, data = regressor([6, (5, "logistic"), (5, "logistic"), 3]), (SHARES, Y)
        return net, net.itertrain(data, epochs=2, validate_every=1, lr=0.01, **options, **more)

    _, epochs = trained(save_progress=path)
    for _ in range(stop):
        next(epochs)
    with pytest.warns() if stop < 3 else contextlib.nullcontext():
        epochs.close()
    (net, rest), (want, whole) = trained(save_progress=path, resume=True), trained()
    assert len(list(rest)) + stop == len(list(whole))
    assert_same_weights(net, want)
    assert learned(net) == learned(want)


def test_each_stage_trains_only_its_own_layer_and_the_defaults_learn():
    data, seen = np.tile(SHARES, (30, 1)), []
    net = classifier([(2, 3), "flat", *DEEP[1:]])
    net.pretrain(data.reshape(-1, 2, 3), algo="rbm", callback=lambda _: seen.append(weights(net)))
    assert [row["layer"] for row in net.history] == ["hid2"] * 10 + ["hid3"] * 10
    assert net.history[9]["valid"]["loss"] < 0.5 * data.var()
    np.testing.assert_array_equal(seen[10]["hid2.w"], seen[-1]["hid2.w"])
    np.testing.assert_array_equal(seen[0]["hid3.w"], seen[9]["hid3.w"])
    assert not weights(net)["out.w"].any()


def peak_and_plan(card, options):
    net = layerwise.Classifier([512, (1024, "logistic"), (256, "logistic"), 3], device="card")
    plan = net.plan("rbm", 200, **options)
    card.reset_peak_memory_stats()
    net.pretrain(np.random.default_rng(0).random((200, 512)), algo="rbm", epochs=1, **options)
    return card.max_memory_allocated(), plan.peak_bytes, card.memory_allocated()


@pytest.mark.parametrize(
    "options", [{}, {"gibbs_steps": 3, "precision": "bf16", "micro_batch": 30}]
)
def test_the_plan_holds_and_all_but_the_weights_is_freed(on_card, options):
    peak, planned, left = on_card(peak_and_plan, options)
    assert peak <= planned <= 1.1 * peak
    assert left <= 4 * (513 * 1024 + 1025 * 256 + 257 * 3)


def test_under_bce_the_decoder_is_logistic():
    net = randomized(regressor([6, (4, "tanh"), 3]))
    w, b = (torch.tensor(net.find("hid1", name).get_value(), requires_grad=True) for name in "wb")
    x = torch.tensor(SHARES)
    (loss := functional.binary_cross_entropy_with_logits((x @ w + b).tanh() @ w.T, x)).backward()
    net.pretrain(SHARES, algo="pretrain", reconstruction_loss="bce", **ONE_STEP)
    assert net.history[0]["train"]["loss"] == pytest.approx(loss.item())
    np.testing.assert_allclose(net.find("hid1", "w").get_value(), w.detach() - 0.1 * w.grad)


def test_each_stage_starts_from_the_output_layer_as_the_one_before_left_it():
    net = regressor([6, 7, 5, 5, 5, 3])
    net.pretrain((X, Y), head="output", **ONE_STEP | {"epochs": 2})
    want = regressor([6, 7, 5, 5, 5, 3])
    want.pretrain((X, Y), **ONE_STEP | {"epochs": 2}, stage_options=[{}, *[{"lr": 0}] * 3])
    left = {name: value for name, value in weights(want).items() if name.startswith("hid1")}
    for depth in 1, 2, 3:  # The first layer does not fit the output, and has had the usual head.
        part = regressor([6, 7, *[5] * depth, 3])
        for param in part.params:
            param.set_value(left.get(param.name, weights(want)[param.name]))
        left = weights(part.finetune((X, Y), algo="sgd", **ONE_STEP | {"epochs": 2}))
    assert_same_weights(net, left, 1e-12)


def test_the_real_output_comes_with_the_layers_between():
    net, seen = classifier([3, (4, "gru"), (4, "gru"), "pool", 3]), []
    data = X[:96].reshape(-1, 4, 3), np.arange(48) % 3
    net.pretrain(data, head="output", callback=lambda _: seen.append(weights(net)), **ONE_STEP)
    assert seen[0]["out.w"].any()


def with_value(value):
    changed = SHARES.copy()
    changed[50, 2] = value
    return changed


@pytest.mark.parametrize(
    ("layers", "x", "options", "words"),
    [
        ([6, 9, 3], SHARES, {}, r"hid1 is relu. Write it as \(9, 'logistic'\)"),
        ([6, (4, "gru"), 3], SHARES, {}, "dense layers with one input"),
        (DEEP, with_value(1.5), {}, "1.5 in row 50, column 2.*visible='gaussian'"),
        (DEEP, with_value(-1), {"algo": "pretrain", "reconstruction_loss": "bce"}, "row 50.*'mse'"),
        (
            [6, 9, 5, 3],
            SHARES,
            {"algo": "pretrain", "reconstruction_loss": "bce", "freeze": True},
            "reconstructs hid1:out",
        ),
        (DEEP, SHARES, {"algo": "local", "head": "output"}, "is for algo='layerwise'"),
    ],
)
def test_what_does_not_suit_is_refused_with_the_remedy(layers, x, options, words):
    with pytest.raises(layerwise.Error, match=words):
        regressor(layers).pretrain(x, SHARES[:9], **{"algo": "rbm"} | options)


def test_standardized_inputs_need_gaussian_units():
    with pytest.raises(layerwise.ConfigurationError, match=r"standardizes them.*'gaussian'"):
        regressor(DEEP, standardize=True).pretrain(SHARES, algo="rbm", visible="binary")
    net = regressor(DEEP, standardize=True).pretrain(SHARES, algo="rbm", epochs=1)
    assert net.chosen["visible"] == "gaussian"
