"""How an option is declared: as a dataclass field with its default, its check and its help."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from .checks import Check

ANY_RULE = "a rule"
"""Among algos, it stands for those that train the whole net, such as ``rmsprop``."""


@dataclass(frozen=True)
class Option:
    """One keyword of the training calls.

    ``check`` turns what the caller gives into the field's value. ``given_as`` is the type that
    callers give, where that is not the field's own. It has no effect under the algos ``not_for``.
    """

    default: Any
    check: Check
    help: str
    given_as: str | None = None
    aliases: tuple[str, ...] = ()
    not_for: tuple[str, ...] = ()


def option(default: Any, check: Check, help: str, **more: Any) -> Any:
    """A dataclass field for an ``Option``. The first sentence of ``help`` must stand alone."""
    declared = Option(default, check, help, **more)
    return field(default_factory=lambda: default, metadata={"option": declared})


def options_in(group: type) -> Iterator[tuple[str, Option]]:
    """The options of a group, by name."""
    return ((each.name, each.metadata["option"]) for each in fields(group))
