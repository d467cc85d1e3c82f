"""Layers without weights, which rearrange or combine their inputs."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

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


class ChannelsLast(Arranging):
    """A layer that moves the channel axis from first to last. Heads use it."""

    def shape_for(self, shapes: Sequence[Shape]) -> Shape:
        channels, *positions = only(shapes)
        return *positions, channels

    def arrange(self, inputs: Sequence[Tensor]) -> Tensor:
        return inputs[0].movedim(1, -1)


class Align(Arranging):
    """A layer that adds the spec's ``margins`` around each axis, and takes every ``stride``.

    Heads use it in place of the convolutions that they skip. A negative margin cuts.
    """

    is_pointwise = False

    def _set_up(self, build: BuildContext) -> None:
        margins, self.stride = self.spec.margins, self.spec.stride
        if not len(margins) == 2 * len(self.stride) == 2 * (len(only(build.shapes)) - 1):
            raise ConfigurationError(
                "it needs two margins and a stride for each axis but the last."
            )
        self.borders = list(zip(margins[::2], margins[1::2], strict=True))

    def shape_for(self, shapes: Sequence[Shape]) -> Shape:
        each = zip(shapes[0][:-1], self.borders, self.stride, strict=True)
        lengths = [x and max(0, -(-(x + sum(border)) // stride)) for x, border, stride in each]
        if 0 in lengths:
            raise ConfigurationError(f"its input, {describe(shapes[0])}, is too short.")
        return *lengths, width(shapes[0])

    def _transform(self, inputs: Sequence[Tensor], context: Context) -> Tensor:
        is_carried = context.carried is not None  # A carrier has dealt with the margins.
        return inputs[0][:, :: self.stride[0]] if is_carried else self.arrange(inputs)

    def arrange(self, inputs: Sequence[Tensor]) -> Tensor:
        x = functional.pad(inputs[0], [0, 0, *(n for border in self.borders[::-1] for n in border)])
        return x[(slice(None), *(slice(None, None, stride) for stride in self.stride))]


class Stretch(Arranging):
    """A layer that picks evenly spaced steps or positions, as many as the spec's ``shape`` has.

    Heads use it where nothing says which of them line up. If the shape leaves lengths open, they
    are those of the targets for the layer ``partner``.
    """

    is_pointwise = False

    def _set_up(self, build: BuildContext) -> None:
        self._given = only(build.shapes)
        if len(self._given) not in (1, len(self.spec.shape)):
            raise ConfigurationError(f"it cannot give {describe(self._given)} that shape.")

    def shape_for(self, shapes: Sequence[Shape]) -> Shape:
        return *self.spec.shape[:-1], width(only(shapes))

    def _transform(self, inputs: Sequence[Tensor], context: Context) -> Tensor:
        partner, x = self.spec.partner, inputs[0]
        return _picked(
            x, x.shape[1:], context.target_shape(partner) if partner else self.spec.shape
        )

    def arrange(self, inputs: Sequence[Tensor]) -> Tensor:
        return _picked(inputs[0], self._given, self.spec.shape)


def _picked(x: Tensor, given: Sequence[Any], wanted: Sequence[Any]) -> Tensor:
    if len(given) == 1:
        x, given = x[(slice(None), *[None] * (len(wanted) - 1))], [1] * len(wanted)
    for axis, (old, new) in enumerate(zip(given[:-1], wanted, strict=False), 1):
        if old != new:
            places = [(2 * step + 1) * old // (2 * new) for step in range(new)]
            index: tuple[Any, ...] = (*[slice(None)] * axis, places)
            x = x[index]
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
