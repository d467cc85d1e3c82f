"""How far a run has come. With the stage's tensors, this is all that resuming needs."""

import math
from dataclasses import dataclass

from ..core.serialization import saved_as
from ..data.loading.generators import SavedDraws
from ..data.loading.slabs import Slabs
from ..network.stats import MetricSums
from ..optim.loss_scale import LossScale
from ..options.groups import Stopping
from ..planning.layout import Choices, Sharding


@dataclass
class Validations:
    """What a stage's validations have shown. Times are counted in batches.

    Where a score is followed in place of the loss, the ``*_loss`` fields hold its negative.
    """

    latest: dict[str, float] = saved_as("latest", default_factory=dict)
    first: dict[str, float] = saved_as("first", default_factory=dict)
    latest_at: int | None = saved_as("latest_at", None)
    first_loss: float = saved_as("first_loss", math.inf)
    best_loss: float = saved_as("best_loss", math.inf)
    best_at: int | None = saved_as("best_at", None)
    loss_to_beat: float = saved_as("loss_to_beat", math.inf)
    misses: int = saved_as("misses", 0)
    halvings: int = saved_as("halvings", 0)

    def record(self, result: dict[str, float], batches: int, select_by: str) -> None:
        """Note a validation's losses and scores."""
        loss = _to_lower(result, select_by)
        if self.latest_at is None:
            self.first_loss = self.loss_to_beat = loss
            self.first = result
        if loss < self.best_loss or self.latest_at is None:
            self.best_loss, self.best_at = loss, batches
        self.latest, self.latest_at = result, batches

    def count_against_patience(self, min_improvement: float, select_by: str) -> None:
        """Count the latest validation as an improvement or as a miss."""
        loss, old = _to_lower(self.latest, select_by), self.loss_to_beat
        if old - loss > min_improvement * abs(old) or loss < old == math.inf:
            self.loss_to_beat, self.misses = loss, 0
        else:
            self.misses += 1

    def is_no_better(self, select_by: str, keeps_best: bool) -> bool:
        """Return whether the weights that the stage ends with are no better than its first."""
        return (
            self.best_loss if keeps_best else _to_lower(self.latest, select_by)
        ) >= self.first_loss


def _to_lower(result: dict[str, float], select_by: str) -> float:
    value = result[select_by] if select_by == "loss" else -result[select_by]
    return math.inf if math.isnan(value) else value


@dataclass
class StageProgress:
    """The counters of one stage.

    ``sums`` and ``seconds`` belong to the epoch under way. ``updates`` falls behind ``batches``
    where a batch has no weight, or overflows in fp16.
    """

    epochs: int = saved_as("epochs", 0)
    batches: int = saved_as("batches", 0)
    updates: int = saved_as("updates", 0)
    sums: MetricSums = saved_as("totals", default_factory=MetricSums)
    seconds: float = saved_as("seconds", 0.0)
    validations: Validations = saved_as("validations", default_factory=Validations)
    stop_requested: bool = saved_as("stop_requested", False)
    loss_scale: LossScale | None = saved_as("loss_scale", None)
    rate_factor: float = saved_as("rate_factor", 1.0)  # The schedule's, at the last update.

    def has_ended(self, options: Stopping) -> bool:
        return (
            self.stop_requested
            or (options.epochs is not None and self.epochs >= options.epochs)
            or (options.patience is not None and self.validations.misses > options.patience)
        )

    def validation_columns(self) -> dict[str, object]:
        """Return the history's columns on validation, for the epoch that has just ended."""
        seen = self.validations
        valid = dict(seen.latest) if seen.latest_at == self.batches else None
        return {"valid": valid, "best": self.is_at_best}

    @property
    def is_at_best(self) -> bool:
        return self.validations.best_at == self.batches


@dataclass(frozen=True)
class Scheduled:
    """The factor that a callable schedule gave after so many updates of a stage."""

    stage: int = saved_as("stage")
    updates: int = saved_as("updates")
    factor: float = saved_as("factor")


@dataclass
class Progress:
    """The state of one training call.

    ``stage`` counts from 0, and ``current`` is ``None`` until that stage begins. A finished run
    keeps its last stage's progress, so that raised limits can extend it.
    """

    call: int = saved_as("call")
    choices: list[Choices] = saved_as("choices")
    stage: int = saved_as("stage", 0)
    current: StageProgress | None = saved_as("current", None)
    finished: bool = saved_as("finished", False)
    slabs: Slabs | None = saved_as("slabs", None)
    sharding: Sharding | None = saved_as("division", None)
    mean_weight: float | None = saved_as("mean_weight", None)  # None if rows have no weights.
    gradient_factor: float | None = saved_as("gradient_factor", None)
    draws: SavedDraws | None = saved_as("draws", None)  # None if no code of the caller's can draw.
    scheduled: list[Scheduled] = saved_as("scheduled", default_factory=list)

    def note_schedule(self, updates: int, factor: float) -> None:
        """Keep some of the factors that a callable schedule gives, at ever longer intervals."""
        last = self.scheduled[-1] if self.scheduled else None
        if not last or last.stage != self.stage or updates > 1.2 * last.updates:
            self.scheduled.append(Scheduled(self.stage, updates, factor))

    def is_complete(self, last_stage: Stopping) -> bool:
        return self.finished and self.current is not None and self.current.has_ended(last_stage)
