"""What each column of a table means, and how it becomes the network's inputs.

There are two steps. ``encode`` turns each cell into one number, once for the whole table.
``expand`` fills the gaps and makes categories one-hot, a batch at a time.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.errors import DataError, warn
from ..core.serialization import saved_as
from . import dates
from .table import GAPS, GAPS_AMONG_NUMBERS, NUMBER_PATTERN, Cells, Table

NUMBER, DATE, CATEGORY = "number", "date", "category"


@dataclass(frozen=True)
class Column:
    """The meaning of one column.

    A number or a date has one input, and a gap there is filled with the ``mean``. A category has an
    input for each of its ``values``, and one that all other values share. If the column
    ``has_gaps``, one more input marks them.
    """

    kind: str = saved_as("kind", NUMBER)
    mean: float = saved_as("mean", 0.0)
    has_gaps: bool = saved_as("has_gaps", False)
    is_empty: bool = saved_as("is_empty", False)  # It had no values in training, and is ignored.
    values: tuple[str, ...] = saved_as("values", ())
    is_day_first: bool | None = saved_as("is_day_first", None)  # None if no date has shown it.

    def __post_init__(self) -> None:
        is_known = self.kind == CATEGORY or (self.kind in (NUMBER, DATE) and not self.values)
        if not (is_known and math.isfinite(self.mean)):
            raise ValueError("it has a column of an unknown kind, or without a mean")

    @property
    def width(self) -> int:
        """The number of its inputs."""
        return 1 + len(self.values) + self.has_gaps

    def encode(self, cells: Cells) -> NDArray[np.float64]:
        """Return a number for each row: its value, its seconds since 1970, or the index of its
        category. A gap is NaN."""
        if self.kind == CATEGORY:
            return cells.by_row(self._indices(cells))
        cells = cells.without(GAPS_AMONG_NUMBERS)
        return cells.by_row(_finite_numbers(cells) if self.kind == NUMBER else self._seconds(cells))

    def _indices(self, cells: Cells) -> list[float]:
        indices = {text: index for index, text in enumerate(self.values)}
        # Another program may have written 007 as 7.0, or True as 1.
        numbers = [cells.number(text) for text in self.values]
        counts = Counter(numbers)
        by_number = {x: i for i, x in enumerate(numbers) if x is not None and counts[x] == 1}
        lowered = {text.lower(): text for text in self.values}
        if odd := next((x for x in cells.texts if x not in indices and x.lower() in lowered), None):
            warn(
                f"{cells.where} holds {odd[:40]!r}, which counts as an unseen value. The model "
                f"knows {lowered[odd.lower()][:40]!r}."
            )

        def index_of_other(text: str) -> float:
            number = cells.number(text)
            if number is not None and number in by_number:
                return by_number[number]
            return math.nan if text in GAPS else len(indices)

        return [indices[text] if text in indices else index_of_other(text) for text in cells.texts]

    def _seconds(self, cells: Cells) -> NDArray[np.float64]:
        is_day_first = dates.is_day_first(cells.where, cells.texts, self.is_day_first)
        times = dates.parse(cells.texts, is_day_first)
        if np.isnan(times).any():
            raise DataError(
                f"{cells.where} holds dates, but also {cells.first(np.isnan(times))}. Mend it, or "
                "leave it empty."
            )
        return times


def _finite_numbers(cells: Cells) -> NDArray[np.float64]:
    if None in cells.numbers:
        raise cells.not_numbers("must hold numbers")
    numbers = np.array(cells.numbers, np.float64)
    if (is_infinite := np.isinf(numbers)).any():
        raise DataError(
            f"{cells.where} holds {cells.first(is_infinite)}, which is infinite. Mend it, or leave "
            "it empty."
        )
    return numbers


class _Layout(NamedTuple):
    """The columns' fields as arrays, so that ``expand`` needs no loop over the columns."""

    starts: NDArray[np.int64]  # The index of each column's first input.
    means: NDArray[np.float64]
    value_counts: NDArray[np.int64]
    is_category: NDArray[np.bool_]
    has_gaps: NDArray[np.bool_]
    is_empty: NDArray[np.bool_]


@dataclass(frozen=True)
class Columns:
    """One ``Column`` for each input name, and the caller's own marks for a missing value."""

    each: tuple[Column, ...] = saved_as("each")
    gap_marks: tuple[str, ...] = saved_as("gap_marks", ())

    def __len__(self) -> int:
        return len(self.each)

    @cached_property
    def width(self) -> int:
        """The number of inputs that the network has."""
        return sum(column.width for column in self.each)

    @cached_property
    def is_numeric(self) -> bool:
        """Whether all columns are plain numbers, so that an array needs no ``encode``."""
        return all(column.kind == NUMBER for column in self.each)

    @cached_property
    def _layout(self) -> _Layout:
        widths = np.array([column.width for column in self.each])
        fields = (
            (x.mean, len(x.values), x.kind == CATEGORY, x.has_gaps, x.is_empty) for x in self.each
        )
        return _Layout(widths.cumsum() - widths, *map(np.array, zip(*fields, strict=True)))

    @property
    def is_indicator(self) -> NDArray[np.bool_]:
        """For each input, whether it is only ever 0 or 1."""
        flags = np.ones(self.width, bool)
        flags[self._layout.starts[~self._layout.is_category]] = False
        return flags

    def encode(self, table: Table) -> list[Any]:
        """Return an array of numbers for each column. Columns of numbers are not copied."""
        table = replace(table, gap_marks=(*self.gap_marks, *table.gap_marks))
        encoded = []
        for index, (series, column) in enumerate(zip(table.series, self.each, strict=True)):
            if column.kind == NUMBER and series.dtype.kind in "biuf":
                encoded.append(series.array)
            elif column.kind == DATE and series.dtype.kind in "Mm":
                encoded.append(dates.seconds(series))
            else:
                encoded.append(column.encode(table.cells(index)))
        return encoded

    def expand(self, encoded: NDArray[Any]) -> NDArray[np.float64]:
        """Return the network's inputs, before scaling, for rows of encoded cells."""
        starts, means, counts, is_category, has_gaps, is_empty = self._layout
        rows = encoded.reshape(-1, len(self))
        is_gap, inputs = np.isnan(rows) | is_empty, np.zeros((len(rows), self.width))
        for mark in filter(NUMBER_PATTERN.fullmatch, self.gap_marks):
            is_gap |= (rows == float(mark)) & ~is_category
        filled = np.where(is_gap, np.where(is_category, counts + has_gaps, means), rows)
        inputs[:, starts[~is_category]] = filled[:, ~is_category]
        places = starts[is_category] + filled[:, is_category].astype(np.int64)
        np.put_along_axis(inputs, places, 1.0, axis=1)
        inputs[:, (starts + counts + 1)[has_gaps]] = is_gap[:, has_gaps]
        return inputs.reshape(*encoded.shape[:-1], self.width)
