"""Connects layers into a network."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from .. import seeds
from ..storage.store import Place, nbytes
from .layers import Context, Dense, Layer, Output
from .parameters import Parameter
from .specs import LayerSpec

Item = TypeVar("Item")


@dataclass(frozen=True)
class Network:
    """A stack of layers. Stages make their own from the same layers, and never edit this one."""

    layers: tuple[Layer, ...]

    @classmethod
    def build(cls, specs: Sequence[LayerSpec], dtype: torch.dtype, seed: int) -> "Network":
        layers = [Layer(specs[0])]
        for index, spec in enumerate(specs[1:], start=1):
            is_output = index == len(specs) - 1
            layers.append(Dense(spec, layers[-1].size, dtype, (seed, "weights", index), is_output))
        return cls(tuple(layers))

    @property
    def specs(self) -> tuple[LayerSpec, ...]:
        return tuple(layer.spec for layer in self.layers)

    @property
    def params(self) -> list[Parameter]:
        return [param for layer in self.layers for param in layer.params]

    def with_head(self, depth: int, dtype: torch.dtype, key: seeds.Key) -> "Network":
        """The first ``depth`` hidden layers under a new head, which stands in for the output."""
        below = self.layers[: depth + 1]
        head = Dense(self.layers[-1].spec, below[-1].size, dtype, key, is_output=True)
        return Network((*below, head))

    def forward(self, x: Tensor, context: Context) -> Output:
        for layer in self.layers[:-1]:
            x = layer.forward(x, context).value
        return self.layers[-1].forward(x, context)

    def find(self, layer: str | int, param: str | int) -> Parameter:
        layers = {candidate.name: candidate for candidate in self.layers}
        found = _by_name_or_index("layer", layers, layer)
        params = {p.name.removeprefix(f"{found.name}."): p for p in found.params}
        key = param.removeprefix(f"{found.name}.") if isinstance(param, str) else param
        return _by_name_or_index(f"parameter of {found.name}", params, key)

    def bytes_in(self, place: Place) -> int:
        return sum(nbytes(param.values) for param in self.params if param.place == place)

    def split(self, depth: int) -> tuple["Network", "Network"]:
        """The layers up to ``depth``, and those above with that layer's output as their input."""
        joint = self.layers[depth]
        entry = Layer(LayerSpec(name=joint.name, form="input", size=joint.size))
        return Network(self.layers[: depth + 1]), Network((entry, *self.layers[depth + 1 :]))

    def segments(self, recompute: bool) -> list["Network"]:
        """The runs of layers whose activations are held together: all, or about √n at a time."""
        count = len(self.layers) - 1
        size = max(1, math.isqrt(count)) if recompute else count
        starts = [0, *range(1 + size, 1 + count, size), 1 + count]
        return [Network(self.layers[start:stop]) for start, stop in itertools.pairwise(starts)]


def _by_name_or_index(kind: str, items: dict[str, Item], key: str | int) -> Item:
    try:
        return items[key] if isinstance(key, str) else list(items.values())[key]
    except (LookupError, TypeError):
        raise KeyError(f"there is no {kind} {key!r}; there are {list(items)}.") from None
