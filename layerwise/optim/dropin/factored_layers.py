"""The autograd nodes that put factors into the ``.grad`` of a linear layer or an embedding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...backend import torch_internals
from ...backend.native.cpu import CpuProducts
from ...network.modules.linear import (
    Route,
    can_factor,
    factored_linear,
    is_plain_input,
    is_traced,
    product_dtype,
)
from ...storage.product import FixedMatrix, Matrix
from ...storage.store import Place, Store
from .grad_tensor import FactoredGrad
from .growing import GrowingGradient, Growth, table_gradient
from .state import store_over
from .streamed import StreamedTensor

_FEWEST_WIDENED_ROWS = 4  # For fewer, widening a weight takes longer than torch's slow product.

ProductsFor = Callable[[Tensor], CpuProducts | None]
"""Returns the native kernels that multiply a few rows by a weight, if there are any for it."""


def _deliver(
    node: Any,
    weight: Tensor,
    growth: Growth,
    add: Callable[[GrowingGradient], None],
    dense: Callable[[], Tensor],
) -> Tensor | None:
    """Deliver a weight's gradient during the backward pass of ``node``.

    Usually this calls ``add`` on the factored ``.grad``, and returns nothing to autograd. For a
    hook, ``autograd.grad`` or a second derivative, it returns the ``dense`` gradient instead.
    """
    accumulates = torch_internals.will_accumulate(node.next_functions[1][0])
    if accumulates is False or not weight.requires_grad:
        return None
    needs_dense = not can_factor(weight) or torch_internals.accumulation_hooks(weight)
    if accumulates is None or needs_dense or torch.is_grad_enabled():
        return dense()
    if weight.grad is None:
        weight.grad = FactoredGrad.over(GrowingGradient(weight, growth))
    if not isinstance(weight.grad, FactoredGrad):
        return dense()
    add(weight.grad.gradient)
    return None


class _Weight(Matrix):
    """A caller's weight as a ``Matrix``.

    The weight is an input of the autograd node, because hooks and DDP have to see it there.
    """

    def __init__(self, weight: Tensor, growth: Growth, products: CpuProducts | None) -> None:
        self._weight, self._growth = weight, growth
        is_streamed = isinstance(weight, StreamedTensor)
        values = store_over(weight) if is_streamed else Store(weight.detach(), Place(weight.device))
        super().__init__(values, growth.tile_elements, products=products)

    def anchor(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._weight

    @torch_internals.never_compiled  # A compiled function may call backward().
    def multiply(self, x: Tensor, transposed: bool, bias: Tensor | None = None) -> Tensor:
        return super().multiply(x, transposed, bias)

    @torch_internals.never_compiled
    def record(self, node: Any, deltas: Tensor, x: Tensor) -> Tensor | None:
        left, right = (x, deltas) if node.transposed else (deltas, x)
        # A second derivative multiplies the other way round. Its factors are not this layer's
        # inputs, so they cannot be whitened.
        if self._growth.stays_factored and node.transposed != self._growth.is_transposed:
            return left.T @ right
        return _deliver(
            node, self._weight, self._growth, lambda to: to.add(left, right), lambda: left.T @ right
        )


class _Lookup(torch.autograd.Function):
    """The autograd node of an embedding."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, growth: Growth) -> Any:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding, ctx.growth = weight, padding, growth
        return functional.embedding(ids, weight)

    @staticmethod
    @torch_internals.never_compiled
    def backward(ctx: Any, deltas: Tensor) -> tuple[Tensor | None, ...]:
        ids, deltas = ctx.saved_tensors[0].flatten(), deltas.reshape(-1, deltas.shape[-1])
        if ctx.padding is not None:
            deltas = deltas.masked_fill((ids == ctx.padding % len(ctx.weight))[:, None], 0)
        gradient = _deliver(
            ctx,
            ctx.weight,
            ctx.growth,
            lambda to: to.add_rows(ids, deltas),
            lambda: table_gradient(ids, deltas, 0, len(ctx.weight)),
        )
        return None, gradient, None, None


def linear_route(
    weight: Tensor, is_transposed: bool, growth: Growth, products_for: ProductsFor
) -> Route:
    """Return the route by which a linear layer's factors reach ``weight.grad``.

    A fixed layer comes this way only if our product is faster than torch's.
    """

    def multiply(x: Tensor, bias: Tensor | None) -> Tensor | None:
        if not (dtype := product_dtype(x, weight, is_transposed)):
            return None
        matrix: Matrix
        if torch.is_grad_enabled() and weight.requires_grad:
            if not can_factor(weight):
                return None
            matrix = _Weight(weight, growth, products_for(weight))
        elif is_traced() or x.numel() < _FEWEST_WIDENED_ROWS * x.shape[-1]:
            return None
        else:
            matrix = FixedMatrix(Store(weight.detach(), Place(weight.device)), growth.tile_elements)
        return factored_linear(x, matrix, is_transposed, bias, dtype)

    return Route(weight, is_transposed, multiply)


class EmbeddingMode(TorchFunctionMode):
    """A torch function mode that sends the plain lookups in ``weight`` through ``_Lookup``."""

    def __init__(self, weight: Tensor, growth: Growth) -> None:
        super().__init__()
        self._weight, self._growth = weight, growth

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.embedding and args[1] is self._weight:
            has_special_gradient = kwargs["sparse"] or kwargs["scale_grad_by_freq"]
            is_plain = kwargs["max_norm"] is None and not has_special_gradient
            if is_plain and can_factor(self._weight) and is_plain_input(args[0], self._weight):
                return _Lookup.apply(*args, kwargs["padding_idx"], self._growth)  # type: ignore[no-untyped-call]
        return func(*args, **kwargs or {})
