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
    last arguments of ``step``. ``temporaries`` are the tiles that it allocates at once."""

    step: Callable[..., Tensor]
    state: tuple[str, ...]
    scalars: Callable[[Stepping, float, int], tuple[float, ...]]
    temporaries: int = 1
    decays_weights: bool = False


def _zero_below(state: Tensor, limit: float) -> None:
    """A dead unit's averages decay into denormal floats, on which CPUs are many times slower."""
    if torch.compiler.is_compiling():
        state.copy_(torch.hardshrink(state, limit))
    else:
        torch.hardshrink(state, limit, out=state)


def _update_moments(g: Tensor, mean: Tensor, square: Tensor, rate1: Any, rate2: Any) -> None:
    _zero_below(mean.lerp_(g, rate1), _smallest(g) ** 0.5)  # Its square must be normal too.
    _average_square(square, g, rate2)


def _average_square(average: Tensor, x: Tensor, rate: Any) -> None:
    _zero_below(average.lerp_(x * x, rate), _smallest(x))


def _smallest(like: Tensor) -> float:
    return 1e4 * torch.finfo(like.dtype).tiny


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
    beta1, beta2 = betas_of(options)
    root = (1 - beta2**update) ** 0.5
    size = learning_rate * root / (1 - beta1**update)
    return size, 1 - beta1, 1 - beta2, options.rms_regularizer * root


def _adabound(g: Tensor, mean: Tensor, square: Tensor, *scalars: Any) -> Tensor:
    """Adam, with each weight's step size held between bounds that close in on ``final_lr``."""
    _update_moments(g, mean, square, *scalars[:2])
    return _bounded(mean, square, *scalars[2:])


def _amsbound(g: Tensor, mean: Tensor, square: Tensor, largest: Tensor, *scalars: Any) -> Tensor:
    _update_moments(g, mean, square, *scalars[:2])
    return _bounded(mean, largest.clamp_(min=square), *scalars[2:])


def _bounded(
    mean: Tensor, square: Tensor, size: Any, epsilon: Any, least: Any, most: Any
) -> Tensor:
    return square.sqrt().add_(epsilon).reciprocal_().mul_(size).clamp_(least, most).mul_(mean)


def _adabound_scalars(options: Stepping, learning_rate: float, update: int) -> tuple[float, ...]:
    size, rate1, rate2, _ = _adam_scalars(options, learning_rate, update)
    final, closing = options.final_lr * _scheduled(options, learning_rate), options.gamma * update
    bounds = final * (1 - 1 / (closing + 1)), min(final * (1 + 1 / closing), 1e30)
    return rate1, rate2, size, options.rms_regularizer, *bounds


def _adagrad(g: Tensor, squares: Tensor, learning_rate: Any, epsilon: Any) -> Tensor:
    """``d = ηg / √(s + ε)``, where ``s`` is the sum of all squares so far."""
    return squares.addcmul_(g, g).add(epsilon).rsqrt_().mul_(g).mul_(learning_rate)


def _adadelta(
    g: Tensor, square: Tensor, step_square: Tensor, factor: Any, rate: Any, epsilon: Any
) -> Tensor:
    """``d = g·√(x + ε) / √(s + ε)``, where ``x`` averages the squares of the steps."""
    _average_square(square, g, rate)
    step = square.add(epsilon).rsqrt_().mul_(g).mul_(step_square.add(epsilon).sqrt_())
    _average_square(step_square, step, rate)
    return step.mul_(factor)


def _adadelta_scalars(options: Stepping, learning_rate: float, update: int) -> tuple[float, ...]:
    return _scheduled(options, learning_rate), *_rmsprop_scalars(options, 0, update)[1:]


def _rprop(g: Tensor, size: Tensor, last_sign: Tensor, *scalars: Any) -> Tensor:
    """``d = sign(g)·size``. A size grows while its sign holds; a flip shrinks it, and waits."""
    factor, start, growth, shrinkage, least, most = scalars
    agreement = last_sign.mul_(g.sign())  # Of signs, as the gradients' product could underflow.
    size.add_(start).mul_(agreement.clamp(min=0).mul_(growth).add_(1))
    size.mul_(agreement.clamp(max=0).mul_(shrinkage).add_(1)).clamp_(least, most)
    # In place, so that last_sign becomes this sign, or 0 at a flip.
    sign = agreement.clamp_(max=0).add_(1).mul_(g.sign())
    return sign.mul(size).mul_(factor)


def _rprop_scalars(options: Stepping, learning_rate: float, update: int) -> tuple[float, ...]:
    start = options.learning_rate * (update == 1)  # State begins at zero.
    changes = options.rprop_increase - 1, 1 - options.rprop_decrease
    least = max(options.rprop_min_step, min(options.learning_rate, 1e-30))  # Never denormal.
    return (
        _scheduled(options, learning_rate),
        start,
        *changes,
        least,
        min(options.rprop_max_step, 1e30),
    )


def _scheduled(options: Stepping, learning_rate: float) -> float:
    """The factor of the schedule and the warm-up."""
    return learning_rate / options.learning_rate if options.learning_rate else 0.0


def betas_of(options: Stepping) -> tuple[float, float]:
    return options.betas or (_decay(options.beta1_halflife), _decay(options.beta2_halflife))


def _decay(halflife: float) -> float:
    return min(float(2 ** (-1 / halflife)), 1 - 2**-53)


_SGD = Rule(_sgd, (), lambda options, learning_rate, update: (learning_rate,))

RULES = {
    "sgd": _SGD,
    "nag": _SGD,  # The options turn nesterov on.
    "rmsprop": Rule(_rmsprop, ("mean", "square"), _rmsprop_scalars),
    "adam": Rule(_adam, ("mean", "square"), _adam_scalars),
    "adamw": Rule(_adam, ("mean", "square"), _adam_scalars, decays_weights=True),
    "adagrad": Rule(_adagrad, ("squares",), lambda o, rate, update: (rate, o.rms_regularizer)),
    "adadelta": Rule(_adadelta, ("square", "step_square"), _adadelta_scalars, temporaries=2),
    "rprop": Rule(_rprop, ("size", "last_sign"), _rprop_scalars),
    "adabound": Rule(_adabound, ("mean", "square"), _adabound_scalars),
    "amsbound": Rule(_amsbound, ("mean", "square", "largest"), _adabound_scalars),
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
        return max(self.rule.temporaries, 2 if self.nesterov else 1)

    def scalars(self, options: Stepping, learning_rate: float, update: int) -> tuple[float, ...]:
        kept = 1 - learning_rate * options.weight_decay
        return options.momentum, kept, *self.rule.scalars(options, learning_rate, update)

    def apply(self, w: Tensor, g: Tensor, state: Sequence[Tensor], scalars: Sequence[Any]) -> None:
        """``v ← μv - d``, then ``w ← w + v``; with Nesterov's momentum, ``w ← w + μv - d``."""
        momentum, kept, *rule_scalars = scalars
        if self.rule.decays_weights:
            w.mul_(kept)
        step = self.rule.step(g, *state[: len(self.rule.state)], *rule_scalars)
        if not self.has_momentum:
            w.sub_(step)
            return
        velocity = state[-1].mul_(momentum).sub_(step)
        _zero_below(velocity, _smallest(w))
        if self.nesterov:
            w.sub_(step.sub_(velocity * momentum))
        else:
            w.add_(velocity)
