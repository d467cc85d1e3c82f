"""Runs torch's LSTM or GRU cell over a whole sequence as one node of autograd.

The steps write into shared buffers, and the gates' derivatives are computed for all steps at once.
So each matrix gets one pair of gradient factors, instead of one pair for each step. In this file,
tensors are (time, rows, features). A "slope" is a gradient with respect to an output or a cell, and
a "delta" is one with respect to a gate's pre-activation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...backend.native.cpu import MAX_LSTM_UNITS, CpuProducts
from ...storage.product import Matrix
from ...storage.tiles import ALL_ROWS
from .cells import GRU, LSTM, Cell


class Fused(NamedTuple):
    """The two passes of a cell. Both overwrite ``gates``, which start as the input's product.

    ``forward(gates, outputs, hh)`` fills the ``outputs`` after the first, and returns what else it
    keeps. ``backward(gates, outputs, kept, slopes, hh)`` leaves the deltas of ``xh`` in ``gates``,
    and returns those of ``hh``. It may overwrite ``slopes``, the gradient of the outputs.
    """

    forward: Callable[[Tensor, Tensor, Matrix], Tensor]
    backward: Callable[[Tensor, Tensor, Tensor, Tensor, Matrix], Tensor]

    def __call__(self, x: Tensor, xh: Matrix, hh: Matrix, bias: Tensor) -> Tensor:
        """Return the outputs for ``x`` from a zero state. Both are (rows, time, features)."""
        anchor = (hh if xh.gradient is None else xh).anchor(x, bias)
        y: Tensor = _Scan.apply(x, anchor, bias, xh, hh, self)  # type: ignore[no-untyped-call]
        return y


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        anchor: Tensor | None,
        bias: Tensor,
        xh: Matrix,
        hh: Matrix,
        cell: Fused,
    ) -> Tensor:
        (rows, steps, _), inputs = x.shape, _swapped(x).flatten(0, 1)
        gates = xh.multiply(inputs, False, bias).view(steps, rows, -1)
        outputs = x.new_zeros(steps + 1, rows, hh.values.shape[1])
        ctx.save_for_backward(inputs, gates, outputs, cell.forward(gates, outputs, hh))
        ctx.operands = xh, hh, cell
        return _swapped(outputs[1:])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, gates, outputs, kept), (xh, hh, cell) = ctx.saved_tensors, ctx.operands
        torch.autograd.graph.increment_version(gates)  # Makes a second backward pass raise.
        fed_back = cell.backward(gates, outputs, kept, _swapped(slopes), hh).flatten(0, 1)
        deltas, (needs_x, _, needs_bias, *_) = gates.flatten(0, 1), ctx.needs_input_grad
        for matrix, factors in (hh, (fed_back, outputs[:-1].flatten(0, 1))), (xh, (deltas, inputs)):
            if matrix.gradient is not None:
                matrix.gradient.add(*factors)
        by_x = _swapped(xh.multiply(deltas, True).view(*gates.shape[:2], -1)) if needs_x else None
        return by_x, None, deltas.sum(0) if needs_bias else None, None, None, None


def _swapped(x: Tensor) -> Tensor:
    """Return a copy with rows and time exchanged."""
    return x.transpose(0, 1).clone(memory_format=torch.contiguous_format)


def _by_step(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(each.unbind() for each in tensors), strict=True))


def _to_logistic_slope(y: Tensor) -> Tensor:
    """Turn the logistic function's values into its derivatives, in place."""
    return y.addcmul_(y, y, value=-1)


def _times_tanh_slope(x: Tensor, y: Tensor) -> Tensor:
    """Return ``x`` times the derivative of tanh, given tanh's values."""
    slopes: Tensor = torch.ops.aten.tanh_backward(x, y)
    return slopes


def _lstm_forward(gates: Tensor, outputs: Tensor, hh: Matrix) -> Tensor:
    cells = torch.zeros_like(outputs)
    if hh.products and hh.products.suits_lstm(gates):
        _native_lstm_forward(hh.products.exact, gates, outputs, cells, hh)
        return cells
    old_cell, old, both = cells[0], outputs[0], 2 * outputs.shape[2]
    steps = _by_step(gates, gates[:, :, :both], *gates.chunk(4, 2), cells[1:], outputs[1:])
    for time, (pre, pair, admit, keep, new, emit, cell, output) in enumerate(steps):
        if time:
            pre.add_(hh.multiply(old, False))
        pair.sigmoid_()
        new.tanh_()
        emit.sigmoid_()
        torch.mul(keep, old_cell, out=cell).addcmul_(admit, new)
        torch.tanh(cell, out=output).mul_(emit)
        old_cell, old = cell, output
    return cells


def _lstm_backward(
    gates: Tensor, outputs: Tensor, cells: Tensor, slopes: Tensor, hh: Matrix
) -> Tensor:
    if hh.products and hh.products.suits_lstm(gates):
        _native_lstm_backward(hh.products.exact, gates, cells, slopes, hh)
        return gates
    # First, overwrite each gate with the delta that a slope of 1 would give it. That slope is in
    # the output for the output gate, and in the cell for the other three.
    admit, keep, new, emit = gates.chunk(4, 2)
    squashed = cells[1:].tanh()
    into_cells = _times_tanh_slope(emit, squashed)
    _to_logistic_slope(emit).mul_(squashed)
    kept = squashed.copy_(keep)
    _to_logistic_slope(keep).mul_(cells[:-1])
    by_new = _times_tanh_slope(admit, new)
    _to_logistic_slope(admit).mul_(new)
    new.copy_(by_new)
    del by_new

    later: tuple[Tensor, ...] = ()
    of_cell = gates.unflatten(2, (4, -1))[:, :, :3]
    steps = _by_step(gates, of_cell, emit, into_cells, into_cells[:, :, None], kept, slopes)
    for deltas, three, last, cell, for_three, share, slope in reversed(steps):
        if later:
            slope.add_(hh.multiply(later[0], True))
        cell.mul_(slope)
        if later:
            cell.addcmul_(later[1], later[2])
        three.mul_(for_three)
        last.mul_(slope)
        later = deltas, cell, share
    return gates


def _native_lstm_forward(
    native: CpuProducts, gates: Tensor, outputs: Tensor, cells: Tensor, hh: Matrix
) -> None:
    """Run the forward pass in C. It fills the same buffers, so the plan's memory trace holds."""
    if cells.shape[2] <= MAX_LSTM_UNITS:
        native.lstm(hh.values.read(ALL_ROWS, gates.device), gates, cells, outputs)
        return
    for time, pre in enumerate(gates.split(1)):
        if time:
            pre.add_(hh.multiply(outputs[time], False))
        native.lstm(None, pre, cells[time : time + 2], outputs[time : time + 2])


def _native_lstm_backward(
    native: CpuProducts, gates: Tensor, cells: Tensor, slopes: Tensor, hh: Matrix
) -> None:
    by_cell = torch.zeros_like(cells[0])
    if cells.shape[2] <= MAX_LSTM_UNITS:
        native.lstm(hh.values.read(ALL_ROWS, gates.device), gates, cells, slopes, by_cell)
        return
    for time in reversed(range(len(gates))):
        now = slice(time, time + 1)
        native.lstm(None, gates[now], cells[time : time + 2], slopes[now], by_cell)
        if time:
            slopes[time - 1].add_(hh.multiply(gates[time], True))


def _gru_forward(gates: Tensor, outputs: Tensor, hh: Matrix) -> Tensor:
    fed_new, old, both = torch.empty_like(outputs[1:]), outputs[0], 2 * outputs.shape[2]
    steps = _by_step(gates[:, :, :both], *gates.chunk(3, 2), fed_new, outputs[1:])
    for pair, reset, keep, new, fed, output in steps:
        for_pair, for_new = hh.multiply(old, False).split(both, 1)
        pair.add_(for_pair).sigmoid_()
        new.addcmul_(reset, fed.copy_(for_new)).tanh_()
        old = torch.lerp(new, old, keep, out=output)
    return fed_new


def _gru_backward(
    gates: Tensor, outputs: Tensor, fed_new: Tensor, slopes: Tensor, hh: Matrix
) -> Tensor:
    # First, overwrite each gate with the delta that a slope of 1 in the output would give it.
    reset, keep, new = gates.chunk(3, 2)
    kept, by_new = keep.clone(), _times_tanh_slope(1 - keep, new)
    _to_logistic_slope(keep).mul_(outputs[:-1] - new)
    torch.mul(by_new, reset, out=new)
    _to_logistic_slope(reset).mul_(fed_new).mul_(by_new)

    later: tuple[Tensor, ...] = ()
    steps = _by_step(gates, gates.unflatten(2, (3, -1)), kept, slopes, slopes[:, :, None])
    for deltas, three, share, slope, for_three in reversed(steps):
        if later:
            slope.add_(hh.multiply(later[0], True)).addcmul_(later[1], later[2])
        three.mul_(for_three)
        later = deltas, slope, share
    slopes.mul_(by_new)
    del steps, later, share, kept, by_new  # Free these before the copy, where memory peaks.
    fed_back = gates.clone()
    new.copy_(slopes)  # The reset gate does not apply to the input's product.
    return fed_back


FUSED: dict[tuple[type[Cell], str], Fused] = {
    (LSTM, "tanh"): Fused(_lstm_forward, _lstm_backward),
    (GRU, "tanh"): Fused(_gru_forward, _gru_backward),
}
"""The fused passes, by the cell and the activation that they implement."""
