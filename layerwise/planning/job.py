"""What a training call works on: its model, stages, data and process group."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ..algorithms.stage import Stage
from ..core.errors import ConfigurationError
from ..data.loading.order import BatchSchedule, DataSize
from ..data.streams import Data
from ..distributed.group import ProcessGroup
from ..network.seen_rows import SeenRows
from ..network.state import ModelState
from ..options.groups import RunOptions
from .coupling import coupling_loss, has_random_loss
from .policy import LeftOut
from .workload import Workload


@dataclass(frozen=True)
class Job:
    """The inputs of one training call, checked and opened.

    ``options`` are complete, and ``left_out`` has the part of them that the caller did not give. If
    there is no validation data, ``valid`` is ``train``. ``ratios`` are the processes' shares of a
    batch, or None if they are to be measured. ``seen`` describes the training data and any
    validation rows, for the model to remember.
    """

    model: ModelState
    options: RunOptions
    left_out: LeftOut
    stages: Sequence[Stage]
    train: Data
    valid: Data
    group: ProcessGroup
    ratios: list[float] | None
    seen: SeenRows

    def __post_init__(self) -> None:
        for stage in self.stages:
            if stage.options.optimizer.schedule == "cosine" and not self.batches(stage).expected:
                raise ConfigurationError(
                    "schedule='cosine' needs to know the batches of an epoch, and the training "
                    "data has no length. Give train_batches."
                )

    @property
    def algo(self) -> str:
        return self.options.algo

    @property
    def is_validated(self) -> bool:
        """Whether it has rows to validate on that it does not train on."""
        return self.valid is not self.train

    def batches(self, stage: Stage) -> BatchSchedule:
        """Return how the stage divides the data into batches."""
        train, valid = DataSize.of(self.train), DataSize.of(self.valid)
        return BatchSchedule.of(stage.options.batching, train, valid)

    def workload(self, stage: Stage) -> Workload:
        batches, shares_data = self.batches(stage), not self.is_validated
        return Workload(self.model, stage, batches, shares_data, self.group, self.ratios)

    def may_split(self) -> bool:
        """Return whether the losses allow a batch to be split into micro-batches."""
        return not self.coupling_loss

    @cached_property
    def coupling_loss(self) -> str | None:
        return coupling_loss(self.model, self.stages[0], self.train.first.x.shape)

    @cached_property
    def has_random_loss(self) -> bool:
        return has_random_loss(self.model, self.stages[0], self.train.first.x.shape)
