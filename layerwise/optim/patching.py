"""Finds the caller's layers whose gradients can be factored, and overrides their ``forward``."""

import functools
import gc
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..torch_internals import REPLICATE, parameter_table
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
    """Replaces a method on one module. A copy of the module has the plain method again."""

    def __init__(self, owner: nn.Module, name: str, function: Callable[..., Any]) -> None:
        self.owner, self.name, self._function = owner, name, function
        vars(owner)[name] = self

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._function(*args, *keywords.values())  # The one input has several names.

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.owner, self.name)  # Looked up before the copy has any attributes.

    def undo(self) -> None:
        if vars(self.owner).get(self.name) is self:
            del vars(self.owner)[self.name]


def _is_replaceable(layer: nn.Module) -> bool:
    own = vars(layer).get("forward")
    is_copied = getattr(own, "__func__", None) is type(layer).forward
    return own is None or isinstance(own, _Override) or is_copied


def _plain_replica(layer: nn.Module) -> nn.Module:
    """Return ``DataParallel``'s copy of a layer, which must use its own weights."""
    replica: nn.Module = getattr(type(layer), REPLICATE)(layer)
    for name in "forward", REPLICATE:
        vars(replica).pop(name, None)
    return replica


class LayerPatcher:
    """Gives weights factored gradients, in ``module``'s layers or, without one, in any.

    It refers to no optimizer, so that dropping one can undo it.
    """

    def __init__(self, module: nn.Module | None, thin: factored_layers.Thin) -> None:
        self._module, self._thin = module, thin
        self._layers: dict[Tensor, list[nn.Module]] = {}
        self._overrides: list[_Override] = []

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
                self._overrides += [
                    _Override(
                        layer, "forward", torch.compiler.disable(forward, reason=_WHY_NOT_COMPILED)
                    ),
                    _Override(layer, REPLICATE, functools.partial(_plain_replica, layer)),
                ]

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

    def release(self) -> None:
        """Give the layers their own methods back."""
        for override in self._overrides:
            override.undo()
        self._layers, self._overrides = {}, []
