"""Works out how to adjust each gradient: undo the loss scale, add the penalty, and clip."""

import math
from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from ..network.parameters import Parameter, Role
from ..network.stats import Stats
from ..options.groups import Clipping
from ..storage.gradient import Gradient
from ..storage.tiles import ALL_ROWS, rows_per_tile, tiles
from .formula import BY_UNIT, PENALTIES, Adjustment
from .kernels.base import Kernel, Tile, TileSpec
from .kernels.eager import row_norms
from .penalties import WeightPenalty

_MIN_WEIGHT_NORM = 1e-3  # Without this floor, weights that start at zero could never move.

Values = Mapping[Hashable, float]


class Clipper:
    """Clips gradients by element, then by unit, then by parameter, and last by the global norm."""

    def __init__(
        self,
        gradients: Mapping[Parameter, Gradient],
        penalty: WeightPenalty,
        options: Clipping,
        kernel: Kernel,
        device: torch.device,
        tile_elements: int,
    ) -> None:
        self._gradients, self._penalty, self._options = gradients, penalty, options
        self._kernel, self._device, self._tile_elements = kernel, device, tile_elements
        is_limited = options.max_gradient_norm or options.max_global_norm
        self._measured = [param for param in gradients if is_limited or self._is_one_unit(param)]

    def measure(self, stats: Stats, loss_scale: float) -> None:
        """Add the norms that ``adjustments`` will need."""
        for param in self._measured:
            square = self._squared_norm(param, self._clamped(param, loss_scale), by_unit=True)
            stats.add(("squared norm", param), square)
            if self._is_one_unit(param):
                weights = param.store.read(ALL_ROWS, param.store.device)
                stats.add(("weight norm", param), torch.linalg.vector_norm(weights))

    def measure_unclipped(self, stats: Stats, loss_scale: float) -> None:
        """Add the squared norm of each gradient with its penalty, under its parameter."""
        for param in self._gradients:
            adjustment = Adjustment(1 / loss_scale, *self._penalty.strengths(param))
            stats.add(param, self._squared_norm(param, adjustment, by_unit=False))

    def adjustments(self, values: Values, loss_scale: float) -> dict[Parameter, Adjustment] | None:
        """Return each gradient's adjustment from the measured norms, or ``None`` on an overflow."""
        each, overall = self._options.max_gradient_norm, self._options.max_global_norm
        norms = {param: math.sqrt(values["squared norm", param]) for param in self._measured}
        if not all(map(math.isfinite, norms.values())):
            return None
        scales = {
            param: min(_shrink(norm, each), _shrink(norm, self._limit_as_one_unit(param, values)))
            for param, norm in norms.items()
        }
        shared = _shrink(math.hypot(*(norms[param] * scales[param] for param in norms)), overall)
        return {
            param: self._clamped(param, loss_scale, scales.get(param, 1.0) * shared)
            for param in self._gradients
        }

    def clips_units(self, param: Parameter) -> bool:
        return bool(self._options.adaptive_clipping) and param.role is not Role.OTHER

    def unit_scales(self, tile: Tile, squares: Tensor) -> Tensor:
        """Return the clipping factor of each row of a tile, given its gradient's squared norm."""
        assert tile.weights is not None
        limits = row_norms(tile.weights).clamp_(min=_MIN_WEIGHT_NORM)
        return limits.mul_(self._options.adaptive_clipping).div_(squares.sqrt()).clamp_(max=1)

    def _clamped(self, param: Parameter, loss_scale: float, scale: float = 1.0) -> Adjustment:
        limit = self._options.max_gradient_elem or math.inf
        return Adjustment(1 / loss_scale, *self._penalty.strengths(param), -limit, limit, scale)

    def _is_one_unit(self, param: Parameter) -> bool:
        """Return whether to clip the parameter as one unit, as Brock et al. do for a vector."""
        return bool(self._options.adaptive_clipping) and param.role is Role.OTHER

    def _limit_as_one_unit(self, param: Parameter, values: Values) -> float:
        if not self._is_one_unit(param):
            return 0.0
        norm = max(values["weight norm", param], _MIN_WEIGHT_NORM)
        return self._options.adaptive_clipping * norm

    def _squared_norm(self, param: Parameter, adjustment: Adjustment, by_unit: bool) -> Tensor:
        # This forms each tile. The cheaper sum((X Xᵀ) * (D Dᵀ)) over the factors loses digits to
        # cancellation, and can even be negative in float32.
        by_unit = by_unit and self.clips_units(param)
        reads_weights = by_unit or self._kernel.formula.steps & PENALTIES

        def of_tile(rows: slice) -> Tensor:
            weights = param.values.read(rows, self._device) if reads_weights else None
            tile = Tile(param, self._gradients[param], rows, weights)
            squares = self._kernel.row_squares(tile, adjustment)
            if by_unit:
                squares *= self.unit_scales(tile, squares).square_()
            return squares.sum()

        sums = [of_tile(rows) for rows in tiles(param.values.shape, self._tile_elements)]
        return torch.stack(sums).sum() if len(sums) > 1 else sums[0]


def norm_bytes(param: Parameter, kernel: Kernel, tile: TileSpec, tile_elements: int) -> int:
    """Return the memory that the norms of one tile's rows take."""
    steps, rows = kernel.formula.steps, rows_per_tile(param.values.shape, tile_elements)
    if len(param.shape) <= 1 or not (tile.takes_norms or steps & PENALTIES):
        return 0
    return (3 if BY_UNIT in steps else 2) * rows * kernel.dtype.itemsize


def _shrink(norm: float, limit: float) -> float:
    return limit / norm if 0 < limit < norm else 1.0
