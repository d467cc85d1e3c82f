"""Finds the caller's layers whose gradients can be factored, and overrides their ``forward``."""

import functools
import gc
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...backend.torch_internals import REPLICATE, parameter_table
from . import factored_layers
from .growing import Growth

_WHY_NOT_COMPILED = "layerwise.Optimizer runs this layer itself; leave out fullgraph=True."


def _forwards() -> dict[type, Callable[..., Tensor]]:
    """Return the forward pass for each class. A subclass may use its weight in other ways."""
    found = {nn.Linear: factored_layers.linear, nn.Embedding: factored_layers.embedding}
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return {**found, conv1d: factored_layers.linear} if conv1d else {**found}


def _living(kinds: Collection[type]) -> list[Any]:
    """Return all instances of these classes. A parameter does not know its module."""
    return [x for x in gc.get_referrers(*kinds) if type(x) in kinds and vars(x)]


def _family(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = kind.__subclasses__()
    for child in children:
        yield from _family(child)


class _Override:
    """Replaces a method on one module, for as long as that keeps its class."""

    def __init__(self, owner: nn.Module, name: str, function: Callable[..., Any]) -> None:
        self.owner, self.name, self._function, self._kind = owner, name, function, type(owner)
        vars(owner)[name] = self

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if type(self.owner) is not self._kind and self.name == "forward":
            return type(self.owner).forward(self.owner, *args, **keywords)
        return self._function(*args, *keywords.values())  # The one input has several names.


def undo(overrides: Iterable[_Override]) -> None:
    """Give the layers their own methods back."""
    for override in list(overrides):
        if vars(override.owner).get(override.name) is override:
            del vars(override.owner)[override.name]


def _is_replaceable(layer: nn.Module) -> bool:
    own = vars(layer).get("forward")
    is_restored = getattr(own, "__func__", None) is type(layer).forward
    return own is None or isinstance(own, _Override) or is_restored


def _plain_copy(layer: nn.Module, method: str) -> Any:
    """Return the layer's state or its replica, without overrides: a copy has its own weights."""
    copied = getattr(type(layer), method)(layer)
    attributes = copied if isinstance(copied, dict) else vars(copied)
    for name in [name for name, value in attributes.items() if isinstance(value, _Override)]:
        del attributes[name]
    return copied


class LayerPatcher:
    """Gives weights factored gradients, in ``module``'s layers or, without one, in any.

    Only the layers keep the ``overrides`` alive, so a finalizer can hold them and leak no model.
    """

    def __init__(self, module: nn.Module | None, thin: factored_layers.Thin) -> None:
        self._module, self._thin = module, thin
        self._layers: dict[Tensor, list[nn.Module]] = {}
        self.overrides = weakref.WeakSet[_Override]()

    def take(self, params: Iterable[Tensor], growth: Growth) -> None:
        """Patch the layers whose weights are among ``params``."""
        forwards, new = _forwards(), set(params) - self._layers.keys()
        for layer in _living(forwards) if self._module is None else self._module.modules():
            weight = parameter_table(layer).get("weight")
            if type(layer) in forwards and weight in new and _is_replaceable(layer):
                self._layers.setdefault(weight, []).append(layer)
        for weight in new & self._layers.keys():
            kinds = {type(layer) for layer in self._layers[weight]}
            own = replace(
                growth,
                stays_factored=growth.stays_factored and self.is_matrix(weight),
                is_transposed=kinds.isdisjoint({nn.Linear, nn.Embedding}),
            )
            for layer in self._layers[weight]:
                forward = functools.partial(forwards[type(layer)], layer, weight, own, self._thin)
                forward = torch.compiler.disable(forward, reason=_WHY_NOT_COMPILED)
                self.overrides.add(_Override(layer, "forward", forward))
                for name in "__getstate__", REPLICATE:
                    copying = functools.partial(_plain_copy, layer, name)
                    self.overrides.add(_Override(layer, name, copying))

    def is_matrix(self, weight: Tensor) -> bool:
        """Return whether it is patched, and serves only as the matrix of one kind of layer."""
        kinds = {type(layer) for layer in self._layers.get(weight, ())}
        return len(kinds) == 1 and nn.Embedding not in kinds

    def biases(self) -> dict[Tensor, Tensor]:
        """Return the bias of each matrix, where the two are only used together."""
        layers = self._layers.items()
        pairs = {(weight, getattr(x, "bias", None)) for weight, some in layers for x in some}
        uses = Counter(tensor for pair in pairs for tensor in pair)
        return {w: b for w, b in pairs if isinstance(b, Tensor) and uses[w] == uses[b] == 1}

    def name_of(self, param: Tensor) -> str:
        """Return a parameter's name in the outermost module that has it."""
        roots = _living(set(_family(nn.Module))) if self._module is None else [self._module]
        owners = (x for x in roots if any(each is param for each in x.parameters()))
        names = (name for x in owners for name, each in x.named_parameters() if each is param)
        return max(names, key=len, default=f"a parameter of shape {tuple(param.shape)}")

    def forget(self) -> None:
        self._module, self._layers = None, {}
