"""A module's parameters and buffers as stores, so that it is trained, moved and loaded in place."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...backend import devices
from ...backend.torch_internals import (
    buffer_table,
    can_take_data_of,
    parameter_table,
    unsaved_buffer_names,
)
from ...core.errors import ConfigurationError
from ...storage.store import DTYPES, IN_MEMORY, MAX_TENSOR_AXES, Place, Store
from ...system.concurrency import MODULES
from .linear import as_linear


@dataclass
class Slots:
    """The places where a module keeps one tensor. A shared tensor has several.

    ``orientations`` holds ``is_transposed`` for each linear layer that has it as its weight.
    """

    places: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    is_parameter: bool = False
    orientations: set[bool] = field(default_factory=set)
    is_recurrent: bool = False

    def get(self) -> Tensor:
        table, key = self.places[0]
        tensor: Tensor = table[key]
        return tensor

    def put(self, tensor: Tensor) -> None:
        for table, key in self.places:
            table[key] = tensor


def slots_of(module: nn.Module) -> dict[str, Slots]:
    """Return a module's slots by their names in ``state_dict``. Empty tensors are left out."""
    by_tensor: dict[int, tuple[str, Slots]] = {}
    for prefix, owner in module.named_modules():
        linear = as_linear(owner)
        for table in parameter_table(owner), buffer_table(owner):
            for key, tensor in table.items():
                name = f"{prefix}.{key}".lstrip(".")
                if tensor is None or key in unsaved_buffer_names(owner):
                    continue
                _require_usable(name, tensor)
                if tensor.numel():
                    slots = by_tensor.setdefault(id(tensor), (name, Slots()))[1]
                    slots.places.append((table, key))
                    slots.is_parameter |= table is parameter_table(owner)
                    slots.is_recurrent |= isinstance(owner, nn.RNNBase)
                    if linear and tensor is linear.weight:
                        slots.orientations.add(linear.is_transposed)
    return dict(by_tensor.values())


def _require_usable(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ConfigurationError(
            f"the module's {name} has no values yet. Call a lazy module once before using it."
        )
    is_storable = tensor.is_floating_point() or tensor.dtype in DTYPES.values()
    is_real = not (tensor.is_complex() and tensor.requires_grad)
    is_dense = tensor.layout == torch.strided
    if not (is_storable and is_real and is_dense) or tensor.ndim > MAX_TENSOR_AXES:
        raise ConfigurationError(
            f"the module's {name} is a {tensor.layout} {tensor.dtype} tensor of {tensor.ndim} "
            f"axes. Only dense ones of up to {MAX_TENSOR_AXES} can be kept, and real ones trained."
        )


class ModuleStore(Store):
    """A store over a module's tensor, which it looks up at each use, as the owner may move it."""

    def __init__(self, slots: Slots, dtype: torch.dtype) -> None:
        self._slots, original = slots, slots.get()
        self._parameter = original if slots.is_parameter else None
        self.own_shape, self.shape = tuple(original.shape), tuple(original.shape) or (1,)
        self.dtype = dtype if original.is_floating_point() else original.dtype
        self._placed = IN_MEMORY, 0

    def conform(self) -> None:
        """Give the module's tensor the model's dtype, and the layout of a store."""
        if self.source.dtype != self.dtype or not self.source.is_contiguous():
            self._tensor = self.source.detach().to(self.dtype).contiguous()

    @property
    def source(self) -> Tensor:
        if self._parameter is not None:
            return self._parameter
        with MODULES:
            return self._slots.get()

    @property
    def _tensor(self) -> Tensor:
        if (source := self.source).dtype != self.dtype:
            raise ConfigurationError(
                f"a module of this {self.dtype} model has been turned into {source.dtype}. Turn it "
                "back, and give each model a module of its own."
            )
        return source.data.view(self.shape)

    @_tensor.setter
    def _tensor(self, tensor: Tensor) -> None:
        tensor, parameter = tensor.view(self.own_shape), self._parameter
        with MODULES, torch.inference_mode(False):
            if parameter is None:
                self._slots.put(tensor)
            elif can_take_data_of(parameter, tensor):  # As Module.to does.
                parameter.grad, parameter.data = None, tensor
            else:
                torch.utils.swap_tensors(parameter, nn.Parameter(tensor, parameter.requires_grad))

    @property
    def place(self) -> Place:
        (place, address), source = self._placed, self.source
        return place if source.data_ptr() == address else Place(source.device)

    @place.setter
    def place(self, place: Place) -> None:
        self._placed = place, self.source.data_ptr()

    def free(self) -> None:
        """Only move the tensor off the device, since the caller may still hold the module."""
        if self.device != devices.HOST:
            self.move(IN_MEMORY)
