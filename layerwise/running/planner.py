"""A call's plan: of a job, kept from the run that it resumes where possible; or without data."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache

from ..datasets.order import Batches, Extent
from ..errors import ConfigurationError, warn
from ..network.shapes import Fixed, describe, fits
from ..network.state import ModelState
from ..options.groups import RunOptions
from ..planning.coupling import coupling_loss
from ..planning.layout import Choices
from ..planning.plan import Plan, make_plan, make_searches
from ..planning.search import Search
from ..planning.stages import Stage, make_stages
from ..planning.workload import Workload
from ..team import Team
from ..training.job import Job
from ..training.progress import Division, Progress
from ..training.shares import given_ratios
from . import agreement
from .progress_file import ProgressFile

logger = logging.getLogger("layerwise")

_ASSUMED_LENGTH = 100


class Planner:
    def __init__(self, job: Job, file: ProgressFile | None) -> None:
        self._job, self._file = job, file

    def check(self) -> None:
        """Raise if this process has no plan. It asks no other."""
        self._require_room(make_plan(self._searches(0)))

    def plan(self, progress: Progress) -> Plan:
        """For the stages that ``progress`` has left, and with its choices where they still fit."""
        is_resumed, searches = bool(progress.choices), self._searches(progress.stage)
        earlier = self._earlier_choices(progress)[progress.stage :]
        kept = list(map(self._with_kernel_at_hand, self._job.stages[progress.stage :], earlier))
        plans = [search.keeping(choices) for search, choices in zip(searches, kept, strict=False)]
        plan = agreement.common_plan(self._job.team, searches, make_plan(searches, plans))
        self._require_room(plan)
        progress.choices[progress.stage :] = [planned.layout.choices for planned in plan.stages]
        progress.division = self._division(progress)
        logger.debug("%s", plan)
        if is_resumed and kept != progress.choices[progress.stage :]:
            warn(
                "the saved run's plan does not fit this call's memory, options or processes, so it "
                "was planned again. The result will agree with an unbroken run's to rounding."
            )
        self._warn_of_split_batches(searches, plan)
        return plan

    def _with_kernel_at_hand(self, stage: Stage, choices: Choices) -> Choices:
        """A run may have begun with a native kernel that cannot be had here."""
        if not choices.compiled or stage.options.memory.compile is False:
            return choices
        return replace(choices, compiled=stage.kernel(self._job.model, True).is_native)

    def _searches(self, first_stage: int) -> list[Search]:
        job = self._job
        return make_searches([job.workload(s) for s in job.stages[first_stage:]], job.may_split)

    def _require_room(self, plan: Plan) -> None:
        if self._file:
            self._file.require_room(plan)

    def _is_divided_as(self, earlier: Division) -> bool:
        job = self._job
        has_same_ratios = earlier.ratios == job.ratios if job.ratios else earlier.is_measured
        return len(earlier.choices) == job.team.size and has_same_ratios

    def _earlier_choices(self, progress: Progress) -> list[Choices]:
        team, earlier = self._job.team, progress.division
        if earlier is None:
            return list(progress.choices) if team.is_alone else []
        if not self._is_divided_as(earlier):
            return []
        return list(progress.choices if team.leads else earlier.choices[team.rank])

    def _division(self, progress: Progress) -> Division | None:
        job, earlier = self._job, progress.division
        if job.team.is_alone:
            return None
        plain = job.team.gather("the plans", [asdict(choices) for choices in progress.choices])
        return Division(
            choices=[[Choices(**chosen) for chosen in own] for own in plain],
            ratios=earlier.ratios if earlier and self._is_divided_as(earlier) else job.ratios,
            is_measured=job.ratios is None,
        )

    def _warn_of_split_batches(self, searches: Sequence[Search], plan: Plan) -> None:
        job, causes = self._job, []
        for search, stage in zip(searches, plan.stages, strict=True):
            if stage.layout.choices.micro_batch < search.work.batches.rows or not job.team.is_alone:
                causes += search.work.obstacles_to_splitting
                causes += [f"the loss {job.coupling_loss!r} couples rows"] * (not job.may_split())
        if causes:
            cause = " and ".join(list(dict.fromkeys(causes))[:3])
            warn(
                f"{cause}, so splitting a batch changes the result. For that of the whole batch, "
                "train in one process, without accum_steps and micro_batch."
            )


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
