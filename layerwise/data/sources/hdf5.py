"""What h5py would silently misread in a dataset: packed values, and missing data as zeros."""

import contextlib
import itertools
import math
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ...core.errors import DataError


def dataset_of(part: Any) -> Any:
    """Return the h5py dataset that ``part`` is, or is a view of, or else ``None``."""
    if type(part).__module__.startswith("h5py."):
        part = getattr(part, "_dset", part)  # Of astype() and fields().
    return part if isinstance(part, h5py.Dataset) else None


class Packing:
    """How netCDF and xarray store values: scaled, shifted, and with a mark for each gap."""

    def __init__(self, dataset: Any) -> None:
        def numbers(name: str) -> NDArray[Any]:
            values = np.ravel(dataset.attrs.get(name, ()))
            return values if values.dtype.kind in "iuf" else np.empty(0)

        self._scale, self._offset = numbers("scale_factor"), numbers("add_offset")
        marks = [*numbers("_FillValue"), *numbers("missing_value")]
        self._marks = np.array([mark for mark in marks if not np.isnan(mark)])
        self._stored = dataset.dtype.base
        is_unsigned = np.ravel(dataset.attrs.get("_Unsigned", ())).tolist() in (["true"], [b"true"])
        self._wrap = 2 ** (8 * self._stored.itemsize) if is_unsigned else 0
        self._is_scaled = bool((self._scale != 1).any() or self._offset.any())
        self.changes_values = self._stored.kind in "iuf" and bool(
            self._is_scaled or len(self._marks) or self._wrap
        )
        if self.changes_values and max(len(self._scale), len(self._offset)) > 1:
            raise DataError(
                f"the HDF5 dataset {dataset.name} has several values as its scale_factor or "
                "add_offset, and it is unclear what each applies to. Unpack it first."
            )

    def dtype(self, read: np.dtype[Any]) -> np.dtype[Any]:
        """Return the dtype of the unpacked values, given that of the values that are read."""
        return np.dtype(np.float64) if self._is_scaled else np.result_type(read, np.float32)

    def unpack(self, stored: NDArray[Any]) -> NDArray[Any]:
        """Return the values that are meant. A gap is NaN."""
        values, marks = stored.astype(self.dtype(stored.dtype)), self._marks
        if self._stored.kind == "f":  # A mark may have more digits than the dataset keeps.
            marks = marks.astype(self._stored)
        if stored.dtype.kind == "f":  # A view may have rounded them too.
            marks = marks.astype(stored.dtype)
        values[np.isin(stored, marks)] = np.nan
        if self._wrap and self._stored.kind == "i":
            values[stored < 0] += self._wrap
        if self._is_scaled:
            values *= self._scale.prod()
            values += self._offset.sum()
        return values


def advice_on_filters(dataset: Any) -> str:
    """Return what to do if the dataset needs a filter that HDF5 lacks, and otherwise nothing."""
    created = dataset.id.get_create_plist()
    numbers = (created.get_filter(i)[0] for i in range(created.get_nfilters()))
    if lacking := [number for number in numbers if not h5py.h5z.filter_avail(number)]:
        return f". HDF5 lacks their filter {lacking[0]}; install hdf5plugin, and import it first."
    return ""


class Presence:
    """Checks that values which were read from a dataset were really there.

    A dataset that was given a ``fillvalue`` means its unwritten parts to hold that.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._file = dataset, _Length(dataset.file)
        self._is_virtual, self._external = dataset.is_virtual, dataset.external
        fill = dataset.id.get_create_plist().fill_value_defined()
        self._may_have_gaps = fill == h5py.h5d.FILL_VALUE_USER_DEFINED
        self._is_whole = self._may_have_gaps
        self._whole_sources: set[tuple[str, str]] = set()

    def require(self, rows: NDArray[np.int64], values: NDArray[Any]) -> None:
        """Raise ``OSError`` if any of these rows, just read as ``values``, is missing."""
        self._file.require()
        if not len(rows):
            return
        if self._external:
            self._require_external(int(rows.max()) + 1)
        elif self._is_virtual:
            if self._may_be_filled(values):
                self._require_sources(rows)
        elif not self._is_whole and self._may_be_filled(values):
            self._require_written(rows)

    def _may_be_filled(self, values: NDArray[Any]) -> bool:
        if values.dtype.kind not in "biuf" or self._dataset.dtype.kind not in "biuf":
            return True
        return bool((values == (self._dataset.fillvalue if self._may_have_gaps else 0)).any())

    @cached_property
    def _is_allocated(self) -> bool:
        dataset = self._dataset
        if not dataset.chunks:
            return bool(dataset.id.get_storage_size())
        counts = (-(-n // size) for n, size in zip(dataset.shape, dataset.chunks, strict=True))
        return bool(dataset.id.get_num_chunks() >= math.prod(counts))

    def _require_written(self, rows: NDArray[np.int64]) -> None:
        self._is_whole, dataset = self._is_allocated, self._dataset
        if self._is_whole:
            return
        if not (chunks := dataset.chunks):
            raise _never_written(rows[0])
        across = [range(0, n, size) for n, size in zip(dataset.shape[1:], chunks[1:], strict=True)]
        for row in rows[np.unique(rows // chunks[0], return_index=True)[1]].tolist():
            for corner in itertools.product([row - row % chunks[0]], *across):
                try:  # To ask for a chunk's address would search all of the index.
                    dataset.id.read_direct_chunk(corner)
                except (OSError, RuntimeError):
                    if dataset.id.get_chunk_info_by_coord(corner).byte_offset is None:
                        raise _never_written(row) from None

    def _require_external(self, rows: int) -> None:
        """Check the raw files that hold the first ``rows`` rows."""
        dataset = self._dataset
        left = rows * math.prod(dataset.shape[1:]) * dataset.id.get_type().get_size()
        folder = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
        for name, offset, size in self._external:
            if left > 0 and Path(folder, name).stat().st_size < offset + min(size, left):
                raise OSError(f"their raw file {name} is cut short. Restore it.")
            left -= size

    @cached_property
    def _sources(self) -> list[tuple[int, int, str, str]]:
        """The first and last row, the file and the name of each source of a virtual dataset."""
        found = []
        for space, file, name, _ in self._dataset.virtual_sources():
            if space.get_select_type() == h5py.h5s.SEL_NONE:
                continue
            try:
                first, last = (corner[0] for corner in space.get_select_bounds())
            except (OSError, RuntimeError, ValueError):  # It has no end.
                first, last = 0, self._dataset.shape[0]
            found.append((first, min(last, self._dataset.shape[0]), file, name))
        return found

    def _require_sources(self, rows: NDArray[np.int64]) -> None:
        is_mapped, low, high = np.full(len(rows), self._may_have_gaps), rows.min(), rows.max()
        for first, last, file, name in self._sources:
            if first <= high and low <= last and (inside := (first <= rows) & (rows <= last)).any():
                is_mapped |= inside
                if "%" not in file + name:  # That would be a pattern for any number of sources.
                    self._require_source(file, name)
        if not is_mapped.all():
            raise _never_written(rows[is_mapped.argmin()])

    def _require_source(self, file: str, name: str) -> None:
        own = self._dataset.file
        if file == ".":
            if (is_there := name in own) and (file, name) not in self._whole_sources:
                self._require_mapped_written(own[name], file, name)
        elif path := next(filter(Path.exists, self._places_of(Path(file))), None):
            with h5py.File(path, "r") as source:
                _Length(source).require()
                if (is_there := name in source) and (file, name) not in self._whole_sources:
                    self._require_mapped_written(source[name], file, name)
        else:
            is_there = False
        if not is_there:
            raise OSError(f"they are virtual, and their source {file}:{name} is gone. Restore it.")

    def _require_mapped_written(self, source: Any, file: str, name: str) -> None:
        """Check the rows that are mapped from a source for gaps of their own."""
        inner = Presence(source)
        for _, *where, space in self._dataset.virtual_sources():
            if where == [file, name] and source.size and not source.is_virtual:
                rows = np.arange(len(source), dtype=np.int64)
                if space.get_select_type() == h5py.h5s.SEL_HYPERSLABS:
                    with contextlib.suppress(OSError, RuntimeError, ValueError):  # It has no end.
                        first, last = (corner[0] for corner in space.get_select_bounds())
                        rows = rows[first : last + 1]
                try:
                    inner.require(rows, np.zeros(1))
                except OSError as error:
                    raise OSError(f"in their source {file}:{name}, {error}") from None
        self._whole_sources.add((file, name))

    def _places_of(self, file: Path) -> list[Path]:
        """Return where HDF5 looks for a source, in its order."""
        folders = os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep)
        folders.append(os.fsdecode(self._dataset.id.get_access_plist().get_virtual_prefix()))
        own = Path(self._dataset.file.filename)
        folders = [*filter(None, folders), str(own.parent), ".", str(own.resolve().parent)]
        inner = file.name if file.is_absolute() else file
        places = [Path(folder, inner) for folder in folders]
        return [file, *places] if file.is_absolute() else places


class _Length:
    """Checks that an open file is as long as HDF5 takes it to be."""

    def __init__(self, file: Any) -> None:
        self._id, self._name = file.id, file.filename
        has_descriptor = file.driver == "sec2" and os.name == "posix"
        self._descriptor = file.id.get_vfd_handle() if has_descriptor else None
        self._written = math.inf
        if self._descriptor is not None and file.id.get_intent() != h5py.h5f.ACC_RDONLY:
            self._written = os.fstat(self._descriptor).st_size  # More may wait for a flush.

    def require(self) -> None:
        if self._descriptor is None:
            return
        wanted = min(self._written, self._id.get_filesize())
        if (size := os.fstat(self._descriptor).st_size) < wanted:
            raise OSError(
                f"{self._name} was cut from {wanted:,} to {size:,} bytes while open. Restore it."
            )


def _never_written(row: int) -> OSError:
    return OSError(
        f"row {row}, or part of it, was never written. Write it, leave it out with layerwise.rows, "
        "or create the dataset with fillvalue=0 if zeros are meant."
    )
