"""The forward and backward passes over one piece of a batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .. import seeds
from ..errors import ConfigurationError
from .context import Context, Tap, Values
from .graph import Network
from .layers.base import owner
from .losses import Loss
from .noise import signs
from .objective import Objective, Piece, Totals, weighted_sum

Pairs = list[tuple[Loss, Tensor]]


@dataclass(frozen=True, kw_only=True)
class Pass:
    """Adds what it finds to ``totals``. The piece starts at ``first_row`` of the batch that
    ``key`` names, which is all that its random numbers depend on."""

    objective: Objective
    piece: Piece
    context: Context
    totals: Totals
    key: seeds.Key = ()
    first_row: int = 0

    def evaluate(self, network: Network) -> None:
        with torch.set_grad_enabled(self.objective.contractive > 0):
            self._total(network, self._entering(network), is_training=False)

    def train(
        self, segments: Sequence[Network], scale: float, at_high_water: Callable[[], None]
    ) -> None:
        """Add the gradient of ``scale`` times the summed loss to the context's gradients.

        Only the top segment keeps its activations; those below are computed again in turn.
        """
        *lower, top = segments
        starts = [self._entering(segments[0])]
        for segment in lower:
            given, context = set(starts[0]), self._context(self.context.tap, is_training=True)
            context = replace(context, keeps_changes=False)  # Those are for the second time.
            with torch.no_grad():
                starts.append(_as_leaves(segment.forward(dict(starts[-1]), context), given))
        total = self._total(top, starts[-1], is_training=True)
        at_high_water()
        if total.requires_grad:  # A module may have skipped all that it could learn.
            (total * scale).backward()
        del total  # Its graph holds the segment's inputs, and their gradients.
        for segment in reversed(lower):
            gradients = {name: x.grad for name, x in starts.pop().items() if x.grad is not None}
            self._backward_through(segment, starts[-1], gradients, scale)

    def _entering(self, network: Network) -> Values:
        values = network.entering(self.piece.inputs)
        return _as_leaves(values, set()) if self.objective.contractive else values

    def _context(self, tap: Tap, is_training: bool, pairs: Pairs | None = None) -> Context:
        shapes = {owner(loss.output): targets.shape[1:] for loss, targets in pairs or self._pairs()}
        key = (*self.key, self.first_row) if is_training else None
        return replace(self.context, tap=tap, target_shapes=shapes, training_key=key)

    def _pairs(self) -> Pairs:
        losses, targets = self.objective.losses, self.piece.targets
        return [(loss, targets[index % len(targets)]) for index, loss in enumerate(losses)]

    def _total(self, network: Network, start: Values, is_training: bool) -> Tensor:
        observer = Observer(self, network.dtype, is_training, self.context.tap)
        values = network.forward(dict(start), self._context(observer, is_training))
        total = self._reported(self._pairs(), values, network.dtype)
        del values
        return sum(observer.penalties(start), total)

    def _reported(self, pairs: Pairs, values: Values, dtype: torch.dtype) -> Tensor:
        """The sum of these losses, which it also adds to the totals."""
        terms, first = [], self.objective.losses[0]
        for loss, targets in pairs:  # A closure would let a loss's exception hold values.
            terms.append(self._summed(loss, values, targets, dtype))
        total = sum(terms[1:], terms[0])
        self.totals.err += total.item()
        if self.objective.has_accuracy and pairs[0][0] is first:
            hits = values[first.output].argmax(dim=-1) == self.piece.targets[0]
            self.totals.correct += _count(hits, self.piece.weights)
        return total

    def _summed(self, loss: Loss, values: Values, targets: Tensor, dtype: torch.dtype) -> Tensor:
        losses, weights = loss.unreduced(values, targets, dtype), self.piece.weights
        if weights is not None and weights.shape != losses.shape[: weights.ndim]:
            if loss is self.objective.losses[0]:
                raise ConfigurationError(
                    f"the loss {loss.name!r} gives shape {tuple(losses.shape)}, which weights of "
                    f"shape {tuple(weights.shape)} do not fit. Give one weight per row."
                )
            weights = self.piece.row_weights()
        total = weighted_sum(losses, weights)
        return total if loss.weight == 1 else total * loss.weight

    def _backward_through(
        self, segment: Network, start: Values, gradients: Values, scale: float
    ) -> None:
        observer = Observer(self, segment.dtype, is_training=True, tap=self.context.tap)
        values = segment.forward(dict(start), self._context(observer, is_training=True))
        roots = [
            _Handover.apply(values[name], [gradients.pop(name)])  # type: ignore[no-untyped-call]
            for name in list(gradients)
            if values[name].requires_grad
        ]
        del values
        roots += [penalty * scale for penalty in observer.penalties(start)]
        if roots:
            sum(roots[1:], roots[0]).backward()


class Observer:
    """A tap that gathers monitors and the penalties on hidden outputs, after any noise."""

    def __init__(self, run: Pass, dtype: torch.dtype, is_training: bool, tap: Tap) -> None:
        self._run, self._dtype, self._is_training, self._tap = run, dtype, is_training, tap
        self._objective = run.objective
        self._magnitudes: list[Tensor] = []
        self._probes: list[Tensor] = []

    def __call__(self, name: str, value: Tensor) -> Tensor:
        run, objective = self._run, self._objective
        value = self._tap(name, value)
        for level in (level for output, level in objective.monitors if output == name):
            label = f"{name}<{level:.12g}"
            run.totals.monitor(label, _count(value < level, run.piece.weights_for(value)))
        if objective.hidden_l1 and name in objective.hidden:
            magnitudes = value.abs().mean(dim=-1).to(self._dtype)
            self._magnitudes.append(weighted_sum(magnitudes, run.piece.weights_for(value)))
        if objective.contractive and name in objective.hidden:
            probe = signs((*run.key, "contractive", name), run.first_row, value)
            self._probes.append((value * probe).sum().to(self._dtype) / math.sqrt(value[0].numel()))
        return value

    def penalties(self, inputs: Values) -> list[Tensor]:
        """Summed over the rows, as losses are."""
        objective, terms = self._objective, []
        if self._magnitudes:
            terms.append(torch.stack(self._magnitudes).sum() * objective.hidden_l1)
        if self._probes:
            terms.append(self._sensitivity(inputs) * objective.contractive)
        terms = [term / len(objective.hidden) for term in terms]
        self._run.totals.penalty += sum(term.item() for term in terms)
        return terms

    def _sensitivity(self, inputs: Values) -> Tensor:
        """The mean square of the hidden outputs' derivatives, by Hutchinson's estimator: for
        random signs v, the square of Jᵀv has that of J as its mean, and costs one backward pass."""
        # Autograd orders nodes by a count kept per thread. Made on the device's thread, these
        # would run in an order, and so with a peak and a rounding, that depends on earlier work.
        with torch.autograd.set_multithreading_enabled(False):
            slopes = torch.autograd.grad(
                torch.stack(self._probes).sum(),
                list(inputs.values()),
                create_graph=self._is_training,
                allow_unused=True,
            )
        rows = [slope.flatten(start_dim=1) for slope in slopes if slope is not None]
        squares = (rows[0] if len(rows) == 1 else torch.cat(rows, dim=1)).square()
        return weighted_sum(squares, self._run.piece.row_weights())


def _count(flags: Tensor, weights: Tensor | None) -> float:
    """As ``weighted_sum``, but divided in float64, so that a split changes no share."""
    axes = flags.shape[:1] if weights is None else weights.shape
    counts = flags.sum() if weights is None else (flags.view(*axes, -1).sum(dim=-1) * weights).sum()
    return counts.item() / math.prod(flags.shape[len(axes) :])


def _as_leaves(values: Values, constants: set[str]) -> Values:
    return {
        name: value.detach().requires_grad_(name not in constants) for name, value in values.items()
    }


class _Handover(torch.autograd.Function):
    """Starts a backward pass from a gradient, which it takes out of a list so that autograd can
    free it. ``backward(gradient)`` would hold it to the end, and import SymPy."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, gradient: list[Tensor]) -> Tensor:
        ctx.gradient = gradient
        return output.new_zeros(())

    @staticmethod
    def backward(ctx: Any, ignored: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient.pop(), None
