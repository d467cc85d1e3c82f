"""Quick looks at the data: whether it is badly scaled, and its mean weight."""

import numpy as np

from ..core.errors import warn
from .examples import Examples
from .fields import Inputs
from .loading.order import representative_rows, spread_evenly
from .streams import STREAMED_BATCHES, Data, Stream
from .targets import Targets

_SAMPLED_ROWS = 16


def bad_size(data: Examples, field: Inputs | Targets) -> float | None:
    """Return the size of the largest column in a sample of the field, if that is far from 1."""
    if field is data.x and data.x.network.vocabulary:
        return None
    sums, count = np.zeros(1), 0
    for some in data.pieces(spread_evenly(_SAMPLED_ROWS, data.rows)):
        if isinstance(field, Inputs):
            values = field.values(some)
        else:
            values = field.values(some, data.weights(some))
        sample = values.astype(np.float64)
        sizes = np.abs(sample, out=sample).reshape(-1, sample.shape[-1])
        sums, count = sums + sizes.sum(axis=0), count + len(sizes)
    typical = float(sums.max()) / count
    return typical if typical > 20 or 0 < typical < 1e-3 else None


def warn_if_badly_scaled(data: Examples) -> None:
    """Warn if a sample of the inputs is far from unit size."""
    if typical := bad_size(data, data.x):
        warn(
            f"the inputs are badly scaled: their largest column is around {typical:.3g}, and "
            "training works best near 1. Build the model with standardize=True, or scale them."
        )


def mean_weight(data: Data, train_batches: int | None = None) -> float | None:
    """Return the mean weight of a row; ``None`` without weights, or for data that may not end.

    Of a stream whose epochs have ``train_batches``, it reads no more than an epoch or 100 batches.
    """
    limit = None
    if isinstance(data, Stream):
        if not data.has_passes or (train_batches and not data.length):
            return None
        limit = train_batches and max(train_batches, STREAMED_BATCHES) * data.rows
    if not data.first.has_weights:
        return None
    weight = count = 0.0
    for part, rows, size in representative_rows(data, limit, key=("weights",)):
        weight, count = weight + part.total_weight(rows), count + size
    return weight / count or None
