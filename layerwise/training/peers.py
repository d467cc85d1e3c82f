"""What a stage exchanges with the other processes of a shared run."""

from ..checkpoint.progress import StageProgress
from ..distributed.balancing import LoadBalancer, Shard
from ..distributed.broadcast import broadcast_stores
from ..distributed.gradients import all_reduce_batch
from ..distributed.group import ProcessGroup
from ..network.stats import MetricSums, Stats
from ..planning.layout import Sharding
from .workspace import Workspace


class Peers:
    """One stage's link to the other processes. A run in a single process has none."""

    def __init__(
        self, group: ProcessGroup, sharding: Sharding, workspace: Workspace, progress: StageProgress
    ) -> None:
        self._group, self._sharding = group, sharding
        self._workspace, self._progress = workspace, progress
        self._balancer = LoadBalancer(group, sharding.ratios, workspace.model.device)

    @property
    def shard(self) -> Shard:
        """This process's part of each batch."""
        return self._balancer.shard

    def start_batch(self) -> None:
        self._balancer.start()

    def all_reduce(self, sums: MetricSums | None, stats: Stats) -> MetricSums | None:
        """Turn this process's gradients and sums into those of the whole batch."""
        workspace, step = self._workspace, self._workspace.step
        assert step
        self._balancer.mark()
        sums = all_reduce_batch(
            self._group,
            f"update {self._progress.updates + 1} of {workspace.stage}",
            step.gradients,
            sums and sums.with_sums(stats.read()),
            device=workspace.model.device,
            factor_dtype=step.access.half or workspace.model.dtype,
            tile_elements=workspace.choices.tile_elements,
            needed_bytes=workspace.plan.footprint.exchange,
        )
        self._balancer.mark()
        return sums

    def rebalance(self, batch_rows: int) -> bool:
        """Adjust the shards after a batch. Return whether they were still being measured."""
        if self._balancer.ratios is not None:
            return False
        self._balancer.finish(batch_rows)
        self._sharding.ratios = self._balancer.ratios
        return True

    def broadcast_weights(self) -> None:
        """Give every process the main one's weights and averages, in case they have drifted."""
        workspace = self._workspace
        stores = {param.name: param.store for param in workspace.network.changing_params}
        stores |= {f"average/{x.name}": store for x, store in workspace.averages().items()}
        broadcast_stores(self._group, stores)
