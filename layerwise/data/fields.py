"""Inputs and weights, checked against the shape and the values that the model needs."""

import numbers
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backend import transfers
from ..core.errors import ConfigurationError, DataError
from ..network.graph import Network
from ..network.shapes import Fixed, Shape, describe, fits
from ..network.state import MODEL_DTYPES, ModelState
from ..preprocess.classes import as_text
from ..preprocess.columns import Columns
from ..preprocess.moments import RowWeights
from ..preprocess.preprocessor import Preprocessor
from ..preprocess.scaling import Scale
from ..storage.store import dtype_name
from .doubts import warn_of_unknown_columns
from .sources.buffers import BufferConfig
from .sources.gathering import Load, TensorSpec
from .sources.readers import Rows
from .sources.recordings import as_rows
from .sources.source import Source
from .sources.torch_datasets import dataset_parts, is_dataset
from .table_parts import inputs_of

_LARGEST = {dtype: torch.finfo(dtype).max for dtype in MODEL_DTYPES.values()}


class Field:
    """One part of the data, checked against the model: the base of inputs, targets and weights.

    ``shape`` is that of one row. A last axis of 1 may be left out of the data.
    """

    shape: Fixed
    _kinds = "biufO"
    _or_prepare = ""
    unit_range_error = ""  # As in ``DataSpec``.

    def __init__(self, model: ModelState, source: Source) -> None:
        self._model, self.source = model, source
        if source.reader.dtype.kind not in self._kinds:
            dtype = source.reader.dtype
            what = "are text" if dtype.kind in "UST" else f"have dtype {dtype}"
            advice = self._or_prepare if dtype.kind in "UST" else ""
            advice += " Pick one field, as dataset.fields(name) does." if dtype.names else ""
            raise DataError(f"the {source.name} {what}; they must be real numbers.{advice}")

    @property
    def types(self) -> Columns | None:
        """If the source gives the encoded cells of a table, the columns that expand them."""
        return self._model.preprocessor.columns if self.source.has_types else None

    @property
    def rows(self) -> int:
        return self.source.shape[0]

    def tensor(self, values: NDArray[Any], scale: Scale | None = None) -> Tensor:
        """Return the values, scaled, in a host tensor of the model's dtype."""
        tensor = transfers.staging(values.shape, self._model.dtype, self._model.device)
        if scale:
            scale.apply(values, tensor.numpy())
        else:
            tensor.numpy()[...] = values
        return tensor

    def _gathering(
        self, fallback: Load, shape: Fixed, count: int | None = None, scale: Scale | None = None
    ) -> Load:
        """Return a loader that takes one copy where it can, and otherwise calls ``fallback``.

        It accepts finite values or, given a ``count``, whole numbers below that.
        """
        if self.types:
            return fallback
        model, selection = self._model, self.source.selection
        limit, select = _LARGEST[model.dtype], selection.rows if selection else None
        low, high = (0, 1) if self.unit_range_error else (-limit, limit)
        spec = TensorSpec(model.dtype, model.device, shape, low, high, scale)
        if count is not None:
            spec = TensorSpec(torch.int64, model.device, shape, 0, count - 1)
        return self.source.gatherer.loader(spec, select, fallback)

    def _read(self, rows: Rows) -> NDArray[Any]:
        """Return the rows as numbers, with NaN for missing ones. Raise if any is not a number."""
        return self._numbers(self._read_raw(rows), rows)

    def _numbers(self, values: NDArray[Any], rows: Rows) -> NDArray[Any]:
        if values.dtype.kind in "biuf":
            return values
        is_missing = np.vectorize(lambda x: x is None or type(x).__name__ == "NAType", "?")
        values = np.where(is_missing(values), np.nan, values.astype(object))
        is_number = np.vectorize(lambda x: isinstance(x, numbers.Real | Decimal | np.bool_), "?")
        advice = f"They must be real numbers, not text.{self._or_prepare}"
        self._refuse(values, rows, ~is_number(values), advice)
        return values.astype(np.float64)

    def _read_raw(self, rows: Rows) -> NDArray[Any]:
        values = self.source.read(rows)
        if self.types:
            values = self._numbers(values.reshape(len(values), *self.shape[:-1], -1), rows)
            is_huge = np.abs(values, dtype=np.float64) > _LARGEST[self._model.dtype]
            is_huge &= ~self.types.layout.is_unread
            self._refuse(values, rows, is_huge, "Every value must be finite, or missing.")
            values = self.types.expand(values)
        return values.reshape(len(values), *self.shape)

    @property
    def _given_shape(self) -> Fixed:
        """The shape of a row of the data, once it is prepared."""
        shape, types = self.source.shape, self.types
        if types is None:
            return shape[1:]
        if (shape[1:] or (1,))[-1] != len(types):
            raise self._misfit((len(types),))
        return *shape[1:-1], types.width

    def _fitting(self, *patterns: Shape) -> Fixed:
        """Return the shape of a row. Raise if it fits none of the patterns."""
        given = self._given_shape
        for shape in given, (*given, 1):
            if any(fits(shape, pattern) for pattern in patterns):
                return shape
        raise self._misfit(*patterns)

    def _misfit(self, *patterns: Shape) -> DataError:
        """Return the error for data whose rows fit none of the patterns."""
        shape = self.source.shape
        wanted = " or ".join(describe(() if each == (1,) else each) for each in patterns)
        advice = ""
        if (shape[0],) in patterns and shape[0] > 1 and len(shape) <= 2:
            advice = " Transpose them." if len(shape) == 2 else " Give one row as [row]."
        elif any(fits(shape, pattern) for pattern in patterns if len(pattern) == len(shape) > 1):
            advice = " If this is one row, give it as [row]."
        elif not self._model.history and len(shape) > 1 and not isinstance(self, Weights):
            advice = " As the first or last layer, 'auto' takes its width from the data."
        return DataError(
            f"the {self.source.name} have shape {shape}, but the model needs {wanted}.{advice}"
        )

    def _finite(self, values: NDArray[Any], rows: Rows) -> NDArray[Any]:
        """Return the values. Raise if any is not finite in the model's dtype."""
        if values.dtype.kind == "f":
            limit = _LARGEST[self._model.dtype]
            if not (float(values.max()) <= limit and float(values.min()) >= -limit):
                dtype = dtype_name(self._model.dtype)
                advice = f"Every value must be a finite {dtype}; fill it in or drop the row."
                advice += self._or_prepare if np.isnan(values).any() else ""
                self._refuse(values, rows, ~(np.abs(values.astype(np.float64)) <= limit), advice)
        return values

    def _indices(self, values: NDArray[Any], rows: Rows, count: int, advice: str) -> NDArray[Any]:
        """Return the values as int64. Raise unless all are whole, from 0 to ``count - 1``."""
        self._refuse(values, rows, (values < 0) | (values >= count) | (values % 1 != 0), advice)
        return values.astype(np.int64)

    def _refuse(self, values: NDArray[Any], rows: Rows, is_bad: NDArray[Any], advice: str) -> None:
        """Raise for the first value that ``is_bad``, if any, naming its row and column."""
        if not is_bad.any():
            return
        position, *rest = map(int, np.unravel_index(is_bad.argmax(), is_bad.shape))
        row, names = self.source.stored_rows(rows)[position], self.source.reader.columns
        column = repr(names[sum(rest)]) if names and len(rest) < 2 else sum(rest)
        where = f"position {tuple(rest)}" if len(rest) > 1 else f"column {column}"
        value = values[(position, *rest)]
        shown = repr(as_text(value)[:80]) if isinstance(value, str | bytes) else str(value)[:80]
        shown = "NaN" if shown == "nan" else shown
        raise DataError(f"the {self.source.name} hold {shown} in row {row}, {where}. {advice}")


class Inputs(Field):
    """The input rows of the model, or of ``network`` if that is an upper part of the model."""

    _or_prepare = " A model that is built with prepare=True takes text and gaps."

    def __init__(
        self,
        model: ModelState,
        x: Any,
        role: str = "",
        network: Network | None = None,
        buffering: BufferConfig | None = None,
    ) -> None:
        preprocessor = Preprocessor() if network else model.preprocessor
        x = dataset_parts("data", x)[0] if is_dataset(x) else x
        if not role:
            x = inputs_of(model, x)
            x = as_rows(preprocessor.window, x) if preprocessor.window else x
        if not role:
            model.require_widths()
        name, buffering = f"{role} inputs".strip(), buffering or BufferConfig.of(model)
        source = Source(name, x, preprocessor.input_names, buffering, preprocessor.columns)
        super().__init__(model, source)
        self.network = network or model.network
        self.shape = self._fitting_input()
        try:
            self.output_shapes = self.network.shapes(self.shape)
        except ConfigurationError as error:
            raise DataError(
                f"the {self.source.name} have shape {self.source.shape}, which does not fit {error}"
            ) from None
        if self.types and not role:
            warn_of_unknown_columns(source, self.types)

    def _fitting_input(self) -> Fixed:
        patterns, given = self.network.input_patterns, self._given_shape
        if self.network.vocabulary or given in [(), *patterns[:1]] or len(patterns) == 1:
            return self._fitting(*patterns)
        if not fits(given, patterns[1]):  # Too many columns are not a sequence of single values.
            raise self._misfit(patterns[0])
        return given

    def values(self, rows: Rows) -> NDArray[Any]:
        """Return the checked, unscaled inputs of these rows."""
        values = self._finite(self._read(rows), rows)
        if self.unit_range_error:
            self._refuse(values, rows, (values < 0) | (values > 1), self.unit_range_error)
        if (count := self.network.vocabulary) is None:
            return values
        advice = f"With a vocabulary of {count}, ids are the whole numbers from 0 to {count - 1}."
        return self._indices(values, rows, count, advice)

    def read(self, rows: Rows) -> Tensor:
        """Return the rows as a tensor on the model's device."""
        return transfers.upload(self.loader()(rows, None), self._model.device)

    def loader(self) -> Load:
        """Return the function that loads rows as a tensor."""

        def load(rows: Rows, weights: RowWeights) -> Tensor:
            return self.cast(self.values(rows))

        scale = self._model.scale_of(self.network.layers[0].out)
        return self._gathering(load, self.shape, self.network.vocabulary, scale)

    def cast(self, values: NDArray[Any]) -> Tensor:
        """Return checked values as the tensor that a step takes."""
        if self.network.vocabulary:
            return torch.from_numpy(values)
        return self.tensor(values, self._model.scale_of(self.network.layers[0].out))


class Weights(Field):
    """Loss weights, one for each row or for each step or output within it.

    The weights of a row may have any leading axes of ``within``.
    """

    def __init__(self, model: ModelState, source: Source, within: Fixed) -> None:
        super().__init__(model, source)
        self.shape = source.shape[1:]
        while self.shape[-1:] == (1,):
            self.shape = self.shape[:-1]
        if self.shape != within[: len(self.shape)]:
            raise self._misfit(*(within[:axes] for axes in range(len(within) + 1)))

    def values(self, rows: Rows) -> NDArray[np.float64]:
        """Return the checked weights of these rows."""
        weights = self._finite(self._read(rows), rows)
        self._refuse(weights, rows, weights < 0, "A weight cannot be negative.")
        return weights.astype(np.float64)
