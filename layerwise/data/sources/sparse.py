"""Reads SciPy's sparse matrices, which must first be put in row order."""

import importlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .buffers import Buffer, BufferConfig
from .readers import Reader, Rows, indices, pieces

_SORTING_BYTES = 64  # For each stored value, while its piece is sorted by row.


class Sparse(Reader):
    """Reads a sparse matrix as dense rows. Under a budget, its copy in row order is on disk."""

    is_held = False

    def __init__(self, part: Any, buffering: BufferConfig) -> None:
        super().__init__(part)
        self._buffering = buffering

    @cached_property
    def _by_rows(self) -> Any:
        part = self._part
        is_scipys = type(part).__module__.startswith("scipy.") and len(self.shape) == 2
        if is_scipys and self._buffering.is_tight and part.format in ("csc", "coo") and part.nnz:
            return _in_row_order(part, self._buffering)
        return part.tocsr()

    def read(self, rows: Rows) -> NDArray[Any]:
        return np.asarray(self._by_rows[rows].toarray())


def _in_row_order(matrix: Any, buffering: BufferConfig) -> Any:
    """Return a CSC or COO matrix as CSR in buffers, by a counting sort of a piece at a time."""
    # SciPy would copy indices that are wider than they need be.
    index = np.dtype(np.int32 if max(matrix.nnz, *matrix.shape) < 2**31 else np.int64)
    values = Buffer((matrix.nnz,), matrix.dtype, buffering).array
    columns = Buffer((matrix.nnz,), index, buffering).array
    # Entry r + 1 moves from the start of row r to its end as the row is filled.
    edges = Buffer((matrix.shape[0] + 2,), index, buffering).array
    edges[:] = 0
    for _, rows in _entries(matrix):
        distinct, counts = np.unique(rows, return_counts=True)
        edges[2:][distinct] += counts
    np.cumsum(edges, dtype=index, out=edges)
    for span, rows in _entries(matrix):
        order = np.argsort(rows, kind="stable")
        distinct, firsts, counts = np.unique(rows[order], return_index=True, return_counts=True)
        places = np.repeat(edges[1:][distinct] - firsts, counts) + np.arange(len(rows))
        edges[1:][distinct] += counts
        if matrix.format == "coo":
            own = matrix.col[span]
        else:
            entries = indices(span).astype(matrix.indptr.dtype)
            own = np.searchsorted(matrix.indptr, entries, side="right") - 1
        values[places], columns[places] = matrix.data[span][order], own[order]
    csr = importlib.import_module("scipy.sparse").csr_matrix
    return csr((values, columns, edges[:-1]), matrix.shape, copy=False)


def _entries(matrix: Any) -> Iterator[tuple[Rows, NDArray[Any]]]:
    """Yield each piece of the stored values, with the row of each."""
    rows = matrix.row if matrix.format == "coo" else matrix.indices
    return ((span, rows[span]) for span in pieces(slice(0, matrix.nnz), _SORTING_BYTES))
