"""Prepares a training call: opens its data, chooses the options left out, and makes its stages.

All of it works on a draft of the model, so a call that is refused changes nothing.
"""

from dataclasses import replace
from typing import Any

from ..algorithms import ALGORITHMS
from ..algorithms.stage import Stage
from ..core.errors import DataError, warn
from ..core.serialization import from_plain, plain_values, to_plain
from ..data import holding_out
from ..data.fitting.fit import TrainingData, fit_to_data, take_saved_columns
from ..data.loading.order import DataSize
from ..data.parts import DataSpec
from ..data.sources.buffers import BufferConfig
from ..data.streams import STREAMED_BATCHES, Data, Stream
from ..distributed import agreement, broadcast
from ..distributed.balancing import given_ratios
from ..distributed.group import ProcessGroup
from ..network.seen_rows import SeenRows, Split
from ..network.state import AUTO, ModelState
from ..optim.rules import RULES
from ..options import parsing
from ..options.groups import RunOptions
from ..planning import policy
from ..planning.coupling import has_slope_at_zero
from ..planning.job import Job
from ..planning.policy import LeftOut
from ..planning.stages import make_stages
from .progress_file import Earlier, peek

_MAX_COUNTED_BATCHES = 2000  # A pass that has no length and is this long may never end.


def prepare_job(
    draft: ModelState, options: RunOptions, group: ProcessGroup, train: Any, valid: Any
) -> Job:
    """Check the call, connect its processes, fit the draft to the data, and return the job."""
    draft.network.require_unchanged_modules(for_training=True)
    draft.plain_metadata()  # Or the first save would fail.
    stages, ratios = make_stages(draft, options), given_ratios(options.sharing, group)
    if stages[0].algorithm.uses_targets:
        draft.require_usable_losses()
    agreement.refuse_presplit(group, train, valid)
    earlier = _join_processes(draft, options, group)
    is_migrated = bool(earlier and earlier.is_migrated)

    def default_share(rows: int) -> float:
        return earlier.share if earlier else policy.held_out_share(options, rows)

    spec = _data_spec(draft, options, stages)
    class_weight = options.default_stage.learning.class_weight
    data = fit_to_data(
        spec, train, valid, default_share, class_weight, not is_migrated, is_resumed=bool(earlier)
    )
    training, validation, share, _ = data
    if "batch_size" in options.given:
        _refuse_larger_batches(train, training, options.given["batch_size"])
        _warn_if_time_comes_first(draft, training, options.given["batch_size"])

    sizes = DataSize.of(training), None if validation is training else DataSize.of(validation)
    values = (earlier.resumed if earlier else policy.choose)(options, draft, *sizes)
    options = parsing.filled_in(options, values, RULES, ALGORITHMS)
    stages = make_stages(draft, options)
    if spec.losses and not has_slope_at_zero(draft, training.first.x.shape):
        stages = [replace(stage, starts_at_zero=False) for stage in stages]
    left_out = LeftOut(_not_given(options), share, is_migrated)
    seen = _seen_rows(draft, data, is_resumed=bool(earlier))
    return Job(draft, options, left_out, stages, training, validation, group, ratios, seen)


def _seen_rows(model: ModelState, data: TrainingData, is_resumed: bool) -> SeenRows:
    """Describe the training and validation rows, and warn if the caller chose rows that trained."""
    trained = holding_out.describe(data.whole, data.held_out_share, model.seed)
    samples = holding_out.sample_of(data.train) if model.has_intervals else []
    if data.valid is data.train:
        return SeenRows([trained], None, samples)
    validated = trained if data.held_out_share else holding_out.describe(data.valid)
    # It may give its own training data, or a part of that, as valid.
    is_own = not data.held_out_share and holding_out.is_among(samples, data.valid)
    earlier = [x for x in model.seen.samples if x not in samples]
    is_on_purpose = is_own or validated == Split(trained.data)
    validated = replace(validated, is_seen=is_own or holding_out.is_among(earlier, data.valid))
    if model.seen.has_trained_on(validated) and not (is_resumed or is_on_purpose):
        warn(
            "an earlier call has trained on these validation rows, so their loss will look better "
            "than that of new rows. Give other data as valid, or give every call the same valid."
        )
    return SeenRows([trained], validated, samples)


def _join_processes(draft: ModelState, options: RunOptions, group: ProcessGroup) -> LeftOut | None:
    """Connect the group, and take from its main process the seed and what a resumed run must keep.

    Return the options that were chosen for that run, if this call resumes one.
    """
    earlier = peek(options.saving, draft) if group.is_main else None
    group.connect(draft.device)
    seed, plain = group.from_main("the seed", [draft.seed, to_plain(earlier)])
    if draft.is_seed_random:
        draft.seed = seed
    broadcast.broadcast_seen_rows(group, draft)
    if plain is None:
        return None
    earlier = from_plain(Earlier, plain)
    take_saved_columns(draft, earlier.preprocessor)
    # Runs that were saved in formats 1 to 4 scaled their data only on request.
    if earlier.left_out.is_migrated and draft.standardize == AUTO:
        draft.standardize = draft.prepare
    return earlier.left_out


def _data_spec(draft: ModelState, options: RunOptions, stages: list[Stage]) -> DataSpec:
    # A caller who limits the batches of an epoch may have data without an end.
    longest = max(stage.options.batching.train_batches or 0 for stage in stages)
    max_batches = max(longest, STREAMED_BATCHES) if longest else None
    chooses_length = bool(options.chooser) and not (longest or options.given.get("epochs"))
    if chooses_length:
        max_batches = STREAMED_BATCHES if options.timing.time_limit else _MAX_COUNTED_BATCHES
    return DataSpec(
        model=draft,
        losses=draft.losses if stages[0].algorithm.uses_targets else (),
        weighted=draft.weighted,
        buffering=BufferConfig.of(draft, [stage.options.memory for stage in stages]),
        role="training",
        max_batches=max_batches,
        counts_batches=chooses_length,
        unit_range_error=next(filter(None, (stage.unit_range_error for stage in stages)), ""),
    )


def _not_given(options: RunOptions) -> list[dict[str, Any]]:
    """Return the value of each option that the caller has left out, stage by stage."""
    stages = options.default_stage, *options.first_stages
    return [
        plain_values({k: v for k, v in parsing.keywords_of(stage).items() if k not in given})
        for stage, given in zip(stages, options.given_by_stage, strict=True)
    ]


def _refuse_larger_batches(given: Any, data: Data, batch_size: int) -> None:
    """A list of pairs is batches. With a smaller batch_size, it was likely meant as recordings."""
    if isinstance(data, Stream) and isinstance(given, list | tuple) and batch_size:
        rows, *rest = data.first.x.source.shape
        if rows > batch_size and (len(rest) < 2 or rest[0] != batch_size):
            raise DataError(
                f"the training data is a list of batches, whose first has {rows:,} rows, so "
                f"batch_size={batch_size} would have no effect. If those are recordings, give "
                "layerwise.recordings(inputs, targets). Otherwise leave out batch_size."
            )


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
