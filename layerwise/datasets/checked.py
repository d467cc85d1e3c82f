"""The parts of the data, each checked against the shape and the values that the model needs."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import ConfigurationError, DataError
from ..network.graph import Network
from ..network.losses import Loss
from ..network.scaling import Scale
from ..network.shapes import Fixed, Shape, describe, fits
from ..network.state import ModelState, dtype_name
from .sources import Rows, Source

RowWeights = NDArray[np.float64] | None


class _Part:
    """``shape`` is that of one row. A last axis of 1 may be left out of the data."""

    shape: Fixed

    def __init__(self, model: ModelState, source: Source) -> None:
        self._model, self.source = model, source
        self.rows = source.shape[0]

    def tensor(self, values: NDArray[Any], scale: Scale | None = None) -> Tensor:
        # Memory from torch is always aligned alike, and BLAS kernels round by alignment.
        tensor = torch.empty(values.shape, dtype=self._model.dtype, device="cpu")
        tensor.numpy()[...] = scale.apply(values) if scale else values
        return tensor.to(self._model.device)

    def _read(self, rows: Rows) -> NDArray[Any]:
        values = self.source.read(rows)
        return values.reshape(len(values), *self.shape)

    def _fitting(self, *patterns: Shape) -> Fixed:
        given = self.source.shape[1:]
        for shape in given, (*given, 1):
            if any(fits(shape, pattern) for pattern in patterns):
                return shape
        raise self._misfit(*patterns)

    def _misfit(self, *patterns: Shape) -> DataError:
        shape = self.source.shape
        wanted = " or ".join(describe(() if each == (1,) else each) for each in patterns)
        advice = ""
        if (shape[0],) in patterns and shape[0] > 1 and len(shape) <= 2:
            advice = " Transpose them." if len(shape) == 2 else " Give one row as [row]."
        elif any(fits(shape, pattern) for pattern in patterns if len(pattern) == len(shape) > 1):
            advice = " If this is one row, give it as [row]."
        return DataError(
            f"the {self.source.name} have shape {shape}, but the model needs {wanted}.{advice}"
        )

    def _finite(self, values: NDArray[Any], rows: Rows) -> NDArray[Any]:
        if values.dtype.kind == "f":
            limit = torch.finfo(self._model.dtype).max
            if not (float(values.max()) <= limit and float(values.min()) >= -limit):
                advice = (
                    f"Every value must be a finite {dtype_name(self._model.dtype)}; fill it in or "
                    "drop the row."
                )
                self._refuse(values, rows, ~(np.abs(values.astype(np.float64)) <= limit), advice)
        return values

    def _indices(self, values: NDArray[Any], rows: Rows, count: int, advice: str) -> NDArray[Any]:
        self._refuse(values, rows, (values < 0) | (values >= count) | (values % 1 != 0), advice)
        return values.astype(np.int64)

    def _refuse(self, values: NDArray[Any], rows: Rows, is_bad: NDArray[Any], advice: str) -> None:
        if not is_bad.any():
            return
        position, *rest = map(int, np.unravel_index(is_bad.argmax(), is_bad.shape))
        row = rows.start + position if isinstance(rows, slice) else rows[position]
        where = f"position {tuple(rest)}" if len(rest) > 1 else f"column {sum(rest)}"
        value = values[(position, *rest)]
        shown = "NaN" if value != value else value
        raise DataError(f"the {self.source.name} hold {shown} in row {row}, {where}. {advice}")


class Inputs(_Part):
    """The rows that a network is applied to: the model's, unless an upper part of it is given."""

    def __init__(
        self, model: ModelState, x: Any, role: str = "", network: Network | None = None
    ) -> None:
        super().__init__(model, Source(f"{role} inputs".strip(), x))
        self.network = network or model.network
        self.shape = self._fitting_input()
        try:
            self.output_shapes = self.network.shapes(self.shape)
        except ConfigurationError as error:
            raise DataError(
                f"the {self.source.name} have shape {self.source.shape}, which does not fit {error}"
            ) from None

    def _fitting_input(self) -> Fixed:
        patterns, given = self.network.input_patterns, self.source.shape[1:]
        if self.network.vocabulary or given in [(), *patterns[:1]] or len(patterns) == 1:
            return self._fitting(*patterns)
        if not fits(given, patterns[1]):  # Too many columns are not a sequence of single values.
            raise self._misfit(patterns[0])
        return given

    def values(self, rows: Rows) -> NDArray[Any]:
        values = self._finite(self._read(rows), rows)
        if (count := self.network.vocabulary) is None:
            return values
        advice = f"With a vocabulary of {count}, ids are the whole numbers from 0 to {count - 1}."
        return self._indices(values, rows, count, advice)

    def read(self, rows: Rows) -> Tensor:
        return self.on_device(self.values(rows))

    def on_device(self, values: NDArray[Any]) -> Tensor:
        if self.network.vocabulary:
            return torch.from_numpy(values).to(self._model.device)
        return self.tensor(values, self._model.scale_of(self.network.layers[0].out))


class Weights(_Part):
    """One for each row, or for each step or output within it: any leading axes of ``within``."""

    def __init__(self, model: ModelState, source: Source, within: Fixed) -> None:
        super().__init__(model, source)
        self.shape = source.shape[1:]
        while self.shape[-1:] == (1,):
            self.shape = self.shape[:-1]
        if self.shape != within[: len(self.shape)]:
            raise self._misfit(*(within[:axes] for axes in range(len(within) + 1)))

    def values(self, rows: Rows) -> NDArray[np.float64]:
        weights = self._finite(self._read(rows), rows)
        self._refuse(weights, rows, weights < 0, "A weight cannot be negative.")
        return weights.astype(np.float64)


class Targets(_Part):
    """Real values of the shape of an output, which ``losses`` compare with it."""

    def __init__(self, model: ModelState, source: Source, shape: Fixed, losses: list[Loss]) -> None:
        super().__init__(model, source)
        self._losses, self._size = losses, shape[-1]
        self.shape = self._fitting(*self._patterns(shape))

    def _patterns(self, shape: Fixed) -> list[Shape]:
        return [shape]

    def _misfit(self, *patterns: Shape) -> DataError:
        error = super()._misfit(*patterns)
        if len(patterns[-1]) > 1 and self.source.shape[1:] in [(), (1,), (self._size,)]:
            return DataError(f"{error} For one target per row, add a 'pool' or 'flat' layer.")
        return error

    def values(self, rows: Rows, weights: RowWeights) -> NDArray[Any]:
        """Missing values, whose weight is 0, become 0."""
        values = self._read(rows)
        if weights is not None and values.dtype.kind == "f":
            values = np.where((spread_over(weights, values) == 0) & np.isnan(values), 0, values)
        return self._suited(self._finite(values, rows), rows, weights)

    def on_device(self, values: NDArray[Any]) -> Tensor:
        return self.tensor(values, self._model.scale_of(self._losses[0].output))

    def _suited(self, values: NDArray[Any], rows: Rows, weights: RowWeights) -> NDArray[Any]:
        if any(loss.is_one_of("kl") for loss in self._losses):
            self._refuse(values, rows, values < 0, "The loss 'kl' needs targets of 0 or more.")
        if any(loss.is_one_of("hinge") for loss in self._losses):
            advice = "The loss 'hinge' needs targets of -1 or 1; for labels, use a Classifier."
            self._refuse(values, rows, _where_weighted(np.abs(values) != 1, weights), advice)
        return values


class Labels(Targets):
    """Whole numbers or one-hot rows, given back as the former."""

    def _patterns(self, shape: Fixed) -> list[Shape]:
        return [(*shape[:-1], 1), shape]

    def on_device(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self._model.device)

    def _suited(self, values: NDArray[Any], rows: Rows, weights: RowWeights) -> NDArray[Any]:
        count = self._size
        if self.shape[-1] == 1:
            advice = (
                f"With {count} outputs, labels are the whole numbers from 0 to {count - 1}. "
                "Renumber them, or widen the output layer."
            )
            return self._indices(values, rows, count, advice)[..., 0]
        labels: NDArray[np.int64] = values.argmax(axis=-1).astype(np.int64)
        is_bad = _where_weighted(values != (labels[..., None] == np.arange(count)), weights)
        self._refuse(values, rows, is_bad, "A one-hot row has one 1 among zeros.")
        return labels


def spread_over(weights: RowWeights, values: NDArray[Any]) -> NDArray[Any]:
    """A weight for each element. Weights for some other shape count by their row's mean."""
    if weights is None:
        return np.broadcast_to(1.0, values.shape)
    if weights.shape != values.shape[: weights.ndim]:
        weights = weights.reshape(len(weights), -1).mean(axis=1)
    padded = weights.reshape(*weights.shape, *[1] * (values.ndim - weights.ndim))
    return np.broadcast_to(padded, values.shape)


def _where_weighted(flags: NDArray[Any], weights: RowWeights) -> NDArray[Any]:
    return flags if weights is None else flags & (spread_over(weights, flags) > 0)
