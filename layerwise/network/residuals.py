"""Gathers a regressor's errors during an evaluation, to calibrate its intervals."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..core import seeds
from .micro_batch import MicroBatch
from .state import ModelState

# A sample of this size serves any usual coverage, and keeps the model's file small.
_MOST_SCORES, _FEWEST_ROWS = 2**16, 1000


class Residuals:
    """A hook that compares the outputs with the targets of the batches that it is ``watching``."""

    def __init__(self, model: ModelState) -> None:
        self._model, self._loss = model, model.losses[0]
        self._limit = max(_FEWEST_ROWS, _MOST_SCORES // model.output_size)
        self._outputs: dict[str, NDArray[np.float64]] = {}
        self._scores = np.empty((0, model.output_size), np.float32)
        self._keys, self._random = np.empty(0), seeds.generator("calibration")

    def __call__(self, name: str, value: Tensor) -> Tensor:
        if name in (self._loss.output, self._loss.variance):
            self._outputs[name] = value.detach().cpu().numpy().astype(np.float64)
        return value

    def watching(self, batches: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
        """Pass the micro-batches on. Each has been evaluated when the next one is asked for."""
        for batch in batches:
            targets, given = batch.targets[0].cpu().numpy(), batch.weights
            is_counted = np.ones(len(targets), bool) if given is None else given.cpu().numpy() > 0
            yield batch
            del batch, given
            if self._outputs:
                self._add(targets, np.broadcast_to(is_counted.T, targets.shape[::-1]).T)

    def sorted_scores(self) -> NDArray[np.float32]:
        return np.sort(self._scores, axis=0)

    def _add(self, targets: NDArray[np.float64], is_counted: NDArray[np.bool_]) -> None:
        model, loss = self._model, self._loss
        outputs, scale = self._outputs.pop(loss.output), model.scale_of(loss.output)
        if scale and not model.scale_of_targets(loss.output):  # They are in the caller's units.
            outputs, scale = scale.invert(outputs), None
        scores = np.abs(outputs - targets) * (scale.spread if scale else 1)
        if loss.variance:
            scores /= np.sqrt(model.variance_in_units(loss, self._outputs.pop(loss.variance)))
        rows = np.where(is_counted, scores, np.nan).reshape(-1, model.output_size)
        rows = rows[~np.isnan(rows).all(axis=1)].astype(np.float32)
        # The rows with the lowest random keys are an even sample, however the data is cut.
        keys = np.append(self._keys, self._random.random(len(rows)))
        kept = np.argpartition(keys, min(len(keys), self._limit) - 1)[: self._limit]
        self._keys, self._scores = keys[kept], np.concatenate([self._scores, rows])[kept]
