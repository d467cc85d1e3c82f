"""Fits a model to its first training data: its preparation, its columns, and widths of "auto"."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.errors import ConfigurationError, DataError
from ..network.state import INPUT, OUTPUT, ModelState
from ..preprocess.columns import CATEGORY, NUMBER, Column, Preparation
from ..preprocess.names import Names
from . import tables
from .examples import DataSpec, Examples
from .fields import RowWeights
from .sources.readers import Rows, count_of, indices, pieces
from .sources.selections import hold_out
from .sources.source import Source

MAX_COLUMNS = 2**17
Share = Callable[[int], float]  # From the number of rows to the share of them that is held out.


def fit_model(spec: DataSpec, share: Share, is_stream: bool, x: Any, y: list[Any]) -> None:
    """Learn what opening these inputs and targets needs."""
    model, name = spec.model, f"{spec.role} inputs"
    if model.prepare and not (model.names.preparation or model.network.vocabulary):
        if is_stream:
            raise ConfigurationError(
                "prepare=True learns from a whole table, and not from batches. Give the table, or "
                "use standardize=True."
            )
        _learn_preparation(spec, name, x, share)
    if INPUT in model.open_widths:
        if preparation := model.names.preparation:
            model.resize(INPUT, preparation.width)
        else:
            shape, pattern = (
                Source(name, x, model.names.inputs).shape,
                model.network.layers[0].output_shape,
            )
            model.resize(INPUT, _width(name, shape, len(pattern)))
    if OUTPUT in model.open_widths and model.is_autoencoder:
        model.resize(OUTPUT, model.network.layers[0].size)
    elif OUTPUT in model.open_widths and y:
        _fit_output(spec, y[0])


def _width(name: str, shape: tuple[int, ...], axes: int) -> int:
    """Return the width of data whose rows have so many ``axes``. One of 1 may be left out."""
    if not math.prod(shape):
        raise DataError(f"the {name} have no {'columns' if shape[0] else 'rows'}.")
    return shape[-1] if len(shape) > axes else 1


def _fit_output(spec: DataSpec, y: Any) -> None:
    model, last = spec.model, spec.model.network.layers[-1]
    if model.losses[0].output not in last.output_names:
        raise ConfigurationError(
            "the last layer's size is 'auto', but the first loss reads another."
        )
    name = f"{spec.role} {'labels' if model.has_labels else 'targets'}"
    width = _width(name, Source(name, y, model.names.targets).shape, len(last.output_shape))
    if width > 1 or not model.has_labels:  # Otherwise the classes give it.
        model.resize(OUTPUT, width)


def _learn_preparation(spec: DataSpec, name: str, x: Any, share: Share) -> None:
    model = spec.model
    table = tables.as_table(name, x, model.names.inputs, is_needed=False)
    source = None if table else Source(name, x, model.names.inputs, spec.buffering)
    series = table.series if table else []
    shape = source.shape if source else (len(series[0]) if series else 0, len(series))
    count = _width(name, shape, 1)
    if count > MAX_COLUMNS:
        raise DataError(
            f"the {name} have {count:,} columns, and prepare=True takes at most {MAX_COLUMNS:,}. "
            "Use standardize=True."
        )
    kept = hold_out(held, shape[0], model.seed)[0] if (held := share(shape[0])) else None
    columns = [Column()] * count
    if table:
        rows = kept.rows(indices(slice(0, kept.count))) if kept else slice(None)
        columns = [tables.describe(table.where(i), each, rows) for i, each in enumerate(series)]
        source = Source(name, tables.coded(table, columns))
    assert source is not None
    columns = _with_gaps(columns, source.selecting(kept) if kept else source, lambda _: None)
    if model.scaling.inputs:  # Its first layer has come from a model that reads plain numbers.
        if others := [i for i, column in enumerate(columns) if column.kind != NUMBER]:
            raise DataError(
                f"the first layer was loaded from a model without prepare=True, which reads only "
                f"numbers, and column {others[0]} holds a {columns[others[0]].kind}."
            )
        columns = [replace(column, has_gaps=False) for column in columns]
    preparation, size = Preparation(tuple(columns)), model.network.layers[0].size
    if INPUT not in model.open_widths and size != preparation.width:
        raise DataError(
            f"once prepared, the {count} column(s) of the {name} are {preparation.width} inputs, "
            f"but the first layer has {size}. Give it the size 'auto'."
        )
    model.names = replace(model.names, preparation=preparation)


def _with_gaps(
    columns: Sequence[Column], source: Source, weights: Callable[[Rows], RowWeights]
) -> list[Column]:
    """Return the columns with their means and gaps in these rows."""
    if source.reader.dtype.kind not in "biuf":
        raise DataError(
            f"the {source.name} are not numbers. Give a table with text as a DataFrame."
        )
    sums, known, gaps = np.zeros((3, len(columns)))
    for rows in pieces(slice(0, source.shape[0]), 8 * math.prod(source.shape[1:])):
        values, given = source.read(rows).reshape(count_of(rows), -1, len(columns)), weights(rows)
        each = 1.0 if given is None else given.reshape(len(given), -1).mean(axis=1)[:, None, None]
        is_known = np.isfinite(values)  # An infinity is refused when it is read for training.
        sums += (np.where(is_known, values, 0) * each).sum(axis=(0, 1), dtype=np.float64)
        known += (is_known * each).sum(axis=(0, 1))
        gaps += (~is_known).sum(axis=(0, 1))
    means = sums / np.where(known, known, 1) * [x.kind != CATEGORY for x in columns]
    return [
        replace(x, mean=float(mean), has_gaps=bool(missing), is_empty=not weight)
        for x, mean, missing, weight in zip(columns, means, gaps, known, strict=True)
    ]


def weigh_means(model: ModelState, training: Examples, others: Sequence[Examples]) -> None:
    """Let the rows count by their weights in the means that fill gaps, as they do in the
    scaling."""
    assert model.names.preparation
    old = model.names.preparation.columns
    pairs = zip(_with_gaps(old, training.x.source, training.weights), old, strict=True)
    preparation = Preparation(tuple(replace(x, has_gaps=y.has_gaps) for x, y in pairs))
    model.names = replace(model.names, preparation=preparation)
    for data in training, *others:
        data.x.source.preparation = preparation


def learn_columns(model: ModelState, data: Examples) -> None:
    """Take the names of the columns, unless the model has its own."""
    names, has_own_targets = model.names, data.targets and not model.is_autoencoder
    targets = data.targets[0].source.reader.columns if has_own_targets else None
    inputs = names.inputs or data.x.source.reader.columns
    model.names = replace(names, inputs=inputs, targets=names.targets or targets)


def forget_borrowed_output(model: ModelState) -> Names | None:
    """Let an output layer from another model learn its names anew. Return the old ones."""
    if not (old := model.names).is_borrowed:
        return None
    model.names = Names(inputs=old.inputs, preparation=old.preparation, is_borrowed=True)
    return old
