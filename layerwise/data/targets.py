"""Targets and labels, checked against an output and the losses that read it."""

from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core.errors import DataError
from ..network.losses import Loss
from ..network.shapes import Fixed, Shape
from ..network.state import ModelState
from ..preprocess.moments import RowWeights, broadcast_weights_to
from .fields import Field
from .sources.gathering import Load
from .sources.readers import Rows
from .sources.source import Source


class Targets(Field):
    """Real values of the shape of an output, which ``losses`` compare with it."""

    _always_valid = 1

    def __init__(self, model: ModelState, source: Source, shape: Fixed, losses: list[Loss]) -> None:
        super().__init__(model, source)
        self._output, self._size = losses[0].output, shape[-1]
        self._loss_names = {loss.name for loss in losses if not loss.is_custom}
        # A second loss may give one value for a whole row, and so read targets of weight 0 too.
        later = (loss for loss in losses if loss is not model.losses[0])
        self._may_count_rows_whole = any(x.is_custom or x.is_one_of("xe") for x in later)
        self.shape = self._fitting(*self._patterns(shape))

    def resize(self, size: int) -> None:
        """Follow an output whose width has just been learned."""
        self._size = size

    def _patterns(self, shape: Fixed) -> list[Shape]:
        """Return the shapes that a row may have, for an output of this shape."""
        return [shape]

    def _misfit(self, *patterns: Shape) -> DataError:
        error = super()._misfit(*patterns)
        if len(patterns[-1]) > 1 and self.source.shape[1:] in [(), (1,), (self._size,)]:
            return DataError(f"{error} For one target per row, add a 'pool' or 'flat' layer.")
        return error

    def values(self, rows: Rows, weights: RowWeights) -> NDArray[Any]:
        """Return the checked targets of these rows.

        A target of weight 0 may hold anything, even NaN. It is replaced with a value that every
        loss can take: another row's target, or the mean if the targets are scaled.
        """
        values, given = self._read_raw(rows), weights
        if weights is None or weights.all():
            return self._checked(values, rows, weights)
        is_counted = broadcast_weights_to(weights, values) > 0
        if self._may_count_rows_whole:
            weights = weights.reshape(len(weights), -1).max(axis=1)
            values = np.where(is_counted | self._is_usable(values), values, 0)
            is_counted = broadcast_weights_to(weights, values) > 0
        valid = np.where(is_counted, values, np.array(self._always_valid, values.dtype))
        values = self._checked(valid, rows, given)
        is_counted, scale = (
            broadcast_weights_to(weights, values) > 0,
            self._model.scale_of(self._output),
        )
        filler = scale.mean if scale else values.flat[is_counted.argmax()]
        return np.where(is_counted, values, filler)

    def _is_usable(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(np.isfinite(values.astype(np.float64)))

    def _checked(self, values: NDArray[Any], rows: Rows, weights: RowWeights) -> NDArray[Any]:
        return self.validate(self._finite(self._numbers(values, rows), rows), rows, weights)

    def loader(self) -> Load:
        """Return the function that loads rows as a tensor."""
        if not self._loss_names.isdisjoint(("kl", "hinge", "bce")):  # They have their own checks.
            return self._load
        scale = self._model.scale_of_targets(self._output)
        return self._gathering(self._load, self.shape, scale=scale)

    def _load(self, rows: Rows, weights: RowWeights) -> Tensor:
        return self.cast(self.values(rows, weights))

    def cast(self, values: NDArray[Any]) -> Tensor:
        """Return checked values as the tensor that a step takes."""
        return self.tensor(values, self._model.scale_of_targets(self._output))

    def validate(self, values: NDArray[Any], rows: Rows, weights: RowWeights) -> NDArray[Any]:
        """Return the values in the form that the losses take. Raise if one cannot take them."""
        if "kl" in self._loss_names:
            self._refuse(values, rows, values < 0, "The loss 'kl' needs targets of 0 or more.")
        if "bce" in self._loss_names:
            is_bad = (values < 0) | (values > 1)
            advice = "The loss 'bce' needs targets from 0 to 1."
            if self._model.is_classifier:
                is_bad, advice = is_bad | (values % 1 != 0), "Each label must be 0 or 1."
            self._refuse(values, rows, is_bad, advice)
        if "hinge" in self._loss_names:
            advice = "The loss 'hinge' needs targets of -1 or 1; for labels, use a Classifier."
            self._refuse(values, rows, _where_weighted(np.abs(values) != 1, weights), advice)
        return values


class Labels(Targets):
    """Class labels. They may be numbers, one-hot rows or text, and are read as class indices."""

    _kinds = "biufOUST"
    _always_valid = 0

    @cached_property
    def is_text(self) -> bool:
        kind = self.source.reader.dtype.kind
        if kind != "O":
            return kind in "UST"
        some = self._read_raw(np.unique(np.linspace(0, self.rows - 1, 256, dtype=np.int64)))
        return any(isinstance(label, str | bytes) for label in some.flat)

    def texts(self, rows: Rows, weights: RowWeights) -> Counter[str | bytes]:
        """Count the labels of these rows, less those of weight 0."""
        values = self._read_raw(rows)
        is_text = np.vectorize(lambda label: isinstance(label, str | bytes), "?")(values)
        is_counted = broadcast_weights_to(weights, values) > 0
        advice = "Each label must be text; fill it in or drop the row."
        self._refuse(values, rows, is_counted & ~is_text, advice)
        return Counter(values[is_counted].tolist())

    def numbers(self, rows: Rows, weights: RowWeights) -> NDArray[Any]:
        """Return the distinct labels of these rows, less those of weight 0, if they are numbers."""
        values = self._read(rows)
        is_counted, advice = (
            broadcast_weights_to(weights, values) > 0,
            "Fill the label in, or drop the row.",
        )
        self._refuse(values, rows, is_counted & ~np.isfinite(values), advice)
        return np.unique(values[is_counted])

    @property
    def _has_numbered_classes(self) -> bool:
        classes = self._model.preprocessor.classes
        return bool(classes and classes.takes_numbers and self.shape[-1] == 1)

    def values(self, rows: Rows, weights: RowWeights) -> NDArray[Any]:
        if not (self.is_text or self._has_numbered_classes):
            return super().values(rows, weights)
        if (classes := self._model.preprocessor.classes) is None:
            raise DataError(
                f"the {self.source.name} are text, but the model knows no classes by name."
            )
        values = self._read_raw(rows) if self.is_text else self._read(rows)
        units, more = classes.encode(values), ", ..." if len(classes.names) > 12 else ""
        advice = f"The model's classes are {list(classes.names[:12])}{more}."
        self._refuse(values, rows, _where_weighted(units < 0, weights), advice)
        return np.maximum(units, 0)[..., 0]

    def _is_usable(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.isin(values.astype(np.float64), np.arange(self._size))

    def _patterns(self, shape: Fixed) -> list[Shape]:
        one_label = (*shape[:-1], 1)
        return [one_label] if self.source.reader.dtype.kind in "UST" else [one_label, shape]

    def loader(self) -> Load:
        if self.shape[-1] != 1 or self._has_numbered_classes:
            return self._load
        return self._gathering(self._load, self.shape[:-1], self._size)

    def cast(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values)

    def validate(self, values: NDArray[Any], rows: Rows, weights: RowWeights) -> NDArray[Any]:
        count = self._size
        if self.shape[-1] == 1:
            advice = (
                f"With {count} outputs, labels are the whole numbers from 0 to {count - 1}. "
                "Renumber them, or widen the output layer. With prepare=True, labels may be any "
                "values."
            )
            return self._indices(values, rows, count, advice)[..., 0]
        labels: NDArray[np.int64] = values.argmax(axis=-1).astype(np.int64)
        is_bad = _where_weighted(values != (labels[..., None] == np.arange(count)), weights)
        self._refuse(
            values,
            rows,
            is_bad,
            "A one-hot row has one 1 among zeros. For several labels a row, use loss='bce'.",
        )
        return labels


def _where_weighted(flags: NDArray[Any], weights: RowWeights) -> NDArray[Any]:
    """Return ``flags``, cleared wherever the weight is 0."""
    return flags if weights is None else flags & (broadcast_weights_to(weights, flags) > 0)
