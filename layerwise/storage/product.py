"""The only way from a dense layer to its matrix."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import devices
from .gradient import MatrixGradient
from .store import Readable
from .tiles import tiles


@dataclass(frozen=True)
class Matrix:
    """An (outputs, inputs) matrix, with the place where backward passes record its gradient."""

    values: Readable
    tile_elements: int
    gradient: MatrixGradient | None = None

    def multiply(self, x: Tensor, transposed: bool) -> Tensor:
        return _multiply(x, self, transposed)

    def anchor(self, x: Tensor) -> Tensor | None:
        """Autograd skips a node none of whose inputs needs a gradient, as the first layer's."""
        return None if x.requires_grad else x.new_empty(0).requires_grad_()

    def is_gradient_wanted(self, node: Any) -> bool:
        """With grad mode on, the pass is part of a loss (a derivative of the net), not its end."""
        return not torch.is_grad_enabled()


def product(x: Tensor, matrix: Matrix, transposed: bool = False) -> Tensor:
    """Map rows of inputs to rows of outputs, or back if ``transposed``, in the dtype of ``x``.

    The backward pass gives the gradient of ``x`` and hands the matrix's two factors to
    ``matrix.gradient``, so that no tensor of the matrix's size is ever made.
    """
    if not torch.is_grad_enabled():
        return matrix.multiply(x, transposed)
    anchor = matrix.anchor(x)
    result: Tensor = _Product.apply(x, anchor, matrix, transposed)  # type: ignore[no-untyped-call]
    return result


def _multiply(x: Tensor, matrix: Matrix, transposed: bool) -> Tensor:
    """Goes by tiles wherever the matrix lives, so that its place never changes a bit."""
    values = matrix.values
    spans = tiles(values.shape, matrix.tile_elements)

    def tile(rows: slice) -> Tensor:
        return values.read(rows, x.device).to(x.dtype)

    if len(spans) == 1:
        return devices.matmul(x, tile(spans[0]) if transposed else tile(spans[0]).T)
    if transposed:  # The sum over tiles is taken in full precision.
        total = x.new_zeros((len(x), values.shape[1]), dtype=values.dtype)
        for rows in spans:
            devices.add_matmul(total, x[:, rows], tile(rows))
        return total.to(x.dtype)
    result = x.new_empty(len(x), values.shape[0])
    for rows in spans:
        weights = tile(rows).T
        x = devices.laid_out_for(x, weights)
        result[:, rows] = devices.matmul(x, weights)
        del weights  # Before the next tile is fetched.
    return result


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, anchor: Tensor | None, matrix: Matrix, transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.matrix, ctx.transposed = matrix, transposed
        return matrix.multiply(x, transposed)

    @staticmethod
    def backward(ctx: Any, deltas: Tensor) -> tuple[Tensor | None, None, None, None]:
        gradient = ctx.matrix.gradient
        if gradient is not None and ctx.matrix.is_gradient_wanted(ctx):
            x = ctx.saved_tensors[0].detach()
            gradient.add(*((x, deltas) if ctx.transposed else (deltas, x)))
        if not ctx.needs_input_grad[0]:
            return None, None, None, None
        return product(deltas, ctx.matrix, not ctx.transposed), None, None, None
