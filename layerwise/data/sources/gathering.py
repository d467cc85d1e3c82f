"""The fast path from data in memory to a step: one copy, and one check of each row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...backend import transfers
from ...preprocess.scaling import Scale
from ...storage.store import DTYPES
from .readers import Reader, Rows, indices

# For narrower rows, looking up an earlier check takes as long as checking again.
_REMEMBERED_FROM_BYTES = 256
_TORCH_DTYPES = {np.dtype(name): dtype for name, dtype in DTYPES.items()}


Load = Callable[[Rows, Any], Tensor]
"""Loads some rows of one field, given their weights: on the host, unless they are on the device."""

Select = Callable[[NDArray[np.int64]], NDArray[np.int64]]


class TensorSpec(NamedTuple):
    """The tensor that a step takes. ``min`` and ``max`` bound its values before scaling."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    min: float
    max: float
    scale: Scale | None = None


class Gatherer:
    """Copies rows that are in memory straight into the tensor that a step takes.

    If the data needs converting or holds a bad value, it falls back to the readers, which say what
    is wrong. This base class is for data in files, and always falls back.
    """

    is_on_device = False
    working_bytes = 0

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    @staticmethod
    def of(reader: Reader) -> "Gatherer":
        """Return the gatherer for wherever the reader's values are."""
        values = reader.in_memory
        if isinstance(values, Tensor):
            return _OnDevice(reader)
        return Gatherer(reader) if values is None else _OnHost(reader)

    def loader(self, spec: TensorSpec, select: Select | None, fallback: Load) -> Load:
        """Return a function that loads rows by the fast path, or else through ``fallback``.

        ``select`` maps rows to the stored ones, if the data is a subset.
        """
        if not self._serves(values := self._reader.in_memory, spec):
            return fallback

        def load(rows: Rows, weights: Any) -> Tensor:
            if weights is not None and not weights.all():  # Only readers mask rows of weight 0.
                return fallback(rows, weights)
            stored = rows
            if select:
                stored = select(indices(rows))
            if (tensor := self._gather(values, stored, spec)) is None:
                return fallback(rows, weights)
            return tensor if tensor.shape[1:] == spec.shape else tensor.view(-1, *spec.shape)

        return load

    def forget_checks(self) -> None:
        """Check all rows again, as the caller may have changed them."""

    def _serves(self, values: Any, spec: TensorSpec) -> bool:
        return False

    def _gather(self, values: Any, rows: Rows, spec: TensorSpec) -> Tensor | None:
        """Return the rows as a new tensor, or ``None`` if a value is out of range."""
        raise NotImplementedError


class _OnHost(Gatherer):
    """Gathers from a NumPy array. If rows are wide, it remembers which have passed the check."""

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        self._dtype = _TORCH_DTYPES.get(reader.dtype)
        self._is_remembered = reader.row_bytes >= _REMEMBERED_FROM_BYTES
        self.working_bytes = reader.shape[0] * self._is_remembered
        self._is_checked: NDArray[np.bool_] | None = None

    def _serves(self, values: Any, spec: TensorSpec) -> bool:
        is_real = isinstance(values, np.ndarray) and values.dtype.kind in "biuf"
        return is_real and (self._dtype == spec.dtype or spec.dtype.is_floating_point)

    def _gather(self, values: Any, rows: Rows, spec: TensorSpec) -> Tensor | None:
        if self._dtype != spec.dtype or isinstance(rows, slice):
            some = values[rows]
            if not self._are_in_range(some, rows, spec):
                return None
            tensor = transfers.staging(some.shape, spec.dtype, spec.device)
            _fill(tensor, some, spec)
            return tensor
        tensor = transfers.staging((len(rows), *values.shape[1:]), spec.dtype, spec.device)
        some = values.take(rows, 0, tensor.numpy(), "clip")  # Any other mode copies twice.
        if not self._are_in_range(some, rows, spec):
            return None
        if spec.scale:
            _fill(tensor, some, spec)
        return tensor

    def _are_in_range(self, some: NDArray[Any], rows: Rows, spec: TensorSpec) -> bool:
        if self._is_checked is not None and self._is_checked[rows].all():
            return True
        # These start sooner than min and max, and they too find a NaN.
        if not spec.min <= some.item(some.argmin()) <= some.item(some.argmax()) <= spec.max:
            return False
        if self._is_remembered:
            if self._is_checked is None:
                self._is_checked = np.zeros(self._reader.shape[0], bool)
            self._is_checked[rows] = True
        return True

    def forget_checks(self) -> None:
        self._is_checked = None


def _fill(tensor: Tensor, values: NDArray[Any], spec: TensorSpec) -> None:
    if spec.scale:
        shape = len(values), *spec.shape
        spec.scale.apply(values.reshape(shape), tensor.numpy().reshape(shape))
    else:
        tensor.numpy()[...] = values


class _OnDevice(Gatherer):
    """Gathers from a tensor on the model's device.

    A check makes the host wait for the device, so all rows are checked at once.
    """

    is_on_device = True
    _range: list[float] | None = None

    def _serves(self, values: Any, spec: TensorSpec) -> bool:
        is_alike = isinstance(values, Tensor) and (values.dtype, values.device) == spec[:2]
        return is_alike and (spec.scale is None or spec.scale.suits_float32)

    def _gather(self, values: Tensor, rows: Rows, spec: TensorSpec) -> Tensor | None:
        self._range = self._range or torch.stack(torch.aminmax(values)).tolist()
        if not spec.min <= self._range[0] <= self._range[1] <= spec.max:
            return None
        if isinstance(rows, slice):
            tensor = values[rows].clone()  # A module may change its input.
        else:
            tensor = values.index_select(0, transfers.upload(torch.from_numpy(rows), values.device))
        if spec.scale:
            spec.scale.apply_on_device(tensor.view(-1, *spec.shape))
        return tensor

    def forget_checks(self) -> None:
        self._range = None
