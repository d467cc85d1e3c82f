"""Reads a net that theanets 0.6 to 0.8 pickled, and runs nothing from the file.

0.6 pickles a net's whole ``__dict__``, graphs and compiled functions included, and its class
implies the loss. Later versions pickle the pair ``(layers, losses)``.
"""

import math
from dataclasses import dataclass
from typing import IO, Any

from numpy.typing import NDArray

from ..core.errors import CheckpointError
from ..network.specs import CELLS
from . import inert_pickle
from .arrays import number, read_arrays
from .inert_pickle import Global, Record, attribute, damaged, text
from .layers import MAX_PARTS, Stack, form_of, is_theanets_layer
from .settings import axes_of, is_from_0_8

_KINDS = "Regressor", "Classifier", "Autoencoder"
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
    """One term of a theanets model's loss. One that ``is_custom`` cannot be rebuilt."""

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
    is_from_0_8: bool


def read(stream: IO[bytes]) -> OldModel:
    """Read the pickle at the position of a seekable ``stream``, and leave the stream after it."""
    start = stream.tell()
    root = inert_pickle.load(stream)
    end = stream.tell()
    stream.read(1)  # gzip compares its checksum only on reaching the end.
    net, layers, loss_records = _find_net(root)
    _require_known_layout(net, layers, loss_records)
    stack = Stack()
    for layer in layers:
        stack.add(layer)
    kind = _kind(net, layers[0], loss_records)
    losses = tuple(_loss(record, stack) for record in loss_records) or (_implied(net, kind, stack),)
    weights = read_arrays(stream, stack.arrays, end - start)
    for edit in stack.edits:
        edit(weights)
    stream.seek(end)
    subclass = None if net.package == "theanets" else net.name
    converted = list(stack.layers.values())
    return OldModel(kind, converted, weights, losses, subclass, is_from_0_8(layers[0]))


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
        f"it is not a model of layerwise or of theanets 0.6 to 0.8, but {what}. It was refused, "
        "and nothing in it was run."
    )


def _require_known_layout(net: Record, layers: list[Record], losses: list[Record]) -> None:
    """Raise unless the net has layers that can be read, and rows as the first axis of its data."""
    forms = [form_of(layer) for layer in layers]
    if forms[0] != "input" or len(forms) < 2:
        raise damaged("it does not have an input layer followed by others")
    axes = axes_of(attribute(layers[0], "input") or attribute(net, "x"))
    is_recurrent = any(form in CELLS or form == "bidirectional" for form in forms)
    if not losses and (is_recurrent or axes not in (None, 2) or net.module == "theanets.recurrent"):
        raise CheckpointError(
            "it holds a recurrent model of theanets 0.6, whose data have time as their first axis. "
            "Only those of 0.7 and 0.8 can be read."
        )


def _kind(net: Record, input_layer: Record, losses: list[Record]) -> str:
    """Return the name of the model class that stands for the net."""
    if net.package == "theanets" and net.name in _KINDS:
        return net.name
    # A pickle does not name the base of a subclass, so we infer it from the training targets.
    if not losses:
        if attribute(net, "labels") is not None:
            return "Classifier"
        lacks_targets = attribute(net, "x") is not None and attribute(net, "targets") is None
        return "Autoencoder" if lacks_targets else "Regressor"
    target = attribute(losses[0], "_target")
    if target is not None and target is attribute(input_layer, "input"):
        return "Autoencoder"
    wants_labels = axes_of(target) == 1 or _short_name(losses[0]) in ("xe", "hinge")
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
    fields = "output_name", "mean_name", "covar_name"
    read = (text(attribute(record, field)) or "" for field in fields)
    lacks_output = any(":" in old and old not in stack.outputs for old in read)
    return OldLoss(
        name=name or record.name,
        output_name=output("output_name") or stack.outputs["out"],
        weight=_finite(attribute(record, "weight"), default=1.0),
        weighted=attribute(record, "_weights") is not None,
        is_custom=name is None or lacks_output,
        mean_name=output("mean_name") if is_gll else None,
        covar_name=output("covar_name") if is_gll else None,
        covar_eps=_finite(attribute(record, "covar_eps"), default=1e-3) if is_gll else None,
    )


def _finite(value: object, default: float) -> float:
    """Return a finite number, or else ``default``: users can give a Theano expression instead."""
    found = number(value)
    return float(found) if found is not None and math.isfinite(found) else default
