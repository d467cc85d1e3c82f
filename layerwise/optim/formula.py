"""A rule with its kind of momentum: all that decides the code which updates a tile."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..options.groups import Stepping
from .rules import RULES, Rule, Step

# The state that decays where the gradient is 0, and the power in which rules use it.
_DECAYING = {"mean": 2, "square": 1, "step_square": 1, "velocity": 1}
# Room above the denormal floats, for what decays between two flushes.
_MARGIN = 1e4


@dataclass(frozen=True)
class Formula:
    rule: Rule
    has_momentum: bool
    nesterov: bool

    @classmethod
    def of(cls, rule: str, options: Stepping) -> "Formula":
        return cls(RULES[rule], options.momentum > 0, options.nesterov and options.momentum > 0)

    @property
    def state(self) -> tuple[str, ...]:
        return (*self.rule.state, "velocity") if self.has_momentum else self.rule.state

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
            _subtract(w, step)
            return
        velocity = _subtract(state[-1].mul_(momentum), step)
        if self.nesterov:
            _subtract(_subtract(w, step), (-momentum, velocity, None))
        else:
            w.add_(velocity)

    def flush(self, state: Sequence[Tensor]) -> None:
        """Zero what would decay into denormal floats, on which CPUs are many times slower."""
        for name, tile in zip(self.state, state, strict=True):
            if name not in _DECAYING:
                continue
            limit = (_MARGIN * torch.finfo(tile.dtype).tiny) ** (1 / _DECAYING[name])
            torch.hardshrink(tile, limit, out=tile)


def _subtract(target: Tensor, step: Step) -> Tensor:
    size, direction, scale = step
    if isinstance(size, Tensor):  # Under the compiler, which fuses it anyway.
        return target.sub_(size * direction if scale is None else size * direction * scale)
    if scale is None:
        return target.add_(direction, alpha=-size)
    return target.addcmul_(direction, scale, value=-size)
