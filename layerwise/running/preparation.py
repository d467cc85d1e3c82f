"""Makes the job of a training call from its arguments."""

from typing import Any

from ..datasets.buffers import Room
from ..datasets.examples import Purpose
from ..datasets.opening import open_for_training
from ..datasets.streams import STREAMED_BATCHES
from ..network.state import ModelState
from ..options.groups import RunOptions
from ..planning.stages import Stage, make_stages
from ..team import Team
from ..training.job import Job
from ..training.shares import given_ratios
from . import agreement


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
