"""Gives each column of a table its type: a number, a date or a category.

This happens once, at a model's first training, for the command and for Python alike.
"""

import re
from typing import Any

import numpy as np

from ..core.errors import DataError, warn
from . import dates
from .columns import CATEGORY, DATE, NUMBER, Column
from .table import AS_CATEGORY, GAPS, GAPS_AMONG_NUMBERS, Cells, Table

MAX_CATEGORIES = 256  # In one column. Each has an input, and the least common ones share one.
_ROWS_TO_JUDGE = 20
_MANY_NUMBERS, _FEW_STRAYS = 20, 10
# A number with any decimal mark, currency or percent sign, whether or not we can read it.
_LIKE_A_NUMBER = re.compile(r"[-+(]?[$€£]? ?[-+]?[.,]?\d[\d.,' \xa0]*(?:e[-+]?\d+)?[%€$)]?", re.I)
_LEADING_ZERO = re.compile(r"0\d+")


def infer_column(table: Table, index: int, training_rows: Any) -> Column:
    """Return the type of a column. Only the ``training_rows`` decide which categories it has."""
    series, where = table.series[index], table.where(index)
    kind = series.dtype.kind
    if kind in "Mm":
        return Column(DATE)
    if kind == "c":
        raise DataError(f"{where} holds complex numbers. Split it in two, or drop it.")
    if kind in "iuf" and not _may_be_dates(series):
        if kind != "f" and not series.hasnans:
            _warn_if_row_numbers(where, series.name, np.asarray(series))
        return Column(NUMBER)
    cells = table.cells(index)
    if kind == "b" or str(series.dtype) == "category":
        return _category(cells, training_rows)
    values = cells.without(GAPS_AMONG_NUMBERS)
    if _holds_dates(values):
        return Column(DATE, is_day_first=dates.is_day_first(where, values.texts, None))
    if values.are_numbers or _holds_numbers(values):
        _warn_if_row_numbers(where, series.name, values.by_row(values.numbers))
        return Column(NUMBER)
    # "NA" counts as missing only if the column has no other mark for that. Otherwise it may be a
    # real value, such as Namibia.
    kinds_of_gap = len(GAPS.intersection(cells.texts)) + (cells.codes < 0).any()
    return _category(cells.without(GAPS) if kinds_of_gap == 1 else cells, training_rows)


def read_targets(table: Table, index: int, are_text: bool | None) -> Any:
    """Return a file's column of targets as a Series of numbers, booleans or text.

    If ``are_text`` is ``None``, the values are numbers or booleans if all of them can be.
    """
    series, cells = table.series[index], table.cells(index)
    is_literal = str(series.dtype) == "category"
    _require_no_gaps(cells, is_literal)
    if are_text is None and set(cells.texts) <= {"True", "False"} and not is_literal:
        return type(series)(cells.by_row(cells.numbers).astype(bool), series.index)
    if are_text or (are_text is None and (is_literal or not _holds_numbers(cells))):
        return series.astype(object).str.normalize("NFC")  # An accent has two encodings.
    values = Column(NUMBER).encode(cells)
    is_whole = (values % 1 == 0).all() and np.abs(values).max() < 2**53
    return type(series)(values.astype(np.int64) if is_whole else values, series.index)


def _require_no_gaps(cells: Cells, is_literal: bool) -> None:
    values = cells if is_literal else cells.without(GAPS)
    if count := np.count_nonzero(values.codes < 0):
        place, advice = cells.codes[values.codes.argmin()], ""
        if place >= 0:
            advice = f", or if {cells.texts[place]!r} is a label, {AS_CATEGORY}"
        raise DataError(
            f"{cells.where} has no value in {values.locate(-1)}, and in {count} row(s) in all. "
            f"Fill or delete those{advice}."
        )


def _category(cells: Cells, training_rows: Any) -> Column:
    counts = cells.counts(training_rows)
    total, used = int(counts.sum()), np.count_nonzero(counts)
    if total >= _ROWS_TO_JUDGE and used > total / 2:
        warn(
            f"{cells.where} has {used:,} different values in {total:,} rows. It seems to be an "
            "identifier or free text, of which a net learns nothing. Drop it."
        )
    # A category gets its own input if it appears in at least 1% of the rows. That threshold is
    # never below 2 rows or above 5.
    least = min(5, max(2, total / 100))
    common = sorted((-n, text) for text, n in zip(cells.texts, counts, strict=True) if n >= least)
    return Column(CATEGORY, values=tuple(sorted(text for _, text in common[:MAX_CATEGORIES])))


def _may_be_dates(series: Any) -> bool:
    """Return whether a column of numbers may hold dates such as 20241231."""
    known = series.dropna() if series.hasnans else series
    return bool(len(known) and 19000101 <= known.min() <= known.max() <= 20991231)


def _warn_if_row_numbers(where: str, name: object, values: Any) -> None:
    if len(values) < _ROWS_TO_JUDGE or not np.isfinite(values).all() or (values % 1).any():
        return
    is_counting = int(values.max()) - int(values.min()) == len(values) - 1
    is_named_id = re.search(r"(?:^|[\W_])(?i:id)$|[a-z]I[dD]$", str(name))
    if (is_counting or is_named_id) and len(np.unique(values)) == len(values):
        warn(f"{where} numbers the rows. A net may learn from such an identifier in vain. Drop it.")


def _holds_dates(cells: Cells) -> bool:
    is_date = np.array([dates.looks_like_date(text) for text in cells.texts], bool)
    if (counts := cells.counts())[is_date].sum() <= counts.sum() / 2:
        return False
    # Plain numbers are taken for dates only if every one of them is a valid date.
    are_digits = all(map(str.isdigit, cells.texts))
    return not (are_digits and np.isnan(dates.parse(cells.texts, None)).any())


def _holds_numbers(cells: Cells) -> bool:
    """Return whether a column of text is to be read as numbers.

    Raise if most of it is numbers but some cannot be read, since categories would hide that.
    """
    texts, counts = cells.texts, cells.counts()
    if None not in cells.numbers and {"True", "False"}.isdisjoint(texts):
        # Whole numbers with leading zeros, such as postal codes, are categories.
        return not (all(map(str.isdigit, texts)) and any(map(_LEADING_ZERO.fullmatch, texts)))
    is_like = np.array([bool(_LIKE_A_NUMBER.fullmatch(text)) for text in texts], bool)
    share, strays = counts[is_like].sum() / counts.sum(), np.count_nonzero(~is_like)
    has_few_strays = strays <= _FEW_STRAYS and (share > 0.5 or is_like.sum() > _MANY_NUMBERS)
    if None in cells.numbers and (share > 0.9 or has_few_strays):
        raise cells.not_numbers("is mostly numbers", f", or if it holds categories, {AS_CATEGORY}")
    return False
