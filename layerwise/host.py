"""The host's memory and disk: large allocations, scratch files, and how much room there is."""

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
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from .errors import ConfigurationError
from .units import format_bytes

UNLIMITED = 2**62

_MAPPED_FROM_BYTES = 2**21
_MAX_REUSED_BYTES = 2**24  # Larger tiles belong to large batches, whose time is in products.
_mappings_made = itertools.count()


def zeros(shape: tuple[int, ...], dtype: torch.dtype, folder: Path | None = None) -> Tensor:
    """Return a long-lived tensor of zeros, in a scratch file if given a folder.

    A large one is a mapping of its own, so that freeing it returns the memory to the system.
    """
    count = math.prod(shape)
    is_large = count * dtype.itemsize >= _MAPPED_FROM_BYTES
    if folder is None and not is_large:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    # On huge pages, tensors that start alike share cache sets, which made the update three times
    # slower. Multiples of 64 bytes keep the alignment, and with it every bit of a product.
    offset = next(_mappings_made) % 61 * 73 * 64 if is_large else 0
    size = offset + count * dtype.itemsize
    memory = map_scratch_file(size, folder) if folder else map_memory(size)
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has huge pages on request.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype, offset=offset, count=count).view(shape)


@functools.lru_cache(maxsize=16)
def keep_freed_memory(size: int) -> None:
    """Have malloc reuse blocks of up to ``size`` bytes, and not fault them in afresh each time.

    glibc does so, and keeps up to twice as much, once a block of that size has been freed. This
    one is never touched, so it costs nothing.
    """
    torch.empty(min(size, _MAX_REUSED_BYTES), dtype=torch.uint8, device="cpu")


def release_freed_memory() -> None:
    """Give the gaps in malloc's heap back to the system. Only glibc has this call."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def map_memory(size: int) -> mmap.mmap:
    """Return an anonymous mapping of ``size`` bytes, or raise ``MemoryError``."""
    try:
        return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"the host cannot give {format_bytes(size)}") from error


def scratch_folder(*given: Path | None) -> Path:
    """Return the first folder that is given, or else the system's temporary one."""
    return next(filter(None, given), None) or Path(tempfile.gettempdir())


def map_scratch_file(size: int, folder: Path) -> mmap.mmap:
    """Return a mapping of a new file of ``size`` bytes in ``folder``.

    The file has no name, so the system removes it however the process ends.
    """
    try:
        with tempfile.TemporaryFile(dir=folder, prefix="layerwise-", buffering=0) as file:
            reserve(file, size)  # Or writing to the mapping would kill the process on a full disk.
            return mmap.mmap(file.fileno(), size)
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


def anonymous_bytes() -> int:
    """Return the process's resident memory that no file backs. Outside Linux, return 0."""
    pages = _words("/proc/self/statm")
    return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE if pages else 0


def free_bytes() -> int:
    """Return what the process can still take without swapping or passing its container's limit."""
    info, limit = _words("/proc/meminfo"), _words("/sys/fs/cgroup/memory.max")
    if b"MemAvailable:" not in info:
        has_total = "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ())
        return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE * 2 // 3 if has_total else UNLIMITED
    available = 1024 * int(info[info.index(b"MemAvailable:") + 1])
    if limit and limit[0].isdigit():
        return min(available, int(limit[0]) - anonymous_bytes())
    return available


def _words(path: str) -> list[bytes]:
    try:
        return Path(path).read_bytes().split()
    except OSError:
        return []
