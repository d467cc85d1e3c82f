"""Learns the scales of a model's inputs and targets, in one pass over the data."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...backend import modes
from ...core import seeds
from ...network.graph import Network
from ...network.state import ModelState
from ...preprocess.moments import Moments, RowWeights
from ...preprocess.scaling import Scale
from ...preprocess.survey import Survey
from ..examples import Examples
from ..loading.order import representative_rows
from ..streams import Data

_MAX_ROWS = 2**20  # The automatic scaling reads no more than this.


def learn(
    model: ModelState, data: Data, may_auto_scale: bool, keeps_inputs: bool
) -> tuple[Scale | None, Scale | None]:
    """Return the scales of the inputs and of the targets. Those that the model has are kept.

    They are taken for each feature or channel, over all rows, steps and positions. ``fit_scaling``
    explains the two flags.
    """
    first, last = model.network.layers[0], model.network.layers[-1]
    of_inputs, of_targets = model.preprocessor.input_scale, model.preprocessor.target_scale
    is_auto = model.standardize is not True
    wants_inputs, wants_targets = _wanted(
        model, may_auto_scale and not keeps_inputs, may_auto_scale
    )
    inputs = targets = None
    if wants_inputs or (of_inputs and np.isinf(of_inputs.spread).any()):
        inputs = Survey(first.size, data.first.x.source.reader.column_dtypes())
    if wants_targets and data.first.targets and not (model.is_autoencoder and wants_inputs):
        targets = Survey(last.size, data.first.targets[0].source.reader.column_dtypes())
    if not (inputs or targets):
        return of_inputs, of_targets
    is_whole = _survey(data, _MAX_ROWS if is_auto else None, inputs, targets)
    if inputs and of_inputs:
        of_inputs = _with_changed_constants(of_inputs, inputs.moments, model)
    elif inputs:
        of_inputs = inputs.scale(is_auto, limits_outliers=is_auto and not model.is_autoencoder)
        of_inputs = _with_indicators(of_inputs, model)
        if wants_targets and model.is_autoencoder:  # A tied decoder trains even without targets.
            of_targets = _for_custom_losses(model, data.first, of_inputs)
        # Nothing can be learned about a constant, so it must not matter if it changes later.
        is_constant = inputs.is_constant() & is_whole
        of_inputs = replace(of_inputs, spread=np.where(is_constant, np.inf, of_inputs.spread))
    if targets:
        of_targets = targets.scale(is_auto, limits_outliers=False)
        of_targets = _with_indicators(of_targets, model) if model.is_autoencoder else of_targets
        of_targets = _for_custom_losses(model, data.first, of_targets)
    return of_inputs, of_targets


def _wanted(
    model: ModelState, may_scale_inputs: bool, may_scale_targets: bool
) -> tuple[bool, bool]:
    """Return whether the scale of the inputs is to be learned now, and that of the targets."""
    network, (first, *_, last) = model.network, model.network.layers
    inputs = not (model.preprocessor.input_scale or network.vocabulary)
    targets = model.has_targets_to_scale
    if model.always_scales or (model.is_autoencoder and model.preprocessor.input_scale):
        return inputs, targets
    if not model.standardize:
        return False, False
    # A module may have been trained already, or expect values in a certain range.
    read = (name for layer in network.module_layers for name in layer.inputs)
    feeds_module = any(first in network.origins(name) for name in read)
    inputs &= may_scale_inputs and not (feeds_module or model.history)
    is_from_module = not set(network.module_layers).isdisjoint(network.origins(last.out))
    targets &= may_scale_targets and not is_from_module
    inputs = inputs and model.has_starting_weights(network.layers)
    targets = targets and model.has_starting_weights(network.origins(last.out))
    return (inputs and targets,) * 2 if model.is_autoencoder else (inputs, targets)


def _survey(data: Data, limit: int | None, inputs: Survey | None, targets: Survey | None) -> bool:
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


def _with_changed_constants(old: Scale, moments: Moments, model: ModelState) -> Scale:
    """Give a spread to the inputs that were constant so far, and have other values in this data."""
    has_moved = np.abs(moments.mean - old.mean) > np.minimum(2**-22 * np.abs(old.mean), 0.25)
    has_changed = np.isinf(old.spread) & (moments.weight > 0) & (has_moved | ~moments.is_constant())
    new = replace(old, spread=np.hypot(moments.spread(), moments.mean - old.mean))
    return replace(
        old, spread=np.where(has_changed, _with_indicators(new, model).spread, old.spread)
    )


def _with_indicators(scale: Scale, model: ModelState) -> Scale:
    """Leave one-hot inputs and gap marks at 0 and 1. Standardized, a rare one would be huge."""
    if model.preprocessor.columns is None:
        return scale
    flags = model.preprocessor.columns.is_indicator
    return replace(
        scale, mean=np.where(flags, 0, scale.mean), spread=np.where(flags, 1, scale.spread)
    )


def _for_custom_losses(model: ModelState, data: Examples, scale: Scale) -> Scale | None:
    """Return the scale of the output, without the columns that are not in the targets' units.

    A callable loss may treat an output as a logit or a logarithm, which must not be scaled. We
    scale an output only if the loss pushes it toward the target from both sides.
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
    if (scale := model.preprocessor.target_scale) is None:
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


def for_borrowed_output(model: ModelState, data: Data) -> Scale | None:
    """Return the scale of the targets, for an output layer that came with another model's units.

    The old scale stays if the new targets have about the same mean and spread.
    """
    old, unscaled = model.preprocessor.target_scale, replace(model.preprocessor, target_scale=None)
    new = learn(replace(model, standardize=True, preprocessor=unscaled), data, True, False)[1]
    if old is None or new is None:
        return old
    is_near = np.abs(new.mean - old.mean) <= 3 * old.spread
    is_alike = (new.spread <= 3 * old.spread) & (new.spread >= old.spread / 10)
    return old if (is_near & is_alike).all() else new
