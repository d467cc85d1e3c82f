"""The ``.grad`` of a matrix under ``Optimizer``: a tensor over a factored gradient."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ...backend.torch_internals import (
    FOREACH_OPERATORS,
    UNSCALE_OPERATOR,
    WrapperTensor,
    as_plain_tensors,
    foreach_norm,
    is_torch_clipping,
    never_compiled,
    tree_map_only,
)
from ...storage.tiles import rows_of
from .growing import GrowingGradient

_aten = torch.ops.aten
_PREDICATES = {
    getattr(owner, name) for owner in (torch, Tensor) for name in ("isfinite", "isinf", "isnan")
}
# These methods reach a tensor's memory directly, so __torch_dispatch__ never sees them.
_NEED_MEMORY = {
    getattr(Tensor, name)
    for name in (
        *("numpy", "tolist", "data_ptr", "storage", "untyped_storage", "share_memory_", "apply_"),
        *("__array__", "__dlpack__", "__reduce_ex__", "__deepcopy__"),
        *("const_data_ptr", "is_shared", "map_", "map2_"),
    )
    if hasattr(Tensor, name)
}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class FactoredGrad(WrapperTensor):
    """A ``.grad`` that holds the factors of its values.

    Norms, scaling, zeroing and the checks for infinity keep the factors. Any other operation first
    makes the gradient dense, and then has its usual effect.
    """

    gradient: GrowingGradient

    @classmethod
    def over(cls, gradient: GrowingGradient) -> "FactoredGrad":
        with torch.inference_mode(False):
            grad: FactoredGrad = cls(gradient.shape, gradient.dtype, gradient.device)
        grad.gradient = gradient
        return grad

    def take_memory(self) -> None:
        with as_plain_tensors():
            _SET_DATA(self, self.gradient.whole())

    def __repr__(self) -> str:  # type: ignore[override]
        own = self.gradient
        values = own.whole() if own.is_whole else torch.cat(_by_tile(own, Tensor.clone))
        return f"FactoredGrad({values!r})"

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with as_plain_tensors():
            if func in _PREDICATES and args:
                return _elementwise(args[0].gradient, func)
            if func in _NEED_MEMORY:
                args = _made_dense(args)
            if func == _SET_DATA:
                return _set_data(*args)
            return func(*args, **kwargs or {})

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, packet = kwargs or {}, func.overloadpacket
        if func is UNSCALE_OPERATOR:
            return _unscale(*args)
        if packet in FOREACH_OPERATORS:
            return _for_each(FOREACH_OPERATORS[packet], *args, **kwargs)
        if packet in (_aten.detach, _aten.alias):
            return cls.over(args[0].gradient)
        first, own = args[0] if args else None, _FACTORED_OPERATORS.get(packet)
        if own and isinstance(first, cls) and "out" not in kwargs and _is_lean(first.gradient):
            result = own(first.gradient, *args[1:], **kwargs)
            if result is not NotImplemented:
                return first if result is None else result
        if torch.Tag.inplace_view in func.tags and isinstance(first, cls):
            # Such as t_(). It changes how this tensor sees the memory, but not how its aliases do.
            view = first.gradient.whole().detach()
            func(view, *_made_dense(args[1:]), **kwargs)
            with as_plain_tensors():
                _set_data(first, view)
            return first
        return func(*_made_dense(args), **_made_dense(kwargs))


def _is_lean(gradient: GrowingGradient) -> bool:
    """Return whether the gradient is factored or offloaded, and not only a tensor on the device."""
    return not gradient.is_whole or gradient.check_factors()


def _made_dense(tree: Any) -> Any:
    return tree_map_only(FactoredGrad, lambda grad: grad.gradient.whole(), tree)


def _by_tile(gradient: GrowingGradient, function: Callable[[Tensor], Tensor]) -> list[Tensor]:
    return [function(gradient.tile(rows)) for rows in gradient.tiles]


def _elementwise(gradient: GrowingGradient, predicate: Callable[[Tensor], Tensor]) -> Tensor:
    if gradient.is_whole:
        return predicate(gradient.whole())
    result = torch.empty(gradient.shape, dtype=torch.bool, device=gradient.device)
    for rows in gradient.tiles:
        rows_of(result, rows).copy_(predicate(gradient.tile(rows).to(gradient.dtype)))
    return result


def _set_data(grad: FactoredGrad, values: Tensor) -> None:
    if getattr(values, "gradient", None) is not grad.gradient:
        _SET_DATA(grad, whole := _made_dense(values).detach())
        grad.gradient = GrowingGradient(whole, grad.gradient.growth)
        grad.gradient.become(whole)


def _for_each(operator: Any, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    is_paired = bool(args) and isinstance(args[0], list)
    each = [(other,) for other in args[0]] if is_paired else [args] * len(tensors)
    if operator is _aten.linalg_vector_norm:
        return [operator(tensor, *args[:1], **kwargs) for tensor in tensors]
    for tensor, own in zip(tensors, each, strict=True):
        operator(tensor, *own)
    return None


def _unscale(grads: list[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    """Check and unscale for ``GradScaler``. Factors are checked by a bound on their product."""
    if plain := [grad for grad in grads if not isinstance(grad, FactoredGrad)]:
        UNSCALE_OPERATOR(plain, found_inf, inverse)
    for gradient in (grad.gradient for grad in grads if isinstance(grad, FactoredGrad)):
        gradient.check_factors()
        bound = torch.stack(foreach_norm(list(gradient.bounds()))).sum()
        found_inf.masked_fill_(~bound.square().isfinite(), 1)
        gradient.scale(inverse)


def _norm(
    gradient: GrowingGradient,
    ord: float = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Any:
    if keepdim or not ord or (dim and {axis % 2 for axis in dim} != {0, 1}):
        return NotImplemented
    # The norms of the rows are taken first, because one long norm loses digits.
    rows = _by_tile(gradient, lambda tile: torch.linalg.vector_norm(tile, ord, 1))
    return torch.linalg.vector_norm(torch.cat(rows), ord).to(dtype or gradient.dtype)


def _is_number(value: object) -> bool:
    is_one = type(value) is Tensor and value.numel() == 1 and value.ndim <= 2
    return isinstance(value, Real) or (is_one and not value.is_complex())  # type: ignore[attr-defined]


def _multiply(gradient: GrowingGradient, factor: Any) -> Any:
    if not _is_number(factor):
        return NotImplemented
    # The whitened rule lets clipping shorten its step. Any other factor acts as one on the loss.
    if gradient.growth.stays_factored and is_torch_clipping():
        gradient.clipped_by = gradient.clipped_by * factor
    return gradient.scale(factor)


def _divide(gradient: GrowingGradient, divisor: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode or not _is_number(divisor) or (isinstance(divisor, Real) and not divisor):
        return NotImplemented
    return _multiply(gradient, 1 / divisor)


def _add(gradient: GrowingGradient, other: Any, alpha: float = 1) -> Any:
    """Add a dense tensor, and keep an offloaded gradient offloaded.

    Autograd calls this when a weight is also used outside its layers.
    """
    is_like = type(other) is Tensor and other.shape == gradient.shape and not other.is_sparse
    return gradient.add_dense(other, alpha) if is_like else NotImplemented


# The operators that need no dense tensor. Each returns NotImplemented for arguments that do.
_FACTORED_OPERATORS: dict[Any, Callable[..., Any]] = {
    _aten.linalg_vector_norm: _norm,
    _aten.mul_: _multiply,
    _aten.div_: _divide,
    _aten.neg_: lambda gradient: gradient.scale(-1),
    _aten.zero_: GrowingGradient.clear,
    _aten.add_: _add,
}
