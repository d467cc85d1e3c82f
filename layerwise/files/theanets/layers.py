"""Converts the records of theanets' layers to layer dicts, and finds their arrays."""

from typing import Any

from ...errors import CheckpointError
from .arrays import StoredArray, find_array, number
from .inert_pickle import Global, Record, attribute, damaged, text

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
}
_FAMILIES = {"recurrent": "recurrent", "convolution": "convolutional", "tree": "tree"}
_FIXED_ACTIVATIONS = {
    *("linear", "relu", "tanh", "logistic", "sigmoid", "softmax", "softplus"),
    *("rect:max", "rect:min", "rect:minmax", "norm:mean", "norm:max", "norm:std", "norm:z"),
}
_LEARNED = {"Prelu": ("leak",), "LGrelu": ("gain", "leak"), "Maxout": ("slope", "intercept")}
# Only the last two can save the closure that theanets makes of "a+b".
_ACTIVATION_PACKAGES = "theanets", "theano", "dill", "cloudpickle"
_GPU_WRAPPERS = "CudaNdarray_unpickler", "GpuArray_unpickler"

ONLY_DENSE = "Only dense nets can be read from theanets' files."


def is_theanets_layer(value: object) -> bool:
    return isinstance(value, Record) and value.module.startswith("theanets.layers")


def form_of(layer: Record) -> str:
    """Return the form of a layer, or raise an error that names it if it cannot be read."""
    name = text(attribute(layer, "name"))
    if not is_theanets_layer(layer):
        raise CheckpointError(
            f"it holds a layer of a custom class, {name!r} ({layer!r}), whose code is not in the "
            "file. Only theanets' own dense layers can be read."
        )
    family = _FAMILIES.get(layer.module.rpartition(".")[2])
    if family or layer.name not in _FORMS:
        kind = layer.name.lower() if layer.name.isidentifier() else repr(layer)
        what = f"a {family} layer" if family else "an unknown kind of layer"
        raise CheckpointError(f"it holds {what}, {name!r} ({kind}). {ONLY_DENSE}")
    return _FORMS[layer.name]


class Stack:
    """The layers that have been converted so far, and their arrays.

    ``outputs`` maps theanets' name for each output to its name here.
    """

    def __init__(self) -> None:
        self.layers: dict[str, dict[str, Any]] = {}
        self.arrays: dict[str, StoredArray] = {}
        self.outputs: dict[str, str] = {}
        self._by_record: dict[Record, dict[str, Any]] = {}
        self._parts = 0

    def add(self, record: Record) -> None:
        """Convert the next layer."""
        old_name, form = text(attribute(record, "name")), form_of(record)
        if not old_name or attribute(record, "size") is None:
            raise CheckpointError(
                "a layer has no name or no size: it is damaged, or not from theanets 0.6 or 0.7."
            )
        layer = {"name": self._unique(old_name), "form": form}
        if form == "input":
            self._add_input(record, layer, old_name)
        elif form in ("ff", "tied"):
            self._add_dense(record, layer, old_name)
            self.outputs[f"{old_name}:pre"] = f"{layer['name']}:pre"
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
        layer["size"] = _size(attribute(record, "size"), layer)
        self.outputs["x"] = self.outputs[old_name] = f"{layer['name']}:out"

    def _add_dense(self, record: Record, layer: dict[str, Any], old_name: str) -> None:
        size = layer["size"] = _size(attribute(record, "size"), layer)
        sources, params = self._sources(record, layer), self._params(record)
        if layer["form"] == "tied":
            layer["partner"] = self._partner(record, layer)
        for old, new in sources.items() if layer["form"] == "ff" else ():
            old_label, label = ("w", "w") if len(sources) == 1 else (f"w_{old}", f"w_{new}")
            shape = self._size_of(new), size
            self._keep(layer, label, params.get(f"{old_name}.{old_label}"), shape)
        self._keep(layer, "b", params.get(f"{old_name}.b"), (size,))
        layer["activation"] = self._activation(record, layer)

    def _add_weightless(self, record: Record, layer: dict[str, Any]) -> None:
        """Size a layer without weights. theanets ignores its stored activation and size."""
        sizes = [self._size_of(name) for name in self._sources(record, layer).values()]
        match layer["form"], attribute(record, "shape"):
            case "concat", _:
                layer["size"] = _size(sum(sizes), layer)
            case "product", _:
                layer["size"] = max(sizes)
            case "flat", _:
                layer["size"] = _size(attribute(record, "size"), layer)
            case "reshape", list(shape) if shape:
                self._count(len(shape))
                layer["shape"] = tuple(_size(size, layer) for size in shape)
                layer["size"] = layer["shape"][-1]
            case _:
                raise damaged(f"layer {layer['name']!r} has no shape")

    def _sources(self, record: Record, layer: dict[str, Any]) -> dict[str, str]:
        """Set the layer's inputs, and return their new names by their old ones.

        They are sorted by the old names, as theanets concatenates them.
        """
        names = _keys(attribute(record, "inputs"))
        self._count(len(names))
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
        name, function = text(attribute(record, "activation")), attribute(record, "activate")
        match function:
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
    size = number(value)
    if size is None or not 0 < size < 2**40 or size != int(size):
        raise damaged(f"layer {layer['name']!r} has an impossible size")
    return int(size)


def _keys(mapping: object) -> list[str]:
    """Return the keys of a pickled dict or ``OrderedDict``."""
    match mapping:
        case dict(items) | Record(items=dict(items)):
            return list(items)
        case Record(name="OrderedDict", args=(list(pairs),)):  # As Python 2 writes it.
            keys = (pair[0] if isinstance(pair, list) and pair else None for pair in pairs)
            return [text(key) or "" for key in keys]
    return []


def _shared_value(variable: object) -> object:
    """Return the array record in one of Theano's shared variables, from a CPU or a GPU."""
    match attribute(variable, "container", "storage"):
        case [Record(name=name, args=(array, *_))] if name in _GPU_WRAPPERS:
            return array
        case [array]:
            return array
    return None
