"""Learns the types, means and gaps of a table's columns, and the widths of the data."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...core.errors import ConfigurationError, DataError
from ...network.layers.dense import Dense
from ...network.state import INPUT, ModelState
from ...preprocess.classes import fold
from ...preprocess.column_types import SAMPLE_ROWS, infer_column, warn_of_new_categories
from ...preprocess.columns import CATEGORY, IGNORED, NUMBER, Column, Columns
from ...preprocess.moments import RowWeights
from ...preprocess.table import Table
from ...preprocess.totals import refuse_total_rows
from ..examples import Examples
from ..parts import DataSpec
from ..sources.readers import Rows, count_of, pieces
from ..sources.selections import hold_out
from ..sources.source import Source
from ..sources.tables import as_table

MAX_COLUMNS = 2**17
Share = Callable[[int], float]  # From the number of rows to the share of them that is held out.


def input_width(spec: DataSpec, x: Any) -> int:
    """Return the width that the input layer needs for ``x``."""
    preprocessor, name = spec.model.preprocessor, f"{spec.role} inputs"
    if preprocessor.columns:
        return preprocessor.columns.width
    axes = len(spec.model.network.layers[0].output_shape)
    return _width(name, _shape(name, x, preprocessor.input_names), axes)


def output_width(spec: DataSpec, targets: list[Any]) -> int | None:
    """Return the width that the output layer needs, or ``None`` if that takes the classes."""
    model, last = spec.model, spec.model.network.layers[-1]
    if model.is_autoencoder:
        return model.network.layers[0].size
    if not (spec.losses and targets):
        return None
    if model.losses[0].output not in last.output_names:
        raise ConfigurationError(
            "the last layer's size is 'auto', but the first loss reads another."
        )
    name = f"{spec.role} {'labels' if model.has_labels else 'targets'}"
    shape = Source(name, targets[0], model.preprocessor.target_names).shape
    width = _width(name, shape, len(last.output_shape))
    return None if width == 1 and model.has_labels else width


def _shape(name: str, part: Any, names: Sequence[str] | None) -> tuple[int, ...]:
    table = as_table(name, part, names, is_needed=False) if isinstance(part, Table) else None
    return Source(name, part, names).shape if table is None else table.shape


def _width(name: str, shape: tuple[int, ...], axes: int) -> int:
    """Return the width of data whose rows have so many ``axes``. A width of 1 may be left out."""
    if not math.prod(shape):
        raise DataError(f"the {name} have no {'columns' if shape[0] else 'rows'}.")
    return shape[-1] if len(shape) > axes else 1


def learn(spec: DataSpec, x: Any, share_of: Share) -> Columns:
    """Return the meaning of each column. Rows that will be held out teach nothing but its type."""
    model, name, names = spec.model, f"{spec.role} inputs", spec.model.preprocessor.input_names
    table = x if isinstance(x, Table) else None
    shape = _shape(name, x, names)
    count = _width(name, shape, 1)
    if count > MAX_COLUMNS:
        raise DataError(
            f"the {name} have {count:,} columns, and prepare=True takes at most {MAX_COLUMNS:,}. "
            "Use standardize=True."
        )
    share = share_of(shape[0])
    kept, held = hold_out(share, shape[0], model.seed) if share else (None, None)
    columns = Columns((Column(NUMBER),) * count)
    if table:
        held_rows = held.all_rows() if held else np.zeros(0, np.int64)
        is_training = ~np.isin(table.sample_rows(SAMPLE_ROWS), held_rows)
        each = tuple(infer_column(table, index, is_training) for index in range(count))
        refuse_total_rows(table, each)
        columns = Columns(each, table.gap_marks, _order_by_name(model, table.names))
    source = Source(name, x, names, spec.buffering, columns)
    columns = _with_means_and_gaps(columns, source.selecting(kept) if kept else source)
    if model.preprocessor.input_scale:
        columns = _as_plain_numbers(columns)
    if not columns.width:
        raise DataError(f"no column of the {name} is left to learn from.")
    size = model.network.layers[0].size
    if INPUT in model.open_widths or size == columns.width:
        return columns
    # A caller who gives the size may have counted one input for a date, and one for an identifier.
    plain = [replace(column, cycles=()) for column in columns.each]
    for counted in plain, *([_as_constant(x) for x in some] for some in (columns.each, plain)):
        if size == (fitted := replace(columns, each=tuple(counted))).width:
            return fitted
    raise DataError(
        f"once prepared, the {count} column(s) of the {name} are {columns.width} inputs, "
        f"but the first layer has {size}. Give it the size 'auto'."
    )


def _as_constant(column: Column) -> Column:
    return Column(is_empty=True) if column.kind == IGNORED else column


def _order_by_name(model: ModelState, names: Sequence[str] | None) -> tuple[int, ...]:
    """Return the columns sorted by name, so that their order in the table makes no difference.

    They keep their places where those have a meaning: in an autoencoder's output, for weights that
    have learned already, and for any layer but a dense one.
    """
    first = model.network.layers[0]
    readers = [layer for layer in model.network.layers[1:] if first.out in layer.inputs]
    is_free = all(isinstance(layer, Dense) for layer in readers) and model.has_starting_weights(
        readers
    )
    if not (names and is_free) or model.is_autoencoder or model.preprocessor.input_scale:
        return ()

    def key(index: int) -> tuple[str, str]:  # Numbers sort by value, as in pixel2, pixel10.
        return re.sub(r"\d+", lambda x: x[0].zfill(20), fold(names[index])), names[index]

    return tuple(sorted(range(len(names)), key=key))


def check_later_table(table: Table, columns: Columns) -> None:
    """Name the categories that are new in a later training, and refuse a row of totals."""
    if table.shape[1] == len(columns):
        table = replace(table, gap_marks=(*columns.gap_marks, *table.gap_marks))
        refuse_total_rows(table, columns.each)
        for index, column in enumerate(columns.each):
            warn_of_new_categories(table, index, column)


def _as_plain_numbers(columns: Columns) -> Columns:
    """Return the columns for a first layer that came from a model without ``prepare=True``."""
    for index, column in enumerate(columns.each):
        if column.kind not in (NUMBER, IGNORED):
            raise DataError(
                "the first layer was loaded from a model without prepare=True, which reads only "
                f"numbers, and column {index} holds a {column.kind}."
            )
    return replace(columns, each=tuple(replace(x, has_gaps=False) for x in columns.each))


def with_weighted_means(columns: Columns, train: Examples) -> Columns:
    """Return the columns with means in which rows count by their weights, as in the scaling."""
    weighted = _with_means_and_gaps(columns, train.x.source, train.weights).each
    pairs = zip(weighted, columns.each, strict=True)
    return replace(columns, each=tuple(replace(new, has_gaps=old.has_gaps) for new, old in pairs))


def _with_means_and_gaps(
    columns: Columns, source: Source, weights: Callable[[Rows], RowWeights] = lambda rows: None
) -> Columns:
    if source.reader.dtype.kind not in "biuf":
        raise DataError(
            f"the {source.name} are not numbers. Give a table with text as a DataFrame."
        )
    sums, known, gaps = np.zeros((3, len(columns)))
    for rows in pieces(slice(0, source.shape[0]), 8 * math.prod(source.shape[1:])):
        values, given = source.read(rows).reshape(count_of(rows), -1, len(columns)), weights(rows)
        each = 1.0 if given is None else given.reshape(len(given), -1).mean(axis=1)[:, None, None]
        # An infinity is refused when it is read for training.
        is_known = np.isfinite(values) & ~columns.is_gap(values)
        sums += (np.where(is_known, values, 0) * each).sum(axis=(0, 1), dtype=np.float64)
        known += (is_known * each).sum(axis=(0, 1))
        gaps += (~is_known).sum(axis=(0, 1))
    means = sums / np.where(known, known, 1) * [x.kind != CATEGORY for x in columns.each]
    if not np.isfinite(means).all():
        raise DataError(f"the {source.name} hold values too large to add up. Scale them down.")
    found = (
        replace(column, mean=float(mean), has_gaps=bool(missing), is_empty=not weight)
        if column.kind != IGNORED
        else column
        for column, mean, missing, weight in zip(columns.each, means, gaps, known, strict=True)
    )
    return replace(columns, each=tuple(found))
