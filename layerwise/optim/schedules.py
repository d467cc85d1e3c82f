"""The learning rate of each update."""

import math

from ..errors import ConfigurationError
from ..options.groups import OptimizerOptions


def factors(
    options: OptimizerOptions, updates_done: int, total_updates: int, halvings: int
) -> tuple[float, float]:
    """Return the factors of the warm-up and of the schedule on the next update's rate."""
    warmup = min(1.0, (updates_done + 1) / options.warmup_steps) if options.warmup_steps else 1.0
    is_halved = options.schedule == "plateau"
    return warmup, 0.5**halvings if is_halved else _factor(options, updates_done, total_updates)


def _factor(options: OptimizerOptions, updates_done: int, total_updates: int) -> float:
    if options.schedule is None:
        return 1.0
    if isinstance(options.schedule, str):
        return 0.5 * (1 + math.cos(math.pi * min(1.0, updates_done / total_updates)))
    given = options.schedule(updates_done)
    factor = float(given) if hasattr(given, "__float__") else math.nan
    if not 0 <= factor < math.inf:
        raise ConfigurationError(
            f"schedule gave {given!r} after {updates_done} updates; it must give 0 or more."
        )
    return factor
