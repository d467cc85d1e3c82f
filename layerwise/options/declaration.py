"""How an option is declared: as a dataclass field with its default and its check."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from .checks import Check


class Option(NamedTuple):
    """One keyword of the training calls.

    ``check`` turns what the caller gives into the field's value. ``given_as`` is the type that
    callers give, where that is not the field's own. If it ``is_chosen``, ``pretrain`` and
    ``finetune`` may choose another value than ``default``.
    """

    default: Any
    check: Check
    given_as: str | None = None
    aliases: tuple[str, ...] = ()
    is_chosen: bool = False


def option(default: Any, check: Check, **more: Any) -> Any:
    """Return the dataclass field of an ``Option``. The string below the field is its help, whose
    first sentence must stand alone."""
    declared = Option(default, check, **more)
    return field(default_factory=lambda: default, metadata={"option": declared})


def options_in(group: type) -> Iterator[tuple[str, Option]]:
    """Yield the name and the declaration of each option of a group."""
    return ((each.name, each.metadata["option"]) for each in fields(group) if each.metadata)


def names_in(*groups: type) -> frozenset[str]:
    """Return the names of all options in these groups."""
    return frozenset(name for group in groups for name, _ in options_in(group))


@dataclass(frozen=True, eq=False, kw_only=True)
class RuleOptions:
    """The options of an update rule.

    ``options`` lists the rule-specific options that it reads; giving another rule's option draws a
    warning. It may have ``defaults`` of its own, and ``fixed`` values that the caller cannot
    change. A rule that ``needs_factors`` works on a gradient's two factors, so it cannot be
    combined with options that change the gradient element by element.
    """

    options: tuple[str, ...] = ("learning_rate",)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    needs_factors: bool = False

    @property
    def decays_weights(self) -> bool:
        """Whether ``weight_decay`` is decoupled, as it is for a rule that has a default for it."""
        return "weight_decay" in self.defaults
