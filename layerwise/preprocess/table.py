"""A raw table: named columns of text or of typed values, which may be far larger than memory."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import DataError
from . import numbers
from .cells import Cells

LINE = "line"  # If a table's index has this name, errors give lines of a file instead of rows.
NUMBER_PATTERN = numbers.PLAIN
SMALL_SAMPLE_ROWS = 2000

# Errors name these remedies. The command replaces each with its own flag.
NA_VALUES = "give na_values= in layerwise.table, or in pandas"
DECIMAL = "give decimal= in layerwise.table, or in pandas"
AS_CATEGORY = "give it the dtype 'category', or name it as categories= in layerwise.table"

_ROW = "row"  # The name of an index that holds the rows' positions in the caller's table.
_SLICE_ROWS, _ROWS_FOR_DECIMALS = 2**17, 200


@dataclass(frozen=True, eq=False)
class Table:
    """A table's columns as pandas Series, with their ``names`` if they have any.

    ``decimal`` is the mark with which its text writes numbers, if the caller has said so.
    ``gap_marks`` are the caller's own marks for a missing value, beside the usual ones. If it was
    read from a file, errors name that ``path``, and a CSV file has a ``separator``.
    """

    series: Sequence[Any]
    names: tuple[str, ...] | None
    decimal: str | None = None
    gap_marks: tuple[str, ...] = ()
    path: str = ""
    separator: str = ""
    # The last encoding of these rows, which all selections of their columns share.
    cache: dict[Any, Any] = field(default_factory=dict, repr=False)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.series[0]), len(self.series)

    def __len__(self) -> int:
        return self.shape[0]

    def where(self, index: int) -> str:
        """Return the words by which a message names a column."""
        column = f"the column {self.names[index]!r}" if self.names else f"column {index}"
        return f"in {self.path}, {column}" if self.path else column

    def take(self, rows: NDArray[np.int64], axis: int = 0) -> "Table":
        """Return these rows, or with ``axis=1`` these columns, as NumPy and pandas do."""
        if not axis:
            return replace(self, series=[_take(x, np.asarray(rows)) for x in self.series], cache={})
        names = self.names and tuple(self.names[index] for index in rows)
        return replace(self, series=[self.series[index] for index in rows], names=names)

    def column(self, index: int, rows: slice | NDArray[np.int64]) -> Any:
        """Return some rows of a column. Their index says where they stand in the whole table."""
        import pandas as pd

        series = self.series[index]
        some = series.iloc[rows] if isinstance(rows, slice) else _take(series, rows)
        if series.index.name == LINE:
            return some
        labels = range(len(series))[rows] if isinstance(rows, slice) else rows
        return some.set_axis(pd.Index(labels, name=_ROW))

    def sample_rows(self, count: int) -> NDArray[np.int64]:
        """Return about ``count`` rows from all over the table, and always the last one."""
        return spread_rows(count, len(self))

    def cells(self, index: int, series: Any) -> Cells:
        """Return the cells of ``series``, which ``column`` gave, less the caller's marks."""
        if str(series.dtype).startswith("period"):
            series = series.dt.to_timestamp()
        try:
            cells = Cells.of(self.where(index), series, series.index.name)
        except (TypeError, NotImplementedError) as error:
            message = f"{self.where(index)} holds more than one value a row: {error}."
            raise DataError(message) from error
        if not self.gap_marks:
            return cells
        marks = {mark.strip().casefold() for mark in self.gap_marks}
        values = {numbers.read(mark).value(self.decimal) for mark in marks} - {None}
        for text, reading in zip(cells.texts, cells.readings, strict=True) if values else ():
            if reading.value(self.decimal) in values:  # -999 may be written -999.0.
                marks.add(text.casefold())
        return cells.without(marks)

    @cached_property
    def shown_decimals(self) -> set[str]:
        """The decimal marks that its columns of numbers prove, between them."""
        shown: set[str] = set()
        rows = self.sample_rows(_ROWS_FOR_DECIMALS)
        for index in (i for i, series in enumerate(self.series) if is_text(series)):
            readings = self.cells(index, self.column(index, rows)).without().readings
            if all(reading[:2] != (None, None) for reading in readings):
                shown |= numbers.shown_decimals(readings)
        return shown

    def digest(self) -> dict[str, str]:
        """Return a hash of sampled cells for each column, by name. Numbers hash alike as text."""
        rows, digests = self.sample_rows(SMALL_SAMPLE_ROWS), {}
        for index in range(len(self.series)):
            cells = self.cells(index, self.column(index, rows)).without()
            pairs = zip(cells.texts, (x.by_point for x in cells.readings), strict=True)
            texts = [x.removesuffix(" 00:00:00") if n is None else repr(n + 0) for x, n in pairs]
            joined = "\0".join(np.array([*texts, ""], object)[cells.codes])
            name = self.names[index] if self.names else str(index)
            digests[name] = hashlib.sha256(joined.encode("utf-8", "surrogatepass")).hexdigest()
        return digests


def is_text(series: Any) -> bool:
    """Return whether a column may hold text, which its dtype does not say to take as written."""
    return series.dtype.kind in "OUST" and not is_literal(series)


def is_literal(series: Any) -> bool:
    return str(series.dtype) == "category"


def spread_rows(count: int, total: int) -> NDArray[np.int64]:
    """Return ``count`` of ``total`` rows in order, ending with the last.

    Each lies at another place in its stretch, so that a pattern in the rows cannot hide from them.
    """
    if total <= count:
        return np.arange(total, dtype=np.int64)
    steps = np.arange(count - 1)
    rows = (steps + steps * 0.6180339887 % 1) * (total - 1) / (count - 1)
    return np.unique(np.append(rows.astype(np.int64), total - 1))


def _take(series: Any, rows: NDArray[np.int64]) -> Any:
    """Take rows a slice at a time, because Arrow would first copy a chunked column whole."""
    import pandas as pd

    if len(series) <= _SLICE_ROWS or not len(rows):
        return series.iloc[: 0 if not len(rows) else None].take(rows)
    order = np.argsort(rows, kind="stable")
    starts, firsts = np.unique(rows[order] // _SLICE_ROWS * _SLICE_ROWS, return_index=True)
    groups = zip(starts, np.split(rows[order], firsts[1:]), strict=True)
    parts = [series.iloc[start : start + _SLICE_ROWS].take(some - start) for start, some in groups]
    return pd.concat(parts).take(np.argsort(order))
