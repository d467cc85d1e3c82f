"""The machine's limits on memory and disk: how much the process may take, and where.

Linux states them in ``/proc`` and ``/sys``. Other systems are asked through psutil.
"""

import functools
import mmap
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

UNLIMITED = 2**62

_IS_LINUX = sys.platform == "linux"
_ROOT = Path("/")
_LASTING_TEMPORARY_FOLDER = "var/tmp"  # It outlives a reboot, so systems keep it on a disk.
# Above memory.high, a process is not killed, but all but stopped.
_LIMIT_FILES = {"cgroup": ("memory.limit_in_bytes",), "cgroup2": ("memory.max", "memory.high")}


class _Mount(NamedTuple):
    """A file system of some ``kind``, whose folder ``root`` is seen at ``point``."""

    root: PurePosixPath
    point: Path
    kind: str
    options: list[str]


def free_bytes() -> int:
    """Return what the process can still take without swapping, being refused or being killed."""
    if not _IS_LINUX:
        import psutil

        return int(psutil.virtual_memory().available)
    rlimits = _room_under_rlimit("data size", "VmData"), free_address_space()
    return max(0, min(_room_in_system(), *_room_in_cgroups(), *rlimits))


def free_address_space() -> int:
    """Return what ``ulimit -v`` leaves. Unlike the other limits, it counts mapped files too."""
    return _room_under_rlimit("address space", "VmSize")


def anonymous_bytes() -> int:
    """Return the process's memory that no file backs. On macOS, all that is resident counts."""
    if not _IS_LINUX:
        import psutil

        memory = psutil.Process().memory_info()
        return int(getattr(memory, "private", memory.rss))
    pages = _text(_ROOT / "proc/self/statm").split()
    return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE if pages else 0


def scratch_folder(*given: Path | None) -> Path:
    """Return the first folder that is given, or else a temporary one, on a disk if there is one."""
    if folder := next(filter(None, given), None):
        return folder
    usual, lasting = Path(tempfile.gettempdir()), _ROOT / _LASTING_TEMPORARY_FOLDER
    is_better = is_in_memory(usual) and os.access(lasting, os.W_OK) and not is_in_memory(lasting)
    return lasting if is_better else usual


def is_in_memory(folder: Path) -> bool:
    """Return whether files in ``folder`` take memory, not disk. Only Linux tells."""
    real, mounts = Path(os.path.realpath(folder)), _mounts(_ROOT)
    nearest = next((mounts[path] for path in (real, *real.parents) if path in mounts), None)
    return nearest is not None and nearest.kind in ("tmpfs", "ramfs", "devtmpfs")


def _room_in_system() -> int:
    info = _table(_ROOT / "proc/meminfo")
    if "MemAvailable" not in info:
        return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE * 2 // 3
    if _number(_ROOT / "proc/sys/vm/overcommit_memory") == 2:  # It promises only what it has.
        return min(info["MemAvailable"], info["CommitLimit"] - info["Committed_AS"])
    return info["MemAvailable"]


def _room_under_rlimit(name: str, counter: str) -> int:
    soft = re.search(rf"Max {name} +(\d+)", _text(_ROOT / "proc/self/limits"))
    if not soft:
        return UNLIMITED
    return max(0, int(soft[1]) - _table(_ROOT / "proc/self/status").get(counter, 0))


def _room_in_cgroups() -> Iterator[int]:
    """Yield the room in the process's memory cgroup and in those above it, in either version."""
    for controllers, path in re.findall(r"(?m)^\d+:(.*?):(.*)", _text(_ROOT / "proc/self/cgroup")):
        is_v1, is_v2 = "memory" in controllers.split(","), not controllers
        kind = "cgroup2" if is_v2 else "cgroup"
        for mount in _mounts(_ROOT).values() if is_v1 or is_v2 else ():
            if mount.kind == kind and (is_v2 or "memory" in mount.options):
                # A container sees only a branch of the tree, which the path may lie outside.
                own = PurePosixPath(path)
                own = own.relative_to(mount.root if own.is_relative_to(mount.root) else own)
                for each in own, *own.parents:
                    yield _room_in_cgroup(mount.point / each, _LIMIT_FILES[kind], each == own)


def _room_in_cgroup(folder: Path, names: tuple[str, ...], is_own: bool) -> int:
    """Return a cgroup's limit, less what its processes hold and the kernel cannot reclaim."""
    limits = [limit for name in names if (limit := _number(folder / name)) is not None]
    # Statistics are slow to read. In version 1, a process's own also tell of limits out of sight.
    if not limits or (min(limits) >= UNLIMITED and not is_own):
        return UNLIMITED
    stat = _table(folder / "memory.stat")
    limit = min(*limits, stat.get("hierarchical_memory_limit", UNLIMITED))
    used = _number(folder / "memory.current") or _number(folder / "memory.usage_in_bytes")
    if not (used and stat):
        return limit - anonymous_bytes()
    # In version 1, only the totals include the cgroups below.
    cache = (stat.get(f"total_{x}", stat.get(x, 0)) for x in ("active_file", "inactive_file"))
    return limit - max(0, used - sum(cache))


@functools.cache
def _mounts(root: Path) -> dict[Path, _Mount]:
    """Return the mounts by their points. Of several at one point, the last hides the others."""
    mounts = {}
    for line in _text(root / "proc/self/mountinfo").split("\n"):
        if fields := re.fullmatch(r"\d+ \d+ \S+ (\S+) (\S+) .*? - (\S+) .* (\S+)", line):
            inner, outer, kind, options = map(_unescaped, fields.groups())
            point = root / outer.lstrip("/")
            mounts[point] = _Mount(PurePosixPath(inner), point, kind, options.split(","))
    return mounts


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _table(path: Path) -> dict[str, int]:
    """Return the sizes, in bytes, of lines such as ``MemFree: 12 kB`` or ``anon 4096``."""
    lines = re.findall(r"(?m)^(\w+):?[ \t]+(\d+)( kB)?$", _text(path))
    return {name: int(size) * (1024 if unit else 1) for name, size, unit in lines}


def _number(path: Path) -> int | None:
    text = _text(path).strip()
    return int(text) if text.isdigit() else None


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()) if _IS_LINUX else ""
    except OSError:
        return ""
