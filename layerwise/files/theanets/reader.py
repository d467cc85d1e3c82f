"""Reads a dense net that theanets 0.6 or 0.7 pickled, and runs nothing from the file.

0.6 pickles a net's whole ``__dict__``, graphs and compiled functions included, and its class
implies the loss. 0.7 pickles the pair ``(layers, losses)``.
"""

import math
from dataclasses import dataclass
from typing import IO, Any

from numpy.typing import NDArray

from ...errors import CheckpointError
from . import inert_pickle
from .arrays import number, read_arrays
from .inert_pickle import Global, Record, attribute, damaged, text
from .layers import MAX_PARTS, ONLY_DENSE, Stack, form_of, is_theanets_layer

_KINDS = "Regressor", "Classifier", "Autoencoder"
_UNREADABLE_MODELS = {"theanets.recurrent": "recurrent", "theanets.convolution": "convolutional"}
_LOSSES = {
    "MeanSquaredError": "mse",
    "MeanAbsoluteError": "mae",
    "CrossEntropy": "xe",
    "KullbackLeiblerDivergence": "kl",
    "Hinge": "hinge",
    "GaussianLogLikelihood": "gll",
    "MaximumMeanDiscrepancy": "mmd",
}


@dataclass(frozen=True)
class OldLoss:
    """One term of a theanets model's loss. If it ``is_custom``, ``name`` is the user's class."""

    name: str
    output_name: str
    weight: float = 1.0
    weighted: bool = False
    is_custom: bool = False
    mean_name: str | None = None
    covar_name: str | None = None
    covar_eps: float | None = None


@dataclass(frozen=True)
class OldModel:
    """A model as theanets saved it.

    ``weights`` are keyed by ``layer.param``, and matrices are (inputs, outputs). ``subclass`` names
    the user's class, if the net was of one: its methods are not in the file, and ``kind`` is then
    inferred.
    """

    kind: str
    layers: list[dict[str, Any]]
    weights: dict[str, NDArray[Any]]
    losses: tuple[OldLoss, ...]
    subclass: str | None


def read(stream: IO[bytes]) -> OldModel:
    """Read the pickle at the position of a seekable ``stream``, and leave the stream after it."""
    start = stream.tell()
    root = inert_pickle.load(stream)
    end = stream.tell()
    stream.read(1)  # gzip compares its checksum only on reaching the end.
    net, layers, loss_records = _find_net(root)
    _require_dense(net, layers)
    stack = Stack()
    for layer in layers:
        stack.add(layer)
    kind = _kind(net, layers[0], loss_records)
    losses = tuple(_loss(record, stack) for record in loss_records) or (_implied(net, kind, stack),)
    weights = read_arrays(stream, stack.arrays, end - start)
    stream.seek(end)
    subclass = None if net.package == "theanets" else net.name
    return OldModel(kind, list(stack.layers.values()), weights, losses, subclass)


def _find_net(root: object) -> tuple[Record, list[Record], list[Record]]:
    """Return the records of the net, its layers and its losses.

    A user's subclass can have any name, so a net is recognized by its layers.
    """
    for net in root, attribute(root, "network"):  # The second is for an Experiment.
        match net:
            case Record(state=(list(layers), list(losses))):
                pass
            case Record(state={"layers": list(layers), "losses": list(losses)}):
                pass
            case Record(state={"layers": list(layers)}):
                losses = []
            case _:
                continue
        if len(layers) + len(losses) > MAX_PARTS:
            raise damaged(f"it has more than {MAX_PARTS:,} layers and losses")
        if any(map(is_theanets_layer, layers)):
            if not all(isinstance(part, Record) for part in layers + losses):
                raise damaged("something else stands among its layers or losses")
            return net, layers, losses
    what = f"a pickle of {root!r}" if isinstance(root, Global) else "some other pickle"
    raise CheckpointError(
        f"it is not a model of layerwise or of theanets 0.6 or 0.7, but {what}. It was refused, "
        "and nothing in it was run."
    )


def _require_dense(net: Record, layers: list[Record]) -> None:
    """Raise unless the net is dense. Layers are checked first, as their kind says more."""
    forms = [form_of(layer) for layer in layers]
    if family := _UNREADABLE_MODELS.get(net.module):
        raise CheckpointError(f"it holds a {family} model, {net!r}. {ONLY_DENSE}")
    if forms[0] != "input" or len(forms) < 2:
        raise damaged("it does not have an input layer followed by others")
    axes = _axes(attribute(layers[0], "input") or attribute(net, "x"))
    if axes not in (None, 2):
        raise CheckpointError(
            f"its input has {axes} axes, as for a recurrent or convolutional model. {ONLY_DENSE}"
        )


def _axes(variable: object) -> int | None:
    """Return the number of dimensions of one of Theano's symbolic tensors."""
    pattern = attribute(variable, "type", "broadcastable")
    return len(pattern) if isinstance(pattern, tuple) else None


def _kind(net: Record, input_layer: Record, losses: list[Record]) -> str:
    """Return the name of the model class that stands for the net."""
    if net.package == "theanets" and net.name in _KINDS:
        return net.name
    # A subclass does not name its base, but what it is trained towards gives that away.
    if not losses:
        if attribute(net, "labels") is not None:
            return "Classifier"
        lacks_targets = attribute(net, "x") is not None and attribute(net, "targets") is None
        return "Autoencoder" if lacks_targets else "Regressor"
    target = attribute(losses[0], "_target")
    if target is not None and target is attribute(input_layer, "input"):
        return "Autoencoder"
    wants_labels = _axes(target) == 1 or _short_name(losses[0]) in ("xe", "hinge")
    return "Classifier" if wants_labels else "Regressor"


def _short_name(loss: Record) -> str | None:
    return _LOSSES.get(loss.name) if loss.package == "theanets" else None


def _implied(net: Record, kind: str, stack: Stack) -> OldLoss:
    """Return the loss of a net that stores none, as in theanets 0.6."""
    weighted = bool(number(attribute(net, "weighted")))
    return OldLoss("xe" if kind == "Classifier" else "mse", stack.outputs["out"], weighted=weighted)


def _loss(record: Record, stack: Stack) -> OldLoss:
    def output(field: str) -> str | None:
        old = text(attribute(record, field))
        return None if old is None else stack.outputs.get(old, old)

    name = _short_name(record)
    is_gll = name == "gll"
    return OldLoss(
        name=name or record.name,
        output_name=output("output_name") or stack.outputs["out"],
        weight=_finite(attribute(record, "weight"), default=1.0),
        weighted=attribute(record, "_weights") is not None,
        is_custom=name is None,
        mean_name=output("mean_name") if is_gll else None,
        covar_name=output("covar_name") if is_gll else None,
        covar_eps=_finite(attribute(record, "covar_eps"), default=1e-3) if is_gll else None,
    )


def _finite(value: object, default: float) -> float:
    """Return a finite number, or else ``default``: users can give a Theano expression instead."""
    found = number(value)
    return float(found) if found is not None and math.isfinite(found) else default
