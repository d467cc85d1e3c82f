"""A run's progress file: whether to go on from it, when to write it, and what to put in."""

import contextlib
import logging
import os
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..checkpoint.atomic import RenameRefusedError
from ..checkpoint.contents import Saved, save
from ..checkpoint.history_text import HistoryText
from ..checkpoint.opening import open_saved
from ..checkpoint.progress import Progress
from ..checkpoint.saved_run import SavedRun
from ..core.errors import CheckpointError, MismatchError, warn
from ..core.serialization import saved_as
from ..core.units import format_bytes, printable
from ..network.graph import Network
from ..network.parameters import Initializer, ModuleParameter
from ..network.state import ModelState, digest
from ..options.groups import Saving
from ..planning.job import Job
from ..planning.placement import StagePlan
from ..planning.plan import Plan
from ..planning.policy import LeftOut
from ..preprocess.preprocessor import Preprocessor
from ..storage.store import Readable, Store
from . import samples, settings
from .events import Event
from .progress_lock import ProgressLock
from .progress_path import ProgressPath

logger = logging.getLogger("layerwise")

_DEFAULT_MINUTES = 10.0
_CHANGED_BEFORE = (
    "The weights before this call have changed, as they do when an earlier call, such as pretrain, "
    "is given more epochs. "
)
_BEGUN_EARLIER = (
    "An earlier release began this run. If a call before it has no progress file, give that call "
    "its old defaults, as CHANGELOG.rst says."
)


class ProgressFile:
    """The file to which a run saves, and from which it may resume.

    It is made before anything is trained, so that a path that cannot be written fails first.
    """

    def __init__(self, options: Saving, job: Job) -> None:
        self.path = ProgressPath(str(options.save_progress))
        self._resume = options.resume
        self._every = _DEFAULT_MINUTES if options.save_every is None else options.save_every
        self._job, self._draft = job, job.model
        self.lock = ProgressLock(self.path.fixed)
        with self.lock.held():
            self.path.destination().check()
        self._settings = settings.describe(job) | {"samples": samples.take(job)}
        self._start: str | None = None
        self._history_text = HistoryText()
        self.last_saved: Path | None = None
        self._saved_at = time.monotonic()
        self.path.note_file(is_own=self._resume)

    def was_taken_over(self) -> bool:
        """Return whether a newer run has shared this one's lock, and has written the file."""
        return self.lock.was_shared and self.path.was_replaced()

    def open(self, stack: contextlib.ExitStack) -> Saved | None:
        """Open the file to resume from, and check that it fits. Return ``None`` for a fresh run."""
        path, self._saved_at = self.path.destination().path, time.monotonic()
        self.path.note_file(is_own=self._resume)
        if not (self._resume and os.path.isfile(path)):
            self._start = None if _is_uninitialized(self._draft) else digest(self._draft.weights)
            return None
        saved = stack.enter_context(open_saved(path))
        try:
            self._start = self._require_same_run(saved, path).start
        except MismatchError as error:
            if saved.run and saved.run.left_out.is_migrated:
                raise MismatchError(*error.args, _BEGUN_EARLIER) from None
            raise
        return saved

    def _require_same_run(self, saved: Saved, path: Path) -> SavedRun:
        if saved.run is None:
            raise MismatchError(
                f"cannot resume from {path}: it holds a model, but no progress. Load it and train, "
                "with another path for save_progress."
            )
        saved.require_same_layers(self._draft)
        settings.require_same(saved.run, self._settings, self._job, path)
        try:
            saved.require_same_modules(self._draft)
        except MismatchError as error:
            raise MismatchError(f"cannot resume from {path}: {error}") from None
        if not _fits(saved.run.progress, self._job):
            raise CheckpointError(f"cannot resume from {path}: its counts of batches are damaged.")
        if not self._has_weights_of(saved, saved.run.start):
            cause = _CHANGED_BEFORE if self._draft.history else ""
            raise MismatchError(
                f"cannot resume from {path}: this model's weights are neither those that the run "
                f"started from nor the file's own. {cause}To train from the weights that it has "
                "now, give this call another save_progress, or delete that file. To go on with "
                "the saved run instead, load the file first."
            )
        return saved.run

    def _has_weights_of(self, saved: Saved, start: str | None) -> bool:
        """Return whether the model has the file's weights, or those that its run started from.

        A ``start`` of ``None`` stands for the weights that the layers and the seed give.
        """
        model, specs = self._draft, saved.model.network.specs
        if start is None and _is_uninitialized(model) and model.network.specs == specs:
            return True
        ours = digest(model.weights)
        if ours == start or ours == digest(saved.model.weights):
            return True
        if start is not None or _has_trained_modules(model):
            return False
        drawn = _drawn(model)
        fresh = Network.build(specs, model.dtype, model.seed).used_params
        expected = digest({param.name: param.values for param in fresh if param.name in drawn})
        return digest(drawn) == expected

    def require_room(self, plan: Plan) -> None:
        """Raise now if the files will not fit: each is written beside the one before."""
        path, size = self.path.destination().path, plan.progress_file_bytes
        needed = max(size, 2 * size - self.path.own_bytes) if self._every else size
        needed += max(_new_scratch_bytes(stage, path.parent) for stage in plan.planned)
        if (free := _free_bytes(path.parent)) is not None and needed > free:
            raise CheckpointError(
                f"cannot write {path}: saving progress needs {format_bytes(needed)} of disk, but "
                f"{format_bytes(free)} is free. Free space, or use another disk."
            )

    def is_due(self, event: Event, epochs: int) -> bool:
        """Return whether to save at this event, with so many epochs of the stage done."""
        if event is Event.STAGE_DONE:
            return True
        if isinstance(self._every, float) and event is not Event.PAUSE:
            return 0 < 60 * self._every <= time.monotonic() - self._saved_at
        return event is Event.EPOCH_DONE and bool(self._every) and epochs % self._every == 0

    def save(
        self,
        model: ModelState,
        progress: Progress,
        stores: Mapping[str, Store],
        may_skip: bool = False,
    ) -> bool:
        """Write the file, and return whether that was done.

        With ``may_skip``, a previous file that cannot be replaced just now stays, with a warning.
        """
        self.path.make_way(model)
        destination = self.path.destination()
        run = SavedRun(progress, self._settings, self._start, self._job.left_out)
        try:
            save(destination, model, run, stores, self._history_text)
        except CheckpointError as error:
            is_blocked = isinstance(cause := error.__cause__, RenameRefusedError)
            if not (may_skip and is_blocked and destination.path.exists()):
                raise
            warn(
                f"{destination.path} keeps its earlier progress: {cause}. Close any program that "
                "has it open. Training goes on, and the next save tries again."
            )
            self._saved_at = time.monotonic()
            return False
        self.path.note_file(is_own=True)
        self.last_saved, self._saved_at = destination.path, time.monotonic()
        logger.info("saved progress to %s", printable(destination.path))
        return True


def _free_bytes(folder: Path) -> int | None:
    """Return the free space, or ``None`` on a file system that does not tell."""
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return None
    return usage.free if usage.total else None


@dataclass(frozen=True)
class Earlier:
    """What a call has to know about the run that it resumes, before it can open its data."""

    preprocessor: Preprocessor = saved_as("preprocessor")  # Without its scales.
    left_out: LeftOut = saved_as("left_out")


def peek(options: Saving, model: ModelState) -> Earlier | None:
    """Look into the file that the call resumes from. If the file will not do, return ``None``, and
    leave the error to ``ProgressFile.open``."""
    path = os.path.expanduser(options.save_progress or "")
    if options.resume and os.path.isfile(path):  # Opening a named pipe would never return.
        with contextlib.suppress(CheckpointError, OSError), open_saved(path, verify=False) as saved:
            if not model.open_widths:
                saved.require_same_layers(model)
            if saved.run:
                return Earlier(saved.model.preprocessor.without_scales(), saved.run.left_out)
    return None


def _fits(progress: Progress, job: Job) -> bool:
    """Return whether the saved counts of batches are possible for this job."""
    if (current := progress.current) is None:
        return True
    per_epoch = job.batches(job.stages[progress.stage]).per_epoch
    in_epoch = current.batches - current.epochs * per_epoch
    lacks_sums = in_epoch and current.updates == current.batches and not current.sums.weight
    return 0 <= in_epoch <= per_epoch and not lacks_sums


def _new_scratch_bytes(stage: StagePlan, folder: Path) -> int:
    """Return what the stage will take from the disk that holds ``folder``."""
    resources = stage.resources
    if not stage.scratch_bytes or resources.scratch_dir.stat().st_dev != folder.stat().st_dev:
        return 0
    return max(0, stage.scratch_bytes - resources.held_on_disk)


def _drawn(model: ModelState) -> dict[str, Readable]:
    params = model.network.used_params
    return {p.name: p.values for p in params if not isinstance(p, ModuleParameter)}


def _has_trained_modules(model: ModelState) -> bool:
    return bool(model.network.modules and model.history)


def _is_uninitialized(model: ModelState) -> bool:
    """Return whether the model is as it was built.

    Its modules' weights are not compared, since a script that does not seed torch gets new ones at
    every start.
    """
    is_drawn_later = all(isinstance(values, Initializer) for values in _drawn(model).values())
    return is_drawn_later and not _has_trained_modules(model)
