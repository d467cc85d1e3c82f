"""A raw table, and the cells of its columns in one spelling, whichever reader they came from."""

import numbers
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import DataError
from .classes import as_text

LINE = "line"  # If a table's index has this name, errors give lines of a file instead of rows.
NUMBER_PATTERN = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
GAPS = frozenset({"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"})
GAPS_AMONG_NUMBERS = GAPS | {"None"}

# Errors name these remedies. The command replaces each with its own flag.
NA_VALUES, DECIMAL = "pandas' na_values", "pandas' decimal and thousands"
AS_CATEGORY = "give it the dtype 'category'"

_DECIMAL_COMMA = re.compile(r"\d,\d")
_INFINITY = re.compile(r"[-+]?inf(?:inity)?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Table:
    """A table's columns as pandas Series, with their ``names`` if they have any.

    ``decimal`` is the mark with which its text writes numbers, if the caller has said so.
    ``gap_marks`` are the caller's own marks for a missing value, beside the usual ones. If it was
    read from a file, errors name that ``path``.
    """

    series: Sequence[Any]
    names: tuple[str, ...] | None
    decimal: str | None = None
    gap_marks: tuple[str, ...] = ()
    path: str = ""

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
            return replace(self, series=[series.take(rows) for series in self.series])
        names = self.names and tuple(self.names[index] for index in rows)
        return replace(self, series=[self.series[index] for index in rows], names=names)

    def cells(self, index: int) -> "Cells":
        series, where = self.series[index], self.where(index)
        if str(series.dtype).startswith("period"):
            series = series.dt.to_timestamp()
        try:
            codes, distinct = series.factorize()
        except TypeError as error:
            raise DataError(f"{where} holds more than one value a row: {error}.") from error
        lines = series.index if series.index.name == LINE else None
        texts, are_numbers = [_text(x) for x in distinct], all(map(_is_number, distinct))
        cells = Cells(where, texts, codes, are_numbers, lines, self.decimal or ".")
        marks = {cells.number(mark) for mark in self.gap_marks} - {None}  # -999 may be -999.0.
        return cells.without(
            [*self.gap_marks, *(x for x in texts if marks and cells.number(x) in marks)]
        )


@dataclass(frozen=True)
class Cells:
    """One column: its distinct values as ``texts``, and for each row the index of its text in
    ``codes``, or -1 for a gap. All work on a column is done once for each distinct value."""

    where: str
    texts: list[str]
    codes: NDArray[np.int64]
    are_numbers: bool  # Whether the column held numbers, and not text that may spell them.
    lines: Any
    decimal: str

    def without(self, gaps: Collection[str]) -> "Cells":
        """Return a copy in which these texts and empty cells are gaps, and equal texts are one."""
        gaps = {"", *gaps}
        kept = dict.fromkeys(text for text in self.texts if text not in gaps)
        places = {text: place for place, text in enumerate(kept)}
        codes = np.array([*(places.get(text, -1) for text in self.texts), -1])[self.codes]
        return replace(self, texts=list(places), codes=codes)

    def counts(self, rows: Any = slice(None)) -> NDArray[np.int64]:
        """Return how many of these rows have each text."""
        return np.bincount(self.codes[rows] + 1, minlength=len(self.texts) + 1)[1:]

    def by_row(self, values: Any) -> NDArray[np.float64]:
        """Return each row's value, given the value of each text. A gap is NaN."""
        return np.append(np.asarray(values, np.float64), np.nan)[self.codes]

    def number(self, text: str) -> float | None:
        """Return the number that a text spells, if it spells one. Booleans are 0 and 1."""
        if self.decimal != ".":
            text = "" if "." in text else text.replace(self.decimal, ".")
        if NUMBER_PATTERN.fullmatch(text) or _INFINITY.fullmatch(text):
            return float(text)
        return {"True": 1.0, "False": 0.0}.get(text)

    @cached_property
    def numbers(self) -> list[float | None]:
        return [self.number(text) for text in self.texts]

    def locate(self, place: int) -> str:
        """Return the first row, or line of a file, that has this text; with -1, the first gap."""
        row = int((self.codes == place).argmax())
        return f"row {row}" if self.lines is None else f"line {self.lines[row]}"

    def first(self, is_bad: NDArray[np.bool_]) -> str:
        """Return the first text that ``is_bad`` and where it stands, for a message."""
        place = int(is_bad.argmax())
        return f"{self.texts[place][:40]!r} in {self.locate(place)}"

    def not_numbers(self, problem: str, or_else: str = "") -> DataError:
        """Return the error for the first text that is not a number, with its likely cause."""
        is_bad = np.array([number is None for number in self.numbers])
        text = self.texts[int(is_bad.argmax())]
        cause = f"a mark for a missing value ({NA_VALUES})"
        if NUMBER_PATTERN.fullmatch(text):
            cause = f"that it has a point, though the decimal mark is {self.decimal!r}"
        elif _DECIMAL_COMMA.search(text):
            cause = f"a decimal comma, or one between thousands ({DECIMAL})"
        elif any(map(str.isdigit, text)) and not text.startswith("#"):  # As in #DIV/0!
            cause = "a unit or a sign beside the number"
        return DataError(
            f"{self.where} {problem}, but holds {self.first(is_bad)}. The likely cause is {cause}. "
            f"Make it numbers{or_else}."
        )


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real | Decimal) and not isinstance(value, bool)


def _text(value: Any) -> str:
    """Return one spelling for a value that one reader gives as 7.0 and another as "7"."""
    if _is_number(value) and abs(value) < 2**53 and value == int(value):
        return str(int(value))
    text = unicodedata.normalize("NFC", as_text(value)).replace("\xa0", " ").strip()
    return text.capitalize() if text.lower() in ("true", "false") else text
