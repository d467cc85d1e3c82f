"""Writes a stage's result as a model of its own, while its temporary head still exists."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..checkpoint import contents
from ..checkpoint.atomic import Destination
from ..checkpoint.opening import open_saved
from ..core.errors import CheckpointError, ConfigurationError, warn
from ..network.calibration import Calibration, stamp
from ..network.growing import pinned_specs, with_layers
from ..network.layers.arranging import Stretch
from ..network.layers.base import Input, Layer
from ..network.losses import hidden_layers
from ..network.parameters import ModuleParameter
from ..network.shapes import Fixed
from ..network.specs import LayerSpec
from ..network.state import ModelState
from ..planning.job import Job
from .progress_path import move_aside
from .workspace import Workspace


class KeptStages:
    """The folder in which a call keeps its stages. Making it checks that they can be written."""

    def __init__(self, folder: str, job: Job) -> None:
        if not job.stages[0].algorithm.compares_depths:
            raise ConfigurationError(
                f"keep_stages is for algo='layerwise', whose stages are models of the targets, and "
                f"not for {job.algo!r}. Leave it out, and save the model afterwards."
            )
        self._folder, self._job = Path(os.path.expanduser(folder)).absolute(), job
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            message = f"keep_stages cannot make the folder {folder}: {error.strerror}."
            raise ConfigurationError(message) from error
        Destination(self._path(1)).check()

    def warn_of_missing(self, ended: int) -> None:
        """Name the first of the stages that have ``ended`` already, and whose file is not there."""
        paths = (self._path(number) for number in range(1, ended + 1))
        if not self._job.model.new_layers and (
            gone := next((x for x in paths if not x.exists()), None)
        ):
            warn(f"{gone} cannot be written: its stage ended before this call resumed the run.")

    def write(self, workspace: Workspace, calibration: Calibration | None) -> None:
        model = workspace.model
        if model.new_layers and not workspace.stage.is_last:  # All its stages have one depth.
            return
        if not workspace.stage.is_last:
            model = _model_of(workspace, self._job.train.first.x.shape)
            model.calibration = calibration and replace(calibration, weights=stamp(model.weights))
        depth = len(hidden_layers(model.losses, model.network))
        path = self._path(depth if model.new_layers else workspace.stage.number)
        if path.exists() and not _has_same_start(path, model):
            move_aside(path)
        contents.save(Destination(path), model)

    def _path(self, number: int) -> Path:
        return self._folder / f"stage-{number}.pkl"


def _has_same_start(path: Path, model: ModelState) -> bool:
    """Return whether the file holds these very weights, or an earlier end of the same run."""
    with contextlib.suppress(CheckpointError), open_saved(path, verify=False) as saved:
        is_this_run = (
            saved.model.history and saved.model.history == model.history[: len(saved.model.history)]
        )
        return bool(is_this_run) or stamp(saved.model.weights) == stamp(model.weights)
    return False


def _model_of(workspace: Workspace, row_shape: Fixed) -> ModelState:
    """Return a model of the stage's layers and head. It shares their weights."""
    model = workspace.model
    upper = (layer for layer in workspace.network.layers if not isinstance(layer, Input))
    last = model.network.layers[-1].name
    layers = [*workspace.frozen.layers, *upper]
    if not any(f"{last}:out" in layer.inputs for layer in layers):  # ``predict`` gives the last.
        layers.sort(key=lambda layer: layer.name == last)
    specs = _saved_specs(layers, model.network.shapes(row_shape), row_shape)
    modules = {
        _plain(name): x
        for name, x in (workspace.frozen.modules | workspace.network.modules).items()
    }
    kept = replace(with_layers(model, specs, modules), is_output_pending=False)
    weights = {_plain(param.name): param.values for layer in layers for param in layer.used_params}
    for param in kept.network.used_params:
        if not isinstance(param, ModuleParameter):
            param.values = weights[_plain(param.name)]
    return kept


def _saved_specs(
    layers: list[Layer], shapes: Mapping[str, Fixed], row_shape: Fixed
) -> list[LayerSpec]:
    """Return specs that need neither the targets nor the names that only heads may have."""
    specs, renamed = [layers[0].spec], {x.out: f"{_plain(x.name)}:out" for x in layers}
    for layer, spec in zip(layers[1:], pinned_specs(layers[1:]), strict=True):
        inputs = tuple(renamed.get(name, name) for name in layer.inputs)
        spec = replace(spec, name=_plain(spec.name), inputs=inputs)
        if isinstance(layer, Stretch):
            wanted = shapes[f"{spec.partner}:out"]
            if shapes.get(layer.inputs[0], ())[:-1] == wanted[:-1]:
                renamed[layer.out] = inputs[0]
                continue
            if None in spec.shape:  # Only the data says how its lengths relate.
                specs[0] = replace(specs[0], shape=row_shape)
            spec = replace(spec, shape=wanted, partner=None)
        specs.append(spec)
    return specs


def _plain(name: str) -> str:
    return name.replace(":", " ")
