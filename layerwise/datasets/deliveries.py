"""Reads, checks and casts pieces of batches, each while the one before it is being trained on."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..network.objective import Piece
from ..storage.tiles import spans
from .buffers import Ahead, in_bursts
from .examples import Examples, row_count, subset
from .order import Order, Portion
from .readers import Rows
from .streams import Data

# Below this many values in a piece, handing it from thread to thread takes longer than reading it.
_THREAD_FROM_ELEMENTS = 2**16
_MOST_IN_A_BURST, _BURST_ELEMENTS = 32, 2**18


class Delivery(NamedTuple):
    """A piece, which starts at ``first_row`` of its batch or validation.

    ``weight`` is that of its whole batch; in a validation, its own. A batch that leaves this
    process nothing to do is one piece without rows.
    """

    rows: Rows
    first_row: int
    piece: Piece
    weight: float
    is_last: bool = False

    @property
    def is_empty(self) -> bool:
        return not row_count(self.rows)


@dataclass(frozen=True)
class Share:
    """The stretch of every batch that falls to one process, from 0 to 1."""

    start: float = 0.0
    stop: float = 1.0

    @classmethod
    def by(cls, ratios: Sequence[float], rank: int) -> "Share":
        largest = max(ratios)
        edges = [0.0, *itertools.accumulate(ratio / largest for ratio in ratios)]
        return cls(edges[rank] / edges[-1], edges[rank + 1] / edges[-1])

    def of(self, rows: int) -> slice:
        return slice(int(self.start * rows + 0.5), int(self.stop * rows + 0.5))


@dataclass(frozen=True)
class Reading:
    """How a stage reads. Without ``with_inputs``, it has those from its own cache.

    A stream may bring longer rows than were planned for, so a piece also has ``most_inputs``.
    """

    micro_batch: int
    with_inputs: bool = True
    prefetch: bool | None = None
    most_inputs: float = math.inf
    share: Share = Share()

    def ahead(self, data: Data, deliveries: Iterator[Delivery]) -> Ahead[Delivery]:
        """Large or slow pieces are read in a thread, and small ones several at a time."""
        sources = data.first.sources
        if any(source.gatherer.is_on_device for source in sources):  # The plan has room for one.
            return Ahead(deliveries, is_threaded=False)
        if self.prefetch is not None:
            return Ahead(deliveries, self.prefetch)
        elements = self.micro_batch * sum(math.prod(source.shape[1:]) for source in sources)
        is_slow = not isinstance(data, Examples) or any(x.reader.is_slow for x in sources)
        if is_slow or elements >= _THREAD_FROM_ELEMENTS:
            return Ahead(deliveries)
        count = min(_MOST_IN_A_BURST, _BURST_ELEMENTS // elements)
        return Ahead(in_bursts(deliveries, count), is_threaded=False)

    def deliveries(
        self, portions: Iterable[Portion], batch_weight: float = 0.0, batch_rows: int = 0
    ) -> Iterator[Delivery]:
        """This process's share: of a batch as a whole, and of each portion of a validation."""
        done, of_batch = 0, self.share.of(batch_rows)
        for data, rows in portions:
            count = row_count(rows)
            if batch_rows:
                own = slice(max(0, of_batch.start - done), min(count, of_batch.stop - done))
            else:
                own = self.share.of(count)
            fitting = min(self.micro_batch, self.most_inputs / math.prod(data.x.shape))
            for span in spans(own.stop, max(1, int(fitting)), own.start):
                some = subset(rows, span)
                yield Delivery(
                    rows=some,
                    first_row=done + span.start,
                    weight=batch_weight or data.total_weight(some),
                    piece=data.piece(some, self.with_inputs),
                    is_last=done + span.stop == of_batch.stop,
                )
            done += count


class Supply:
    """The batches of an epoch, which ends before number ``stop``.

    Nothing is read beyond it, so the caller's readers are idle whenever the caller's code runs.
    """

    def __init__(self, data: Data, order: Order, stop: int) -> None:
        self._data, self._order, self._stop = data, order, stop
        self._coming: Ahead[Delivery] = Ahead(iter(()), is_threaded=False)
        self._ready_for: tuple[int, Reading] | None = None

    def batch(self, number: int, reading: Reading) -> Iterator[Delivery]:
        """Its pieces. There are none if the data has ended the epoch."""
        if self._ready_for != (number, reading):  # At the start, or after a batch has failed.
            self.close()
            self._coming = reading.ahead(self._data, self._read(number, reading))
        self._ready_for = None
        for delivery in self._coming:
            if delivery.is_last:
                self._ready_for = number + 1, reading
            yield delivery
            if self._ready_for:
                return
            del delivery  # Or three pieces would be in memory.

    def _read(self, start: int, reading: Reading) -> Iterator[Delivery]:
        for number in range(start, self._stop):
            if not (portions := self._order.batch(number)):
                return
            weight, count = 0.0, 0
            for data, rows in portions:
                weight, count = weight + data.total_weight(rows), count + row_count(rows)
            if weight and row_count(reading.share.of(count)):
                yield from reading.deliveries(portions, weight, count)
            else:
                yield Delivery(slice(0, 0), 0, Piece([], [], None), weight, is_last=True)

    def close(self) -> None:
        self._coming.close()
