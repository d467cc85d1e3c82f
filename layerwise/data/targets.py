"""Targets and labels, checked against an output and the losses that read it."""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core.errors import DataError
from ..network.losses import Loss
from ..network.shapes import Fixed, Shape
from ..network.state import ModelState
from ..preprocess.names import as_text
from .fields import Field, RowWeights, spread_over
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
        # A later loss that gives one value for a row counts all of it, by the row's weight.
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

        Whatever stands under weight 0 gives way to a value that any loss can take: a target that
        counts, or the mean where they are standardized.
        """
        values, given = self._read_raw(rows), weights
        if weights is None or weights.all():
            return self._checked(values, rows, weights)
        is_counted = spread_over(weights, values) > 0
        if self._may_count_rows_whole:
            weights = weights.reshape(len(weights), -1).max(axis=1)
            values = np.where(is_counted | self._is_usable(values), values, 0)
            is_counted = spread_over(weights, values) > 0
        valid = np.where(is_counted, values, np.array(self._always_valid, values.dtype))
        values = self._checked(valid, rows, given)
        is_counted, scale = spread_over(weights, values) > 0, self._model.scale_of(self._output)
        filler = scale.mean if scale else values.flat[is_counted.argmax()]
        return np.where(is_counted, values, filler)

    def _is_usable(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(np.isfinite(values.astype(np.float64)))

    def _checked(self, values: NDArray[Any], rows: Rows, weights: RowWeights) -> NDArray[Any]:
        return self.validate(self._finite(self._numbers(values, rows), rows), rows, weights)

    def unmasked_values(self, rows: Rows, weights: RowWeights) -> NDArray[Any]:
        """Return the checked targets, those of weight 0 included. Among those, NaN becomes 0."""
        values = self._read(rows)
        if weights is not None and values.dtype.kind == "f":
            values = np.where((spread_over(weights, values) == 0) & np.isnan(values), 0, values)
        return self.validate(self._finite(values, rows), rows, weights)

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
    """Class labels, given as numbers, one-hot rows or text, and read as places among the
    classes."""

    _kinds = "biufOUST"
    _always_valid = 0

    @cached_property
    def is_text(self) -> bool:
        kind = self.source.reader.dtype.kind
        if kind != "O":
            return kind in "UST"
        some = self._read_raw(np.unique(np.linspace(0, self.rows - 1, 256, dtype=np.int64)))
        return any(isinstance(label, str | bytes) for label in some.flat)

    def texts(self, rows: Rows, weights: RowWeights) -> set[str | bytes]:
        """Return the distinct labels of these rows, less those of weight 0."""
        values = self._read_raw(rows)
        is_text = np.vectorize(lambda label: isinstance(label, str | bytes), "?")(values)
        is_counted = spread_over(weights, values) > 0
        advice = "Each label must be text; fill it in or drop the row."
        self._refuse(values, rows, is_counted & ~is_text, advice)
        return set(values[is_counted].tolist())

    def numbers(self, rows: Rows, weights: RowWeights) -> NDArray[Any]:
        """Return the distinct labels of these rows, less those of weight 0, if they are numbers."""
        values = self._read(rows)
        is_counted, advice = spread_over(weights, values) > 0, "Fill the label in, or drop the row."
        self._refuse(values, rows, is_counted & ~np.isfinite(values), advice)
        return np.unique(values[is_counted])

    @property
    def _is_named(self) -> bool:
        return self.is_text or bool(self._model.names.label_dtype and self.shape[-1] == 1)

    def values(self, rows: Rows, weights: RowWeights) -> NDArray[Any]:
        if not self._is_named:
            return super().values(rows, weights)
        names = self._model.names
        if (classes := names.classes) is None:
            raise DataError(
                f"the {self.source.name} are text, but the model knows no classes by name."
            )
        if self.is_text:
            values, numbers = self._read_raw(rows), _numbered(classes)
            texts = (as_text(x) if isinstance(x, str | bytes) else None for x in values.flat)
            found = np.array([numbers.get(text, -1) for text in texts]).reshape(values.shape)
        else:
            values = self._read(rows)
            found = np.searchsorted(names.numbers, values).clip(max=len(classes) - 1)
            found = np.where(names.numbers[found] == values, found, -1)
        advice = f"The model's classes are {list(classes[:12])}{', ...' * (len(classes) > 12)}."
        self._refuse(values, rows, _where_weighted(found < 0, weights), advice)
        return np.asarray(np.maximum(found, 0), np.int64)[..., 0]

    def unmasked_values(self, rows: Rows, weights: RowWeights) -> NDArray[Any]:
        return (self.values if self._is_named else super().unmasked_values)(rows, weights)

    def _is_usable(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.isin(values.astype(np.float64), np.arange(self._size))

    def _patterns(self, shape: Fixed) -> list[Shape]:
        return [(*shape[:-1], 1), *[shape] * (self.source.reader.dtype.kind not in "UST")]

    def loader(self) -> Load:
        if self.shape[-1] != 1 or self._model.names.label_dtype:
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


@lru_cache(maxsize=4)
def _numbered(classes: tuple[str, ...]) -> dict[str | None, int]:
    return {name: number for number, name in enumerate(classes)}


def _where_weighted(flags: NDArray[Any], weights: RowWeights) -> NDArray[Any]:
    """Return ``flags``, cleared wherever the weight is 0."""
    return flags if weights is None else flags & (spread_over(weights, flags) > 0)
