"""Keeps a second run from using a progress file while the first one does."""

import contextlib
from collections.abc import Iterator
from typing import ClassVar

from ..checkpoint.atomic import Destination
from ..core.errors import CheckpointError
from ..system.concurrency import PROGRESS_FILES, in_each_child
from ..system.locks import FileLock


class ProgressLock:
    """A run's hold on its progress file. One that names each file by the time has none to hold.

    A run that waits in ``itertrain`` may have been abandoned. So while it is idle, another run
    of the same process may share its lock.
    """

    _holders: ClassVar[dict["ProgressLock", FileLock]] = {}

    def __init__(self, destination: Destination | None) -> None:
        self._destination, self._is_idle = destination, False
        self.was_shared = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Hold the file, or raise if another run does."""
        with PROGRESS_FILES:
            if self._destination:
                self._holders[self] = self._take(self._destination)
        try:
            yield
        finally:
            self.release()

    @contextlib.contextmanager
    def idling(self) -> Iterator[None]:
        """Mark the time for which the run waits in ``itertrain``."""
        self._is_idle = True
        try:
            yield
        finally:
            self._is_idle = False

    def _take(self, destination: Destination) -> FileLock:
        path, holders = destination.path, self._holders.copy()
        others = [run for run in holders if run._destination and run._destination.path == path]
        if not others:
            with contextlib.suppress(BlockingIOError):
                return FileLock(destination.lock_path)
        elif all(other._is_idle for other in others):
            for other in others:
                other.was_shared = True
            return holders[others[0]]
        raise CheckpointError(
            f"another run, in {'this' if others else 'another'} process, is saving its progress to "
            f"{path}. Wait for it or end it, or give each run its own save_progress."
        )

    def release(self) -> None:
        """Let go of the file, if it is held."""
        with PROGRESS_FILES:
            lock = self._holders.pop(self, None)
            if lock and lock not in list(self._holders.values()):
                lock.release()

    @classmethod
    def forget_all(cls) -> None:
        """Start a forked child with no holds."""
        cls._holders = {}


in_each_child(ProgressLock.forget_all)
