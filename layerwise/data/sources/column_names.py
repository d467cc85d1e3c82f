"""Matches named columns with a model's: those of a table, and those of rows that carry names."""

import difflib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...core.errors import DataError, warn
from ...preprocess.classes import fold, unique_by


def positions_of(name: str, given: Sequence[Any], columns: Sequence[str] | None) -> list[int]:
    """Return where each of ``columns``, or else each column, is among the ``given`` labels."""
    if columns is None:
        columns = list(map(str, given))
    positions = find_columns(name, given, columns)
    if missing := [x for x, position in zip(columns, positions, strict=True) if position is None]:
        near = difflib.get_close_matches(missing[0], set(map(str, given)) - set(columns), 1)
        raise DataError(
            f"the {name} have no column {', '.join(map(repr, missing[:10]))}, which the model was "
            f"trained with. {f'Rename {near[0]!r}, add' if near else 'Add'} it, or give an array "
            "to go by position."
        )
    return [position for position in positions if position is not None]


def find_columns(name: str, given: Sequence[Any], columns: Sequence[str]) -> list[int | None]:
    """Return where each of ``columns`` is among the ``given`` labels, or ``None`` if it is not.

    A name in another letter case or with other spaces is matched if only one label fits it.
    """
    labels = list(map(str, given))
    exact = unique_by(str, labels)
    if twice := set(labels).intersection(columns).difference(exact):
        raise DataError(f"the {name} have two columns named {min(twice)!r}. Rename one.")
    if not (left := [column for column in columns if column not in exact]):
        return [exact[column] for column in columns]
    wanted, is_single = set(columns), unique_by(_loose, left)
    loose = unique_by(lambda label: None if label in wanted else _loose(label), labels)
    return [exact.get(x, loose.get(_loose(x)) if _loose(x) in is_single else None) for x in columns]


def _loose(name: str) -> str:
    # NumPy writes "#" before a header.
    return fold(name.replace("_", " ").lstrip("\ufeff#")) or name


def shared_columns(rows: Sequence[Any]) -> tuple[str, ...] | None:
    """Return the names of the first row's columns, if all rows have them, in whatever order.

    Only text counts as a name. Other labels are usually the index that a Series was cut from.
    """
    labels = (_labels(row) if hasattr(row, "iloc") else () for row in _innermost(rows))
    first = next(labels, ())
    names = set(first)
    is_named = first and _is_text(first) and len(names) == len(first)
    return first if is_named and all(set(each) == names for each in labels) else None


def by_name(name: str, rows: Any, columns: Sequence[str]) -> Any:
    """Return a row, or nested lists of rows, with named columns put in the order of ``columns``."""
    labels = _labels(rows)
    if labels and labels != columns:
        is_pandas, own = hasattr(rows, "iloc"), {_loose(str(label)) for label in labels}
        is_foreign = own.isdisjoint(map(_loose, columns))
        if is_pandas and rows.ndim == 1 and _is_text(labels) and is_foreign:
            # They may be no names at all, but the dates of a window.
            warn(f"the {name} have none of the model's names for columns, and go by position.")
        elif (is_pandas and _is_text(labels)) or own.issuperset(map(_loose, columns)):
            places = positions_of(name, labels, columns)
            return rows.take(places, axis=rows.ndim - 1) if is_pandas else [rows[i] for i in places]
    return [by_name(name, row, columns) for row in rows] if _is_nested(rows) else rows


def _labels(row: Any) -> tuple[Any, ...]:
    """Return the labels of the last axis of a Series, a DataFrame or a named tuple."""
    return tuple(row.axes[-1].tolist() if hasattr(row, "iloc") else getattr(row, "_fields", ()))


def _is_text(labels: Sequence[Any]) -> bool:
    return all(isinstance(label, str) for label in labels)


def _is_nested(rows: Any) -> bool:
    return isinstance(rows, list | tuple) and bool(rows) and not np.isscalar(rows[0])


def _innermost(rows: Any) -> Iterator[Any]:
    if _is_nested(rows):
        for row in rows:
            yield from _innermost(row)
    else:
        yield rows
