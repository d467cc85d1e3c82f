"""What a training call works on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ..datasets.order import Batches, Extent
from ..datasets.streams import Data
from ..errors import ConfigurationError
from ..network.state import ModelState
from ..planning.coupling import coupling_loss
from ..planning.stages import Stage
from ..planning.workload import Workload
from ..team import Team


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
