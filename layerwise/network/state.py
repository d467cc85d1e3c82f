"""The state of a model, behind its public class."""

import hashlib
import json
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..core.errors import ConfigurationError, DataError, MismatchError, unknown, warn
from ..options import checks
from ..options.groups import RunOptions
from ..preprocess.preprocessor import Preprocessor
from ..preprocess.scaling import Scale, Units
from ..storage.store import DISK, HOST, Place, Readable, dtype_name, host_bytes
from ..system.concurrency import Lock
from .calibration import Calibration, stamp
from .carried import CarriedRule
from .graph import Network
from .layers.base import Layer
from .losses import Loss
from .parameters import ModuleParameter
from .seen_rows import SeenRows
from .specs import checked_width

INPUT, OUTPUT = "input", "output"
AUTO = "auto"
_LEARNED = (
    *("network", "open_widths", "seed", "standardize", "prepare", "preprocessor", "chosen"),
    *("has_trained_output", "is_output_pending", "seen", "calibration", "new_layers"),
)
MODEL_DTYPES = {"float32": torch.float32, "float64": torch.float64}


@dataclass(frozen=True)
class RunningStage:
    """What inference must know while a stage holds the weights: the stage's budget, the bytes that
    it holds between batches, and its place for the layers that it does not train."""

    budget_bytes: int
    held_bytes: int
    idle_place: Place


@dataclass(kw_only=True)
class ModelState:
    """Everything that makes up a model: its network, losses, settings and history.

    ``open_widths`` are the sides whose size is "auto" and still unknown. The network has a stand-in
    there.
    """

    kind: str
    subclass: str | None = None  # The caller's class, if it has methods in place of ours.
    network: Network
    losses: tuple[Loss, ...]
    weighted: bool
    seed: int
    is_seed_random: bool = False
    dtype: torch.dtype
    standardize: bool | str  # Or ``AUTO``.
    prepare: bool = False
    open_widths: frozenset[str] = frozenset()
    device: torch.device
    memory_budget: int | None = None
    scratch_dir: Path | None = None
    running_stage: RunningStage | None = None
    preprocessor: Preprocessor = field(default_factory=Preprocessor)
    has_trained_output: bool = False  # After an epoch on targets, its units and classes are final.
    is_output_pending: bool = False  # Whether the last call stopped short of the output layer.
    seen: SeenRows = field(default_factory=SeenRows)
    calibration: Calibration | None = None
    new_layers: frozenset[str] = frozenset()  # Those that have grown since it was last finetuned.
    history: list[dict[str, Any]] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)  # The caller's own.
    chosen: dict[str, Any] = field(default_factory=dict)  # The options of the last call.
    # From ``pretrain()`` without data. The next training call runs it first.
    deferred_pretraining: RunOptions | None = None
    has_deferred_begun: bool = False
    carried_rule: CarriedRule | None = None  # If set, the rule goes on from the last call.
    open_run: "weakref.ref[Any] | None" = field(default=None, init=False)
    inference_plans: dict[Any, Any] = field(default_factory=dict, init=False)
    # Held to move the weights, and by a prediction that may take the whole budget.
    turn: Lock = field(default_factory=Lock, init=False)

    @property
    def is_classifier(self) -> bool:
        return self.kind == "Classifier"

    @property
    def has_labels(self) -> bool:
        """Whether each row has one class. Under "bce", a classifier's rows may have several."""
        return self.is_classifier and not self.losses[0].is_one_of("bce")

    @property
    def always_scales(self) -> bool:
        """Whether the caller has asked for scaling, so that it does not depend on the call."""
        return self.standardize is True or self.prepare

    @property
    def scales_inputs(self) -> bool:
        return self.always_scales or self.preprocessor.input_scale is not None

    @property
    def has_targets_to_scale(self) -> bool:
        """Whether the scale of the targets is still to be learned, and could be applied.

        A bounded output could not reach standardized targets, and distributions and signs must stay
        what they are.
        """
        last = self.network.layers[-1]
        return (
            not (self.preprocessor.target_scale or self.is_classifier or self.has_trained_output)
            and self.losses[0].output == last.out
            and all(x.spec.activation == "linear" for x in self.network.origins(last.out))
            and not any(loss.is_one_of("xe", "kl", "hinge", "bce") for loss in self.losses)
        )

    @property
    def is_autoencoder(self) -> bool:
        return self.kind == "Autoencoder"

    @property
    def output_size(self) -> int:
        """The width of the output that its first loss reads."""
        return self.network.by_output[self.losses[0].output].size

    @property
    def spare_place(self) -> Place:
        """Where a copy of weights or state can wait without counting against the budget."""
        is_tight = self.memory_budget and self.device == Place().device
        return Place.named(DISK if is_tight else HOST, self.device, self.scratch_dir)

    def draft(self) -> "ModelState":
        """Return a copy that a call may fit to its data. It shares the weights and the history."""
        return replace(self)

    def adopt(self, draft: "ModelState") -> None:
        """Take over all that a draft may have learned from its data or from a file."""
        if draft.network is not self.network:
            self.inference_plans.clear()
        vars(self).update({name: getattr(draft, name) for name in _LEARNED})

    def note_epoch(self, uses_targets: bool, is_last_stage: bool, is_staged: bool) -> None:
        self.new_layers = self.new_layers if is_staged else frozenset()
        self.has_trained_output |= uses_targets
        self.is_output_pending = not (uses_targets and is_last_stage)

    def defer_pretraining(self, options: RunOptions | None) -> None:
        """Set the pretraining that the next training call runs first, or clear it with None."""
        self.deferred_pretraining, self.has_deferred_begun = options, False

    def require_no_deferred_pretraining(self) -> None:
        if self.deferred_pretraining and not self.has_deferred_begun:
            raise DataError(
                "pretrain() was called without data and has not run yet. Call finetune or train "
                "with data first."
            )

    def require_trained_output(self) -> None:
        """Raise if pretraining has left the output layer as it started. During a run, warn."""
        if not self.is_output_pending:
            return
        last = self.network.layers[-1]
        has_matrix = any(x.is_matrix and not isinstance(x, ModuleParameter) for x in last.params)
        if not (has_matrix and self.has_starting_weights([last])):
            return
        message = (
            f"pretraining has not reached the output layer {last.name}, so the model cannot "
            "predict yet. Call finetune first, or resume the pretraining if it was stopped."
        )
        if not self.running_stage:
            raise ConfigurationError(message)
        warn(message)

    def require_plain_class(self) -> None:
        """Raise if the model was saved from a subclass, and is about to lose its methods."""
        if name := self.subclass:
            raise MismatchError(
                f"the file holds a {name}, a class of yours, whose methods are not in the file. As "
                f"a plain {self.kind} it could predict something else. Call {name}.load(path), "
                f"where {name} derives from layerwise.{self.kind}, or pickle.load if pickle.dump "
                "wrote the file from a layerwise model."
            )

    def require_widths(self, sides: Collection[str] = (INPUT, OUTPUT)) -> None:
        if side := min(self.open_widths.intersection(sides), default=None):
            data = "data with targets" if side == OUTPUT else "data"
            raise ConfigurationError(
                f"the {side} layer's size is 'auto', and is not known until the model has been "
                f"trained on {data}. Train it, or give a number."
            )

    def resize(self, side: str, size: int) -> None:
        """Give an open side its width. Weights whose shape stays the same keep their values."""
        specs, index = list(self.network.specs), 0 if side == INPUT else -1
        size = checks.checked(f"the {side} layer's size", size, checked_width)
        specs[index] = replace(specs[index], size=size)
        if side == OUTPUT and self.losses[0].variance == f"{specs[-2].name}:out":
            specs[-2] = replace(specs[-2], size=size)
        network = Network.build(specs, self.dtype, self.seed, self.network.modules)
        old = {param.name: param.values for param in self.network.used_params}
        for param in (x for x in network.used_params if not isinstance(x, ModuleParameter)):
            if old[param.name].shape == param.values.shape:
                param.values = old[param.name]
        self.network, self.open_widths = network, self.open_widths - {side}
        self.inference_plans.clear()

    def require_usable_losses(self) -> None:
        """Raise if a loss cannot take standardized targets, or is a callable that a file lost."""
        for loss in self.losses:
            if loss.is_one_of("kl", "hinge", "bce") and self.scale_of(loss.output):
                raise ConfigurationError(
                    f"this model standardizes its targets, which the loss {loss.name!r} cannot "
                    "take. Build a new model with that loss."
                )
            if loss.is_custom and loss.function is None:
                raise ConfigurationError(
                    f"this model was trained with the callable loss {loss.name!r}, and files hold "
                    "no code. Give it again with set_loss(...), and any others with add_loss(...)."
                )

    def dtype_of(self, output: str) -> torch.dtype:
        """Return the dtype of this output in the caller's units."""
        scale = self.scale_of(output)
        return torch.float64 if scale and scale.needs_float64 else self.dtype

    def scale_of(self, output: str) -> Scale | None:
        """Return the scale between the caller's units and the network's for this output, if any."""
        first, last = self.network.layers[0], self.network.layers[-1]
        if output == first.out:
            return self.preprocessor.input_scale
        return self.preprocessor.target_scale if output in (last.out, last.pre) else None

    def scale_of_targets(self, output: str) -> Scale | None:
        """Return the scale with which this output's targets are loaded.

        A callable loss gets the caller's own values, and then so do the losses beside it.
        """
        is_callers = any(loss.is_custom and self.scale_of(loss.output) for loss in self.losses)
        return None if is_callers else self.scale_of(output)

    def variance_in_units(self, loss: Loss, raw: NDArray[Any]) -> NDArray[Any]:
        """Return the variance that "gll" makes of its layer's output, in the caller's units."""
        scale, variance = self.scale_of_targets(loss.output), raw.clip(loss.min_variance)
        return np.asarray(variance * scale.spread**2 if scale else variance)

    @property
    def has_intervals(self) -> bool:
        """Whether it is a regressor whose first loss compares its predictions with the targets."""
        return self.kind == "Regressor" and self.losses[0].output == self.network.outputs[0]

    def require_calibration(self) -> Calibration:
        """Return the calibration for its current weights, or raise with the reason for none."""
        if self.calibration and self.calibration.weights == stamp(self.weights):
            return self.calibration
        cause = "no call has validated these weights to its end"
        if self.calibration:
            cause = "the weights have changed since they were calibrated"
        elif self.seen.has_trained_on_validation:
            cause = "a call has trained on the rows of the last validation"
        raise DataError(
            f"the model has no intervals, because {cause}. Call calibrate(data) with rows that it "
            "has never trained on."
        )

    def with_units(self, losses: Sequence[Loss]) -> tuple[Loss, ...]:
        """Return the losses, each with the units of the output that it reads."""

        def units(output: str) -> Units | None:
            scale = self.scale_of(output)
            return Units(scale, not self.scale_of_targets(output)) if scale else None

        return tuple(replace(loss, units=units(loss.output)) for loss in losses)

    def has_starting_weights(self, layers: Iterable[Layer]) -> bool:
        """Return whether these layers are as the seed made them. A module's weights always are."""
        params = [x for layer in layers for x in layer.own_params if x.place]
        if not (params := [x for x in params if not isinstance(x, ModuleParameter)]):
            return True
        fresh = Network.build(self.network.specs, self.dtype, self.seed).used_params
        starts = {param.name: param.values for param in fresh}
        pairs = (zip(host_bytes(x.values), host_bytes(starts[x.name]), strict=True) for x in params)
        return all(own == start for tiles in pairs for own, start in tiles)

    @property
    def weights(self) -> dict[str, Readable]:
        return {param.name: param.values for param in self.network.used_params}

    def plain_metadata(self) -> dict[str, Any]:
        """Return a copy of the metadata, or raise if JSON would not give it back as it is."""

        def is_kept(value: object) -> bool:
            if isinstance(value, dict):
                return all(isinstance(k, str) and is_kept(v) for k, v in value.items())
            if isinstance(value, list | tuple):
                return all(map(is_kept, value))
            is_number = isinstance(value, int | float | np.integer | np.floating | np.bool_)
            return value is None or isinstance(value, str) or (is_number and abs(value) < np.inf)  # type: ignore[arg-type]

        for key in (key for key, value in self.metadata.items() if not is_kept({key: value})):
            raise ConfigurationError(
                f"metadata[{key!r}] cannot be saved. Use text for keys, and for values text, "
                "finite numbers, booleans, None, and lists and dicts of those."
            )
        return dict(json.loads(json.dumps(self.metadata, default=lambda number: number.item())))

    def outline(self) -> str:
        """Return a description of all that decides what it computes from its parameters."""
        layers = self.network.layers
        pairs = zip(layers[:1] + layers, layers, strict=False)
        return f"{self.kind}({', '.join(layer.outline(below.out) for below, layer in pairs)})"

    def uninitialized_copy(self, modules: Mapping[str, torch.nn.Module]) -> "ModelState":
        """Return a copy that shares nothing mutable, with weights from the seed and ``modules``."""
        network = Network.build(self.network.specs, self.dtype, self.seed, modules)
        own: dict[str, Any] = deepcopy({"history": self.history, "metadata": self.metadata})
        return replace(self, network=network, running_stage=None, **own)


def parse_dtype(dtype: Any) -> torch.dtype:
    """Return the torch dtype for a name, or for NumPy's or torch's own type."""
    name = getattr(dtype, "__name__", None) or dtype_name(dtype)
    if name not in MODEL_DTYPES:
        raise ConfigurationError(unknown("dtype", dtype, MODEL_DTYPES))
    return MODEL_DTYPES[name]


def digest(weights: dict[str, Readable]) -> str:
    """Return a checksum of the weights' bytes."""
    checksum = hashlib.sha256()
    for values in weights.values():
        for tile in host_bytes(values):
            checksum.update(tile)
    return checksum.hexdigest()
