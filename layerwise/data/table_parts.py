"""Picks a model's inputs, targets and weights from the columns of one table."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.errors import ConfigurationError, DataError, warn
from ..network.state import INPUT, OUTPUT, ModelState
from ..options.groups import Memory
from ..preprocess.table import NUMBER_PATTERN, Table
from ..preprocess.targets import read_targets
from .sources.buffers import Buffer, BufferConfig
from .sources.files.opened import Header, OpenedTable, listed
from .sources.files.table_file import TableFile, as_file, as_names, is_file, table

MAX_WHOLE_LABELS = 20  # Targets with more distinct whole numbers than this are quantities.


def inputs_of(model: ModelState, x: Any) -> Any:
    """Return the model's inputs from a table's file, with a row for each of the file's.

    Any other ``x`` is returned as it is.
    """
    if not is_file(x):
        return x
    model.require_widths()
    file, buffering = as_file(x), BufferConfig.of(model)
    others = [*file.target, *file.drop, *as_names(file.weights)]
    opened = OpenedTable(file, _input_names(model) or others, buffering)
    taken = [] if model.preprocessor.input_names else opened.find(others, "to leave out")
    names = _model_inputs(model, opened, [name for name in opened.names if name not in taken])
    return opened.read(names, keeps_empty_rows=True)


def is_table(data: Any) -> bool:
    """Return whether ``data`` is a table's file or a DataFrame."""
    return is_file(data) or (hasattr(data, "iloc") and hasattr(data, "columns"))


class TableParts:
    """Splits tables into parts. The first table settles the columns, and the others follow it.

    ``model`` is ``None`` if it is to be built for the table. Its ``kind``, such as "regressor", may
    be ``None`` too, and the first table's targets then decide it.
    """

    def __init__(
        self,
        model: ModelState | None,
        kind: str | None,
        buffering: BufferConfig,
        target: Any = None,
        *,
        uses_targets: bool = True,
        needs_weights: bool = True,
    ) -> None:
        self._model, self.kind, self._buffering = model, kind, buffering
        self._target, self._uses_targets = as_names(target), uses_targets
        self._needs_weights = needs_weights
        self._first: TableFile | None = None
        self._columns: dict[str, list[str]] = {}
        self._are_text: bool | None = None

    @classmethod
    def for_model(
        cls, model: ModelState, target: Any, memory: Iterable[Memory] = (), **needs: bool
    ) -> "TableParts":
        return cls(model, model.kind.lower(), BufferConfig.of(model, memory), target, **needs)

    def of(self, data: Any) -> dict[str, Any]:
        """Return the parts of a file or a DataFrame, by the names "x", "y" and "weights"."""
        if not is_table(data):
            raise DataError(
                f"the targets are to come from a table, but the data is a {type(data).__name__}. "
                "Give a file or a DataFrame that has them, or give the targets beside the inputs."
            )
        is_first = self._first is None
        file = as_file(data, self._first) if is_file(data) else table("the DataFrame")
        if self._first is None:
            self._first = file = replace(file, target=self._target or file.target)
        header = self._open(file) if is_file(data) else Header(str(file.path), _labels(data))
        if is_first:
            self._columns = self._choose(header, file)
        columns = {part: header.find(x, "for validation") for part, x in self._columns.items()}
        if not isinstance(header, OpenedTable):
            return self._of_frame(data, header, columns)
        names = list(dict.fromkeys(x for part in ("x", "y", "weights") for x in columns[part]))
        takes_all = is_first and not self._known("input_names")
        parts = self._of_table(header.read(names, columns["literal"], takes_all=takes_all), columns)
        if is_first and "y" in parts and not (self._model and self._model.has_trained_output):
            self._check_classes(parts["y"], header.path)
        return parts

    def as_tuple(self, data: Any) -> tuple[Any, ...]:
        return tuple(self.of(data).values())

    def _known(self, field: str) -> tuple[str, ...]:
        return (self._model and getattr(self._model.preprocessor, field)) or ()

    def _open(self, file: TableFile) -> OpenedTable:
        wanted = [name for names in self._columns.values() for name in names]
        if not wanted:
            wanted = [*(file.target or self._known("target_names")), *self._known("input_names")]
            wanted += [*file.drop, *file.categories, *as_names(file.weights)]
        return OpenedTable(file, wanted, self._buffering)

    def _choose(self, header: Header, file: TableFile) -> dict[str, list[str]]:
        """Return the names of the columns of each part, and of those to take as they are."""
        model, targets = self._model, self._target_names(header, file)
        weights = header.find(as_names(file.weights), "for weights=")
        if model and model.weighted and not weights and self._needs_weights:
            raise ConfigurationError(
                "the model is weighted, so name a column as weights= in layerwise.table."
            )
        taken = {*targets, *weights, *header.find(file.drop, "for drop=")}
        inputs = [name for name in header.names if name not in taken]
        if model and (model.preprocessor.input_names or not _learns_its_inputs(model)):
            inputs = _model_inputs(model, header, inputs)
            if clash := taken.intersection(inputs):
                raise ConfigurationError(f"the model reads {min(clash)!r} as an input.")
        if not inputs:
            raise DataError(f"{header.path} has no column left for the inputs.")
        if not (taken or self._known("input_names")):
            _require_header(header)
        used = {*inputs, *targets}
        literal = [x for x in header.find(file.categories, "for categories=") if x in used]
        return {"x": inputs, "y": targets, "weights": weights, "literal": literal}

    def _target_names(self, header: Header, file: TableFile) -> list[str]:
        names = header.find(file.target, "for target=")
        if self.kind == "autoencoder":
            if names:
                raise ConfigurationError("an autoencoder has no target=. Name it in drop=.")
        elif not names and not self._uses_targets:
            self.kind = self.kind or "regressor"
        elif not names:
            if not (known := self._known("target_names")):
                raise ConfigurationError(
                    f"give target=, the column to predict: {listed(header.names)}."
                )
            names = header.find(known, "for the model's targets")
        return names

    def _of_frame(
        self, frame: Any, header: Header, columns: dict[str, list[str]]
    ) -> dict[str, Any]:
        """Return a DataFrame's parts. Its columns have their types already."""
        places = {name: place for place, name in enumerate(_labels(frame))}
        header.require_once([name for names in columns.values() for name in names])
        parts = {
            part: frame.iloc[:, [places[name] for name in columns[part]]]
            for part in ("x", "y", "weights")
            if columns[part]
        }
        if self._model and INPUT in self._model.open_widths:  # It then learns as from a file.
            series = [series for _, series in parts["x"].items()]
            parts["x"] = Table(series, tuple(columns["x"]))
        return parts

    def _of_table(self, whole: Table, columns: dict[str, list[str]]) -> dict[str, Any]:
        places = {name: place for place, name in enumerate(whole.names or ())}

        def some(part: str) -> Table:
            return whole.take(np.array([places[name] for name in columns[part]]), axis=1)

        parts = {"x": some("x")}
        if columns["y"]:
            parts["y"] = self._targets(some("y"))
        if columns["weights"]:
            parts["weights"] = read_targets(some("weights"), 0, False, False, self._empty).to_numpy(
                float
            )
        return parts

    def _targets(self, targets: Table) -> Any:
        import pandas as pd

        are_text = self._has_text_labels(targets) if self._are_text is None else self._are_text
        columns = {
            name: read_targets(targets, index, are_text, self.kind == "classifier", self._empty)
            for index, name in enumerate(self._columns["y"])
        }
        y = pd.DataFrame(columns, copy=False)
        if self.kind is None:
            self.kind = "classifier" if y.shape[1] == 1 and _are_labels(y) else "regressor"
        self._are_text = y.dtypes.iloc[0].kind not in "bif"
        is_cast = self.kind == "regressor" and any(x.kind != "f" for x in y.dtypes)
        return y.astype(float) if is_cast else y

    def _empty(self, rows: int, dtype: Any) -> Any:
        return Buffer((rows,), np.dtype(dtype), self._buffering).array

    def _has_text_labels(self, targets: Table) -> bool | None:
        """Return whether the targets are text, or ``None`` if their cells are to decide."""
        if self.kind == "regressor" or targets.shape[1] > 1:
            return False
        if (model := self._model) and OUTPUT not in model.open_widths and model.has_trained_output:
            return bool((classes := model.preprocessor.classes) and not classes.are_numbers)
        return None

    def _check_classes(self, y: Any, path: str) -> None:
        if self.kind != "classifier" or y.shape[1] > 1:
            return
        labels = y.iloc[:, 0]
        where, count = f"in {path}, the column {labels.name!r}", labels.nunique()
        if count == 1:
            raise DataError(
                f"{where} has only one class, {str(labels.iloc[0])[:40]!r}; it takes two or more."
            )
        if count > max(MAX_WHOLE_LABELS, len(y) / 2):
            warn(
                f"{where} has {count:,} classes in {len(y):,} rows, so a net can learn little. "
                "Is it the right target?"
            )


def _labels(frame: Any) -> list[str]:
    return list(map(str, frame.columns))


def _are_labels(y: Any) -> bool:
    """Return whether a column of targets calls for a classifier."""
    kind = y.dtypes.iloc[0].kind
    return bool(kind != "f" and (kind != "i" or y.iloc[:, 0].nunique() <= MAX_WHOLE_LABELS))


def _learns_its_inputs(model: ModelState) -> bool:
    return not model.preprocessor.columns and (model.prepare or INPUT in model.open_widths)


def _input_names(model: ModelState) -> Sequence[str]:
    known = model.preprocessor
    of_frame = known.window and known.window.frame_names(known.input_names)
    return of_frame or known.required_names or known.input_names or ()


def _model_inputs(model: ModelState, header: Header, unused: Sequence[str]) -> list[str]:
    """Return the columns that a model reads. One that knows no names reads all that are
    ``unused``, by position."""
    if names := _input_names(model):
        return header.find(names, "for the model's inputs")
    _require_header(header)
    width = len(model.preprocessor.columns or ()) or model.network.layers[0].size
    if len(unused) not in (
        width,
        model.preprocessor.window and math.prod(model.preprocessor.window.frame_shape),
    ):
        raise DataError(
            f"{header.path} has {len(unused)} column(s) of inputs, but the model takes {width}, "
            "by position."
        )
    return list(unused)


def _require_header(header: Header) -> None:
    """Raise if the names are numbers, since the first row would then be lost."""
    is_from_pandas = header.names == [str(place) for place in range(len(header.names))]
    if any(map(NUMBER_PATTERN.fullmatch, header.names)) and not is_from_pandas:
        raise DataError(f"{header.path} starts with numbers. Give it a header above them.")
