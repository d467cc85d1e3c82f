"""The sequence of an update, which the models and ``Optimizer`` share.

1. ``Updater.measure`` takes norms on the device, without waiting for them.
2. ``Updater.check`` reads them all at once, checks that the gradient is finite, and works out the
   scalars of each parameter on the host.
3. ``Updater.apply`` makes one pass over the tiles, and changes the weights and their state.

They are three calls so that the first and the last can be recorded and replayed.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from ..backend import device_memory, oom, transfers
from ..backend.torch_internals import foreach_norm
from ..network.parameters import Parameter
from ..network.stats import Stats
from ..options.groups import OptimizerOptions, StageOptions
from ..storage.gradient import Gradient
from ..storage.store import Store
from ..storage.tiles import ALL_ROWS, elements_per_tile, tiles
from ..system import host
from .clipping import Clipper, Values, norm_bytes
from .formula import BY_UNIT, PENALTIES, UNADJUSTED, Adjustment, Formula
from .kernels.base import Kernel, Scalars, Tile, TileSpec
from .kernels.eager import EagerKernel
from .penalties import WEIGHT_PENALTY, WeightPenalty
from .state import Group, bundle, group_shape

_BOUND = "bound"
_JOINED_ELEMENTS = 2**14  # So few are sooner copied together than measured one by one.
# The whitened rule's limit has this margin, because in half precision a factor's bound is only its
# largest element and not its norm.
_WHITENING_MARGIN = 1e-4


class RateGroup(NamedTuple):
    """Parameters whose next update has the same formula, options, learning rate and number.

    ``rate`` includes the schedule, and ``number`` counts the updates from 1.
    """

    formula: Formula
    options: OptimizerOptions
    rate: float
    number: int
    params: Sequence[Parameter]


def update_bytes(
    specs: Mapping[Parameter, TileSpec],
    kernel: Kernel,
    tile_elements: int,
    *,
    fetches_weights: bool,
    fetches_state: bool,
) -> int:
    """Return the most bytes that an ``Updater`` of these parameters allocates at once."""
    itemsize, needs = kernel.dtype.itemsize, []
    for group in bundle(list(specs), kernel):
        tile = elements_per_tile(group_shape(group), tile_elements) * itemsize
        own = [elements_per_tile(p.values.shape, tile_elements) * itemsize for p in group]
        matrices = sum(size for p, size in zip(group, own, strict=True) if p.is_matrix)
        weights = matrices if fetches_weights else 0
        state = tile * len(kernel.formula.state) if fetches_state else 0
        gradient = max(
            kernel.scratch_bytes(specs[p]) + norm_bytes(p, kernel, specs[p], tile_elements)
            for p in group
        )
        working = state + gradient
        if len(group) > 1:  # A bundle first joins its gradients, and then its weights.
            rule = kernel.scratch_bytes(TileSpec(group_shape(group), frozenset()))
            working = max(tile - min(own) + gradient, 2 * tile + state + rule)
        before, during = specs[group[0]].whitening_bytes
        needs.append(max(before, during + weights + working))
    return max(needs)


class Updater:
    """Clips a set of gradients and applies the rule to them, tile by tile.

    ``kernel`` computes the norms. ``working_bytes`` is the most that ``apply`` allocates at once.
    """

    def __init__(
        self,
        gradients: Mapping[Parameter, Gradient],
        options: StageOptions,
        kernel: Kernel,
        device: torch.device,
        tile_elements: int,
        working_bytes: int,
    ) -> None:
        self._gradients = gradients
        self.device, self.steps = device, kernel.formula.steps
        self._tile_elements = tile_elements
        self._working_bytes = working_bytes
        self._needs_factors = kernel.formula.rule.needs_factors
        self._unadjusted = dict.fromkeys(gradients, UNADJUSTED)
        self._lost_memory = (
            f"{device} lost memory in the middle of an update, which cannot be redone. Free some, "
            "and resume from the progress file on a new model."
        )
        largest_tile = max(elements_per_tile(p.values.shape, tile_elements) for p in gradients)
        host.keep_freed_memory(2 * largest_tile * kernel.dtype.itemsize)
        self._root_of_largest = math.sqrt(torch.finfo(kernel.dtype).max)
        self._penalty = WeightPenalty(options.penalties, list(gradients))
        self.clipper = Clipper(
            gradients, self._penalty, options.clipping, kernel, device, tile_elements
        )

    def penalty(self) -> float:
        """Return the current value of the weight penalty."""
        self._penalty.measure(stats := Stats(), self.device, self._tile_elements)
        return stats.read()[WEIGHT_PENALTY]

    def measure(self, stats: Stats, loss_scale: float) -> None:
        """Add the norms that ``check`` needs to ``stats``, and the weight penalty."""
        if self.steps:
            self._penalty.measure(stats, self.device, self._tile_elements)
            self.clipper.measure(stats, loss_scale)
        bounds = [tensor for gradient in self._gradients.values() for tensor in gradient.bounds()]
        if bounds and bounds[0].is_cpu and sum(map(torch.numel, bounds)) <= _JOINED_ELEMENTS:
            stats.add(_BOUND, torch.linalg.vector_norm(torch.cat([x.flatten() for x in bounds])))
            return
        for norm in foreach_norm(bounds) if bounds else ():
            stats.add(_BOUND, norm)

    def check(
        self, stats: Stats, groups: Sequence[RateGroup], loss_scale: float
    ) -> tuple[Values, dict[Parameter, Scalars] | None]:
        """Read ``stats``, and return their values and the scalars that ``apply`` needs.

        The scalars are ``None`` if a gradient is not finite, or if the update would overflow.
        """
        values = stats.read()  # This is the only wait for the device.
        if not self._is_safe(values, max([group.rate for group in groups]), loss_scale):
            return values, None
        adjusted = self.clipper.adjustments(values, loss_scale) if self.steps else self._unadjusted
        if adjusted is None:
            return values, None
        scalars = {}
        for formula, options, rate, number, params in groups:
            shared = formula.scalars(options, rate, number)
            for param in params:
                scalars[param] = adjusted[param] + shared
        return values, scalars

    def apply(
        self, groups: Iterable[tuple[Group, Kernel]], scalars: Mapping[Parameter, Scalars]
    ) -> None:
        """Update the weights and their state. It first checks that there is enough memory."""
        device_memory.require_room(self.device, self._working_bytes)
        try:
            with oom.out_of_memory_as(self._lost_memory):
                self._update_all(groups, scalars)
        finally:
            transfers.copier(self.device).finish()

    def _is_safe(self, values: Values, learning_rate: float, loss_scale: float) -> bool:
        """Return whether the gradient is small enough for a rule to square it without overflow.

        A cheap upper bound usually decides this. Only a huge gradient needs a pass over its tiles.
        """
        if learning_rate > self._root_of_largest:
            return False
        norm, limit = values[_BOUND], self._root_of_largest / 4 / max(1.0, learning_rate)
        if self.steps & PENALTIES:
            limit -= self._penalty.gradient_bound(values[WEIGHT_PENALTY])
        limit *= loss_scale
        if self._needs_factors:  # The whitened rule squares the factors themselves.
            return norm <= self._root_of_largest * _WHITENING_MARGIN
        return norm * (1 + norm) <= limit or all(
            float(gradient.largest(param.values.shape, self._tile_elements)) <= limit
            for param, gradient in self._gradients.items()
        )

    def _update_all(
        self, groups: Iterable[tuple[Group, Kernel]], scalars: Mapping[Parameter, Scalars]
    ) -> None:
        for group, kernel in groups:
            if len(group.params) > 1:
                assert isinstance(kernel, EagerKernel)
                self._update_bundle(group, kernel, scalars)
                continue
            (param,) = group.params
            stores, step = [param.store, *group.state], self._gradients[param]
            if group.whitening:
                unscale = Adjustment.among(scalars[param]).unscale
                whitening = group.whitening._replace(
                    products=kernel.products and kernel.products.exact
                )
                step = whitening.step(param, self._gradients, unscale, self.device)
            for rows in self._tiles(param, stores, kernel.fuses(step.depth)):
                self._update_tile(param, step, stores, rows, kernel, scalars[param])

    def _tiles(self, param: Parameter, stores: list[Store], is_fused: bool) -> tuple[slice, ...]:
        """Return the tiles to update. A fused kernel takes a matrix on the device in one piece."""
        is_resident = all(store.gives_views_on(self.device) for store in stores)
        if is_resident and is_fused and not self._clips_units(param):
            return (ALL_ROWS,)
        return tiles(param.values.shape, self._tile_elements)

    def _clips_units(self, param: Parameter) -> bool:
        return BY_UNIT in self.steps and self.clipper.clips_units(param)

    def _tile(self, param: Parameter, rows: slice, kernel: Kernel, scalars: Scalars) -> Tile:
        tile = Tile(param, self._gradients[param], rows, param.values.read(rows, self.device))
        if not self._clips_units(param):
            return tile
        squares = kernel.row_squares(tile, Adjustment.among(scalars)._replace(scale=1.0))
        return tile._replace(unit_scales=self.clipper.unit_scales(tile, squares))

    def _update_tile(
        self,
        param: Parameter,
        step: Gradient,
        stores: list[Store],
        rows: slice,
        kernel: Kernel,
        scalars: Scalars,
    ) -> None:
        """Apply the rule to ``step``, which is the gradient unless that has been whitened."""
        tile = self._tile(param, rows, kernel, scalars)
        tile = tile if step is tile.gradient else tile._replace(gradient=step)
        slots = [store.read(rows, self.device) for store in stores[1:]]
        kernel.update(tile, slots, scalars)
        for store, changed in zip(stores, [tile.weights, *slots], strict=True):
            assert changed is not None
            store.write_back(rows, changed)

    def _update_bundle(
        self, group: Group, kernel: EagerKernel, scalars: Mapping[Parameter, Scalars]
    ) -> None:
        """Update small parameters as one tile, because their cost is in the number of calls."""
        own, gradients = [], []
        for param in group.params:
            tile = self._tile(param, ALL_ROWS, kernel, scalars[param])
            assert tile.weights is not None
            own.append(tile.weights)
            gradients.append(kernel.adjusted(tile, Adjustment.among(scalars[param])).flatten())
        gradient, parts = torch.cat(gradients), [weights.flatten() for weights in own]
        del gradients, tile
        weights = torch.cat(parts)
        slots = [store.read(ALL_ROWS, self.device) for store in group.state]
        sizes, arrays = [part.numel() for part in parts], [gradient, weights, *slots]
        if len({scalars[param][len(UNADJUSTED) :] for param in group.params}) == 1:
            kernel.apply_rule(gradient, arrays[1:], scalars[group.params[0]])
        else:  # Their layers have different rates.
            pieces = (array.split(sizes) for array in arrays)
            for param, part, *some in zip(group.params, *pieces, strict=True):
                kernel.apply_rule(part, some, scalars[param])
        torch.split_with_sizes_copy(weights, sizes, out=parts)
        stores = [*(param.store for param in group.params), *group.state]
        for store, changed in zip(stores, [*own, *slots], strict=True):
            store.write_back(ALL_ROWS, changed)
