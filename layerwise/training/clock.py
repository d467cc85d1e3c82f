"""Ends a stage within its part of ``time_limit``."""

import time

from ..distributed.group import ProcessGroup


class Clock:
    """Tracks the time of one stage. All processes follow the main process's clock."""

    def __init__(self, seconds: float, group: ProcessGroup) -> None:
        self._seconds, self._group = seconds, group
        self._started = self._ticked = time.monotonic()
        self._reserve = 0.0
        self.used = 0.0  # The share of the time for updates that has passed.

    def reserve(self, seconds: float) -> None:
        """Set time aside for the stage's end, given how long its start or a validation took."""
        self._reserve, self._ticked = max(self._reserve, 2 * seconds), time.monotonic()

    def is_up(self) -> bool:
        """Return whether the batch that has just ended has to be the last."""
        now = time.monotonic()
        batch_seconds, self._ticked = now - self._ticked, now
        available = 0.97 * self._seconds - self._reserve - batch_seconds
        used = (now - self._started) / available if available > 0 else 1.0
        self.used = float(self._group.from_main("the time", used))
        return self.used >= 1
