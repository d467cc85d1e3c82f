"""Data fingerprints, used to check that a resumed run, or another process, has the same data.

They are hashes of the values, so an array and a file with the same values agree.
"""

import hashlib
import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ..core.errors import DataError
from ..preprocess.moments import broadcast_weights_to
from .examples import Examples
from .fields import Field
from .sources.readers import Rows, count_of, indices
from .streams import Data
from .targets import Targets

# The hashes in progress files depend on these numbers, so they must not change.
_STRETCHES, _MAX_STRETCH_ROWS, _STRETCH_VALUES = 256, 64, 2**14
MAX_FILE_VALUES = 2**26

Hashes = dict[str, str | None]
"""Hashes, named for the rows and the part that they cover. ``None`` means that a row is invalid."""

_taken: WeakKeyDictionary[Examples, Hashes] = WeakKeyDictionary()  # Each call opens its own data.


def fingerprint(data: Data) -> dict[str, Any]:
    """Return the number of rows and their hashes.

    A stream has hashes only if it can give its first batch again, and a ``Dataset`` only if it does
    not augment its items at random.
    """
    if not isinstance(data, Examples):
        return {"rows": None, "hashes": hashes_of(data.first) if data.is_replayable else {}}
    return {"rows": data.rows, "hashes": hashes_of(data)}


def hashes_of(data: Examples) -> Hashes:
    """Hash stretches of each part, and all of it where that is cheap.

    An array has both, so that it can be compared with a large file of the same values.
    """
    if data in _taken:
        return _taken[data]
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
            if found != _hash(data, part, stretches):
                return _taken.setdefault(data, {})
        elif is_cheap and count_of(stretches) < data.rows:
            hashes[f"all {name}"] = _hash(data, part, slice(0, data.rows))
    return _taken.setdefault(data, hashes)


def _stretches(data: Examples) -> Rows:
    """Return runs of rows from the first to the last. A file reads a run as fast as one row."""
    shapes = data.x.shape, data.x.output_shapes[data.x.network.layers[-1].out]
    length = min(max(1, _STRETCH_VALUES // max(map(math.prod, shapes))), _MAX_STRETCH_ROWS)
    if data.rows <= _STRETCHES * length:
        return slice(0, data.rows)
    starts = indices(slice(0, _STRETCHES)) * (data.rows - length) // (_STRETCHES - 1)
    return (starts[:, None] + np.arange(length)).ravel()


def _hash(data: Examples, part: Field, rows: Rows) -> str | None:
    """Return the SHA-256 of these rows, in the precision that can make a difference to training."""
    checksum, dtype = hashlib.sha256(), "<f8" if data.is_exact else "<f4"
    for some in data.pieces(rows):
        try:
            values = _values(data, part, some).astype(dtype, order="C")
        except DataError as error:
            if error.__cause__:  # The file cannot be read, which is worse than a bad value.
                raise
            return None  # Training will name the row, and can then resume on the mended data.
        values += 0  # This turns -0.0 into 0.0, since a sparse matrix has no -0.0.
        checksum.update(values.data)
    return checksum.hexdigest()


def _values(data: Examples, part: Any, rows: Rows) -> NDArray[Any]:
    """Return the checked values of a part. Targets of weight 0 are never used, and count as 0."""
    if not isinstance(part, Targets):
        return np.asarray(part.values(rows))
    values = part.values(rows, weights := data.weights(rows))
    return (
        values
        if weights is None
        else np.where(broadcast_weights_to(weights, values) > 0, values, 0)
    )
