"""Recurrent layers, with the cells of ``torch.nn.RNN``, ``GRU`` and ``LSTM`` and one bias.

Both matrices go through ``product``, so they have the savings of dense layers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...errors import ConfigurationError
from ..context import Context
from ..parameters import Parameter, Role
from ..shapes import Shape, describe, shared_axes, width
from .base import BuildContext, Layer, Product, joined

MAX_FIXED_STEPS = 2**14

State = tuple[Tensor, ...]  # What a step hands on. The first is recorded, and the last fed back.
Activate = Callable[[Tensor], Tensor]


def _rnn(given: Tensor, fed_back: Tensor, state: State, activate: Activate) -> State:
    pre = given + fed_back
    return pre, activate(pre)


def _gru(given: Tensor, fed_back: Tensor, state: State, activate: Activate) -> State:
    size = state[0].shape[1]
    (gates, new), (fed_gates, fed_new) = given.split(2 * size, 1), fed_back.split(2 * size, 1)
    reset, keep = (gates + fed_gates).sigmoid().chunk(2, 1)
    return (torch.lerp(activate(torch.addcmul(new, reset, fed_new)), state[0], keep),)


def _lstm(given: Tensor, fed_back: Tensor, state: State, activate: Activate) -> State:
    admit, keep, new, emit = (given + fed_back).chunk(4, 1)
    cell = torch.addcmul(keep.sigmoid() * state[1], admit.sigmoid(), activate(new))
    output = emit.sigmoid() * activate(cell)
    return output, cell, output


_CELLS = {"rnn": (_rnn, 1), "gru": (_gru, 3), "lstm": (_lstm, 4)}


@dataclass(frozen=True)
class Direction:
    """The parameters of one direction in time: input matrix, recurrent matrix and bias."""

    xh: Parameter
    hh: Parameter
    b: Parameter
    is_backward: bool


class Recurrent(Layer):
    """An RNN, GRU or LSTM layer.

    A bidirectional one gives half its units to each direction, the forward ones first.
    """

    needed_axes = 1
    is_pointwise = False

    def _set_up(self, build: BuildContext) -> None:
        spec, inputs = self.spec, sum(map(width, build.shapes))
        ways = {"": spec.direction == "backward"}
        if spec.form == "bidirectional":
            ways = {"fw_": False, "bw_": True}
        self.cell = spec.worker if spec.form == "bidirectional" else spec.form
        self.step, gates = _CELLS[self.cell]
        self._units, odd = divmod(self._given_size(), len(ways))
        if odd:
            raise ConfigurationError("its size must be even, as each direction gets half.")
        if (build.shapes[0][0] or 0) > MAX_FIXED_STEPS and len(build.shapes[0]) == 2:
            raise ConfigurationError(
                f"its input has a fixed length of more than {MAX_FIXED_STEPS:,} steps. Leave the "
                "length open, by giving the first layer only its width."
            )
        rows, input_std = gates * self._units, self._starting_std(inputs)
        # At half the variance-preserving scale, the state fades and cannot explode.
        fed_back_std = 0.5 / math.sqrt(self._units * (1 - spec.sparsity))
        self.directions: list[Direction] = []
        for way, is_backward in ways.items():
            xh = self._add_weights(f"{way}xh", (rows, inputs), input_std, Role.MATRIX)
            hh = self._add_weights(f"{way}hh", (rows, self._units), fed_back_std, Role.MATRIX)
            self.directions.append(Direction(xh, hh, self._add(f"{way}b", (rows,)), is_backward))

    @property
    def products(self) -> list[Product]:
        return [
            x for way in self.directions for x in (Product(way.xh, way.b), Product(way.hh, None))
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
        return self._units

    def _transform(self, inputs: Sequence[Tensor], context: Context) -> Tensor:
        x = joined(inputs)
        return joined([self._scan(x, direction, context) for direction in self.directions])

    def _scan(self, x: Tensor, direction: Direction, context: Context) -> Tensor:
        """Run one direction over time, in full precision, as the state's errors would add up."""
        given = context.multiply(x, direction.xh).to(self._dtype)
        steps = given.add_(context.tensor(direction.b, x.device)).view(*x.shape[:2], -1).unbind(1)
        start = (given.new_zeros(len(x), self._units),) * 2
        state: State = (context.carried or {}).get(self.name, start)
        activate, recorded = partial(self._activate, context=context), []
        for step in reversed(steps) if direction.is_backward else steps:
            fed_back = context.multiply(state[-1], direction.hh).to(self._dtype)
            state = self.step(step, fed_back, state, activate)
            recorded.append(state[0])
        if context.carried is not None:
            context.carried[self.name] = state
        return torch.stack(recorded[::-1] if direction.is_backward else recorded, dim=1)

    def _finish(self, pre: Tensor, context: Context) -> Tensor:
        """Apply the activation, unless a gated cell has done so inside."""
        if self.step is not _rnn:
            return pre
        return self._activate(pre.unflatten(-1, (-1, self._units)), context).flatten(-2)
