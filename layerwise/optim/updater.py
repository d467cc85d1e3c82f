"""The update: one pass over tiles, after the whole batch's gradient is known and sound."""

import math
from collections.abc import Iterable, Mapping

import torch

from .. import devices, host
from ..errors import MemoryBudgetError
from ..network.parameters import Parameter
from ..options.groups import Clipping, Penalties
from ..stats import Stats
from ..storage.gradient import Gradient
from ..storage.tiles import ALL_ROWS, elements_per_tile, tiles
from .clipping import Clipper, Values
from .eager_kernel import EagerKernel
from .formula import Adjustment
from .kernel import Kernel, Scalars, Tile
from .penalties import WEIGHT_PENALTY, WeightPenalty
from .state import Group

_BOUND = "bound"


class Updater:
    """``measure`` and ``apply`` work on the device, and ``judge`` between them on the host.

    ``kernel`` takes the norms. ``working_bytes`` is the most that ``apply`` allocates at once.
    """

    def __init__(
        self,
        gradients: Mapping[Parameter, Gradient],
        clipping: Clipping,
        penalties: Penalties,
        kernel: Kernel,
        device: torch.device,
        tile_elements: int,
        working_bytes: int,
    ) -> None:
        self._gradients = gradients
        self.device, self.steps = device, kernel.formula.steps
        self._tile_elements = tile_elements
        self._working_bytes = working_bytes
        largest_tile = max(elements_per_tile(p.values.shape, tile_elements) for p in gradients)
        host.keep_freed_memory(2 * largest_tile * kernel.dtype.itemsize)
        self._root_of_largest = math.sqrt(torch.finfo(kernel.dtype).max)
        self._penalty = WeightPenalty(penalties, list(gradients))
        self.clipper = Clipper(gradients, self._penalty, clipping, kernel, device, tile_elements)

    def penalty(self) -> float:
        self._penalty.measure(stats := Stats(), self.device, self._tile_elements)
        return stats.read()[WEIGHT_PENALTY]

    def measure(self, stats: Stats, loss_scale: float) -> None:
        """Add all that ``judge`` needs, the weight penalty among it."""
        self._penalty.measure(stats, self.device, self._tile_elements)
        self.clipper.measure(stats, loss_scale)
        bounds = [tensor for gradient in self._gradients.values() for tensor in gradient.bounds()]
        for norm in torch._foreach_norm(bounds) if bounds else ():
            stats.add(_BOUND, norm)

    def judge(
        self, values: Values, learning_rate: float, loss_scale: float
    ) -> dict[Parameter | None, Adjustment] | None:
        """How to adjust each gradient, or ``None`` if the update would overflow."""
        is_sound = self._is_sound(values, learning_rate, loss_scale)
        return self.clipper.adjustments(values, loss_scale) if is_sound else None

    def apply(self, updates: Iterable[tuple[Group, Kernel, Scalars]]) -> None:
        """A lack of memory shows before anything has changed."""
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

    def _is_sound(self, values: Values, learning_rate: float, loss_scale: float) -> bool:
        """Rules square the gradient, so it must stay below the root of the largest float.

        The cheap bound settles that for all but huge gradients, which cost a pass and more reads.
        """
        if learning_rate > self._root_of_largest:
            return False
        norm, limit = values[_BOUND], self._root_of_largest / 4 / max(1.0, learning_rate)
        limit = (limit - self._penalty.gradient_bound(values[WEIGHT_PENALTY])) * loss_scale
        return norm * (1 + norm) <= limit or all(
            float(gradient.largest(param.values.shape, self._tile_elements)) <= limit
            for param, gradient in self._gradients.items()
        )

    def _update_all(self, updates: Iterable[tuple[Group, Kernel, Scalars]]) -> None:
        for group, kernel, scalars in updates:
            if len(group.params) > 1:
                assert isinstance(kernel, EagerKernel)
                self._update_bundle(group, kernel, scalars)
                continue
            for rows in self._tiles(group, kernel):
                self._update_tile(group, kernel, scalars, rows)

    def _tiles(self, group: Group, kernel: Kernel) -> tuple[slice, ...]:
        """A kernel that stores no gradient takes the whole matrix, unless that must be fetched."""
        (param,), stores = group.params, [group.params[0].store, *group.state]
        is_at_hand = all(store.device == self.device for store in stores)
        is_fused = kernel.fuses(self._gradients[param].depth)
        if is_at_hand and is_fused and not self.clipper.clips_units(param):
            return (ALL_ROWS,)
        return tiles(param.values.shape, self._tile_elements)

    def _tile(self, param: Parameter, rows: slice, kernel: Kernel, scalars: Scalars) -> Tile:
        tile = Tile(param, self._gradients[param], rows, param.store.read(rows, self.device))
        if not self.clipper.clips_units(param):
            return tile
        squares = kernel.row_squares(tile, scalars.adjustment(param)._replace(scale=1.0))
        return tile._replace(unit_scales=self.clipper.unit_scales(tile, squares))

    def _update_tile(self, group: Group, kernel: Kernel, scalars: Scalars, rows: slice) -> None:
        (param,) = group.params
        tile = self._tile(param, rows, kernel, scalars)
        slots = [store.read(rows, self.device) for store in group.state]
        kernel.update(tile, slots, scalars)
        for store, changed in zip([param.store, *group.state], [tile.weights, *slots], strict=True):
            assert changed is not None
            store.write_back(rows, changed)

    def _update_bundle(self, group: Group, kernel: EagerKernel, scalars: Scalars) -> None:
        """Small parameters cost calls, not bytes, so they go through the eager rule as one tile."""
        own, gradients = [], []
        for param in group.params:
            tile = self._tile(param, ALL_ROWS, kernel, scalars)
            assert tile.weights is not None
            own.append(tile.weights)
            gradients.append(kernel.adjusted(tile, scalars.adjustment(param)).flatten())
        gradient, parts = torch.cat(gradients), [weights.flatten() for weights in own]
        del gradients, tile
        weights = torch.cat(parts)
        slots = [store.read(ALL_ROWS, self.device) for store in group.state]
        kernel.apply_rule(gradient, [weights, *slots], scalars)
        torch.split_with_sizes_copy(weights, [part.numel() for part in parts], out=parts)
        stores = [*(param.store for param in group.params), *group.state]
        for store, changed in zip(stores, [*own, *slots], strict=True):
            store.write_back(ALL_ROWS, changed)
