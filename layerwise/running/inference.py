"""Applies a model to any number of rows, a bounded number at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .. import devices
from ..datasets.examples import Examples, Inputs
from ..datasets.statistics import Moments
from ..errors import DataError
from ..network.layers import Context, Output
from ..network.state import ModelState, dtype_name
from ..planning.inference import plan_inference
from ..storage.tiles import spans
from ..training import step
from ..training.progress import Totals

Select = Callable[[Output], Tensor]


class Inference:
    def __init__(self, model: ModelState) -> None:
        plan = plan_inference(model)
        plan.settle(model)
        self._model, self._rows, self._context = model, plan.rows, Context(plan.tile_elements)

    def outputs(self, data: Inputs, select: Select, out: Any = None) -> Any:
        """One row of real values for each row of ``data``, in the caller's units."""
        shape = data.rows, self._model.network.layers[-1].size
        return _collect(self._values(data, select), shape, dtype_name(self._model.dtype), out)

    def labels(self, data: Inputs, out: Any = None) -> Any:
        return _collect(self._labels(data), (data.rows,), "int64", out)

    def accuracy(self, data: Examples) -> float:
        correct, total = 0.0, _positive_weight(data)
        for rows, labels in self._labels(data):
            weights = data.weights(rows)
            hits = labels == data.targets(rows, weights)
            correct += float(hits.sum() if weights is None else hits @ weights[:, 0])
        return correct / total

    def r_squared(self, data: Examples) -> float:
        """About the mean of all the targets, not of each column."""
        _positive_weight(data)
        residual, moments = 0.0, Moments(1)
        for rows, predicted in self._values(data, lambda output: output.value):
            given = data.weights(rows)
            targets = data.targets(rows, given).astype(np.float64)
            weights = np.broadcast_to(1.0 if given is None else given, targets.shape)
            residual += float((weights * (targets - predicted) ** 2).sum())
            moments.add(targets.reshape(-1, 1), weights.reshape(-1, 1))
        if moments.is_constant()[0]:
            return float(residual == 0)
        return 1 - residual / float(moments.squares[0])

    def evaluate(self, data: Examples) -> dict[str, float]:
        model, totals = self._model, Totals()
        model.loss.require_function()
        rows = slice(0, data.rows)
        for _ in step.evaluate(model, model.network, data, rows, self._rows, self._context, totals):
            pass
        return totals.means(model.is_classifier)

    def _values(self, data: Inputs, select: Select) -> Iterator[tuple[slice, NDArray[Any]]]:
        scale = self._model.scaling.targets
        for rows in spans(data.rows, self._rows):
            with devices.computing(self._model.device, with_gradients=False):
                output = self._model.network.forward(data.input_tensor(rows), self._context)
                values = select(output).cpu().numpy()
                del output
            yield rows, scale.invert(values) if scale else values

    def _labels(self, data: Inputs) -> Iterator[tuple[slice, NDArray[Any]]]:
        return self._values(data, lambda output: output.value.argmax(dim=1))


def _positive_weight(data: Examples) -> float:
    total = data.total_weight(slice(0, data.rows))
    if not total:
        raise DataError("every weight is 0, so there is nothing to score.")
    return total


def _collect(
    pieces: Iterator[tuple[slice, NDArray[Any]]], shape: tuple[int, ...], dtype: str, out: Any
) -> Any:
    if out is None:
        out = np.empty(shape, dtype)
    else:
        _require_fit(out, shape, np.dtype(dtype))
    for rows, values in pieces:
        try:
            out[rows] = values
        except (OSError, ValueError) as error:
            raise DataError(f"out cannot be written to: {error}") from error
    return out


def _require_fit(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if not isinstance(getattr(out, "dtype", None), np.dtype):
        raise DataError(
            f"out must be a NumPy array or an h5py dataset, not a {type(out).__name__}."
        )
    if tuple(out.shape) != shape:
        raise DataError(f"out has shape {out.shape}, but the result has shape {shape}.")
    holds_labels = dtype.kind == "i" and out.dtype.kind == "u"
    if not (np.can_cast(dtype, out.dtype, "same_kind") or holds_labels):
        raise DataError(f"out has dtype {out.dtype}, which cannot hold {dtype} results.")
