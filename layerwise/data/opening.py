"""Turns whatever the caller gave as data into a source of data."""

from collections.abc import Iterable, Mapping
from typing import Any

from .examples import Examples
from .parts import DataSpec, Parts, split_parts, starts_with_inputs
from .sources.readers import refuse_closed
from .sources.torch_datasets import is_dataset
from .streams import CallableStream, Data, IterableStream, Stream


def open_source(spec: DataSpec, data: Any) -> Parts | Stream:
    """Return the caller's data as parts whose rows can be read in any order, or as a stream.

    Its shapes and values are not checked yet, so a new model can still be fitted to it.
    """
    refuse_closed(spec.name, data)
    if not is_dataset(data):
        if _is_batches(spec, data):
            return IterableStream(spec, data)
        if callable(data):
            return CallableStream(spec, data)
    return split_parts(spec, data)


def checked(spec: DataSpec, source: Parts | Stream) -> Data:
    """Return the source as data that fits the model. Raise if its shapes do not."""
    data = Examples(spec, source) if isinstance(source, Parts) else source
    _ = data.first  # A stream checks its first batch here.
    return data


def open_data(spec: DataSpec, data: Any) -> Data:
    """Open and check data for a model whose columns and widths are already known."""
    return checked(spec, open_source(spec, data))


def _is_batches(spec: DataSpec, data: Any) -> bool:
    """Return whether ``data`` is an iterable of batches, and not one part or a list of parts."""
    if isinstance(data, tuple | list):  # As in [(x1, y1), (x2, y2)], and not [x, y].
        first = data[0] if data else None
        if not (isinstance(first, tuple | list) and first and hasattr(first[0], "shape")):
            return False
        shapes = {getattr(part, "shape", None) for part in first}
        could_be_rows = isinstance(first, list) and len(shapes) == 1
        could_be_parts = could_be_rows and len(data) == 2 + spec.weighted and len(first) > 1
        return not could_be_parts and starts_with_inputs(spec.model, first)
    is_one_part = hasattr(data, "shape") or isinstance(data, str | bytes | range | Mapping)
    return isinstance(data, Iterable) and not is_one_part
