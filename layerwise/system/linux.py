"""The memory limits of Linux that psutil does not report: cgroups and the commit limit."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_ROOT = Path("/")
# Above memory.high a process is not killed, but it is throttled almost to a stop.
_LIMIT_FILES = {"cgroup": ("memory.limit_in_bytes",), "cgroup2": ("memory.max", "memory.high")}
_NO_LIMIT_FROM = 2**62  # Version 1 reports a missing limit as a huge number.


class _Mount(NamedTuple):
    """A cgroup hierarchy of version ``kind``, whose folder ``root`` is mounted at ``point``."""

    root: PurePosixPath
    point: Path
    kind: str


def free_under_commit_limit() -> Iterator[int]:
    """Yield the bytes that the system can still commit, if overcommit is turned off."""
    if _number(_ROOT / "proc/sys/vm/overcommit_memory") == 2:
        info = _table(_ROOT / "proc/meminfo")
        yield info["CommitLimit"] - info["Committed_AS"]


def free_in_cgroups(own_bytes: int) -> Iterator[int]:
    """Yield the free bytes of the process's memory cgroup and its ancestors, if they have limits.

    If a cgroup does not report its usage, we assume that it holds only the process's ``own_bytes``.
    """
    for controllers, path in re.findall(r"(?m)^\d+:(.*?):(.*)", _text(_ROOT / "proc/self/cgroup")):
        if controllers and "memory" not in controllers.split(","):
            continue
        kind = "cgroup" if controllers else "cgroup2"
        for mount in (each for each in _memory_mounts(_ROOT) if each.kind == kind):
            # A container sees only a branch of the hierarchy, and the path may lie outside it.
            own = PurePosixPath(path)
            own = own.relative_to(mount.root if own.is_relative_to(mount.root) else own)
            for each in own, *own.parents:
                yield from _free_in_cgroup(mount.point / each, kind, each == own, own_bytes)


def _free_in_cgroup(folder: Path, kind: str, is_own: bool, own_bytes: int) -> Iterator[int]:
    """Yield a cgroup's limit, if it has one, minus the memory that the kernel cannot reclaim."""
    limits = [limit for name in _LIMIT_FILES[kind] if (limit := _number(folder / name)) is not None]
    # memory.stat is slow to read. We always read the one of our own cgroup in version 1, because
    # it also reports the limits of ancestors that a container cannot see.
    if not limits or (min(limits) >= _NO_LIMIT_FROM and not is_own):
        return
    stat = _table(folder / "memory.stat")
    limit = min(*limits, stat.get("hierarchical_memory_limit", _NO_LIMIT_FROM))
    used = _number(folder / "memory.current") or _number(folder / "memory.usage_in_bytes")
    # In version 1, only the totals include the child cgroups.
    cache = sum(stat.get(f"total_{x}", stat.get(x, 0)) for x in ("active_file", "inactive_file"))
    yield limit - (max(0, used - cache) if used and stat else own_bytes)


@functools.cache
def _memory_mounts(root: Path) -> list[_Mount]:
    """Return the mounted cgroup hierarchies that control memory. psutil omits a mount's root."""
    pattern = r"(?m)^\d+ \d+ \S+ (\S+) (\S+) .*? - (cgroup2?) .* (\S+)$"
    mounts = {}  # A later mount hides an earlier one at the same point.
    for inner, outer, kind, options in re.findall(pattern, _text(root / "proc/self/mountinfo")):
        if kind == "cgroup2" or "memory" in options.split(","):
            point = root / _unescaped(outer).lstrip("/")
            mounts[point] = _Mount(PurePosixPath(_unescaped(inner)), point, kind)
    return list(mounts.values())


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _table(path: Path) -> dict[str, int]:
    """Return the sizes, in bytes, of lines such as ``CommitLimit: 12 kB`` or ``anon 4096``."""
    lines = re.findall(r"(?m)^(\w+):?[ \t]+(\d+)( kB)?$", _text(path))
    return {name: int(size) * (1024 if unit else 1) for name, size, unit in lines}


def _number(path: Path) -> int | None:
    text = _text(path).strip()
    return int(text) if text.isdigit() else None


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
