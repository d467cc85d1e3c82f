"""The published losses, several losses at once, penalties on activations, and monitors."""

import io

import numpy as np
import pytest
import torch
from torch.nn import functional

import layerwise
from layerwise import ConfigurationError, DataError, TrainingWarning

from ..helpers import (
    assert_same_weights,
    classification,
    classifier,
    ignore_advice,
    randomized,
    regression,
    regressor,
)
from ..oracle import PlainNet
from ..zoo import ZOO

pytestmark = ignore_advice

X, Y = regression()
LABELS = classification()[1]
ONE_STEP = {"algo": "sgd", "learning_rate": 1, "batch_size": 0, "epochs": 1, "keep_best": False}


def test_kl_is_torchs_for_distributions():
    net, targets = randomized(regressor([6, (3, "softmax")], loss="kl")), torch.tensor(Y).double()
    plain, targets = PlainNet(net), targets.softmax(dim=1)
    loss = functional.kl_div(plain(X).log(), targets, reduction="none").mean()
    plain.descend(torch.optim.SGD(plain.params, lr=1), loss)
    assert net.train((X, targets), **ONE_STEP)[0]["loss"] == pytest.approx(loss.item())
    assert_same_weights(net, plain.weights(), 1e-12)


def test_kl_takes_targets_of_any_sum_and_is_least_at_them():
    net = regressor([1, (3, "softplus")], loss="kl")
    x, y = np.zeros((4, 1)), np.tile([0.0, 0.5, 4], (4, 1))
    net.finetune((x, y), algo="rprop", learning_rate=0.3, rprop_decrease=0.5, epochs=60)
    np.testing.assert_allclose(net.predict(x), y, atol=1e-3)
    assert net.evaluate((x, y))["loss"] == pytest.approx(0, abs=1e-6)
    with pytest.raises(DataError, match=r"-0\.5 in row 0, column 1.*'kl'"):
        net.evaluate((x, -y))


def test_kl_on_a_linear_output_warns_and_still_learns():
    net, y = regressor([6, 3], loss="kl"), np.full((103, 3), 2)
    with pytest.warns(TrainingWarning, match="needs outputs above 0"):
        net.finetune((X, y), algo="adam", learning_rate=0.05, epochs=20)
    assert net.predict(X).mean() > 0.2


def test_hinge_is_crammer_and_singers_on_the_scores():
    net = randomized(classifier(loss="hinge"))
    scores = net.predict_logit(X)
    others = np.where(np.eye(3)[LABELS], -np.inf, scores).max(axis=1)
    expected = np.maximum(0, 1 + others - scores[np.arange(103), LABELS]).mean()
    assert net.evaluate((X, LABELS))["loss"] == pytest.approx(expected)
    fresh = classifier(loss="hinge").finetune((X, LABELS), learning_rate=0.02, epochs=15)
    assert fresh.score(X, LABELS) > 0.9


def test_hinge_in_a_regressor_takes_signs():
    net, signs = randomized(regressor(loss="hinge")), np.where(Y > 0, 1, -1)
    expected = np.maximum(0, 1 - signs * net.predict(X)).mean()
    assert net.evaluate((X, signs))["loss"] == pytest.approx(expected)
    with pytest.raises(DataError, match="-1 or 1"):
        net.evaluate((X, Y > 0))


def test_gll_is_torchs_with_a_floor_under_the_variance():
    layers = [6, 5, {"name": "v", "size": 3, "activation": "linear"}, {"size": 3, "inputs": "hid1"}]
    net = randomized(regressor(layers, loss={"form": "gll", "covar_name": "v", "covar_eps": 0.1}))
    outputs = {name: torch.tensor(value) for name, value in net.feed_forward(X).items()}
    assert (outputs["v:pre"] < 0).any()
    given = outputs["out:out"], torch.tensor(Y).double(), outputs["v:pre"].clamp(min=0)
    expected = functional.gaussian_nll_loss(*given, full=True, eps=0.1)
    assert net.evaluate((X, Y))["loss"] == pytest.approx(expected.item())


def test_gll_learns_the_variance():
    random, net = np.random.default_rng(0), ZOO["gll"].new()
    x = random.choice([-1.0, 1.0], (2000, 1)).repeat(4, axis=1)
    y = x[:, :2] + random.normal(size=(2000, 2)) * np.where(x[:, :1] > 0, 1, 0.2)
    net.finetune((x, y), (x, y), algo="adam", learning_rate=0.03, batch_size=200, epochs=20)
    variance = net.feed_forward([[1] * 4, [-1] * 4])["covar:out"]
    np.testing.assert_allclose(variance, [[1, 1], [0.04, 0.04]], rtol=0.25)


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        ("gll", {}, "covar_name"),
        ("gll", {"covar_name": "hid1"}, "two outputs of one shape"),
        ("mse", {"output_name": "hid9"}, "unknown output 'hid9:out'"),
        ("mse", {"wieght": 1}, "did you mean 'weight'"),
        ("mse", {"weight": -1}, "weight must be"),
    ],
)
def test_a_loss_that_cannot_work_is_refused(loss, options, message):
    with pytest.raises(ConfigurationError, match=message):
        regressor().add_loss(loss, **options)


def test_losses_add_up_by_weight_with_shared_or_own_targets():
    net = randomized(regressor([6, (4, "tanh"), 3]))
    plain, z = PlainNet(net), X[:, :4]
    net.set_loss("mae", weight=2)
    net.add_loss("mse", weight=0.5)
    shared = 2 * (plain(X) - torch.tensor(Y)).abs().mean() + 0.5 * plain.mse(X, Y)
    assert net.evaluate((X, Y))["err"] == pytest.approx(shared.item())
    net.add_loss("mse", output_name="hid1:pre")
    with pytest.raises(DataError, match="targets for each loss"):
        net.evaluate((X, Y))
    pre = torch.tensor(X).double() @ plain.params[0] + plain.params[1]
    plain.descend(
        torch.optim.SGD(plain.params, 1), shared + (pre - torch.tensor(z)).square().mean()
    )
    net.save(file := io.BytesIO())
    for each in net, layerwise.load(io.BytesIO(file.getvalue())):
        each.finetune((X, Y, Y, z), micro_batch=40, recompute=True, **ONE_STEP)
        assert_same_weights(each, plain.weights(), 1e-12)


def test_each_loss_gets_a_head_in_a_stage():
    net = layerwise.Autoencoder([6, 8, (3, "softmax"), 6], device="cpu")
    net.add_loss("xe", output_name="hid2")
    net.pretrain([X, LABELS], learning_rate=0.02, epochs=10)
    assert (net.encode(X).argmax(axis=1) == LABELS).mean() > 0.85


def test_a_resumed_run_refuses_other_losses(path):
    regressor().finetune((X, Y), epochs=1, save_progress=path)
    net = regressor()
    net.add_loss("mae", weight=0.5)
    with pytest.raises(ConfigurationError, match=r"loss was 'mse' and is now 'mse \+ mae weight"):
        net.finetune((X, Y), epochs=1, save_progress=path, resume=True)


def hidden_layers(params, x):
    first = (x @ params[0] + params[1]).tanh()
    return first, (first @ params[2] + params[3]).sigmoid()


def test_contractive_estimates_the_mean_square_derivative_and_its_gradient():
    net, rows = randomized(regressor([6, (5, "tanh"), (4, "logistic"), 3])), 40_000
    net.set_loss("mse", weight=0)
    plain, row = PlainNet(net), torch.tensor(X[0]).double()
    slopes = torch.func.jacrev(lambda x: hidden_layers(plain.params, x))(row)
    exact = 3 * sum(slope.square().mean() for slope in slopes) / 2
    start = plain.weights()["hid1.w"].copy()
    plain.descend(torch.optim.SGD(plain.params[:4], lr=1), exact)
    data = np.tile(X[:1], (rows, 1)), np.zeros((rows, 3))
    train, _ = net.train(data, contractive=3, **ONE_STEP)
    assert train["loss"] == pytest.approx(exact.item(), rel=0.02)
    step = np.abs(plain.weights()["hid1.w"] - start).max()
    assert_same_weights(net, plain.weights(), 0.03 * step)


@pytest.mark.parametrize("name", ["tied", "several inputs", "conv2", "lstm"])
def test_contractive_does_not_depend_on_the_split(name):
    whole, split = (
        ZOO[name]
        .random(standardize=False)
        .finetune(*[ZOO[name].data()] * 2, contractive=2, **ONE_STEP, **options)
        for options in ({}, {"micro_batch": 5, "offload_weights": "disk"})
    )
    assert_same_weights(split, whole, 1e-12)
    losses = whole.history[0]["valid"]
    assert split.history[0]["valid"] == pytest.approx(losses)
    assert losses["loss"] > losses["err"]


def test_penalties_and_monitors_count_a_row_by_its_weight():
    counts, options = np.arange(103) % 3, ONE_STEP | {"hidden_l1": 0.5, "monitors": {"hid2": 0}}
    weighted = randomized(regressor(weighted=True)).finetune((X, Y, counts), **options)
    repeated = randomized(regressor()).finetune(
        (X.repeat(counts, 0), Y.repeat(counts, 0)), **options
    )
    assert_same_weights(weighted, repeated, 1e-12)
    assert weighted.history[0]["train"] == pytest.approx(repeated.history[0]["train"])


def test_monitors_give_shares_and_squared_gradient_norms():
    net = randomized(regressor())
    plain, before = PlainNet(net), net.feed_forward(X)
    plain.mse(X, Y).backward()
    monitors = {"hid[12]:out": (0.1, -0.5), "out:pre": 1}
    train, valid = net.train((X, Y), monitors=monitors, monitor_gradients=True, **ONE_STEP)
    shares = {f"hid{n}:out<{level}" for n in (1, 2) for level in (0.1, -0.5)} | {"out:pre<1"}
    assert set(valid) == {"loss", "err"} | shares
    for label in shares:
        name, level = label.split("<")
        assert train[label] == pytest.approx((before[name] < float(level)).mean())
        assert valid[label] == pytest.approx((net.feed_forward(X)[name] < float(level)).mean())
    for name, param in plain.named.items():
        assert train[f"grad({name})"] == pytest.approx(param.grad.square().sum().item())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("lstm", {"monitors": {"hid7": 1}}, "monitors: unknown output 'hid7'"),
        ("lstm", {"monitors": "hid1"}, "monitors must be a dict"),
        ("embedding", {"contractive": 1}, "holds ids"),
        ("embedding", {"input_dropout": 0.1}, "holds ids"),
        ("embedding", {"algo": "pretrain"}, "holds ids"),
    ],
)
def test_options_that_do_not_fit_the_net_are_refused(name, options, message):
    with pytest.raises(ConfigurationError, match=message):
        ZOO[name].new().pretrain(**options)
