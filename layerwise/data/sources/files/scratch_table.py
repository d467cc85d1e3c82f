"""Keeps a table's columns in a scratch file, so that they take no memory of their own."""

import mmap
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np

from ....core.errors import extra
from ....system import host, limits
from ..buffers import BufferConfig

PIECE_BYTES = 2**21


def stored(pieces: Iterable[Any], buffering: BufferConfig) -> Any:
    """Write Arrow record batches to a file without a name, and return it as a mapped Arrow table.

    It returns ``None`` if there are no rows.
    """
    pa = extra("pyarrow", "tables")

    folder, writer = limits.scratch_folder(buffering.folder), None
    with host.scratch_errors(PIECE_BYTES, folder):
        file = tempfile.TemporaryFile(dir=folder, prefix="layerwise-", buffering=0)  # noqa: SIM115
    with file:
        for piece in filter(len, pieces):
            with host.scratch_errors(file.tell() + piece.nbytes, folder):
                writer = writer or pa.ipc.new_stream(file, piece.schema)
                writer.write_batch(piece)
        if writer is None:
            return None
        writer.close()
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    pa.default_memory_pool().release_unused()
    return pa.ipc.open_stream(pa.py_buffer(mapping)).read_all()


def as_series(column: Any, index: Any, name: str) -> Any:
    """Return an Arrow column as a pandas Series that shares its memory."""
    import pandas as pd

    return pd.Series(pd.arrays.ArrowExtensionArray(column), index, name=name, copy=False)


def as_categories(series: Any) -> Any:
    """Return the Series with the dtype "category". pandas itself would take 8 bytes a row."""
    import pandas as pd

    pa = extra("pyarrow", "tables")
    pc = extra("pyarrow.compute", "tables")

    column = pa.chunked_array(pa.array(series.array))
    values = pc.unique(column).drop_null()
    dtype = np.min_scalar_type(-len(values) - 1)
    codes = [pc.index_in(x, values).fill_null(-1).to_numpy().astype(dtype) for x in column.chunks]
    found = pd.Categorical.from_codes(np.concatenate(codes), values.to_pandas())
    return pd.Series(found, series.index, name=series.name, copy=False)
