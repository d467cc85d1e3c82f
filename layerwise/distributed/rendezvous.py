"""Sets up torch.distributed: from the caller's group, or else from torchrun's environment."""

import atexit
import contextlib
import logging
import os
import secrets
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..core.errors import ProcessError, warn

logger = logging.getLogger("layerwise")

# Long enough for process 0 to save, or to learn the scale of a large file.
_TIMEOUT = timedelta(hours=1)
_QUIET_SECONDS = 20
_UNUSED_TAG = 2**30
_VARIABLES = {"RANK", "WORLD_SIZE", "MASTER_ADDR"}


class _Groups:
    """Our own torch process groups, so that the caller's messages never mix with ours."""

    def __init__(self) -> None:
        self._world: Any = None
        self._made: dict[str, Any] = {}
        self._is_broken = False

    def of(self, backend: str) -> Any:
        """Return the group for this back end. It is made at its first use."""
        if dist.is_initialized() and dist.group.WORLD is not self._world:
            self._world, self._made, self._is_broken = dist.group.WORLD, {}, False
        if self._is_broken:
            raise ProcessError("the processes lost contact earlier. Start them again, and resume.")
        if not dist.is_initialized():
            _start_from_environment()
            self._world, self._made = dist.group.WORLD, {}
            atexit.register(self._shut_down)
        if backend not in self._made:
            self._made[backend] = dist.new_group(backend=backend, timeout=_TIMEOUT)
        return self._made[backend]

    def abort(self) -> None:
        """Close the connections, so that no other process keeps waiting for this one."""
        self._is_broken = True
        with contextlib.suppress(RuntimeError, ValueError, KeyError):
            dist.destroy_process_group(self._made.pop("gloo"))

    def cut(self) -> None:
        """End this process's own wait for the others, from another thread.

        gloo cannot cancel a wait. But when any wait times out, it fails all those of the group.
        """
        if (group := self._made.get("gloo")) is None:
            return
        for rank in set(range(group.size())) - {group.rank()}:
            with contextlib.suppress(RuntimeError, ValueError):
                request: Any = dist.irecv(torch.zeros(1, device="cpu"), rank, group, _UNUSED_TAG)
                request.wait(timedelta(milliseconds=1))

    def _shut_down(self) -> None:
        self._is_broken, self._made = True, {}
        if dist.is_initialized() and dist.group.WORLD is self._world:
            dist.destroy_process_group()
        self._world = None


groups = _Groups()


def _start_from_environment() -> None:
    distributed: Any = dist  # It exports these names only in builds that have them.
    store, rank, size = next(distributed.rendezvous("env://", timeout=_TIMEOUT))
    store = distributed.PrefixStore("layerwise", store)
    store = distributed.PrefixStore(_restart_token(store, rank, size), store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_TIMEOUT)


def _restart_token(store: Any, rank: int, size: int) -> str:
    """Return a prefix for the store's keys that is new at each start, and the same on all ranks.

    After a restart, torchrun's store still holds the addresses of the dead processes. So each
    process posts a new random token. Process 0 answers each token that it finds with its own, and
    keeps doing so until every other process has confirmed that it got the answer.
    """
    token, others = secrets.token_hex(8), range(1, size)
    store.set(f"token of {rank}", token)
    if rank:
        _wait_until(lambda: store.check([token]), rank)
        store.set(f"{(name := store.get(token).decode())} by {rank}", "")
        return str(name)

    def have_all_confirmed() -> bool:
        for key in (f"token of {other}" for other in others):
            if store.check([key]):
                store.set(store.get(key).decode(), token)
        return bool(store.check([f"{token} by {other}" for other in others]))

    _wait_until(have_all_confirmed, rank)
    return token


def _wait_until(has_happened: Callable[[], bool], rank: int) -> None:
    """Poll until it has happened. Log a warning if that is slow, and raise at the timeout."""
    started, advice = time.monotonic(), "To train in one process alone, pass distributed=False."
    for limit in _QUIET_SECONDS, _TIMEOUT.total_seconds():
        while time.monotonic() - started < limit:
            if has_happened():
                return
            time.sleep(0.02)
        if limit == _QUIET_SECONDS:
            logger.warning("process %d is waiting for the others to train. %s", rank, advice)
    raise ProcessError(f"the other processes never made a training call. {advice}")


def warn_if_tasks_are_separate() -> None:
    """Warn if srun has started several tasks, and nothing has joined them into a group."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "")
    has_group = dist.is_available() and dist.is_initialized()
    if tasks.isdecimal() and int(tasks) > 1 and not (has_group or os.environ.keys() >= _VARIABLES):
        warn(
            f"srun has started {tasks} tasks, but without RANK, WORLD_SIZE and MASTER_ADDR each "
            "trains a model of its own. To share the work, have srun start torchrun once on each "
            "node. If that is not wanted, pass distributed=False."
        )


def rank_and_size() -> tuple[int, int]:
    """Return this process's rank and the number of processes, without communicating."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if dist.is_available() and os.environ.keys() >= _VARIABLES:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1
