"""The scratch files of stores. Many stores share a file, and no two processes write to one.

A fork freezes each file: both processes map it privately, so the system keeps their writes apart,
in memory. To stay in its budget, a process calls ``make_own`` before it writes, which copies a
store to a new file. For a ``DataLoader``'s worker only the child freezes, so nothing is copied.
"""

import bisect
import contextlib
import ctypes
import functools
import mmap
import multiprocessing
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from ..system import concurrency, host

_MAP_FIXED = 0x10
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_COPY_BYTES = 2**24
# A file only grows. Where it cannot have holes, its room comes back when its last store has gone.
_MAX_BYTES, _MAX_BYTES_WITHOUT_HOLES = 2**40, 2**26


class _File:
    """A nameless file, which is closed when its last region has gone."""

    def __init__(self, folder: Path) -> None:
        self._stream = tempfile.TemporaryFile(dir=folder, prefix="layerwise-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._stream.close).atexit = False
        self.folder, self.descriptor, self.is_frozen = folder, self._stream.fileno(), False
        self.end = 0
        # For each DataLoader's worker: a pipe that ends with it, and the file's end at its fork.
        self.workers: list[tuple[Connection, int]] = []
        self._unused: list[tuple[int, int]] = []
        self._stream.truncate(1)
        self.max_bytes = _MAX_BYTES if self._punch(0, 1) else _MAX_BYTES_WITHOUT_HOLES

    def append(self, size: int) -> int:
        """Add ``size`` bytes of zeros, and return where they start."""
        self.give_back()
        start = self._stream.seek(self.end)
        try:
            host.reserve(self._stream, size)  # Or a write would kill the process on a full disk.
        except OSError:
            self._stream.truncate(start)
            raise
        self.end += size + -size % mmap.ALLOCATIONGRANULARITY
        return start

    def give_back(self, *unused: tuple[int, int]) -> None:
        """Free the disk under these starts and sizes, once no other process may read there."""
        self.workers = [(pipe, end) for pipe, end in self.workers if not pipe.poll()]
        lent = self.end if self.is_frozen else max((end for _, end in self.workers), default=0)
        waiting, self._unused = [*self._unused, *unused], []
        for start, size in waiting:
            if start < lent:
                self._unused.append((start, size))
            else:
                self._punch(start, size)

    def _punch(self, start: int, size: int) -> bool:
        with contextlib.suppress(AttributeError, OSError):
            with mmap.mmap(self.descriptor, size, offset=start) as memory:
                memory.madvise(mmap.MADV_REMOVE)
            return True
        return False


@dataclass
class _Region:
    """A part of a file, and its ``address`` in memory, which never changes."""

    file: _File
    start: int
    size: int
    address: int = 0

    def map(self, flags: int = mmap.MAP_SHARED) -> None:
        # Python's mmap would keep a descriptor for each mapping, and cannot replace one in place.
        flags |= _MAP_FIXED if self.address else 0
        access, descriptor = mmap.PROT_READ | mmap.PROT_WRITE, self.file.descriptor
        address = _libc().mmap(self.address, self.size, access, flags, descriptor, self.start)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.address = address
        if hasattr(mmap, "MADV_HUGEPAGE"):
            _libc().madvise(address, self.size, mmap.MADV_HUGEPAGE)


_regions: dict[int, _Region] = {}
_buffers = weakref.WeakValueDictionary[int, Any]()
_addresses: list[int] = []  # The keys of both, in order.
_growing = weakref.WeakValueDictionary[Path, _File]()  # The file that takes a folder's next store.


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, number = ctypes.CDLL(None, use_errno=True), ctypes.c_int
    span = ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.argtypes = *span, number, number, number, ctypes.c_int64
    libc.mmap.restype, libc.munmap.argtypes = ctypes.c_void_p, span
    libc.madvise.argtypes = *span, number
    return libc


def allocate(folder: Path, size: int) -> Any:
    """Return a buffer of ``size`` zero bytes that lives in a file in ``folder``."""
    if not hasattr(os, "fork"):  # Windows has no lack of handles either.
        return host.map_scratch_file(size, folder)
    with concurrency.SCRATCH, host.scratch_errors(size, folder):
        region = _new_region(folder, size)
        region.map()
        memory = (ctypes.c_char * size).from_address(region.address)
        _regions[region.address], _buffers[region.address] = region, memory
        bisect.insort(_addresses, region.address)
    weakref.finalize(memory, _free, region.address).atexit = False
    return memory


def make_own(address: int) -> None:
    """Move the buffer around ``address`` to a file of this process's own, if a fork froze it."""
    if not concurrency.forks:
        return
    with concurrency.SCRATCH:
        old = _region_at(address)
        if old is None or not old.file.is_frozen:
            return
        with host.scratch_errors(old.size, old.file.folder):
            new, done = _new_region(old.file.folder, old.size), 0
            memory = memoryview((ctypes.c_char * old.size).from_address(old.address))
            while done < old.size:
                piece = memory[done : done + _COPY_BYTES]
                done += os.pwrite(new.file.descriptor, piece, new.start + done)
            new.address = old.address
            new.map()
        _regions[new.address] = new


def _region_at(address: int) -> _Region | None:
    index = bisect.bisect(_addresses, address)
    region = _regions[_addresses[index - 1]] if index else None
    return region if region and address < region.address + region.size else None


def _new_region(folder: Path, size: int) -> _Region:
    file = _growing.get(folder)
    if file and file.end + size <= file.max_bytes:
        with contextlib.suppress(OSError):  # A limit on a file's size may leave room for another.
            return _Region(file, file.append(size), size)
    file = _growing[folder] = _File(folder)
    return _Region(file, file.append(size), size)


def _free(address: int) -> None:
    with concurrency.SCRATCH:
        del _addresses[bisect.bisect_left(_addresses, address)]
        region = _regions.pop(address)
        _libc().munmap(address, region.size)
        if not region.file.is_frozen:
            region.file.give_back((region.start, region.size))


def _freeze() -> None:
    _growing.clear()
    held = dict(_buffers.items())  # So that the collector unmaps none of them meanwhile.
    regions = [region for region in list(_regions.values()) if not region.file.is_frozen]
    for region in regions:
        region.file.is_frozen = True
    for region in (region for region in regions if region.address in held):
        try:
            region.map(mmap.MAP_PRIVATE | _MAP_NORESERVE)
        except OSError:  # The system promises no more memory. make_own still keeps writes apart.
            region.map()


def _prepare_fork() -> Callable[[bool], None]:
    if not _regions or DataLoader.__module__ not in concurrency.calling_modules():
        _freeze()
        return lambda is_child: None
    pipe, childs_end = multiprocessing.Pipe(duplex=False)
    for file in {region.file for region in list(_regions.values())}:
        file.give_back()
        file.workers.append((pipe, file.end))

    def finish(is_child: bool) -> None:
        if is_child:
            os.dup(childs_end.fileno())  # It stays open until the worker ends.
            _freeze()
        childs_end.close()

    return finish


concurrency.at_fork(_prepare_fork)
