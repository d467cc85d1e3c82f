"""One reader for each form in which people keep a part of their data. None loads the whole."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import h5py
import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from ...core.errors import DataError
from ...storage.tiles import rows_per_tile, spans
from ...system.concurrency import HDF5_CACHE
from . import hdf5

Rows = slice | NDArray[np.int64]
Block = tuple[tuple[slice, ...], NDArray[Any]]
"""Some of the values that were asked for, with their place in the result."""

MIN_SLAB_BYTES = 2**17  # Smaller reads spend their time in calls and seeks.
MAX_PARTS = 4
PIECE_BYTES = 2**21
_MAX_UNWANTED_CHUNKS = 2
_MANY_CHUNKS = 2**10
_INDEX_CACHE_BYTES = 2**17


def count_of(rows: Rows) -> int:
    return int(rows.stop - rows.start) if isinstance(rows, slice) else len(rows)


def indices(rows: Rows) -> NDArray[np.int64]:
    """Return the rows as an array. NumPy's own choice of type has 32 bits on some systems."""
    return np.arange(rows.start, rows.stop, dtype=np.int64) if isinstance(rows, slice) else rows


def subset(rows: Rows, span: slice) -> Rows:
    """Return ``rows[span]``, also where ``rows`` is a slice."""
    if isinstance(rows, slice):
        return slice(rows.start + span.start, rows.start + span.stop)
    return rows[span]


def pieces(rows: Rows, row_bytes: int) -> Iterator[Rows]:
    """Cut rows into pieces of ``PIECE_BYTES``, or of one row. Every pass over data goes by them."""
    return (subset(rows, span) for span in _piece_spans(count_of(rows), row_bytes))


def _piece_spans(count: int, row_bytes: int) -> Iterator[slice]:
    size = max(1, rows_per_tile((count, row_bytes), PIECE_BYTES))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


class Reader:
    """Reads rows of an array in memory, and is the base of the readers of all other forms.

    A subclass sets the attributes that tell the loader and the plan how its form behaves.
    """

    is_on_disk = False
    is_slow = False  # Whether it runs the caller's code, and so is worth a prefetching thread.
    is_held = True  # Whether all values are in memory already, so that reading them all is cheap.
    may_vary = False  # Whether a row may differ from one read to the next.
    working_bytes = 0  # The memory that it needs beside the rows that it returns.
    chunk_rows = 1  # How many rows are stored together, and have to be read together.
    overlap = 0  # How many rows on each side of a row share values with it.
    columns: tuple[str, ...] | None = None

    def __init__(self, part: Any, dtype: DTypeLike | None = None) -> None:
        self._part = part
        element = np.dtype(part.dtype if dtype is None else dtype)
        # In HDF5, an element can be a whole array.
        self.shape: tuple[int, ...] = (*(part.shape or ()), *element.shape)
        self.dtype: np.dtype[Any] = element.base

    @property
    def row_bytes(self) -> int:
        return max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)

    def column_dtypes(self) -> list[str]:
        """Return the name of the dtype that the caller keeps: one, or one for each column."""
        return [_dtype_name(getattr(self._part, "dtype", self.dtype))]

    def read(self, rows: Rows) -> NDArray[Any]:
        """Return the rows as an array. Masked values become NaN."""
        values = self._part[rows]
        if type(values) is not np.ndarray and np.ma.is_masked(values):
            is_text = self.dtype.kind not in "biuf"
            values = np.ma.filled(values.astype(object if is_text else np.float64), np.nan)
        return np.asarray(values)

    @property
    def in_memory(self) -> NDArray[Any] | torch.Tensor | None:
        """All the values, if they lie in row order: an array on the host, or a device's tensor."""
        part = self._part
        is_plain = type(part) is np.ndarray and part.flags.c_contiguous and part.flags.aligned
        return part if is_plain else None

    def blocks(self, rows: NDArray[np.int64]) -> Iterator[Block]:
        """Yield the values of ``rows``, which must be sorted, a piece at a time."""
        for span in _piece_spans(len(rows), self.row_bytes):
            yield (span,), self.read(rows[span])

    def drop_cache(self) -> None:
        """Free any cache that reading has filled."""


def _dtype_name(dtype: Any) -> str:
    """Return a dtype of NumPy's, pandas' or torch's as NumPy spells it."""
    return str(getattr(dtype, "name", dtype)).lower().removeprefix("torch.").partition("[")[0]


class Mapped(Reader):
    """Reads a NumPy array that is mapped from a file."""

    is_on_disk = True
    is_held = False


class TorchTensor(Reader):
    """Reads a dense tensor on any device."""

    def __init__(self, part: torch.Tensor) -> None:
        super().__init__(part, as_array(part.new_empty(0)).dtype)

    @property
    def in_memory(self) -> NDArray[Any] | torch.Tensor | None:
        part: torch.Tensor = self._part.detach()
        if not part.is_contiguous() or part.dtype == torch.bfloat16 or part.is_neg():
            return None
        return as_array(part) if part.is_cpu else part

    def read(self, rows: Rows) -> NDArray[Any]:
        index = rows if isinstance(rows, slice) else torch.from_numpy(rows)
        return as_array(self._part.detach()[index])


def as_array(values: torch.Tensor) -> NDArray[Any]:
    """Return a tensor as a NumPy array. bfloat16, which NumPy lacks, becomes float32."""
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def in_native_order(part: Any) -> Any:
    """Return a DataFrame or Series without big-endian columns, whose rows pandas cannot select."""
    dtypes = list(part.dtypes) if part.ndim == 2 else [part.dtype]
    for place in (i for i, x in enumerate(dtypes) if isinstance(x, np.dtype) and not x.isnative):
        native = dtypes[place].newbyteorder("=")
        if part.ndim == 1:
            return part.astype(native)
        part = part.copy(deep=False)
        part.isetitem(place, part.iloc[:, place].to_numpy().astype(native))
    return part


class Frame(Reader):
    """Reads the columns at ``positions`` of a DataFrame as float64. Missing values become NaN."""

    def __init__(self, part: Any, positions: Sequence[int]) -> None:
        super().__init__(in_native_order(part), np.float64)
        self.shape = len(part), len(positions)
        labels, dtypes = list(part.columns), list(part.dtypes)
        self.columns = tuple(str(labels[i]) for i in positions)
        self._positions = None if positions == [*range(len(labels))] else positions
        self._objects = {labels[i]: "Float64" for i in positions if dtypes[i] == np.dtype("O")}
        self._dtypes = [_dtype_name(dtypes[i]) for i in positions]

    def column_dtypes(self) -> list[str]:
        return self._dtypes

    def read(self, rows: Rows) -> NDArray[Any]:
        some = self._part.iloc[rows]  # Rows first, or pandas would copy whole columns.
        some = some if self._positions is None else some.iloc[:, self._positions]
        some = some.astype(self._objects) if self._objects else some
        return np.asarray(some.to_numpy(np.float64, na_value=np.nan))


class Indexed(Reader):
    """Reads any other array-like. It asks for rows in increasing order, as h5py requires."""

    is_slow = True
    is_held = False

    def __init__(self, part: Any) -> None:
        super().__init__(part)
        self._presence = self._packing = None
        if (dataset := hdf5.dataset_of(part)) is not None:
            self._presence = hdf5.Presence(dataset)
            if (packing := hdf5.Packing(dataset)).changes_values:
                self._packing, self.dtype = packing, packing.dtype(self.dtype)

    def _present(self, rows: Rows, values: NDArray[Any]) -> NDArray[Any]:
        """Return the values that were read for these rows, unpacked. Raise if any are missing."""
        if self._presence:
            self._presence.require(indices(rows), values)
        return self._packing.unpack(values) if self._packing else values

    def read(self, rows: Rows) -> NDArray[Any]:
        if isinstance(rows, slice):
            return self._present(rows, super().read(rows))
        distinct, places = np.unique(rows, return_inverse=True)
        return self._read_increasing(distinct)[places]

    def _read_increasing(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        return self._present(rows, super().read(rows))


class Chunked(Indexed):
    """Reads an HDF5 dataset, or the like, only by slices that keep within its chunks."""

    is_on_disk = True
    is_slow = False  # It is read through a buffer, which has its own thread.

    def __init__(self, part: Any) -> None:
        super().__init__(part)
        self._chunks = tuple(part.chunks or (1, *part.shape[1:]))
        self.chunk_rows, self._has_chunks = self._chunks[0], bool(part.chunks)
        # It holds one read, the rows taken from that, and a chunk both packed and unpacked.
        chunk = math.prod(self._chunks) * self.dtype.itemsize * self._has_chunks
        read = min(slab_rows(self.chunk_rows, self.row_bytes) * self.row_bytes, PIECE_BYTES)
        whole = part.shape[0] * self.row_bytes if part.shape else 0
        self.working_bytes = min(2 * max(read, chunk) + 2 * chunk, 4 * whole)
        self._index_cache: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext
        if isinstance(part, h5py.Dataset):
            if part.chunks and part.size > _MANY_CHUNKS * math.prod(part.chunks):
                self._index_cache = partial(_small_index_cache, part.file.id)
            if (text := h5py.check_string_dtype(self.dtype)) and text.length is None:
                self._part = part.asstr("utf-8", "surrogateescape")

    def read(self, rows: Rows) -> NDArray[Any]:
        if not isinstance(rows, slice):
            return super().read(rows)
        with self._index_cache():
            return self._present(rows, np.asarray(self._part[rows]))

    def _read_increasing(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for place, values in self.blocks(rows):
            result[place] = values
        return result

    def blocks(self, rows: NDArray[np.int64]) -> Iterator[Block]:
        slabs = rows // slab_rows(self.chunk_rows, self.row_bytes)
        is_break = np.diff(slabs) > 0
        if self._has_chunks:  # Unpacking a few unwanted chunks costs as much as another read.
            is_break |= np.diff(rows // self.chunk_rows) > _MAX_UNWANTED_CHUNKS + 1
        for span in runs(is_break):
            first, stop = int(rows[span.start]), int(rows[span.stop - 1]) + 1
            for columns in self._column_groups(stop - first):
                with self._index_cache():
                    index = slice(first, stop), *columns
                    values = np.asarray(self._part[index if columns else index[0]])
                    values = self._present(rows[span], values)
                for strip in _piece_spans(span.stop - span.start, self.row_bytes):
                    some = slice(span.start + strip.start, span.start + strip.stop)
                    yield (some, *columns), values[rows[some] - first]
                del values  # Or two reads would be in memory.

    def drop_cache(self) -> None:
        """HDF5 keeps up to megabytes for each open dataset, which adds up over a thousand."""
        if isinstance(self._part, h5py.Dataset):
            self._part.id.refresh()

    def _column_groups(self, rows: int) -> list[tuple[slice, ...]]:
        """Return the column index of each read. Tall, narrow chunks are read a few at a time."""
        if rows * self.row_bytes <= PIECE_BYTES or len(self._chunks) == 1:
            return [()]
        fitting = PIECE_BYTES * self.shape[1] // (rows * self.row_bytes * self._chunks[1])
        return [(span,) for span in spans(self.shape[1], max(1, fitting) * self._chunks[1])]


@contextlib.contextmanager
def _small_index_cache(file: Any) -> Iterator[None]:
    """Limit an HDF5 file's metadata cache for one read, and then restore the caller's setting.

    HDF5 keeps the index of each chunk that it has read, at twenty times the size that it counts, so
    memory would grow with the file.
    """
    with HDF5_CACHE:
        theirs, ours = file.get_mdc_config(), file.get_mdc_config()
        ours.min_size = ours.initial_size = ours.max_size = _INDEX_CACHE_BYTES
        ours.set_initial_size = theirs.set_initial_size = True
        file.set_mdc_config(ours)
        try:
            yield
        finally:
            file.set_mdc_config(theirs)


def runs(is_break: NDArray[Any]) -> Iterator[slice]:
    """Cut ``len(is_break) + 1`` items into slices, after each item where ``is_break`` is not 0."""
    edges = [0, *(np.flatnonzero(is_break) + 1), len(is_break) + 1]
    return map(slice, edges, edges[1:])


def slab_rows(chunk_rows: int, row_bytes: int) -> int:
    """Return the rows of the fewest whole chunks that make a read worthwhile."""
    return chunk_rows * -(-MIN_SLAB_BYTES // (chunk_rows * row_bytes))


def refuse_closed(name: str, data: Any) -> None:
    """Raise if a part, or one in a list of parts, is in a closed HDF5 file.

    h5py would raise errors of its own, even for their shapes.
    """
    for part in data[:MAX_PARTS] if isinstance(data, tuple | list) else [data]:
        if isinstance(part, h5py.HLObject) and not part:
            raise DataError(
                f"a closed HDF5 file holds the {name}. Keep it open while it is in use."
            )
