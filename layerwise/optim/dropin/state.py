"""The tensors in ``Optimizer.state``: their layout, where they live, and stores over them."""

from typing import Any

import torch
from torch import Tensor

from ...options.groups import Memory
from ...storage import scratch, widened
from ...storage.store import Place, Store
from ...storage.tiles import ALL_ROWS
from .. import whitening
from .streamed import StreamedTensor


def slot_layout(param: Tensor, slot: str) -> tuple[tuple[int, ...], torch.dtype]:
    """Return the shape and dtype of one slot of a parameter's state."""
    dtype = widened.SLOT_DTYPE if slot == widened.SLOT else widened.working_dtype(param.dtype)
    shape = whitening.SLOT_SHAPE if slot == whitening.SLOT else tuple(param.shape)
    return shape, dtype


def offload_place(options: Memory, device: torch.device) -> Place:
    """Return where the state and the dense gradients of a parameter on ``device`` belong."""
    return Place.named(options.offload, device, options.scratch_dir)


def slot_store(param: Tensor, state: dict[str, Any], place: Place, slot: str) -> Store:
    """Return a store over one slot of a parameter's ``state``, which belongs at ``place``.

    A missing slot is made here. If the parameter has been moved or cast, the slot follows it.
    """
    old, (shape, dtype) = state.get(slot), slot_layout(param, slot)
    if old is None or (old.device, old.dtype) != (place.device, dtype) or not old.is_contiguous():
        state[slot] = place.zeros(shape, dtype)
        if old is not None:
            state[slot].copy_(old)
    if place.folder:
        scratch.make_own(state[slot].data_ptr())
    return store_over(state[slot])


def store_over(tensor: Tensor) -> Store:
    """Return a store over the tensor itself, or over a copy if it is not contiguous."""
    if isinstance(tensor, StreamedTensor):
        return tensor.store
    values = tensor.detach().contiguous()
    return Store(values if values.ndim else values[None], Place(tensor.device))


def weight_store(param: Tensor) -> Store:
    """Return a store for changing a parameter. It reads half-precision weights as float32."""
    store = store_over(param)
    store.make_own()
    if store.dtype.itemsize == 2:
        return widened.WidenedStore(store.read(ALL_ROWS, store.device))
    return store
