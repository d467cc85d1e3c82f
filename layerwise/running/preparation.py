"""What comes before the first batch: the job, from a call's arguments, and then its plan."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ..datasets.buffers import Room
from ..datasets.examples import Purpose
from ..datasets.opening import open_for_training
from ..datasets.streams import STREAMED_BATCHES
from ..errors import warn
from ..network.state import ModelState
from ..options.groups import RunOptions
from ..planning.layout import Choices
from ..planning.plan import Plan, make_plan, make_searches
from ..planning.search import Search
from ..planning.stages import Stage, make_stages
from ..team import Team
from ..training.job import Job
from ..training.progress import Division, Progress
from ..training.shares import given_ratios
from . import agreement
from .progress_file import ProgressFile

logger = logging.getLogger("layerwise")


def open_job(model: ModelState, options: RunOptions, team: Team, train: Any, valid: Any) -> Job:
    model.network.require_unchanged_modules(for_training=True)
    stages, ratios = make_stages(model, options), given_ratios(options.sharing, team)
    losses = () if stages[0].reconstructs else model.losses
    if losses:
        model.require_usable_losses()
    agreement.refuse_presplit(team, train, valid)
    team.introduce(model.device)
    seed = team.leaders("the seed", model.seed)
    if model.is_seed_random:
        model.seed = seed
    room = Room.of(model, [stage.options.memory for stage in stages])
    purpose = Purpose(model, losses, model.weighted, room, "training", _most_batches(stages))
    return Job(model, options.algo, stages, *open_for_training(purpose, train, valid), team, ratios)


def _most_batches(stages: list[Stage]) -> int | None:
    """Whoever limits the batches of an epoch may have data without an end."""
    longest = max(stage.options.batching.train_batches or 0 for stage in stages)
    return max(longest, STREAMED_BATCHES) if longest else None


class Planner:
    def __init__(self, job: Job, file: ProgressFile | None) -> None:
        self._job, self._file = job, file

    def check(self) -> None:
        """Raise if this process has no plan. It asks no other."""
        self._require_room(make_plan(self._searches(0)))

    def plan(self, progress: Progress) -> Plan:
        """For the stages that ``progress`` has left, and with its choices where they still fit."""
        is_resumed, searches = bool(progress.choices), self._searches(progress.stage)
        kept = self._earlier_choices(progress)[progress.stage :]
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
