"""Carries out ``layerwise train``: its data, its model, its files and what it says."""

import os
import sys
from argparse import Namespace
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from .. import algorithms, models
from ..api.moving import memory_defaults
from ..backend import devices
from ..checkpoint import migration
from ..checkpoint.atomic import Destination
from ..checkpoint.opening import open_saved
from ..core.errors import CheckpointError, ConfigurationError
from ..core.units import printable
from ..data.sources.buffers import BufferConfig
from ..data.sources.recordings import recordings
from ..data.sources.selections import hold_out
from ..data.table_parts import TableParts
from ..distributed.rendezvous import rank_and_size
from ..export import formats
from ..network.state import OUTPUT, ModelState
from ..network.stats import epoch_line
from ..training.progress_path import move_aside
from . import arrays, options, tables
from .arrays import Address

KINDS = {name.lower(): kind for name, kind in models.CLASSES.items()}
_LAYERS_FOR_TABLES = "auto", 128, 128, "auto"
_MODEL_ARGUMENTS = "loss", "rng", "dtype", "standardize", "prepare"


def new_model(given: Namespace, kind: str, **more: Any) -> models.Model:
    arguments = {name: getattr(given, name) for name in _MODEL_ARGUMENTS if name in given}
    return KINDS[given.kind or kind](given.layers, device=given.device, **(arguments | more))


def require_model_name(path: Path) -> None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (*arrays.SUFFIXES, *formats.SUFFIXES, ".csv"):
        raise ConfigurationError(
            f"{path} would be a model file, not {suffix}. End its name in .pkl or .pkl.gz."
        )


class Training:
    """One training call and its output. Making it checks the flags, and reads no data."""

    def __init__(self, given: Namespace) -> None:
        if bool(given.table) == bool(given.x):
            raise ConfigurationError("give either a table, such as FILE.csv, or arrays with --x.")
        if given.table and Address.parse(given.table).path.suffix.lower() in arrays.SUFFIXES:
            raise ConfigurationError(f"{given.table} is no table. Give arrays as --x and --y.")
        self.is_table = bool(given.table) or (not given.y and tables.is_table(given.x))
        given.x = given.x or given.table
        if given.valid_x and given.valid is not None:
            raise ConfigurationError("give --valid or --valid-x, not both.")
        wanted, output = options.given_in(given), Destination(given.output)
        # Progress is always kept, so that a stop loses nothing.
        self._is_progress_temporary = not wanted.get("resume") and "save_progress" not in wanted
        wanted.setdefault("save_progress", _progress_path(output.path, given.start))
        if str(wanted["save_progress"]).lower() == "none":
            wanted["save_progress"] = None
        progress = wanted["save_progress"]
        if progress and Destination(progress).path == output.path:
            raise ConfigurationError("--output and --save-progress need two files, to resume.")
        if progress and given.start:
            arrays.refuse_overwriting(Address(Path(progress)), Address(Path(given.start)))
        resumes_table = self.is_table and progress and wanted.get("resume")
        if resumes_table and (old := _settings_before_format_5(progress)):
            wanted |= migration.flags_of_table_run(old, wanted)
            given.algo = given.algo or str(old.get("algo"))
            given.valid = 0.1 if given.valid is None and not given.valid_x else given.valid
        given.algo = given.algo or "rmsprop"
        self._given, self._wanted, self._output = given, wanted, output
        self._written = [Address(Path(path)) for path in (output.path, progress) if path]
        self._is_writer = rank_and_size()[0] == 0 or wanted.get("distributed") is False

    def run(self) -> None:
        earlier = self._progress_files()
        try:
            with ExitStack() as stack:
                if self.is_table:
                    self._on_table()
                else:
                    self._on_arrays(stack)
        except KeyboardInterrupt as stop:
            if self._is_writer:
                stop.args = (self._how_to_go_on(earlier),)
            raise

    def _on_arrays(self, stack: ExitStack) -> None:
        given = self._given
        tables.refuse_flags(given)
        data, valid = (self._arrays(prefix, stack) for prefix in ("", "valid_"))
        self._check_outputs()
        if bool(given.layers) == bool(given.start):
            raise ConfigurationError(
                "give either --layers for a new model, or --from for a saved one."
            )
        if given.start:
            net = self._saved_model()
        else:
            net = new_model(given, _kind_for(given, data.get("y")), weighted="weights" in data)
        self._finetune(net, data, tuple(valid.values()) or given.valid, self._wanted)
        stack.close()
        if self._is_writer:
            self._save(net)
            if sys.stdout.isatty():
                print(printable(f"Saved {given.output}. {_last_validation(net.history)}"))

    def _on_table(self) -> None:
        given = self._given
        for text in filter(None, (given.x, given.valid_x)):
            for output in self._written:
                arrays.refuse_overwriting(output, Address.parse(text))
        self._check_outputs()
        if given.layers and given.start:
            raise ConfigurationError(
                "--layers is part of the model that --from names; leave it out."
            )
        net = self._saved_model() if given.start else None
        parts = self._table_parts(net._state if net else None)
        data = parts.of(tables.file_of(given.x, given))
        valid = parts.of(given.valid_x) if given.valid_x else {}
        if not net:
            given.layers = given.layers or _LAYERS_FOR_TABLES
            net = new_model(given, str(parts.kind), weighted=bool(given.weights), prepare=True)
        elif parts.kind != net._state.kind.lower():
            net = _as_classifier(net)
        x, wanted = data["x"], dict(self._wanted)
        if self._is_writer:
            kind, (rows, columns) = type(net).__name__.lower(), x.shape
            what = f"{'an' if kind[0] == 'a' else 'a'} {kind} on {rows:,} rows"
            print(f"Training {what} of {columns} input column(s).", file=sys.stderr)
            if wanted.get("progress") in (None, "auto") and not sys.stderr.isatty():
                wanted["callback"] = _log_epoch
        self._finetune(net, data, tuple(valid.values()) or given.valid, wanted)
        if self._is_writer:
            self._save(net)
            print(printable(f"{_score(net, data, valid)}Saved {given.output}."))

    def _table_parts(self, start: ModelState | None) -> TableParts:
        """Return what splits the tables for the model that ``--from`` names, or for a new one."""
        given, wanted = self._given, self._wanted
        for flag in (flag for flag in ("y", "valid_y", "valid_weights") if getattr(given, flag)):
            raise ConfigurationError(
                f"--{flag.replace('_', '-')} is for arrays. In a table, --target and --weights "
                "name columns."
            )
        if given.valid_x and not tables.is_table(given.valid_x):
            raise ConfigurationError("with a table, --valid-x is a table too, such as FILE.csv.")
        kind = start.kind.lower() if start and not _has_open_kind(start) else given.kind
        memory = memory_defaults(wanted.get("memory_budget"), wanted.get("scratch_dir"))
        is_on_host = devices.resolve(given.device, torch.float32) == devices.HOST
        budget = memory["memory_budget"] if is_on_host else None
        buffering = BufferConfig.within(budget, memory["scratch_dir"])
        uses_targets = algorithms.named(given.algo).uses_targets
        return TableParts(start, kind, buffering, uses_targets=uses_targets)

    def _save(self, net: models.Model) -> None:
        """Save the model. The one that it started from is kept, and unasked progress is not."""
        path, start = self._output.path, self._given.start
        if start and Address(path).overwrites(Address(Path(os.path.expanduser(start)))):
            move_aside(path)
        net.save(path)
        if self._is_progress_temporary:
            self._wanted["save_progress"].unlink(missing_ok=True)

    def _finetune(
        self, net: models.Model, data: Mapping[str, Any], valid: Any, wanted: dict[str, Any]
    ) -> None:
        if isinstance(by_label := wanted.get("class_weight"), options.Pairs):
            wanted["class_weight"] = _by_label(by_label, data.get("y"))
        train, valid = (self._windowed(net, x) for x in (tuple(data.values()), valid))
        net.finetune(train, valid, self._given.algo, **wanted)

    def _windowed(self, net: models.Model, parts: Any) -> Any:
        """Return the parts as windows with their targets, if the flags or the model say so."""
        given, saved = self._given, net._state.preprocessor.window
        if given.window is None and not saved:
            if given.lookahead is not None:
                raise ConfigurationError("--lookahead needs --window.")
            return parts
        if not isinstance(parts, tuple):
            return parts
        is_flat = len(net._state.network.layers[0].output_shape) == 1
        size, step, lookahead = (saved.size, saved.step, saved.lookahead) if saved else (0, 1, 0)
        size = size if given.window is None else given.window
        cut = size, step, lookahead if given.lookahead is None else given.lookahead, is_flat
        x, *rest = parts
        return recordings([x], None, *cut), *(recordings([x], [y], *cut)[1] for y in rest)

    def _check_outputs(self) -> None:
        for address in self._written:
            require_model_name(address.path)
        if self._is_writer:
            self._output.check()

    def _arrays(self, prefix: str, stack: ExitStack) -> dict[str, Any]:
        """Open the training data's arrays by name, or with ``valid_`` the validation's."""
        given, parts = self._given, ("x", "y", "weights")
        texts = {part: text for part in parts if (text := getattr(given, prefix + part))}
        expected = [part for part in parts if getattr(given, part)]
        if texts and list(texts) != expected:
            flags = " and ".join(f"--valid-{part}" for part in expected)
            raise ConfigurationError(
                f"the validation data must have the parts of the training data: {flags}."
            )
        return {part: arrays.read_input(text, self._written, stack) for part, text in texts.items()}

    def _saved_model(self) -> models.Model:
        given = self._given
        budget, folder = self._wanted.get("memory_budget"), self._wanted.get("scratch_dir")
        net = models.load(given.start, given.device, budget, scratch_dir=folder)
        may_change_kind = self.is_table and given.kind != "autoencoder"
        is_kind_open = may_change_kind and _has_open_kind(net._state)
        for name in _MODEL_ARGUMENTS if is_kind_open else ("kind", *_MODEL_ARGUMENTS):
            if getattr(given, name, None) is not None:
                raise ConfigurationError(
                    f"--{name} is part of the model that --from names; leave it out."
                )
        if net._state.weighted != bool(given.weights):
            wanted_flag = "with" if net._state.weighted else "without"
            raise ConfigurationError(f"the model that --from names trains {wanted_flag} --weights.")
        return net

    def _progress_files(self) -> dict[Path, tuple[int, int]]:
        """Return the progress files that there are, each with a stamp that a save changes."""
        if not (template := self._wanted.get("save_progress")):
            return {}
        path = Path(os.path.expanduser(template))
        paths = path.parent.glob(path.name.replace("{}", "?*")) if "{}" in path.name else [path]
        return {x: (x.stat().st_ino, x.stat().st_mtime_ns) for x in paths if x.is_file()}

    def _how_to_go_on(self, earlier: Mapping[Path, tuple[int, int]]) -> str:
        now, resumes = self._progress_files(), self._wanted.get("resume")
        saved = [x for x, stamp in now.items() if resumes or stamp != earlier.get(x)]
        if not saved:
            return "No progress was saved."
        flags = "" if resumes else " with --resume"
        if "{}" in str(self._wanted["save_progress"]):
            flags += " and that file as --save-progress"
        return (
            f"Progress is saved in {max(saved)}. To go on, run the same command{flags or ' again'}."
        )


def _progress_path(output: Path, start: str | None) -> Path:
    """Return where progress is kept by default. It is never the file that training starts from."""
    stem = output.name.removesuffix(".gz").removesuffix(".pkl")
    path = output.with_name(f"{stem}-progress.pkl")
    is_start = start and Address(path).overwrites(Address(Path(os.path.expanduser(start))))
    return output.with_name(f"{stem}-progress-2.pkl") if is_start else path


def _has_open_kind(model: ModelState) -> bool:
    """Return whether the model is a regressor only because it has not seen any targets yet."""
    is_plain = len(model.losses) == 1 and model.losses[0].is_one_of("mse")
    return model.kind == "Regressor" and is_plain and OUTPUT in model.open_widths


def _settings_before_format_5(progress: Any) -> dict[str, Any] | None:
    """Return the settings of the run in a progress file, if an earlier release began it."""
    with suppress(CheckpointError, OSError), open_saved(progress, verify=False) as saved:
        if saved.run and saved.run.left_out.is_migrated:
            return saved.run.settings
    return None


def _as_classifier(net: models.Model) -> models.Model:
    """Return a classifier with the layers of a regressor whose output is still open."""
    state = net._state
    layers = [*(spec.as_dict() for spec in state.network.specs[:-1]), "auto"]
    names = "device", "dtype", "standardize", "prepare", "memory_budget", "scratch_dir"
    kept = {name: getattr(state, name) for name in names}
    classifier = models.Classifier(layers, None, state.weighted, state.seed, **kept)
    return classifier.load(net, strict=False)


def _log_epoch(row: Mapping[str, Any]) -> None:
    stage = f"stage {row['stage']}, " if row["stage"] > 1 else ""
    print(stage + epoch_line(row), file=sys.stderr)


def _by_label(weights: Mapping[str, Any], targets: Any) -> dict[Any, Any]:
    """Return weights by the labels that their texts stand for."""
    is_text = targets is None or _dtype(targets).kind not in "biuf"
    return {text if is_text else options.value(text): x for text, x in weights.items()}


def _dtype(targets: Any) -> Any:
    return targets.dtypes.iloc[0] if hasattr(targets, "iloc") else targets.dtype


def _kind_for(given: Namespace, targets: Any) -> str:
    """Return the kind of model that an array of targets calls for."""
    if targets is None:
        return "autoencoder" if algorithms.named(given.algo).uses_targets else "regressor"
    if given.kind:
        return str(given.kind)
    state = models.Regressor(given.layers, device="cpu")._state
    has_one_column = len(targets.shape) == 1 or targets.shape[-1:] == (1,)
    if targets.dtype.kind in "USO":
        return "classifier"
    if OUTPUT not in state.open_widths:
        return "classifier" if has_one_column and state.output_size > 1 else "regressor"
    if has_one_column and targets.dtype.kind in "biu":
        raise ConfigurationError(
            "whole numbers may be labels or quantities. With an output of auto, give --kind."
        )
    return "regressor"


def _last_validation(history: list[dict[str, Any]]) -> str:
    own = [row for row in history if row["call"] == history[-1]["call"]]
    best = next((row for row in reversed(own) if row.get("best")), own[-1])
    found = ", ".join(f"{name} {value:.4g}" for name, value in (best["valid"] or {}).items())
    return f"Validation after epoch {best['epoch']}: {found}." if found else ""


def _score(net: Any, data: Mapping[str, Any], valid: Mapping[str, Any]) -> str:
    """Return a sentence with the saved model's score on the validation rows."""
    parts = list(valid.values())
    if net._state.preprocessor.window or not algorithms.named(net.chosen["algo"]).uses_targets:
        return f"{_last_validation(net.history)} ".lstrip()
    if not parts:
        if not (share := net.chosen.get("valid")):
            return "All rows trained, so there is no validation score. "
        rows = hold_out(share, len(data["x"]), net._state.seed)[1].all_rows()
        parts = [part.take(rows, axis=0) for part in data.values()]
    name = "accuracy" if net._state.is_classifier else "R^2"
    return f"Validation {name} {net.score(*parts):.3f}, on {len(parts[0]):,} rows. "
