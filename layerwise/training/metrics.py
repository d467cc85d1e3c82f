"""Gathers a validation's targets and predictions, and scores them with the caller's functions."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..core.errors import ConfigurationError
from ..network.context import Hook
from ..network.micro_batch import MicroBatch
from ..network.state import ModelState

_SCORES = "y_score", "y_proba", "y_prob"  # scikit-learn's names for probabilities.


class Metrics:
    """A hook that collects the output which the first loss reads, and then calls ``hook``."""

    def __init__(
        self, model: ModelState, functions: Mapping[str, Callable[..., Any]], hook: Hook
    ) -> None:
        self._model, self._functions, self._hook = model, functions, hook
        self._loss = model.losses[0]
        self._scale = model.scale_of(self._loss.output)
        self._targets: list[NDArray[Any]] = []
        self._outputs: list[NDArray[Any]] = []
        self._is_counted: NDArray[np.bool_] = np.ones(0, bool)

    def watching(self, batches: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
        """Pass the micro-batches on, and keep their targets. It forgets any earlier ones."""
        self._targets, self._outputs = [], []
        for batch in batches:
            if (targets := batch.given_targets) is None:
                targets = batch.targets[0].cpu().numpy()
                scale = self._model.scale_of_targets(self._loss.output)
                targets = scale.invert(targets) if scale else targets
            axes = targets.shape if self._model.has_labels else targets.shape[:-1]
            given = batch.weights
            weights = np.ones(len(targets)) if given is None else given.cpu().numpy()
            if weights.ndim > len(axes):  # A row counts if all of its outputs do.
                weights = weights.min(axis=-1)
            self._is_counted = np.broadcast_to((weights > 0).T, axes[::-1]).T
            self._targets.append(targets[self._is_counted])
            yield batch
            del batch, given

    def __call__(self, name: str, value: Tensor) -> Tensor:
        if name == self._loss.output:
            self._outputs.append(value.detach().cpu().numpy()[self._is_counted])
        return self._hook(name, value)

    def scores(self) -> dict[str, float]:
        """Return each function's result, by its name."""
        model = self._model
        targets, outputs = np.concatenate(self._targets), np.concatenate(self._outputs)
        self._targets, self._outputs = [], []
        predicted = outputs = self._scale.invert(outputs) if self._scale else outputs
        if model.has_labels:
            classes = model.preprocessor.labels(model.output_size)
            targets, predicted = classes[targets], classes[outputs.argmax(-1)]
            outputs = outputs[:, 1] if len(classes) == 2 else outputs
        elif model.is_classifier:
            targets, predicted = (x.astype(np.int64) for x in (targets, self._loss.labels(outputs)))
        found = {}
        for name, function in self._functions.items():
            pair = targets, outputs if _takes_scores(function) else predicted
            result = function(*(np.array(x[:, 0] if x.shape[1:] == (1,) else x) for x in pair))
            if np.ndim(result) or not hasattr(result, "__float__"):
                raise ConfigurationError(
                    f"the metric {name!r} must give one number, not {result!r}."
                )
            found[name] = float(result)
        return found


def _takes_scores(function: Callable[..., Any]) -> bool:
    try:
        return any(name in _SCORES for name in list(inspect.signature(function).parameters)[1:2])
    except ValueError:  # A function written in C may have no signature.
        return False
