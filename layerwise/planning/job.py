"""Gathers what a training call works on: its model, stages, data and process group."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..data.buffers import BufferConfig
from ..data.examples import DataSpec
from ..data.opening import open_for_training
from ..data.order import BatchSchedule, DataSize
from ..data.streams import STREAMED_BATCHES, Data, Stream
from ..distributed import agreement
from ..distributed.balancing import given_ratios
from ..distributed.group import ProcessGroup
from ..errors import ConfigurationError, warn
from ..network.names import Names
from ..network.state import ModelState
from ..options.groups import RunOptions
from ..serialization import from_plain, to_plain
from .coupling import coupling_loss, has_random_loss
from .stages import Stage, make_stages
from .workload import Workload


@dataclass(frozen=True)
class Job:
    """The inputs of one training call, checked and opened.

    ``ratios`` are the processes' shares of a batch, or None if they are to be measured.
    """

    model: ModelState
    algo: str
    stages: Sequence[Stage]
    train: Data
    valid: Data
    group: ProcessGroup
    ratios: list[float] | None

    def __post_init__(self) -> None:
        for stage in self.stages:
            if stage.options.optimizer.schedule == "cosine" and not self.batches(stage).expected:
                raise ConfigurationError(
                    "schedule='cosine' needs to know the batches of an epoch, and the training "
                    "data has no length. Give train_batches."
                )

    def batches(self, stage: Stage) -> BatchSchedule:
        """Return how the stage divides the data into batches."""
        train, valid = DataSize.of(self.train), DataSize.of(self.valid)
        return BatchSchedule.of(stage.options.batching, train, valid)

    def workload(self, stage: Stage) -> Workload:
        batches, shares_data = self.batches(stage), self.valid is self.train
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


def open_job(
    model: ModelState,
    options: RunOptions,
    group: ProcessGroup,
    train: Any,
    valid: Any,
    saved: Names,
) -> Job:
    """Check the model and the options, connect the process group, and open the data.

    A model without names of columns takes those that the main process found ``saved``.
    """
    model.network.require_unchanged_modules(for_training=True)
    stages, ratios = make_stages(model, options), given_ratios(options.sharing, group)
    losses = () if stages[0].reconstructs else model.losses
    if losses:
        model.require_usable_losses()
    agreement.refuse_presplit(group, train, valid)
    group.connect(model.device)
    seed, plain = group.from_main("the seed", [model.seed, to_plain(saved)])
    own, saved = model.names, from_plain(Names, plain)
    model.names = replace(
        own, inputs=own.inputs or saved.inputs, targets=own.targets or saved.targets
    )
    if model.is_seed_random:
        model.seed = seed
    buffering = BufferConfig.of(model, [stage.options.memory for stage in stages])
    # Whoever limits the batches of an epoch may have data without an end.
    longest = max(stage.options.batching.train_batches or 0 for stage in stages)
    max_batches = max(longest, STREAMED_BATCHES) if longest else None
    spec = DataSpec(model, losses, model.weighted, buffering, "training", max_batches)
    spec = replace(spec, needs_shares=max(stage.needs_shares for stage in stages))
    network, class_weight = model.network, options.default_stage.learning.class_weight
    data = open_for_training(spec, train, valid, class_weight)
    if options.names_batch_size:
        _warn_if_time_comes_first(model, data[0], options.default_stage.batching.batch_size)
    stages = stages if model.network is network else make_stages(model, options)
    return Job(model, options.algo, stages, *data, group, ratios)


def _warn_if_time_comes_first(model: ModelState, data: Data, batch_size: int) -> None:
    """Scripts for theanets 0.6 give (time, rows, features), and name the rows with batch_size."""
    shape = data.first.x.source.shape
    is_over_time = len(shape) == 3 and len(model.network.input_patterns) == 1
    if isinstance(data, Stream) and is_over_time and shape[0] != shape[1] == batch_size:
        warn(
            f"batch_size is {batch_size}, and a batch has shape {shape}, so time seems to be its "
            "first axis, as in theanets 0.6. Here rows come first, then time: give each part as "
            "part.swapaxes(0, 1). If they do come first, leave out batch_size."
        )
