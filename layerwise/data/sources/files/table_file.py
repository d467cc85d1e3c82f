"""``layerwise.table``: a file's path, with all that the caller says about it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ....core.errors import ConfigurationError

Names = str | Sequence[str] | None


@dataclass(frozen=True)
class TableFile:
    """A table that has not been read yet. ``table`` describes the fields."""

    path: Path
    target: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    weights: str | None = None
    sep: str | None = None
    decimal: str | None = None
    na_values: tuple[str, ...] = ()
    encoding: str | None = None
    sheet: str | None = None


def table(
    path: str | os.PathLike[str],
    *,
    target: Names = None,
    drop: Names = None,
    categories: Names = None,
    weights: str | None = None,
    sep: str | None = None,
    decimal: str | None = None,
    na_values: Any = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> TableFile:
    """Say how to read a table's file. The result can be given wherever its path can.

    The file may be CSV, compressed CSV, Parquet or a workbook. It is read when it is used.

    :param path: The file. Its content shows its format, so its name does not matter.
    :param target: The column to predict, or several.
    :param drop: Columns to leave out.
    :param categories: Columns to take as they are written, even numbers and ``NA``.
    :param weights: The column of the rows' weights, for a model with ``weighted=True``.
    :param sep: The separator, if it is an unusual one.
    :param decimal: ``"."`` or ``","``, for numbers such as 2.500 that can be read in two ways.
    :param na_values: More marks for a gap, such as ``["?", -999]``. The model keeps them.
    :param encoding: For text that is not Unicode, such as ``"cp1252"``.
    :param sheet: The name of a workbook's sheet, if several have the columns.

    Example::

        net = layerwise.Regressor(["auto", 64, "auto"])
        net.finetune(layerwise.table("sales.csv", drop="id", na_values="?"), target="price")
    """
    if not isinstance(path, str | os.PathLike):
        raise ConfigurationError(f"table takes a file's path, not a {type(path).__name__}.")
    if sep is not None and not (isinstance(sep, str) and len(sep) == 1 and sep not in '"\r\n'):
        raise ConfigurationError(f"sep= is one character that is no quote, not {sep!r}.")
    if decimal not in (None, ".", ","):
        raise ConfigurationError(f"decimal= is '.' or ',', not {decimal!r}.")
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, TypeError):
        raise ConfigurationError(f"encoding= is a name such as cp1252, not {encoding!r}.") from None
    return TableFile(
        Path(os.path.expanduser(path)),
        target=as_names(target),
        drop=as_names(drop),
        categories=as_names(categories),
        weights=None if weights is None else str(weights),
        sep=sep,
        decimal=decimal,
        na_values=tuple(mark.strip() for mark in as_names(na_values)),
        encoding=encoding,
        sheet=sheet,
    )


def as_names(given: Any) -> tuple[str, ...]:
    """Return one name, several or ``None`` as a tuple of text."""
    if given is None:
        return ()
    is_one = isinstance(given, str) or not hasattr(given, "__iter__")
    return (str(given),) if is_one else tuple(map(str, given))


def is_file(data: Any) -> bool:
    return isinstance(data, str | os.PathLike | TableFile)


def as_file(data: Any, like: TableFile | None = None) -> TableFile:
    """Return a path as a ``TableFile``. A bare path is read as the file that it is ``like``."""
    if isinstance(data, TableFile):
        return data
    return replace(like, path=table(data).path) if like else table(data)
