"""The cells of recurrent layers: their parameters, and one step of each.

A cell reaches its parameters only through ``Weights``, so an exported model runs the same code.
"""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ...core.errors import ConfigurationError
from ..specs import LayerSpec

# What one step passes to the next. The first tensor is recorded for the output, and the last is
# multiplied by the recurrent matrix.
State = tuple[Tensor, ...]


class Kind(Enum):
    """What a parameter of a cell is for, which decides how it is initialized."""

    INPUT = auto()  # A matrix from the input to the output's activation.
    FED_BACK = auto()  # A square matrix for each gate, on the state of the step before.
    INNER = auto()  # Any other matrix.
    OUTPUT = auto()  # A square matrix from the state to the output.
    VECTOR = auto()
    GAINS = auto()  # A vector that starts at 1.
    RATES = auto()  # Drawn once, and never trained.


class Part(NamedTuple):
    """A parameter of a cell. A matrix is (outputs, inputs), and ``bias`` names its bias."""

    name: str
    kind: Kind
    shape: tuple[int, ...]
    bias: str | None = None


class Weights(Protocol):
    """The parameters of one direction, by their names in the cell, and the layer's activation."""

    def times(self, x: Tensor, matrix: str) -> Tensor:
        """Return the product over the last axis of ``x``, plus the matrix's bias if it has one."""

    def vector(self, name: str) -> Tensor: ...

    def activate(self, x: Tensor) -> Tensor: ...


class Cell:
    """The base class of cells, with the plain recurrent one's parameters."""

    gates = 1
    records = 1  # How many parts of the state the output is made from.
    is_activated_last = False  # Whether the layer applies its activation to the cell's output.

    def __init__(self, spec: LayerSpec, inputs: int, units: int) -> None:
        self.spec, self.inputs, self.units = spec, inputs, units
        self.settings: dict[str, object] = {}  # The spec's keys whose defaults depend on the cell.
        self.parts = self._parts()

    def _parts(self) -> list[Part]:
        rows = self.gates * self.units
        return [
            Part("xh", Kind.INPUT, (rows, self.inputs), "b"),
            Part("hh", Kind.FED_BACK, (rows, self.units)),
            Part("b", Kind.VECTOR, (rows,)),
        ]

    def _each(self, names: str, kind: Kind, biases: str = "") -> list[Part]:
        """Return a part with one row for each unit, for each of the ``names``."""
        square = self.units, self.units
        others = {Kind.INPUT: (self.units, self.inputs), Kind.VECTOR: (self.units,)}
        paired = dict(zip(names.split(), biases.split(), strict=False))
        return [Part(x, kind, others.get(kind, square), paired.get(x)) for x in names.split()]

    def given(self, x: Tensor, weights: Weights) -> Sequence[Tensor]:
        """Return what the input adds to each step, for all steps at once."""
        return [weights.times(x, "xh")]

    def step(self, given: Sequence[Tensor], state: State, time: int, weights: Weights) -> State:
        raise NotImplementedError

    def output(self, recorded: Sequence[Tensor], weights: Weights) -> Tensor:
        return recorded[0]

    def scan(
        self, x: Tensor, weights: Weights, order: range, start: tuple[int, State] | None = None
    ) -> tuple[list[State], tuple[int, State]]:
        """Run the steps of ``x`` in ``order``.

        Return the recorded state of each step, and the ``start`` from which a later call goes on.
        """
        given = self.given(x, weights)
        zeros = given[0].new_zeros((given[0].shape[0], self.units))
        (before, state), recorded = start or (0, (zeros, zeros)), []
        by_step = [each.unbind(1) for each in given]
        for time, index in enumerate(order, before):
            state = self.step([each[index] for each in by_step], state, time, weights)
            recorded.append(state[: self.records])
        return recorded, (before + len(order), state)


class RNN(Cell):
    """The cell of ``torch.nn.RNN``."""

    is_activated_last = True

    def step(self, given: Sequence[Tensor], state: State, time: int, weights: Weights) -> State:
        pre = given[0] + weights.times(state[-1], "hh")
        return pre, weights.activate(pre)


class GRU(Cell):
    """The cell of ``torch.nn.GRU``, which resets after the product."""

    gates = 3

    def step(self, given: Sequence[Tensor], state: State, time: int, weights: Weights) -> State:
        gates, new = given[0].split(2 * self.units, 1)
        fed_gates, fed_new = weights.times(state[-1], "hh").split(2 * self.units, 1)
        reset, keep = (gates + fed_gates).sigmoid().chunk(2, 1)
        return (torch.lerp(weights.activate(torch.addcmul(new, reset, fed_new)), state[-1], keep),)


class LSTM(Cell):
    """The cell of ``torch.nn.LSTM``."""

    gates = 4

    def step(self, given: Sequence[Tensor], state: State, time: int, weights: Weights) -> State:
        admit, keep, new, emit = (given[0] + weights.times(state[-1], "hh")).chunk(4, 1)
        admit = self._gate(admit, state[1], "ci", weights)
        keep = self._gate(keep, state[1], "cf", weights)
        cell = torch.addcmul(keep * state[1], admit, weights.activate(new))
        output = self._gate(emit, cell, "co", weights) * weights.activate(cell)
        return output, cell, output

    def _gate(self, pre: Tensor, cell: Tensor, peephole: str, weights: Weights) -> Tensor:
        return pre.sigmoid()


class PeepholeLSTM(LSTM):
    """An LSTM whose gates also see their own unit's cell (Graves 2013)."""

    def _parts(self) -> list[Part]:
        return super()._parts() + self._each("ci cf co", Kind.VECTOR)

    def _gate(self, pre: Tensor, cell: Tensor, peephole: str, weights: Weights) -> Tensor:
        return torch.addcmul(pre, cell, weights.vector(peephole)).sigmoid()


class EarlyResetGRU(Cell):
    """A GRU that resets before the product (Chung et al. 2014)."""

    def _parts(self) -> list[Part]:
        return [
            *self._each("xh xr xz", Kind.INPUT, "bh br bz"),
            *self._each("hh hr hz", Kind.FED_BACK),
            *self._each("bh br bz", Kind.VECTOR),
        ]

    def given(self, x: Tensor, weights: Weights) -> Sequence[Tensor]:
        return [weights.times(x, name) for name in ("xh", "xr", "xz")]

    def step(self, given: Sequence[Tensor], state: State, time: int, weights: Weights) -> State:
        old = state[-1]
        reset = (given[1] + weights.times(old, "hr")).sigmoid()
        new = weights.activate(given[0] + weights.times(reset * old, "hh"))
        return (torch.lerp(old, new, self._rate(given[2], old, weights)),)

    def _rate(self, given: Tensor, old: Tensor, weights: Weights) -> Tensor:
        return (given + weights.times(old, "hz")).sigmoid()


class MUT1(EarlyResetGRU):
    """A GRU whose rate depends on the input alone (Jozefowicz et al. 2015).

    With ``outer_bias``, ``bh`` is added after the inner tanh, as in theanets 0.7.0.
    """

    def _parts(self) -> list[Part]:
        parts = [part for part in super()._parts() if part.name != "hz"]
        if self.spec.outer_bias:
            return [part._replace(bias=None) if part.name == "xh" else part for part in parts]
        return parts

    def given(self, x: Tensor, weights: Weights) -> Sequence[Tensor]:
        new, reset, rate = super().given(x, weights)
        new = new.tanh() + weights.vector("bh") if self.spec.outer_bias else new.tanh()
        return new, reset, rate.sigmoid()

    def _rate(self, given: Tensor, old: Tensor, weights: Weights) -> Tensor:
        return given


class _Leaky(Cell):
    """A cell with a state that each unit renews at its own rate."""

    usual_rate: str

    def _rate_parts(self) -> list[Part]:
        self._rate = self.settings["rate"] = self.spec.rate or self.usual_rate
        if self._rate in ("uniform", "log"):
            return [Part("rate", Kind.RATES, (self.units,))]
        matrix = self._each("xr", Kind.INPUT, "r") if self._rate == "matrix" else []
        return self._each("r", Kind.VECTOR) + matrix

    def _rates(self, x: Tensor, like: Tensor, weights: Weights) -> Tensor:
        if self._rate == "matrix":
            return weights.times(x, "xr").sigmoid()
        rates = weights.vector("r").sigmoid() if self._rate == "vector" else weights.vector("rate")
        return rates.expand_as(like)


class RRNN(_Leaky):
    """A plain cell whose units move only part of the way at each step (Bengio et al. 2012)."""

    usual_rate = "matrix"

    def _parts(self) -> list[Part]:
        return super()._parts() + self._rate_parts()

    def given(self, x: Tensor, weights: Weights) -> Sequence[Tensor]:
        new = weights.times(x, "xh")
        return new, self._rates(x, new, weights)

    def step(self, given: Sequence[Tensor], state: State, time: int, weights: Weights) -> State:
        new = weights.activate(given[0] + weights.times(state[-1], "hh"))
        return (torch.lerp(state[-1], new, given[1]),)


class SCRN(_Leaky):
    """A plain cell beside a slow, linear context (Mikolov et al. 2015)."""

    usual_rate = "vector"
    records = 2

    def _parts(self) -> list[Part]:
        if self.spec.rate == "matrix":
            raise ConfigurationError("the rate of 'scrn' is 'vector', 'uniform' or 'log'.")
        self.is_activated_last = self.spec.activates == "output"
        return [
            *(Part(name, Kind.INNER, (self.units, self.inputs)) for name in ("xs", "xh")),
            *self._each("sh hh", Kind.FED_BACK),
            *self._each("ho so", Kind.OUTPUT, "b"),
            *self._each("b", Kind.VECTOR),
            *self._rate_parts(),
        ]

    def given(self, x: Tensor, weights: Weights) -> Sequence[Tensor]:
        new = weights.times(x, "xs")
        return new, self._rates(x, new, weights), weights.times(x, "xh")

    def step(self, given: Sequence[Tensor], state: State, time: int, weights: Weights) -> State:
        context = torch.lerp(state[0], given[0], given[1])
        pre = given[2] + weights.times(state[1], "hh") + weights.times(context, "sh")
        return context, pre.sigmoid() if self.is_activated_last else weights.activate(pre)

    def output(self, recorded: Sequence[Tensor], weights: Weights) -> Tensor:
        return weights.times(recorded[1], "ho") + weights.times(recorded[0], "so")


class MRNN(Cell):
    """A cell whose input chooses the recurrent matrix, through factors (Sutskever et al. 2011).

    The paper's inputs are one-hot, so each of them opens some factors. Real inputs lie around zero:
    there they shut the state out, and they flip its sign with their own. ``factor_bias`` adds
    ``bf``, which starts at 1 and lets the state through whatever the input is.
    """

    is_activated_last = True

    def _parts(self) -> list[Part]:
        factors = self.settings["factors"] = self.spec.factors or math.ceil(math.sqrt(self.units))
        return [
            *self._each("xh", Kind.INPUT, "b"),
            Part("xf", Kind.INNER, (factors, self.inputs), "bf" if self.spec.factor_bias else None),
            Part("hf", Kind.INNER, (factors, self.units)),
            Part("fh", Kind.FED_BACK, (self.units, factors)),
            *self._each("b", Kind.VECTOR),
            *([Part("bf", Kind.GAINS, (factors,))] if self.spec.factor_bias else []),
        ]

    def given(self, x: Tensor, weights: Weights) -> Sequence[Tensor]:
        return weights.times(x, "xh"), weights.times(x, "xf")

    def step(self, given: Sequence[Tensor], state: State, time: int, weights: Weights) -> State:
        pre = given[0] + weights.times(given[1] * weights.times(state[-1], "hf"), "fh")
        return pre, weights.activate(pre)


class Clockwork(Cell):
    """A plain cell in groups, each of which steps at its own period (Koutník et al. 2014)."""

    is_activated_last = True

    def _parts(self) -> list[Part]:
        if not self.spec.periods:
            raise ConfigurationError("'clockwork' needs periods, as in periods=(1, 2, 4).")
        if self.units % len(self.spec.periods):
            raise ConfigurationError(
                f"its {self.units} units do not make {len(self.spec.periods)} equal groups, one "
                "for each period. Change the size or the periods."
            )
        return super()._parts()

    def step(self, given: Sequence[Tensor], state: State, time: int, weights: Weights) -> State:
        periods = self.spec.periods
        held, old = self._groups(state[0]), self._groups(state[1])
        silent = torch.zeros_like(old[0])
        for due in sorted({period for period in periods if not time % period}):
            # A factored gradient cannot be masked, so we mask each period's input instead.
            heard = [x if period >= due else silent for x, period in zip(old, periods, strict=True)]
            new = self._groups(given[0] + weights.times(torch.cat(heard, 1), "hh"))
            held = [new[n] if period == due else held[n] for n, period in enumerate(periods)]
        pre = torch.cat(held, 1)
        return pre, weights.activate(pre)

    def _groups(self, x: Tensor) -> list[Tensor]:
        groups = x.chunk(count := len(self.spec.periods), 1)
        return [groups[n] for n in range(count)]  # A torch.fx proxy cannot be iterated.


def cell_for(spec: LayerSpec, inputs: int, units: int) -> Cell:
    """Return the cell that a recurrent layer's spec asks for."""
    kinds: dict[str, type[Cell]] = {
        "rnn": RNN,
        "gru": EarlyResetGRU if spec.reset == "before" else GRU,
        "lstm": PeepholeLSTM if spec.peepholes else LSTM,
        "rrnn": RRNN,
        "mrnn": MRNN,
        "mut1": MUT1,
        "scrn": SCRN,
        "clockwork": Clockwork,
    }
    return kinds[spec.worker if spec.form == "bidirectional" else spec.form](spec, inputs, units)
