"""Reads the ``layers`` argument into frozen descriptions, before anything is allocated."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from ..errors import ConfigurationError, unknown, warn
from ..options import checks
from .activations import ACTIVATIONS, ALIASES

MAX_LAYERS = 10_000
MAX_WIDTH = 2**26

_FORMS = {"ff": "ff", "feedforward": "ff", "input": "input"}
_DRAW_CHECKS = {
    "mean": checks.finite,
    "std": checks.optional(checks.non_negative),
    "sparsity": checks.fraction,
}


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One layer. ``mean``, ``std`` and ``sparsity`` describe the draw of its starting matrix."""

    name: str
    form: str
    size: int
    activation: str = "linear"
    mean: float = 0.0
    std: float | None = None
    sparsity: float = 0.0


def parse_layers(layers: Any, output_activation: str) -> tuple[LayerSpec, ...]:
    if isinstance(layers, np.ndarray):
        layers = layers.tolist()
    if not isinstance(layers, Sequence) or isinstance(layers, str) or len(layers) < 2:
        raise ConfigurationError(
            f"layers must list an input and an output, as in [784, 256, 10], not {layers!r}."
        )
    if len(layers) > MAX_LAYERS:
        raise ConfigurationError(f"{len(layers):,} layers were given; the limit is {MAX_LAYERS:,}.")
    defaults = [
        {"name": "in", "form": "input"},
        *(
            {"name": f"hid{i}", "form": "ff", "activation": "relu"}
            for i in range(1, len(layers) - 1)
        ),
        {"name": "out", "form": "ff", "activation": output_activation},
    ]
    specs: dict[str, LayerSpec] = {}
    for index, (layer, default) in enumerate(zip(layers, defaults, strict=True)):
        try:
            spec = _check(default | _as_dict(layer), is_input=index == 0)
            if specs.setdefault(spec.name, spec) is not spec:
                raise ConfigurationError(
                    f"the name {spec.name!r} is taken; give each layer its own."
                )
        except ConfigurationError as error:
            raise ConfigurationError(f"layer {index} ({default['name']}): {error}") from None
    return tuple(specs.values())


def _as_dict(layer: object) -> dict[str, Any]:
    if isinstance(layer, Mapping):
        return dict(layer)
    given: dict[str, Any] = {}
    for item in layer if isinstance(layer, tuple | list) else [layer]:
        key = "size"
        if isinstance(item, str):
            key = "form" if item.lower() in _FORMS else "activation"
        if key in given:
            raise ConfigurationError(f"{layer!r} gives more than one {key}; keep one.")
        given[key] = item
    return given


def _check(given: dict[str, Any], is_input: bool) -> LayerSpec:
    keys = [field.name for field in fields(LayerSpec)]
    for key in given:
        if key not in keys:
            raise ConfigurationError(unknown("key", key, keys))
    form = _FORMS.get(str(given["form"]).lower())
    if form is None:
        raise ConfigurationError(unknown("form", given["form"], _FORMS))
    spec = LayerSpec(
        name=_name(given["name"]),
        form=form,
        activation=_activation(given.get("activation", "linear")),
        size=_width(given.get("size")),
        **{
            k: checks.checked(k, given[k], check) for k, check in _DRAW_CHECKS.items() if k in given
        },
    )
    if is_input and spec != LayerSpec(name=spec.name, form="input", size=spec.size):
        raise ConfigurationError("the first layer is the input, and takes only a size and a name.")
    if not is_input and form == "input":
        raise ConfigurationError("only the first layer can be the input.")
    return spec


def _name(name: object) -> str:
    if not isinstance(name, str) or not name or ":" in name:
        raise ConfigurationError(f"a name must be text without a colon, not {name!r}.")
    return name


def _activation(given: object) -> str:
    name = str(given).lower()
    if name not in ACTIVATIONS and name not in ALIASES:
        raise ConfigurationError(unknown("activation", given, [*ACTIVATIONS, *ALIASES]))
    return ALIASES.get(name, name)


def _width(size: Any) -> int:
    is_number = isinstance(size, numbers.Real) and not isinstance(size, bool)
    if not is_number or not 1 <= size <= MAX_WIDTH:
        raise ConfigurationError(
            f"the size must be a number from 1 to {MAX_WIDTH:,}, not {size!r}."
        )
    width = math.floor(size)
    if width != size:
        warn(f"the layer size {size} is not a whole number; using {width}.")
    return int(width)
