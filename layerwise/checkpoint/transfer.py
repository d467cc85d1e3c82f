"""Copies into a model the layers of another that fit it, with what those expect of their data."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..core.errors import MismatchError, warn
from ..core.units import printable
from ..network.layers.base import Layer
from ..network.parameters import Parameter
from ..network.state import INPUT, OUTPUT, ModelState
from ..preprocess.names import Names
from ..preprocess.scaling import Scale
from ..storage.store import Place, Store

logger = logging.getLogger("layerwise")


def with_widths_of(source: ModelState, model: ModelState, sides: set[str]) -> None:
    """Give these sides of ``model``, where they are still "auto", the widths of ``source``."""
    for side in sorted(model.open_widths & sides - source.open_widths):
        model.resize(side, source.network.layers[0 if side == INPUT else -1].size)


def fitting_layers(source: ModelState, model: ModelState) -> list[Layer]:
    """Return the layers of ``model`` that ``source`` has under the same name, with the same
    shapes."""

    def shapes(state: ModelState) -> dict[str, object]:
        layers = state.network.layers[: -1 if OUTPUT in state.open_widths else None]
        return {
            x.name: {p.name: p.values.shape for p in x.own_params} for x in layers if x.own_params
        }

    source.require_widths([INPUT])
    theirs, ours = shapes(source), shapes(model)
    found = [
        x for x in model.network.layers if x.name in ours and theirs.get(x.name) == ours[x.name]
    ]
    if not found:
        raise MismatchError(
            f"no layer has the same name and shapes in both: that model is {source.outline()}, and "
            f"this one {model.outline()}."
        )
    return found


def take(
    source: ModelState, model: ModelState, layers: list[Layer], place: Callable[[Parameter], Place]
) -> None:
    """Copy these layers. An uninitialized parameter is allocated where ``place`` says."""
    weights, (first, *_, last) = source.weights, model.network.layers
    for param in (param for layer in layers for param in layer.own_params):
        if param.place is None:
            param.values = Store.zeros(param.values.shape, model.dtype, place(param))
        param.store.fill(weights[param.name])
    for layer in layers:
        pair = (
            x.structure | {"form": x.spec.form} for x in (source.network.layer(layer.name), layer)
        )
        theirs, ours = pair
        if keys := [key for key in theirs | ours if theirs.get(key) != ours.get(key)]:
            warn(
                f"{layer.name} has taken weights from a layer that differs in {', '.join(keys)}, "
                "so it computes something else."
            )
    has_same_input = first.size == source.network.layers[0].size
    if has_same_input and any(first.out in layer.inputs for layer in layers):
        _take_inputs(source, model)
    if last in layers and last.name == source.network.layers[-1].name:
        _take_output(source, model)
    names = {layer.name for layer in layers}
    left = (
        ", ".join(x.name for x in each.network.layers if x.own_params and x.name not in names)
        or "none"
        for each in (model, source)
    )
    taken = ", ".join(layer.name for layer in layers)
    logger.info(
        "loaded %s; not loaded: %s; left in the source: %s", *map(printable, (taken, *left))
    )


def _take_inputs(source: ModelState, model: ModelState) -> None:
    scale, size = source.scaling.inputs, model.network.layers[0].size
    if scale is None and model.always_scales and not model.network.vocabulary:
        scale = Scale(np.zeros(size), np.ones(size))  # The weights have learned from raw inputs.
    model.scaling = replace(model.scaling, inputs=scale)
    theirs = source.names
    model.names = replace(model.names, inputs=theirs.inputs, preparation=theirs.preparation)


def _take_output(source: ModelState, model: ModelState) -> None:
    """Take its classes or units, so that it predicts as it did. Training may give it new ones."""
    is_alike = (source.kind, source.has_labels) == (model.kind, model.has_labels)
    theirs, own = source.names if is_alike else Names(), model.names
    model.names = replace(theirs, inputs=own.inputs, preparation=own.preparation)
    model.names = replace(model.names, is_borrowed=not model.has_trained_output)
    model.scaling = replace(model.scaling, targets=source.scaling.targets if is_alike else None)
