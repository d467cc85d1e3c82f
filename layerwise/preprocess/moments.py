"""The weighted mean and spread of each column, gathered a piece of the data at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import warn
from .scaling import Scale

RowWeights = NDArray[np.float64] | None

# Rounding alone gives a constant column a spread of this share of its mean. Half precision gets no
# margin for sums, because real values may differ in only its last bits.
_ROUNDING = {"float32": 2.0**-22, "float16": 2.0**-11, "bfloat16": 2.0**-8}
_FINEST = 1e-13
_FLOAT32_RESOLVES = 1e-5  # Below this share of the mean, float32 blurs a spread by over 1%.


class Moments:
    """The weighted mean and squared deviation of each column, accumulated chunk by chunk."""

    def __init__(self, columns: int, dtypes: Sequence[str] = ("float64",)) -> None:
        self._rounding = np.array([_ROUNDING.get(name, _FINEST) for name in dtypes])
        self.weight = np.zeros(columns)
        self.mean = np.zeros(columns)
        self.squares = np.zeros(columns)

    def add(self, values: NDArray[Any], given: RowWeights) -> None:
        """Include these values, with the weights ``given`` for their rows."""
        centred = np.array(values, np.float64, order="C").reshape(-1, len(self.mean))
        if given is None:  # This is three times as fast.
            added, mean = np.full_like(self.weight, len(centred)), centred.mean(axis=0)
            centred -= mean
            own_squares = np.einsum("ij,ij->j", centred, centred)
        else:
            weights = broadcast_weights_to(given, values).reshape(centred.shape)
            added = weights.sum(axis=0)
            mean = _ratio((weights * centred).sum(axis=0), added)
            own_squares = (weights * (centred - mean) ** 2).sum(axis=0)
        share, shift = _ratio(added, self.weight + added), mean - self.mean
        self.squares += own_squares + shift**2 * share * self.weight
        self.mean += shift * share
        self.weight += added

    def is_constant(self) -> NDArray[np.bool_]:
        """Return whether each column's spread is no more than the rounding of its mean."""
        rounding = self._rounding * np.abs(self.mean)
        # Values so large that floats step by whole numbers, such as seconds, really do differ.
        rounding = np.where(rounding < 0.25, rounding, _FINEST * np.abs(self.mean))
        return np.asarray(self.spread() <= rounding)

    def scale(self) -> Scale:
        """Return the scale that standardizes the columns.

        A constant column is only centred, unless its rounding errors are large enough to matter.
        """
        spread, is_constant, size = self.spread(), self.is_constant(), np.abs(self.mean)
        is_doubtful = is_constant & (spread > self._rounding * size / 2 + _FINEST * size)
        if is_doubtful.any():
            warn(
                f"column {is_doubtful.argmax()} differs only in the last bits of its dtype, and is "
                "taken for a constant. If it really varies, subtract its mean, or use float64."
            )
        is_fine = (self._rounding == _FINEST) & ~is_constant & (spread < _FLOAT32_RESOLVES * size)
        spread = np.where(is_constant, np.maximum(1, 1e3 * spread), spread)
        return Scale(self.mean, spread, needs_float64=bool(is_fine.any()))

    def spread(self) -> NDArray[np.float64]:
        """Return the standard deviation of each column."""
        return np.asarray(np.sqrt(_ratio(self.squares, self.weight)))


def _ratio(top: NDArray[Any], bottom: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(top / np.where(bottom > 0, bottom, 1))


def finest(dtypes: Sequence[str]) -> str:
    """Return the dtype that rounds least."""
    return min(dtypes, key=lambda name: _ROUNDING.get(name, 0))


def broadcast_weights_to(weights: RowWeights, values: NDArray[Any]) -> NDArray[Any]:
    """Return a weight for each value. Weights of another shape count by their row's mean."""
    if weights is None:
        return np.broadcast_to(1.0, values.shape)
    if weights.shape != values.shape[: weights.ndim]:
        weights = weights.reshape(len(weights), -1).mean(axis=1)
    padded = weights.reshape(*weights.shape, *[1] * (values.ndim - weights.ndim))
    return np.broadcast_to(padded, values.shape)
