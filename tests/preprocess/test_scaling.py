"""The automatic scaling, and the units in which losses are computed and reported."""

import numpy as np
import pytest
import torch
from torch import nn

import layerwise

from ..helpers import assert_same_weights, ignore_advice, regression

pytestmark = ignore_advice

X, Y = (part.astype(float) for part in regression(200))
RAW = X * [1, 10, 100, 1e3, 1e4, 1e5] + 500, Y * [1e-3, 1, 1e3] + [0, 10, 1e4]


def new(layers=(6, 16, 3), kind=layerwise.Regressor, **arguments):
    return kind(list(layers), **{"device": "cpu", "dtype": "float64"} | arguments)


def as_the_net_sees(net, x):
    """Return the inputs after scaling, from the outputs of the first layer."""
    w, b = (net.find("hid1", name).get_value() for name in "wb")
    return np.linalg.lstsq(w.T, (net.feed_forward(x)["hid1:pre"] - b).T, rcond=None)[0].T


def test_units_change_nothing_that_is_learned():
    raw, plain = (new().finetune(data, epochs=3) for data in (RAW, (X, Y)))
    assert_same_weights(raw, plain, 1e-8)
    want = plain.predict(X) * [1e-3, 1, 1e3] + [0, 10, 1e4]
    np.testing.assert_allclose(raw.predict(RAW[0]), want, rtol=1e-6, atol=1e-9)


def test_the_columns_of_a_signal_share_one_spread():
    random = np.random.default_rng(0)
    smooth = random.normal(size=(300, 48)).cumsum(axis=1) * np.geomspace(1, 10, 48) + 7
    table = random.normal(size=(300, 48)) * smooth.std(axis=0)
    for x, want in (smooth, smooth.std(0) / smooth.var(0).mean() ** 0.5), (table, np.ones(48)):
        seen = as_the_net_sees(new([48, 64, 1]).finetune((x, x[:, 0]), epochs=1), x)
        np.testing.assert_allclose(seen.std(axis=0), want, rtol=0.02)
        np.testing.assert_allclose(seen.mean(axis=0), 0, atol=0.01)


def test_outliers_and_rare_flags_stay_small_through_files_and_exports(path):
    x = X.copy()
    x[5, 0], x[:, 1] = 1e9, 3 * (np.arange(200) < 2)
    net = new().finetune((x, Y), epochs=2)
    seen = as_the_net_sees(net, x)
    assert np.delete(seen[:, 0], 5).std() == pytest.approx(1, abs=0.1) and 4 < seen[5, 0] < 30
    assert np.ptp(seen[:, 1]) == pytest.approx(2)
    np.testing.assert_allclose(net.feed_forward(x)["in:out"], x, rtol=1e-9, atol=1e-9)
    net.save(path)
    np.testing.assert_array_equal(layerwise.load(path, "cpu").predict(x), net.predict(x))
    np.testing.assert_allclose(net.to_torch()(torch.tensor(x)).detach(), net.predict(x), atol=1e-9)


@pytest.mark.parametrize("arguments", [{}, {"standardize": True}, {"prepare": True}], ids=str)
def test_a_constant_input_changes_nothing_until_training_has_seen_it_vary(arguments):
    constant = np.column_stack([X[:, :5], np.full(200, 3.0)])
    net = new(**arguments).finetune((constant, Y), epochs=2)
    varying = np.column_stack([X[:, :5], 500 * X[:, 5]])
    np.testing.assert_array_equal(net.predict(varying), net.predict(constant))
    exported = net.to_torch()(torch.tensor(varying)).detach()
    np.testing.assert_allclose(exported, net.predict(constant), atol=1e-12)
    target = Y.std() * X[:, [5, 5, 5]]
    assert net.finetune((varying, target), epochs=40).score(varying, target) > 0.9


def test_an_input_that_differs_only_between_calls_is_learned():
    net = new([1, 16, 1])
    for site in [0.0, 1.0] * 10:
        net.finetune((np.full(32, site), np.full(32, site)), epochs=10, learning_rate=3e-3)
    assert np.diff(net.predict([[0.0], [1.0]])[:, 0]) > 0.5


def test_steps_without_weight_count_as_inputs_unless_they_are_padding():
    x, weights = np.zeros((200, 6, 1)), np.zeros((200, 6))
    x[:, 0, 0], x[:, 5], weights[:, 3] = X[:, 0], -999, 1
    y = np.broadcast_to(x[:, :1], x.shape)
    net = new([1, (8, "gru"), 1], weighted=True).finetune((x, y, weights), epochs=60)
    assert net.score(x, y, weights) > 0.9


SHARES = 1 / (1 + np.exp(-X))
SQUARE = {"form": "reshape", "shape": (2, 3)}
LEFT_ALONE = {
    "a bounded output": lambda: (new([6, 8, (6, "logistic")]), (X, SHARES), {}, "targets"),
    "a machine's inputs": lambda: (new([6, (8, "logistic"), 3]), SHARES, {"algo": "rbm"}, "inputs"),
    "a module's inputs": lambda: (new([6, nn.Linear(6, 8), 3]), (X, Y), {}, "inputs"),
    "one that is reshaped": lambda: (
        new([6, (6, "logistic"), SQUARE]),
        (X, SHARES.reshape(-1, 2, 3)),
        {},
        "targets",
    ),
    "a module's, flattened": lambda: (
        new([(2, 3), "flat", nn.Linear(6, 3)]),
        (X.reshape(-1, 2, 3), Y),
        {},
        "inputs",
    ),
    "a module's outputs": lambda: (new([6, 8, nn.Linear(8, 3)]), (X, Y), {}, "targets"),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_values_whose_range_has_a_meaning_are_left_alone(name):
    net, data, options, side = LEFT_ALONE[name]()
    name = {"inputs": "input_scale", "targets": "target_scale"}[side]
    assert getattr(net.pretrain(data, epochs=1, **options)._state.preprocessor, name) is None


def test_weights_that_are_not_the_random_ones_keep_their_inputs(path):
    looked_at, edited, trained = new(), new(), new()
    looked_at.predict(X)
    looked_at.save(path)
    edited.find("hid1", "b").set_value(np.ones(16))
    trained.train((X + 1, Y), epochs=1)
    nets = (
        looked_at,
        layerwise.load(path, "cpu"),
        edited,
        trained,
        new().load(trained, strict=False),
    )
    seen = (as_the_net_sees(net.finetune((X + 1, Y), epochs=1), X + 1) for net in nets)
    assert [np.allclose(x, X + 1) for x in seen] == [False, False, True, True, True]


def on_the_card_or_from_the_host(card):
    x = X.copy()
    x[5, 0] = 1e3
    given = (x, Y), [torch.from_numpy(part).to("card") for part in (x, Y)]
    nets = (new(device="card").finetune(data, epochs=2) for data in given)
    return [{param.name: param.get_value() for param in net.params} for net in nets]


def test_data_on_the_card_is_scaled_there_alike(on_card):
    assert_same_weights(*on_card(on_the_card_or_from_the_host), 1e-12)


@pytest.mark.parametrize("weights", [None, np.arange(200) % 3, np.abs(Y)], ids=["", "rows", "all"])
@pytest.mark.parametrize(("loss", "power"), [("mse", 2), ("mae", 1)])
def test_err_is_in_the_callers_units_and_loss_is_what_was_minimized(loss, power, weights):
    data = RAW if weights is None else (*RAW, weights)
    net = new(loss=loss, weighted=weights is not None, standardize=True)
    net.finetune(data, data, epochs=2, micro_batch=7, keep_best=False)
    each = np.ones((200, 3)) * (1 if weights is None else weights.reshape(200, -1))
    errors = np.abs(net.predict(RAW[0]) - RAW[1]) ** power
    found = net.evaluate(data)
    assert found["err"] == pytest.approx(np.average(errors.ravel(), weights=each.ravel()))
    assert found["loss"] < 2 and found == pytest.approx(net.history[-1]["valid"])
    assert 0.5 < net.history[-1]["train"]["err"] / found["err"] < 2


def test_a_likelihood_and_its_variance_are_in_the_callers_units():
    variance = {"name": "covar", "size": 3, "activation": "softplus"}
    net = new([6, 8, variance, {"size": 3, "inputs": "hid1"}], loss="gll", covar_eps=1e-9)
    values = net.finetune(RAW, epochs=2).feed_forward(RAW[0])
    squares, v = (values["out:out"] - RAW[1]) ** 2, values["covar:out"]
    want = np.mean(np.log(2 * np.pi * v) + squares / v) / 2
    assert net.evaluate(RAW)["err"] == pytest.approx(want)


def test_a_callers_loss_gets_the_callers_values():
    seen = []

    def loss(output, target):
        seen.append((output.detach().numpy(), target.numpy()))
        return (output - target) ** 2

    net = new(loss=loss).finetune(RAW, epochs=30)
    net.evaluate(RAW)
    np.testing.assert_allclose(seen[-1][0], net.predict(RAW[0]))
    np.testing.assert_array_equal(seen[-1][1], RAW[1])
    assert np.corrcoef(net.predict(RAW[0])[:, 2], RAW[1][:, 2])[0, 1] > 0.9


@pytest.mark.parametrize("size", [1e-7, 1e5])
@pytest.mark.parametrize("rule", ["rmsprop", "adam", "sgd"])
def test_a_callers_loss_learns_targets_of_any_size(rule, size):
    net = new(loss=lambda output, target: (output - target) ** 2)
    assert net.finetune((X, size * Y), algo=rule, epochs=40).score(X, size * Y) > 0.8


def ratio(out, t):
    along = t * (out * t).sum(-1, keepdim=True) / (t * t).sum(-1, keepdim=True)
    return -torch.log10(along.square().sum(-1) / ((out - along).square().sum(-1) + 1e-8) + 1e-8)


def spectra(out, t):
    return (torch.fft.rfft(out).abs() - torch.fft.rfft(t).abs()) ** 2


@pytest.mark.parametrize("standardize", ["auto", False])
@pytest.mark.parametrize("loss", [ratio, spectra])
def test_a_loss_with_no_slope_at_zero_learns_in_every_stage(loss, standardize):
    net = new([6, 32, 32, 6], loss=loss, standardize=standardize)
    net.pretrain((X, X), (X, X), epochs=6, learning_rate=3e-3)
    for first, *_, last in np.reshape([row["valid"]["loss"] for row in net.history], (2, 6)):
        assert last < first - 0.1
