"""Writes a file so that its path always holds either the old one or the new one, whole."""

import contextlib
import errno
import gzip
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from ..distributed.rendezvous import rank_and_size
from ..errors import CheckpointError


class Destination:
    """A path that is written atomically.

    A write deletes the partial files that earlier ones left, for any path of the same ``family``.
    """

    def __init__(self, path: str | os.PathLike[str], family: str | None = None) -> None:
        given = Path(os.path.expanduser(path))
        self._is_compressed = given.suffix.lower() == ".gz"
        self.path = Path(os.path.realpath(given))  # A link stays one, and a chdir changes nothing.
        tag = hashlib.sha256(os.fsencode(family or self.path.name)).hexdigest()[:12]
        rank, _ = rank_and_size()  # Processes that share a path must not delete each other's files.
        self._partial_prefix = f".layerwise-{tag}{rank or ''}-"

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
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            if self.path.exists():
                shutil.copymode(self.path, partial)
            partial.replace(self.path)
            self._sync_folder()

    @contextlib.contextmanager
    def _partial(self) -> Iterator[Path]:
        """Yield a new, empty file beside the target, and delete it afterwards."""
        partial = self.path.parent / f"{self._partial_prefix}{secrets.token_hex(4)}.partial"
        try:
            self._require_replaceable()
            for leftover in self.path.parent.glob(f"{self._partial_prefix}*.partial"):
                leftover.unlink(missing_ok=True)
            partial.touch(exist_ok=False)
            try:
                yield partial
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            raise CheckpointError(f"cannot write {self.path}: {_explain(error)}") from error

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


def _explain(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "the disk is full. Any earlier file there is whole. Free space, or use another disk."
    if error.errno == errno.ENOENT:
        return "its folder does not exist. Create it, or choose another path."
    return f"{error.strerror or error}. Any earlier file there is whole. Choose another path."
