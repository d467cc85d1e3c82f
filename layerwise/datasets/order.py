"""Which rows make up each batch. A batch's number alone says so, which makes resuming exact."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .. import seeds
from ..options.groups import Batching
from .sources import Rows


@dataclass(frozen=True)
class Batches:
    """The batching options, worked out for given data. Here a batch is the rows of one update."""

    rows: int
    rows_at_a_time: int
    per_epoch: int
    train_rows: int
    valid_rows: int
    shuffle: bool

    @classmethod
    def of(cls, options: Batching, train_rows: int, valid_rows: int) -> "Batches":
        size = min(options.batch_size or train_rows, train_rows)
        rows = min(size * options.accum_steps, train_rows)
        per_epoch = -(-train_rows // rows)
        if options.train_batches:
            per_epoch = -(-options.train_batches // options.accum_steps)
        if options.valid_batches and options.batch_size:
            valid_rows = min(valid_rows, options.valid_batches * options.batch_size)
        return cls(rows, size, per_epoch, train_rows, valid_rows, options.shuffle)


class RowOrder:
    """Endless passes over the data, each in its own order. A pass may end in a short batch."""

    def __init__(self, batches: Batches, key: seeds.Key) -> None:
        self._rows = batches.train_rows
        self._batches = batches
        self._key = key
        self._shuffled: tuple[int, NDArray[np.int64]] | None = None

    def batch(self, number: int) -> Rows:
        size = self._batches.rows
        sweep, position = divmod(number, -(-self._rows // size))
        span = slice(position * size, min((position + 1) * size, self._rows))
        if not self._batches.shuffle:
            return span
        if self._shuffled is None or self._shuffled[0] != sweep:
            self._shuffled = sweep, seeds.generator(*self._key, sweep).permutation(self._rows)
        return self._shuffled[1][span]


def spread_evenly(count: int, rows: int) -> Rows:
    """At most ``count`` fixed rows from all over the data, which may be sorted."""
    if count >= rows:
        return slice(0, rows)
    return np.arange(count, dtype=np.int64) * rows // count
