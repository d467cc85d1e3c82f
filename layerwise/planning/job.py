"""Gathers what a training call works on: its model, stages, data and process group."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..algorithms.stage import Stage
from ..core.errors import ConfigurationError, warn
from ..core.serialization import from_plain, plain_values, to_plain
from ..data.examples import DataSpec
from ..data.loading.order import BatchSchedule, DataSize
from ..data.opening import open_for_training
from ..data.sources.buffers import BufferConfig
from ..data.streams import STREAMED_BATCHES, Data, Stream
from ..distributed import agreement
from ..distributed.balancing import given_ratios
from ..distributed.group import ProcessGroup
from ..network.state import AUTO, ModelState
from ..optim.rules import RULES
from ..options import parsing
from ..options.groups import RunOptions
from ..preprocess.names import Names
from . import policy
from .coupling import coupling_loss, has_random_loss, has_slope_at_zero
from .policy import LeftOut
from .stages import make_stages
from .workload import Workload

_MAX_COUNTED_BATCHES = 2000  # A pass without a length that has so many may have no end.


@dataclass(frozen=True)
class Job:
    """The inputs of one training call, checked and opened.

    ``options`` are complete, and ``left_out`` has the part of them that the caller did not give. If
    there is no validation data, ``valid`` is ``train``. ``ratios`` are the processes' shares of a
    batch, or None if they are to be measured.
    """

    model: ModelState
    options: RunOptions
    left_out: LeftOut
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


def open_job(
    model: ModelState,
    options: RunOptions,
    group: ProcessGroup,
    train: Any,
    valid: Any,
    saved: Names,
    earlier: LeftOut | None,
) -> Job:
    """Check the model and the options, connect the process group, open the data, and choose the
    options that were left out.

    The last two arguments are what the main process has found in a file to resume from. A model
    without names of columns takes the ``saved`` ones, and the run keeps its ``earlier`` options.
    """
    model.network.require_unchanged_modules(for_training=True)
    stages, ratios = make_stages(model, options), given_ratios(options.sharing, group)
    losses = () if stages[0].reconstructs else model.losses
    if losses:
        model.require_usable_losses()
    agreement.refuse_presplit(group, train, valid)
    group.connect(model.device)
    seed, *plain = group.from_main("the seed", [model.seed, to_plain(saved), to_plain(earlier)])
    own, saved = model.names, from_plain(Names, plain[0])
    earlier = plain[1] and from_plain(LeftOut, plain[1])
    is_migrated = bool(earlier and earlier.is_migrated)
    if is_migrated and model.standardize == AUTO:
        model.standardize = model.prepare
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
    if options.chooser and not (longest or options.given.get("epochs")):
        counted = STREAMED_BATCHES if options.timing.time_limit else _MAX_COUNTED_BATCHES
        spec = replace(spec, max_batches=counted, counts_batches=True)

    def usual_share(rows: int) -> float:
        return earlier.share if earlier else policy.held_out_share(options, rows)

    class_weight = options.default_stage.learning.class_weight
    *data, share = open_for_training(
        spec, train, valid, usual_share, class_weight, leaves_gaps=not is_migrated
    )
    if "batch_size" in options.given:
        _warn_if_time_comes_first(model, data[0], options.given["batch_size"])
    sizes = DataSize.of(data[0]), None if data[1] is data[0] else DataSize.of(data[1])
    values = (earlier.resumed if earlier else policy.choose)(options, model, *sizes)
    options = parsing.filled_in(options, values, RULES)
    left_out = LeftOut(_not_given(options), share, is_migrated)
    stages = make_stages(model, options)
    if losses and not has_slope_at_zero(model, data[0].first.x.shape):
        stages = [replace(stage, starts_at_zero=False) for stage in stages]
    return Job(model, options, left_out, stages, data[0], data[1], group, ratios)


def _not_given(options: RunOptions) -> list[dict[str, Any]]:
    """Return the value of each option that the caller has left out, stage by stage."""
    stages = options.default_stage, *options.first_stages
    return [
        plain_values({k: v for k, v in parsing.keywords_of(stage).items() if k not in given})
        for stage, given in zip(stages, options.given_by_stage, strict=True)
    ]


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
