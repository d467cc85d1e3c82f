"""The driver of one training call: it goes through the stages, and saves, draws and stops."""

import contextlib
import copy
import logging
import math
import os
import time
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ..backend import device_memory
from ..checkpoint.contents import Saved
from ..checkpoint.progress import Progress
from ..core.errors import CheckpointError, warn
from ..core.serialization import from_plain, to_plain
from ..core.units import printable
from ..data.loading.batches import is_slow
from ..data.loading.generators import Draws, Generators
from ..data.streams import Stream
from ..distributed import broadcast
from ..distributed.group import ProcessGroup
from ..distributed.rendezvous import warn_if_tasks_are_separate
from ..network.state import ModelState
from ..options.groups import RunOptions
from ..planning import choice_report, planner
from ..planning.job import Job
from ..planning.plan import Plan
from ..storage.store import Place, Store
from ..system.signals import Interrupts, before_termination, noting_progress, say_before_ending
from . import diagnostics, settings, starting
from .bars import ProgressBar
from .clock import Clock
from .events import Event
from .kept_stages import KeptStages
from .preparing import prepare_job
from .progress_file import ProgressFile
from .stage import StageTrainer

logger = logging.getLogger("layerwise")

_WORSE = "%s is worse than stage %d: its validation %s is %.4g, against %.4g"
Losses = tuple[dict[str, float], dict[str, float]]
Epochs = Generator[Losses, None, None]


class Run:
    """The driver of one training call.

    Making it checks all that can be checked beforehand, on a ``draft`` of the model. ``epochs``
    plans the call, has the model adopt the draft, and trains.
    """

    def __init__(
        self, model: ModelState, draft: ModelState, options: RunOptions, train: Any, valid: Any
    ) -> None:
        self.deadline = time.monotonic() + (options.timing.time_limit or math.inf)
        self._model, self.draft = model, draft
        group = self.group = ProcessGroup(options.sharing.distributed)
        if options.sharing.distributed:
            warn_if_tasks_are_separate()
        self._interrupts = Interrupts(None if group.is_single_process else group.end_long_wait)
        try:
            self._interrupts.watch()
            with group.propagating_errors():
                job = self._job = prepare_job(draft, options, group, train, valid)
                is_saving = options.saving.save_progress and group.is_main
                self._file = ProgressFile(options.saving, job) if is_saving else None
                folder = options.saving.keep_stages if group.is_main else None
                self._kept_stages = KeptStages(folder, job) if folder else None
                if not group.is_single_process:
                    settings.require_same_in_all_processes(job)
        finally:
            self._interrupts.release()
        self.held_out_share = job.left_out.share
        self._reporting, self.is_migrated = options.reporting, job.left_out.is_migrated
        self._streams = [data for data in (job.train, job.valid) if isinstance(data, Stream)]
        self._draws = Draws(Generators(stream.given for stream in self._streams))
        self._keeps_draws = bool(self._file) and _keeps_draws(job)
        self._is_saved = self._has_trained = False
        self._best_stage: tuple[float, int] | None = None  # Its best loss, and its number.
        self.latest: Losses = {}, {}
        self._process = os.getpid()
        self.is_iterated = False  # Whether the caller's code runs between epochs, as in itertrain.

    def check_memory(self) -> None:
        """Raise now if the run could not be planned."""
        plan = planner.plan_alone(self._job)
        if self._file:
            self._file.require_room(plan)

    def epochs(self) -> Epochs:
        """Train, and yield the latest losses after each epoch."""
        with noting_progress(lambda: self._file and self._file.last_saved):
            try:
                yield from self._stages()
                self._interrupts.release()  # If a handler raises in here, deliver finishes it.
            except Exception as error:
                if self._interrupts.pending:
                    say_before_ending(error)
                raise
            finally:
                self._interrupts.deliver()

    def _stages(self) -> Epochs:
        group, model = self.group, self._model
        with contextlib.ExitStack() as stack:
            self._interrupts.watch()
            stack.enter_context(group.propagating_errors())
            stack.enter_context(_logging_if(group.is_main))
            if self._file:
                stack.enter_context(self._file.lock.held())
            # The file is closed before the first save, since Windows cannot replace an open one.
            reading = stack.enter_context(contextlib.ExitStack())
            saved = self._file.open(reading) if self._file else None
            progress, plan = self._start(saved)
            stack.enter_context(self._adopting_draft())
            # On the CPU, a run's memory is what the process grows by, plus the weights it has now.
            found = model.network.bytes_in(Place(model.device))
            baseline = device_memory.bytes_in_use(model.device) - found
            self._interrupts.hold()
            for stage_plan in plan.stages:
                progress.choices[progress.stage] = stage_plan.layout.choices
                meter = device_memory.PeakMeter(model.device, baseline)
                trainer = StageTrainer(
                    self._job, progress, stage_plan, meter, self._clock(progress), self._draws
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

    def _start(self, saved: Saved | None) -> tuple[Progress, Plan]:
        """Plan the run, and bring the draft to where the run starts or goes on."""
        job, own = self._job, saved.run.progress if saved and saved.run else None
        plain = self.group.from_main("the progress file", to_plain(own))
        progress = from_plain(Progress, plain) if plain else starting.new_progress(job)
        plan = starting.plan_rest(job, progress)
        if self._file and plan.stages:
            self._file.require_room(plan)
        if plain:
            self._interrupts.hold()  # Or Ctrl-C would leave a mixture of old and new weights.
            starting.start_from_saved(job, progress, plan, saved)
            if progress.current and progress.current.epochs:
                self._note_latest(progress.current.validations.latest)
        else:
            starting.start_fresh(job, progress, plan)
        self._has_trained = bool(plain)
        if plan.stages:
            job.model.calibration = None
        if self._kept_stages:
            self._kept_stages.warn_of_missing(progress.stage + (not plan.stages))
        job.model.seen = job.model.seen.after(job.seen)
        starting.measure_data(job, progress)
        job.model.chosen = choice_report.summary(job.options, job.left_out.share)
        self._report_choices()
        if progress.draws:
            self._draws.resume(progress.draws)
            for stream in self._streams:
                stream.note_resumed()
        return progress, plan

    @contextlib.contextmanager
    def _adopting_draft(self) -> Iterator[None]:
        """Change the model, and change it back if the first batch or validation is refused."""
        before = self._model.draft()
        self._model.adopt(self.draft)
        self._job = replace(self._job, model=self._model)
        try:
            yield
        except Exception:
            if not self._has_trained:
                self._model.adopt(before)
            raise

    def _report_choices(self) -> None:
        job = self._job
        if job.options.chooser and job.stages[-1].metrics and not job.is_validated:
            warn("metrics has no effect: no rows could be held out. Give validation data.")
        if job.options.chooser and logger.isEnabledFor(logging.INFO):
            lines = choice_report.explain(job.model.chosen, job.is_validated)
            for line in job.model.preprocessor.describe_scaling(), *lines:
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
        if not (stage.algorithm.compares_depths and job.is_validated):
            return
        if self._best_stage and self._best_stage[0] < seen.best_loss:
            best, number = self._best_stage
            values = (x if stage.select_by == "loss" else -x for x in (seen.best_loss, best))
            logger.info(_WORSE, stage, number, stage.select_by, *values)
        else:
            self._best_stage = seen.best_loss, stage.number

    def _restore(self, saved: Saved | None, stores: Mapping[str, Store]) -> None:
        if saved:
            saved.restore(stores)
        broadcast.broadcast_stores(self.group, stores)

    def _handle(self, event: Event, trainer: StageTrainer) -> Iterator[Losses]:
        """React to an event: call the callback, save, yield to the caller, or deliver a signal."""
        progress = trainer.progress
        self._is_saved &= event is Event.PAUSE  # Any other event makes the last save stale.
        if not self._has_trained and (progress.updates or event is Event.ROW_ADDED):
            self._has_trained = True
            if self._file:  # Not sooner, so that a call which is refused leaves the file alone.
                self._file.path.make_way(self._model)
        if event is Event.ROW_ADDED:
            algorithm = trainer.stage.algorithm
            self._model.note_epoch(
                algorithm.uses_targets, trainer.stage.is_last, algorithm.is_staged
            )
            # The callback comes before any save, so that a file holds its verdict.
            progress.stop_requested |= self._is_stop_requested(trainer)
        if event is Event.STAGE_DONE:
            self._keep_result(trainer)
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
                trainer.run.mean_weight = starting.mean_weight(self._job) or trainer.run.mean_weight
        elif self._interrupts.pending:
            self._deliver_signals(trainer)
            self._interrupts.hold()

    def _keep_result(self, trainer: StageTrainer) -> None:
        """Calibrate a stage's result, and write it if asked, before the progress file moves on."""
        try:
            is_wanted = trainer.stage.is_last or self._kept_stages
            calibration = trainer.calibration() if is_wanted else None
            if trainer.stage.is_last:
                self._model.calibration = calibration
            if self._kept_stages:
                self._kept_stages.write(trainer.workspace, calibration)
        except Exception:
            self._save_before_error(trainer)
            raise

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
        """Make the loaders check all rows again, because the caller's code may change them."""
        for source in *self._job.train.first.sources, *self._job.valid.first.sources:
            source.gatherer.forget_checks()

    def _note_latest(self, valid: Mapping[str, float]) -> None:
        history = self._job.model.history  # The caller may have edited it.
        train = history[-1].get("train") if history else None
        self.latest = dict(train if isinstance(train, dict) else {}), dict(valid)

    @contextlib.contextmanager
    def _callers_turn(self, trainer: StageTrainer, deliver: bool = True) -> Iterator[None]:
        """Run the caller's code under its own signal handlers, and save if the run ends there."""
        self._process = os.getpid()
        with before_termination(partial(self._save_and_unlock, trainer) if self._file else None):
            try:
                if deliver and self._interrupts.pending:
                    self._deliver_signals(trainer)
                self._interrupts.release()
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

    def _save_and_unlock(self, trainer: StageTrainer) -> None:
        assert self._file
        self._save_unless_replaced(trainer)
        self._file.lock.release()

    def _save_unless_replaced(self, trainer: StageTrainer) -> None:
        if os.getpid() != self._process:  # A forked child must not write its parent's file.
            return
        if self._file and not self._is_saved and self._file.path.was_replaced():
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
            if self._keeps_draws:
                trainer.run.draws = self._draws.saved(trainer.progress.batches)
            self._is_saved = self._file.save(self._model, trainer.run, trainer.stores(), may_skip)


def _keeps_draws(job: Job) -> bool:
    """Return whether the generators' state belongs to the run.

    Several processes must all see the same stream. Whatever else they draw may differ on purpose.
    """
    if not job.group.is_single_process:
        return isinstance(job.train, Stream)
    return job.has_random_loss or any(
        isinstance(x, Stream) or x.may_vary for x in (job.train, job.valid)
    )


@contextlib.contextmanager
def _logging_if(is_wanted: bool) -> Iterator[None]:
    def gate(record: logging.LogRecord) -> bool:
        return is_wanted

    logger.addFilter(gate)
    try:
        yield
    finally:
        logger.removeFilter(gate)
