"""Lock files, and temporary paths whose locks show whether their process is still alive.

The system drops a lock however its process ends, so a file that is left by a kill blocks nobody.

We open the files ourselves, and ``filelock`` locks the descriptors. Its ``FileLock`` class does not
suit us: it cannot lock a file that another user created, it never deletes its file on Unix, and
its fork hooks can deadlock with those in ``concurrency.py``.
"""

import contextlib
import os
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from .concurrency import in_each_child

_SUFFIX = ".lock"
_MAX_TRIES = 10
_open_locks: set["LockFile"] = set()


class LockFile:
    """An exclusive lock on an empty file, which exists only until ``release``.

    The constructor raises ``BlockingIOError`` if someone else holds the lock. If the file system
    cannot lock files, the caller goes on without a lock, and ``is_held`` is False.
    """

    def __init__(self, path: Path) -> None:
        self._path, self.is_held = path, False
        for _ in range(_MAX_TRIES):
            try:
                self._descriptor = _open(path)
            except OSError:
                return
            _open_locks.add(self)
            try:
                if not _lock(self._descriptor, path.parent):
                    self.release()
                    return
            except BlockingIOError:
                self.close()
                raise
            with contextlib.suppress(OSError):
                # The previous holder may have deleted the file since we opened it.
                self.is_held = os.path.samestat(os.fstat(self._descriptor), path.stat())
            if self.is_held:
                return
            self.close()

    def release(self) -> None:
        """Delete the file, and give up the lock."""
        if self not in _open_locks:
            return
        if sys.platform == "win32":  # Windows cannot delete a file that is open.
            self.close()
        with contextlib.suppress(OSError):
            self._path.unlink()
        self.close()

    def close(self) -> None:
        """Close this process's descriptor, but leave the file in place."""
        if self in _open_locks:
            _open_locks.remove(self)
            with contextlib.suppress(OSError):
                os.close(self._descriptor)


def _open(path: Path) -> int:
    no_links = getattr(os, "O_NOFOLLOW", 0)
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT | no_links, 0o666)
    except PermissionError:  # It is another user's file. Only NFS needs write access to lock it.
        return os.open(path, os.O_RDONLY | no_links)


def _lock(descriptor: int, folder: Path) -> bool:
    """Lock an open file in ``folder``, and return False if the folder allows no locks.

    Raises ``BlockingIOError`` if someone else holds the lock.
    """
    from filelock import lock_descriptor  # Imported here, to keep ``import layerwise`` fast.

    try:
        if lock_descriptor(descriptor, blocking=False):
            return True
    except OSError:
        return False
    # filelock gives the same answer if all locks are denied. A new file, which nobody can have
    # locked, shows whether that is so.
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder) as new:
        if not lock_descriptor(new.fileno(), blocking=False):
            return False
    raise BlockingIOError


def _close_all() -> None:
    """Close a forked child's copies of the locks, which would outlive a killed parent."""
    for lock in list(_open_locks):
        lock.close()


in_each_child(_close_all)


@contextlib.contextmanager
def temporary_path(folder: Path, prefix: str, suffix: str = "") -> Iterator[Path]:
    """Yield a new path for a file or folder, and delete that afterwards.

    If the process is killed, a later call of ``remove_abandoned`` deletes it.
    """
    lock = None
    while lock is None:
        path = folder / f"{prefix}{secrets.token_hex(4)}{suffix}"
        with contextlib.suppress(BlockingIOError):  # Another process is clearing it up.
            lock = LockFile(_lock_of(path))
    try:
        yield path
    finally:
        _remove(path)
        lock.release()


def remove_abandoned(folder: Path, prefix: str, min_seconds: float = 0) -> None:
    """Delete the temporary paths with this prefix whose processes have ended.

    A path without a working lock counts as abandoned if it has not changed for ``min_seconds``.
    """
    for name in {found.name.removesuffix(_SUFFIX) for found in folder.glob(f"{prefix}*")}:
        path = folder / name
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            lock = LockFile(_lock_of(path)) if _lock_of(path).exists() else None
            if lock:
                stack.callback(lock.close)
            has_ended = lock and lock.is_held
            if has_ended or not min_seconds or time.time() - path.stat().st_mtime > min_seconds:
                _remove(path)
                if lock and not path.exists():  # An orphaned compiler may still be writing.
                    lock.release()


def _lock_of(path: Path) -> Path:
    """Return the path of the lock file for ``path``. It is separate, as HDF5 locks its files."""
    return path.with_name(path.name + _SUFFIX)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
