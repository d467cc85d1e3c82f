"""Finds the header among the lines of a text file or a sheet, and accounts for all the others."""

import itertools
import re
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ....core.errors import DataError, extra, warn
from ....preprocess.cells import GAPS
from ....preprocess.table import LINE, NUMBER_PATTERN
from ..buffers import BufferConfig
from .scratch_table import PIECE_BYTES, as_series, stored

HEAD_LINES = 200  # The header must be among so many lines at the top.
_MAX_FOOTER_LINES = _ROWS_TO_COMPARE = 5
_BYTES_OF_A_CELL = 64  # What Python's string takes, beside its text.


class Record(NamedTuple):
    """A row's cells as text, its first ``line``, and its ``size``. A blank line has no cells."""

    line: int
    cells: list[str]
    size: int


Records = Generator[Record, None, None]


def _spelling(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold() or name.strip()


def _filled(record: Record) -> int:
    return sum(bool(cell.strip()) for cell in record.cells)


def find_header(head: Sequence[Record], wanted: Collection[str]) -> tuple[Record, int] | None:
    """Return the row that holds the most of the ``wanted`` names, and how many it holds.

    Among equals it is the first that is more than half full, since a title fills few cells.
    """
    rows = [(row, filled) for row in head if (filled := _filled(row))]
    if not rows:
        return None
    spellings, fullest = set(map(_spelling, wanted)), max(filled for _, filled in rows)
    held = [len(spellings.intersection(map(_spelling, row.cells))) for row, _ in rows]
    best = max(range(len(rows)), key=lambda i: (held[i], 2 * rows[i][1] > fullest))
    return rows[best][0], held[best]


@dataclass
class Grid:
    """A table whose ``records`` are rows of text. Messages call it by its ``path``."""

    path: str
    records: Callable[[], Records]
    header: Record
    separator: str

    @cached_property
    def names(self) -> list[str]:
        """The name of each column, which may be empty."""
        return [cell.strip() for cell in self.header.cells]

    def read(
        self, places: Sequence[int], buffering: BufferConfig, keeps_empty_rows: bool
    ) -> list[Any]:
        """Return the columns at these places as Series of text, indexed by their lines."""
        import pandas as pd

        with closing(self.records()) as records:
            self._pass_header(records)
            rows = self._rows(records, keeps_empty_rows)
            table = stored(_pieces(rows, len(self.names), places), buffering)
        if table is None:
            raise DataError(f"{self.path} has no rows below its header.")
        lines, *columns = table.columns
        index = pd.RangeIndex(lines[0].as_py(), lines[-1].as_py() + 1, name=LINE)
        if len(index) != len(lines):
            index = pd.Index(pd.arrays.ArrowExtensionArray(lines), name=LINE, copy=False)
        return [as_series(x, index, self.names[i]) for x, i in zip(columns, places, strict=True)]

    @cached_property
    def _named_width(self) -> int:
        return max(place for place, name in enumerate(self.names) if name) + 1

    def _pass_header(self, records: Records) -> None:
        """Read up to the header. Raise if a line above it may be part of the table."""
        above = itertools.takewhile(lambda record: record.line < self.header.line, records)
        titles, width = list(filter(_filled, above)), self._named_width
        for title in titles:
            reaches_end = "".join(title.cells[width - 1 : width]).strip()
            if reaches_end and _filled(title) > max(1, width / 2) and self._may_be_row(title):
                raise DataError(
                    f"line {self.header.line} of {self.path} holds the names of the columns, but "
                    f"line {title.line} above it looks like a row too. Put the header first."
                )
        self._left_out([title.line for title in titles], "above its header")

    def _may_be_row(self, title: Record) -> bool:
        """Return whether the title, or the header itself, has its digits where the rows do."""
        with closing(self.records()) as records:
            below = (x for x in records if x.line > self.header.line and _filled(x))
            rows = list(itertools.islice(below, _ROWS_TO_COMPARE))
        return not rows or any(_is_alike(x, row) for x in (title, self.header) for row in rows)

    def _rows(self, records: Records, keeps_empty_rows: bool) -> Iterator[Record]:
        """Yield the rows below the header. Any other line is blank, or is named in a message."""
        names, named_width, blank = self.names, self._named_width, 0
        last_name, count, usual = names[named_width - 1], len(names), 0
        footer: list[Record] = []
        empty: list[int] = []
        repeats: list[int] = []
        for record in records:
            line, cells, _ = record
            if not cells:
                blank = blank or line
                continue
            if len(cells) != usual and not self._fits(record, usual):
                footer.append(record)
                if len(footer) > _MAX_FOOTER_LINES or not _is_note(record):
                    raise self._misfit(footer[0], usual)
                continue
            if count > 1 and not (cells[0].strip() or _filled(record)):
                if footer or not keeps_empty_rows:
                    empty.append(line)
                    continue
            elif footer:
                raise self._misfit(footer[0], usual)
            if blank and count == 1:
                raise DataError(
                    f"line {blank} of {self.path} is empty, which in a table of one column may be "
                    'a gap or no row. Write "" for a gap, or delete the line.'
                )
            if count > 1 and last_name in cells[named_width - 1] and self._is_header(record):
                repeats.append(line)
                continue
            usual = usual or (len(cells) if _filled(record) else 0)
            yield record if len(cells) == count else _resized(record, count)
        self._left_out(empty, "of empty cells")
        self._left_out(repeats, "with the header again")
        self._left_out([note.line for note in footer], "of text below its last row")

    def _fits(self, record: Record, usual: int) -> bool:
        """Return whether a row differs from the header only by empty cells at the end.

        It must have the ``usual`` number of cells, or else a stray separator may have shifted them.
        """
        count, surplus = len(record.cells), record.cells[len(self.header.cells) :]
        is_usual = count >= self._named_width and usual in (0, count)
        return (is_usual and not "".join(surplus).strip()) or not _filled(record)

    def _is_header(self, record: Record) -> bool:
        cells = [cell.strip().lstrip("\ufeff").strip('"') for cell in record.cells]
        return cells[: self._named_width] == self.names[: self._named_width]

    def _misfit(self, record: Record, usual: int) -> DataError:
        count, advice = len(record.cells), "Fill in the missing cells, or delete the line."
        whose, wanted = f"the header in line {self.header.line} has", len(self.names)
        if count == wanted:
            whose, wanted = "the rows above it have", usual
        if count > wanted:
            advice = "Put quotes around a cell that holds the separator, or name every column."
        return DataError(
            f"line {record.line} of {self.path} has {count} cell(s), but {whose} {wanted}. {advice}"
        )

    def _left_out(self, lines: Sequence[int], what: str) -> None:
        if lines:
            warn(
                f"{self.path} has {len(lines):,} line(s) {what}, which are left out. The first is "
                f"line {lines[0]}."
            )


def has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _is_alike(one: Record, other: Record) -> bool:
    pairs = zip(one.cells, other.cells, strict=False)
    known = (pair for pair in pairs if all(x.strip() and x.casefold() not in GAPS for x in pair))
    return all(has_digit(x) == has_digit(y) for x, y in known)


def _is_note(record: Record) -> bool:
    """Return whether a line that is no row may be a remark below the table."""
    return len(record.cells) == 1 and not NUMBER_PATTERN.fullmatch(record.cells[0].strip())


def _resized(record: Record, count: int) -> Record:
    return record._replace(cells=(record.cells + [""] * count)[:count])


def _pieces(rows: Iterator[Record], width: int, places: Sequence[int]) -> Iterator[Any]:
    """Yield Arrow record batches with the rows' lines, and then their cells at these places."""
    pa = extra("pyarrow", "tables")
    pc = extra("pyarrow.compute", "tables")

    # Each column of a piece has a fixed cost, so a wide table gets larger pieces.
    limit = min(max(PIECE_BYTES, 2**15 * width), 8 * PIECE_BYTES)
    while True:
        lines: list[int] = []
        cells: list[str] = []
        size = 0
        for line, row, row_size in rows:
            lines.append(line)
            cells += row
            size += row_size + _BYTES_OF_A_CELL * width
            if size > limit:
                break
        if not lines:
            return
        texts = (pa.array(cells[place::width], pa.string()) for place in places)
        columns = [pa.array(lines, pa.int64()), *map(pc.utf8_trim_whitespace, texts)]
        yield pa.record_batch(columns, names=list(map(str, range(len(columns)))))
