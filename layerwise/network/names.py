"""The names that a model has learned from its data: of columns, and of classes."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..serialization import saved_as


def as_text(label: str | bytes) -> str:
    """Return the label as a string from which its bytes can be restored."""
    return label.decode("utf-8", "surrogateescape") if isinstance(label, bytes) else str(label)


@dataclass(frozen=True)
class Names:
    """Column and class names. Classes that came as bytes are given back as bytes."""

    inputs: tuple[str, ...] | None = saved_as("inputs", None)
    targets: tuple[str, ...] | None = saved_as("targets", None)
    classes: tuple[str, ...] | None = saved_as("classes", None)
    classes_are_bytes: bool = saved_as("classes_are_bytes", False)

    def with_classes(self, labels: Collection[str | bytes]) -> "Names":
        """Return a copy whose classes are the distinct ``labels``, sorted."""
        are_bytes = all(isinstance(label, bytes) for label in labels)
        classes = tuple(sorted(set(map(as_text, labels))))
        return replace(self, classes=classes, classes_are_bytes=are_bytes)

    def labels(self, count: int) -> NDArray[Any]:
        """Return the label that each of ``count`` output units stands for."""
        if self.classes is None:
            return np.arange(count, dtype=np.int64)
        if self.classes_are_bytes:
            return np.array([name.encode("utf-8", "surrogateescape") for name in self.classes])
        return np.array(self.classes)
