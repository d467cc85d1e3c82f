"""Layers, and the context through which a forward pass reaches their parameters."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .. import seeds
from ..storage.gradient import AutogradGradient, Gradient, MatrixGradient
from ..storage.product import Matrix, product
from ..storage.store import ALL_ROWS
from .activations import ACTIVATIONS
from .parameters import Draw, Parameter
from .specs import LayerSpec

Tap = Callable[[str, Tensor], Tensor]
"""Sees each output under its name (``hid1:out``), and returns it or a replacement."""


def untapped(name: str, value: Tensor) -> Tensor:
    return value


@dataclass(frozen=True)
class Context:
    """What differs from one forward pass to another. Layers themselves never change."""

    tile_elements: int
    tap: Tap = untapped
    gradients: Mapping[Parameter, Gradient] = field(default_factory=dict)
    half: torch.dtype | None = None

    def matrix(self, param: Parameter) -> Matrix:
        gradient = self.gradients.get(param)
        assert isinstance(gradient, MatrixGradient | None)
        return Matrix(param.values, self.tile_elements, gradient)

    def tensor(self, param: Parameter, device: torch.device) -> Tensor:
        gradient = self.gradients.get(param)
        if isinstance(gradient, AutogradGradient):
            return gradient.leaf
        return param.values.read(ALL_ROWS, device)


@dataclass(frozen=True)
class Output:
    """A layer's output, and the same before its activation."""

    value: Tensor
    pre: Tensor
    is_softmax_of_pre: bool = False

    def log(self) -> Tensor:
        if self.is_softmax_of_pre:
            return torch.log_softmax(self.pre, dim=-1)
        return self.value.clamp(min=1e-8).log()


class Layer:
    """The base of all layers; by itself, the input."""

    def __init__(self, spec: LayerSpec) -> None:
        self.spec = spec
        self.name = spec.name
        self.size = spec.size
        self.output_shape = (spec.size,)
        self.params: list[Parameter] = []

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} {self.size} {self.spec.activation}>"

    @property
    def output_names(self) -> tuple[str, ...]:
        return (f"{self.name}:out",)

    def forward(self, x: Tensor, context: Context) -> Output:
        return Output(context.tap(f"{self.name}:out", x), x)


class Dense(Layer):
    """``activation(x @ w + b)``."""

    def __init__(
        self, spec: LayerSpec, inputs: int, dtype: torch.dtype, key: seeds.Key, is_output: bool
    ) -> None:
        super().__init__(spec)
        matrix = Draw(
            shape=(spec.size, inputs),
            dtype=dtype,
            key=key,
            mean=spec.mean,
            std=_starting_std(spec, inputs, is_output),
            sparsity=spec.sparsity,
        )
        self.w = Parameter(f"{spec.name}.w", matrix)
        self.b = Parameter(f"{spec.name}.b", Draw(shape=(spec.size,), dtype=dtype))
        self.params = [self.w, self.b]
        self.is_output = is_output

    @property
    def output_names(self) -> tuple[str, ...]:
        return f"{self.name}:pre", f"{self.name}:out"

    def forward(self, x: Tensor, context: Context) -> Output:
        pre = product(x.to(context.half) if context.half else x, context.matrix(self.w))
        if context.half and self.is_output:  # The loss is always taken in full precision.
            pre = pre.to(self.b.values.dtype)
        pre = context.tap(f"{self.name}:pre", pre.add_(context.tensor(self.b, x.device)))
        activated = ACTIVATIONS[self.spec.activation].apply(pre)
        out = context.tap(f"{self.name}:out", activated)
        return Output(out, pre, self.spec.activation == "softmax" and out is activated)


def _starting_std(spec: LayerSpec, inputs: int, is_output: bool) -> float:
    if spec.std is not None:
        return spec.std
    # A random head on a wide layer starts far from the targets, and unlearning it harms the rest.
    if is_output and spec.activation in ("linear", "softmax"):
        return 0.0
    return math.sqrt(ACTIVATIONS[spec.activation].variance_gain / inputs / (1 - spec.sparsity))
