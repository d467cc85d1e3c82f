"""Each process's share of a batch: as given, equal, or from the time that the first ones take."""

import logging
import statistics
import time
from collections.abc import Sequence

import torch

from .. import devices
from ..datasets.deliveries import Share
from ..errors import ConfigurationError
from ..options.groups import Sharing
from ..team import Team
from .progress import Division

logger = logging.getLogger("layerwise")

_TIMED_SECONDS = 0.5
_MOST_TIMED_UPDATES = 16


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
    """While ``division`` has no ratios, shares are equal and updates are timed."""

    def __init__(self, team: Team, division: Division | None, device: torch.device) -> None:
        self._team, self._division, self._device = team, division, device
        self._marks: list[float] = []
        self._timings: list[list[list[float]]] = []
        self._note_share()

    def _note_share(self) -> None:
        ratios = self._division.ratios if self._division else None
        self._is_timing = self._division is not None and ratios is None
        self.share = Share.by(ratios or [1.0] * self._team.size, self._team.rank)

    def start(self) -> None:
        self._marks = []
        self.mark()

    def mark(self) -> None:
        """After the passes, and after the exchange, in which a fast process only waits."""
        if self._is_timing:
            devices.synchronize(self._device)
            self._marks.append(time.perf_counter())

    def finish(self, batch_rows: int) -> None:
        if not self._is_timing or self._division is None:
            return
        self.mark()
        started, passed, exchanged, updated = self._marks
        own = self.share.of(batch_rows)
        timing = [
            (passed - started) * batch_rows / max(1, own.stop - own.start),
            updated - exchanged,
        ]
        self._timings.append(self._team.gather("the timing of an update", timing))
        timed = self._timings[1:]  # The first update also warms up.
        seconds = sum(max(whole / len(each) + fixed for whole, fixed in each) for each in timed)
        if seconds >= _TIMED_SECONDS or len(timed) >= _MOST_TIMED_UPDATES:
            is_idle = batch_rows < self._team.size  # A process without rows has timed nothing.
            ratios = [1.0] * self._team.size if is_idle else balanced(*_medians(timed))
            self._division.ratios = self._team.leaders("the ratios", ratios)
            logger.info("measured ratios=[%s]", ", ".join(f"{ratio:.3g}" for ratio in ratios))
            self._note_share()


def _medians(timed: list[list[list[float]]]) -> list[list[float]]:
    by_process = list(zip(*timed, strict=True))
    return [
        [statistics.median(timing[part] for timing in own) for own in by_process] for part in (0, 1)
    ]
