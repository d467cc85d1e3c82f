import numpy as np
import pytest
import torch
from torch.nn import functional

from layerwise import ConfigurationError, TrainingWarning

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

pytestmark = ignore_advice


def huber(output, target):
    return functional.huber_loss(output, target, reduction="none", delta=0.3)


def distributions():
    x, y = regression()
    return x, torch.tensor(y).double().softmax(dim=1).numpy()


CASES = {
    "mse": (regressor, "mse", regression, functional.mse_loss),
    "mae": (regressor, "MAE", regression, functional.l1_loss),
    "callable": (regressor, huber, regression, lambda o, t: huber(o, t).mean()),
    "xe": (classifier, "xe", classification, lambda o, t: functional.nll_loss(o.log(), t)),
    "mse of labels": (
        classifier,
        "mse",
        classification,
        lambda o, t: (o - functional.one_hot(t)).square().mean(),
    ),
    "xe of distributions": (
        lambda layers, loss: regressor([*layers[:-1], (3, "softmax")], loss=loss),
        "xe",
        distributions,
        lambda o, t: functional.cross_entropy(o.log(), t),
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("rows", [3, 103], ids=["factored", "dense"])
def test_gradients_agree_with_plain_autograd(case, rows):
    build, loss, make_data, expected_loss = CASES[case]
    x, y = (part[:rows] for part in make_data())
    if case == "mse of labels":
        y[:3] = 0, 1, 2
    net = randomized(build([6, 9, (8, "tanh"), (7, "logistic"), (9, "softmax"), 3], loss=loss))
    plain = PlainNet(net)
    value = expected_loss(plain(x), torch.tensor(y if y.ndim == 1 else y.astype(float)))
    plain.descend(torch.optim.SGD(plain.params, lr=1), value)
    train, _ = net.train(
        (x, y), algo="sgd", learning_rate=1, batch_size=0, epochs=1, keep_best=False
    )
    assert train["loss"] == pytest.approx(value.item(), abs=1e-12)
    assert_same_weights(net, plain.weights(), 1e-12)


def test_cross_entropy_survives_a_confident_mistake():
    net = classifier([1, 2], dtype="float32")
    net.find("out", "b").set_value([500, 0])
    assert net.evaluate((np.zeros((1, 1)), [1]))["loss"] == pytest.approx(500)


@pytest.mark.parametrize(
    ("loss", "message"),
    [(functional.mse_loss, "unreduced"), (lambda o, t: (o > t).double(), "no gradient")],
)
def test_a_callable_that_cannot_train_is_refused(loss, message):
    with pytest.raises(ConfigurationError, match=message):
        regressor(loss=loss).finetune(regression(), epochs=1)


def centred(output, target):
    return (output - output.mean(dim=0) - target).square()


def test_a_loss_that_couples_rows_is_named_when_batches_are_split():
    data = regression(rows=33)  # The last batch has one row.
    regressor(loss=centred).finetune(data, epochs=1)
    regressor(loss=huber).finetune(data, epochs=1, micro_batch=8)
    for split in {"micro_batch": 8}, {"accum_steps": 2}:
        with pytest.warns(TrainingWarning, match="'centred' couples rows"):
            regressor(loss=centred).finetune(data, epochs=1, **split)


def test_a_loss_that_rejects_made_up_targets_still_trains_in_pieces():
    def gamma(output, target):
        return -torch.distributions.Gamma(output.exp(), 1.0).log_prob(target - 2)

    x, y = regression()
    whole, split = (
        regressor(loss=gamma).finetune((x, y + 4), epochs=1, micro_batch=n) for n in (32, 8)
    )
    assert_same_weights(split, whole, 1e-9)


def test_cross_entropy_without_softmax_draws_a_warning():
    with pytest.warns(TrainingWarning, match="Use softmax"):
        classifier([6, (3, "logistic")]).finetune(classification(), epochs=1)
