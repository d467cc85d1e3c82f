"""The scratch files of stores. Many stores share a file, and no two processes write to one.

A fork freezes each file: both processes remap it copy-on-write, so neither sees the other's writes.
But pages that are written then stay in memory. To keep to its budget, a process therefore calls
``make_own`` before it writes, which copies the store to a new file. When the child is a
``DataLoader``'s worker, only the child freezes the files, so the parent has nothing to copy.
"""

import bisect
import contextlib
import ctypes
import functools
import inspect
import mmap
import multiprocessing
import os
import sys
import tempfile
import traceback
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
# A file only grows. If the file system cannot punch holes, the space is freed only with the file's
# last store, so files are kept small there.
_MAX_BYTES, _MAX_BYTES_WITHOUT_HOLES = 2**40, 2**26


class _File:
    """An unnamed temporary file, which is closed when its last region is freed."""

    def __init__(self, folder: Path) -> None:
        self._stream = tempfile.TemporaryFile(dir=folder, prefix="layerwise-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._stream.close).atexit = False
        self.folder, self.descriptor, self.is_frozen = folder, self._stream.fileno(), False
        self.end = 0
        # For each DataLoader worker: a pipe that closes when it exits, and ``end`` at its fork.
        self.workers: list[tuple[Connection, int]] = []
        self._unused: list[tuple[int, int]] = []
        self._stream.truncate(1)
        self.max_bytes = _MAX_BYTES if self._punch(0, 1) else _MAX_BYTES_WITHOUT_HOLES

    def append(self, size: int) -> int:
        """Add ``size`` bytes of zeros, and return where they start."""
        self.give_back()
        start = self._stream.seek(self.end)
        try:
            host.reserve(self._stream, size)  # Else a full disk would kill the process later.
        except OSError:
            self._stream.truncate(start)
            raise
        self.end += size + -size % mmap.ALLOCATIONGRANULARITY
        return start

    def give_back(self, *unused: tuple[int, int]) -> None:
        """Free these (start, size) ranges on disk, as soon as no other process can read them."""
        self.workers = [(pipe, end) for pipe, end in self.workers if not pipe.poll()]
        workers_end = max((end for _, end in self.workers), default=0)
        shared_end = self.end if self.is_frozen else workers_end
        waiting, self._unused = [*self._unused, *unused], []
        for start, size in waiting:
            if start < shared_end:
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
_addresses: list[int] = []  # The keys of both dicts, sorted.
_growing = weakref.WeakValueDictionary[Path, _File]()  # The file for each folder's next store.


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
    if not hasattr(os, "fork"):  # Windows cannot fork, and has enough handles for a file each.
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
    """Copy the buffer that contains ``address`` to a new file, if a fork has frozen its own."""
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
        with contextlib.suppress(OSError):  # If it has hit a size limit, a new file may work.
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
    held = dict(_buffers.items())  # Keeps the garbage collector from unmapping them meanwhile.
    regions = [region for region in list(_regions.values()) if not region.file.is_frozen]
    for region in regions:
        region.file.is_frozen = True
    for region in (region for region in regions if region.address in held):
        try:
            region.map(mmap.MAP_PRIVATE | _MAP_NORESERVE)
        except OSError:  # The commit limit is reached. make_own still keeps the writes apart.
            region.map()


def _is_forking_loader_worker() -> bool:
    """Return whether this fork comes from a ``DataLoader``.

    Only the call stack shows that: torch has no hook, and the loader may be in the user's own loop.
    """
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") == DataLoader.__module__ for frame, _ in frames)


def _prepare_fork() -> Callable[[bool], None]:
    if not _regions or not _is_forking_loader_worker():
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
