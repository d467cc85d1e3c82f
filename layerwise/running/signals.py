"""Holds Ctrl-C and SIGTERM back until the run is at a point where it can be saved."""

import signal
import threading
from typing import Any


class Interrupts:
    """While held, signals are only noted in ``pending``. Only the main thread can hold."""

    def __init__(self) -> None:
        self.pending: list[int] = []
        self._previous: dict[int, Any] = {}

    def hold(self) -> None:
        if self._previous or threading.current_thread() is not threading.main_thread():
            return
        for number in signal.SIGINT, signal.SIGTERM:
            # None is a handler from outside Python, which could not be put back.
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                self._previous[number] = signal.signal(number, self._note)

    @property
    def is_fatal(self) -> bool:
        """Whether delivery will end the process at once, with no exception on the way."""
        return any(self._previous.get(number) is signal.SIG_DFL for number in self.pending)

    def release(self) -> None:
        """Put the caller's handlers back; Ctrl-C's last, as it may raise at once."""
        while self._previous:
            signal.signal(*self._previous.popitem())

    def deliver(self) -> None:
        """Run the caller's handlers for what was noted. By default, they do not return."""
        self.release()
        if self.pending:
            number = self.pending.pop(0)
            try:
                signal.raise_signal(number)
            finally:
                self.deliver()

    def _note(self, number: int, frame: object) -> None:
        if number not in self.pending:
            self.pending.append(number)
