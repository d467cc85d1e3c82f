"""Parameters, and the recipe that stands in for their values until those are needed."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from .. import devices, seeds
from ..errors import ConfigurationError
from ..storage.store import IN_MEMORY, Place, Readable, Store, dtype_name, nbytes
from ..storage.tiles import ALL_ROWS, from_blocks, rows_per_tile
from .modules.tensors import ModuleStore

# Part of what a seed means: another block size would give other starting weights.
_BLOCK_ELEMENTS = 2**18


@dataclass(frozen=True, kw_only=True)
class Initializer:
    """Normal values, seeded per block of rows, so that any rows can be made on their own."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    key: seeds.Key = ()
    mean: float = 0.0
    std: float = 0.0
    sparsity: float = 0.0

    def read(self, rows: slice, device: torch.device) -> Tensor:
        size = rows_per_tile(self.shape, _BLOCK_ELEMENTS)
        values = from_blocks(rows, self.shape[0], size, lambda index: self._block(index, size))
        return values.to(device, self.dtype)

    def _block(self, index: int, rows: int) -> Tensor:
        shape = rows, *self.shape[1:]
        random = seeds.generator(*self.key, index)
        values = np.full(shape, self.mean, np.float32)
        if self.std:  # Drawn in float32 for every dtype, so that all start from the same weights.
            values += random.standard_normal(shape, np.float32) * np.float32(self.std)
        if self.sparsity:
            values[random.random(shape, np.float32) < self.sparsity] = 0
        return torch.from_numpy(values)


class Role(Enum):
    MATRIX = auto()  # Reached only through ``product``, so it may live off the device.
    WEIGHTS = auto()  # Filters and tables: penalized as matrices are, but under autograd.
    OTHER = auto()
    FIXED = auto()  # A module's parameter that needs no gradient.
    BUFFER = auto()  # What a module changes by itself, such as batch norm's averages.


class Parameter:
    """A handle on one parameter of a model.

    Matrices are held as (outputs, inputs), so that a tile of rows yields whole output units.
    ``shape``, ``get_value`` and ``set_value`` speak of (inputs, outputs).
    """

    def __init__(self, name: str, values: Readable, role: Role = Role.OTHER) -> None:
        self.name = name
        self.values = values
        self.role = role

    def __repr__(self) -> str:
        return f"<Parameter {self.name} {self.shape}>"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[::-1] if self.is_matrix else self.values.shape

    @property
    def size(self) -> int:
        return math.prod(self.values.shape)

    @property
    def is_matrix(self) -> bool:
        return self.role is Role.MATRIX

    @property
    def is_trained(self) -> bool:
        return self.role not in (Role.FIXED, Role.BUFFER)

    @property
    def store(self) -> Store:
        """The values, made on the host if they did not exist yet."""
        return self.values if isinstance(self.values, Store) else self.move(IN_MEMORY)

    @property
    def place(self) -> Place | None:
        return self.values.place if isinstance(self.values, Store) else None

    @property
    def initializer_key(self) -> str | None:
        """What decides the values, as long as they are unmade."""
        return repr(self.values.key) if isinstance(self.values, Initializer) else None

    def move(self, place: Place) -> Store:
        """Put the values in ``place``, making them if they did not exist yet."""
        if not isinstance(self.values, Store):
            self.values = Store.copy_of(self.values, place)
        self.values.move(place)
        return self.values

    def get_value(self) -> NDArray[Any]:
        """A copy of the values."""
        return self._turned(self.values.read(ALL_ROWS, devices.HOST).numpy()).copy()

    def set_value(self, value: ArrayLike) -> None:
        """Replace the values by finite ones of the same shape."""
        array = np.asarray(value.detach().cpu().double() if isinstance(value, Tensor) else value)
        if array.shape != self.shape:
            raise ConfigurationError(
                f"{self.name} has shape {self.shape}, but the value has shape {array.shape}."
            )
        limit = torch.finfo(self.values.dtype).max
        if (
            array.dtype.kind not in "biuf"
            or not max(float(array.max()), -float(array.min())) <= limit
        ):
            raise ConfigurationError(f"the value for {self.name} must hold only finite numbers.")
        dtype = dtype_name(self.values.dtype)
        self.store.write(
            ALL_ROWS, torch.from_numpy(np.array(self._turned(array), dtype, order="C"))
        )

    def _turned(self, array: NDArray[Any]) -> NDArray[Any]:
        return array.T if self.is_matrix else array


class ModuleParameter(Parameter):
    """A tensor of a caller's module. Its values are always those in the module."""

    def __init__(self, name: str, module_store: ModuleStore, role: Role) -> None:
        super().__init__(name, module_store, role)
        self.module_store = module_store


def elements_of(params: Iterable[Parameter]) -> int:
    return sum(param.size for param in params)


def bytes_of(params: Iterable[Parameter]) -> int:
    return sum(nbytes(param.values) for param in params)
