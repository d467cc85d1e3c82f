"""What each column of a table means, and how its numbers become the network's inputs.

There are two steps. ``encoding.py`` turns each cell into one number, once for the whole table.
``Columns.expand`` then fills the gaps and makes categories one-hot, a batch at a time.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.serialization import saved_as
from . import dates, numbers

NUMBER, DATE, TIME, CATEGORY, IGNORED = "number", "date", "time", "category", "ignored"
CYCLE_WIDTHS = {"day": 2, "week": 7, "year": 2}


@dataclass(frozen=True)
class Column:
    """The meaning of one column, as its first training decided it.

    A number, a date or a time has one input, and a gap there is filled with the ``mean``. A
    category has an input for each of its ``values``, and one that rarer values share. If the column
    ``has_gaps``, one more input marks them. An ignored column has none.
    """

    kind: str = saved_as("kind", NUMBER)
    mean: float = saved_as("mean", 0.0)
    has_gaps: bool = saved_as("has_gaps", False)
    is_empty: bool = saved_as("is_empty", False)  # It taught nothing, so its cells are not read.

    # For numbers as text: the decimal mark, the marks that training saw, and any unit.
    decimal: str = saved_as("decimal", ".")
    seen_marks: str = saved_as("seen_marks", "")
    unit: str = saved_as("unit", "")
    most_percent: float = saved_as("most_percent", 0.0)  # Of a column whose unit is %.

    # For dates and times. Each of the ``cycles`` adds inputs, such as the weekday.
    is_day_first: bool | None = saved_as("is_day_first", None)  # None if no date has shown it.
    cycles: tuple[str, ...] = saved_as("cycles", ())
    drops_stand_ins: bool = saved_as("drops_stand_ins", False)  # Whether 9999-12-31 is a gap.
    came_as_numbers: bool = saved_as("came_as_numbers", False)  # Such as 20241231.

    # For categories. If the input for rare values was never trained, an unknown value gets the
    # ``mixture`` instead: each known value's share of the training rows.
    values: tuple[str, ...] = saved_as("values", ())
    mixture: tuple[float, ...] = saved_as("mixture", ())

    def __post_init__(self) -> None:
        is_known = self.kind == CATEGORY or (
            self.kind in (NUMBER, DATE, TIME, IGNORED) and not self.values
        )
        is_known &= len(self.mixture) in (0, len(self.values)) and self.decimal in (".", ",")
        is_known &= set(self.cycles) <= (
            CYCLE_WIDTHS.keys() if self.kind in (DATE, TIME) else set()
        )
        if not (is_known and all(map(math.isfinite, (self.mean, *self.mixture)))):
            raise ValueError("it has a column of an impossible kind")

    @property
    def width(self) -> int:
        """The number of its inputs."""
        if self.kind == IGNORED:
            return 0
        return 1 + len(self.values) + sum(CYCLE_WIDTHS[x] for x in self.cycles) + self.has_gaps

    @property
    def is_read(self) -> bool:
        """Whether its cells make any difference."""
        return self.kind != IGNORED and not self.is_empty


class Layout(NamedTuple):
    """The columns' fields as arrays, so that ``expand`` needs no loop over columns of numbers."""

    starts: NDArray[np.int64]  # The index of each column's first input.
    gap_inputs: NDArray[np.int64]  # The index of its last, which marks the gaps if it has any.
    means: NDArray[np.float64]
    is_scalar: NDArray[np.bool_]
    has_gaps: NDArray[np.bool_]
    is_unread: NDArray[np.bool_]


@dataclass(frozen=True)
class Columns:
    """One ``Column`` for each input name, and the caller's own marks for a missing value.

    The network gets the columns in this ``order``, or if it is empty as they are listed.
    """

    each: tuple[Column, ...] = saved_as("each")
    gap_marks: tuple[str, ...] = saved_as("gap_marks", ())
    order: tuple[int, ...] = saved_as("order", ())

    def __post_init__(self) -> None:
        if self.order and sorted(self.order) != list(range(len(self.each))):
            raise ValueError("it has an impossible order of columns")

    def __len__(self) -> int:
        return len(self.each)

    @cached_property
    def width(self) -> int:
        """The number of inputs that the network has."""
        return sum(column.width for column in self.each)

    @cached_property
    def is_numeric(self) -> bool:
        """Whether it reads only plain numbers, so that an array needs no encoding."""
        return all(x.kind in (NUMBER, IGNORED) and not x.most_percent for x in self.each)

    @cached_property
    def numeric_gap_marks(self) -> list[float]:
        values = (numbers.read(mark.strip()).value(None) for mark in self.gap_marks)
        return [value for value in values if value is not None]

    @cached_property
    def layout(self) -> Layout:
        widths, order = (
            np.array([x.width for x in self.each]),
            np.array(self.order or range(len(self))),
        )
        ends = widths[order].cumsum()[np.argsort(order)]
        fields = (
            (x.mean, x.kind not in (CATEGORY, IGNORED), x.has_gaps and x.width > 0, not x.is_read)
            for x in self.each
        )
        return Layout(ends - widths, ends - 1, *map(np.array, zip(*fields, strict=True)))

    @property
    def is_indicator(self) -> NDArray[np.bool_]:
        """For each input, whether it lies between -1 and 1 already, as a one-hot input does."""
        flags = np.ones(self.width, bool)
        flags[self.layout.starts[self.layout.is_scalar]] = False
        return flags

    @cached_property
    def _with_several_inputs(self) -> list[int]:
        return [i for i, column in enumerate(self.each) if column.kind == CATEGORY or column.cycles]

    def is_gap(self, rows: NDArray[Any]) -> NDArray[np.bool_]:
        """Return whether each of these encoded cells is missing."""
        is_gap: NDArray[np.bool_] = np.isnan(rows) | self.layout.is_unread
        if marks := self.numeric_gap_marks:
            is_gap |= np.isin(rows, marks) & [column.kind == NUMBER for column in self.each]
        return is_gap

    def expand(self, encoded: NDArray[Any]) -> NDArray[np.float64]:
        """Return the network's inputs, before scaling, for rows of encoded cells."""
        starts, gap_inputs, means, is_scalar, has_gaps, _ = self.layout
        rows = encoded.reshape(-1, len(self))
        is_gap, inputs = self.is_gap(rows), np.zeros((len(rows), self.width))
        inputs[:, starts[is_scalar]] = np.where(is_gap, means, rows)[:, is_scalar]
        inputs[:, gap_inputs[has_gaps]] = is_gap[:, has_gaps]
        for index in self._with_several_inputs:
            column, start = self.each[index], starts[index]
            fill = _one_hot if column.kind == CATEGORY else _cycles
            fill(column, rows[:, index], is_gap[:, index], inputs[:, start : start + column.width])
        return inputs.reshape(*encoded.shape[:-1], self.width)


def _one_hot(
    column: Column, codes: NDArray[Any], is_gap: NDArray[np.bool_], inputs: NDArray[Any]
) -> None:
    rare = len(column.values)
    places = np.where(is_gap, rare + column.has_gaps, codes).astype(np.int64)
    inputs[np.arange(len(places)), places] = 1
    if column.mixture:
        inputs[places == rare, : rare + 1] = *column.mixture, 0


def _cycles(
    column: Column, times: NDArray[Any], is_gap: NDArray[np.bool_], inputs: NDArray[Any]
) -> None:
    """Fill the inputs after the first: a one-hot weekday, and other cycles as sine and cosine."""
    start, rows = 1, np.flatnonzero(~is_gap)
    for cycle in column.cycles:
        if cycle == "week":
            inputs[rows, start + (times[rows] // dates.DAY % 7).astype(np.int64)] = 1
        else:
            angles = 2 * np.pi * (times[rows] / (dates.DAY if cycle == "day" else dates.YEAR) % 1)
            inputs[rows, start], inputs[rows, start + 1] = np.sin(angles), np.cos(angles)
        start += CYCLE_WIDTHS[cycle]
