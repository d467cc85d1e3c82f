"""The whitened rule: a matrix's step from its gradient's factors, with no state for each weight.

With inputs ``X`` and deltas ``D``, the gradient is ``DᵀX`` and the step ``Dᵀ(XXᵀ + λI)⁻¹X / s``,
where ``s`` is the running size of a delta. So it is again two factors, which a kernel applies as it
would for ``sgd``. A bias is one more input, which is always 1.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backend import modes
from ..network.parameters import Parameter
from ..options.groups import OptimizerOptions
from ..storage.gradient import FactoredGradient, Gradient, TwoSidedGradient, WholeGradient
from ..storage.store import Store, cast
from ..storage.tiles import ALL_ROWS
from .formula import Formula
from .rules import betas_of

Biases = Mapping[Parameter, Sequence[Parameter | None]]
"""For each trained matrix, the bias that is added to its product, and to its transpose's if any."""

# Progress files hold this state of each matrix: the size of its deltas, and of its transpose's.
SLOT, SLOT_SHAPE = "delta_rms", (2,)
_LEAST_RMS = 1e-16
# Times the precision and the trace, it is more than rounding can take from an eigenvalue.
_LEAST_DAMPING = 8


def formulas_for(
    formula: Formula, params: Sequence[Parameter], biases: Biases
) -> dict[Formula, list[Parameter]]:
    """Return the parameters by the formula that updates them, if a run has ``formula``."""
    if (other := formula.for_the_rest) is None:
        return {formula: list(params)}
    whitened = {*biases, *(bias for pair in biases.values() for bias in pair)}
    # A matrix comes before its bias, whose step it works out.
    own = sorted((x for x in params if x in whitened), key=lambda param: param not in biases)
    found = {formula: own, other: [param for param in params if param not in whitened]}
    return {each: some for each, some in found.items() if some}


class Whitening(NamedTuple):
    """What the rule needs for one matrix: its biases, the store of its ``SLOT``, and options.

    ``scaled_by`` is the factor by which the caller has multiplied the gradient, as clipping does.
    It is left out of ``rms``, because dividing by ``rms`` would otherwise undo the clipping.
    """

    biases: Sequence[Parameter | None]
    rms: Store
    options: OptimizerOptions
    scaled_by: float = 1.0

    def step(
        self,
        param: Parameter,
        gradients: Mapping[Parameter, Gradient],
        unscale: float,
        device: torch.device,
    ) -> Gradient:
        """Return the matrix's step before its rate, and put each bias's in place of its gradient.

        ``unscale`` undoes the loss scale, which the steps still have.
        """
        gradient, dtype = gradients[param], param.values.dtype
        sides = gradient.sides if isinstance(gradient, TwoSidedGradient) else [gradient]
        step, rms = (
            FactoredGradient(param.values.shape, dtype, device),
            self.rms.read(ALL_ROWS, device),
        )
        for index, (side, bias) in enumerate(zip(sides, self.biases, strict=True)):
            deltas, inputs = side.factors()[:: -1 if index else 1]
            deltas = cast(deltas, dtype)
            with modes.computing(device, with_gradients=False):  # Without TF32.
                inputs, ones = self._whitened(deltas, inputs, bias is not None, rms[index], unscale)
            if bias and ones is not None:
                own = gradients[bias]
                assert isinstance(own, WholeGradient)
                own.write(ALL_ROWS, ones @ deltas)
            step.add(*(deltas, inputs)[:: -1 if index else 1])
        self.rms.write_back(ALL_ROWS, rms)
        return step

    def _whitened(
        self, deltas: Tensor, inputs: Tensor, has_bias: bool, rms: Tensor, unscale: float
    ) -> tuple[Tensor, Tensor | None]:
        """Bring ``rms`` up to date, and return the whitened inputs and ones, divided by it."""
        (rows, width), decay = inputs.shape, betas_of(self.options)[1]
        norms = torch.linalg.vector_norm(deltas, dim=1)
        # A row without a delta, as one of weight 0 is, is left out, and so free to move.
        is_counted = norms.sign()
        count = is_counted.sum().clamp_(min=1)
        # Deltas are those of a mean over the rows, so those of a short batch would stand out.
        factor = unscale / self.scaled_by * rows * math.sqrt((1 - decay) / deltas.shape[1])
        latest = torch.linalg.vector_norm(norms).div_(count.sqrt()).mul_(factor)
        rms.mul_(math.sqrt(decay)).hypot_(latest)

        x = deltas.new_ones(rows, width + has_bias)
        x[:, :width] = inputs
        x *= is_counted[:, None]
        is_wide = rows <= x.shape[1]  # (X Xᵀ + λI)⁻¹ X is X (Xᵀ X + λI)⁻¹, so take the smaller.
        gram = x @ x.T if is_wide else x.T @ x
        trace = gram.diagonal().sum()
        # The 1 is in the trace if there is a bias. It keeps tiny inputs from getting huge weights.
        damping = (trace / count).add_(not has_bias).clamp_(min=1).mul_(self.options.damping)
        gram.diagonal().add_(
            damping.clamp_(min=trace * (_LEAST_DAMPING * torch.finfo(x.dtype).eps))
        )
        inverse = torch.linalg.inv_ex(gram)[0].mul_(
            rms.clamp(min=_LEAST_RMS).reciprocal_().mul_(rows)
        )
        del gram
        if is_wide:
            return inverse @ x[:, :width], inverse @ x[:, width] if has_bias else None
        return x @ inverse[:, :width], x @ inverse[:, width] if has_bias else None


def whitening_bytes(
    shape: Sequence[int], depth: int, sides: int, itemsize: int, is_half: bool
) -> tuple[int, int]:
    """Return the most that ``Whitening.step`` holds for factors of ``depth`` rows, and what its
    result does. With two sides, each is taken to have all the rows."""
    outputs, inputs = shape if sides == 1 else (max(shape),) * 2
    result = depth * (inputs + outputs * is_half)
    order = min(depth, inputs + 1)
    # Inverting takes a copy for the factorization, beside the matrix and its inverse.
    working = depth * (inputs + 5) + max(
        3 * order**2 + depth * outputs * is_half, order**2 + result
    )
    if sides > 1:  # The two sides' factors are joined.
        working, result = working + result, result + depth * sum(shape)
    return (working + outputs + 16) * itemsize, result * itemsize
