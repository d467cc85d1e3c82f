"""Parses the ``layers`` argument into frozen specs, before anything is allocated."""

import contextlib
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from ..core.errors import ConfigurationError, unknown, warn
from ..core.serialization import by_key, saved_as, saved_fields
from ..options import checks
from ..storage.store import DTYPES
from . import activations
from .shapes import Shape

MAX_LAYERS = 10_000
MAX_WIDTH = 2**26
MAX_AXES = 8
MAX_PERIODS = 64
_STAND_IN_WIDTH = 2

_ANY = "inputs", "size", "activation"
_WEIGHTED = *_ANY, "mean", "std", "sparsity"
_CONVOLUTION = *_WEIGHTED, "filter_size", "stride", "border_mode", "dilation"
_SQUARE = "diagonal", "radius"
# The keys of each recurrent cell, as a form or as the worker of "bidirectional".
CELLS = {
    "rnn": _SQUARE,
    "gru": (*_SQUARE, "reset"),
    "lstm": (*_SQUARE, "peepholes"),
    "rrnn": (*_SQUARE, "rate"),
    "mrnn": ("factors", "factor_bias"),
    "mut1": (*_SQUARE, "outer_bias"),
    "scrn": (*_SQUARE, "rate", "activates"),
    "clockwork": (*_SQUARE, "periods"),
}

# The keys that each form takes, besides its name.
FORMS = {
    "input": ("size", "shape"),
    "ff": (*_WEIGHTED, "diagonal"),
    "tied": (*_ANY, "partner"),
    "flat": _ANY,
    "reshape": (*_ANY, "shape"),
    "pool": _ANY,
    "concat": _ANY,
    "product": _ANY,
    "add": _ANY,
    "layernorm": _ANY,
    "conv1": _CONVOLUTION,
    "conv2": _CONVOLUTION,
    **{cell: (*_WEIGHTED, "direction", "leaves_reversed", *keys) for cell, keys in CELLS.items()},
    "bidirectional": (*_WEIGHTED, "worker", "leaves_reversed"),
    "embedding": (*_WEIGHTED, "vocabulary"),
    "module": (*_ANY, "kind", "shape", "tensors", "vocabulary"),
}
# Only heads have these, but a stage that was kept ends in its head.
_HEAD_FORMS = {
    "align": (*_ANY, "margins", "stride"),
    "stretch": (*_ANY, "shape"),
    "channels last": _ANY,
}
_ALIASES = {"feedforward": "ff", "flatten": "flat", "concatenate": "concat"}
# These forms default to the model's activation. Gated cells default to tanh, and others to none.
_ACTIVATED = "ff", "tied", "conv1", "conv2", "rnn", "rrnn", "mrnn", "scrn", "clockwork", "module"
_OWN_ACTIVATIONS = {"gru": "tanh", "lstm": "tanh", "mut1": "tanh"}


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """The description of one layer, as it was asked for. Its keys are those of a layer's dict.

    ``mean``, ``std``, ``sparsity``, ``diagonal`` and ``radius`` describe the starting weights. For
    a module, it records the ``kind``, the ``shape`` of the output, and each tensor's name, shape
    and dtype.
    """

    name: str = saved_as("name")
    form: str = saved_as("form")
    size: int | None = saved_as("size", None)
    activation: str = saved_as("activation", "linear")
    mean: float = saved_as("mean", 0.0)
    std: float | None = saved_as("std", None)
    sparsity: float = saved_as("sparsity", 0.0)
    diagonal: float = saved_as("diagonal", 0.0)
    radius: float = saved_as("radius", 0.0)
    inputs: tuple[str, ...] = saved_as("inputs", ())
    partner: str | None = saved_as("partner", None)
    shape: Shape = saved_as("shape", ())
    filter_size: tuple[int, ...] = saved_as("filter_size", ())
    stride: tuple[int, ...] = saved_as("stride", (1,))
    border_mode: str | tuple[int, ...] = saved_as("border_mode", "valid")
    dilation: tuple[int, ...] = saved_as("dilation", (1,))
    margins: tuple[int, ...] = saved_as("margins", ())
    direction: str = saved_as("direction", "forward")
    worker: str = saved_as("worker", "rnn")
    leaves_reversed: bool = saved_as("leaves_reversed", False)
    reset: str = saved_as("reset", "after")
    peepholes: bool = saved_as("peepholes", False)
    outer_bias: bool = saved_as("outer_bias", False)
    rate: str | None = saved_as("rate", None)
    factors: int | None = saved_as("factors", None)
    factor_bias: bool | None = saved_as("factor_bias", None)
    activates: str = saved_as("activates", "output")
    periods: tuple[int, ...] = saved_as("periods", ())
    vocabulary: int | None = saved_as("vocabulary", None)
    kind: str = saved_as("kind", "")
    tensors: tuple[tuple[str, tuple[int, ...], str], ...] = saved_as("tensors", ())

    def as_dict(self) -> dict[str, Any]:
        """Return the dict from which ``parse_layers`` gives this spec again."""
        defaults = by_key(LayerSpec(name="", form="")) | {"activation": None}
        return {key: value for key, value in by_key(self).items() if value != defaults[key]}


def parse_layers(
    layers: Any, output_activation: str, hidden_activation: str = "relu"
) -> tuple[LayerSpec, ...]:
    """Return a checked spec for each item of a model's ``layers`` argument."""
    if isinstance(layers, np.ndarray):
        layers = layers.tolist()
    if isinstance(layers, nn.Module):
        raise ConfigurationError(
            "layers must be a list that starts with the input's size or shape, as in "
            "[784, module] or [784, *sequential]."
        )
    if not isinstance(layers, Sequence) or isinstance(layers, str) or len(layers) < 2:
        raise ConfigurationError(
            f"layers must list an input and an output, as in [784, 256, 10], not {layers!r}."
        )
    require_few_layers(layers)
    specs: dict[str, LayerSpec] = {}
    for index, layer in enumerate(layers):
        is_output = index == len(layers) - 1
        name = "in" if not index else "out" if is_output else f"hid{index}"
        with naming_layer(index, name):
            given = {"name": name, "form": "ff" if index else "input"} | _as_dict(layer, index)
            usual = output_activation if is_output else hidden_activation
            if given.pop("module", None) is not None:
                given["form"], usual = "module", output_activation if is_output else "linear"
            spec = _check(given, _CHECKS["activation"](usual), is_input=not index)
            name = spec.name
            if specs.setdefault(name, spec) is not spec:
                raise ConfigurationError(f"the name {name!r} is taken; give each layer its own.")
    return tuple(specs.values())


def with_variance_layer(specs: Sequence[LayerSpec]) -> tuple[LayerSpec, ...]:
    """Add a layer "covar" beside the last, for "gll". It starts with one variance for all rows."""
    *below, last = specs
    inputs = last.inputs or (f"{below[-1].name}:out",)
    last = replace(last, inputs=inputs)
    if last.form not in ("ff", "conv1", "conv2"):
        return tuple(specs)
    covar = replace(last, name="covar", activation="softplus", mean=0.0, std=0.0, diagonal=0.0)
    return *below, covar, last


def saved_layers(layers: Any) -> tuple[LayerSpec, ...]:
    """Return the specs in a file. An ``mrnn`` that does not say otherwise has no factor bias."""
    completed = (
        {"factor_bias": False, **x} if "mrnn" in (x.get("form"), x.get("worker")) else x
        for x in layers
    )
    require_few_layers(layers)
    return parse_layers(list(completed), "linear")


def require_few_layers(layers: Sequence[Any]) -> None:
    if len(layers) > MAX_LAYERS:
        raise ConfigurationError(f"{len(layers):,} layers were given; the limit is {MAX_LAYERS:,}.")


def without_auto(layers: Any) -> tuple[Any, list[bool]]:
    """Return the layers with a stand-in for "auto" at either end, and which ends had it."""
    if not isinstance(layers, Sequence) or isinstance(layers, str) or len(layers) < 2:
        return layers, [False, False]

    def sized(item: Any) -> Any:
        return _STAND_IN_WIDTH if isinstance(item, str) and item.lower() == "auto" else item

    ends: list[Any] = []
    are_open = []
    for layer in layers[0], layers[-1]:
        if isinstance(layer, Mapping):
            items = [layer.get("size")]
            ends.append({**layer, "size": sized(items[0])} if "size" in layer else layer)
        else:
            items = list(layer) if isinstance(layer, tuple | list) else [layer]
            ends.append(
                tuple(map(sized, items)) if isinstance(layer, tuple | list) else sized(layer)
            )
        are_open.append(any(sized(item) is not item for item in items))
    return [ends[0], *layers[1:-1], ends[1]] if any(are_open) else layers, are_open


def modules_in(layers: Sequence[Any], specs: Sequence[LayerSpec]) -> dict[str, nn.Module]:
    """Return the modules in the ``layers`` that gave these ``specs``, by their layers' names."""
    modules = {}
    for spec, layer in zip(specs, layers, strict=True):
        if spec.form == "module":
            module = _as_dict(layer, 1).get("module")
            if not isinstance(module, nn.Module):
                raise ConfigurationError(
                    f"layer {spec.name} needs a torch.nn.Module, not {module!r}."
                )
            modules[spec.name] = module
    return modules


@contextlib.contextmanager
def naming_layer(index: int, name: str) -> Iterator[None]:
    """Prefix any ``ConfigurationError`` from the block with the layer's index and name."""
    try:
        yield
    except ConfigurationError as error:
        raise ConfigurationError(f"layer {index} ({name}): {error}") from error.__cause__


def _as_dict(layer: object, index: int) -> dict[str, Any]:
    """Return the dict form of a layer that is given as a size, a tuple, a module or a dict."""
    if isinstance(layer, Mapping):
        return dict(layer)
    items = layer if isinstance(layer, tuple | list) else [layer]
    is_shape = len(items) > 1 or (items is layer and any(item is None for item in items))
    if not index and is_shape and not any(isinstance(item, str) for item in items):
        return {"shape": layer}
    given: dict[str, Any] = {}
    for item in items:
        key = "shape" if isinstance(item, tuple | list) else "size"
        if isinstance(item, str):
            key = _meaning(item)
        elif isinstance(item, nn.Module):
            key = "module"
        if key in given:
            raise ConfigurationError(f"{layer!r} gives more than one {key}; keep one.")
        given[key] = item
    return given


def _meaning(word: str) -> str:
    """Return whether a word in a layer's tuple is its ``"form"`` or its ``"activation"``."""
    name = word.lower()
    if name in FORMS or name in _ALIASES:
        return "form"
    if name in activations.NAMES or "+" in name or name.startswith("maxout"):
        return "activation"
    if name == "auto":
        raise ConfigurationError("only the first and the last layer can have the size 'auto'.")
    raise ConfigurationError(unknown("form or activation", word, [*FORMS, *activations.NAMES]))


def _check(given: dict[str, Any], usual_activation: str, is_input: bool) -> LayerSpec:
    for key in given:
        if key not in _CHECKS:
            raise ConfigurationError(unknown("key", key, _CHECKS))
    known = _CHECKS | {"shape": _open_shape} if is_input else _CHECKS
    values = {key: checks.checked(key, value, known[key]) for key, value in given.items()}
    form = values["form"]
    cell = values.get("worker", "rnn") if form == "bidirectional" else form
    usual = usual_activation if cell in _ACTIVATED else _OWN_ACTIVATIONS.get(cell, "linear")
    values.setdefault("activation", usual)
    if cell == "mrnn" and values.get("factor_bias") is None:
        values["factor_bias"] = True
    spec = LayerSpec(**{saved_fields(LayerSpec)[key][0]: value for key, value in values.items()})
    if is_input != (form == "input"):
        raise ConfigurationError("the first layer is the input, and no other layer is.")
    plain = by_key(LayerSpec(name=spec.name, form=form))
    keys = (FORMS | _HEAD_FORMS)[form] + (CELLS[cell] if form == "bidirectional" else ())
    for key, value in values.items():
        if key not in keys and value != plain[key]:
            what = "the first layer is the input, and" if is_input else f"the form {form!r}"
            what += f" with the worker {cell!r}" if cell != form else ""
            raise ConfigurationError(f"{what} takes no {key}, only {', '.join(keys)}.")
    return spec


def _name(name: object) -> str:
    if not isinstance(name, str) or not name or ":" in name:
        raise checks.Expected("text without a colon")
    return name


def _form(given: object) -> str:
    name = str(given).lower()
    if name not in (*FORMS, *_ALIASES, *_HEAD_FORMS):
        raise ConfigurationError(unknown("form", given, FORMS))
    return _ALIASES.get(name, name)


def checked_width(size: Any) -> int:
    is_number = isinstance(size, numbers.Real) and not isinstance(size, bool)
    if not is_number or not 1 <= size <= MAX_WIDTH:
        raise checks.Expected(f"a number from 1 to {MAX_WIDTH:,}")
    width = math.floor(size)
    if width != size:
        warn(f"the layer size {size} is not a whole number; using {width}.")
    return int(width)


def checked_shape(given: Any) -> Shape:
    """Return ``given`` as a shape, or raise ``checks.Expected``."""
    if not isinstance(given, tuple | list) or not 1 <= len(given) <= MAX_AXES:
        raise checks.Expected(f"a tuple of 1 to {MAX_AXES} sizes, such as (28, 28, 1)")
    return *map(checks.optional(checked_width), given[:-1]), checked_width(given[-1])


def _open_shape(given: Any) -> Shape:
    """Check the input's shape, in which the last axis too may have any length."""
    if isinstance(given, tuple | list) and given and given[-1] is None:
        return checked_shape((*given, 1))[:-1]
    return checked_shape(given)


def _per_axis(minimum: int) -> checks.Check:
    within = checks.real(
        f"whole numbers from {minimum} to {MAX_WIDTH:,}, one for all axes or one for each",
        lambda size: minimum <= size <= MAX_WIDTH and size == int(size),
    )
    return lambda given: tuple(
        int(within(size)) for size in (given if isinstance(given, tuple | list) else [given])
    )


def _border_mode(given: Any) -> Any:
    if isinstance(given, str):
        return checks.one_of("valid", "same", "half", "full", "causal")(given)
    return _per_axis(0)(given)


def _periods(given: Any) -> tuple[int, ...]:
    if isinstance(given, np.ndarray | range):
        given = np.atleast_1d(given).tolist()
    if not isinstance(given, tuple | list) or len(given) > MAX_PERIODS:
        raise checks.Expected(f"a tuple of up to {MAX_PERIODS} whole numbers, such as (1, 2, 4)")
    return tuple(map(checks.whole(1), given))


def output_name(given: object) -> str:
    """Return the full name of an output. A layer's name stands for its ``:out``."""
    if not isinstance(given, str):
        raise checks.Expected("the name of a layer or an output, such as 'hid1' or 'hid1:pre'")
    return given if ":" in given else f"{given}:out"


def _inputs(given: Any) -> tuple[str, ...]:
    return tuple(map(output_name, given if isinstance(given, tuple | list | Mapping) else [given]))


def _tensors(given: Any) -> tuple[tuple[str, tuple[int, ...], str], ...]:
    try:
        return tuple(
            (name + "", tuple(map(checks.whole(1), shape)), checks.one_of(*DTYPES)(dtype))
            for name, shape, dtype in given
        )
    except (TypeError, ValueError):
        raise checks.Expected("a list of names, shapes and dtypes") from None


_CHECKS: dict[str, checks.Check] = {
    "name": _name,
    "form": _form,
    "size": checked_width,
    "activation": lambda given: activations.parse_activation(str(given)).name,
    "mean": checks.finite,
    "std": checks.optional(checks.non_negative),
    "sparsity": checks.fraction,
    "diagonal": checks.zero_when_off(checks.finite),
    "radius": checks.zero_when_off(checks.non_negative),
    "inputs": _inputs,
    "partner": _name,
    "shape": checked_shape,
    "filter_size": _per_axis(1),
    "stride": _per_axis(1),
    "border_mode": _border_mode,
    "dilation": _per_axis(1),
    "margins": _per_axis(-MAX_WIDTH),
    "direction": checks.one_of("forward", "backward"),
    "worker": checks.one_of(*CELLS),
    "leaves_reversed": checks.flag,
    "reset": checks.one_of("after", "before"),
    "peepholes": checks.flag,
    "outer_bias": checks.flag,
    "rate": checks.optional(checks.one_of("matrix", "vector", "uniform", "log")),
    "factors": checks.optional(checked_width),
    "factor_bias": checks.optional(checks.flag),
    "activates": checks.one_of("output", "state"),
    "periods": _periods,
    "vocabulary": checked_width,
    "kind": str,
    "tensors": _tensors,
}
