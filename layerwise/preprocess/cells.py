"""The cells of one column in one spelling, whichever reader they came from."""

import numbers
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .classes import as_text
from .numbers import Reading, read

# All that pandas reads as missing, and a few more. They match in any letter case.
GAPS = frozenset(
    {"na", "n/a", "#n/a", "#na", "#n/a n/a", "<na>", "nan", "-nan", "nat", "null", "none", "\\n"}
    | {"1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"}
)
BOOLEANS = {"True": Reading(1.0, 1.0), "False": Reading(0.0, 0.0)}


@dataclass(frozen=True)
class Cells:
    """One column: its distinct values as ``texts``, and for each row the index of its text in
    ``codes``, or -1 for a gap. All work on a column is done once for each distinct value.

    Messages call the column ``where``, and its rows by their ``labels``, such as lines of a file.
    """

    where: str
    texts: list[str]
    codes: NDArray[np.int64]
    typed: frozenset[str]  # The texts that stand for real numbers, whose decimal mark is known.
    labels: Any
    label_word: str

    @classmethod
    def of(cls, where: str, series: Any, label_word: str) -> "Cells":
        codes, distinct = series.factorize()
        values = distinct.tolist() if series.dtype.kind != "f" else list(np.asarray(distinct))
        texts = [_text(value) for value in values]
        typed = frozenset(x for x, value in zip(texts, values, strict=True) if _is_number(value))
        return cls(where, texts, codes, typed, series.index, label_word).renamed({})

    def renamed(self, names: Mapping[str, str]) -> "Cells":
        """Return a copy with these texts replaced. Equal texts become one, and "" a gap."""
        texts = [names.get(text, text) for text in self.texts]
        places = {text: place for place, text in enumerate(dict.fromkeys(filter(None, texts)))}
        codes = np.array([*(places.get(text, -1) for text in texts), -1])[self.codes]
        return replace(self, texts=list(places), codes=codes)

    def without(self, gaps: Collection[str] = GAPS) -> "Cells":
        """Return a copy in which these texts, given in lower case, are gaps."""
        found = [text for text in self.texts if text.casefold() in gaps]
        return self.renamed(dict.fromkeys(found, "")) if found else self

    def counts(self, rows: Any = slice(None)) -> NDArray[np.int64]:
        """Return how many of these rows have each text."""
        return np.bincount(self.codes[rows] + 1, minlength=len(self.texts) + 1)[1:]

    def by_row(self, values: Any) -> NDArray[np.float64]:
        """Return each row's value, given the value of each text. A gap is NaN."""
        return np.append(np.asarray(values, np.float64), np.nan)[self.codes]

    @cached_property
    def readings(self) -> list[Reading]:
        """The number that each text may spell. Booleans are 0 and 1."""
        return [
            Reading(float(x), float(x)) if x in self.typed else BOOLEANS.get(x) or read(x)
            for x in self.texts
        ]

    def locate(self, place: int) -> str:
        """Return the first row, or line of a file, that has this text; with -1, the first gap."""
        return f"{self.label_word} {self.labels[int((self.codes == place).argmax())]}"

    def show(self, place: int) -> str:
        """Return a text and where it first stands, for a message."""
        return f"{self.texts[place][:40]!r} in {self.locate(place)}"


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real | Decimal) and not isinstance(value, bool)


def _text(value: Any) -> str:
    """Return one spelling for a value that one reader gives as 7.0 and another as "7"."""
    if type(value) is not str and _is_number(value) and abs(value) < 2**53 and value == int(value):
        return str(int(value))
    text = unicodedata.normalize("NFC", as_text(value)).replace("\xa0", " ").strip()
    if text.startswith('="') and text.endswith('"'):  # Exports guard text from Excel like this.
        text = text[2:-1]
    return text.capitalize() if text.lower() in ("true", "false") else text
