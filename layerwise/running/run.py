"""One training call, from checked data to the last epoch."""

import contextlib
import copy
import logging
from collections.abc import Callable, Generator, Iterator
from dataclasses import astuple
from functools import partial
from typing import Any

from ..datasets import statistics
from ..datasets.examples import Examples
from ..datasets.slabs import Slabs
from ..datasets.sources import came_from_data
from ..errors import warn
from ..network.parameters import Parameter
from ..network.state import ModelState
from ..options.groups import RunOptions
from ..planning.inference import plan_inference
from ..planning.plan import Plan
from ..planning.stages import Stage
from ..storage.store import Place
from ..team import Team
from ..training import advice
from ..training.events import Event
from ..training.loop import Loop
from ..training.progress import Progress, StageProgress
from . import agreement
from .bars import Bars
from .handover import Handover
from .planner import Planner
from .preparation import open_job
from .progress_file import ProgressFile
from .signals import Interrupts, before_termination

logger = logging.getLogger("layerwise")

Losses = tuple[dict[str, float], dict[str, float]]


class Run:
    """Making a run checks all that can be checked beforehand; ``epochs`` then carries it out."""

    def __init__(self, model: ModelState, options: RunOptions, train: Any, valid: Any) -> None:
        team = self.team = Team(options.sharing.distributed)
        path, self._names_before = options.saving.save_progress, model.names
        try:
            with team.reporting():
                job = self._job = open_job(model, options, team, train, valid)
                self._file = (
                    ProgressFile(path, options.saving, job) if path and team.leads else None
                )
                agreement.require_same_run(job)
        except BaseException:
            model.names = self._names_before
            raise
        self._planner = Planner(job, self._file)
        self._reporting = options.reporting
        self._interrupts = Interrupts()
        self._is_saved = False
        self._has_updated = False
        self.latest: Losses = {}, {}
        self.is_iterated = False  # By the caller, whose code then runs between the epochs.

    def check_memory(self) -> None:
        """Raise now if the run could not be planned."""
        self._planner.check()

    def epochs(self) -> Generator[Losses, None, None]:
        team = self.team
        with contextlib.ExitStack() as stack:
            stack.callback(self._interrupts.deliver)
            stack.enter_context(team.reporting())
            stack.enter_context(_logging_if(team.leads))
            # Its own stack, because Windows cannot replace a file that is still open.
            reading = stack.enter_context(contextlib.ExitStack())
            start = Handover(
                team, self._job.model, self._file.open(reading) if self._file else None
            )
            if start.progress:
                loop = self._resumed(start, start.progress)
            else:
                loop = self._fresh(start)
                stack.enter_context(self._learned_scaling(start))
            if loop:
                events = stack.enter_context(contextlib.closing(loop.events(start.restore)))
                bars = Bars(loop, self._reporting.progress if team.leads else False)
                stack.callback(bars.close)
                self._interrupts.hold()
                for event in events:
                    reading.close()
                    bars.show(event)
                    yield from self._handle(event, loop)
            team.gather("the end of a training call")  # By now, the file is written.

    @contextlib.contextmanager
    def _learned_scaling(self, start: Handover) -> Iterator[None]:
        """Learned at the first call, and forgotten again if that call fails on its data."""
        model, before = self._job.model, self._job.model.scaling
        try:
            if not model.standardize:
                statistics.warn_if_badly_scaled(self._job.train.first)
            elif self.team.leads or not isinstance(self._job.train, Examples):
                # Every process looks at a stream, or they would be at different places in it.
                model.scaling = statistics.learn_scaling(model, self._job.train)
            start.share_scaling()
            yield
        except Exception as error:
            if came_from_data(error) and not self._has_updated:
                model.scaling, model.names = before, self._names_before
            raise

    def _fresh(self, start: Handover) -> Loop:
        job, model, train = self._job, self._job.model, self._job.train
        calls = (row.get("call") for row in model.history)  # The caller may have added rows.
        call = 1 + max((call for call in calls if isinstance(call, int)), default=0)
        slabs = Slabs.of(train.sources) if isinstance(train, Examples) else None
        # One process may keep in a file what another has in memory, but all need one order.
        call, sizes = self.team.leaders("the order of rows", [call, slabs and astuple(slabs)])
        progress = Progress(call, [], slabs=Slabs(*sizes) if sizes else None)
        plan = self._planner.plan(progress)
        if job.algo != "pretrain":
            advice.warn_if_losses_do_not_fit(model)
        if slabs and job.stages[0].options.batching.shuffle:
            advice.warn_of_tall_chunks(train.first, slabs)
        start.share_weights(self._places(plan, job.stages[0]))
        return Loop(job, progress, plan)

    def _resumed(self, start: Handover, progress: Progress) -> Loop | None:
        """``None`` if the run had finished, and its result is all that was wanted."""
        job, stage = self._job, self._job.stages[progress.stage]
        if progress.leaves_nothing_to_do(stage.options.stopping):
            resting = plan_inference(job.model, stage.options.memory)
            self._load(start, progress, lambda param: resting.place_of(param, job.model))
            logger.info("the saved run had finished; its result is loaded")
            return None
        plan = self._planner.plan(progress)
        self._load(start, progress, self._places(plan, stage))
        logger.info("resuming in %s", stage)
        return Loop(job, progress, plan)

    def _places(self, plan: Plan, first: Stage) -> Callable[[Parameter], Place]:
        trained = set(first.networks(self._job.model)[1].active_params)
        return lambda param: plan.stages[0].place_of(param, param in trained)

    def _load(
        self, start: Handover, progress: Progress, place: Callable[[Parameter], Place]
    ) -> None:
        self._interrupts.hold()  # Or Ctrl-C would leave a mixture of old and new weights.
        start.load(place)
        if progress.current and progress.current.epochs:
            self._note_latest(progress.current)

    def _handle(self, event: Event, loop: Loop) -> Iterator[Losses]:
        current = loop.progress.current
        self._is_saved &= event is Event.PAUSE
        self._has_updated |= current is None or current.updates > 0
        # The callback comes before any save, so that a file holds its verdict.
        if event is Event.ROW_ADDED and current:
            current.stop_requested = self._is_stop_requested(loop)
        if self._file and self._file.is_due(event, loop):
            self._save(loop)
        if event is Event.EPOCH_DONE and current:
            self._note_latest(current)
            if self.is_iterated:
                self._forget_checks()
            with self._callers_turn(loop):
                yield self.latest
        elif self._interrupts.pending:
            self._deliver_signals(loop)
            self._interrupts.hold()

    def _is_stop_requested(self, loop: Loop) -> bool:
        verdict = False
        if callback := self._reporting.callback:
            self._forget_checks()
            with self._callers_turn(loop, deliver=False):
                verdict = bool(callback(copy.deepcopy(self._job.model.history[-1])))
        try:
            return any(self.team.gather("the end of an epoch", verdict))
        except Exception:
            self._save(loop)
            raise

    def _forget_checks(self) -> None:
        """The caller's code is about to run, and may change the data."""
        for source in *self._job.train.first.sources, *self._job.valid.first.sources:
            source.gatherer.forget_checks()

    def _note_latest(self, current: StageProgress) -> None:
        history = self._job.model.history  # The caller may have edited it.
        train = history[-1].get("train") if history else None
        self.latest = (
            dict(train if isinstance(train, dict) else {}),
            dict(current.validations.latest),
        )

    @contextlib.contextmanager
    def _callers_turn(self, loop: Loop, deliver: bool = True) -> Iterator[None]:
        """The caller's code runs under its own signal handlers. If it ends the run, save first."""
        try:
            self._interrupts.release()
            if deliver and self._interrupts.pending:
                self._deliver_signals(loop)
            # torchrun terminates the other processes as soon as one has failed.
            is_guarded = self._file and not self.team.is_alone
            with before_termination(
                partial(self._save_unless_replaced, loop) if is_guarded else None
            ):
                self._interrupts.deliver_held_child()
                yield
            self._interrupts.hold()
        except BaseException as error:
            self._interrupts.hold()
            self._save_unless_replaced(loop)
            if isinstance(error, GeneratorExit):
                self._warn_of_untrained_layers(loop.progress)
            raise

    def _save_unless_replaced(self, loop: Loop) -> None:
        if self._file and not self._is_saved and self._file.was_replaced():
            warn("an older run was closed without saving: another has since written its file.")
        else:
            self._save(loop)

    def _deliver_signals(self, loop: Loop) -> None:
        self._interrupts.hold()
        self._save(loop)
        if self._interrupts.is_fatal:
            self.team.leave("it was terminated by a signal.")
        self._interrupts.deliver()

    def _save(self, loop: Loop) -> None:
        if self._file and not self._is_saved:
            self._is_saved = True  # A save that fails is not tried again on the way out.
            self._file.save(loop)

    def _warn_of_untrained_layers(self, progress: Progress) -> None:
        model, stages = self._job.model, self._job.stages
        stage = stages[progress.stage]
        if not stage.is_last:
            done, planned = (
                {param for each in some for param in each.networks(model)[1].params}
                for some in (stages[: stage.number], stages)
            )
            left = planned - done
            names = ", ".join(x.name for x in model.network.layers if left.intersection(x.params))
            warn(f"training was closed in {stage}, so this run never trained {names}.")


@contextlib.contextmanager
def _logging_if(is_wanted: bool) -> Iterator[None]:
    def gate(record: logging.LogRecord) -> bool:
        return is_wanted

    logger.addFilter(gate)
    try:
        yield
    finally:
        logger.removeFilter(gate)
