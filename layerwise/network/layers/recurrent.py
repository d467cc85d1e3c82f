"""Recurrent layers, which run a cell over time in one direction or both.

All products go through ``storage.product.Matrix``, so the weights can be offloaded and their
gradients stay factored, as in dense layers.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...core.errors import ConfigurationError
from ..context import Context
from ..parameters import Parameter, Rates, Role
from ..shapes import Shape, describe, shared_axes, width
from .base import BuildContext, Layer, Product, joined
from .cells import Kind, Part, State, Weights, cell_for
from .fused import FUSED

MAX_FIXED_STEPS = 2**14


@dataclass(frozen=True)
class Direction:
    """The parameters of one direction in time, and each matrix's bias, by their names in a cell."""

    params: Mapping[str, Parameter]
    biases: Mapping[str, Parameter]
    is_backward: bool


class Recurrent(Layer):
    """A layer of one of the cells in ``cells.py``.

    A bidirectional one gives half its units to each direction, the forward ones first.
    """

    needed_axes = 1
    is_pointwise = False

    def _set_up(self, build: BuildContext) -> None:
        spec = self.spec
        ways = {"": spec.direction == "backward"}
        if spec.form == "bidirectional":
            ways = {"fw_": False, "bw_": True}
        units, odd = divmod(self._given_size(), len(ways))
        if odd:
            raise ConfigurationError("its size must be even, as each direction gets half.")
        if (build.shapes[0][0] or 0) > MAX_FIXED_STEPS and len(build.shapes[0]) == 2:
            raise ConfigurationError(
                f"its input has a fixed length of more than {MAX_FIXED_STEPS:,} steps. Leave the "
                "length open, by giving the first layer only its width."
            )
        if spec.leaves_reversed and not any(ways.values()):
            raise ConfigurationError("leaves_reversed is only for a layer that runs backward.")
        self.cell = cell_for(spec, sum(map(width, build.shapes)), units)
        self.is_activated_last = self.cell.is_activated_last
        self.directions: list[Direction] = []
        for way, is_backward in ways.items():
            params = {part.name: self._add_part(way + part.name, part) for part in self.cell.parts}
            biases = {part.name: params[part.bias] for part in self.cell.parts if part.bias}
            self.directions.append(Direction(params, biases, is_backward))

    def _add_part(self, name: str, part: Part) -> Parameter:
        if part.kind in (Kind.VECTOR, Kind.GAINS):
            return self._add(name, part.shape, mean=float(part.kind is Kind.GAINS))
        if part.kind is Kind.RATES:
            key, is_log = (*self._key, name), self.spec.rate == "log"
            rates = Rates(part.shape, self._dtype, key, is_log=is_log)
            self.params.append(Parameter(f"{self.name}.{name}", rates, Role.FIXED))
            return self.params[-1]
        root = math.sqrt(part.shape[1] * (1 - self.spec.sparsity))
        # At half the variance-preserving scale, the state fades and cannot explode.
        stds = {Kind.FED_BACK: 0.5 / root, Kind.INNER: 1 / root}
        std = stds.get(part.kind, self._starting_std(part.shape[1]))
        is_square = part.kind in (Kind.FED_BACK, Kind.OUTPUT)
        return self._add_weights(name, part.shape, std, Role.MATRIX, is_square)

    def _links(self) -> dict[str, object]:
        return self.cell.settings

    @property
    def products(self) -> list[Product]:
        return [
            Product(param, way.biases.get(name))
            for way in self.directions
            for name, param in way.params.items()
            if param.is_matrix
        ]

    @property
    def looks_ahead(self) -> bool:
        """Whether a step's output depends on later steps."""
        return self.directions[-1].is_backward

    def shape_for(self, shapes: Sequence[Shape]) -> Shape:
        if len(shared_axes(shapes)) != 1:
            raise ConfigurationError(
                f"{self.spec.form} reads (rows, time, features), but its input is "
                f"{describe(shapes[0])}. Put it below the layer that drops time, or reshape."
            )
        return shapes[0][0], self._given_size()

    def _activated_units(self) -> int:
        return self.cell.units

    def _transform(self, inputs: Sequence[Tensor], context: Context) -> Tensor:
        x = joined(inputs)
        return joined([self._run(x, direction, context) for direction in self.directions])

    def _run(self, x: Tensor, direction: Direction, context: Context) -> Tensor:
        weights, carried = _Weights(self, direction, context, x.device), context.carried
        is_plain = carried is None and not (context.access.half or context.differentiates_twice)
        if is_plain and (fused := FUSED.get((type(self.cell), self.spec.activation))):
            xh, hh = (context.access.matrix(direction.params[name]) for name in ("xh", "hh"))
            x = x.to(self._dtype)
            y = fused(x.flip(1) if direction.is_backward else x, xh, hh, weights.vector("b"))
            return y.flip(1) if direction.is_backward and not self.spec.leaves_reversed else y
        y, end = self.scan(x, x.shape[1], direction, weights, (carried or {}).get(self.name))
        if carried is not None:
            carried[self.name] = end
        return y

    def scan(
        self,
        x: Tensor,
        steps: int,
        direction: Direction,
        weights: Weights,
        start: tuple[int, State] | None = None,
    ) -> tuple[Tensor, tuple[int, State]]:
        """Run one direction step by step. Return its ``:pre``, and the ``start`` to go on from."""
        order = range(steps)[:: -1 if direction.is_backward else 1]
        recorded, end = self.cell.scan(x, weights, order, start)
        if direction.is_backward and not self.spec.leaves_reversed:
            recorded.reverse()
        stacked = [torch.stack(part, dim=1) for part in zip(*recorded, strict=True)]
        return self.cell.output(stacked, weights), end

    def _finish(self, pre: Tensor, context: Context) -> Tensor:
        """Apply the activation, unless the cell has done so inside."""
        if not self.is_activated_last:
            return pre
        return self._activate(pre.unflatten(-1, (-1, self.cell.units)), context).flatten(-2)


@dataclass(slots=True)
class _Weights:
    """A direction's ``Weights`` during a pass.

    Products are cast to full precision, because rounding errors would add up over the steps.
    """

    layer: Recurrent
    direction: Direction
    context: Context
    device: torch.device

    def times(self, x: Tensor, matrix: str) -> Tensor:
        y = self.context.multiply(x, self.direction.params[matrix]).to(self.layer._dtype)
        if bias := self.direction.biases.get(matrix):
            y.add_(self.context.tensor(bias, self.device))
        return y if x.ndim == 2 else y.view(*x.shape[:2], -1)

    def vector(self, name: str) -> Tensor:
        return self.context.tensor(self.direction.params[name], self.device)

    def activate(self, x: Tensor) -> Tensor:
        return self.layer._activate(x, self.context)
