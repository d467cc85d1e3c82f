"""Writes predictions as a CSV file, in which text stays text."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ..checkpoint.atomic import Destination
from ..core.errors import warn
from ..preprocess.classes import as_text
from ..preprocess.table import NUMBER_PATTERN

_MAX_CELLS = 2**14  # As text, a number takes over a hundred bytes while it is being written.
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
# Text that a spreadsheet reads as a number or a date, and then shows in another way.
_CONVERTED = re.compile(
    rf"0\d+|\d{{16,}}|[\d.]+e[-+]?\d+|\d*\.\d*0|\d+[-/:]\d[-/:\d]*"
    rf"|(?:\d+[- /]?)(?:{_MONTHS})[a-z]*|(?:{_MONTHS})[a-z]*[- /]?\d+",
    re.IGNORECASE,
)


def is_csv(path: Path) -> bool:
    return path.name.lower().endswith((".csv", ".csv.gz"))


@contextlib.contextmanager
def writing(
    path: Path, header: Sequence[str], classes: NDArray[Any] | None, is_proba: bool
) -> Iterator["_Rows"]:
    """Yield an array to fill in order. A row of probabilities starts with the likeliest class."""
    labels = [] if classes is None else classes.tolist()
    cells = {label: _label_cell(label) for label in labels}
    texts = (as_text(label) for label in labels if isinstance(label, str | bytes))
    if changed := next(filter(_CONVERTED.fullmatch, texts), None):
        warn(
            f"a spreadsheet that opens {path} may turn a label such as {changed!r} into a number "
            "or a date. Import that column as text."
        )
    with Destination(path).writing() as file:
        rows = _Rows(file, cells, is_proba)
        rows.write([[_text_cell(name, is_first=not place) for place, name in enumerate(header)]])
        yield rows


class _Rows:
    def __init__(self, file: IO[bytes], cells: dict[Any, str], is_proba: bool) -> None:
        self._file, self._cells, self._is_proba = file, cells, is_proba
        self._by_unit = np.array(list(cells.values()), object)

    def __setitem__(self, rows: slice, values: NDArray[Any]) -> None:
        if self._cells and not self._is_proba:
            self.write([[self._cells[label]] for label in values.tolist()])
            return
        values = values.reshape(len(values), -1)
        step = max(1, _MAX_CELLS // values.shape[1])
        for some in (values[start : start + step] for start in range(0, len(values), step)):
            cells = some.astype(str)
            if self._cells:
                cells = np.column_stack([self._by_unit[some.argmax(axis=1)], cells])
            self.write(cells.tolist())

    def write(self, rows: Sequence[Sequence[str]]) -> None:
        text = "".join(",".join(row) + "\n" for row in rows)
        self._file.write(text.encode("utf-8", "surrogateescape"))


def _label_cell(label: Any) -> str:
    if not isinstance(label, str | bytes):
        return str(label)
    text = label.decode("utf-8", "surrogateescape") if isinstance(label, bytes) else label
    return _text_cell(text, is_first=True)


def _text_cell(text: str, is_first: bool) -> str:
    """Return text as a cell that is no formula, whichever separator its reader splits at.

    Under another separator, quotes protect only the first cell of a line.
    """
    text, start = re.sub("\r\n?", "\n", text), text.lstrip()
    if len(start) > 1 and start[0] in "=+-@" and not NUMBER_PATTERN.fullmatch(start):
        text = f"'{text}"
    if not is_first:
        text = re.sub(r'(?<=[;\t|\n])(?=[\s"]*[=+\-@])', "'", text)
    if not text.strip() or re.search(r'[,;\t|"\n]', text):
        return '"' + text.replace('"', '""') + '"'
    return text
