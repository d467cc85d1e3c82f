"""Reads rows from arrays, memmaps, tensors and HDF5 datasets, without loading the whole."""

from typing import Any

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import DataError
from ..storage.tiles import spans

Rows = slice | NDArray[np.int64]

_INDICES_PER_READ = 256  # h5py slows down more than in proportion on long lists.
_ACCEPTED = "a NumPy array or memmap, a dense tensor or an h5py dataset"


class Source:
    """One part of the data. ``name`` is what errors call it, such as "training inputs"."""

    def __init__(self, name: str, part: Any) -> None:
        self.name = name
        self._part = _as_array_like(name, part)
        self.shape: tuple[int, ...] = tuple(self._part.shape or ())
        if not self.shape:
            raise DataError(
                f"the {name} are a single value; give an array with one row per example."
            )
        if not _holds_real_numbers(self._part):
            raise DataError(f"the {name} have dtype {self._part.dtype}; they must be real numbers.")

    def read(self, rows: Rows) -> NDArray[Any]:
        """The rows, in the source's own dtype. It may share the caller's memory."""
        if isinstance(self._part, torch.Tensor):
            values = _read_tensor(self._part, rows)
        elif isinstance(self._part, np.ndarray):
            values = self._part[rows]
        else:
            values = self._read_file(rows)
        if np.ma.is_masked(values):
            values = np.ma.filled(values.astype(np.float64), np.nan)
        return np.asarray(values)

    def _read_file(self, rows: Rows) -> NDArray[Any]:
        try:
            if isinstance(rows, slice):
                return np.asarray(self._part[rows])
            order = np.argsort(rows)  # h5py takes only increasing indices.
            groups = [self._part[rows[order[span]]] for span in spans(len(rows), _INDICES_PER_READ)]
            return np.asarray(np.concatenate(groups)[np.argsort(order)])
        except (OSError, RuntimeError) as error:
            raise DataError(f"the {self.name} cannot be read: {error}") from error


def _as_array_like(name: str, part: Any) -> Any:
    if isinstance(part, h5py.HLObject) and not part:
        raise DataError(
            f"the {name} are in a closed HDF5 file. Keep it open while they are in use."
        )
    if isinstance(part, h5py.Group):
        raise DataError(
            f"the {name} are an HDF5 group. Give one of its datasets: {list(part)[:20]}."
        )
    if isinstance(part, list | tuple):
        try:
            return np.asarray(part)
        except ValueError as error:
            raise DataError(f"the {name} have rows of unequal lengths: {error}") from error
    # Tables and sparse matrices have these attributes too, but index by other rules.
    is_array_like = all(hasattr(part, attribute) for attribute in ("shape", "dtype", "__getitem__"))
    is_sparse = hasattr(part, "toarray") or getattr(part, "layout", torch.strided) != torch.strided
    if not is_array_like or hasattr(part, "iloc") or is_sparse:
        raise DataError(f"the {name} are a {type(part).__name__}; give {_ACCEPTED}.")
    return part


def _holds_real_numbers(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return not part.is_complex()
    return np.dtype(part.dtype).kind in "biuf"


def _read_tensor(tensor: torch.Tensor, rows: Rows) -> NDArray[Any]:
    values = tensor.detach()[rows if isinstance(rows, slice) else torch.from_numpy(rows)].cpu()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
