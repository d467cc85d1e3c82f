"""Goes on with a smaller plan when the device runs out of memory after all."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

from .. import devices
from ..errors import Error, MemoryBudgetError, warn
from ..planning.housing import StagePlan
from ..planning.resources import Resources
from ..planning.search import Search
from ..units import format_bytes
from .events import Event
from .job import Job
from .progress import Progress
from .workspace import Workspace


class Recovery:
    def __init__(self, job: Job, work: Workspace, progress: Progress) -> None:
        self._job, self._work, self._progress = job, work, progress
        self._was_arranged = False

    def arrange(self) -> Iterator[Event]:
        return self.attempt(lambda: None)

    def attempt(self, task: Callable[[], Iterator[Event] | None]) -> Generator[Event, None, Any]:
        """Run ``task`` in an arranged workspace, and from its start again whenever memory runs out.
        It must change nothing before its last allocation. If it is a generator, its events and its
        result are passed on."""
        while True:
            try:
                self._work.arrange()
                self._was_arranged = True
                return (yield from task() or ())
            except (RuntimeError, MemoryError) as error:
                if not devices.is_out_of_memory(error):
                    raise
                self._work.drop_frames(error)
            yield from self._shrink()  # Out here, the exception no longer holds any tensor.

    def _shrink(self) -> Iterator[Event]:
        work, model = self._work, self._job.model
        work.clear_gradients()
        devices.empty_cache(model.device)
        try:
            smaller = self._smaller_plan()
        except Error:
            if self._was_arranged:
                yield Event.FAILING
            raise
        work.plan = smaller
        self._progress.choices[work.stage.number - 1] = smaller.layout.choices
        warn(f"{work.stage} ran out of memory on {model.device}. {_describe(smaller)}")

    def _smaller_plan(self) -> StagePlan:
        work, model, team = self._work, self._job.model, self._job.team
        resources = Resources.survey(model, work.stage.options.memory, work.own_stores(), team)
        search = Search(self._job.workload(work.stage), resources, self._job.may_split)
        if not team.is_alone:
            search = search.pinned_to(work.choices)
        if smaller := search.smaller(work.plan):
            return smaller
        needed = search.least().peak
        raise MemoryBudgetError(
            f"{work.stage} ran out of memory on {model.device}, and no smaller plan is left. It "
            f"needs at least {format_bytes(needed)}. Free some memory, and resume.",
            needed,
        )


def _describe(plan: StagePlan) -> str:
    homes = plan.layout.homes
    return (
        f"No update is lost: it goes on in {format_bytes(plan.peak_bytes)}, with "
        f"{plan.layout.choices.micro_batch} rows at a time, state on {homes.state} and weights on "
        f"{homes.weights}."
    )
