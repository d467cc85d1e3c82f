"""Sends a caller's ``nn.Linear`` through ``product``, for module layers and ``Optimizer`` alike."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...backend import modes
from ...backend.torch_internals import (
    are_functorch_transforms_active,
    backward_hooks,
    parameter_table,
)
from ...storage.product import Matrix, product
from .outlines import tensors_in


def linear_weight(module: nn.Module) -> Tensor | None:
    """Return the weight of a plain ``nn.Linear``. A subclass may use its weight in other ways."""
    return parameter_table(module).get("weight") if type(module) is nn.Linear else None


def can_factor(weight: Tensor) -> bool:
    """Return whether the weight can do without a ``.grad``, which hooks and ``torch.func`` need."""
    is_traced = torch.jit.is_tracing() or are_functorch_transforms_active()  # type: ignore[attr-defined, no-untyped-call]
    return weight.requires_grad and not (backward_hooks(weight) or is_traced)


def factored_linear(
    x: Tensor, matrix: Matrix, bias: Tensor | None, dtype: torch.dtype, result: torch.dtype
) -> Tensor:
    """Compute ``functional.linear`` in ``dtype``, despite autocast, and cast to ``result``."""
    with modes.uncast(x.device):
        total = product(torch.atleast_2d(x).flatten(end_dim=-2).to(dtype), matrix).to(result)
        total = total if bias is None else total.add_(bias)
    return total.view(*x.shape[:-1], total.shape[-1])


class LinearMode(TorchFunctionMode):
    """A torch function mode that hands ``linear`` on one of the ``weights`` to ``multiply``, and
    reports any other use of them."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        multiply: Callable[[str, Tensor, Tensor | None], Tensor],
        on_other_use: Callable[[str], None],
    ) -> None:
        super().__init__()
        self._names = {id(weight): name for name, weight in weights.items()}
        self._multiply, self._on_other_use = multiply, on_other_use

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names, kwargs = self._names, kwargs or {}
        if func is functional.linear and len(args) == 3 and id(args[1]) in names:
            result, args = self._multiply(names[id(args[1])], args[0], args[2]), args[::2]
        else:
            result = func(*args, **kwargs)
        for tensor in tensors_in((*args, *kwargs.values())):
            if id(tensor) in names and next(tensors_in([result]), None) is not None:
                self._on_other_use(names[id(tensor)])  # Not if it only asked for its shape.
        return result
