"""Defers Ctrl-C, SIGTERM and a scheduler's notices until the run can be saved."""

import contextlib
import ctypes
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ..core.units import printable
from .concurrency import in_each_child

_CHILD_ENDED = getattr(signal, "SIGCHLD", None)  # Windows has none.
# A closed terminal sends the first. Schedulers send the next three before they end a job.
_NOTICE_NAMES = "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK"
_NOTICES = [getattr(signal, name) for name in _NOTICE_NAMES if hasattr(signal, name)]
_WATCH_SECONDS = 0.1

_system_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
    ("PyOS_getsig", ctypes.pythonapi)
)
_last_actions: list[Callable[[], None]] = []


def _can_set_handlers() -> bool:
    return threading.current_thread() is threading.main_thread()


def _terminating() -> list[int]:
    """Return the signals that would end the process at once, since the caller has no handler."""

    def is_unhandled(number: int) -> bool:
        # Python does not know of a handler that C code has set, as faulthandler.register does.
        is_free = number == signal.SIGTERM or not _system_handler(number)
        handler = signal.getsignal(number)
        return handler is _terminate or (handler is signal.SIG_DFL and is_free)

    return list(filter(is_unhandled, [signal.SIGTERM, *_NOTICES]))


def say_before_ending(error: BaseException) -> None:
    """Print an error that nobody would see, because a signal is about to end the process."""
    with contextlib.suppress(OSError, ValueError):  # The terminal may be gone.
        print(f"layerwise: {type(error).__name__}: {error}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def before_termination(action: Callable[[], None] | None) -> Iterator[None]:
    """Run ``action`` before a signal that the caller does not handle ends the process.

    Enter and leave it while signals are held. It acts once ``Interrupts`` releases them, so there
    is no moment in which a signal could end the process without it.
    """
    try:
        if action and _can_set_handlers():
            _last_actions.append(action)
        yield
    finally:
        if action in _last_actions:
            _last_actions.remove(action)


def _terminate(number: int, frame: object) -> None:
    try:
        Interrupts().hold()  # A second signal must not cut the actions short.
        for action in list(_last_actions):
            try:
                action()
            except Exception as error:
                say_before_ending(error)
    finally:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _forget_parents_actions() -> None:
    _last_actions.clear()
    for number in signal.SIGTERM, *_NOTICES:
        if signal.getsignal(number) is _terminate:
            signal.signal(number, signal.SIG_DFL)


in_each_child(_forget_parents_actions)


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
            ending = set(_terminating())
            if signal.getsignal(signal.SIGINT) in (signal.SIG_DFL, signal.default_int_handler):
                ending.add(signal.SIGINT)
            self._watcher = _Watcher(ending, self._hurry, not ending.isdisjoint(self.pending))

    def hold(self) -> None:
        """Install our own handlers, which only record the signals."""
        if not _can_set_handlers():
            return
        self.watch()
        numbers = [signal.SIGINT, signal.SIGTERM, *_terminating()]
        # If the same SIGTERM kills a DataLoader's workers, its handler could raise during our save.
        if _CHILD_ENDED and callable(signal.getsignal(_CHILD_ENDED)):
            numbers.append(_CHILD_ENDED)
        for number in dict.fromkeys(numbers):
            # None is a handler from outside Python, which could not be put back.
            if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                # It is noted first, since the handler of another signal may raise at any point.
                self._previous.setdefault(number, handler)
                signal.signal(number, self._note)

    @property
    def is_fatal(self) -> bool:
        """Whether delivery will end the process at once, with no exception on the way."""
        handlers = map(self._previous.get, self.pending)
        return any(handler in (signal.SIG_DFL, _terminate) for handler in handlers)

    def release(self) -> None:
        """Restore the caller's handlers. The one for Ctrl-C goes last, as it may raise at once.

        If an exception cuts this short, another call finishes it.
        """
        if self._watcher:
            self._watcher.close()
            self._watcher = None
        for number, handler in reversed(list(self._previous.items())):
            if number != signal.SIGINT and handler in (signal.SIG_DFL, _terminate):
                handler = _terminate if _last_actions else signal.SIG_DFL
            signal.signal(number, handler)
            del self._previous[number]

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
