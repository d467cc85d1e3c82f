"""Which rows make up each batch. A batch's number alone says so, which makes resuming exact."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import seeds
from ..network.shapes import Fixed
from ..options.groups import Batching
from .examples import Examples
from .sources import Rows
from .streams import Data, Stream

STREAMED_BATCHES = 100


class Portion(NamedTuple):
    data: Examples
    rows: Rows


@dataclass(frozen=True)
class Extent:
    """How much data there is: its rows, or those of one batch of a stream; and a row's shape."""

    rows: int
    shape: Fixed
    is_streamed: bool = False

    @classmethod
    def of(cls, data: Data) -> "Extent":
        return cls(data.rows, data.first.x.shape, isinstance(data, Stream))


@dataclass(frozen=True)
class Batches:
    """The batching options, worked out for given data. Here a batch is the rows of one update."""

    train: Extent
    valid: Extent
    rows: int
    rows_at_a_time: int
    per_epoch: int
    valid_rows: int
    shuffle: bool

    @classmethod
    def of(cls, options: Batching, train: Extent, valid: Extent) -> "Batches":
        size = min(options.batch_size or train.rows, train.rows)
        rows = min(size * options.accum_steps, train.rows)
        per_epoch, count = -(-train.rows // rows), options.train_batches
        if train.is_streamed:
            size, rows = train.rows, train.rows * options.accum_steps
            count = count or STREAMED_BATCHES
        if count:
            per_epoch = -(-count // options.accum_steps)
        valid_rows = valid.rows
        if valid.is_streamed:
            valid_rows *= options.valid_batches or STREAMED_BATCHES
        elif options.valid_batches and options.batch_size:
            valid_rows = min(valid_rows, options.valid_batches * options.batch_size)
        return cls(train, valid, rows, size, per_epoch, valid_rows, options.shuffle)


class RowOrder:
    """Endless passes over the data, each in its own order. A pass may end in a short batch."""

    def __init__(self, data: Data, batches: Batches, key: seeds.Key) -> None:
        self._data, self._batches, self._key = data, batches, key
        self._shuffled: tuple[int, NDArray[np.int64]] | None = None
        self._drawn: tuple[int, list[Portion]] | None = None

    def batch(self, number: int) -> list[Portion]:
        """The same if it is asked for again, as after running out of memory."""
        if isinstance(self._data, Examples):
            return [Portion(self._data, self._rows(number))]
        if self._drawn is None or self._drawn[0] != number:
            self._drawn = number, list(overview(self._data, self._batches.rows, self._key, number))
        return self._drawn[1]

    def _rows(self, number: int) -> Rows:
        size, total = self._batches.rows, self._data.rows
        sweep, position = divmod(number, -(-total // size))
        span = slice(position * size, min((position + 1) * size, total))
        if not self._batches.shuffle:
            return span
        if self._shuffled is None or self._shuffled[0] != sweep:
            self._shuffled = sweep, seeds.generator(*self._key, sweep).permutation(total)
        return self._shuffled[1][span]


def overview(
    data: Data, count: int | None = None, key: seeds.Key = (), turn: int = 0
) -> Iterator[Portion]:
    """About ``count`` rows that stand for the data: by default all, or 100 batches of a stream."""
    if isinstance(data, Examples):
        yield Portion(data, spread_evenly(count or data.rows, data.rows))
        return
    batches = -(-count // data.rows) if count else STREAMED_BATCHES
    for number in range(turn * batches, (turn + 1) * batches):
        batch = data.batch((*key, number))
        yield Portion(batch, slice(0, batch.rows))


def spread_evenly(count: int, rows: int) -> Rows:
    """At most ``count`` fixed rows from all over the data, which may be sorted."""
    if count >= rows:
        return slice(0, rows)
    return np.arange(count, dtype=np.int64) * rows // count
