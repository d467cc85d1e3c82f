"""The loop of one stage: its epochs and their batches.

The other jobs of a stage have files of their own: ``workspace.py`` allocates and frees its memory,
``validation.py`` validates it, ``retrying.py`` recovers when memory runs out, and ``peers.py``
talks to the other processes.
"""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import partial

import torch

from ..backend import device_memory, modes
from ..checkpoint.progress import Progress, StageProgress
from ..data.loading.batches import BatchIterator
from ..data.loading.generators import Draws
from ..data.loading.order import order_of
from ..data.sources.source import is_data_error
from ..distributed.gradients import without_retry
from ..distributed.group import is_collective_error
from ..network.calibration import Calibration
from ..network.micro_batch import MicroBatch
from ..network.stats import MetricSums, Stats, epoch_line
from ..optim import schedules
from ..optim.loss_scale import LossScale
from ..planning.job import Job
from ..planning.placement import StagePlan
from ..planning.search import Shortage
from ..storage.store import Store
from ..storage.tiles import ALL_ROWS
from ..system import concurrency, host
from . import diagnostics, history
from .clock import Clock
from .events import Event
from .peers import Peers
from .recorded_step import RecordedStep
from .retrying import Retrier
from .stage_data import StageData
from .validation import Validator
from .workspace import Workspace

logger = logging.getLogger("layerwise")

_BROADCAST_EVERY_BATCHES = 1000
_SKIPPED = "%s: fp16 overflowed; skipped a batch, loss scale %g"
Restore = Callable[[Mapping[str, Store]], None]


class StageTrainer:
    """Trains the stage that ``run`` has reached, with its memory laid out as ``plan`` says.

    It knows nothing of files, bars or signals. It yields an event wherever the run can be saved:
    the model, ``run`` and ``stores()`` then describe it completely.
    """

    def __init__(
        self,
        job: Job,
        run: Progress,
        plan: StagePlan,
        meter: device_memory.PeakMeter,
        clock: Clock | None,
        draws: Draws,
    ) -> None:
        self._draws = draws
        self.job, self.run, self.meter, self._clock = job, run, meter, clock
        self.stage = stage = job.stages[run.stage]
        self.progress, self.batches = run.current or StageProgress(), job.batches(stage)
        self.workspace = workspace = Workspace(job.model, stage, run.call, plan, meter)
        self._device, self._key = job.model.device, stage.key(job.model, run.call)
        self._order = order_of(job.train, self.batches, (*self._key, "order"), run.slabs, draws)
        self._peers: Peers | None = None
        if run.sharding:
            self._peers = Peers(job.group, run.sharding, workspace, self.progress)
        self._retrier = Retrier(job, run, workspace)
        self._validator = Validator(job, workspace, self.progress, self._retrier, self._peers)
        self._train = self._valid = StageData(job, workspace, self._peers, job.train)
        if job.is_validated:
            limit = self.batches.valid_limit
            self._valid = StageData(job, workspace, self._peers, job.valid, limit)
        is_streamed = self.batches.train.is_streamed
        self._is_full_batch = self.batches.rows == job.train.rows and not is_streamed
        self._tf32 = stage.options.amp.precision == "tf32"

    def events(self, restore: Restore) -> Generator[Event, None, None]:
        """Train the stage. ``restore`` fills the stores of a resumed one with what was saved."""
        progress, stopping = self.progress, self.stage.options.stopping
        started = time.perf_counter()
        # Leaving the workspace frees all that the stage has allocated, however the stage ends.
        with self.workspace, contextlib.closing(self._order):
            yield from self._retrier.allocate()
            self._begin(restore)
            self._reserve_time(since=started)
            try:
                yield from self._retrier.run(self._train.fill_cache)
                yield from self._retrier.run(self._valid.fill_cache)
                if progress.validations.latest_at is None:
                    yield from self._validate()
                while self._is_inside_epoch() or not progress.has_ended(stopping):
                    yield from self._epoch()
                yield from self._validate_last_epoch()
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                if progress.updates and self._can_save_after(error):
                    yield Event.FAILING
                raise
            self._end()
            yield Event.STAGE_DONE
            if self.stage.algorithm.makes_updates:
                diagnostics.warn_if_no_better(self.job, self.stage, progress)

    def stores(self) -> dict[str, Store]:
        """Return the tensors that a progress file holds beside the model."""
        has_spare = self.progress.validations.best_at is not None and not self._holds_result()
        return self.workspace.stores(with_spare=has_spare) if self.run.current else {}

    def calibration(self) -> Calibration | None:
        """Return the errors of the stage's result on its validation rows. Call it at its end."""
        return self._validator.calibration(self._valid)

    # An epoch.

    def _epoch(self) -> Iterator[Event]:
        progress, stopping = self.progress, self.stage.options.stopping
        number = progress.epochs + 1
        end = number * self.batches.per_epoch
        if self.stage.algorithm.makes_updates:
            yield from self._train_batches(end)
        elif progress.batches < end:
            yield from self._retrier.run(self._set_weights)
            progress.sums = yield from self._validator.evaluate(self._train)
            progress.batches = end
            yield Event.BATCH_DONE
        if not progress.sums.weight:
            diagnostics.explain_empty_epoch(self.stage, progress, self.batches)
        is_scheduled = number % stopping.validate_every == 0
        if is_scheduled or number == stopping.epochs:
            yield from self._validate()
        if is_scheduled:  # Otherwise a run extended one epoch at a time would use up its patience.
            self._validator.count_against_patience()
        self._record_epoch()
        yield Event.ROW_ADDED
        if progress.stop_requested:
            yield from self._validate_last_epoch()
        yield Event.EPOCH_DONE

    def _train_batches(self, end: int) -> Iterator[Event]:
        """Train until the stage has seen ``end`` batches, or until its time is up."""
        progress, peers = self.progress, self._peers
        iterator = BatchIterator(self.job.train, self._order, end, self._train.loader)
        with contextlib.closing(iterator):
            while progress.batches < end:
                if shortage := self._try_batch(iterator):
                    yield from self._retrier.run(partial(self._train_batch, iterator), shortage)
                if peers and peers.rebalance(self.batches.rows):
                    iterator.close()  # It has read ahead for the old shard.
                if peers and progress.batches % _BROADCAST_EVERY_BATCHES == 0:
                    peers.broadcast_weights()
                if self._clock and self._clock.is_up() and progress.sums.weight:
                    logger.info("%s: its time is up after %d updates", self.stage, progress.updates)
                    progress.batches, progress.stop_requested = end, True
                yield Event.BATCH_DONE

    def _set_weights(self) -> Iterator[Event]:
        workspace, set_weights = self.workspace, self.stage.algorithm.set_weights
        access, rows = workspace.eval_access(), workspace.choices.micro_batch
        model, data = self.job.model, self.job.train
        for _ in set_weights(model, workspace.network, access, data, rows, self._key):
            yield Event.PAUSE

    def _validate(self) -> Iterator[Event]:
        started = time.perf_counter()
        # A run that stops in a validation repeats it from its start.
        self._draws.mark(self.progress.batches)
        yield from self._validator.validate(self._valid)
        self._draws.forget_marks()
        self.progress.seconds += time.perf_counter() - started
        self._reserve_time(since=started)

    def _validate_last_epoch(self) -> Iterator[Event]:
        if self.progress.validations.latest_at != self.progress.batches:
            yield from self._validate()
            for row in self.job.model.history[-1:]:  # A callback may have cleared the history.
                row.update(history.validation_columns(self.job, self.progress))

    def _record_epoch(self) -> None:
        job, stage, progress = self.job, self.stage, self.progress
        row = history.epoch_row(job, stage, self.run.call, progress, self.meter.peak_bytes())
        job.model.history.append(row)
        progress.epochs, progress.sums, progress.seconds = progress.epochs + 1, MetricSums(), 0.0
        if logger.isEnabledFor(logging.INFO):
            logger.info("%s, %s", stage, epoch_line(row))

    def _is_inside_epoch(self) -> bool:
        return self.progress.batches > self.progress.epochs * self.batches.per_epoch

    # A batch.

    def _try_batch(self, iterator: BatchIterator) -> Shortage | None:
        """Make the first attempt at a batch, and return the shortage if memory runs out.

        This skips the retrier's generator, whose cost would show in a small net's batch.
        """
        self._retrier.is_unchanged = True
        try:
            self._train_batch(iterator)
        except (RuntimeError, MemoryError) as error:
            if shortage := self._retrier.shortage_of(error):
                return shortage
            raise
        return None

    def _train_batch(self, iterator: BatchIterator) -> None:
        """Compute the next batch's gradient, and update the weights if it is finite."""
        progress, workspace, started = self.progress, self.workspace, time.perf_counter()
        if workspace.forks_seen != concurrency.forks:
            workspace.make_own()
        scale = progress.loss_scale
        factor, rate = scale.factor if scale else 1.0, self._schedule()
        batches: Iterable[MicroBatch] = iterator.batch(progress.batches)
        if self._train.needs_preparing:
            batches = map(self._train.prepare, batches)
        # The forward pass changes the modules' buffers. They are put back if no update follows.
        before = workspace.copy_buffers() if workspace.buffers else []
        is_finite, recorded, peers = False, None, self._peers
        try:
            if peers:
                peers.start_batch()
            with modes.computing(self._device, with_gradients=True, tf32=self._tf32):
                sums, stats, recorded = self._backward(batches, factor)
                torch.set_grad_enabled(False)  # Leaving the context puts the caller's mode back.
                if peers:  # The norms must be those of the summed gradient, so they get new stats.
                    sums, stats = peers.all_reduce(sums, stats), Stats()
                with without_retry(self._device) if peers else contextlib.nullcontext():
                    is_finite = self._update(sums, stats, recorded, rate, factor)
        finally:
            if workspace.step and not recorded:
                workspace.step.clear()
            for store, values in () if is_finite else before:
                store.write(ALL_ROWS, values)
        self._retrier.is_unchanged = False
        if sums is None:  # The data has ended the epoch.
            progress.batches = (progress.epochs + 1) * self.batches.per_epoch
            return
        if sums.weight:
            is_loss_finite = math.isfinite(sums.err + sums.penalty)
            if not (scale.update(is_finite, is_loss_finite) if scale else is_finite):
                where = f"at update {progress.updates + 1}: its loss or gradient"
                raise self._validator.roll_back(where)
            if is_finite:
                progress.sums.add(sums)
                progress.updates += 1
                progress.rate_factor = rate[0] * rate[1]
            elif scale:
                logger.info(_SKIPPED, self.stage, scale.factor)
        progress.batches += 1
        progress.seconds += time.perf_counter() - started

    def _backward(
        self, batches: Iterable[MicroBatch], loss_scale: float
    ) -> tuple[MetricSums | None, Stats, RecordedStep | None]:
        """Run the forward and backward passes over each micro-batch.

        The returned sums hold only the batch's weight so far. They are ``None`` if the data had no
        batch left.
        """
        workspace, key = self.workspace, (*self._key, self.progress.batches)
        assert workspace.step
        on_peak_memory: Callable[[], None]
        on_peak_memory = (lambda: None) if self._is_inside_epoch() else self.meter.sample
        sums, stats, recorded = None, Stats(), None
        # The loss is divided by the weight of an average batch. Dividing by this batch's own weight
        # would cancel the weight of a rare, heavy row.
        mean_weight = 0.0 if self._is_full_batch else self.run.mean_weight or 0.0
        for batch in batches:
            sums = sums or MetricSums(batch.total_weight)
            if batch.rows is None:
                break
            # With one divisor for the whole batch, the micro-batches' gradients simply add up.
            scale = loss_scale / (mean_weight * batch.batch_rows or sums.weight)
            scale *= self.run.gradient_factor or 1.0
            if workspace.plan.layout.replays and batch.is_replayable:
                recorded = workspace.recorded_steps.find(batch, key, scale, workspace.new_step)
            if recorded:
                stats = recorded.gradients(batch, key, scale)
                on_peak_memory()
            else:
                stats.fold()
                workspace.step.backward(batch, stats, key, scale, on_peak_memory)
            del batch  # Free it before the loader reads further ahead.
            if workspace.trims_heap:
                host.release_freed_memory()
            elif workspace.heap_limit:
                workspace.trim_heap_if_past_limit()
        return sums, stats, recorded

    def _update(
        self,
        sums: MetricSums | None,
        stats: Stats,
        recorded: RecordedStep | None,
        schedule: tuple[float, float],
        loss_scale: float,
    ) -> bool:
        """Complete the sums and apply the rule. On an overflow, change nothing and return False."""
        step = recorded.step if recorded else self.workspace.step
        assert step
        if not (sums and sums.weight):
            return True
        if not recorded:
            step.measure(stats, loss_scale)
        scalars = step.check(sums, stats, schedule, loss_scale, self.progress.updates + 1)
        if scalars is None:
            return False
        self._retrier.is_unchanged = False
        (recorded or step).apply(scalars)
        return True

    def _schedule(self) -> tuple[float, float]:
        options, progress = self.stage.options, self.progress
        if options.optimizer.schedule is None and not options.optimizer.warmup_steps:
            return 1.0, 1.0
        total = (options.stopping.epochs or 0) * (self.batches.expected or 0)
        halvings, time_used = progress.validations.halvings, self._clock.used if self._clock else 0
        factors = schedules.factors(options.optimizer, progress.updates, total, halvings, time_used)
        if callable(options.optimizer.schedule):
            self.run.note_schedule(progress.updates, factors[1])
        return factors

    # The start and the end of the stage.

    def _begin(self, restore: Restore) -> None:
        """Restore a resumed stage's tensors, or start a new stage's progress."""
        stage, progress = self.stage, self.progress
        if self.run.current:
            restore(self.stores())
            if self._holds_result():
                self.workspace.keep_as_best(has_updated=False)
            elif self.run.finished:  # Higher limits extend a finished run from its latest weights.
                self.workspace.exchange_with_result()
        elif carried := self.job.model.carried_rule:
            progress.updates = carried.restore(self.workspace.stores(with_spare=False))
        self.run.current, self.run.finished = progress, False
        if stage.options.amp.precision == "fp16" and progress.loss_scale is None:
            output = stage.reconstructs or stage.objective.losses[0].output
            elements = self.batches.rows * math.prod(self.job.train.first.x.output_shapes[output])
            elements = self.job.group.from_main("the loss scale", elements)
            progress.loss_scale = LossScale.for_batch(elements)

    def _end(self) -> None:
        """Give the model the stage's result, and move the run on to the next stage."""
        run = self.run
        self._order.close()
        self._draws.forget_marks()
        if carried := self.job.model.carried_rule:
            carried.keep(self.workspace.stores(with_spare=False), self.progress.updates)
        if not self._holds_result():
            self.workspace.exchange_with_result()
        if self.stage.is_last:
            run.finished = True
        else:
            run.stage, run.current = run.stage + 1, None

    def _holds_result(self) -> bool:
        """Return whether the latest weights are those that the stage would end with now."""
        options, progress = self.stage.options, self.progress
        if options.optimizer.average and progress.updates:
            return False
        return progress.is_at_best or not options.stopping.keep_best

    def _reserve_time(self, since: float) -> None:
        if self._clock:
            self._clock.reserve(time.perf_counter() - since)

    def _can_save_after(self, error: BaseException) -> bool:
        """Return whether the error has left the run as it was at the last event.

        That covers the caller's losses, modules and schedules, which never run inside an update.
        """
        is_from_data = isinstance(error, Exception) and is_data_error(error)
        return self._retrier.is_unchanged or is_from_data or is_collective_error(error)
