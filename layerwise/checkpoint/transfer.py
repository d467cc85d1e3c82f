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
from ..preprocess.preprocessor import Preprocessor
from ..preprocess.scaling import Scale
from ..storage.store import Place, Store

logger = logging.getLogger("layerwise")


def with_widths_of(source: ModelState, model: ModelState, sides: set[str]) -> None:
    """Give these sides of ``model``, where they are still "auto", the widths of ``source``."""
    for side in sorted(model.open_widths & sides - source.open_widths):
        model.resize(side, source.network.layers[0 if side == INPUT else -1].size)


def fitting_layers(source: ModelState, model: ModelState) -> list[Layer]:
    """Return the layers of ``model`` that ``source`` has too, with the same name and shapes.

    A layer above one that is left is left too, since what it has learned to read would be gone.
    """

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
    lost: dict[str, str] = {}  # For each output, the layer below it that has new weights.
    for layer in model.network.layers[1:]:
        cause = next((lost[name] for name in layer.inputs if name in lost), None)
        cause = cause or (layer.name if layer.own_params and layer not in found else None)
        lost |= dict.fromkeys(layer.output_names, cause) if cause else {}
    if above := [layer for layer in found if layer.out in lost]:
        warn(
            f"{', '.join(layer.name for layer in above)} would fit, but {lost[above[0].out]} below "
            "does not, so all of them keep their own weights. To grow a trained model and keep "
            "what it learned, call its widen or deepen."
        )
    return [layer for layer in found if layer not in above]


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
        other = source.network.layer(layer.name)
        theirs, ours = (x.structure | {"form": x.spec.form} for x in (other, layer))
        if keys := [key for key in theirs | ours if theirs.get(key) != ours.get(key)]:
            warn(
                f"{layer.name} has taken weights from a layer that differs in {', '.join(keys)}, "
                "so it computes something else."
            )
    has_same_input = first.size == source.network.layers[0].size
    if has_same_input and any(first.out in layer.inputs for layer in layers):
        model.preprocessor = _with_inputs_of(source, model)
    if last in layers and last.name == source.network.layers[-1].name:
        model.preprocessor = _with_output_of(source, model)
    model.seen = model.seen.after(replace(source.seen, validated=None))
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


def _with_inputs_of(source: ModelState, model: ModelState) -> Preprocessor:
    theirs, size = source.preprocessor, model.network.layers[0].size
    if theirs.input_scale is None and model.always_scales and not model.network.vocabulary:
        # The weights have learned from unscaled inputs, so no scale may be learned later.
        theirs = replace(theirs, input_scale=Scale(np.zeros(size), np.ones(size)))
    return model.preprocessor.with_inputs_of(theirs)


def _with_output_of(source: ModelState, model: ModelState) -> Preprocessor:
    """The model borrows the source's classes or units, so that it predicts as the source did."""
    is_alike = (source.kind, source.has_labels) == (model.kind, model.has_labels)
    theirs = source.preprocessor if is_alike else Preprocessor()
    return replace(theirs, is_borrowed=not model.has_trained_output).with_inputs_of(
        model.preprocessor
    )
