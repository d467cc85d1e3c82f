"""Opens a table's file in whatever format it has, and reads its columns by name."""

import difflib
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from ....core.errors import DataError, extra, warn
from ....preprocess.table import Table, is_literal
from ..buffers import BufferConfig
from ..column_names import find_columns
from .compression import first_bytes
from .grid import Grid
from .parquet import Parquet
from .scratch_table import as_categories
from .table_file import TableFile
from .text import open_text
from .workbooks import is_workbook, open_sheet

ARRAY_STARTS = b"\x89HDF", b"\x93NUMPY"


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:60]) for name in names[:12]) + (", ..." if len(names) > 12 else "")


class Header:
    """The ``names`` of a table's columns. Messages call the table by its ``path``."""

    def __init__(self, path: str, names: Sequence[str]) -> None:
        self.path, self._counts = path, Counter(filter(None, names))
        self.names = list(self._counts)

    def find(self, wanted: Sequence[str], purpose: str) -> list[str]:
        """Return the table's spelling of these names. Commas may join several in one."""
        if not wanted:
            return []
        if (found := self._matches(wanted)) is not None:
            return found
        parts = [x.strip() for y in wanted for x in ([y] if self._matches([y]) else y.split(","))]
        if (found := self._matches(list(dict.fromkeys(parts)))) is not None:
            return found
        missing = [name for name in parts if not self._matches([name])] or parts
        others = {name.lower(): name for name in self.names if name not in parts}
        near = [others[x] for x in difflib.get_close_matches(missing[0].lower(), others)]
        advice = f"Its header has {listed(self.names)}."
        if near:
            advice = f"Did you mean {' or '.join(map(repr, near))}?"
        elif len(self.names) == 1 and missing[0] in self.names[0]:
            advice += " If that is several names, give their separator as sep= in layerwise.table."
        raise DataError(f"{self.path} has no column {listed(missing)} {purpose}. {advice}")

    def require_once(self, names: Sequence[str]) -> None:
        for name in (name for name in names if self._counts[name] > 1):
            raise DataError(f"{self.path} has two columns named {name!r}. Rename one.")

    def _matches(self, wanted: Sequence[str]) -> list[str] | None:
        places = find_columns("columns", self.names, wanted)
        return None if None in places else [self.names[place or 0] for place in places]


class OpenedTable(Header):
    """A file whose header has been found: the row that holds the ``wanted`` names."""

    def __init__(self, file: TableFile, wanted: Collection[str], buffering: BufferConfig) -> None:
        start = first_bytes(file.path)
        if start.startswith(ARRAY_STARTS):
            raise DataError(f"{file.path} holds arrays, not a table. Open it with h5py or NumPy.")
        for package in "pandas", "pyarrow":
            extra(package, "tables")
        wanted = {*wanted, *(part for name in wanted for part in name.split(","))}
        self._source: Grid | Parquet
        if start.startswith(b"PAR1\x15"):
            self._source = Parquet(file.path)
        elif is_workbook(file.path):
            self._source = open_sheet(file, wanted, buffering)
        else:
            self._source = open_text(file, wanted)
        super().__init__(self._source.path, self._source.names)
        self._file, self._buffering = file, buffering

    def read(
        self,
        names: Sequence[str],
        categories: Collection[str] = (),
        *,
        keeps_empty_rows: bool = False,
        takes_all: bool = False,
    ) -> Table:
        """Read these columns in one pass. The ``Preprocessor`` decides what their cells mean.

        If the caller ``takes_all`` columns, it hears of those that are left out for lack of a name.
        """
        self.require_once(names)
        places = {name: place for place, name in enumerate(self._source.names)}
        unnamed = [i for i, name in enumerate(self._source.names) if takes_all and not name]
        chosen = [*(places[name] for name in names), *unnamed]
        columns = self._source.read(chosen, self._buffering, keeps_empty_rows)
        for place, series in zip(unnamed, columns[len(names) :], strict=True):
            if _has_values(series):
                warn(f"column {place + 1} of {self.path} has no name, and is left out.")
        pairs = zip(names, columns, strict=False)
        series = [_literal(x) if name in categories else x for name, x in pairs]
        file, sep = self._file, self._source.separator
        return Table(series, tuple(names), file.decimal, file.na_values, self.path, sep)


def _has_values(series: Any) -> bool:
    return bool((series != "" if series.dtype.kind in "OU" else series.notna()).any())


def _literal(series: Any) -> Any:
    return series if is_literal(series) else as_categories(series)
