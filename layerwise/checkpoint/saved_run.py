"""The training run in a progress file, and the checks that its state is a possible one."""

import math
from dataclasses import dataclass
from typing import Any

from ..core.serialization import from_plain, saved_as
from ..data.loading.generators import State
from ..optim.rules import RULES
from ..options import checks
from ..options.groups import OPTIONS
from ..planning.policy import LeftOut
from . import migration
from .progress import Progress, StageProgress


@dataclass(frozen=True)
class SavedRun:
    """A training run as a progress file holds it.

    ``settings`` is what a resumed call must repeat, and ``start`` identifies the first weights.
    ``left_out`` has the options that the caller did not give, so that their defaults may change.
    """

    progress: Progress = saved_as("progress")
    settings: dict[str, Any] = saved_as("settings")
    start: str | None = saved_as("start")
    left_out: LeftOut = saved_as("left_out")
    notes: tuple[str, ...] = saved_as("notes", ())  # From a migration, for whoever resumes.

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> "SavedRun":
        """Parse a run. Raises ``ValueError`` or the like for what no run would have saved."""
        _check_settings(plain["settings"])
        run = from_plain(cls, plain if "left_out" in plain else migration.run_to_format_5(plain))
        _check_left_out(run.left_out)
        _check_position(run.progress, len(run.settings["stages"]))
        if run.progress.current:
            _check_stage(run.progress.current)
        return run


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(f"its progress {otherwise}")


def _check_settings(settings: dict[str, Any]) -> None:
    """Check only the structure of the settings, as their values are only ever compared."""
    stages = settings["stages"]
    is_list = isinstance(stages, list) and all(isinstance(stage, dict) for stage in stages)
    _require(is_list, "has no list of stages")
    for name in "training data", "validation data":
        _require(isinstance(settings[name]["rows"], int | None), f"does not describe the {name}")
        if "state" in settings[name]:
            State.from_plain(settings[name]["state"])


def _check_left_out(left_out: LeftOut) -> None:
    _require(0 <= left_out.share < 1, "holds out an impossible share")
    for name, value in (pair for values in left_out.stages for pair in values.items()):
        try:
            OPTIONS[name].check(value)
        except (KeyError, checks.Expected):
            raise ValueError(f"its progress has an impossible option {name!r}") from None
        _require(name != "subalgo" or value in RULES, "has an unknown rule")


def _check_position(progress: Progress, stages: int) -> None:
    _require(progress.stage < len(progress.choices) == stages, "is in a stage that it lacks")
    is_in_last_stage = progress.stage == stages - 1 and progress.current is not None
    _require(is_in_last_stage or not progress.finished, "is finished before its last stage")
    _require(0 <= (progress.mean_weight or 0) < math.inf, "has an impossible mean weight")
    # The factor is one over a square root, so it cannot be this large.
    _require(0 <= (progress.gradient_factor or 0) < 1e200, "has an impossible gradient factor")
    _require(all(x.stage < stages for x in progress.scheduled), "has a schedule for other stages")
    if draws := progress.draws:
        for state in draws.now, draws.at_pass or draws.now:
            State.from_plain(state)
    sharding = progress.sharding
    for plan in progress.choices, *(sharding.choices if sharding else ()):
        _require(len(plan) == stages, "has a plan for other stages")
        _require(all(x.micro_batch and x.tile_elements for x in plan), "has empty pieces")
    if sharding and (ratios := sharding.ratios) is not None:
        is_usable = all(0 <= ratio < math.inf for ratio in ratios) and any(ratios)
        _require(is_usable and len(ratios) == len(sharding.choices), "has impossible ratios")


def _check_stage(current: StageProgress) -> None:
    seen, sums, scale = current.validations, current.sums, current.loss_scale
    is_in_order = (seen.best_at or 0) <= (seen.latest_at or 0) <= current.batches
    has_enough_batches = max(current.epochs, current.updates) <= current.batches
    _require(is_in_order and has_enough_batches, "has counts that contradict each other")
    _require(seen.latest_at is None or "loss" in seen.latest, "has a validation without a loss")
    has_weights = sums.weight >= 0 and all(x > 0 for x in sums.monitored_weights.values())
    _require(has_weights, "has sums without their weights")
    _require(scale is None or scale.factor >= 1, "has an impossible loss scale")
