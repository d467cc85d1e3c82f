"""Reads overlapping windows of frames, which are stored only once, in one recording or many."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...preprocess.window import Window
from .readers import Reader, Rows, indices, runs
from .selections import Indices, Selection


@dataclass(frozen=True, eq=False)
class Recordings:
    """The frames of several ``parts``, one after another. ``readers`` are kept for each choice of
    columns, because opening a thousand HDF5 datasets takes a while."""

    parts: Sequence[Any]
    readers: dict[Any, "JoinedReader"] = field(default_factory=dict, repr=False)


class JoinedReader(Reader):
    """Reads several sources as if they were one array."""

    def __init__(self, sources: Sequence[Any]) -> None:
        readers, self._sources = [source.reader for source in sources], sources
        self._edges = np.cumsum([0, *(source.shape[0] for source in sources)])
        self.shape = int(self._edges[-1]), *readers[0].shape[1:]
        self.dtype = np.result_type(*{reader.dtype for reader in readers})
        for name in "is_on_disk", "is_slow", "may_vary", "working_bytes", "chunk_rows":
            setattr(self, name, max(getattr(reader, name) for reader in readers))
        self.is_held, self.columns = all(x.is_held for x in readers), readers[0].columns

    @property
    def in_memory(self) -> None:
        return None

    def column_dtypes(self) -> list[str]:
        return list(self._sources[0].reader.column_dtypes())

    def read(self, rows: Rows) -> NDArray[Any]:
        order = np.argsort(wanted := indices(rows), kind="stable")
        wanted, values = wanted[order], np.empty((len(wanted), *self.shape[1:]), self.dtype)
        owners = np.searchsorted(self._edges, wanted, side="right") - 1
        for span in runs(np.diff(owners)) if len(wanted) else ():
            source = self._sources[owner := owners[span.start]]
            found = source.read(wanted[span] - self._edges[owner])
            values[order[span]] = found.reshape(-1, *self.shape[1:])
            source.reader.drop_cache()
        return values


@dataclass(frozen=True)
class Windows:
    """The windows of ``frames``, or of a ``selection`` of them. None crosses from one of the
    ``lengths`` into the next."""

    frames: Any
    selection: Selection | None
    window: Window
    lengths: tuple[int, ...]

    @cached_property
    def edges(self) -> Indices:
        """The number of windows before each recording, and then of all."""
        counts = (np.array(self.lengths, np.int64) - self.window.size) // self.window.step + 1
        return np.append(0, counts.cumsum())

    @cached_property
    def _offsets(self) -> Indices:
        return np.cumsum([0, *self.lengths], dtype=np.int64) - self.edges * self.window.step

    def first_frames(self, rows: Indices) -> Indices:
        recordings = np.searchsorted(self.edges, rows, side="right") - 1
        return np.asarray(rows * self.window.step + self._offsets[recordings])

    def target_frames(self) -> Selection:
        """Return the frame that belongs to each window."""
        place = self.window.size - 1 - self.window.lookahead
        return Selection(int(self.edges[-1]), lambda rows: self.first_frames(rows) + place)


class WindowReader(Reader):
    """Reads each window as one row. The columns of a flat one are named as in ``price[0]``."""

    def __init__(self, windows: Windows, frames: Reader) -> None:
        self.windows, self._frames, window = windows, frames, windows.window
        row = window.size, *frames.shape[1:]
        self.shape = int(windows.edges[-1]), *([math.prod(row)] if window.is_flat else row)
        self.is_on_disk, self.is_slow, self.dtype = frames.is_on_disk, frames.is_slow, frames.dtype
        self.is_held, self.may_vary = frames.is_held, frames.may_vary
        self.overlap = (window.size - 1) // window.step
        self.working_bytes = frames.working_bytes
        self.chunk_rows = max(1, frames.chunk_rows // window.step)
        self.columns = frames.columns and window.column_names(frames.columns)

    @property
    def in_memory(self) -> None:
        return None

    def column_dtypes(self) -> list[str]:
        window = self.windows.window
        return self._frames.column_dtypes() * (window.size if window.is_flat else 1)

    def read(self, rows: Rows) -> NDArray[Any]:
        selection, size = self.windows.selection, self.windows.window.size
        wanted = (self.windows.first_frames(indices(rows))[:, None] + np.arange(size)).ravel()
        distinct, places = np.unique(wanted, return_inverse=True)
        frames = self._frames.read(selection.rows(distinct) if selection else distinct)
        return frames[places].reshape(-1, *self.shape[1:])
