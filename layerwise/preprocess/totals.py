"""Finds the rows of sums that spreadsheets put under their data. One would ruin a model."""

import re
from collections.abc import Sequence

import numpy as np

from ..core.errors import DataError
from .columns import NUMBER, Column
from .encoding import Encoder
from .table import SMALL_SAMPLE_ROWS, Table, is_text

_LABEL = re.compile(
    r"(?i)(?:.{0,30} )?(?:(?:sub-?)?total[es]?|sum(?:me|a)?|gesamt\w*|average|mean|итого|合计|合計)"
    r"(?: .{0,30})?:?"
)
_MAX_COLUMNS, _FEWEST_ROWS = 50, 5


def refuse_total_rows(table: Table, columns: Sequence[Column]) -> None:
    """Raise if rows that are labelled as totals add up the others, or if the last row does."""
    if len(table) < _FEWEST_ROWS:
        return
    rows = table.sample_rows(10 * SMALL_SAMPLE_ROWS)
    is_labelled = np.zeros(len(rows), bool)
    for index, column in enumerate(columns):
        if column.kind != NUMBER and is_text(table.series[index]):
            cells = table.cells(index, table.column(index, rows))
            is_labelled |= cells.by_row([bool(_LABEL.fullmatch(x)) for x in cells.texts]) == 1
    is_labelled &= is_labelled.mean() < 0.25
    is_total = is_labelled if is_labelled.any() else rows == rows[-1]
    # A sample of a large table gives the sums only roughly.
    is_whole, scale = len(rows) == len(table), (len(table) - 1) / (len(rows) - 1)
    numeric = [index for index, column in enumerate(columns) if column.kind == NUMBER]
    matches, is_alone = 0, is_labelled.sum() == 1 and is_labelled[-1]
    for index in numeric[:_MAX_COLUMNS]:
        values = Encoder(table, index, columns[index])(rows)
        own, others = np.nansum(values[is_total]), values[~is_total & np.isfinite(values)]
        is_alone &= bool(np.isnan(values[-1]))  # It may hold only the sum of the targets.
        if np.count_nonzero(others) < _FEWEST_ROWS - 1 or not own:
            continue
        wanted = [others.sum() * scale]
        if is_labelled.any():  # Subtotals count each row again, and a row of means may follow.
            wanted += [2 * others.sum(), others.mean() * (is_labelled.sum() == 1)]
            wanted += [wanted[0] + others.mean(), wanted[1] + others.mean()]
        is_large = is_labelled.any() or abs(own) > 2 * np.abs(others).max()
        matches += bool(is_large and np.isclose(own, wanted, 1e-3 if is_whole else 0.1, 0).any())
    if matches >= (1 if is_labelled.any() or len(rows) > 50 else 2) or is_alone:
        cells = table.cells(0, table.column(0, rows[is_total][:1]))
        place = f"{cells.locate(cells.codes[0])}{f' of {table.path}' if table.path else ''}"
        raise DataError(
            f"{place} is a total of the other rows, and training on it would ruin the model. "
            "Delete it, and any others like it."
        )
