"""Checks data against a model, and reads it a piece at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import DataError
from ..network.scaling import Scale
from ..network.state import ModelState, dtype_name
from ..storage.tiles import tiles
from .sources import Rows, Source


@dataclass(frozen=True)
class Piece:
    """Rows on the device, in the network's units. Targets are real values, or int64 labels."""

    inputs: Tensor
    targets: Tensor
    weights: Tensor | None


class Inputs:
    """The rows that a model is applied to."""

    def __init__(self, model: ModelState, x: Any, role: str = "") -> None:
        self._model = model
        self._dtype = np.dtype(dtype_name(model.dtype))
        self._x = Source(f"{role} inputs".strip(), x)
        self.rows = self._x.shape[0]
        _require_width(self._x, model.network.layers[0].size)

    def inputs(self, rows: Rows) -> NDArray[Any]:
        return self._finite(self._x, self._x.read(rows), rows)

    def input_tensor(self, rows: Rows) -> Tensor:
        return self._tensor(self.inputs(rows), self._model.scaling.inputs)

    def _tensor(self, values: NDArray[Any], scale: Scale | None = None) -> Tensor:
        # Memory from torch is always aligned alike, and BLAS kernels round by alignment.
        tensor = torch.empty(values.shape, dtype=self._model.dtype, device="cpu")
        tensor.numpy()[...] = scale.apply(values) if scale else values
        return tensor.to(self._model.device)

    def _finite(self, source: Source, values: NDArray[Any], rows: Rows) -> NDArray[Any]:
        if values.dtype.kind == "f":
            limit = float(np.finfo(self._dtype).max)
            if not (float(values.max()) <= limit and float(values.min()) >= -limit):
                is_bad = ~(np.abs(values.astype(np.float64)) <= limit)
                advice = f"Every value must be a finite {self._dtype}; fill it in or drop the row."
                raise _bad_value(source, values, rows, is_bad, advice)
        return values


class Examples(Inputs):
    """Inputs with their targets and, if ``weighted``, their weights."""

    def __init__(self, model: ModelState, data: Any, role: str, weighted: bool) -> None:
        _require_parts(data, role, weighted)
        super().__init__(model, data[0], role)
        self._outputs = model.network.layers[-1].size
        self._y = Source(
            f"{role} {'labels' if model.is_classifier else 'targets'}".strip(), data[1]
        )
        self._w = Source(f"{role} weights".strip(), data[2]) if weighted else None
        self._check_shapes()

    def _check_shapes(self) -> None:
        for source in filter(None, [self._y, self._w]):
            if source.shape[0] != self.rows or not self.rows:
                raise DataError(
                    f"the {self._x.name} have shape {self._x.shape} and the {source.name} have "
                    f"shape {source.shape}. They need the same number of rows, and at least one."
                )
        if self._model.is_classifier:
            _require_width(self._y, 1, self._outputs)
        else:
            _require_width(self._y, self._outputs)
        if self._w:
            _require_width(self._w, 1, *([] if self._model.is_classifier else [self._outputs]))

    def weights(self, rows: Rows) -> NDArray[np.float64] | None:
        """One column, or one for each output."""
        if self._w is None:
            return None
        weights = self._finite(self._w, self._w.read(rows), rows)
        if weights.min() < 0:
            raise _bad_value(self._w, weights, rows, weights < 0, "A weight cannot be negative.")
        return weights.astype(np.float64)

    def total_weight(self, rows: Rows) -> float:
        """What the summed loss of these rows is divided by."""
        count = row_count(rows)
        if self._w is None:
            return float(count)
        parts = (self.weights(subset(rows, span)) for span in tiles((count, *self._w.shape[1:])))
        return sum(float(part.sum()) for part in parts if part is not None)

    def targets(self, rows: Rows, weights: NDArray[np.float64] | None) -> NDArray[Any]:
        """A matrix of real values, or a vector of labels. Missing ones, of weight 0, become 0."""
        values = self._y.read(rows)
        if weights is not None and values.dtype.kind == "f":
            values = np.where((weights == 0) & np.isnan(values), 0, values)
        values = self._finite(self._y, values, rows)
        if not self._model.is_classifier:
            return values
        return (
            self._labels(values, rows) if values.shape[1] == 1 else self._hot(values, rows, weights)
        )

    def piece(self, rows: Rows, inputs: Tensor | None = None) -> Piece:
        """``inputs`` stands in for the rows' own, which are then not read."""
        weights = self.weights(rows)
        targets = self.targets(rows, weights)
        return Piece(
            self.input_tensor(rows) if inputs is None else inputs,
            torch.from_numpy(targets).to(self._model.device)
            if self._model.is_classifier
            else self._tensor(targets, self._model.scaling.targets),
            None if weights is None else self._tensor(weights).squeeze(1),
        )

    def _labels(self, values: NDArray[Any], rows: Rows) -> NDArray[np.int64]:
        is_bad = (values < 0) | (values >= self._outputs) | (values % 1 != 0)
        if is_bad.any():
            advice = (
                f"With {self._outputs} outputs, labels are the whole numbers from 0 to "
                f"{self._outputs - 1}. Renumber them, or widen the output layer."
            )
            raise _bad_value(self._y, values, rows, is_bad, advice)
        return values[:, 0].astype(np.int64)

    def _hot(
        self, values: NDArray[Any], rows: Rows, weights: NDArray[np.float64] | None
    ) -> NDArray[np.int64]:
        labels: NDArray[np.int64] = values.argmax(axis=1).astype(np.int64)
        is_bad = values != (labels[:, None] == np.arange(self._outputs))
        if weights is not None:
            is_bad &= weights > 0
        if is_bad.any():
            raise _bad_value(self._y, values, rows, is_bad, "A one-hot row has one 1 among zeros.")
        return labels


def row_count(rows: Rows) -> int:
    return int(rows.stop - rows.start) if isinstance(rows, slice) else len(rows)


def subset(rows: Rows, span: slice) -> Rows:
    if isinstance(rows, slice):
        return slice(rows.start + span.start, rows.start + span.stop)
    return rows[span]


def _require_parts(data: Any, role: str, weighted: bool) -> None:
    is_sequence = isinstance(data, tuple | list)
    if is_sequence and len(data) == 2 + weighted:
        return
    given = f"{len(data)} parts" if is_sequence else f"a {type(data).__name__}"
    wanted = "(x, y, weights), as the model is weighted" if weighted else "(x, y)"
    advice = " For weights, build the model with weighted=True." if given == "3 parts" else ""
    raise DataError(f"the {f'{role} data'.strip()} must be {wanted}, not {given}.{advice}")


def _require_width(source: Source, *widths: int) -> None:
    if (source.shape[1:] or (1,)) in [(width,) for width in widths]:
        return
    wanted = " or ".join(f"(rows, {width})" if width > 1 else "(rows,)" for width in widths)
    advice = ""
    if source.shape[0] == widths[-1] > 1 and len(source.shape) <= 2:
        advice = " Transpose them." if len(source.shape) == 2 else " Give one row as [row]."
    raise DataError(
        f"the {source.name} have shape {source.shape}, but the model needs {wanted}.{advice}"
    )


def _bad_value(
    source: Source, values: NDArray[Any], rows: Rows, is_bad: NDArray[np.bool_], advice: str
) -> DataError:
    position, column = np.unravel_index(is_bad.argmax(), is_bad.shape)
    row = rows.start + position if isinstance(rows, slice) else rows[position]
    value = values[position, column]
    shown = "NaN" if value != value else value
    return DataError(f"the {source.name} hold {shown} in row {row}, column {column}. {advice}")
