"""The epochs of one stage: batches, validations and rows of history."""

import contextlib
import logging
import math
import time
from collections.abc import Generator, Iterator

from .. import devices
from ..datasets.deliveries import Supply
from ..datasets.order import order_of
from ..datasets.sources import came_from_data
from ..datasets.streams import Data
from ..errors import DataError, DivergenceError, warn
from ..network.context import Tap, untapped
from ..network.objective import Totals
from ..optim import schedules
from ..optim.loss_scale import LossScale
from ..team import is_known_to_all
from . import advice, exchange, sampling
from .batch import Batch, train_batch
from .evaluation import Evaluation, require_weight
from .events import Event
from .feed import Feed
from .job import Job
from .progress import Progress, StageProgress
from .recovery import Recovery
from .shares import Balance
from .workspace import Workspace

logger = logging.getLogger("layerwise")

_ALIGNED_EVERY_BATCHES = 1000
_FP16_ADVICE = "fp16 holds no value above 65,504: try standardize=True or precision='bf16'."


class StageLoop:
    def __init__(
        self,
        job: Job,
        work: Workspace,
        recovery: Recovery,
        progress: StageProgress,
        run: Progress,
        meter: devices.PeakMeter,
    ) -> None:
        self.job, self.work, self.progress, self.meter = job, work, progress, meter
        self.call = run.call
        self.attempt = recovery.attempt
        self.stage = work.stage
        self.stopping = work.stage.options.stopping
        self.batches = job.batches(work.stage)
        self.key = work.stage.key(job.model, run.call)
        self.order = order_of(job.train, self.batches, (*self.key, "order"), run.slabs)
        self.has_accuracy = self.stage.objective.has_accuracy
        self.balance = Balance(job.team, run.division, job.model.device)
        self.train = self.valid = Feed(work, self.balance, job.train)
        if job.valid is not job.train:
            self.valid = Feed(work, self.balance, job.valid, self.batches.valid_limit)
        if self.stage.options.shortcuts.precision == "fp16" and progress.loss_scale is None:
            output = self.stage.reconstructs or self.stage.objective.losses[0].output
            elements = math.prod(job.train.first.x.output_shapes[output])
            elements = job.team.leaders("the loss scale", self.batches.rows * elements)
            progress.loss_scale = LossScale.for_batch(elements)
        self.warned_of_dead_units = False

    def run(self) -> Iterator[Event]:
        progress = self.progress
        try:
            yield from self.attempt(self.train.fill_cache)
            yield from self.attempt(self.valid.fill_cache)
            if progress.validations.latest_at is None:
                yield from self.validate()
            while self.is_inside_epoch() or not progress.has_ended(self.stopping):
                yield from self.epoch()
            yield from self.validate_last_epoch()
        except Exception as error:
            if progress.updates and (came_from_data(error) or is_known_to_all(error)):
                yield Event.FAILING
            raise
        finally:
            self.order.close()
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
        end = number * self.batches.per_epoch
        with contextlib.closing(Supply(self.job.train, self.order, end)) as supply:
            while progress.batches < end:
                yield from self.advance(supply)
                yield Event.BATCH_DONE
        if not progress.totals.weight:
            self.explain_empty_epoch()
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

    def advance(self, supply: Supply) -> Iterator[Event]:
        yield from self.attempt(lambda: self.train_batch(supply))
        self.balance.finish(self.batches.rows)
        if self.progress.batches % _ALIGNED_EVERY_BATCHES == 0:
            self.align_weights()

    def align_weights(self) -> None:
        exchange.align(self.job.team, {p.name: p.store for p in self.work.network.changing_params})

    def explain_empty_epoch(self) -> None:
        scale = self.progress.loss_scale
        if scale and scale.skips_in_a_row:
            warn(
                f"{self.stage}: every batch of an epoch overflowed and was skipped. {_FP16_ADVICE}"
            )
        elif not (self.stage.options.batching.train_batches or self.batches.train.is_streamed):
            raise DataError("every weight in the training data is 0, so there is nothing to learn.")

    def train_batch(self, supply: Supply) -> None:
        progress, scale, started = self.progress, self.progress.loss_scale, time.perf_counter()
        total_updates = (self.stopping.epochs or 0) * (self.batches.expected or 0)
        stepping = self.stage.options.stepping
        batch = Batch(
            deliveries=supply.batch(progress.batches, self.train.reading),
            key=(*self.key, progress.batches),
            update=progress.updates + 1,
            learning_rate=schedules.learning_rate(stepping, progress.updates, total_updates),
            loss_scale=scale.factor if scale else 1.0,
        )
        at_high_water = (lambda: None) if self.is_inside_epoch() else self.meter.sample
        totals, is_sound = train_batch(self.work, self.train, self.balance, batch, at_high_water)
        if totals is None:
            progress.batches = (progress.epochs + 1) * self.batches.per_epoch
            return
        if not is_sound:
            self.skip_update(in_gradient=math.isfinite(totals.err + totals.penalty))
        elif totals.weight:
            progress.totals.add(totals)
            progress.updates += 1
            if scale:
                scale.note_update()
        progress.batches += 1
        progress.seconds += time.perf_counter() - started

    def skip_update(self, in_gradient: bool) -> None:
        """An overflow is routine in fp16, and otherwise the end."""
        scale, update = self.progress.loss_scale, self.progress.updates + 1
        if scale is None or not scale.note_overflow(in_gradient):
            raise self.diverged(f"at update {update}: its loss or gradient")
        logger.info("%s: fp16 overflowed; skipped a batch, loss scale %g", self.stage, scale.factor)

    def validate(self) -> Iterator[Event]:
        """Changes ``progress`` only at its end, so a run that stops midway just repeats it."""
        work, progress, started = self.work, self.progress, time.perf_counter()
        dead_units, count = advice.DeadUnits(work.network), self.batches.valid_limit
        totals = yield from self.evaluate(self.job.valid, self.valid, count, dead_units)
        dead_units.share(self.job.team)
        result = totals.means(self.has_accuracy)
        if not math.isfinite(result["loss"]):
            raise self.diverged(f"after update {progress.updates}: the validation loss")
        progress.validations.record(result, progress.batches)
        if progress.is_at_best:
            work.keep_as_best()
        progress.seconds += time.perf_counter() - started
        if progress.updates and not self.warned_of_dead_units:
            self.warned_of_dead_units = dead_units.warn(self.stage, self.batches.valid_rows)

    def evaluate(
        self, data: Data, feed: Feed, count: int | None, tap: Tap = untapped
    ) -> Generator[Event, None, Totals]:
        self.align_weights()
        own = yield from self.attempt(lambda: self.evaluate_share(data, feed, count, tap))
        totals = exchange.share_validation(self.job.team, own)
        require_weight(totals)
        return totals

    def evaluate_share(
        self, data: Data, feed: Feed, count: int | None, tap: Tap
    ) -> Generator[Event, None, Totals]:
        work = self.work
        evaluation = Evaluation(
            network=self.stage.validated(work.network),
            objective=self.stage.objective,
            access=work.reading_access,
            device=work.model.device,
            reading=feed.reading,
            place=feed.piece,
            tap=tap,
        )
        totals = yield from evaluation.over(data, count)
        totals.penalty += work.step.updater.penalty() * totals.weight
        return totals

    def record_epoch(self) -> None:
        progress = self.progress
        row = {
            "call": self.call,
            "algo": self.job.algo,
            "stage": self.stage.number,
            "epoch": progress.epochs + 1,
            "layer": self.stage.layer,
            "updates": progress.updates,
            "train": progress.totals.means(self.has_accuracy),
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
            + (f" {_FP16_ADVICE}" if self.progress.loss_scale else "")
        )


class SamplingLoop(StageLoop):
    """One epoch, which sets weights from the data in place of making updates."""

    def advance(self, supply: Supply) -> Iterator[Event]:
        yield from self.attempt(
            lambda: sampling.sample_weights(self.work, self.job.train, self.key)
        )
        totals = yield from self.evaluate(self.job.train, self.train, None)
        self.progress.totals, self.progress.batches = totals, self.batches.per_epoch
