"""Puts a stage's rows on its device: as they are, or as the outputs of its frozen layers."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..backend import devices, modes
from ..data.examples import Examples
from ..data.loading.batches import Loader, is_slow
from ..data.loading.order import representative_rows
from ..data.sources.readers import Rows, indices, subset
from ..data.streams import Data
from ..network.context import Context
from ..network.micro_batch import MicroBatch
from ..planning.job import Job
from ..storage.store import Store
from .events import Event
from .peers import Peers
from .workspace import Workspace


class StageData:
    """The training or the validation data of one stage, with its cache of frozen features.

    The stage uses ``count`` representative rows, or by default all of them.
    """

    def __init__(
        self,
        job: Job,
        workspace: Workspace,
        peers: Peers | None,
        data: Data,
        count: int | None = None,
    ) -> None:
        self._job, self._workspace, self._peers, self.data = job, workspace, peers, data
        is_fixed = isinstance(data, Examples) and not data.may_vary
        self._cacheable = next(representative_rows(data, count)) if is_fixed else None
        self._caches: list[Store] = []
        self._cached_rows = 0
        stage, is_host = workspace.stage, workspace.model.device == devices.HOST
        self.needs_preparing = bool(stage.frozen or stage.reconstructs or not is_host)

    def loader(self) -> Loader:
        """Return the loader that the current plan calls for."""
        workspace = self._workspace
        modules = *workspace.frozen.module_layers, *workspace.network.module_layers
        has_random_loss = is_slow(self.data) and self._job.has_random_loss
        return Loader(
            micro_batch=workspace.choices.micro_batch,
            row_elements=math.prod(self.data.first.x.shape),
            headroom=workspace.plan.headroom,
            with_inputs=not self._caches,
            prefetch=workspace.stage.options.memory.prefetch,
            shard=self._peers.shard if self._peers else None,
            # The data may draw from the same global generator, so it must not be read meanwhile.
            calls_in_turn=has_random_loss or any(layer.draws for layer in modules),
        )

    def prepare(self, batch: MicroBatch) -> MicroBatch:
        """Move a loaded micro-batch to the device, with the stage's own inputs and targets."""
        stage, model = self._workspace.stage, self._workspace.model
        if batch.rows is None:
            return batch
        if stage.frozen:
            if self._caches:
                features = self._look_up(batch.rows)
            else:
                features = self._compute(batch.inputs[0].to(model.device))
            batch = batch._replace(inputs=()).to(model.device)._replace(inputs=features)
        else:
            batch = batch.to(model.device)
        if not stage.reconstructs:
            return batch
        targets = [self._workspace.network.bind_inputs(batch.inputs)[stage.reconstructs]]
        weighs_inputs = model.is_autoencoder and not stage.frozen
        weights = batch.weights if weighs_inputs else batch.row_weights()
        return batch._replace(targets=targets, weights=weights)

    def fill_cache(self) -> Iterator[Event]:
        """Compute the frozen layers' outputs, if the plan caches them.

        It yields after each micro-batch, and can go on after a failure.
        """
        workspace, network = self._workspace, self._workspace.network
        if not (workspace.choices.cached_features and self._cacheable):
            return
        data, rows, size = self._cacheable
        for entry in network.entries[len(self._caches) :]:
            shape = size, *data.x.output_shapes[entry.out]
            self._caches.append(workspace.allocate("features", shape, network.dtype_of(entry)))
        while (done := self._cached_rows) < size:
            span = slice(done, min(size, done + workspace.choices.micro_batch))
            self._cache(span, self._compute(data.x.read(subset(rows, span))))
            yield Event.PAUSE

    def _cache(self, span: slice, features: list[Tensor]) -> None:
        for cache, values in zip(self._caches, features, strict=True):
            cache.write(span, values)
        self._cached_rows = span.stop

    def _compute(self, inputs: Tensor) -> list[Tensor]:
        frozen, context = self._workspace.frozen, Context(self._workspace.eval_access())
        with modes.computing(self._workspace.model.device, with_gradients=False):
            values = frozen.forward(frozen.bind_inputs([inputs]), context)
        return [values[name] for name in frozen.outputs]

    def _look_up(self, rows: Rows) -> list[Tensor]:
        assert self._cacheable is not None
        positions = indices(rows)
        if not isinstance(self._cacheable.rows, slice):
            positions = np.searchsorted(self._cacheable.rows, positions)
        index, device = torch.from_numpy(positions), self._workspace.model.device
        return [cache.read(index, device) for cache in self._caches]
