"""The host's memory and disk: large allocations and scratch files."""

import contextlib
import ctypes
import errno
import functools
import itertools
import math
import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from ..core.errors import ConfigurationError
from ..core.units import format_bytes

_MAPPED_FROM_BYTES = 2**21
_MAX_REUSED_BYTES = 2**24  # Larger tiles belong to large batches, whose time is in products.
_HEAP_BLOCK_BYTES = 120 * 1024
_mappings_made = itertools.count()


def zeros(
    shape: tuple[int, ...], dtype: torch.dtype, allocate: Callable[[int], Any] | None = None
) -> Tensor:
    """Return a long-lived tensor of zeros, in memory or in the bytes that ``allocate`` gives.

    A large one is a mapping of its own, so that freeing it returns the memory to the system.
    """
    count = math.prod(shape)
    is_large = count * dtype.itemsize >= _MAPPED_FROM_BYTES
    if allocate is None and not is_large:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    # On huge pages, tensors at the same offset compete for cache sets, which makes the update three
    # times slower. So we stagger them, by multiples of 64 bytes: the rounding of a matrix product
    # depends on the alignment.
    offset = next(_mappings_made) % 61 * 73 * 64 if is_large else 0
    size = offset + count * dtype.itemsize
    memory = (allocate or map_memory)(size)
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has huge pages on request.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype, offset=offset, count=count).view(shape)


@functools.lru_cache(maxsize=16)
def keep_freed_memory(size: int) -> None:
    """Make malloc reuse freed blocks of up to ``size`` bytes, to avoid page faults on new ones.

    Once a block of that size has been freed, glibc raises its mmap threshold to it, and keeps up to
    twice as much free memory. Our block is never touched, so it costs nothing.
    """
    torch.empty(min(size, _MAX_REUSED_BYTES), dtype=torch.uint8, device="cpu")


def release_freed_memory() -> None:
    """Give the gaps in malloc's heap back to the system. Only glibc has this call."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def release_threads_memory(size: int) -> None:
    """Return the memory that this thread has freed to the system. Other threads cannot reuse it.

    ``malloc_trim`` releases the gaps in a thread's heap, but never its free end. So we allocate
    ``size`` bytes in small, untouched blocks, and free all but the last. The end is then a gap.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
        count = size // _HEAP_BLOCK_BYTES + 1
        blocks = sorted(libc.malloc(_HEAP_BLOCK_BYTES) or 0 for _ in range(count))
        for block in blocks[:-1]:
            libc.free(block)
        release_freed_memory()
        libc.free(blocks[-1])


def map_memory(size: int) -> mmap.mmap:
    """Return an anonymous mapping of ``size`` bytes, or raise ``MemoryError``."""
    # A forked child must get its own copy. Windows cannot fork, and would charge for that twice.
    access = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
    try:
        return mmap.mmap(-1, size, access=access)
    except OSError as error:
        raise MemoryError(f"the host cannot give {format_bytes(size)}") from error


def map_scratch_file(size: int, folder: Path) -> mmap.mmap:
    """Return a mapping of a new file of ``size`` bytes in ``folder``.

    The file has no name, so the system removes it however the process ends.
    """
    with (
        scratch_errors(size, folder),
        tempfile.TemporaryFile(dir=folder, prefix="layerwise-", buffering=0) as file,
    ):
        reserve(file, size)  # Otherwise a write to the mapping could get SIGBUS on a full disk.
        return mmap.mmap(file.fileno(), size)


@contextlib.contextmanager
def scratch_errors(size: int, folder: Path) -> Iterator[None]:
    """Turn an ``OSError`` from storing ``size`` bytes in ``folder`` into an error with advice."""
    try:
        yield
    except OSError as error:
        is_out_of_files = error.errno == errno.EMFILE
        advice = "Raise ulimit -n." if is_out_of_files else "Choose another scratch_dir."
        raise ConfigurationError(
            f"cannot keep {format_bytes(size)} in {folder}: {error.strerror}. {advice}"
        ) from error


def reserve(file: IO[bytes], size: int) -> None:
    """Allocate ``size`` more bytes of real disk to a file whose position is at its end."""
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), file.tell(), size)
            return
    except OSError as error:  # Any other error means that the file system lacks the call.
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
    file.writelines(bytes(min(2**20, size - done)) for done in range(0, size, 2**20))
    file.flush()
