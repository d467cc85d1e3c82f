"""What a pass through a network lowers and reports, and the sums in which it does so."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from .losses import Loss
from .noise import Noise


class Term(NamedTuple):
    """``total * factor``. Kept apart, the factor costs autograd no node, and is never rounded."""

    total: Tensor
    factor: float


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
