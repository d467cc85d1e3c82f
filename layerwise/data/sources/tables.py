"""Recognizes a raw table, and reads it as the numbers that its columns encode."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.errors import DataError, extra
from ...preprocess.columns import Column, Columns
from ...preprocess.encoding import SLICE_ROWS, Encoder, needs_encoding
from ...preprocess.table import Table
from .buffers import Buffer, BufferConfig
from .column_names import find_columns, positions_of
from .readers import Frame, Reader, Rows, in_native_order, indices

_BLOCK_CELLS, _MIN_BLOCK_ROWS = 2**20, 256
# A larger encoding is shuffled as a file is. This does not depend on the budget, so that the order
# of the rows does not either.
_ON_DISK_FROM_BYTES = 2**26


def as_table(
    name: str, part: Any, names: Sequence[str] | None, is_needed: bool, types: Columns | None = None
) -> Table | None:
    """Return the part as a table, with the columns that have these ``names``.

    It may lack those that ``types`` does not read. Data that can only hold numbers, such as a
    tensor, gives ``None`` unless a table ``is_needed``.
    """
    table = part if isinstance(part, Table) else _whole_table(name, part, is_needed)
    if table is None or table.names is None:
        return table
    if not (names and types):
        return table.take(np.array(positions_of(name, table.names, names)), axis=1)
    positions_of(
        name, table.names, [x for x, y in zip(names, types.each, strict=True) if y.is_read]
    )
    positions = [position or 0 for position in find_columns(name, table.names, names)]
    return replace(table.take(np.array(positions), axis=1), names=tuple(names))


def _whole_table(name: str, part: Any, is_needed: bool) -> Table | None:
    is_pandas = hasattr(part, "iloc")
    if not (is_pandas or isinstance(part, list | tuple | Mapping | np.ndarray)):
        if is_needed:
            raise DataError(f"the {name} are a {type(part).__name__}, but the model reads a table.")
        return None
    try:
        if not (is_pandas or is_needed or isinstance(part, Mapping)):
            array = np.asarray(part)
            if array.dtype.kind in "biuf" or not 0 < array.ndim <= 2:
                return None
        pd = extra("pandas", "tables")
        frame = part if hasattr(part, "columns") else pd.DataFrame(part).infer_objects()
    except (ValueError, TypeError) as error:
        raise DataError(f"the {name} are no table: {error}. Give one row as [row].") from error
    if not frame.shape[1]:
        raise DataError(f"the {name} have no columns.")
    has_keys = isinstance(part[0] if isinstance(part, list | tuple) else part, Mapping)
    is_named = has_keys or hasattr(part, "columns") or not isinstance(frame.columns, pd.RangeIndex)
    is_series = is_pandas and part.ndim == 1
    names = tuple(map(str, frame.columns)) if is_named and not is_series else None
    return Table([series for _, series in in_native_order(frame).items()], names)


def encoded(
    name: str, table: Table, columns: Columns | None, buffering: BufferConfig | None = None
) -> Reader:
    """Return a reader that gives one number for each cell, as ``Columns.expand`` takes them.

    Without ``columns``, every column must hold numbers.
    """
    columns = columns or Columns((Column(),) * table.shape[1])
    if table.shape[1] != len(columns):
        raise DataError(
            f"the {name} have {table.shape[1]} column(s), but the model was trained on "
            f"{len(columns)}. Give one row as [row]."
        )
    table = replace(table, gap_marks=tuple(dict.fromkeys(columns.gap_marks + table.gap_marks)))
    # Means and gaps are learned from the encoded table, and make no difference to it.
    meanings = tuple(replace(x, mean=0.0, has_gaps=False) for x in columns.each)
    key = table.names, meanings, table.gap_marks, table.decimal
    if key not in table.cache:
        table.cache.clear()
        table.cache[key] = _encode(table, columns, buffering or BufferConfig())
    reader: Reader = copy.copy(table.cache[key])
    reader.columns, reader.table = table.names, table  # type: ignore[attr-defined]
    return reader


def _encode(table: Table, columns: Columns, buffering: BufferConfig) -> Reader:
    import pandas as pd

    encoders = [Encoder(table, index, column) for index, column in enumerate(columns.each)]
    is_converted = [
        needs_encoding(series, column) or table.gap_marks != columns.gap_marks
        for series, column in zip(table.series, columns.each, strict=True)
    ]
    size = 8 * len(table) * sum(is_converted)
    if size <= min(buffering.memory_bytes, _ON_DISK_FROM_BYTES):  # Numbers are not copied.
        triples = zip(encoders, table.series, is_converted, strict=True)
        arrays = [
            encode.all_rows() if is_new else series.array for encode, series, is_new in triples
        ]
        reader = Frame(pd.DataFrame(dict(enumerate(arrays)), copy=False), list(range(len(arrays))))
        reader.working_bytes = size
        return reader
    buffer = Buffer(table.shape, np.dtype(np.float64), buffering)
    step = min(SLICE_ROWS, max(_MIN_BLOCK_ROWS, _BLOCK_CELLS // len(encoders)))
    for rows in (slice(start, start + step) for start in range(0, len(table), step)):
        buffer[rows] = np.column_stack([encode(rows) for encode in encoders])
    return _Buffered(buffer, is_on_disk=size > _ON_DISK_FROM_BYTES)


class _Buffered(Reader):
    """Reads an encoded table from its scratch file."""

    is_held = False
    in_memory = None

    def __init__(self, buffer: Buffer, is_on_disk: bool) -> None:
        super().__init__(buffer.array)
        self._buffer, self.is_on_disk = buffer, is_on_disk

    def read(self, rows: Rows) -> NDArray[Any]:
        return self._buffer[indices(rows)]
