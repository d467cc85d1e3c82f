"""The step: two functions of tensors, with one read from the device between them.

``backward`` over each micro-batch and then ``measure`` make up the first, and ``apply`` is the
second. Neither waits for the device, so both can be recorded and replayed.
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
from ..optim.updater import Updater
from ..options.groups import OptimizerOptions
from ..storage.gradient import Gradient


@dataclass(frozen=True, kw_only=True)
class Step:
    """A stage's step, on one set of ``gradients``, which ``access`` and ``updater`` share."""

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
        """Run the forward and backward passes. They add the sums of the losses to ``stats``, and
        ``scale`` times their gradient to ``gradients``."""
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
        """The parameters by their formula, and by their options, which may differ in the rate."""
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
        """Read ``stats`` into ``sums``, and return the scalars for update ``number``. Return
        ``None`` if the loss or a gradient is not finite."""
        values = stats.read()  # The one wait for the device.
        sums.with_sums(values).penalty += values[WEIGHT_PENALTY] * sums.weight
        if not math.isfinite(sums.err + sums.penalty):
            return None
        rates = [own.learning_rate * schedule[0] * schedule[1] for _, own, _ in self.param_groups]
        if (adjustments := self.updater.check(values, max(rates), loss_scale)) is None:
            return None
        for param in self.gradients if self.stage.options.monitoring.monitor_gradients else ():
            sums.monitor(f"grad({param.name})", values[param] * sums.weight)
        scalars = {}
        for (formula, own, params), rate in zip(self.param_groups, rates, strict=True):
            shared = formula.scalars(own, rate, number)
            scalars.update({param: adjustments[param] + shared for param in params})
        return scalars

    def apply(self, scalars: Mapping[Parameter, Scalars]) -> None:
        """Update the weights and the optimizer's state."""
        self.updater.apply(self.groups, scalars)

    def clear(self) -> None:
        """Zero the gradients."""
        for gradient in self.gradients.values():
            gradient.clear()
