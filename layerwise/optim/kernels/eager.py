"""The kernel that needs no compiler, and against which the native ones are checked."""

import functools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ...storage.tiles import rows_per_tile
from ..expression import GRADIENT
from ..formula import BY_UNIT, UNADJUSTED, Adjustment, Formula, adjusted
from .base import Kernel, Scalars, Tile, TileSpec
from .operators import EagerProgram

# The eager rule goes over its tensors many times, so on the CPU they should stay in the cache.
_CACHED_ELEMENTS = 2**18


@functools.cache
def _adjusting(steps: frozenset[str]) -> EagerProgram:
    return EagerProgram({}, adjusted(steps))


class EagerKernel(Kernel):
    """A kernel that forms each tile of the gradient, and goes over it with torch's operators."""

    def __init__(self, formula: Formula, dtype: torch.dtype) -> None:
        super().__init__(formula, dtype)
        self._rule = EagerProgram(formula.assignments(GRADIENT))
        self._flush = EagerProgram(formula.flush(dtype))

    def adjusted(self, tile: Tile, adjustment: Adjustment) -> Tensor:
        """Return the tile's gradient as the rule sees it: unscaled, penalized and clipped."""
        gradient, unit_scales = tile.gradient.tile(tile.rows), tile.unit_scales
        if unit_scales is not None:
            unit_scales = unit_scales.view(-1, *[1] * (gradient.ndim - 1))
        elif adjustment == UNADJUSTED:
            return gradient
        steps = adjustment.steps if unit_scales is None else adjustment.steps | {BY_UNIT}
        return _adjusting(steps)(gradient, [tile.weights], adjustment, unit_scales)

    def update(self, tile: Tile, state: Sequence[Tensor], scalars: Scalars) -> None:
        assert tile.weights is not None
        gradient = self.adjusted(tile, Adjustment.among(scalars))
        self.apply_rule(gradient, [tile.weights, *state], scalars)

    def apply_rule(self, gradient: Tensor, arrays: Sequence[Tensor], scalars: Scalars) -> None:
        """Apply the rule to an adjusted gradient. ``arrays`` are the weights and their state."""
        operands = [gradient, *arrays]
        parts: Iterable[Sequence[Tensor]] = [operands]
        if gradient.is_cpu and gradient.numel() > _CACHED_ELEMENTS:
            rows = rows_per_tile(gradient.shape, _CACHED_ELEMENTS)
            parts = zip(*(x.split(rows) for x in operands), strict=True)
        for part, *some in parts:
            self._rule(part, some, scalars)
            if scalars[-1]:
                self._flush(part, some, scalars)

    def row_squares(self, tile: Tile, adjustment: Adjustment) -> Tensor:
        return row_norms(self.adjusted(tile, adjustment)).square_()

    def scratch_bytes(self, tile: TileSpec) -> int:
        size = math.prod(tile.shape) * self.dtype.itemsize
        adjusting = max(tile.forming_bytes, size * _adjusting(tile.steps).temporaries)
        gradient = size if tile.steps else tile.formed_bytes
        return max(tile.formed_bytes + adjusting, gradient + size * self._rule.temporaries)


def row_norms(tile: Tensor, power: int = 2) -> Tensor:
    """Return the norm of each row, as one long float32 norm loses digits. A vector is one row."""
    norms: Tensor = torch.linalg.vector_norm(tile, power, tuple(range(tile.ndim > 1, tile.ndim)))
    return norms


@functools.lru_cache(maxsize=256)
def eager_kernel(formula: Formula, dtype: torch.dtype) -> EagerKernel:
    return EagerKernel(formula, dtype)
