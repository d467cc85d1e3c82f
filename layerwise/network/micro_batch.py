"""The micro-batch: the rows that go through the network at one time."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backend import devices, transfers


class MicroBatch(NamedTuple):
    """Some rows of a batch, as tensors in the network's units.

    It has an input for each entry of the network, and either one set of targets for all the
    losses or one for each. Targets are real values, or int64 labels.
    """

    inputs: Sequence[Tensor]
    targets: Sequence[Tensor] = ()
    weights: Tensor | None = None
    rows: slice | NDArray[np.int64] | None = None  # Its indices in the data; None if it is empty.
    first_row: int = 0  # Where it starts within its batch, or within the validation.
    total_weight: float = 0.0  # The weight of the whole batch. In a validation, its own weight.
    batch_rows: int = 0  # The size of the whole batch, counted over all processes.
    is_last: bool = False  # Whether it is the last micro-batch of its batch.
    is_replayable: bool = False  # Whether it is a whole batch, and no larger than planned.
    given_targets: NDArray[Any] | None = None  # The first loss's targets in the caller's units.

    def to(self, device: torch.device) -> "MicroBatch":
        if device == devices.HOST:
            return self
        upload = partial(transfers.upload, device=device)
        return self._replace(
            weights=None if self.weights is None else upload(self.weights),
            inputs=list(map(upload, self.inputs)),
            targets=list(map(upload, self.targets)),
        )

    def weights_for(self, hidden: Tensor) -> Tensor | None:
        """Return the weights to use for a hidden output.

        They go by step or position if both the weights and ``hidden`` have such axes, and otherwise
        by row.
        """
        if self.weights is None:
            return None
        targets = self.targets[0]
        axes = self.weights.shape[: targets.ndim - targets.is_floating_point()]
        if hidden.shape[:-1][: len(axes)] != axes:
            return self.row_weights()
        return self.weights.reshape(*axes, -1).sum(dim=-1)

    def row_weights(self) -> Tensor | None:
        """Return each row's total weight, if there are weights."""
        if self.weights is None or self.weights.ndim == 1:
            return self.weights
        return self.weights.flatten(start_dim=1).sum(dim=1)
