"""Each process's share of a batch: as given, equal, or measured by timing the first updates."""

import itertools
import logging
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..backend import devices
from ..core.errors import ConfigurationError
from ..options.groups import Sharing
from .group import ProcessGroup

logger = logging.getLogger("layerwise")

_TIMED_SECONDS = 0.5
_MIN_TIMED_UPDATES, _MAX_TIMED_UPDATES = 3, 16


@dataclass(frozen=True)
class Shard:
    """The part of every batch that falls to one process, as fractions from 0 to 1."""

    start: float = 0.0
    stop: float = 1.0

    @classmethod
    def by(cls, ratios: Sequence[float], rank: int) -> "Shard":
        """Return the shard of ``rank``, when batches are split in these ratios."""
        largest = max(ratios)
        edges = [0.0, *itertools.accumulate(ratio / largest for ratio in ratios)]
        return cls(edges[rank] / edges[-1], edges[rank + 1] / edges[-1])

    def of(self, rows: int) -> tuple[int, int]:
        """Return the start and the stop of the shard in a batch of ``rows`` rows."""
        return int(self.start * rows + 0.5), int(self.stop * rows + 0.5)


class _Timing(NamedTuple):
    """A process's share of one batch, and its seconds for the passes and for the update."""

    share: float
    passes: float
    update: float


def given_ratios(options: Sharing, group: ProcessGroup) -> list[float] | None:
    """Return the ratios in which the processes split a batch, or ``None`` to measure them."""
    if isinstance(options.ratios, str) and not group.is_single_process:
        return None
    if not isinstance(options.ratios, tuple):
        return [1.0] * group.size
    if (count := len(options.ratios)) != group.size:
        raise ConfigurationError(
            f"ratios has {count} entries, but {group.size} process(es) train. Give one for each, "
            f"or start the script with torchrun --nproc-per-node={count}."
        )
    return list(options.ratios)


def balanced(per_batch: Sequence[float], fixed: Sequence[float]) -> list[float]:
    """Return the shares with which all processes finish together.

    Each takes ``per_batch`` seconds for a whole batch, and ``fixed`` seconds for the update. A
    process whose update alone outlasts the others gets no rows.
    """
    speeds = [1 / seconds for seconds in per_batch]
    working = sorted(range(len(speeds)), key=fixed.__getitem__)
    while True:
        end = (1 + sum(fixed[n] * speeds[n] for n in working)) / sum(speeds[n] for n in working)
        if end > fixed[working[-1]] or len(working) == 1:
            return [max(0.0, end - late) * speed for late, speed in zip(fixed, speeds, strict=True)]
        working.pop()


class LoadBalancer:
    """Holds this process's ``shard``, and adjusts it to the speeds of the processes.

    While ``ratios`` is ``None``, it times each update, and sets the shard from the times so far.
    """

    def __init__(
        self, group: ProcessGroup, ratios: list[float] | None, device: torch.device
    ) -> None:
        self._group, self.ratios, self._device = group, ratios, device
        self._marks: list[float] = []
        self._timings: list[list[_Timing]] = []
        self.shard = Shard.by(ratios or [1.0] * group.size, group.rank)

    def start(self) -> None:
        """Start to time a batch."""
        self._marks = []
        self.mark()

    def mark(self) -> None:
        """Record the time. Call this after the passes, and again after the gradient exchange."""
        if self.ratios is None:
            devices.synchronize(self._device)
            self._marks.append(time.perf_counter())

    def finish(self, batch_rows: int) -> None:
        """Exchange this update's times with the other processes, and adjust the shard."""
        self.mark()
        started, passed, exchanged, updated = self._marks
        share = len(range(*self.shard.of(batch_rows))) / batch_rows
        own = _Timing(share, passed - started, updated - exchanged)
        gathered = self._group.all_gather("the time of an update", own)
        self._timings.append([_Timing(*timing) for timing in gathered])
        if not (timed := self._timings[1:]):  # The first update also warms up.
            return
        ratios = _ratios(list(zip(*timed, strict=True)))
        self.shard = Shard.by(ratios, self._group.rank)
        seconds = sum(max(each.passes + each.update for each in update) for update in timed)
        if len(timed) >= (_MIN_TIMED_UPDATES if seconds >= _TIMED_SECONDS else _MAX_TIMED_UPDATES):
            logger.info("measured ratios=[%s]", ", ".join(f"{ratio:.3g}" for ratio in ratios))
            self.ratios = ratios


def _ratios(by_process: Sequence[Sequence[_Timing]]) -> list[float]:
    per_batch = [[x.passes / x.share for x in own if x.share and x.passes] for own in by_process]
    if not all(per_batch):  # A batch has fewer rows than there are processes.
        return [1.0] * len(by_process)
    fixed = [statistics.median(each.update for each in own) for own in by_process]
    return balanced(list(map(statistics.median, per_batch)), fixed)
