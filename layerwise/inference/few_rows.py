"""Predicts a few rows of a small net through a stream, whose replay skips nearly all Python."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend import devices
from ..network.parameters import elements_of
from ..network.state import ModelState
from .stream import MOST_RECORDED_STEPS, Stream

# A larger net spends its time in products, and a kept stream could hold on to its old weights.
_MOST_PARAMETERS = 2**20


def predicted(model: ModelState, x: Any, gives_labels: bool) -> NDArray[Any] | None:
    """Return what ``predict`` would, or ``None`` if this is no plain case."""
    if type(x) is not np.ndarray or x.ndim != 2 or not 0 < len(x) <= MOST_RECORDED_STEPS:
        return None
    is_busy = model.running_stage or model.is_output_pending or model.deferred_pretraining
    if is_busy or model.memory_budget or model.device != devices.HOST:
        return None
    # It is out of the cache while in use, so no two threads share it.
    known, stream = model.inference_plans.pop(key := (Stream, gives_labels), (None, None))
    if known is not model.preprocessor:
        # A cycle would keep the model alive after the caller has deleted it.
        stream = Stream(weakref.proxy(model), gives_labels) if _is_plain(model) else None
    found = stream.if_usual(x) if stream else None
    model.inference_plans[key] = model.preprocessor, stream
    return found


def _is_plain(model: ModelState) -> bool:
    network, known = model.network, model.preprocessor
    if known.window or known.columns or model.open_widths or network.vocabulary:
        return False
    is_dense = len(network.layers[0].output_shape) == 1 and not network.module_layers
    is_last = network.outputs[0] == network.layers[-1].out
    return is_dense and is_last and elements_of(network.used_params) <= _MOST_PARAMETERS
