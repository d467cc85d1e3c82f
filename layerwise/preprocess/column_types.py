"""Gives each column of a table its type: a number, a date, a time or a category.

This happens once, at a model's first training, for the command and for Python alike. It looks at a
sample of a large table, and ``encoding.py`` later checks every row against the type.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import DataError, warn
from . import dates
from .cells import BOOLEANS, GAPS, Cells
from .classes import fold, usual_spellings
from .columns import CATEGORY, DATE, IGNORED, NUMBER, TIME, Column
from .encoding import Encoder, learn_spelling, not_numbers
from .table import AS_CATEGORY, NA_VALUES, SMALL_SAMPLE_ROWS, Table, is_literal, spread_rows

SAMPLE_ROWS = 2**17
MAX_CATEGORIES = 4096  # In one column. The first layer learns a vector for each, as an embedding.

_ROWS_TO_JUDGE = 20
_MANY_NUMBERS, _FEW_STRAYS = 20, 10
_NINES = [sign * (10**digits - 1) for sign in (-1, 1) for digits in range(2, 8)]
_LEADING_ZERO = re.compile(r"0\d+")
_ID_NAME = re.compile(r"(?i:(?:^|[\W_])(?:id|idx|index|uid|key)$|^unnamed|^row)|[a-z]I[dD]$")
_TIME_NAME = re.compile(
    r"^[tx]$|time|step|epoch|second|minute|hour|day|week|month|quarter|year|\bage\b|period", re.I
)
_UNITS = re.compile(r"(?i)[kmc]?[gml]|lbs?|oz|ft|in|mi|[kmgt]b|h|min|m?s|[kmg]?w|[km]?hz")


def infer_column(table: Table, index: int, is_training: NDArray[np.bool_]) -> Column:
    """Return the type of a column.

    ``is_training`` marks the sampled rows that will train. Only those decide its categories.
    """
    rows = table.sample_rows(SAMPLE_ROWS)
    series = table.column(index, rows)
    kind = series.dtype.kind
    if kind == "c":
        raise DataError(f"{table.where(index)} holds complex numbers. Split it in two, or drop it.")
    column: Column | None = None
    if kind in "Mm":
        column = Column(DATE if kind == "M" else TIME)
    elif kind in "iuf" and not _may_be_dates_or_codes(series):
        column = Column(NUMBER, seen_marks="." if kind == "f" else "")
    elif kind != "b" and not is_literal(series):
        column = _from_text(table, index, series)
    if column is None:
        return _category(table.cells(index, series), is_training, is_literal(series))
    values = Encoder(table, index, replace(column, drops_stand_ins=column.kind == DATE))(rows)
    if column.kind == NUMBER:
        _warn_of_marks(table.where(index), values)
        return _unless_row_numbers(table, index, column, values)
    return _with_cycles(column, values[np.isfinite(values)])


def _may_be_dates_or_codes(series: Any) -> bool:
    """Return whether numbers may be dates such as 20241231, or codes too long for a float."""
    known = series.dropna() if series.hasnans else series
    if len(known) and series.dtype.kind != "f" and known.max() >= 2**53:
        return True
    known = known[known != 99991231]
    return bool(len(known) and 19000101 <= known.min() <= known.max() <= 20991231)


def _from_text(table: Table, index: int, series: Any) -> Column | None:
    """Return the type that a column's text calls for, or ``None`` for a category."""
    filled = series[series.notna()]
    filled = filled[filled.ne("")] if len(filled) > SMALL_SAMPLE_ROWS else filled
    cells = table.cells(index, filled.take(spread_rows(SMALL_SAMPLE_ROWS, len(filled)))).without()
    if _is_mostly(cells, dates.looks_like_date) and not _are_other_numbers(cells):
        texts = table.cells(index, series).without().texts
        order = dates.is_day_first(cells.where, texts, None)
        return Column(DATE, is_day_first=order, came_as_numbers=series.dtype.kind in "iuf")
    if _is_mostly(cells, lambda text: dates.time_of_day(text) is not None):
        return Column(TIME)
    return learn_spelling(table, index, cells) if holds_numbers(cells) else None


def _is_mostly(cells: Cells, holds: Callable[[str], bool]) -> bool:
    counts = cells.counts()
    return bool(counts[np.array([holds(x) for x in cells.texts], bool)].sum() > counts.sum() / 2)


def _are_other_numbers(cells: Cells) -> bool:
    """Plain numbers are taken for dates only if every one of them is a valid date."""
    are_digits = all(map(str.isdigit, cells.texts))
    return are_digits and bool(np.isnan(dates.parse(cells.where, cells.texts, None)).any())


def holds_numbers(cells: Cells) -> bool:
    """Return whether a column of text is to be read as numbers.

    Raise if most of it is numbers but some cannot be read, since categories would hide that.
    """
    texts, counts = cells.texts, cells.counts()
    if texts and all(map(str.isdigit, texts)):
        # Whole numbers with leading zeros, such as postal codes, are categories. So are numbers
        # that repeat and are too long for a float.
        are_long = max(map(len, texts)) > 15 and 2 * len(texts) <= counts.sum()
        return not (are_long or any(map(_LEADING_ZERO.fullmatch, texts)))
    is_number = np.array([x[:2] != (None, None) for x in cells.readings], bool)
    is_number &= np.array([text not in BOOLEANS for text in texts], bool)
    units = {reading.unit for reading in cells.readings} - {""}
    if units and not _are_quantities(cells, units):
        is_number &= np.array([not reading.unit for reading in cells.readings])
    if is_number.all():
        return True
    share, strays = counts[is_number].sum() / counts.sum(), np.count_nonzero(~is_number)
    if share > 0.9 or (strays <= _FEW_STRAYS and (share > 0.5 or is_number.sum() > _MANY_NUMBERS)):
        tail = f", or if it holds categories, {AS_CATEGORY}"
        raise not_numbers(cells, int(is_number.argmin()), "is mostly numbers", tail=tail)
    return False


def _are_quantities(cells: Cells, units: set[str]) -> bool:
    """Return whether the letters beside the numbers are units, and not parts of codes like 12B."""
    if any(not unit.isalpha() for unit in units):
        return True
    pairs = zip(cells.texts, cells.readings, strict=True)
    is_spaced = all(" " in text for text, reading in pairs if reading.unit)
    looks_so = is_spaced or all(map(_UNITS.fullmatch, units))
    return looks_so and len(cells.texts) > _MANY_NUMBERS >= 2 * len(units)


def _warn_of_marks(where: str, values: NDArray[np.float64]) -> None:
    """Name a value such as -999 that repeats, far from all the others."""
    is_mark = np.isin(values, _NINES)
    marks, rest = values[is_mark], values[~is_mark & np.isfinite(values)]
    if len(marks) > 1 and len(rest) >= _ROWS_TO_JUDGE and np.ptp(marks) == 0:
        distance = np.abs(rest - marks[0]).min()
        if distance > 3 * np.ptp(rest) > 0:
            warn(
                f"{where} has {marks[0]:g} in {len(marks) / len(values):.0%} of its rows, far from "
                f"all other values. If that marks a gap, {NA_VALUES}."
            )


def _unless_row_numbers(table: Table, index: int, column: Column, values: Any) -> Column:
    """Ignore a column that numbers the rows. In a sorted table it would give the targets away."""
    name = table.names[index] if table.names else ""
    is_judged = len(values) >= _ROWS_TO_JUDGE and table.shape[1] > 1 and np.isfinite(values).all()
    if not is_judged or (values % 1).any() or len(np.unique(values)) < len(values):
        return column
    span = values.max() - values.min() + 1
    is_counting = 0.98 * len(table) <= span <= len(table) and not (column.seen_marks or column.unit)
    if not (_ID_NAME.search(name) or (is_counting and not _TIME_NAME.search(name))):
        return column
    warn(
        f"{table.where(index)} seems to be an identifier that numbers the rows, so it is left out. "
        "If it is a quantity, write it with a decimal point, under a name that is not like 'id'."
    )
    return Column(IGNORED)


def _with_cycles(column: Column, times: NDArray[np.float64]) -> Column:
    """Add the cycles that the times go through often enough for a net to learn them."""
    days, is_date = np.unique(times // dates.DAY), column.kind == DATE
    has_cycle = {
        "day": len(np.unique(times % dates.DAY)) > 2
        and (len(days) > 2 if is_date else len(days) == 1),
        "week": is_date and len(days) >= 14 and np.median(np.diff(days)) < 7,
        "year": is_date and len(days) >= 12 and np.ptp(times) >= 0.9 * dates.YEAR,
    }
    cycles = tuple(cycle for cycle, is_there in has_cycle.items() if is_there)
    return replace(column, cycles=cycles, drops_stand_ins=is_date)


def _category(cells: Cells, is_training: NDArray[np.bool_], as_written: bool) -> Column:
    if not as_written:
        cells = cells.renamed(usual_spellings(dict(zip(cells.texts, cells.counts(), strict=True))))
        # "NA" counts as missing only if the column has no other mark for that. Otherwise it may be
        # a real value, such as Namibia.
        marks = GAPS.intersection(map(str.casefold, cells.texts))
        cells = cells.without() if len(marks) + (cells.codes < 0).any() == 1 else cells
    counts = dict(zip(cells.texts, cells.counts(is_training).tolist(), strict=True))
    total, used = sum(counts.values()), sum(map(bool, counts.values()))
    if total >= _ROWS_TO_JUDGE and used > total / 2 and not as_written:
        warn(
            f"{cells.where} has {used:,} different values in {total:,} rows. It seems to be an "
            f"identifier or free text, so it is left out. Write dates as 2024-12-31, and numbers "
            f"with one unit. To keep it as it is, {AS_CATEGORY}."
        )
        return Column(IGNORED)
    # A category gets its own input if it appears in at least 1% of the rows. That threshold is
    # never below 2 rows or above 5, and is 2 if 5 would leave out a fifth of the rows.
    least = min(5, max(2, total / 100))
    least = 2 if sum(n for n in counts.values() if n < least) > total / 5 else least
    common = sorted((-count, text) for text, count in counts.items() if count >= least)
    values = sorted((text for _, text in common[:MAX_CATEGORIES]), key=lambda x: (fold(x), x))
    known = sum(counts[text] for text in values)
    if len(common) > MAX_CATEGORIES:
        warn(
            f"{cells.where} has {used:,} categories, and only {MAX_CATEGORIES:,} are told apart. "
            f"The rarest, in {1 - known / total:.0%} of the rows, count as one."
        )
    mixture = [counts[text] / known for text in values] if total - known < least else []
    return Column(CATEGORY, values=tuple(values), mixture=tuple(mixture))


def warn_of_new_categories(table: Table, index: int, column: Column) -> None:
    """Name the common values of a category that the model's first training did not have."""
    if column.kind != CATEGORY or not column.is_read or len(column.values) == MAX_CATEGORIES:
        return
    rows = table.sample_rows(SMALL_SAMPLE_ROWS)
    cells, codes = (
        table.cells(index, table.column(index, rows)),
        Encoder(table, index, column)(rows),
    )
    counts = cells.counts(codes == len(column.values))
    if new := [x for x, n in zip(cells.texts, counts, strict=True) if n >= max(5, len(rows) / 100)]:
        warn(
            f"{cells.where} has categories that the model has no inputs for, such as "
            f"{', '.join(repr(text[:40]) for text in new[:5])}. It cannot tell them apart. For "
            "that, train a new model on all the rows."
        )
