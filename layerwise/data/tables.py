"""Tells what each column of a raw table holds, and codes it as numbers."""

import numbers
import re
import unicodedata
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.errors import DataError, extra, warn
from ..preprocess.columns import CATEGORY, DATE, NUMBER, Column
from ..preprocess.names import as_text
from . import dates
from .sources.columns import positions_of
from .sources.readers import Frame, Reader

MAX_VALUES = 256  # Of a category. Each is an input, and the least common share one.
LINE = "line"  # The name of an index that holds the rows' lines in a file, for errors to give.
# Remedies, for which the command puts its flags.
NA_VALUES, DECIMAL = "pandas' na_values", "pandas' decimal and thousands"
AS_CATEGORY = "give it the dtype 'category'"
_ROWS_TO_JUDGE = 20
_MANY_CODES, _FEW_STRAYS = 20, 10
_WRITTEN_NUMBER = re.compile(r"[-+(]?[$€£]? ?[-+]?[.,]?\d[\d.,' \xa0]*(?:e[-+]?\d+)?[%€$)]?", re.I)
_DECIMAL_COMMA = re.compile(r"\d,\d")


class Table(NamedTuple):
    """A table's columns, as pandas Series, and their names if they have any."""

    series: list[Any]
    names: tuple[str, ...] | None

    def where(self, index: int) -> str:
        return f"the column {self.names[index]!r}" if self.names else f"column {index}"


def as_table(name: str, part: Any, names: Sequence[str] | None, is_needed: bool) -> Table | None:
    """Return the columns with these ``names``. Unless a table ``is_needed``, return ``None`` for
    data that can only hold numbers."""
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
    if not is_named or (is_pandas and part.ndim == 1):
        return Table([frame.iloc[:, i] for i in range(frame.shape[1])], None)
    positions = positions_of(name, frame.columns, names)
    found = tuple(str(frame.columns[i]) for i in positions)
    return Table([frame.iloc[:, i] for i in positions], found)


class _Cells(NamedTuple):
    """A column's distinct values as text, and the number of each row's, which is -1 in a gap."""

    texts: list[str]
    codes: NDArray[np.int64]
    are_numbers: bool
    lines: Any

    @classmethod
    def of(cls, where: str, series: Any) -> "_Cells":
        if str(series.dtype).startswith("period"):
            series = series.dt.to_timestamp()
        try:
            codes, distinct = series.factorize()
        except TypeError as error:
            raise DataError(f"{where} holds more than one value a row: {error}.") from error
        spelled = [_text(value) for value in distinct]
        places = {text: place for place, text in enumerate(dict.fromkeys(filter(None, spelled)))}
        codes = np.array([*(places.get(text, -1) for text in spelled), -1])[codes]
        lines = series.index if series.index.name == LINE else None
        return cls(list(places), codes, all(map(_is_number, distinct)), lines)

    def counts(self, rows: Any = slice(None)) -> NDArray[np.int64]:
        return np.bincount(self.codes[rows] + 1, minlength=len(self.texts) + 1)[1:]

    def of_rows(self, values: Any) -> NDArray[np.float64]:
        """Return each row's value, given that of each text."""
        return np.append(np.asarray(values, np.float64), np.nan)[self.codes]

    def first(self, is_bad: NDArray[np.bool_]) -> str:
        """Describe the first of these texts."""
        place = int(is_bad.argmax())
        row = int((self.codes == place).argmax())
        where = f"row {row}" if self.lines is None else f"line {self.lines[row]}"
        return f"{self.texts[place][:40]!r} in {where}"


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real | Decimal) and not isinstance(value, bool)


def _text(value: Any) -> str:
    """Return one spelling for all the forms that readers of files give a value."""
    if _is_number(value) and abs(value) < 2**53 and value == int(value):
        return str(int(value))
    text = unicodedata.normalize("NFC", as_text(value)).replace("\xa0", " ").strip()
    return text.capitalize() if text.lower() in ("true", "false") else text


def _number(text: str) -> float | None:
    try:
        return float({"True": "1", "False": "0"}.get(text, text))
    except ValueError:
        return None


def describe(where: str, series: Any, rows: Any) -> Column:
    """Return what a column holds. A category's values are those that are common in ``rows``."""
    kind = series.dtype.kind
    if kind in "Mm":
        return Column(DATE)
    if kind == "c":
        raise DataError(f"{where} holds complex numbers. Split it in two, or drop it.")
    if kind in "iuf" and not _may_be_dates(series):
        _warn_if_numbered(where, series)
        return Column(NUMBER)
    cells = _Cells.of(where, series)
    if kind != "b" and str(series.dtype) != "category":
        if column := _as_dates(where, cells):
            return column
        if cells.are_numbers or _holds_numbers(where, cells):
            return Column(NUMBER)
    counts = cells.counts(rows)
    total, used = int(counts.sum()), np.count_nonzero(counts)
    if total >= _ROWS_TO_JUDGE and used > total / 2:
        warn(
            f"{where} has {used:,} different values in {total:,} rows. It seems to be an "
            "identifier or free text, of which a net learns nothing. Drop it."
        )
    least = min(5, max(2, total / 100))
    common = sorted((-n, text) for text, n in zip(cells.texts, counts, strict=True) if n >= least)
    return Column(CATEGORY, values=tuple(sorted(text for _, text in common[:MAX_VALUES])))


def _may_be_dates(series: Any) -> bool:
    """Return whether numbers may be dates such as 20241231."""
    known = series.dropna() if series.hasnans else series
    return bool(len(known) and 19000101 <= known.min() <= known.max() <= 20991231)


def _warn_if_numbered(where: str, series: Any) -> None:
    if series.dtype.kind == "f" or len(series) < _ROWS_TO_JUDGE or series.hasnans:
        return
    is_counting = int(series.max()) - int(series.min()) == len(series) - 1
    is_named = re.search(r"(?:^|[\W_])(?i:id)$|[a-z]I[dD]$", str(series.name))
    if (is_counting or is_named) and series.is_unique:
        warn(f"{where} numbers the rows. A net may learn from such an identifier in vain. Drop it.")


def _as_dates(where: str, cells: _Cells) -> Column | None:
    is_date = np.array([dates.looks_like_date(text) for text in cells.texts], bool)
    if (counts := cells.counts())[is_date].sum() <= counts.sum() / 2:
        return None
    is_written_as_numbers = all(map(str.isdigit, cells.texts))
    if is_written_as_numbers and np.isnan(dates.parse(cells.texts, None)).any():
        return None
    return Column(DATE, is_day_first=dates.is_day_first(where, cells.texts, None))


def _holds_numbers(where: str, cells: _Cells) -> bool:
    """Return whether text is to be read as numbers. Raise if it is numbers that cannot be read."""
    texts, counts = cells.texts, cells.counts()
    is_written = np.array([bool(_WRITTEN_NUMBER.fullmatch(text)) for text in texts], bool)
    is_read = is_written & np.array([_number(text) is not None for text in texts], bool)
    if is_read.all():
        is_codes = all(map(str.isdigit, texts))
        if is_codes and len(texts) > _MANY_CODES:
            warn(f"{where} holds whole numbers as text, and each counts as a category of its own.")
        return not is_codes
    share, strays = counts[is_written].sum() / counts.sum(), np.count_nonzero(~is_written)
    is_mostly = share > 0.9 or (
        strays <= _FEW_STRAYS and (share > 0.5 or is_written.sum() > _MANY_CODES)
    )
    if is_mostly:
        raise _not_numbers(f"{where} is mostly numbers, but holds", cells, ~is_read)
    return False


def refuse_mostly_numbers(where: str, series: Any) -> None:
    """Raise if a column of text seems to be numbers that cannot be read."""
    _holds_numbers(where, _Cells.of(where, series))


def require_numbers(where: str, series: Any) -> None:
    """Raise unless a column of text can be read as numbers."""
    _coded(where, series, Column(NUMBER))


def _not_numbers(
    start: str, cells: _Cells, is_bad: NDArray[np.bool_], is_settled: bool = False
) -> DataError:
    text = cells.texts[int(is_bad.argmax())]
    cause = f"a mark for a missing value ({NA_VALUES})"
    if _DECIMAL_COMMA.search(text):
        cause = f"a decimal comma, or one between thousands ({DECIMAL})"
    elif any(map(str.isdigit, text)) and not text.startswith("#"):  # As in #DIV/0!
        cause = "a unit or a sign beside the number"
    otherwise = "" if is_settled else f", or if it holds categories, {AS_CATEGORY}"
    return DataError(
        f"{start} {cells.first(is_bad)}. The likely cause is {cause}. Make it numbers{otherwise}."
    )


def coded(table: Table, columns: Sequence[Column]) -> Reader:
    """Return a reader of the table as ``Preparation.apply`` takes it. Numbers are not copied."""
    import pandas as pd

    pairs = enumerate(zip(table.series, columns, strict=True))
    arrays = {i: _coded(table.where(i), series, column) for i, (series, column) in pairs}
    reader = Frame(pd.DataFrame(arrays, copy=False), list(arrays))
    reader.columns = table.names
    reader.working_bytes = 8 * reader.shape[0] * sum(x.kind != NUMBER for x in columns)
    return reader


def _coded(where: str, series: Any, column: Column) -> Any:
    if column.kind == NUMBER and series.dtype.kind in "biuf":
        return series.array
    if column.kind == DATE and series.dtype.kind in "Mm":
        return dates.seconds(series)
    cells = _Cells.of(where, series)
    if column.kind == CATEGORY:
        places = {text: place for place, text in enumerate(column.values)}
        # Another reader may have turned True into 1, or 01 into 1.
        by_number = {n: place for text, place in places.items() if (n := _number(text)) is not None}
        known = (places.get(x, by_number.get(_number(x), len(places))) for x in cells.texts)  # type: ignore[arg-type]
        return cells.of_rows(list(known))
    if column.kind == NUMBER:
        found = [_number(text) for text in cells.texts]
        if None in found:
            is_bad = np.array([number is None for number in found])
            raise _not_numbers(f"{where} must hold numbers, but holds", cells, is_bad, True)
        return cells.of_rows(found)
    times = dates.parse(cells.texts, dates.is_day_first(where, cells.texts, column.is_day_first))
    if np.isnan(times).any():
        raise DataError(
            f"{where} holds dates, but also {cells.first(np.isnan(times))}. Mend it, or leave it "
            "empty."
        )
    return cells.of_rows(times)
