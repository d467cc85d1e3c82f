"""The store: where every large tensor lives, to be read and written by tiles of rows."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from ..backend import devices, transfers
from ..system import host, limits
from . import scratch
from .tiles import ALL_ROWS, tiles


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ``tensor.to(dtype)``, skipping that call where it does nothing, as it takes time."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def dtype_name(dtype: torch.dtype) -> str:
    """Return a name such as "float32"."""
    return str(dtype).removeprefix("torch.")


DEVICE, HOST, DISK = "device", "cpu", "disk"
MAX_TENSOR_AXES = 8
# The dtypes that a store may hold. Weights are floats, and the others are for modules' buffers.
DTYPES = {
    dtype_name(dtype): dtype
    for dtype in (
        *(torch.float32, torch.float64, torch.complex64, torch.complex128),
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    )
}


class Readable(Protocol):
    """Anything that gives rows of a tensor: a store, an initializer or a tensor in a file."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read(self, rows: slice, device: torch.device) -> Tensor: ...


@dataclass(frozen=True)
class Place:
    """Where a store lives: in a device's memory or, given a folder, in a mapped file there."""

    device: torch.device = devices.HOST
    folder: Path | None = None

    @classmethod
    def named(cls, location: str | None, device: torch.device, folder: Path | None) -> "Place":
        """Return the place that an offload option names: the host, the disk, or else the device."""
        if location == DISK:
            return cls(folder=limits.scratch_folder(folder))
        return cls() if location == HOST else cls(device)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):
            if self.device == devices.HOST:
                in_file = partial(scratch.allocate, self.folder) if self.folder else None
                return host.zeros(shape, dtype, in_file)
            return torch.zeros(shape, dtype=dtype, device=self.device)


IN_MEMORY = Place()


class Store:
    """The owner of one tensor. Others hold the store, so that the tensor can be moved or freed."""

    def __init__(self, tensor: Tensor, place: Place = IN_MEMORY) -> None:
        self.shape = tuple(tensor.shape)
        self.dtype = tensor.dtype
        self.place = place
        self._tensor = tensor

    @classmethod
    def zeros(cls, shape: tuple[int, ...], dtype: torch.dtype, place: Place) -> "Store":
        return cls(place.zeros(shape, dtype), place)

    @classmethod
    def copy_of(cls, source: Readable, place: Place) -> "Store":
        """Return a new store at ``place`` with the values of ``source``."""
        store = cls.zeros(source.shape, source.dtype, place)
        store.fill(source)
        return store

    @property
    def device(self) -> torch.device:
        return self.place.device

    @property
    def tensor(self) -> Tensor:
        """The tensor that it has now. Moving the store replaces it."""
        return self._tensor

    def gives_views_on(self, device: torch.device) -> bool:
        """Return whether ``read`` on this device returns views, and so allocates nothing."""
        return device == self.place.device

    def move(self, place: Place) -> None:
        if place != self.place:
            self._tensor, self.place = Store.copy_of(self, place)._tensor, place

    def read(self, rows: slice | Tensor, device: torch.device) -> Tensor:
        """Return the rows on ``device``. For a slice, that is a view if the store lives there."""
        tile = self._tensor if rows is ALL_ROWS else self._tensor[rows]
        if device == self.place.device:
            return tile
        return transfers.copier(device).fetch(tile, device) if tile.is_cpu else tile.to(device)

    def make_own(self) -> None:
        """Prepare the store for writes in place.

        After a fork, a scratch file is mapped privately, so changed pages would pile up in memory.
        """
        if self.place.folder:
            scratch.make_own(self._tensor.data_ptr())

    def write(self, rows: slice | tuple[slice, slice], tile: Tensor) -> None:
        self.make_own()
        self._tensor[rows].copy_(tile)

    def write_back(self, rows: slice, tile: Tensor) -> None:
        """Store the changes to a tile that ``read`` returned.

        The copy may be asynchronous. It is complete once the device's copier has finished.
        """
        if tile.device != self.place.device:
            transfers.copier(tile.device).send(tile, self._tensor[rows])

    def fill(self, source: Readable) -> None:
        """Copy all values from ``source``, a tile at a time."""
        direct = source.device if isinstance(source, Store) else devices.HOST
        for rows in tiles(self.shape):
            self.write(rows, source.read(rows, direct))

    def exchange(self, other: "Store") -> None:
        """Swap contents with ``other``, holding only one tile on the side."""
        for rows in tiles(self.shape):
            mine = self._tensor[rows].to(devices.HOST, copy=True)
            self.write(rows, other.read(rows, other.device))
            other.write(rows, mine)

    def part(self, start: int, shape: tuple[int, ...]) -> "Store":
        """Return a store over some elements of this flat one, which it must not outlive."""
        return Store(self._tensor[start : start + math.prod(shape)].view(shape), self.place)

    def free(self) -> None:
        """Let go of the tensor now. The store cannot be used afterwards."""
        del self._tensor


class Movable(Protocol):
    """Anything that can move to another place: a store or a parameter."""

    def move(self, place: Place) -> object: ...


def move_all(moves: Iterable[tuple[Movable, Place]], device: torch.device) -> None:
    """Move each to its place. What leaves the device goes first, to make room."""
    for movable, place in sorted(moves, key=lambda move: move[1] == Place(device)):
        movable.move(place)


def nbytes(values: Readable) -> int:
    return math.prod(values.shape) * values.dtype.itemsize


def host_bytes(values: Readable) -> Iterator[memoryview]:
    """Yield the bytes of the elements in row order, a tile at a time."""
    for rows in tiles(values.shape):
        yield values.read(rows, devices.HOST).contiguous().view(-1).numpy().view("B").data
