"""The work on one batch, and on one validation: forward, backward and update, piece by piece."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from .. import devices, seeds
from ..datasets.examples import Examples, row_count, subset
from ..datasets.order import Portion
from ..datasets.sources import Rows
from ..errors import DataError
from ..network.context import Context
from ..network.graph import Network
from ..network.objective import Objective, Piece, Totals
from ..network.passes import Pass
from ..storage.tiles import spans
from .feed import Feed
from .workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class Batch:
    """``key`` seeds its noise, and ``update`` is the number, from 1, of the update it makes."""

    portions: Sequence[Portion]
    key: seeds.Key
    update: int
    learning_rate: float
    loss_scale: float


def train_batch(
    work: Workspace, feed: Feed, batch: Batch, at_high_water: Callable[[], None]
) -> tuple[Totals, bool]:
    """Make one update. If its loss or gradient overflows, change nothing and say False."""
    totals = Totals(weight=sum(data.total_weight(rows) for data, rows in batch.portions))
    if not totals.weight:
        return totals, True
    half = devices.HALF_DTYPES.get(work.stage.options.shortcuts.precision)
    # Divided by the weight of the whole batch, the pieces' gradients simply add up.
    scale = batch.loss_scale / totals.weight
    try:
        with devices.computing(work.model.device, with_gradients=True):
            for first_row, portion in _cut(batch.portions, work.choices.micro_batch):
                noise = partial(work.stage.noise.apply, batch.key, first_row)
                Pass(
                    objective=work.noisy_objective,
                    piece=feed.piece(*portion),
                    context=Context(work.choices.tile_elements, noise, work.gradients, half),
                    totals=totals,
                    key=batch.key,
                    first_row=first_row,
                ).train(work.segments, scale, at_high_water)
        with devices.computing(work.model.device, with_gradients=False):
            return totals, _update(work, batch, totals)
    finally:
        work.clear_gradients()


def _update(work: Workspace, batch: Batch, totals: Totals) -> bool:
    penalty = work.updater.penalty()
    totals.penalty += penalty * totals.weight
    is_updated = math.isfinite(totals.err + totals.penalty) and work.updater.step(
        batch.learning_rate, batch.update, penalty, batch.loss_scale
    )
    for name, value in work.updater.monitored.items():
        totals.monitor(name, value * totals.weight)
    return is_updated


def _cut(portions: Iterable[Portion], most_rows: int) -> Iterator[tuple[int, Portion]]:
    """The pieces, each with the number of rows before it."""
    done = 0
    for data, rows in portions:
        for span in spans(row_count(rows), most_rows):
            yield done + span.start, Portion(data, subset(rows, span))
        done += row_count(rows)


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    network: Network
    objective: Objective
    context: Context
    device: torch.device
    micro_batch: int
    read: Callable[[Examples, Rows], Piece] = Examples.piece

    def add_to(self, totals: Totals, portions: Iterable[Portion]) -> Iterator[None]:
        """Pauses after each piece, so that a run can stop."""
        for first_row, (data, rows) in _cut(portions, self.micro_batch):
            totals.weight += data.total_weight(rows)
            with devices.computing(self.device, with_gradients=False):
                Pass(
                    objective=self.objective,
                    piece=self.read(data, rows),
                    context=self.context,
                    totals=totals,
                    first_row=first_row,
                ).evaluate(self.network)
            yield
        if not totals.weight:
            raise DataError("every weight in the data to evaluate is 0, so it has no mean loss.")
