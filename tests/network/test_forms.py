"""Each form against torch.nn or a line of NumPy, in its outputs and in one step of its gradient."""

import numpy as np
import pytest
import torch

import layerwise
from layerwise import ConfigurationError, DataError

from ..helpers import classifier, ignore_advice, randomized, regressor, weights
from ..zoo import EMBEDDING, ZOO, conv, reading

pytestmark = ignore_advice

RANDOM = np.random.default_rng(0)
SEQUENCES = RANDOM.normal(size=(7, 6, 3))
IMAGES = RANDOM.normal(size=(5, 7, 6, 2))


def assert_acts_like(net, x, function):
    """``function`` maps the net's parameters, as tensors by name, and ``x`` to the output."""
    params = {name: torch.tensor(v, requires_grad=True) for name, v in weights(net).items()}
    expected = function(params, torch.tensor(x))
    np.testing.assert_allclose(net.predict(x), expected.detach(), atol=1e-12)
    y = np.random.default_rng(1).normal(size=expected.shape)
    (expected - torch.tensor(y)).square().mean().backward()
    net.finetune((x, y), algo="sgd", learning_rate=1, batch_size=0, epochs=1, keep_best=False)
    for name, after in weights(net).items():
        np.testing.assert_allclose(
            params[name].detach().numpy() - after, params[name].grad, atol=1e-12
        )


def through_torch(cell, params, x, ways):
    module = cell(3, 4, batch_first=True, bidirectional=len(ways) > 1, dtype=torch.float64)
    theirs = {}
    for way, suffix in zip(ways, ("l0", "l0_reverse"), strict=False):
        xh, hh, b = (params[f"out.{way}{name}"] for name in ("xh", "hh", "b"))
        given = {"weight_ih": xh.T, "weight_hh": hh.T, "bias_ih": b, "bias_hh": 0 * b.detach()}
        theirs |= {f"{name}_{suffix}": value for name, value in given.items()}
    return torch.func.functional_call(module, theirs, x)[0]


CELLS = {"rnn": torch.nn.RNN, "gru": torch.nn.GRU, "lstm": torch.nn.LSTM}


@pytest.mark.parametrize("form", CELLS)
def test_recurrent_layers_agree_with_torch(form):
    def net(**layer):
        return randomized(regressor([3, {"form": form, "size": 4, "activation": "tanh"} | layer]))

    def forward(params, x):
        return through_torch(CELLS[form], params, x, [""])

    assert_acts_like(net(), SEQUENCES, forward)
    assert_acts_like(
        net(direction="backward"), SEQUENCES, lambda p, x: forward(p, x.flip(1)).flip(1)
    )
    assert_acts_like(
        net(form="bidirectional", worker=form, size=8),
        SEQUENCES,
        lambda params, x: through_torch(CELLS[form], params, x, ["fw_", "bw_"]),
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("mode", "padding", "stride"),
    [("valid", 0, 2), ("same", "same", 1), ("full", (2, 1), (1, 2)), ("half", 1, 1), (2, 2, 1)],
)
def test_convolutions_agree_with_torch(mode, padding, stride):
    def expected(function, pick):
        def forward(params, x):
            given = x.movedim(-1, 1), params["out.w"], params["out.b"], pick(stride), pick(padding)
            return function(*given).movedim(1, -1).tanh()

        return forward

    def first(value):
        return value[0] if isinstance(value, tuple) else value

    layer = conv("conv2", 4, (3, 2), border_mode=mode, stride=stride)
    assert_acts_like(randomized(regressor([2, layer])), IMAGES, expected(torch.conv2d, lambda v: v))
    layer = conv("conv1", 4, 3, border_mode=mode, stride=first(stride))
    assert_acts_like(randomized(regressor([3, layer])), SEQUENCES, expected(torch.conv1d, first))


@pytest.mark.parametrize(("width", "shape"), [(1, (8,)), (1, (8, 5)), (1, (8, 5, 1)), (5, (8, 5))])
def test_an_embedding_looks_up_rows(width, shape):
    ids = np.random.default_rng(0).integers(9, size=shape)
    net = randomized(regressor([width, EMBEDDING]))
    assert_acts_like(net, ids, lambda params, x: params["out.w"][x.reshape(shape[:2])])


def test_several_inputs_are_summed_joined_and_multiplied():
    layers = [
        3,
        (4, "tanh"),
        reading("in", "hid1:pre", size=4, activation="linear"),
        reading("hid1", "hid2", "hid2", form="product"),
        reading("hid3", "in", form="concat"),
        "pool",
    ]

    def forward(p, x):
        pre = x @ p["hid1.w"] + p["hid1.b"]
        second = x @ p["hid2.w_in:out"] + pre @ p["hid2.w_hid1:pre"] + p["hid2.b"]
        return torch.cat([pre.tanh() * second**2, x], dim=-1).mean(dim=1)

    assert_acts_like(randomized(regressor(layers)), SEQUENCES, forward)


def test_flat_and_reshape_keep_the_order_of_values():
    net = regressor([(7, 6, 2), "flat", {"form": "reshape", "shape": (21, 4)}, 2])
    outputs = net.feed_forward(IMAGES)
    np.testing.assert_array_equal(outputs["hid1:out"], IMAGES.reshape(5, 84))
    np.testing.assert_array_equal(outputs["hid2:out"], IMAGES.reshape(5, 21, 4))


def test_shapes_are_known_when_the_model_is_built():
    net = classifier([(28, 28, 1), conv("conv2", 8, 5), conv("conv2", 4, 3, stride=2), "flat", 10])
    shapes = [(28, 28, 1), (24, 24, 8), (11, 11, 4), (484,), (10,)]
    assert [layer.output_shape for layer in net.layers] == shapes
    assert [x.output_shape for x in regressor([3, (4, "lstm"), "pool", 2]).layers] == [
        (None, 3),
        (None, 4),
        (4,),
        (2,),
    ]


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([6, (4, "lsmt"), 3], "did you mean 'lstm'"),
        ([6, {"form": "conv", "size": 4}, 3], "did you mean 'conv[12]'"),
        ([6, (4, "relu+norm:zz"), 3], "did you mean 'norm:z'"),
        ([6, (4, "maxout"), 3], "number of lines"),
        ([6, (4, "prelu+lgrelu"), 3], "two parameters"),
        ([6, 4, ("tied", 5)], r"layer 2 \(out\).*no partner"),
        ([6, 4, 3, {"form": "tied", "partner": "hid1"}], "reads 3 values.*hid1 gives 4"),
        ([6, 4, {"form": "tied", "partner": "hid2"}], "did you mean 'hid1'"),
        ([6, reading("hid2", size=4), 4, 3], r"layer 1 \(hid1\).*unknown output 'hid2:out'"),
        ([6, "flat", reading("hid1:pre", size=4)], "unknown output 'hid1:pre'"),
        ([6, 4, reading("in", "hid1", form="product"), 3], r"\(hid2\).*\(rows, 6\) and \(rows, 4"),
        ([(5, 6), "flat", reading("in", "hid1", form="concat"), 3], "only in their last axis"),
        ([6, ((2, 2), "reshape"), 3], "6 values.*holds 4"),
        ([(4, 4, 1), conv("conv2", 2, 5), "flat", 3], r"\(hid1\).*larger than its input"),
        ([(4, 1), conv("conv2", 2, 1), 3], "height, width"),
        ([1, {"form": "conv1", "size": 2}, 3], "needs a filter_size"),
        ([(4, 4, 1), conv("conv2", 2, 3), (7, "flat"), 3], r"size is 7.*\(rows, 8\)"),
        ([3, (4, "lstm"), "flat", 3], r"\(hid2\).*any length"),
        ([(5, 3), "flat", (4, "gru"), 3], r"\(hid2\).*time"),
        ([3, (5, "bidirectional"), 3], "even"),
        ([3, {"form": "bidirectional", "size": 4, "worker": "ff"}, 3], "worker must be"),
        ([1, (4, "embedding"), 3], "needs a vocabulary"),
        ([1, 4, EMBEDDING, 3], "must be the first layer"),
        ([1, EMBEDDING, reading("in", size=3)], "only embeddings"),
        ([6, {"size": 4, "stride": 2}, 3], "takes no stride"),
        ([(2**20, 2**20, 1), 3], "at most"),
    ],
)
def test_a_stack_that_does_not_fit_names_its_layer(layers, message):
    with pytest.raises(ConfigurationError, match=message):
        regressor(layers)


def test_a_layer_that_no_loss_reads_draws_a_warning():
    net = regressor([3, 4, reading("in", size=3)])
    with pytest.warns(layerwise.TrainingWarning, match="no loss depends on hid1"):
        net.finetune((SEQUENCES, SEQUENCES), epochs=1)


@pytest.mark.parametrize(
    ("layers", "data", "message"),
    [
        ([3, (4, "lstm"), 3], (SEQUENCES[0], SEQUENCES[0]), r"\(rows, any, 3\).*\[row\]"),
        ([3, (4, "lstm"), 3], (SEQUENCES, SEQUENCES[:, 0]), "'pool' or 'flat'"),
        ([3, 3], (SEQUENCES, SEQUENCES[:, :4]), r"\(7, 4, 3\).*\(rows, 6, 3\)"),
        ([3, conv("conv1", 3, 7)], (SEQUENCES, SEQUENCES), r"layer 1 \(out\).*larger"),
        ([1, EMBEDDING], ([3, 9], np.zeros((2, 4))), "hold 9 in row 1.*0 to 8"),
        ([1, EMBEDDING], ([[3, 0.5]], np.zeros((1, 2, 4))), r"0.5 in row 0, position \(1, 0\)"),
    ],
)
def test_sequences_and_ids_that_do_not_fit_are_refused(layers, data, message):
    with pytest.raises(DataError, match=message):
        regressor(layers).finetune(data)


def test_weights_for_each_step_mask_the_padding_of_short_sequences():
    y = SEQUENCES[..., :2].cumsum(axis=1)
    mask = np.broadcast_to(np.arange(6) < 4, (7, 6))
    options = {
        "algo": "sgd",
        "learning_rate": 0.1,
        "epochs": 2,
        "keep_best": False,
        "hidden_l1": 0.5,
    }
    padded, short = (
        regressor([3, (4, "gru"), 2], weighted=is_padded, standardize=True)
        for is_padded in (True, False)
    )
    padded.finetune((SEQUENCES, np.where(mask[..., None], y, np.nan), mask), **options)
    short.finetune((SEQUENCES[:, :4], y[:, :4]), **options)
    np.testing.assert_allclose(padded.predict(SEQUENCES), short.predict(SEQUENCES), atol=1e-12)


def test_validation_and_prediction_take_other_lengths():
    net = classifier([3, conv("conv1", 4, 2), (4, "gru"), 3])
    labels = SEQUENCES.argmax(axis=-1)
    net.pretrain((SEQUENCES, labels[:, 1:]), (SEQUENCES[:, :4], labels[:, 1:4]), epochs=1)
    hits = net.predict(SEQUENCES[:, :4]) == labels[:, 1:4]
    assert net.score(SEQUENCES[:, :4], labels[:, 1:4]) == pytest.approx(hits.mean())
    assert net.evaluate((SEQUENCES[:, :4], labels[:, 1:4]))["acc"] == pytest.approx(hits.mean())


def test_a_residual_block_agrees_with_torch():
    specimen, functional = ZOO["residual"], torch.nn.functional
    net, (x, y) = specimen.random(), specimen.data(seed=1)
    p = {x.name: torch.tensor(x.get_value(), requires_grad=True) for x in net.params}
    first = functional.gelu(torch.tensor(x) @ p["hid1.w"] + p["hid1.b"])
    normed = functional.layer_norm(first, [6], p["hid2.w"], p["hid2.b"])
    total = first + functional.silu(normed @ p["hid3.w"] + p["hid3.b"])
    (total @ p["out.w"] + p["out.b"] + torch.tensor(y)).square().mean().backward()
    net.finetune((x, -y), algo="sgd", lr=0.1, epochs=1, keep_best=False)
    for param in net.params:
        want = p[param.name].detach() - 0.1 * p[param.name].grad
        np.testing.assert_allclose(param.get_value(), want, atol=1e-12)
