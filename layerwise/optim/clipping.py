"""The gradient that a rule sees: the batch's total, plus penalties, clipped once."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ..network.parameters import Parameter
from ..options.groups import Clipping
from ..storage.gradient import Gradient
from ..storage.tiles import tiles
from .penalties import WeightPenalty, sum_of_powers


class ClippedGradients:
    """Clips by element, then by each parameter's norm, then by the norm of all."""

    def __init__(
        self,
        gradients: Mapping[Parameter, Gradient],
        penalty: WeightPenalty,
        options: Clipping,
        tile_elements: int,
    ) -> None:
        self._gradients = gradients
        self._penalty = penalty
        self._options = options
        self._tile_elements = tile_elements
        self._scales: dict[Parameter, float] = {}
        self._loss_scale = 1.0

    def measure(self, loss_scale: float) -> bool:
        """Take the norms for this batch, if any is limited. False if one of them overflows."""
        self._loss_scale = loss_scale
        each, overall = self._options.max_gradient_norm, self._options.max_global_norm
        if not (each or overall):
            return True
        self._scales = {}
        squares = torch.stack([self._squared_norm(param) for param in self._gradients]).tolist()
        norms = [math.sqrt(square) for square in squares]
        scales = [_shrink(norm, each) for norm in norms]
        total = math.hypot(*(norm * scale for norm, scale in zip(norms, scales, strict=True)))
        for param, scale in zip(self._gradients, scales, strict=True):
            self._scales[param] = scale * _shrink(total, overall)
        return all(map(math.isfinite, norms))

    def tile(self, param: Parameter, rows: slice, weights: Tensor | None = None) -> Tensor:
        """``weights`` saves reading those rows again, if the caller has them."""
        tile = self._gradients[param].tile(rows)
        if self._loss_scale != 1:
            tile = tile / self._loss_scale
        if self._penalty.applies_to(param):
            weights = param.values.read(rows, tile.device) if weights is None else weights
            tile = self._penalty.added_to(tile, param, weights)
        if limit := self._options.max_gradient_elem:
            tile = tile.clamp(-limit, limit)
        scale = self._scales.get(param, 1.0)
        return tile if scale == 1 else tile * scale

    def _squared_norm(self, param: Parameter) -> Tensor:
        # The factors' shortcut, sum((X Xᵀ) * (D Dᵀ)), cancels and can go negative in float32.
        spans = tiles(param.values.shape, self._tile_elements)
        return torch.stack([sum_of_powers(self.tile(param, rows), 2) for rows in spans]).sum()


def _shrink(norm: float, limit: float) -> float:
    return limit / norm if 0 < limit < norm else 1.0
