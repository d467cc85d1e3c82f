"""The learning rate of each update."""

import math
from collections.abc import Callable

from ..core.errors import ConfigurationError
from ..options.groups import OptimizerOptions


def factors(
    options: OptimizerOptions,
    updates_done: int,
    total_updates: int,
    halvings: int,
    time_used: float = 0.0,
) -> tuple[float, float]:
    """Return the factors of the warm-up and of the schedule on the next update's rate.

    ``time_used`` is the share of a time limit that has passed. In its second half, a cosine
    schedule follows the clock if the updates are too slow to finish it.
    """
    if options.schedule == "cosine":
        updates_done_by_clock = (2 * time_used - 1) * total_updates
        share = min(1.0, max(updates_done, updates_done_by_clock) / total_updates)
        factor = 0.5 * (1 + math.cos(math.pi * share))
    elif options.schedule == "plateau":
        factor = 0.5**halvings
    elif callable(options.schedule):
        factor = _call_schedule(options.schedule, updates_done)
    else:
        factor = 1.0
    warmup = min(1.0, (updates_done + 1) / options.warmup_steps) if options.warmup_steps else 1.0
    return warmup, factor


def _call_schedule(schedule: Callable[[int], float], updates_done: int) -> float:
    given = schedule(updates_done)
    factor = float(given) if hasattr(given, "__float__") else math.nan
    if not 0 <= factor < math.inf:
        raise ConfigurationError(
            f"schedule gave {given!r} after {updates_done} updates; it must give 0 or more."
        )
    return factor
