"""Tells what kind of data a caller gave, and opens it."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ..options import checks
from . import classes, fitting, holding_out
from .examples import DataSpec, Examples, starts_with_inputs
from .sources.readers import refuse_closed
from .sources.torch_datasets import is_dataset
from .streams import CallableStream, Data, IterableStream

SHARE = checks.real("data, or a share above 0 and below 1", lambda share: 0 < share < 1)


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


def open_for_training(
    spec: DataSpec,
    train: Any,
    valid: Any,
    usual_share: Callable[[int], float],
    class_weight: classes.ClassWeight = None,
    leaves_gaps: bool = True,
) -> tuple[Data, Data, float]:
    """Return the training data, the validation data, and the share that was held out for that.

    ``valid`` is data or a share. For ``None``, ``usual_share`` gives one from the number of rows.
    If nothing is held out, the training data is returned twice. The model takes from the data what
    it lacks: names, classes, a preparation, and the widths of "auto".
    """
    model, is_share = spec.model, isinstance(valid, numbers.Real)
    given_share = checks.checked("valid", valid, SHARE) if is_share else 0.0

    def share_of(rows: int) -> float:
        return usual_share(rows) if valid is None else given_share

    refuse_closed(spec.name, train)
    is_stream = not is_dataset(train) and (callable(train) or _is_batches(spec, train))
    borrowed = fitting.forget_borrowed_output(model) if spec.losses else None
    on_parts = partial(fitting.fit_model, spec, share_of, is_stream)
    was_prepared = model.names.preparation is not None
    training = validation = open_data(replace(spec, on_parts=on_parts), train)
    fitting.learn_columns(model, training.first)
    if share := share_of(holding_out.known_rows(training) or 0):
        try:
            training, validation = holding_out.split(training, share, model.seed, leaves_gaps)
        except holding_out.CannotSplit:
            if is_share:
                raise
            share = 0.0
    elif valid is not None:
        validation = open_data(
            replace(spec, role="validation", max_batches=None, counts_batches=False), valid
        )
    if spec.losses and model.names.classes is None:
        classes.learn(model, list(dict.fromkeys([training, validation])), borrowed)
    if spec.losses and class_weight:
        spec.class_weights[:] = classes.weights(model, training, class_weight)
    if model.names.preparation and not was_prepared and training.first.has_weights:
        fitting.weigh_means(model, training.first, [validation.first])
    return training, validation, share
