"""Learns the scales of a model's inputs and targets, in one pass over the data."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..backend import modes
from ..core import seeds
from ..network.graph import Network
from ..network.state import ModelState
from ..preprocess.scaling import Scale, Scaling
from .examples import Examples
from .fields import Field, RowWeights, spread_over
from .loading.order import representative_rows
from .statistics import Moments, finest
from .streams import Data

_MAX_ROWS = 2**20  # That the automatic scaling reads.
_SAMPLE_VALUES, _SAMPLE_ROWS = 2**17, 2048
_SIGNAL_FROM_COLUMNS = 32
_LIMIT = 4.0  # In spreads. Normally distributed values hardly ever pass it.


class _Survey:
    """The moments of each column of a field, and a sample of its rows from all over the data."""

    def __init__(self, field: Field, columns: int) -> None:
        dtypes = field.source.reader.column_dtypes()
        # The columns of a table of sequences are steps, and then the finest dtype holds for all.
        self.moments = Moments(columns, dtypes if len(dtypes) == columns else [finest(dtypes)])
        self._room = min(_SAMPLE_ROWS, max(16, _SAMPLE_VALUES // columns))
        self._least, self._most = np.full(columns, np.inf), np.full(columns, -np.inf)
        self.sample, self._seen, self._stride = np.empty((0, columns)), 0, 1

    def add(self, values: NDArray[Any], weights: RowWeights) -> None:
        self.moments.add(values, weights)
        rows = values.reshape(-1, self.sample.shape[1])
        if weights is not None:
            rows = rows[spread_over(weights, values).reshape(rows.shape).all(axis=1)]
            values = values[weights.reshape(len(weights), -1).any(axis=1)]
        if len(values):
            axes = tuple(range(values.ndim - 1))
            self._least = np.minimum(self._least, values.min(axis=axes))
            self._most = np.maximum(self._most, values.max(axis=axes))
        # The sample is every so many rows. When it is full, half of it goes.
        first, self._seen = self._seen, self._seen + len(rows)
        while self._seen > self._room * self._stride:
            self.sample, self._stride = self.sample[::2], 2 * self._stride
        if len(taken := rows[-first % self._stride :: self._stride]):
            self.sample = np.concatenate([self.sample, taken])

    def is_constant(self) -> NDArray[np.bool_]:
        """Return whether each column is constant, even at the steps that have no weight."""
        is_narrow = self._most - self._least <= 2**-7 * np.abs(self.moments.mean)
        return np.asarray(self.moments.is_constant() & is_narrow)

    def is_signal(self) -> bool:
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

    def shared(self, scale: Scale) -> Scale:
        """Return the scale with one spread for all, so that quiet columns stay quiet."""
        spreads = self.moments.spread()
        # A stray column in other units neither sets that spread, nor swamps the others.
        usual = spreads.clip(max=4 * np.quantile(spreads[spreads > 0], 0.9))
        return replace(scale, spread=np.maximum(np.sqrt(np.mean(usual**2)), spreads / 8))

    def with_flags_kept_small(self, scale: Scale) -> Scale:
        """Put the values of each column that has only two at a distance of 2.

        Standardized, a rare flag would be huge, and a net would learn its few rows by heart.
        """
        with np.errstate(invalid="ignore", over="ignore"):
            widest = np.sqrt((scale.mean - self._least) * (self._most - scale.mean))
        is_flag = (self.moments.spread() > 0.999 * widest) & ~self.moments.is_constant()
        half = (self._most - self._least) / 2
        return replace(scale, spread=np.where(is_flag, half, scale.spread))

    def without_outliers(self, scale: Scale) -> Scale:
        """Return the scale of the bulk of each column whose spread comes from a few far values."""
        if len(self.sample) < 32:
            return scale
        ends = np.sort(self.sample, axis=0)[[cut := 1 + len(self.sample) // 100, -1 - cut]]
        bulk = self.sample.clip(*ends)
        mean, spread = bulk.mean(axis=0), bulk.std(axis=0)
        is_swamped = (ends[0] < ends[1]) & (scale.spread > 3 * spread)
        mean = np.where(is_swamped, mean, scale.mean)
        return replace(scale, mean=mean, spread=np.where(is_swamped, spread, scale.spread))


def learn_scaling(model: ModelState, data: Data, is_chosen: bool, keeps_inputs: bool) -> Scaling:
    """Return the scales of the inputs and targets. Those that the model has are kept.

    They are taken for each feature or channel, over all rows, steps and positions. With
    ``is_chosen``, the call scales a model whose ``standardize`` is "auto", where that is safe. With
    ``keeps_inputs``, it needs the inputs as they are.
    """
    first, last, known = model.network.layers[0], model.network.layers[-1], model.scaling
    is_auto = model.standardize is not True
    wants_inputs, wants_targets = _wanted(model, is_chosen and not keeps_inputs, is_chosen)
    has_idle_inputs = known.inputs and np.isinf(known.inputs.spread).any()
    inputs = _Survey(data.first.x, first.size) if wants_inputs or has_idle_inputs else None
    targets = None
    if wants_targets and data.first.targets and not (model.is_autoencoder and wants_inputs):
        targets = _Survey(data.first.targets[0], last.size)
    if not (inputs or targets):
        return known
    is_whole = _survey(data, _MAX_ROWS if is_auto else None, inputs, targets)
    of_inputs, of_targets = known.inputs, known.targets
    if inputs and known.inputs:
        of_inputs = _with_idle_inputs_woken(known.inputs, inputs.moments, model)
    elif inputs:
        of_inputs = _scale(inputs, is_auto, limits_outliers=is_auto and not model.is_autoencoder)
        of_inputs = _with_indicators(of_inputs, model)
        if wants_targets and model.is_autoencoder:  # A tied decoder trains even without targets.
            of_targets = _for_custom_losses(model, data.first, of_inputs)
        # Nothing can be learned about a constant, so it must not matter if it changes later.
        is_idle = inputs.is_constant() & is_whole
        of_inputs = replace(of_inputs, spread=np.where(is_idle, np.inf, of_inputs.spread))
    if targets:
        of_targets = _scale(targets, is_auto, limits_outliers=False)
        of_targets = _with_indicators(of_targets, model) if model.is_autoencoder else of_targets
        of_targets = _for_custom_losses(model, data.first, of_targets)
    return Scaling(of_inputs, of_targets)


def _wanted(
    model: ModelState, may_scale_inputs: bool, may_scale_targets: bool
) -> tuple[bool, bool]:
    """Return whether the scale of the inputs is to be learned now, and that of the targets."""
    network, (first, *_, last) = model.network, model.network.layers
    inputs = not (model.scaling.inputs or network.vocabulary)
    targets = model.has_targets_to_scale
    if model.always_scales or (model.is_autoencoder and model.scaling.inputs):
        return inputs, targets
    if not model.standardize:
        return False, False
    # A module may have been trained already, or expect values in a certain range.
    read = (name for layer in network.module_layers for name in layer.inputs)
    is_modules = any(first in network.origins(name) for name in read)
    inputs &= may_scale_inputs and not (is_modules or model.history)
    targets &= may_scale_targets and set(network.module_layers).isdisjoint(
        network.origins(last.out)
    )
    inputs = inputs and model.has_starting_weights(network.layers)
    targets = targets and model.has_starting_weights(network.origins(last.out))
    return (inputs and targets,) * 2 if model.is_autoencoder else (inputs, targets)


def _survey(data: Data, limit: int | None, inputs: _Survey | None, targets: _Survey | None) -> bool:
    """Add the data's rows to the surveys, up to a ``limit``. Return whether those were all."""
    is_endless = not isinstance(data, Examples) and data.representative_batches
    count = 0
    for part, rows, size in representative_rows(data, None if is_endless else limit, ("scaling",)):
        count += size
        for some in part.pieces(rows):
            weights = part.weights(some)
            if targets:
                targets.add(part.targets[0].values(some, weights), weights)
            if inputs:
                values = part.x.values(some)
                inputs.add(values, _of_inputs(weights, values, part.x.network))
    margin = 0 if isinstance(data, Examples) else data.first.rows  # A stream stops between batches.
    return not is_endless and count < (limit or math.inf) - margin


def _of_inputs(weights: RowWeights, values: NDArray[Any], network: Network) -> RowWeights:
    """Return the weights by which inputs count, given those of the targets."""
    if weights is None:
        return None
    if weights.ndim == values.ndim:  # An output's weight says nothing of the input in its column.
        weights = weights.mean(axis=-1)
    if weights.ndim == 1 or all(layer.is_pointwise for layer in network.layers):
        return weights
    if weights.ndim > 2:
        return np.asarray(weights.reshape(len(weights), -1).mean(axis=1))
    # A step without weight still feeds the later ones. Only the padding at the end does not count.
    return np.maximum.accumulate(weights[:, ::-1], axis=1)[:, ::-1]


def _scale(survey: _Survey, is_auto: bool, limits_outliers: bool) -> Scale:
    scale = survey.moments.scale()
    if is_auto and survey.is_signal():
        return survey.shared(scale)
    if not limits_outliers:
        return scale
    return replace(survey.without_outliers(survey.with_flags_kept_small(scale)), limit=_LIMIT)


def _with_idle_inputs_woken(old: Scale, moments: Moments, model: ModelState) -> Scale:
    """Give a spread to the inputs that were constant so far, and have other values in this data."""
    has_moved = np.abs(moments.mean - old.mean) > np.minimum(2**-22 * np.abs(old.mean), 0.25)
    is_woken = np.isinf(old.spread) & (moments.weight > 0) & (has_moved | ~moments.is_constant())
    new = replace(old, spread=np.hypot(moments.spread(), moments.mean - old.mean))
    return replace(old, spread=np.where(is_woken, _with_indicators(new, model).spread, old.spread))


def _with_indicators(scale: Scale, model: ModelState) -> Scale:
    """Leave the inputs of categories and gaps at 0 and 1. Standardized, a rare one would be
    huge."""
    if model.names.preparation is None:
        return scale
    flags = model.names.preparation.is_indicator
    return replace(
        scale, mean=np.where(flags, 0, scale.mean), spread=np.where(flags, 1, scale.spread)
    )


def _for_custom_losses(model: ModelState, data: Examples, scale: Scale) -> Scale | None:
    """Return the scale of the output, without the columns that are not in the targets' units.

    A callable loss may take an output for a logit or a logarithm. It takes it for an estimate of
    the target if it pushes outputs on either side of the target toward it.
    """
    is_scaled = np.ones(len(scale.mean), bool)
    for nudge, slopes in _trials(model, data, scale, distance=0.1):
        if slopes is None:
            return None
        pushes = np.sign(slopes * nudge).reshape(-1, len(is_scaled))
        # Some losses couple the columns, so a column need only be right for most rows.
        is_scaled &= pushes.sum(axis=0) >= 0.25 * np.abs(pushes).sum(axis=0)
    if not is_scaled.any():
        return None
    mean, spread = np.where(is_scaled, scale.mean, 0), np.where(is_scaled, scale.spread, 1)
    return replace(scale, mean=mean, spread=spread)


def gradient_factor(model: ModelState, data: Examples) -> float:
    """Return the factor that brings the gradient of callable losses to its usual size.

    They get the caller's units, in which the gradient may be far too small or large for a rule.
    """
    if (scale := model.scaling.targets) is None:
        return 1.0
    trials = (x for _, x in _trials(model, data, scale, distance=1.0) if x is not None)
    size = max((float(np.sqrt(np.mean((x * scale.spread) ** 2))) / 2 for x in trials), default=0)
    return 2.0 ** -round(math.log2(size)) if 0 < size < 1 / 8 or 8 < size < math.inf else 1.0


def _trials(
    model: ModelState, data: Examples, scale: Scale, distance: float
) -> Iterator[tuple[NDArray[Any], NDArray[Any] | None]]:
    """Try each callable loss on outputs that miss some real targets by so many spreads.

    Yield each miss with the loss's slopes there, or with ``None`` if the loss refuses it.
    """
    for index, loss in enumerate(model.losses):
        if not (loss.function and loss.output in model.network.layers[-1].output_names):
            continue
        rows = next(data.pieces(next(representative_rows(data, 64)).rows))
        if data.targets:
            values = data.targets[index % len(data.targets)].values(rows, data.weights(rows))
        else:
            values = data.x.values(rows)
        if values.shape[-1:] != scale.mean.shape:  # They are labels.
            yield values, None
            continue
        nudge = distance * scale.spread * seeds.generator("probe").choice([-1, 1], values.shape)
        for miss in nudge, -nudge:
            pair = (torch.tensor(x, dtype=model.dtype) for x in (values + miss, values))
            with modes.computing(model.device, with_gradients=True):
                slopes = loss.slopes(*(tensor.to(model.device) for tensor in pair))
            finite = None if slopes is None else slopes.cpu().double().nan_to_num(0, 0, 0).numpy()
            yield miss, finite


def for_borrowed_output(model: ModelState, data: Data) -> Scaling:
    """Return the scaling for training an output layer that came with another model's units.

    They stay if the new targets could be of the same kind.
    """
    if (old := model.scaling.targets) is None:
        return model.scaling
    unscaled = replace(model, standardize=True, scaling=replace(model.scaling, targets=None))
    if (new := learn_scaling(unscaled, data, True, False).targets) is None:
        return model.scaling
    is_near = np.abs(new.mean - old.mean) <= 3 * old.spread
    is_alike = (new.spread <= 3 * old.spread) & (new.spread >= old.spread / 10)
    return replace(model.scaling, targets=old if (is_near & is_alike).all() else new)
