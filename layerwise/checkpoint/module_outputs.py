"""Checks that the modules which a file is loaded into compute what the saved ones did.

A file holds a module's tensors, but not its code, its settings or its other state. So it also holds
a summary of what the module gave for a few made-up rows.
"""

from collections.abc import Mapping

import numpy as np

from ..backend import devices
from ..core.errors import MismatchError
from ..network.modules.probing import SAMPLED_VALUES
from ..network.state import ModelState
from ..storage.store import Readable, Store
from ..storage.tiles import ALL_ROWS

_TOLERANCE = 1e-3  # Of the largest value. Another machine rounds differently, but far less so.


def of(model: ModelState) -> dict[str, list[float]]:
    """Return the summary of each module that has one, by the name of its layer."""
    found = {layer.name: layer.sample_output() for layer in model.network.module_layers}
    return {name: values for name, values in found.items() if values}


def checked(saved: Mapping[str, list[float]]) -> dict[str, list[float]]:
    """Return what ``of`` gave, as read from a file. It raises if that is malformed."""
    return {name: list(map(float, values)) for name, values in saved.items() if values}


def require_same(
    saved: Mapping[str, list[float]], weights: Mapping[str, Readable], model: ModelState
) -> None:
    """Raise unless the model's modules, given the saved ``weights``, give the ``saved`` outputs."""
    for layer in (x for x in model.network.module_layers if x.name in saved):
        tensors = {
            x.name: Store.copy_of(weights[x.name], model.spare_place).read(ALL_ROWS, devices.HOST)
            for x in layer.used_params
        }
        if _differ(saved[layer.name], layer.sample_output(tensors)):
            raise MismatchError(
                f"with the file's weights, the module {layer.name} computes something other than "
                "the saved one did. Files hold a module's parameters and buffers only, so give it "
                "the same code, arguments and other state. To take the weights all the same, build "
                "the model and call its load with strict=False."
            )


def _differ(theirs: list[float], ours: list[float]) -> bool:
    """Compare the values that both have. Each input's are judged by their own size."""
    count = min(len(theirs), len(ours)) // SAMPLED_VALUES * SAMPLED_VALUES
    first, second = (np.reshape(x[:count], (-1, SAMPLED_VALUES)) for x in (theirs, ours))
    return bool((abs(first - second) > _TOLERANCE * abs(first).max(axis=1, keepdims=True)).any())
