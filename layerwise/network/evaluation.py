"""Sums a network's losses over micro-batches, without noise and without gradients."""

from collections.abc import Iterator

import torch

from ..backend import modes
from ..core.errors import DataError
from .context import Hook, ParameterAccess, identity_hook
from .graph import Network
from .micro_batch import MicroBatch
from .objective import Objective
from .passes import Pass
from .stats import MetricSums, Stats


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


def require_weight(sums: MetricSums) -> None:
    """Raise if the evaluated rows have no weight in total."""
    if not sums.weight:
        raise DataError("every weight in the data to evaluate is 0, so it has no mean loss.")
