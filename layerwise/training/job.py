"""What a training call works on, and the events by which its loop reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property

from ..datasets.examples import Examples
from ..datasets.order import Batches
from ..errors import ConfigurationError
from ..network.state import ModelState
from ..options.groups import RunOptions
from ..planning.footprint import Workload
from ..planning.plan import Plan, make_plan, make_searches
from ..planning.stages import Stage, make_stages
from .advice import loss_couples_rows


class Event(Enum):
    BATCH_DONE = auto()
    PAUSE = auto()  # In work that changes nothing until it is complete, such as validation.
    ROW_ADDED = auto()  # To the history. The stage ends if ``stop_requested`` is now set.
    EPOCH_DONE = auto()
    STAGE_DONE = auto()
    FAILING = auto()  # An error is about to end the run, which is still whole.


@dataclass(frozen=True)
class Job:
    model: ModelState
    algo: str
    stages: Sequence[Stage]
    train: Examples
    valid: Examples

    def batches(self, stage: Stage) -> Batches:
        return Batches.of(stage.options.batching, self.train.rows, self.valid.rows)

    def workload(self, stage: Stage) -> Workload:
        return Workload(self.model, stage, self.batches(stage), self.valid is self.train)

    def may_split(self) -> bool:
        return not self._couples_rows

    @cached_property
    def _couples_rows(self) -> bool:
        return loss_couples_rows(self.model)


def plan_without_data(model: ModelState, options: RunOptions, rows: int | None) -> Plan:
    """Without ``rows``, the data is taken to be one batch long."""
    workloads = []
    for stage in make_stages(model.network, options):
        batching = stage.options.batching
        if not (rows or batching.batch_size):
            raise ConfigurationError("batch_size=0 means all rows; tell plan how many with rows=.")
        count = rows or batching.batch_size * batching.accum_steps
        batches = Batches.of(batching, count, count)
        workloads.append(Workload(model, stage, batches, shares_data=True))
    return make_plan(make_searches(workloads, cache(lambda: not loss_couples_rows(model))))
