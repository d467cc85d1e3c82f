"""A step is two functions of tensors, with one read from the device between them.

``backward`` over each piece and then ``measure`` make up the first, and ``apply`` is the second.
Neither waits for the device, so both can be recorded and replayed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .. import seeds
from ..network.context import Access
from ..network.graph import Network
from ..network.objective import Objective, Piece
from ..network.parameters import Parameter
from ..optim.kernel import Kernel, Scalars
from ..optim.state import Group
from ..optim.updater import Updater
from ..planning.stages import Stage
from ..stats import Stats
from ..storage.gradient import Gradient


@dataclass(frozen=True, kw_only=True)
class Step:
    """A stage's step, on one set of ``gradients``, which ``access`` and ``updater`` share."""

    stage: Stage
    objective: Objective
    segments: Sequence[Network]
    gradients: dict[Parameter, Gradient]
    access: Access
    updater: Updater
    kernel: Kernel
    groups: Sequence[Group]

    def backward(
        self,
        piece: Piece,
        stats: Stats,
        key: seeds.Key,
        scale: float,
        first_row: int = 0,
        at_high_water: Callable[[], None] = lambda: None,
    ) -> None:
        """Add the piece's sums to ``stats``, and ``scale`` times its gradient to ``gradients``."""
        self.stage.kind_of_pass(
            objective=self.objective,
            piece=piece,
            access=self.access,
            stats=stats,
            tap=self.stage.noise.tap(key, first_row),
            key=key,
            first_row=first_row,
        ).train(self.segments, scale, at_high_water)

    def measure(self, stats: Stats, loss_scale: float) -> None:
        """Add all that the host must know of the whole batch's gradient."""
        self.updater.measure(stats, loss_scale)
        if self.stage.options.monitoring.monitor_gradients:
            self.updater.clipper.measure_unclipped(stats, loss_scale)
        stats.pack()

    def apply(self, scalars: Scalars) -> None:
        self.updater.apply([(group, self.kernel, scalars) for group in self.groups])

    def clear(self) -> None:
        for gradient in self.gradients.values():
            gradient.clear()
