"""The mean losses of a network over some data, without noise and without gradients."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import torch

from .. import devices
from ..datasets.deliveries import Delivery, Reading
from ..datasets.order import overview
from ..datasets.streams import Data
from ..errors import DataError
from ..network.context import Access, Tap, untapped
from ..network.graph import Network
from ..network.objective import Objective, Piece, Totals
from ..network.passes import Pass
from ..stats import Stats
from .events import Event


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    network: Network
    objective: Objective
    access: Access
    device: torch.device
    reading: Reading
    place: Callable[[Delivery], Piece]
    tap: Tap = untapped

    def over(self, data: Data, count: int | None = None) -> Generator[Event, None, Totals]:
        """The sums over the data's overview. Pauses after each piece, so that a run can stop."""
        totals = Totals()
        deliveries = self.reading.deliveries(overview(data, count, ("validation",)))
        with contextlib.closing(self.reading.ahead(data, deliveries)) as ahead:
            while self._add_next(totals, ahead):
                yield Event.PAUSE
        return totals

    def all_at_once(self, data: Data) -> Totals:
        events = self.over(data)
        try:
            while True:
                next(events)
        except StopIteration as end:
            totals: Totals = end.value
            return totals

    def _add_next(self, totals: Totals, deliveries: Iterator[Delivery]) -> bool:
        with devices.computing(self.device, with_gradients=False):
            if delivery := next(deliveries, None):
                stats = Stats()
                Pass(
                    objective=self.objective,
                    piece=self.place(delivery),
                    access=self.access,
                    stats=stats,
                    tap=self.tap,
                    first_row=delivery.first_row,
                ).evaluate(self.network)
                totals.with_sums(stats.read()).weight += delivery.weight
        return delivery is not None


def require_weight(totals: Totals) -> None:
    if not totals.weight:
        raise DataError("every weight in the data to evaluate is 0, so it has no mean loss.")
