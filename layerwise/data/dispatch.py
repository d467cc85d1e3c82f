"""Picks the reader for a part of the data, and says what is wrong with a part that has none."""

from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import DataError
from .readers import (
    Chunked,
    Frame,
    Indexed,
    Mapped,
    Reader,
    Sparse,
    TorchTensor,
    as_array,
    refuse_closed,
)

_ACCEPTED = "a NumPy array, a tensor, an h5py dataset, a pandas object, a sparse matrix or lists"
_NUMERIC_PANDAS_TYPES = "integer", "floating", "mixed-integer-float", "decimal", "boolean"


def reader_for(name: str, part: Any, columns: Sequence[str] | None) -> Reader:
    """Return the reader for ``part``. ``columns`` picks those of a DataFrame by name."""
    if isinstance(part, Reader):
        return part
    refuse_closed(name, part)
    if isinstance(part, h5py.Group):
        members = list(part)[:20]
        raise DataError(f"the {name} are an HDF5 group. Give one of its datasets: {members}.")
    if isinstance(part, list | tuple | range):
        return Reader(_from_lists(name, part))
    if hasattr(part, "iloc") or type(part).__module__.startswith("pandas"):
        return _from_pandas(name, part, columns)
    if hasattr(part, "tocsr"):
        return Sparse(part.tocsr())
    if isinstance(part, torch.Tensor) and part.layout == torch.strided and not part.is_nested:
        return TorchTensor(part)
    if isinstance(part, np.ndarray):
        return (Mapped if getattr(part, "filename", None) else Reader)(part)
    is_array_like = all(hasattr(part, attribute) for attribute in ("shape", "dtype", "__getitem__"))
    if not is_array_like or not isinstance(part.dtype, np.dtype | type | str):
        raise DataError(f"the {name} are a {type(part).__name__}; give {_ACCEPTED}.")
    has_chunks = hasattr(part, "chunks") and all(isinstance(n, int) for n in part.chunks or ())
    return (Chunked if has_chunks else Indexed)(part)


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
    positions = {str(column): i for i, column in enumerate(part.columns)}
    if len(positions) < part.shape[1]:
        twice = next(c for i, c in enumerate(part.columns) if positions[str(c)] != i)
        raise DataError(f"the {name} have two columns named {str(twice)!r}. Rename one.")
    if missing := [column for column in columns or () if column not in positions]:
        raise DataError(
            f"the {name} have no column {', '.join(map(repr, missing[:10]))}, which the model was "
            "trained with. Add it, or give an array to go by position."
        )
    if columns and tuple(positions) != tuple(columns):
        part = part.iloc[:, [positions[column] for column in columns]]
    for i, dtype in enumerate(part.dtypes):
        if dtype.kind not in "biuf" and not _holds_numbers(part.iloc[:, i]):
            if part.shape[1] == 1 and "labels" in name:
                return Reader(_column_values(part.iloc[:, 0]))
            raise DataError(
                f"the {name} have a column that is not numeric: {str(part.columns[i])!r}, of "
                f"type {dtype}. Drop it, or encode it, as pandas.get_dummies does."
            )
    objects = {column: "Float64" for column, dtype in part.dtypes.items() if dtype == np.dtype("O")}
    return Frame(part.astype(objects) if objects else part)


def _holds_numbers(column: Any) -> bool:
    from pandas.api.types import infer_dtype

    return infer_dtype(getattr(column.dtype, "categories", column)) in _NUMERIC_PANDAS_TYPES


def _column_values(column: Any) -> NDArray[Any]:
    """Return a pandas column as float64, or else as objects. Missing values are NaN or None."""
    if column.dtype.kind in "biuf" or _holds_numbers(column):
        return np.asarray(column.astype("Float64").to_numpy(np.float64, na_value=np.nan))
    return np.asarray(column.to_numpy(object, na_value=None))
