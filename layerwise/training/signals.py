"""Holds Ctrl-C and SIGTERM back until the run is at a point where it can be saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_CHILD_ENDED = getattr(signal, "SIGCHLD", None)  # Windows has none.


def _can_set_handlers() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def before_termination(action: Callable[[], None] | None) -> Iterator[None]:
    """Run ``action`` before a SIGTERM ends the process, unless the caller handles that signal."""

    def terminate(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_IGN)
        try:
            if action:
                Interrupts().hold()
                action()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    if action and _can_set_handlers() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        if action and _can_set_handlers() and signal.getsignal(signal.SIGTERM) is terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        action = None


class Interrupts:
    """Defers signals: while held, they are only noted in ``pending``. Only the main thread can
    hold."""

    def __init__(self) -> None:
        self.pending: list[int] = []
        self._previous: dict[int, Any] = {}
        self._has_child_ended = False

    def hold(self) -> None:
        """Take over the handlers."""
        if self._previous or not _can_set_handlers():
            return
        for number in signal.SIGINT, signal.SIGTERM:
            # None is a handler from outside Python, which could not be put back.
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                self._previous[number] = signal.signal(number, self._note)
        # A DataLoader's handler raises wherever we are, when its workers get the same SIGTERM.
        if _CHILD_ENDED and callable(signal.getsignal(_CHILD_ENDED)):
            self._previous[_CHILD_ENDED] = signal.signal(_CHILD_ENDED, self._note)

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
        self.deliver_held_child()

    def deliver_held_child(self) -> None:
        """Pass on the signal that a child process has ended, if one came."""
        if self._has_child_ended and _CHILD_ENDED and not self.pending:
            self._has_child_ended = False
            signal.raise_signal(_CHILD_ENDED)

    def _note(self, number: int, frame: object) -> None:
        if number == _CHILD_ENDED:
            self._has_child_ended = True
        elif number not in self.pending:
            self.pending.append(number)
