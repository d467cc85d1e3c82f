"""Lock files, and temporary paths whose locks tell whether their process is still alive.

The system drops a lock however its process ends, so a file that a kill leaves blocks nobody.
"""

import contextlib
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from .concurrency import in_each_child

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_SUFFIX = ".lock"
_MAX_TRIES = 10
_open_locks: set["FileLock"] = set()


class FileLock:
    """An exclusive lock on an empty file, which is there only until ``release``.

    Making it raises ``BlockingIOError`` if it is taken. On a file system that has no locks it
    guards nothing, and ``is_real`` is False.
    """

    def __init__(self, path: Path) -> None:
        self._path, self.is_real = path, False
        for _ in range(_MAX_TRIES):
            try:
                self._descriptor = _open(path)
            except OSError:
                return
            _open_locks.add(self)
            try:
                _lock(self._descriptor)
                # Its last holder may have deleted the file since we opened it.
                self.is_real = os.path.samestat(os.fstat(self._descriptor), path.stat())
            except BlockingIOError:
                self.forget()
                raise
            except FileNotFoundError:
                pass
            except OSError:
                self.release()
                return
            if self.is_real:
                return
            self.forget()

    def release(self) -> None:
        """Delete the file, and give up the lock."""
        if self not in _open_locks:
            return
        if sys.platform == "win32":  # It deletes no file that anyone has open.
            self.forget()
        with contextlib.suppress(OSError):
            self._path.unlink()
        self.forget()

    def forget(self) -> None:
        """Close this process's descriptor, and leave the file."""
        if self in _open_locks:
            _open_locks.remove(self)
            with contextlib.suppress(OSError):
                os.close(self._descriptor)


def _open(path: Path) -> int:
    no_links = getattr(os, "O_NOFOLLOW", 0)
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT | no_links, 0o666)
    except PermissionError:  # Another user's file. Only NFS needs to write in order to lock.
        return os.open(path, os.O_RDONLY | no_links)


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError as error:
            raise BlockingIOError from error
    else:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _forget_all() -> None:
    """Keep a forked child, such as a loader's worker, from holding locks past its parent's end."""
    for lock in list(_open_locks):
        lock.forget()


in_each_child(_forget_all)


@contextlib.contextmanager
def temporary_path(folder: Path, prefix: str, suffix: str = "") -> Iterator[Path]:
    """Yield a new path for a file or folder, and delete that afterwards.

    After a kill, ``remove_abandoned`` deletes it.
    """
    lock = None
    while lock is None:
        path = folder / f"{prefix}{secrets.token_hex(4)}{suffix}"
        with contextlib.suppress(BlockingIOError):  # Someone took it for an abandoned one.
            lock = FileLock(_lock_of(path))
    try:
        yield path
    finally:
        _remove(path)
        lock.release()


def remove_abandoned(folder: Path, prefix: str, min_seconds: float = 0) -> None:
    """Delete the temporary paths with this prefix whose processes have ended.

    Where no lock tells, those count as abandoned that have not changed for ``min_seconds``.
    """
    for name in {found.name.removesuffix(_SUFFIX) for found in folder.glob(f"{prefix}*")}:
        path = folder / name
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            lock = FileLock(_lock_of(path)) if _lock_of(path).exists() else None
            if lock:
                stack.callback(lock.forget)
            is_known = lock and lock.is_real
            if is_known or not min_seconds or time.time() - path.stat().st_mtime > min_seconds:
                _remove(path)
                if lock and not path.exists():  # An orphaned compiler may still be writing.
                    lock.release()


def _lock_of(path: Path) -> Path:
    """Return the path of a lock beside ``path``. HDF5 would want one on the file itself."""
    return path.with_name(path.name + _SUFFIX)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
