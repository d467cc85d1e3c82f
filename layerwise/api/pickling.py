"""What a pickled model holds beside its file: its class, its attributes and its callable losses."""

import inspect
from typing import Any, NoReturn

from ..checkpoint import functions
from ..core.errors import CheckpointError, warn
from ..network.losses import Loss
from .subclasses import overrides
from .trainable import Trainable


def picklable_parts(model: Trainable) -> tuple[type, Any]:
    """Return the model's class and attributes, as far as they can be pickled.

    A class that cannot be pickled is replaced by its nearest base that can, and such attributes
    are left out. That gives a warning, or an error if the base would silently stand in for them.
    """
    classes = (base for base in type(model).__mro__ if issubclass(base, Trainable))
    cls = next(base for base in classes if functions.can_dump(base, Trainable))
    lost = [] if cls is type(model) else [f"the class {type(model).__name__}"]
    if overrides(type(model), cls):
        _refuse(lost[0])
    own = model.__getstate__() if hasattr(model, "__getstate__") else vars(model)

    def picklable(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        given = {name: value for name, value in part.items() if name != "_state"}
        kept = {name: x for name, x in given.items() if functions.can_dump(x, Trainable)}
        for name in (name for name in given if name not in kept):
            lost.append(f"the attribute {name}")
            if hasattr(cls, name) and not inspect.ismemberdescriptor(getattr(cls, name)):
                _refuse(lost[-1])
        return kept

    # The state of a class with __slots__ is a pair of dicts.
    own = tuple(map(picklable, own)) if type(own) is tuple else picklable(own)
    if lost:
        warn(f"the model is pickled without {' and '.join(lost)}, which pickle cannot write.")
    return cls, own


def _refuse(part: str) -> NoReturn:
    raise CheckpointError(
        f"pickle cannot write {part}, and without it the model could predict something else. "
        "Define it at the top level of a module, or call save."
    )


def carried(function: object, model: Trainable) -> object:
    """Return a callable loss as a pickle of its own, or as it is if it refers to other models."""
    shared = _shared_with_losses(model)
    if function is None or functions.refers_to(function, Trainable, shared):
        return function
    return functions.dumped(function, shared)


def _shared_with_losses(model: Trainable) -> list[object]:
    """Return the objects that a callable loss must still share with the model after unpickling."""
    modules = model._state.network.modules.values()
    return [model, *(x for module in modules for x in (*module.modules(), *module.parameters()))]


def restore(model: Trainable, parts: tuple[Any, list[Any]]) -> None:
    """Give an unpickled model its attributes and its callable losses."""
    (own, losses), state = parts, model._state
    if own is not None and hasattr(model, "__setstate__"):
        model.__setstate__(own)
    elif own:
        attributes, slots = own if type(own) is tuple else (own, {})
        vars(model).update(attributes or {})
        for name, value in slots.items():
            setattr(model, name, value)
    model._state = state
    shared = _shared_with_losses(model)
    found = (functions.loaded(x, shared) if isinstance(x, bytes) else x for x in losses)
    state.losses = tuple(
        loss if function is None else Loss.parse(function, loss.options, state.network)
        for loss, function in zip(state.losses, found, strict=True)
    )
