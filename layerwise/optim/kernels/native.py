"""The kernel in C or CUDA C, and the trial that it must pass before its first use."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...backend import devices, replay
from ...backend.native.cpu import CpuRule
from ...backend.native.cuda import CudaRule
from ...backend.native.templates import (
    MAX_ARRAYS,
    BuildError,
    NativeRule,
    Operands,
    addressable,
    is_plain,
)
from ...options.groups import OptimizerOptions
from ...storage.gradient import AutogradGradient, FactoredGradient
from ...storage.store import Place, Store, cast
from ...storage.tiles import ALL_ROWS, rows_of
from ..expression import c_assignments, c_lines
from ..formula import BY_UNIT, FLUSH_EVERY_UPDATES, Adjustment, Formula, adjusted
from .base import Kernel, Scalars, Tile, TileSpec
from .eager import eager_kernel


class NativeKernel(Kernel):
    """The formula in C or CUDA C, in one pass that forms the gradient from its factors."""

    is_native = True

    def __init__(self, formula: Formula, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(formula, dtype)
        macros, self._eager = native_macros(formula, dtype), eager_kernel(formula, dtype)
        self._rule: NativeRule
        if device == devices.HOST:
            self._rule = rule = CpuRule(dtype, macros, formula.in_bfloat16)
            self.products = rule.products
        else:
            self._rule = CudaRule(dtype, macros, device)
        found, expected = _trial(device, self), _trial(device, self._eager)
        if not torch.allclose(found, expected, rtol=1e-4, atol=1e-6):
            self._rule.discard()
            raise BuildError("it was compiled, but gave wrong values. Try another compiler")

    def fuses(self, depth: int) -> bool:
        return 0 < depth <= self._rule.max_depth

    def update(self, tile: Tile, state: Sequence[Tensor], scalars: Scalars) -> None:
        if operands := self._operands(tile, state):
            replay.call(self._rule.bind(operands), {tile.param: scalars})
        else:
            self._eager.update(tile, state, scalars)

    def row_squares(self, tile: Tile, adjustment: Adjustment) -> Tensor:
        if operands := self._operands(tile, ()):
            return self._rule.row_squares(operands, adjustment)
        return self._eager.row_squares(tile, adjustment)

    def _operands(self, tile: Tile, state: Sequence[Tensor]) -> Operands | None:
        """Return the tile's tensors for C, or ``None`` if C cannot read one, such as a subclass."""
        arrays, gradient = [] if tile.weights is None else [tile.weights, *state], tile.gradient
        given = gradient.factors() if self.fuses(gradient.depth) else [gradient.tile(tile.rows)]
        if not all(map(is_plain, [*given, *arrays])) or any(map(Tensor.is_neg, arrays)):
            return None
        *factor, inputs = (addressable(cast(each, self.dtype)) for each in given)
        deltas = rows_of(factor[0].T, tile.rows).T if factor else None
        return Operands(deltas, inputs, arrays, tile.unit_scales)

    def scratch_bytes(self, tile: TileSpec) -> int:
        rows = tile.shape[0] if len(tile.shape) > 1 else 1
        own = self._rule.scratch_bytes(rows, math.prod(tile.shape) // rows, tile.takes_norms)
        if self.fuses(tile.depth):  # The factors may need widening, or copying into row order.
            return own + tile.depth * sum(tile.shape) * self.dtype.itemsize
        return own + tile.formed_bytes + tile.forming_bytes


def native_macros(formula: Formula, dtype: torch.dtype) -> dict[str, object]:
    """Return the macros that put a formula into the C and CUDA templates."""
    gradient = adjusted(formula.steps)
    return {
        "SCALAR_COUNT": formula.scalar_count,
        "ARRAY_COUNT": 1 + len(formula.state),
        "UPDATE": c_assignments(formula.assignments(gradient)),
        "FLUSH": c_assignments(formula.flush(dtype)),
        "ADJUST": c_lines({"adjusted": gradient}),
    }


def _trial(device: torch.device, kernel: Kernel) -> Tensor:
    """Run a kernel on a factored and a dense dummy tile, and return all its results."""

    def dummy(rows: int, columns: int, least: float) -> Tensor:
        steps = torch.arange(rows * columns, dtype=kernel.dtype, device=device) * 5 % 8
        return (steps / 8 + least).view(rows, columns)

    formula, shape, results = kernel.formula, (7, 131), []
    factored = FactoredGradient(shape, kernel.dtype, device)
    factored.add(dummy(3, shape[0], -0.5), dummy(3, shape[1], 0.125))
    dense = AutogradGradient(Store(dummy(*shape, 0), Place(device)))
    dense.write(ALL_ROWS, dummy(*shape, -0.5))
    wanted = Adjustment(0.5, 2**-7, 2**-10, -0.25, 0.25, 0.75)._asdict()
    steps = formula.steps | {"least"} if "most" in formula.steps else formula.steps
    adjustment = Adjustment(**{name: value for name, value in wanted.items() if name in steps})
    options = OptimizerOptions(learning_rate=0.25, momentum=0.5, weight_decay=0.5)
    scalars = adjustment + formula.scalars(options, 0.25, FLUSH_EVERY_UPDATES)
    unit_scales = dummy(1, shape[0], 0.5)[0] if BY_UNIT in formula.steps else None
    for gradient in factored, dense:
        weights, state = dummy(*shape, 4), [dummy(*shape, 1 + 4 * n) for n in range(MAX_ARRAYS - 1)]
        tile = Tile(None, gradient, ALL_ROWS, weights, unit_scales)
        results.append(kernel.row_squares(tile, adjustment))
        kernel.update(tile, state[: len(formula.state)], scalars)
        results += [weights + 8, *state]
    return torch.cat([result.flatten() for result in results])
