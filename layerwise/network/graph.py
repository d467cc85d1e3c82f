"""The network: a graph of layers, and the ways to cut it into parts."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from ..core.errors import ConfigurationError
from ..storage.store import Place
from .building import build_layers, entry
from .context import Context, Values
from .layers.arranging import Arranging
from .layers.base import Input, Layer
from .layers.module import LONGEST_TRIAL, ModuleLayer
from .parameters import Parameter, Role, bytes_of
from .shapes import Fixed, Shape, fixed
from .specs import LayerSpec, naming_layer

Item = TypeVar("Item")

_MAX_DOUBLINGS = 17


@dataclass(frozen=True, eq=False)
class Network:
    """A list of layers in running order, and the outputs that are wanted from them.

    A stage builds its own network from the model's layers, and never edits the model's network.
    ``held`` are the parameters that the network uses but does not train. If it ``recomputes``, its
    modules compute their blocks again in the backward pass.
    """

    layers: tuple[Layer, ...]
    outputs: tuple[str, ...]
    dtype: torch.dtype
    held: frozenset[Parameter] = frozenset()
    recomputes: bool = False
    # These caches keep small predictions fast.
    _pruned: dict[tuple[str, ...], "Network"] = field(default_factory=dict, init=False)
    _last_shapes: dict[Fixed, Mapping[str, Fixed]] = field(default_factory=dict, init=False)

    @classmethod
    def build(
        cls,
        specs: Sequence[LayerSpec],
        dtype: torch.dtype,
        seed: int,
        modules: Mapping[str, torch.nn.Module] | None = None,
    ) -> "Network":
        """Return a network of uninitialized layers. ``modules`` are keyed by layer name."""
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
        """The parameters that it trains."""
        return [param for param in self.active_params if param.is_trained]

    @property
    def active_params(self) -> list[Parameter]:
        """The parameters that it trains, with its modules' other tensors."""
        return [param for param in self.used_params if param not in self.held]

    @property
    def changing_params(self) -> list[Parameter]:
        """The parameters and buffers that training it may change."""
        return [param for param in self.active_params if param.role is not Role.FIXED]

    def origins(self, output: str) -> set[Layer]:
        """Return the layers that compute an output's values, skipping any that only rearrange."""
        found, seen, left = set(), set(), [self.by_output[output]]
        while left:
            seen.add(layer := left.pop())
            if isinstance(layer, Arranging) and layer.spec.activation == "linear":
                left += {self.by_output[name] for name in layer.inputs} - seen
            else:
                found.add(layer)
        return found

    def params_outside(self, other: "Network") -> list[Parameter]:
        """Return the parameters that it uses and ``other`` does not."""
        theirs = set(other.used_params)
        return [param for param in self.used_params if param not in theirs]

    @cached_property
    def used_params(self) -> tuple[Parameter, ...]:
        """All the parameters and buffers that its layers read."""
        return tuple(dict.fromkeys(param for layer in self.layers for param in layer.used_params))

    @cached_property
    def biases(self) -> dict[Parameter, list[Parameter | None]]:
        """The biases that go with each trained matrix.

        The list has the bias that is added to the matrix's product. For a tied matrix, a second
        entry has the bias of the transposed product. An entry is ``None`` unless the bias is
        trained, and the matrix and the bias are only ever used together.
        """
        trained, products = set(self.params), {x for layer in self.layers for x in layer.products}
        uses = Counter((x.matrix, x.is_transposed) for x in products)
        owners = Counter(x.bias for x in products)
        found: dict[Parameter, list[Parameter | None]] = {
            x: [None, None] if uses[x, True] else [None] for x in self.params if x.is_matrix
        }
        for matrix, bias, side in products:
            if matrix in found and bias in trained and uses[matrix, side] == owners[bias] == 1:
                found[matrix][side] = bias
        return found

    @cached_property
    def entries(self) -> tuple[Layer, ...]:
        """The layers through which values enter it."""
        return tuple(layer for layer in self.layers if isinstance(layer, Input))

    @cached_property
    def hidden(self) -> tuple[Layer, ...]:
        """The layers that have parameters, and that another layer reads."""
        read = {name for layer in self.layers for name in layer.inputs}
        return tuple(x for x in self.layers if x.params and not read.isdisjoint(x.output_names))

    @cached_property
    def by_output(self) -> dict[str, Layer]:
        """The layer that gives each output, by the output's name."""
        return {name: layer for layer in self.layers for name in layer.output_names}

    @cached_property
    def vocabulary(self) -> int | None:
        """How many ids the input may hold, if it holds ids."""
        return min((x.vocabulary for x in self.layers if x.vocabulary), default=None)

    def dtype_of(self, entering: Layer) -> torch.dtype:
        """Return the dtype of an entry's values: int64 for ids, or else the network's."""
        is_ids = any(x.vocabulary and entering.out in x.inputs for x in self.layers)
        return torch.int64 if is_ids else self.dtype

    def forward(self, values: Values, context: Context) -> Values:
        """Turn ``values`` into the wanted outputs in place, freeing each after its last use."""
        context = replace(context, recomputes=True) if self.recomputes else context
        for layer, released in zip(self.layers, self.released_after, strict=True):
            layer.forward(values, context)
            for name in released:
                del values[name]
        return values

    def bind_inputs(self, inputs: Sequence[Tensor]) -> Values:
        """Return the ``inputs`` under the names of its entries' outputs."""
        return {layer.out: value for layer, value in zip(self.entries, inputs, strict=True)}

    @cached_property
    def released_after(self) -> list[list[str]]:
        """For each layer, the outputs that are not needed after it."""
        last_use = {}
        for index, layer in enumerate(self.layers):
            last_use.update(dict.fromkeys((*layer.inputs, *layer.output_names), index))
        released: list[list[str]] = [[] for _ in self.layers]
        for name in last_use.keys() - set(self.outputs):
            released[last_use[name]].append(name)
        return released

    def subgraph(self, outputs: Collection[str]) -> "Network":
        """Return a network of only the layers that these outputs depend on."""
        needed, layers = set(outputs), []
        for layer in reversed(self.layers):
            if not needed.isdisjoint(layer.output_names):
                needed.update(layer.inputs)
                layers.append(layer)
        return replace(self, layers=tuple(layers[::-1]), outputs=tuple(dict.fromkeys(outputs)))

    def pruned_for_hook(self, outputs: tuple[str, ...]) -> "Network":
        """Return a cached ``subgraph`` that keeps none of the outputs, as a hook takes them."""
        if outputs not in self._pruned:
            self._pruned[outputs] = replace(self.subgraph(outputs), outputs=())
        return self._pruned[outputs]

    def split(self, count: int) -> tuple["Network", "Network"]:
        """Split after ``count`` layers. The upper part gets an entry for each output it reads."""
        lower = replace(self, layers=self.layers[:count], outputs=self._crossing(count))
        entries = [entry(x, self.by_output[x].output_shape, self.dtype) for x in lower.outputs]
        return lower, replace(self, layers=(*entries, *self.layers[count:]))

    def above(self, index: int) -> "Network":
        """Return the layers that lead from that layer's output alone to the outputs, or raise."""
        upper, name = self.split(index + 1)[1].subgraph(self.outputs), self.layers[index].out
        if [layer.out for layer in upper.entries] != [name]:
            others = " and ".join(layer.out for layer in upper.entries if layer.out != name)
            raise ConfigurationError(
                f"the layers above {name} also read {others}, so they cannot start from it alone."
            )
        return upper

    def segments(self, recompute: bool) -> list["Network"]:
        """Return the groups of layers whose activations are kept at the same time.

        Without recomputation that is the whole network. With it, each group has about √n layers.
        """
        if not recompute:
            return [self]
        first, end = len(self.entries), len(self.layers)
        size = max(1, math.isqrt(end - first))
        starts = [0, *range(first + size, end, size), end]
        return [
            replace(
                self, layers=self.layers[start:stop], outputs=self._crossing(stop), recomputes=True
            )
            for start, stop in itertools.pairwise(starts)
        ]

    def _crossing(self, count: int) -> tuple[str, ...]:
        """Return the outputs of the first ``count`` layers that are still wanted after them."""
        wanted = {*self.outputs, *(name for layer in self.layers[count:] for name in layer.inputs)}
        given = (name for layer in self.layers[:count] for name in layer.output_names)
        return tuple(name for name in given if name in wanted)

    @cached_property
    def input_patterns(self) -> list[Shape]:
        """The shapes that a row may have. Layers that treat each step alone take sequences too."""
        shape = self.layers[0].output_shape
        is_pointwise = all(x.is_pointwise and len(x.output_shape) == 1 for x in self.layers)
        return [shape, (None, *shape)] if is_pointwise else [shape]

    def shapes(self, input_shape: Fixed) -> Mapping[str, Fixed]:
        """Return each output's shape for such an input, or raise if a layer cannot take its own."""
        if known := self._last_shapes.get(input_shape):
            return known
        shapes = {self.layers[0].out: input_shape}
        for index, layer in enumerate(self.layers[1:], start=1):
            with naming_layer(index, layer.name):
                shape = fixed(layer.shape_for([shapes[name] for name in layer.inputs]))
            shapes.update(dict.fromkeys(layer.output_names, shape))
        self._last_shapes.clear()
        self._last_shapes[input_shape] = shapes
        return shapes

    def some_input_shape(self, min_length: int) -> Fixed:
        """Return a valid input shape, with open axes of ``min_length`` or, if need be, longer."""
        pattern, refusals = self.layers[0].output_shape, []
        # Trying a module takes memory, and it has accepted a short input when it was built.
        stride = math.prod(max(layer.spec.stride, default=1) for layer in self.layers)
        longest = (
            max(min_length + 8, 2 * LONGEST_TRIAL * stride) if self.module_layers else math.inf
        )
        for length in (x for x in trial_lengths(min_length) if x <= longest):
            try:
                self.shapes(shape := tuple(size or length for size in pattern))
            except ConfigurationError as refusal:
                refusals.append(str(refusal))
            else:
                return shape
        raise ConfigurationError(
            f"no length of the input from {min_length} up fits all layers. Say which it has, with "
            f"input_shape=. At {min_length}, {refusals[0]}"
        )

    def layer(self, key: str | int) -> Layer:
        """Return the layer with this name or index, or raise ``KeyError``."""
        return _by_name_or_index("layer", {layer.name: layer for layer in self.layers}, key)

    def find(self, layer: str | int, param: str | int) -> Parameter:
        """Return a layer's parameter, each by its name or index, or raise ``KeyError``."""
        found = self.layer(layer)
        params = {p.name.removeprefix(f"{found.name}."): p for p in found.params}
        key = param.removeprefix(f"{found.name}.") if isinstance(param, str) else param
        return _by_name_or_index(f"parameter of {found.name}", params, key)

    def bytes_in(self, place: Place) -> int:
        return bytes_of(param for param in self.used_params if param.place == place)


def trial_lengths(min_length: int) -> list[int]:
    """Return ascending lengths to try: each doubling, and a few after it to suit any stride."""
    doublings = (min_length << power for power in range(_MAX_DOUBLINGS))
    return sorted({length + more for length in doublings for more in range(8)})


def _by_name_or_index(kind: str, items: dict[str, Item], key: str | int) -> Item:
    try:
        return items[key] if isinstance(key, str) else list(items.values())[key]
    except (LookupError, TypeError):
        raise KeyError(f"there is no {kind} {key!r}; there are {list(items)}.") from None
