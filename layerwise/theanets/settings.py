"""Reads the settings of theanets' layers, and translates them into the keys of our layer specs.

theanets 0.6 and 0.7 keep them as attributes. 0.8 keeps the shapes as attributes, and the rest in
the layer's ``kwargs``.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import CheckpointError
from .arrays import number
from .inert_pickle import Record, attribute, damaged, text

# 0.7.0 has a class for each of these two kinds of rate.
_RATES_BY_CLASS = {"ARRNN": "matrix", "LRRNN": "vector"}


def unmatched(name: object, what: str) -> CheckpointError:
    """Return the error for a layer that layerwise cannot compute as theanets did."""
    return CheckpointError(f"its layer {name!r} {what}. Such a layer cannot be read.")


def is_from_0_8(layer: Record) -> bool:
    return attribute(layer, "_output_shapes") is not None


def setting(layer: Record, key: str) -> object:
    """Return an attribute of the layer, or else the keyword of that name."""
    found = attribute(layer, key)
    return _entry(attribute(layer, "kwargs"), key) if found is None else found


def output_shape(layer: Record) -> object:
    """Return the shape of a row of its output. Before 0.8, only a ``Reshape`` has one."""
    if is_from_0_8(layer):
        return _entry(attribute(layer, "_output_shapes"), "out")
    return attribute(layer, "shape")


def output_size(layer: Record) -> object:
    match output_shape(layer):
        case [*_, last] if is_from_0_8(layer):
            return last
    return attribute(layer, "size")


def input_names(layer: Record) -> list[str]:
    """Return the keys of the dict or ``OrderedDict`` of its inputs."""
    match attribute(layer, "_input_shapes" if is_from_0_8(layer) else "inputs"):
        case dict(items) | Record(items=dict(items)):
            return list(items)
        case Record(name="OrderedDict", args=(list(pairs),)):  # As Python 2 writes it.
            keys = (pair[0] if isinstance(pair, list) and pair else None for pair in pairs)
            return [text(key) or "" for key in keys]
    return []


def axes_of(variable: object) -> int | None:
    """Return the number of dimensions of one of Theano's symbolic tensors."""
    pattern = attribute(variable, "type", "broadcastable")
    return len(pattern) if isinstance(pattern, tuple) else None


def checked_size(value: object, name: str) -> int:
    size = number(value)
    if size is None or not 0 < size < 2**40 or size != int(size):
        raise damaged(f"layer {name!r} has an impossible size")
    return int(size)


def is_backward(cell: Record) -> bool:
    return "back" in (text(setting(cell, "direction")) or "").lower()


def cell_keys(cell: Record, form: str, name: str) -> dict[str, Any]:
    """Return the spec keys with which our cell matches theanets', or raise if it cannot."""
    for key in "h_0", "c_0", "s_0":
        if setting(cell, key) is not None:
            raise unmatched(name, f"starts from a state, {key}, where layerwise starts from zero")
    if (limit := setting(cell, "bptt_limit")) is not None and number(limit) != -1:
        raise unmatched(name, "has a bptt_limit, but layerwise trains through the whole sequence")
    match form:
        case "lstm":
            return {"peepholes": True}
        case "gru":
            return {"reset": "before"}
        case "mrnn":
            return {"factors": checked_size(attribute(cell, "factors"), name)}
        case "clockwork" if is_backward(cell):
            raise unmatched(name, "is a clockwork that runs backward, whose clock counts down")
        case "clockwork":
            return {"periods": (1,)}  # A placeholder, until ``clockwork_periods`` has the arrays.
        case "rrnn" | "scrn":
            rate = text(attribute(cell, "_rate" if is_from_0_8(cell) else "rate"))
            rate = _RATES_BY_CLASS.get(cell.name, rate)
            if rate not in ("vector", "uniform", "log") and (form, rate) != ("rrnn", "matrix"):
                raise unmatched(name, f"has an unknown kind of rate, {rate!r}")
            is_inside = form == "scrn" and is_from_0_8(cell)
            return {"rate": rate, "activates": "state"} if is_inside else {"rate": rate}
    return {}


def joined_params(cell: Record, form: str) -> dict[str, tuple[str, ...]]:
    """Return the cell's arrays that hold several of our parameters side by side."""
    joined = {"gru": {"w": "xh xr xz", "b": "bh br bz"}, "scrn": {"w": "xh xs"}}.get(form, {})
    return {old: tuple(new.split()) for old, new in joined.items() if is_from_0_8(cell)}


def clockwork_periods(of_units: NDArray[Any], mask: NDArray[Any], name: str) -> list[float]:
    """Return the periods of a clockwork's groups, from each unit's period and the weight mask."""
    periods = list(dict.fromkeys(of_units.tolist()))
    grouped = np.repeat(periods, len(of_units) // len(periods))
    expected_mask = of_units[:, None] >= of_units
    if not (np.array_equal(grouped, of_units) and np.array_equal(mask, expected_mask)):
        raise unmatched(name, "is a clockwork whose periods repeat, or do not give its mask")
    return periods


def convolution_keys(layer: Record, axes: int, name: str) -> dict[str, Any]:
    """Return the spec keys of a 1-D or 2-D convolution. theanets stores all filters as 2-D."""
    if not is_from_0_8(layer):
        raise unmatched(name, "is a convolution from before theanets 0.8")
    keys: dict[str, Any] = {"border_mode": text(attribute(layer, "border_mode"))}
    if keys["border_mode"] not in ("valid", "full", "half"):
        raise unmatched(name, "has a border_mode other than 'valid', 'full' and 'half'")
    for key in "filter_size", "stride":
        match attribute(layer, key):
            case [height, width] if axes == 2 or number(height) == 1:
                keys[key] = (checked_size(height, name), checked_size(width, name))[-axes:]
            case _:
                raise damaged(f"layer {name!r} has no {key}")
    return keys


def _entry(mapping: object, key: str) -> object:
    return mapping.get(key) if isinstance(mapping, dict) else None
