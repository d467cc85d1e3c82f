"""Says which of a caller's layers are linear, and sends their products to ``storage.product``.

Models and ``Optimizer`` both run the layer's own code under a ``LinearMode``. They differ only in
the ``Route`` that they give it, which knows where the weight lives and where its gradient goes.
"""

import sys
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...backend import modes
from ...backend.torch_internals import (
    are_functorch_transforms_active,
    backward_hooks,
    is_forward_mode_active,
    parameter_table,
)
from ...storage.product import Matrix, product
from ...storage.store import cast
from .outlines import tensors_in


def linear_classes() -> dict[type, bool]:
    """Return each class of linear layer, and whether it holds its weight transposed.

    A transposed weight has the shape (inputs, outputs). Subclasses do not count, because they may
    use their weight in other ways.
    """
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)  # GPT-2's.
    return {nn.Linear: False, conv1d: True} if conv1d else {nn.Linear: False}


class LinearLayer(NamedTuple):
    """The parameters of a linear layer."""

    weight: Tensor
    bias: Tensor | None
    is_transposed: bool


def as_linear(module: nn.Module) -> LinearLayer | None:
    """Return the module's parameters if it is a linear layer, and otherwise ``None``."""
    is_transposed, weight = (
        linear_classes().get(type(module)),
        parameter_table(module).get("weight"),
    )
    if is_transposed is None or weight is None:
        return None
    return LinearLayer(weight, getattr(module, "bias", None), is_transposed)


def can_factor(weight: Tensor) -> bool:
    """Return whether the weight's gradient may stay in factors.

    Hooks on the weight, ``torch.jit.trace`` and ``torch.func`` all need a dense gradient.
    """
    return weight.requires_grad and not (backward_hooks(weight) or is_traced())


def is_traced() -> bool:
    return torch.jit.is_tracing() or are_functorch_transforms_active()  # type: ignore[attr-defined, no-untyped-call]


def linear_call(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any, bool] | None:
    """If this is a linear layer's call, return its input, weight, bias and transposition.

    nn.Linear calls linear(x, weight, bias), and Conv1D calls addmm(bias, x, weight).
    """
    if (func is not functional.linear and func is not torch.addmm) or len(args) != 3 or kwargs:
        return None
    x, weight, bias = (args[1], args[2], args[0]) if func is torch.addmm else args
    return x, weight, bias, func is torch.addmm


def is_plain_input(x: Any, weight: Tensor) -> bool:
    """Return whether we can run a layer on ``x``. If not, torch does, with its usual errors."""
    is_dense = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested
    fits = is_dense and x.numel() > 0 and x.device == weight.device and weight.numel() > 0
    return fits and not is_forward_mode_active()


def product_dtype(x: Any, weight: Tensor, is_transposed: bool) -> torch.dtype | None:
    """Return the dtype of a linear layer's product, or ``None`` to leave the call to torch."""
    if not (is_plain_input(x, weight) and x.shape[-1:] == (weight.shape[not is_transposed],)):
        return None
    half = modes.autocast_dtype(x.device)
    if half and all(each.is_floating_point() and each.itemsize < 8 for each in (x, weight)):
        return half
    return weight.dtype if x.dtype == weight.dtype else None


def factored_linear(
    x: Tensor,
    matrix: Matrix,
    is_transposed: bool,
    bias: Tensor | None,
    dtype: torch.dtype,
    sum_dtype: torch.dtype | None = None,
) -> Tensor:
    """Compute a linear layer's output in ``dtype``, whatever autocast is set to.

    Given a ``sum_dtype``, the product is cast to that before the bias is added.
    """
    with modes.uncast(x.device):
        rows = cast(x if x.ndim == 2 else torch.atleast_2d(x).flatten(end_dim=-2), dtype)
        if sum_dtype is None:
            y = product(rows, matrix, is_transposed, None if bias is None else cast(bias, dtype))
        else:
            y = cast(product(rows, matrix, is_transposed), sum_dtype)
            y = y if bias is None else y.add_(bias)
    return y.view(*x.shape[:-1], y.shape[-1])


class Route(NamedTuple):
    """What a ``LinearMode`` does with one weight.

    ``multiply`` takes the layer's input and bias, and returns the layer's output, or ``None`` to
    leave this call to torch. ``on_other_use`` is called if the weight is used in any other way.
    """

    weight: Tensor
    is_transposed: bool
    multiply: Callable[[Tensor, Tensor | None], Tensor | None]
    on_other_use: Callable[[], None] | None = None


class LinearMode(TorchFunctionMode):
    """A torch function mode that hands the product of each linear layer to its weight's route."""

    def __init__(self, routes: Collection[Route]) -> None:
        super().__init__()
        self._routes = {(id(route.weight), route.is_transposed): route for route in routes}
        self._watchers = {id(x.weight): x.on_other_use for x in routes if x.on_other_use}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kwargs = None, kwargs or {}
        if call := linear_call(func, args, kwargs):
            x, weight, bias, is_transposed = call
            if route := self._routes.get((id(weight), is_transposed)):
                result, others = route.multiply(x, bias), (x, bias)
        if result is None:
            result, others = func(*args, **kwargs), (*args, *kwargs.values())
        if self._watchers:
            self._report_other_uses(others, result)
        return result

    def _report_other_uses(self, operands: tuple[Any, ...], result: Any) -> None:
        for tensor in tensors_in(operands):
            # A call that returns no tensor has only asked for the shape, the dtype or the like.
            if id(tensor) in self._watchers and next(tensors_in([result]), None) is not None:
                self._watchers[id(tensor)]()
