"""Carries a caller's losses and attributes through a pickle, where that can be done.

Each loss is a pickle of its own, so that one which cannot be written, such as a lambda, or cannot
be found again, does not take the model with it. The model then asks for it when it is needed.
"""

import contextlib
import io
import pickle
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from ..system import concurrency

_NOWHERE = SimpleNamespace(write=lambda data: None)


def dumped(function: object, shared: Sequence[object]) -> bytes | None:
    """Return a pickle that names the ``shared`` objects by their positions, or else ``None``."""
    positions, file = {id(each): number for number, each in enumerate(shared)}, io.BytesIO()
    is_written = _dump(function, file, lambda value: positions.get(id(value)))
    return file.getvalue() if is_written else None


def can_dump(value: object, trusted: type) -> bool:
    """Return whether the pickler that is at work can write ``value``, short of ``trusted`` ones."""
    return _dump(value, _NOWHERE, lambda part: 0 if isinstance(part, trusted) else None)


def refers_to(value: object, kind: type, shared: Sequence[object]) -> bool:
    """Return whether a pickle of ``value`` would hold an object of this kind that is not shared."""
    known, found = set(map(id, shared)), []

    def name_of(part: object) -> int | None:
        if isinstance(part, kind) and id(part) not in known:
            found.append(part)
        return 0 if isinstance(part, kind) or id(part) in known else None

    return _dump(value, _NOWHERE, name_of) and bool(found)


def _dump(value: object, file: Any, name_of: Callable[[object], int | None]) -> bool:
    # joblib sends models to its workers with cloudpickle, which can write any function.
    modules = (sys.modules.get(name) for name in concurrency.calling_modules())
    base: Any = next(
        (vars(x)["CloudPickler"] for x in modules if x and "CloudPickler" in vars(x)),
        pickle.Pickler,
    )

    class Pickler(base):  # type: ignore[misc]
        def persistent_id(self, value: object) -> int | None:
            return name_of(value)

    with contextlib.suppress(Exception):
        Pickler(file).dump(value)
        return True
    return False


def loaded(data: bytes | None, shared: Sequence[object]) -> Any:
    """Return the function that ``dumped`` wrote, or ``None`` if this program lacks it."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> object:
            return shared[position]

    with contextlib.suppress(AttributeError, ImportError):
        return Unpickler(io.BytesIO(data)).load() if data else None
    return None
