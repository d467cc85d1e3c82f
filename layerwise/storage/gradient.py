"""A parameter's gradient over one batch: accumulated in one of several forms, read by tiles."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..backend import transfers
from ..backend.matmul import Multiplier, add_matmul, matmul, with_fixed_right
from ..backend.native.cpu import CpuProducts
from .store import Place, Store, cast
from .tiles import ALL_ROWS, elements_per_tile, rows_of, tiles
from .widened import working_dtype


def _largest_magnitude(tensor: Tensor) -> Tensor:
    """Return ``tensor.abs().max()`` without making a copy. It is NaN if any element is."""
    low, high = torch.aminmax(tensor)
    return torch.maximum(high, low.neg())


OFFLOADED_FACTOR_SHARE = 0.25


def is_factored_smaller(factor_bytes: int, matrix_bytes: int, is_offloaded: bool = False) -> bool:
    """Return whether factors of this size are worth keeping in place of a dense gradient.

    If the dense gradient would be offloaded, it takes no device memory, so the limit is lower.
    """
    return factor_bytes < matrix_bytes * (OFFLOADED_FACTOR_SHARE if is_offloaded else 1)


def widening_bytes(
    shape: tuple[int, ...], depth: int, tile_elements: int, itemsizes: tuple[int, int]
) -> int:
    """Return the bytes of the full-precision copies that one tile needs of half-precision factors.

    The factors have ``depth`` rows. ``itemsizes`` are those of the matrix and of the factors.
    """
    inputs, (full, half) = shape[1], itemsizes
    elements = depth * (inputs + elements_per_tile(shape, tile_elements) // inputs)
    return elements * full if half != full else 0


class Gradient(ABC):
    """The gradient of one parameter over one batch, which is read a tile at a time."""

    @property
    def depth(self) -> int:
        """The number of rows in its ``factors``, or 0 if it has none."""
        return 0

    def factors(self) -> tuple[Tensor, Tensor]:
        """Return the deltas and the inputs, in the precision of the passes."""
        raise TypeError("this gradient has no factors")

    @abstractmethod
    def tile(self, rows: slice) -> Tensor:
        """Return these rows in full precision. The caller must not change them."""

    @abstractmethod
    def bounds(self) -> Sequence[Tensor]:
        """Return tensors that are cheap to get, and that bound the gradient.

        If their norms sum to ``s``, no element of the gradient exceeds ``s + s²``.
        """

    @abstractmethod
    def clear(self) -> None:
        """Reset the gradient to zero, for the next batch."""

    def largest(self, shape: tuple[int, ...], tile_elements: int) -> Tensor:
        """Return the largest magnitude of any element, at the price of a pass over the tiles."""
        by_tile = [_largest_magnitude(self.tile(rows)) for rows in tiles(shape, tile_elements)]
        return torch.stack(by_tile).max()


class MatrixGradient(Gradient):
    """The gradient of an (outputs, inputs) matrix: the sum of ``deltas.T @ inputs``."""

    @abstractmethod
    def add(self, deltas: Tensor, inputs: Tensor) -> None:
        """Add ``deltas.T @ inputs`` to the gradient."""

    def add_transposed(self, deltas: Tensor, inputs: Tensor) -> None:
        """Add the gradient of a product with the matrix's transpose, as in a tied layer."""
        self.add(inputs, deltas)


class WholeGradient(Gradient):
    """A gradient that holds every element, so that processes share it by adding up its tiles."""

    @abstractmethod
    def write(self, rows: slice, tile: Tensor) -> None:
        """Replace these rows."""


class FactoredGradient(MatrixGradient):
    """A gradient kept as two factors, which for a small batch are far smaller than the matrix."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self._shape, self._dtype, self._device = shape, dtype, device
        self._deltas: list[Tensor] = []
        self._inputs: list[Tensor] = []
        self._times_inputs: Multiplier | None = None

    def add(self, deltas: Tensor, inputs: Tensor) -> None:
        self._deltas.append(deltas.detach())
        self._inputs.append(inputs.detach())
        self._times_inputs = None

    @property
    def pieces(self) -> tuple[list[Tensor], list[Tensor]]:
        """The lists of deltas and of inputs themselves, for the caller to change."""
        self._times_inputs = None
        return self._deltas, self._inputs

    @property
    def depth(self) -> int:
        return sum([chunk.shape[0] for chunk in self._inputs])

    @property
    def nbytes(self) -> int:
        return sum(chunk.nbytes for chunks in self.pieces for chunk in chunks)

    def tile(self, rows: slice) -> Tensor:
        deltas, inputs = self.factors()
        left = cast(rows_of(deltas.T, rows), self._dtype)
        if rows is ALL_ROWS or inputs.dtype != self._dtype:  # A widened copy is never kept.
            return matmul(left, cast(inputs, self._dtype))
        if not (rows.start and self._times_inputs):
            self._times_inputs = with_fixed_right(left, inputs)
        tile = self._times_inputs(left)
        if rows.stop == self._shape[0]:  # After the last tile, free the packed copy of the inputs.
            self._times_inputs = None
        return tile

    def bounds(self) -> Sequence[Tensor]:
        deltas, inputs = self.factors()
        if deltas.dtype == inputs.dtype == self._dtype:
            return deltas, inputs
        # A norm in half precision would overflow.
        largest = [_largest_magnitude(factor).to(self._dtype) for factor in (deltas, inputs)]
        return largest[0] * len(inputs), largest[1]

    def clear(self) -> None:
        self._deltas, self._inputs, self._times_inputs = [], [], None

    def factors(self) -> tuple[Tensor, Tensor]:
        if not any(map(Tensor.numel, self._inputs)):  # A module did not use the matrix.
            zeros = [torch.zeros(1, n, dtype=self._dtype, device=self._device) for n in self._shape]
            return zeros[0], zeros[1]
        if len(self._inputs) > 1:  # One long product is much faster than many short ones.
            self._deltas = [torch.cat(self._deltas)]
            self._inputs = [torch.cat(self._inputs)]
        return self._deltas[0], self._inputs[0]


class TwoSidedGradient(MatrixGradient):
    """A gradient that keeps separate factors for a matrix's plain and transposed products."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.sides = FactoredGradient(shape, dtype, device), FactoredGradient(shape, dtype, device)

    def add(self, deltas: Tensor, inputs: Tensor) -> None:
        self.sides[0].add(deltas, inputs)

    def add_transposed(self, deltas: Tensor, inputs: Tensor) -> None:
        self.sides[1].add(inputs, deltas)

    def tile(self, rows: slice) -> Tensor:
        return self.sides[0].tile(rows).add_(self.sides[1].tile(rows))

    def bounds(self) -> Sequence[Tensor]:
        return [tensor for side in self.sides for tensor in side.bounds()]

    def clear(self) -> None:
        for side in self.sides:
            side.clear()


class DenseGradient(MatrixGradient, WholeGradient):
    """A gradient summed in a store, for batches whose factors would outweigh the matrix."""

    def __init__(
        self,
        store: Store,
        device: torch.device,
        tile_elements: int,
        products: CpuProducts | None = None,
    ) -> None:
        self._products = products
        self._store, self._device, self._tile_elements = store, device, tile_elements
        self._tiles = tiles(store.shape, tile_elements)
        self._is_empty = True

    @classmethod
    def holding(cls, values: Tensor, tile_elements: int) -> "DenseGradient":
        """Return a gradient over these values, which it shares."""
        gradient = cls(Store(values, Place(values.device)), values.device, tile_elements)
        gradient._is_empty = False
        return gradient

    def add(self, deltas: Tensor, inputs: Tensor) -> None:
        deltas_t, inputs, is_first = deltas.T, cast(inputs, self._store.dtype), self._is_empty

        def add_to(total: Tensor, rows: slice) -> None:
            add_matmul(total, cast(rows_of(deltas_t, rows), total.dtype), inputs, is_first)

        if self._products and self._products.suits(deltas, self._store.shape):
            total = self._store.read(ALL_ROWS, self._device)
            self._products.accumulate(total, deltas_t, inputs, is_first)
        else:
            self._each_tile(add_to)
        self._is_empty = False

    def change(self, change: Callable[[Tensor, slice], object]) -> None:
        """Let a function change each tile in place, given its rows."""
        self._zero_if_empty()
        self._each_tile(change)

    def _each_tile(self, change: Callable[[Tensor, slice], object]) -> None:
        try:
            for rows in self._tiles:
                total = self._store.read(rows, self._device)
                change(total, rows)
                self._store.write_back(rows, total)
                del total  # Free it before the next tile is fetched.
        finally:
            transfers.copier(self._device).finish()

    def _zero_if_empty(self) -> None:
        if self._is_empty:  # This process had no rows, or a module did not use the matrix.
            self._store.read(ALL_ROWS, self._store.device).zero_()
            self._is_empty = False

    def write(self, rows: slice, tile: Tensor) -> None:
        self._store.write(rows, tile)

    def tile(self, rows: slice) -> Tensor:
        self._zero_if_empty()
        return cast(self._store.read(rows, self._device), working_dtype(self._store.dtype))

    def bounds(self) -> Sequence[Tensor]:
        if self._store.device == self._device and self._store.dtype.itemsize > 2:
            return (self.tile(ALL_ROWS),)
        return (self.largest(self._store.shape, self._tile_elements),)

    def clear(self) -> None:
        self._is_empty = True


class AutogradGradient(WholeGradient):
    """The gradient of a parameter that takes part in ordinary autograd, as ``leaf``."""

    def __init__(self, store: Store) -> None:
        self.leaf = store.read(ALL_ROWS, store.device).detach().requires_grad_()

    def tile(self, rows: slice) -> Tensor:
        if (gradient := self.leaf.grad) is None:  # The loss does not depend on it.
            return torch.zeros_like(self.leaf[rows])
        return rows_of(gradient, rows)

    def write(self, rows: slice, tile: Tensor) -> None:
        if self.leaf.grad is None:
            self.leaf.grad = torch.zeros_like(self.leaf)
        self.leaf.grad[rows].copy_(tile)

    def bounds(self) -> Sequence[Tensor]:
        return () if (gradient := self.leaf.grad) is None else (gradient,)

    def clear(self) -> None:
        self.leaf.grad = None
