"""Statistics of the data itself: its scale, and its mean weight."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import warn
from ..network.scaling import Scale, Scaling
from ..network.state import ModelState
from .custom_losses import CustomLossTargets
from .examples import Examples
from .fields import Field, RowWeights, spread_over
from .order import representative_rows, spread_evenly
from .streams import STREAMED_BATCHES, Data, Stream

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
        weights = spread_over(given, values).reshape(-1, len(self.mean))
        values = np.ascontiguousarray(values, np.float64).reshape(weights.shape)
        added = weights.sum(axis=0)
        mean = _ratio((weights * values).sum(axis=0), added)
        share, shift = _ratio(added, self.weight + added), mean - self.mean
        own_squares = (weights * (values - mean) ** 2).sum(axis=0)
        self.squares += own_squares + shift**2 * share * self.weight
        self.mean += shift * share
        self.weight += added

    def is_constant(self) -> NDArray[np.bool_]:
        """Return whether each column's spread is no more than the rounding of its mean."""
        rounding = self._rounding * np.abs(self.mean)
        # Where floats are whole numbers, as with years or seconds, each step is meant.
        rounding = np.where(rounding < 0.25, rounding, _FINEST * np.abs(self.mean))
        return np.asarray(self._spread() <= rounding)

    def scale(self) -> Scale:
        """Return the scale that standardizes the columns. Constant ones are centred, and shrunk if
        their rounding would be more than a thousandth."""
        spread, is_constant, size = self._spread(), self.is_constant(), np.abs(self.mean)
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

    def _spread(self) -> NDArray[np.float64]:
        return np.asarray(np.sqrt(_ratio(self.squares, self.weight)))


def _ratio(top: NDArray[Any], bottom: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(top / np.where(bottom > 0, bottom, 1))


def learn_scaling(model: ModelState, data: Data) -> Scaling:
    """Return the mean and spread of the inputs and targets. Those that the model has are kept.

    They are taken for each feature or channel, over all rows, steps and positions.
    """
    first, last, known = model.network.layers[0], model.network.layers[-1], model.scaling
    inputs = (
        None if known.inputs or model.network.vocabulary else _moments_of(data.first.x, first.size)
    )
    scales_targets = _has_targets_to_scale(model)
    targets = None
    if scales_targets and data.first.targets:
        targets = _moments_of(data.first.targets[0], last.size)
    custom = CustomLossTargets(model, data.first)
    row_sets = representative_rows(data, key=("scaling",)) if inputs or targets else ()
    for part, rows, _ in row_sets:
        for some in part.pieces(rows):
            weights = part.weights(some)
            if targets:
                custom.add(part, some, weights)
                targets.add(part.targets[0].values(some, weights), weights)
            if inputs:
                values = part.x.values(some)
                # A weight for each output says nothing of the input in the same column.
                if weights is not None and weights.ndim == values.ndim:
                    weights = weights.mean(axis=-1)
                inputs.add(values, weights)
    of_inputs = _with_indicators(inputs.scale(), model) if inputs else known.inputs
    if scales_targets and model.is_autoencoder and not targets:  # A tied decoder trains anyway.
        return Scaling(of_inputs, custom.allowed(of_inputs) if of_inputs else None)
    if targets and model.is_autoencoder:
        return Scaling(of_inputs, custom.allowed(_with_indicators(targets.scale(), model)))
    return Scaling(of_inputs, custom.allowed(targets.scale()) if targets else known.targets)


def for_borrowed_output(model: ModelState, data: Data) -> Scaling:
    """Return the scaling for training an output layer that came with another model's units.

    They stay if the new targets could be of the same kind.
    """
    old = model.scaling.targets
    fresh = learn_scaling(replace(model, scaling=replace(model.scaling, targets=None)), data)
    if old is None or (new := fresh.targets) is None:
        return model.scaling
    is_near = np.abs(new.mean - old.mean) <= 3 * old.spread
    is_alike = (new.spread <= 3 * old.spread) & (new.spread >= old.spread / 10)
    return replace(model.scaling, targets=old if (is_near & is_alike).all() else new)


def _with_indicators(scale: Scale, model: ModelState) -> Scale:
    """Leave the inputs of categories and gaps at 0 and 1. Standardized, a rare one would be
    huge."""
    if model.names.preparation is None:
        return scale
    flags = model.names.preparation.is_indicator
    return replace(
        scale, mean=np.where(flags, 0, scale.mean), spread=np.where(flags, 1, scale.spread)
    )


def _moments_of(field: Field, columns: int) -> Moments:
    dtypes = field.source.reader.column_dtypes()
    # The columns of a table of sequences are steps, and then the finest dtype holds for all.
    finest = min(dtypes, key=lambda name: _ROUNDING.get(name, 0))
    return Moments(columns, dtypes if len(dtypes) == columns else [finest])


def _has_targets_to_scale(model: ModelState) -> bool:
    """Return whether the scale of the targets is still to be learned, and may be applied.

    A bounded output could not reach standardized targets, and distributions and signs must stay
    what they are.
    """
    last = model.network.layers[-1]
    return (
        not (model.scaling.targets or model.is_classifier)
        and not model.has_trained_output
        and model.losses[0].output == last.out
        and last.spec.activation == "linear"
        and not any(loss.is_one_of("xe", "kl", "hinge", "bce") for loss in model.losses)
    )


def warn_if_badly_scaled(data: Examples) -> None:
    """Warn if a sample of the inputs is far from unit size."""
    if data.x.network.vocabulary:
        return
    sums, count = np.zeros(1), 0
    for some in data.pieces(spread_evenly(SAMPLED_ROWS, data.rows)):
        sample = data.x.values(some).astype(np.float64)
        sizes = np.abs(sample, out=sample).reshape(-1, sample.shape[-1])
        sums, count = sums + sizes.sum(axis=0), count + len(sizes)
    typical = float(sums.max()) / count
    if typical > 20 or 0 < typical < 1e-3:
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
