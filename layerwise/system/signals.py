"""Defers Ctrl-C and SIGTERM until the run is at a point where it can be saved."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ..core.units import printable

_CHILD_ENDED = getattr(signal, "SIGCHLD", None)  # Windows has none.
_STOPPING = signal.SIGINT, signal.SIGTERM
_ENDING_HANDLERS = signal.SIG_DFL, signal.default_int_handler
_WATCH_SECONDS = 0.1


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


@contextlib.contextmanager
def noting_progress(saved_in: Callable[[], object]) -> Iterator[None]:
    """Add a note to a ``KeyboardInterrupt`` that names the progress file from ``saved_in``."""
    try:
        yield
    except KeyboardInterrupt as stop:
        if (path := saved_in()) and hasattr(stop, "add_note"):  # From Python 3.11.
            stop.add_note(
                f"Progress is saved in {printable(path)}. To go on, repeat the call with "
                "resume=True and that file as save_progress."
            )
        raise


class _Watcher(threading.Thread):
    """A thread that waits for one of the signals in ``numbers``, and then keeps calling ``action``.

    Python's handlers do not run while the main thread is blocked inside torch. But Python writes
    the signal's number to the wakeup descriptor at once, so this thread reads it there.
    """

    def __init__(self, numbers: Collection[int], action: Callable[[], None], has_come: bool):
        super().__init__(name="layerwise-signals", daemon=True)
        self._numbers, self._action, self._has_come = numbers, action, has_come
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._callers_descriptor = signal.set_wakeup_fd(self._writer.fileno())
        self.start()

    def run(self) -> None:
        while True:
            self._reader.settimeout(_WATCH_SECONDS if self._has_come else None)
            try:
                numbers = self._reader.recv(64)
            except TimeoutError:
                self._action()
                continue
            if not numbers:
                return
            self._has_come |= any(number in self._numbers for number in numbers)
            with contextlib.suppress(OSError):  # An event loop learns of its signals this way.
                os.write(self._callers_descriptor, numbers)

    def close(self) -> None:
        """Give the wakeup descriptor back, and end the thread."""
        signal.set_wakeup_fd(self._callers_descriptor)
        if self.is_alive():  # In a forked child it is not, and the sockets are still the parent's.
            self._writer.shutdown(socket.SHUT_WR)
            self.join()
        self._reader.close()
        self._writer.close()


class Interrupts:
    """Defers signals. Between ``hold`` and ``release``, they are only recorded in ``pending``.

    That works only in the main thread. Once a signal has arrived that will end the run, another
    thread keeps calling ``hurry``.
    """

    def __init__(self, hurry: Callable[[], None] | None = None) -> None:
        self._hurry = hurry
        self._watcher: _Watcher | None = None
        self.pending: list[int] = []
        self._previous: dict[int, Any] = {}
        self._has_child_ended = False

    def watch(self) -> None:
        """Look out for signals until ``release``, but leave them to the caller's handlers."""
        if self._hurry and not self._watcher and _can_set_handlers():
            ending = {n for n in _STOPPING if signal.getsignal(n) in _ENDING_HANDLERS}
            self._watcher = _Watcher(ending, self._hurry, not ending.isdisjoint(self.pending))

    def hold(self) -> None:
        """Install our own handlers, which only record the signals."""
        if self._previous or not _can_set_handlers():
            return
        self.watch()
        for number in _STOPPING:
            # None is a handler from outside Python, which could not be put back.
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                self._previous[number] = signal.signal(number, self._note)
        # If the same SIGTERM kills a DataLoader's workers, its handler could raise during our save.
        if _CHILD_ENDED and callable(signal.getsignal(_CHILD_ENDED)):
            self._previous[_CHILD_ENDED] = signal.signal(_CHILD_ENDED, self._note)

    @property
    def is_fatal(self) -> bool:
        """Whether delivery will end the process at once, with no exception on the way."""
        return any(self._previous.get(number) is signal.SIG_DFL for number in self.pending)

    def release(self) -> None:
        """Restore the caller's handlers. The one for Ctrl-C goes last, as it may raise at once."""
        if self._watcher:
            self._watcher.close()
            self._watcher = None
        while self._previous:
            signal.signal(*self._previous.popitem())

    def deliver(self) -> None:
        """Run the caller's handlers for the pending signals. The default ones do not return."""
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
