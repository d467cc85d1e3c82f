"""Layers without weights, which rearrange or combine their inputs."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.errors import ConfigurationError
from ..context import Context
from ..shapes import Shape, describe, elements, fixed, shared_axes, width
from .base import BuildContext, Layer, joined, only


class Arranging(Layer):
    """A layer that needs no context, so that an exported model can run the same code."""

    def arrange(self, inputs: Sequence[Tensor]) -> Tensor:
        """Return its output, before the activation."""
        raise NotImplementedError

    def _transform(self, inputs: Sequence[Tensor], context: Context) -> Tensor:
        return self.arrange(inputs)


class Flat(Arranging):
    """A layer that flattens each row."""

    is_pointwise = False

    def shape_for(self, shapes: Sequence[Shape]) -> Shape:
        return (elements(only(shapes)),)

    def arrange(self, inputs: Sequence[Tensor]) -> Tensor:
        return inputs[0].flatten(start_dim=1)


class Reshape(Arranging):
    """A layer that gives each row the spec's ``shape``."""

    is_pointwise = False

    def shape_for(self, shapes: Sequence[Shape]) -> Shape:
        given, wanted = only(shapes), self.spec.shape
        if not wanted or None in wanted:
            raise ConfigurationError("it needs a shape of whole numbers, as in shape=(28, 28, 1).")
        if elements(given) != elements(wanted):
            raise ConfigurationError(
                f"its input, {describe(given)}, has {elements(given)} values in a row, but the "
                f"shape {wanted} holds {elements(wanted)}."
            )
        return wanted

    def arrange(self, inputs: Sequence[Tensor]) -> Tensor:
        return inputs[0].reshape(-1, *fixed(self.spec.shape))


class Pool(Arranging):
    """A layer that takes the mean over time or space."""

    needed_axes = 1
    is_pointwise = False

    def _set_up(self, build: BuildContext) -> None:
        self._axes = tuple(range(1, len(build.shapes[0])))

    def shape_for(self, shapes: Sequence[Shape]) -> Shape:
        if len(only(shapes)) < 2:
            raise ConfigurationError(f"its input, {describe(shapes[0])}, has no axis to average.")
        return shapes[0][-1:]

    def arrange(self, inputs: Sequence[Tensor]) -> Tensor:
        return inputs[0].mean(dim=self._axes)


class ChannelsLast(Layer):
    """A layer that moves the channel axis from first to last. Temporary heads use it."""

    def shape_for(self, shapes: Sequence[Shape]) -> Shape:
        channels, *positions = only(shapes)
        return *positions, channels

    def _transform(self, inputs: Sequence[Tensor], context: Context) -> Tensor:
        return inputs[0].movedim(1, -1)


class Stretch(Layer):
    """A layer that picks evenly spaced steps or positions, as many as the targets have.

    Temporary heads use it. The spec's ``shape`` is the shape to reach, and its ``partner`` names
    the targets.
    """

    def shape_for(self, shapes: Sequence[Shape]) -> Shape:
        return *self.spec.shape[:-1], width(only(shapes))

    def _transform(self, inputs: Sequence[Tensor], context: Context) -> Tensor:
        x, axes = inputs[0], len(self.output_shape) - 1
        if x.ndim == 2:
            x = x.view(len(x), *[1] * axes, -1)
        for axis, length in enumerate(context.target_shape(self.spec.partner or "")[:axes], 1):
            if length != x.shape[axis]:
                odd = torch.arange(1, 2 * length, 2, device=x.device)
                x = x.index_select(axis, odd * x.shape[axis] // (2 * length))
        return x


class Concat(Arranging):
    """A layer that joins its inputs along their last axis."""

    def shape_for(self, shapes: Sequence[Shape]) -> Shape:
        return *shared_axes(shapes), sum(map(width, shapes))

    def arrange(self, inputs: Sequence[Tensor]) -> Tensor:
        return joined(inputs)


class _Elementwise(Arranging):
    def shape_for(self, shapes: Sequence[Shape]) -> Shape:
        if len(set(shapes)) > 1:
            raise ConfigurationError(
                f"its inputs, {' and '.join(map(describe, shapes))}, must have one shape."
            )
        return shapes[0]


class Product(_Elementwise):
    """A layer that multiplies its inputs, element by element."""

    def arrange(self, inputs: Sequence[Tensor]) -> Tensor:
        return functools.reduce(torch.mul, inputs)


class Add(_Elementwise):
    """A layer that sums its inputs, as a residual connection does."""

    def arrange(self, inputs: Sequence[Tensor]) -> Tensor:
        return functools.reduce(torch.add, inputs)
