"""The update: one pass over tiles, after the whole batch's gradient is known and sound."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from .. import devices, host
from ..errors import MemoryBudgetError
from ..network.parameters import Parameter
from ..options.groups import Clipping, Penalties
from ..storage.gradient import Gradient
from ..storage.store import Store
from ..storage.tiles import ALL_ROWS, elements_per_tile, tiles
from .clipping import ClippedGradients
from .kernels import Update
from .penalties import WeightPenalty
from .state import Group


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
        dtype = next(iter(gradients)).values.dtype
        largest_tile = max(elements_per_tile(p.values.shape, tile_elements) for p in gradients)
        host.keep_freed_memory(2 * largest_tile * dtype.itemsize)
        self._root_of_largest = math.sqrt(torch.finfo(dtype).max)
        self._penalty = WeightPenalty(penalties, list(gradients))
        self.clipped = ClippedGradients(gradients, self._penalty, clipping, tile_elements)

    def penalty(self) -> float:
        return self._penalty.value(self.device, self._tile_elements)

    def prepare(self, learning_rate: float, penalty: float, loss_scale: float) -> bool:
        """False if the update would overflow. ``penalty`` is the current value of ``penalty()``."""
        return self._is_sound(learning_rate, penalty, loss_scale) and self.clipped.measure(
            loss_scale
        )

    def apply(self, updates: Iterable[tuple[Group, Update]]) -> None:
        """Make the prepared update. A lack of memory shows before anything has changed."""
        devices.require_room(self.device, self._working_bytes)
        try:
            self._update_all(updates)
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
        if learning_rate > self._root_of_largest:
            return False
        bounds = [tensor for gradient in self._gradients.values() for tensor in gradient.bounds()]
        norm = sum(torch.stack(torch._foreach_norm(bounds)).tolist()) if bounds else 0.0
        limit = self._root_of_largest / 4 / max(1.0, learning_rate)
        limit = (limit - self._penalty.gradient_bound(penalty)) * loss_scale
        return norm * (1 + norm) <= limit or all(
            float(gradient.largest(param.values.shape, self._tile_elements)) <= limit
            for param, gradient in self._gradients.items()
        )

    def _update_all(self, updates: Iterable[tuple[Group, Update]]) -> None:
        for group, update in updates:
            if len(group.params) > 1:
                self._update_bundle(group, update)
                continue
            for rows in tiles(group.params[0].values.shape, self._tile_elements):
                self._update_tile(group, update, rows)

    def _update_tile(self, group: Group, update: Update, rows: slice) -> None:
        (param,) = group.params
        weights = param.store.read(rows, self.device)
        self._apply(update, weights, self.clipped.tile(param, rows, weights), group.state, rows)
        param.store.write_back(rows, weights)

    def _update_bundle(self, group: Group, update: Update) -> None:
        """Small parameters cost calls, not bytes, so they go through the rule as one tile."""
        stores = [param.store for param in group.params]
        gradient = torch.cat([self.clipped.tile(p, ALL_ROWS).flatten() for p in group.params])
        own = [store.read(ALL_ROWS, self.device) for store in stores]
        parts = [tile.flatten() for tile in own]
        weights = torch.cat(parts)
        self._apply(update, weights, gradient, group.state, ALL_ROWS)
        torch.split_with_sizes_copy(weights, [part.numel() for part in parts], out=parts)
        for store, tile in zip(stores, own, strict=True):
            store.write_back(ALL_ROWS, tile)

    def _apply(
        self, update: Update, weights: Tensor, gradient: Tensor, state: Sequence[Store], rows: slice
    ) -> None:
        slots = [store.read(rows, self.device) for store in state]
        update(weights, gradient, slots)
        for store, tile in zip(state, slots, strict=True):
            store.write_back(rows, tile)
