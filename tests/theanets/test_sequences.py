"""theanets' pickles of recurrent and convolutional nets, and variations of them."""

import io
import json
from pathlib import Path

import numpy as np
import pytest

import layerwise
from layerwise.core.errors import CheckpointError, ConfigurationError
from layerwise.theanets import inert_pickle, reader
from layerwise.theanets.inert_pickle import Global, Record

from ..helpers import ignore_advice, weights
from . import old_pickles as old

pytestmark = ignore_advice

SAMPLES = Path(__file__).parents[1] / "fixtures/theanets/other-pickles"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_file_predicts_as_it_did_trains_on_and_is_saved_again(name, path):
    version = "0.7.3" if name == "0.7.3-mut1.pkl" else None
    net = layerwise.load(SAMPLES / name, "cpu", theanets_version=version)
    x = np.array(EXPECTED[name]["x"])
    assert type(net).__name__ == EXPECTED[name]["model"]
    np.testing.assert_allclose(y := net.predict(x), EXPECTED[name]["output"], rtol=0, atol=2e-6)
    before = weights(net)
    net.finetune((x, y + 1), algo="sgd", learning_rate=1e-3, epochs=2, keep_best=False).save(path)
    assert np.square(net.predict(x) - y - 1).mean() < 1
    assert any((before[key] != value).any() for key, value in weights(net).items() if "hid1" in key)
    np.testing.assert_array_equal(layerwise.load(path, "cpu").predict(x), net.predict(x))


def test_a_mut1_needs_its_version_and_then_follows_that_formula(path):
    file, x = SAMPLES / "0.7.3-mut1.pkl", np.array(EXPECTED["0.7.3-mut1.pkl"]["x"])
    with pytest.raises(CheckpointError, match=r"0.7.0 computed.*theanets_version="):
        layerwise.load(file)
    with pytest.raises(ConfigurationError, match="theanets_version"):
        layerwise.load(file, theanets_version="0.7")
    layerwise.load(file, "cpu", theanets_version="0.7.0").save(path)
    net = layerwise.load(path, "cpu")
    p = {param.name.removeprefix("hid1."): param.get_value() for param in net.layers[1].params}
    h, got = np.zeros((len(x), len(p["bh"]))), net.feed_forward(x)["hid1:out"]
    for time, step in enumerate(x.swapaxes(0, 1)):
        r = 1 / (1 + np.exp(-step @ p["xr"] - h @ p["hr"] - p["br"]))
        z = 1 / (1 + np.exp(-step @ p["xz"] - p["bz"]))
        h = (1 - z) * h + z * np.tanh(np.tanh(step @ p["xh"]) + (r * h) @ p["hh"] + p["bh"])
        np.testing.assert_allclose(got[:, time], h, atol=2e-6)
    assert p["bh"].any()


@pytest.fixture
def edited(monkeypatch):
    """Loads a sample after ``edit`` has changed the attributes of its layers and losses."""

    def load(name, edit):
        with (SAMPLES / f"{name}.pkl").open("rb") as stream:
            root = real(stream)
        edit(*(part.state for parts in root.state for part in parts))
        monkeypatch.setattr(reader.inert_pickle, "load", lambda stream: real(stream) and root)
        return layerwise.load(SAMPLES / f"{name}.pkl", "cpu")

    real = inert_pickle.load
    return load


def hidden(**attributes):
    return lambda first, layer, *rest: layer.update(attributes)


def keywords(**given):
    return lambda first, layer, *rest: layer["kwargs"].update(given)


def half(side, edit):
    return lambda first, layer, *rest: edit(first, layer[side].state)


def variable(array):
    return inert_pickle.load(io.BytesIO(old.dumps(old.shared("any", array))))


def reading(output):
    return lambda first, layer, last, loss: last.update(inputs={output: 4})


def test_a_layer_that_runs_backward_leaves_its_outputs_reversed(edited):
    x, y = (np.array(EXPECTED["0.8-gru.pkl"][key]) for key in ("x", "output"))
    net = edited("0.8-gru", keywords(direction="Backwards", bptt_limit=-1))
    np.testing.assert_allclose(net.predict(x[:, ::-1]), y, atol=2e-6)


@pytest.mark.parametrize(("mode", "zeros"), [("full", 1), ("half", 1), ("valid", 0)])
def test_a_convolution_keeps_its_border_and_stride(edited, mode, zeros):
    x = np.array(EXPECTED["0.8-conv1.pkl"]["x"])
    padded = np.pad(x, ((0, 0), (zeros, zeros), (0, 0)))
    expected = layerwise.load(SAMPLES / "0.8-conv1.pkl", "cpu").predict(padded)[:, ::2]
    net = edited("0.8-conv1", hidden(border_mode=mode, stride=(1, 2)))
    np.testing.assert_allclose(net.predict(x), expected, atol=1e-12)


@pytest.mark.parametrize("python", [2, 3])
@pytest.mark.parametrize(("kind", "has_matrix"), [("ARRNN", True), ("LRRNN", False)])
def test_the_older_classes_of_rrnn_and_a_learned_activation_are_read(kind, has_matrix, python):
    random = np.random.default_rng(0)
    shapes = {"xh": (9, 4), "hh": (4, 4), "b": (4,), "r": (4,)} | [{}, {"xr": (9, 4)}][has_matrix]
    p, x = {k: random.normal(size=v) for k, v in shapes.items()}, random.normal(size=(2, 3, 9))
    prelu = old.Instance("theanets.activations.Prelu", leak=old.shared("leak", np.full(4, 0.3)))
    layer = old.layer(f"recurrent.{kind}", "out", 4, {"in:out": 9}, p, activate=prelu)
    source = old.net([old.input_layer(axes=3), layer], path="theanets.recurrent.Regressor")
    found, h = layerwise.load(io.BytesIO(old.dumps(source, python=python)), "cpu").predict(x), 0
    for t in range(3):
        z = 1 / (1 + np.exp(-p["r"] - (x[:, t] @ p["xr"] if has_matrix else 0)))
        pre = x[:, t] @ p["xh"] + p["b"] + (h @ p["hh"] if t else 0)
        h = (1 - z) * h + z * np.where(pre > 0, pre, 0.3 * pre)
        np.testing.assert_allclose(found[:, t], h, atol=1e-12)


def test_an_lstm_ignores_its_activation_and_a_plain_cell_does_not(edited):
    tanh = hidden(activation="tanh", activate=Global("theano.tensor", "tanh"))
    assert edited("0.7.3-rnn", tanh).layers[1].spec.activation == "tanh"
    custom = hidden(activation="mine", activate=Global("my", "mine"))
    assert edited("0.7.3-lstm", custom).layers[1].spec.activation == "tanh"


def test_a_loss_on_an_output_that_differs_here_must_be_given_again(edited):
    x = np.array(EXPECTED["0.7.3-gru.pkl"]["x"])
    net = edited("0.7.3-gru", lambda *parts: parts[-1].update(output_name="hid1:pre"))
    with pytest.raises(ConfigurationError, match="set_loss"):
        net.finetune((x, np.zeros((*x.shape[:2], 4))))


PRELU = Record("theanets.activations", "Prelu")


@pytest.mark.parametrize(
    ("name", "edit", "words"),
    [
        ("0.7.3-rnn", keywords(bptt_limit=10), "bptt_limit"),
        ("0.8-rnn", hidden(h_0="in:out"), "h_0"),
        ("0.8-scrn", hidden(s_0="in:out"), "s_0"),
        ("0.8-bidirectional", half("backward", hidden(c_0="in:out")), "c_0"),
        ("0.8-bidirectional", half("backward", keywords(direction="forward")), "halves"),
        ("0.8-bidirectional", hidden(forward=Record("theanets.layers", "Tied")), "not recurrent"),
        ("0.7.3-clockwork", keywords(direction="backward"), "clockwork that runs backward"),
        ("0.8-clockwork", hidden(_mask=variable(np.ones((4, 4)))), "do not give its mask"),
        ("0.8-clockwork", hidden(_period=variable(np.ones(4, "i"))), "periods repeat"),
        ("0.8-rrnn", hidden(_rate="other"), "rate, 'other'"),
        ("0.8-rrnn", hidden(_rate="vector"), "cell lacks, 'hid1.xr'"),
        ("0.8-rnn", hidden(activate=Record("theanets.activations", "Elu")), "0.8's elu"),
        ("0.8-rnn", hidden(activate=PRELU), "0.8's prelu"),
        ("0.8-gru", hidden(activate=Global("my", "relu")), "custom activation, 'my.relu'"),
        ("0.8-conv1", hidden(border_mode=1), "border_mode"),
        ("0.7.3-lstm", reading("hid1:cell"), "reads 'hid1:cell'"),
        ("0.7.3-gru", reading("hid1:pre"), "reads 'hid1:pre'"),
        ("0.7.3-rnn", hidden(inputs={"in:out": 3, "hid1:out": 4}), "not earlier layers"),
        ("0.8-conv2", lambda x, *_: x.update(_output_shapes={"out": (None, 4, 2)}), "any length"),
    ],
)
def test_what_cannot_be_matched_is_refused_by_name(edited, name, edit, words):
    with pytest.raises(CheckpointError, match=words):
        edited(name, edit)
