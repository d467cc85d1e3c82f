"""Reads a sheet of a workbook of Excel's or LibreOffice's, with python-calamine."""

import itertools
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ....core.errors import DataError, MemoryBudgetError, extra
from ....core.units import format_bytes
from ..buffers import BufferConfig
from .compression import first_bytes, reading
from .grid import HEAD_LINES, Grid, Record, Records, find_header
from .table_file import TableFile

_KIND = "a workbook"
_MEMBERS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"


def is_workbook(path: Path) -> bool:
    return first_bytes(path).startswith(_OLD_EXCEL) or not _MEMBERS.isdisjoint(_members(path))


def _members(path: Path) -> dict[str, int]:
    """Return the unpacked size of each member, if the file is a zip archive."""
    if not first_bytes(path).startswith(b"PK\x03\x04"):
        return {}
    with reading(path, "a workbook or a zip archive"), zipfile.ZipFile(path) as archive:
        return {member.filename: member.file_size for member in archive.infolist()}


@dataclass
class Sheet(Grid):
    """A sheet, whose columns of numbers stay numbers. As text, 2.125 could also mean 2125."""

    rows: Callable[[], Iterator[list[Any]]]

    def read(
        self, places: Sequence[int], buffering: BufferConfig, keeps_empty_rows: bool
    ) -> list[Any]:
        columns, numeric = super().read(places, buffering, keeps_empty_rows), set(places)
        for row in itertools.islice(self.rows(), self.header.line, None):
            numeric -= {i for i in numeric if row[i] != "" and type(row[i]) not in (int, float)}
        pairs = zip(columns, places, strict=True)
        return [_as_numbers(series) if place in numeric else series for series, place in pairs]


def open_sheet(file: TableFile, wanted: Collection[str], buffering: BufferConfig) -> Sheet:
    """Return the sheet that the caller names, or else the one that holds the ``wanted`` names."""
    calamine = extra("python_calamine", "tables")
    _require_room(file.path, buffering.budget)
    with reading(file.path, _KIND), file.path.open("rb") as stream:
        has_merges = "content.xml" not in _members(file.path)  # calamine has none for .ods.
        book = calamine.CalamineWorkbook.from_filelike(stream)
        load = partial(book.get_sheet_by_name, load_merged_cells=has_merges)
        names = [
            sheet.name
            for sheet in book.sheets_metadata
            if sheet.typ == calamine.SheetTypeEnum.WorkSheet
            and sheet.visible == calamine.SheetVisibleEnum.Visible
        ]
        if file.sheet is not None and file.sheet not in book.sheet_names:
            raise DataError(f"{file.path} has no sheet {file.sheet!r}; it has {names}.")
        headers = {
            name: found
            for name in ([file.sheet] if file.sheet is not None else names)
            if (found := _header_of(_rows(load(name), has_merges), wanted))
        }
        if not headers:
            raise DataError(f"the workbook {file.path} is empty.")
        most = max(held for _, held in headers.values())
        name, *others = (name for name, (_, held) in headers.items() if held == most)
        if others:
            raise DataError(
                f"the table may be in any of the sheets {[name, *others]} of {file.path}. Choose "
                "one with sheet= in layerwise.table."
            )
        rows = partial(_rows, load(name), has_merges)
    return Sheet(str(file.path), lambda: _records(rows()), headers[name][0], "", rows)


def _require_room(path: Path, budget: int | None) -> None:
    """Raise unless a sheet fits in the budget. calamine takes about twice the size of its XML."""
    size = 2 * max(_members(path).values(), default=2 * path.stat().st_size)
    if budget and size > budget:
        raise MemoryBudgetError(
            f"a workbook's sheet is read whole, and {path} needs about {format_bytes(size)}, but "
            f"memory_budget is {format_bytes(budget)}. Raise the budget, or save it as CSV.",
            size,
        )


def _header_of(rows: Iterator[list[Any]], wanted: Collection[str]) -> tuple[Record, int] | None:
    return find_header(list(itertools.islice(_records(rows), HEAD_LINES)), wanted)


def _rows(sheet: Any, has_merges: bool) -> Iterator[list[Any]]:
    """Yield a sheet's values. A cell that is merged over several rows belongs to each of them."""
    if not sheet.height:
        return
    continued: dict[int, list[int]] = defaultdict(list)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else ():
        for number in range(top + 1, min(bottom, sheet.end[0]) + 1):
            continued[number].append(left - sheet.start[1])
    above: list[Any] = []
    for number, row in enumerate(sheet.iter_rows(preserve_errors=True)):
        for place in continued.get(number, ()):
            if 0 <= place < len(row):
                row[place] = above[place]
        yield (above := row)


def _records(rows: Iterator[list[Any]]) -> Records:
    """Yield the rows as text. Empty ones at the end are left out, since they cannot be seen."""
    empty: list[Record] = []
    for line, row in enumerate(rows, 1):
        texts = list(map(_text, row))
        empty.append(Record(line, texts, sum(map(len, texts))))
        if any(texts):
            yield from empty
            empty.clear()


def _text(value: Any) -> str:
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return str(int(value) if is_whole else getattr(value, "value", value))  # As in #DIV/0!


def _as_numbers(series: Any) -> Any:
    values = series.mask(series == "").astype("float64[pyarrow]").astype("float64")
    is_whole = ((values % 1 == 0) & (values.abs() < 2**53)).all()
    return values.astype("int64") if is_whole else values
