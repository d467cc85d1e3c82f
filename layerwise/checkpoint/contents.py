"""Converts a model, and any run that is training it, to and from a file's header and tensors."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import torch
from numpy.typing import NDArray

from ..backend import devices
from ..core.errors import CheckpointError, MismatchError
from ..core.serialization import from_plain, plain_values, to_plain
from ..inference.settling import settle
from ..network.calibration import Calibration
from ..network.graph import Network
from ..network.losses import Loss
from ..network.parameters import Parameter
from ..network.seen_rows import SeenRows
from ..network.specs import MAX_WIDTH, LayerSpec, saved_layers
from ..network.state import AUTO, INPUT, MODEL_DTYPES, OUTPUT, ModelState
from ..planning.inference import plan_inference
from ..preprocess.preprocessor import Preprocessor
from ..storage.store import Place, Readable, Store, dtype_name
from ..storage.tiles import ALL_ROWS
from . import container, limits, migration, module_outputs
from .atomic import Destination
from .history_text import HistoryText
from .saved_run import SavedRun

KINDS = "Regressor", "Classifier", "Autoencoder"


def save(
    target: Destination | IO[bytes],
    model: ModelState,
    run: SavedRun | None = None,
    stage_stores: Mapping[str, Store] | None = None,
    history_text: HistoryText | None = None,
) -> None:
    """Write a model file, or a progress file if ``run`` and its stage's stores are given."""
    history = (history_text or HistoryText()).of(model.history)
    limits.require_few_losses(len(model.losses))
    for layer in model.network.module_layers:
        layer.warn_of_unkept_state()
    preprocessor, arrays = model.preprocessor.to_saved()
    header = {"model": _describe(model) | {"preprocessor": preprocessor}, "run": to_plain(run)}
    tensors = {f"model/{name}": values for name, values in model.weights.items()}
    tensors |= {f"scaling/{name}": Store(torch.from_numpy(x)) for name, x in arrays.items()}
    if model.calibration:
        tensors["calibration"] = Store(torch.from_numpy(model.calibration.scores))
    tensors |= {f"run/{name}": store for name, store in (stage_stores or {}).items()}
    if isinstance(target, Destination):
        with target.writing() as stream:
            container.write(stream, header, tensors, history)
        return
    try:
        container.write(target, header, tensors, history)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot write to {target!r}: {error}") from error


def _describe(model: ModelState) -> dict[str, Any]:
    return {
        "history": [],  # The container puts the rows here.
        "kind": model.kind,
        "subclass": model.subclass,
        "module_outputs": module_outputs.of(model),
        "layers": [spec.as_dict() for spec in model.network.specs],
        "losses": [
            {"name": loss.name, "is_custom": loss.is_custom, "options": loss.options}
            for loss in model.losses
        ],
        "weighted": model.weighted,
        "seed": model.seed,
        "dtype": dtype_name(model.dtype),
        "standardize": model.standardize,
        "prepare": model.prepare,
        "open_widths": sorted(model.open_widths),
        "has_trained_output": model.has_trained_output,
        "is_output_pending": model.is_output_pending,
        "seen": to_plain(model.seen),
        "calibrated_weights": model.calibration and model.calibration.weights,
        "new_layers": sorted(model.new_layers),
        "metadata": model.plain_metadata(),
        "chosen": plain_values(model.chosen),
    }


class Saved:
    """The contents of an open file: a ``model``, and in a progress file a ``run``.

    The model's weights stay in the file, and are read on demand.
    """

    def __init__(self, header: dict[str, Any], tensors: Mapping[str, Readable]) -> None:
        self._tensors = tensors
        self.model = self._read_model(header["model"])
        self._weights = self.model.weights  # ``prefer_best_weights`` leaves these as they are.
        self._module_outputs = module_outputs.checked(header["model"].get("module_outputs", {}))
        self.run = None if header["run"] is None else SavedRun.from_dict(header["run"])

    def _read_model(self, described: dict[str, Any]) -> ModelState:
        if described["kind"] not in KINDS:
            raise ValueError(f"it holds an unknown kind of model, {described['kind']!r}")
        dtype, seed = MODEL_DTYPES[described["dtype"]], int(described["seed"])
        network = Network.build(saved_layers(described["layers"]), dtype, seed)
        terms = described.get("losses") or [described["loss"]]  # Format 1 has one.
        limits.require_few_losses(len(terms))
        losses = tuple(_read_loss(loss, network) for loss in terms)
        for param in network.used_params:
            wanted = param.values.dtype
            param.values = self._tensor(f"model/{param.name}", param.values.shape)
            if param.values.dtype != wanted:
                raise ValueError(f"{param.name} is not of the model's dtype")
        if "preprocessor" not in described:
            described = described | migration.model_to_format_5(described, network, losses)
        preprocessor = Preprocessor.from_saved(described["preprocessor"], self._scaling_array)
        first, last, scored = network.layers[0], network.layers[-1], losses[0].output
        preprocessor.require_widths(first.size, last.size, network.by_output[scored].size)
        standardize = described["standardize"]
        return ModelState(
            kind=described["kind"],
            subclass=described.get("subclass") and str(described["subclass"]),
            network=network,
            losses=losses,
            weighted=bool(described["weighted"]),
            seed=seed,
            dtype=dtype,
            standardize=AUTO if standardize == AUTO else bool(standardize),
            prepare=bool(described.get("prepare")),
            open_widths=frozenset({INPUT, OUTPUT}).intersection(described.get("open_widths", ())),
            device=devices.HOST,
            preprocessor=preprocessor,
            has_trained_output=bool(described["has_trained_output"]),
            is_output_pending=bool(described["is_output_pending"]),
            seen=from_plain(SeenRows, described.get("seen", {})),
            calibration=self._calibration(described.get("calibrated_weights"), last.size),
            new_layers=frozenset(map(str, described.get("new_layers", ()))),
            history=[dict(row) for row in described["history"]],
            metadata=dict(described.get("metadata", {})),
            chosen=dict(described.get("chosen", {})),
        )

    def _calibration(self, weights: object, outputs: int) -> Calibration | None:
        if not (weights and (saved := self._tensors.get("calibration"))):
            return None
        if saved.shape[1:] != (outputs,) or saved.dtype != torch.float32:
            raise ValueError("its calibration does not fit its output")
        return Calibration(saved.read(ALL_ROWS, devices.HOST).numpy(), str(weights))

    def _scaling_array(self, name: str) -> NDArray[Any] | None:
        tensor = self._tensors.get(f"scaling/{name}")
        if tensor and not (len(tensor.shape) == 1 and tensor.shape[0] <= MAX_WIDTH):
            raise ValueError("its scaling does not fit its layers")
        return None if tensor is None else tensor.read(ALL_ROWS, devices.HOST).numpy()

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Readable:
        tensor = self._tensors.get(name)
        if tensor is None or tensor.shape != shape:
            raise CheckpointError(f"the file is damaged: it has no {name} of shape {shape}.")
        return tensor

    def prefer_best_weights(self) -> None:
        """If the file was saved during a stage, take its best weights in place of its latest."""
        if self.run is None or self.run.progress.finished:
            return
        for param in self.model.network.params:
            if f"run/spare/{param.name}" in self._tensors:
                param.values = self._tensor(f"run/spare/{param.name}", param.values.shape)

    def new_model(
        self,
        device: str | torch.device,
        memory_budget: int | None = None,
        scratch_dir: Path | None = None,
        modules: Mapping[str, torch.nn.Module] | None = None,
    ) -> ModelState:
        """Return a model that outlives the file. The ``modules`` get their saved weights."""
        device = devices.resolve(device, self.model.dtype)
        model = self._with_modules(modules or {})
        model = replace(model, device=device, memory_budget=memory_budget, scratch_dir=scratch_dir)
        plan = plan_inference(model)
        if modules:
            self.require_same_modules(model)
            self.load_into(model, lambda param: plan.place_of(param, model))
        settle(model, plan)
        return model

    def _with_modules(self, modules: Mapping[str, torch.nn.Module]) -> ModelState:
        """Return the saved model, built around the caller's ``modules``."""
        kinds = {spec.name: spec.kind for spec in self.model.network.specs if spec.form == "module"}
        missing = [f"{name!r}: {kind}(...)" for name, kind in kinds.items() if name not in modules]
        if missing:
            raise MismatchError(
                "files hold a module's tensors, but no code. Give new modules, as in "
                f"layerwise.load(path, modules={{{', '.join(missing)}}}), or build the model and "
                "call its load."
            )
        if strays := [name for name in modules if name not in kinds]:
            raise MismatchError(f"the file has no module {strays[0]!r}; it has {list(kinds)}.")
        if not modules:
            return self.model
        model = self.model.uninitialized_copy(modules)
        self.require_same_layers(model)
        return model

    def require_same_layers(self, model: ModelState) -> None:
        """Raise ``MismatchError`` unless ``model`` has the layers of the saved one."""
        for saved, own in zip(self.model.network.specs, model.network.specs, strict=False):
            if saved.form == own.form == "module":
                _require_same_tensors(saved, own)
        theirs, ours = self.model.outline(), model.outline()
        if theirs != ours:
            raise MismatchError(
                f"the file holds other layers: {theirs}, but this model is {ours}. Build the model "
                "with the file's layers, or use another file. load(..., strict=False) takes the "
                "layers that fit."
            )

    def require_same_modules(self, model: ModelState) -> None:
        """Raise ``MismatchError`` unless the modules of ``model`` compute as the saved ones did."""
        module_outputs.require_same(self._module_outputs, self._weights, model)

    def load_into(self, model: ModelState, place: Callable[[Parameter], Place]) -> None:
        """Copy the saved weights, preprocessor and history into ``model``.

        An uninitialized parameter is allocated where ``place`` says.
        """
        saved = self.model.weights
        for param in model.network.used_params:
            if param.place is None:
                param.values = Store.zeros(param.values.shape, model.dtype, place(param))
            param.store.fill(saved[param.name])
        model.adopt(replace(self.model, network=model.network, seed=model.seed))
        model.history[:] = self.model.history
        model.metadata.update(self.model.metadata | (model.metadata if self.run else {}))

    def restore(self, stage_stores: Mapping[str, Store]) -> None:
        """Fill the stores of a resumed stage, such as the optimizer's state, from the file."""
        # Before format 5, a module's Conv1D weights were not whitened. Their state starts at zero.
        has_modules = any(spec.form == "module" for spec in self.model.network.specs)
        may_lack = has_modules and self.run and self.run.left_out.is_migrated
        for name, store in stage_stores.items():
            if may_lack and name.startswith("state/") and f"run/{name}" not in self._tensors:
                continue
            if f"run/{name}" not in self._tensors:  # Nor was a head's best state kept.
                name = name.replace("spare head/", "head/")
            store.fill(self._tensor(f"run/{name}", store.shape))


def _require_same_tensors(saved: LayerSpec, own: LayerSpec) -> None:
    theirs, ours = ({name: shape for name, shape, _ in spec.tensors} for spec in (saved, own))
    for name in theirs | ours:
        if theirs.get(name) != ours.get(name):
            raise MismatchError(
                f"the module {own.name} is not the file's {saved.kind}: its {name} is "
                f"{ours.get(name, 'missing')}, and the file's is {theirs.get(name, 'missing')}."
            )


def _read_loss(described: dict[str, Any], network: Network) -> Loss:
    options = described.get("options", {})
    if not described["is_custom"]:
        return Loss.parse(described["name"], options, network)
    return replace(Loss.parse("mse", options, network), name=str(described["name"]), is_custom=True)
