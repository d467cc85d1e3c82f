"""Repeats a stage's work under a smaller plan when memory runs out."""

import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any, cast

from ..backend import device_memory, oom
from ..checkpoint.progress import Progress
from ..core.errors import Error
from ..planning.job import Job
from ..planning.planner import plan_smaller
from ..planning.search import Shortage
from . import diagnostics
from .events import Event
from .workspace import Workspace

Task = Callable[[], Iterator[Event] | None]


class Retrier:
    """Runs the tasks of one stage, and asks the planner for a smaller plan when one does not fit.

    ``is_unchanged`` is true while a task is under way that has changed nothing so far. If it fails
    then, for whatever reason, the run can still be saved.
    """

    def __init__(self, job: Job, run: Progress, workspace: Workspace) -> None:
        self._job, self._run, self._workspace = job, run, workspace
        self._index, self.is_unchanged = run.stage, False

    def run(
        self, task: Task, after: Shortage | None = None, can_save: bool = True
    ) -> Generator[Event, None, Any]:
        """Run ``task`` until it fits. ``after`` is the shortage of an attempt that already failed.

        The task must change nothing before its last allocation. If it is a generator, its events
        and its result are passed on.
        """
        workspace, shortage = self._workspace, after
        for tries in itertools.count(1 if after else 0):
            if shortage:  # Outside the except block, the exception no longer holds any tensor.
                yield from self._shrink_plan(shortage, can_save)
            try:
                if workspace.step is None:
                    workspace.arrange()
                self.is_unchanged = True
                result: Any = yield from cast(Any, task() or ())
                self.is_unchanged = False
                return result
            except (RuntimeError, MemoryError) as error:
                if not (shortage := self.shortage_of(error, tries)):
                    raise

    def allocate(self) -> Iterator[Event]:
        """Make the stage's first allocations. There is nothing to save yet if they fail."""
        return self.run(lambda: None, can_save=False)

    def shortage_of(self, error: Exception, earlier_tries: int = 0) -> Shortage | None:
        """Describe an out-of-memory error and drop its tensors. Return ``None`` for any other."""
        if not oom.is_out_of_memory(error):
            return None
        shortage = Shortage(
            is_on_host=oom.is_out_of_host_memory(error),
            is_in_stores=self._workspace.step is None,
            earlier_tries=earlier_tries,
        )
        self._workspace.drop_frames(error)
        return shortage

    def _shrink_plan(self, shortage: Shortage, can_save: bool) -> Iterator[Event]:
        workspace, stage = self._workspace, self._workspace.stage
        self.is_unchanged = False
        workspace.drop_steps()
        device_memory.empty_cache(workspace.model.device)
        try:
            plan = plan_smaller(self._job, stage, workspace.plan, workspace.own_stores(), shortage)
        except Error:
            if can_save:
                yield Event.FAILING
            raise
        workspace.plan, self._run.choices[self._index] = plan, plan.layout.choices
        diagnostics.warn_of_smaller_plan(stage, plan)
