"""Overlapping windows give what the array of all of them gives."""

import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch.utils.data import TensorDataset

import layerwise
from layerwise.data.loading import slabs

from ...helpers import (
    EXACT,
    assert_same_weights,
    ignore_advice,
    is_training,
    randomized,
    regression,
    regressor,
)

pytestmark = ignore_advice

FRAMES, Y = regression(60, inputs=3)
QUICK = {"epochs": 2, "batch_size": 8, "learning_rate": 0.01}


def stored(frames, size, step=1):
    starts = range(0, len(frames) - size + 1, step)
    return np.stack([frames[start : start + size].ravel() for start in starts])


@pytest.fixture
def forms(tmp_path):
    np.save(tmp_path / "frames.npy", FRAMES)
    with h5py.File(tmp_path / "frames.h5", "w") as file:
        yield [
            FRAMES,
            FRAMES.tolist(),
            FRAMES.reshape(60, 1, 3),
            torch.tensor(FRAMES),
            pd.DataFrame(FRAMES, columns=list("abc")),
            sparse.csc_array(FRAMES),
            np.load(tmp_path / "frames.npy", mmap_mode="r"),
            file.create_dataset("x", data=FRAMES, chunks=(7, 2), compression="gzip"),
            layerwise.rows(FRAMES[::-1], slice(None, None, -1)),
            layerwise.windows(FRAMES.ravel(), 3, step=3),
            TensorDataset(torch.tensor(FRAMES)),
        ]


@pytest.mark.parametrize(("size", "step"), [(1, 1), (4, 1), (4, 3), (2, 5), (58, 1)])
def test_every_form_of_frames_trains_as_the_stored_windows_do(forms, size, step):
    def trained(x):
        net = regressor([3 * size, 5, 3], standardize=True)
        return net.finetune((x, Y[: len(x)]), **QUICK)

    want = trained(whole := stored(FRAMES, size, step))
    for frames in forms:
        x = layerwise.windows(frames, size, step)
        np.testing.assert_array_equal(x, whole)
        np.testing.assert_array_equal(layerwise.rows(x, [-1, 0])[:], whole[[-1, 0]])
        assert_same_weights(net := trained(x), want)
        np.testing.assert_array_equal(net.predict(x), want.predict(whole))


def test_a_file_of_several_shuffle_windows_gives_each_row_once(tmp_path, monkeypatch):
    monkeypatch.setattr(slabs, "WINDOW_BYTES", 2**18)
    frames, seen = np.arange(9000 * 64, dtype=np.float64).reshape(-1, 64) / 1e6, []

    def loss(output, target):
        seen.extend(target[:, 0].tolist() * is_training(output))
        return (output - target) ** 2

    with h5py.File(tmp_path / "frames.h5", "w") as file:
        x = layerwise.windows(file.create_dataset("x", data=frames, chunks=(16, 64)), 4)
        net = layerwise.Autoencoder([256, 2, 256], loss=loss, **EXACT)
        net.finetune(x, epochs=1, batch_size=500)
    assert sorted(seen) == frames[:-3, 0].tolist() != seen


def test_columns_are_matched_by_name():
    frame = pd.DataFrame(FRAMES, columns=list("abc"))
    net = randomized(regressor([6, 3])).finetune((layerwise.windows(frame, 2), Y[1:]), **QUICK)
    found = net.predict(layerwise.windows(frame[list("cab")].assign(other=1), 2))
    np.testing.assert_array_equal(found, net.predict(stored(FRAMES, 2)))
    with pytest.raises(layerwise.DataError, match="no column 'b'"):
        net.predict(layerwise.windows(frame.rename(columns={"b": "z"}), 2))


def test_no_frame_is_stored_twice():
    frames, net = np.ones((20_000, 64), np.float32), regressor([2048, 1], dtype="float32")
    tracemalloc.start()
    net.predict(layerwise.windows(frames, 32))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * frames.nbytes


def test_a_changed_frame_stops_a_resume(path):
    frames, options = FRAMES.copy(), {"save_progress": path, "resume": True, **QUICK}
    regressor([6, 3]).finetune((layerwise.windows(frames, 2), Y[1:]), **options)
    frames[31, 1] += 1
    with pytest.raises(layerwise.Error, match="other values"):
        regressor([6, 3]).finetune((layerwise.windows(frames, 2), Y[1:]), **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((FRAMES, 61), "60 frames, too few for a window of 61"),
        ((FRAMES, 0), "size"),
        ((FRAMES, 2.5), "size"),
        ((FRAMES, 2, -1), "step"),
        ((lambda: FRAMES, 2), "the frames are a function"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(layerwise.Error, match=message):
        layerwise.windows(*arguments)
