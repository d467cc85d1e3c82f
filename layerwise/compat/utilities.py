"""What old scripts take from ``theanets.util``."""

from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..options import checks


def log(message: str, *args: Any, **keywords: Any) -> None:
    """Print the time, and the message with the arguments in its ``{}``."""
    text = message.format(*args, **keywords) if args or keywords else message
    print(datetime.now().isoformat(" ", "milliseconds"), text, flush=True)


def _generator(rng: Any) -> Any:
    is_given = isinstance(rng, np.random.RandomState | np.random.Generator)
    return rng if is_given else np.random.default_rng(rng)


def random_vector(size: int, mean: float = 0, std: float = 1, rng: Any = None) -> NDArray[Any]:
    """Return normally distributed float32 values."""
    return np.asarray(_generator(rng).normal(mean, std, size), np.float32)


def random_matrix(
    rows: int,
    cols: int,
    mean: float = 0,
    std: float = 1,
    sparsity: float = 0,
    radius: float = 0,
    diagonal: float = 0,
    rng: Any = None,
) -> NDArray[Any]:
    """Return normally distributed float32 values, with a share ``sparsity`` of them 0.

    Given ``radius``, that is the largest singular value. Given ``diagonal``, the matrix holds only
    that value on its diagonal.
    """
    if diagonal:
        return np.asarray(diagonal * np.eye(rows, cols), np.float32)
    random, share = _generator(rng), checks.checked("sparsity", sparsity, checks.fraction)
    values = random.normal(mean, std, (rows, cols)) * (random.random((rows, cols)) >= share)
    return np.asarray(values * (radius / np.linalg.norm(values, 2) if radius else 1), np.float32)
