"""The options' help as reStructuredText, for the docstrings of the public calls and the manual."""

import inspect
import textwrap
from collections.abc import Callable, Collection
from typing import TypeVar

from .declaration import ANY_RULE, options_in
from .groups import GROUPS, OPTIONS
from .parsing import Rules, Values, rules_reading

Documented = TypeVar("Documented")
HEADING = "These are the options, as keywords."


def applicability(name: str, rules: Rules) -> str:
    """A sentence on the rules or algos with which the option has an effect, unless that is all."""
    if readers := rules_reading(name, rules):
        others = [rule for rule in rules if rule not in readers]
        is_rare = len(readers) <= len(others)
        return f"{'Only' if is_rare else 'Not'} for {', '.join(readers if is_rare else others)}."
    # That "sample" has no use for the options of updates goes without saying.
    algos = [algo for algo in OPTIONS[name].not_for if algo != "sample"]
    shown = [
        "training the whole net" if algo == ANY_RULE else f'``algo="{algo}"``' for algo in algos
    ]
    return f"Not for {' or '.join(shown)}." if shown else ""


def describe(group: type, rules: Rules, defaults: Values, names: Collection[str] = OPTIONS) -> str:
    """A list of the group's options that are among ``names``, each with its default and help."""
    entries = []
    for name, declared in (pair for pair in options_in(group) if pair[0] in names):
        others = "".join(f" (or ``{alias}``)" for alias in declared.aliases)
        text = f"{declared.help} {applicability(name, rules)}"
        entries += [
            f"``{name}={defaults.get(name, declared.default)!r}``{others}",
            *textwrap.wrap(
                text, 84, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False
            ),
        ]
    return "\n".join(entries)


def with_options(
    rules: Rules, defaults: Values | None = None, names: Collection[str] = OPTIONS
) -> Callable[[Documented], Documented]:
    """A decorator that adds the options to a docstring, so that ``help()`` shows them."""
    lists = {group: describe(group, rules, defaults or {}, names) for group in GROUPS}
    sections = [f"{group.__doc__}\n\n{text}" for group, text in lists.items() if text]

    def add(documented: Documented) -> Documented:
        own = inspect.cleandoc(documented.__doc__ or "")
        documented.__doc__ = "\n\n".join(
            [own, f"{HEADING} The update rules are {', '.join(rules)}.", *sections]
        )
        return documented

    return add
