"""Inputs with their targets and weights, read a piece at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import DataError
from ..network.losses import Loss
from ..network.objective import Piece
from ..network.state import ModelState
from ..storage.tiles import tiles
from .checked import Inputs, Labels, RowWeights, Targets, Weights
from .sources import Rows, Source


class Examples:
    """Data for ``losses``. Given none, it needs no targets, and passes over any that it gets."""

    def __init__(
        self, model: ModelState, data: Any, role: str, losses: Sequence[Loss], weighted: bool
    ) -> None:
        self._model = model
        x, targets, w = _parts(model, data, f"{role} data".strip(), losses, weighted)
        self.x = Inputs(model, x, role)
        self.rows = self.x.rows
        self.targets = self._targets(targets, role, list(losses)) if losses else []
        self.w: Weights | None = None
        if w:
            within = self.x.output_shapes[(losses or model.losses)[0].output]
            source = self._source(f"{role} weights", w[0])
            self.w = Weights(model, source, within[:-1] if model.is_classifier else within)
        if not self.rows:
            raise DataError(f"the {self.x.source.name} have no rows.")

    @property
    def first(self) -> "Examples":
        """What stands for the data where only its shapes, or a few rows, are needed."""
        return self

    def _targets(self, parts: list[Any], role: str, losses: list[Loss]) -> list[Targets]:
        model, shapes = self._model, [self.x.output_shapes[loss.output] for loss in losses]
        if len(parts) == 1 and len(set(shapes)) > 1:
            raise DataError(
                f"the losses read outputs of shapes {' and '.join(map(str, shapes))}, so they "
                "cannot share their targets. Give targets for each loss, in order."
            )
        targets = []
        for index, (part, shape) in enumerate(zip(parts, shapes, strict=False)):
            name = "labels" if model.is_classifier and not index else "targets"
            source = self._source(f"{role} {name}" + f" of loss {index + 1}" * bool(index), part)
            its_losses = losses if len(parts) == 1 else [losses[index]]
            is_labels = _holds_labels(model, source, shape, losses[index], index)
            targets.append((Labels if is_labels else Targets)(model, source, shape, its_losses))
        return targets

    def _source(self, name: str, part: Any) -> Source:
        source, inputs = Source(name.strip(), part), self.x.source
        if source.shape[0] != self.rows or not self.rows:
            raise DataError(
                f"the {inputs.name} have shape {inputs.shape} and the {source.name} have "
                f"shape {source.shape}. They need the same number of rows, and at least one."
            )
        return source

    def weights(self, rows: Rows) -> RowWeights:
        return self.w.values(rows) if self.w else None

    def total_weight(self, rows: Rows) -> float:
        """What the summed loss of these rows is divided by."""
        count = row_count(rows)
        if self.w is None:
            return float(count)
        spans = tiles((count, *self.w.shape))
        return sum(float(self.w.values(subset(rows, span)).sum()) for span in spans)

    def piece(self, rows: Rows, inputs: Sequence[Tensor] | None = None) -> Piece:
        """``inputs`` stand in for the rows' own, which are then not read."""
        weights = self.weights(rows)
        targets = [part.values(rows, weights) for part in self.targets]
        if inputs is None:
            is_read = self._model.is_autoencoder and targets and weights is None
            inputs = [self.x.on_device(targets[0] if is_read else self.x.values(rows))]
        return Piece(
            inputs,
            [part.on_device(values) for part, values in zip(self.targets, targets, strict=True)],
            None if weights is None else self.x.tensor(weights),
        )


def row_count(rows: Rows) -> int:
    return int(rows.stop - rows.start) if isinstance(rows, slice) else len(rows)


def subset(rows: Rows, span: slice) -> Rows:
    if isinstance(rows, slice):
        return slice(rows.start + span.start, rows.start + span.stop)
    return rows[span]


def _holds_labels(
    model: ModelState, source: Source, shape: tuple[int, ...], loss: Loss, index: int
) -> bool:
    if not index:
        return model.is_classifier
    takes_labels = model.is_classifier or loss.is_one_of("xe", "hinge")
    return takes_labels and source.shape[1:] != shape and shape[-1] > 1


def _parts(
    model: ModelState, data: Any, name: str, losses: Sequence[Loss], weighted: bool
) -> tuple[Any, list[Any], list[Any]]:
    """The inputs, the targets, and a list that holds the weights if there are any."""
    is_own_target = model.is_autoencoder
    may_be_bare = is_own_target or not losses
    is_list = isinstance(data, tuple | list)
    if may_be_bare and not (is_list and _starts_with_inputs(model, data)):
        data, is_list = [data], True
    if is_list and not losses and len(data) == 1:
        return data[0], [], []
    given = len(data) - 1 - weighted + is_own_target if is_list else 0
    if given in (1, len(losses or model.losses)):
        end = len(data) - weighted
        return data[0], list(data[0 if is_own_target else 1 : end]), list(data[end:])
    raise DataError(f"the {name} must be {_wanted(model, weighted, data)}")


def _starts_with_inputs(model: ModelState, data: Sequence[Any]) -> bool:
    """Whether this is a list of parts, and not the inputs themselves as a list of rows."""
    shape = model.network.layers[0].output_shape
    if not 0 < len(data) <= 2 + len(model.losses):
        return False
    axes, first = 0, data[0]
    while isinstance(first, tuple | list) and first:
        axes, first = axes + 1, first[0]
    inner = getattr(first, "shape", None) or ()
    last = inner[-1] if inner else len(np.atleast_1d(first))
    return axes + len(inner) > len(shape) - (shape[-1] == 1 and last != 1)


def _wanted(model: ModelState, weighted: bool, data: Any) -> str:
    is_list, is_autoencoder = isinstance(data, tuple | list), model.is_autoencoder
    parts = ["x", *["y"] * (not is_autoencoder), *["weights"] * weighted]
    wanted = f"({', '.join(parts)})" if len(parts) > 1 else "x or [x]"
    wanted += ", as the model is weighted" * weighted
    wanted += ", or the same with targets for each loss" * (len(model.losses) > 1)
    advice = ""
    if is_list and len(data) == len(parts) + 1 and not weighted:
        advice = " For weights, build the model with weighted=True."
        advice += " For targets other than the inputs, use a Regressor." * is_autoencoder
    given = f"{len(data)} parts" if is_list else f"a {type(data).__name__}"
    return f"{wanted}, not {given}.{advice}"
