"""Turns theanets' older spellings into today's, and names what is not supported.

Only the public classes call this, on the way in, so nothing below them sees an old name.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ..core.errors import ConfigurationError, warn
from ..network.specs import naming_layer, require_few_layers

OPTIONS = {
    "optimize": "algo",
    "algorithm": "algo",
    "hidden_dropouts": "hidden_dropout",
    "input_dropouts": "input_dropout",
    "num_updates": "max_updates",
    "gradient_clip": "max_gradient_elem",
    "max_gradient_clip": "max_gradient_elem",
    "contractive_l2": "contractive",
}
_LOSSES = {
    "meansquarederror": "mse",
    "meanabsoluteerror": "mae",
    "crossentropy": "xe",
    "kullbackleiblerdivergence": "kl",
    "kld": "kl",
    "gaussianloglikelihood": "gll",
    "maximummeandiscrepancy": "mmd",
}
_ACTIVATIONS = {"leaky-relu": "prelu", "leaky-gain-relu": "lgrelu"}
_DEFAULT_ALGOS = "rmsprop", "layerwise"  # What the training calls pass if no algo was given.

_UNSUPPORTED = {
    "algo": dict.fromkeys(["hf", "esgd", "cg", "bfgs", "lm"], "'rmsprop' or 'adam'"),
    "layer": {"arrnn": "'rrnn'", "lrrnn": "'rrnn' with rate='vector'"},
}


def _require_supported(kind: str, name: object) -> None:
    if isinstance(name, str) and (instead := _UNSUPPORTED[kind].get(name.lower())):
        raise ConfigurationError(f"theanets' {kind} {name!r} is not supported. Use {instead}.")


def renamed(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords under today's names. Raises if one is given under two names."""
    keywords = _with_regularizers(keywords)
    given = {name: value for name, value in keywords.items() if name not in OPTIONS}
    for old in (name for name in keywords if name in OPTIONS):
        if (new := OPTIONS[old]) in given:
            raise ConfigurationError(f"{old} is an older name for {new}; give only one of them.")
        given[new] = keywords[old]
    return given


def _with_regularizers(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords with those that ``regularizers`` holds."""
    given = dict(keywords)
    inner = given.pop("regularizers", None) or {}
    if not isinstance(inner, Mapping):
        raise ConfigurationError(
            "regularizers takes a dict of options, as in dict(weight_l2=0.1), and no objects."
        )
    for name in given.keys() & inner.keys():
        raise ConfigurationError(f"{name} is given twice: by itself, and in regularizers.")
    return given | dict(inner)


def options(algo: object, keywords: Mapping[str, Any]) -> tuple[object, dict[str, Any]]:
    """Return a training call's algo and options under today's names.

    An ``algo`` that is given under an older name takes the place of the default.
    """
    given = renamed(keywords)
    if "algo" in given and algo not in _DEFAULT_ALGOS:
        raise ConfigurationError("optimize and algorithm are older names for algo; give only one.")
    algo = given.pop("algo", algo)
    for name in algo, given.get("subalgo"):
        _require_supported("algo", name)
    return algo, given


def loss(form: Any, keywords: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return a loss and its options under today's names. A dict has the name under ``form``."""
    given = {**keywords, **form} if isinstance(form, Mapping) else {"form": form, **keywords}
    form = given.pop("form", None)
    if isinstance(form, str):
        form = _LOSSES.get(form.lower(), form)
    return form, given


def layers(given: Any) -> Any:
    """Return the layers under today's names. Anything but a list is passed on unchanged."""
    if not isinstance(given, Sequence) or isinstance(given, str):
        return given
    require_few_layers(given)
    result = []
    for index, layer in enumerate(given):
        with naming_layer(index, "out" if index == len(given) - 1 else f"hid{index}"):
            result.append(_layer(layer))
    return result


def _layer(layer: Any) -> Any:
    if isinstance(layer, Mapping):
        words = {key: word(layer[key]) for key in ("form", "activation", "worker") if key in layer}
        if str(words.get("form")) == "softmax":
            words |= {"form": "ff", "activation": "softmax"}
        if layer.get("input_noise"):
            warn(
                "input_noise has no effect as a layer's key, and had none in theanets. Give it to "
                "train, or there give noise={name: level} for the output that the layer reads."
            )
        return {key: value for key, value in {**layer, **words}.items() if key != "input_noise"}
    return type(layer)(map(word, layer)) if type(layer) in (tuple, list) else word(layer)


def word(given: Any) -> Any:
    """Return today's name for a form or an activation.

    theanets' ``classifier`` layer is a dense one with a softmax.
    """
    _require_supported("layer", given)
    if not isinstance(given, str):
        return given
    return "softmax" if given.lower() == "classifier" else _ACTIVATIONS.get(given.lower(), given)
