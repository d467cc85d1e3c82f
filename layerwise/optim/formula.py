"""The whole update of one element: unscaling, penalties, clipping, the rule and momentum."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from ..options.groups import Clipping, OptimizerOptions, Penalties, StageOptions
from . import expression
from .expression import GRADIENT, UNIT_SCALE, Assignments, Expr, array, hardshrink, lerp, scalar
from .rules import RULES, Rule

# The slots that decay while the gradient is 0, each with the power to which the rules raise it.
_DECAYING = {"mean": 2, "square": 1, "step_square": 1, "velocity": 1}
# State is zeroed this far above the denormal floats, since it goes on decaying between two flushes.
_MARGIN = 1e4
# A flush costs a third of the rule's time, and few values can turn denormal in between.
FLUSH_EVERY_UPDATES = 8
_WEIGHTS = array(0)
AVERAGE = "average"  # The slot of the weights' running average. Progress files hold the name.
# Update n enters the average with a weight of at least about 9 / n. Early in a run, the average
# therefore covers roughly the last tenth of the updates.
_AVERAGE_POWER = 9


class Adjustment(NamedTuple):
    """The scalars that turn one parameter's gradient into what the rule sees.

    They come first among a kernel's scalars. The defaults leave the gradient as it is.
    """

    unscale: float = 1.0
    l1: float = 0.0
    l2: float = 0.0
    least: float = -math.inf
    most: float = math.inf
    scale: float = 1.0

    @classmethod
    def among(cls, scalars: Sequence[float]) -> "Adjustment":
        """Return the adjustment with which a kernel's scalars begin."""
        return cls(*scalars[: len(cls._fields)])

    @property
    def steps(self) -> frozenset[str]:
        """The names of the fields that have an effect."""
        pairs = zip(self._fields, self, UNADJUSTED, strict=True)
        return frozenset(name for name, own, neutral in pairs if own != neutral)


UNADJUSTED = Adjustment()
BY_UNIT = "unit_scale"
PENALTIES = frozenset({"l1", "l2"})


def adjusted(steps: Collection[str]) -> Expr:
    """Return the gradient after these ``steps``: fields of ``Adjustment``, or ``BY_UNIT``."""
    g, (unscale, l1, l2, least, most, scale) = GRADIENT, map(scalar, range(len(UNADJUSTED)))
    if "unscale" in steps:
        g = g * unscale
    if "l1" in steps:
        g = g + l1 * expression.sign(_WEIGHTS)
    if "l2" in steps:
        g = g + l2 * _WEIGHTS
    if "most" in steps:
        g = expression.clamp(g, least, most)
    if BY_UNIT in steps:
        g = g * UNIT_SCALE
    return g * scale if "scale" in steps else g


def possible_steps(clipping: Clipping, penalties: Penalties, is_scaled: bool) -> frozenset[str]:
    """Return all the steps that these options may ask of ``adjusted``."""
    by_norm = clipping.adaptive_clipping, clipping.max_gradient_norm, clipping.max_global_norm
    wanted = {
        "unscale": is_scaled,
        "l1": penalties.weight_l1,
        "l2": penalties.weight_l2,
        "most": clipping.max_gradient_elem,
        BY_UNIT: clipping.adaptive_clipping,
        "scale": any(by_norm),
    }
    return frozenset(name for name, is_on in wanted.items() if is_on)


@dataclass(frozen=True)
class Formula:
    """A rule together with all that the options add to it. It determines a kernel's code.

    With ``decays_weights`` the weights shrink, as in AdamW. With ``adds_decay``, the decay joins
    the clipped gradient instead, as in torch's other optimizers.
    """

    rule: Rule
    has_momentum: bool
    nesterov: bool
    steps: frozenset[str] = frozenset()
    decays_weights: bool = False
    has_average: bool = False
    adds_decay: bool = False
    in_bfloat16: bool = False  # Whether the products that come with the kernel may be.

    @classmethod
    def of(
        cls, rule: str, options: OptimizerOptions, steps: frozenset[str] = frozenset()
    ) -> "Formula":
        has_momentum = options.momentum > 0
        nesterov = options.nesterov and has_momentum
        decays = RULES[rule].decays_weights or options.decoupled_weight_decay
        return cls(RULES[rule], has_momentum, nesterov, steps, decays, options.average > 0)

    @classmethod
    def of_stage(cls, options: StageOptions) -> "Formula":
        is_scaled = options.amp.precision == "fp16"
        steps = possible_steps(options.clipping, options.penalties, is_scaled)
        formula = cls.of(options.rule, options.optimizer, steps)
        return replace(formula, in_bfloat16=options.amp.precision == "bf16")

    @property
    def state(self) -> tuple[str, ...]:
        """The names of the state's slots."""
        added = {"velocity": self.has_momentum, AVERAGE: self.has_average}
        return *self.rule.state, *(name for name, is_on in added.items() if is_on)

    @property
    def for_the_rest(self) -> "Formula | None":
        """The formula for the other parameters, if this rule updates only matrices and biases."""
        if (rule := self.rule.for_the_rest) is None:
            return None
        return replace(self, rule=rule, has_momentum=False, nesterov=False)

    def scalars(
        self, options: OptimizerOptions, learning_rate: float, update: int
    ) -> tuple[float, ...]:
        """Return the scalars that follow the ``Adjustment``. Updates are numbered from 1.

        The last scalar says whether to ``flush`` the state after this update.
        """
        if self.rule.rate:
            learning_rate = self.rule.rate(options, learning_rate)
        kept = 1 - learning_rate * options.weight_decay
        decay = options.weight_decay if self.adds_decay else kept
        own = self.rule.scalars(options, learning_rate, update)
        joining = max(1 - options.average, _AVERAGE_POWER / (update + _AVERAGE_POWER - 1))
        return options.momentum, decay, joining, *own, float(update % FLUSH_EVERY_UPDATES == 0)

    @cached_property
    def scalar_count(self) -> int:
        return len(UNADJUSTED) + len(self.scalars(OptimizerOptions(), 1.0, 1))

    def assignments(self, g: Expr) -> Assignments:
        """Return the new weights and state.

        With momentum, ``v ← μv - d`` and then ``w ← w + v``. With Nesterov's, ``w ← w + μv - d``.
        """
        numbers = range(len(UNADJUSTED), self.scalar_count - 1)
        momentum, decay, joining, *scalars = map(scalar, numbers)
        g = g + decay * _WEIGHTS if self.adds_decay else g
        old = [array(1 + slot) for slot in range(len(self.state))]
        step, *new = self.rule.step(g, *old[: len(self.rule.state)], *scalars)
        w = _WEIGHTS * decay if self.decays_weights else _WEIGHTS
        if self.has_momentum:
            new.append(velocity := momentum * old[len(new)] - step)
            w = w - step + momentum * velocity if self.nesterov else w + velocity
        else:
            w = w - step
        if self.has_average:
            new.append(lerp(old[-1], w, joining))
        return {_WEIGHTS: w} | dict(zip(old, new, strict=True))

    def flush(self, dtype: torch.dtype) -> Assignments:
        """Return assignments that zero state before it turns denormal, which CPUs are slow at."""
        least = _MARGIN * torch.finfo(dtype).tiny
        return {
            array(slot): hardshrink(array(slot), least ** (1 / _DECAYING[name]))
            for slot, name in enumerate(self.state, start=1)
            if name in _DECAYING
        }
