"""Shuffles a file that is larger than its buffer, while reading each chunk once.

The file is cut into slabs of whole chunks, and these into as many stretches as a window holds
slabs. Each window takes one random slab from every stretch, so it covers the file even if that is
sorted, and its rows are shuffled in the buffer.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core import seeds
from ...core.serialization import saved_as
from ..sources.buffers import WINDOW_BYTES, Buffer, Prefetcher
from ..sources.readers import Rows, indices, runs, slab_rows
from ..sources.selections import Indices, Selection, first_places
from ..sources.source import Source

MIN_SLABS = 32
MAX_WINDOW_BYTES = 2**31
_INDEX_BYTES = 16  # For each row of a window: its place in the file, and in the order.

_Window = tuple[int, Indices, Buffer]  # Its number, its rows and their values.


@dataclass(frozen=True)
class Slabs:
    """How a file is cut up for shuffling: the ``rows`` of a slab, and the number of windows.

    This and the seed decide the order of rows, so a progress file holds it.
    """

    rows: int = saved_as("rows")
    windows: int = saved_as("windows")

    def __post_init__(self) -> None:
        if not all(isinstance(n, int) and 0 < n < 2**62 for n in (self.rows, self.windows)):
            raise ValueError("its slabs have impossible sizes")

    @classmethod
    def of(cls, sources: Sequence[Source]) -> "Slabs | None":
        """Return the slabs for these sources.

        The result is ``None`` if one window holds all that is on disk: it is then shuffled as in
        memory.
        """
        readers = [source.reader for source in sources if source.reader.is_on_disk]
        if not readers:
            return None
        row_bytes = sum(reader.row_bytes for reader in readers)
        # Reading the tall chunks of a small part again, such as labels, costs little.
        tallest = max((x.chunk_rows for x in readers if 16 * x.row_bytes >= row_bytes), default=1)
        rows, row_bytes = slab_rows(tallest, row_bytes), row_bytes + _INDEX_BYTES
        size = min(max(WINDOW_BYTES, MIN_SLABS * rows * row_bytes), MAX_WINDOW_BYTES)
        windows = -(-sources[0].shape[0] * row_bytes // size)
        rows = max(1, min(rows, size // (MIN_SLABS * row_bytes)))
        return cls(rows, windows) if windows > 1 else None


class Grid:
    """The rows of a source that fall in each slab of its file. Empty slabs are left out.

    A row's place is its index in the source, and its rank is its index once the source's rows are
    sorted as in the file. ``edges`` are the ranks at which slabs start and end.
    """

    def __init__(self, source: Source, rows_per_slab: int) -> None:
        count, selection = source.shape[0], source.selection
        self._places = self._ranks = None
        if selection and not selection.is_sorted:
            self._places = np.argsort(source.stored_rows(slice(0, count)), kind="stable")
            self._ranks = np.argsort(self._places)
        starts = np.arange(0, source.reader.shape[0], rows_per_slab, dtype=np.int64)
        by_rank = Selection(count, lambda ranks: source.stored_rows(self.places(ranks)))
        self.edges = np.unique(np.append(first_places(by_rank, starts), count))

    def places(self, ranks: Indices) -> Indices:
        return ranks if self._places is None else self._places[ranks]

    def slab_of(self, places: Indices) -> Indices:
        ranks = places if self._ranks is None else self._ranks[places]
        return np.searchsorted(self.edges, ranks, side="right") - 1


class PassOrder:
    """The order of one pass over the data. Without a grid, it is one window of all the rows."""

    def __init__(self, rows: int, grid: Grid | None, windows: int, key: seeds.Key) -> None:
        self._rows, self._grid, self._key = rows, grid, key
        self.windows = min(windows, len(grid.edges) - 1) if grid else 1
        self._shuffled: tuple[int, Indices] | None = None

    @cached_property
    def _window_of_slab(self) -> Indices:
        assert self._grid is not None
        slabs = len(self._grid.edges) - 1
        stretches = np.tile(np.arange(self.windows), (-(-slabs // self.windows), 1))
        return seeds.generator(*self._key, "slabs").permuted(stretches, axis=1).ravel()[:slabs]

    @cached_property
    def _starts(self) -> Indices:
        if self._grid is None:
            return np.array([0, self._rows], np.int64)
        sizes = np.bincount(self._window_of_slab, np.diff(self._grid.edges))
        return np.append(0, sizes.astype(np.int64).cumsum())

    def members(self, window: int) -> Indices:
        """Return the rows of a window, in increasing order."""
        if self._grid is None:
            return indices(slice(0, self._rows))
        edges, slabs = self._grid.edges, np.flatnonzero(self._window_of_slab == window)
        ranks = np.concatenate([indices(slice(*edges[slab : slab + 2])) for slab in slabs])
        return np.sort(self._grid.places(ranks))

    def window_of(self, rows: Indices) -> Indices:
        if self._grid is None:
            return np.zeros_like(rows)
        return self._window_of_slab[self._grid.slab_of(rows)]

    def rows(self, span: slice) -> Indices:
        """Return the rows that come at these positions of the pass."""
        if self.windows == 1:
            return self._order(0)[span]
        first, last = np.searchsorted(self._starts, [span.start, span.stop - 1], side="right") - 1
        parts = [
            self._order(window)[max(0, span.start - start) : span.stop - start]
            for window, start in enumerate(self._starts[first : last + 1], int(first))
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _order(self, window: int) -> Indices:
        """Return the rows of a window, shuffled. Only the latest window is kept."""
        if self._shuffled is None or self._shuffled[0] != window:
            random = seeds.generator(*self._key, *([window] if self._grid else []))
            random.shuffle(rows := self.members(window))
            self._shuffled = window, rows
        return self._shuffled[1]


class Windowed(Source):
    """A source that serves rows from a buffered window, and loads the next window meanwhile."""

    def __init__(self, source: Source) -> None:
        vars(self).update(vars(source))
        self._source = source
        self._pass: PassOrder | None = None
        self._current: _Window | None = None
        self._prefetcher: Prefetcher[_Window] | None = None

    def follow(self, order: PassOrder) -> None:
        """Start a new pass, whose rows will be read in this order."""
        self.close()
        self._pass = order

    def read(self, rows: Rows) -> NDArray[Any]:
        assert self._pass is not None and not isinstance(rows, slice)
        windows = self._pass.window_of(rows)
        parts = [self._take(int(windows[x.start]), rows[x]) for x in runs(np.diff(windows))]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _take(self, window: int, rows: Indices) -> NDArray[Any]:
        if self._current is None or self._current[0] != window:
            if self._prefetcher is None or self._current is None or self._current[0] + 1 != window:
                self.close()
                assert self._pass is not None
                windows = _windows(self._source, self._pass, window)
                self._prefetcher = Prefetcher(windows, is_threaded=self._pass.windows > 1)
            self._current = None  # Free it before the one after the next starts to load.
            self._current = next(self._prefetcher)
        _, members, buffer = self._current
        return buffer[np.searchsorted(members, rows)]

    def close(self) -> None:
        if self._prefetcher:
            self._prefetcher.close()
        self._current = self._prefetcher = None


def _windows(source: Source, order: PassOrder, first: int) -> Iterator[_Window]:
    for window in range(first, order.windows):
        members = order.members(window)
        yield window, members, source.load(members)
