"""The names that a model has learned from its data: of columns, and of classes."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_text(label: str | bytes) -> str:
    return label.decode("utf-8", "surrogateescape") if isinstance(label, bytes) else str(label)


@dataclass(frozen=True)
class Names:
    """Its fields are file format. Classes that came as bytes are given back as bytes."""

    inputs: tuple[str, ...] | None = None
    targets: tuple[str, ...] | None = None
    classes: tuple[str, ...] | None = None
    classes_are_bytes: bool = False

    def with_classes(self, labels: Collection[str | bytes]) -> "Names":
        are_bytes = all(isinstance(label, bytes) for label in labels)
        return replace(
            self, classes=tuple(sorted(set(map(as_text, labels)))), classes_are_bytes=are_bytes
        )

    def labels(self, count: int) -> NDArray[Any]:
        """What each of ``count`` output units stands for."""
        if self.classes is None:
            return np.arange(count, dtype=np.int64)
        if self.classes_are_bytes:
            return np.array([name.encode("utf-8", "surrogateescape") for name in self.classes])
        return np.array(self.classes)

    @classmethod
    def from_dict(cls, plain: dict[str, Any], outputs: int) -> "Names":
        """Raises ``ValueError`` unless they fit a net with so many outputs."""
        lists = {key: plain.get(key) for key in ("inputs", "targets", "classes")}
        for key, names in lists.items():
            is_texts = isinstance(names, list) and all(isinstance(name, str) for name in names)
            if names is not None and not is_texts:
                raise ValueError(f"the names of its {key} are not text")
        if lists["classes"] is not None and len(lists["classes"]) != outputs:
            raise ValueError("its classes do not fit its output layer")
        as_tuples = {key: tuple(names) if names else None for key, names in lists.items()}
        return cls(**as_tuples, classes_are_bytes=bool(plain.get("classes_are_bytes")))
