"""The update: one pass over tiles, after the whole batch's gradient is known and sound."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..network.parameters import Parameter
from ..options.groups import StageOptions
from ..storage.gradient import Gradient
from ..storage.store import ALL_ROWS, Store
from ..storage.tiles import tiles
from .clipping import ClippedGradients
from .kernels import Kernel
from .penalties import WeightPenalty

_BUNDLE_ELEMENTS = 2**16


def bundle(params: Sequence[Parameter], tile_elements: int) -> list[list[Parameter]]:
    """Groups that share their state's stores: one large parameter, or small ones up to a tile."""
    limit = min(_BUNDLE_ELEMENTS, tile_elements)
    large = [[param] for param in params if math.prod(param.shape) > limit]
    small: list[list[Parameter]] = []
    room = 0
    for param in params:
        size = math.prod(param.shape)
        if size > limit:
            continue
        if size > room:
            small.append([])
            room = limit
        small[-1].append(param)
        room -= size
    return large + small


class Updater:
    """Holds the rule's state for the parameters in ``gradients``, in stores from ``allocate``."""

    def __init__(
        self,
        gradients: Mapping[Parameter, Gradient],
        options: StageOptions,
        kernel: Kernel,
        tile_elements: int,
        device: torch.device,
        allocate: Callable[[tuple[int, ...]], Store],
    ) -> None:
        self._gradients = gradients
        self._stepping = options.stepping
        self._kernel = kernel
        self._tile_elements = tile_elements
        self._device = device
        self._penalty = WeightPenalty(options.penalties, list(gradients))
        self._clipped = ClippedGradients(gradients, self._penalty, options.clipping, tile_elements)
        self._groups = [
            (params, [allocate(_state_shape(params)) for _ in kernel.formula.state])
            for params in bundle(list(gradients), tile_elements)
        ]

    def state(self) -> dict[str, Store]:
        """By slot and parameter, as in ``velocity/hid1.w``, however parameters are bundled."""
        named = {}
        for params, stores in self._groups:
            for slot, store in zip(self._kernel.formula.state, stores, strict=True):
                start = 0
                for param in params:
                    part = store.part(start, param.values.shape) if len(params) > 1 else store
                    named[f"{slot}/{param.name}"] = part
                    start += math.prod(param.shape)
        return named

    def penalty(self) -> float:
        return self._penalty.value(self._device, self._tile_elements)

    def step(self, learning_rate: float, update: int, penalty: float) -> bool:
        """Make update number ``update``; or change nothing and return False, if it would overflow.

        ``penalty`` is the current value of ``penalty()``.
        """
        if not (self._is_sound(learning_rate, penalty) and self._clipped.measure()):
            return False
        formula = self._kernel.formula
        scalars = self._kernel.prepare(formula.scalars(self._stepping, learning_rate, update))
        for params, stores in self._groups:
            if len(params) > 1:
                self._update_bundle(params, stores, scalars)
                continue
            for rows in tiles(params[0].values.shape, self._tile_elements):
                self._update_tile(params[0], rows, stores, scalars)
        return True

    def _is_sound(self, learning_rate: float, penalty: float) -> bool:
        """Rules square the gradient, so it must stay below the root of the largest float."""
        bound = torch.stack([gradient.bound() for gradient in self._gradients.values()]).max()
        limit = math.sqrt(torch.finfo(bound.dtype).max) / 4 / max(1.0, learning_rate)
        limit -= self._penalty.gradient_bound(penalty)
        return float(bound) <= limit or all(
            float(gradient.largest(param.values.shape, self._tile_elements)) <= limit
            for param, gradient in self._gradients.items()
        )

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
        parts = [param.store.read(ALL_ROWS, self._device).view(-1) for param in params]
        weights = torch.cat(parts)
        gradient = torch.cat([self._clipped.tile(param, ALL_ROWS).reshape(-1) for param in params])
        self._apply(weights, gradient, stores, ALL_ROWS, scalars)
        for param, part in zip(params, weights.split([len(part) for part in parts]), strict=True):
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


def _state_shape(params: Sequence[Parameter]) -> tuple[int, ...]:
    if len(params) == 1:
        return params[0].values.shape
    return (sum(math.prod(param.shape) for param in params),)
