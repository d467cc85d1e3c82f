"""Which rows make up each batch. A batch's number alone says so, which makes resuming exact."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...core import seeds
from ...network.shapes import Fixed
from ...options.groups import Batching
from ..examples import Examples
from ..sources.readers import Chunked, Rows
from ..sources.source import Source
from ..streams import STREAMED_BATCHES, Data, Stream
from .generators import Draws
from .slabs import Grid, PassOrder, Slabs, Windowed

# The length of a stream's pass may be unknown, so each epoch reserves this many batch numbers.
_NUMBERS_PER_PASS = 2**32


class RowSet(NamedTuple):
    """Some ``rows`` of some ``data``, and their number."""

    data: Examples
    rows: Rows
    size: int


@dataclass(frozen=True)
class DataSize:
    """The size of the data: its rows, or those of one batch of a stream, and a row's shape.

    A stream that ``has_passes`` may know their ``length`` in batches. Reading takes
    ``reading_bytes`` of host memory beside the rows, and a stream's batch ``batch_bytes``.
    """

    rows: int
    shape: Fixed
    windows: int = 1
    may_vary: bool = False
    is_streamed: bool = False
    has_passes: bool = False
    length: int | None = None
    reading_bytes: int = 0
    batch_bytes: int = 0

    @classmethod
    def of(cls, data: Data) -> "DataSize":
        rows, shape = data.rows, data.first.x.shape
        if isinstance(data, Stream):
            held = rows * sum(source.reader.row_bytes for source in data.first.sources)
            size = cls(rows, shape, may_vary=True, is_streamed=True, batch_bytes=held)
            return replace(size, has_passes=data.has_passes, length=data.length)
        slabs = Slabs.of(data.sources)
        reading = sum(source.working_bytes for source in data.sources)
        return cls(rows, shape, slabs.windows if slabs else 1, data.may_vary, reading_bytes=reading)


@dataclass(frozen=True)
class BatchSchedule:
    """The batching options, worked out for given data. Here a batch is the rows of one update.

    An epoch reserves ``per_epoch`` batch numbers, and is likely to use ``expected`` of them.
    Validation takes ``valid_limit`` rows, or by default all that ``representative_rows`` gives.
    """

    train: DataSize
    valid: DataSize
    rows: int
    rows_at_a_time: int
    per_epoch: int
    expected: int | None
    valid_limit: int | None
    shuffle: bool

    @classmethod
    def of(cls, options: Batching, train: DataSize, valid: DataSize) -> "BatchSchedule":
        steps, count = options.accum_steps, options.train_batches
        if train.is_streamed:
            size, rows = train.rows, train.rows * steps
            count = count or (train.length if train.has_passes else STREAMED_BATCHES)
        else:
            size = min(options.batch_size or train.rows, train.rows)
            rows = min(size * steps, train.rows)
        expected = None
        if count:
            expected = -(-count // steps)
        elif not train.is_streamed:
            expected = -(-train.rows // rows)
        is_one_pass = train.has_passes and not options.train_batches
        per_epoch = _NUMBERS_PER_PASS if is_one_pass or not expected else expected
        limit = _valid_limit(options, valid)
        return cls(train, valid, rows, size, per_epoch, expected, limit, options.shuffle)

    @property
    def valid_rows(self) -> int:
        """The number of rows in a validation. For a stream, it is an estimate."""
        batches = (self.valid.length or STREAMED_BATCHES) if self.valid.is_streamed else 1
        return self.valid_limit or batches * self.valid.rows

    @property
    def is_one_pass(self) -> bool:
        """Whether an epoch lasts until the stream's pass ends."""
        return self.per_epoch == _NUMBERS_PER_PASS


def _valid_limit(options: Batching, valid: DataSize) -> int | None:
    """Return the number of rows that ``valid_batches`` allows, or ``None`` for no limit."""
    count = options.valid_batches
    if valid.is_streamed:
        return count and count * valid.rows
    rows = (count or 0) * options.batch_size
    return rows if 0 < rows < valid.rows else None


class RowOrder:
    """The batches of ``Examples``: endless passes over the rows, each in its own order.

    A pass may end in a short batch.
    """

    def __init__(
        self,
        data: Examples,
        batches: BatchSchedule,
        key: seeds.Key,
        slabs: Slabs | None,
        draws: Draws | None,
    ) -> None:
        self._draws = draws if data.may_vary else None
        self._schedule, self._key, self._slabs = batches, key, slabs
        self._pass_number: int | None = None
        self._rows_at: Callable[[slice], Rows] = lambda span: span
        self._windowed: list[Windowed] = []
        self._grid, self._data = None, data
        if batches.shuffle:
            lead = max(data.sources, key=lambda x: (x.reader.is_on_disk, x.reader.row_bytes))
            self._grid = Grid(lead, slabs.rows) if slabs else None
            self._data = data.with_sources(self._buffered)

    def _buffered(self, source: Source) -> Source:
        """Return the source behind a shuffle buffer, if it needs one.

        A small memmap needs none, because the system's page cache serves as one.
        """
        reader, fits = source.reader, self._schedule.train.windows == 1
        if not (reader.is_on_disk if self._slabs else isinstance(reader, Chunked) and fits):
            return source
        self._windowed.append(Windowed(source))
        return self._windowed[-1]

    def batch(self, number: int) -> list[RowSet]:
        """Return the rows of the batch with this number."""
        if self._draws:
            self._draws.mark(number)
        size, total = self._schedule.rows, self._schedule.train.rows
        pass_number, position = divmod(number, -(-total // size))
        span = slice(position * size, min((position + 1) * size, total))
        if self._schedule.shuffle and pass_number != self._pass_number:
            self._shuffle(pass_number)
        return [RowSet(self._data, self._rows_at(span), span.stop - span.start)]

    def _shuffle(self, pass_number: int) -> None:
        windows, total = self._slabs.windows if self._slabs else 1, self._data.rows
        order = PassOrder(total, self._grid, windows, (*self._key, pass_number))
        for source in self._windowed:
            source.follow(order)
        self._rows_at = order.rows if self._grid else order.rows(slice(0, total)).__getitem__
        self._pass_number = pass_number

    def close(self) -> None:
        """Stop reading ahead, and free the buffers."""
        for source in self._windowed:
            source.close()


class StreamOrder:
    """The batches of a stream, in groups of as many as one update accumulates."""

    def __init__(
        self, data: Stream, batches: BatchSchedule, key: seeds.Key, draws: Draws | None
    ) -> None:
        self._data, self._schedule, self._key, self._draws = data, batches, key, draws
        self._iterator: Iterator[Examples] = iter(())
        self._latest: dict[int, list[RowSet]] = {}

    def batch(self, number: int) -> list[RowSet]:
        """Return the rows of the batch with this number, or nothing at the end of a pass.

        The last two batches can be had again, for a retry after running out of memory.
        """
        steps = self._schedule.rows // self._data.rows
        if number in self._latest:
            return self._latest[number]
        if self._draws:
            self._draws.mark(number)
        if number - 1 not in self._latest:
            read = self._data.batches if self._schedule.is_one_pass else self._data.endless
            done = number % _NUMBERS_PER_PASS
            self._iterator = read(self._key, done * steps, self._draws)
        kept = {n: row_sets for n, row_sets in self._latest.items() if n == number - 1}
        self._latest = {}  # A reader that fails is at its end, and must be started again.
        self._latest = kept | {number: list(map(_whole, itertools.islice(self._iterator, steps)))}
        return self._latest[number]

    def close(self) -> None:
        self._iterator, self._latest = iter(()), {}


Order = RowOrder | StreamOrder


def order_of(
    data: Data,
    batches: BatchSchedule,
    key: seeds.Key,
    slabs: Slabs | None,
    draws: Draws | None = None,
) -> Order:
    """Return the order in which training reads ``data``."""
    if isinstance(data, Stream):
        return StreamOrder(data, batches, key, draws)
    return RowOrder(data, batches, key, slabs, draws)


def representative_rows(
    data: Data, count: int | None = None, key: seeds.Key = ()
) -> Iterator[RowSet]:
    """Yield about ``count`` rows that stand for the data.

    By default these are all rows, or those of 100 calls of a callable.
    """
    if isinstance(data, Examples):
        size = min(count or data.rows, data.rows)
        return iter([RowSet(data, spread_evenly(size, data.rows), size)])
    batches = -(-count // data.rows) if count else data.representative_batches
    return map(_whole, itertools.islice(data.batches(key), batches))


def _whole(batch: Examples) -> RowSet:
    return RowSet(batch, slice(0, batch.rows), batch.rows)


def spread_evenly(count: int, rows: int) -> Rows:
    """Return at most ``count`` fixed rows from all over the data, which may be sorted."""
    if count >= rows:
        return slice(0, rows)
    return np.arange(count, dtype=np.int64) * rows // count
