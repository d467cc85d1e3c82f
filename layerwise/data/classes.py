"""Learns a model's classes from its labels, and works out their weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import ConfigurationError, DataError, unknown
from ..network.state import OUTPUT, ModelState
from ..preprocess.names import LABEL_DTYPES, Names, as_text
from .fields import RowWeights, spread_over
from .loading.order import representative_rows
from .sources.readers import Rows
from .streams import Data
from .targets import Labels

ClassWeight = str | Sequence[tuple[Any, float]] | None

MAX_CLASSES = 2**17  # That are learned from labels.
_LABEL_BYTES = 2**11  # For a row of text, as Python objects.


def _pieces(datasets: Sequence[Data]) -> Iterator[tuple[Labels, Rows, RowWeights]]:
    for data in datasets:
        for part, rows, _ in representative_rows(data, key=("classes",)):
            labels = part.targets[0]
            assert isinstance(labels, Labels)
            for some in part.pieces(rows, _LABEL_BYTES):
                yield labels, some, part.weights(some)


def learn(model: ModelState, datasets: Sequence[Data], borrowed: Names | None) -> None:
    """Name the classes after the labels, if those are text or the model prepares its data, and
    give an output of "auto" a unit for each. ``borrowed`` classes stay if they hold all labels."""
    firsts = {data: data.first.targets[0] for data in datasets}
    labelled = {data: labels for data, labels in firsts.items() if isinstance(labels, Labels)}
    if texts := [data for data, labels in labelled.items() if labels.is_text]:
        names, count = _of_texts(model, texts)
    elif _learns_numbers(model, list(labelled.values()), borrowed):
        names, count = _of_numbers(model, list(labelled))
    else:
        return
    own = set(names.classes or map(str, range(count)))
    if borrowed and borrowed.classes and own <= set(borrowed.classes):
        meaning = {x: getattr(borrowed, x) for x in ("classes", "classes_are_bytes", "label_dtype")}
        names, count = replace(names, **meaning), len(borrowed.classes)
    if count == 1 and (OUTPUT in model.open_widths or model.prepare):
        raise DataError(f"the labels have only one class, {min(own)[:40]!r}; it takes two or more.")
    if OUTPUT in model.open_widths and count:
        model.resize(OUTPUT, count)
        for data in datasets:
            data.first.follow_output()
    elif names.classes and count != model.output_size:
        shown = ", ".join(repr(name[:40]) for name in names.classes[:12]) + ", ..." * (count > 12)
        raise DataError(
            f"the labels have {count} classes ({shown}), but the output layer has "
            f"{model.output_size} units. Give it one for each class, or the size 'auto'."
        )
    model.names = names


def _learns_numbers(model: ModelState, labels: list[Labels], borrowed: Names | None) -> bool:
    if not labels or any(each.shape[-1] != 1 for each in labels) or model.has_trained_output:
        return False
    return model.prepare or OUTPUT in model.open_widths or bool(borrowed and borrowed.label_dtype)


def _require_few(count: int) -> None:
    if count > MAX_CLASSES:
        raise DataError(
            f"the labels have more than {MAX_CLASSES:,} classes, which is the limit. For "
            "quantities, use a Regressor."
        )


def _of_texts(model: ModelState, datasets: Sequence[Data]) -> tuple[Names, int]:
    found: set[str | bytes] = set()
    for labels, rows, weights in _pieces(datasets):
        found |= labels.texts(rows, weights) if labels.is_text else set()
        _require_few(len(found) if OUTPUT in model.open_widths else 0)
    if not found:
        return model.names, 0
    if model.has_trained_output:
        raise DataError("the labels are text, but this model was trained on numbers. Give numbers.")
    names = model.names.with_classes(found)
    return names, len(names.classes or ())


def _of_numbers(model: ModelState, datasets: Sequence[Data]) -> tuple[Names, int]:
    """Return the names and the number of classes. Labels that count from 0 need no names."""
    found: set[Any] = set()
    for labels, rows, weights in _pieces(datasets):
        found.update(labels.numbers(rows, weights).tolist())
        _require_few(len(found))
    values, kept_as = np.array(sorted(found)), datasets[0].first.targets[0].source.reader
    is_open, is_whole = OUTPUT in model.open_widths, not (values % 1).any()
    count = int(values.max(initial=-1)) + 1
    are_places = is_whole and values.min(initial=0) >= 0 and count <= MAX_CLASSES
    if is_open and not model.prepare:
        if not are_places:
            raise DataError(
                f"the labels go from {values[0]} to {values[-1]}, and must be whole numbers from "
                "0. With prepare=True, labels may be any values."
            )
        return (model.names, count) if len(found) != 1 else (model.names.with_numbers(values), 1)
    kind = kept_as.column_dtypes()[0][0].lower().replace("o", "i") if is_whole else "f"
    values = values.astype(LABEL_DTYPES.get(kind, "float64"))
    leaves_units_unused = not is_open and 1 < len(found) < model.output_size >= count
    if are_places and kind != "b" and (count == len(found) or leaves_units_unused):
        return model.names, count
    return model.names.with_numbers(values), len(found)


def weights(model: ModelState, data: Data, class_weight: ClassWeight) -> list[float]:
    """Return the weight of each class: as given by label, or so that all weigh the same in all."""
    if not model.has_labels:
        raise ConfigurationError(
            "class_weight is for a Classifier with one label a row. Give weights by row instead."
        )
    count = model.output_size
    if isinstance(class_weight, str):
        totals = np.zeros(count)
        for labels, rows, given in _pieces([data]):
            found = labels.values(rows, given)
            totals += np.bincount(found.ravel(), spread_over(given, found).ravel(), count)
        even = totals.sum() / max(1, np.count_nonzero(totals))
        return [float(even / total) if total else 1.0 for total in totals]
    known: NDArray[Any] = model.names.labels(count)
    places = {as_text(x) if isinstance(x, bytes) else x: i for i, x in enumerate(known.tolist())}
    table = [1.0] * count
    for label, weight in class_weight or ():
        if label not in places:
            shown = [str(x) for x in list(places)[:100]]
            raise ConfigurationError(f"class_weight: {unknown('label', label, shown)}")
        table[places[label]] = weight
    return table
