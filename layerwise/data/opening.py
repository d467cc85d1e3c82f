"""Tells what kind of data a caller gave, and learns the names in it: columns and classes."""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ..errors import DataError
from ..network.state import ModelState
from ..options import checks
from .examples import DataSpec, Examples, starts_with_inputs
from .order import representative_rows
from .readers import refuse_closed
from .selections import hold_out
from .streams import CallableStream, Data, IterableStream
from .targets import Labels
from .torch_datasets import is_dataset

_SHARE = checks.real("data, or a share above 0 and below 1", lambda share: 0 < share < 1)
_LABEL_BYTES = 2**11  # For a row of text, as Python objects.


def open_data(spec: DataSpec, data: Any) -> Data:
    """Return the caller's data as ``Examples`` or as a ``Stream``, checked against the model."""
    refuse_closed(spec.name, data)
    if is_dataset(data):
        return Examples(spec, data)
    if _is_batches(spec, data):
        return IterableStream(spec, data)
    return CallableStream(spec, data) if callable(data) else Examples(spec, data)


def _is_batches(spec: DataSpec, data: Any) -> bool:
    """Return whether ``data`` is an iterable of batches, and not one part or a list of parts."""
    if isinstance(data, tuple | list):  # As in [(x1, y1), (x2, y2)], and not [x, y].
        first = data[0] if data else None
        if not (isinstance(first, tuple | list) and first and hasattr(first[0], "shape")):
            return False
        could_be_rows = (
            isinstance(first, list) and len({getattr(x, "shape", None) for x in first}) == 1
        )
        could_be_parts = could_be_rows and len(data) == 2 + spec.weighted and len(first) > 1
        return not could_be_parts and starts_with_inputs(spec.model, first)
    is_one_part = hasattr(data, "shape") or isinstance(data, str | bytes | range | Mapping)
    return isinstance(data, Iterable) and not is_one_part


def open_for_training(spec: DataSpec, train: Any, valid: Any) -> tuple[Data, Data]:
    """Return the training data and the validation data.

    ``valid`` is data, a share of ``train`` to hold out, or ``None`` for ``train`` itself. The model
    takes the names of columns and classes from the data, unless it has its own.
    """
    model, training = spec.model, open_data(spec, train)
    _learn_columns(model, training.first)
    validation = training
    if isinstance(valid, numbers.Real):
        if not isinstance(training, Examples):
            raise DataError(f"valid={valid} cannot be held out of batches. Give validation data.")
        kept, held = hold_out(checks.checked("valid", valid, _SHARE), training.rows, model.seed)
        training, validation = training.selecting(kept), training.selecting(held)
    elif valid is not None:
        validation = open_data(replace(spec, role="validation", max_batches=None), valid)
    if model.names.classes is None:
        _learn_classes(model, {training: None, validation: None})
    return training, validation


def _learn_columns(model: ModelState, data: Examples) -> None:
    names, has_own_targets = model.names, data.targets and not model.is_autoencoder
    targets = data.targets[0].source.reader.columns if has_own_targets else None
    inputs = names.inputs or data.x.source.reader.columns
    model.names = replace(names, inputs=inputs, targets=names.targets or targets)


def _text_labels(data: Examples) -> Labels | None:
    first = data.targets[0] if data.targets else None
    return first if isinstance(first, Labels) and first.is_text else None


def _learn_classes(model: ModelState, datasets: Iterable[Data]) -> None:
    """Name the model's classes after the labels in the data, if those are text."""
    found: set[str | bytes] = set()
    for data in (data for data in datasets if _text_labels(data.first)):
        for part, rows, _ in representative_rows(data, key=("classes",)):
            for some in part.pieces(rows, _LABEL_BYTES):
                if labels := _text_labels(part):
                    found |= labels.texts(some, part.weights(some))
    if not found:
        return
    if model.has_trained_output:
        raise DataError("the labels are text, but this model was trained on numbers. Give numbers.")
    model.names = model.names.with_classes(found)
    classes, outputs = model.names.classes or (), model.output_size
    if len(classes) != outputs:
        shown = ", ".join(repr(name[:40]) for name in classes[:12]) + ", ..." * (len(classes) > 12)
        raise DataError(
            f"the labels have {len(classes)} classes ({shown}), but the output layer has {outputs} "
            "units. Give it one for each class."
        )
