"""The public classes. Keywords end here: below this file there are only checked options."""

import copy
import io
import os
import types
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray

from . import devices
from .datasets.examples import Examples, Inputs
from .errors import DataError, MismatchError
from .files import contents
from .files.atomic import Destination
from .files.contents import PathOrFile
from .network.graph import Network
from .network.layers import Layer
from .network.losses import Loss, LossFunction
from .network.parameters import Parameter
from .network.specs import parse_layers
from .network.state import ModelState, parse_dtype
from .optim.rules import RULES
from .options import checks, parsing
from .planning.inference import InferencePlan, plan_inference
from .planning.plan import Plan
from .planning.stages import make_stages
from .running.calls import Calls, Epochs
from .running.inference import Inference
from .running.run import Losses, Run
from .storage.store import Store
from .training.job import plan_without_data

Self = TypeVar("Self", bound="Model")

_THEANETS_STOPPING = {"validate_every": 10, "patience": 5, "min_improvement": 0}


class _OnClassOrInstance:
    """A method whose first argument is the instance if called on one, else the class."""

    def __init__(self, function: Callable[..., "Model"]) -> None:
        self._function = function

    def __get__(self, instance: object, owner: type) -> Callable[..., "Model"]:
        return types.MethodType(self._function, owner if instance is None else instance)


class Model:
    """What regressors and classifiers share. ``docs/models.rst`` describes the arguments."""

    _kind: ClassVar[str]
    _default_loss: ClassVar[str]
    _output_activation: ClassVar[str]

    def __init__(
        self,
        layers: Any,
        loss: str | LossFunction | None = None,
        weighted: bool = False,
        rng: Any = 13,
        *,
        device: str | torch.device = "auto",
        dtype: Any = "float32",
        standardize: bool = False,
        memory_budget: int | str | None = None,
        scratch_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        seed, precision = checks.checked("rng", rng, checks.seed), parse_dtype(dtype)
        self._calls = Calls()
        self._state = ModelState(
            kind=self._kind,
            network=Network.build(parse_layers(layers, self._output_activation), precision, seed),
            loss=Loss.parse(self._default_loss if loss is None else loss),
            weighted=checks.checked("weighted", weighted, checks.flag),
            seed=seed,
            dtype=precision,
            standardize=checks.checked("standardize", standardize, checks.flag),
            device=devices.resolve(device, precision),
            **_memory_defaults(memory_budget, scratch_dir),
        )

    @property
    def layers(self) -> list[Layer]:
        return list(self._state.network.layers)

    @property
    def params(self) -> list[Parameter]:
        return self._state.network.params

    @property
    def history(self) -> list[dict[str, Any]]:
        """One plain dict for each epoch that the model has been trained."""
        return self._state.history

    @property
    def device(self) -> torch.device:
        return self._state.device

    def find(self, layer: str | int, param: str | int) -> Parameter:
        """A parameter, by names or indices: ``find("hid1", "w")`` is ``find(1, 0)``."""
        return self._state.network.find(layer, param)

    def set_loss(self, loss: str | LossFunction) -> None:
        self._state.loss = Loss.parse(loss)

    def pretrain(
        self: Self, train: Any = None, valid: Any = None, algo: str = "layerwise", **options: Any
    ) -> Self:
        """Train stage by stage. Without data, do so first in the next training call."""
        parsed = parsing.parse(algo, options, RULES)
        if train is not None:
            if self._calls.has_request_begun:  # It failed, and this call takes its place.
                self._calls.set_request(None)
            self._calls.train(self._state, parsed, train, valid)
        elif valid is not None:
            raise DataError("pretrain was given validation data but no training data.")
        else:
            make_stages(self._state.network, parsed)  # So that mistakes show at this call.
            self._calls.set_request(parsed)
        return self

    def finetune(
        self: Self, train: Any, valid: Any = None, algo: str = "rmsprop", **options: Any
    ) -> Self:
        """Train the whole net."""
        self._calls.train(self._state, parsing.parse(algo, options, RULES), train, valid)
        return self

    def train(self, train: Any, valid: Any = None, algo: str = "rmsprop", **options: Any) -> Losses:
        """Train with any ``algo``, and return the last training and validation losses."""
        return self._calls.train(
            self._state, parsing.parse(algo, _THEANETS_STOPPING | options, RULES), train, valid
        )

    def itertrain(
        self, train: Any, valid: Any = None, algo: str = "rmsprop", **options: Any
    ) -> Epochs:
        """Yield the training losses and the latest validation losses after each epoch.

        Closing the generator saves progress, frees the stage and leaves the current weights.
        """
        parsed = parsing.parse(algo, _THEANETS_STOPPING | options, RULES)
        return self._calls.start(self._state, Run(self._state, parsed, train, valid), train, valid)

    def plan(self, algo: str = "rmsprop", rows: int | None = None, **options: Any) -> Plan:
        """What a run on ``rows`` rows would hold, without data and without allocating."""
        rows = checks.checked("rows", rows, checks.optional(checks.whole(1)))
        return plan_without_data(self._state, parsing.parse(algo, options, RULES), rows)

    def evaluate(self, data: Any) -> dict[str, float]:
        """The validation losses of the current weights."""
        examples = Examples(self._state, data, "", self._state.weighted)
        return self._inference().evaluate(examples)

    def _inference(self) -> Inference:
        self._calls.require_no_waiting_request()
        return Inference(self._state)

    def _scored(self, x: Any, y: Any, w: Any) -> Examples:
        return Examples(self._state, (x, y) if w is None else (x, y, w), "", w is not None)

    def to(self: Self, device: str | torch.device, memory_budget: int | str | None = None) -> Self:
        """Move the model, and return it. A budget, if given, replaces the model's."""
        self._relocate(device, memory_budget, None)
        return self

    def _relocate(self, device: Any, memory_budget: object, scratch_dir: object) -> InferencePlan:
        """Changes nothing unless the model will fit."""
        state, previous = self._state, self._state.device
        changes = {k: v for k, v in _memory_defaults(memory_budget, scratch_dir).items() if v}
        changes["device"] = devices.resolve(device or previous, state.dtype)
        self._calls.close_open_run()
        plan = plan_inference(replace(state, **changes))
        vars(state).update(changes)
        if any(param.place for param in self.params):
            plan.settle(state)
        devices.empty_cache(previous)
        return plan

    def save(self, path_or_file: PathOrFile) -> None:
        """Write a model file. A name that ends in ``.gz`` is compressed."""
        self._calls.require_no_waiting_request()
        if isinstance(path_or_file, str | os.PathLike):
            contents.save(Destination(path_or_file), self._state)
        else:
            contents.require_binary(path_or_file, "write")
            contents.save(path_or_file, self._state)

    @_OnClassOrInstance
    def load(
        self: Any,
        path_or_file: PathOrFile,
        device: str | torch.device | None = None,
        memory_budget: int | str | None = None,
        *,
        scratch_dir: str | os.PathLike[str] | None = None,
        best: bool = False,
    ) -> "Model":
        """On the class, read a new model. On a model, read the file into it and return it."""
        if isinstance(self, type):
            model = load(
                path_or_file, device or "auto", memory_budget, scratch_dir=scratch_dir, best=best
            )
            if getattr(self, "_kind", model._kind) != model._kind:
                raise MismatchError(f"the file holds a {model._kind}; use layerwise.load.")
            return model_from_state(model._state, self) if self is not Model else model
        # Opened first, because closing an open run may save over the same path.
        with contents.open_saved(path_or_file) as saved:
            saved.require_same_layers(self._state)
            if best:
                saved.prefer_best_weights()
            plan = self._relocate(device, memory_budget, scratch_dir)
            saved.load_into(self._state, lambda param: plan.place_of(param, self._state))
        self._calls.set_request(None)
        return cast(Model, self)

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        self.save(file)
        file.seek(0)
        return load, (file,)

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        for name, value in vars(self).items():
            if name not in ("_state", "_calls"):
                setattr(twin, name, copy.deepcopy(value, memo))
        twin._state, twin._calls = self._state.unmade_copy(), self._calls.copy()
        plan = plan_inference(twin._state)
        for theirs, ours in zip(twin.params, self.params, strict=True):
            if ours.place:
                theirs.values = Store.copy_of(ours.values, plan.place_of(theirs, twin._state))
        return twin


class Regressor(Model):
    """Maps rows of inputs to rows of real values."""

    _kind = "Regressor"
    _default_loss = "mse"
    _output_activation = "linear"

    def predict(self, x: Any, out: Any = None) -> Any:
        """A (rows, outputs) array: a new one, or ``out``, which may be an HDF5 dataset."""
        inputs = Inputs(self._state, x)
        return self._inference().outputs(inputs, lambda output: output.value, out)

    def score(self, x: Any, y: Any, w: Any = None) -> float:
        """R² about the mean of all the targets."""
        examples = self._scored(x, y, w)
        return self._inference().r_squared(examples)


class Classifier(Model):
    """Maps rows of inputs to labels, from 0 to one less than the size of the output layer."""

    _kind = "Classifier"
    _default_loss = "xe"
    _output_activation = "softmax"

    @property
    def classes(self) -> NDArray[np.int64]:
        return np.arange(self.layers[-1].size, dtype=np.int64)

    def predict(self, x: Any, out: Any = None) -> Any:
        """The most likely label of each row."""
        inputs = Inputs(self._state, x)
        return self._inference().labels(inputs, out)

    classify = predict

    def predict_proba(self, x: Any, out: Any = None) -> Any:
        inputs = Inputs(self._state, x)
        return self._inference().outputs(inputs, lambda output: output.value, out)

    def predict_logit(self, x: Any, out: Any = None) -> Any:
        """The output layer's values before its activation."""
        inputs = Inputs(self._state, x)
        return self._inference().outputs(inputs, lambda output: output.pre, out)

    def score(self, x: Any, y: Any, w: Any = None) -> float:
        """The share of rows, or of their weight, that get the right label."""
        examples = self._scored(x, y, w)
        return self._inference().accuracy(examples)


def _memory_defaults(memory_budget: object, scratch_dir: object) -> dict[str, Any]:
    size, folder = checks.optional(checks.size_in_bytes), checks.optional(checks.folder)
    return {
        "memory_budget": checks.checked("memory_budget", memory_budget, size),
        "scratch_dir": checks.checked("scratch_dir", scratch_dir, folder),
    }


def model_from_state(state: ModelState, cls: type[Model] | None = None) -> Model:
    model = object.__new__(
        cls or {kind._kind: kind for kind in (Regressor, Classifier)}[state.kind]
    )
    model._state, model._calls = state, Calls()
    return model


def load(
    path_or_file: PathOrFile,
    device: str | torch.device = "auto",
    memory_budget: int | str | None = None,
    *,
    scratch_dir: str | os.PathLike[str] | None = None,
    best: bool = False,
) -> Model:
    """Read a model or progress file, after checking its checksum. Runs no code from it.

    With ``best``, a file saved during a stage gives that stage's best weights, not its latest.
    ``pickle.dump`` names this function in its output, so it must stay importable from here.
    """
    defaults = _memory_defaults(memory_budget, scratch_dir)
    with contents.open_saved(path_or_file) as saved:
        if best:
            saved.prefer_best_weights()
        return model_from_state(saved.new_model(device, **defaults))
