"""One training call, from checked data to the last epoch."""

import contextlib
import copy
import logging
from collections.abc import Generator, Iterator
from typing import Any

from ..datasets import statistics
from ..datasets.examples import Examples
from ..errors import DataError, warn
from ..files.contents import Saved
from ..network.state import ModelState
from ..options.groups import RunOptions
from ..training import advice, plan
from ..training.loop import Event, Job, Loop
from ..training.progress import Progress, StageProgress
from ..training.stages import Stage, make_stages
from .bars import Bars
from .progress_file import ProgressFile
from .signals import Interrupts

logger = logging.getLogger("layerwise")

Losses = tuple[dict[str, float], dict[str, float]]


class Run:
    """Making a run checks all that can be checked beforehand; ``epochs`` then carries it out."""

    def __init__(self, model: ModelState, options: RunOptions, train: Any, valid: Any) -> None:
        model.loss.require_function()
        training = Examples(model, train, "training", model.weighted)
        validation = training
        if valid is not None:
            validation = Examples(model, valid, "validation", model.weighted)
        stages = make_stages(model.network, options)
        self._job = Job(model, options.algo, stages, training, validation)
        self._reporting = options.reporting
        path = options.saving.save_progress
        self._file = ProgressFile(path, options.saving, self._job) if path else None
        self._interrupts = Interrupts()
        self._is_saved = False
        self._has_updated = False
        self.latest: Losses = {}, {}

    def epochs(self) -> Generator[Losses, None, None]:
        with contextlib.ExitStack() as stack:
            # Its own stack, because Windows cannot replace a file that is still open.
            reading = stack.enter_context(contextlib.ExitStack())
            saved = self._file.open(reading) if self._file else None
            stack.callback(self._interrupts.deliver)
            if not saved:
                stack.enter_context(self._learned_scaling())
            loop = Loop(self._job, self._resumed(saved) if saved else self._fresh())
            self._warn_of_coupled_rows(loop.progress)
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
        if not model.standardize:
            statistics.warn_if_badly_scaled(self._job.train)
        elif before.inputs is None:
            model.scaling = statistics.learn_scaling(model, self._job.train)
        try:
            yield
        except DataError:
            if not self._has_updated:
                model.scaling = before
            raise

    def _fresh(self) -> Progress:
        model = self._job.model
        advice.warn_if_loss_does_not_fit(model)
        call = 1 + max((row["call"] for row in model.history), default=0)
        return Progress(call, [self._choose(stage) for stage in self._job.stages])

    def _resumed(self, saved: Saved) -> Progress:
        assert saved.run is not None
        job, progress = self._job, saved.run.progress
        self._interrupts.hold()  # Or Ctrl-C would leave a mixture of old and new weights.
        saved.load_into(job.model)
        if progress.current and progress.current.epochs:
            self._note_latest(progress.current)
        if progress.leaves_nothing_to_do(job.stages[-1].options.stopping):
            logger.info("the saved run had finished; its result is loaded")
            return progress
        logger.info("resuming in %s", job.stages[progress.stage])
        changed = [
            stage
            for stage in job.stages[progress.stage :]
            if not progress.choices[stage.number - 1].obey(stage.options.memory, job.batches(stage))
        ]
        for stage in changed:
            progress.choices[stage.number - 1] = self._choose(stage)
        if changed:
            warn(
                "the memory options differ from the saved run's, so it was planned again. The "
                "result will agree with an unbroken run's to rounding, not bit for bit."
            )
        return progress

    def _choose(self, stage: Stage) -> plan.Choices:
        model = self._job.model
        batches = self._job.batches(stage)
        return plan.choose(stage.network(model), stage.options.memory, batches, model.device)

    def _warn_of_coupled_rows(self, progress: Progress) -> None:
        job = self._job
        is_split = any(
            choices.micro_batch < job.batches(stage).rows
            for stage, choices in zip(job.stages, progress.choices, strict=True)
        )
        if is_split and advice.loss_couples_rows(job.model):
            warn(
                f"the loss {job.model.loss.name!r} couples rows, so splitting a batch changes the "
                "result. Remove accum_steps and micro_batch for the loss of the whole batch."
            )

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
        self.latest = dict(self._job.model.history[-1]["train"]), dict(current.validations.latest)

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
        stage = self._job.stages[progress.stage]
        if not stage.is_last:
            names = ", ".join(
                layer.name for layer in self._job.model.network.layers[stage.number + 1 :]
            )
            warn(f"training was closed in {stage}, so this run never trained {names}.")
