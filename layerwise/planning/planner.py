"""Makes every plan of a training call: the first, a resumed run's, and a smaller one."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from ..algorithms import ALGORITHMS
from ..algorithms.stage import Stage
from ..core.errors import ConfigurationError, MemoryBudgetError, warn
from ..core.serialization import from_plain, to_plain
from ..core.units import format_bytes
from ..data.loading.order import BatchSchedule, DataSize
from ..distributed.balancing import given_ratios
from ..distributed.group import ProcessGroup
from ..network.shapes import Fixed, describe, fits
from ..network.state import ModelState
from ..optim.rules import RULES
from ..options import parsing
from ..options.groups import RunOptions
from ..storage.store import Store
from . import policy
from .choice_report import explain, summary
from .coupling import coupling_loss
from .deferring import Searches
from .job import Job
from .layout import Choices, Sharding
from .placement import StagePlan
from .plan import Plan, make_plan
from .resources import Resources
from .search import Search, Shortage
from .stages import make_stages
from .workload import Workload

logger = logging.getLogger("layerwise")

_ASSUMED_LENGTH, _ASSUMED_ROWS = 100, 30_000


def plan_alone(job: Job) -> Plan:
    """Plan all stages without asking the other processes, to learn early whether they fit."""
    return make_plan(Searches(list(map(job.workload, job.stages)), job.may_split).ahead)


def plan_job(job: Job, first: int, saved: Sequence[Choices], sharding: Sharding | None) -> Plan:
    """Plan the stages from ``first`` on, with a ``saved`` run's choices where they still fit."""
    searches = Searches(list(map(job.workload, job.stages[first:])), job.may_split)
    earlier = searches.pair_with(_own_choices(job, saved, sharding)[first:])
    ahead, kept = searches.ahead, [earlier[search] for search in searches.ahead if earlier]
    plan = make_plan(ahead, list(map(Search.keeping, ahead, kept)))
    if not job.group.is_single_process:
        plan = _common_plan(job.group, ahead, plan)
    logger.debug("%s", plan)
    if saved and kept != plan.choices:
        warn(
            "the saved run's plan does not fit this call's memory, options or processes, so it "
            "was planned again. The result will agree with an unbroken run's to rounding."
        )
    _warn_of_split_batches(job, ahead, plan)
    is_kept = all(job.group.all_gather("whether the plan is kept", kept == plan.choices))
    return searches.with_deferred(plan, earlier if is_kept else {})


def plan_sharding(job: Job, own: Sequence[Choices], earlier: Sharding | None) -> Sharding | None:
    """Gather every process's choices, and keep the ``earlier`` ratios if they still apply."""
    if job.group.is_single_process:
        return None
    return Sharding(
        choices=_all_gather(job.group, "the plans", own),
        ratios=earlier.ratios if earlier and _is_sharded_as(job, earlier) else job.ratios,
        is_measured=job.ratios is None,
    )


def plan_smaller(
    job: Job, stage: Stage, failed: StagePlan, held: Iterable[Store], shortage: Shortage
) -> StagePlan:
    """Plan a stage again after it ran out of memory. What it has ``held`` so far may be moved."""
    resources = Resources.survey(job.model, stage.options.memory, held, job.group)
    search = Search(job.workload(stage), resources, job.may_split)
    if not job.group.is_single_process:
        search = search.pinned_to(failed.layout.choices)
    if smaller := search.smaller(failed, shortage):
        return smaller
    needed = search.min_footprint().peak
    raise MemoryBudgetError(
        f"{stage} ran out of memory on {job.model.device}, and no smaller plan is left. It needs "
        f"at least {format_bytes(needed)}. Free some memory, and resume.",
        needed,
    )


def _is_sharded_as(job: Job, earlier: Sharding) -> bool:
    """Return whether the job has the same processes and ratios as the ``earlier`` run."""
    has_same_ratios = earlier.ratios == job.ratios if job.ratios else earlier.is_measured
    return len(earlier.choices) == job.group.size and has_same_ratios


def _own_choices(
    job: Job, saved: Sequence[Choices], sharding: Sharding | None
) -> Sequence[Choices]:
    """Return this process's choices in the saved run; none if it had other processes or ratios."""
    if sharding is None:
        return saved if job.group.is_single_process else []
    if not _is_sharded_as(job, sharding):
        return []
    return saved if job.group.is_main else sharding.choices[job.group.rank]


def _all_gather(group: ProcessGroup, topic: str, own: Sequence[Choices]) -> list[list[Choices]]:
    gathered = group.all_gather(topic, to_plain(own))
    return [[from_plain(Choices, plain) for plain in theirs] for theirs in gathered]


def _common_plan(group: ProcessGroup, searches: Sequence[Search], own: Plan) -> Plan:
    """Plan again around the most frugal choices that any process has made.

    Gradients must have one form to be shared, and updates one kernel and tile to round alike.
    """
    proposals = _all_gather(group, "the plan", own.choices)
    pinned, kept = [], []
    for search, stage, *proposed in zip(searches, own.stages, *proposals, strict=True):
        dense = {name for each in proposed for name in each.dense_gradients}
        names = stage.layout.choices.dense_gradients
        if dense != set(names):
            names = [p.name for p in search.workload.matrices if p.name in dense]
        common = replace(
            stage.layout.choices,
            dense_gradients=names,
            tile_elements=min(each.tile_elements for each in proposed),
            is_native=all(each.is_native for each in proposed),
        )
        pinned.append(search.pinned_to(common))
        kept.append(stage if common == stage.layout.choices else None)
    return make_plan(pinned, kept)


def _warn_of_split_batches(job: Job, searches: Sequence[Search], plan: Plan) -> None:
    causes = []
    for search, stage in zip(searches, plan.stages, strict=True):
        is_split = stage.layout.choices.micro_batch < search.workload.batches.rows
        if is_split or not job.group.is_single_process:
            causes += search.workload.obstacles_to_splitting
            if not job.may_split():
                causes.append(f"the loss {job.coupling_loss!r} couples rows")
    if causes:
        cause = " and ".join(list(dict.fromkeys(causes))[:3])
        warn(
            f"{cause}, so splitting a batch changes the result. For that of the whole batch, "
            "train in one process, without accum_steps and micro_batch."
        )


def plan_without_data(
    model: ModelState,
    options: RunOptions,
    rows: int | None,
    input_shape: Fixed | None,
    valid: bool | float,
) -> Plan:
    """Plan a call from the data's size alone. Without ``rows``, assume one batch of data, and
    choose the options as for a large set."""
    network, workloads = model.network, []
    make_stages(model, options)  # So that mistakes show before anything is chosen.
    shape = input_shape or network.some_input_shape(_ASSUMED_LENGTH)
    if fits((*shape, 1), network.input_patterns[0]):  # As in data, that axis may be left out.
        shape = *shape, 1
    if not any(fits(shape, pattern) for pattern in network.input_patterns):
        wanted = describe(network.input_patterns[0])
        raise ConfigurationError(f"input_shape is {shape}, but the model reads {wanted}.")
    total = rows or _ASSUMED_ROWS
    share = 0.0 if valid is True else valid or policy.held_out_share(options, total)
    held = min(total - 1, max(1, round(total * share))) if share else 0
    valid_rows = total if valid is True else held
    sizes = DataSize(total - held, shape), DataSize(valid_rows, shape) if valid_rows else None
    options = parsing.filled_in(options, policy.choose(options, model, *sizes), RULES, ALGORITHMS)
    stages, group = make_stages(model, options), ProcessGroup(options.sharing.distributed)
    ratios = given_ratios(options.sharing, group)
    for stage in stages:
        batching = stage.options.batching
        if not (rows or batching.batch_size):
            raise ConfigurationError("batch_size=0 means all rows; tell plan how many with rows=.")
        train = other = DataSize(batching.batch_size * batching.accum_steps, shape)
        if rows:
            train, other = sizes[0], sizes[1] or sizes[0]
        batches = BatchSchedule.of(batching, train, other)
        workloads.append(Workload(model, stage, batches, other is train, group, ratios))
    may_split = cache(lambda: not coupling_loss(model, stages[0], shape))
    searches = Searches(workloads, may_split)
    plan = searches.with_deferred(make_plan(searches.ahead), {})
    chosen = summary(options, share)
    notes = explain(chosen, is_validated=bool(valid))
    if notes and not rows:
        notes.insert(0, f"It assumes rows={_ASSUMED_ROWS} to choose options; give the data's own.")
    if not input_shape and None in network.layers[0].output_shape:
        notes.insert(0, f"It assumes input_shape={shape}; give the data's own.")
    assumption = "".join(f"\n{note}" for note in notes)
    return replace(plan, assumption=assumption, chosen=chosen)
