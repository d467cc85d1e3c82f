"""The short way from data in memory to a step: one copy, and one check of each row."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import devices
from ..storage.store import DTYPES
from .readers import Reader, Rows

# To look up whether a narrower row was checked takes as long as to check it.
_REMEMBERED_FROM_BYTES = 256
_TORCH_DTYPES = {np.dtype(name): dtype for name, dtype in DTYPES.items()}


class Wanted(NamedTuple):
    """The tensor that a step takes, and the range that its values must lie in."""

    dtype: torch.dtype
    device: torch.device
    least: float
    most: float


class Gatherer:
    """Copies rows straight into the tensor that a step takes. What it cannot serve or finds fault
    with is left to the readers, which convert, and which say what is wrong."""

    is_on_device = False

    @staticmethod
    def of(reader: Reader) -> "Gatherer":
        values = reader.in_memory
        if isinstance(values, Tensor):
            return _OnDevice(reader)
        return Gatherer() if values is None else _OnHost(reader)

    def gather(self, rows: Rows, wanted: Wanted) -> Tensor | None:
        return None

    def forget_checks(self) -> None:
        """The caller may have changed the values."""


class _OnHost(Gatherer):
    def __init__(self, reader: Reader) -> None:
        self._reader, self._dtype = reader, _TORCH_DTYPES.get(reader.dtype)
        self._is_remembered = reader.row_bytes >= _REMEMBERED_FROM_BYTES
        self._is_checked: NDArray[np.bool_] | None = None

    def gather(self, rows: Rows, wanted: Wanted) -> Tensor | None:
        values = self._reader.in_memory
        is_cast = self._dtype != wanted.dtype
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
            return None
        if is_cast and not wanted.dtype.is_floating_point:
            return None
        if is_cast or isinstance(rows, slice):
            some = values[rows]
            if not self._are_in_range(some, rows, wanted):
                return None
            tensor = devices.staging(some.shape, wanted.dtype, wanted.device)
            tensor.numpy()[...] = some
            return tensor
        tensor = devices.staging((len(rows), *values.shape[1:]), wanted.dtype, wanted.device)
        some = values.take(rows, 0, tensor.numpy(), "clip")  # Any other mode copies twice.
        return tensor if self._are_in_range(some, rows, wanted) else None

    def _are_in_range(self, some: NDArray[Any], rows: Rows, wanted: Wanted) -> bool:
        if self._is_checked is not None and self._is_checked[rows].all():
            return True
        if not wanted.least <= float(some.min()) <= float(some.max()) <= wanted.most:
            return False
        if self._is_remembered:
            if self._is_checked is None:
                self._is_checked = np.zeros(self._reader.shape[0], bool)
            self._is_checked[rows] = True
        return True

    def forget_checks(self) -> None:
        self._is_checked = None


class _OnDevice(Gatherer):
    """A check makes the host wait for the device, so all rows are checked at once."""

    is_on_device = True

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._range: list[float] | None = None

    def gather(self, rows: Rows, wanted: Wanted) -> Tensor | None:
        values = self._reader.in_memory
        if not isinstance(values, Tensor) or (values.dtype, values.device) != wanted[:2]:
            return None
        self._range = self._range or torch.stack(torch.aminmax(values)).tolist()
        if not wanted.least <= self._range[0] <= self._range[1] <= wanted.most:
            return None
        if isinstance(rows, slice):
            return values[rows].clone()  # A module may change its input.
        return values.index_select(0, devices.upload(torch.from_numpy(rows), values.device))

    def forget_checks(self) -> None:
        self._range = None
