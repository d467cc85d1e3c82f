"""Writes the two copies of the options that must be text: for type checkers, and for the manual.

Run ``python -m tools.write_options`` after changing an option, a rule or an algorithm.
"""

from dataclasses import fields
from pathlib import Path

from layerwise.algorithms import ALGORITHMS
from layerwise.optim.dropin.param_groups import OPTION_NAMES, TORCHS_NAMES
from layerwise.optim.rules import RULES
from layerwise.options import checks, help
from layerwise.options.groups import ALIASES, GROUPS, OPTIONS, Perturbations
from layerwise.theanets import old_names

ROOT = Path(__file__).parents[1]

KEYWORDS = '''\
"""The options as ``TypedDict``s, for type checkers and editors.

``python -m tools.write_options`` writes this file from ``groups.py``. Do not edit it.
"""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypedDict

if sys.version_info >= (3, 11):
    from typing import Unpack as Unpack
else:  # torch requires it.
    from typing_extensions import Unpack as Unpack

# Jedi does not know Unpack, but completes the fields of a dataclass that gets the keywords.
if TYPE_CHECKING:
    from dataclasses import dataclass
else:

    def dataclass(kind):
        return kind


@dataclass
class _SharedKeywords(TypedDict, total=False):
{shared}


@dataclass
class OptimizerKeywords(_SharedKeywords, total=False):
    """The options of ``Optimizer``."""

{optimizer}


@dataclass
class TrainingKeywords(_SharedKeywords, total=False):
    """The options of the training calls, and then their other and older names."""

{training}


class NoiseKeywords(TypedDict, total=False):
    """The options of a prediction."""

{noise}
    rng: Any
'''

PAGE = """\
.. Written by "python -m tools.write_options" from layerwise/options/groups.py. Do not edit it.

Options
=======

``pretrain``, ``finetune``, ``train``, ``itertrain`` and ``plan`` take these keywords, and
:doc:`the command <tables>` has a flag for each that is no callable. ``pretrain``, ``finetune`` and
the command :doc:`choose <training>` many that are left out. Otherwise the default is the one shown,
except that ``train`` and ``itertrain`` have theanets' for ``validate_every``, ``patience`` and
``min_improvement``: 10, 5 and 0.

An option that is set, but has no effect with the chosen rule or algo, draws a ``TrainingWarning``.
``algo="sample"`` makes no updates, so none of their options has an effect there.
"""


def annotations():
    """The type that callers may give for each option."""
    found = {}
    for field in (field for group in GROUPS for field in fields(group) if field.metadata):
        declared = OPTIONS[field.name]
        kind = (declared.given_as or field.type).removesuffix(" | None")
        found[field.name] = f"{kind} | None" if takes_none(declared.check) else kind
    return found


def takes_none(check):
    try:
        return not isinstance(value := check(None), str) or value != "none"
    except checks.Expected:
        return False


def keywords():
    types = annotations()

    def lines(main_names):
        return "\n".join(
            f"    {name}: {types.get(main, 'str')}" for name, main in main_names.items()
        )

    aliases = {alias: names[0] for alias, names in ALIASES.items()}
    aliases |= {old: aliases.get(new, new) for old, new in old_names.OPTIONS.items()}
    return KEYWORDS.format(
        shared=lines({name: name for name in types if name in OPTION_NAMES}),
        optimizer=lines(TORCHS_NAMES),
        noise=lines({field.name: field.name for field in fields(Perturbations)}),
        training=lines({name: name for name in types if name not in OPTION_NAMES} | aliases),
    )


def page():
    sections = [PAGE]
    for group in GROUPS:
        title = group.__doc__.rstrip(".")
        entries = help.describe(group, RULES, ALGORITHMS, {})
        sections.append(f"{title}\n{'-' * len(title)}\n\n{entries}\n")
    return "\n".join(sections)


COPIES = {ROOT / "layerwise/options/keywords.py": keywords, ROOT / "docs/options.rst": page}

if __name__ == "__main__":
    for path, text in COPIES.items():
        path.write_text(text(), "utf-8")
