"""Statistics of the data itself: its scale, and its mean weight."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import warn
from ..preprocess.scaling import Scale
from .examples import Examples
from .fields import Inputs, RowWeights, spread_over
from .loading.order import representative_rows, spread_evenly
from .streams import STREAMED_BATCHES, Data, Stream
from .targets import Targets

SAMPLED_ROWS = 16
# The spread, beside the mean, that rounding alone gives a constant. Sums add to it, but so few
# digits as half precision has may be all that real values differ in.
_ROUNDING = {"float32": 2.0**-22, "float16": 2.0**-11, "bfloat16": 2.0**-8}
_FINEST = 1e-13
_FLOAT32_RESOLVES = 1e-5  # A spread, beside the mean, that it rounds by under a hundredth.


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
        if given is None:  # In a third of the time.
            added, mean = np.full_like(self.weight, len(centred)), centred.mean(axis=0)
            centred -= mean
            own_squares = np.einsum("ij,ij->j", centred, centred)
        else:
            weights = spread_over(given, values).reshape(centred.shape)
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
        # Where floats are whole numbers, as with years or seconds, each step is meant.
        rounding = np.where(rounding < 0.25, rounding, _FINEST * np.abs(self.mean))
        return np.asarray(self.spread() <= rounding)

    def scale(self) -> Scale:
        """Return the scale that standardizes the columns. Constant ones are centred, and shrunk if
        their rounding would be more than a thousandth."""
        spread, is_constant, size = self.spread(), self.is_constant(), np.abs(self.mean)
        if (
            is_doubtful := is_constant & (spread > self._rounding * size / 2 + _FINEST * size)
        ).any():
            warn(
                f"column {is_doubtful.argmax()} differs only in the last bits of its dtype, and is "
                "taken for a constant. If it is none, subtract its mean, or keep it in float64."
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


def bad_size(data: Examples, field: Inputs | Targets) -> float | None:
    """Return the size of the largest column in a sample of the field, if that is far from 1."""
    if field is data.x and data.x.network.vocabulary:
        return None
    sums, count = np.zeros(1), 0
    for some in data.pieces(spread_evenly(SAMPLED_ROWS, data.rows)):
        if isinstance(field, Inputs):
            values = field.values(some)
        else:
            values = field.values(some, data.weights(some))
        sample = values.astype(np.float64)
        sizes = np.abs(sample, out=sample).reshape(-1, sample.shape[-1])
        sums, count = sums + sizes.sum(axis=0), count + len(sizes)
    typical = float(sums.max()) / count
    return typical if typical > 20 or 0 < typical < 1e-3 else None


def warn_if_badly_scaled(data: Examples) -> None:
    """Warn if a sample of the inputs is far from unit size."""
    if typical := bad_size(data, data.x):
        warn(
            f"the inputs are badly scaled: their largest column is around {typical:.3g}, and "
            "training works best near 1. Build the model with standardize=True, or scale them."
        )


def mean_weight(data: Data, train_batches: int | None = None) -> float | None:
    """Return the mean weight of a row; ``None`` without weights, or for data that may not end.

    Of a stream whose epochs have ``train_batches``, it reads no more than an epoch or 100 batches.
    """
    limit = None
    if isinstance(data, Stream):
        if not data.has_passes or (train_batches and not data.length):
            return None
        limit = train_batches and max(train_batches, STREAMED_BATCHES) * data.rows
    if not data.first.has_weights:
        return None
    weight = count = 0.0
    for part, rows, size in representative_rows(data, limit, key=("weights",)):
        weight, count = weight + part.total_weight(rows), count + size
    return weight / count or None
