"""Reads overlapping windows of frames, which are stored only once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .readers import Reader, Rows, indices
from .selections import Selection


@dataclass(frozen=True)
class Windows:
    """The windows of ``size`` rows of ``frames``, or of a ``selection`` of them, ``step`` apart."""

    frames: Any
    selection: Selection | None
    size: int
    step: int

    def frame_columns(self, columns: Sequence[str] | None) -> list[str] | None:
        """Return the names of a frame's columns, given those of a window's."""
        first = [name for name in columns or () if name.endswith("[0]")]
        return [name.removesuffix("[0]") for name in first] or None


class WindowReader(Reader):
    """Reads each window as one flat row. Its columns are named as in ``price[0]``."""

    def __init__(self, windows: Windows, frames: Reader) -> None:
        self._windows, self._frames = windows, frames
        count = windows.selection.count if windows.selection else frames.shape[0]
        rows = max(0, (count - windows.size) // windows.step + 1)
        self.shape, self.dtype = (rows, windows.size * math.prod(frames.shape[1:])), frames.dtype
        self.is_on_disk, self.is_slow = frames.is_on_disk, frames.is_slow
        self.is_held, self.may_vary = frames.is_held, frames.may_vary
        self.overlap = (windows.size - 1) // windows.step
        self.working_bytes = frames.working_bytes
        self.chunk_rows = max(1, frames.chunk_rows // windows.step)
        if frames.columns:
            self.columns = tuple(f"{x}[{n}]" for n in range(windows.size) for x in frames.columns)

    @property
    def in_memory(self) -> None:
        return None

    def column_dtypes(self) -> list[str]:
        return self._frames.column_dtypes() * self._windows.size

    def read(self, rows: Rows) -> NDArray[Any]:
        selection, size, step = self._windows.selection, self._windows.size, self._windows.step
        wanted = (indices(rows)[:, None] * step + np.arange(size)).ravel()
        distinct, places = np.unique(wanted, return_inverse=True)
        frames = self._frames.read(selection.rows(distinct) if selection else distinct)
        return frames[places].reshape(-1, self.shape[1])
