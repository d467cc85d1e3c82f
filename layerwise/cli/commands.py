"""The five commands. Their docstrings are their help."""

import json
import os
import sys
from argparse import Namespace
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from tqdm import tqdm

from .. import models
from ..api import summary
from ..checkpoint.contents import Saved
from ..checkpoint.opening import open_saved
from ..core.errors import ConfigurationError
from ..core.serialization import to_plain
from ..core.units import printable
from ..data.fields import Inputs
from ..data.table_parts import inputs_of
from ..export import formats
from ..network.state import ModelState
from ..preprocess.classes import as_text
from ..storage.store import dtype_name
from . import arrays, csv_output, options, tables
from .arrays import Address
from .training import Training, new_model, require_model_name


def _tell(text: str) -> None:
    """Print a message for a person at a terminal, but not into a pipe."""
    if sys.stdout.isatty():
        print(printable(text))


def plan(given: Namespace) -> None:
    """Show what a run would hold in memory, without data."""
    net, wanted = new_model(given, "regressor"), options.given_in(given)
    print(net.plan(given.algo or "rmsprop", given.rows, input_shape=given.input_shape, **wanted))


def train(given: Namespace) -> None:
    """Train a model and save it. After a stop, the same command goes on with --resume.

    Its progress is in OUTPUT's name with -progress.pkl, unless --save-progress gives a path or
    none. Without either flag, that file is removed once the model is saved.

    A TABLE is CSV, Parquet or a workbook, and may hold text, dates and gaps. It needs no layers.

    The options that you leave out are chosen from the size of the data and the net, and some rows
    are held out for validation unless you give --epochs.
    """
    Training(given).run()


def _loaded(given: Namespace, device: str) -> Any:
    return models.load(
        given.file, device, given.memory_budget, scratch_dir=given.scratch_dir, best=given.best
    )


def predict(given: Namespace) -> None:
    """Apply a model to any number of rows."""
    arrays.refuse_overwriting(output := Address.parse(given.output), Address(Path(given.file)))
    net = _loaded(given, given.device)
    if given.proba and not isinstance(net, models.Classifier):
        raise ConfigurationError(f"--proba is for classifiers, and this is a {type(net).__name__}.")
    apply = net.predict_proba if given.proba else net.predict
    if has_interval := given.interval is not None:
        if not isinstance(net, models.Regressor):
            raise ConfigurationError(f"--interval is for regressors, not a {type(net).__name__}.")
        apply = partial(net._with_interval, coverage=given.interval)
    # Windows needs the input closed before the output replaces a file.
    with ExitStack() as writing, ExitStack() as reading:
        if tables.is_table(given.x):
            arrays.refuse_overwriting(output, Address.parse(given.x))
            x = inputs_of(net._state, tables.file_of(given.x, given))
        else:
            tables.refuse_flags(given)
            x = arrays.read_input(given.x, [output], reading)
        shape, dtype = _result(net._state, Inputs(net._state, x), given.proba)
        plain, shape = shape, (*shape, 3) if has_interval else shape
        if csv_output.is_csv(output.path):
            header = _header(net, plain, given.proba)
            if has_interval:
                header = [f"{name}{end}" for name in header for end in ("", "_lower", "_upper")]
            classes = net.classes if net._state.has_labels else None
            writer = csv_output.writing(output.path, header, classes, given.proba)
        else:
            writer = arrays.writing(output, shape, dtype)
        out = writing.enter_context(writer)
        with tqdm(total=shape[0], unit="row", disable=None) as bar:
            apply(x, out=_Counted(out, shape, dtype, bar))
    _tell(f"Wrote {given.output}.")


def _result(
    model: ModelState, inputs: Inputs, is_proba: bool
) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Return the shape and the dtype of the predictions."""
    name = model.network.layers[-1].out
    shape = inputs.rows, *inputs.output_shapes[name]
    if is_proba or not model.is_classifier:
        return shape, np.dtype(dtype_name(model.dtype_of(name)))
    if not model.has_labels:
        return shape, np.dtype(np.int64)
    return shape[:-1], model.preprocessor.labels(shape[-1]).dtype


def _header(net: Any, shape: tuple[int, ...], is_proba: bool) -> list[str]:
    """Return the names of the columns of predictions of this shape."""
    state = net._state
    if len(shape) > (1 if state.has_labels and not is_proba else 2):
        raise ConfigurationError(f"CSV cannot hold outputs of shape {shape}. Write .npy or .h5.")
    names, count = state.preprocessor.target_names or (), 1 if state.has_labels else shape[1]
    if len(names) != count:
        names = ["prediction"] if count == 1 else [f"prediction_{i}" for i in range(count)]
    classes = net.classes.tolist() if is_proba and state.has_labels else []
    return [*names, *(f"p({as_text(label)})" for label in classes)]


class _Counted:
    """An output array that advances a progress bar as it is filled."""

    def __init__(self, out: Any, shape: tuple[int, ...], dtype: Any, bar: Any) -> None:
        self._out, self._bar, self.shape, self.dtype = out, bar, shape, dtype

    def __setitem__(self, rows: slice, values: Any) -> None:
        is_hdf5_text = self.dtype.kind == "U" and isinstance(self._out, h5py.Dataset)
        self._out[rows] = values.astype(object) if is_hdf5_text else values
        self._bar.update(len(values))


def info(given: Namespace) -> None:
    """Show the layers, history and state of a model or progress file."""
    with open_saved(given.file, or_theanets=True) as saved:
        model = saved.model
        lines = [summary.describe(model, with_device=False)]
        columns, classes = model.preprocessor.input_names, model.preprocessor.classes
        for label, names in ("Columns", columns), ("Classes", classes.names if classes else None):
            lines += [f"{label}: {printable(', '.join(names))}"] if names else []
        window = to_plain(model.preprocessor.window)
        for label, values in ("Window", window), ("Metadata", model.metadata):
            lines += (
                [f"{label}: {printable(json.dumps(values, ensure_ascii=False))}"] if values else []
            )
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
    if output.suffix.lower() not in (".pkl", ".pickle", ".gz", *formats.SUFFIXES):
        raise ConfigurationError(
            f"end the name {output.name} in .pkl, .pkl.gz, .onnx, .pt2 or .safetensors."
        )
    arrays.refuse_overwriting(Address(output), Address(Path(given.file)))
    net = _loaded(given, "cpu")
    if output.suffix.lower() in formats.SUFFIXES:
        net.export(output, given.input_shape)
    else:
        require_model_name(output)
        net.save(output)
    _tell(f"Wrote {output}.")
