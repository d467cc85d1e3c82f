"""The one training loop. It yields at every point where a run can be saved and later resumed."""

import logging
import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from .. import devices
from ..datasets.examples import Examples
from ..datasets.order import Batches, RowOrder, spread_evenly
from ..errors import DataError, DivergenceError, warn
from ..network.layers import Context
from ..network.state import ModelState
from ..optim import kernels, schedules
from ..optim.rules import Formula
from ..storage.store import Store
from . import advice, step
from .progress import Progress, StageProgress, Totals
from .stages import Stage
from .workspace import Workspace

logger = logging.getLogger("layerwise")

Restore = Callable[[Mapping[str, Store]], None]
"""Fills a resumed stage's stores with what was saved."""


class Event(Enum):
    BATCH_DONE = auto()
    PAUSE = auto()  # In work that changes nothing until it is complete, such as validation.
    ROW_ADDED = auto()  # To the history. The stage ends if ``stop_requested`` is now set.
    EPOCH_DONE = auto()
    STAGE_DONE = auto()
    FAILING = auto()  # An error is about to end the run, which is still whole.


@dataclass(frozen=True)
class Job:
    """What a training call works on."""

    model: ModelState
    algo: str
    stages: Sequence[Stage]
    train: Examples
    valid: Examples

    def batches(self, stage: Stage) -> Batches:
        return Batches.of(stage.options.batching, self.train.rows, self.valid.rows)


class Loop:
    """Advances ``progress`` through the job. A fresh run and a resumed one take the same path."""

    def __init__(self, job: Job, progress: Progress) -> None:
        self.job = job
        self.progress = progress
        # On the CPU, a run is charged with the process's growth and with the weights it found.
        found = job.model.network.bytes_on(job.model.device)
        self._baseline_bytes = devices.bytes_in_use(job.model.device) - found
        self._meter = devices.PeakMeter(job.model.device, self._baseline_bytes)
        self._work: Workspace | None = None

    def events(self, restore: Restore) -> Generator[Event, None, None]:
        progress = self.progress
        if progress.leaves_nothing_to_do(self.job.stages[-1].options.stopping):
            return
        for stage in self.job.stages[progress.stage :]:
            kernel = self._kernel(stage)
            meter = self._meter = devices.PeakMeter(self.job.model.device, self._baseline_bytes)
            choices = progress.choices[progress.stage]
            with Workspace(self.job.model, stage, progress.call, choices, kernel) as self._work:
                current = self._enter_stage(self._work, restore)
                yield from _StageLoop(self.job, self._work, current, progress.call, meter).run()
                if stage.is_last:
                    progress.finished = True
                else:
                    progress.stage, progress.current = progress.stage + 1, None
                yield Event.STAGE_DONE
                advice.warn_if_no_better(stage, current)

    def peak_bytes(self) -> int:
        """The most memory that the current stage has used on its device."""
        return self._meter.peak_bytes()

    def stores(self) -> dict[str, Store]:
        """The tensors that, with the model and ``progress``, capture the run at an event."""
        current = self.progress.current
        if self._work is None or current is None:
            return {}
        has_spare = current.validations.best_at is not None and not current.is_at_best
        return self._work.stores(with_spare=has_spare)

    def _enter_stage(self, work: Workspace, restore: Restore) -> StageProgress:
        current = self.progress.current
        if current is None:
            self.progress.current = StageProgress()
            return self.progress.current
        restore(self.stores())
        if current.is_at_best:
            work.keep_as_best()
        elif self.progress.finished:
            work.exchange_with_best()
        self.progress.finished = False
        return current

    def _kernel(self, stage: Stage) -> kernels.Kernel:
        formula = Formula.of(stage.options.rule, stage.options.stepping)
        model, choices = self.job.model, self.progress.choices[self.progress.stage]
        if not choices.compiled:
            return kernels.Kernel(formula)
        if fused := kernels.compiled(formula, model.dtype, model.device):
            return fused
        if stage.options.memory.compile or self.progress.current:
            warn(
                f"{stage}: the update rule cannot be compiled for {model.device} here, which needs "
                "a C++ compiler or Triton. The eager rule is slower, and agrees to rounding."
            )
        self.progress.choices[self.progress.stage] = replace(choices, compiled=False)
        return kernels.Kernel(formula)


class _StageLoop:
    def __init__(
        self,
        job: Job,
        work: Workspace,
        progress: StageProgress,
        call: int,
        meter: devices.PeakMeter,
    ) -> None:
        self.job, self.work, self.progress, self.call, self.meter = job, work, progress, call, meter
        self.stage = work.stage
        self.stopping = work.stage.options.stopping
        self.batches = job.batches(work.stage)
        self.key = work.stage.key(job.model, call)
        self.order = RowOrder(job.train.rows, self.batches, (*self.key, "order"))
        self.warned_of_dead_units = False

    def run(self) -> Iterator[Event]:
        progress = self.progress
        try:
            if progress.validations.latest_at is None:
                yield from self.validate()
            while self.is_inside_epoch() or not progress.has_ended(self.stopping):
                yield from self.epoch()
            yield from self.validate_last_epoch()
        except DataError:
            if progress.updates:
                yield Event.FAILING
            raise
        if not progress.is_at_best:
            self.work.exchange_with_best()

    def validate_last_epoch(self) -> Iterator[Event]:
        if self.progress.validations.latest_at != self.progress.batches:
            yield from self.validate()
            self.job.model.history[-1].update(self.validation_columns())

    def is_inside_epoch(self) -> bool:
        return self.progress.batches > self.progress.epochs * self.batches.per_epoch

    def epoch(self) -> Iterator[Event]:
        progress, number = self.progress, self.progress.epochs + 1
        while progress.batches < number * self.batches.per_epoch:
            self.train_batch()
            yield Event.BATCH_DONE
        if not progress.totals.weight and not self.stage.options.batching.train_batches:
            raise DataError("every weight in the training data is 0, so there is nothing to learn.")
        is_scheduled = number % self.stopping.validate_every == 0
        if is_scheduled or number == self.stopping.epochs:
            yield from self.validate()
        if is_scheduled:  # Or extending a run an epoch at a time would use up its patience.
            progress.validations.count_against_patience(self.stopping.min_improvement)
        self.record_epoch()
        yield Event.ROW_ADDED
        if progress.stop_requested:
            yield from self.validate_last_epoch()
        yield Event.EPOCH_DONE

    def train_batch(self) -> None:
        progress, started = self.progress, time.perf_counter()
        epochs = self.stopping.epochs
        rate = schedules.learning_rate(
            self.stage.options.stepping,
            progress.updates,
            epochs and epochs * self.batches.per_epoch,
        )
        totals = step.train_batch(
            self.work,
            self.job.train,
            self.order.batch(progress.batches),
            key=(*self.key, progress.batches),
            learning_rate=rate,
            update=progress.updates + 1,
            at_high_water=(lambda: None) if self.is_inside_epoch() else self.meter.sample,
        )
        if totals is None:
            raise self.diverged(f"at update {progress.updates + 1}: its loss or gradient")
        progress.totals.add(totals)
        progress.batches += 1
        progress.updates += totals.weight > 0
        progress.seconds += time.perf_counter() - started

    def validate(self) -> Iterator[Event]:
        """Changes ``progress`` only at its end, so a run that stops midway just repeats it."""
        work, progress, started = self.work, self.progress, time.perf_counter()
        rows = spread_evenly(self.batches.valid_rows, self.job.valid.rows)
        totals, dead_units = Totals(), advice.DeadUnits(work.network)
        context = Context(work.choices.tile_elements, dead_units)
        for _ in step.evaluate(
            work.model,
            work.network,
            self.job.valid,
            rows,
            work.choices.micro_batch,
            context,
            totals,
        ):
            yield Event.PAUSE
        totals.penalty = work.updater.penalty() * totals.weight
        result = totals.means(work.model.is_classifier)
        if not math.isfinite(result["loss"]):
            raise self.diverged(f"after update {progress.updates}: the validation loss")
        progress.validations.record(result, progress.batches)
        if progress.is_at_best:
            work.keep_as_best()
        progress.seconds += time.perf_counter() - started
        if progress.updates and not self.warned_of_dead_units:
            self.warned_of_dead_units = dead_units.warn(self.stage, self.batches.valid_rows)

    def record_epoch(self) -> None:
        progress = self.progress
        row = {
            "call": self.call,
            "algo": self.job.algo,
            "stage": self.stage.number,
            "epoch": progress.epochs + 1,
            "layer": self.stage.layer,
            "updates": progress.updates,
            "train": progress.totals.means(self.job.model.is_classifier),
            **self.validation_columns(),
            "seconds": progress.seconds,
            "peak_bytes": self.meter.peak_bytes(),
        }
        self.job.model.history.append(row)
        progress.epochs, progress.totals, progress.seconds = progress.epochs + 1, Totals(), 0.0
        logger.debug(
            "%s, epoch %d: train %s, valid %s",
            self.stage,
            progress.epochs,
            row["train"],
            row["valid"],
        )

    def validation_columns(self) -> dict[str, object]:
        seen = self.progress.validations
        is_fresh = seen.latest_at == self.progress.batches
        return {"valid": dict(seen.latest) if is_fresh else None, "best": self.progress.is_at_best}

    def diverged(self, where: str) -> DivergenceError:
        kept = "its last finite weights"
        if self.stopping.keep_best and self.progress.validations.best_at is not None:
            kept = "the stage's best weights, as load(path, best=True) has from a progress file"
            self.work.exchange_with_best()
        return DivergenceError(
            f"{self.stage} diverged {where} overflowed or is NaN. The model has {kept}. "
            f"Lower learning_rate (now {self.stage.options.stepping.learning_rate:g}), set "
            "max_global_norm, or build the model with standardize=True."
        )
