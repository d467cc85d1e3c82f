"""Finds out whether a caller's subclass of a model changes what the model gives."""


def overriding_class(cls: type) -> str | None:
    """Return the name of ``cls`` if it replaces one of our methods, which a file cannot hold.

    A class that only adds methods, or builds its layers in ``__init__``, predicts as its base does.
    """
    ours = [base for base in cls.__mro__ if base.__module__.startswith("layerwise.")]
    names = {name for base in ours for name in vars(base) if not name.startswith("__")}
    is_replaced = any(getattr(cls, name) != getattr(ours[0], name) for name in names - {"load"})
    return cls.__name__ if is_replaced else None
