"""One progress bar per stage, showing the epoch, the losses and the memory in use."""

import time
from typing import Any

from tqdm.auto import tqdm

from ..concurrency import BARS
from ..units import format_bytes, printable
from .events import Event
from .stage import StageTrainer


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor thread would outlive the run.


_Bar.set_lock(BARS)


class ProgressBar:
    """A stage's bar. If ``wanted`` is ``None``, it appears only on a terminal."""

    def __init__(self, trainer: StageTrainer, wanted: bool | None) -> None:
        self._trainer, self._disable = trainer, False if wanted else None
        self.is_shown = wanted is not False
        self._bar: Any = None
        self._epoch = 0
        self._figures_due = 0.0  # Making them takes a tenth of a small net's batch.

    def show(self, event: Event) -> None:
        stage, progress = self._trainer.stage, self._trainer.progress
        batches = self._trainer.batches
        if self._bar is None and event is not Event.STAGE_DONE:
            total = batches.expected
            self._bar = _Bar(total=total, unit="batch", disable=self._disable, dynamic_ncols=True)
        if event is Event.STAGE_DONE or self._bar.disable:
            self.close()
            return
        epoch = max(1, -(-progress.batches // batches.per_epoch))
        if epoch != self._epoch:
            limit = stage.options.stopping.epochs
            title = f"{stage} {stage.layer}, epoch {epoch}" + (f"/{limit}" if limit else "")
            self._bar.set_description(printable(title), refresh=False)
            self._bar.reset()
            self._epoch = epoch
        if event not in (Event.BATCH_DONE, Event.PAUSE) or time.monotonic() >= self._figures_due:
            self._bar.set_postfix_str(self._figures(), refresh=False)
            self._figures_due = time.monotonic() + self._bar.mininterval
        done = progress.batches - (epoch - 1) * batches.per_epoch
        if done < batches.per_epoch or done == self._bar.total:  # A pass skips its spare numbers.
            self._bar.update(done - self._bar.n)

    def _figures(self) -> str:
        history, progress = self._trainer.job.model.history, self._trainer.progress
        train = progress.sums.means(with_accuracy=False) if progress.sums.weight else {}
        if not train and progress.epochs and history:
            train = history[-1]["train"]
        losses = {"loss": train, "valid": progress.validations.latest}
        shown = [f"{label} {means['loss']:.4g}" for label, means in losses.items() if means]
        return ", ".join([*shown, format_bytes(self._trainer.meter.peak_bytes())])

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self.is_shown = False
