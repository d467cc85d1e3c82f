"""One part of the data: its reader, the rows that are selected from it, and its name in errors."""

import copy
from collections.abc import Sequence
from typing import Any, NoReturn

import h5py
import numpy as np
from numpy.typing import NDArray

from ...core.errors import DataError
from ...preprocess.columns import Columns
from . import hdf5
from .buffers import WINDOW_BYTES, Buffer, BufferConfig
from .dispatch import reader_for
from .gathering import Gatherer
from .readers import Chunked, Rows, indices, slab_rows
from .selections import Indices, Selection

_MAX_CACHED_BYTES = 2**30


class Selected:
    """A part of the data that stands for a ``selection`` of the rows of ``whole``."""

    whole: Any
    selection: Selection | None


class Source:
    """The selected rows of one part of the data, such as its inputs or its labels.

    ``name`` is what errors call it, such as "training inputs". The other arguments are those of
    ``reader_for``.
    """

    def __init__(
        self,
        name: str,
        part: Any,
        columns: Sequence[str] | None = None,
        buffering: BufferConfig | None = None,
        types: Columns | None = None,
    ) -> None:
        self.name, self._buffering = name, buffering or BufferConfig()
        self.has_types = types is not None
        self.selection = part.selection if isinstance(part, Selected) else None
        self._part = part.whole if isinstance(part, Selected) else part
        self.reader = reader_for(name, self._part, columns, self._buffering, types)
        if not self.reader.shape:
            raise DataError(
                f"the {name} are a single value; give an array with one row per example."
            )
        self._cached: tuple[slice, Buffer] | None = None
        self.gatherer = Gatherer.of(self.reader)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.reader.shape
        return (self.selection.count, *shape[1:]) if self.selection else shape

    @property
    def working_bytes(self) -> int:
        """The host memory that reading takes, beside the rows that are returned."""
        return self.reader.working_bytes + self.gatherer.working_bytes

    def selecting(self, selection: Selection) -> "Source":
        """Return a view of the selected rows."""
        clone = copy.copy(self)
        clone.selection = self.selection.then(selection) if self.selection else selection
        clone._cached = None
        return clone

    def stored_rows(self, rows: Rows) -> Indices:
        """Return the numbers that these rows have in the whole array or file."""
        places = indices(rows)
        return self.selection.rows(places) if self.selection else places

    def read(self, rows: Rows) -> NDArray[Any]:
        """Return the rows, in the source's own dtype. They may share the caller's memory."""
        if isinstance(rows, slice) and self.reader.chunk_rows > 1:
            return self._read_by_slabs(rows)
        try:
            return self.reader.read(self.stored_rows(rows) if self.selection else rows)
        except Exception as error:
            self._fail(error)

    def load(self, rows: Rows) -> Buffer:
        """Read many rows into a buffer, reading each chunk of the file only once."""
        stored = self.stored_rows(rows)
        buffer = Buffer((len(stored), *self.shape[1:]), self.reader.dtype, self._buffering)
        order = None if (stored[1:] >= stored[:-1]).all() else np.argsort(stored)
        blocks = self.reader.blocks(stored if order is None else stored[order])
        try:
            for (span, *columns), values in blocks:
                buffer[(span if order is None else order[span], *columns)] = values
        except Exception as error:
            self._fail(error)
        return buffer

    def _read_by_slabs(self, rows: slice) -> NDArray[Any]:
        """Return consecutive rows. Keep the last slab, where the next read is likely to start."""
        size = slab_rows(self.reader.chunk_rows, self.reader.row_bytes)
        if self.selection:  # A subset does not line up with the file's chunks, so it reads more.
            min_rows = 0 if self.selection.is_sorted else WINDOW_BYTES // self.reader.row_bytes
            size = max(4 * size, min_rows)
        size = max(1, min(size, _MAX_CACHED_BYTES // self.reader.row_bytes))
        parts = []
        for start in range(rows.start - rows.start % size, rows.stop, size):
            slab = slice(start, min(start + size, self.shape[0]))
            if self._cached is None or self._cached[0] != slab:
                self._cached = None
                self._cached = slab, self.load(slab)
            places = indices(slice(max(start, rows.start), min(slab.stop, rows.stop)))
            parts.append(self._cached[1][places - start])
        if rows.stop == self.shape[0]:
            self._cached = None
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _fail(self, error: Exception) -> NoReturn:
        """Raise a file's error as a ``DataError``. Other errors keep their type, and get a mark."""
        if isinstance(self._part, h5py.Dataset) and not self._part:
            message = f"the {self.name} are in an HDF5 file that was closed while in use."
            raise DataError(message) from error
        is_file = isinstance(self.reader, Chunked) or hasattr(self._part, "dtype")
        if is_file and isinstance(error, OSError | RuntimeError):
            dataset = hdf5.dataset_of(self._part)
            advice = hdf5.advice_on_filters(dataset) if dataset else ""
            raise DataError(f"the {self.name} cannot be read: {error}{advice}") from error
        raise mark_data_error(error) from error.__cause__


def mark_data_error(error: Exception) -> Exception:
    """Mark an error as coming from the caller's reader. The run can still be saved after one."""
    vars(error)["_is_data_error"] = True
    return error


def is_data_error(error: Exception) -> bool:
    """Return whether the error came from the data or its reader, and not from training."""
    return isinstance(error, DataError) or "_is_data_error" in vars(error)
