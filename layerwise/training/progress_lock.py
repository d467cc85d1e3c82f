"""Keeps a second run from using a progress file while the first one does."""

import contextlib
from collections.abc import Iterator
from typing import ClassVar

from ..checkpoint.atomic import Destination
from ..core.errors import CheckpointError
from ..system.concurrency import PROGRESS_FILES, in_each_child
from ..system.locks import LockFile


class ProgressLock:
    """A run's lock on its progress file. There is none if each save gets a new, timestamped name.

    A run that is paused in ``itertrain`` may have been abandoned. So while it is idle, a newer run
    in the same process may share its lock.
    """

    _holders: ClassVar[dict["ProgressLock", LockFile]] = {}

    def __init__(self, destination: Destination | None) -> None:
        self._destination, self._is_idle = destination, False
        self.was_shared = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Lock the file for the block, or raise if another run has locked it."""
        with PROGRESS_FILES:
            if self._destination:
                self._holders[self] = self._take(self._destination)
        try:
            yield
        finally:
            self.release()

    @contextlib.contextmanager
    def idling(self) -> Iterator[None]:
        """Mark the run as idle for the block, in which it is paused in ``itertrain``."""
        self._is_idle = True
        try:
            yield
        finally:
            self._is_idle = False

    def _take(self, destination: Destination) -> LockFile:
        path, holders = destination.path, self._holders.copy()
        others = [run for run in holders if run._destination and run._destination.path == path]
        if not others:
            with contextlib.suppress(BlockingIOError):
                return LockFile(destination.lock_path)
        elif all(other._is_idle for other in others):
            for other in others:
                other.was_shared = True
            return holders[others[0]]
        raise CheckpointError(
            f"another run, in {'this' if others else 'another'} process, is saving its progress to "
            f"{path}. Wait for it or end it, or give each run its own save_progress."
        )

    def release(self) -> None:
        """Give up this run's share of the lock. The last run to do so unlocks the file."""
        with PROGRESS_FILES:
            lock = self._holders.pop(self, None)
            if lock and lock not in list(self._holders.values()):
                lock.release()

    @classmethod
    def forget_all(cls) -> None:
        """Forget the parent's locks in a forked child."""
        cls._holders = {}


in_each_child(ProgressLock.forget_all)
