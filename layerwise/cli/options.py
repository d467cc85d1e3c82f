"""The options of a training call as flags, made from their declarations."""

import argparse
import ast
import re
from dataclasses import fields
from typing import Any

from ..algorithms import ALGORITHMS
from ..optim.rules import RULES
from ..options.groups import ALIASES, GROUPS, OPTIONS
from ..options.help import HELP, applicability

_FLAGS = OPTIONS.keys() - {"callback", "metrics", "rng"}  # Callables, and the model's own flag.
_WORDS = {"true": True, "false": False, "none": None}


def value(text: str) -> Any:
    """A Python literal, or else the text itself."""
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


class Pairs(dict[str, Any]):
    """Values by name, of which the names are still text."""


def _pairs_or_value(text: str) -> Any:
    """Parse ``a=1,b=2``, or else a value."""
    if "=" not in text or text.lstrip().startswith("{"):
        return value(text)
    pairs = re.findall(r"(.+?)=([^,=]*)(?:,|$)", text)
    if ",".join(map("=".join, pairs)) != text:
        raise argparse.ArgumentTypeError(f"write NAME=X,NAME=X, not {text!r}")
    return Pairs({name.strip(): value(x.strip()) for name, x in pairs})


def _names(text: str) -> Any:
    """Parse ``hid3,out``, or the list as Python would write it."""
    if text.lower() == "none" or text.lstrip().startswith(("[", "(")):
        return value(text)
    return [name.strip() for name in text.split(",")]


_BY_NAME = "learning_rate", "class_weight", "dropout", "noise", "monitors"
_PARSERS = {"trainable": _names, **dict.fromkeys(_BY_NAME, _pairs_or_value)}
_EXAMPLES = {
    "trainable": "Only these layers learn, as in hid3,out or 'hid*'.",
    "class_weight": "balanced, or a weight for each label, as in yes=5,no=1.",
    "learning_rate": "The size of a step, or one by layer, as in 'out=1e-3,*=1e-4'.",
    "head": "With output, each stage uses the real output layer.",
    "dropout": "Dropout by pattern, as in 'hid*=0.1'.",
}


def add_to(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each option that is no callable. One that is not given is left out of the
    result, so that the library's default holds."""
    for kind in GROUPS:
        group = parser.add_argument_group((kind.__doc__ or "").lower().rstrip("."))
        for field in (field for field in fields(kind) if field.name in _FLAGS):
            _add(group, field.name, is_flag=str(field.type).startswith("bool"))
    group = parser.add_argument_group("other names")
    for alias, names in ALIASES.items():
        text = f"sets {' and '.join(map(_flag, names))}"
        parse = _PARSERS.get(names[0], value)
        group.add_argument(
            _flag(alias), type=parse, default=argparse.SUPPRESS, metavar="X", help=text
        )


def _add(group: Any, name: str, is_flag: bool) -> None:
    declared, shared = OPTIONS[name], {"dest": name, "default": argparse.SUPPRESS}
    summary = _EXAMPLES.get(name) or re.split(r"(?<=\.) ", HELP[name])[0]
    text = f"{summary} {applicability(name, RULES, ALGORITHMS)}".replace("``", "").replace(
        "%", "%%"
    )
    if not is_flag:
        is_path = "PathLike" in str(declared.given_as)
        kind: Any = str if is_path else _PARSERS.get(name, value)
        label = "PATH" if is_path else "X"
        if declared.is_chosen or declared.default:
            text += f" (default: {'chosen' if declared.is_chosen else declared.default})"
        group.add_argument(_flag(name), type=kind, metavar=label, help=text, **shared)
        return
    text += f" On unless {_flag(f'no_{name}')}." if declared.default else ""
    group.add_argument(
        _flag(name), type=value, nargs="?", const=True, metavar="false", help=text, **shared
    )
    group.add_argument(_flag(f"no_{name}"), action="store_false", help=argparse.SUPPRESS, **shared)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def given_in(arguments: argparse.Namespace) -> dict[str, Any]:
    return {k: given for k, given in vars(arguments).items() if k in _FLAGS or k in ALIASES}
