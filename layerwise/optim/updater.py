"""The update: one pass over tiles, after the whole batch's gradient is known and sound."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import devices
from ..errors import MemoryBudgetError
from ..network.parameters import Parameter
from ..options.groups import Clipping, Penalties
from ..storage.gradient import Gradient
from ..storage.store import ALL_ROWS, Store
from ..storage.tiles import tiles
from .clipping import ClippedGradients
from .kernels import Kernel
from .penalties import WeightPenalty


class Step(NamedTuple):
    """One large parameter or several small ones, with their state and the rule for this update."""

    params: Sequence[Parameter]
    state: Sequence[Store]
    kernel: Kernel
    scalars: Sequence[Any]


class Updater:
    """``working_bytes`` is the most that the pass allocates on ``device`` at once."""

    def __init__(
        self,
        gradients: Mapping[Parameter, Gradient],
        clipping: Clipping,
        penalties: Penalties,
        device: torch.device,
        tile_elements: int,
        working_bytes: int,
    ) -> None:
        self._gradients = gradients
        self.device = device
        self._tile_elements = tile_elements
        self._working_bytes = working_bytes
        self._penalty = WeightPenalty(penalties, list(gradients))
        self.clipped = ClippedGradients(gradients, self._penalty, clipping, tile_elements)

    def penalty(self) -> float:
        return self._penalty.value(self.device, self._tile_elements)

    def prepare(self, learning_rate: float, penalty: float, loss_scale: float) -> bool:
        """False if the update would overflow. ``penalty`` is the current value of ``penalty()``."""
        return self._is_sound(learning_rate, penalty, loss_scale) and self.clipped.measure(
            loss_scale
        )

    def apply(self, steps: Sequence[Step]) -> None:
        """Make the prepared update. A lack of memory shows before anything has changed."""
        devices.require_room(self.device, self._working_bytes)
        try:
            self._update_all(steps)
        except (RuntimeError, MemoryError) as error:
            if not devices.is_out_of_memory(error):
                raise
            raise MemoryBudgetError(
                f"{self.device} lost memory in the middle of an update, which cannot be redone. "
                "Free some, and resume from the progress file on a new model."
            ) from error
        finally:
            devices.copier(self.device).finish()

    def _is_sound(self, learning_rate: float, penalty: float, loss_scale: float) -> bool:
        """Rules square the gradient, so it must stay below the root of the largest float."""
        bound = torch.stack([gradient.bound() for gradient in self._gradients.values()]).max()
        limit = math.sqrt(torch.finfo(bound.dtype).max) / 4 / max(1.0, learning_rate)
        limit = (limit - self._penalty.gradient_bound(penalty)) * loss_scale
        return float(bound) <= limit or all(
            float(gradient.largest(param.values.shape, self._tile_elements)) <= limit
            for param, gradient in self._gradients.items()
        )

    def _update_all(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if len(step.params) > 1:
                self._update_bundle(step)
                continue
            for rows in tiles(step.params[0].values.shape, self._tile_elements):
                self._update_tile(step, rows)

    def _update_tile(self, step: Step, rows: slice) -> None:
        (param,) = step.params
        weights = param.store.read(rows, self.device)
        gradient = self.clipped.tile(param, rows, weights)
        self._apply(weights.view(-1), gradient.reshape(-1), step, rows)
        param.store.write_back(rows, weights)

    def _update_bundle(self, step: Step) -> None:
        """Small parameters cost calls, not bytes, so they go through the rule as one tile."""
        params = step.params
        gradient = torch.cat([self.clipped.tile(param, ALL_ROWS).reshape(-1) for param in params])
        weights = torch.cat([param.store.read(ALL_ROWS, self.device).view(-1) for param in params])
        self._apply(weights, gradient, step, ALL_ROWS)
        sizes = [math.prod(param.shape) for param in params]
        for param, part in zip(params, weights.split(sizes), strict=True):
            param.store.write(ALL_ROWS, part.view(param.values.shape))

    def _apply(
        self, weights: torch.Tensor, gradient: torch.Tensor, step: Step, rows: slice
    ) -> None:
        state = [store.read(rows, self.device) for store in step.state]
        step.kernel.run(weights, gradient, [tile.view(-1) for tile in state], step.scalars)
        for store, tile in zip(step.state, state, strict=True):
            store.write_back(rows, tile)
