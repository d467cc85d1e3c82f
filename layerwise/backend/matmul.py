"""Matrix products, each by the fastest route that the hardware has for its shapes.

Routes are chosen by shape and hardware, never by timing, so that runs are reproducible.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .torch_internals import HAS_ONEDNN, onednn_linear, onednn_pack, onednn_supports

_ONEDNN_FROM_MULTIPLICATIONS = 2**25
_THIN = 64
_CPU_CAPABILITY = torch.backends.cpu.get_cpu_capability()
_cpu_multiplies = functools.cache(onednn_supports)

Multiplier = Callable[[Tensor], Tensor]


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return ``left @ right + bias``, in the dtype of ``left``."""
    if _is_plain(left, right):
        return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)
    if left.itemsize == 2:
        result = matmul(left.float(), right.float()).to(left.dtype)
    elif _prefers_flipped(left, right):
        flipped = onednn_linear(right.T, left.T.contiguous().T)
        result = flipped.T.clone(memory_format=torch.contiguous_format)
    else:
        result = onednn_linear(left, right.T)
    return result if bias is None else result.add_(bias)


def add_matmul(total: Tensor, left: Tensor, right: Tensor, is_first: bool = False) -> None:
    """Add ``left @ right`` to ``total``. With ``is_first``, overwrite ``total`` instead."""
    if total.dtype == left.dtype and _is_plain(left, right):
        total.addmm_(left, right, beta=0 if is_first else 1)
    elif is_first:
        total.copy_(matmul(left, right))
    else:
        total.add_(matmul(left, right))


def with_fixed_right(left: Tensor, right: Tensor) -> Multiplier:
    """Return a function that computes ``each @ right``, for many matrices like ``left``.

    It may hold a packed copy of ``right``, if that is thin.
    """
    if len(right) > _THIN or not _prefers_onednn(left, right):
        return lambda each: matmul(each, right)
    packed = onednn_pack(right.T, len(left))
    return lambda each: onednn_linear(each, packed)


def with_fixed_left(left: Tensor, right: Tensor) -> Multiplier:
    """Return a function that computes ``left @ each``, for many matrices like ``right``.

    Its results may have any memory layout.
    """
    if not _prefers_flipped(left, right):
        return lambda each: matmul(left, each)
    packed = onednn_pack(left, right.shape[1])
    return lambda each: onednn_linear(each.T, packed).T


def is_emulated(tensor: Tensor) -> bool:
    """Return whether its half precision has no instructions on this CPU.

    Torch's product is then tens of times slower than one that goes through float32.
    """
    return tensor.itemsize == 2 and tensor.is_cpu and not _cpu_multiplies(tensor.dtype)


def _is_plain(left: Tensor, right: Tensor) -> bool:
    """Return whether to use ``torch.mm`` on the operands as they are."""
    return not (is_emulated(left) if left.itemsize == 2 else _prefers_onednn(left, right))


def _prefers_onednn(left: Tensor, right: Tensor) -> bool:
    """Return whether oneDNN is faster than torch's own product.

    MKL does not use AVX-512 on AMD processors, and oneDNN does. With AVX2, oneDNN wins only the
    thin products of a small batch.
    """
    if left.numel() * right.shape[1] < _ONEDNN_FROM_MULTIPLICATIONS:
        return False
    if not (HAS_ONEDNN and left.is_cpu and left.dtype == torch.float32):
        return False
    if _CPU_CAPABILITY == "AVX2":
        return min(left.shape) <= _THIN
    return _CPU_CAPABILITY == "AVX512"


def _prefers_flipped(left: Tensor, right: Tensor) -> bool:
    """Return whether oneDNN is faster at the transposed product, ``right.T @ left.T``.

    oneDNN repacks its second operand, so it is cheaper to put the few rows there than the matrix.
    """
    return len(left) <= _THIN and _prefers_onednn(left, right) and right.T.is_contiguous()
