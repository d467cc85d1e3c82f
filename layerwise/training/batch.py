"""One batch: its gradients, the exchange between processes, the verdict and the update."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .. import devices, host, seeds
from ..datasets.deliveries import Delivery
from ..network.objective import Totals
from ..optim.kernel import Scalars
from ..optim.penalties import WEIGHT_PENALTY
from ..stats import Stats
from ..storage.tiles import ALL_ROWS
from . import exchange
from .feed import Feed
from .recorded_step import RecordedStep
from .shares import Balance
from .workspace import Workspace


class Batch(NamedTuple):
    """``key`` seeds its noise, and ``update`` is the number, from 1, of the update it makes."""

    deliveries: Iterable[Delivery]
    key: seeds.Key
    update: int
    learning_rate: float
    loss_scale: float


def train_batch(
    work: Workspace, feed: Feed, balance: Balance, batch: Batch, at_high_water: Callable[[], None]
) -> tuple[Totals | None, bool]:
    """The batch's sums, unless the data has ended; and False if its update overflowed."""
    team, device = balance.team, work.model.device
    buffers, is_sound = work.copy_buffers(), False
    try:
        balance.start()
        with devices.computing(device, with_gradients=True):
            totals, stats, recorded = _gradients(work, feed, batch, at_high_water)
        balance.mark()
        with devices.computing(device, with_gradients=False):
            if not team.is_alone:  # Norms are those of the shared gradient, so it reads twice.
                own = totals and totals.with_sums(stats.read())
                totals, stats = exchange.share_batch(team, work, batch.update, own), Stats()
            balance.mark()
            with exchange.beyond_retry(team, device):
                is_idle = not (totals and totals.weight)
                is_sound = is_idle or _update(work, batch, totals, stats, recorded)
        return totals, is_sound
    finally:
        work.clear_gradients()
        for store, values in () if is_sound else buffers:
            store.write(ALL_ROWS, values)


def _gradients(
    work: Workspace, feed: Feed, batch: Batch, at_high_water: Callable[[], None]
) -> tuple[Totals | None, Stats, RecordedStep | None]:
    """The passes over this process's pieces. The totals hold only the batch's weight so far, and
    are ``None`` if there was no batch left."""
    totals, stats, recorded = None, Stats(), None
    for delivery in batch.deliveries:
        totals = totals or Totals(delivery.weight)
        if delivery.is_empty:
            break
        # Divided by the weight of the whole batch, the pieces' gradients simply add up.
        piece, scale = feed.piece(delivery), batch.loss_scale / totals.weight
        if feed.may_replay(delivery):
            recorded = work.recorded_steps.find(piece, batch.key, scale, work.new_step)
        if recorded:
            stats = recorded.gradients(piece, batch.key, scale)
            at_high_water()
        else:
            stats.fold()
            work.step.backward(piece, stats, batch.key, scale, delivery.first_row, at_high_water)
        del delivery, piece  # Before the one after the next is read.
        if work.leaves_large_gaps:
            host.release_freed_memory()
    return totals, stats, recorded


def _update(
    work: Workspace,
    batch: Batch,
    totals: Totals | None,
    stats: Stats,
    recorded: RecordedStep | None,
) -> bool:
    """Completes the totals. If the loss or the gradient overflows, change nothing and say False."""
    assert totals is not None
    step = recorded.step if recorded else work.step
    if not recorded:
        step.measure(stats, batch.loss_scale)
    values = stats.read()
    totals.with_sums(values).penalty += values[WEIGHT_PENALTY] * totals.weight
    if not math.isfinite(totals.err + totals.penalty):
        return False
    adjustments = step.updater.judge(values, batch.learning_rate, batch.loss_scale)
    if adjustments is None:
        return False
    options = work.stage.options
    for param in step.gradients if options.monitoring.monitor_gradients else ():
        totals.monitor(f"grad({param.name})", values[param] * totals.weight)
    of_formula = step.kernel.formula.scalars(options.stepping, batch.learning_rate, batch.update)
    (recorded or step).apply(Scalars(of_formula, adjustments))
    return True
