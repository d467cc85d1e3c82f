"""How much memory the process may still take, and which folders are on a real disk.

psutil is imported inside the functions, to keep ``import layerwise`` fast.
"""

import functools
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import linux

UNLIMITED = 2**62

_IS_LINUX = sys.platform == "linux"
_VAR_TMP = Path("/var/tmp")  # It must survive a reboot, so systems keep it on a disk.


def free_bytes() -> int:
    """Return how much the process can still allocate without swapping, failing or being killed."""
    import psutil

    free = [int(psutil.virtual_memory().available)]
    if _IS_LINUX:
        free += [_free_under_rlimit("RLIMIT_DATA", "data"), free_address_space()]
        free += [*linux.free_under_commit_limit(), *linux.free_in_cgroups(anonymous_bytes())]
    return max(0, min(free))


def free_address_space() -> int:
    """Return the bytes left under ``ulimit -v``. Unlike other limits, it counts mapped files."""
    return _free_under_rlimit("RLIMIT_AS", "vms") if _IS_LINUX else UNLIMITED


def anonymous_bytes() -> int:
    """Return the process's memory that no file backs. On macOS, all resident memory counts."""
    memory = _process(os.getpid()).memory_info()
    if hasattr(memory, "private"):  # Only Windows reports it.
        return int(memory.private)
    return int(memory.rss - getattr(memory, "shared", 0))


def file_mappings() -> Callable[[int], bool]:
    """Return a test of whether an address now lies in a mapped file. Only Linux can tell."""
    maps = _process(os.getpid()).memory_maps(grouped=False) if _IS_LINUX else []
    spans = [[int(x, 16) for x in each.addr.split("-")] for each in maps if each.path[0] == "/"]
    return lambda address: any(start <= address < end for start, end in spans)


def scratch_folder(*given: Path | None) -> Path:
    """Return the first folder that is given, or else a temporary one, on a disk if there is one."""
    if folder := next(filter(None, given), None):
        return folder
    usual = Path(tempfile.gettempdir())
    is_better = is_in_memory(usual) and os.access(_VAR_TMP, os.W_OK) and not is_in_memory(_VAR_TMP)
    return _VAR_TMP if is_better else usual


def is_in_memory(folder: Path) -> bool:
    """Return whether ``folder`` is on a RAM disk. Those are recognized only on Linux."""
    real, kinds = Path(os.path.realpath(folder)), _file_systems() if _IS_LINUX else {}
    kind = next((kinds[path] for path in (real, *real.parents) if path in kinds), None)
    return kind in ("tmpfs", "ramfs", "devtmpfs")


@functools.cache
def _process(pid: int) -> Any:
    """Return psutil's handle, which is slow to make. Caching by ``pid`` gives a fork its own."""
    import psutil

    return psutil.Process(pid)


def _free_under_rlimit(rlimit: str, counter: str) -> int:
    """Return an rlimit minus the ``counter`` of ``memory_info`` that it applies to."""
    import psutil

    process = _process(os.getpid())
    soft, _ = process.rlimit(getattr(psutil, rlimit))
    if soft == psutil.RLIM_INFINITY:
        return UNLIMITED
    return max(0, int(soft - getattr(process.memory_info(), counter)))


@functools.cache
def _file_systems() -> dict[Path, str]:
    """Return the type of file system at each mount point. A later mount hides an earlier one."""
    import psutil

    return {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
