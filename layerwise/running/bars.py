"""One progress bar per stage, showing the epoch, the losses and the memory in use."""

import threading
import time
from typing import Any

from tqdm.auto import tqdm

from ..training.events import Event
from ..training.loop import Loop
from ..units import format_bytes


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor thread would outlive the run.


_Bar.set_lock(threading.RLock())  # tqdm's own is a semaphore, which a killed run would leak.


class Bars:
    def __init__(self, loop: Loop, wanted: bool | None) -> None:
        self._loop = loop
        self._disable = None if wanted is None else not wanted  # None: tqdm looks for a terminal.
        self._bar: Any = None
        self._epoch = self._per_epoch = 0
        self._figures_due = 0.0  # Making them takes a tenth of a small net's batch.

    def show(self, event: Event) -> None:
        job, progress = self._loop.job, self._loop.progress
        current = progress.current
        if event is Event.STAGE_DONE or current is None:
            self.close()
            return
        stage = job.stages[progress.stage]
        if self._bar is None:
            batches = job.batches(stage)
            total, self._per_epoch = batches.expected, batches.per_epoch
            self._bar = _Bar(total=total, unit="batch", disable=self._disable, dynamic_ncols=True)
        if self._bar.disable:
            return
        epoch = max(1, -(-current.batches // self._per_epoch))
        if epoch != self._epoch:
            limit = stage.options.stopping.epochs
            title = f"{stage} {stage.layer}, epoch {epoch}" + (f"/{limit}" if limit else "")
            self._bar.set_description(title, refresh=False)
            self._bar.reset()
            self._epoch = epoch
        if event not in (Event.BATCH_DONE, Event.PAUSE) or time.monotonic() >= self._figures_due:
            self._bar.set_postfix_str(self._figures(), refresh=False)
            self._figures_due = time.monotonic() + self._bar.mininterval
        done = current.batches - (epoch - 1) * self._per_epoch
        if done < self._per_epoch or done == self._bar.total:  # A pass skips its spare numbers.
            self._bar.update(done - self._bar.n)

    def _figures(self) -> str:
        model, current = self._loop.job.model, self._loop.progress.current
        assert current is not None
        train = current.totals.means(with_accuracy=False) if current.totals.weight else {}
        if not train and current.epochs and model.history:
            train = model.history[-1]["train"]
        losses = {"loss": train, "valid": current.validations.latest}
        shown = [f"{label} {means['loss']:.4g}" for label, means in losses.items() if means]
        return ", ".join([*shown, format_bytes(self._loop.peak_bytes())])

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self._epoch = None, 0
