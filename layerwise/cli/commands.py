"""The five commands. Their docstrings are their help."""

import os
import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .. import models, summary
from ..data.fields import Inputs
from ..distributed.rendezvous import rank_and_size
from ..errors import ConfigurationError
from ..files.atomic import Destination
from ..files.contents import Saved
from ..files.opening import open_saved
from ..units import printable
from . import arrays, options
from .arrays import Address

KINDS = {name.lower(): kind for name, kind in models.CLASSES.items()}
_EXPORTS = ".onnx", ".safetensors"
_MODEL_ARGUMENTS = "loss", "rng", "dtype", "standardize"


def _tell(text: str) -> None:
    """Print a message for a person at a terminal, but not into a pipe."""
    if sys.stdout.isatty():
        print(printable(text))


def _new_model(given: Namespace, kind: str, **more: Any) -> models.Model:
    arguments = {name: getattr(given, name) for name in _MODEL_ARGUMENTS if name in given}
    return KINDS[given.kind or kind](given.layers, device=given.device, **arguments, **more)


def plan(given: Namespace) -> None:
    """Show what a run would hold in memory, without data."""
    net, wanted = _new_model(given, "regressor"), options.given_in(given)
    print(net.plan(given.algo, given.rows, input_shape=given.input_shape, **wanted))


def train(given: Namespace) -> None:
    """Train a model and save it. With --resume, the same command goes on after a stop.

    Its progress is then in OUTPUT's name with -progress.pkl, unless --save-progress says where.
    """
    wanted, output = options.given_in(given), Destination(given.output)
    if wanted.get("resume"):
        stem = output.path.name.removesuffix(".gz").removesuffix(".pkl")
        wanted.setdefault("save_progress", output.path.with_name(f"{stem}-progress.pkl"))
    progress = wanted.get("save_progress")
    if progress and Destination(progress).path == output.path:
        raise ConfigurationError("--output and --save-progress need two files, to resume.")
    if progress and given.start:
        _refuse_overwriting(Address(Path(progress)), Address(Path(given.start)))
    with ExitStack() as stack:
        written = [Address(Path(path)) for path in (output.path, progress) if path]
        data, valid = (_open_data(given, prefix, written, stack) for prefix in ("", "valid_"))
        for address in written:
            _require_model_name(address.path)
        if valid and given.valid is not None:
            raise ConfigurationError("give --valid or --valid-x, not both.")
        net = _starting_model(given, data, wanted)
        if is_writer := rank_and_size()[0] == 0 or wanted.get("distributed") is False:
            output.check()
        validation = tuple(valid.values()) or given.valid
        net.finetune(tuple(data.values()), validation, given.algo, **wanted)
    if is_writer:
        net.save(output.path)
        _tell(f"Saved {given.output}. {_last_validation(net.history)}")


def _open_data(
    given: Namespace, prefix: str, written: list[Address], stack: ExitStack
) -> dict[str, Any]:
    """Open the training data's arrays by name, or with the prefix ``valid_`` the validation's."""
    parts = "x", "y", "weights"
    texts = {part: text for part in parts if (text := getattr(given, prefix + part))}
    expected = [part for part in parts if getattr(given, part)]
    if texts and list(texts) != expected:
        flags = " and ".join(f"--valid-{part}" for part in expected)
        raise ConfigurationError(
            f"the validation data must have the parts of the training data: {flags}."
        )
    return {part: _read(text, written, stack) for part, text in texts.items()}


def _read(text: str, written: list[Address], stack: ExitStack) -> Any:
    """Open the array that ``text`` names, unless one of the outputs would overwrite it."""
    array = arrays.read(source := Address.parse(text), stack)
    for output in written:
        _refuse_overwriting(output, source, array)
    return array


def _refuse_overwriting(output: Address, source: Address, array: Any = None) -> None:
    if output.overwrites(source, array):
        raise ConfigurationError(
            f"the output would overwrite an input in {output.path}. Choose another."
        )


def _require_model_name(path: Path) -> None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (*arrays.SUFFIXES, *_EXPORTS):
        raise ConfigurationError(
            f"{path} would be a model file, not {suffix}. End its name in .pkl or .pkl.gz."
        )


def _starting_model(given: Namespace, data: dict[str, Any], wanted: dict[str, Any]) -> models.Model:
    """Return the model to train: a new one of ``--layers``, or the one that ``--from`` names."""
    if bool(given.layers) == bool(given.start):
        raise ConfigurationError("give either --layers for a new model, or --from for a saved one.")
    if not given.start:
        return _new_model(given, _kind_for(given, data.get("y")), weighted="weights" in data)
    for name in "kind", *_MODEL_ARGUMENTS:
        if getattr(given, name, None) is not None:
            raise ConfigurationError(
                f"--{name} is part of the model that --from names; leave it out."
            )
    budget, folder = wanted.get("memory_budget"), wanted.get("scratch_dir")
    net = models.load(given.start, given.device, budget, scratch_dir=folder)
    if net._state.weighted != ("weights" in data):
        wanted_flag = "with" if net._state.weighted else "without"
        raise ConfigurationError(f"the model that --from names trains {wanted_flag} --weights.")
    return net


def _kind_for(given: Namespace, targets: Any) -> str:
    """Return the kind of model that the targets call for."""
    if targets is None:
        return "regressor" if given.algo.lower() in ("pretrain", "unsupervised") else "autoencoder"
    if given.kind:
        return str(given.kind)
    outputs = models.Regressor(given.layers, device="cpu").layers[-1].size
    has_one_column = len(targets.shape) == 1 or targets.shape[-1:] == (1,)
    is_labels = targets.dtype.kind in "USO" or (has_one_column and outputs > 1)
    return "classifier" if is_labels else "regressor"


def _last_validation(history: list[dict[str, Any]]) -> str:
    best = next((row for row in reversed(history) if row.get("best")), history[-1])
    found = ", ".join(f"{name} {value:.4g}" for name, value in (best["valid"] or {}).items())
    return f"Validation after epoch {best['epoch']}: {found}." if found else ""


def _loaded(given: Namespace, device: str) -> Any:
    return models.load(
        given.file, device, given.memory_budget, scratch_dir=given.scratch_dir, best=given.best
    )


def predict(given: Namespace) -> None:
    """Apply a model to any number of rows."""
    _refuse_overwriting(output := Address.parse(given.output), Address(Path(given.file)))
    net = _loaded(given, given.device)
    if given.proba and not isinstance(net, models.Classifier):
        raise ConfigurationError(f"--proba is for classifiers, and this is a {type(net).__name__}.")
    apply = net.predict_proba if given.proba else net.predict
    # Windows needs the input closed before the output replaces a file.
    with ExitStack() as writing, ExitStack() as reading:
        x = _read(given.x, [output], reading)
        Inputs(net._state, x)  # Checked whole, so that an error names the shape of all the rows.
        first = apply(x[:1])
        out = writing.enter_context(arrays.writing(output, (len(x), *first.shape[1:]), first.dtype))
        with tqdm(total=len(x), unit="row", disable=None) as bar:
            apply(x, out=_Counted(out, bar))
    _tell(f"Wrote {given.output}.")


class _Counted:
    """An output array that advances a progress bar as it is filled."""

    def __init__(self, out: Any, bar: Any) -> None:
        self._out, self._bar, self.shape, self.dtype = out, bar, out.shape, out.dtype

    def __setitem__(self, rows: slice, values: Any) -> None:
        self._out[rows] = values
        self._bar.update(len(values))


def info(given: Namespace) -> None:
    """Show the layers, history and state of a model or progress file."""
    with open_saved(given.file, or_theanets=True) as saved:
        model = saved.model
        lines = [summary.describe(model, with_device=False)]
        for label, names in ("Columns", model.names.inputs), ("Classes", model.names.classes):
            lines += [f"{label}: {printable(', '.join(names))}"] if names else []
        print(*lines, *_history(model.history), _state(saved), sep="\n")


def _history(history: list[dict[str, Any]]) -> list[str]:
    """Return the history as a table. Callers may have edited it, so any key may be missing."""
    counts, rows = ("call", "algo", "stage", "layer", "epoch", "updates"), []
    for row in history:
        sides = row.get("train"), row.get("valid")
        train, valid = (side if isinstance(side, dict) else {} for side in sides)
        figures = train.get("loss"), valid.get("loss"), valid.get("acc"), row.get("seconds")
        shown = [f"{x:.4g}" if isinstance(x, float) else "" for x in figures]
        best = "best" if row.get("best") is True else ""
        rows.append([*(row.get(key, "") for key in counts), *shown, best])
    accuracy = "accuracy" if any(row[8] for row in rows) else ""
    header = [*counts, "train loss", "valid loss", accuracy, "seconds", ""]
    table = summary.table([header, *rows], "><><>>>>>><") if rows else []
    return [f"History: {len(rows)} epoch(s)", *table]


def _state(saved: Saved) -> str:
    """Return a line that says how far the file's run has come."""
    if saved.run is None:
        return "State: a model, with no run to resume."
    progress, settings = saved.run.progress, saved.run.settings
    stage = f"stage {progress.stage + 1} of {len(progress.choices)}"
    where = f"before {stage}"
    if current := progress.current:
        where = f"in {stage}, after {current.epochs} epoch(s) and {current.updates} update(s)"
    group = f" by {len(progress.sharding.choices)} processes" if progress.sharding else ""
    run = f"run of {printable(settings.get('algo'))}{group}"
    if progress.finished:
        return f"State: a finished {run}, which ended {where}."
    return f"State: an unfinished {run}, {where}."


def convert(given: Namespace) -> None:
    """Turn a pickle of theanets' into a model file, or a model into ONNX or safetensors."""
    if bool(given.output) == bool(given.named_output):
        raise ConfigurationError("give one output, as in: layerwise convert net.pkl net.onnx")
    output = Path(os.path.expanduser(given.output or given.named_output))
    if output.suffix.lower() not in (".pkl", ".pickle", ".gz", *_EXPORTS):
        raise ConfigurationError(
            f"end the name {output.name} in .pkl, .pkl.gz, .onnx or .safetensors."
        )
    _refuse_overwriting(Address(output), Address(Path(given.file)))
    net = _loaded(given, "cpu")
    if output.suffix.lower() in _EXPORTS:
        net.export(output, given.input_shape)
    else:
        _require_model_name(output)
        net.save(output)
    _tell(f"Wrote {output}.")
