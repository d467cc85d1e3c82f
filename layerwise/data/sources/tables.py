"""Recognizes a raw table, and reads it as the numbers that its columns encode."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...core.errors import DataError, extra
from ...preprocess.columns import NUMBER, Columns
from ...preprocess.table import Table
from .column_names import positions_of
from .readers import Frame, Reader


def as_table(name: str, part: Any, names: Sequence[str] | None, is_needed: bool) -> Table | None:
    """Return the part as a table, with the columns that have these ``names``.

    Data that can only hold numbers, such as a tensor, gives ``None`` unless a table ``is_needed``.
    """
    table = part if isinstance(part, Table) else _whole_table(name, part, is_needed)
    if table is None or table.names is None:
        return table
    return table.take(np.array(positions_of(name, table.names, names)), axis=1)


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
    is_named = hasattr(part, "columns") or not isinstance(frame.columns, pd.RangeIndex)
    is_series = is_pandas and part.ndim == 1
    names = tuple(map(str, frame.columns)) if is_named and not is_series else None
    return Table([series for _, series in frame.items()], names)


def encoded(name: str, table: Table, columns: Columns) -> Reader:
    """Return a reader that gives one number for each cell, as ``Columns.expand`` takes them."""
    import pandas as pd

    if table.shape[1] != len(columns):
        raise DataError(
            f"the {name} have {table.shape[1]} column(s), but the model was trained on "
            f"{len(columns)}. Give one row as [row]."
        )
    arrays = dict(enumerate(columns.encode(table)))
    reader = Frame(pd.DataFrame(arrays, copy=False), list(arrays))
    reader.columns = table.names
    reader.working_bytes = 8 * len(table) * sum(x.kind != NUMBER for x in columns.each)
    return reader
