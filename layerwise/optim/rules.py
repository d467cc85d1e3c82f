"""Update rules: short elementwise functions, run as they stand or fused by the compiler.

Each takes the gradient ``g``, changes its state in place, and returns the step ``d``, which
momentum then turns into a change of weights. Scalars arrive as floats, or as 0-d tensors under
the compiler, so they appear only where torch accepts both.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..options.groups import Stepping


@dataclass(frozen=True)
class Rule:
    """``scalars`` maps the options, the learning rate and the update's number, from 1, to the
    last arguments of ``step``."""

    step: Callable[..., Tensor]
    state: tuple[str, ...]
    scalars: Callable[[Stepping, float, int], tuple[float, ...]]


def _zero_below(state: Tensor, limit: float) -> None:
    """A dead unit's averages decay into denormal floats, on which CPUs are many times slower."""
    if torch.compiler.is_compiling():
        state.copy_(torch.hardshrink(state, limit))
    else:
        torch.hardshrink(state, limit, out=state)


def _update_moments(g: Tensor, mean: Tensor, square: Tensor, rate1: Any, rate2: Any) -> None:
    smallest = 1e4 * torch.finfo(g.dtype).tiny
    _zero_below(mean.lerp_(g, rate1), smallest**0.5)  # Its square must be normal too.
    _zero_below(square.lerp_(g * g, rate2), smallest)


def _sgd(g: Tensor, learning_rate: Any) -> Tensor:
    """``d = ηg``"""
    return g.mul(learning_rate)


def _rmsprop(
    g: Tensor, mean: Tensor, square: Tensor, learning_rate: Any, rate: Any, epsilon: Any
) -> Tensor:
    """``d = ηg / √(s - m² + ε)``: centred, and with ε inside the root, as in theanets."""
    _update_moments(g, mean, square, rate, rate)
    variance = torch.addcmul(square, mean, mean, value=-1).clamp_(min=0)  # It can round below 0.
    return variance.add_(epsilon).rsqrt_().mul_(g).mul_(learning_rate)


def _rmsprop_scalars(options: Stepping, learning_rate: float, _: int) -> tuple[float, ...]:
    return learning_rate, 1 - _decay(options.rms_halflife), options.rms_regularizer


def _adam(
    g: Tensor, mean: Tensor, square: Tensor, size: Any, rate1: Any, rate2: Any, epsilon: Any
) -> Tensor:
    """``d = η·m̂ / (√ŝ + ε)``, with both bias corrections folded into the scalars."""
    _update_moments(g, mean, square, rate1, rate2)
    return square.sqrt().add_(epsilon).reciprocal_().mul_(mean).mul_(size)


def _adam_scalars(options: Stepping, learning_rate: float, update: int) -> tuple[float, ...]:
    beta1, beta2 = options.betas or (_decay(options.beta1_halflife), _decay(options.beta2_halflife))
    root = (1 - beta2**update) ** 0.5
    size = learning_rate * root / (1 - beta1**update)
    return size, 1 - beta1, 1 - beta2, options.rms_regularizer * root


def _decay(halflife: float) -> float:
    return min(float(2 ** (-1 / halflife)), 1 - 2**-53)


_SGD = Rule(_sgd, (), lambda options, learning_rate, update: (learning_rate,))

RULES = {
    "sgd": _SGD,
    "nag": _SGD,  # The options turn nesterov on.
    "rmsprop": Rule(_rmsprop, ("mean", "square"), _rmsprop_scalars),
    "adam": Rule(_adam, ("mean", "square"), _adam_scalars),
}


@dataclass(frozen=True)
class Formula:
    """A rule with its kind of momentum: all that decides the code which updates a tile."""

    rule: Rule
    has_momentum: bool
    nesterov: bool

    @classmethod
    def of(cls, rule: str, options: Stepping) -> "Formula":
        return cls(RULES[rule], options.momentum > 0, options.nesterov and options.momentum > 0)

    @property
    def state(self) -> tuple[str, ...]:
        return (*self.rule.state, "velocity") if self.has_momentum else self.rule.state

    @property
    def temporaries(self) -> int:
        """The tiles that ``apply`` allocates at once when it is not fused."""
        return 2 if self.nesterov else 1

    def scalars(self, options: Stepping, learning_rate: float, update: int) -> tuple[float, ...]:
        return options.momentum, *self.rule.scalars(options, learning_rate, update)

    def apply(self, w: Tensor, g: Tensor, state: Sequence[Tensor], scalars: Sequence[Any]) -> None:
        """``v ← μv - d``, then ``w ← w + v``; with Nesterov's momentum, ``w ← w + μv - d``."""
        momentum, *rule_scalars = scalars
        step = self.rule.step(g, *state[: len(self.rule.state)], *rule_scalars)
        if not self.has_momentum:
            w.sub_(step)
            return
        velocity = state[-1].mul_(momentum).sub_(step)
        _zero_below(velocity, 1e4 * torch.finfo(w.dtype).tiny)
        if self.nesterov:
            w.sub_(step.sub_(velocity * momentum))
        else:
            w.add_(velocity)
