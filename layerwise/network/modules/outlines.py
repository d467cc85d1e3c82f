"""Finds the shapes, layouts and dtypes of an operator's results, without computing them.

The meta device can do so for every operator, but its first use imports torch's compiler, which
takes seconds and more memory than many a budget. So it is the last resort.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...backend.torch_internals import schema_of, tree_map_only

_aten = torch.ops.aten
ZEROS = _aten.zeros.default, _aten.new_zeros.default
# Only from this size on do the operands cost much more than importing the compiler does.
_META_FROM_ELEMENTS = 2**24
# Like pointwise operators, these take no sizes as arguments, and each axis of a result has the
# length of some axis of an operand.
_KEEPS_AXES = (
    *("sum", "mean", "amax", "amin", "max", "min", "argmax", "any", "all", "var", "std"),
    *("linalg_vector_norm", "logsumexp", "softmax", "log_softmax", "safe_softmax", "cumsum"),
    *("softmax_backward_data", "log_softmax_backward_data", "mm", "bmm", "addmm", "baddbmm"),
    *("to_copy", "zeros_like", "ones_like", "empty_like", "full_like"),
    *("mse_loss", "mse_loss_backward", "softplus_backward"),
    "scaled_dot_product_flash_attention_for_cpu",
    "scaled_dot_product_flash_attention_for_cpu_backward",
)


def keeps_axes(op: Any) -> bool:
    """Return whether ``op`` makes new results whose axes are all among its operands'."""
    schema = schema_of(op)
    name = schema.name.partition("::")[2].lstrip("_")
    if schema.is_mutable or torch.Tag.data_dependent_output in op.tags:
        return False
    return torch.Tag.pointwise in op.tags or name in _KEEPS_AXES


def tensors_in(values: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested lists and tuples."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from tensors_in(value)


def outline(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the results of ``op`` as tensors whose values mean nothing.

    Raise ``NotImplementedError`` if their shapes depend on values.
    """
    if op is _aten.convolution.default:  # A batch of no rows costs nothing.
        shape = len(args[0]), *op(args[0][:0], *args[1:]).shape[1:]
        return _laid_out_as(args[0], shape)
    if op is _aten.convolution_backward.default:
        deltas, x, filters = args[:3]
        bias = torch.empty(deltas.shape[1], dtype=x.dtype, device="meta")
        results = _laid_out_as(x, x.shape), _laid_out_as(x, filters.shape), bias
        wanted = zip(results, args[-1], strict=True)
        return tuple(result if is_wanted else None for result, is_wanted in wanted)
    if op in ZEROS:
        dtype = op(*args[:-1], [0], **kwargs).dtype
        return torch.empty(args[-1], dtype=dtype, device="meta")
    if keeps_axes(op):
        return _from_miniature(op, args, kwargs)
    if all(x.numel() < _META_FROM_ELEMENTS for x in tensors_in(args)):
        return op(*args, **kwargs)
    given, named = tree_map_only(Tensor, _on_meta, (args, kwargs))
    return op(*given, **named | ({"device": "meta"} if "device" in kwargs else {}))


def _from_miniature(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run ``op`` with a short axis in place of each long one, and read the lengths back."""
    lengths = sorted({0, 1}.union(*(x.shape for x in tensors_in([args, [*kwargs.values()]]))))
    # Each short length divides the next, as the numbers of heads in grouped attention must.
    short = {length: 2**index // 2 for index, length in enumerate(lengths)}
    long = {size: length for length, size in short.items()}

    def shrunk(tensor: Tensor) -> Tensor:
        return _laid_out_as(tensor, [short[length] for length in tensor.shape], "cpu").fill_(1)

    def grown(tensor: Tensor) -> Tensor:
        return _laid_out_as(tensor, [long[size] for size in tensor.shape])

    given, named = tree_map_only(Tensor, shrunk, (args, kwargs))
    return tree_map_only(Tensor, grown, op(*given, **named))


def _laid_out_as(like: Tensor, shape: Sequence[int], device: str = "meta") -> Tensor:
    """Return a dense tensor of ``shape``, whose axes lie in memory in the order of ``like``'s."""
    order = list(range(like.ndim))
    if 0 not in like.stride():
        order.sort(key=lambda axis: (-like.stride()[axis], like.shape[axis] == 1))
    strides, step = [0] * like.ndim, 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(1, shape[axis])
    return torch.empty_strided(shape, strides, dtype=like.dtype, device=device)


def _on_meta(like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
