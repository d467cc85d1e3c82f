"""What a training call works on, and the events by which its loop reports."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache, cached_property

from ..datasets.order import Batches, Extent
from ..datasets.streams import Data
from ..errors import ConfigurationError
from ..network.shapes import Fixed, describe, fits
from ..network.state import ModelState
from ..options.groups import RunOptions
from ..planning.plan import Plan, make_plan, make_searches
from ..planning.stages import Stage, make_stages
from ..planning.workload import Workload
from ..team import Team
from .advice import coupling_loss
from .shares import given_ratios

_ASSUMED_LENGTH = 100


Pauses = Generator[None, None, None]
"""Work that yields wherever a run may stop."""


class Event(Enum):
    BATCH_DONE = auto()
    PAUSE = auto()  # In work that changes nothing until it is complete, such as validation.
    ROW_ADDED = auto()  # To the history. The stage ends if ``stop_requested`` is now set.
    EPOCH_DONE = auto()
    STAGE_DONE = auto()
    FAILING = auto()  # An error is about to end the run, which is still whole.


@dataclass(frozen=True)
class Job:
    """``ratios`` are those of the ``team``, or ``None`` if they are to be measured."""

    model: ModelState
    algo: str
    stages: Sequence[Stage]
    train: Data
    valid: Data
    team: Team
    ratios: list[float] | None

    def __post_init__(self) -> None:
        for stage in self.stages:
            if stage.options.stepping.schedule == "cosine" and not self.batches(stage).expected:
                raise ConfigurationError(
                    "schedule='cosine' needs to know the batches of an epoch, and the training "
                    "data has no length. Give train_batches."
                )

    def batches(self, stage: Stage) -> Batches:
        return Batches.of(stage.options.batching, Extent.of(self.train), Extent.of(self.valid))

    def workload(self, stage: Stage) -> Workload:
        batches, shares_data = self.batches(stage), self.valid is self.train
        return Workload(self.model, stage, batches, shares_data, self.team, self.ratios)

    def may_split(self) -> bool:
        return not self.coupling_loss

    @cached_property
    def coupling_loss(self) -> str | None:
        return coupling_loss(self.model, self.stages[0], self.train.first.x.shape)


def plan_without_data(
    model: ModelState, options: RunOptions, rows: int | None, input_shape: Fixed | None
) -> Plan:
    """Without ``rows``, the data is taken to be one batch long."""
    network, stages, workloads = model.network, make_stages(model, options), []
    shape = input_shape or network.some_input_shape(_ASSUMED_LENGTH)
    if not any(fits(shape, pattern) for pattern in network.input_patterns):
        wanted = describe(network.input_patterns[0])
        raise ConfigurationError(f"input_shape is {shape}, but the model reads {wanted}.")
    team = Team(options.sharing.distributed)
    ratios = given_ratios(options.sharing, team)
    for stage in stages:
        batching = stage.options.batching
        if not (rows or batching.batch_size):
            raise ConfigurationError("batch_size=0 means all rows; tell plan how many with rows=.")
        extent = Extent(rows or batching.batch_size * batching.accum_steps, shape)
        batches = Batches.of(batching, extent, extent)
        workloads.append(
            Workload(model, stage, batches, shares_data=True, team=team, ratios=ratios)
        )
    may_split = cache(lambda: not coupling_loss(model, stages[0], shape))
    plan = make_plan(make_searches(workloads, may_split))
    if input_shape or None not in network.layers[0].output_shape:
        return plan
    return replace(plan, assumption=f"\nIt assumes input_shape={shape}; give the data's own.")
