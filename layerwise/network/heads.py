"""Builds the networks of stages: the layers so far, under temporary heads or decoders."""

import copy
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from torch import nn

from ..backend import devices
from ..core.errors import ConfigurationError
from ..core.seeds import Key
from ..options.groups import Staging
from .building import Stack, conform_modules
from .context import owner
from .graph import Network
from .layers.arranging import Flat
from .layers.base import Layer
from .layers.dense import Dense, Tied
from .modules.runner import GENERATORS, seeded
from .shapes import Shape, describe, elements, width
from .specs import LayerSpec

DECODED = "input:decoded"  # No name of the caller's has a colon.

# Flattening keeps where things are, which pooling loses; but its head grows with the image.
_MAX_FLATTENED_WEIGHTS = 2**24


def with_heads(
    whole: Network, top: Layer, outputs: Collection[str], options: Staging, key: Key
) -> Network:
    """Return the layers up to ``top``, with a head on it for each of ``outputs`` that they lack."""
    below = whole.layers[: whole.layers.index(top) + 1]
    if not callable(options.head) and (grown := _with_own_decoders(whole, below, outputs)):
        return grown
    if options.head == "output" and (grown := _with_own_output(whole, below, outputs)):
        return grown
    stack = Stack(below, whole.dtype)
    missing = dict.fromkeys(whole.by_output[x] for x in outputs if owner(x) not in stack.by_name)
    for number, like in enumerate(missing):
        add_head_like(stack, top, like, like.name, options, (*key, number) if number else key)
    return replace(whole, layers=stack.layers).subgraph(outputs)


def _with_own_decoders(
    whole: Network, below: tuple[Layer, ...], outputs: Collection[str]
) -> Network | None:
    """If a later layer is tied to the top one, return the net without the layers between them."""
    for index, layer in enumerate(whole.layers):
        if isinstance(layer, Tied) and layer.partner is below[-1]:
            moved = copy.copy(layer)
            moved.inputs = (below[-1].out,)
            grown = replace(whole, layers=(*below, moved, *whole.layers[index + 1 :]))
            grown = grown.subgraph(outputs)
            read = {*outputs, *(name for each in grown.layers for name in each.inputs)}
            has_same_axes = layer.output_shape[:-1] == below[-1].output_shape[:-1]
            owned = {param for each in grown.layers for param in each.params}
            is_whole = read <= grown.by_output.keys() and owned.issuperset(grown.used_params)
            return grown if has_same_axes and is_whole else None
    return None


def _with_own_output(
    whole: Network, below: tuple[Layer, ...], outputs: Collection[str]
) -> Network | None:
    """Return the net without the hidden layers above the top one, if that has the last one's
    shape."""
    top, read = below[-1], {owner(name) for name in outputs}
    last = [x for x in whole.subgraph(outputs).hidden if x.name not in read or x in below][-1]
    if last in below or top.output_shape != last.output_shape:
        return None
    above = [copy.copy(layer) for layer in whole.layers[whole.layers.index(last) + 1 :]]
    for layer in above:
        layer.inputs = tuple(top.out if name == last.out else name for name in layer.inputs)
    grown = replace(whole, layers=(*below, *above)).subgraph(outputs)
    needed = {*outputs, *(name for layer in grown.layers for name in layer.inputs)}
    owned = {param for layer in grown.layers for param in layer.own_params}
    return grown if needed <= grown.by_output.keys() and owned >= {*grown.used_params} else None


def with_decoders(whole: Network, top: Layer, source: str, options: Staging, key: Key) -> Network:
    """Return the layers up to ``top``, with decoders from it back to the output ``source``.

    Decoders are tied where every layer on the way is dense; otherwise one head does the job.
    """
    stack = Stack(whole.layers[: whole.layers.index(top) + 1], whole.dtype)
    activation = "logistic" if options.reconstruction_loss == "bce" else "linear"
    way_back = [] if callable(options.head) else _dense_way_back(whole, top, source)
    for number, layer in enumerate(way_back):
        below = whole.by_output[layer.inputs[0]]
        is_last = layer is way_back[-1]
        spec = LayerSpec(
            name=DECODED if is_last else f"{layer.name}:decoder",
            form="reshape" if isinstance(layer, Flat) else "tied",
            activation=activation if is_last else below.spec.activation,
            partner=layer.name,
            shape=below.output_shape,
        )
        stack.add(spec, (*key, number), is_output=is_last)
    if not way_back:
        spec = LayerSpec(name=DECODED, form="ff", activation=activation)
        _add_head(stack, top, spec, whole.by_output[source].output_shape, options, key)
    outputs = [f"{DECODED}:out", *[f"{DECODED}:pre"] * (activation == "logistic")]
    return replace(whole, layers=stack.layers).subgraph(outputs)


def _dense_way_back(whole: Network, layer: Layer, source: str) -> list[Layer]:
    """Return the layers from ``layer`` down to ``source``, if all are dense or flat; else none."""
    way: list[Layer] = []
    while isinstance(layer, Dense | Flat) and len(layer.inputs) == 1:
        way.append(layer)
        if layer.inputs[0] == source:
            return way
        layer = whole.by_output[layer.inputs[0]]
    return []


def add_head_like(
    stack: Stack, top: Layer, like: Layer, name: str, options: Staging, key: Key
) -> None:
    """Add a head on ``top`` with the shape, activation and initialization of the layer ``like``."""
    initial = {each: getattr(like.spec, each) for each in ("mean", "std", "sparsity")}
    spec = LayerSpec(name=name, form="ff", activation=like.spec.activation, **initial)
    _add_head(stack, top, spec, like.output_shape, options, key)


def with_channels_last(stack: Stack, top: Layer, name: str) -> Layer:
    """Return ``top``, or a new layer on it that moves its channels last if they come first."""
    if not top.has_channels_first:
        return top
    return stack.add(LayerSpec(name=f"{name}:turned", form="channels last", inputs=(top.out,)), ())


def _add_callers_head(
    stack: Stack, top: Layer, spec: LayerSpec, shape: Shape, make: Callable[..., object], key: Key
) -> None:
    with seeded(key, devices.HOST, GENERATORS):  # So that rng decides its starting weights too.
        module = make(top.output_shape, width(shape))
    try:
        if not isinstance(module, nn.Module):
            raise ConfigurationError(f"it must return a torch.nn.Module, not {module!r}.")
        spec = LayerSpec(name=spec.name, form="module", activation=spec.activation)
        layer = stack.add(replace(spec, inputs=(top.out,)), key, is_output=True, module=module)
        if layer.output_shape != shape:
            raise ConfigurationError(
                f"it gives {describe(layer.output_shape)}, but the targets are {describe(shape)}."
            )
    except ConfigurationError as error:
        raise ConfigurationError(f"head, on {top.name}: {error}") from error.__cause__
    conform_modules([layer])


def _add_head(
    stack: Stack, top: Layer, spec: LayerSpec, shape: Shape, options: Staging, key: Key
) -> None:
    """Add layers from ``top`` to ``shape``. The last has the name and activation of ``spec``."""
    if callable(options.head):
        _add_callers_head(stack, top, spec, shape, options.head, key)
        return
    given, below = top.output_shape, top

    def add(form: str, is_output: bool = False, **more: Any) -> Layer:
        helper = LayerSpec(name=f"{spec.name}:{form}", form=form, inputs=(below.out,), **more)
        return stack.add(helper, key, is_output)

    if len(given) > 1 and len(given) != len(shape):
        weights = math.prod(size or math.inf for size in (*given, *shape))
        if weights > _MAX_FLATTENED_WEIGHTS:
            below = with_channels_last(stack, top, spec.name)
        below = add("flat" if weights <= _MAX_FLATTENED_WEIGHTS else "pool")
    if len(below.output_shape) < len(shape) and None not in shape:
        below = add("ff", is_output=True, size=elements(shape))
        stack.add(replace(spec, form="reshape", shape=shape), (*key, "reshape"), is_output=True)
        return
    if None in shape or below.output_shape[:-1] != shape[:-1]:
        below = add("stretch", shape=shape, partner=spec.name)
    stack.add(replace(spec, size=width(shape), inputs=(below.out,)), key, is_output=True)
