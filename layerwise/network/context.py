"""The context through which a forward pass reaches parameters and reports its outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .. import seeds
from ..storage.gradient import AutogradGradient, Gradient, MatrixGradient
from ..storage.product import Matrix, product
from ..storage.store import ALL_ROWS
from .parameters import Parameter
from .shapes import Fixed

Values = dict[str, Tensor]
"""Outputs by name, such as ``hid1:out``."""

Tap = Callable[[str, Tensor], Tensor]
"""Sees each output under its name, and returns it or a replacement."""


def untapped(name: str, value: Tensor) -> Tensor:
    return value


@dataclass(frozen=True)
class Context:
    """What differs from one forward pass to another. Layers themselves never change.

    ``target_shapes`` tells temporary heads what to fit, by the name of the layer that a loss
    reads. Given ``carried``, recurrent layers start from the state in it, and leave theirs there.
    A pass that trains has a ``training_key``, which seeds modules. Without ``keeps_changes``, it
    leaves their buffers as they were.
    """

    tile_elements: int
    tap: Tap = untapped
    gradients: Mapping[Parameter, Gradient] = field(default_factory=dict)
    half: torch.dtype | None = None
    target_shapes: Mapping[str, Fixed] = field(default_factory=dict)
    carried: dict[str, tuple[Tensor, ...]] | None = None
    training_key: seeds.Key | None = None
    keeps_changes: bool = True

    def multiply(self, x: Tensor, param: Parameter, transposed: bool = False) -> Tensor:
        """A matrix with one row for each row, time step or position of ``x``."""
        return product(self.narrowed(x.flatten(end_dim=-2)), self.matrix(param), transposed)

    def narrowed(self, x: Tensor) -> Tensor:
        return x.to(self.half) if self.half else x

    def matrix(self, param: Parameter) -> Matrix:
        gradient = self.gradients.get(param)
        assert isinstance(gradient, MatrixGradient | None)
        return Matrix(param.values, self.tile_elements, gradient)

    def tensor(self, param: Parameter, device: torch.device) -> Tensor:
        gradient = self.gradients.get(param)
        if isinstance(gradient, AutogradGradient):
            return gradient.leaf
        return param.values.read(ALL_ROWS, device)
