"""The forward and backward passes over one micro-batch."""

import itertools
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backend import replay
from ..backend.torch_internals import run_backward
from ..core import seeds
from ..core.errors import ConfigurationError
from .context import Context, Hook, ParameterAccess, Values, identity_hook
from .graph import Network
from .losses import Loss
from .micro_batch import MicroBatch
from .noise import signs
from .objective import Objective, Term, weighted_sum
from .stats import Monitor, Stats

Pairs = list[tuple[Loss, Tensor]]


@dataclass(slots=True)
class Pass:
    """A pass over one micro-batch, which adds its sums to ``stats``.

    Its random numbers depend only on ``key``, which names the batch, and on the row of that batch
    at which the micro-batch starts.
    """

    objective: Objective
    batch: MicroBatch
    access: ParameterAccess
    stats: Stats
    hook: Hook = identity_hook
    key: seeds.Key = ()

    def evaluate(self, network: Network) -> None:
        """Compute the losses, penalties and monitors, without a backward pass for the weights."""
        with torch.set_grad_enabled(self.objective.contractive > 0):
            self._terms(network, self._inputs_for(network), is_training=False)

    def train(
        self, segments: Sequence[Network], scale: float, on_peak_memory: Callable[[], None]
    ) -> None:
        """Add the gradient of ``scale`` times the summed loss to the gradients of ``access``.

        Only the top segment keeps its activations; those below are computed again in turn.
        """
        *lower, top = segments
        starts = [self._inputs_for(segments[0])]
        for segment in lower:
            context = self._context(self.hook, self._pairs(), is_training=True)
            context.will_repeat = True
            with torch.no_grad():
                starts.append(_as_leaves(segment.forward(dict(starts[-1]), context), starts[0]))
        terms = self._terms(top, starts[-1], is_training=True)
        on_peak_memory()
        backward(terms, scale)
        del terms  # Their graph holds the segment's inputs, and their gradients.
        for segment in reversed(lower):
            gradients = {name: x.grad for name, x in starts.pop().items() if x.grad is not None}
            self._recompute(segment, starts[-1], gradients, scale)

    def _inputs_for(self, network: Network) -> Values:
        values = network.bind_inputs(self.batch.inputs)
        return _as_leaves(values, ()) if self.objective.contractive else values

    def _context(self, hook: Hook, pairs: Pairs, is_training: bool) -> Context:
        key = (*self.key, self.batch.first_row) if is_training else None
        targets = {loss.output: y for loss, y in pairs}
        twice = self.objective.contractive > 0 or self.objective.may_differentiate
        return Context(self.access, hook, targets, key, differentiates_twice=twice)

    def _pairs(self) -> Pairs:
        """Return each loss with its targets."""
        return list(zip(self.objective.losses, itertools.cycle(self.batch.targets)))

    def _forward(
        self, network: Network, values: Values, hook: Hook, pairs: Pairs, is_training: bool
    ) -> list[Term]:
        """Turn ``values`` into the network's outputs, and return the penalties on hidden ones."""
        objective = self.objective
        if not objective.watches_outputs:
            network.forward(values, self._context(hook, pairs, is_training))
            return []
        inputs = list(values.values()) if objective.contractive else []
        observer = _Observer(self, network.dtype, is_training, hook)
        network.forward(values, self._context(observer, pairs, is_training))
        return observer.penalties(inputs)

    def _terms(self, network: Network, start: Values, is_training: bool) -> list[Term]:
        values, pairs = dict(start), self._pairs()
        penalties = self._forward(network, values, self.hook, pairs, is_training)
        return self._reported(pairs, values, network.dtype) + penalties

    def _reported(self, pairs: Pairs, values: Values, dtype: torch.dtype) -> list[Term]:
        """Return the sums of these losses, and add them to the stats."""
        terms = []
        for loss, targets in pairs:  # With a closure, a loss's exception would keep values alive.
            losses, weights = self._unreduced(loss, values, targets, dtype)
            terms.append(weighted_sum(losses, weights, loss.weight))
            self.stats.add("err", *terms[-1])
            if self.objective.converts_error:
                self._add_callers_error(loss, values, targets, losses.detach(), weights, terms[-1])
            del losses
            if self.objective.has_accuracy and loss is self.objective.losses[0]:
                hits = loss.labels(values[loss.output]) == targets
                hits = hits.all(dim=-1) if targets.is_floating_point() else hits
                self.stats.add("correct", *weighted_sum(hits, self.batch.weights))
        return terms

    def _add_callers_error(
        self,
        loss: Loss,
        values: Values,
        targets: Tensor,
        losses: Tensor,
        weights: Tensor | None,
        term: Term,
    ) -> None:
        """Add what ``term``, the sum of these ``losses``, would be in the caller's units."""
        if units := loss.units:
            if power := {"mse": 2, "mae": 1}.get(loss.name):
                if not units.is_even:
                    shares, factor = units.shares(power, losses), loss.weight / losses.shape[-1]
                    if weights is not None and weights.ndim == losses.ndim:
                        term = Term(((losses * weights) @ shares).sum(), loss.weight)
                    else:
                        term = weighted_sum(losses @ shares, weights, factor)
                term = Term(term.total, term.factor * units.largest**power)
            elif loss.name == "gll":
                logs = units.shares(1, losses).log() + math.log(units.largest)
                term = weighted_sum(losses + logs, weights, loss.weight)
            else:
                outputs = {loss.output: units.invert(values[loss.output].detach())}
                losses = loss.unreduced(outputs, units.invert(targets), losses.dtype)
                term = weighted_sum(losses, weights, loss.weight)
        self.stats.add("callers_err", *term)

    def _unreduced(
        self, loss: Loss, values: Values, targets: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        """Return the losses of the rows, and the weights that fit them."""
        losses, weights = loss.unreduced(values, targets, dtype), self.batch.weights
        if weights is not None and loss.is_one_of("mmd"):
            raise ConfigurationError("the loss 'mmd' compares whole batches, and takes no weights.")
        if weights is not None and weights.shape != losses.shape[: weights.ndim]:
            if loss is self.objective.losses[0]:
                raise ConfigurationError(
                    f"the loss {loss.name!r} gives shape {tuple(losses.shape)}, which weights of "
                    f"shape {tuple(weights.shape)} do not fit. Give one weight per row."
                )
            weights = self.batch.row_weights()
        return losses, weights

    def _recompute(self, segment: Network, start: Values, gradients: Values, scale: float) -> None:
        """Run a segment again, and backpropagate the ``gradients`` of its outputs through it."""
        values = dict(start)
        terms = self._forward(segment, values, self.hook, self._pairs(), is_training=True)
        roots = [
            _InjectGradient.apply(values[name], [gradients.pop(name)])  # type: ignore[no-untyped-call]
            for name in list(gradients)
            if values[name].requires_grad
        ]
        del values
        backward(terms + [Term(root, 1.0) for root in roots], scale)


def backward(terms: Sequence[Term], scale: float) -> None:
    """Do ``(scale * sum(terms)).backward()``, but start with the factors as the gradients."""
    roots, gradients = [], []
    for total, factor in terms:
        if total.requires_grad:  # A module may have skipped all of its trainable parts.
            roots.append(total)
            start = partial(_starting_gradient, total.dtype, total.device, factor)
            gradients.append(replay.call(start, {"scale": scale}))
    if roots:
        run_backward(roots, gradients)


def _starting_gradient(
    dtype: torch.dtype, device: torch.device, factor: float, scale: float
) -> Tensor:
    value = scale * factor if scale * factor <= torch.finfo(dtype).max else math.inf
    return torch.full((), value, dtype=dtype, device=device)


class _Observer:
    """A hook that computes the monitors and the penalties on hidden outputs.

    The penalties on changes over time see an output before its noise, and all others after it.
    """

    def __init__(self, run: Pass, dtype: torch.dtype, is_training: bool, hook: Hook) -> None:
        self._run, self._dtype, self._is_training, self._hook = run, dtype, is_training, hook
        self._terms: list[Term] = []
        self._probes: list[Tensor] = []

    def __call__(self, name: str, value: Tensor) -> Tensor:
        run, objective = self._run, self._run.objective
        for kind, strength in ((k, s) for k, output, s in objective.temporal if output == name):
            self._add_changes(kind, name, value.to(self._dtype), strength)  # Before any noise.
        value = self._hook(name, value)
        for level in (level for output, level in objective.monitors if output == name):
            below = weighted_sum(value < level, run.batch.weights_for(value))
            run.stats.add(Monitor(f"{name}<{level:.12g}"), *below)
        if objective.hidden_l1 and name in objective.hidden:
            magnitudes = value.abs().mean(dim=-1).to(self._dtype)
            self._add(magnitudes, run.batch.weights_for(value), objective.hidden_l1)
        if objective.hidden_l2 and name in objective.hidden:
            squares = value.to(self._dtype).square().mean(dim=-1)
            self._add(squares, run.batch.weights_for(value), objective.hidden_l2)
        if objective.contractive and name in objective.hidden:
            probe = signs(run.key, ("contractive", name), run.batch.first_row, value)
            self._probes.append((value * probe).sum().to(self._dtype) / math.sqrt(value[0].numel()))
        return value

    def penalties(self, inputs: list[Tensor]) -> list[Term]:
        """Return the penalties, summed over the rows as losses are, and add them to the stats."""
        run = self._run
        if self._probes:
            self._add(self._sensitivity(inputs), run.batch.row_weights(), run.objective.contractive)
        for term in self._terms:
            run.stats.add("penalty", *term)
        return self._terms

    def _add(self, values: Tensor, weights: Tensor | None, strength: float) -> None:
        factor = strength / len(self._run.objective.hidden)
        self._terms.append(weighted_sum(values, weights, factor))

    def _add_changes(self, kind: str, name: str, value: Tensor, strength: float) -> None:
        """Add the mean squared change from step to step: of an output, or of its norm."""
        if value.ndim != 3:
            raise ConfigurationError(f"{kind} is for sequences, and {name} has no axis of time.")
        if value.shape[1] == 1:
            return
        weights = self._run.batch.weights_for(value)
        if kind == "recurrent_norm":
            value = torch.linalg.vector_norm(value, dim=-1, keepdim=True)
        if weights is not None and weights.ndim > 1:  # A change has the lesser of its two weights.
            rows, weights = weights.sum(1), torch.minimum(weights[:, 1:], weights[:, :-1])
            # Each row keeps its total weight, so padding does not change the penalty.
            weights = weights * (rows / weights.sum(1)).nan_to_num(0, 0)[:, None]
        self._terms.append(weighted_sum(value.diff(dim=1).square().mean(dim=-1), weights, strength))

    def _sensitivity(self, inputs: list[Tensor]) -> Tensor:
        """Estimate the squares of the hidden outputs' derivatives by the inputs.

        This is Hutchinson's estimator: for random signs v, the square of Jᵀv has that of J as its
        mean, and costs one backward pass.
        """
        # Autograd orders nodes by a count kept per thread. Made on the device's thread, these
        # would run in an order, and so with a peak and a rounding, that depends on earlier work.
        with torch.autograd.set_multithreading_enabled(False):
            slopes = torch.autograd.grad(
                torch.stack(self._probes).sum(),
                inputs,
                create_graph=self._is_training,
                allow_unused=True,
            )
        rows = [slope.flatten(start_dim=1) for slope in slopes if slope is not None]
        return (rows[0] if len(rows) == 1 else torch.cat(rows, dim=1)).square()


def _as_leaves(values: Values, constants: Container[str]) -> Values:
    return {name: x.detach().requires_grad_(name not in constants) for name, x in values.items()}


class _InjectGradient(torch.autograd.Function):
    """An autograd function that starts a backward pass from a given gradient.

    It takes the gradient out of a list, so that autograd can free it. Given to ``backward``, the
    gradient would be held to the end.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, gradient: list[Tensor]) -> Tensor:
        ctx.gradient = gradient
        return output.new_zeros(())

    @staticmethod
    def backward(ctx: Any, ignored: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient.pop(), None
