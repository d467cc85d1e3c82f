"""The work on one batch, and on one validation: forward, backward and update, piece by piece."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from .. import devices, seeds
from ..datasets.buffers import Ahead
from ..datasets.deliveries import Delivery, Reading
from ..datasets.examples import row_count
from ..datasets.order import overview
from ..datasets.streams import Data
from ..errors import DataError
from ..network.context import Context
from ..network.graph import Network
from ..network.objective import Objective, Piece, Totals
from ..network.passes import Pass
from .feed import Feed
from .workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class Batch:
    """``key`` seeds its noise, and ``update`` is the number, from 1, of the update it makes."""

    deliveries: Iterable[Delivery]
    key: seeds.Key
    update: int
    learning_rate: float
    loss_scale: float


def add_gradients(
    work: Workspace, feed: Feed, batch: Batch, at_high_water: Callable[[], None]
) -> Totals | None:
    """The passes over this process's pieces of the batch. ``None`` if there was no batch left."""
    totals, half = None, devices.HALF_DTYPES.get(work.stage.options.shortcuts.precision)
    with devices.computing(work.model.device, with_gradients=True):
        for delivery in batch.deliveries:
            totals = totals or Totals(weight=delivery.weight)
            if not row_count(delivery.rows):
                break
            noise = partial(work.stage.noise.apply, batch.key, delivery.first_row)
            # Divided by the weight of the whole batch, the pieces' gradients simply add up.
            work.stage.kind_of_pass(
                objective=work.noisy_objective,
                piece=feed.piece(delivery),
                context=Context(work.choices.tile_elements, noise, work.gradients, half),
                totals=totals,
                key=batch.key,
                first_row=delivery.first_row,
            ).train(work.segments, batch.loss_scale / totals.weight, at_high_water)
            del delivery  # Before the one after the next is read.
    return totals


def update(work: Workspace, batch: Batch, totals: Totals) -> bool:
    """If the loss or the gradient overflows, change nothing and say False."""
    penalty = work.updater.penalty()
    totals.penalty += penalty * totals.weight
    if not math.isfinite(totals.err + totals.penalty):
        return False
    if not work.updater.prepare(batch.learning_rate, penalty, batch.loss_scale):
        return False
    if work.stage.options.monitoring.monitor_gradients:
        for param, square in work.updater.clipped.unclipped_squares().items():
            totals.monitor(f"grad({param.name})", square * totals.weight)
    work.updater.apply(work.steps(batch.learning_rate, batch.update))
    return True


def require_weight(totals: Totals) -> None:
    if not totals.weight:
        raise DataError("every weight in the data to evaluate is 0, so it has no mean loss.")


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    network: Network
    objective: Objective
    context: Context
    device: torch.device
    reading: Reading
    place: Callable[[Delivery], Piece]

    def add_to(self, totals: Totals, data: Data, count: int | None = None) -> Iterator[None]:
        """For the data's overview. Pauses after each piece, so that a run can stop."""
        deliveries = self.reading.deliveries(overview(data, count, ("validation",)))
        with contextlib.closing(Ahead(deliveries, self.reading.is_threaded(data))) as ahead:
            while self._add_next(totals, ahead):
                yield

    def _add_next(self, totals: Totals, deliveries: Iterator[Delivery]) -> bool:
        with devices.computing(self.device, with_gradients=False):
            if delivery := next(deliveries, None):
                totals.weight += delivery.weight
                Pass(
                    objective=self.objective,
                    piece=self.place(delivery),
                    context=self.context,
                    totals=totals,
                    first_row=delivery.first_row,
                ).evaluate(self.network)
        return delivery is not None
