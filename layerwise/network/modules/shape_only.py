"""Runs torch's operators for their shapes: large results get no values, and so take no memory."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...storage.store import dtype_name
from ...torch_internals import DispatchMode, schema_of, tree_map_only

_aten = torch.ops.aten
MAX_COMPUTED_ELEMENTS = 2**20


class ShapeOnlyMode(DispatchMode):
    """A base for dispatch modes that compute only small results."""

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run ``op``. A large result gets its shape from the meta device, and untouched memory.

        Small ones are computed, as the first use of that device imports for seconds.
        """
        if op is _aten.embedding_dense_backward.default:
            return untouched_zeros((args[2], args[0].shape[-1]), args[0].dtype)
        sizes = [tensor.numel() for tensor in tensors_in(args)]
        if op in (_aten.zeros.default, _aten.new_zeros.default):
            sizes = [math.prod(args[-1])]
        if op.is_view or max(sizes, default=0) <= MAX_COMPUTED_ELEMENTS:
            return op(*args, **kwargs)
        if schema_of(op).is_mutable:
            return kwargs.get("out", args[0])
        given, named = tree_map_only(Tensor, partial(_unfilled, device="meta"), (args, kwargs))
        try:
            outline = op(*given, **named | ({"device": "meta"} if "device" in kwargs else {}))
        except NotImplementedError:  # The result's shape depends on the values.
            return op(*args, **kwargs)
        return tree_map_only(Tensor, partial(_unfilled, device="cpu"), outline)


def _unfilled(like: Tensor, device: str) -> Tensor:
    tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
    return tensor if like.numel() > MAX_COMPUTED_ELEMENTS else tensor.zero_()


def tensors_in(values: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested lists and tuples."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from tensors_in(value)


def untouched_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return zeros that take no memory, as the system gives pages only when they are written to."""
    return torch.from_numpy(np.zeros(shape, dtype_name(dtype)))
