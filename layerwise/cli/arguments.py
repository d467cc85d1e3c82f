"""The command line's arguments and their help."""

import inspect
import json
import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, RawDescriptionHelpFormatter
from collections.abc import Callable
from typing import Any, NoReturn

from ..algorithms import ALGORITHMS
from ..core.errors import ConfigurationError, unknown
from ..core.version import __version__
from ..optim.rules import RULES
from . import commands, options
from .training import KINDS

_DATA = "Data is FILE.h5:dataset, FILE.npz:name, FILE.npy or a table: CSV, Parquet or Excel."
_VALUES = "Options take Python's values, without quotes or brackets: cosine, none, 0.9,0.999."
_DEVICE = "such as cpu or cuda:1; the best by default"
_FILE = "a model or progress file"


class UsageError(ConfigurationError):
    """The command line cannot be parsed."""


class _Parser(ArgumentParser):
    """A parser that raises ``UsageError``, and suggests the nearest flag for an unknown one."""

    def __init__(self, **keywords: Any) -> None:
        layout = RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=layout, **keywords)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        found, strays = super().parse_known_args(args, namespace)
        if flags := [stray.partition("=")[0] for stray in strays if stray.startswith("--")]:
            raise UsageError(unknown("option", flags[0], self._option_string_actions))
        return found, strays


def layers(text: str) -> Any:
    """Parse ``28x28x1,flat,64:tanh,10``, or the list as Python or JSON would write it."""
    if text.lstrip().startswith("["):
        parsed = options.value(text)
        return parsed if isinstance(parsed, list) else json.loads(text)
    return [_layer(each.strip()) for each in text.split(",")]


def _layer(text: str) -> Any:
    words = re.split(r"(?<!norm)(?<!rect)(?<!maxout):", text)  # These three have their own colon.
    items = [shape(x) if re.fullmatch(r"((\d+|any)x)+\d+", x) else options.value(x) for x in words]
    return items[0] if len(items) == 1 else tuple(items)


def shape(text: str) -> tuple[int | None, ...]:
    """Parse ``100x8`` or ``100,8``. ``any`` leaves an axis open."""
    return tuple(None if size == "any" else int(size) for size in re.split("[x,]", text))


def parser() -> ArgumentParser:
    """Return the parser. In its result, ``command`` is the function to call with that result."""
    top = _Parser(prog="layerwise", description="Train wide networks on small cards and laptops.")
    top.add_argument("--version", action="version", version=f"layerwise {__version__}")
    subparsers = top.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(command: Callable[..., None], usage: str, example: str) -> ArgumentParser:
        name, summary = command.__name__, inspect.getdoc(command) or ""
        notes = [note for word, note in (("DATA", _DATA), ("LAYERS", _VALUES)) if word in usage]
        subparser = subparsers.add_parser(
            name,
            help=summary.partition("\n")[0],
            usage=f"layerwise {name} {usage} [options]",
            prog=f"layerwise {name}",
            description="\n\n".join([summary, f"  layerwise {name} {example}", *notes]),
        )
        subparser.set_defaults(command=command)
        return subparser

    example = "--layers 8192,8192,4096,1025 --memory-budget 1GiB"
    _add_plan(add(commands.plan, "--layers LAYERS", example))
    example = "--x d.h5:x --y d.h5:y --layers 64,32:tanh,8 --epochs 5 --output net.pkl"
    example = f"table.csv --target price --output net.pkl\n  layerwise train {example}"
    usage = "TABLE --target NAME --output MODEL [options]\n       layerwise train "
    usage += "--x DATA --y DATA --layers LAYERS --output MODEL"
    _add_train(add(commands.train, usage, example))
    example = "net.pkl --x d.h5:x --output y.npy"
    _add_predict(add(commands.predict, "MODEL --x DATA --output DATA", example))
    add(commands.info, "FILE", "net.pkl").add_argument("file", metavar="FILE", help=_FILE)
    _add_convert(add(commands.convert, "FILE OUTPUT", "net.pkl net.onnx"))
    return top


def _add_model(command: ArgumentParser, needs_layers: bool) -> None:
    """Add the flags of a new model. ``SUPPRESS`` leaves a default to the library."""
    add = command.add_argument_group("the model").add_argument
    text = "from input to output, as in auto,32:tanh,8 or 28x28x1,flat,10; or a list in JSON"
    add("--layers", type=layers, required=needs_layers, help=text)
    text = "by default, what the targets call for"
    add("--kind", choices=KINDS, type=str.lower, help=text)
    text = f"{', '.join(ALGORITHMS)}, or a rule: {', '.join(RULES)} (default: rmsprop)"
    add("--algo", help=text)
    add("--loss", default=SUPPRESS, help="mse, mae, xe, bce, kl, hinge, gll or mmd")
    add("--rng", "--seed", type=int, default=SUPPRESS, help="the seed (default: 13)")
    add("--dtype", default=SUPPRESS, help="float32 (the default) or float64")
    text = "learn each column's mean and spread"
    add("--standardize", action="store_true", default=SUPPRESS, help=text)
    text = "also fill gaps and take any labels, as for a table"
    add("--prepare", action="store_true", default=SUPPRESS, help=text)
    add("--device", default="auto", help=_DEVICE)


def _add_plan(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--rows", type=int, help="of the training data")
    add("--input-shape", type=shape, metavar="SHAPE", help="of a row of open length, as in 100x8")
    _add_model(command, needs_layers=True)
    options.add_to(command)


def _add_train(command: ArgumentParser) -> None:
    add = command.add_argument_group("data and files").add_argument
    add("table", metavar="TABLE", nargs="?", help="a file with the inputs and the targets")
    add("--x", metavar="DATA", help="the inputs")
    add("--y", metavar="DATA", help="the targets or labels; none for an autoencoder")
    add("--weights", metavar="DATA", help="a weight for each row; in a table, its column")
    text = "validation inputs; without any, some rows are held out"
    add("--valid-x", metavar="DATA", help=text)
    add("--valid-y", metavar="DATA", help="their targets")
    add("--valid-weights", metavar="DATA", help="their weights")
    add("--valid", type=float, metavar="SHARE", help="hold out this share instead")
    add(
        "--window", type=int, metavar="N", help="the rows are frames, and the net reads N at a time"
    )
    text = "how many frames before the window's last its target lies"
    add("--lookahead", type=int, metavar="N", help=text)
    add("--from", dest="start", metavar="MODEL", help="train this model, in place of --layers")
    add("--output", metavar="MODEL", required=True, help="where the trained model goes")
    add = _add_table(command).add_argument
    names: dict[str, Any] = {"metavar": "NAMES", "action": "append"}
    add("--target", help="the column to predict, or several with commas", **names)
    add("--drop", help="columns to leave out, as in id,name", **names)
    add("--categories", help="columns to take as they are written, even numbers and NA", **names)
    _add_model(command, needs_layers=False)
    options.add_to(command)


def _add_table(command: ArgumentParser) -> Any:
    """Add the flags that say how a table is written, and return their group."""
    group = command.add_argument_group("tables")
    add = group.add_argument
    add("--sep", type=_separator, help="the separator, if it is an unusual one")
    add("--decimal", choices=(".", ","), metavar="MARK", help="for a doubtful number, as 2.500")
    text = "more marks for a gap, as in '?,unknown' or --na-values=-999"
    add("--na-values", metavar="MARKS", action="append", help=text)
    add("--encoding", help="for text that is not Unicode, such as cp1252")
    add("--sheet", metavar="NAME", help="of a workbook, if several have the columns")
    return group


def _separator(text: str) -> str:
    text = "\t" if text in ("tab", r"\t") else text
    if len(text) != 1:
        raise ArgumentTypeError("give one character, or tab")
    return text


def _add_loading(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--best", action="store_true", help="of a progress file, take the stage's best weights")
    add("--memory-budget", type=options.value, metavar="X", help="as in 4GB or 1.5GiB")
    add("--scratch-dir", metavar="PATH", help="the folder for what does not fit")


def _add_predict(command: ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="MODEL", help=_FILE)
    add("--x", metavar="DATA", required=True, help="the inputs")
    add("--output", metavar="DATA", required=True, help="or FILE.csv; other datasets are kept")
    add("--interval", type=float, metavar="0.9", help="also the bounds that have this coverage")
    add("--proba", action="store_true", help="a classifier's probabilities, not its labels")
    add("--device", default="auto", help=_DEVICE)
    _add_loading(command)
    _add_table(command)


def _add_convert(command: ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="FILE", help=f"{_FILE}, or a pickle of theanets'")
    text = "NAME.pkl, NAME.pkl.gz, NAME.onnx or NAME.safetensors"
    add("output", metavar="OUTPUT", nargs="?", help=text)
    add("--output", dest="named_output", metavar="OUTPUT", help="the same")
    text = "fixes a row's open length, as in 100x8"
    add("--input-shape", type=shape, metavar="SHAPE", help=text)
    _add_loading(command)
