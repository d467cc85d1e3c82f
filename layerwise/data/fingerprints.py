"""Hashes by which data is known again. They are of its values, whatever form it is kept in."""

import contextlib
import hashlib
import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ..core.errors import DataError
from .examples import Examples
from .fields import Field, spread_over
from .loading.order import spread_evenly
from .sources.readers import Rows, count_of, indices
from .statistics import SAMPLED_ROWS
from .streams import Data
from .targets import Targets

# Progress files hold hashes that were taken by these numbers, so they are file format.
_STRETCHES, _MAX_STRETCH_ROWS, _STRETCH_VALUES = 256, 64, 2**14
MAX_FILE_VALUES = 2**26

Hashes = dict[str, str | None]
"""Hashes by what they cover. ``None`` stands for rows of which some cannot be used."""

_taken: WeakKeyDictionary[Examples, Hashes] = WeakKeyDictionary()  # Each call opens its own data.


def fingerprint(data: Data) -> dict[str, Any]:
    """Return the number of rows, the hash of a ``sample`` of 16, and the ``hashes`` of many more.

    Most streams have no hash, and nor has a dataset that augments its items at random.
    """
    if not isinstance(data, Examples):
        return {"rows": None, "sample": hashed_sample(data.first) if data.is_replayable else None}
    sample = hashed_sample(data)
    if data.may_vary and sample != hashed_sample(data):
        return {"rows": data.rows, "sample": None}
    if data not in _taken:
        _taken[data] = _hashes(data)
    return {"rows": data.rows, "sample": sample, "hashes": _taken[data]}


def hashed_sample(data: Examples) -> str:
    """Return the SHA-256 of a few rows from all over the data, taken as float32."""
    rows, checksum = spread_evenly(SAMPLED_ROWS, data.rows), hashlib.sha256()
    for part in data.x, *data.targets, *([data.w] if data.w else []):
        for some in data.pieces(rows):
            with np.errstate(over="ignore"):
                checksum.update(_reading(data, part, is_sample=True)(some).astype("<f4").tobytes())
    return checksum.hexdigest()


def _hashes(data: Examples) -> Hashes:
    """Hash stretches of each part, and all of it where that is cheap.

    An array has both, so that it can be compared with a large file of the same values.
    """
    parts: dict[str, Field] = {"inputs": data.x}
    for number, targets in enumerate(data.targets, start=1):
        if targets.source is not data.x.source:
            parts[f"targets {number}"] = targets
    parts |= {"weights": data.w} if data.w else {}
    stretches, hashes = _stretches(data), {}
    for name, part in parts.items():
        hashes[f"some {name}"] = found = _hash(data, part, stretches)
        reader = part.source.reader
        is_cheap = reader.is_held or math.prod(reader.shape) <= MAX_FILE_VALUES
        if data.may_vary:
            if found != _hash(data, part, stretches):  # It augments only now and then.
                return {}
        elif is_cheap and count_of(stretches) < data.rows:
            hashes[f"all {name}"] = _hash(data, part, slice(0, data.rows))
    return hashes


def _stretches(data: Examples) -> Rows:
    """Return runs of rows from the first to the last. A file reads a run as fast as one row."""
    shapes = data.x.shape, data.x.output_shapes[data.x.network.layers[-1].out]
    length = min(max(1, _STRETCH_VALUES // max(map(math.prod, shapes))), _MAX_STRETCH_ROWS)
    if data.rows <= _STRETCHES * length:
        return slice(0, data.rows)
    starts = indices(slice(0, _STRETCHES)) * (data.rows - length) // (_STRETCHES - 1)
    return (starts[:, None] + np.arange(length)).ravel()


def _hash(data: Examples, part: Field, rows: Rows) -> str | None:
    """Return the SHA-256 of these rows, in the precision at which a change could tell."""
    checksum, read = hashlib.sha256(), _reading(data, part)
    dtype = "<f8" if data.is_exact else "<f4"
    for some in data.pieces(rows):
        try:
            values = read(some).astype(dtype, order="C")
        except DataError as error:
            if error.__cause__:  # The file is at fault, and not a value.
                raise
            return None  # Training says so if it gets there, and then resumes on mended data.
        values += 0  # A sparse matrix has no -0.0.
        checksum.update(values.data)
    return checksum.hexdigest()


def _reading(data: Examples, part: Any, is_sample: bool = False) -> Callable[[Rows], NDArray[Any]]:
    """Return the function that reads checked values of a part, with 0 for targets of weight 0.

    The sample has such targets as they are, if they are valid: its hash is file format.
    """

    def read_targets(rows: Rows) -> NDArray[Any]:
        weights = data.weights(rows)
        if is_sample:
            with contextlib.suppress(DataError):
                return np.asarray(part.unmasked_values(rows, weights))
        values: NDArray[Any] = part.values(rows, weights)
        return values if weights is None else np.where(spread_over(weights, values) > 0, values, 0)

    return read_targets if isinstance(part, Targets) else part.values
