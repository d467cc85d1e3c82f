"""Learns a model's classes from its labels, and works out their weights."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.errors import ConfigurationError, DataError, unknown
from ...network.state import OUTPUT, ModelState
from ...preprocess.classes import LABEL_DTYPES, Classes, as_text, usual_spellings
from ...preprocess.moments import RowWeights, broadcast_weights_to
from ..loading.order import representative_rows
from ..sources.readers import Rows
from ..streams import Data
from ..targets import Labels

ClassWeight = str | Sequence[tuple[Any, float]] | None

MAX_CLASSES = 2**17  # The limit holds only for classes that are learned from labels.
_LABEL_BYTES = 2**11  # For a row of text, as Python objects.


def _pieces(datasets: Sequence[Data]) -> Iterator[tuple[Labels, Rows, RowWeights]]:
    for data in datasets:
        for part, rows, _ in representative_rows(data, key=("classes",)):
            labels = part.targets[0]
            assert isinstance(labels, Labels)
            for some in part.pieces(rows, _LABEL_BYTES):
                yield labels, some, part.weights(some)


def learn(
    model: ModelState, datasets: Sequence[Data], borrowed: Classes | None
) -> tuple[Classes | None, int]:
    """Return the classes that the labels call for, and their number.

    There are no ``Classes`` if the labels are class indices already, and the number is 0 if the
    labels were not read. ``borrowed`` classes are kept if they include all the labels.
    """
    firsts = {data: data.first.targets[0] for data in datasets}
    labelled = {data: labels for data, labels in firsts.items() if isinstance(labels, Labels)}
    if texts := [data for data, labels in labelled.items() if labels.is_text]:
        classes, count = _of_texts(model, texts)
    elif _learns_numbers(model, list(labelled.values()), borrowed):
        classes, count = _of_numbers(model, list(labelled))
    else:
        return None, 0
    own = set(classes.names if classes else map(str, range(count)))
    if borrowed and own <= set(borrowed.names):
        classes, count = borrowed, len(borrowed.names)
    if count == 1 and (OUTPUT in model.open_widths or model.prepare):
        raise DataError(f"the labels have only one class, {min(own)[:40]!r}; it takes two or more.")
    if classes and OUTPUT not in model.open_widths and count != model.output_size:
        shown = ", ".join(repr(name[:40]) for name in classes.names[:12])
        raise DataError(
            f"the labels have {count} classes ({shown}{', ...' if count > 12 else ''}), but the "
            f"output layer has {model.output_size} units. Give it one for each class, or the size "
            "'auto'."
        )
    return classes, count


def _learns_numbers(model: ModelState, labels: list[Labels], borrowed: Classes | None) -> bool:
    if not labels or any(each.shape[-1] != 1 for each in labels) or model.has_trained_output:
        return False
    return model.prepare or OUTPUT in model.open_widths or bool(borrowed and borrowed.are_numbers)


def _require_few(count: int) -> None:
    if count > MAX_CLASSES:
        raise DataError(
            f"the labels have more than {MAX_CLASSES:,} classes, which is the limit. For "
            "quantities, use a Regressor."
        )


def _of_texts(model: ModelState, datasets: Sequence[Data]) -> tuple[Classes | None, int]:
    found = Counter[str | bytes]()
    for labels, rows, weights in _pieces(datasets):
        found.update(labels.texts(rows, weights) if labels.is_text else ())
        _require_few(len(found) if OUTPUT in model.open_widths else 0)
    if not found:
        return None, 0
    if model.has_trained_output:
        raise DataError("the labels are text, but this model was trained on numbers. Give numbers.")
    classes = Classes.of_texts(found)
    # If the caller has given each spelling a unit of its own, they are meant as different classes.
    if OUTPUT in model.open_widths or len(classes.names) != model.output_size:
        spellings = usual_spellings({as_text(label): count for label, count in found.items()})
        classes = replace(classes, names=tuple(sorted(set(spellings.values()))))
    return classes, len(classes.names)


def _of_numbers(model: ModelState, datasets: Sequence[Data]) -> tuple[Classes | None, int]:
    """Return the classes and their number. Labels that count from 0 need no ``Classes``."""
    found: set[Any] = set()
    for labels, rows, weights in _pieces(datasets):
        found.update(labels.numbers(rows, weights).tolist())
        _require_few(len(found))
    values, kept_as = np.array(sorted(found)), datasets[0].first.targets[0].source.reader
    is_open, is_whole = OUTPUT in model.open_widths, not (values % 1).any()
    count = int(values.max(initial=-1)) + 1
    are_indices = is_whole and values.min(initial=0) >= 0 and count <= MAX_CLASSES
    if is_open and not model.prepare:
        if not are_indices:
            raise DataError(
                f"the labels go from {values[0]} to {values[-1]}, and must be whole numbers from "
                f"0 and below {MAX_CLASSES:,}. With prepare=True, labels may be any values."
            )
        return (
            (None, count) if len(found) != 1 else (Classes.of_numbers(values.astype(np.int64)), 1)
        )
    kind = kept_as.column_dtypes()[0][0].lower().replace("o", "i") if is_whole else "f"
    values = values.astype(LABEL_DTYPES.get(kind, "float64"))
    leaves_units_unused = not is_open and 1 < len(found) < model.output_size >= count
    if are_indices and kind != "b" and (count == len(found) or leaves_units_unused):
        return None, count
    return Classes.of_numbers(values) if found else None, len(found)


def weights(model: ModelState, data: Data, class_weight: ClassWeight) -> list[float]:
    """Return the weight of each class. With "balanced", all classes get the same total weight."""
    if not model.has_labels:
        raise ConfigurationError(
            "class_weight is for a Classifier with one label a row. Give weights by row instead."
        )
    count = model.output_size
    if isinstance(class_weight, str):
        totals = np.zeros(count)
        for labels, rows, given in _pieces([data]):
            found = labels.values(rows, given)
            totals += np.bincount(found.ravel(), broadcast_weights_to(given, found).ravel(), count)
        even = totals.sum() / max(1, np.count_nonzero(totals))
        return [float(even / total) if total else 1.0 for total in totals]
    known: NDArray[Any] = model.preprocessor.labels(count)
    places = {as_text(x) if isinstance(x, bytes) else x: i for i, x in enumerate(known.tolist())}
    # As in scikit-learn, it may name a class that the data lacks, if it names all that are there.
    by_label = dict(class_weight or ())
    if (strays := [x for x in by_label if x not in places]) and places.keys() - by_label.keys():
        shown = [str(x) for x in list(places)[:100]]
        raise ConfigurationError(f"class_weight: {unknown('label', strays[0], shown)}")
    return [by_label.get(label, 1.0) for label in places]
