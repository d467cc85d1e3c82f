"""The gradient that a rule sees: the batch's total, plus penalties, clipped once."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from ..network.parameters import Parameter, Role
from ..options.groups import Clipping
from ..storage.gradient import Gradient
from ..storage.tiles import ALL_ROWS, tiles
from .penalties import WeightPenalty, sum_of_powers

_LEAST_WEIGHT_NORM = 1e-3  # Or weights that start at zero could never move.


class ClippedGradients:
    """Clips by element, then by unit, then by each parameter's norm, then by the norm of all."""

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
        self._loss_scale, self._scales, options = loss_scale, {}, self._options
        each, overall = options.max_gradient_norm, options.max_global_norm
        measured = [
            param
            for param in self._gradients
            if each or overall or (options.adaptive_clipping and param.role is Role.OTHER)
        ]
        if not measured:
            return True
        norms = [math.sqrt(square) for square in self._squared_norms(measured, self.tile)]
        scales = [
            min(_shrink(norm, each), _shrink(norm, self._limit_as_one_unit(param)))
            for param, norm in zip(measured, norms, strict=True)
        ]
        total = math.hypot(*(norm * scale for norm, scale in zip(norms, scales, strict=True)))
        for param, scale in zip(measured, scales, strict=True):
            self._scales[param] = scale * _shrink(total, overall)
        return all(map(math.isfinite, norms))

    def unclipped_squares(self) -> dict[Parameter, float]:
        """The squared norm of each gradient, with its penalty."""
        params = list(self._gradients)
        return dict(zip(params, self._squared_norms(params, self._unclipped), strict=True))

    def tile(self, param: Parameter, rows: slice, weights: Tensor | None = None) -> Tensor:
        """``weights`` saves reading those rows again, if the caller has them."""
        tile = self._unclipped(param, rows, weights)
        if limit := self._options.max_gradient_elem:
            tile = tile.clamp(-limit, limit)
        if self._options.adaptive_clipping and param.role is not Role.OTHER:
            tile = tile * self._unit_scales(tile, _weights(param, rows, tile, weights))
        scale = self._scales.get(param, 1.0)
        return tile if scale == 1 else tile * scale

    def _unclipped(self, param: Parameter, rows: slice, weights: Tensor | None = None) -> Tensor:
        tile = self._gradients[param].tile(rows)
        if self._loss_scale != 1:
            tile = tile / self._loss_scale
        if self._penalty.applies_to(param):
            tile = self._penalty.added_to(tile, param, _weights(param, rows, tile, weights))
        return tile

    def _unit_scales(self, tile: Tensor, weights: Tensor) -> Tensor:
        """A row of a store is one output unit."""
        norm = partial(torch.linalg.vector_norm, dim=tuple(range(1, tile.ndim)), keepdim=True)
        limits = norm(weights).clamp_(min=_LEAST_WEIGHT_NORM).mul_(self._options.adaptive_clipping)
        scales: Tensor = limits.div_(norm(tile)).clamp_(max=1)
        return scales

    def _limit_as_one_unit(self, param: Parameter) -> float:
        """A vector counts as one unit, as in Brock et al.'s own code."""
        if not self._options.adaptive_clipping or param.role is not Role.OTHER:
            return 0.0
        norm = float(torch.linalg.vector_norm(param.store.read(ALL_ROWS, param.store.device)))
        return self._options.adaptive_clipping * max(norm, _LEAST_WEIGHT_NORM)

    def _squared_norms(
        self, params: Sequence[Parameter], tile: Callable[[Parameter, slice], Tensor]
    ) -> list[float]:
        # The factors' shortcut, sum((X Xᵀ) * (D Dᵀ)), cancels and can go negative in float32.
        def square(param: Parameter) -> Tensor:
            spans = tiles(param.values.shape, self._tile_elements)
            return torch.stack([sum_of_powers(tile(param, rows), 2) for rows in spans]).sum()

        return torch.stack([square(param) for param in params]).tolist()


def _weights(param: Parameter, rows: slice, like: Tensor, at_hand: Tensor | None) -> Tensor:
    return param.values.read(rows, like.device) if at_hand is None else at_hand


def _shrink(norm: float, limit: float) -> float:
    return limit / norm if 0 < limit < norm else 1.0
