"""Update rules, each a pure expression of the gradient ``g``, its state and some scalars.

A rule returns the step ``d``, which is subtracted from the weights, and then its new state.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..options.declaration import RuleOptions
from ..options.groups import OptimizerOptions
from .expression import Expr, clamp, lerp, maximum, minimum, sign, sqrt

StepAndState = tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Rule(RuleOptions):
    """An update rule.

    ``step`` takes the gradient, each slot of the ``state``, and then the scalars. ``scalars`` works
    those out from the options, the learning rate and the update's number, which starts at 1.

    If a rule updates only matrices and their biases, ``for_the_rest`` is the rule for the other
    parameters. That rule may derive its own learning rate with ``rate``. With ``starts_from_rate``,
    the first update sets the state from the learning rate.
    """

    step: Callable[..., StepAndState]
    state: tuple[str, ...]
    scalars: Callable[[OptimizerOptions, float, int], tuple[float, ...]]
    for_the_rest: "Rule | None" = None
    rate: Callable[[OptimizerOptions, float], float] | None = None
    starts_from_rate: bool = False


def _moments(g: Expr, mean: Expr, square: Expr, rate1: Expr, rate2: Expr) -> tuple[Expr, Expr]:
    return lerp(mean, g, rate1), lerp(square, g * g, rate2)


def _sgd(g: Expr, learning_rate: Expr) -> StepAndState:
    """``d = ηg``"""
    return (learning_rate * g,)


def _rmsprop(
    g: Expr, mean: Expr, square: Expr, learning_rate: Expr, rate: Expr, epsilon: Expr
) -> StepAndState:
    """``d = ηg / √(s - m² + ε)``: centred, and with ε inside the root, as in theanets."""
    mean, square = _moments(g, mean, square, rate, rate)
    spread = sqrt(maximum(square - mean * mean + epsilon, epsilon))  # s - m² can round below 0.
    return learning_rate * g / spread, mean, square


def _rmsprop_scalars(options: OptimizerOptions, learning_rate: float, _: int) -> tuple[float, ...]:
    return learning_rate, 1 - _decay(options.rms_halflife), options.rms_regularizer


def _adam(
    g: Expr, mean: Expr, square: Expr, size: Expr, rate1: Expr, rate2: Expr, epsilon: Expr
) -> StepAndState:
    """``d = η·m̂ / (√ŝ + ε)``, with both bias corrections folded into the scalars."""
    mean, square = _moments(g, mean, square, rate1, rate2)
    return size * mean / (sqrt(square) + epsilon), mean, square


def _adam_scalars(
    options: OptimizerOptions, learning_rate: float, update: int
) -> tuple[float, ...]:
    beta1, beta2 = betas_of(options)
    root = (1 - beta2**update) ** 0.5
    size = learning_rate * root / (1 - beta1**update)
    return size, 1 - beta1, 1 - beta2, options.rms_regularizer * root


def _adabound(g: Expr, mean: Expr, square: Expr, *scalars: Expr) -> StepAndState:
    """Adam, with each weight's step size held between bounds that close in on ``final_lr``."""
    mean, square = _moments(g, mean, square, *scalars[:2])
    return _bounded(mean, square, *scalars[2:]), mean, square


def _amsbound(g: Expr, mean: Expr, square: Expr, largest: Expr, *scalars: Expr) -> StepAndState:
    mean, square = _moments(g, mean, square, *scalars[:2])
    largest = maximum(largest, square)
    return _bounded(mean, largest, *scalars[2:]), mean, square, largest


def _bounded(mean: Expr, square: Expr, size: Expr, epsilon: Expr, least: Expr, most: Expr) -> Expr:
    return mean * clamp(size / (sqrt(square) + epsilon), least, most)


def _adabound_scalars(
    options: OptimizerOptions, learning_rate: float, update: int
) -> tuple[float, ...]:
    size, rate1, rate2, _ = _adam_scalars(options, learning_rate, update)
    final, closing = options.final_lr * _scheduled(options, learning_rate), options.gamma * update
    bounds = final * (1 - 1 / (closing + 1)), min(final * (1 + 1 / closing), 1e30)
    return rate1, rate2, size, options.rms_regularizer, *bounds


def _adagrad(g: Expr, squares: Expr, learning_rate: Expr, epsilon: Expr) -> StepAndState:
    """``d = ηg / √(s + ε)``, where ``s`` is the sum of all squares so far."""
    squares = squares + g * g
    return learning_rate * g / sqrt(squares + epsilon), squares


def _adagrad_scalars(options: OptimizerOptions, learning_rate: float, _: int) -> tuple[float, ...]:
    return learning_rate, options.rms_regularizer


def _adadelta(
    g: Expr, square: Expr, step_square: Expr, factor: Expr, rate: Expr, epsilon: Expr
) -> StepAndState:
    """``d = g·√(x + ε) / √(s + ε)``, where ``x`` averages the squares of the steps."""
    square = lerp(square, g * g, rate)
    step = g / sqrt(square + epsilon) * sqrt(step_square + epsilon)
    return factor * step, square, lerp(step_square, step * step, rate)


def _adadelta_scalars(
    options: OptimizerOptions, learning_rate: float, update: int
) -> tuple[float, ...]:
    return _scheduled(options, learning_rate), *_rmsprop_scalars(options, 0, update)[1:]


def _rprop(g: Expr, size: Expr, last_sign: Expr, *scalars: Expr) -> StepAndState:
    """``d = sign(g)·size``. The size grows while the gradient keeps its sign.

    When the sign flips, the size shrinks and the weight does not move in that update.
    """
    factor, start, growth, shrinkage, least, most = scalars
    agreement = last_sign * sign(g)  # The product of two gradients could underflow.
    flip = minimum(agreement, 0)
    size = (size + start) * (growth * maximum(agreement, 0) + 1) * (shrinkage * flip + 1)
    size, direction = clamp(size, least, most), (flip + 1) * sign(g)
    return factor * (direction * size), size, direction


def _rprop_scalars(
    options: OptimizerOptions, learning_rate: float, update: int
) -> tuple[float, ...]:
    start = options.learning_rate if update == 1 else 0.0  # The sizes start at zero.
    changes = options.rprop_increase - 1, 1 - options.rprop_decrease
    least = max(options.rprop_min_step, min(options.learning_rate, 1e-30))  # Never denormal.
    most = min(options.rprop_max_step, 1e30)
    return _scheduled(options, learning_rate), start, *changes, least, most


def _whitened_scalars(
    options: OptimizerOptions, learning_rate: float, update: int
) -> tuple[float, ...]:
    """Return the rate, corrected for the bias of the running mean that ``whitening.py`` keeps."""
    return (learning_rate * math.sqrt(1 - betas_of(options)[1] ** update),)


def _adam_rate(options: OptimizerOptions, learning_rate: float) -> float:
    return options.adam_learning_rate * _scheduled(options, learning_rate)


def _scheduled(options: OptimizerOptions, learning_rate: float) -> float:
    """Return the factor of the schedule and the warm-up."""
    return learning_rate / options.learning_rate if options.learning_rate else 0.0


def betas_of(options: OptimizerOptions) -> tuple[float, float]:
    """Return Adam's two rates of decay."""
    return options.betas or (_decay(options.beta1_halflife), _decay(options.beta2_halflife))


def _decay(halflife: float) -> float:
    return min(float(2 ** (-1 / halflife)), 1 - 2**-53)


_RMS = "learning_rate", "rms_regularizer"
_ADAM = *_RMS, "beta1_halflife", "beta2_halflife", "betas"
_BOUNDED = *_ADAM, "final_lr", "gamma"
_RPROP = "learning_rate", "rprop_increase", "rprop_decrease", "rprop_min_step", "rprop_max_step"
_TORCHS_BETAS = {"beta1_halflife": -1 / math.log2(0.9), "beta2_halflife": -1 / math.log2(0.999)}
_ADAMW = _TORCHS_BETAS | {"weight_decay": 0.01}
_ADADELTA = "rms_regularizer", "rms_halflife"
_MOMENTS = "mean", "square"
_SGD = Rule(_sgd, (), lambda options, learning_rate, update: (learning_rate,))
_ADABOUND = Rule(_adabound, _MOMENTS, _adabound_scalars, options=_BOUNDED, defaults=_TORCHS_BETAS)
_WHITENED = Rule(
    _sgd,
    (),
    _whitened_scalars,
    Rule(_adam, _MOMENTS, _adam_scalars, rate=_adam_rate, defaults=_ADAMW),
    options=(*_ADAM, "damping", "adam_learning_rate"),
    defaults={"learning_rate": 0.05, "weight_decay": 0.0},
    needs_factors=True,
)

# Progress files hold the names of the rules and of their state.
RULES = {
    "sgd": _SGD,
    "nag": replace(_SGD, fixed={"nesterov": True}),
    "rmsprop": Rule(_rmsprop, _MOMENTS, _rmsprop_scalars, options=(*_RMS, "rms_halflife")),
    "adam": Rule(_adam, _MOMENTS, _adam_scalars, options=_ADAM),
    "adamw": Rule(_adam, _MOMENTS, _adam_scalars, options=_ADAM, defaults=_ADAMW),
    "adagrad": Rule(_adagrad, ("squares",), _adagrad_scalars, options=_RMS),
    "adadelta": Rule(_adadelta, ("square", "step_square"), _adadelta_scalars, options=_ADADELTA),
    "rprop": Rule(
        _rprop, ("size", "last_sign"), _rprop_scalars, options=_RPROP, starts_from_rate=True
    ),
    "adabound": _ADABOUND,
    "amsbound": replace(_ADABOUND, step=_amsbound, state=(*_MOMENTS, "largest")),
    "whitened": _WHITENED,
}
