"""Turns dataclasses into JSON values and back, under keys that their fields declare.

The keys are part of the file format, so they never change. The fields can be renamed freely.
"""

import contextlib
import dataclasses
import functools
import json
import types
from collections.abc import Mapping
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

Record = TypeVar("Record")


def saved_as(key: str, default: Any = dataclasses.MISSING, **more: Any) -> Any:
    """Return a dataclass field that is saved under ``key``.

    Give it a default if older files lack the key.
    """
    return dataclasses.field(default=default, metadata={"key": key}, **more)


@functools.cache
def saved_fields(kind: type) -> dict[str, tuple[str, Any]]:
    """Return the name and the type of each field, by its key."""
    hints = get_type_hints(kind)
    return {x.metadata["key"]: (x.name, hints[x.name]) for x in dataclasses.fields(kind)}


def by_key(record: Any) -> dict[str, Any]:
    """Return the values of a dataclass's fields, by their keys."""
    kind: type = type(record)
    return {key: getattr(record, name) for key, (name, _) in saved_fields(kind).items()}


def to_plain(value: Any) -> Any:
    """Return ``value`` with a dict in place of each dataclass in it."""
    if dataclasses.is_dataclass(value):
        return {key: to_plain(item) for key, item in by_key(value).items()}
    return [to_plain(item) for item in value] if isinstance(value, list | tuple) else value


def plain_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return only the values that JSON can hold. Callables, for example, are left out."""
    kept = {}
    for name, value in values.items():
        with contextlib.suppress(TypeError):
            kept[name] = json.loads(json.dumps(value))
    return kept


def from_plain(kind: type[Record], plain: Any) -> Record:
    """Rebuild a dataclass from the result of ``to_plain``.

    Raises ``ValueError``, ``KeyError`` or ``TypeError`` if ``plain`` does not fit the annotations.
    An ``int`` field must not be negative.
    """
    record: Record = _decoded(kind, plain, kind.__name__)
    return record


def _decoded(kind: Any, plain: Any, key: str) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is types.UnionType:  # Always ``X | None``.
        return None if plain is None else _decoded(parts[0], plain, key)
    if origin in (list, tuple) and isinstance(plain, list):
        return origin(_decoded(parts[0], item, key) for item in plain)
    if origin is dict and isinstance(plain, dict):
        return {name: _decoded(parts[1], item, name) for name, item in plain.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(plain, dict):
        known = saved_fields(kind)
        return kind(**{known[k][0]: _decoded(known[k][1], item, k) for k, item in plain.items()})
    is_count = kind in (int, float) and type(plain) is int and 0 <= plain < 2**63
    if kind is Any or is_count or (type(plain) is kind is not int):
        return plain
    raise ValueError(f"{key!r} has a value of the wrong type or range")
