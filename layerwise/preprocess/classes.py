"""The classes of a classifier: which label each output unit stands for."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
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


def fold(text: str) -> str:
    """Return the text without what people vary: letter case and width, spaces and a full stop."""
    folded = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return folded.rstrip(".\0") or folded


def unique_by(key: Callable[[str], Any], texts: Sequence[str]) -> dict[Any, int]:
    """Return the index of each text by its key, for the keys that only one text has."""
    keys = [key(text) for text in texts]
    counts = Counter(keys)
    return {x: index for index, x in enumerate(keys) if x is not None and counts[x] == 1}


def usual_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each spelling of a word, such as "male" or "MALE", to its most common one.

    Letter case may be what tells codes apart, as in "Aa" and "AA" or "mW" and "MW", so short ones
    and those in mixed case are left alone.
    """
    usual: dict[str, str] = {}
    spellings = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        word = " ".join(text.split())
        is_plain = word in (word.lower(), word.upper(), word.title(), word.capitalize())
        is_word = is_plain and (sum(map(str.isalpha, word)) > 2 or word.lower() in ("no", "ok"))
        key = fold(word) if is_word else unicodedata.normalize("NFC", word)
        spellings[text] = usual.setdefault(key, text)
    return spellings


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
    def takes_numbers(self) -> bool:
        """Whether a number given as a label is a class's name, as with "1", "2" and "10". If not,
        it is the index of a class."""
        return self.are_numbers or all(name.lstrip("-").isdecimal() for name in self.names)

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
    def _units(self) -> dict[str, int]:
        return {name: unit for unit, name in enumerate(self.names)}

    def _unit_of(self, label: object) -> int:
        """A label in another letter case is matched if only one class fits it."""
        if isinstance(label, int | float | np.integer | np.floating) and label % 1 == 0:
            label = str(int(label))
        if not isinstance(label, str | bytes):
            return -1
        unit = self._units.get(text := as_text(label))
        return self._by_fold.get(fold(text), -1) if unit is None else unit

    @cached_property
    def _by_fold(self) -> dict[str, int]:
        return unique_by(fold, self.names)

    def encode(self, labels: NDArray[Any]) -> NDArray[np.int64]:
        """Return the output unit of each label, or -1 where the label is not one of the classes."""
        if self.are_numbers and labels.dtype.kind in "biuf":
            units = np.searchsorted(self.labels, labels).clip(max=len(self.names) - 1)
            return np.where(self.labels[units] == labels, units, -1).astype(np.int64)
        return np.array([self._unit_of(x) for x in labels.flat], np.int64).reshape(labels.shape)
