"""Surveys the inputs or the targets, and chooses the scale that suits them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .moments import Moments, RowWeights, broadcast_weights_to, finest
from .scaling import Scale

_SAMPLE_VALUES, _SAMPLE_ROWS = 2**17, 2048
_SIGNAL_FROM_COLUMNS = 32
_LIMIT = 4.0  # In spreads. Normally distributed values hardly ever pass it.


class Survey:
    """The moments of each column, and a sample of its rows from all over the data."""

    def __init__(self, columns: int, dtypes: Sequence[str]) -> None:
        # In a table of sequences the dtypes belong to time steps, so the finest one is used.
        self.moments = Moments(columns, dtypes if len(dtypes) == columns else [finest(dtypes)])
        self._room = min(_SAMPLE_ROWS, max(16, _SAMPLE_VALUES // columns))
        self._least, self._most = np.full(columns, np.inf), np.full(columns, -np.inf)
        self.sample, self._seen, self._stride = np.empty((0, columns)), 0, 1

    def add(self, values: NDArray[Any], weights: RowWeights) -> None:
        self.moments.add(values, weights)
        rows = values.reshape(-1, self.sample.shape[1])
        if weights is not None:
            rows = rows[broadcast_weights_to(weights, values).reshape(rows.shape).all(axis=1)]
            values = values[weights.reshape(len(weights), -1).any(axis=1)]
        if len(values):
            axes = tuple(range(values.ndim - 1))
            self._least = np.minimum(self._least, values.min(axis=axes))
            self._most = np.maximum(self._most, values.max(axis=axes))
        # The sample takes every n-th row. When it is full, n doubles and half of it is dropped.
        first, self._seen = self._seen, self._seen + len(rows)
        while self._seen > self._room * self._stride:
            self.sample, self._stride = self.sample[::2], 2 * self._stride
        if len(taken := rows[-first % self._stride :: self._stride]):
            self.sample = np.concatenate([self.sample, taken])

    def is_constant(self) -> NDArray[np.bool_]:
        """Return whether each column is constant, even at the steps that have no weight."""
        is_narrow = self._most - self._least <= 2**-7 * np.abs(self.moments.mean)
        return np.asarray(self.moments.is_constant() & is_narrow)

    def scale(self, is_auto: bool, limits_outliers: bool) -> Scale:
        """Return the scale that standardizes each column. With ``is_auto``, a signal's columns
        share one spread instead."""
        scale = self.moments.scale()
        if is_auto and self._is_signal():
            return self._with_shared_spread(scale)
        if not limits_outliers:
            return scale
        return replace(self._without_outliers(self._with_flags_kept_small(scale)), limit=_LIMIT)

    def _is_signal(self) -> bool:
        """Return whether the columns are one quantity along an axis, as pixels or a spectrum are.

        Neighbours then vary together, and by about as much.
        """
        if self.sample.shape[1] < _SIGNAL_FROM_COLUMNS or len(self.sample) < 8:
            return False
        centred = self.sample - self.sample.mean(axis=0)
        norms = np.linalg.norm(centred, axis=0)
        if (both_vary := (norms[1:] > 0) & (norms[:-1] > 0)).mean() < 0.25:
            return False
        left, right = norms[:-1][both_vary], norms[1:][both_vary]
        together = np.einsum("ij,ij->j", centred[:, :-1], centred[:, 1:])[both_vary] / left / right
        are_alike = np.maximum(left, right) < 2 * np.minimum(left, right)
        return bool(np.median(together) > 0.3 and are_alike.mean() > 0.75)

    def _with_shared_spread(self, scale: Scale) -> Scale:
        """Return the scale with one spread for all, so that quiet columns stay quiet."""
        spreads = self.moments.spread()
        # A stray column in other units neither sets that spread, nor swamps the others.
        usual = spreads.clip(max=4 * np.quantile(spreads[spreads > 0], 0.9))
        return replace(scale, spread=np.maximum(np.sqrt(np.mean(usual**2)), spreads / 8))

    def _with_flags_kept_small(self, scale: Scale) -> Scale:
        """Scale each column that has only two values so that they end up 2 apart.

        Standardized, a rare flag would be huge, and a net would learn its few rows by heart.
        """
        with np.errstate(invalid="ignore", over="ignore"):
            widest = np.sqrt((scale.mean - self._least) * (self._most - scale.mean))
        is_flag = (self.moments.spread() > 0.999 * widest) & ~self.moments.is_constant()
        half = (self._most - self._least) / 2
        return replace(scale, spread=np.where(is_flag, half, scale.spread))

    def _without_outliers(self, scale: Scale) -> Scale:
        """Where a few outliers make up a column's spread, scale it by its other values."""
        if len(self.sample) < 32:
            return scale
        ends = np.sort(self.sample, axis=0)[[cut := 1 + len(self.sample) // 100, -1 - cut]]
        bulk = self.sample.clip(*ends)
        mean, spread = bulk.mean(axis=0), bulk.std(axis=0)
        is_swamped = (ends[0] < ends[1]) & (scale.spread > 3 * spread)
        mean = np.where(is_swamped, mean, scale.mean)
        return replace(scale, mean=mean, spread=np.where(is_swamped, spread, scale.spread))
