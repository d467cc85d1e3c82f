"""What an algorithm declares about the options. The parser and the help text read it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from .declaration import names_in
from .groups import OPTIONS, StageOptions, Staging

Group = TypeVar("Group", bound=Any)

_OPT_IN = names_in(Staging) - {"subalgo"}


class AlgoOptions:
    """An algorithm's names, and how it treats the options.

    This is the part of ``algorithms.base.Algorithm`` that needs no model. The values here are those
    of training the whole net.
    """

    name = ""
    """The value of ``algo`` that selects it. Histories and progress files store this name."""
    other_names: tuple[str, ...] = ()
    makes_updates = True
    """Whether it trains by gradient updates. If not, no options are chosen for it."""
    staging_options: tuple[str, ...] = ()
    """The options of the group ``Staging`` that it reads. The rest of them draw a warning."""
    unused_options: frozenset[str] = frozenset()
    """The options of the other groups that have no effect on it. Giving one draws a warning."""
    exclusive_options: Mapping[str, str] = {}
    """The options that are an error under any other algorithm, each with a noun for the message."""
    defaults: Mapping[str, Any] = {}
    """Its own defaults. If it has any, the policy chooses no batch size or rate for it."""
    rule_defaults: Mapping[str, Any] = {}
    """Further defaults, which apply only with the ``subalgo`` in ``defaults``."""
    fixed: Mapping[str, Any] = {}
    """Values that the caller cannot change."""

    def reads(self, name: str) -> bool:
        """Return whether this option has an effect under the algorithm."""
        return name in self.staging_options if name in _OPT_IN else name not in self.unused_options

    def without_unused(self, group: Group) -> Group:
        """Return the group with every option that has no effect set back to its default."""
        unused = (name for name in names_in(type(group)) if not self.reads(name))
        return replace(group, **{name: OPTIONS[name].default for name in unused})

    def problems(self, options: StageOptions) -> Iterator[str]:
        """Yield an error message for each option whose value the algorithm cannot accept."""
        yield from ()


Algorithms = Mapping[str, AlgoOptions]
