import numpy as np
import pytest
import torch

import layerwise
from layerwise import ConfigurationError

from ..helpers import assert_same_weights, ignore_advice, regression, regressor, weights


def test_widths_tuples_and_dicts_describe_the_same_net():
    nets = [
        regressor([6, (4, "tanh"), 5, 3]),
        regressor((6.0, ("TANH", np.int64(4)), ["relu", "ff", 5], (3, "linear"))),
        regressor([{"size": 6}, {"size": 4, "activation": "tanh"}, {"size": 5}, {"size": 3}]),
    ]
    assert all(
        [layer.spec for layer in net.layers] == [x.spec for x in nets[0].layers] for net in nets
    )
    assert [(layer.name, layer.output_shape) for layer in nets[0].layers] == [
        ("in", (6,)),
        ("hid1", (4,)),
        ("hid2", (5,)),
        ("out", (3,)),
    ]


def test_a_fractional_width_is_floored_with_a_warning_at_the_callers_line():
    with pytest.warns(layerwise.TrainingWarning, match="2730") as caught:
        net = layerwise.Regressor([4, 8192 / 3, 1])
    assert net.find("hid1", "w").shape == (4, 2730)
    assert caught[0].filename == __file__


def test_one_dict_serves_several_layers_unchanged():
    layer = {"size": 4, "activation": "tanh"}
    assert [x.name for x in regressor([6, layer, layer, 3]).layers] == ["in", "hid1", "hid2", "out"]
    assert layer == {"size": 4, "activation": "tanh"}


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([6], "an input and an output"),
        ("63", "an input and an output"),
        ([6, 0, 3], r"layer 1 \(hid1\).*size"),
        ([6, float("nan"), 3], "size"),
        ([6, True, 3], "size"),
        ([6, 10**12, 3], "67,108,864"),
        ([6, "tanh", 3], "size"),
        ([6, (4, "tahn"), 3], "did you mean 'tanh'"),
        ([6, (4, 5), 3], "more than one size"),
        ([6, {"size": 4, "activaton": "relu"}, 3], "did you mean 'activation'"),
        ([6, {"size": 4, "name": "out"}, 3], "is taken"),
        ([6, {"size": 4, "name": "a:b"}, 3], "colon"),
        ([6, {"size": 4, "std": -1}, 3], "std must be"),
        ([(6, "tanh"), 3], "first layer is the input"),
        ([1] * 10_001, "limit is 10,000"),
    ],
)
def test_a_bad_stack_fails_when_built(layers, message):
    with pytest.raises(ConfigurationError, match=message):
        regressor(layers)


def test_starting_weights_keep_the_variance_and_the_output_starts_at_zero():
    start = weights(regressor([400, 900, (300, "tanh"), 5]))
    assert start["hid1.w"].var() * 400 == pytest.approx(2, rel=0.02)
    assert start["hid2.w"].var() * 900 == pytest.approx(1, rel=0.02)
    assert len(np.unique(start["hid1.w"][0])) == 900  # No block of rows repeats another.
    assert not any(start[name].any() for name in ("hid1.b", "hid2.b", "out.w", "out.b"))
    assert weights(regressor([4, (2, "logistic")]))["out.w"].all()


def test_a_dict_sets_the_draw():
    w = (
        regressor([300, {"size": 300, "mean": 2, "std": 0.1, "sparsity": 0.9}])
        .params[0]
        .get_value()
    )
    assert (w == 0).mean() == pytest.approx(0.9, abs=0.01)
    assert (w[w != 0].mean(), w[w != 0].std()) == pytest.approx((2, 0.1), abs=0.01)


def test_rng_alone_decides_the_starting_weights():
    assert_same_weights(regressor(rng=3), regressor(rng=3, dtype="float32"))
    assert_same_weights(*(regressor(rng=np.random.RandomState(3)) for _ in range(2)))
    for other in 4, 3 + 2**32, None:
        assert (
            weights(regressor(rng=3))["hid1.w"] != weights(regressor(rng=other))["hid1.w"]
        ).all()


@ignore_advice
def test_global_generators_are_left_alone():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    regressor().pretrain(regression(), epochs=1, hidden_dropout=0.2, input_noise=0.1)
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()


def test_find_takes_names_or_indices():
    net = regressor()
    assert net.find("hid2", "w") is net.find(2, 0) is net.find(-3, "hid2.w") is net.params[2]
    for missing in ("hid9", "w"), ("hid1", "q"), (9, 0), (1, 2), ("in", "w"):
        with pytest.raises(KeyError):
            net.find(*missing)


def test_values_are_copied_both_ways_and_checked():
    param, value = regressor().find("hid1", "w"), np.arange(54.0).reshape(6, 9)
    param.set_value(value)
    value[0, 0] = param.get_value()[0, 1] = -1
    assert param.get_value()[0, :2].tolist() == [0, 1]
    with pytest.raises(ConfigurationError, match=r"\(6, 9\).*\(9, 6\)"):
        param.set_value(value.T)
    with pytest.raises(ConfigurationError, match="finite"):
        param.set_value(value * np.nan)
