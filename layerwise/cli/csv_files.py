"""Reads a CSV file into a checked table of text, and writes predictions as one."""

import contextlib
import csv
import difflib
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ..checkpoint.atomic import Destination
from ..core.errors import DataError, extra, warn
from ..core.units import format_bytes
from ..preprocess.table import LINE, NUMBER_PATTERN

SUFFIXES = ".csv", ".tsv", ".tab", ".txt"
MAX_BYTES = 2**28  # As text in pandas, a table takes many times its size.
_ROWS_OF_A_TITLE = 20


@dataclass(frozen=True)
class CsvFile:
    """A file's rows as a DataFrame of text, indexed by their lines. Columns may lack a name."""

    path: Path
    frame: Any

    @property
    def names(self) -> list[str]:
        return [name for name in self.frame.columns if name]

    def require(self, wanted: Sequence[str], purpose: str) -> None:
        """Raise unless the table has these columns, and name the likely cause."""
        if not (missing := [name for name in wanted if name not in self.frame.columns]):
            return
        name, others = missing[0], {x.lower(): x for x in self.names if x not in wanted}
        near = [others[x] for x in difflib.get_close_matches(name.lower(), others)]
        below = (self.frame.head(_ROWS_OF_A_TITLE) == name).any(axis=1)
        if below.any():
            cause = f"It is in line {below.idxmax()}: delete the title above that header."
        elif any(name in re.split(r"\s*[,;\t|]\s*", x.replace('"', "")) for x in self.names):
            cause = "It is part of another name, so the separator is in doubt. Give --sep."
        elif near:
            cause = f"Did you mean {' or '.join(map(repr, near))}?"
        else:
            cause = f"Its first line, which must be the header, has {listed(self.names)}."
        raise DataError(f"{self.path} has no column {listed(missing)} {purpose}. {cause}")


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:60]) for name in names[:12]) + (", ..." if len(names) > 12 else "")


def read(path: Path, sep: str | None, encoding: str, may_have_one_column: bool = False) -> CsvFile:
    """Read a table. Spaces around a cell do not count, and neither do empty rows."""
    pd, text = extra("pandas", "tables"), _text(path, encoding)
    text = re.sub(r"(?m)^ +$", "", text)  # Or such a line would be one empty cell.
    if not (first := re.search(r"\S.*", text)):
        raise DataError(f"{path} is empty.")
    skipped = text.count("\n", 0, first.start())
    # In a header with no separator, pandas takes a letter for one. So it gets a spare one.
    spare = ";" if may_have_one_column and not sep else ""
    try:
        frame = pd.read_csv(
            io.StringIO(text[: first.end()] + spare + text[first.end() :]),
            sep=sep,
            engine="python",
            header=None,  # Or it renames repeated names, and makes an index of long rows.
            dtype=object,
            na_filter=False,
            skiprows=skipped,
            skip_blank_lines=False,
            skipinitialspace=sep != " ",
        )
    except (ValueError, csv.Error) as error:
        raise _misshapen(path, str(error).rstrip("."), first[0]) from error
    frame.index = pd.RangeIndex(skipped + 1, skipped + 1 + len(frame), name=LINE)
    if spare and frame.iloc[0, -1]:
        frame.iloc[0, -1] = frame.iloc[0, -1].removesuffix(spare)
    elif spare and frame.iloc[1:, -1].isna().all():
        frame = frame.iloc[:, :-1]
    return CsvFile(path, _checked(path, frame, first[0]))


def _text(path: Path, encoding: str) -> str:
    if not path.is_file():
        raise DataError(f"{path} is a folder." if path.is_dir() else f"there is no file {path}.")
    if (size := path.stat().st_size) > MAX_BYTES:
        raise DataError(
            f"{path} has {format_bytes(size)}, and a table may have {format_bytes(MAX_BYTES)}. "
            "Store it as numbers in HDF5, of any size, and give that as --x FILE.h5:dataset."
        )
    try:
        return path.read_text(encoding).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise DataError(
            f"cannot read {path} as text in {encoding}: {error}. Save it as CSV in UTF-8, or give "
            "--encoding, such as cp1252 or utf-16."
        ) from error


def _misshapen(path: Path, problem: str, first_line: str) -> DataError:
    if not re.search(r"[,;\t|]", first_line):
        return DataError(
            f"cannot read {path} as a table: {problem}. Its first line, {first_line[:60]!r}, has "
            "no usual separator. Delete it if it is a title above the header, or give --sep. If "
            "it heads the only column, the others are missing."
        )
    return DataError(
        f"cannot read {path} as a table: {problem}. Its first line, {first_line[:60]!r}, must be "
        "the header: delete any title above that. Otherwise the cause may be another separator "
        "(give --sep), a stray quote, or a separator or decimal comma in a cell without quotes."
    )


def _checked(path: Path, frame: Any, first_line: str) -> Any:
    """Return the rows below the header, under its names."""
    import pandas as pd

    counts = frame.notna().sum(axis=1)  # pandas pads a short row with None.
    values = np.frompyfunc(lambda x: x.strip() if isinstance(x, str) else "", 1, 1)(frame.values)
    is_filled = (values != "").any(axis=1)
    if is_filled.sum() < 2:
        raise DataError(f"{path} has no rows below its header.")
    if (is_short := is_filled & (counts < frame.shape[1])).any():
        line = is_short.idxmax()
        problem = f"line {line} has {counts[line]} cell(s), and the header {frame.shape[1]}"
        raise _misshapen(path, problem, first_line)
    header, last = np.flatnonzero(is_filled)[[0, -1]]
    names = values[header].tolist()
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise DataError(
            f"{path} has two columns named {twice[0]!r}. Rename one, or if {first_line[:60]!r} is "
            "not the header, put that first."
        )
    places = np.arange(len(frame))
    is_row = is_filled & (places > header)
    if len(names) == 1:  # Here "" is a gap, and an empty line could be one.
        is_row |= (counts.to_numpy() > 0) & (places > header)
    is_skipped = ~is_row & (places > header) & (places < last)
    if len(names) == 1 and is_skipped.any():
        raise DataError(
            f"line {frame.index[is_skipped][0]} of {path} is empty, which in a table of one column "
            'may be a gap or no row. Write "" for a gap, or delete the line.'
        )
    if (is_skipped := is_skipped & (counts.to_numpy() > 1)).any():
        warn(
            f"{path} has {is_skipped.sum()} row(s) of empty cells, which are left out. The first "
            f"is line {frame.index[is_skipped][0]}."
        )
    rows, lines = values[is_row], frame.index[is_row]
    if len(names) > 1 and (is_header := (rows == values[header]).all(axis=1)).any():
        raise DataError(f"line {lines[is_header][0]} of {path} repeats the header. Delete it.")
    return pd.DataFrame(rows, lines, names, dtype=object)


@contextlib.contextmanager
def writing(path: Path, header: Sequence[str], labels: NDArray[Any] | None) -> Iterator[Any]:
    """Yield an array to fill in order. With ``labels``, each row starts with the likeliest."""
    with (
        Destination(path).replacing() as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        yield _Rows(file, header, labels)


class _Rows:
    def __init__(self, file: IO[str], header: Sequence[str], labels: NDArray[Any] | None) -> None:
        self._writer, self._labels = csv.writer(file, lineterminator="\n"), labels
        self._writer.writerow(map(_escaped, header))

    def __setitem__(self, rows: slice, values: NDArray[Any]) -> None:
        cells = _as_text(values.reshape(len(values), -1))
        if self._labels is not None:
            cells = np.column_stack([_as_text(self._labels)[values.argmax(axis=1)], cells])
        self._writer.writerows(cells.tolist())


def _as_text(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.kind == "S":
        values = np.char.decode(values, "utf-8", "surrogateescape")
    return (
        np.vectorize(_escaped, [object])(values) if values.dtype.kind == "U" else values.astype(str)
    )


def _escaped(text: str) -> str:
    """Return text that a spreadsheet does not take for a formula."""
    text = re.sub("\r\n?", "\n", text)  # The writer may leave \r unquoted, and so start a row.
    start = text.lstrip()
    is_formula = len(start) > 1 and start[0] in "=+-@" and not NUMBER_PATTERN.fullmatch(start)
    return f"'{text}" if is_formula else text
