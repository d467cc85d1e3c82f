"""``layerwise.recordings``, and what a model keeps of them."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest

import layerwise
from layerwise import ConfigurationError, DataError
from layerwise.cli import main
from layerwise.data import holding_out
from layerwise.data.loading import slabs

from ...helpers import assert_same_weights, ignore_advice, randomized, regressor

pytestmark = ignore_advice
random = np.random.default_rng(0)
INPUTS = [random.normal(size=(length, 2)) for length in random.integers(5, 60, 30)]
TARGETS = [x[:, :1] * 2 for x in INPUTS]


def by_hand(window, step, lookahead):
    pairs = [
        (x[start : start + window], y[start + window - 1 - lookahead])
        for x, y in zip(INPUTS, TARGETS, strict=True)
        for start in range(0, len(x) - window + 1, step)
    ]
    return tuple(map(np.array, zip(*pairs, strict=True)))


@pytest.mark.parametrize("cut", [(5, 1, 0), (4, 3, 2), (1, 2, 0), (2, 9, 1)])
def test_rows_are_the_windows_of_each_recording_and_train_as_arrays_do(cut):
    (x, y), (wanted_x, wanted_y) = layerwise.recordings(INPUTS, TARGETS, *cut), by_hand(*cut)
    np.testing.assert_array_equal(layerwise.recordings(INPUTS, None, *cut, False), wanted_x)
    np.testing.assert_array_equal(y[::-1], wanted_y[::-1])
    pairs = (x, y), (wanted_x.reshape(len(y), -1), wanted_y)
    assert_same_weights(*(regressor(["auto", 4, 1]).finetune(each, epochs=2) for each in pairs))


@pytest.mark.parametrize("count", [30, 2])
def test_held_out_rows_share_no_frame_and_are_whole_recordings_if_there_are_enough(count):
    frames = [np.arange(200.0 + n) + 1000 * n for n in range(count)]
    net = regressor([5, 1])
    whole = net._opened(layerwise.recordings(frames, frames, 5), None)
    kept, held = (x.x.values(slice(0, x.rows)) for x in holding_out.split(whole, 0.1, 0))
    assert not np.isin(held, kept).any() and len(held) == pytest.approx(0.1 * whole.rows, rel=0.2)
    assert (not np.isin(held // 1000, kept // 1000).any()) == (count == 30)


def test_hdf5_recordings_are_shuffled_by_slabs_and_resume(tmp_path, path, snapshots, monkeypatch):
    monkeypatch.setattr(slabs, "WINDOW_BYTES", 4000)
    monkeypatch.setattr(slabs, "slab_rows", lambda *_: 2)
    with h5py.File(tmp_path / "d.h5", "w") as file:
        for number, (x, y) in enumerate(zip(INPUTS, TARGETS, strict=True)):
            file.create_dataset(f"x/{number:02}", data=x, chunks=(2, 2), compression="gzip")
            file[f"y/{number:02}"] = y
    options = {"epochs": 3, "valid": 0.1, "save_progress": path, "save_every": 1, "resume": True}
    with h5py.File(tmp_path / "d.h5") as file:
        data = layerwise.recordings(file["x"], file["y"], 4)
        whole = regressor([8, 4, 1]).finetune(data, **options)
        path.write_bytes(snapshots[0].read_bytes())
        assert_same_weights(regressor([8, 4, 1]).finetune(data, **options), whole)
    with pytest.raises(layerwise.CheckpointError, match="other values"):
        regressor([8, 4, 1]).finetune(
            layerwise.recordings(INPUTS, TARGETS, 4, lookahead=1), **options
        )


def test_dataframes_go_by_name():
    frames = [pd.DataFrame(x, columns=["a", "b"]) for x in INPUTS]
    mixed = [x[["b", "a"]] if number % 2 else x for number, x in enumerate(frames)]
    net = regressor([6, 4, 1]).finetune(layerwise.recordings(mixed, TARGETS, 3), epochs=1)
    assert_same_weights(
        net, regressor([6, 4, 1]).finetune(layerwise.recordings(INPUTS, TARGETS, 3), epochs=1)
    )
    for found in net.predict(mixed[1]), net.stream()(mixed[1]):
        np.testing.assert_allclose(found, net.predict(INPUTS[1]), atol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([INPUTS[0], INPUTS[0][:3]], None, 4), "recording 1 has 3 frame"),
        (
            (INPUTS[:2], [TARGETS[0], TARGETS[1][1:]], 2),
            r"recording 1 has \d+ frames of inputs, but",
        ),
        ((INPUTS[:2], TARGETS[:3], 2), "2 recordings of inputs, but 3"),
        (([*INPUTS[:2], TARGETS[2]], None, 2), r"recording 2 have frames of shape \(1,\)"),
        ((INPUTS[0],), r"as \[frames\]"),
        (([],), "no recording"),
        ((INPUTS, TARGETS, 4, 1, 4), "lookahead must be below"),
    ],
)
def test_bad_recordings_are_named_by_their_place(arguments, words):
    with pytest.raises(layerwise.Error, match=words):
        layerwise.recordings(*arguments)


def test_a_pair_for_each_recording_is_refused_with_a_batch_size():
    pairs = [(layerwise.windows(x, 2), y[1:]) for x, y in zip(INPUTS, TARGETS, strict=True)]
    with pytest.raises(DataError, match=r"layerwise\.recordings"):
        regressor([4, 1]).finetune(pairs, batch_size=2)


@pytest.mark.parametrize("data", ["--x x.npy --y y.npy --layers auto,8,auto", "t.csv --target y"])
def test_the_command_trains_on_windows_and_applies_the_saved_one(
    data, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    x = np.concatenate(INPUTS)
    y = np.roll(x[:, 0], -1)
    np.save("x.npy", x), np.save("y.npy", y)
    pd.DataFrame(x, columns=["a", "b"]).assign(y=y).to_csv("t.csv", index=False)
    assert main(f"train {data} --window 3 --lookahead 1 --output net.pkl".split()) == 0
    source = "x.npy" if "x.npy" in data else "t.csv"
    assert main(f"predict net.pkl --x {source} --output p.npy".split()) == 0
    assert np.std(np.load("p.npy")[:, 0] - y[1:-1]) < 0.1
    assert main(["info", "net.pkl"]) == 0
    assert '"size": 3, "step": 1, "lookahead": 1' in capsys.readouterr().out
    again = f"train {data.partition(' --layers')[0]} --from net.pkl --epochs 1 --output more.pkl"
    assert main(again.split()) == 0
    assert "Validation" not in capsys.readouterr().out  # Only the earlier call had one.


def test_metadata_is_saved_shown_and_exported_or_refused_before_training(tmp_path, capsys):
    import onnx
    from safetensors import safe_open

    net, wanted = layerwise.Regressor([2, 1]), {"sample_rate": 16000, "by": ["é\x1b", None]}
    net.metadata.update(wanted | {"sample_rate": np.int64(16000)})
    net.save(path := tmp_path / "net.pkl")
    assert (
        layerwise.load(path).metadata == layerwise.Regressor([2, 1]).load(path).metadata == wanted
    )
    assert main(["info", str(path)]) == 0 and '"sample_rate": 16000' in capsys.readouterr().out
    for suffix in ".onnx", ".safetensors":
        net.export(path.with_suffix(suffix))
    written = {x.key: x.value for x in onnx.load(path.with_suffix(".onnx")).metadata_props}
    for each in written, safe_open(path.with_suffix(".safetensors"), "pt").metadata():
        assert json.loads(each["metadata"]) == wanted
    for bad in {1: 2}, float("nan"), path:
        net.metadata["bad"] = bad
        with pytest.raises(ConfigurationError, match=r"metadata\['bad'\]"):
            net.finetune((INPUTS[0], TARGETS[0]))


def test_a_pt2_file_predicts_the_same_without_layerwise(tmp_path):
    conv = {"form": "conv1", "size": 4, "filter_size": 3, "border_mode": "causal", "dilation": 2}
    x = np.stack([each[:5] for each in INPUTS]) * 30
    nets = {
        "dense": regressor([2, 4, 1], standardize=True).finetune((x[:, 0], x[:, 1, 0]), epochs=1),
        "causal": randomized(regressor([2, conv, 1])),
        "recurrent": randomized(regressor([2, (4, "lstm"), 1])),
    }
    for name, net in nets.items():
        net.export(tmp_path / f"{name}.pt2", (5, 2) if name == "recurrent" else None)
        given = x[:, 0] if name == "dense" else x
        np.savez(tmp_path / name, x=given, y=net.predict(given))
    script = """
import pathlib, sys, numpy, torch
sys.modules["layerwise"] = None
for path in pathlib.Path().glob("*.pt2"):
    module, data = torch.export.load(path).module(), numpy.load(path.with_suffix(".npz"))
    for rows in 1, 30:
        print(numpy.abs(module(torch.tensor(data["x"][:rows])).numpy() - data["y"][:rows]).max())
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert [float(x) < 1e-9 for x in done.stdout.split()] == [True] * 6, done.stderr
