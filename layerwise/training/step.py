"""One batch: the passes over its pieces, the exchange between processes, and the update."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .. import devices, seeds
from ..datasets.deliveries import Delivery
from ..network.objective import Totals
from ..storage.tiles import ALL_ROWS
from . import exchange
from .feed import Feed
from .shares import Balance
from .workspace import Workspace


class Batch(NamedTuple):
    """``key`` seeds its noise, and ``update`` is the number, from 1, of the update it makes."""

    deliveries: Iterable[Delivery]
    key: seeds.Key
    update: int
    learning_rate: float
    loss_scale: float


def step(
    work: Workspace, feed: Feed, balance: Balance, batch: Batch, at_high_water: Callable[[], None]
) -> tuple[Totals | None, bool]:
    """The batch's sums, unless the data has ended; and False if its update overflowed."""
    team, device = balance.team, work.model.device
    buffers, is_sound = work.copy_buffers(), False
    try:
        balance.start()
        with devices.computing(device, with_gradients=True):
            totals = _add_gradients(work, feed, batch, at_high_water)
        balance.mark()
        with devices.computing(device, with_gradients=False):
            totals = exchange.share_batch(team, work, batch.update, totals)
            balance.mark()
            with exchange.beyond_retry(team, device):
                is_sound = not (totals and totals.weight) or _update(work, batch, totals)
        return totals, is_sound
    finally:
        work.clear_gradients()
        for store, values in () if is_sound else buffers:
            store.write(ALL_ROWS, values)


def _add_gradients(
    work: Workspace, feed: Feed, batch: Batch, at_high_water: Callable[[], None]
) -> Totals | None:
    """The passes over this process's pieces of the batch. ``None`` if there was no batch left."""
    totals = None
    for delivery in batch.deliveries:
        totals = totals or Totals(delivery.weight)
        if delivery.is_empty:
            break
        # Divided by the weight of the whole batch, the pieces' gradients simply add up.
        work.stage.kind_of_pass(
            objective=work.noisy_objective,
            piece=feed.piece(delivery),
            access=work.training_access,
            totals=totals,
            tap=work.stage.noise.tap(batch.key, delivery.first_row),
            key=batch.key,
            first_row=delivery.first_row,
        ).train(work.segments, batch.loss_scale / totals.weight, at_high_water)
        del delivery  # Before the one after the next is read.
    return totals


def _update(work: Workspace, batch: Batch, totals: Totals) -> bool:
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
    work.update(batch.learning_rate, batch.update)
    return True
