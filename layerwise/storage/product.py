"""The tiled matrix product, which is the only way in which a dense layer uses its matrix."""

from typing import Any

import torch
from torch import Tensor

from ..backend.matmul import add_matmul, matmul, with_fixed_left
from ..backend.native.cpu import CpuProducts
from ..backend.torch_internals import fast_apply
from .gradient import MatrixGradient
from .store import Readable, cast
from .tiles import ALL_ROWS, elements_per_tile, tiles
from .widened import working_dtype


class Matrix:
    """An (outputs, inputs) matrix, with the ``gradient`` that backward passes add to.

    ``products`` are native kernels. They are used where they are faster.
    """

    keeps_inputs = True

    def __init__(
        self,
        values: Readable,
        tile_elements: int,
        gradient: MatrixGradient | None = None,
        products: CpuProducts | None = None,
    ) -> None:
        self.values, self.gradient, self.products = values, gradient, products
        self._tiles = tiles(values.shape, tile_elements)

    def multiply(self, x: Tensor, transposed: bool, bias: Tensor | None = None) -> Tensor:
        """Return ``x @ matrix.T + bias``, or ``x @ matrix + bias`` if ``transposed``.

        It takes the same steps wherever the matrix lives, so that its location never changes a bit.
        """
        if self.products and self.products.leaves_to_amx(x, self.values.shape):
            result = self.multiply(x.bfloat16(), transposed).to(x.dtype)
            return result if bias is None else result.add_(bias)
        if self.products and self.products.suits(x, self.values.shape):
            return self.products.multiply(x, self.values.read(ALL_ROWS, x.device), transposed, bias)
        if len(self._tiles) == 1:
            weights = self._tile(ALL_ROWS, x)
            return matmul(x, weights if transposed else weights.T, bias)
        result = self._backward_by_tiles(x) if transposed else self._forward_by_tiles(x)
        return result if bias is None else result.add_(bias)

    def anchor(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        """Return a dummy input that requires a gradient, unless ``x`` or ``bias`` does.

        Autograd skips a node if none of its inputs needs a gradient, as is usual in a first layer.
        """
        is_reached = x.requires_grad or (bias is not None and bias.requires_grad)
        return None if is_reached or self.gradient is None else x.new_empty(0).requires_grad_()

    def record(self, node: Any, deltas: Tensor, x: Tensor) -> Tensor | None:
        """Add the factors of a backward pass to the gradient, and return the anchor's, if any.

        With grad mode on, nothing is added. That backward pass belongs to a loss that contains a
        derivative of the net, and does not compute the weights' gradient.
        """
        if self.gradient is not None and not torch.is_grad_enabled():
            (self.gradient.add_transposed if node.transposed else self.gradient.add)(deltas, x)
        return None

    def _tile(self, rows: slice, like: Tensor) -> Tensor:
        return cast(self.values.read(rows, like.device), like.dtype)

    def _forward_by_tiles(self, x: Tensor) -> Tensor:
        result, x_times = x.new_empty(len(x), self.values.shape[0]), None
        for rows in self._tiles:
            weights = self._tile(rows, x).T
            x_times = x_times or with_fixed_left(x, weights)
            result[:, rows] = x_times(weights)
            del weights  # Free it before the next tile is fetched.
        return result

    def _backward_by_tiles(self, x: Tensor) -> Tensor:
        """Return ``x @ matrix``. The sum over tiles is taken in full precision."""
        total = x.new_empty((len(x), self.values.shape[1]), dtype=working_dtype(self.values.dtype))
        for rows in self._tiles:
            add_matmul(total, x[:, rows], self._tile(rows, x), is_first=not rows.start)
        return total.to(x.dtype)


class FixedMatrix(Matrix):
    """A matrix that gets no gradient, so that its products need not keep their inputs."""

    keeps_inputs = False


def product_bytes(
    shape: tuple[int, ...],
    rows: int,
    tile_elements: int,
    itemsizes: tuple[int, int],
    *,
    transposed: bool,
    is_fetched: bool,
) -> int:
    """Return the peak memory of ``Matrix.multiply`` for so many rows, its result included.

    ``itemsizes`` are those of the matrix and of ``x``. A fetched matrix lives off the device.
    """
    (outputs, inputs), (full, half) = shape, itemsizes
    tile, is_cast = elements_per_tile(shape, tile_elements), half != full
    fetching = (tile * full if is_fetched else 0) + (tile * half if is_cast else 0)
    copy = tile * half if is_cast or is_fetched else 0
    result = rows * (inputs if transposed else outputs) * half
    if tile == inputs * outputs:
        return max(fetching, copy + result)
    if transposed:
        return rows * inputs * full + max(fetching, copy + (result if is_cast else 0))
    return result + max(fetching, copy + rows * tile // inputs * half)


def product(
    x: Tensor, matrix: Matrix, transposed: bool = False, bias: Tensor | None = None
) -> Tensor:
    """Map rows of inputs to rows of outputs, or back if ``transposed``, in the dtype of ``x``.

    The backward pass gives the gradients of ``x`` and ``bias``, and hands the matrix's two factors
    to ``matrix.gradient``, so that no tensor of the matrix's size is ever made.
    """
    if not torch.is_grad_enabled():
        return matrix.multiply(x, transposed, bias)
    return _apply_product(x, matrix.anchor(x, bias), bias, matrix, transposed)


class _Product(torch.autograd.Function):
    """The autograd node of ``product``."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        anchor: Tensor | None,
        bias: Tensor | None,
        matrix: Matrix,
        transposed: bool,
    ) -> Tensor:
        # If the anchor is the weight itself, saving it makes autograd raise if the weight changes
        # before the backward pass.
        kept = x if matrix.keeps_inputs else None
        ctx.save_for_backward(kept, anchor if ctx.needs_input_grad[0] else None)
        ctx.matrix, ctx.transposed = matrix, transposed
        return matrix.multiply(x, transposed, bias)

    @staticmethod
    def backward(ctx: Any, deltas: Tensor) -> tuple[Tensor | None, ...]:
        matrix, (needs_x, _, needs_bias, _, _) = ctx.matrix, ctx.needs_input_grad
        anchor_gradient = matrix.record(ctx, deltas, ctx.saved_tensors[0])
        x_gradient = product(deltas, matrix, not ctx.transposed) if needs_x else None
        return x_gradient, anchor_gradient, deltas.sum(0) if needs_bias else None, None, None


_apply_product = fast_apply(_Product)
