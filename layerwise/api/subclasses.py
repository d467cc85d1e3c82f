"""Finds out whether a caller's subclass of a model changes what the model gives."""

from inspect import getattr_static


def overriding_class(cls: type) -> str | None:
    """Return the name of ``cls`` if it replaces one of our methods, which a file cannot hold.

    A class that only adds methods, or builds its layers in ``__init__``, predicts as its base does.
    """
    ours = next(base for base in cls.__mro__ if base.__module__.startswith("layerwise."))
    return cls.__name__ if overrides(cls, ours) else None


def overrides(cls: type, base: type) -> bool:
    """Return whether ``cls`` replaces a method or a constant of its ``base``."""
    names = (name for name in dir(base) if not name.startswith("__") and name != "load")
    return any(getattr_static(cls, name) is not getattr_static(base, name) for name in names)
