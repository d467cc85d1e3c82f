"""Runs torch's operators for their shapes: large results get no values, and so take no memory."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...backend.torch_internals import DispatchMode, schema_of, tree_map_only
from ...storage.store import dtype_name
from ...system import host
from .outlines import ZEROS, outline, tensors_in

_aten = torch.ops.aten
MAX_COMPUTED_ELEMENTS = 2**20
MAPPED_FROM_ELEMENTS = 2**14


class ShapeOnlyMode(DispatchMode):
    """A base for dispatch modes that compute only small results."""

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run ``op``. The results of large operands get only their shapes, and untouched memory."""
        if op is _aten.embedding_dense_backward.default:
            return untouched_zeros((args[2], args[0].shape[-1]), args[0].dtype)
        sizes = [tensor.numel() for tensor in tensors_in(args)]
        if op in ZEROS:
            sizes = [math.prod(args[-1])]
        if op.is_view or max(sizes, default=0) <= MAX_COMPUTED_ELEMENTS:
            return op(*args, **kwargs)
        if schema_of(op).is_mutable:
            return kwargs.get("out", args[0])
        try:
            return uncomputed(op, args, kwargs)
        except NotImplementedError:  # The result's shape depends on the values.
            return op(*args, **kwargs)


def uncomputed(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return stand-ins for the results of ``op``."""
    return tree_map_only(Tensor, _unfilled, outline(op, args, kwargs))


def _unfilled(like: Tensor) -> Tensor:
    """Return zeros that are laid out as ``like`` is. A small result that has values keeps them."""
    if like.numel() <= MAX_COMPUTED_ELEMENTS and not like.is_meta:
        return like
    if like.numel() < MAPPED_FROM_ELEMENTS:
        empty = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
        return empty.zero_()
    # This maps fresh pages, because malloc may return pages that are resident and hold old values.
    memory = host.map_memory(like.untyped_storage().nbytes())
    return torch.frombuffer(memory, dtype=like.dtype).as_strided(like.shape, like.stride())


def untouched_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return zeros that take no memory, as the system gives pages only when they are written to."""
    return torch.from_numpy(np.zeros(shape, dtype_name(dtype)))
