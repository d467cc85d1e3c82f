"""The one training loop. It yields at every point where a run can be saved and later resumed."""

from collections.abc import Callable, Generator, Mapping

from .. import devices
from ..planning.plan import Plan
from ..storage.store import Place, Store
from . import advice
from .epochs import SamplingLoop, StageLoop
from .events import Event
from .job import Job
from .progress import Progress, StageProgress
from .recovery import Recovery
from .workspace import Workspace

Restore = Callable[[Mapping[str, Store]], None]
"""Fills a resumed stage's stores with what was saved."""


class Loop:
    """Advances ``progress`` through the job. A fresh run and a resumed one take the same path.

    ``plan`` covers the stages from ``progress.stage`` on.
    """

    def __init__(self, job: Job, progress: Progress, plan: Plan) -> None:
        self.job = job
        self.progress = progress
        self._plan = plan
        # On the CPU, a run is charged with the process's growth and with the weights it found.
        found = job.model.network.bytes_in(Place(job.model.device))
        self._baseline_bytes = devices.bytes_in_use(job.model.device) - found
        self._meter = devices.PeakMeter(job.model.device, self._baseline_bytes)
        self._work: Workspace | None = None

    def events(self, restore: Restore) -> Generator[Event, None, None]:
        job, progress = self.job, self.progress
        for stage, plan in zip(job.stages[progress.stage :], self._plan.stages, strict=True):
            meter = self._meter = devices.PeakMeter(job.model.device, self._baseline_bytes)
            with Workspace(job.model, stage, progress.call, plan) as work:
                self._work, recovery = work, Recovery(job, work, progress)
                yield from recovery.arrange()
                current = self._enter_stage(work, restore)
                stage_loop = SamplingLoop if job.algo == "sample" else StageLoop
                yield from stage_loop(job, work, recovery, current, progress, meter).run()
                if stage.is_last:
                    progress.finished = True
                else:
                    progress.stage, progress.current = progress.stage + 1, None
                yield Event.STAGE_DONE
                if job.algo != "sample":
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
