"""Builds temporary heads, which map a hidden layer's output to the shape of a stage's targets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from ..backend import devices
from ..core.errors import ConfigurationError
from ..core.seeds import Key
from ..options.groups import Staging
from .alignment import Axis, alignment
from .building import Stack, conform_modules
from .graph import Network
from .layers.base import Layer
from .modules.runner import GENERATORS, seeded
from .shapes import Shape, describe, elements, width
from .specs import LayerSpec

# A head flattens an image, which keeps the positions of its features. If that would take more
# weights than this, it pools the image instead.
_MAX_FLATTENED_WEIGHTS = 2**24


def add_head_like(
    stack: Stack, whole: Network, top: Layer, like: Layer, name: str, options: Staging, key: Key
) -> None:
    """Add a head on ``top`` with the shape, activation and initialization of the layer ``like``."""
    initial = {each: getattr(like.spec, each) for each in ("mean", "std", "sparsity")}
    spec = LayerSpec(name=name, form="ff", activation=like.spec.activation, **initial)
    add_head(stack, top, spec, like.output_shape, options, key, alignment(whole, top, like))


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


def add_head(
    stack: Stack,
    top: Layer,
    spec: LayerSpec,
    shape: Shape,
    options: Staging,
    key: Key,
    axes: Sequence[Axis] | None = None,
) -> None:
    """Add layers from ``top`` to ``shape``. The last has the name and activation of ``spec``.

    ``axes`` say which steps or positions of ``top`` line up with the targets, if that is known.
    """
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
    if axes and any(axis != Axis() for axis in axes):
        margins = tuple(margin for axis in axes for margin in axis[:2])
        below = add("align", margins=margins, stride=tuple(axis.stride for axis in axes))
    elif axes is None and (None in shape or below.output_shape[:-1] != shape[:-1]):
        below = add("stretch", shape=shape, partner=spec.name)
    stack.add(replace(spec, size=width(shape), inputs=(below.out,)), key, is_output=True)
