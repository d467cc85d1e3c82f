"""Puts a stage's rows on its device: as they are, or as the outputs of its frozen layers."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from .. import devices
from ..datasets.deliveries import Delivery, Reading, Share
from ..datasets.examples import Examples, row_count, subset
from ..datasets.order import Portion, overview
from ..datasets.readers import Rows
from ..datasets.streams import Data
from ..network.context import Context
from ..network.objective import Piece
from ..planning.housing import StagePlan
from ..storage.store import Store
from ..storage.tiles import spans
from .events import Event
from .shares import Balance
from .workspace import Workspace


class Feed:
    """The stage asks only for the ``count`` rows of the data's overview; by default, for any."""

    def __init__(
        self, work: Workspace, balance: Balance, data: Data, count: int | None = None
    ) -> None:
        self._balance = balance
        self._work, self._row_inputs = work, math.prod(data.first.x.shape)
        is_fixed = isinstance(data, Examples) and not data.may_vary
        self._cacheable = next(overview(data, count)) if is_fixed else None
        self._caches: list[Store] = []
        self._cached_rows = 0
        self._reading: tuple[StagePlan, Share, Reading] | None = None

    @property
    def reading(self) -> Reading:
        """The same object for as long as the plan and this process's share stand."""
        plan, share = self._work.plan, self._balance.share
        if not (self._reading and self._reading[0] is plan and self._reading[1] is share):
            choices, prefetch = plan.layout.choices, self._work.stage.options.memory.prefetch
            most_inputs = choices.micro_batch * self._row_inputs * plan.headroom
            reading = Reading(choices.micro_batch, not self._caches, prefetch, most_inputs, share)
            self._reading = plan, share, reading
        return self._reading[2]

    def may_replay(self, delivery: Delivery) -> bool:
        """Whether it is a whole batch, of a size for which the plan has room to record a step."""
        layout, inputs = self._work.plan.layout, delivery.piece.inputs
        is_whole = layout.replays and delivery.is_last and not delivery.first_row
        most_inputs = layout.choices.micro_batch * self._row_inputs
        return is_whole and (not inputs or inputs[0].numel() <= most_inputs)

    def piece(self, delivery: Delivery) -> Piece:
        work, piece = self._work, delivery.piece
        if work.stage.frozen:
            features = self._features(delivery)
            piece = piece._replace(inputs=[]).to(work.model.device)._replace(inputs=features)
        else:
            piece = piece.to(work.model.device)
        if not work.stage.reconstructs:
            return piece
        targets = [work.network.entering(piece.inputs)[work.stage.reconstructs]]
        weighs_inputs = work.model.is_autoencoder and not work.stage.frozen
        return Piece(piece.inputs, targets, piece.weights if weighs_inputs else piece.row_weights())

    def _features(self, delivery: Delivery) -> list[Tensor]:
        if self._caches:
            return self._look_up(delivery.rows)
        return self._compute(delivery.piece.inputs[0].to(self._work.model.device))

    def fill_cache(self) -> Iterator[Event]:
        """If the plan wants one. It pauses after each piece, and can go on after a failure."""
        if not (self._work.choices.cached_features and self._cacheable):
            return
        data, rows = self._cacheable
        self._allocate_caches(self._cacheable)
        for span in spans(row_count(rows), self._work.choices.micro_batch):
            if span.stop > self._cached_rows:
                self._store(span, self._compute(data.x.read(subset(rows, span))))
                self._cached_rows = span.stop
                yield Event.PAUSE

    def _allocate_caches(self, portion: Portion) -> None:
        network = self._work.network
        for entry in network.entries[len(self._caches) :]:
            shape = row_count(portion.rows), *portion.data.x.output_shapes[entry.out]
            self._caches.append(self._work.allocate("features", shape, network.dtype_of(entry)))

    def _store(self, span: slice, features: list[Tensor]) -> None:
        for cache, values in zip(self._caches, features, strict=True):
            cache.write(span, values)

    def _compute(self, inputs: Tensor) -> list[Tensor]:
        frozen, context = self._work.frozen, Context(self._work.reading_access)
        with devices.computing(self._work.model.device, with_gradients=False):
            values = frozen.forward(frozen.entering([inputs]), context)
        return [values[name] for name in frozen.outputs]

    def _look_up(self, rows: Rows) -> list[Tensor]:
        assert self._cacheable is not None
        positions = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        if not isinstance(self._cacheable.rows, slice):
            positions = np.searchsorted(self._cacheable.rows, positions)
        index, device = torch.from_numpy(positions), self._work.model.device
        return [cache.read(index, device) for cache in self._caches]
