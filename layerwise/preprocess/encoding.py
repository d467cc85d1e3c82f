"""Turns each cell of a table into one number, as its ``Column`` says.

A cell's number depends only on that cell and on what training has saved. Other rows can settle a
spelling that training never saw, or cause a refusal, but they never change a reading.
"""

import contextlib
from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import DataError
from . import dates, numbers
from .cells import GAPS, Cells
from .classes import fold, unique_by
from .columns import CATEGORY, DATE, IGNORED, NUMBER, Column
from .table import DECIMAL, NA_VALUES, SMALL_SAMPLE_ROWS, Table, is_text

SLICE_ROWS = 2**16
_USUAL_GAPS = ["", "NA", "N/A", "NaN", "NULL", "null", "None"]
_ENOUGH_TO_JUDGE = 10


def needs_encoding(series: Any, column: Column) -> bool:
    """Return whether a column has to be converted, or is the numbers that it stands for already."""
    is_plain = column.kind in (NUMBER, IGNORED) and not column.most_percent
    return not (is_plain and series.dtype.kind in "biuf")


class Encoder:
    """Reads one column of one table, any rows at a time."""

    def __init__(self, table: Table, index: int, column: Column) -> None:
        self._table, self._index, self._column = table, index, column

    def all_rows(self, out: NDArray[np.float64] | None = None) -> NDArray[np.float64]:
        values = np.empty(len(self._table)) if out is None else out
        for start in range(0, len(values), SLICE_ROWS):
            values[start : start + SLICE_ROWS] = self(slice(start, start + SLICE_ROWS))
        return values

    def __call__(self, rows: slice | NDArray[np.int64]) -> NDArray[np.float64]:
        """Return each row's value, its seconds, or the index of its category. A gap is NaN."""
        column, series = self._column, self._table.column(self._index, rows)
        if not column.is_read:
            return np.full(len(series), np.nan)
        if column.kind == NUMBER:
            return self._numbers(series)
        if column.kind == CATEGORY:
            cells = self._table.cells(self._index, series)
            return cells.by_row([self._category(text) for text in cells.texts])
        times = self._seconds(series)
        return (
            np.where(dates.is_stand_in(times), np.nan, times) if column.drops_stand_ins else times
        )

    def _cells(self, series: Any) -> Cells:
        return self._table.cells(self._index, series).without()

    @cached_property
    def _sample(self) -> Any:
        return self._table.column(self._index, self._table.sample_rows(SMALL_SAMPLE_ROWS))

    # Categories.

    @cached_property
    def _lookups(self) -> tuple[dict[str, int], dict[Any, int], dict[Any, int]]:
        values = self._column.values
        exact = {text: index for index, text in enumerate(values)}
        return exact, unique_by(fold, values), unique_by(_small_number, values)

    def _category(self, text: str) -> float:
        """Match a text exactly, or in another letter case, or as another program has written its
        number, such as 7.0 for 007. The last two count only if a single value fits."""
        exact, by_fold, by_number = self._lookups
        if text in exact:
            return exact[text]
        index = by_fold.get(fold(text), by_number.get(_small_number(text)))
        if index is None:
            return np.nan if text.casefold() in GAPS else len(exact)
        return index

    # Numbers.

    def _numbers(self, series: Any) -> NDArray[np.float64]:
        is_typed = series.dtype.kind in "biuf"
        values = series.to_numpy(np.float64, na_value=np.nan) if is_typed else None
        if values is None and (values := self._plain_numbers(series)) is None:
            cells = self._cells(series)
            values = read_numbers(cells, self.decimal, self._column.unit)
            is_bare = np.array([not reading.unit for reading in cells.readings], bool)
            values[is_bare] = self._with_unit(values[is_bare])
            return cells.by_row(values)
        marks = [numbers.read(x.strip()).value(self._table.decimal) for x in self._table.gap_marks]
        if marks:
            values = np.where(np.isin(values, np.array(marks, float)), np.nan, values)
        return self._with_unit(np.asarray(values))

    def _with_unit(self, bare: NDArray[np.float64]) -> NDArray[np.float64]:
        """A spreadsheet stores 60% as 0.6, so that is what a number without the sign means."""
        if not (most := self._column.most_percent):
            return bare
        if (is_large := np.abs(100 * bare) > 2 * most).any():
            raise DataError(
                f"{self._table.where(self._index)} holds percentages, and {bare[is_large][0]:g} "
                "has no % sign. Add it, or write a share, such as 0.6 for 60%."
            )
        return (100 * bare).round(10)

    def _plain_numbers(self, series: Any) -> NDArray[np.float64] | None:
        """Read plain numbers in Arrow, which is fifty times as fast. Return ``None`` for others."""
        if not _is_arrow_text(series) or self.decimal is None:
            return None
        if self.decimal == ",":
            if series.str.contains(".", regex=False).any():
                return None
            series = series.str.replace(",", ".", regex=False)
        values = _cast(series, "float64")
        return None if values is None or np.isinf(values).any() else values

    @cached_property
    def decimal(self) -> str | None:
        """The decimal mark of this column in this table, or ``None`` if that is in doubt."""
        table, column = self._table, self._column
        if table.decimal:
            return table.decimal
        cells = self._cells(self._sample)
        pairs = zip(cells.texts, cells.readings, strict=True)
        unclear = [text for text, reading in pairs if reading.is_ambiguous]
        shown = numbers.shown_decimals(cells.readings)
        if not unclear:
            return next(iter(shown)) if len(shown) == 1 else column.decimal if not shown else "."
        mark, shown = "." if "." in unclear[0] else ",", shown or table.shown_decimals
        is_known = mark in column.seen_marks
        if len(shown) == 1:
            return None if is_known and column.decimal not in shown else next(iter(shown))
        if is_known:
            return column.decimal
        return _guess_decimal(cells, mark, len(unclear), table.separator)

    # Dates and times.

    def _seconds(self, series: Any) -> NDArray[np.float64]:
        column = self._column
        if series.dtype.kind == "m" or (series.dtype.kind == "M" and column.kind == DATE):
            return dates.seconds(series)
        is_iso = column.kind == DATE and _is_arrow_text(series) and not self._table.gap_marks
        if is_iso and (times := _cast(series, "timestamp[us]")) is not None:
            return np.asarray((times - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
        cells = self._cells(series)
        if column.kind == DATE:
            order = dates.is_day_first(cells.where, cells.texts, self._is_day_first)
            found = dates.parse(cells.where, cells.texts, order)
        else:
            found = np.array([dates.time_of_day(text) for text in cells.texts], np.float64)
        if np.isnan(found).any():
            raise DataError(
                f"{cells.where} holds {column.kind}s, but also "
                f"{cells.show(int(np.isnan(found).argmax()))}. Mend it, or leave it empty."
            )
        return cells.by_row(found)

    @cached_property
    def _is_day_first(self) -> bool | None:
        if self._column.is_day_first is not None:
            return self._column.is_day_first
        cells = self._cells(self._sample)
        return dates.is_day_first(cells.where, cells.texts, None)


def learn_spelling(table: Table, index: int, cells: Cells) -> Column:
    """Return a column of numbers, with the decimal mark and the unit that ``cells`` show."""
    units = Counter(reading.unit for reading in cells.readings if reading.unit)
    column = Column(NUMBER, unit=max(units, key=units.__getitem__, default=""))
    marks = "".join(mark for mark in ".," if any(mark in text for text in cells.texts))
    decimal = Encoder(table, index, column).decimal
    values = read_numbers(cells, decimal, column.unit)  # If the mark is in doubt, this says so.
    if column.unit == "%":
        signed = np.abs(values[[bool(reading.unit) for reading in cells.readings]])
        column = replace(column, most_percent=float(signed.max()))
    return replace(column, decimal=decimal or ".", seen_marks=marks)


def _guess_decimal(cells: Cells, mark: str, unclear: int, separator: str) -> str | None:
    """Return the decimal mark where every ``mark`` has three digits after it, as in 2.500."""
    other = "," if mark == "." else "."
    whole = [
        abs(int(text)) for text in cells.texts if text.lstrip("-").isdecimal() and len(text) < 20
    ]
    if whole and max(whole) >= 1000:  # Thousands are not marked here.
        return mark
    # A program that writes 980 without decimals would not write all the others with three.
    if len(whole) >= 3 and unclear >= _ENOUGH_TO_JUDGE:
        return other
    # Decimal commas go with semicolons, and never with commas between the cells.
    return "." if separator == "," or (mark == "." and separator != ";") else None


def read_numbers(cells: Cells, decimal: str | None, unit: str) -> NDArray[np.float64]:
    """Return the value of each text. Raise for one that is unclear, infinite or no number."""
    values = np.array([reading.value(decimal) for reading in cells.readings], np.float64)
    has_other_unit = [x.unit not in ("", unit) for x in cells.readings]
    if (is_bad := np.isnan(values) | np.array(has_other_unit, bool)).any():
        raise not_numbers(cells, int(is_bad.argmax()), "must hold numbers", decimal, unit)
    if np.isinf(values).any():
        raise DataError(
            f"{cells.where} holds {cells.show(int(np.isinf(values).argmax()))}, which is infinite. "
            "Mend it, or leave it empty."
        )
    return values


def not_numbers(
    cells: Cells,
    place: int,
    problem: str,
    decimal: str | None = None,
    unit: str = "",
    tail: str = "",
) -> DataError:
    """Return the error for a text that cannot be read as a number, with its likely cause."""
    text, reading = cells.texts[place], cells.readings[place]
    if reading.is_ambiguous and not decimal:
        return DataError(
            f"{cells.where} holds numbers such as {cells.show(place)}, which may be "
            f"{reading.by_point:g} or {reading.by_comma:g}. Say which decimal mark they have "
            f"({DECIMAL})."
        )
    if reading[:2] != (None, None) and reading.unit not in ("", unit):
        cause = f"its unit, since the other numbers have {repr(unit) if unit else 'none'}"
    elif reading[:2] != (None, None):
        own = "comma" if decimal == "." else "point"
        cause = f"that it has a {own}, though the decimal mark is {decimal!r} ({DECIMAL})"
    elif len(cells.texts) > 1 and all(x[:2] == (None, None) for x in cells.readings):
        cause = "that it holds categories or dates, which need a new model of 'auto' inputs"
    elif np.array_equal(np.flatnonzero(cells.codes == place), [0]) and text.isalpha():
        cause = f"a row of units below the header, or a mark for a missing value ({NA_VALUES})"
    elif any(map(str.isdigit, text)) and not text.startswith("#"):  # As in #DIV/0!
        cause = "a unit or a sign beside the number"
    else:
        cause = f"a mark for a missing value ({NA_VALUES})"
    return DataError(
        f"{cells.where} {problem}, but holds {cells.show(place)}. The likely cause is {cause}. "
        f"Make it numbers{tail}."
    )


def _small_number(text: str) -> float | None:
    """Return a text's plain value, unless it is too large for a float to tell it from the next."""
    value = {"True": 1.0, "False": 0.0}.get(
        text, float(text) if numbers.PLAIN.fullmatch(text) else None
    )
    return value if value is not None and abs(value) < 2**53 else None


def _is_arrow_text(series: Any) -> bool:
    is_arrow = getattr(series.dtype, "storage", "") == "pyarrow"
    return is_arrow and is_text(series) and "str" in str(series.dtype)


def _cast(series: Any, arrow_type: str) -> NDArray[Any] | None:
    """Return Arrow text as this type, with the usual gaps, or ``None`` if a cell does not fit."""
    for masks_gaps in False, True:
        texts = series.mask(series.isin(_USUAL_GAPS)) if masks_gaps else series
        with contextlib.suppress(ValueError):
            return np.asarray(texts.array.__arrow_array__().cast(arrow_type).to_numpy())
    return None
