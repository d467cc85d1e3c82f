"""Pickles the user's losses and attributes along with a model, where that is possible.

Each loss gets a pickle of its own. So the model still loads if a loss cannot be written, as with a
lambda, or cannot be imported later. The model then asks for the loss when it needs it.
"""

import contextlib
import inspect
import io
import pickle
import traceback
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

_NOWHERE = SimpleNamespace(write=lambda data: None)


def dumped(function: object, shared: Sequence[object]) -> bytes | None:
    """Return a pickle that refers to the ``shared`` objects by index, or ``None`` on failure."""
    positions, file = {id(each): number for number, each in enumerate(shared)}, io.BytesIO()
    is_written = _dump(function, file, lambda value: positions.get(id(value)))
    return file.getvalue() if is_written else None


def can_dump(value: object, trusted: type) -> bool:
    """Return whether the active pickler can write ``value``. It skips instances of ``trusted``."""
    return _dump(value, _NOWHERE, lambda part: 0 if isinstance(part, trusted) else None)


def refers_to(value: object, kind: type, shared: Sequence[object]) -> bool:
    """Return whether a pickle of ``value`` would hold an object of this kind that is not shared."""
    known, found = set(map(id, shared)), []

    def name_of(part: object) -> int | None:
        if isinstance(part, kind) and id(part) not in known:
            found.append(part)
        return 0 if isinstance(part, kind) or id(part) in known else None

    return _dump(value, _NOWHERE, name_of) and bool(found)


def _active_pickler() -> Any:
    """Return cloudpickle's pickler class if that is what pickles the model, or else pickle's.

    joblib uses cloudpickle, which can also write lambdas and local classes. ``__reduce__`` is not
    told which pickler calls it, so only the call stack shows that.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if "CloudPickler" in frame.f_globals:
            return frame.f_globals["CloudPickler"]
    return pickle.Pickler


def _dump(value: object, file: Any, name_of: Callable[[object], int | None]) -> bool:
    class Pickler(_active_pickler()):  # type: ignore[misc]
        def persistent_id(self, value: object) -> int | None:
            return name_of(value)

    with contextlib.suppress(Exception):
        Pickler(file).dump(value)
        return True
    return False


def loaded(data: bytes | None, shared: Sequence[object]) -> Any:
    """Return the function that ``dumped`` wrote, or ``None`` if it cannot be imported."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> object:
            return shared[position]

    with contextlib.suppress(AttributeError, ImportError):
        return Unpickler(io.BytesIO(data)).load() if data else None
    return None
