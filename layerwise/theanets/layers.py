"""Converts the records of theanets' layers to layer dicts, and finds their arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import CheckpointError
from ..network.layers.cells import Kind, cell_for
from ..network.specs import CELLS, MAX_AXES, LayerSpec
from . import settings
from .arrays import StoredArray, find_array
from .inert_pickle import Global, Record, attribute, damaged, text
from .settings import checked_size, is_from_0_8, unmatched

Weights = dict[str, NDArray[Any]]

# Layers can share one long list, so the file's length alone does not bound the work.
MAX_PARTS = 100_000

_FORMS = {
    "Input": "input",
    "Feedforward": "ff",
    "Classifier": "ff",
    "Tied": "tied",
    "Concatenate": "concat",
    "Product": "product",
    "Flatten": "flat",
    "Reshape": "reshape",
    "Conv1": "conv1",
    "Conv2": "conv2",
    "Bidirectional": "bidirectional",
    **{name: name.lower() for name in ("RNN", "GRU", "LSTM", "MRNN", "MUT1", "SCRN", "Clockwork")},
    **dict.fromkeys(["RRNN", "ARRNN", "LRRNN"], "rrnn"),
}
_FIXED_ACTIVATIONS = {
    *("linear", "relu", "tanh", "logistic", "sigmoid", "softmax", "softplus"),
    *("rect:max", "rect:min", "rect:minmax", "norm:mean", "norm:max", "norm:std", "norm:z"),
}
_LEARNED = {"Prelu": ("leak",), "LGrelu": ("gain", "leak"), "Maxout": ("slope", "intercept")}
# theanets makes a closure of an activation such as "a+b", which only dill or cloudpickle can save.
_ACTIVATION_PACKAGES = "theanets", "theano", "dill", "cloudpickle"
_GPU_WRAPPERS = "CudaNdarray_unpickler", "GpuArray_unpickler"


def is_theanets_layer(value: object) -> bool:
    return isinstance(value, Record) and value.module.startswith("theanets.layers")


def form_of(layer: Record) -> str:
    """Return the form of a layer, or raise an error that names it if it cannot be read."""
    name = text(attribute(layer, "name"))
    if not is_theanets_layer(layer):
        raise CheckpointError(
            f"it holds a layer of a custom class, {name!r} ({layer!r}), whose code is not in the "
            "file. Only theanets' own layers can be read."
        )
    if layer.name not in _FORMS:
        kind = layer.name.lower() if layer.name.isidentifier() else repr(layer)
        raise unmatched(name, f"is of a kind that layerwise lacks ({kind})")
    return _FORMS[layer.name]


class Stack:
    """The layers that have been converted so far, and their arrays.

    ``outputs`` maps theanets' name for each output to its name here. ``edits`` turn the arrays,
    once they are read, into our parameters.
    """

    def __init__(self) -> None:
        self.layers: dict[str, dict[str, Any]] = {}
        self.arrays: dict[str, StoredArray] = {}
        self.outputs: dict[str, str] = {}
        self.edits: list[Callable[[Weights], None]] = []
        self._has_open_axes = False
        self._by_record: dict[Record, dict[str, Any]] = {}
        self._parts = 0

    def add(self, record: Record) -> None:
        """Convert the next layer."""
        old_name, form = text(attribute(record, "name")), form_of(record)
        if not old_name or settings.output_size(record) is None:
            raise CheckpointError(
                "a layer has no name or no size: it is damaged, or not from theanets 0.6 to 0.8."
            )
        layer = {"name": self._unique(old_name), "form": form}
        if form == "input":
            self._add_input(record, layer, old_name)
        elif form in ("ff", "tied"):
            self._add_dense(record, layer, old_name)
        elif form in ("conv1", "conv2"):
            self._add_convolution(record, layer, old_name)
        elif form in CELLS or form == "bidirectional":
            self._add_recurrent(record, layer, old_name)
        else:
            self._add_weightless(record, layer)
        # To theanets, a bare "out" is the output of the layer just before.
        self.outputs["out"] = self.outputs[f"{old_name}:out"] = f"{layer['name']}:out"
        self.layers[layer["name"]] = self._by_record[record] = layer

    def _unique(self, old_name: str) -> str:
        """Return a valid, unused name. theanets allows colons, and names that repeat."""
        name = old_name.replace(":", "_")
        while name in self.layers:
            self._count(len(name))
            name += f"-{len(self.layers)}"
        return name

    def _add_input(self, record: Record, layer: dict[str, Any], old_name: str) -> None:
        if self.layers:
            raise CheckpointError(
                f"it has a second input layer, {old_name!r}. Only nets with one can be read."
            )
        shape, axes = settings.output_shape(record), settings.axes_of(attribute(record, "input"))
        if (axes or 0) > MAX_AXES:
            raise unmatched(old_name, f"has {axes} axes")
        lengths: list[int | None] = [None] * ((axes or 2) - 2)
        if isinstance(shape, tuple | list) and len(shape) == len(lengths) + 1:
            lengths = [x if x is None else _size(x, layer) for x in shape[:-1]]
        layer["size"] = _size(settings.output_size(record), layer)
        if lengths not in ([], [None]):  # Recurrent layers add a time axis by themselves.
            layer["shape"] = *lengths, layer["size"]
        self._has_open_axes = None in lengths
        self.outputs["x"] = self.outputs[old_name] = f"{layer['name']}:out"

    def _add_dense(self, record: Record, layer: dict[str, Any], old_name: str) -> None:
        size = layer["size"] = _size(settings.output_size(record), layer)
        sources, params = self._sources(record, layer), self._params(record)
        if layer["form"] == "tied":
            layer["partner"] = self._partner(record, layer)
        for old, new in sources.items() if layer["form"] == "ff" else ():
            old_label, label = ("w", "w") if len(sources) == 1 else (f"w_{old}", f"w_{new}")
            shape = self._size_of(new), size
            self._keep(layer, label, params.get(f"{old_name}.{old_label}"), shape)
        self._keep(layer, "b", params.get(f"{old_name}.b"), (size,))
        layer["activation"] = self._activation(record, layer)
        self.outputs[f"{old_name}:pre"] = f"{layer['name']}:pre"

    def _add_convolution(self, record: Record, layer: dict[str, Any], old_name: str) -> None:
        size = layer["size"] = _size(settings.output_size(record), layer)
        layer |= settings.convolution_keys(record, int(layer["form"][-1]), layer["name"])
        params, name = self._params(record), f"{layer['name']}.w"
        channels, window = (size, self._only_input(record, layer)), layer["filter_size"]
        self._keep(layer, "w", params.get(f"{old_name}.w"), (*channels, *(1, *window)[-2:]))
        self._keep(layer, "b", params.get(f"{old_name}.b"), (size,))
        layer["activation"] = self._activation(record, layer)
        self.outputs[f"{old_name}:pre"] = f"{layer['name']}:pre"

        def flip(weights: Weights) -> None:  # theanets flips its filters, and we do not.
            weights[name] = weights[name][..., ::-1, ::-1].copy().reshape(*channels, *window)

        self.edits.append(flip)

    def _add_recurrent(self, record: Record, layer: dict[str, Any], old_name: str) -> None:
        inputs, ways = self._only_input(record, layer), {"": record}
        if layer["form"] == "bidirectional":
            match attribute(record, "forward"), attribute(record, "backward"):
                case Record() as forward, Record() as backward if form_of(forward) in CELLS:
                    ways, layer["worker"] = {"fw_": forward, "bw_": backward}, form_of(forward)
                case _:
                    raise unmatched(old_name, "has a worker that is not recurrent")
        elif settings.is_backward(record):
            layer["direction"] = "backward"
        found = [self._add_cell(cell, layer, way, inputs) for way, cell in ways.items()]
        backwards = [settings.is_backward(cell) for cell in ways.values()]
        if len(ways) > 1 and (found[0] != found[1] or backwards != [False, True]):
            raise unmatched(old_name, "has two halves that differ in more than their direction")
        keys, units, has_pre = found[0]
        layer |= keys | {"size": units * len(ways)}
        if backwards[-1]:
            layer["leaves_reversed"] = True
        if has_pre:  # In other cells, our ":pre" is not the same value as theanets'.
            self.outputs[f"{old_name}:pre"] = f"{layer['name']}:pre"

    def _add_cell(
        self, record: Record, layer: dict[str, Any], way: str, inputs: int
    ) -> tuple[dict[str, Any], int, bool]:
        """Keep one direction's arrays. Return its spec keys, size and ``is_activated_last``."""
        name, form = layer["name"], layer.get("worker", layer["form"])
        if form_of(record) != form:
            raise unmatched(name, "has two halves of different kinds")
        units = layer["size"] = _size(settings.output_size(record), layer)
        keys = settings.cell_keys(record, form, name)
        cell = cell_for(LayerSpec(name=name, form=form, **keys), inputs, units)
        params, old_name = self._params(record), text(attribute(record, "name"))
        parts = {part.name: part for part in cell.parts}
        for old, labels in settings.joined_params(record, form).items():
            first, *_ = (parts.pop(label) for label in labels)
            shape = *first.shape[1:], units * len(labels)
            self._keep(layer, f"{way}joined {old}", params.pop(f"{old_name}.{old}", None), shape)
            self._split(f"{name}.{way}joined {old}", [f"{name}.{way}{x}" for x in labels])
        for label, part in parts.items():
            variable = params.pop(f"{old_name}.{label}", None)
            variable = attribute(record, "_rates") if part.kind is Kind.RATES else variable
            self._keep(layer, way + label, variable, part.shape[::-1])
        if params:
            raise unmatched(name, f"has a parameter that its cell lacks, {next(iter(params))!r}")
        if form == "clockwork":
            self._find_periods(record, layer, units)
        if form in ("lstm", "mut1"):  # These ignore their activation.
            return keys | {"activation": "tanh"}, units, False
        function = attribute(record, "activate")
        if way and isinstance(function, Record) and function.name in _LEARNED:
            raise unmatched(name, f"learns a {function.name.lower()} for each direction")
        return keys | {"activation": self._activation(record, layer)}, units, cell.is_activated_last

    def _split(self, joined: str, names: list[str]) -> None:
        def split(weights: Weights) -> None:
            weights.update(zip(names, np.split(weights.pop(joined), len(names), -1), strict=True))

        self.edits.append(split)

    def _find_periods(self, record: Record, layer: dict[str, Any], units: int) -> None:
        """Take a clockwork's periods from the two arrays that theanets computes with."""
        of_units, mask = (f"{layer['name']}.{label}" for label in ("period", "mask"))
        array = _shared_value(attribute(record, "_period"))
        self.arrays[of_units] = find_array(array, of_units, (units,), allow_integers=True)
        self._keep(layer, "mask", attribute(record, "_mask"), (units, units))

        def find(weights: Weights) -> None:
            arrays = weights.pop(of_units), weights.pop(mask)
            layer["periods"] = settings.clockwork_periods(*arrays, layer["name"])

        self.edits.append(find)

    def _only_input(self, record: Record, layer: dict[str, Any]) -> int:
        """Set the input of a layer that takes only one, and return its size."""
        if len(self._sources(record, layer)) > 1:
            raise unmatched(layer["name"], "has several inputs")
        return self._size_of(layer["inputs"][0])

    def _add_weightless(self, record: Record, layer: dict[str, Any]) -> None:
        """Size a layer without weights. theanets ignores its stored activation and size."""
        sizes = [self._size_of(name) for name in self._sources(record, layer).values()]
        match layer["form"], settings.output_shape(record):
            case "concat", _ if is_from_0_8(record) and len(sizes) > 1:
                raise unmatched(layer["name"], "is a concat of theanets 0.8, of unknown order")
            case "concat", _:
                layer["size"] = _size(sum(sizes), layer)
            case "product", _:
                layer["size"] = max(sizes)
            case "flat" | "reshape", _ if self._has_open_axes:
                raise unmatched(layer["name"], f"is a {layer['form']} of inputs of any length")
            case "flat", _:
                layer["size"] = _size(settings.output_size(record), layer)
            case "reshape", [*shape] if shape:
                self._count(len(shape))
                layer["shape"] = tuple(_size(size, layer) for size in shape)
                layer["size"] = layer["shape"][-1]
            case _:
                raise damaged(f"layer {layer['name']!r} has no shape")

    def _sources(self, record: Record, layer: dict[str, Any]) -> dict[str, str]:
        """Set the layer's inputs, and return their new names by their old ones.

        They are sorted by the old names, as theanets concatenates them.
        """
        names = settings.input_names(record)
        self._count(len(names))
        for old in names:
            if old not in self.outputs and f"{old.rpartition(':')[0]}:out" in self.outputs:
                raise unmatched(layer["name"], f"reads {old!r}, an output that layerwise lacks")
        sources = {old: self.outputs[old] for old in sorted(names) if old in self.outputs}
        if not names or len(set(sources.values())) < len(names):
            raise damaged(f"the inputs of layer {layer['name']!r} are not earlier layers")
        layer["inputs"] = list(sources.values())
        return sources

    def _params(self, record: Record) -> dict[str | None, object]:
        params = attribute(record, "_params")
        if not isinstance(params, list):
            return {}
        self._count(len(params))
        return {text(attribute(param, "name")): param for param in params}

    def _partner(self, record: Record, layer: dict[str, Any]) -> str:
        """Return the name of the earlier layer whose matrix a tied layer shares."""
        other = attribute(record, "partner")
        partner = self._by_record.get(other) if isinstance(other, Record) else None
        if partner is None:
            raise CheckpointError(
                f"its layer {layer['name']!r} is tied to one that does not come before it in this "
                "net. Such a layer cannot be read."
            )
        matrix = self.arrays.get(f"{partner['name']}.w")
        if not matrix or matrix.shape != (layer["size"], *map(self._size_of, layer["inputs"])):
            raise damaged(f"layer {layer['name']!r} does not mirror its partner")
        return str(partner["name"])

    def _activation(self, record: Record, layer: dict[str, Any]) -> str:
        """Return the name of the layer's activation.

        The pickled function decides, since a user's class can take over one of theanets' names.
        """
        name, function = text(settings.setting(record, "activation")), attribute(record, "activate")
        match function:
            case Record(package="theanets") if is_from_0_8(record) and function.name.isidentifier():
                raise unmatched(layer["name"], f"has theanets 0.8's {function.name.lower()}")
            case Record(package="theanets") if function.name in _LEARNED:
                return self._learned(function, layer)
            case Global(package=package) if package not in _ACTIVATION_PACKAGES:
                name = f"{function.module}.{function.name}"
            case _ if name is None:
                raise damaged(f"layer {layer['name']!r} has no activation")
            case _ if _FIXED_ACTIVATIONS.issuperset(name.split("+")):
                return name
        raise CheckpointError(
            f"its layer {layer['name']!r} has a custom activation, {name!r}, whose code is not in "
            "the file. Only theanets' own activations can be read."
        )

    def _learned(self, function: Record, layer: dict[str, Any]) -> str:
        """Keep the parameters of a learned activation, and return its name."""
        name, shape = function.name.lower(), (layer["size"],)
        pieces = (_size(attribute(function, "pieces"), layer),) if name == "maxout" else ()
        for label in _LEARNED[function.name]:
            self._keep(layer, label, attribute(function, label), shape + pieces)
        return f"{name}:{pieces[0]}" if pieces else name

    def _keep(
        self, layer: dict[str, Any], label: str, variable: object, shape: tuple[int, ...]
    ) -> None:
        """Check a shared variable's array, and note it as the layer's parameter ``label``."""
        name = f"{layer['name']}.{label}"
        if name in self.arrays:
            raise damaged(f"two parameters are called {name!r}")
        self.arrays[name] = find_array(_shared_value(variable), name, shape)

    def _size_of(self, output: str) -> int:
        return int(self.layers[output.partition(":")[0]]["size"])

    def _count(self, parts: int) -> None:
        """Add to the work done so far, and raise past ``MAX_PARTS``."""
        self._parts += parts
        if self._parts > MAX_PARTS:
            raise damaged(f"its layers have more than {MAX_PARTS:,} inputs and parameters")


def _size(value: object, layer: dict[str, Any]) -> int:
    return checked_size(value, layer["name"])


def _shared_value(variable: object) -> object:
    """Return the array record in one of Theano's shared variables, from a CPU or a GPU."""
    match attribute(variable, "container", "storage"):
        case [Record(name=name, args=(array, *_))] if name in _GPU_WRAPPERS:
            return array
        case [array]:
            return array
    return None
