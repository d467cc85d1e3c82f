"""Weight penalties, computed tile by tile: the mean of each matrix's, filter's or table's mean."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..network.parameters import Parameter, Role
from ..options.groups import Penalties
from ..storage.tiles import tiles


def sum_of_powers(tile: Tensor, power: int) -> Tensor:
    """``Σ|tile|^power``. Row by row, as one long float32 norm loses digits and ``abs`` copies."""
    return torch.sum(
        torch.linalg.vector_norm(tile, power, tuple(range(tile.ndim > 1, tile.ndim))) ** power
    )


class WeightPenalty:
    def __init__(self, options: Penalties, params: Sequence[Parameter]) -> None:
        self._l1, self._l2 = options.weight_l1, options.weight_l2
        matrices = [p for p in params if p.role is not Role.OTHER and (self._l1 or self._l2)]
        self._shares = {param: 1 / (len(matrices) * param.size) for param in matrices}

    def applies_to(self, param: Parameter) -> bool:
        return param in self._shares

    def value(self, device: torch.device, tile_elements: int) -> float:
        terms = [
            self._of_tile(param.values.read(rows, device)) * share
            for param, share in self._shares.items()
            for rows in tiles(param.values.shape, tile_elements)
        ]
        return float(torch.stack(terms).sum()) if terms else 0.0

    def _of_tile(self, weights: Tensor) -> Tensor:
        strengths = (self._l1, 1), (self._l2, 2)
        return torch.stack([k * sum_of_powers(weights, power) for k, power in strengths if k]).sum()

    def gradient_bound(self, value: float) -> float:
        """The most that a penalty of ``value`` adds to the magnitude of a gradient's element."""
        return self._l1 + 2 * math.sqrt(self._l2 * value)

    def added_to(self, gradient: Tensor, param: Parameter, weights: Tensor) -> Tensor:
        """A new tile: ``gradient`` plus the penalty's own at ``weights``."""
        share = self._shares[param]
        if not self._l1:
            return gradient.add(weights, alpha=2 * self._l2 * share)
        total = weights.sign().mul_(self._l1 * share).add_(gradient)
        return total.add_(weights, alpha=2 * self._l2 * share) if self._l2 else total
