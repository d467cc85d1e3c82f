"""How an option is declared: as a dataclass field with its default and its check."""

from collections.abc import Iterator
from dataclasses import field, fields
from typing import Any, NamedTuple

from .checks import Check

ANY_RULE = "a rule"
"""Among algos, it stands for those that train the whole net, such as ``rmsprop``."""


class Option(NamedTuple):
    """One keyword of the training calls.

    ``check`` turns what the caller gives into the field's value. ``given_as`` is the type that
    callers give, where that is not the field's own. It has no effect under the algos ``not_for``.
    """

    default: Any
    check: Check
    given_as: str | None = None
    aliases: tuple[str, ...] = ()
    not_for: tuple[str, ...] = ()


def option(default: Any, check: Check, **more: Any) -> Any:
    """Return the dataclass field of an ``Option``. The string below the field is its help, whose
    first sentence must stand alone."""
    return field(
        default_factory=lambda: default, metadata={"option": Option(default, check, **more)}
    )


def options_in(group: type) -> Iterator[tuple[str, Option]]:
    """Yield the name and the declaration of each option of a group."""
    return ((each.name, each.metadata["option"]) for each in fields(group))
