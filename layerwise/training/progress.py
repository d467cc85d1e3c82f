"""``Progress``: with the stage's tensors, all that resuming needs. Its fields are file format."""

import math
from dataclasses import dataclass, field
from typing import Any

from ..datasets.slabs import Slabs
from ..network.objective import Totals
from ..optim.loss_scale import LossScale
from ..options.groups import Stopping
from ..planning.layout import Choices


@dataclass
class Validations:
    """What a stage's validations have shown. Times are counted in batches."""

    latest: dict[str, float] = field(default_factory=dict)
    latest_at: int | None = None
    first_loss: float = math.inf
    best_loss: float = math.inf
    best_at: int | None = None
    loss_to_beat: float = math.inf
    misses: int = 0

    def record(self, result: dict[str, float], batches: int) -> None:
        loss = result["loss"]
        if self.latest_at is None:
            self.first_loss = self.loss_to_beat = loss
        if loss < self.best_loss:
            self.best_loss, self.best_at = loss, batches
        self.latest, self.latest_at = result, batches

    def count_against_patience(self, min_improvement: float) -> None:
        loss = self.latest["loss"]
        if self.loss_to_beat - loss > min_improvement * abs(self.loss_to_beat):
            self.loss_to_beat, self.misses = loss, 0
        else:
            self.misses += 1


@dataclass
class StageProgress:
    """``totals`` and ``seconds`` belong to the epoch under way. ``updates`` falls behind
    ``batches`` where a batch has no weight, or overflows in fp16."""

    epochs: int = 0
    batches: int = 0
    updates: int = 0
    totals: Totals = field(default_factory=Totals)
    seconds: float = 0.0
    validations: Validations = field(default_factory=Validations)
    stop_requested: bool = False
    loss_scale: LossScale | None = None

    def has_ended(self, options: Stopping) -> bool:
        return (
            self.stop_requested
            or (options.epochs is not None and self.epochs >= options.epochs)
            or (options.patience is not None and self.validations.misses > options.patience)
        )

    @property
    def is_at_best(self) -> bool:
        return self.validations.best_at == self.batches


@dataclass
class Division:
    """How several processes share the run: the ``choices`` of each, and their ratios, which are
    ``None`` until they have been measured."""

    choices: list[list[Choices]]
    ratios: list[float] | None
    is_measured: bool


@dataclass
class Progress:
    """``stage`` counts from 0, and ``current`` is ``None`` until that stage begins.

    A finished run keeps its last stage's progress, so that raised limits can extend it.
    """

    call: int
    choices: list[Choices]
    stage: int = 0
    current: StageProgress | None = None
    finished: bool = False
    slabs: Slabs | None = None
    division: Division | None = None

    def leaves_nothing_to_do(self, last_stage: Stopping) -> bool:
        return self.finished and self.current is not None and self.current.has_ended(last_stage)

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> "Progress":
        """The reverse of ``dataclasses.asdict``."""
        current = plain["current"]
        if current is not None:
            nested = {
                "totals": Totals(**current["totals"]),
                "validations": Validations(**current["validations"]),
                "loss_scale": current["loss_scale"] and LossScale(**current["loss_scale"]),
            }
            current = StageProgress(**current | nested)
        choices = [Choices(**chosen) for chosen in plain["choices"]]
        slabs = Slabs(**plain["slabs"]) if plain.get("slabs") else None
        if division := plain.get("division"):
            of_each = [[Choices(**chosen) for chosen in own] for own in division["choices"]]
            division = Division(**division | {"choices": of_each})
        position = plain["stage"], current, plain["finished"]
        return cls(plain["call"], choices, *position, slabs, division or None)
