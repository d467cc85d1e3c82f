"""Reads a text file with Python's ``csv``, in the dialect under which a row holds the names."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

from ....core.errors import DataError
from ....core.units import format_bytes
from ....preprocess.cells import GAPS
from .compression import unpacked
from .grid import HEAD_LINES, Grid, Record, Records, find_header, has_digit
from .table_file import TableFile

MAX_ROW_BYTES = 2**24
_HEAD_BYTES = 2**20
_SEPARATORS = ",", ";", "\t", "|"
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)  # It tells Excel the separator.


class _Dialect(NamedTuple):
    delimiter: str
    quotechar: str
    skips_spaces: bool

    def reader(self, lines: Iterator[str], strict: bool = False) -> Iterator[list[str]]:
        sep, quote, skips = self
        return csv.reader(
            lines, delimiter=sep, quotechar=quote, skipinitialspace=skips, strict=strict
        )


def open_text(file: TableFile, wanted: Collection[str]) -> Grid:
    """Return the file's table, whose header is the row that holds the ``wanted`` names."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    head = _head(file)
    stated = _SEP_LINE.fullmatch(head[0]) if head else None
    if stated:
        head[0] = "\n"
    sep = file.sep or (stated[1] if stated else None)
    separators = [sep] if sep else [*_SEPARATORS, *_sniffed(head)]
    dialects = [_Dialect(x, quote, x != " ") for quote in "\"'" for x in separators if x != quote]
    if not sep or sep == " ":  # The columns may be aligned.
        dialects.append(_Dialect(" ", '"', True))
    readings = [found for dialect in dialects if (found := _reading(head, dialect, wanted))]
    if not readings:
        raise DataError(f"{file.path} is empty.")
    _, dialect, header = max(readings, key=lambda reading: reading[0])
    records = partial(_records, file, dialect, bool(stated))
    return Grid(str(file.path), records, header, dialect.delimiter)


def _sniffed(head: list[str]) -> list[str]:
    """Return any unusual separator that ``csv`` finds in the first line."""
    first = next((line for line in head if line.strip()), "")
    with contextlib.suppress(csv.Error):
        sep = csv.Sniffer().sniff(first[:1000]).delimiter
        return [] if sep.isalnum() or sep in "_.-\r\n" else [sep]
    return []


def _reading(
    head: list[str], dialect: _Dialect, wanted: Collection[str]
) -> tuple[tuple[float, ...], _Dialect, Record] | None:
    """Return how well the first lines read in a dialect, with the dialect and its header."""
    rows: list[Record] = []
    with contextlib.suppress(csv.Error):  # If this dialect is chosen, reading names the line.
        rows.extend(record for record, _ in _parsed(iter(head), dialect))
    if not (found := find_header(rows, wanted)):
        return None
    header, held = found
    widths = [len(row.cells) for row in rows if row.line > header.line and row.cells]
    share = widths.count(len(header.cells)) / max(1, len(widths))
    is_usual = dialect.delimiter in _SEPARATORS
    is_split = len(header.cells) > 1 and (is_usual or share > 0.5)
    is_plausible = is_usual or share > 0.5
    has_own_quotes = any(re.fullmatch("'.*'", cell) for cell in header.cells)
    fit = is_plausible, held, is_split, not has_own_quotes, dialect.quotechar == '"', share
    return fit, dialect, header


def _lines(file: TableFile) -> Iterator[str]:
    """Yield the file's lines as text. The first bytes show which form of Unicode it is in."""
    with unpacked(file.path) as stream:
        encoding = file.encoding or json.detect_encoding(stream.peek(4)[:4])
        text, count = io.TextIOWrapper(stream, encoding), 0
        try:
            for count, line in enumerate(iter(partial(text.readline, MAX_ROW_BYTES), ""), 1):
                if len(line) == MAX_ROW_BYTES:
                    raise _too_long(file, count)
                yield line if count > 1 else line.removeprefix("\ufeff")
        except UnicodeError as error:
            before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            line_number = count + 1 + before.count(b"\n")
            raise DataError(
                f"line {line_number} of {file.path} is not text in {encoding}. Save it as CSV in "
                "UTF-8, or give encoding= in layerwise.table, such as cp1252 for Western Windows."
            ) from error


def _head(file: TableFile) -> list[str]:
    head, size = [], 0
    for line in itertools.islice(_lines(file), HEAD_LINES):
        head.append(line)
        if (size := size + len(line)) > _HEAD_BYTES and len(head) > 5:
            break
    if head and re.match(r'.*\0|\s*\[?\s*\{\s*(?:"|$)|\[$', head[0]):  # Binary, or JSON.
        raise DataError(f"{file.path} is not CSV, Parquet or a workbook. Save it as one of those.")
    return head


def _parsed(lines: Iterator[str], dialect: _Dialect) -> Iterator[tuple[Record, list[str]]]:
    """Yield each record with the lines that it was made from."""
    own: list[str] = []

    def noted() -> Iterator[str]:
        for line in lines:
            own.append(line)
            yield line

    number = 1
    for cells in dialect.reader(noted()):
        is_blank = len(cells) < 2 and own[0].isspace()
        yield Record(number, [] if is_blank else cells, sum(map(len, own))), own
        number += len(own)
        own.clear()


def _records(file: TableFile, dialect: _Dialect, skips_first: bool) -> Records:
    lines, next_line = _lines(file), 1
    if skips_first:
        next(lines)
        lines = itertools.chain(["\n"], lines)
    try:
        for record, own in _parsed(lines, dialect):
            if len(own) > 1 and _has_stray_quote(record.cells, own, dialect):
                raise DataError(
                    f"a quote in line {record.line} of {file.path} makes one cell of all up to "
                    f"line {record.line + len(own) - 1}, though those may be rows. Delete it, or "
                    'put its cell in quotes and double it, as in "5"" pipe".'
                )
            next_line = record.line + len(own)
            yield record
    except csv.Error as error:
        raise _too_long(file, next_line) from error


def _has_stray_quote(cells: list[str], lines: list[str], dialect: _Dialect) -> bool:
    """Return whether a record of several lines ends badly, or has swallowed other rows."""
    try:
        next(dialect.reader(iter(lines), strict=True))
    except csv.Error:
        return True
    numbers = [i for i, cell in enumerate(cells) if "\n" not in cell and has_digit(cell)]

    def is_row(line: str) -> bool:
        own = [cell.strip() for cell in line.split(dialect.delimiter)]
        return len(own) == len(cells) > 1 and all(
            has_digit(own[i]) or own[i].casefold() in GAPS or not own[i] for i in numbers
        )

    filled = [line for line in lines if line.strip()]
    return sum(map(is_row, filled)) > max(1, len(filled) / 2)


def _too_long(file: TableFile, line: int) -> DataError:
    return DataError(
        f"the row in line {line} of {file.path} is longer than {format_bytes(MAX_ROW_BYTES)}. "
        "Shorten it, or close the quote that it opens."
    )
