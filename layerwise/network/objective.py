"""What a pass through a network lowers and reports, and the sums in which it does so."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import devices
from ..serialization import saved_as
from .losses import Loss
from .noise import Noise


class Piece(NamedTuple):
    """Rows in the network's units.

    It has an input for each entry of the network, and either one set of targets for all the
    losses or one for each. Targets are real values, or int64 labels.
    """

    inputs: Sequence[Tensor]
    targets: Sequence[Tensor]
    weights: Tensor | None

    def to(self, device: torch.device) -> "Piece":
        if device == devices.HOST:
            return self
        fetch = partial(devices.upload, device=device)
        weights = None if self.weights is None else fetch(self.weights)
        return Piece(list(map(fetch, self.inputs)), list(map(fetch, self.targets)), weights)

    def tensors(self) -> list[Tensor]:
        return [*self.inputs, *self.targets, *([] if self.weights is None else [self.weights])]

    def weights_for(self, hidden: Tensor) -> Tensor | None:
        """For each step or position, if the weights and this output have those; else each row."""
        if self.weights is None:
            return None
        targets = self.targets[0]
        axes = self.weights.shape[: targets.ndim - targets.is_floating_point()]
        if hidden.shape[:-1][: len(axes)] != axes:
            return self.row_weights()
        return self.weights.reshape(*axes, -1).sum(dim=-1)

    def row_weights(self) -> Tensor | None:
        if self.weights is None or self.weights.ndim == 1:
            return self.weights
        return self.weights.flatten(start_dim=1).sum(dim=1)


class Term(NamedTuple):
    """``total * factor``. Kept apart, the factor costs autograd no node, and is never rounded."""

    total: Tensor
    factor: float


class Monitor(NamedTuple):
    """The key of a monitor's sum in ``Stats``."""

    name: str


def weighted_sum(values: Tensor, weights: Tensor | None, factor: float = 1.0) -> Term:
    """Over the axes that the weights have, or the rows, of the mean over the other axes."""
    if weights is None:
        return Term(values.sum(), factor / math.prod(values.shape[1:]))
    per_weight = math.prod(values.shape[weights.ndim :])
    if values.ndim > weights.ndim:
        values = values.reshape(*weights.shape, -1).sum(dim=-1)
    return Term((values * weights).sum(), factor / per_weight)


@dataclass(frozen=True, kw_only=True)
class Objective:
    """The penalties apply to the ``hidden`` outputs. ``monitors`` pairs outputs with levels."""

    losses: tuple[Loss, ...]
    has_accuracy: bool = False
    hidden: tuple[str, ...] = ()
    hidden_l1: float = 0.0
    contractive: float = 0.0
    monitors: tuple[tuple[str, float], ...] = ()

    @property
    def reads(self) -> list[str]:
        return [name for loss in self.losses for name in loss.reads]

    @property
    def reads_hidden_outputs(self) -> bool:
        return bool(self.monitors or self.hidden_l1 or self.contractive)

    def under(self, noise: Noise) -> "Objective":
        """A perturbed output is no longer the softmax of its logits."""
        losses = (replace(x, logits=None) if noise.touches(x.output) else x for x in self.losses)
        return replace(self, losses=tuple(losses))


@dataclass
class Totals:
    """Sums over rows, each counted by its weight.

    A resumed call may add a monitor in the middle of an epoch, so each has a weight of its own.
    """

    weight: float = saved_as("weight", 0.0)
    err: float = saved_as("err", 0.0)
    penalty: float = saved_as("penalty", 0.0)
    correct: float = saved_as("correct", 0.0)
    monitors: dict[str, float] = saved_as("monitors", default_factory=dict)
    monitored_weights: dict[str, float] = saved_as("monitored_weights", default_factory=dict)

    def add(self, other: "Totals") -> None:
        self.weight += other.weight
        self.err += other.err
        self.penalty += other.penalty
        self.correct += other.correct
        for name, total in other.monitors.items():
            self.monitor(name, total)
            self.monitored_weights[name] = self.monitored_weights.get(name, 0.0) + other.weight

    def with_sums(self, values: Mapping[Hashable, float]) -> "Totals":
        """Itself, after adding what passes have left in ``Stats``."""
        self.err += values.get("err", 0.0)
        self.penalty += values.get("penalty", 0.0)
        self.correct += values.get("correct", 0.0)
        for key, total in values.items():
            if type(key) is Monitor:
                self.monitor(key.name, total)
        return self

    def monitor(self, name: str, total: float) -> None:
        self.monitors[name] = self.monitors.get(name, 0.0) + total

    def means(self, with_accuracy: bool) -> dict[str, float]:
        weight = self.weight or math.nan
        means = {"loss": (self.err + self.penalty) / weight, "err": self.err / weight}
        if with_accuracy:
            means["acc"] = self.correct / weight
        weights = self.monitored_weights
        return means | {x: total / weights.get(x, weight) for x, total in self.monitors.items()}
