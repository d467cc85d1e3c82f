"""Picks the reader for a part of the data, and says what is wrong with a part that has none."""

import os
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from ...core.errors import DataError
from ...preprocess.columns import Columns
from ...preprocess.table import Table
from .buffers import BufferConfig
from .column_names import by_name, positions_of, shared_columns
from .readers import Chunked, Frame, Indexed, Mapped, Reader, TorchTensor, as_array, refuse_closed
from .sparse import Sparse
from .tables import as_table, encoded
from .torch_datasets import ItemPart
from .windows import JoinedReader, Recordings, WindowReader, Windows

_ACCEPTED = "a NumPy array, a tensor, an h5py dataset, a pandas object, a sparse matrix or lists"
_NUMERIC_PANDAS_TYPES = "integer", "floating", "mixed-integer-float", "decimal", "boolean"


def reader_for(
    name: str,
    part: Any,
    columns: Sequence[str] | None,
    buffering: BufferConfig,
    types: Columns | None = None,
) -> Reader:
    """Return the reader for ``part``, whatever form it is kept in.

    If the part names its columns, the reader gives those in ``columns``, in that order. With
    ``types``, the part may be a raw table with text, dates and gaps.
    """
    if types and (table := as_table(name, part, columns, not types.is_numeric, types)):
        return encoded(name, table, types, buffering)
    if isinstance(part, Table):  # For a model that takes only numbers.
        return encoded(name, as_table(name, part, columns, True) or part, None, buffering)
    if isinstance(part, ItemPart) and columns:
        part.match(name, columns)
    if isinstance(part, Reader):
        return part
    if isinstance(part, Windows):
        frames = reader_for(name, part.frames, part.window.frame_names(columns), buffering)
        return WindowReader(part, frames)
    if isinstance(part, Recordings):
        return _joined(name, part, columns and tuple(columns), buffering)
    refuse_closed(name, part)
    if isinstance(part, h5py.Group):
        members = list(part)[:20]
        raise DataError(f"the {name} are an HDF5 group. Give one of its datasets: {members}.")
    if isinstance(part, list | tuple | range):
        own = shared_columns(part)
        columns = columns or own
        reader = Reader(_from_lists(name, by_name(name, part, columns) if columns else part))
        reader.columns = tuple(columns) if columns and own else None
        return reader
    if hasattr(part, "iloc") or type(part).__module__.startswith("pandas"):
        return _from_pandas(name, part, columns)
    if hasattr(part, "tocsr"):
        return Sparse(part, buffering)
    if isinstance(part, torch.Tensor) and part.layout == torch.strided and not part.is_nested:
        return TorchTensor(part)
    if isinstance(part, np.ndarray):
        return (Mapped if getattr(part, "filename", None) else Reader)(part)
    if isinstance(part, str | os.PathLike):
        raise DataError(
            f"the {name} are a path. Give a table's path by itself, and name its column as target=."
        )
    is_array_like = all(hasattr(part, attribute) for attribute in ("shape", "dtype", "__getitem__"))
    if not is_array_like or not isinstance(part.dtype, np.dtype | type | str):
        raise DataError(f"the {name} are a {type(part).__name__}; give {_ACCEPTED}.")
    has_chunks = hasattr(part, "chunks") and all(isinstance(n, int) for n in part.chunks or ())
    return (Chunked if has_chunks else Indexed)(part)


def _joined(name: str, part: Recordings, columns: Any, buffering: BufferConfig) -> Reader:
    from .source import Source  # Each recording is a source, as the whole is.

    if not (own := part.readers[None]).columns or columns in (None, own.columns):
        return own
    if columns not in part.readers:
        each = (
            Source(f"{name} of recording {n}", x, columns, buffering)
            for n, x in enumerate(part.parts)
        )
        part.readers[columns] = JoinedReader(list(each))
    return part.readers[columns]


def _from_lists(name: str, part: Sequence[Any]) -> NDArray[Any]:
    """Return nested lists as an array. Raise if they are ragged."""
    if part and all(isinstance(row, torch.Tensor) for row in part):
        part = [as_array(row) for row in part]
    try:
        values = np.asarray(part)
        # NumPy would write numbers and NaN among text as text.
        return np.asarray(part, object) if values.dtype.kind in "US" else values
    except ValueError:
        lengths = [len(row) if hasattr(row, "__len__") else 1 for row in part]
        odd = next((n for n, length in enumerate(lengths) if length != lengths[0]), None)
        example = f": row 0 has {lengths[0]} values and row {odd} has {lengths[odd]}" if odd else ""
        raise DataError(
            f"the {name} are ragged, with rows of unequal lengths{example}. Pad them to one length."
        ) from None


def _from_pandas(name: str, part: Any, columns: Sequence[str] | None) -> Reader:
    """Return the reader for a Series or a DataFrame. Raise if its columns cannot be used."""
    if getattr(part, "ndim", 0) == 1:
        from pandas import Series

        return Reader(_column_values(Series(part)))
    if not hasattr(part, "columns"):
        raise DataError(f"the {name} are a {type(part).__name__}; give {_ACCEPTED}.")
    positions, dtypes = positions_of(name, part.columns, columns), list(part.dtypes)
    for i, dtype in ((i, dtypes[i]) for i in positions):
        is_text = dtype.kind not in "biuf" and not _holds_numbers(part.iloc[:, i])
        is_label = len(positions) == 1 and "labels" in name
        if is_label and (is_text or _holds_whole_numbers(part.iloc[:, i])):  # Floats merge ids.
            values = _column_values(part.iloc[:, i])
            reader = Reader(values if is_text else values[:, None])
            reader.columns = (str(part.columns[i]),)
            return reader
        if is_text:
            advice = (
                " A model that is built with prepare=True does that." if "inputs" in name else ""
            )
            raise DataError(
                f"the {name} have a column that is not numeric: {str(part.columns[i])!r}, of "
                f"type {dtype}. Drop it, or encode it, as pandas.get_dummies does.{advice}"
            )
    return Frame(part, positions)


def _holds_numbers(column: Any) -> bool:
    from pandas.api.types import infer_dtype

    return infer_dtype(getattr(column.dtype, "categories", column)) in _NUMERIC_PANDAS_TYPES


def _holds_whole_numbers(column: Any) -> bool:
    """Return whether a column has a dtype of integers, or categories of those, and no gaps."""
    dtype = getattr(column.dtype, "categories", column).dtype
    return dtype.kind in "iu" and not column.hasnans


def _column_values(column: Any) -> NDArray[Any]:
    """Return a pandas column as numbers, or else as objects. Missing values are NaN or None."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return np.asarray(column)  # Without a copy.
    if _holds_whole_numbers(column):
        return np.asarray(column.to_numpy(np.uint64 if column.dtype.kind == "u" else np.int64))
    if column.dtype.kind in "biuf" or _holds_numbers(column):
        return np.asarray(column.astype("Float64").to_numpy(np.float64, na_value=np.nan))
    return np.asarray(column.to_numpy(object, na_value=None))
