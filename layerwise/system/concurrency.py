"""The package's thread locks, and the hooks that keep them consistent across a fork.

A thread takes the locks in this order: a model's ``turn``, ``MODULES``, ``SCRATCH``, ``FLAGS``.
A fork waits for the last three, because the state that they guard is inconsistent while they are
held. In the child, every other lock starts out free.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator


class Lock:
    """A reentrant lock that is free in a forked child, unless the forking thread held it."""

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

# Held while a module runs on our tensors in place of its own, or the global generators are seeded.
MODULES = threading.RLock()
SCRATCH = threading.RLock()  # Held while the scratch files of stores change.
FLAGS = threading.RLock()  # Held while torch's global flags change.
PROGRESS_FILES = Lock()  # Held while a run locks or unlocks its progress file.
HDF5_CACHE = Lock()  # Held while we override the cache settings of an HDF5 file.
BARS = Lock()  # Replaces tqdm's own lock, a semaphore that a killed run would leak.

forks = 0  # How often this process and its ancestors have forked. A run checks it for new forks.
_before_fork_hooks: list[Callable[[], Callable[[bool], None]]] = []
_after_fork_hooks: list[Callable[[bool], None]] = []


def at_fork(prepare: Callable[[], Callable[[bool], None]]) -> None:
    """Call ``prepare`` before each fork. It returns the function to call after the fork, which
    is told whether it runs in the child."""
    _before_fork_hooks.append(prepare)


@contextlib.contextmanager
def taking(turn: Lock) -> Iterator[bool]:
    """Wait for a model's ``turn`` lock, and yield whether we got it.

    A module or a loss that calls another model may already hold ``MODULES``, and the thread that
    has the turn may be waiting for that. To avoid a deadlock, such a call goes on without the turn.
    """
    is_taken = turn.acquire(blocking=False) or (not _holds_modules_lock() and turn.acquire())
    try:
        yield is_taken
    finally:
        if is_taken:
            turn.release()


def _holds_modules_lock() -> bool:
    """Return whether this thread holds ``MODULES``."""
    try:  # An RLock has no public way to ask, but only the lock's owner may notify a condition.
        threading.Condition(MODULES).notify()
    except RuntimeError:
        return False
    return True


@contextlib.contextmanager
def giving_up(turn: Lock) -> Iterator[None]:
    """Release the turn while the user's code runs, which may wait for a thread that needs it."""
    turn.release()
    try:
        yield
    finally:
        turn.acquire()


def in_each_child(forget: Callable[[], None]) -> None:
    """Call ``forget`` in each forked child, to drop what belongs to its parent."""
    at_fork(lambda: lambda is_child: forget() if is_child else None)


def _before_fork() -> None:
    global forks
    MODULES.acquire()
    SCRATCH.acquire()
    FLAGS.acquire()
    forks += 1
    _after_fork_hooks.extend(prepare() for prepare in _before_fork_hooks)


def _after_fork(is_child: bool) -> None:
    try:
        for reference in list(_locks) if is_child else ():
            if lock := reference():
                lock.forget_other_threads()
        while _after_fork_hooks:
            _after_fork_hooks.pop()(is_child)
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
