"""Parameters, and the initializers that give their values when those are first needed."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..backend import devices
from ..core import seeds
from ..core.errors import ConfigurationError, MemoryBudgetError
from ..core.units import format_bytes, printable
from ..storage.store import IN_MEMORY, Place, Readable, Store, dtype_name, nbytes
from ..storage.tiles import ALL_ROWS, from_blocks, rows_per_tile
from ..system import limits
from .modules.tensors import ModuleStore

# Do not change this: with another block size, a seed would give other starting weights.
_BLOCK_ELEMENTS = 2**18
_ALWAYS_FREE_BYTES = 2**24  # Asking for the free memory takes longer than copying this much.


@dataclass(frozen=True)
class Initializer:
    """Normally distributed starting values that are generated on demand.

    Each block of rows has its own seed, so that any rows can be made on their own.
    """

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
        # Drawn in float32 for every dtype, so that all start from the same weights.
        values = (random.standard_normal if self.std else np.zeros)(shape, np.float32)
        values *= np.float32(self.std)
        values += np.float32(self.mean)
        if self.sparsity:
            values[random.random(shape, np.float32) < self.sparsity] = 0
        return torch.from_numpy(values)


@dataclass(frozen=True)
class Diagonal(Initializer):
    """A matrix with ``mean`` on its diagonal. If it ``is_stacked``, each square block has one."""

    is_stacked: bool = False

    def read(self, rows: slice, device: torch.device) -> Tensor:
        numbers, columns = np.arange(*rows.indices(self.shape[0])), np.arange(self.shape[1])
        is_on = (numbers % len(columns) if self.is_stacked else numbers)[:, None] == columns
        return torch.from_numpy(is_on).to(self.dtype).mul_(self.mean).to(device)


@dataclass(frozen=True)
class Bounded(Initializer):
    """A stack of random squares, each scaled so that its largest singular value is ``radius``."""

    radius: float = 1.0

    def read(self, rows: slice, device: torch.device) -> Tensor:
        scales = self._scales[np.arange(*rows.indices(self.shape[0])) // self.shape[1], None]
        return (super().read(rows, devices.HOST) * torch.from_numpy(scales)).to(device)

    @cached_property
    def _scales(self) -> NDArray[np.float32]:
        """The scales, rounded to float32 so that they do not depend on the machine's SVD."""
        (rows, size), scales = self.shape, []
        for first in range(0, rows, size):
            square = super().read(slice(first, first + size), devices.HOST).double().numpy()
            scales.append(self.radius / (np.linalg.norm(square, 2) or 1))
        return np.array(scales, np.float32)


@dataclass(frozen=True)
class Rates(Initializer):
    """Rates between 0 and 1 that are uniform, or whose logarithms are uniform from -6."""

    is_log: bool = False

    def read(self, rows: slice, device: torch.device) -> Tensor:
        drawn = seeds.generator(*self.key).uniform(1e-4, 1 - 1e-4, self.shape)[rows]
        rates = np.exp(-6 * drawn) if self.is_log else drawn
        return torch.from_numpy(rates.astype(np.float32)).to(device, self.dtype)


class Role(Enum):
    """How a parameter is stored, trained and penalized."""

    MATRIX = auto()  # Reached only through ``product``, so it may live off the device.
    WEIGHTS = auto()  # Filters and tables: penalized as matrices are, but under autograd.
    OTHER = auto()
    FIXED = auto()  # Never trained: a cell's drawn rates, or a module's frozen parameter.
    BUFFER = auto()  # What a module changes by itself, such as batch norm's averages.


class Parameter:
    """A handle on one parameter of a model, as ``model.find(layer, name)`` returns it.

    ``name`` is its full name, such as ``"hid1.w"``. ``shape``, ``get_value`` and ``set_value``
    treat a matrix as (inputs, outputs). It is stored as (outputs, inputs), so that a tile of rows
    yields whole output units.
    """

    def __init__(self, name: str, values: Readable, role: Role = Role.OTHER) -> None:
        self.name = name
        self.values = values
        self.role = role

    def __repr__(self) -> str:
        return f"<Parameter {printable(self.name)} {self.shape}>"

    def __str__(self) -> str:
        return printable(self.name)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values; for a matrix, (inputs, outputs)."""
        return self.values.shape[::-1] if self.is_matrix else self.values.shape

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.values.shape)

    @property
    def is_matrix(self) -> bool:
        return self.role is Role.MATRIX

    @property
    def is_trained(self) -> bool:
        return self.role not in (Role.FIXED, Role.BUFFER)

    @property
    def store(self) -> Store:
        """The store of the values. If they are uninitialized, this makes them on the host."""
        return self.values if isinstance(self.values, Store) else self.move(IN_MEMORY)

    @property
    def place(self) -> Place | None:
        return self.values.place if isinstance(self.values, Store) else None

    @property
    def initializer_key(self) -> str | None:
        """The key that decides the values while they are uninitialized; after that, None."""
        return repr(self.values.key) if isinstance(self.values, Initializer) else None

    def move(self, place: Place) -> Store:
        """Put the values in ``place``, initializing them if need be, and return their store."""
        if not isinstance(self.values, Store):
            self.values = Store.copy_of(self.values, place)
        self.values.move(place)
        return self.values

    def get_value(self) -> NDArray[Any]:
        """Return a copy of the values, as a NumPy array of shape ``shape``."""
        require_room_to_copy([self], f"a copy of {self.name}")
        return self._transposed_if_matrix(self.values.read(ALL_ROWS, devices.HOST).numpy()).copy()

    def set_value(self, value: ArrayLike) -> None:
        """Replace the values with those of an array or a tensor, cast to the parameter's dtype.

        Raises ``ConfigurationError`` unless ``value`` has shape ``shape`` and is finite.
        """
        array = np.asarray(value.detach().cpu().double() if isinstance(value, Tensor) else value)
        if array.shape != self.shape:
            raise ConfigurationError(
                f"{self.name} has shape {self.shape}, but the value has shape {array.shape}."
            )
        limit = torch.finfo(self.values.dtype).max
        is_real = array.dtype.kind in "biuf"
        if not (is_real and max(float(array.max()), -float(array.min())) <= limit):
            raise ConfigurationError(f"the value for {self.name} must hold only finite numbers.")
        dtype = dtype_name(self.values.dtype)
        stored = np.array(self._transposed_if_matrix(array), dtype, order="C")
        self.store.write(ALL_ROWS, torch.from_numpy(stored))

    def _transposed_if_matrix(self, array: NDArray[Any]) -> NDArray[Any]:
        return array.T if self.is_matrix else array


class ModuleParameter(Parameter):
    """A parameter or buffer of a caller's module. Its values are always those in the module."""

    def __init__(self, name: str, module_store: ModuleStore, role: Role) -> None:
        super().__init__(name, module_store, role)
        self.module_store = module_store


def require_room_to_copy(params: Iterable[Parameter], what: str) -> None:
    """Raise at once if the host has no room for a copy of these parameters."""
    if (size := bytes_of(params)) > _ALWAYS_FREE_BYTES and size > (free := limits.free_bytes()):
        raise MemoryBudgetError(
            f"{what} needs {format_bytes(size)} for its weights, but only {format_bytes(free)} of "
            "memory is free. Free some, or narrow the widest layer.",
            size,
        )


def elements_of(params: Iterable[Parameter]) -> int:
    return sum(param.size for param in params)


def bytes_of(params: Iterable[Parameter]) -> int:
    return sum(nbytes(param.values) for param in params)
