"""Continues a sequence of labels by sampling each next one from a classifier's output."""

import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import ConfigurationError, DataError
from ..data.fields import Inputs
from ..network.layers.arranging import Align
from ..network.layers.convolution import Convolution
from ..network.state import ModelState
from .carrier import obstacle_to_carrying
from .predictor import Predictor
from .stream import Stream


def checked_labels(model: ModelState, labels: Any) -> NDArray[np.int64]:
    """Return the labels to start from. Raise if the model cannot read them, or its own output."""
    network = model.network
    first, last = network.layers[0], network.layers[-1]
    if (network.vocabulary or first.size) < last.size or (network.vocabulary and first.size > 1):
        raise ConfigurationError(
            f"predict_sequence feeds labels back, so the input must take all {last.size} of them: "
            "as one-hot rows of that width, or as ids, with an input of 1 and an embedding."
        )
    if (None, first.size) not in network.input_patterns:
        raise ConfigurationError("predict_sequence needs a model of sequences of any length.")
    items = np.atleast_1d(np.asarray(labels, object))
    given = np.array([x if isinstance(x, numbers.Real) else -1 for x in items])
    is_whole = given.dtype.kind in "iuf" and np.isin(given, np.arange(last.size)).all()
    if given.ndim != 1 or not given.size or not is_whole:
        raise DataError(
            f"labels must be a list of one or more whole numbers from 0 to {last.size - 1}."
        )
    return given.astype(np.int64)


def continuations(
    model: ModelState, labels: NDArray[np.int64], steps: int, streams: int, random: Any
) -> Iterator[NDArray[np.int64]]:
    """Yield the next label of each stream, ``steps`` times.

    A causal net streams. Others read each sequence again from its start.
    """
    network = model.network
    is_causal = not (obstacle_to_carrying(network) or model.preprocessor.window) and all(
        x.spec.border_mode == "causal" and x.stride == (1,)
        if isinstance(x, Convolution)
        else not isinstance(x, Align)
        for x in network.layers
    )
    unread = [np.array(labels) for _ in range(streams)]
    states = [Stream(model, gives_labels=False) if is_causal else None for _ in range(streams)]
    for _ in range(steps):
        new = np.array([_sample(model, *each, random) for each in zip(unread, states, strict=True)])
        unread = [np.append(old[:0] if is_causal else old, new[i]) for i, old in enumerate(unread)]
        yield new


def _sample(
    model: ModelState, labels: NDArray[np.int64], stream: Stream | None, random: Any
) -> int:
    """Feed ``labels`` to the model, and sample the next one from its last output."""
    network, x = model.network, labels[:, None]
    x = x if network.vocabulary else x == np.arange(network.layers[0].size)
    outputs = (
        stream(x) if stream else Predictor(model, Inputs(model, x[None])).output(network.outputs[0])
    )
    probabilities = outputs.reshape(-1, network.layers[-1].size)[-1]
    if not (probabilities.min() >= 0 and probabilities.sum() > 0):
        raise ConfigurationError("predict_sequence needs probabilities: end the net in a softmax.")
    total = np.cumsum(probabilities, dtype=np.float64)
    return int(np.searchsorted(total, random.random() * total[-1], side="right"))
