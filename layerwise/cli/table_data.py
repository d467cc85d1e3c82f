"""Picks the columns of a CSV file that a command's flags and its model call for."""

import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..core.errors import ConfigurationError, DataError, warn
from ..network.state import INPUT, OUTPUT, ModelState
from ..options.groups import UNSUPERVISED
from ..preprocess.columns import Column
from . import csv_files
from .columns import MAX_WHOLE_LABELS, Spelling, are_labels
from .csv_files import Cells

_FLAGS = "target", "drop", "categories", "sep", "decimal", "na_values", "encoding"


def is_table(text: str) -> bool:
    return text.lower().endswith(csv_files.SUFFIXES)


def refuse_flags(given: Namespace) -> None:
    """Raise if there are flags for a table, where the data is none."""
    for name in (name for name in _FLAGS if getattr(given, name, None) is not None):
        raise ConfigurationError(f"--{name.replace('_', '-')} is for a table, such as FILE.csv.")


def _read(text: str, given: Namespace, may_have_one_column: bool = False) -> Cells:
    path = Path(os.path.expanduser(text))
    return csv_files.read(path, given.sep, given.encoding or "utf-8", may_have_one_column)


def _spelling(given: Namespace, categories: Sequence[str] = ()) -> Spelling:
    marks = [mark.strip() for text in given.na_values or () for mark in text.split(",")]
    return Spelling(given.decimal or ".", marks, categories)


def _named(cells: Cells, given: Namespace, flag: str) -> list[str]:
    """Return the columns that a flag names, between commas that are no part of a name."""
    names = [
        name.strip()
        for text in getattr(given, flag) or ()
        for name in ([text] if text in cells.names else text.split(","))
    ]
    if "" in names:
        raise ConfigurationError(f"--{flag} has an empty name.")
    cells.require(names, f"for --{flag}")
    return list(dict.fromkeys(names))


def rows_to_predict(given: Namespace, model: ModelState) -> Any:
    """Return the inputs that the table ``--x`` holds for the model."""
    cells = _read(given.x, given, _width(model) == 1)
    return _inputs_of(model, cells, cells.names, _spelling(given))


def _width(model: ModelState) -> int:
    preparation = model.names.preparation
    return len(preparation.columns) if preparation else model.network.layers[0].size


def _inputs_of(model: ModelState, cells: Cells, unused: Sequence[str], spelling: Spelling) -> Any:
    """Return a trained model's inputs: by name, or if it knows none, all the ``unused`` columns."""
    names, preparation = model.names.inputs or unused, model.names.preparation
    cells.require(names, "for the model's inputs")
    if not model.names.inputs:
        if any(csv_files.NUMBER.fullmatch(name) for name in names) and list(names) != [
            str(place)
            for place in range(len(names))  # As pandas heads an array.
        ]:
            raise DataError(f"{cells.path} starts with numbers. Give it a header above them.")
        if len(names) != _width(model):
            raise DataError(
                f"{cells.path} has {len(names)} column(s) of inputs, but the model takes "
                f"{_width(model)}, by position."
            )
    known = preparation.columns if preparation else [Column()] * len(names)
    x = spelling.inputs(cells, names, known)
    return x if preparation else x.apply(_require_numbers)


def _require_numbers(column: Any) -> Any:
    if column.dtype.kind != "f" or column.hasnans:
        raise DataError(
            f"the column {column.name!r} has text or gaps, and the model takes only numbers. One "
            "that is trained on a table, or with --prepare, takes more."
        )
    return column


class TrainingTable:
    """The ``data`` of a training table and any ``valid`` data, by part, and the ``kind`` of model
    that they call for. ``start`` is the model that is to go on training, if there is one."""

    def __init__(self, given: Namespace, start: ModelState | None) -> None:
        for flag in (flag for flag in ("y", "valid_y", "valid_weights") if getattr(given, flag)):
            raise ConfigurationError(
                f"--{flag.replace('_', '-')} is for arrays. In a table, --target and --weights "
                "name columns."
            )
        cells = _read(given.x, given)
        self.kind: str | None = given.kind
        if start and not has_open_kind(start):
            self.kind = start.kind.lower()
        self._targets = self._target_names(cells, given, start)
        self._weights = [given.weights] if given.weights else []
        cells.require(self._weights, "for --weights")
        dropped = _named(cells, given, "drop")
        self._spelling = _spelling(given, _named(cells, given, "categories"))
        taken = {*self._targets, *self._weights, *dropped}
        unused = [name for name in cells.names if name not in taken]
        if start and (start.names.inputs or start.names.preparation or not _is_open(start)):
            if clash := taken.intersection(start.names.inputs or ()):
                raise ConfigurationError(f"the model that --from names reads {min(clash)!r}.")
            x = _inputs_of(start, cells, unused, self._spelling)
        else:
            x = self._new_inputs(cells, unused)
        self._are_text = self._has_text_labels(start)
        self.data = {"x": x, **self._others(cells)}
        if "y" in self.data and not start:
            self._check_targets(self.data["y"].iloc[:, 0])
        self.valid = self._validation(given) if given.valid_x else {}

    def _target_names(self, cells: Cells, given: Namespace, start: ModelState | None) -> list[str]:
        names = _named(cells, given, "target")
        if self.kind == "autoencoder":
            if names:
                raise ConfigurationError("an autoencoder has no --target. Name it in --drop.")
        elif not names and given.algo.lower() in (*UNSUPERVISED, "unsupervised"):
            self.kind = self.kind or "regressor"
        elif not names:
            if not (start and start.names.targets):
                raise ConfigurationError(
                    f"give --target, the column to predict: {csv_files.listed(cells.names)}."
                )
            cells.require(names := list(start.names.targets), "for the model's targets")
        return names

    def _new_inputs(self, cells: Cells, names: Sequence[str]) -> Any:
        if not names:
            raise DataError(f"{cells.path} has no column left for the inputs.")
        for place, name in enumerate(cells.frame.columns):
            if not name and (cells.frame.iloc[:, place] != "").any():
                warn(f"column {place + 1} of {cells.path} has no name, and is left out.")
        return self._spelling.inputs(cells, names, None)

    def _has_text_labels(self, start: ModelState | None) -> bool | None:
        if self.kind == "regressor" or len(self._targets) > 1:
            return False
        if start and OUTPUT not in start.open_widths and start.has_trained_output:
            return bool(start.names.classes and not start.names.label_dtype)
        return None

    def _others(self, cells: Cells) -> dict[str, Any]:
        """Return the targets and weights. The first table settles their kind."""
        import pandas as pd

        parts, read = {}, self._spelling.targets
        if self._targets:
            y = pd.concat([read(cells, name, self._are_text) for name in self._targets], axis=1)
            has_labels = y.shape[1] == 1 and are_labels(y.iloc[:, 0])
            self.kind = self.kind or ("classifier" if has_labels else "regressor")
            self._are_text = y.dtypes.iloc[0].kind not in "bif"
            parts["y"] = y.astype(float) if self.kind == "regressor" else y
        for name in self._weights:
            parts["weights"] = read(cells, name, False).to_numpy(float)
        return parts

    def _check_targets(self, y: Any) -> None:
        if self.kind != "classifier" or len(self._targets) > 1:
            return
        if (count := y.nunique()) == 1:
            raise DataError(
                f"the column {y.name!r} has only one class, {str(y.iloc[0])[:40]!r}; it takes two "
                "or more."
            )
        if count > max(MAX_WHOLE_LABELS, len(y) / 2):
            warn(
                f"the column {y.name!r} has {count:,} classes in {len(y):,} rows, so a net can "
                "learn little. Is it the right --target?"
            )

    def _validation(self, given: Namespace) -> dict[str, Any]:
        if not is_table(given.valid_x):
            raise ConfigurationError("with a table, --valid-x is a table too, such as FILE.csv.")
        cells, x = _read(given.valid_x, given), self.data["x"]
        cells.require([*x, *self._targets, *self._weights], "for validation")
        return {"x": self._spelling.like(cells, x), **self._others(cells)}


def has_open_kind(model: ModelState) -> bool:
    """Return whether it is a regressor only for want of targets, as after unsupervised
    pretraining."""
    is_plain = len(model.losses) == 1 and model.losses[0].is_one_of("mse")
    return model.kind == "Regressor" and is_plain and OUTPUT in model.open_widths


def _is_open(model: ModelState) -> bool:
    return model.prepare or INPUT in model.open_widths
