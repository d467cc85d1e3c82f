"""Inputs with their targets and weights, read a micro-batch at a time."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from ..core.errors import DataError
from ..network.losses import Loss
from ..network.specs import MAX_AXES
from ..network.state import ModelState
from .fields import Field, Inputs, RowWeights, Weights, spread_over
from .sources.buffers import BufferConfig
from .sources.gathering import Load
from .sources.readers import Rows, count_of, pieces
from .sources.selections import Selection
from .sources.source import Source
from .sources.torch_datasets import dataset_parts, is_dataset
from .targets import Labels, Targets

SomeField = TypeVar("SomeField", bound=Field)


@dataclass(frozen=True)
class DataSpec:
    """What data is opened for: the model and the losses that it must fit, and its name in errors.

    Without ``losses`` it needs no targets, and any that it has are unread. A pass of unknown length
    may never end, so a scan of all of it stops after ``max_batches``. ``on_parts`` sees the inputs
    and the targets before they are checked. ``class_weights`` is filled once the classes are known.
    """

    model: ModelState
    losses: Sequence[Loss]
    weighted: bool
    buffering: BufferConfig
    role: str = ""
    max_batches: int | None = None
    needs_shares: str = ""  # If inputs must be from 0 to 1, the advice for those that are not.
    counts_batches: bool = False  # Whether to find the length of a pass that does not tell it.
    on_parts: Callable[[Any, list[Any]], None] | None = None
    class_weights: list[float] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.role} data".strip()


class Examples:
    """Data whose rows can be read in any order: inputs ``x``, ``targets`` and weights ``w``."""

    def __init__(self, spec: DataSpec, data: Any) -> None:
        model, losses, role = spec.model, spec.losses, spec.role
        self._model, self._buffering = model, spec.buffering
        if is_dataset(data):
            data = dataset_parts(spec.name, data)
        x, targets, w = _parts(spec, data)
        if spec.on_parts:
            spec.on_parts(x, targets if losses else [])
        self._class_weights = spec.class_weights
        self.x = Inputs(model, x, role, buffering=spec.buffering)
        self.x.needs_shares = spec.needs_shares
        self.targets = self._targets(targets, role, list(losses)) if losses else []
        self.w: Weights | None = None
        if w:
            within = self.x.output_shapes[(losses or model.losses)[0].output]
            source = self._source_like(f"{role} weights", w[0], self.targets)
            self.w = Weights(model, source, within[:-1] if model.is_classifier else within)
        if not self.rows:
            raise DataError(f"the {self.x.source.name} have no rows.")

    @property
    def rows(self) -> int:
        return self.x.rows

    @property
    def sources(self) -> list[Source]:
        """The sources of all fields, each once."""
        parts = [self.x, *self.targets, *([self.w] if self.w else [])]
        return list(dict.fromkeys(part.source for part in parts))

    @property
    def may_vary(self) -> bool:
        """Whether rows may differ from read to read, as a ``Dataset`` may augment at random."""
        return self.x.source.reader.may_vary

    @property
    def is_exact(self) -> bool:
        """Whether the model may tell values apart that are equal as float32."""
        model = self._model
        may_scale = model.standardize or model.scaling.inputs
        return bool(model.dtype.itemsize > 4 or may_scale or model.network.vocabulary)

    def selecting(self, selection: Selection) -> "Examples":
        """Return a view of the selected rows."""
        return self.with_sources(lambda source: source.selecting(selection))

    def with_sources(self, replacement: Callable[[Source], Source]) -> "Examples":
        """Return a shallow copy that reads from ``replacement(source)`` for each source."""
        replaced, clone = {source: replacement(source) for source in self.sources}, copy.copy(self)

        def rebound(part: SomeField) -> SomeField:
            part = copy.copy(part)
            part.source = replaced[part.source]
            return part

        clone.x, clone.targets = rebound(self.x), [rebound(part) for part in self.targets]
        clone.w = rebound(self.w) if self.w else None
        return clone

    @property
    def first(self) -> "Examples":
        """Itself. Like a stream's first batch, it gives the data's shapes and a few rows."""
        return self

    def _targets(self, parts: list[Any], role: str, losses: list[Loss]) -> list[Targets]:
        model, shapes = self._model, [self.x.output_shapes[loss.output] for loss in losses]
        if len(parts) == 1 and len(set(shapes)) > 1:
            raise DataError(
                f"the losses read outputs of shapes {' and '.join(map(str, shapes))}, so they "
                "cannot share their targets. Give targets for each loss, in order."
            )
        targets: list[Targets] = []
        for index, (part, shape) in enumerate(zip(parts, shapes, strict=False)):
            name = "labels" if model.has_labels and not index else "targets"
            if index:
                source = self._source_like(f"{role} {name} of loss {index + 1}", part, targets)
            elif model.is_autoencoder:
                source = self.x.source
            else:
                source = self._source(f"{role} {name}", part, model.names.targets)
            its_losses = losses if len(parts) == 1 else [losses[index]]
            is_labels = _holds_labels(model, source, shape, losses[index], index)
            targets.append((Labels if is_labels else Targets)(model, source, shape, its_losses))
        return targets

    def _source(self, name: str, part: Any, columns: Sequence[str] | None = None) -> Source:
        """Return the source of a part, checked to have as many rows as the inputs."""
        source, inputs = Source(name.strip(), part, columns, self._buffering), self.x.source
        if source.shape[0] != self.rows or not self.rows:
            raise DataError(
                f"the {inputs.name} have shape {inputs.shape} and the {source.name} have "
                f"shape {source.shape}. They need the same number of rows, and at least one."
            )
        return source

    def _source_like(self, name: str, part: Any, targets: list[Targets]) -> Source:
        """Return the source of a part, matched by name if it has the first targets' columns."""
        source = self._source(name, part)
        own, theirs = source.reader.columns, targets[0].source.reader.columns if targets else None
        is_reordered = own and theirs and own != theirs and set(own) == set(theirs)
        return self._source(name, part, theirs) if is_reordered else source

    def follow_output(self) -> None:
        """Take up the model's network again, now that its labels have given the output a width."""
        self.x.network = self._model.network
        self.x.output_shapes = self.x.network.shapes(self.x.shape)
        self.targets[0].resize(self._model.output_size)

    @cached_property
    def has_weights(self) -> bool:
        return bool(self.w or self._class_weights)

    def weights(self, rows: Rows) -> RowWeights:
        """Return the weights of these rows, times those of their classes; ``None`` without any."""
        given = self.w.values(rows) if self.w else None
        if not self._class_weights:
            return given
        labels = self.targets[0].values(rows, given)
        return np.asarray(np.take(self._class_weights, labels) * spread_over(given, labels))

    def total_weight(self, rows: Rows) -> float:
        """Return the sum of these rows' weights, which their summed loss is divided by."""
        if not self.has_weights:
            return float(count_of(rows))
        widest = self.w if self.w and not self._class_weights else self.targets[0]
        parts = map(self.weights, pieces(rows, 8 * math.prod(widest.shape)))
        return sum(float(part.sum()) for part in parts if part is not None)

    def pieces(self, rows: Rows, min_row_bytes: int = 1) -> Iterator[Rows]:
        """Cut rows into the pieces of a pass, judged by the widest part as float64."""
        widest = max(math.prod(part.shape) for part in (self.x, *self.targets))
        return pieces(rows, max(8 * widest, min_row_bytes))

    def loaders(self, with_inputs: bool = True) -> tuple[list[Load], list[Load]]:
        """Return the functions that load the inputs, and those that load the targets.

        For each micro-batch, call those of the targets first.
        """
        inputs, targets = [self.x.loader()] * with_inputs, [y.loader() for y in self.targets]
        is_gathered = self.x.source.reader.in_memory is not None and not self.x.source.preparation
        if is_gathered or not (self._model.is_autoencoder and targets and with_inputs):
            return inputs, targets
        # An autoencoder's rows are read once, as a dataset may give other values each time.
        own, read = self.targets[0], []

        def load_target(rows: Rows, weights: RowWeights) -> Tensor:
            read.append(self.x.values(rows))
            return own.cast(own.validate(read[-1], rows, weights))

        return [lambda rows, weights: self.x.cast(read.pop())], [load_target, *targets[1:]]


def _holds_labels(
    model: ModelState, source: Source, shape: tuple[int, ...], loss: Loss, index: int
) -> bool:
    """Return whether the targets of loss number ``index`` are class labels."""
    if not index:
        return model.has_labels
    takes_labels = model.has_labels or loss.is_one_of("xe", "hinge")
    return takes_labels and source.shape[1:] != shape and shape[-1] > 1


def _parts(spec: DataSpec, data: Any) -> tuple[Any, list[Any], list[Any]]:
    """Split ``data`` into the inputs, the targets, and a list that holds any weights."""
    model, losses = spec.model, spec.losses
    parts = list(data) if isinstance(data, tuple | list) else None
    if (model.is_autoencoder or not losses) and not (parts and starts_with_inputs(model, data)):
        parts = [data]
    if parts and not losses and len(parts) == 1:
        return parts[0], [], []
    x, *targets = parts or [None]
    weights = [targets.pop()] if spec.weighted and targets else []
    if model.is_autoencoder:
        targets.insert(0, x)
    if bool(weights) == spec.weighted and len(targets) in (1, len(losses or model.losses)):
        return x, targets, weights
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
    parts = ["x", *["y"] * (not is_autoencoder), *["weights"] * weighted]
    wanted = f"({', '.join(parts)})" if len(parts) > 1 else "x or [x]"
    wanted += ", as the model is weighted" * weighted
    wanted += ", or the same with targets for each loss" * (len(model.losses) > 1)
    advice = ""
    if is_list and len(data) == len(parts) + 1 and not weighted:
        advice = " For weights, build the model with weighted=True."
        advice += " For targets other than the inputs, use a Regressor." * is_autoencoder
    if not is_list and len(parts) > 1:
        advice = f" Pass them as one tuple, as in finetune(({', '.join(parts)}))."
    given = f"{len(data)} parts" if is_list else f"a {type(data).__name__}"
    return f"{wanted}, not {given}.{advice}"
