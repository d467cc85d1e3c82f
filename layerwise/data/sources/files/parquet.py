"""Reads a Parquet file by pieces, with pyarrow. Its columns keep their types."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ....core.errors import DataError, extra
from ..buffers import BufferConfig
from .compression import reading
from .scratch_table import PIECE_BYTES, as_categories, as_series, stored

_KIND = "Parquet"
_MIN_ROWS = 256


class Parquet:
    """A Parquet file, with the attributes and the ``read`` of a ``Grid``."""

    separator = ""

    def __init__(self, path: Path) -> None:
        pq = extra("pyarrow.parquet", "tables")

        self.path, self._path = str(path), path
        with reading(path, _KIND), path.open("rb") as stream:
            fields = pq.ParquetFile(stream).schema_arrow
        # pandas saves an index that has no name as a column.
        self._fields = [x for x in fields if not re.fullmatch(r"__index_level_\d+__", x.name)]
        self.names = [field.name.strip() for field in self._fields]

    def read(
        self, places: Sequence[int], buffering: BufferConfig, keeps_empty_rows: bool
    ) -> list[Any]:
        import pandas as pd

        pa = extra("pyarrow", "tables")

        table = stored(self._pieces([self._fields[i].name for i in places]), buffering)
        if table is None:
            raise DataError(f"{self.path} has no rows.")
        index, columns = pd.RangeIndex(len(table)), []
        for column, place in zip(table.columns, places, strict=True):
            series = as_series(column, index, self.names[place])
            is_category = pa.types.is_dictionary(self._fields[place].type)
            columns.append(as_categories(series) if is_category else series)
        return columns

    def _pieces(self, names: list[str]) -> Iterator[Any]:
        pa = extra("pyarrow", "tables")
        pq = extra("pyarrow.parquet", "tables")

        with reading(self._path, _KIND), self._path.open("rb") as stream:
            file = pq.ParquetFile(stream, buffer_size=2**16, pre_buffer=False)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            row_bytes = max((x.total_byte_size // max(1, x.num_rows) for x in groups), default=0)
            rows = max(_MIN_ROWS, PIECE_BYTES // max(row_bytes, 16 * len(names)))
            for piece in file.iter_batches(rows, columns=names, use_threads=False):
                columns = [_plain(piece.column(name)) for name in names]
                yield pa.record_batch(columns, names=names)


def _plain(column: Any) -> Any:
    """Return a column's values, with NaN as a missing one. Arrow tells the two apart."""
    pa = extra("pyarrow", "tables")
    pc = extra("pyarrow.compute", "tables")

    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_decimal(column.type) and column.type.scale:
        return column.cast(pa.string()).cast(pa.float64())  # A direct cast rounds differently.
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float32()) if pa.types.is_float16(column.type) else column
        return pc.if_else(pc.is_nan(column), None, column)
    return column
