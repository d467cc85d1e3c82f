"""The objective that a pass minimizes and reports, and the weighted sums that make it up."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from .losses import Loss
from .noise import Noise


class Term(NamedTuple):
    """A term of the loss, ``total * factor``.

    The factor is kept separate so that it adds no node to autograd's graph, and is never rounded.
    """

    total: Tensor
    factor: float


def weighted_sum(values: Tensor, weights: Tensor | None, factor: float = 1.0) -> Term:
    """Sum ``values`` over the axes of the weights, or else the rows, and average over the rest."""
    if weights is None:
        return Term(values.sum(), factor / math.prod(values.shape[1:]))
    per_weight = math.prod(values.shape[weights.ndim :])
    if values.ndim > weights.ndim:
        values = values.reshape(*weights.shape, -1).sum(dim=-1)
    return Term((values * weights).sum(), factor / per_weight)


@dataclass(frozen=True, kw_only=True)
class Objective:
    """The losses, penalties on outputs, and monitors of a pass.

    The penalties apply to the ``hidden`` outputs. ``monitors`` pairs outputs with levels.
    ``temporal`` lists the penalties on changes over time, each as a kind, an output and a strength.
    """

    losses: tuple[Loss, ...]
    has_accuracy: bool = False
    hidden: tuple[str, ...] = ()
    hidden_l1: float = 0.0
    hidden_l2: float = 0.0
    contractive: float = 0.0
    temporal: tuple[tuple[str, str, float], ...] = ()
    may_differentiate: bool = False  # Whether a callable loss may differentiate a module's output.
    monitors: tuple[tuple[str, float], ...] = ()

    @property
    def reads(self) -> list[str]:
        """The names of the outputs that its losses read."""
        return [name for loss in self.losses for name in loss.reads]

    @cached_property
    def converts_error(self) -> bool:
        """Whether the error that it reports is in other units than the one that it minimizes."""
        return any(loss.units and not loss.units.in_callers_units for loss in self.losses)

    @property
    def watches_outputs(self) -> bool:
        """Whether it has monitors, or penalties on outputs."""
        penalties = self.hidden_l1, self.hidden_l2, self.contractive, self.temporal
        return bool(self.monitors or any(penalties))

    def under(self, noise: Noise) -> "Objective":
        """Return the objective to use with ``noise``.

        A loss on a perturbed output cannot read its logits, because the output is no longer their
        softmax.
        """
        losses = (
            replace(x, logits=None) if noise.touches(x.output) and x.logits != x.output else x
            for x in self.losses
        )
        return replace(self, losses=tuple(losses))
