"""The options' help as reStructuredText, for the docstrings of the public calls and the manual."""

import ast
import contextlib
import inspect
import itertools
import textwrap
from collections.abc import Callable, Collection
from inspect import Parameter
from typing import Any, TypeVar

from . import groups
from .algo_options import AlgoOptions, Algorithms
from .declaration import options_in
from .groups import GROUPS, OPTIONS
from .parsing import NO_ALGORITHMS, Rules, Values, rules_reading

Function = TypeVar("Function", bound=Callable[..., Any])
HEADING = "These are the options, as keywords."
CHOSEN = "If it is left out, ``pretrain`` and ``finetune`` choose it."

HELP = dict.fromkeys(OPTIONS, "")
"""The string below each option's field. Python drops those, so they are read from the source."""
with contextlib.suppress(OSError):  # A frozen executable has no source.
    for group in ast.parse(inspect.getsource(groups)).body:
        for field, below in itertools.pairwise(getattr(group, "body", ())):
            if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                HELP[ast.unparse(field.target)] = " ".join(ast.literal_eval(below.value).split())


def applicability(name: str, rules: Rules, algorithms: Algorithms) -> str:
    """Return a sentence on the rules or algos under which the option has an effect, if not all."""
    if readers := rules_reading(name, rules):
        others = [rule for rule in rules if rule not in readers]
        is_rare = len(readers) <= len(others)
        return f"{'Only' if is_rare else 'Not'} for {', '.join(readers if is_rare else others)}."
    users = [algo for algo, each in algorithms.items() if each.reads(name)]
    is_for_whole_net = AlgoOptions().reads(name)
    if len(users) == 1 and not is_for_whole_net:
        return f'Only for ``algo="{users[0]}"``.'
    # An algorithm without updates ignores most options. The manual says so once, not for each.
    others = [algo for algo, x in algorithms.items() if x.makes_updates and algo not in users]
    shown = [] if is_for_whole_net else ["training the whole net"]
    shown += [f'``algo="{algo}"``' for algo in others]
    return f"Not for {' or '.join(shown)}." if shown else ""


def describe(
    group: type,
    rules: Rules,
    algorithms: Algorithms,
    defaults: Values,
    names: Collection[str] = OPTIONS,
) -> str:
    """List the group's options that are among ``names``, each with its default and help."""
    entries = []
    for name, declared in (pair for pair in options_in(group) if pair[0] in names):
        others = "".join(f" (or ``{alias}``)" for alias in declared.aliases)
        chosen = CHOSEN if declared.is_chosen and names is OPTIONS else ""
        sentences = filter(None, [HELP[name], applicability(name, rules, algorithms), chosen])
        text = textwrap.fill(" ".join(sentences), 80, break_on_hyphens=False)
        entries.append(f"``{name}={defaults.get(name, declared.default)!r}``{others}")
        entries.append(textwrap.indent(text, "    "))
    return "\n".join(entries)


def with_options(
    rules: Rules,
    defaults: Values | None = None,
    names: Collection[str] = OPTIONS,
    algorithms: Algorithms = NO_ALGORITHMS,
) -> Callable[[Function], Function]:
    """Return a decorator that adds the options to a function's docstring and signature, where
    ``help()`` and notebooks find them."""
    values = {name: OPTIONS[name].default for name in OPTIONS if name in names}
    values.update(defaults or {})
    lists = {group: describe(group, rules, algorithms, values, names) for group in GROUPS}
    sections = [f"{group.__doc__}\n\n{text}" for group, text in lists.items() if text]

    heading = f"{HEADING}\nThe update rules are {', '.join(rules)}."
    if algorithms and names is OPTIONS:
        heading += f"\nThe other values of ``algo`` are {', '.join(algorithms)}."
    keywords = [Parameter(k, Parameter.KEYWORD_ONLY, default=value) for k, value in values.items()]

    def add(function: Function) -> Function:
        function.__doc__ = "\n\n".join([inspect.getdoc(function) or "", heading, *sections])
        *named, rest = (signature := inspect.signature(function)).parameters.values()
        vars(function)["__signature__"] = signature.replace(parameters=[*named, *keywords, rest])
        return function

    return add
