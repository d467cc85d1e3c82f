"""Picks the columns of a CSV file that a command's flags and its model call for."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from .. import algorithms
from ..core.errors import ConfigurationError, DataError, warn
from ..network.state import INPUT, OUTPUT, ModelState
from ..preprocess import table as remedies
from ..preprocess.columns import Column
from ..preprocess.encoding import Encoder
from ..preprocess.table import NUMBER_PATTERN, Table
from ..preprocess.targets import read_targets
from . import csv_files
from .csv_files import CsvFile

_FLAGS = "target", "drop", "categories", "sep", "decimal", "na_values", "encoding"
_MAX_WHOLE_LABELS = 20  # Targets with more distinct whole numbers than this are quantities.


@contextlib.contextmanager
def remedies_as_flags() -> Iterator[None]:
    """Make the library's errors about a table name the flags that a user of the command has."""
    try:
        yield
    except DataError as error:
        flags = {
            remedies.NA_VALUES: "give --na-values",
            remedies.DECIMAL: "for the first, give --decimal ,",
            remedies.AS_CATEGORY: "name it in --categories",
        }
        for remedy, flag in flags.items():
            error.args = tuple(line.replace(remedy, flag) for line in error.args)
        raise


def is_table(text: str) -> bool:
    return text.lower().endswith(csv_files.SUFFIXES)


def refuse_flags(given: Namespace) -> None:
    """Raise if there are flags for a table, where the data is none."""
    for name in (name for name in _FLAGS if getattr(given, name, None) is not None):
        raise ConfigurationError(f"--{name.replace('_', '-')} is for a table, such as FILE.csv.")


def _read(text: str, given: Namespace, may_have_one_column: bool = False) -> CsvFile:
    path = Path(os.path.expanduser(text))
    return csv_files.read(path, given.sep, given.encoding or "utf-8", may_have_one_column)


def _table(
    file: CsvFile, names: Sequence[str], given: Namespace, categories: Collection[str] = ()
) -> Table:
    """Return these columns as text. The library decides what they mean, as it does for Python."""
    marks = tuple(mark.strip() for text in given.na_values or () for mark in text.split(","))
    series = [file.frame[x].astype("category") if x in categories else file.frame[x] for x in names]
    return Table(series, tuple(names), given.decimal, marks)


def _named(file: CsvFile, given: Namespace, flag: str) -> list[str]:
    """Return the columns that a flag names, between commas that are no part of a name."""
    names = [
        name.strip()
        for text in getattr(given, flag) or ()
        for name in ([text] if text in file.names else text.split(","))
    ]
    if "" in names:
        raise ConfigurationError(f"--{flag} has an empty name.")
    file.require(names, f"for --{flag}")
    return list(dict.fromkeys(names))


def rows_to_predict(given: Namespace, model: ModelState) -> Any:
    """Return the inputs that the table ``--x`` holds for the model."""
    file = _read(given.x, given, _width(model) == 1)
    return _for_model(model, _table(file, _input_names(model, file, file.names), given))


def _width(model: ModelState) -> int:
    return len(model.preprocessor.columns or ()) or model.network.layers[0].size


def _input_names(model: ModelState, file: CsvFile, unused: Sequence[str]) -> Sequence[str]:
    """Return the columns that a trained model reads. One that knows no names reads all that are
    ``unused``, by position."""
    if names := model.preprocessor.input_names:
        file.require(names, "for the model's inputs")
        return names
    is_pandas_header = list(unused) == [str(place) for place in range(len(unused))]
    if any(map(NUMBER_PATTERN.fullmatch, unused)) and not is_pandas_header:
        raise DataError(f"{file.path} starts with numbers. Give it a header above them.")
    if len(unused) != _width(model):
        raise DataError(
            f"{file.path} has {len(unused)} column(s) of inputs, but the model takes "
            f"{_width(model)}, by position."
        )
    return unused


def _for_model(model: ModelState | None, table: Table) -> Any:
    """Return the table as it is for a model that prepares its data, and else as numbers."""
    import pandas as pd

    if model is None or model.prepare or model.preprocessor.columns:
        return table
    numbers = [Encoder(table, index, Column()).all_rows() for index in range(table.shape[1])]
    return pd.DataFrame(dict(zip(table.names or (), numbers, strict=True)))


class TrainingTable:
    """The ``data`` of a training table and any ``valid`` data, by part, and the ``kind`` of model
    that they call for. ``start`` is the model that is to go on training, if there is one."""

    def __init__(self, given: Namespace, start: ModelState | None) -> None:
        for flag in (flag for flag in ("y", "valid_y", "valid_weights") if getattr(given, flag)):
            raise ConfigurationError(
                f"--{flag.replace('_', '-')} is for arrays. In a table, --target and --weights "
                "name columns."
            )
        file = _read(given.x, given)
        self.kind: str | None = given.kind
        if start and not has_open_kind(start):
            self.kind = start.kind.lower()
        self._targets = self._target_names(file, given, start)
        self._weights = [given.weights] if given.weights else []
        file.require(self._weights, "for --weights")
        dropped = _named(file, given, "drop")
        self._given, self._start = given, start
        self._categories = _named(file, given, "categories")
        taken = {*self._targets, *self._weights, *dropped}
        self._inputs = self._input_names(file, taken)
        self._are_text = self._has_text_labels(start)
        self.data = self._parts(file)
        if "y" in self.data and not start:
            self._check_targets(self.data["y"].iloc[:, 0])
        self.valid = self._validation(given) if given.valid_x else {}

    def _target_names(self, file: CsvFile, given: Namespace, start: ModelState | None) -> list[str]:
        names = _named(file, given, "target")
        if self.kind == "autoencoder":
            if names:
                raise ConfigurationError("an autoencoder has no --target. Name it in --drop.")
        elif not names and not algorithms.named(given.algo).uses_targets:
            self.kind = self.kind or "regressor"
        elif not names:
            if not (start and start.preprocessor.target_names):
                raise ConfigurationError(
                    f"give --target, the column to predict: {csv_files.listed(file.names)}."
                )
            file.require(names := list(start.preprocessor.target_names), "for the model's targets")
        return names

    def _input_names(self, file: CsvFile, taken: set[str]) -> Sequence[str]:
        unused, start = [name for name in file.names if name not in taken], self._start
        if start and (start.preprocessor.input_names or not _learns_its_inputs(start)):
            if clash := taken.intersection(start.preprocessor.input_names or ()):
                raise ConfigurationError(f"the model that --from names reads {min(clash)!r}.")
            return _input_names(start, file, unused)
        if not unused:
            raise DataError(f"{file.path} has no column left for the inputs.")
        for place, name in enumerate(file.frame.columns):
            if not name and (file.frame.iloc[:, place] != "").any():
                warn(f"column {place + 1} of {file.path} has no name, and is left out.")
        return unused

    def _has_text_labels(self, start: ModelState | None) -> bool | None:
        if self.kind == "regressor" or len(self._targets) > 1:
            return False
        if start and OUTPUT not in start.open_widths and start.has_trained_output:
            return bool((classes := start.preprocessor.classes) and not classes.are_numbers)
        return None

    def _parts(self, file: CsvFile) -> dict[str, Any]:
        """Return the inputs, targets and weights. The first table settles the targets' type."""
        import pandas as pd

        def table(names: Sequence[str]) -> Table:
            return _table(file, names, self._given, self._categories)

        parts = {"x": _for_model(self._start, table(self._inputs))}
        if self._targets:
            y = pd.DataFrame(
                {x: read_targets(table([x]), 0, self._are_text) for x in self._targets}
            )
            has_labels = y.shape[1] == 1 and _are_labels(y.iloc[:, 0])
            self.kind = self.kind or ("classifier" if has_labels else "regressor")
            self._are_text = y.dtypes.iloc[0].kind not in "bif"
            parts["y"] = y.astype(float) if self.kind == "regressor" else y
        if self._weights:
            parts["weights"] = read_targets(table(self._weights), 0, False).to_numpy(float)
        return parts

    def _check_targets(self, y: Any) -> None:
        if self.kind != "classifier" or len(self._targets) > 1:
            return
        if (count := y.nunique()) == 1:
            raise DataError(
                f"the column {y.name!r} has only one class, {str(y.iloc[0])[:40]!r}; it takes two "
                "or more."
            )
        if count > max(_MAX_WHOLE_LABELS, len(y) / 2):
            warn(
                f"the column {y.name!r} has {count:,} classes in {len(y):,} rows, so a net can "
                "learn little. Is it the right --target?"
            )

    def _validation(self, given: Namespace) -> dict[str, Any]:
        if not is_table(given.valid_x):
            raise ConfigurationError("with a table, --valid-x is a table too, such as FILE.csv.")
        file = _read(given.valid_x, given)
        file.require([*self._inputs, *self._targets, *self._weights], "for validation")
        return self._parts(file)


def _are_labels(targets: Any) -> bool:
    """Return whether a column of targets calls for a classifier."""
    kind = targets.dtype.kind
    return bool(kind != "f" and (kind != "i" or targets.nunique() <= _MAX_WHOLE_LABELS))


def has_open_kind(model: ModelState) -> bool:
    """Return whether the model is a regressor only because it has not seen any targets yet."""
    is_plain = len(model.losses) == 1 and model.losses[0].is_one_of("mse")
    return model.kind == "Regressor" and is_plain and OUTPUT in model.open_widths


def _learns_its_inputs(model: ModelState) -> bool:
    return not model.preprocessor.columns and (model.prepare or INPUT in model.open_widths)
