"""Convolutions over time or over images, with channels last. Filters are not flipped."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ...core.errors import ConfigurationError
from ..context import Context
from ..parameters import Role
from ..shapes import Shape, describe, shared_axes, width
from .base import BuildContext, Layer, joined


class Convolution(Layer):
    """A convolutional layer. ``w`` is (outputs, inputs, *filter_size), as in ``torch.nn``."""

    is_pointwise = False

    def _set_up(self, build: BuildContext) -> None:
        self._filter = self._per_axis("filter_size", self.spec.filter_size)
        self.stride = self._per_axis("stride", self.spec.stride)
        self.dilation = self._per_axis("dilation", self.spec.dilation)
        sizes = zip(self._filter, self.dilation, strict=True)
        self.spans = tuple((size - 1) * gap + 1 for size, gap in sizes)
        self.borders = self._padding()
        shape = self._given_size(), sum(map(width, build.shapes)), *self._filter
        std = self._starting_std(math.prod(shape[1:]))
        self.w = self._add_weights("w", shape, std, Role.WEIGHTS)
        self.b = self._add("b", shape[:1])

    def _per_axis(self, key: str, sizes: tuple[int, ...]) -> tuple[int, ...]:
        if len(sizes) not in (1, self.needed_axes):
            raise ConfigurationError(
                f"{self.spec.form} needs a {key}: one number, or one for each of its "
                f"{self.needed_axes} axes."
            )
        return sizes * (self.needed_axes // len(sizes))

    def _padding(self) -> list[tuple[int, int]]:
        """Return the number of zeros before and after each axis."""
        mode = self.spec.border_mode
        if mode == "causal" and self.needed_axes > 1:
            raise ConfigurationError("border_mode='causal' is for conv1, whose axis is time.")
        if not isinstance(mode, str):
            return [(zeros, zeros) for zeros in self._per_axis("border_mode", mode)]
        return [
            {
                "valid": (0, 0),
                "same": ((size - 1) // 2, size // 2),
                "half": (size // 2, size // 2),
                "full": (size - 1, size - 1),
                "causal": (size - 1, 0),
            }[mode]
            for size in self.spans
        ]

    def shape_for(self, shapes: Sequence[Shape]) -> Shape:
        axes = shared_axes(shapes)
        if len(axes) != self.needed_axes:
            wanted = "time" if self.needed_axes == 1 else "height, width"
            raise ConfigurationError(
                f"{self.spec.form} reads (rows, {wanted}, channels), but its input is "
                f"{describe(shapes[0])}. Give the first layer that shape, or reshape."
            )
        per_axis = zip(axes, self.spans, self.stride, self.borders, strict=True)
        lengths = [
            length and max(0, (length + sum(border) - size) // stride + 1)
            for length, size, stride, border in per_axis
        ]
        if 0 in lengths:
            raise ConfigurationError(
                f"its filter, {self.spans}, is larger than its input, {describe(shapes[0])}. "
                "Use a smaller filter_size, or border_mode='same'."
            )
        return *lengths, self._given_size()

    def _transform(self, inputs: Sequence[Tensor], context: Context) -> Tensor:
        x = context.narrowed(joined(inputs))
        w, b = (context.narrowed(context.tensor(param, x.device)) for param in (self.w, self.b))
        borders = self.borders if context.carried is None else [(0, 0)]  # A carrier adds those.
        stride, dilation, padding = self.stride, self.dilation, [min(x) for x in borders]
        if any(uneven := [zeros - min(border) for border in borders[::-1] for zeros in border]):
            x = functional.pad(x, [0, 0, *uneven])
        if self.needed_axes == 1:  # Run as conv2d, whose channels-last kernel needs no copy.
            x, w, padding = x[:, None], w[:, :, None], [0, *padding]
            stride, dilation = (1, *stride), (1, *dilation)
        y = torch.conv2d(x.movedim(-1, 1), w, b, stride, padding, dilation)
        y = y.movedim(1, -1).contiguous()
        return y.squeeze(1) if self.needed_axes == 1 else y


class Convolution1(Convolution):
    """A convolution over time."""

    needed_axes = 1


class Convolution2(Convolution):
    """A convolution over height and width."""

    needed_axes = 2
