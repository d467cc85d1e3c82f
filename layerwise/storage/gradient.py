"""A parameter's gradient over one batch: gathered in one of several forms, read by tiles."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from .. import devices
from .store import ALL_ROWS, Store
from .tiles import tiles


def _largest_magnitude(tensor: Tensor) -> Tensor:
    """NaN if any element is. Unlike ``abs().max()``, it makes no copy."""
    least, most = torch.aminmax(tensor)
    return torch.maximum(most, least.neg())


class Gradient(ABC):
    @abstractmethod
    def tile(self, rows: slice) -> Tensor:
        """These rows of the gradient, in full precision. The caller must not change them."""

    @abstractmethod
    def bound(self) -> Tensor:
        """A cheap upper bound on the magnitude of the elements."""

    @abstractmethod
    def clear(self) -> None:
        """Forget the batch."""

    def largest(self, shape: tuple[int, ...], tile_elements: int) -> Tensor:
        """The largest magnitude itself, at the price of a pass over the tiles."""
        by_tile = [_largest_magnitude(self.tile(rows)) for rows in tiles(shape, tile_elements)]
        return torch.stack(by_tile).max()


class MatrixGradient(Gradient):
    """The gradient of an (outputs, inputs) matrix: the sum of ``deltas.T @ inputs``."""

    @abstractmethod
    def add(self, deltas: Tensor, inputs: Tensor) -> None: ...


class WholeGradient(Gradient):
    """A form that holds every element, so that processes share it by adding up its tiles."""

    @abstractmethod
    def write(self, rows: slice, tile: Tensor) -> None:
        """Replace these rows."""


class FactoredGradient(MatrixGradient):
    """Keeps the two factors, which for a small batch weigh far less than their product."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self._shape, self._dtype, self._device = shape, dtype, device
        self._deltas: list[Tensor] = []
        self._inputs: list[Tensor] = []

    def add(self, deltas: Tensor, inputs: Tensor) -> None:
        self._deltas.append(deltas)
        self._inputs.append(inputs)

    @property
    def pieces(self) -> tuple[list[Tensor], list[Tensor]]:
        """The lists themselves, which an exchange between processes empties."""
        return self._deltas, self._inputs

    @property
    def rows(self) -> int:
        return sum(map(len, self._inputs))

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for pieces in self.pieces for piece in pieces)

    def tile(self, rows: slice) -> Tensor:
        deltas, inputs = self._factors()
        return devices.matmul(deltas[:, rows].T.to(self._dtype), inputs.to(self._dtype))

    def bound(self) -> Tensor:
        deltas, inputs = self._factors()
        largest = [_largest_magnitude(factor).to(self._dtype) for factor in (deltas, inputs)]
        return largest[0] * largest[1] * len(inputs)

    def clear(self) -> None:
        self._deltas, self._inputs = [], []

    def _factors(self) -> tuple[Tensor, Tensor]:
        if not self.rows:  # A module has left the matrix out of this batch.
            deltas, inputs = (
                torch.zeros(1, n, dtype=self._dtype, device=self._device) for n in self._shape
            )
            return deltas, inputs
        if len(self._inputs) > 1:  # One long product is much faster than many short ones.
            self._deltas = [torch.cat(self._deltas)]
            self._inputs = [torch.cat(self._inputs)]
        return self._deltas[0], self._inputs[0]


class DenseGradient(MatrixGradient, WholeGradient):
    """Adds each product into a store, for batches whose factors would outweigh the matrix."""

    def __init__(self, store: Store, device: torch.device, tile_elements: int) -> None:
        self._store = store
        self._device = device
        self._tile_elements = tile_elements
        self._is_empty = True

    def add(self, deltas: Tensor, inputs: Tensor) -> None:
        inputs = inputs.to(self._store.dtype)
        try:
            for rows in tiles(self._store.shape, self._tile_elements):
                self._add_to_tile(rows, deltas[:, rows].T.to(inputs.dtype), inputs)
        finally:
            devices.copier(self._device).finish()
        self._is_empty = False

    def _add_to_tile(self, rows: slice, left: Tensor, right: Tensor) -> None:
        total = self._store.read(rows, self._device)
        devices.add_matmul(total.zero_() if self._is_empty else total, left, right)
        self._store.write_back(rows, total)

    def write(self, rows: slice, tile: Tensor) -> None:
        self._store.write(rows, tile)

    def tile(self, rows: slice) -> Tensor:
        if self._is_empty:  # This process had no rows, or a module has left the matrix out.
            self._store.read(ALL_ROWS, self._store.device).zero_()
            self._is_empty = False
        return self._store.read(rows, self._device)

    def bound(self) -> Tensor:
        return self.largest(self._store.shape, self._tile_elements)

    def clear(self) -> None:
        self._is_empty = True


class AutogradGradient(WholeGradient):
    """The dense form for parameters that take part in ordinary autograd, as ``leaf``."""

    def __init__(self, store: Store) -> None:
        self.leaf = store.read(ALL_ROWS, store.device).detach().requires_grad_()

    def tile(self, rows: slice) -> Tensor:
        if self.leaf.grad is None:  # The loss does not depend on it.
            return torch.zeros_like(self.leaf[rows])
        return self.leaf.grad[rows]

    def write(self, rows: slice, tile: Tensor) -> None:
        if self.leaf.grad is None:
            self.leaf.grad = torch.zeros_like(self.leaf)
        self.leaf.grad[rows].copy_(tile)

    def bound(self) -> Tensor:
        return _largest_magnitude(self.tile(ALL_ROWS))

    def clear(self) -> None:
        self.leaf.grad = None
