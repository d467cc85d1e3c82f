"""Connects layers into a network."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from ..errors import ConfigurationError
from ..storage.store import Place
from .building import build_layers, entry
from .context import Context, Values
from .layers.base import Input, Layer
from .layers.module import ModuleLayer
from .parameters import Parameter, Role, bytes_of
from .shapes import Fixed, Shape, fixed
from .specs import LayerSpec, naming_layer

Item = TypeVar("Item")

_MAX_DOUBLINGS = 17


@dataclass(frozen=True)
class Network:
    """Layers in the order in which they run, and the outputs that are wanted of them.

    Stages make their own from the same layers, and never edit the model's. ``held`` are
    parameters that it uses but does not train.
    """

    layers: tuple[Layer, ...]
    outputs: tuple[str, ...]
    dtype: torch.dtype
    held: frozenset[Parameter] = frozenset()

    @classmethod
    def build(
        cls,
        specs: Sequence[LayerSpec],
        dtype: torch.dtype,
        seed: int,
        modules: Mapping[str, torch.nn.Module] | None = None,
    ) -> "Network":
        layers = build_layers(specs, dtype, seed, modules or {})
        return cls(layers, (layers[-1].out,), dtype)

    @property
    def specs(self) -> tuple[LayerSpec, ...]:
        return tuple(layer.spec for layer in self.layers)

    @property
    def modules(self) -> dict[str, torch.nn.Module]:
        return {layer.name: layer.module for layer in self.module_layers}

    @cached_property
    def module_layers(self) -> tuple[ModuleLayer, ...]:
        return tuple(layer for layer in self.layers if isinstance(layer, ModuleLayer))

    def require_unchanged_modules(self, for_training: bool = False) -> None:
        for layer in self.module_layers:
            layer.require_unchanged(for_training)

    @property
    def params(self) -> list[Parameter]:
        """Those that it trains."""
        return [param for param in self.active_params if param.is_trained]

    @property
    def active_params(self) -> list[Parameter]:
        """Those that it trains, with its modules' other tensors."""
        return [param for param in self.used_params if param not in self.held]

    @property
    def changing_params(self) -> list[Parameter]:
        return [param for param in self.active_params if param.role is not Role.FIXED]

    def params_outside(self, other: "Network") -> list[Parameter]:
        theirs = set(other.used_params)
        return [param for param in self.used_params if param not in theirs]

    @cached_property
    def used_params(self) -> tuple[Parameter, ...]:
        return tuple(dict.fromkeys(param for layer in self.layers for param in layer.used_params))

    @cached_property
    def entries(self) -> tuple[Layer, ...]:
        return tuple(layer for layer in self.layers if isinstance(layer, Input))

    @cached_property
    def hidden(self) -> tuple[Layer, ...]:
        """The layers that have parameters, and that another layer reads."""
        read = {name for layer in self.layers for name in layer.inputs}
        return tuple(x for x in self.layers if x.params and not read.isdisjoint(x.output_names))

    @cached_property
    def by_output(self) -> dict[str, Layer]:
        return {name: layer for layer in self.layers for name in layer.output_names}

    @cached_property
    def vocabulary(self) -> int | None:
        """How many ids the input may hold, if it holds ids."""
        return min((x.vocabulary for x in self.layers if x.vocabulary), default=None)

    def dtype_of(self, entering: Layer) -> torch.dtype:
        is_ids = any(x.vocabulary and entering.out in x.inputs for x in self.layers)
        return torch.int64 if is_ids else self.dtype

    def forward(self, values: Values, context: Context) -> Values:
        """Turn ``values`` into the wanted outputs, letting each go after its last use."""
        for layer, spent in zip(self.layers, self._spent, strict=True):
            layer.forward(values, context)
            for name in spent:
                del values[name]
        return values

    def bind_inputs(self, inputs: Sequence[Tensor]) -> Values:
        return {layer.out: value for layer, value in zip(self.entries, inputs, strict=True)}

    @cached_property
    def _spent(self) -> list[list[str]]:
        last_use = {
            name: index
            for index, layer in enumerate(self.layers)
            for name in (*layer.inputs, *layer.output_names)
        }
        spent: list[list[str]] = [[] for _ in self.layers]
        for name in last_use.keys() - set(self.outputs):
            spent[last_use[name]].append(name)
        return spent

    def subgraph(self, outputs: Collection[str]) -> "Network":
        """Only the layers that these outputs depend on."""
        needed, layers = set(outputs), []
        for layer in reversed(self.layers):
            if not needed.isdisjoint(layer.output_names):
                needed.update(layer.inputs)
                layers.append(layer)
        return replace(self, layers=tuple(layers[::-1]), outputs=tuple(dict.fromkeys(outputs)))

    def pruned_for_hook(self, outputs: tuple[str, ...]) -> "Network":
        """As ``subgraph``, for a tap that takes the outputs: it keeps none of them itself."""
        if outputs not in self._pruned:
            self._pruned[outputs] = replace(self.subgraph(outputs), outputs=())
        return self._pruned[outputs]

    @cached_property
    def _pruned(self) -> dict[tuple[str, ...], "Network"]:
        return {}

    def split(self, count: int) -> tuple["Network", "Network"]:
        """The first ``count`` layers; and the rest, into which the outputs of those enter."""
        lower = replace(self, layers=self.layers[:count], outputs=self._crossing(count))
        entries = [entry(x, self.by_output[x].output_shape, self.dtype) for x in lower.outputs]
        return lower, replace(self, layers=(*entries, *self.layers[count:]))

    def above(self, index: int) -> "Network":
        """The layers that lead from that layer's output, and nothing else, to the outputs."""
        upper, name = self.split(index + 1)[1].subgraph(self.outputs), self.layers[index].out
        if [layer.out for layer in upper.entries] != [name]:
            others = " and ".join(layer.out for layer in upper.entries if layer.out != name)
            raise ConfigurationError(
                f"the layers above {name} also read {others}, so they cannot start from it alone."
            )
        return upper

    def segments(self, recompute: bool) -> list["Network"]:
        """The runs of layers whose activations are held together: all, or about √n at a time."""
        if not recompute:
            return [self]
        first, end = len(self.entries), len(self.layers)
        size = max(1, math.isqrt(end - first))
        starts = [0, *range(first + size, end, size), end]
        return [
            replace(self, layers=self.layers[start:stop], outputs=self._crossing(stop))
            for start, stop in itertools.pairwise(starts)
        ]

    def _crossing(self, count: int) -> tuple[str, ...]:
        """The outputs of the first ``count`` layers that are still wanted after them."""
        wanted = {*self.outputs, *(name for layer in self.layers[count:] for name in layer.inputs)}
        return tuple(
            name for layer in self.layers[:count] for name in layer.output_names if name in wanted
        )

    @cached_property
    def input_patterns(self) -> list[Shape]:
        """What a row may look like. Layers that treat each step alone take sequences too."""
        shape = self.layers[0].output_shape
        is_pointwise = all(
            layer.is_pointwise and len(layer.output_shape) == 1 for layer in self.layers
        )
        return [shape, (None, *shape)] if is_pointwise else [shape]

    def shapes(self, input_shape: Fixed) -> dict[str, Fixed]:
        """Each output's shape for such an input. Raises if a layer cannot take what it gets."""
        shapes = {self.layers[0].out: input_shape}
        for index, layer in enumerate(self.layers[1:], start=1):
            with naming_layer(index, layer.name):
                shape = fixed(layer.shape_for([shapes[name] for name in layer.inputs]))
            shapes.update(dict.fromkeys(layer.output_names, shape))
        return shapes

    def some_input_shape(self, least: int) -> Fixed:
        """With open axes of ``least``, or of a greater length if some layer needs that."""
        pattern, refusals = self.layers[0].output_shape, []
        for length in trial_lengths(least):
            try:
                self.shapes(shape := tuple(size or length for size in pattern))
            except ConfigurationError as refusal:
                refusals.append(str(refusal))
            else:
                return shape
        raise ConfigurationError(
            f"no length of the input fits all layers. At {least}, {refusals[0]}"
        )

    def layer(self, key: str | int) -> Layer:
        return _by_name_or_index("layer", {layer.name: layer for layer in self.layers}, key)

    def find(self, layer: str | int, param: str | int) -> Parameter:
        found = self.layer(layer)
        params = {p.name.removeprefix(f"{found.name}."): p for p in found.params}
        key = param.removeprefix(f"{found.name}.") if isinstance(param, str) else param
        return _by_name_or_index(f"parameter of {found.name}", params, key)

    def bytes_in(self, place: Place) -> int:
        return bytes_of(param for param in self.used_params if param.place == place)


def trial_lengths(least: int) -> list[int]:
    """In increasing order: doublings, and the few after each, since strides may need odd ones."""
    doublings = (least << power for power in range(_MAX_DOUBLINGS))
    return sorted({length + more for length in doublings for more in range(8)})


def _by_name_or_index(kind: str, items: dict[str, Item], key: str | int) -> Item:
    try:
        return items[key] if isinstance(key, str) else list(items.values())[key]
    except (LookupError, TypeError):
        raise KeyError(f"there is no {kind} {key!r}; there are {list(items)}.") from None
