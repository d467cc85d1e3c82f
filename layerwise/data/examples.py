"""Inputs with their targets and weights, read a micro-batch at a time."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from ..core.errors import DataError
from ..network.losses import Loss
from ..network.state import ModelState
from ..preprocess.moments import RowWeights, broadcast_weights_to
from .doubts import warn_of_other_order
from .fields import Field, Inputs, Weights
from .parts import DataSpec, Parts
from .sources.gathering import Load
from .sources.readers import Rows, count_of, pieces
from .sources.selections import Selection
from .sources.source import Source
from .targets import Labels, Targets

SomeField = TypeVar("SomeField", bound=Field)


class Examples:
    """Data whose rows can be read in any order: inputs ``x``, ``targets`` and weights ``w``."""

    def __init__(self, spec: DataSpec, parts: Parts) -> None:
        model, losses, role = spec.model, spec.losses, parts.role
        self._model, self._buffering = model, spec.buffering
        self._class_weights = spec.class_weights
        self.x = Inputs(model, parts.x, role, buffering=spec.buffering)
        self.x.unit_range_error = spec.unit_range_error
        self.targets = self._targets(parts.targets, role, list(losses)) if losses else []
        for part in parts.targets if losses else ():
            warn_of_other_order(parts.x, part)
        self.w: Weights | None = None
        if parts.weights:
            within = self.x.output_shapes[(losses or model.losses)[0].output]
            source = self._source_like(f"{role} weights", parts.weights[0], self.targets)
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
        may_scale = model.standardize or model.preprocessor.input_scale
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
                source = self._source(f"{role} {name}", part, model.preprocessor.target_names)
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
        """Work out the shapes again, now that the labels have given the output layer its width."""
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
        return np.asarray(
            np.take(self._class_weights, labels) * broadcast_weights_to(given, labels)
        )

    def total_weight(self, rows: Rows) -> float:
        """Return the sum of these rows' weights, which their summed loss is divided by."""
        if not self.has_weights:
            return float(count_of(rows))
        widest = self.w if self.w and not self._class_weights else self.targets[0]
        parts = map(self.weights, pieces(rows, 8 * math.prod(widest.shape)))
        return sum(float(part.sum()) for part in parts if part is not None)

    def pieces(self, rows: Rows, min_row_bytes: int = 1) -> Iterator[Rows]:
        """Cut rows into pieces that are small even if the widest part is read as float64."""
        widest = max(math.prod(part.shape) for part in (self.x, *self.targets))
        return pieces(rows, max(8 * widest, min_row_bytes))

    def loaders(self, with_inputs: bool = True) -> tuple[list[Load], list[Load]]:
        """Return the functions that load the inputs, and those that load the targets.

        For each micro-batch, call those of the targets first.
        """
        inputs = [self.x.loader()] if with_inputs else []
        targets = [y.loader() for y in self.targets]
        is_gathered = self.x.source.reader.in_memory is not None and not self.x.types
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
