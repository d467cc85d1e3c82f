"""Data fingerprints, used to check that a resumed run, or another process, has the same data.

They are hashes of the values, so an array and a file with the same values agree.
"""

import contextlib
import hashlib
import math
import zlib
from collections.abc import Iterable, Sequence, Sized
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ..backend import devices
from ..core.errors import DataError
from ..network.modules.runner import GENERATORS, seeded
from ..preprocess.columns import NUMBER
from ..preprocess.moments import broadcast_weights_to
from .examples import Examples
from .fields import Field
from .loading.generators import State
from .sources.readers import Rows, count_of, indices
from .sources.torch_datasets import is_dataset
from .streams import Data, IterableStream, Stream, with_sampler
from .targets import Targets

# The hashes in progress files depend on these numbers, so they must not change.
_STRETCHES, _MAX_STRETCH_ROWS, _STRETCH_VALUES = 256, 64, 2**14
MAX_FILE_VALUES, _MAX_ITEMS = 2**26, 2**18

_NAMING_ROWS = 8  # Model files depend on this one.
_MAX_NUMBER_COLUMNS = 256
_REPEATS = 20  # A stream that gives one batch so many times does not do so by chance.

Hashes = dict[str, str | None]
"""Hashes, named for the rows and the part that they cover. ``None`` means that a row is invalid."""

_taken: WeakKeyDictionary[Examples, Hashes] = WeakKeyDictionary()  # Each call opens its own data.


def fingerprint(data: Data) -> dict[str, Any]:
    """Return what the data is known by: its number of rows or batches, and hashes.

    The batches of a stream may come at random. Unless it can be read in a fixed order, only its
    ``first`` batch is hashed, and the ``state`` of the generators that gave it is kept.
    """
    if isinstance(data, Examples):
        return {"rows": data.rows, "hashes": hashes_of(data), "columns": _raw_columns(data)}
    known: dict[str, Any] = {"rows": None, "hashes": {}}
    if isinstance(data.given, Sized) and data.length:
        known["batches"] = data.length
    if data.is_replayable:
        return known | {"hashes": hashes_of(data.first)}
    if isinstance(data, IterableStream) and (hashes := _hashes_of_pass(data)):
        return known | {"hashes": hashes}
    return known | {"first": hashes_of(data.first), "state": data.state_before_first.to_plain()}


def short_name(data: Data) -> str:
    """Return a name for the data, from its length and the inputs of its first rows.

    Every call takes one, so it reads little. Inputs that are augmented by a generator of their own
    are known only by their length and shape.
    """
    items = _items_of(data.given) if isinstance(data, IterableStream) else ()
    length = data.rows if isinstance(data, Examples) else len(items) or data.length

    def hashed() -> str | None:
        some = data.first
        if items and isinstance(data, IterableStream):
            start = items[:_NAMING_ROWS]
            changes = {"batch_size": data.given.batch_sampler and len(start), "drop_last": False}
            changes |= {"generator": None, "persistent_workers": False}
            some = data.over(with_sampler(data.given, start, **changes)).first
        return _hash(some, some.x, indices(slice(0, min(_NAMING_ROWS, some.rows))))

    if not (items or data.first.may_vary):
        return f"{length} {str(hashed())[:16]}"
    with _fixed_draws():
        once = hashed()
    with _fixed_draws():
        return f"{length} {str(once)[:16] if once == hashed() else data.first.x.shape}"


def row_hashes(data: Examples, rows: Rows) -> list[int]:
    """Hash the inputs and first targets of each row. Return nothing if they vary or are invalid."""
    if data.may_vary or data.x.source.reader.is_slow or not data.targets:
        return []
    found: list[int] = []
    for some in data.pieces(rows):
        try:
            parts = [_values(data, x, some) for x in (data.x, data.targets[0])]
        except DataError:  # Whatever reads them next names the row.
            return []
        flat = [x.reshape(len(x), -1) for x in parts]
        joined = np.concatenate(flat, axis=1, dtype="<f4", casting="unsafe")
        found += map(zlib.crc32, np.ascontiguousarray(joined))
    return found


def difference(saved: dict[str, Any], current: dict[str, Any], data: Data) -> str:
    """Say how the data differs from that of a saved run, or return nothing if it does not.

    It is judged by the hashes that both fingerprints have.
    """
    if (rows := saved["rows"]) != current["rows"]:
        if None in (rows, current["rows"]):
            return "is now given in batches" if rows else "was given in batches"
        return f"had {rows} rows and now has {current['rows']}"
    if (batches := saved.get("batches")) and batches != current.get("batches", batches):
        return f"had {batches} batches and now has {current['batches']}"
    if columns := _differing(saved.get("columns"), current.get("columns", {})):
        return f"holds other values, in the column {', '.join(map(repr, columns[:5]))}"
    parts = _differing(saved.get("hashes"), current["hashes"])
    if isinstance(data, Stream) and "state" in saved and "state" in current:
        parts = _differing_in_first_batch(
            saved.get("first"), State.from_plain(saved["state"]), data
        )
    names = dict.fromkeys(part.partition(" ")[2].removesuffix(" 1") for part in parts)
    return f"holds other values, in its {' and '.join(names)}" if parts else ""


def _differing(saved: Any, current: Hashes) -> list[str]:
    pairs = saved.items() if isinstance(saved, dict) else ()
    return [key for key, value in pairs if value and value != current.get(key, value)]


def _differing_in_first_batch(saved: Any, state: State, data: Stream) -> list[str]:
    """Return the parts of a stream's first batch that differ, where chance cannot be the cause."""
    own = hashes_of(data.first)
    if not (parts := _differing(saved, own)):
        return []

    def with_saved_state() -> Hashes:
        with data.generators.rewound_to(state):
            return hashes_of(data.reopened().first)

    again = with_saved_state()
    if all(with_saved_state() == again for _ in range(_REPEATS)):
        return _differing(saved, again)
    # It has a generator or a position of its own. If that gave the same inputs as in the saved run,
    # then the rest should be the same too.
    has_same_inputs = "some inputs" not in parts and again["some inputs"] != own["some inputs"]
    return parts if has_same_inputs else []


def _raw_columns(data: Examples) -> Hashes:
    """Hash a table's cells as they were given. Two texts may be prepared as the same numbers."""
    table, types = getattr(data.x.source.reader, "table", None), data.x.types
    if not (table and types and hashes_of(data)["some inputs"]):
        return {}
    if len(types) > _MAX_NUMBER_COLUMNS:  # This is slow, and the other hashes cover numbers.
        table = table.take(np.flatnonzero([x.kind != NUMBER for x in types.each]), axis=1)
    return dict(table.digest()) if table.series else {}


def _hashes_of_pass(data: IterableStream) -> Hashes:
    """Hash a list of batches, or a loader's items in their own order. Return nothing for others."""
    given = data.given
    if isinstance(given, list | tuple):
        return _combined(data.batches(()))
    if not (items := _items_of(given)):
        return {}
    batch_size = getattr(given.batch_sampler, "batch_size", None)
    values = math.prod(data.first.x.shape) * (1 if given.batch_sampler else data.rows)
    step = -(-len(items) // max(_STRETCHES, min(_MAX_ITEMS, MAX_FILE_VALUES // values)))

    def hashed(items: Sequence[int]) -> Hashes:
        changes = {"batch_size": batch_size, "drop_last": False}
        changes |= {"generator": None, "persistent_workers": False}
        with _fixed_draws():
            return _combined(data.over(with_sampler(given, items, **changes)).batches(()))

    sample = items[:: -(-len(items) // _STRETCHES)]
    once, twice = hashed(sample), hashed(sample)
    found = hashed(items[::step]) if len(items[::step]) > len(sample) else once
    return {key: value for key, value in found.items() if once[key] == twice[key]}


def _items_of(loader: Any) -> Sequence[int]:
    """Return the items that a plain ``DataLoader`` draws from, in order, or else nothing."""
    if type(loader) is not DataLoader or not is_dataset(loader.dataset):
        return ()
    if loader.batch_sampler is not None and type(loader.batch_sampler) is not BatchSampler:
        return ()
    sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if type(sampler) in (RandomSampler, SequentialSampler):
        return range(len(sampler.data_source))
    if type(sampler) is WeightedRandomSampler:
        return np.flatnonzero(sampler.weights).tolist()
    items = sampler.indices if type(sampler) is SubsetRandomSampler else sampler
    return np.sort(items).tolist() if items is not sampler or type(items) in (list, range) else ()


def _combined(batches: Iterable[Examples]) -> Hashes:
    """Hash all rows of some batches, part by part."""
    found: dict[str, str | None] = {}
    for batch in batches:
        for name, part in _parts(batch).items():
            before, own = (
                found.get(f"all {name}", "start"),
                _hash(batch, part, slice(0, batch.rows)),
            )
            found[f"all {name}"] = (
                before and own and hashlib.sha256((before + own).encode()).hexdigest()
            )
    return found


def _fixed_draws() -> AbstractContextManager[None]:
    """Seed the global generators, so that items which are augmented at random can be compared."""
    return seeded(("fingerprint",), devices.HOST, GENERATORS)


def hashes_of(data: Examples) -> Hashes:
    """Hash stretches of each part, and all of it where that is cheap.

    An array has both, so that it can be compared with a large file of the same values. A part of a
    ``Dataset`` has none if it draws from a generator of its own.
    """
    if data in _taken:
        return _taken[data]

    def hashed(part: Field, rows: Rows) -> str | None:
        with _fixed_draws() if data.may_vary else contextlib.nullcontext():
            return _hash(data, part, rows)

    stretches, hashes = _stretches(data), {}
    for name, part in _parts(data).items():
        found, reader = hashed(part, stretches), part.source.reader
        if data.may_vary and found != hashed(part, stretches):
            continue
        hashes[f"some {name}"] = found
        is_cheap = reader.is_held or math.prod(reader.shape) <= MAX_FILE_VALUES
        if data.may_vary:  # Each part costs the reading of whole items.
            is_cheap = data.rows <= min(_MAX_ITEMS, MAX_FILE_VALUES // math.prod(data.x.shape))
        if is_cheap and count_of(stretches) < data.rows:
            hashes[f"all {name}"] = hashed(part, slice(0, data.rows))
    return _taken.setdefault(data, hashes)


def _parts(data: Examples) -> dict[str, Field]:
    parts: dict[str, Field] = {"inputs": data.x}
    for number, targets in enumerate(data.targets, start=1):
        if targets.source is not data.x.source:
            parts[f"targets {number}"] = targets
    return parts | ({"weights": data.w} if data.w else {})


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
