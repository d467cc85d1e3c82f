"""What is learned by looking at the data itself: its scale, and its fingerprint."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import warn
from ..network.scaling import Scale, Scaling
from ..network.state import ModelState
from ..storage.tiles import tiles
from .examples import Examples
from .order import spread_evenly

_SAMPLED_ROWS = 16


class Moments:
    """The weighted mean and squared deviation of each column, gathered piece by piece."""

    def __init__(self, columns: int) -> None:
        self.weight = np.zeros(columns)
        self.mean = np.zeros(columns)
        self.squares = np.zeros(columns)

    def add(self, values: NDArray[Any], weights: NDArray[np.float64] | None) -> None:
        weights = np.broadcast_to(1.0 if weights is None else weights, values.shape)
        values = np.ascontiguousarray(values, np.float64)
        added = weights.sum(axis=0)
        mean = _ratio((weights * values).sum(axis=0), added)
        share, shift = _ratio(added, self.weight + added), mean - self.mean
        self.squares += (weights * (values - mean) ** 2).sum(
            axis=0
        ) + shift**2 * share * self.weight
        self.mean += shift * share
        self.weight += added

    def is_constant(self) -> NDArray[np.bool_]:
        """Whether a column's spread is no more than the rounding of its mean."""
        return self._spread() <= 1e-13 * np.abs(self.mean)

    def scale(self) -> Scale:
        return Scale(self.mean, np.where(self.is_constant(), 1.0, self._spread()))

    def _spread(self) -> NDArray[np.float64]:
        return np.asarray(np.sqrt(_ratio(self.squares, self.weight)))


def _ratio(top: NDArray[Any], bottom: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(top / np.where(bottom > 0, bottom, 1))


def learn_scaling(model: ModelState, data: Examples) -> Scaling:
    first, last = model.network.layers[0], model.network.layers[-1]
    # A bounded output could not reach standardized targets, and distributions must stay such.
    scales_targets = (
        not model.is_classifier and last.spec.activation == "linear" and model.loss.name != "xe"
    )
    inputs, targets = Moments(first.size), Moments(last.size)
    for rows in tiles((data.rows, max(first.size, last.size))):
        weights = data.weights(rows)
        inputs.add(data.inputs(rows), None if weights is None else weights.mean(1, keepdims=True))
        if scales_targets:
            targets.add(data.targets(rows, weights), weights)
    return Scaling(inputs.scale(), targets.scale() if scales_targets else None)


def warn_if_badly_scaled(data: Examples) -> None:
    sample = data.inputs(spread_evenly(_SAMPLED_ROWS, data.rows))
    typical = float(np.abs(sample.astype(np.float64)).mean(axis=0).max())
    if typical > 20 or 0 < typical < 1e-3:
        warn(
            f"the inputs are badly scaled: their largest column is around {typical:.3g}, and "
            "training works best near 1. Build the model with standardize=True, or scale them."
        )


def fingerprint(data: Examples) -> dict[str, Any]:
    """The number of rows and a hash of some, the same in whatever form they are kept."""
    rows = spread_evenly(_SAMPLED_ROWS, data.rows)
    weights = data.weights(rows)
    checksum = hashlib.sha256()
    for part in data.inputs(rows), data.targets(rows, weights), weights:
        if part is not None:
            with np.errstate(over="ignore"):
                checksum.update(part.astype("<f4").tobytes())
    return {"rows": data.rows, "sample": checksum.hexdigest()}
