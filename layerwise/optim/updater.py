"""The update: one pass over tiles, after the whole batch's gradient is known and sound."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import devices
from ..errors import MemoryBudgetError
from ..network.parameters import Parameter
from ..options.groups import StageOptions
from ..storage.gradient import Gradient
from ..storage.store import ALL_ROWS, Store
from ..storage.tiles import tiles
from .clipping import ClippedGradients
from .kernels import Kernel
from .penalties import WeightPenalty
from .state import RuleState


class Updater:
    """``working_bytes`` is the most that the pass allocates on ``device`` at once.

    If gradients are monitored, ``monitored`` has the latest update's squared norms.
    """

    def __init__(
        self,
        gradients: Mapping[Parameter, Gradient],
        state: RuleState,
        options: StageOptions,
        kernel: Kernel,
        device: torch.device,
        tile_elements: int,
        working_bytes: int,
    ) -> None:
        self._gradients = gradients
        self._state = state
        self._stepping = options.stepping
        self._kernel = kernel
        self._device = device
        self._tile_elements = tile_elements
        self._working_bytes = working_bytes
        self._monitors = options.monitoring.monitor_gradients
        self.monitored: dict[str, float] = {}
        self._penalty = WeightPenalty(options.penalties, list(gradients))
        self._clipped = ClippedGradients(gradients, self._penalty, options.clipping, tile_elements)

    def penalty(self) -> float:
        return self._penalty.value(self._device, self._tile_elements)

    def step(self, learning_rate: float, update: int, penalty: float, loss_scale: float) -> bool:
        """Make update number ``update``; or change nothing and return False, if it would overflow.

        ``penalty`` is the current value of ``penalty()``. Running out of memory changes nothing.
        """
        if not self._is_sound(learning_rate, penalty, loss_scale):
            return False
        if not self._clipped.measure(loss_scale):
            return False
        if self._monitors:
            squares = self._clipped.unclipped_squares()
            self.monitored = {f"grad({param.name})": square for param, square in squares.items()}
        formula = self._kernel.formula
        scalars = self._kernel.prepare(formula.scalars(self._stepping, learning_rate, update))
        devices.require_room(self._device, self._working_bytes)
        try:
            self._update_all(scalars)
        except (RuntimeError, MemoryError) as error:
            if not devices.is_out_of_memory(error):
                raise
            raise MemoryBudgetError(
                f"{self._device} lost memory in the middle of an update, which cannot be redone. "
                "Free some, and resume from the progress file on a new model."
            ) from error
        finally:
            devices.copier(self._device).finish()
        return True

    def _is_sound(self, learning_rate: float, penalty: float, loss_scale: float) -> bool:
        """Rules square the gradient, so it must stay below the root of the largest float."""
        bound = torch.stack([gradient.bound() for gradient in self._gradients.values()]).max()
        limit = math.sqrt(torch.finfo(bound.dtype).max) / 4 / max(1.0, learning_rate)
        limit = (limit - self._penalty.gradient_bound(penalty)) * loss_scale
        return float(bound) <= limit or all(
            float(gradient.largest(param.values.shape, self._tile_elements)) <= limit
            for param, gradient in self._gradients.items()
        )

    def _update_all(self, scalars: Sequence[Any]) -> None:
        for params, stores in self._state.groups:
            if len(params) > 1:
                self._update_bundle(params, stores, scalars)
                continue
            for rows in tiles(params[0].values.shape, self._tile_elements):
                self._update_tile(params[0], rows, stores, scalars)

    def _update_tile(
        self, param: Parameter, rows: slice, stores: Sequence[Store], scalars: Sequence[Any]
    ) -> None:
        weights = param.store.read(rows, self._device)
        gradient = self._clipped.tile(param, rows, weights)
        self._apply(weights.view(-1), gradient.reshape(-1), stores, rows, scalars)
        param.store.write_back(rows, weights)

    def _update_bundle(
        self, params: Sequence[Parameter], stores: Sequence[Store], scalars: Sequence[Any]
    ) -> None:
        """Small parameters cost calls, not bytes, so they go through the rule as one tile."""
        gradient = torch.cat([self._clipped.tile(param, ALL_ROWS).reshape(-1) for param in params])
        weights = torch.cat([param.store.read(ALL_ROWS, self._device).view(-1) for param in params])
        self._apply(weights, gradient, stores, ALL_ROWS, scalars)
        sizes = [math.prod(param.shape) for param in params]
        for param, part in zip(params, weights.split(sizes), strict=True):
            param.store.write(ALL_ROWS, part.view(param.values.shape))

    def _apply(
        self,
        weights: torch.Tensor,
        gradient: torch.Tensor,
        stores: Sequence[Store],
        rows: slice,
        scalars: Sequence[Any],
    ) -> None:
        state = [store.read(rows, self._device) for store in stores]
        self._kernel.run(weights, gradient, [tile.view(-1) for tile in state], scalars)
        for store, tile in zip(stores, state, strict=True):
            store.write_back(rows, tile)
