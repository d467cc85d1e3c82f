"""Buffers for rows that were read from a file, and the thread that reads ahead."""

import contextlib
import math
import mmap
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...backend import devices
from ...network.state import ModelState
from ...options.groups import Memory
from ...system import host, limits

Item = TypeVar("Item")

WINDOW_BYTES = 2**25
_END: Any = object()


@dataclass(frozen=True)
class BufferConfig:
    """Where buffers are kept: those of more than ``memory_bytes`` are files in ``folder``."""

    folder: Path | None = None
    memory_bytes: int = 2 * WINDOW_BYTES
    budget: int | None = None  # Of the host's memory, for what cannot be read by pieces.

    @property
    def is_tight(self) -> bool:
        """Whether a budget leaves no room for buffers in memory."""
        return self.memory_bytes < WINDOW_BYTES

    @classmethod
    def of(cls, model: ModelState, options: Iterable[Memory] = ()) -> "BufferConfig":
        """Return the configuration that the model and the stages' options call for.

        A budget on the CPU is spent on the net, so buffers then go to disk.
        """
        budget, folder = model.memory_budget, None
        for each in options:
            budget, folder = budget or each.memory_budget, folder or each.scratch_dir
        folder = folder or model.scratch_dir
        return cls.within(budget if model.device == devices.HOST else None, folder)

    @classmethod
    def within(cls, budget: int | None, folder: Path | None) -> "BufferConfig":
        """Return the configuration for a budget of the host's memory, or for none."""
        return cls(folder, 2**20, budget) if budget else cls(folder)


class Buffer:
    """An array in memory or in a scratch file. A file's pages are released after each use."""

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], buffering: BufferConfig
    ) -> None:
        size = math.prod(shape) * dtype.itemsize
        self._file: mmap.mmap | None = None
        if dtype.hasobject or size <= 2**20:
            self.array: NDArray[Any] = np.empty(shape, dtype)
            return
        if size > buffering.memory_bytes:
            self._file = host.map_scratch_file(size, limits.scratch_folder(buffering.folder))
        self.array = np.frombuffer(self._file or host.map_memory(size), dtype).reshape(shape)

    def __setitem__(self, index: Any, values: NDArray[Any]) -> None:
        self.array[index] = values
        self._release()

    def __getitem__(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        values = self.array[rows]
        self._release()
        return values

    def _release(self) -> None:
        if self._file is not None:
            with contextlib.suppress(AttributeError):  # Windows has no such call.
                self._file.madvise(mmap.MADV_DONTNEED)


class Prefetcher(Iterator[Item]):
    """An iterator that makes each next item of another in a thread, while the last is in use.

    An error there is raised here, in its turn. ``close`` waits for the thread to end.
    """

    def __init__(self, items: Iterator[Item], is_threaded: bool = True) -> None:
        self._items = items
        self._pool = ThreadPoolExecutor(1, "layerwise-reader") if is_threaded else None
        self._next: Future[Item] | None = None

    def __next__(self) -> Item:
        future, self._next = self._next, None
        try:
            item = future.result() if future else next(self._items, _END)
        finally:
            del future  # It holds its error, whose traceback holds this frame.
        if item is _END:
            raise StopIteration
        if self._pool:
            self._next = self._pool.submit(next, self._items, _END)
        return item

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._items, self._next = iter(()), None
