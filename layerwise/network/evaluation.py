"""Sums a network's losses over micro-batches, without noise and without gradients."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from ..backend import modes
from ..core.errors import DataError
from .context import Context, Hook, ParameterAccess, identity_hook
from .graph import Network
from .micro_batch import MicroBatch
from .objective import Objective
from .passes import Pass
from .stats import MetricSums, Stats

# No net that is learning gives such outputs for most of its rows.
_WILD_OUTPUT = 1e9


def evaluate(
    sums: MetricSums,
    batches: Iterator[MicroBatch],
    network: Network,
    objective: Objective,
    access: ParameterAccess,
    device: torch.device,
    hook: Hook = identity_hook,
) -> Iterator[None]:
    """Add each micro-batch to ``sums``. It yields after each, so that a run can stop there."""
    while True:
        with modes.computing(device, with_gradients=False):
            if (batch := next(batches, None)) is None:
                return
            Pass(objective, batch.to(device), access, stats := Stats(), hook).evaluate(network)
            sums.with_sums(stats.read()).weight += batch.total_weight
            del batch
        yield


def rows_at_fault(
    batch: MicroBatch, network: Network, objective: Objective, access: ParameterAccess
) -> list[int] | None:
    """Return the places in the micro-batch of the rows whose loss or slope is not finite.

    Return ``None`` if the weights are at fault, as they give wild outputs for most of the rows.
    """
    pairs = list(zip(objective.losses, itertools.cycle(batch.targets)))
    context = Context(access, targets={loss.output: y for loss, y in pairs})
    values = network.forward(network.bind_inputs(batch.inputs), context)
    bad: set[int] = set()
    for loss, targets in pairs:
        is_tame = _by_row(values[loss.logits or loss.output].abs() < _WILD_OUTPUT)
        if 2 * int(is_tame.sum()) < len(is_tame):
            return None
        is_fine = _by_row(loss.unreduced(values, targets, network.dtype).isfinite())
        slopes = loss.slopes(values[loss.output], targets) if loss.is_custom else None
        # A loss that couples rows spreads one row's fault over the slopes of all.
        if is_fine.all() and slopes is not None:
            is_fine = _by_row(slopes.isfinite())
        bad.update((~is_fine).nonzero().flatten().tolist())
    return sorted(bad)


def _by_row(flags: Tensor) -> Tensor:
    return flags.reshape(len(flags), -1).all(dim=1)


def require_weight(sums: MetricSums) -> None:
    """Raise if the evaluated rows have no weight in total."""
    if not sums.weight:
        raise DataError("every weight in the data to evaluate is 0, so it has no mean loss.")
