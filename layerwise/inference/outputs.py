"""Gathers predictions into a new array, or into the caller's array or HDF5 dataset."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import DataError, warn
from ..data.sources.buffers import Buffer, BufferConfig
from ..data.sources.readers import refuse_closed
from ..preprocess.scaling import Scale

Chunks = Iterator[tuple[slice, NDArray[Any]]]

_MAX_GATHERED_BYTES = 2**26
_FEW_ROWS = 16


def collect(
    chunks: Chunks, shape: tuple[int, ...], dtype: Any, out: Any, buffering: BufferConfig
) -> Any:
    """Write the chunks of rows into ``out``, or else into a new array, and return that."""
    if out is None:
        out = np.empty(shape, dtype)
    else:
        _require_fit(out, shape, np.dtype(dtype))
    stored = getattr(out, "chunks", None)
    for rows, values in _in_whole_chunks(chunks, shape, stored[0], buffering) if stored else chunks:
        if out.dtype.kind in "iu" and values.max() > np.iinfo(out.dtype).max:
            raise DataError(
                f"out has dtype {out.dtype}, which cannot hold the label {values.max()}."
            )
        try:
            out[rows] = values.astype(object) if out.dtype.kind == "O" else values
        except (OSError, RuntimeError, ValueError) as error:
            raise DataError(f"out cannot be written to: {error}") from error
    return out


def warn_if_too_coarse(out: Any, scale: Scale | None) -> None:
    """Warn if the dtype of ``out`` rounds results by over a hundredth of their spread."""
    refuse_closed("out", out)
    dtype = getattr(out, "dtype", None)
    if not (scale and isinstance(dtype, np.dtype) and dtype.kind == "f"):
        return
    if (np.finfo(dtype).eps * np.abs(scale.mean) > 0.01 * scale.spread).any():
        warn(
            f"out has dtype {dtype}, which rounds away much of what these results differ in. "
            "Give it the dtype float64."
        )


def _in_whole_chunks(
    chunks: Chunks, shape: tuple[int, ...], chunk_rows: int, buffering: BufferConfig
) -> Chunks:
    """Regroup the rows so that each write fills a stored chunk of ``chunk_rows``.

    A compressed chunk that is written bit by bit is unpacked and packed again each time.
    """
    buffer = None
    for rows, values in chunks:
        size = max(1, min(chunk_rows, _MAX_GATHERED_BYTES // values[:1].nbytes))
        if size <= _FEW_ROWS:
            yield rows, values
            continue
        buffer = buffer or Buffer((size, *shape[1:]), values.dtype, buffering)
        for start in range(rows.start - rows.start % size, rows.stop, size):
            first, stop = max(start, rows.start), min(start + size, rows.stop)
            buffer[first - start : stop - start] = values[first - rows.start : stop - rows.start]
            if stop in (start + size, shape[0]):
                yield slice(start, stop), buffer[np.arange(stop - start)]


def _require_fit(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Raise unless ``out`` can hold results of this shape and dtype."""
    refuse_closed("out", out)
    if not isinstance(getattr(out, "dtype", None), np.dtype) or not hasattr(out, "__setitem__"):
        raise DataError(
            f"out must be a NumPy array or an h5py dataset, not a {type(out).__name__}."
        )
    if tuple(out.shape) != shape:
        raise DataError(f"out has shape {out.shape}, but the result has shape {shape}.")
    holds_labels = dtype.kind == "i" and out.dtype.kind == "u"
    holds_text = out.dtype.kind in (dtype.kind, "O") and np.can_cast(dtype, out.dtype)
    holds_numbers = np.can_cast(dtype, out.dtype, "same_kind") or holds_labels
    if not (holds_text if dtype.kind in "US" else holds_numbers):
        raise DataError(f"out has dtype {out.dtype}, which cannot hold {dtype} results.")
