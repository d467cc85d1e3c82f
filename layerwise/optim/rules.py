"""Update rules: short elementwise functions, run as they stand or fused by the compiler.

Each takes the gradient ``g``, changes its state in place, and returns the step ``d`` as factors,
which are multiplied only as they are subtracted. Scalars arrive as floats, or as 0-d tensors under
the compiler, so they appear only where torch accepts both.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..options.groups import Stepping

Step = tuple[Any, Tensor, Tensor | None]
"""A scalar and one or two tensors."""


@dataclass(frozen=True)
class Rule:
    """``scalars`` maps the options, the learning rate and the update's number, from 1, to the
    last arguments of ``step``. ``temporaries`` are the tiles that it allocates at once."""

    step: Callable[..., Step]
    state: tuple[str, ...]
    scalars: Callable[[Stepping, float, int], tuple[float, ...]]
    temporaries: int = 1
    decays_weights: bool = False


def _update_moments(g: Tensor, mean: Tensor, square: Tensor, rate1: Any, rate2: Any) -> None:
    mean.lerp_(g, rate1)
    square.lerp_(g * g, rate2)


def _sgd(g: Tensor, learning_rate: Any) -> Step:
    """``d = ηg``"""
    return learning_rate, g, None


def _rmsprop(
    g: Tensor, mean: Tensor, square: Tensor, learning_rate: Any, rate: Any, epsilon: Any
) -> Step:
    """``d = ηg / √(s - m² + ε)``: centred, and with ε inside the root, as in theanets."""
    _update_moments(g, mean, square, rate, rate)
    variance = torch.addcmul(square, mean, mean, value=-1).relu_()  # It can round below 0.
    return learning_rate, g, variance.add_(epsilon).rsqrt_()


def _rmsprop_scalars(options: Stepping, learning_rate: float, _: int) -> tuple[float, ...]:
    return learning_rate, 1 - _decay(options.rms_halflife), options.rms_regularizer


def _adam(
    g: Tensor, mean: Tensor, square: Tensor, size: Any, rate1: Any, rate2: Any, epsilon: Any
) -> Step:
    """``d = η·m̂ / (√ŝ + ε)``, with both bias corrections folded into the scalars."""
    _update_moments(g, mean, square, rate1, rate2)
    return size, mean, square.sqrt().add_(epsilon).reciprocal_()


def _adam_scalars(options: Stepping, learning_rate: float, update: int) -> tuple[float, ...]:
    beta1, beta2 = betas_of(options)
    root = (1 - beta2**update) ** 0.5
    size = learning_rate * root / (1 - beta1**update)
    return size, 1 - beta1, 1 - beta2, options.rms_regularizer * root


def _adabound(g: Tensor, mean: Tensor, square: Tensor, *scalars: Any) -> Step:
    """Adam, with each weight's step size held between bounds that close in on ``final_lr``."""
    _update_moments(g, mean, square, *scalars[:2])
    return _bounded(mean, square, *scalars[2:])


def _amsbound(g: Tensor, mean: Tensor, square: Tensor, largest: Tensor, *scalars: Any) -> Step:
    _update_moments(g, mean, square, *scalars[:2])
    return _bounded(mean, largest.clamp_(min=square), *scalars[2:])


def _bounded(mean: Tensor, square: Tensor, size: Any, epsilon: Any, least: Any, most: Any) -> Step:
    return 1, mean, square.sqrt().add_(epsilon).reciprocal_().mul_(size).clamp_(least, most)


def _adabound_scalars(options: Stepping, learning_rate: float, update: int) -> tuple[float, ...]:
    size, rate1, rate2, _ = _adam_scalars(options, learning_rate, update)
    final, closing = options.final_lr * _scheduled(options, learning_rate), options.gamma * update
    bounds = final * (1 - 1 / (closing + 1)), min(final * (1 + 1 / closing), 1e30)
    return rate1, rate2, size, options.rms_regularizer, *bounds


def _adagrad(g: Tensor, squares: Tensor, learning_rate: Any, epsilon: Any) -> Step:
    """``d = ηg / √(s + ε)``, where ``s`` is the sum of all squares so far."""
    return learning_rate, g, squares.addcmul_(g, g).add(epsilon).rsqrt_()


def _adadelta(
    g: Tensor, square: Tensor, step_square: Tensor, factor: Any, rate: Any, epsilon: Any
) -> Step:
    """``d = g·√(x + ε) / √(s + ε)``, where ``x`` averages the squares of the steps."""
    square.lerp_(g * g, rate)
    step = square.add(epsilon).rsqrt_().mul_(g).mul_(step_square.add(epsilon).sqrt_())
    step_square.lerp_(step * step, rate)
    return factor, step, None


def _adadelta_scalars(options: Stepping, learning_rate: float, update: int) -> tuple[float, ...]:
    return _scheduled(options, learning_rate), *_rmsprop_scalars(options, 0, update)[1:]


def _rprop(g: Tensor, size: Tensor, last_sign: Tensor, *scalars: Any) -> Step:
    """``d = sign(g)·size``. A size grows while its sign holds; a flip shrinks it, and waits."""
    factor, start, growth, shrinkage, least, most = scalars
    agreement = last_sign.mul_(g.sign())  # Of signs, as the gradients' product could underflow.
    size.add_(start).mul_(agreement.clamp(min=0).mul_(growth).add_(1))
    size.mul_(agreement.clamp(max=0).mul_(shrinkage).add_(1)).clamp_(least, most)
    # In place, so that last_sign becomes this sign, or 0 at a flip.
    sign = agreement.clamp_(max=0).add_(1).mul_(g.sign())
    return factor, sign, size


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


_SGD = Rule(_sgd, (), lambda options, learning_rate, update: (learning_rate,), temporaries=0)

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
