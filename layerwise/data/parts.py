"""Splits the caller's data into its parts: the inputs, the targets and the weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core.errors import DataError
from ..network.losses import Loss
from ..network.specs import MAX_AXES
from ..network.state import ModelState
from .sources.buffers import BufferConfig
from .sources.torch_datasets import dataset_parts, is_dataset


@dataclass(frozen=True)
class DataSpec:
    """What the data is opened for: the model and the losses that it must fit.

    Without ``losses`` the data needs no targets, and any that it has are not read. Errors call it
    by its ``role``, such as "training".
    """

    model: ModelState
    losses: Sequence[Loss]
    weighted: bool
    buffering: BufferConfig
    role: str = ""
    max_batches: int | None = None  # A scan stops here, since a pass without a length may not end.
    counts_batches: bool = False  # Whether to count the batches of a pass that has no length.
    unit_range_error: str = ""  # If inputs must be from 0 to 1, the advice for those that are not.
    class_weights: list[float] = field(default_factory=list)  # Filled once the classes are known.

    @property
    def name(self) -> str:
        return f"{self.role} data".strip()


@dataclass(frozen=True)
class Parts:
    """The parts of the data, or of one batch, as the caller gave them. ``role`` names them."""

    role: str
    x: Any
    targets: list[Any]
    weights: list[Any]  # It holds one part, or none.


def split_parts(spec: DataSpec, data: Any) -> Parts:
    """Return the parts of ``data``. Raise if they are not those that the model needs."""
    data = dataset_parts(spec.name, data) if is_dataset(data) else data
    model, losses = spec.model, spec.losses
    parts = list(data) if isinstance(data, tuple | list) else None
    if (model.is_autoencoder or not losses) and not (parts and starts_with_inputs(model, data)):
        parts = [data]
    if parts and not losses and len(parts) == 1:
        return Parts(spec.role, parts[0], [], [])
    x, *targets = parts or [None]
    weights = [targets.pop()] if spec.weighted and targets else []
    if model.is_autoencoder:
        targets.insert(0, x)
    if bool(weights) == spec.weighted and len(targets) in (1, len(losses or model.losses)):
        return Parts(spec.role, x, targets, weights)
    raise DataError(f"the {spec.name} must be {_wanted(model, spec.weighted, parts or data)}")


def starts_with_inputs(model: ModelState, data: Sequence[Any]) -> bool:
    """Return whether ``data`` is a list of parts, and not the inputs as a list of rows."""
    if not 0 < len(data) <= 2 + len(model.losses):
        return False
    if isinstance(data, tuple) and len(getattr(data[0], "shape", None) or ()) > 1:
        return True
    first, row = _nested_shape(data[0]), model.network.layers[0].output_shape
    if row[-1] == 1 and first[-1:] != (1,):  # That axis may be left out.
        row = row[:-1]
    return len(first) > len(row)


def _nested_shape(value: Any) -> tuple[int, ...]:
    """Return the shape of nested lists, judged by the first element of each."""
    shape: list[int] = []
    while isinstance(value, tuple | list) and value and len(shape) <= MAX_AXES:
        shape.append(len(value))
        value = value[0]
    return *shape, *(getattr(value, "shape", None) or ())


def _wanted(model: ModelState, weighted: bool, data: Any) -> str:
    """Return the end of an error message: the form that the data needs, and the one it has."""
    is_list, is_autoencoder = isinstance(data, tuple | list), model.is_autoencoder
    parts = ["x"] if is_autoencoder else ["x", "y"]
    parts += ["weights"] if weighted else []
    wanted = f"({', '.join(parts)})" if len(parts) > 1 else "x or [x]"
    wanted += ", as the model is weighted" if weighted else ""
    wanted += ", or the same with targets for each loss" if len(model.losses) > 1 else ""
    advice = ""
    if is_list and len(data) == len(parts) + 1 and not weighted:
        advice = " For weights, build the model with weighted=True."
        advice += " For targets other than the inputs, use a Regressor." if is_autoencoder else ""
    if not is_list and len(parts) > 1:
        advice = f" Pass them as one tuple, as in finetune(({', '.join(parts)}))."
        advice += " Or name a column as target=." if hasattr(data, "columns") else ""
    given = f"{len(data)} parts" if is_list else f"a {type(data).__name__}"
    return f"{wanted}, not {given}.{advice}"
