"""Threads and forks: the package's locks, and what a forked child inherits.

A thread takes them in this order: a model's ``turn``, ``MODULES``, ``SCRATCH``, ``FLAGS``. A fork
waits for the last three, since what they guard is not whole while they are held. The child gets
every other lock free.
"""

import contextlib
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Iterator

_RUNNER = "layerwise.network.modules.runner"


class Lock:
    """A reentrant lock that a forked child finds free, unless the forking thread held it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(weakref.ref(self, _locks.discard))

    def acquire(self, blocking: bool = True) -> bool:
        return self._lock.acquire(blocking)

    def release(self, *error: object) -> None:
        self._lock.release()

    __enter__, __exit__ = acquire, release

    def forget_other_threads(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


_locks: set[weakref.ref[Lock]] = set()

# Held while a module has other tensors in its slots, and while the global generators are ours.
MODULES = threading.RLock()
SCRATCH = threading.RLock()  # Held while the scratch files of stores change.
FLAGS = threading.RLock()  # Held while torch's global flags change.
PROGRESS_FILES = Lock()  # Held while a run takes its file, or lets go of it.
HDF5_CACHE = Lock()  # Held while a file's cache has our setting.
BARS = Lock()  # tqdm's own is a semaphore, which a killed run would leak.

forks = 0  # Of this process and its ancestors. A run watches it, to learn of a new one.
_watchers: list[Callable[[], Callable[[bool], None]]] = []
_endings: list[Callable[[bool], None]] = []


def at_fork(prepare: Callable[[], Callable[[bool], None]]) -> None:
    """Call ``prepare`` before each fork, and its result afterwards, with whether in the child."""
    _watchers.append(prepare)


@contextlib.contextmanager
def taking(turn: Lock) -> Iterator[bool]:
    """Wait for a model's turn, and yield whether it was had.

    A module that calls a model holds ``MODULES``, for which the turn's holder may be waiting. So
    it goes on without.
    """
    is_taken = turn.acquire(blocking=False) or (_RUNNER not in calling_modules() and turn.acquire())
    try:
        yield is_taken
    finally:
        if is_taken:
            turn.release()


@contextlib.contextmanager
def giving_up(turn: Lock) -> Iterator[None]:
    """Let go of a turn while the caller's code runs, which may wait for a thread that needs it."""
    turn.release()
    try:
        yield
    finally:
        turn.acquire()


def in_each_child(forget: Callable[[], None]) -> None:
    """Call ``forget`` in each forked child, to drop what belongs to its parent."""
    at_fork(lambda: lambda is_child: forget() if is_child else None)


def calling_modules() -> Iterator[str]:
    """Yield the module of each function that this thread is in, from the innermost."""
    frame = inspect.currentframe()
    while frame:
        yield frame.f_globals.get("__name__", "")
        frame = frame.f_back


def _before_fork() -> None:
    global forks
    MODULES.acquire()
    SCRATCH.acquire()
    FLAGS.acquire()
    forks += 1
    _endings.extend(prepare() for prepare in _watchers)


def _after_fork(is_child: bool) -> None:
    try:
        for reference in list(_locks) if is_child else ():
            if lock := reference():
                lock.forget_other_threads()
        while _endings:
            _endings.pop()(is_child)
    finally:
        FLAGS.release()
        SCRATCH.release()
        MODULES.release()


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(is_child=False),
        after_in_child=lambda: _after_fork(is_child=True),
    )
