"""theanets' pickles: the recorded ones, others like them, and ones that must be refused."""

import collections
import gzip
import io
import json
import pickle
import random
import struct
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from layerwise.core.errors import CheckpointError
from layerwise.theanets import opcodes, reader

from . import old_pickles as old
from .old_pickles import Call, Instance, Name, Raw, dense, dumps, input_layer, layer, net

SAMPLES = Path(__file__).parents[1] / "fixtures/theanets/pickles"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
WRITERS = [(2, protocol) for protocol in range(3)] + [(3, protocol) for protocol in range(6)]


def sample(name):
    data = (SAMPLES / name).read_bytes()
    return gzip.decompress(data) if name.endswith(".gz") else data


def read(value, **options):
    return reader.read(io.BytesIO(value if isinstance(value, bytes) else dumps(value, **options)))


def refusal(value):
    with pytest.raises(CheckpointError) as caught:
        read(value)
    return str(caught.value)


def gzipped(data):
    return gzip.open(io.BytesIO(gzip.compress(data, 1)))


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def activate(name, x, param):
    return {
        "linear": lambda: x,
        "relu": lambda: np.maximum(x, 0),
        "tanh": lambda: np.tanh(x),
        "logistic": lambda: 1 / (1 + np.exp(-x)),
        "softmax": lambda: np.exp(x) / np.exp(x).sum(axis=1, keepdims=True),
        "prelu": lambda: np.where(x > 0, x, param("leak") * x),
        "maxout:2": lambda: (x[..., None] * param("slope") + param("intercept")).max(axis=-1),
    }[name.replace("sigmoid", "logistic")]()


def forward(model, x):
    outputs = {f"{model.layers[0]['name']}:out": np.array(x)}
    for spec in model.layers[1:]:

        def param(label, name=spec["name"]):
            return model.weights[f"{name}.{label}"]

        w = param("w", spec["partner"]).T if spec["form"] == "tied" else param("w")
        pre = outputs[spec["inputs"][0]] @ w + param("b")
        outputs[f"{spec['name']}:out"] = x = activate(spec["activation"], pre, param)
    return x


def assert_same_weights(model, source):
    assert list(model.weights) == list(old.storages(source))
    for name, (values,) in old.storages(source).items():
        np.testing.assert_array_equal(model.weights[name], values)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_recorded_file_gives_the_recorded_output(name):
    with (gzip.open if name.endswith(".gz") else open)(SAMPLES / name, "rb") as stream:
        model = reader.read(stream)
    case = EXPECTED[name]
    assert (model.kind, model.losses[0].weighted, model.subclass) == (case["model"], False, None)
    assert model.losses[0].name == ("xe" if model.kind == "Classifier" else "mse")
    assert model.losses[0].output_name == model.layers[-1]["name"] + ":out"
    np.testing.assert_allclose(forward(model, case["x"]), case["output"], atol=2e-6)
    assert not {"theano", "theanets"} & set(sys.modules)


def test_layers_are_described_with_explicit_inputs_and_activations():
    dense = {"name": "hid1", "form": "ff", "size": 4, "activation": "logistic"}
    tied = {"name": "tied-hid1", "form": "tied", "size": 6, "activation": "linear"}
    assert read(sample("0.6.2-py2-tied.pkl")).layers == [
        {"name": "in", "form": "input", "size": 6},
        dense | {"inputs": ["in:out"]},
        tied | {"inputs": ["hid1:out"], "partner": "hid1"},
    ]


@pytest.mark.parametrize("python, protocol", WRITERS)
@pytest.mark.parametrize("dtype, order", [("<f4", "C"), (">f8", "F"), ("<f8", "F"), (">f2", "C")])
def test_arrays_come_back_native_however_they_were_written(python, protocol, dtype, order):
    source = net()
    for storage in old.storages(source).values():
        storage[0] = storage[0].astype(dtype, order)
    model = read(source, python=python, protocol=protocol)
    assert_same_weights(model, source)
    for values in model.weights.values():
        assert values.dtype == (np.float64 if "8" in dtype else np.float32)
        assert values.flags.writeable and values.flags.c_contiguous


@pytest.mark.parametrize(
    "wrapper, more",
    [
        ("theano.sandbox.cuda.type.CudaNdarray_unpickler", ()),
        ("theano.gpuarray.type.GpuArray_unpickler", (None,)),
    ],
)
def test_a_file_saved_on_a_gpu_is_read(wrapper, more):
    source = net()
    for storage in old.storages(source).values():
        storage[0] = Call(wrapper, storage[0], *more)
    data = dumps(source, python=2).replace(b"TensorSharedVariable", b"CudaNdarraySharedVariable")
    assert_same_weights(read(data), net())


@pytest.mark.parametrize("python, protocol", WRITERS)
def test_the_net_in_an_experiment_is_read_and_the_rest_passed_over(python, protocol, tmp_path):
    source, loop = net(), ([],)
    loop[0].append(loop)
    function = Call("theano.compile.function_module._constructor_Function", source, np.zeros(99))
    rest = [loop, function, {old.symbol(): 1, (1, 2): 2}, {1}, frozenset("a"), 7**999, "é" * 999]
    rest += [np.random.RandomState(0), np.array([None]), collections.deque([1]), bytearray(3)]
    rest += [Call("os.mkdir", str(tmp_path / "ran")), float("inf"), True, -1, 2**15]
    experiment = old.OldStyleInstance("theanets.main.Experiment", rest=rest, network=source)
    assert_same_weights(read(experiment, python=python, protocol=protocol), source)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", [name for name in EXPECTED if "py2" in name])
def test_the_kind_of_a_subclass_is_inferred(name):
    kind = EXPECTED[name]["model"]
    model = read(sample(name).replace(f"theanets.feedforward\n{kind}".encode(), b"__main__\nMine"))
    assert (model.kind, model.subclass) == (kind, "Mine")


def test_a_weighted_net_from_before_losses_were_objects_stays_weighted():
    model = read(Instance("theanets.feedforward.Classifier", layers=net().state[0], weighted=True))
    assert (model.losses[0].name, model.losses[0].weighted) == ("xe", True)


def test_every_loss_is_described():
    names = {"mean_name": "out:out", "covar_name": "hid1:out", "covar_eps": 0.5}
    losses = [
        old.loss("theanets.losses.MeanAbsoluteError", _weights=old.symbol()),
        old.loss("theanets.losses.GaussianLogLikelihood", weight=np.float32(0.25), **names),
        old.loss("mine.Hinge", output_name="hid1:out"),
    ]
    model = read(net(losses=losses))
    assert (model.losses[0].name, model.losses[0].weighted) == ("mae", True)
    assert model.losses[1:] == (
        reader.OldLoss("gll", "out:out", weight=0.25, **names),
        reader.OldLoss("Hinge", "hid1:out", is_custom=True),
    )


@pytest.mark.parametrize(
    "inputs",
    [
        {"out": 4, "in:out": 9},
        collections.OrderedDict({"out": 4, "in:out": 9}),
        Call("collections.OrderedDict", [["out", 4], ["in:out", 9]]),
    ],
)
def test_a_layer_with_several_inputs_has_a_matrix_for_each(inputs):
    last = dense("out", 2, {"out": 4, "in:out": 9})
    last.state |= {"inputs": inputs, "size": np.int64(2)}
    model = read(net([input_layer(), dense("hid1", 4, {"in:out": 9}), last]))
    assert model.layers[-1]["inputs"] == ["in:out", "hid1:out"]
    assert model.weights["out.w_in:out"].shape == (9, 2)
    assert model.weights["out.w_hid1:out"].shape == (4, 2)


def test_layers_without_weights_keep_theanets_order_and_apply_no_activation():
    layers = [
        input_layer(),
        dense("a", 9, {"in:out": 9}),
        layer("base.Product", "b", 9, {"in:out": 9, "a:pre": 9}),
        layer("base.Concatenate", "c", 1, {"in:out": 9, "b:out": 9}),
        layer("base.Reshape", "d", 6, {"c:out": 18}, shape=[3, 6]),
        layer("base.Flatten", "e", 18, {"d:out": 6}),
    ]
    assert read(net(layers)).layers[2:] == [
        {"name": "b", "form": "product", "size": 9, "inputs": ["a:pre", "in:out"]},
        {"name": "c", "form": "concat", "size": 18, "inputs": ["b:out", "in:out"]},
        {"name": "d", "form": "reshape", "size": 6, "inputs": ["c:out"], "shape": (3, 6)},
        {"name": "e", "form": "flat", "size": 18, "inputs": ["d:out"]},
    ]


def test_repeated_names_and_colons_are_renamed():
    layers = [input_layer(), dense("é:1", 4, {"in:out": 9}), dense("out", 3, {"é:1:out": 4})]
    model = read(net([*layers, dense("out", 2, {"out:out": 3})]), python=2)
    assert [spec["name"] for spec in model.layers] == ["in", "é_1", "out", "out-3"]
    assert [spec["inputs"] for spec in model.layers[2:]] == [["é_1:out"], ["out:out"]]
    assert model.losses[0].output_name == "out-3:out"


def test_a_learned_activation_is_known_by_its_class():
    values = {"gain": np.arange(3.0), "leak": -np.arange(3.0)}
    variables = {label: old.shared(label, value) for label, value in values.items()}
    function = Instance("theanets.activations.LGrelu", **variables)
    last = dense("out", 3, {"in:out": 9}, activation="leaky-gain-relu", activate=function)
    model = read(net([input_layer(), last]))
    assert model.layers[-1]["activation"] == "lgrelu"
    for label, value in values.items():
        np.testing.assert_array_equal(model.weights[f"out.{label}"], value)


def test_layers_that_share_an_array_get_a_copy_each():
    source = net([input_layer(), dense("a", 9, {"out": 9}), dense("b", 9, {"out": 9})])
    old.storages(source)["b.w"][:] = old.storages(source)["a.w"]
    model = read(source)
    assert_same_weights(model, source)
    assert not np.shares_memory(model.weights["a.w"], model.weights["b.w"])


def test_pickles_in_one_stream_are_read_in_turn():
    stream = io.BytesIO(sample("0.7.3-py3-tied.pkl") + dumps(net()))
    assert reader.read(stream).kind == "Autoencoder"
    assert_same_weights(reader.read(stream), net())


def ending_in(last):
    return net([input_layer(), last])


@pytest.mark.parametrize(
    "source, words",
    [
        (ending_in(layer("convolution.Conv1", "c", 4, {})), "'c' is a convolution from before"),
        (ending_in(layer("convolution.Pool2", "p", 4, {})), "layerwise lacks (pool2)"),
        (ending_in(Instance("mine.Feedforward", name="a")), "custom class, 'a' ('mine.Feedforw"),
        (ending_in(dense("a", 2, {"out": 9}, activation="elu")), "custom activation, 'elu'"),
        (ending_in(dense("a", 2, {"out": 9}, activate=Instance("my.Prelu"))), "'my.Prelu'"),
        (ending_in(dense("a", 2, {"out": 9}, activate=Name("my.relu"))), "'my.relu'"),
        (ending_in(input_layer()), "a second input layer"),
        (ending_in(layer("feedforward.Tied", "t", 9, {"out": 9}, partner=net())), "'t' is tied"),
        (ending_in(dense("a", 2, {"later:out": 9})), "are not earlier layers"),
        (ending_in(Instance("theanets.layers.base.Flatten", name="a")), "theanets 0.6 to 0.8"),
        (
            Instance("my.Net", layers=[input_layer(axes=3), dense("a", 2, {"out": 9})]),
            "time as their first axis",
        ),
    ],
)
def test_what_cannot_be_read_is_named(source, words):
    assert words in refusal(source)


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_that_calls_a_function_is_refused_and_not_run(protocol, tmp_path):
    message = refusal(dumps(Call("os.mkdir", str(tmp_path / "ran")), protocol))
    assert "'os.mkdir'" in message and "nothing in it was run" in message
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("value", [None, [1], {"layers": []}, np.zeros(3), Instance("a.B", x=1)])
def test_other_pickles_are_refused(value):
    assert "not a model" in refusal(value)


def array(shape, data):
    forged = Instance("numpy.core.multiarray._reconstruct")
    forged.state = 1, shape, np.dtype("f8"), False, data
    return forged


@pytest.mark.parametrize(
    "value, words",
    [
        (np.full((9, 8), None), "not an array of floating-point numbers"),
        (np.zeros((9, 8), "f4,f4"), "not an array of floating-point numbers"),
        (np.zeros((8, 9)), "does not have the shape"),
        (array((2**40, 2**40), b""), "does not have the shape"),
        (array((9, 8), bytes(999)), "do not fit its shape"),
        (array((9, 8), "a" * 999), "do not fit its shape"),
        (array((9, 8), "€" * 576), "do not fit its shape"),
        (array((9, 8), Raw(b"S'" + b"\\q" * 576 + b"'\n")), "do not fit its shape"),
        (array((9, 8), 256**575), "do not fit its shape"),
        (Call("numpy.load", "weights.npy"), "is not an array"),
    ],
)
def test_a_parameter_must_be_floats_of_the_right_shape(value, words):
    source = net()
    old.storages(source)["hid1.w"][0] = value
    assert words in refusal(source)


@pytest.mark.parametrize(
    "data",
    [code + struct.pack("<I", 2**31 - 1) for code in (b"T", b"B", b"X", b"\x8b", b"Nr", b"j")]
    + [code + struct.pack("<Q", 2**64 - 1) for code in (b"\x8d", b"\x8e", b"\x95", b"\x96")]
    + [b"Np2000000000\n", b"Np-1\n", b"Np" + b"9" * 999 + b"\n", b"Np0\ng" + b"9" * 99 + b"\n"],
    ids=lambda data: data[:4].hex(),
)
def test_a_size_beyond_the_file_allocates_nothing(data):
    assert peak_bytes(lambda: refusal(data + b"N.")) < 2**18


@pytest.mark.parametrize(
    "nest", [b")" + b"\x85" * 30_000, b")" + b"2\x86" * 200], ids=["deep", "doubling"]
)
def test_nested_values_are_never_hashed_compared_or_printed(nest):
    assert_same_weights(read(net(losses=[old.loss(extra={Instance("a.B"): Raw(nest)})])), net())
    assert "not a model" in refusal(b"}" + nest + b"Ns.")
    for field in "name", "size", "inputs", "activation":
        last = dense("out", 2, {"out": 9})
        last.state[field] = Raw(nest)
        assert len(refusal(ending_in(last))) < 200


def test_a_small_file_cannot_stand_for_a_huge_model():
    square = dense("a", 64, {"out": 64})
    assert "larger than the file" in refusal(net([input_layer(64)] + [square] * 50))
    square.state["_params"] *= 1000
    assert "more than 100,000" in refusal(net([input_layer(64)] + [square] * 60))


@pytest.mark.parametrize("opcode", [pickle.EMPTY_LIST, b"C\xff" + bytes(255)], ids=len)
def test_gzipped_opcodes_are_limited_by_the_size_of_the_file(opcode, monkeypatch):
    monkeypatch.setattr(opcodes, "FREE_OPCODES", 10)
    assert reader.read(gzipped(sample("0.6.2-py2-regressor.pkl"))).kind == "Regressor"
    with pytest.raises(CheckpointError, match="gunzip it"):
        reader.read(gzipped(opcode * 10**4))


def test_memory_goes_to_the_weights_alone():
    source = net([input_layer(1024), dense("out", 1024, {"out": 1024})])
    source.state[1][0].state["training_data"] = np.zeros(2**22)
    stream = io.BytesIO(dumps(source, protocol=4))
    assert 8 * 2**20 < peak_bytes(lambda: reader.read(stream)) < 11 * 2**20


def test_the_checksum_of_a_gzipped_file_is_compared():
    data = bytearray(gzip.compress(dumps(net())))
    data[-8] ^= 1
    with gzip.open(io.BytesIO(data)) as stream, pytest.raises(gzip.BadGzipFile):
        reader.read(stream)


@pytest.mark.parametrize("python, protocol", [(2, 0), (2, 2), (3, 5)])
def test_a_damaged_file_is_refused_or_read_and_raises_nothing_else(python, protocol):
    data, rng, refused = dumps(net(), protocol, python), random.Random(0), 0
    for _ in range(100):
        at = rng.randrange(len(data))
        assert "cut off" in refusal(data[:at])
        try:
            read(data[:at] + rng.randbytes(1) + data[at + 1 :])
        except CheckpointError:
            refused += 1
    assert refused > 10
