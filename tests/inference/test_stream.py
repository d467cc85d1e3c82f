"""A stream gives what ``predict`` gives, however the recording is cut."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

import layerwise
from layerwise import ConfigurationError, DataError, TrainingWarning
from layerwise.network.specs import CELLS

from ..helpers import classifier, ignore_advice, randomized, regressor

pytestmark = ignore_advice
X = np.random.default_rng(0).normal(size=(300, 3))


def random_layers(random):
    """Dense, convolutional and recurrent layers, some with a connection around them."""
    layers = [3]
    for _ in range(random.integers(1, 4)):
        kind, below = random.integers(4), f"hid{len(layers) - 1}" if len(layers) > 1 else "in"
        conv = {"form": "conv1", "size": 4, "activation": "tanh"}
        conv |= {"filter_size": int(random.integers(1, 5)), "dilation": int(random.integers(1, 4))}
        if kind == 0:
            layers.append((4, "tanh"))
        elif kind == 1:
            cell = str(random.choice(list(CELLS)))
            layers.append(
                {"form": cell, "size": 4} | ({"periods": (1, 3)} if cell == "clockwork" else {})
            )
        elif kind == 2:
            border = str(random.choice(["causal", "valid", "same", "half", "full"]))
            layers.append(conv | {"border_mode": border, "stride": int(random.integers(1, 4))})
        else:
            border = str(random.choice(["causal", "same"]))
            layers += [
                conv | {"border_mode": border},
                {"form": "concat", "inputs": (below, f"hid{len(layers)}")},
            ]
    return [*layers, 2]


def streamed(stream, frames, random):
    """Runs of pieces of one size, as in live use, between pieces of any size."""
    sizes = np.repeat(random.choice([0, 1, 1, 2, 3, 6, 40], 40), random.choice([1, 1, 12], 40))
    return np.concatenate([*map(stream, np.split(frames, sizes.cumsum())), stream.flush()])


@pytest.mark.parametrize("seed", range(60))
def test_any_cutting_gives_what_predict_gives(seed):
    random = np.random.default_rng(seed)
    net = randomized(regressor(random_layers(random)))
    stream, wanted = net.stream(), net.predict(X[None])[0]
    for _ in range(2):
        np.testing.assert_allclose(streamed(stream, X, random), wanted, atol=1e-10)


@pytest.mark.parametrize("seed", range(12))
def test_a_saved_window_is_applied_with_the_scaling_and_the_labels(seed, tmp_path):
    random, is_flat = np.random.default_rng(seed), bool(seed % 2)
    cut = {
        "window": int(random.integers(2, 6)),
        "step": int(random.choice([1, 1, 2, 7])),
        "flatten": is_flat,
    }
    make, y = (
        (regressor, X[:, :2] * 50) if seed % 3 else (classifier, np.where(X[:, 0] > 0, "a", "b"))
    )
    layers = ["auto", 5, "auto"] if is_flat else [3, (4, "bidirectional"), "pool", "auto"]
    net = make(layers, standardize=True).finetune(
        layerwise.recordings([X + 9], [y], **cut), epochs=2
    )
    net.save(tmp_path / "net.pkl")
    net, wanted = (
        layerwise.load(tmp_path / "net.pkl"),
        net.predict(layerwise.recordings([X + 9], **cut)),
    )
    for found in streamed(net.stream(), X + 9, random), net.predict(X + 9):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        assert found.tolist() == wanted.tolist() or np.allclose(found, wanted, atol=1e-10)


def test_a_causal_convolution_reads_no_later_step_and_exports():
    conv = {"form": "conv1", "size": 2, "filter_size": 3, "dilation": 2, "border_mode": "causal"}
    net, x = randomized(regressor([3, conv | {"activation": "linear"}])), X[None, :9]
    w, b = (torch.tensor(net.find(1, name).get_value()) for name in "wb")
    wanted = torch.conv1d(nn.functional.pad(torch.tensor(x).mT, (4, 0)), w, b, dilation=2).mT
    for found in net.predict(x), net.to_torch()(torch.tensor(x)).detach():
        np.testing.assert_allclose(found, wanted, atol=1e-12)


def test_a_kept_stage_streams_through_its_head(tmp_path):
    conv = {"form": "conv1", "size": 3, "filter_size": 4}
    net = regressor([3, conv, conv | {"stride": 2}, conv, 1])
    net.pretrain((X[None], net.predict(X[None]) + 1), epochs=2, keep_stages=tmp_path)
    kept = randomized(layerwise.load(tmp_path / "stage-1.pkl"))
    found = streamed(kept.stream(), X, np.random.default_rng(0))
    np.testing.assert_allclose(found, kept.predict(X[None])[0], atol=1e-10)


@pytest.mark.parametrize("has_window", [False, True])
def test_a_bad_frame_is_refused_and_changes_nothing(has_window):
    net = randomized(regressor([3, (4, "lstm"), 1]))
    if has_window:
        net = regressor([6, 4, 1]).finetune(layerwise.recordings([X], [X[:, 0]], 2), epochs=1)
    stream, found = net.stream(), []
    for frame in X[:20]:
        for bad, words in (
            (X[:2] * [[1], [np.nan]], "frame 1 .* NaN"),
            (X[:1, :2], r"\(frames, 3\)"),
            (frame, r"frame\[None\]"),
        ):
            with pytest.raises(DataError, match=words):
                stream(bad)
        found.append(stream(frame[None]))
    np.testing.assert_allclose(np.concatenate(found), net.stream()(X[:20]), atol=1e-12)


def test_a_stream_follows_its_models_weights():
    net = randomized(regressor([3, 4, 2]))
    stream = net.stream()
    for offload in False, "disk":
        for frame in X[:9]:
            stream(frame[None])
        net.finetune((X, X[:, :2]), epochs=1, offload_weights=offload)
        np.testing.assert_allclose(stream(X[:1]), net.predict(X[:1]), atol=1e-12)


def test_a_stream_keeps_nothing_of_old_frames():
    conv = {"form": "conv1", "size": 4, "filter_size": 3, "border_mode": "causal"}
    stream, sizes = regressor([3, conv, (4, "gru"), 1]).stream(), []
    tracemalloc.start()
    try:
        for _ in range(4):
            for frame in X:
                stream(frame[None])
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[-1] - sizes[1] < 2000


@pytest.mark.parametrize(
    "layer",
    [
        (4, "bidirectional"),
        {"form": "gru", "size": 4, "direction": "backward"},
        "pool",
        nn.Linear(3, 3),
    ],
)
def test_a_layer_that_reads_the_future_without_bound_is_named(layer):
    with pytest.raises(ConfigurationError, match=r"cannot stream.*hid1"):
        regressor([(None, 3), layer, 1]).stream()


def long_recording(card, hidden):
    x = np.random.default_rng(0).normal(size=(2, 3000, 3))
    wanted = randomized(regressor([3, hidden, 1])).predict(x)
    net = randomized(regressor([3, hidden, 1], device="card", memory_budget="600kB"))
    np.testing.assert_allclose(net.predict(x), wanted, atol=1e-10)
    assert card.max_memory_allocated() <= 600_000


@pytest.mark.parametrize(
    "hidden",
    [64, {"form": "conv1", "size": 64, "filter_size": 8, "border_mode": "same"}, (32, "rnn")],
)
def test_a_long_recording_is_predicted_by_pieces_within_the_budget(on_card, hidden):
    on_card(long_recording, hidden)


@pytest.mark.parametrize("standardize", [True, "auto"])
def test_inputs_in_other_units_are_named(standardize):
    net = layerwise.Regressor([3, 4, 3], standardize=standardize).finetune((X / 4, X), epochs=1)
    net.predict(X * 2)
    for apply in net.predict, net.stream():
        with pytest.warns(TrainingWarning, match="16-bit"):
            apply((X[:1] / 4 * 32767).astype("int16"))
    with pytest.warns(TrainingWarning, match="in column 1 lie over"):
        net.predict(X / 4 + [0, 1000, 0] * (np.arange(300) < 200)[:, None])


@pytest.mark.parametrize(("window", "step"), [(2, 1), (8, 4), (1, 3)])
def test_frames_may_be_stored_by_columns(window, step):
    data = layerwise.recordings([X], [X], window=window, step=step)
    net = regressor(["auto", 4, "auto"]).finetune(data, epochs=1)
    live, frames = net.stream(), np.asfortranarray(X)
    np.testing.assert_allclose(np.concatenate([live(frames[:1]), live(frames[1:])]), net.predict(X))
