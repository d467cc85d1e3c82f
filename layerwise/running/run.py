"""One training call, from checked data to the last epoch."""

import contextlib
import copy
import logging
from collections.abc import Callable, Generator, Iterator
from typing import Any

from ..datasets import statistics
from ..datasets.buffers import Room
from ..datasets.examples import Examples, Purpose
from ..datasets.opening import open_for_training
from ..datasets.slabs import Slabs
from ..datasets.sources import came_from_data
from ..datasets.streams import STREAMED_BATCHES
from ..errors import warn
from ..files.contents import Saved
from ..network.parameters import Parameter
from ..network.state import ModelState
from ..options.groups import RunOptions
from ..planning.inference import plan_inference
from ..planning.layout import Choices
from ..planning.plan import Plan, make_plan, make_searches
from ..planning.stages import Stage, make_stages
from ..storage.store import Place
from ..training import advice
from ..training.job import Event, Job
from ..training.loop import Loop
from ..training.progress import Progress, StageProgress
from .bars import Bars
from .progress_file import ProgressFile
from .signals import Interrupts

logger = logging.getLogger("layerwise")

Losses = tuple[dict[str, float], dict[str, float]]


class Run:
    """Making a run checks all that can be checked beforehand; ``epochs`` then carries it out."""

    def __init__(self, model: ModelState, options: RunOptions, train: Any, valid: Any) -> None:
        stages = make_stages(model, options)
        losses = () if stages[0].reconstructs else model.losses
        if losses:
            model.require_usable_losses()
        room = Room.of(model, [stage.options.memory for stage in stages])
        purpose = Purpose(model, losses, model.weighted, room, "training", _most_batches(stages))
        path, self._names_before = options.saving.save_progress, model.names
        try:
            self._job = Job(model, options.algo, stages, *open_for_training(purpose, train, valid))
            self._file = ProgressFile(path, options.saving, self._job) if path else None
        except BaseException:
            model.names = self._names_before
            raise
        self._reporting = options.reporting
        self._interrupts = Interrupts()
        self._is_saved = False
        self._has_updated = False
        self.latest: Losses = {}, {}

    def check_memory(self) -> None:
        """Raise now if the run could not be planned."""
        self._plan(0, kept=[])

    def epochs(self) -> Generator[Losses, None, None]:
        with contextlib.ExitStack() as stack:
            # Its own stack, because Windows cannot replace a file that is still open.
            reading = stack.enter_context(contextlib.ExitStack())
            saved = self._file.open(reading) if self._file else None
            stack.callback(self._interrupts.deliver)
            loop = self._resumed(saved) if saved else self._fresh()
            if loop is None:
                return
            if not saved:
                stack.enter_context(self._learned_scaling())
            events = loop.events(saved.restore if saved else lambda stores: None)
            stack.enter_context(contextlib.closing(events))
            bars = stack.enter_context(contextlib.closing(Bars(loop, self._reporting.progress)))
            self._interrupts.hold()
            for event in events:
                reading.close()
                bars.show(event)
                yield from self._handle(event, loop)

    @contextlib.contextmanager
    def _learned_scaling(self) -> Iterator[None]:
        """Learned at the first call, and forgotten again if that call fails on its data."""
        model, before = self._job.model, self._job.model.scaling
        try:
            if not model.standardize:
                statistics.warn_if_badly_scaled(self._job.train.first)
            else:
                model.scaling = statistics.learn_scaling(model, self._job.train)
            yield
        except Exception as error:
            if came_from_data(error) and not self._has_updated:
                model.scaling, model.names = before, self._names_before
            raise

    def _fresh(self) -> Loop:
        model, plan = self._job.model, self._plan(0, kept=[])
        if self._job.algo != "pretrain":
            advice.warn_if_losses_do_not_fit(model)
        calls = (row.get("call") for row in model.history)  # The caller may have added rows.
        call = 1 + max((call for call in calls if isinstance(call, int)), default=0)
        train = self._job.train
        slabs = Slabs.of(train.sources) if isinstance(train, Examples) else None
        if slabs and self._job.stages[0].options.batching.shuffle:
            advice.warn_of_tall_chunks(train.first, slabs)
        return self._loop(Progress(call, [], slabs=slabs), plan)

    def _resumed(self, saved: Saved) -> Loop | None:
        """``None`` if the run had finished, and its result is all that was wanted."""
        assert saved.run is not None
        job, progress = self._job, saved.run.progress
        stage = job.stages[progress.stage]
        if progress.leaves_nothing_to_do(stage.options.stopping):
            resting = plan_inference(job.model, stage.options.memory)
            self._load(saved, progress, lambda param: resting.place_of(param, job.model))
            logger.info("the saved run had finished; its result is loaded")
            return None
        kept = progress.choices[progress.stage :]
        plan, trained = self._plan(progress.stage, kept), set(stage.networks(job.model)[1].params)
        self._load(saved, progress, lambda param: plan.stages[0].place_of(param, param in trained))
        logger.info("resuming in %s", stage)
        if kept != [planned.layout.choices for planned in plan.stages]:
            warn(
                "the saved run's plan does not fit this call's memory or options, so it was "
                "planned again. The result will agree with an unbroken run's to rounding."
            )
        return self._loop(progress, plan)

    def _load(self, saved: Saved, progress: Progress, place: Callable[[Parameter], Place]) -> None:
        self._interrupts.hold()  # Or Ctrl-C would leave a mixture of old and new weights.
        saved.load_into(self._job.model, place)
        if progress.current and progress.current.epochs:
            self._note_latest(progress.current)

    def _plan(self, first_stage: int, kept: list[Choices]) -> Plan:
        job = self._job
        searches = make_searches([job.workload(s) for s in job.stages[first_stage:]], job.may_split)
        plans = [search.keeping(choices) for search, choices in zip(searches, kept, strict=False)]
        plan = make_plan(searches, plans)
        if self._file:
            self._file.require_room(plan)
        return plan

    def _loop(self, progress: Progress, plan: Plan) -> Loop:
        job = self._job
        progress.choices[progress.stage :] = [planned.layout.choices for planned in plan.stages]
        logger.debug("%s", plan)
        splits = zip(job.stages, progress.choices, strict=True)
        is_split = any(choices.micro_batch < job.batches(stage).rows for stage, choices in splits)
        if is_split and not job.may_split():
            warn(
                f"the loss {job.coupling_loss!r} couples rows, so splitting a batch changes the "
                "result. Remove accum_steps and micro_batch for the loss of the whole batch."
            )
        return Loop(job, progress, plan)

    def _handle(self, event: Event, loop: Loop) -> Iterator[Losses]:
        current, callback = loop.progress.current, self._reporting.callback
        self._is_saved &= event is Event.PAUSE
        self._has_updated |= current is None or current.updates > 0
        # The callback comes before any save, so that a file holds its verdict.
        if event is Event.ROW_ADDED and callback and current:
            with self._callers_turn(loop, deliver=False):
                current.stop_requested = bool(callback(copy.deepcopy(self._job.model.history[-1])))
        if self._file and self._file.is_due(event, loop):
            self._save(loop)
        if event is Event.EPOCH_DONE and current:
            self._note_latest(current)
            with self._callers_turn(loop):
                yield self.latest
        elif self._interrupts.pending:
            self._deliver_signals(loop)
            self._interrupts.hold()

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
            yield
            self._interrupts.hold()
        except BaseException as error:
            self._interrupts.hold()
            if self._file and not self._is_saved and self._file.was_replaced():
                warn("an older run was closed without saving: another has since written its file.")
            else:
                self._save(loop)
            if isinstance(error, GeneratorExit):
                self._warn_of_untrained_layers(loop.progress)
            raise

    def _deliver_signals(self, loop: Loop) -> None:
        self._interrupts.hold()
        self._save(loop)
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


def _most_batches(stages: list[Stage]) -> int | None:
    """Whoever limits the batches of an epoch may have data without an end."""
    longest = max(stage.options.batching.train_batches or 0 for stage in stages)
    return max(longest, STREAMED_BATCHES) if longest else None
