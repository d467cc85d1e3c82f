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
from ..backend.matmul import matmul
from ..backend.native.cpu import CpuProducts
from ..network.parameters import Parameter
from ..options.groups import OptimizerOptions
from ..storage.gradient import FactoredGradient, Gradient, TwoSidedGradient, WholeGradient
from ..storage.store import Store, cast
from ..storage.tiles import ALL_ROWS
from .formula import Formula
from .rules import betas_of

Biases = Mapping[Parameter, Sequence[Parameter | None]]
"""The bias of each trained matrix, and a second one if the matrix is also used transposed."""

# Each matrix's state is the running size of its deltas, for its plain and its transposed use.
# Progress files hold the name.
SLOT, SLOT_SHAPE = "delta_rms", (2,)
_LEAST_RMS = 1e-16
# The damping is at least this times eps times the trace, which is more than rounding can take from
# an eigenvalue.
_LEAST_DAMPING = 8
_CHOLESKY_FROM_ORDER = 512


def formulas_for(
    formula: Formula, params: Sequence[Parameter], biases: Biases
) -> dict[Formula, list[Parameter]]:
    """Split the parameters between ``formula`` and its formula ``for_the_rest``."""
    if (other := formula.for_the_rest) is None:
        return {formula: list(params)}
    whitened = {*biases, *(bias for pair in biases.values() for bias in pair)}
    # A matrix works out its bias's step, so it must come before the bias.
    own = sorted((x for x in params if x in whitened), key=lambda param: param not in biases)
    found = {formula: own, other: [param for param in params if param not in whitened]}
    return {each: some for each, some in found.items() if some}


class Whitening(NamedTuple):
    """What the rule needs for one matrix: its biases, the store of its ``SLOT``, and options.

    ``clipped_by`` is the factor by which torch's clipping has multiplied the gradient.
    It is left out of ``rms``, because dividing by ``rms`` would otherwise undo the clipping.
    """

    biases: Sequence[Parameter | None]
    rms: Store
    options: OptimizerOptions
    clipped_by: float = 1.0
    products: CpuProducts | None = None

    def step(
        self,
        param: Parameter,
        gradients: Mapping[Parameter, Gradient],
        unscale: float,
        device: torch.device,
    ) -> Gradient:
        """Return the matrix's step, and replace each bias's gradient by its step.

        The steps do not include the learning rate, and still hold the loss scale. ``unscale`` is
        the inverse of that scale, which is needed to keep it out of ``rms``.
        """
        gradient, dtype = gradients[param], param.values.dtype
        sides = gradient.sides if isinstance(gradient, TwoSidedGradient) else [gradient]
        step = FactoredGradient(param.values.shape, dtype, device)
        rms = self.rms.read(ALL_ROWS, device)
        for index, (side, bias) in enumerate(zip(sides, self.biases, strict=True)):
            deltas, inputs = side.factors()[:: -1 if index else 1]
            deltas = cast(deltas, dtype)
            with modes.computing(device, with_gradients=False):  # This turns TF32 off.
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
        """Update ``rms``. Return the whitened inputs, and the bias's, both divided by ``rms``."""
        (rows, width), decay = inputs.shape, betas_of(self.options)[1]
        norms = torch.linalg.vector_norm(deltas, dim=1)
        # A row whose delta is zero, such as a row of weight 0, is left out. Otherwise the step
        # would try to keep that row's output fixed.
        is_counted = norms.sign()
        count = is_counted.sum().clamp_(min=1)
        # The loss is a mean, so a short batch has larger deltas. Multiplying by rows undoes that.
        factor = unscale / self.clipped_by * rows * math.sqrt((1 - decay) / deltas.shape[1])
        latest = torch.linalg.vector_norm(norms).div_(count.sqrt()).mul_(factor)
        rms.mul_(math.sqrt(decay)).hypot_(latest)

        is_wide = rows <= width + has_bias  # (X Xᵀ + λI)⁻¹ X is X (Xᵀ X + λI)⁻¹; take the smaller.
        x = cast(inputs, deltas.dtype) * is_counted[:, None]
        if has_bias and not is_wide:
            x = torch.cat([x, is_counted[:, None]], dim=1)
        gram = self._product(x, x.T) if is_wide else self._product(x.T, x)
        if has_bias and is_wide:
            gram.addr_(is_counted, is_counted)
        trace = gram.diagonal().sum()
        # Adding 1 keeps tiny inputs from getting huge weights. With a bias, the trace includes it.
        damping = (trace / count).add_(not has_bias).clamp_(min=1).mul_(self.options.damping)
        damping.clamp_(min=trace * (_LEAST_DAMPING * torch.finfo(x.dtype).eps))
        gram.diagonal().add_(damping)
        inverse = _inverse(gram)
        inverse.mul_(rms.clamp(min=_LEAST_RMS).reciprocal_().mul_(rows))
        del gram
        if is_wide:
            return self._product(inverse, x), inverse @ is_counted if has_bias else None
        return self._product(x, inverse[:, :width]), x @ inverse[:, width] if has_bias else None

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        is_plain = not right.T.is_contiguous()
        matrix, products = right if is_plain else right.T, self.products
        if products and products.suits(left, matrix.shape):
            return products.multiply(left, matrix, is_plain, None)
        return matmul(left, right)


def _inverse(gram: Tensor) -> Tensor:
    """Invert a positive definite matrix. Cholesky takes half as long, but rounding can foil it."""
    if gram.is_cpu and len(gram) >= _CHOLESKY_FROM_ORDER:
        factor, failure = torch.linalg.cholesky_ex(gram)
        if not failure:
            return torch.cholesky_inverse(factor)
    inverse: Tensor = torch.linalg.inv_ex(gram)[0]
    return inverse


def whitening_bytes(
    shape: Sequence[int], depth: int, sides: int, itemsize: int, is_half: bool
) -> tuple[int, int]:
    """Return the peak bytes of ``Whitening.step``, and the bytes of its result.

    The factors have ``depth`` rows. If there are two sides, each is assumed to have all the rows.
    """
    outputs, inputs = shape if sides == 1 else (max(shape),) * 2
    widened_deltas = depth * outputs if is_half else 0
    result = depth * inputs + widened_deltas
    order = min(depth, inputs + 1)
    # Inverting takes a copy for the factorization, beside the matrix and its inverse.
    working = depth * (inputs + 5) + max(3 * order**2 + widened_deltas, order**2 + result)
    if sides > 1:  # The two sides' factors are joined.
        working, result = working + result, result + depth * sum(shape)
    return (working + outputs + 16) * itemsize, result * itemsize
