"""The step of a model: the passes over a batch, and then the update of ``optim/updater.py``.

Only ``check`` waits for the device. What comes before it (``backward`` over each micro-batch, then
``measure``) and what comes after it (``apply``) can therefore be recorded and replayed.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ..algorithms.stage import Stage
from ..core import seeds
from ..network.context import ParameterAccess
from ..network.graph import Network
from ..network.micro_batch import MicroBatch
from ..network.objective import Objective
from ..network.parameters import Parameter
from ..network.stats import MetricSums, Stats
from ..optim.formula import Formula
from ..optim.kernels.base import Kernel, Scalars
from ..optim.penalties import WEIGHT_PENALTY
from ..optim.state import Group
from ..optim.updater import RateGroup, Updater
from ..options.groups import OptimizerOptions
from ..storage.gradient import Gradient


@dataclass(frozen=True, kw_only=True)
class Step:
    """A stage's step. The passes fill ``gradients`` through ``access``; ``updater`` reads them."""

    stage: Stage
    objective: Objective
    segments: Sequence[Network]
    gradients: dict[Parameter, Gradient]
    access: ParameterAccess
    updater: Updater
    groups: Sequence[tuple[Group, Kernel]]

    def backward(
        self,
        batch: MicroBatch,
        stats: Stats,
        key: seeds.Key,
        scale: float,
        on_peak_memory: Callable[[], None] = lambda: None,
    ) -> None:
        """Run the forward and backward passes over one micro-batch.

        They add the losses to ``stats``, and ``scale`` times their gradient to ``gradients``.
        """
        hook = self.stage.noise.hook(key, batch.first_row)
        passes = self.stage.kind_of_pass(self.objective, batch, self.access, stats, hook, key)
        passes.train(self.segments, scale, on_peak_memory)

    def measure(self, stats: Stats, loss_scale: float) -> None:
        """Add the norms of the whole batch's gradient to ``stats``, and pack them for the read."""
        self.updater.measure(stats, loss_scale)
        if self.stage.options.monitoring.monitor_gradients:
            self.updater.clipper.measure_unclipped(stats, loss_scale)
        stats.pack()

    @cached_property
    def param_groups(self) -> list[tuple[Formula, OptimizerOptions, list[Parameter]]]:
        """The parameters, grouped by formula and learning rate, with each group's options."""
        found = defaultdict[tuple[Formula, float], list[Parameter]](list)
        for group, kernel in self.groups:
            for param in group.params:
                found[kernel.formula, self.stage.learning_rate_of(param)].append(param)
        options = self.stage.options.optimizer
        return [
            (x, replace(options, learning_rate=rate), some) for (x, rate), some in found.items()
        ]

    def check(
        self,
        sums: MetricSums,
        stats: Stats,
        schedule: tuple[float, float],
        loss_scale: float,
        number: int,
    ) -> Mapping[Parameter, Scalars] | None:
        """Read ``stats`` into ``sums``, and return the scalars for update ``number``.

        Return ``None`` if the loss or a gradient is not finite.
        """
        warmup, factor = schedule
        groups = [
            RateGroup(formula, options, options.learning_rate * warmup * factor, number, params)
            for formula, options, params in self.param_groups
        ]
        values, scalars = self.updater.check(stats, groups, loss_scale)
        sums.with_sums(values).penalty += values[WEIGHT_PENALTY] * sums.weight
        if scalars is None or not math.isfinite(sums.err + sums.penalty):
            return None
        if self.stage.options.monitoring.monitor_gradients:
            for param in self.gradients:
                sums.monitor(f"grad({param.name})", values[param] * sums.weight)
        return scalars

    def apply(self, scalars: Mapping[Parameter, Scalars]) -> None:
        """Update the weights and the optimizer's state."""
        self.updater.apply(self.groups, scalars)

    def clear(self) -> None:
        """Zero the gradients."""
        for gradient in self.gradients.values():
            gradient.clear()
