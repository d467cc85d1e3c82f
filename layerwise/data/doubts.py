"""Warns of data that can be used as it is, but is probably not what the caller meant."""

from typing import Any

import numpy as np

from ..core.errors import warn
from ..preprocess.columns import CATEGORY, Columns
from .sources.source import Source

_ROWS_TO_READ, _FEWEST_GAPS = 256, 10


def warn_of_unknown_columns(source: Source, columns: Columns) -> None:
    """Name the columns in whose first rows the model knows no value, and so learns nothing."""
    if source.shape[0] < 2 or source.shape[1:] != (len(columns),) or not source.reader.columns:
        return
    rows = source.read(slice(0, min(source.shape[0], _ROWS_TO_READ))).astype(np.float64)
    is_empty = np.count_nonzero(columns.is_gap(rows), axis=0) >= max(len(rows), _FEWEST_GAPS)
    for index, column in enumerate(columns.each):
        is_new = column.kind == CATEGORY and (rows[:, index] == len(column.values)).all()
        if column.is_read and (
            (is_new and column.mixture) or (is_empty[index] and not column.has_gaps)
        ):
            known = f" It knows such values as {list(column.values[:3])}." if is_new else ""
            warn(
                f"the column {source.reader.columns[index]!r} has no value that the model knows, "
                f"in its first {len(rows)} rows.{known}"
            )


def warn_of_other_order(x: Any, y: Any) -> None:
    """Rows go by position. Say so if pandas would have paired them differently."""
    if not (hasattr(x, "iloc") and hasattr(y, "iloc")) or x.index.equals(y.index):
        return
    if len(x) == len(y) and x.index.is_unique and x.index.isin(y.index).all():
        warn(
            "the inputs and the targets have the same index in different orders, and are paired by "
            "position. To pair them by the index, give y.loc[x.index]."
        )
