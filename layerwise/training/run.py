"""The driver of one training call: it goes through the stages, and saves, draws and stops."""

import contextlib
import copy
import logging
import math
import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ..algorithms.stage import Stage
from ..backend import device_memory
from ..checkpoint.contents import Saved
from ..checkpoint.progress import Progress
from ..core.errors import CheckpointError, warn
from ..core.serialization import from_plain, to_plain
from ..core.units import printable
from ..data import scaling, statistics
from ..data.examples import Examples
from ..data.loading.batches import is_slow
from ..data.loading.slabs import Slabs
from ..data.sources.source import is_data_error
from ..distributed import broadcast
from ..distributed.group import ProcessGroup
from ..distributed.rendezvous import warn_if_tasks_are_separate
from ..network.parameters import Parameter
from ..network.state import ModelState
from ..options.groups import UNSUPERVISED, RunOptions
from ..planning import planner, policy
from ..planning.inference import plan_inference
from ..planning.job import open_job
from ..planning.plan import Plan
from ..storage.store import Place, Store
from ..system.signals import Interrupts, before_termination, noting_progress
from . import diagnostics, settings
from .bars import ProgressBar
from .clock import Clock
from .events import Event
from .progress_file import ProgressFile, peek
from .stage import StageTrainer

logger = logging.getLogger("layerwise")

_WORSE = "%s is worse than stage %d: its validation %s is %.4g, against %.4g"
Losses = tuple[dict[str, float], dict[str, float]]
Epochs = Generator[Losses, None, None]


class Run:
    """The driver of one training call. Making it checks all that can be checked beforehand, and
    ``epochs`` carries it out."""

    def __init__(self, model: ModelState, options: RunOptions, train: Any, valid: Any) -> None:
        self.deadline = time.monotonic() + (options.timing.time_limit or math.inf)
        group = self.group = ProcessGroup(options.sharing.distributed)
        if options.sharing.distributed:
            warn_if_tasks_are_separate()
        path, self._before = options.saving.save_progress, model.snapshot()
        self._interrupts = Interrupts(None if group.is_single_process else group.end_long_wait)
        try:
            self._interrupts.watch()
            with group.propagating_errors():
                found = peek(options.saving, model) if group.is_main else (model.names, None)
                job = self._job = open_job(model, options, group, train, valid, *found)
                self._file = ProgressFile(options.saving, job) if path and group.is_main else None
                if not group.is_single_process:
                    settings.require_same_in_all_processes(job)
        except BaseException:
            vars(model).update(self._before)
            raise
        finally:
            self._interrupts.release()
        self._reporting, self.is_migrated = options.reporting, job.left_out.is_migrated
        self._is_saved = self._has_updated = False
        self._best_stage: tuple[float, int] | None = None  # Its best loss, and its number.
        self.latest: Losses = {}, {}
        self._process = os.getpid()
        self.is_iterated = False  # By the caller, whose code then runs between the epochs.

    def keep_what_is_learned(self) -> None:
        """Let a failure on the data undo nothing that the model has learned by now."""
        self._before = self._job.model.snapshot()

    def check_memory(self) -> None:
        """Raise now if the run could not be planned."""
        plan = planner.plan_alone(self._job)
        if self._file:
            self._file.require_room(plan)

    def epochs(self) -> Epochs:
        """Train, and yield the latest losses after each epoch."""
        group, model = self.group, self._job.model
        with contextlib.ExitStack() as stack:
            stack.enter_context(noting_progress(lambda: self._file and self._file.last_saved))
            stack.callback(self._interrupts.deliver)
            self._interrupts.watch()
            stack.enter_context(group.propagating_errors())
            stack.enter_context(_logging_if(group.is_main))
            if self._file:
                stack.enter_context(self._file.lock.held())
            # Its own stack, because Windows cannot replace a file that is still open.
            reading = stack.enter_context(contextlib.ExitStack())
            saved = self._file.open(reading) if self._file else None
            own = saved.run.progress if saved and saved.run else None
            plain = group.from_main("the progress file", to_plain(own))
            if plain:
                plan = self._resume(progress := from_plain(Progress, plain), saved)
            else:
                progress, plan = self._start()
                stack.enter_context(self._learning_scaling())
            if progress.gradient_factor is None:
                factor = scaling.gradient_factor(model, self._job.train.first)
                progress.gradient_factor = group.from_main("the gradient's factor", factor)
            self._report_choices()
            # On the CPU, a run is charged with the process's growth and with the weights it found.
            found = model.network.bytes_in(Place(model.device))
            baseline = device_memory.bytes_in_use(model.device) - found
            self._interrupts.hold()
            for stage_plan in plan.stages:
                progress.choices[progress.stage] = stage_plan.layout.choices
                meter = device_memory.PeakMeter(model.device, baseline)
                trainer = StageTrainer(
                    self._job, progress, stage_plan, meter, self._clock(progress)
                )
                bar = ProgressBar(trainer, self._reporting.progress if group.is_main else False)
                events = trainer.events(partial(self._restore, saved))
                with contextlib.closing(events), contextlib.closing(bar):
                    for event in events:
                        reading.close()
                        if bar.is_shown:
                            bar.show(event)
                        yield from self._handle(event, trainer)
                self._compare_depths(trainer)
            group.all_gather("the end of a training call")  # By now, the file is written.

    def _report_choices(self) -> None:
        job = self._job
        job.model.chosen = policy.summary(job.options, job.left_out.share)
        if job.options.chooser and job.stages[-1].metrics and not job.is_validated:
            warn("metrics has no effect: no rows could be held out. Give validation data.")
        if job.options.chooser and logger.isEnabledFor(logging.INFO):
            lines = policy.explain(job.model.chosen, job.is_validated)
            for line in job.model.scaling.describe(), *lines:
                logger.info("%s", printable(line))

    def _clock(self, progress: Progress) -> Clock | None:
        """Return the clock of the next stage, which gets an equal part of the time that is left."""
        if self.deadline == math.inf:
            return None
        left = self.deadline - time.monotonic()
        return Clock(left / (len(self._job.stages) - progress.stage), self.group)

    def _compare_depths(self, trainer: StageTrainer) -> None:
        """Say so if a stage has validated worse than a shallower one."""
        job, stage, seen = self._job, trainer.stage, trainer.progress.validations
        if job.algo != "layerwise" or not job.is_validated:
            return
        if self._best_stage and self._best_stage[0] < seen.best_loss:
            best, number = self._best_stage
            values = (x if stage.select_by == "loss" else -x for x in (seen.best_loss, best))
            logger.info(_WORSE, stage, number, stage.select_by, *values)
        else:
            self._best_stage = seen.best_loss, stage.number

    def _start(self) -> tuple[Progress, Plan]:
        """Plan a fresh run."""
        job, model, train = self._job, self._job.model, self._job.train
        calls = (row.get("call") for row in model.history)  # The caller may have added rows.
        call = 1 + max((call for call in calls if isinstance(call, int)), default=0)
        slabs = Slabs.of(train.sources) if isinstance(train, Examples) else None
        # One process may keep in a file what another has in memory, but all need one order.
        own = [call, to_plain(slabs), self._mean_weight()]
        call, plain, weight = self.group.from_main("the order of rows", own)
        progress = Progress(call, [], mean_weight=weight, converts_for_torch_losses=True)
        progress.slabs = plain and from_plain(Slabs, plain)
        plan = self._plan(progress)
        if job.algo not in UNSUPERVISED:
            diagnostics.warn_if_losses_do_not_fit(model)
        if slabs and job.stages[0].options.batching.shuffle:
            diagnostics.warn_of_tall_chunks(train.first, slabs)
        broadcast.broadcast_weights(self.group, model, self._places(plan))
        return progress, plan

    def _mean_weight(self) -> float | None:
        batching = self._job.stages[0].options.batching
        return statistics.mean_weight(self._job.train, batching.train_batches)

    def _resume(self, progress: Progress, saved: Saved | None) -> Plan:
        """Load the saved model, and plan what is left: nothing, if the run had finished."""
        if not progress.converts_for_torch_losses:
            self._job = replace(self._job, stages=list(map(_unconverted, self._job.stages)))
        model, stage = self._job.model, self._job.stages[progress.stage]
        if progress.is_complete(stage.options.stopping):
            place: Callable[[Parameter], Place]
            place = partial(plan_inference(model, stage.options.memory).place_of, model=model)
            plan, news = Plan(()), "the saved run had finished; its result is loaded"
        else:
            plan, news = self._plan(progress), f"resuming in {stage}"
            place = self._places(plan)
        self._interrupts.hold()  # Or Ctrl-C would leave a mixture of old and new weights.
        if saved:
            saved.load_into(model, place)
        broadcast.broadcast_history(self.group, model)
        broadcast.broadcast_scaling(self.group, model)
        broadcast.broadcast_weights(self.group, model, place)
        if progress.current and progress.current.epochs:
            self._note_latest(progress.current.validations.latest)
        logger.info(news)
        has_other_units = model.scaling.targets and any(x.is_custom for x in model.losses)
        if has_other_units and plan.stages and self._job.left_out.is_migrated:
            warn("this run's loss got scaled targets so far. From here on it gets your own units.")
        return plan

    def _plan(self, progress: Progress) -> Plan:
        """Plan the stages that are left, and note in ``progress`` what a resumed run must keep."""
        plan = planner.plan_job(self._job, progress.stage, progress.choices, progress.sharding)
        if self._file:
            self._file.require_room(plan)
        progress.choices[progress.stage :] = plan.choices
        progress.sharding = planner.plan_sharding(self._job, progress.choices, progress.sharding)
        return plan

    def _places(self, plan: Plan) -> Callable[[Parameter], Place]:
        """Return where the plan's first stage wants each parameter."""
        first = plan.planned[0]
        trained = set(self._job.stages[first.number - 1].networks(self._job.model)[1].active_params)
        return lambda param: first.place_of(param, param in trained)

    def _restore(self, saved: Saved | None, stores: Mapping[str, Store]) -> None:
        if saved:
            saved.restore(stores)
        broadcast.broadcast_stores(self.group, stores)

    @contextlib.contextmanager
    def _learning_scaling(self) -> Iterator[None]:
        """Learn the data's scale at the first call, and forget it if that fails on its data."""
        model, train = self._job.model, self._job.train
        try:
            # Every process looks at a stream, or they would be at different places in it.
            is_looking = self.group.is_main or not isinstance(train, Examples)
            last, stages = model.network.layers[-1], self._job.stages
            if model.names.is_borrowed and self._job.algo not in UNSUPERVISED:
                if is_looking and set(stages[-1].networks(model)[1].params) & set(last.params):
                    model.scaling = scaling.for_borrowed_output(model, train)
                model.names = replace(model.names, is_borrowed=False)
            is_chosen, keeps_inputs = self._job.options.chooser, any(x.needs_shares for x in stages)
            if is_looking:
                model.scaling = scaling.learn_scaling(model, train, bool(is_chosen), keeps_inputs)
            if not stages[-1].starts_at_zero and model.has_starting_weights([last]):
                last.start_away_from_zero()
            broadcast.broadcast_scaling(self.group, model)
            if not model.scales_inputs:
                statistics.warn_if_badly_scaled(train.first)
            yield
        except Exception as error:
            if is_data_error(error) and not self._has_updated:
                vars(model).update(self._before)
            raise

    def _handle(self, event: Event, trainer: StageTrainer) -> Iterator[Losses]:
        """Do what an event calls for: the callback, a save, the caller's turn, or a signal."""
        progress = trainer.progress
        self._is_saved &= event is Event.PAUSE
        self._has_updated |= event is Event.STAGE_DONE or progress.updates > 0
        # The callback comes before any save, so that a file holds its verdict.
        if event is Event.ROW_ADDED:
            progress.stop_requested |= self._is_stop_requested(trainer)
        if event is Event.FAILING:
            self._save_before_error(trainer)
        elif self._file and self._file.is_due(event, progress.epochs):
            self._save(trainer, may_skip=not trainer.run.finished)
        if event is Event.EPOCH_DONE:
            self._note_latest(progress.validations.latest)
            if self.is_iterated:
                self._forget_checks()
            with self._callers_turn(trainer), self._idling():
                yield self.latest
            if self._file and self.is_iterated and self._file.was_taken_over():
                raise CheckpointError(
                    "a newer run has saved to this one's progress file while it waited. Give each "
                    "run its own save_progress."
                )
            may_be_edited = self.is_iterated or self._reporting.callback
            if may_be_edited and trainer.run.mean_weight and not is_slow(self._job.train):
                trainer.run.mean_weight = self._mean_weight() or trainer.run.mean_weight
        elif self._interrupts.pending:
            self._deliver_signals(trainer)
            self._interrupts.hold()

    def _is_stop_requested(self, trainer: StageTrainer) -> bool:
        verdict = False
        if callback := self._reporting.callback:
            self._forget_checks()
            with self._callers_turn(trainer, deliver=False):
                verdict = bool(callback(copy.deepcopy(self._job.model.history[-1])))
        try:
            return any(self.group.all_gather("the end of an epoch", verdict))
        except Exception:
            self._save(trainer)
            raise

    def _forget_checks(self) -> None:
        """Have all rows checked again, as the caller's code is about to run and may change them."""
        for source in *self._job.train.first.sources, *self._job.valid.first.sources:
            source.gatherer.forget_checks()

    def _note_latest(self, valid: Mapping[str, float]) -> None:
        history = self._job.model.history  # The caller may have edited it.
        train = history[-1].get("train") if history else None
        self.latest = dict(train if isinstance(train, dict) else {}), dict(valid)

    @contextlib.contextmanager
    def _callers_turn(self, trainer: StageTrainer, deliver: bool = True) -> Iterator[None]:
        """Run the caller's code under its own signal handlers, and save if it ends the run."""
        self._process = os.getpid()
        try:
            self._interrupts.release()
            if deliver and self._interrupts.pending:
                self._deliver_signals(trainer)
            # torchrun terminates the other processes as soon as one has failed.
            save = partial(self._save_unless_replaced, trainer)
            with before_termination(
                None if self.group.is_single_process or not self._file else save
            ):
                self._interrupts.deliver_held_child()
                yield
            self._interrupts.hold()
        except BaseException as error:
            self._interrupts.hold()
            self._save_unless_replaced(trainer)
            if isinstance(error, GeneratorExit):
                diagnostics.warn_of_untrained_layers(self._job, trainer.stage)
            raise

    def _idling(self) -> contextlib.AbstractContextManager[None]:
        return self._file.lock.idling() if self._file else contextlib.nullcontext()

    def _deliver_signals(self, trainer: StageTrainer) -> None:
        self._interrupts.hold()
        self._save(trainer)
        if self._interrupts.is_fatal:
            if self._file:
                self._file.lock.release()
            self.group.report_failure("it was terminated by a signal.", is_urgent=True)
        self._interrupts.deliver()

    def _save_unless_replaced(self, trainer: StageTrainer) -> None:
        if os.getpid() != self._process:  # A child that drops its copy leaves the parent's file.
            return
        if self._file and not self._is_saved and self._file.was_replaced():
            warn("an older run was closed without saving: another has since written its file.")
        else:
            self._save(trainer)

    def _save_before_error(self, trainer: StageTrainer) -> None:
        """Save, without hiding the error that ends the run. It may have broken the device."""
        try:
            self._save(trainer)
        except Exception as error:
            warn(f"the failing run could not be saved: {error}")

    def _save(self, trainer: StageTrainer, may_skip: bool = False) -> None:
        if self._file and not self._is_saved:
            self._is_saved = True  # A save that fails is not tried again on the way out.
            self._is_saved = self._file.save(trainer.run, trainer.stores(), may_skip)


def _unconverted(stage: Stage) -> Stage:
    """Return the stage with losses that give torch's own the output as it is."""
    losses = tuple(replace(loss, activation=None) for loss in stage.objective.losses)
    return replace(stage, objective=replace(stage.objective, losses=losses))


@contextlib.contextmanager
def _logging_if(is_wanted: bool) -> Iterator[None]:
    def gate(record: logging.LogRecord) -> bool:
        return is_wanted

    logger.addFilter(gate)
    try:
        yield
    finally:
        logger.removeFilter(gate)
