"""Finds the layers that own an optimizer's parameters, and runs each of them under a mode.

A model enters its ``LinearMode`` around the whole module. ``Optimizer`` never sees the caller's
forward pass, so it overrides each layer's ``forward`` with one that enters the mode.
"""

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.overrides import TorchFunctionMode

from ...backend.matmul import is_emulated
from ...backend.torch_internals import REPLICATE, parameter_table
from ...core.errors import ConfigurationError
from ...network.modules.linear import LinearMode, linear_classes
from .factored_layers import EmbeddingMode, ProductsFor, linear_route
from .growing import Growth

_WHY_NOT_COMPILED = "layerwise.Optimizer runs this layer itself; leave out fullgraph=True."


def _instances_of(classes: Collection[type]) -> list[Any]:
    """Ask the garbage collector for all instances, since a parameter does not know its module."""
    return [x for x in gc.get_referrers(*classes) if type(x) in classes and vars(x)]


def _with_subclasses(base: type) -> Iterator[type]:
    yield base
    children: list[type] = base.__subclasses__()
    for child in children:
        yield from _with_subclasses(child)


def module_with(params: Collection[Tensor]) -> nn.Module:
    """Return the outermost module that has all these parameters. A trainer gives only those."""
    wanted, modules = set(params), _instances_of(set(_with_subclasses(nn.Module)))
    inner = {id(child) for module in modules for child in module.children()}
    roots: list[nn.Module] = [
        x for x in modules if id(x) not in inner and wanted.issubset(x.parameters())
    ]
    if not roots:
        raise ConfigurationError("blocks, memory_budget and device need the model. Give it first.")
    return max(roots, key=lambda root: len(list(root.modules())))


def is_under_ddp(param: Tensor) -> bool:
    """Return whether several processes share this parameter through torch's wrapper."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return False
    wrappers = _instances_of(set(_with_subclasses(nn.parallel.DistributedDataParallel)))
    return distributed.get_world_size() > 1 and any(param in set(x.parameters()) for x in wrappers)


class _Override:
    """A function that is set on one module, where it hides the method of the module's class."""

    def __init__(self, owner: nn.Module, name: str, function: Callable[..., Any]) -> None:
        self.owner, self.name, self._function = owner, name, function
        vars(owner)[name] = self

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._function(*args, **keywords)


def undo(overrides: Iterable[_Override]) -> None:
    """Give the layers their own methods back."""
    for override in list(overrides):
        if vars(override.owner).get(override.name) is override:
            del vars(override.owner)[override.name]


def _can_override_forward(layer: nn.Module) -> bool:
    """Return False if someone else has replaced the layer's ``forward``."""
    own = vars(layer).get("forward")
    is_restored = getattr(own, "__func__", None) is type(layer).forward
    return own is None or isinstance(own, _Override) or is_restored


def _needs_us(weight: Any) -> bool:
    """Return whether a weight is being trained, or torch would multiply by it slowly."""
    is_trained = torch.is_grad_enabled() and weight.requires_grad
    return is_trained or (is_emulated(weight) and type(weight) is nn.Parameter)


def _forward_under(mode: TorchFunctionMode, layer: nn.Module) -> Callable[..., Any]:
    """Return a ``forward`` that runs the layer's own code under ``mode``."""
    original_class = type(layer)

    def forward(*args: Any, **keywords: Any) -> Any:
        if not (type(layer) is original_class and _needs_us(layer.weight)):
            return type(layer).forward(layer, *args, **keywords)
        with mode:
            return original_class.forward(layer, *args, **keywords)

    uncompiled: Callable[..., Any] = torch.compiler.disable(forward, reason=_WHY_NOT_COMPILED)
    return uncompiled


def _copy_without_overrides(layer: nn.Module, method: str) -> Any:
    """Call a method that copies the layer. The copy has other weights, so it gets no overrides."""
    copied = getattr(type(layer), method)(layer)
    attributes = copied if isinstance(copied, dict) else vars(copied)
    for name in [name for name, value in attributes.items() if isinstance(value, _Override)]:
        del attributes[name]
    return copied


class LayerPatcher:
    """Gives factored gradients to the weights of linear layers and embeddings.

    It looks for the layers in ``module``, or in the whole process if that is ``None``. It refers to
    its ``overrides`` weakly, so that a finalizer can hold them without keeping the model alive.
    """

    def __init__(self, module: nn.Module | None, products_for: ProductsFor) -> None:
        self._module, self._products_for = module, products_for
        self._layers: dict[Tensor, list[nn.Module]] = {}
        self._growths: dict[Tensor, Growth] = {}
        self.overrides = weakref.WeakSet[_Override]()

    def patch(self, params: Iterable[Tensor], growth: Growth) -> None:
        """Patch the layers whose weights are among ``params``."""
        is_transposed, new = linear_classes(), set(params) - self._layers.keys()
        classes = {*is_transposed, nn.Embedding}
        for layer in _instances_of(classes) if self._module is None else self._module.modules():
            weight = parameter_table(layer).get("weight")
            if type(layer) in classes and weight in new and _can_override_forward(layer):
                self._layers.setdefault(weight, []).append(layer)
        for weight in new & self._layers.keys():
            own = self._growths[weight] = replace(
                growth,
                stays_factored=growth.stays_factored and self.is_matrix(weight),
                is_transposed=all(is_transposed.get(type(x)) for x in self._layers[weight]),
            )
            for layer in self._layers[weight]:
                if type(layer) is nn.Embedding:
                    self._override(layer, EmbeddingMode(weight, own))
                else:
                    route = linear_route(
                        weight, is_transposed[type(layer)], own, self._products_for
                    )
                    self._override(layer, LinearMode([route]))

    def _override(self, layer: nn.Module, mode: TorchFunctionMode) -> None:
        self.overrides.add(_Override(layer, "forward", _forward_under(mode, layer)))
        for name in "__getstate__", REPLICATE:
            copy = partial(_copy_without_overrides, layer, name)
            self.overrides.add(_Override(layer, name, copy))

    def free_spare_gradients(self, params: Iterable[Tensor]) -> None:
        for weight in self._growths.keys() & params:
            self._growths[weight].free_spare()

    def is_matrix(self, weight: Tensor) -> bool:
        """Return whether the weight belongs only to patched linear layers, all of one class."""
        classes = {type(layer) for layer in self._layers.get(weight, ())}
        return len(classes) == 1 and nn.Embedding not in classes

    def biases(self) -> dict[Tensor, Tensor]:
        """Return the bias of each weight, unless either is also used without the other."""
        layers = self._layers.items()
        pairs = {(weight, getattr(x, "bias", None)) for weight, some in layers for x in some}
        uses = Counter(tensor for pair in pairs for tensor in pair)
        return {w: b for w, b in pairs if isinstance(b, Tensor) and uses[w] == uses[b] == 1}

    def name_of(self, param: Tensor) -> str:
        """Return a parameter's name in the outermost module that has it."""
        if self._module is None:
            roots = _instances_of(set(_with_subclasses(nn.Module)))
        else:
            roots = [self._module]
        owners = (x for x in roots if any(each is param for each in x.parameters()))
        names = (name for x in owners for name, each in x.named_parameters() if each is param)
        return max(names, key=len, default=f"a parameter of shape {tuple(param.shape)}")

    def forget(self) -> None:
        """Drop all references to the module and its layers."""
        self._module, self._layers, self._growths = None, {}, {}
