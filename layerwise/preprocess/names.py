"""What a model has learned of its data's form: its columns, their preparation, and its classes."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.serialization import saved_as
from .columns import Preparation


def as_text(label: str | bytes) -> str:
    """Return the label as a string from which its bytes can be restored."""
    return label.decode("utf-8", "surrogateescape") if isinstance(label, bytes) else str(label)


LABEL_DTYPES = {"b": "bool", "i": "int64", "u": "int64", "f": "float64"}  # By NumPy's kind.


@dataclass(frozen=True)
class Names:
    """Column and class names. Classes that came as bytes, or as numbers of a ``label_dtype``, are
    given back so. An output that ``is_borrowed`` from another model may get a new meaning."""

    inputs: tuple[str, ...] | None = saved_as("inputs", None)
    targets: tuple[str, ...] | None = saved_as("targets", None)
    classes: tuple[str, ...] | None = saved_as("classes", None)
    classes_are_bytes: bool = saved_as("classes_are_bytes", False)
    label_dtype: str | None = saved_as("label_dtype", None)
    preparation: Preparation | None = saved_as("preparation", None)
    is_borrowed: bool = saved_as("is_borrowed", False)

    def with_classes(self, labels: Collection[str | bytes]) -> "Names":
        """Return a copy whose classes are the distinct ``labels``, sorted."""
        are_bytes = all(isinstance(label, bytes) for label in labels)
        classes = tuple(sorted(set(map(as_text, labels))))
        return replace(self, classes=classes, classes_are_bytes=are_bytes, label_dtype=None)

    def with_numbers(self, labels: NDArray[Any]) -> "Names":
        """Return a copy whose classes are these sorted, distinct numbers."""
        classes = tuple(str(x + 0) for x in labels.tolist())  # True becomes 1.
        return replace(
            self, classes=classes, classes_are_bytes=False, label_dtype=labels.dtype.name
        )

    @cached_property
    def numbers(self) -> NDArray[Any]:
        """The classes, if they are numbers."""
        wide = np.float64 if self.label_dtype == "float64" else np.int64
        return np.array(self.classes).astype(wide).astype(self.label_dtype)

    def labels(self, count: int) -> NDArray[Any]:
        """Return the label that each of ``count`` output units stands for."""
        if self.classes is None:
            return np.arange(count, dtype=np.int64)
        if self.label_dtype:
            return self.numbers.copy()
        if self.classes_are_bytes:
            return np.array([name.encode("utf-8", "surrogateescape") for name in self.classes])
        return np.array(self.classes)
