"""Loads micro-batches, each while the one before it is being trained on."""

import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass

from ...distributed.balancing import Shard
from ...network.micro_batch import MicroBatch
from ..examples import Examples
from ..sources.buffers import Prefetcher
from ..sources.readers import subset
from ..streams import Data
from .order import Order, RowSet, representative_rows

# Below this many values, handing a micro-batch from thread to thread takes longer than reading it.
_THREAD_FROM_ELEMENTS = 2**16
_MAX_IN_A_BURST, _BURST_ELEMENTS = 32, 2**18

_Loading = Generator[MicroBatch, None, None]
MicroBatches = _Loading | Prefetcher[MicroBatch]


@dataclass(frozen=True)
class Loader:
    """Cuts rows into micro-batches, and reads those of this process's ``shard``.

    The plan expects ``row_elements`` inputs in a row. If a stream brings rows so much longer that
    they use up the plan's ``headroom``, fewer are read at a time. ``with_inputs`` is false in a
    stage that has cached its features. With ``calls_in_turn``, the caller's own reading code runs
    only in the calling thread.
    """

    micro_batch: int
    row_elements: int
    headroom: float = 1.0
    with_inputs: bool = True
    prefetch: bool | None = None
    shard: Shard | None = None
    calls_in_turn: bool = False
    with_given_targets: bool = False

    def for_training(self, data: Data, order: Order, numbers: range) -> MicroBatches:
        """Yield the micro-batches of the batches with these numbers, until the data ends."""
        batches = itertools.takewhile(bool, map(order.batch, numbers))
        return self._prefetched(data, self._load(batches, is_training=True))

    def for_evaluation(self, data: Data, count: int | None = None) -> MicroBatches:
        """Yield the micro-batches of ``count`` rows that stand for the data; by default, all."""
        row_sets = representative_rows(data, count, ("validation",))
        return self._prefetched(data, self._load([row_sets], is_training=False))

    def _prefetched(self, data: Data, loaded: _Loading) -> MicroBatches:
        """Read ahead: large or slow micro-batches in a thread, small ones several at a time."""
        sources = data.first.sources
        # For data that is on the device already, the plan has room for only one micro-batch.
        if self.prefetch is False or any(source.gatherer.is_on_device for source in sources):
            return loaded
        elements = self.micro_batch * sum(math.prod(source.shape[1:]) for source in sources)
        if is_slow(data) and self.calls_in_turn:
            return loaded
        if self.prefetch or is_slow(data) or elements >= _THREAD_FROM_ELEMENTS:
            return Prefetcher(loaded)
        return _in_bursts(loaded, min(_MAX_IN_A_BURST, _BURST_ELEMENTS // elements))

    def _load(self, batches: Iterable[Iterable[RowSet]], is_training: bool) -> _Loading:
        """Yield this process's micro-batches of each batch.

        Training shards each batch as a whole. Evaluation, whose length is unknown, shards each row
        set.
        """
        planned, current = self.micro_batch * self.row_elements, None
        for row_sets in batches:
            weight, total, done = 0.0, 0, 0
            for data, rows, count in row_sets if is_training else ():
                weight += data.total_weight(rows) if data.has_weights else count
                total += count
            first, stop = self.shard.of(total) if self.shard else (0, total)
            if is_training and not (weight and first < stop):
                yield MicroBatch((), total_weight=weight, is_last=True)
                continue
            for data, rows, count in row_sets:
                if data is not current:
                    current, width = data, math.prod(data.x.shape)
                    load_inputs, load_targets = data.loaders(self.with_inputs)
                    size = max(1, int(min(self.micro_batch, planned * self.headroom / width)))
                if is_training:
                    own = max(0, first - done), min(count, stop - done)
                else:
                    own = self.shard.of(count) if self.shard else (0, count)
                for start in range(*own, size):
                    end = min(start + size, own[1])
                    some = rows if end - start == count else subset(rows, slice(start, end))
                    total_weight = weight or data.total_weight(some)
                    weights = data.weights(some) if data.has_weights else None
                    # Reading a Dataset's inputs drops its cached items, so inputs go last.
                    targets = [load(some, weights) for load in load_targets[::-1]][::-1]
                    yield MicroBatch(
                        inputs=[load(some, None) for load in load_inputs],
                        targets=targets,
                        weights=None if weights is None else data.x.tensor(weights),
                        rows=some,
                        first_row=done + start,
                        total_weight=total_weight,
                        batch_rows=total,
                        is_last=done + end == stop,
                        is_replayable=end - start == total and total * width <= planned,
                        given_targets=(
                            data.targets[0].values(some, weights)
                            if self.with_given_targets and not data.may_vary
                            else None
                        ),
                    )
                    del targets, weights
                done += count


def is_slow(data: Data) -> bool:
    """Return whether reading the data runs the caller's own code."""
    return not isinstance(data, Examples) or any(x.reader.is_slow for x in data.sources)


def _in_bursts(loaded: Iterator[MicroBatch], count: int) -> _Loading:
    """Load ``count`` micro-batches in a row, and then yield them. An error is raised in its turn.

    Loading one at a time, between updates, is three times slower, since the CPU's caches are cold.
    """
    while True:
        burst: list[MicroBatch] = []
        try:
            burst.extend(itertools.islice(loaded, count))
        except Exception:
            yield from burst
            raise
        yield from burst
        if len(burst) < count:
            return


class BatchIterator:
    """Yields any batch of an epoch, which ends before number ``stop``, and prefetches the next.

    Nothing is read beyond the epoch, so the caller's readers are idle whenever the caller's code
    runs. Whenever it starts afresh, as after a batch has failed, it asks for a new ``loader``.
    """

    def __init__(self, data: Data, order: Order, stop: int, loader: Callable[[], Loader]) -> None:
        self._data, self._order, self._stop, self._loader = data, order, stop, loader
        self._loaded: MicroBatches | None = None
        self._next_number: int | None = None

    def batch(self, number: int) -> Iterator[MicroBatch]:
        """Yield the micro-batches of the batch with this number.

        There are none if the data has ended the epoch, and there is an empty one if the batch
        leaves this process nothing to do.
        """
        if self._loaded is None or number != self._next_number:
            self.close()
            numbers = range(number, self._stop)
            self._loaded = self._loader().for_training(self._data, self._order, numbers)
        self._next_number = None
        for batch in self._loaded:
            if batch.is_last:
                self._next_number = number + 1
            yield batch
            if self._next_number:
                return
            del batch  # Or three would be in memory.

    def close(self) -> None:
        """Drop what was read ahead."""
        if self._loaded:
            self._loaded.close()
        self._loaded = None
