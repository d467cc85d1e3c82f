"""The command line's grammar."""

import argparse
import inspect
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ..errors import ConfigurationError, unknown
from ..version import __version__
from . import commands, options

_DATA = "Data is FILE.h5:dataset, FILE.npz:name or FILE.npy."
_VALUES = "Options take Python's values, without quotes or brackets: cosine, none, 0.9,0.999."


class UsageError(ConfigurationError):
    pass


class _Parser(argparse.ArgumentParser):
    def __init__(self, **keywords: Any) -> None:
        layout = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=layout, **keywords)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        found, strays = super().parse_known_args(args, namespace)
        if flags := [stray.partition("=")[0] for stray in strays if stray.startswith("--")]:
            raise UsageError(unknown("option", flags[0], self._option_string_actions))
        return found, strays


def layers(text: str) -> Any:
    """``28x28x1,flat,64:tanh,10``; or the list as Python or JSON would write it."""
    if text.lstrip().startswith("["):
        parsed = options.value(text)
        return parsed if isinstance(parsed, list) else json.loads(text)
    return [
        _one_or_all([_item(x) for x in re.split(r"(?<!norm)(?<!rect)(?<!maxout):", each.strip())])
        for each in text.split(",")
    ]


def _item(text: str) -> Any:
    return shape(text) if re.fullmatch(r"((\d+|any)x)+\d+", text) else options.value(text)


def _one_or_all(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else tuple(items)


def shape(text: str) -> tuple[int | None, ...]:
    return tuple(None if size == "any" else int(size) for size in re.split("[x,]", text))


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="layerwise", description="Train wide networks on small cards and laptops.")
    top.add_argument("--version", action="version", version=f"layerwise {__version__}")
    subparsers = top.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(command: Callable[..., None], usage: str, example: str) -> argparse.ArgumentParser:
        name, summary = command.__name__, inspect.getdoc(command) or ""
        own = subparsers.add_parser(
            name,
            help=summary.partition("\n")[0],
            usage=f"layerwise {name} {usage} [options]",
            prog=f"layerwise {name}",
            description=f"{summary}\n\n  layerwise {name} {example}"
            + f"\n\n{_DATA}" * ("DATA" in usage)
            + f"\n\n{_VALUES}" * ("LAYERS" in usage),
        )
        own.set_defaults(command=command)
        return own

    _plan(
        add(commands.plan, "--layers LAYERS", "--layers 8192,8192,4096,1025 --memory-budget 1GiB")
    )
    _train(
        add(
            commands.train,
            "--x DATA --y DATA --layers LAYERS --output MODEL",
            "--x d.h5:x --y d.h5:y --layers 64,32:tanh,8 --epochs 5 --output net.pkl",
        )
    )
    _predict(
        add(commands.predict, "MODEL --x DATA --output DATA", "net.pkl --x d.h5:x --output y.npy")
    )
    add(commands.info, "FILE", "net.pkl").add_argument(
        "file", metavar="FILE", help="a model or progress file"
    )
    _convert(add(commands.convert, "FILE OUTPUT", "net.pkl net.onnx"))
    return top


def _model(own: argparse.ArgumentParser, layers_are_required: bool) -> None:
    group, unset = own.add_argument_group("the model"), argparse.SUPPRESS
    group.add_argument(
        "--layers",
        type=layers,
        required=layers_are_required,
        help="from input to output, as in 64,32:tanh,8 or 28x28x1,flat,10; or a list in JSON",
    )
    group.add_argument(
        "--kind",
        choices=commands.KINDS,
        type=str.lower,
        help="by default, what the targets call for",
    )
    group.add_argument(
        "--algo",
        default="rmsprop",
        help="layerwise, pretrain, local, sample, or a rule such as adam (default: rmsprop)",
    )
    group.add_argument("--loss", default=unset, help="mse, mae, xe, kl, hinge or gll")
    group.add_argument("--rng", "--seed", type=int, default=unset, help="the seed (default: 13)")
    group.add_argument("--dtype", default=unset, help="float32 (the default) or float64")
    group.add_argument(
        "--standardize",
        action="store_true",
        default=unset,
        help="learn each column's mean and spread",
    )
    group.add_argument(
        "--device", default="auto", help="such as cpu or cuda:1; the best by default"
    )


def _plan(own: argparse.ArgumentParser) -> None:
    own.add_argument("--rows", type=int, help="of the training data")
    own.add_argument(
        "--input-shape", type=shape, metavar="SHAPE", help="of a row of open length, as in 100x8"
    )
    _model(own, layers_are_required=True)
    options.add_to(own)


def _train(own: argparse.ArgumentParser) -> None:
    group = own.add_argument_group("data and files")
    for flag, text in {
        "--x": "the inputs",
        "--y": "the targets or labels; none for an autoencoder",
        "--weights": "a weight for each row",
        "--valid-x": "validation inputs; without any, the training data serves",
        "--valid-y": "their targets",
        "--valid-weights": "their weights",
    }.items():
        group.add_argument(flag, metavar="DATA", required=flag == "--x", help=text)
    group.add_argument("--valid", type=float, metavar="SHARE", help="hold out this share instead")
    group.add_argument(
        "--from", dest="start", metavar="MODEL", help="train this model, in place of --layers"
    )
    group.add_argument(
        "--output", metavar="MODEL", required=True, help="where the trained model goes"
    )
    _model(own, layers_are_required=False)
    options.add_to(own)


def _loading(own: argparse.ArgumentParser) -> None:
    own.add_argument(
        "--best", action="store_true", help="of a progress file, take the stage's best weights"
    )
    own.add_argument("--memory-budget", type=options.value, metavar="X", help="as in 4GB or 1.5GiB")
    own.add_argument("--scratch-dir", metavar="PATH", help="the folder for what does not fit")


def _predict(own: argparse.ArgumentParser) -> None:
    own.add_argument("file", metavar="MODEL", help="a model or progress file")
    own.add_argument("--x", metavar="DATA", required=True, help="the inputs")
    own.add_argument(
        "--output", metavar="DATA", required=True, help="a file's other datasets are kept"
    )
    own.add_argument(
        "--proba", action="store_true", help="a classifier's probabilities, not its labels"
    )
    own.add_argument("--device", default="auto", help="such as cpu or cuda:1; the best by default")
    _loading(own)


def _convert(own: argparse.ArgumentParser) -> None:
    own.add_argument(
        "file", metavar="FILE", help="a model or progress file, or a pickle of theanets'"
    )
    own.add_argument(
        "output",
        metavar="OUTPUT",
        nargs="?",
        help="NAME.pkl, NAME.pkl.gz, NAME.onnx or NAME.safetensors",
    )
    own.add_argument("--output", dest="named_output", metavar="OUTPUT", help="the same")
    own.add_argument(
        "--input-shape", type=shape, metavar="SHAPE", help="fixes a row's open length, as in 100x8"
    )
    _loading(own)
