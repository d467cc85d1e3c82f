"""One progress bar per stage, showing the epoch, the losses and the memory in use."""

import sys
import time
from typing import Any

from tqdm import tqdm

from ..core.units import format_bytes, printable
from ..system.concurrency import BARS
from .events import Event
from .stage import StageTrainer

_WIDTH, _NAME_WIDTH = 80, 20
_FORMAT = "{desc} |{bar}| {remaining}{postfix}"
_FORMAT_WITHOUT_TOTAL = "{desc}, batch {n}{postfix}"


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor thread would outlive the run.


_Bar.set_lock(BARS)


def _new_bar(total: int | None, wanted: bool | None) -> _Bar:
    """Return a bar of text. A notebook would keep every finished one, so there they are wiped."""
    in_notebook = any(x.__module__.startswith("ipykernel.") for x in type(sys.stderr).__mro__)
    on_terminal = not in_notebook and getattr(sys.stderr, "isatty", bool)()
    return _Bar(
        total=total,
        disable=not (wanted or in_notebook or on_terminal),
        leave=not in_notebook,
        ncols=None if on_terminal else _WIDTH,
        dynamic_ncols=on_terminal,
        bar_format=_FORMAT if total else _FORMAT_WITHOUT_TOTAL,
    )


class ProgressBar:
    """A stage's bar. If ``wanted`` is ``None``, it appears on a terminal or in a notebook."""

    def __init__(self, trainer: StageTrainer, wanted: bool | None) -> None:
        self._trainer, self._wanted = trainer, wanted
        self.is_shown = wanted is not False
        self._bar: Any = None
        self._epoch = 0
        self._figures_due = 0.0  # Formatting them costs a tenth of a small net's batch.

    def show(self, event: Event) -> None:
        stage, progress = self._trainer.stage, self._trainer.progress
        batches = self._trainer.batches
        if self._bar is None and event is not Event.STAGE_DONE:
            self._bar = _new_bar(batches.expected, self._wanted)
        if event is Event.STAGE_DONE or self._bar.disable:
            self.close()
            return
        epoch = max(1, -(-progress.batches // batches.per_epoch))
        if epoch != self._epoch:
            limit = stage.options.stopping.epochs
            title = f"{stage} {printable(stage.layer)[:_NAME_WIDTH]}, " if stage.count > 1 else ""
            title += f"epoch {epoch}" + (f"/{limit}" if limit else "")
            self._bar.set_description_str(title, refresh=False)
            self._bar.reset()
            self._epoch = epoch
        if event not in (Event.BATCH_DONE, Event.PAUSE) or time.monotonic() >= self._figures_due:
            self._bar.set_postfix_str(self._figures(), refresh=False)
            self._figures_due = time.monotonic() + self._bar.mininterval
        done = progress.batches - (epoch - 1) * batches.per_epoch
        # When a stream ends early, the count jumps to the end of the epoch. The bar ignores that.
        if done < batches.per_epoch or done == self._bar.total:
            self._bar.update(done - self._bar.n)

    def _figures(self) -> str:
        history, progress = self._trainer.job.model.history, self._trainer.progress
        train = progress.sums.means(with_accuracy=False) if progress.sums.weight else {}
        if not train and progress.epochs and history:
            train = history[-1]["train"]
        valid = progress.validations.latest if self._trainer.job.is_validated else {}
        losses = {"loss": train, "valid": valid}
        shown = [f"{label} {means['loss']:.3g}" for label, means in losses.items() if means]
        return " ".join([*shown, format_bytes(self._trainer.meter.peak_bytes())])

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self.is_shown = False
