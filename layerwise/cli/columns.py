"""Turns a CSV file's text into the inputs, targets and weights that a model takes."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.errors import DataError, warn
from ..data import dates, tables
from ..preprocess.columns import CATEGORY, NUMBER, Column
from . import csv_files
from .csv_files import Cells

MAX_WHOLE_LABELS = 20
_GAPS = frozenset({"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"})
_GAPS_AMONG_NUMBERS = _GAPS | {"", "None"}
_CODE = re.compile(r"0\d+")
_BOOLEANS = {"true": True, "false": False}


@contextlib.contextmanager
def remedies_as_flags() -> Iterator[None]:
    """Have the library's errors about a table name what can be typed."""
    try:
        yield
    except DataError as error:
        flags = {
            tables.NA_VALUES: "give --na-values",
            tables.DECIMAL: "for the first, give --decimal ,",
            tables.AS_CATEGORY: "name it in --categories",
        }
        for remedy, flag in flags.items():
            error.args = tuple(line.replace(remedy, flag) for line in error.args)
        raise


@dataclass(frozen=True)
class Spelling:
    """How a file writes numbers and gaps, and which of its columns are to be taken as they are."""

    decimal: str = "."
    na_values: Sequence[str] = ()
    categories: Sequence[str] = ()

    def inputs(self, cells: Cells, names: Sequence[str], known: Sequence[Column] | None) -> Any:
        """Return these columns: as a model has ``known`` them, or else as they appear."""
        import pandas as pd

        columns = {}
        for i, name in enumerate(names):
            texts = self._texts(cells, name)
            columns[name] = self._as_known(texts, known[i]) if known else self._as_found(texts)
        return pd.DataFrame(columns)

    def like(self, cells: Cells, x: Any) -> Any:
        """Return the columns that ``x`` has, read as they were for it."""
        known = [
            Column()
            if column.dtype.kind in "if"
            else Column(CATEGORY, values=tuple(column.unique()))
            for _, column in x.items()
        ]
        return self.inputs(cells, list(x), known)

    def targets(self, cells: Cells, name: str, are_text: bool | None) -> Any:
        """Return a column without gaps. Unless it is known whether they ``are_text``, its values
        are numbers or booleans if they all can be."""
        texts, is_literal = self._texts(cells, name), name in self.categories
        is_gap = (texts == "") | (texts.isin(_GAPS) & (not is_literal))
        if is_gap.any():
            line = is_gap.idxmax()
            advice = f", or if {texts[line]!r} is a label, give --categories {name}"
            raise DataError(
                f"the column {name!r} of {cells.path} has no value in line {line}, and in "
                f"{is_gap.sum()} row(s) in all. Fill or delete those{advice * bool(texts[line])}."
            )
        texts = texts.str.normalize("NFC")  # An accent has two encodings.
        if are_text or (are_text is None and (is_literal or _are_codes(texts))):
            return texts
        if (flags := texts.str.lower().map(_BOOLEANS)).notna().all():
            return flags.astype(bool)
        if (numbers := self._numbers(texts, frozenset())) is not None:
            return _whole_if_so(numbers)
        texts = self._with_points(texts)
        if are_text is False:
            tables.require_numbers(f"the column {name!r}", texts)
        tables.refuse_mostly_numbers(f"the column {name!r}", texts)
        return texts

    def _texts(self, cells: Cells, name: str) -> Any:
        texts = cells.frame[name]
        return texts.mask(texts.isin(self.na_values), "")

    def _as_found(self, texts: Any) -> Any:
        if texts.name in self.categories:
            return texts.astype("category")
        if not _are_codes(texts) and (numbers := self._numbers(texts)) is not None:
            return _whole_if_so(numbers)
        distinct = set(texts.unique())
        # NA may be Namibia. As the only kind of gap, it has an input of its own either way.
        is_only_gap = len(distinct & (_GAPS | {""})) == 1
        rest = distinct - _GAPS_AMONG_NUMBERS
        if all(map(dates.looks_like_date, rest)):
            return texts.mask(texts.isin(_GAPS_AMONG_NUMBERS), "")
        is_mostly_numbers = 2 * sum(any(map(str.isdigit, x[:2])) for x in rest) > len(rest)
        if is_mostly_numbers:
            texts = self._with_points(texts)
        return texts.mask(texts.isin(_GAPS), "") if is_only_gap or is_mostly_numbers else texts

    def _with_points(self, texts: Any) -> Any:
        """Return numbers among text with a point, so that an error blames the other cells."""
        numbers = {x for x in texts.unique() if self.decimal in x and self._number(x) is not None}
        return texts.mask(texts.isin(numbers), texts.str.replace(self.decimal, "."))

    def _as_known(self, texts: Any, column: Column) -> Any:
        if column.kind == CATEGORY:
            _warn_of_other_case(texts, column.values)
            return texts.map(self._as_values(texts.unique(), column.values))
        if column.kind == NUMBER and (numbers := self._numbers(texts)) is not None:
            return numbers
        texts = texts.mask(texts.isin(_GAPS_AMONG_NUMBERS), "")
        return self._with_points(texts)  # The library names any fault.

    def _as_values(self, texts: Sequence[str], values: Sequence[str]) -> dict[str, str]:
        """Return the category that each text stands for. Programs rewrite 007 as 7 or 7.0."""
        by_number: dict[float, list[str]] = {}
        for value in values:
            if (number := self._number(value)) is not None:
                by_number.setdefault(number, []).append(value)
        found, known = {}, set(values)
        for text in texts:
            same = by_number.get(self._number(text), [])  # type: ignore[arg-type]
            other = same[0] if len(same) == 1 else "" if text in _GAPS else text
            found[text] = text if text in known else other
        return found

    def _number(self, text: str) -> float | None:
        plain = text.replace(self.decimal, ".")
        return float(plain) if csv_files.NUMBER.fullmatch(plain) else None

    def _numbers(self, texts: Any, gaps: frozenset[str] = _GAPS_AMONG_NUMBERS) -> Any:
        """Return the column as numbers, or ``None`` if it holds anything else."""
        codes, distinct = texts.factorize()
        found = [np.nan if text in gaps else self._number(text) for text in distinct]
        for text, number in zip(distinct, found, strict=True):
            if number is None and text.lower().lstrip("+-") not in ("inf", "infinity"):
                return None
        for text, number in zip(distinct, found, strict=True):
            has_point = self.decimal != "." and "." in text
            if has_point or number is None or abs(number) == np.inf:
                cause = f"has a point, though --decimal is {self.decimal!r}"
                raise DataError(
                    f"the column {texts.name!r} holds {text[:40]!r} in line "
                    f"{(texts == text).idxmax()}, which {cause if has_point else 'is infinite'}. "
                    "Mend it, or name it in --na-values."
                )
        values = np.array(found, np.float64)
        marks = [x for text in self.na_values if (x := self._number(text)) is not None]
        if gaps:
            values[np.isin(values, marks)] = np.nan  # -999 may be written -999.0.
        return type(texts)(values[codes], texts.index, name=texts.name)


def _warn_of_other_case(texts: Any, values: Sequence[str]) -> None:
    known = {value.lower(): value for value in values if value.lower() not in _BOOLEANS}
    for text in sorted(set(texts.unique()).difference(values)):
        if text.lower() in known:
            warn(
                f"the column {texts.name!r} holds {text[:40]!r}, which counts as an unseen value. "
                f"The model knows {known[text.lower()][:40]!r}."
            )
            return


def _whole_if_so(numbers: Any) -> Any:
    is_whole = (numbers % 1 == 0).all() and numbers.abs().max() < 2**53
    return numbers.astype(np.int64) if is_whole else numbers


def _are_codes(texts: Any) -> bool:
    """Return whether a column holds whole numbers of which some have a leading zero."""
    distinct = set(texts.unique()) - _GAPS_AMONG_NUMBERS
    return all(map(str.isdigit, distinct)) and any(map(_CODE.fullmatch, distinct))


def are_labels(targets: Any) -> bool:
    """Return whether a column of targets calls for a classifier."""
    kind = targets.dtype.kind
    return bool(kind != "f" and (kind != "i" or targets.nunique() <= MAX_WHOLE_LABELS))
