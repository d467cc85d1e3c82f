"""Carries out ``widen`` and ``deepen``: checks the arguments, and gives the result its weights."""

from dataclasses import replace
from typing import Any

from ..core.errors import ConfigurationError
from ..network import growing
from ..network.calibration import stamp
from ..network.layers.base import Layer
from ..network.parameters import ModuleParameter
from ..network.specs import checked_width
from ..network.state import ModelState
from ..options import checks
from ..planning.inference import plan_inference
from ..storage.store import Store


def named_layer(model: ModelState, layer: Any) -> Layer:
    """Return the layer that is given by its name, its output's name, its index or itself."""
    model.require_widths()
    key = layer.name if isinstance(layer, Layer) else layer
    return model.network.layer(key.removesuffix(":out") if isinstance(key, str) else key)


def widen(model: ModelState, layer: Any, size: int) -> ModelState:
    """Return a wider model. It takes over the modules of ``model``, which must be a copy."""
    size = checks.checked("size", size, checked_width)
    grown = growing.widened(model, named_layer(model, layer), size, model.network.modules)
    return _completed(model, grown)


def deepen(model: ModelState, after: Any, size: int | None) -> ModelState:
    """As ``widen``, but return a deeper model."""
    below = named_layer(model, after)
    size = checks.checked("size", size, checks.optional(checked_width)) or below.size
    if size < below.size:
        raise ConfigurationError(
            f"a layer of {size} units cannot pass on the {below.size} values of {below.name} "
            f"exactly. Give a size of {below.size} or more."
        )
    grown = growing.deepened(model, below, model.network.modules)
    if size > below.size:
        new = grown.network.layers[model.network.layers.index(below) + 1]
        grown = growing.widened(grown, new, size, model.network.modules)
    return _completed(model, grown)


def _completed(model: ModelState, grown: ModelState) -> ModelState:
    model.require_no_deferred_pretraining()
    last = model.network.layers[-1]
    if (
        not model.history
        and last.starts_at_zero
        and model.has_starting_weights(model.network.layers)
    ):
        # It predicts zeros either way, and random weights let its first call choose a scaling.
        return grown.uninitialized_copy(grown.network.modules)
    plan = plan_inference(grown)
    for param in grown.network.used_params:
        if not isinstance(param, ModuleParameter):
            param.values = Store.copy_of(param.values, plan.place_of(param, grown))
    if model.calibration and model.calibration.weights == stamp(model.weights):
        grown.calibration = replace(model.calibration, weights=stamp(grown.weights))
    return grown
