"""The classes of a classifier: which label each output unit stands for."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.serialization import saved_as

LABEL_DTYPES = {"b": "bool", "i": "int64", "u": "int64", "f": "float64"}  # By NumPy's kind.


def as_text(label: str | bytes) -> str:
    """Return the label as a string from which its bytes can be restored."""
    return label.decode("utf-8", "surrogateescape") if isinstance(label, bytes) else str(label)


@dataclass(frozen=True)
class Classes:
    """The sorted labels, kept as text. ``dtype`` is the type in which the caller gave them and gets
    them back: "str", "bytes", or one of ``LABEL_DTYPES``."""

    names: tuple[str, ...] = saved_as("names")
    dtype: str = saved_as("dtype")

    def __post_init__(self) -> None:
        if self.are_numbers and not (
            self.dtype in LABEL_DTYPES.values()
            and self.names
            and (self.labels[1:] > self.labels[:-1]).all()
        ):
            raise ValueError("its classes are not numbers in order")

    @classmethod
    def of_texts(cls, labels: Collection[str | bytes]) -> "Classes":
        are_bytes = all(isinstance(label, bytes) for label in labels)
        return cls(tuple(sorted(set(map(as_text, labels)))), "bytes" if are_bytes else "str")

    @classmethod
    def of_numbers(cls, labels: NDArray[Any]) -> "Classes":
        """The labels must be sorted and distinct."""
        names = tuple(str(label + 0) for label in labels.tolist())  # True becomes 1.
        return cls(names, labels.dtype.name)

    @property
    def are_numbers(self) -> bool:
        return self.dtype not in ("str", "bytes")

    @cached_property
    def labels(self) -> NDArray[Any]:
        """The label of each output unit, in the caller's type."""
        if self.are_numbers:
            wide = np.float64 if self.dtype == "float64" else np.int64
            return np.array(self.names).astype(wide).astype(self.dtype)
        if self.dtype == "bytes":
            return np.array([name.encode("utf-8", "surrogateescape") for name in self.names])
        return np.array(self.names)

    @cached_property
    def _units(self) -> dict[str | None, int]:
        return {name: unit for unit, name in enumerate(self.names)}

    def encode(self, labels: NDArray[Any]) -> NDArray[np.int64]:
        """Return the output unit of each label, or -1 where the label is not one of the classes."""
        if self.are_numbers and labels.dtype.kind in "biuf":
            units = np.searchsorted(self.labels, labels).clip(max=len(self.names) - 1)
            return np.where(self.labels[units] == labels, units, -1).astype(np.int64)
        texts = (as_text(x) if isinstance(x, str | bytes) else None for x in labels.flat)
        return np.array([self._units.get(x, -1) for x in texts], np.int64).reshape(labels.shape)
