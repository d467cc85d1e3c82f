"""Each process's share of a batch: as given, equal, or from the time that the first ones take."""

import logging
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import devices
from ..datasets.deliveries import Share
from ..datasets.examples import row_count
from ..errors import ConfigurationError
from ..options.groups import Sharing
from ..team import Team
from .progress import Division

logger = logging.getLogger("layerwise")

_TIMED_SECONDS = 0.5
_LEAST_TIMED_UPDATES, _MOST_TIMED_UPDATES = 3, 16


class _Timing(NamedTuple):
    """A process's share of one batch, and its seconds."""

    share: float
    passes: float
    update: float


def given_ratios(options: Sharing, team: Team) -> list[float] | None:
    """``None`` if they are to be measured."""
    if isinstance(options.ratios, str) and not team.is_alone:
        return None
    if not isinstance(options.ratios, tuple):
        return [1.0] * team.size
    if (count := len(options.ratios)) != team.size:
        raise ConfigurationError(
            f"ratios has {count} entries, but {team.size} process(es) train. Give one for each, "
            f"or start the script with torchrun --nproc-per-node={count}."
        )
    return list(options.ratios)


def balanced(per_batch: Sequence[float], fixed: Sequence[float]) -> list[float]:
    """The shares with which all finish together, given each one's seconds for a whole batch and
    for the update. A process whose update alone takes that long gets no rows."""
    speeds = [1 / seconds for seconds in per_batch]
    working = sorted(range(len(speeds)), key=fixed.__getitem__)
    while True:
        end = (1 + sum(fixed[n] * speeds[n] for n in working)) / sum(speeds[n] for n in working)
        if end > fixed[working[-1]] or len(working) == 1:
            return [max(0.0, end - late) * speed for late, speed in zip(fixed, speeds, strict=True)]
        working.pop()


class Balance:
    """While ``division`` has no ratios, updates are timed, and shares follow the times so far."""

    def __init__(self, team: Team, division: Division | None, device: torch.device) -> None:
        self.team, self._device = team, device
        self._unmeasured = division if division and division.ratios is None else None
        self._marks: list[float] = []
        self._timings: list[list[_Timing]] = []
        self.share = Share.by((division and division.ratios) or [1.0] * team.size, team.rank)

    def start(self) -> None:
        self._marks = []
        self.mark()

    def mark(self) -> None:
        """After the passes, and after the exchange, in which a fast process only waits."""
        if self._unmeasured:
            devices.synchronize(self._device)
            self._marks.append(time.perf_counter())

    def finish(self, batch_rows: int) -> None:
        if not self._unmeasured:
            return
        self.mark()
        started, passed, exchanged, updated = self._marks
        own = (
            row_count(self.share.of(batch_rows)) / batch_rows,
            passed - started,
            updated - exchanged,
        )
        self._timings.append([_Timing(*x) for x in self.team.gather("the time of an update", own)])
        if not (timed := self._timings[1:]):  # The first update also warms up.
            return
        ratios = _ratios(list(zip(*timed, strict=True)))
        self.share = Share.by(ratios, self.team.rank)
        seconds = sum(max(each.passes + each.update for each in update) for update in timed)
        if len(timed) >= (
            _LEAST_TIMED_UPDATES if seconds >= _TIMED_SECONDS else _MOST_TIMED_UPDATES
        ):
            logger.info("measured ratios=[%s]", ", ".join(f"{ratio:.3g}" for ratio in ratios))
            self._unmeasured.ratios, self._unmeasured = ratios, None


def _ratios(by_process: Sequence[Sequence[_Timing]]) -> list[float]:
    per_batch = [[x.passes / x.share for x in own if x.share and x.passes] for own in by_process]
    if not all(per_batch):  # A batch has fewer rows than there are processes.
        return [1.0] * len(by_process)
    fixed = [statistics.median(each.update for each in own) for own in by_process]
    return balanced(list(map(statistics.median, per_batch)), fixed)
