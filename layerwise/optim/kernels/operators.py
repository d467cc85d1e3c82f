"""Runs expressions with torch's operators, in few passes and with few temporaries."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..expression import GRADIENT, UNIT_SCALE, Assignments, Expr

_Operator = Callable[..., Tensor]

_OPERATORS: dict[str, _Operator] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "reciprocal": torch.reciprocal,
    "sqrt": torch.sqrt,
    "sign": torch.sign,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "clamp": torch.clamp,
    "lerp": torch.lerp,
    "hardshrink": torch.hardshrink,
}
_ONE = Expr("constant", value=1)


def _add_scaled(sign: int, x: Tensor, y: Tensor, factor: float, *, out: Tensor | None) -> Tensor:
    return torch.add(x, y, alpha=sign * factor, out=out)


def _add_pair(fused: _Operator, sign: int, *operands: Any, out: Tensor | None) -> Tensor:
    return fused(*operands[:3], value=sign * operands[3], out=out)


class _Call(NamedTuple):
    """One call of a torch operator."""

    operator: _Operator
    operands: tuple[Expr, ...]


class EagerProgram:
    """A list of torch calls that carries out ``assignments`` in place, and returns ``result``.

    It allocates ``temporaries`` tensors of the gradient's size, the result among them.
    """

    def __init__(self, assignments: Assignments, result: Expr = GRADIENT) -> None:
        self._calls: dict[Expr, _Call] = {}
        for node in *reversed(list(assignments.values())), result:  # The state, then the weights.
            self._lower(node)
        self._last_use = {
            operand: turn
            for turn, call in enumerate(self._calls.values())
            for operand in call.operands
        }
        buffers = self._in_place_buffers(assignments)
        self._last_use |= dict.fromkeys([*assignments.values(), result], len(self._calls))
        self.temporaries = self._add_temporary_buffers(buffers)
        leaves = [node for node in (*assignments, *self._last_use) if not node.args]
        self._places = list(dict.fromkeys([*leaves, *buffers.values()]))
        number = {node: self._places.index(buffers.get(node, node)) for node in (*leaves, *buffers)}
        self._steps = [
            (call.operator, [number[operand] for operand in call.operands], number[node])
            for node, call in self._calls.items()
        ]
        pairs = ((number[target], number[node]) for target, node in assignments.items())
        self._copies = [(target, source) for target, source in pairs if target != source]
        self._result = number[result]

    def __call__(
        self,
        gradient: Tensor,
        arrays: Sequence[Tensor | None],
        scalars: Sequence[float],
        unit_scale: Tensor | None = None,
    ) -> Tensor:
        given: dict[str, Sequence[Any]] = {
            GRADIENT.op: [gradient],
            UNIT_SCALE.op: [unit_scale],
            "array": arrays,
            "scalar": scalars,
            "temporary": [None] * self.temporaries,
        }
        values: list[Any] = [
            x.value if x.op == "constant" else given[x.op][int(x.value)] for x in self._places
        ]
        for operator, operands, target in self._steps:
            values[target] = operator(*[values[n] for n in operands], out=values[target])
        for target, source in self._copies:
            values[target].copy_(values[source])
        result: Tensor = values[self._result]
        return result

    def _lower(self, node: Expr) -> None:
        if node.args and node not in self._calls:
            call = self._fused(node) or _Call(_OPERATORS[node.op], node.args)
            for operand in call.operands:
                self._lower(operand)
            self._calls[node] = call

    def _fused(self, node: Expr) -> _Call | None:
        """Return one call for adding a scaled tensor, product or quotient, if the node is that."""
        if node.op not in ("add", "sub"):
            return None
        (x, term), sign = node.args, 1 if node.op == "add" else -1
        factor, term = self._without_scalar(term)
        if term.op in ("mul", "div") and term not in self._calls and not term.args[1].is_scalar:
            (left, right), fused = term.args, torch.addcmul if term.op == "mul" else torch.addcdiv
            if factor is _ONE:
                factor, left = self._without_scalar(left)
            return _Call(partial(_add_pair, fused, sign), (x, left, right, factor))
        return None if factor is _ONE else _Call(partial(_add_scaled, sign), (x, term, factor))

    def _without_scalar(self, node: Expr) -> tuple[Expr, Expr]:
        if node.op == "mul" and node.args[1].is_scalar and node not in self._calls:
            return node.args[1], node.args[0]
        return _ONE, node

    def _in_place_buffers(self, assignments: Assignments) -> dict[Expr, Expr]:
        """Choose the nodes that can be computed in place, in the array that they are assigned to.

        That is possible once the array's old value is no longer needed.
        """
        turns, buffers = {node: turn for turn, node in enumerate(self._calls)}, {}
        for target, last in assignments.items():
            node: Expr | None = last
            while node in turns and node and turns[node] >= self._last_use.get(target, 0):
                buffers[node] = target
                spent = (x for x in self._spent_by(node, turns[node]) if x not in buffers)
                node = next((x for x in spent if x not in assignments.values()), None)
        return buffers

    def _add_temporary_buffers(self, buffers: dict[Expr, Expr]) -> int:
        free: list[Expr] = []
        count = 0
        for turn, node in enumerate(self._calls):
            free += [buffers[x] for x in self._spent_by(node, turn) if buffers[x].op == "temporary"]
            if node not in buffers:
                count += not free
                buffers[node] = free.pop() if free else Expr("temporary", value=count - 1)
        return count

    def _spent_by(self, node: Expr, turn: int) -> list[Expr]:
        operands = dict.fromkeys(self._calls[node].operands)
        return [x for x in operands if x.args and self._last_use[x] == turn]
