"""The work on one batch, and on one validation: forward, backward and update, piece by piece."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from .. import devices, seeds
from ..datasets.examples import Examples, Piece, row_count, subset
from ..datasets.sources import Rows
from ..errors import DataError
from ..network.graph import Network
from ..network.layers import Context
from ..network.state import ModelState
from ..storage.tiles import spans
from .progress import Totals
from .workspace import Workspace


def train_batch(
    work: Workspace,
    data: Examples,
    rows: Rows,
    key: seeds.Key,
    learning_rate: float,
    update: int,
    at_high_water: Callable[[], None],
) -> Totals | None:
    """Make one update. If its loss or gradient overflows, change nothing and return ``None``."""
    totals = Totals(weight=data.total_weight(rows))
    if not totals.weight:
        return totals
    try:
        with devices.computing(work.model.device, with_gradients=True):
            for span in spans(row_count(rows), work.choices.micro_batch):
                noise = partial(work.stage.noise.apply, key, span.start)
                context = Context(work.choices.tile_elements, noise, work.gradients)
                _accumulate(work, data.piece(subset(rows, span)), context, totals, at_high_water)
        with devices.computing(work.model.device, with_gradients=False):
            penalty = work.updater.penalty()
            totals.penalty = penalty * totals.weight
            is_finite = math.isfinite(totals.err + penalty)
            return (
                totals if is_finite and work.updater.step(learning_rate, update, penalty) else None
            )
    finally:
        work.clear_gradients()


def _accumulate(
    work: Workspace,
    piece: Piece,
    context: Context,
    totals: Totals,
    at_high_water: Callable[[], None],
) -> None:
    loss = _summed_loss(work.model, work.network, piece, context, totals)
    at_high_water()
    # Divided by the weight of the whole batch, the pieces' gradients simply add up.
    (loss / totals.weight).backward()


def _summed_loss(
    model: ModelState, network: Network, piece: Piece, context: Context, totals: Totals
) -> Tensor:
    output = network.forward(piece.inputs, context)
    loss = model.loss.total(output, piece.targets, piece.weights)
    totals.err += loss.item()
    if model.is_classifier:
        hits = output.value.argmax(dim=1) == piece.targets
        totals.correct += (hits if piece.weights is None else hits * piece.weights).sum().item()
    return loss


def evaluate(
    model: ModelState,
    network: Network,
    data: Examples,
    rows: Rows,
    micro_batch: int,
    context: Context,
    totals: Totals,
) -> Iterator[None]:
    """Add the rows' losses to ``totals``, pausing after each piece so that a run can stop."""
    totals.weight = data.total_weight(rows)
    if not totals.weight:
        raise DataError("every weight in the data to evaluate is 0, so it has no mean loss.")
    for span in spans(row_count(rows), micro_batch):
        with devices.computing(model.device, with_gradients=False):
            _summed_loss(model, network, data.piece(subset(rows, span)), context, totals)
        yield
