import gzip
import io
import os
import pickle
import signal

import numpy as np
import pytest

import layerwise
from layerwise import CheckpointError, ConfigurationError
from layerwise.checkpoint import container

from ..helpers import (
    assert_same_weights,
    classification,
    classifier,
    regression,
    regressor,
    weights,
)

DATA = regression()


@pytest.fixture(scope="module")
def net():
    layers = [6, {"size": 9, "name": "é\n'\"[1]"}, 3]
    return regressor(layers, standardize=True).finetune(DATA, epochs=2, learning_rate=0.01)


def as_bytes(net):
    file = io.BytesIO()
    net.save(file)
    return file.getvalue()


def assert_same_model(loaded, net):
    assert type(loaded) is type(net)
    assert loaded.history == net.history
    np.testing.assert_array_equal(loaded.to("cpu").predict(DATA[0]), net.predict(DATA[0]))


@pytest.mark.parametrize("name", ["net.pkl", "nét [1] {}.pkl.gz", "n" * 250])
def test_every_way_to_load_gives_the_model(net, tmp_path, name):
    path = tmp_path / name
    net.save(path)
    with (gzip.open if name.endswith(".gz") else open)(path, "rb") as file:
        assert_same_model(pickle.load(file), net)
    with open(path, "rb") as file:
        assert_same_model(layerwise.load(file), net)
    assert_same_model(layerwise.Regressor.load(str(path)), net)
    assert_same_model(pickle.loads(pickle.dumps(net)), net)
    assert os.listdir(tmp_path) == [name]


def test_a_model_of_many_chunks_comes_back_whole():
    wide = regressor([700, 1000, 1])
    assert_same_weights(layerwise.load(io.BytesIO(as_bytes(wide))), wide)
    assert_same_weights(pickle.loads(as_bytes(wide)), wide)


def test_models_can_follow_each_other_in_one_stream(net):
    other = classifier().finetune(classification(), epochs=1)
    stream = io.BytesIO(as_bytes(net) + as_bytes(other))
    assert_same_model(layerwise.load(stream), net)
    assert_same_model(layerwise.load(stream), other)


def test_loading_into_a_model_keeps_its_handles_and_names_a_mismatch(net, path):
    net.save(path)
    target = regressor([6, {"size": 9, "name": net.layers[1].name}, 3])
    handle = target.params[0]
    assert target.load(path) is target
    assert_same_model(target, net)
    np.testing.assert_array_equal(handle.get_value(), net.params[0].get_value())
    with pytest.raises(CheckpointError, match="other layers"):
        regressor().load(path)
    with pytest.raises(CheckpointError, match="holds a Regressor"):
        layerwise.Classifier.load(path)


def test_a_callable_loss_is_not_saved_and_must_be_given_again():
    def quartic(output, target):
        return (output - target) ** 4

    net = regressor(loss=quartic).finetune(DATA, epochs=1)
    loaded = layerwise.load(io.BytesIO(as_bytes(net)), "cpu")
    assert_same_model(loaded, net)
    with pytest.raises(ConfigurationError, match=r"'quartic'.*set_loss"):
        loaded.finetune(DATA)
    loaded.set_loss(quartic)
    assert loaded.evaluate(DATA) == net.evaluate(DATA)


def test_a_file_cut_anywhere_says_so(net):
    whole = as_bytes(net)
    for cut in [whole[:size] for size in range(len(whole))] + [gzip.compress(whole)[:-50]]:
        with pytest.raises(CheckpointError, match="cut off"):
            layerwise.load(io.BytesIO(cut))


def test_any_flipped_byte_says_so(net):
    whole = as_bytes(net)
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << position % 8
        with pytest.raises(CheckpointError, match="damaged"):
            layerwise.load(io.BytesIO(damaged))


def test_a_damaged_file_fails_under_pickle_too_and_leaves_a_model_as_it_was(net, path):
    damaged = bytearray(as_bytes(regressor()))
    damaged[-45] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(CheckpointError, match="checksum"):
        pickle.loads(damaged)
    target = regressor(rng=1)
    before = weights(target)
    with pytest.raises(CheckpointError, match="checksum"):
        target.load(path)
    assert_same_weights(target, before)


def test_a_newer_format_says_so(net, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(container, "VERSION", container.VERSION + 1)
        newer = as_bytes(net)
    for read in pickle.loads, lambda data: layerwise.load(io.BytesIO(data)):
        with pytest.raises(CheckpointError, match="newer version"):
            read(newer)


def test_something_else_says_so(net, path):
    with pytest.raises(CheckpointError, match="No such file"):
        layerwise.load(path)
    for content, message in (
        (b"a,b\n1,2\n", "not a layerwise file"),
        (pickle.dumps([net, regressor()]), "pickle of 2 models"),
    ):
        path.write_bytes(content)
        with pytest.raises(CheckpointError, match=message):
            layerwise.load(path)
    with open(path) as text, pytest.raises(ConfigurationError, match="binary mode"):
        layerwise.load(text)


def test_a_sound_checksum_over_a_senseless_header_is_still_refused():
    file = io.BytesIO()
    container.write(file, {"model": {"kind": "Regressor"}, "run": None}, {})
    with pytest.raises(CheckpointError, match="damaged"):
        layerwise.load(io.BytesIO(file.getvalue()))


def test_a_pickle_that_calls_a_function_runs_nothing(tmp_path, path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path.write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(CheckpointError, match="refused"):
        layerwise.load(path)
    assert not (tmp_path / "ran").exists()


def test_a_write_that_fails_midway_leaves_the_previous_file(net, path):
    resource = pytest.importorskip("resource")
    net.save(path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
    try:
        with pytest.raises(CheckpointError, match="earlier file there is whole"):
            regressor([1000, 1000]).save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same_model(layerwise.load(path), net)
    assert os.listdir(path.parent) == [path.name]


def test_saving_through_a_link_keeps_the_link_and_the_mode(net, path):
    path.touch(0o600)
    link = path.with_name("latest.pkl")
    link.symlink_to(path)
    net.save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert_same_model(layerwise.load(path), net)


def test_what_callers_add_to_the_history_is_saved_too():
    net = regressor()
    net.history.append({"call": 1, "mine": np.float32(0.5)})
    assert layerwise.load(io.BytesIO(as_bytes(net))).history == net.history
