"""Makes layers from specs, working out each one's shape so that a bad stack fails at once."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import nn

from ..core.errors import ConfigurationError, unknown
from ..core.seeds import Key
from .context import owner
from .layers import CLASSES
from .layers.base import BuildContext, Input, Layer
from .layers.module import ModuleLayer
from .shapes import Shape, describe
from .specs import MAX_WIDTH, LayerSpec, naming_layer

MAX_ROW_ELEMENTS = 4 * MAX_WIDTH


class Stack:
    """A list of layers under construction."""

    def __init__(self, layers: Iterable[Layer], dtype: torch.dtype) -> None:
        self.by_name = {layer.name: layer for layer in layers}
        self._dtype = dtype

    @property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(self.by_name.values())

    def add(
        self, spec: LayerSpec, key: Key, is_output: bool = False, module: nn.Module | None = None
    ) -> Layer:
        """Build and return a new top layer. It reads the previous one, unless it names inputs."""
        inputs = spec.inputs or (next(reversed(self.by_name.values())).out,)
        shapes = tuple(map(self._shape, inputs))
        build = BuildContext(inputs, shapes, self._dtype, key, is_output, self.by_name, module)
        kind = CLASSES[spec.form] if module is None else ModuleLayer
        layer = self.by_name[spec.name] = kind(spec, build)
        return layer

    def _shape(self, name: str) -> Shape:
        layer = self.by_name.get(owner(name))
        if layer is None or name not in layer.output_names:
            names = [name for below in self.layers for name in below.output_names]
            raise ConfigurationError(f"it reads an {unknown('output', name, names)}")
        return layer.output_shape


def entry(name: str, shape: Shape, dtype: torch.dtype, spec: LayerSpec | None = None) -> Input:
    """Return a layer through which the output ``name`` enters a network."""
    spec = spec or LayerSpec(name=owner(name), form="input")
    return Input(spec, BuildContext(inputs=(name,), shapes=(shape,), dtype=dtype))


def build_layers(
    specs: Sequence[LayerSpec], dtype: torch.dtype, seed: int, modules: Mapping[str, nn.Module]
) -> tuple[Layer, ...]:
    """Return the layers for ``specs``. An error names the layer that caused it."""
    with naming_layer(0, specs[0].name):
        first = entry(f"{specs[0].name}:out", _input_shape(specs), dtype, specs[0])
        _require_bounded(first)
    stack, readers = Stack([first], dtype), set()
    for index, spec in enumerate(specs[1:], start=1):
        with naming_layer(index, spec.name):
            is_output = index == len(specs) - 1
            layer = stack.add(spec, (seed, "weights", index), is_output, modules.get(spec.name))
            _require_bounded(layer)
            if first.out in layer.inputs:
                readers.add(bool(layer.vocabulary))
                if first.has_added_axis and spec.form not in ("module", "embedding"):
                    raise ConfigurationError(
                        "only a module or an embedding can read an input whose last axis has any "
                        "length. End the input's shape with its features, as in (None, 1)."
                    )
            if len(readers) > 1:
                raise ConfigurationError("the input holds ids, which only embeddings can read.")
    conform_modules(stack.layers)
    return stack.layers


def conform_modules(layers: Iterable[Layer]) -> None:
    """Give the modules among ``layers`` the model's dtype."""
    for layer in layers:
        if isinstance(layer, ModuleLayer):
            layer.conform()


def _input_shape(specs: Sequence[LayerSpec]) -> Shape:
    """Return the input's shape. If only a width was given, add the axes that the layers need."""
    size, axes = specs[0].size, 0
    if specs[0].shape:
        return specs[0].shape if specs[0].shape[-1] else (*specs[0].shape, 1)
    if size is None:
        raise ConfigurationError("the input needs a size or a shape.")
    for spec in specs[1:]:
        if spec.form in ("reshape", "module") or (spec.form == "embedding" and size > 1):
            break
        if axes := CLASSES[spec.form].needed_axes:
            break
    return *[None] * axes, size


def _require_bounded(layer: Layer) -> None:
    if math.prod(size or 1 for size in layer.output_shape) > MAX_ROW_ELEMENTS:
        raise ConfigurationError(
            f"it gives {describe(layer.output_shape)}, but a row may hold at most "
            f"{MAX_ROW_ELEMENTS:,} values."
        )
