"""Gives a stage its rows: as they are, or as the outputs of its frozen layers."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from .. import devices
from ..datasets.examples import Examples, Piece, row_count, subset
from ..datasets.sources import Rows
from ..network.layers import Context
from ..storage.store import Store
from ..storage.tiles import spans
from .workspace import Workspace


class Feed:
    """``rows`` are those of ``data`` that the stage may ask for, in increasing order."""

    def __init__(self, work: Workspace, data: Examples, rows: Rows) -> None:
        self._work, self._data, self._rows = work, data, rows
        self._frozen = work.stage.frozen_network(work.model)
        self._cache: Store | None = None
        self._cached_rows = 0

    def total_weight(self, rows: Rows) -> float:
        return self._data.total_weight(rows)

    def piece(self, rows: Rows) -> Piece:
        if not self._work.stage.frozen:
            return self._data.piece(rows)
        features = self._compute(rows) if self._cache is None else self._look_up(self._cache, rows)
        return self._data.piece(rows, features)

    def fill_cache(self) -> Iterator[None]:
        """If the plan wants one. It pauses after each piece, and can go on after a failure."""
        count = row_count(self._rows)
        if not self._work.choices.cached_features:
            return
        if self._cache is None:
            self._cache = self._work.allocate("features", (count, self._frozen.layers[-1].size))
        for span in spans(count, self._work.choices.micro_batch):
            if span.stop > self._cached_rows:
                self._cache.write(span, self._compute(subset(self._rows, span)))
                self._cached_rows = span.stop
                yield

    def _compute(self, rows: Rows) -> Tensor:
        context = Context(self._work.choices.tile_elements)
        with devices.computing(self._work.model.device, with_gradients=False):
            return self._frozen.forward(self._data.input_tensor(rows), context).value

    def _look_up(self, cache: Store, rows: Rows) -> Tensor:
        positions = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        if not isinstance(self._rows, slice):
            positions = np.searchsorted(self._rows, positions)
        return cache.read(torch.from_numpy(positions), self._work.model.device)
