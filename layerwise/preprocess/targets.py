"""Reads a file's column of targets, which are quantities or labels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.errors import DataError
from .cells import BOOLEANS, Cells
from .column_types import holds_numbers
from .encoding import SLICE_ROWS, Encoder, learn_spelling
from .table import AS_CATEGORY, SMALL_SAMPLE_ROWS, Table, is_literal

Empty = Callable[[int, Any], Any]

# Unlike among inputs, "None" or "Na" may well be a label.
_GAPS = frozenset({"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"})


def read_targets(
    table: Table,
    index: int,
    are_text: bool | None,
    is_classifier: bool = False,
    empty: Empty = np.empty,
) -> Any:
    """Return a column of targets as a Series of numbers, booleans or text.

    If ``are_text`` is ``None``, they are numbers or booleans if all of them can be. Labels that a
    float would change, such as 4.10 or an id of 19 digits, stay exact. ``empty`` makes their array.
    """
    import pandas as pd

    series = table.series[index]
    sample = table.cells(index, table.column(index, table.sample_rows(SMALL_SAMPLE_ROWS)))
    sample = sample if is_literal(series) else sample.renamed(dict.fromkeys(_GAPS, ""))
    are_digits = all(text.lstrip("-").isdecimal() for text in sample.texts)
    are_long = are_digits and any(15 < len(x) < 20 and abs(int(x)) < 2**63 for x in sample.texts)
    if are_text is None and is_literal(series):
        are_text = True
    if are_text is None and sample.texts and set(sample.texts) <= BOOLEANS.keys():
        values = _numbers(table, index, sample, empty).astype(bool)
    elif are_long and not are_text and all(len(x) < 20 and x[0] != "0" for x in sample.texts):
        values = _whole_numbers(_labels(table, index), table.where(index))
    elif are_text or (are_text is None and not _are_numbers(sample, is_classifier)):
        values = _labels(table, index)
    else:
        values = _numbers(table, index, sample, empty)
        pieces = (values[start : start + SLICE_ROWS] for start in range(0, len(values), SLICE_ROWS))
        if all(not (x % 1).any() and np.abs(x).max() < 2**53 for x in pieces):
            numbers, values = values, empty(len(values), np.int64)
            values[:] = numbers
    return pd.Series(values, series.index, values.dtype, copy=False)


def _are_numbers(cells: Cells, is_classifier: bool) -> bool:
    if not holds_numbers(cells):
        return False
    if not is_classifier:
        return True
    values = [reading.value(None) for reading in cells.readings]
    if None in values or len(set(values)) < len(values) or any(x.unit for x in cells.readings):
        return False
    are_whole = not np.any(np.array(values) % 1)
    return are_whole or all(repr(x) == y for x, y in zip(values, cells.texts, strict=True))


def _numbers(table: Table, index: int, sample: Cells, empty: Empty) -> Any:
    encoder = Encoder(table, index, learn_spelling(table, index, sample.without()))
    values = encoder.all_rows(empty(len(table), np.float64))
    if np.isnan(values.min(initial=0)):
        _refuse_gaps(table, index, np.isnan(values))
    return values


def _labels(table: Table, index: int) -> Any:
    """Return the labels as an array in which equal texts are one object, to save memory."""
    labels = np.empty(len(table), object)
    for start in range(0, len(table), SLICE_ROWS):
        rows = slice(start, start + SLICE_ROWS)
        cells = table.cells(index, series := table.column(index, rows))
        cells = cells if is_literal(series) else cells.renamed(dict.fromkeys(_GAPS, ""))
        labels[rows] = np.array([*cells.texts, None], object)[cells.codes]
    if (is_gap := np.equal(labels, np.array(None))).any():
        _refuse_gaps(table, index, is_gap)
    return labels


def _whole_numbers(labels: Any, where: str) -> Any:
    try:
        return labels.astype(np.int64)
    except (ValueError, OverflowError) as error:
        raise DataError(f"{where} is mostly whole numbers, but not all: {error}.") from error


def _refuse_gaps(table: Table, index: int, is_gap: Any) -> None:
    cells = table.cells(index, table.column(index, np.flatnonzero(is_gap)[:1]))
    advice = f", or if {cells.texts[0]!r} is a label, {AS_CATEGORY}" if cells.texts else ""
    raise DataError(
        f"{cells.where} has no value in {cells.locate(cells.codes[0])}, and in {is_gap.sum():,} "
        f"row(s) in all. Fill or delete those{advice}."
    )
