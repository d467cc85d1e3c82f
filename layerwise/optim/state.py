"""A rule's state. Each large parameter has a store for each slot, and small ones share stores."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..network.parameters import Parameter, bytes_of, elements_of
from ..options.groups import OptimizerOptions
from ..storage.store import Store
from .formula import Formula
from .kernels.base import Kernel
from .whitening import SLOT, SLOT_SHAPE, Biases, Whitening

# No plan uses smaller tiles than this, so a bundle of small parameters always fits in one tile.
BUNDLE_ELEMENTS = 2**14


class Group(NamedTuple):
    """One large parameter or several small ones, with a store for each slot of their state."""

    params: Sequence[Parameter]
    state: Sequence[Store]
    whitening: Whitening | None = None


def bundle(params: Sequence[Parameter], kernel: Kernel) -> list[list[Parameter]]:
    """Split parameters into the groups that are updated together.

    Small parameters are bundled only for the eager kernel, which makes many calls for each group.
    """
    if kernel.is_native or kernel.formula.rule.needs_factors:
        return [[param] for param in params]
    large = [[param] for param in params if param.size > BUNDLE_ELEMENTS]
    small: list[list[Parameter]] = []
    room = 0
    for param in params:
        size = param.size
        if size > BUNDLE_ELEMENTS:
            continue
        if size > room:
            small.append([])
            room = BUNDLE_ELEMENTS
        small[-1].append(param)
        room -= size
    return large + small


def group_shape(params: Sequence[Parameter]) -> tuple[int, ...]:
    if len(params) == 1:
        return params[0].values.shape
    return (elements_of(params),)


def state_bytes(params: Sequence[Parameter], formula: Formula) -> int:
    """Return the size of the ``RuleState`` of these parameters."""
    whitened = [x for x in params if x.is_matrix and formula.rule.needs_factors]
    scalars = sum(math.prod(SLOT_SHAPE) * x.values.dtype.itemsize for x in whitened)
    return bytes_of(params) * len(formula.state) + scalars


class RuleState:
    """The optimizer state that ``kernel`` needs for these parameters.

    ``store_for`` returns a store, given the name of a slot and a shape. Only the whitened rule
    reads ``options`` and ``biases``.
    """

    def __init__(
        self,
        params: Sequence[Parameter],
        kernel: Kernel,
        store_for: Callable[[str, tuple[int, ...]], Store],
        options: OptimizerOptions,
        biases: Biases,
    ) -> None:
        self.kernel, self._slots, self.groups = kernel, kernel.formula.state, []
        for group in bundle(params, kernel):
            stores, whitening = [store_for(slot, group_shape(group)) for slot in self._slots], None
            if kernel.formula.rule.needs_factors and group[0] in biases:
                whitening = Whitening(biases[group[0]], store_for(SLOT, SLOT_SHAPE), options)
            self.groups.append(Group(group, stores, whitening))

    def named(self) -> dict[str, Store]:
        """Return a store for each slot and parameter, by a name such as ``velocity/hid1.w``."""
        named = {}
        for params, stores, whitening in self.groups:
            if whitening:
                named[f"{SLOT}/{params[0].name}"] = whitening.rms
            for slot, store in zip(self._slots, stores, strict=True):
                start = 0
                for param in params:
                    part = store.part(start, param.values.shape) if len(params) > 1 else store
                    named[f"{slot}/{param.name}"] = part
                    start += param.size
        return named
