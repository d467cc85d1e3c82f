"""A caller's loss gets the values that it expects."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import layerwise

from ..helpers import (
    assert_same_weights,
    classification,
    classifier,
    ignore_advice,
    randomized,
    regression,
    regressor,
)

pytestmark = ignore_advice

X, LABELS = classification(40)
Y = regression(40)[1].astype(float)
QUICK = {"epochs": 2, "batch_size": 10, "learning_rate": 0.01}
NONE = {"reduction": "none"}


def halves(*tensors):
    return zip(*(x.chunk(2) for x in tensors), strict=True)


@pytest.mark.parametrize("has_steps", [False, True])
@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(**NONE),
        nn.NLLLoss(**NONE),
        lambda p, t: F.cross_entropy(p, t, **NONE),
        lambda p, t: F.cross_entropy(input=p, target=t, **NONE),
        lambda p, t: F.cross_entropy(p.movedim(-1, 1), t, **NONE),
        lambda p, t: F.cross_entropy(p.reshape(-1, 3), t.reshape(-1), **NONE).view(t.shape),
        lambda p, t: F.cross_entropy(p.movedim(-1, 1).clone().double(), t, **NONE),
        lambda p, t: F.nll_loss(p.movedim(-1, 1), t, **NONE),
        lambda p, t: torch.cat(
            [F.cross_entropy(a.movedim(-1, 1), b, **NONE) for a, b in halves(p, t)]
        ),
        # These already take probabilities, and must stay as they are.
        lambda p, t: F.nll_loss(p.clone().log_().movedim(-1, 1), t, **NONE),
        lambda p, t: -(-F.nll_loss(p.movedim(-1, 1), t, **NONE)).log(),
        lambda p, t: -torch.vmap(lambda a, b: a.gather(-1, b[..., None])[..., 0].log())(p, t),
        lambda p, t: F.nll_loss(p.log().movedim(-1, 1), t, **NONE),
        lambda p, t: -p.gather(-1, t[..., None])[..., 0].log(),
    ],
)
def test_cross_entropy_trains_as_the_built_in_one(loss, has_steps):
    data = (X.reshape(10, 4, 6), LABELS.reshape(10, 4)) if has_steps else (X, LABELS)
    net, want = (classifier(loss=each).pretrain(data, **QUICK) for each in (loss, "xe"))
    assert_same_weights(net, want, 1e-9)


@pytest.mark.parametrize(
    ("activation", "loss", "prepare"),
    [
        ("logistic", nn.BCEWithLogitsLoss(**NONE), lambda z: z),
        ("linear", nn.BCEWithLogitsLoss(**NONE), lambda z: z),
        ("logistic", nn.MultiLabelSoftMarginLoss(**NONE), lambda z: z),
        ("logistic", nn.BCELoss(**NONE), torch.sigmoid),
        ("softmax", nn.KLDivLoss(**NONE), lambda z: z.log_softmax(dim=1)),
        ("softmax", nn.CrossEntropyLoss(label_smoothing=0.1, **NONE), lambda z: z),
        ("softmax", nn.MSELoss(**NONE), lambda z: z.softmax(dim=1)),
    ],
)
def test_torch_losses_get_what_they_document(activation, loss, prepare):
    net, targets = randomized(regressor([6, 5, (3, activation)], loss=loss)), np.eye(3)[LABELS]
    want = loss(prepare(torch.tensor(net.feed_forward(X)["out:pre"])), torch.tensor(targets))
    assert net.evaluate((X, targets))["loss"] == pytest.approx(want.mean().item(), abs=1e-12)


def test_probabilities_that_are_taken_for_logits_are_refused():
    def loss(output, labels):
        return F.cross_entropy(output / 2, labels, **NONE)

    with pytest.raises(layerwise.ConfigurationError, match="cross_entropy, which takes logits"):
        classifier(loss=loss).finetune((X, LABELS), **QUICK)
    net = randomized(classifier(loss=loss, output_name="out:pre"))
    want = loss(torch.tensor(net.predict_logit(X)), torch.tensor(LABELS)).mean().item()
    assert net.evaluate((X, LABELS))["loss"] == pytest.approx(want, abs=1e-12)


@pytest.mark.parametrize("view", [lambda p: p, lambda p: p.T.T[None].squeeze(0).double()])
def test_a_sure_and_wrong_output_keeps_its_loss(view):
    net = classifier([1, 2], loss=lambda p, t: F.cross_entropy(view(p), t, **NONE), dtype="float32")
    net.find("out", "w").set_value([[0, 500]])
    assert net.evaluate(([[1]], [0]))["loss"] == pytest.approx(500)


def poisson(output, target):
    return output.exp() - target * output


COUNTS = np.random.default_rng(0).poisson(3, (40, 3))


@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (nn.BCEWithLogitsLoss(**NONE), Y > 0.5),
        (nn.BCEWithLogitsLoss(**NONE), np.abs(Y)),
        (nn.SoftMarginLoss(**NONE), np.sign(Y)),
        (nn.PoissonNLLLoss(**NONE), COUNTS / 2),
        (poisson, COUNTS),
        (poisson, COUNTS.astype(np.float32)),
        (lambda y, t: F.softplus(y) - t * y, Y > 0.5),
    ],
)
def test_probabilities_and_counts_are_not_standardized(loss, targets):
    net = regressor(loss=loss, standardize=True).finetune((X, targets), **QUICK)
    standardized = (X - X.mean(axis=0, dtype=float)) / X.std(axis=0, dtype=float)
    assert_same_weights(net, regressor(loss=loss).finetune((standardized, targets), **QUICK), 1e-9)


def mixed(y, t):
    shares = F.binary_cross_entropy_with_logits(y[:, 0], t[:, 0], **NONE)
    return shares + F.mse_loss(y[:, 1:], t[:, 1:], **NONE).sum(dim=1)


@pytest.mark.parametrize(("inner", "kept"), [(poisson, COUNTS[:, 0]), (mixed, np.abs(Y[:, 0]))])
def test_an_output_is_scaled_only_in_the_columns_that_estimate_their_targets(inner, kept):
    seen = []

    def loss(output, target):
        seen.append((output, target))
        return inner(output, target)

    targets = np.column_stack([kept, 50 + 9 * Y[:, 1:]])
    net = regressor(loss=loss, standardize=True).finetune((X, targets), epochs=1, lr=0)
    net.evaluate((X, targets))
    np.testing.assert_array_equal(seen[-1][1], targets)
    means = [0, *targets[:, 1:].mean(axis=0)] if inner is mixed else [0, 0, 0]
    np.testing.assert_allclose(seen[-1][0][0], means)


def by_rows(y, t):
    return F.mse_loss(y, t, **NONE).mean(dim=1)


@pytest.mark.parametrize("loss", [by_rows, lambda y, t: (y - t).abs()])
def test_large_whole_numbers_are_learned_under_a_loss_of_real_values(loss):
    y = (300_000 + 50_000 * X[:, :3].astype(float)).round()
    net = regressor([6, 32, 3], loss=loss, standardize="auto").finetune((X, y), epochs=60)
    assert net.score(X, y) > 0.95


def test_a_loss_that_is_set_later_gets_the_callers_units_too():
    net = regressor(standardize=True).finetune((X, Y > 0), **QUICK)
    net.set_loss(loss := nn.BCEWithLogitsLoss(**NONE))
    want = loss(torch.tensor(net.predict(X)), torch.tensor(Y > 0).double()).mean()
    assert net.evaluate((X, Y > 0))["err"] == pytest.approx(float(want))
