"""Cuts a tensor into tiles: runs of whole rows."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

# For passes whose result does not depend on the tile size, such as copies.
COPY_ELEMENTS = 2**18
ALL_ROWS = slice(None)


def spans(rows: int, size: int) -> list[slice]:
    """Cut ``range(rows)`` into slices of ``size``. The last may be shorter."""
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


@functools.lru_cache(maxsize=1024)
def rows_per_tile(shape: tuple[int, ...], elements: int) -> int:
    """Return the number of rows that hold about ``elements``, and at least one.

    With a multiple of 16 rows, every tile starts on a 64-byte boundary, as a copy of it would. The
    rounding in BLAS depends on alignment, so this keeps results the same wherever a store lives.
    """
    rows = max(1, elements // math.prod(shape[1:]))
    return min(shape[0], rows if rows < 16 else rows - rows % 16)


@functools.lru_cache(maxsize=1024)
def elements_per_tile(shape: tuple[int, ...], elements: int) -> int:
    """Return the size of the largest of ``tiles(shape, elements)``."""
    return rows_per_tile(shape, elements) * math.prod(shape[1:])


def tile_spans(shape: tuple[int, ...], elements: int = COPY_ELEMENTS) -> list[slice]:
    """Return the rows of each tile of about ``elements``."""
    return spans(shape[0], rows_per_tile(shape, elements))


@functools.lru_cache(maxsize=256)
def tiles(shape: tuple[int, ...], elements: int = COPY_ELEMENTS) -> tuple[slice, ...]:
    """Return ``tile_spans``, or ``ALL_ROWS`` if there is only one tile, which saves slicing."""
    found = tile_spans(shape, elements) if math.prod(shape) > 1 else []
    return tuple(found) if len(found) > 1 else (ALL_ROWS,)


def rows_of(tensor: Tensor, rows: slice | Tensor) -> Tensor:
    """Return ``tensor[rows]``, without the cost of slicing for ``ALL_ROWS``."""
    return tensor if rows is ALL_ROWS else tensor[rows]


def from_blocks(rows: slice, total: int, size: int, block: Callable[[int], Tensor]) -> Tensor:
    """Return ``rows`` of a tensor of ``total`` rows, which ``block`` makes ``size`` at a time."""
    start, stop, _ = rows.indices(total)
    first = start // size
    blocks = [block(index) for index in range(first, -(-stop // size))]
    joined = torch.cat(blocks) if len(blocks) > 1 else blocks[0]
    return joined[start - first * size : stop - first * size]
