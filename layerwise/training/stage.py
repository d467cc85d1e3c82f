"""The driver of one stage: its epochs, their batches, and its validations."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from ..backend import device_memory, modes, oom
from ..checkpoint.progress import Progress, StageProgress
from ..core.errors import DivergenceError, Error
from ..data.loading.batches import BatchIterator, Loader, is_slow
from ..data.loading.order import order_of
from ..data.sources.source import is_data_error
from ..distributed.balancing import LoadBalancer
from ..distributed.broadcast import broadcast_stores
from ..distributed.gradients import all_reduce_batch, all_reduce_sums, without_retry
from ..distributed.group import is_collective_error
from ..network.context import Hook, identity_hook
from ..network.evaluation import evaluate, require_weight
from ..network.micro_batch import MicroBatch
from ..network.stats import MetricSums, Stats, epoch_line
from ..optim import schedules
from ..optim.loss_scale import LossScale
from ..planning.job import Job
from ..planning.placement import StagePlan
from ..planning.planner import plan_smaller
from ..planning.search import Shortage
from ..storage.store import Store
from ..storage.tiles import ALL_ROWS
from ..system import concurrency, host
from . import diagnostics
from .clock import Clock
from .events import Event
from .metrics import Metrics
from .recorded_step import RecordedStep
from .stage_data import StageData
from .workspace import Workspace

logger = logging.getLogger("layerwise")

_BROADCAST_EVERY_BATCHES = 1000
_SKIPPED = "%s: fp16 overflowed; skipped a batch, loss scale %g"
Restore = Callable[[Mapping[str, Store]], None]


class StageTrainer:
    """The driver of the stage that ``run`` has reached. It carries out ``plan``.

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
    ) -> None:
        self.job, self.run, self.meter, self._clock = job, run, meter, clock
        self.stage = stage = job.stages[run.stage]
        self.progress, self.batches = run.current or StageProgress(), job.batches(stage)
        self.workspace = workspace = Workspace(job.model, stage, run.call, plan)
        self._device, self._key = job.model.device, stage.key(job.model, run.call)
        self._order = order_of(job.train, self.batches, (*self._key, "order"), run.slabs)
        self._train = self._valid = StageData(workspace, job.train)
        if job.is_validated:
            self._valid = StageData(workspace, job.valid, self.batches.valid_limit)
        self._balancer = run.sharding and LoadBalancer(job.group, run.sharding.ratios, self._device)
        self._is_full_batch = (
            self.batches.rows == job.train.rows and not self.batches.train.is_streamed
        )
        self._tf32 = stage.options.amp.precision == "tf32"
        self._trims_heap = self._has_warned_of_dead_units = False
        self._is_whole = False  # Whether work is under way that has changed nothing so far.
        self._heap_limit: int | None = None

    def events(self, restore: Restore) -> Generator[Event, None, None]:
        """Train the stage. ``restore`` fills the stores of a resumed one with what was saved."""
        run, progress, stopping = self.run, self.progress, self.stage.options.stopping
        started = time.perf_counter()
        with self.workspace, contextlib.closing(self._order):
            yield from self._retrying(lambda: None, can_save=False)
            self._begin(restore)
            self._reserve_time(since=started)
            try:
                yield from self._retrying(self._train.fill_cache)
                yield from self._retrying(self._valid.fill_cache)
                if progress.validations.latest_at is None:
                    yield from self._validate()
                while self._is_inside_epoch() or not progress.has_ended(stopping):
                    yield from self._epoch()
                yield from self._validate_last_epoch()
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                if progress.updates and self._can_save_after(error):
                    yield Event.FAILING
                raise
            self._order.close()
            if not self._holds_result():
                self.workspace.exchange_with_result()
            if self.stage.is_last:
                run.finished = True
            else:
                run.stage, run.current = run.stage + 1, None
            yield Event.STAGE_DONE
            if self.stage.algorithm.makes_updates:
                diagnostics.warn_if_no_better(self.job, self.stage, progress)

    def stores(self) -> dict[str, Store]:
        """Return the tensors that a progress file holds beside the model."""
        has_spare = self.progress.validations.best_at is not None and not self._holds_result()
        return self.workspace.stores(with_spare=has_spare) if self.run.current else {}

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
        return self._is_whole or is_from_data or is_collective_error(error)

    def _begin(self, restore: Restore) -> None:
        """Restore a resumed stage's tensors, or start a new stage's progress."""
        stage, progress = self.stage, self.progress
        if self.run.current:
            restore(self.stores())
            if self._holds_result():
                self.workspace.keep_as_best(has_updated=False)
            elif self.run.finished:  # Higher limits extend it, from its latest weights.
                self.workspace.exchange_with_result()
        self.run.current, self.run.finished = progress, False
        if stage.options.amp.precision == "fp16" and progress.loss_scale is None:
            output = stage.reconstructs or stage.objective.losses[0].output
            elements = self.batches.rows * math.prod(self.job.train.first.x.output_shapes[output])
            elements = self.job.group.from_main("the loss scale", elements)
            progress.loss_scale = LossScale.for_batch(elements)

    def _epoch(self) -> Iterator[Event]:
        progress, stopping = self.progress, self.stage.options.stopping
        number = progress.epochs + 1
        end = number * self.batches.per_epoch
        if not self.stage.algorithm.makes_updates and progress.batches < end:
            yield from self._retrying(self._set_weights)
            progress.sums = yield from self._evaluate(self._train)
            progress.batches = end
            yield Event.BATCH_DONE
        loader = partial(self._loader, self._train)
        iterator = BatchIterator(self.job.train, self._order, end, loader)
        with contextlib.closing(iterator):
            while progress.batches < end:
                yield from self._retrying(partial(self._train_batch, iterator))
                if self._balancer:
                    self._synchronize(self._balancer, iterator)
                if self._clock and self._clock.is_up() and progress.sums.weight:
                    logger.info("%s: its time is up after %d updates", self.stage, progress.updates)
                    progress.batches, progress.stop_requested = end, True
                yield Event.BATCH_DONE
        if not progress.sums.weight:
            diagnostics.explain_empty_epoch(self.stage, progress, self.batches)
        is_scheduled = number % stopping.validate_every == 0
        if is_scheduled or number == stopping.epochs:
            yield from self._validate()
        if is_scheduled:  # Or extending a run an epoch at a time would use up its patience.
            self._count_against_patience()
        self._record_epoch()
        yield Event.ROW_ADDED
        if progress.stop_requested:
            yield from self._validate_last_epoch()
        yield Event.EPOCH_DONE

    def _set_weights(self) -> Iterator[Event]:
        workspace, set_weights = self.workspace, self.stage.algorithm.set_weights
        access, rows = workspace.eval_access, workspace.choices.micro_batch
        model, data = self.job.model, self.job.train
        for _ in set_weights(model, workspace.network, access, data, rows, self._key):
            yield Event.PAUSE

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
        # A batch that makes no update is undone in the modules' buffers too.
        before = workspace.copy_buffers() if workspace.buffers else []
        is_finite, recorded = False, None
        try:
            if self._balancer:
                self._balancer.start()
            with modes.computing(self._device, with_gradients=True, tf32=self._tf32):
                sums, stats, recorded = self._backward(batches, factor)
                torch.set_grad_enabled(False)  # Leaving the context puts the caller's mode back.
                if self._balancer:  # Norms are those of the shared gradient, so it reads twice.
                    sums, stats = self._all_reduce(self._balancer, sums, stats), Stats()
                with without_retry(self._device) if self._balancer else contextlib.nullcontext():
                    is_finite = self._update(sums, stats, recorded, rate, factor)
        finally:
            if workspace.step and not recorded:
                workspace.step.clear()
            for store, values in () if is_finite else before:
                store.write(ALL_ROWS, values)
        self._is_whole = False
        if sums is None:  # The data has ended the epoch.
            progress.batches = (progress.epochs + 1) * self.batches.per_epoch
            return
        if sums.weight:
            is_loss_finite = math.isfinite(sums.err + sums.penalty)
            if not (scale.update(is_finite, is_loss_finite) if scale else is_finite):
                raise self._diverged(f"at update {progress.updates + 1}: its loss or gradient")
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
        """Run the passes over each micro-batch. The sums hold only the batch's weight so far, and
        are ``None`` if there was no batch left."""
        workspace, key = self.workspace, (*self._key, self.progress.batches)
        assert workspace.step
        on_peak_memory: Callable[[], None]
        on_peak_memory = (lambda: None) if self._is_inside_epoch() else self.meter.sample
        sums, stats, recorded = None, Stats(), None
        # A batch's own weight as the divisor would cancel that of a rare, heavy row.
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
            del batch  # Before the one after the next is read.
            if self._trims_heap or (self._heap_limit and self._is_heap_past_limit()):
                host.release_freed_memory()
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
        self._is_whole = False
        (recorded or step).apply(scalars)
        return True

    def _schedule(self) -> tuple[float, float]:
        options, progress = self.stage.options, self.progress
        if options.optimizer.schedule is None and not options.optimizer.warmup_steps:
            return 1.0, 1.0
        total = (options.stopping.epochs or 0) * (self.batches.expected or 0)
        halvings, time_used = progress.validations.halvings, self._clock.used if self._clock else 0
        return schedules.factors(options.optimizer, progress.updates, total, halvings, time_used)

    def _count_against_patience(self) -> None:
        options, seen = self.stage.options, self.progress.validations
        seen.count_against_patience(options.stopping.min_improvement, self.stage.select_by)
        is_stalled = seen.misses and not seen.misses % options.optimizer.plateau_patience
        if is_stalled and options.optimizer.schedule == "plateau":
            seen.halvings += 1
            logger.info("%s: the rate is now %g of the first", self.stage, 0.5**seen.halvings)

    def _is_heap_past_limit(self) -> bool:
        return self._heap_limit is not None and self.meter.current_bytes() > self._heap_limit

    def _is_inside_epoch(self) -> bool:
        return self.progress.batches > self.progress.epochs * self.batches.per_epoch

    def _retrying(
        self, task: Callable[[], Iterator[Event] | None], can_save: bool = True
    ) -> Generator[Event, None, Any]:
        """Run ``task``, and whenever memory runs out, run it again under a smaller plan.

        It must change nothing before its last allocation. If it is a generator, its events and its
        result are passed on.
        """
        workspace, tries = self.workspace, 0
        while True:
            try:
                if workspace.step is None:
                    workspace.arrange()
                    self._trims_heap = workspace.plan.trims_heap
                    self._heap_limit = workspace.plan.heap_limit
                self._is_whole = True
                result: Any = yield from cast(Any, task() or ())
                self._is_whole = False
                return result
            except (RuntimeError, MemoryError) as error:
                if not oom.is_out_of_memory(error):
                    raise
                shortage = Shortage(
                    is_on_host=oom.is_out_of_host_memory(error),
                    is_in_stores=workspace.step is None,
                    earlier_tries=tries,
                )
                workspace.drop_frames(error)
            # Out here, the exception no longer holds any tensor.
            self._is_whole = False
            workspace.drop_steps()
            device_memory.empty_cache(self._device)
            tries += 1
            try:
                plan = plan_smaller(
                    self.job, self.stage, workspace.plan, workspace.own_stores(), shortage
                )
            except Error:
                if can_save:
                    yield Event.FAILING
                raise
            workspace.plan, self.run.choices[self.run.stage] = plan, plan.layout.choices
            diagnostics.warn_of_smaller_plan(self.stage, plan)

    def _validate(self) -> Iterator[Event]:
        """Evaluate the validation data, and keep the weights if they are the best so far.

        It changes ``progress`` only at its end, so a run that stops midway just repeats it.
        """
        progress, started = self.progress, time.perf_counter()
        dead_units = diagnostics.DeadUnits(self.workspace.network)
        functions = self.stage.metrics
        metrics = Metrics(self.job.model, functions, dead_units) if functions else None
        sums = yield from self._evaluate(
            self._valid, metrics or dead_units, self.batches.valid_limit
        )
        dead_units.share(self.job.group)
        result = sums.means(self.stage.objective.has_accuracy)
        if not math.isfinite(result["loss"]):
            raise self._diverged(f"after update {progress.updates}: the validation loss")
        if metrics:
            self._is_whole = True
            result = self.job.group.from_main("the metrics", result | metrics.scores())
            self._is_whole = False
        progress.validations.record(result, progress.batches, self.stage.select_by)
        if progress.is_at_best:
            self.workspace.keep_as_best(has_updated=progress.updates > 0)
        progress.seconds += time.perf_counter() - started
        self._reserve_time(since=started)
        if progress.updates and not self._has_warned_of_dead_units:
            self._has_warned_of_dead_units = dead_units.warn(
                self.job, self.stage, self.batches.valid_rows
            )

    def _validate_last_epoch(self) -> Iterator[Event]:
        if self.progress.validations.latest_at != self.progress.batches:
            yield from self._validate()
            self.job.model.history[-1].update(self._validation_columns())

    def _validation_columns(self) -> dict[str, object]:
        """Return the history's columns on validation. Training rows never count as that."""
        if not self.job.is_validated:
            return {"valid": None, "best": False}
        return self.progress.validation_columns()

    def _evaluate(
        self, data: StageData, hook: Hook = identity_hook, count: int | None = None
    ) -> Generator[Event, None, MetricSums]:
        """Sum the losses over ``count`` rows of the data, or all, in all processes.

        A metric needs all rows in one place, so then each process takes them all.
        """
        metrics = hook if isinstance(hook, Metrics) else None
        stage, objective, workspace = self.stage, self.workspace.objective, self.workspace

        def own_share() -> Generator[Event, None, MetricSums]:
            sums, network = MetricSums(), stage.algorithm.validated(stage, workspace.network)
            loader = self._loader(data)
            loader = replace(loader, shard=None, with_given_targets=True) if metrics else loader
            loaded = loader.for_evaluation(data.data, count)
            batches = map(data.prepare, metrics.watching(loaded) if metrics else loaded)
            access = workspace.validation_access(has_updated=self.progress.updates > 0)
            with contextlib.closing(loaded):
                for _ in evaluate(sums, batches, network, objective, access, self._device, hook):
                    if self._is_heap_past_limit():
                        host.release_freed_memory()
                    yield Event.PAUSE
            assert workspace.step
            sums.penalty += workspace.step.updater.penalty() * sums.weight
            return sums

        self._broadcast_weights()
        sums = yield from self._retrying(own_share)
        sums = sums if metrics else all_reduce_sums(self.job.group, sums)
        require_weight(sums)
        return cast(MetricSums, sums)

    def _record_epoch(self) -> None:
        stage, progress = self.stage, self.progress
        row = {
            "call": self.run.call,
            "algo": self.job.algo,
            "stage": stage.number,
            "epoch": progress.epochs + 1,
            "layer": stage.layer,
            "updates": progress.updates,
            "train": progress.sums.means(stage.objective.has_accuracy),
            **self._validation_columns(),
            "learning_rate": stage.rate_of_layer(stage.layer) * progress.rate_factor,
            "batch_size": self.batches.rows,
            "seconds": progress.seconds,
            "peak_bytes": self.meter.peak_bytes(),
        }
        self.job.model.history.append(row)
        progress.epochs, progress.sums, progress.seconds = progress.epochs + 1, MetricSums(), 0.0
        if logger.isEnabledFor(logging.INFO):
            logger.info("%s, %s", stage, epoch_line(row))

    def _diverged(self, where: str) -> DivergenceError:
        has_best = self.progress.validations.best_at is not None
        has_best &= self.stage.options.stopping.keep_best
        if has_best:
            self.workspace.exchange_with_result()
        return diagnostics.divergence(self.job, self.stage, where, has_best)

    def _loader(self, data: StageData) -> Loader:
        is_random = is_slow(data.data) and self.job.has_random_loss
        return data.loader(self._balancer.shard if self._balancer else None, is_random)

    def _all_reduce(
        self, balancer: LoadBalancer, sums: MetricSums | None, stats: Stats
    ) -> MetricSums | None:
        """Turn this process's gradients and sums into those of the whole batch."""
        step, plan = self.workspace.step, self.workspace.plan
        assert step
        balancer.mark()
        sums = all_reduce_batch(
            self.job.group,
            f"update {self.progress.updates + 1} of {self.stage}",
            step.gradients,
            sums and sums.with_sums(stats.read()),
            device=self._device,
            factor_dtype=step.access.half or self.job.model.dtype,
            tile_elements=plan.layout.choices.tile_elements,
            needed_bytes=plan.footprint.exchange,
        )
        balancer.mark()
        return sums

    def _synchronize(self, balancer: LoadBalancer, iterator: BatchIterator) -> None:
        """After a batch, move the shards if they are being measured, and compare the weights."""
        if self.run.sharding and balancer.ratios is None:
            balancer.finish(self.batches.rows)
            self.run.sharding.ratios = balancer.ratios
            iterator.close()  # It has read ahead for the old shard.
        if self.progress.batches % _BROADCAST_EVERY_BATCHES == 0:
            self._broadcast_weights()

    def _broadcast_weights(self) -> None:
        params = self.workspace.network.changing_params
        stores = {param.name: param.store for param in params}
        if not self.job.group.is_single_process:
            stores |= {f"average/{x.name}": y for x, y in self.workspace.averages().items()}
        broadcast_stores(self.job.group, stores)
