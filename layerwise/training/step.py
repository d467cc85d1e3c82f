"""The work on one batch, and on one validation: forward, backward and update, piece by piece."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import devices, seeds
from ..datasets.examples import Examples, Piece, row_count, subset
from ..datasets.sources import Rows
from ..errors import DataError
from ..network.graph import Network
from ..network.layers import Context, Output
from ..network.state import ModelState
from ..storage.tiles import spans
from .feed import Feed
from .progress import Totals
from .workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class Batch:
    """``key`` seeds its noise, and ``update`` is the number, from 1, of the update it makes."""

    rows: Rows
    key: seeds.Key
    update: int
    learning_rate: float
    loss_scale: float


def train_batch(
    work: Workspace, feed: Feed, batch: Batch, at_high_water: Callable[[], None]
) -> tuple[Totals, bool]:
    """Make one update. If its loss or gradient overflows, change nothing and say False."""
    totals = Totals(weight=feed.total_weight(batch.rows))
    if not totals.weight:
        return totals, True
    half = devices.HALF_DTYPES.get(work.stage.options.shortcuts.precision)
    try:
        with devices.computing(work.model.device, with_gradients=True):
            for span in spans(row_count(batch.rows), work.choices.micro_batch):
                noise = partial(work.stage.noise.apply, batch.key, span.start)
                context = Context(work.choices.tile_elements, noise, work.gradients, half)
                piece = feed.piece(subset(batch.rows, span))
                _accumulate(work, piece, context, totals, batch.loss_scale, at_high_water)
                del piece  # Before the next one is read.
        with devices.computing(work.model.device, with_gradients=False):
            penalty = work.updater.penalty()
            totals.penalty = penalty * totals.weight
            is_updated = math.isfinite(totals.err + penalty) and work.updater.step(
                batch.learning_rate, batch.update, penalty, batch.loss_scale
            )
            return totals, is_updated
    finally:
        work.clear_gradients()


def _accumulate(
    work: Workspace,
    piece: Piece,
    context: Context,
    totals: Totals,
    loss_scale: float,
    at_high_water: Callable[[], None],
) -> None:
    """Only the top segment keeps its activations; those below are computed again in turn."""
    *lower, top = work.segments
    inputs = [piece.inputs]
    with torch.no_grad():
        for segment in lower:
            inputs.append(segment.forward(inputs[-1], context).value.requires_grad_())
    loss = _summed_loss(work.model, top.forward(inputs[-1], context), piece, totals)
    at_high_water()
    # Divided by the weight of the whole batch, the pieces' gradients simply add up.
    (loss * (loss_scale / totals.weight)).backward()
    del loss  # Its graph holds the segment's input, and that input's gradient.
    for segment in reversed(lower):
        gradient = [inputs.pop().grad]
        _Handover.apply(segment.forward(inputs[-1], context).value, gradient).backward()  # type: ignore[no-untyped-call]


class _Handover(torch.autograd.Function):
    """Starts a backward pass from a gradient, which it takes out of a list so that autograd can
    free it. ``backward(gradient)`` would hold it to the end, and import SymPy."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, gradient: list[Tensor]) -> Tensor:
        ctx.gradient = gradient
        return output.new_zeros(())

    @staticmethod
    def backward(ctx: Any, ignored: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient.pop(), None


def _summed_loss(model: ModelState, output: Output, piece: Piece, totals: Totals) -> Tensor:
    loss = model.loss.total(output, piece.targets, piece.weights)
    totals.err += loss.item()
    if model.is_classifier:
        hits = output.value.argmax(dim=1) == piece.targets
        totals.correct += (hits if piece.weights is None else hits * piece.weights).sum().item()
    return loss


def evaluate(
    model: ModelState,
    network: Network,
    data: Examples | Feed,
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
            piece = data.piece(subset(rows, span))
            _summed_loss(model, network.forward(piece.inputs, context), piece, totals)
            del piece
        yield
