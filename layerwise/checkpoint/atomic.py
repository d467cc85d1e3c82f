"""Writes a file so that its path always holds a complete version, either old or new."""

import contextlib
import errno
import gzip
import hashlib
import os
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from ..core.errors import CheckpointError, warn
from ..distributed.rendezvous import rank_and_size
from ..system import locks

# On Windows, a scanner or a reader that has a file open blocks its renaming for a moment.
_RENAME_PAUSES = 0.01, 0.05, 0.2, 0.5, 1.0, 2.0
_REFUSED = errno.EACCES, errno.EPERM, errno.EBUSY
_UNSUPPORTED = errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP


class RenameRefusedError(OSError):
    """The file system keeps refusing a rename. Both files are as they were."""


class Destination:
    """A path that is written atomically.

    Each write first deletes the partial files that killed processes left behind, for all paths
    with the same ``family``.
    """

    def __init__(self, path: str | os.PathLike[str], family: str | None = None) -> None:
        given = Path(os.path.expanduser(path))
        self._is_compressed = given.suffix.lower() == ".gz"
        # Resolved now, so that we write through a symlink, and a later chdir has no effect.
        self.path = resolved(given)
        self.mode_from = self.path  # The file whose permissions the new one gets, if it exists.
        self.lock_path = self.path.parent / f"{_hidden_name(self.path.name)}.lock"
        # Each rank has its own prefix, so that none deletes another's files, even without locks.
        rank, _ = rank_and_size()
        self._partial_prefix = f"{_hidden_name(family or self.path.name)}{rank or ''}-"

    def check(self) -> None:
        """Raise now if the path cannot be written, not an hour into the run."""
        with self._partial():
            pass

    @contextlib.contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """Yield a stream whose bytes then replace the file. A name in ``.gz`` is compressed."""
        with self.replacing() as partial, partial.open("wb") as file:
            if self._is_compressed:
                # Weights hardly compress, so a higher level only costs time.
                with gzip.GzipFile("", "wb", 1, file, mtime=0) as compressed:
                    yield cast(IO[bytes], compressed)
            else:
                yield file

    @contextlib.contextmanager
    def replacing(self) -> Iterator[Path]:
        """Yield an empty file to write and close, which then takes the path's place."""
        with self._partial() as partial:
            yield partial
            _sync_file(partial)
            _copy_permissions(self._old_file() or partial, partial)
            rename(partial, self.path)
            self._sync_folder()

    @contextlib.contextmanager
    def _partial(self) -> Iterator[Path]:
        """Yield a new, empty file beside the target, and delete it afterwards."""
        folder = self.path.parent
        try:
            self._require_replaceable()
            locks.remove_abandoned(folder, self._partial_prefix)
            with locks.temporary_path(folder, self._partial_prefix, ".partial") as partial:
                # The old file may be private, so its successor is private until it is whole.
                partial.touch(0o600 if self._old_file() else 0o666, exist_ok=False)
                yield partial
        except OSError as error:
            raise CheckpointError(f"cannot write {self.path}: {_explain(error, folder)}") from error

    def _old_file(self) -> Path | None:
        return next(filter(os.path.exists, (self.path, self.mode_from)), None)

    def _require_replaceable(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_file():
            raise OSError("it is a folder or a device, not a file")
        if not os.access(self.path, os.W_OK):
            raise OSError("it is read-only")

    def _sync_folder(self) -> None:
        """Make the rename survive a power cut, on systems that can open a folder."""
        with contextlib.suppress(OSError):
            folder = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


def resolved(path: Path) -> Path:
    """Return the absolute path without links."""
    try:
        return Path(os.path.realpath(path))
    except (OSError, ValueError) as error:  # The working folder is gone, or it is no path at all.
        reason = _explain(error, path) if isinstance(error, OSError) else f"{error}."
        raise CheckpointError(f"cannot write {path}: {reason}") from error


def _copy_permissions(source: Path, target: Path) -> None:
    """Give ``target`` the group and the mode of ``source``, where the file system allows it."""
    with contextlib.suppress(OSError):
        old = source.stat()
        mode = stat.S_IMODE(old.st_mode)
        if old.st_gid != target.stat().st_gid:
            try:
                shutil.chown(target, group=old.st_gid)
            except OSError:  # The group's rights must not pass to another group.
                mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        os.chmod(target, mode)


def _hidden_name(name: str) -> str:
    return f".layerwise-{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}"


def rename(source: Path, target: Path) -> None:
    """Rename ``source`` to ``target``. If that is refused, keep trying for a few seconds."""
    for pause in *_RENAME_PAUSES, None:
        try:
            os.replace(source, target)
            return
        except OSError as error:
            if error.errno in _UNSUPPORTED:
                warn(
                    f"{target.parent} cannot rename files, so a kill during a save can damage one."
                )
                target.touch(0o600)
                _sync_file(shutil.copyfile(source, target))
                _copy_permissions(source, target)
                return
            if error.errno not in _REFUSED:
                raise
            if pause is None:
                raise RenameRefusedError(f"a rename is refused ({error.strerror})") from error
            time.sleep(pause)


def _sync_file(path: Path) -> None:
    """Write a file through to the disk, where the file system can."""
    try:
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (*_REFUSED, *_UNSUPPORTED):
            raise


def _explain(error: OSError, folder: Path) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "the disk is full. Any earlier file there is whole. Free space, or use another disk."
    if error.errno == errno.ENOENT and os.path.isdir(folder):
        return "its new file vanished. Is another process writing to the same path?"
    if error.errno == errno.ENOENT:
        return "its folder does not exist. Create it, or choose another path."
    return f"{error.strerror or error}. Any earlier file there is whole. Choose another path."
