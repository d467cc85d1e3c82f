"""HDF5 datasets that lack values, or whose numbers are not the values that are meant."""

import os

import h5py
import numpy as np
import pytest

import layerwise
from layerwise import DataError
from layerwise.data.sources.source import Source

from ...helpers import ignore_advice, randomized, regression, regressor

pytestmark = ignore_advice

X, Y = regression(4000)
NET = randomized(regressor())
on_posix = pytest.mark.skipif(os.name != "posix", reason="needs to cut a file that is open")


def assert_reads(dataset, values=X):
    np.testing.assert_array_equal(NET.predict(dataset), NET.predict(values))


@on_posix
@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("chunks", [None, (100, 3)])
def test_a_file_that_is_cut_during_a_run_is_refused(mode, chunks, path):
    with h5py.File(path, "w", userblock_size=512) as file:
        assert_reads(file.create_dataset("x", data=X, chunks=chunks))
    with h5py.File(path, mode, rdcc_nbytes=0) as file:
        epochs = regressor().itertrain((file["x"], Y), (X[:9], Y[:9]), batch_size=2000, epochs=3)
        next(epochs)
        os.truncate(path, 50_000)
        with pytest.raises(DataError, match="training inputs cannot be read"):
            list(epochs)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_chunks_that_were_never_written_are_refused_unless_a_fill_is_meant(compression, path):
    padded = X * (np.arange(4000) < 3000)[:, None]
    with h5py.File(path, "w") as file:
        for name, fill in ("x", None), ("filled", 0):
            options = {"chunks": (100, 3), "compression": compression, "fillvalue": fill}
            file.create_dataset(name, X.shape, "f", **options)[:3000] = padded[:3000]
        file["x"][3000:3100] = file["x"][3100:3200, :3] = 0
        assert_reads(file["filled"], padded)
        assert_reads(layerwise.rows(file["x"], slice(3100)), padded[:3100])
        for data in file["x"], file["x"].astype("f8"):
            with pytest.raises(DataError, match=r"row 3100, or part of it, was never written"):
                NET.predict(data)
        with pytest.raises(DataError, match=r"row 0.*never written"):
            NET.predict(file.create_dataset("empty", X.shape, "f"))


@pytest.mark.parametrize("fault", ["deleted", "renamed", "unmapped"])
def test_a_virtual_dataset_needs_its_sources(fault, tmp_path):
    layout, x = h5py.VirtualLayout((4000 + (fault == "unmapped"), 6), "f"), np.maximum(X, 0)
    for start in 0, 2000:
        with h5py.File(tmp_path / f"{start}.h5", "w") as file:
            file["x"] = x[start : start + 2000]
        layout[start : start + 2000] = h5py.VirtualSource(f"{start}.h5", "x", (2000, 6))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        assert_reads(layerwise.rows(file.create_virtual_dataset("x", layout), slice(4000)), x)
    if fault == "deleted":
        (tmp_path / "2000.h5").unlink()
    elif fault == "renamed":
        with h5py.File(tmp_path / "2000.h5", "r+") as file:
            file.move("x", "z")
    with h5py.File(tmp_path / "all.h5") as file:
        assert_reads(layerwise.rows(file["x"], slice(2000)), x[:2000])
        with pytest.raises(DataError, match=r"2000\.h5:x is gone|row 4000"):
            NET.predict(file["x"])


def test_a_raw_file_beside_the_dataset_must_be_whole(tmp_path):
    X.tofile(raw := tmp_path / "x.raw")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        x = file.create_dataset("x", X.shape, X.dtype, external=[(str(raw), 0, h5py.h5f.UNLIMITED)])
        assert_reads(x)
        os.truncate(raw, X.nbytes - 4)
        with pytest.raises(DataError, match=r"x\.raw is cut short"):
            NET.predict(x)


def test_a_missing_filter_is_named_with_its_package(path):
    with h5py.File(path, "w") as file:
        options = {"chunks": X.shape, "compression": 40_000, "allow_unknown_filter": True}
        file.create_dataset("x", X.shape, "f", **options).id.write_direct_chunk((0, 0), b"packed")
    with h5py.File(path) as file, pytest.raises(DataError, match=r"40000.*hdf5plugin"):
        NET.predict(file["x"])


@pytest.mark.parametrize(("name", "idle"), [("scale_factor", 1.0), ("_FillValue", np.nan)])
def test_attributes_that_pack_nothing_change_nothing(name, idle, path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=X).attrs[name] = idle
        assert_reads(file["x"])


@pytest.mark.parametrize("chunks", [None, (3, 1)])
@pytest.mark.parametrize("mark", ["_FillValue", "missing_value"])
def test_packed_values_are_unpacked_and_their_marks_are_gaps(path, chunks, mark):
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", data=[[0, 2], [-999, 4], [6, -8]], dtype="i2", chunks=chunks)
        x.attrs.update({"scale_factor": 0.25, "add_offset": 10.0, mark: np.int16(-999)})
        meant = np.array([[10, 10.5], [np.nan, 11], [11.5, 8]])
        for part in x, x.astype("f4"):
            source = Source("values", part)
            np.testing.assert_array_equal(source.read(slice(0, 3)), meant)
            np.testing.assert_array_equal(source.read(np.array([2, 1])), meant[[2, 1]])
            np.testing.assert_array_equal(source.load(np.array([2, 0])).array, meant[[2, 0]])


@pytest.mark.parametrize("rows", [20, 40])
def test_a_gap_in_a_virtual_datasets_source_is_refused_where_it_is_mapped(tmp_path, rows):
    with h5py.File(tmp_path / "source.h5", "w") as file:
        file.create_dataset("x", (40, 6), "f4", chunks=(10, 6))[:20] = np.eye(20, 6)
    layout = h5py.VirtualLayout((rows, 6), "f4")
    layout[:] = h5py.VirtualSource(tmp_path / "source.h5", "x", (40, 6))[:rows]
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        x, net = file.create_virtual_dataset("x", layout), regressor()
        if rows == 20:
            np.testing.assert_array_equal(net.predict(x), net.predict(x[:]))
        else:
            with pytest.raises(DataError, match=r"source .* row 20, or part of it, was never"):
                net.predict(x)
