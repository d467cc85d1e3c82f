"""Predicts the memory of a pass over any number of rows, from two traces over a few.

A tensor's size is a constant plus some bytes per row, and two traces determine both. Products are
left out of the traces and calculated here, since their memory is all that a layout changes.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from ..backend import devices
from ..storage.gradient import widening_bytes
from ..storage.product import product_bytes
from ..storage.tiles import elements_per_tile
from .memory_trace import MemoryTrace, Use, Work

_ROWS = 2, 3  # With one row, torch skips some copies.
TRACED_STEPS = 48
# In host memory, whatever the device: a tensor's Python object, and its node in autograd's graph.
_GRAPH_BYTES_PER_TENSOR = 600


@dataclass(frozen=True)
class ProductConfig:
    """How a layout treats matrices, by name. Fetched ones are copied to the device by tiles."""

    tile_elements: int
    device: torch.device
    dtype: torch.dtype
    fetched: Collection[str] = ()
    dense_gradients: frozenset[str] = frozenset()
    fetches_gradients: bool = False

    def working_bytes(self, use: Use, rows: int) -> int:
        """Return the peak bytes of an operation. For a product, that includes its result."""
        if use.work is Work.CPU_SCRATCH:
            return rows * use.itemsize if self.device == devices.HOST else 0
        if use.work is Work.GRADIENT:
            tile = elements_per_tile(use.shape, self.tile_elements) * self.dtype.itemsize
            adding = tile * self.fetches_gradients + self.widened(use, rows)
            return adding if use.name in self.dense_gradients else 0
        return product_bytes(
            use.shape,
            rows,
            self.tile_elements,
            (self.dtype.itemsize, use.itemsize),
            transposed=use.work is Work.TRANSPOSED_PRODUCT,
            is_fetched=use.name in self.fetched,
        )

    def widened(self, use: Use, rows: int) -> int:
        """Return the bytes for converting half-precision factors to the model's dtype."""
        itemsizes = self.dtype.itemsize, use.itemsize
        return widening_bytes(use.shape, rows, self.tile_elements, itemsizes)


@dataclass(frozen=True)
class Factors:
    """The size of a matrix's factored gradient, for each row of a batch.

    ``held_bytes`` is for both factors, and ``larger_bytes`` for the larger. Each factor has
    ``rows`` rows. A pass adds to them ``records`` times.
    """

    use: Use
    held_bytes: int
    larger_bytes: int
    rows: int
    records: int


class MemoryProfile:
    """The memory of a pass, as a function of its rows.

    ``stretch`` is how many times longer the real sequences are than the traced ones. On the CPU,
    kernels take ``kernel_bytes`` of scratch memory for any number of rows. They also generate
    ``code_bytes`` of code for each different number of rows.
    """

    def __init__(self, record: Callable[[int], MemoryTrace], stretch: float) -> None:
        # The first step and the last hold less than the others, so the rest must stretch further.
        self._stretch = (stretch * TRACED_STEPS - 2) / (TRACED_STEPS - 2)
        few, more = map(record, _ROWS)
        per_row = -(-np.array(few.sizes) // _ROWS[0])  # If a module's steps depend on the rows.
        if len(more.sizes) == len(few.sizes):
            per_row = np.maximum(0, np.subtract(more.sizes, few.sizes))
        fixed = np.maximum(0, few.sizes - _ROWS[0] * per_row)
        self._sizes = np.stack([self._stretched(fixed), per_row])
        self._numbers, self._signs = np.array(few.changes).T
        self._kept = dict(few.factors)
        self._places: dict[tuple[Use, int], list[int]] = {}
        self.factors: dict[str, Factors] = {}
        for use, notes in few.uses.items():
            for place, rows in notes:
                self._places.setdefault((use, rows // _ROWS[0]), []).append(place)
            if use.work is Work.GRADIENT:
                self.factors[use.name] = self._factors(use, notes)
        self._live: dict[frozenset[str], NDArray[np.int64]] = {}
        self.scalars = len(few.stats)
        self.graph_bytes = int(len(few.sizes) * stretch * _GRAPH_BYTES_PER_TENSOR)
        kernels = few.scratch.values()
        self.has_scratch = any(x.elements for x in kernels)
        self.kernel_bytes = int(stretch * max((x.fixed_bytes for x in kernels), default=0))
        self.code_bytes = int(stretch * sum(x.code_bytes for x in kernels))

    def _stretched(self, fixed_sizes: NDArray[np.int64]) -> NDArray[np.int64]:
        """Scale up the sizes that occur at every time step, as longer sequences have more."""
        _, kinds, counts = np.unique(fixed_sizes, return_inverse=True, return_counts=True)
        factors = np.where(counts[kinds] >= TRACED_STEPS, self._stretch, 1)
        return np.ceil(fixed_sizes * factors).astype(np.int64)

    def _factors(self, use: Use, notes: list[tuple[int, int]]) -> Factors:
        products = sum(count for _, count in notes) // _ROWS[0]
        joined = [products * width * use.itemsize for width in use.shape]
        # A factor may be a view, which keeps the whole of a larger tensor.
        kept = [int(self._sizes[1, list(self._kept[use.name, side])].sum()) for side in (0, 1)]
        return Factors(
            use=use,
            held_bytes=math.ceil(self._stretch * sum(map(max, joined, kept))),
            larger_bytes=math.ceil(self._stretch * max(joined)),
            rows=math.ceil(self._stretch * products),
            records=len(notes),
        )

    def total_bytes(self, rows: int) -> int:
        """Return the size of all the tensors that the pass makes, as if none were freed."""
        fixed, per_row = self._sizes.sum(axis=1)
        return int(fixed + rows * self._stretch * per_row)

    def peak(self, rows: int, products: ProductConfig) -> int:
        """Return the peak bytes, with the factors and autograd gradients that the pass leaves."""
        stretched = rows * self._stretch
        fixed, per_row = self._live_bytes(products.dense_gradients)
        live = fixed + np.ceil(stretched * per_row)
        peaks = [
            int(live[places].max()) + products.working_bytes(use, math.ceil(stretched * count))
            for (use, count), places in self._places.items()
        ]
        return max(int(live.max()), *peaks, 0)

    def _live_bytes(self, dense_gradients: frozenset[str]) -> NDArray[np.int64]:
        """Return the fixed and the per-row bytes in use before each change, and after the last.

        The factors of a factored gradient count as never freed.
        """
        if dense_gradients not in self._live:
            is_kept = np.zeros(self._sizes.shape[1], bool)
            for (name, _), numbers in self._kept.items():
                is_kept[list(numbers)] |= name not in dense_gradients
            signs = np.where(is_kept[self._numbers], np.maximum(self._signs, 0), self._signs)
            steps = np.pad(self._sizes[:, self._numbers] * signs, ((0, 0), (1, 0)))
            self._live[dense_gradients] = steps.cumsum(axis=1)
        return self._live[dense_gradients]
