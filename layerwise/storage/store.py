"""The store: where every large tensor lives, to be read and written by tiles of rows."""

import math
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from .. import devices
from .tiles import tiles


class Readable(Protocol):
    """Anything that gives rows of a tensor: a store, or a recipe for one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read(self, rows: slice, device: torch.device) -> Tensor: ...


class Store:
    """Owns one tensor. Others hold the store, never the tensor, so ``free`` really frees."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape = tuple(tensor.shape)
        self.dtype = tensor.dtype
        self.device = tensor.device
        self._tensor = tensor

    @classmethod
    def zeros(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> "Store":
        with torch.inference_mode(False):
            return cls(devices.zeros(shape, dtype, device))

    @classmethod
    def copy_of(cls, source: Readable, device: torch.device) -> "Store":
        store = cls.zeros(source.shape, source.dtype, device)
        store.fill(source)
        return store

    def read(self, rows: slice, device: torch.device) -> Tensor:
        """The rows on ``device``: a view if the store lives there, else a copy."""
        tile = self._tensor[rows]
        return tile if device == self.device else tile.to(device)

    def write(self, rows: slice, tile: Tensor) -> None:
        self._tensor[rows].copy_(tile)

    def write_back(self, rows: slice, tile: Tensor) -> None:
        """Keep the changes made to a tile that ``read`` gave."""
        if tile.device != self.device:
            self.write(rows, tile)

    def fill(self, source: Readable) -> None:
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
        """A store over some elements of this flat one. It must not outlive it."""
        return Store(self._tensor[start : start + math.prod(shape)].view(shape))

    def free(self) -> None:
        del self._tensor


ALL_ROWS = slice(None)


def nbytes(values: Readable) -> int:
    return math.prod(values.shape) * values.dtype.itemsize


def host_bytes(values: Readable) -> Iterator[memoryview]:
    """The elements in row order, a tile at a time."""
    for rows in tiles(values.shape):
        yield values.read(rows, devices.HOST).contiguous().numpy().data.cast("B")
