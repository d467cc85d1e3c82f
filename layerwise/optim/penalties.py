"""The L1 and L2 penalties on weights, computed tile by tile.

A penalty is averaged within each matrix, filter or embedding table, and then over all of those.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..network.parameters import Parameter, Role
from ..network.stats import Stats
from ..options.groups import Penalties
from ..storage.tiles import tiles
from .kernels.eager import row_norms

WEIGHT_PENALTY = "weight penalty"


class WeightPenalty:
    """The L1 and L2 penalties on a set of parameters."""

    def __init__(self, options: Penalties, params: Sequence[Parameter]) -> None:
        self._l1, self._l2 = options.weight_l1, options.weight_l2
        matrices = [p for p in params if p.role is not Role.OTHER and (self._l1 or self._l2)]
        self._shares = {param: 1 / (len(matrices) * param.size) for param in matrices}

    def measure(self, stats: Stats, device: torch.device, tile_elements: int) -> None:
        """Add the penalty's value to ``stats``, under ``WEIGHT_PENALTY``."""
        terms = [
            self._of_tile(param.values.read(rows, device)) * share
            for param, share in self._shares.items()
            for rows in tiles(param.values.shape, tile_elements)
        ]
        if terms:
            stats.add(WEIGHT_PENALTY, torch.stack(terms).sum())

    def _of_tile(self, weights: Tensor) -> Tensor:
        strengths = (self._l1, 1), (self._l2, 2)
        sums = [k * (row_norms(weights, power) ** power).sum() for k, power in strengths if k]
        return torch.stack(sums).sum()

    def gradient_bound(self, value: float) -> float:
        """Return the most that a penalty of ``value`` can add to any element of a gradient."""
        return self._l1 + 2 * math.sqrt(self._l2 * value)

    def strengths(self, param: Parameter) -> tuple[float, float]:
        """Return ``l1`` and ``l2`` such that the penalty's gradient is ``l1·sign(w) + l2·w``."""
        share = self._shares.get(param, 0.0)
        return self._l1 * share, 2 * self._l2 * share
