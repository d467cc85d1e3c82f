"""The passes of ``nn.Linear``, ``Conv1D`` and ``nn.Embedding``, with factored gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...backend import modes, torch_internals
from ...backend.native.cpu import ThinProducts
from ...network.modules.linear import can_factor
from ...storage.product import Matrix, product
from ...storage.store import Place, Store
from .grad_tensor import FactoredGrad
from .growing import GrowingGradient, Growth, table_gradient

Thin = Callable[[Tensor], ThinProducts | None]
"""Gives the thin products that serve a weight, if any do."""


def _deliver(
    node: Any,
    weight: Tensor,
    growth: Growth,
    add: Callable[[GrowingGradient], None],
    dense: Callable[[], Tensor],
) -> Tensor | None:
    """In the backward pass of ``node``, ``add`` to the weight's ``.grad``. Where autograd itself
    needs the gradient, return the ``dense`` one instead."""
    accumulates = torch_internals.will_accumulate(node.next_functions[1][0])
    if accumulates is False or not weight.requires_grad:
        return None
    is_seen = not can_factor(weight) or torch_internals.accumulation_hooks(weight)
    if accumulates is None or is_seen or torch.is_grad_enabled():
        return dense()
    if weight.grad is None:
        weight.grad = FactoredGrad.over(GrowingGradient(weight, growth))
    if not isinstance(weight.grad, FactoredGrad):
        return dense()
    add(weight.grad.gradient)
    return None


class _Weight(Matrix):
    """A caller's weight as a ``Matrix``. Autograd sees it as an input, as hooks and DDP need."""

    def __init__(self, weight: Tensor, growth: Growth, thin: Thin) -> None:
        self._weight, self._growth = weight, growth
        values = Store(weight.detach(), Place(weight.device))
        super().__init__(values, growth.tile_elements, thin=thin(weight))

    def anchor(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._weight

    @torch_internals.never_compiled  # A compiled function may call backward().
    def multiply(self, x: Tensor, transposed: bool, bias: Tensor | None = None) -> Tensor:
        return super().multiply(x, transposed, bias)

    @torch_internals.never_compiled
    def record(self, node: Any, deltas: Tensor, x: Tensor) -> Tensor | None:
        left, right = (x, deltas) if node.transposed else (deltas, x)
        # A second derivative's rows have no inputs of this layer, by which to whiten them.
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


def _is_served(layer: Any, weight: Tensor, x: Tensor) -> bool:
    """Return whether this call can have a factored gradient. If not, the layer's own code runs,
    which also has the better words for a misfit."""
    is_ours = layer.weight is weight and torch.is_grad_enabled() and can_factor(weight)
    is_usual = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested
    is_usual = is_usual and x.numel() > 0 and x.device == weight.device and weight.numel() > 0
    return is_ours and is_usual and not torch_internals.is_forward_mode_active()


def linear(layer: Any, weight: Tensor, growth: Growth, thin: Thin, x: Tensor) -> Tensor:
    """The forward pass of ``nn.Linear``, or of ``Conv1D``, whose weight is transposed."""
    is_transposed = not isinstance(layer, nn.Linear)
    if _is_served(layer, weight, x) and x.shape[-1:] == (weight.shape[not is_transposed],):
        half = modes.autocast_dtype(x.device)
        half = half if all(t.is_floating_point() and t.itemsize < 8 for t in (x, weight)) else None
        if half or x.dtype == weight.dtype:
            dtype, matrix = half or x.dtype, _Weight(weight, growth, thin)
            bias = None if layer.bias is None else layer.bias.to(dtype)
            with modes.uncast(x.device):
                y = product(x.reshape(-1, x.shape[-1]).to(dtype), matrix, is_transposed, bias)
            return y.view(*x.shape[:-1], y.shape[-1])
    result: Tensor = type(layer).forward(layer, x)
    return result


def embedding(layer: Any, weight: Tensor, growth: Growth, thin: Thin, ids: Tensor) -> Tensor:
    """The forward pass of ``nn.Embedding``."""
    is_plain = layer.max_norm is None and not (layer.sparse or layer.scale_grad_by_freq)
    if not (is_plain and _is_served(layer, weight, ids)):
        return nn.Embedding.forward(layer, ids)
    result: Tensor = _Lookup.apply(ids, weight, layer.padding_idx, growth)  # type: ignore[no-untyped-call]
    return result
