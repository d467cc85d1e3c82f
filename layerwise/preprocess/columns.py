"""What ``prepare=True`` has learned: how a table's columns become the network's inputs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.serialization import saved_as

NUMBER, DATE, CATEGORY = "number", "date", "category"


@dataclass(frozen=True)
class Column:
    """One column. A number or a date gives one input, in which a gap becomes the ``mean``. A
    category gives one for each of its ``values``, and one for all others. One more marks the gaps
    of a column that ``has_gaps``."""

    kind: str = saved_as("kind", NUMBER)
    mean: float = saved_as("mean", 0.0)
    has_gaps: bool = saved_as("has_gaps", False)
    is_empty: bool = saved_as("is_empty", False)  # In training. So no weight knows its values.
    values: tuple[str, ...] = saved_as("values", ())
    is_day_first: bool | None = saved_as("is_day_first", None)  # If its dates have shown that.

    @property
    def width(self) -> int:
        return 1 + len(self.values) + self.has_gaps


class _Layout(NamedTuple):
    """For each column: its first input, its mean, and what kind of inputs it has."""

    starts: NDArray[np.int64]
    means: NDArray[np.float64]
    others: NDArray[np.int64]
    is_category: NDArray[np.bool_]
    has_gaps: NDArray[np.bool_]
    is_empty: NDArray[np.bool_]


@dataclass(frozen=True)
class Preparation:
    """The columns of a table, in the order of the model's names for them."""

    columns: tuple[Column, ...] = saved_as("columns")

    @cached_property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    @cached_property
    def is_numeric(self) -> bool:
        """Whether all columns are plain numbers."""
        return all(column.kind == NUMBER for column in self.columns)

    @cached_property
    def _layout(self) -> _Layout:
        widths = np.array([column.width for column in self.columns])
        parts = (
            (x.mean, len(x.values), x.kind == CATEGORY, x.has_gaps, x.is_empty)
            for x in self.columns
        )
        return _Layout(widths.cumsum() - widths, *map(np.array, zip(*parts, strict=True)))

    @property
    def is_indicator(self) -> NDArray[np.bool_]:
        """For each input, whether it is only ever 0 or 1."""
        flags = np.ones(self.width, bool)
        flags[self._layout.starts[~self._layout.is_category]] = False
        return flags

    def apply(self, coded: NDArray[Any]) -> NDArray[np.float64]:
        """Return the inputs for rows that hold numbers, NaN for gaps, and for each category the
        place of its value."""
        starts, means, others, is_category, has_gaps, is_empty = self._layout
        rows = coded.reshape(-1, len(self.columns))
        is_gap, inputs = np.isnan(rows) | is_empty, np.zeros((len(rows), self.width))
        filled = np.where(is_gap, np.where(is_category, others + has_gaps, means), rows)
        inputs[:, starts[~is_category]] = filled[:, ~is_category]
        places = starts[is_category] + filled[:, is_category].astype(np.int64)
        np.put_along_axis(inputs, places, 1.0, axis=1)
        inputs[:, (starts + others + 1)[has_gaps]] = is_gap[:, has_gaps]
        return inputs.reshape(*coded.shape[:-1], self.width)
