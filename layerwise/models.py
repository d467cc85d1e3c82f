"""The public model classes, with saving, loading and export."""

import contextlib
import copy
import io
import os
import shutil
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray

from .api import growing, moving, pickling, summary
from .api.moving import memory_defaults
from .api.subclasses import overriding_class
from .api.trainable import Trainable
from .backend import devices
from .checkpoint import contents, migration
from .checkpoint.atomic import Destination
from .checkpoint.opening import PathOrFile, open_saved, require_binary
from .core import seeds
from .core.errors import (
    CheckpointError,
    ConfigurationError,
    DataError,
    MismatchError,
)
from .core.units import format_bytes
from .data import holding_out
from .data.fields import Inputs
from .data.sources.files.table_file import Names
from .export import formats, graph
from .export import inputs as export_inputs
from .inference import few_rows, generation
from .inference.stream import Stream
from .network.calibration import Calibration, stamp
from .network.graph import Network
from .network.layers.base import Layer
from .network.parameters import ModuleParameter, bytes_of, require_room_to_copy
from .network.residuals import Residuals
from .network.shapes import Shape, describe
from .network.state import INPUT, ModelState
from .options import checks
from .options.keywords import NoiseKeywords, Unpack
from .planning.inference import plan_inference
from .storage.store import Store
from .system.concurrency import MODULES
from .theanets.conversion import VERSIONS

Self = TypeVar("Self", bound="Model")

_COVERAGE = checks.real("a share between 0 and 1, such as 0.9", lambda value: 0 < value < 1)
_NOT_IN_FILES = "memory_budget", "is_seed_random", "deferred_pretraining", "has_deferred_begun"


class _OnClassOrInstance:
    """A method whose first argument is the instance if called on one, else the class."""

    def __init__(self, function: Callable[..., "Model"]) -> None:
        self._function = function

    def __get__(self, instance: object, owner: type) -> Callable[..., "Model"]:
        return types.MethodType(self._function, owner if instance is None else instance)


class Model(Trainable):
    """The base of all models. It adds files, export and copying to ``Trainable``."""

    def save(self, path_or_file: PathOrFile) -> None:
        """Write the model to a path or a binary file. A name that ends in ``.gz`` is compressed."""
        self._state.require_no_deferred_pretraining()
        self._state.require_widths([INPUT])
        self._state.network.require_unchanged_modules()
        if isinstance(path_or_file, str | os.PathLike):
            if Path(path_or_file).suffix.lower() in formats.SUFFIXES:
                raise ConfigurationError(f"save writes a pickle. For {path_or_file}, call export.")
            self._require_disk((destination := Destination(path_or_file)).path)
            contents.save(destination, self._state)
        else:
            require_binary(path_or_file, "write")
            if isinstance(path_or_file, io.BytesIO):
                self._require_memory("a file in memory")
            elif isinstance(name := getattr(path_or_file, "name", None), str):
                self._require_disk(Path(name))
            contents.save(path_or_file, self._state)

    @_OnClassOrInstance
    def load(
        self: Any,
        path_or_file: "PathOrFile | Model",
        device: str | torch.device | None = None,
        memory_budget: int | str | None = None,
        modules: Mapping[str, torch.nn.Module] | None = None,
        *,
        scratch_dir: str | os.PathLike[str] | None = None,
        best: bool = False,
        strict: bool = True,
        theanets_version: str | None = None,
    ) -> "Model":
        """Read a saved model, and return it.

        On the class, this makes a new model. On a model, it reads the file into that model, which
        must have the same layers. The other arguments are those of :func:`layerwise.load`.

        With ``strict=False``, a model reads a file or a model of any kind, and takes each layer
        that has the same name and shapes, unless one below it does not. It also takes the
        preparation and scaling of their inputs, which later training keeps. It logs what it left,
        and raises if no layer fits.
        """
        if not checks.checked("strict", strict, checks.flag) and isinstance(self, type):
            raise ConfigurationError("strict=False fills a model. Build one, and call its load.")
        if strict and isinstance(path_or_file, Model):
            raise ConfigurationError("to take another model's layers, give strict=False.")
        version = _checked_version(theanets_version)
        if isinstance(self, type):
            arguments = cast(PathOrFile, path_or_file), device or "auto", memory_budget, modules
            return _new_model(self, *arguments, scratch_dir, best, version)
        if modules:
            raise ConfigurationError("this model has its modules already; leave out modules=.")
        source = path_or_file._state if isinstance(path_or_file, Model) else path_or_file
        settings = device, memory_budget, scratch_dir, best, strict, version
        moving.load_into(self._state, source, *settings)
        return cast(Model, self)

    def encode(self, x: Any, layer: str | int | Layer, out: Any = None) -> Any:
        """Return one layer's output for each row, in a new array or in ``out``."""
        return self._output(x, growing.named_layer(self._state, layer).out, out)

    def stream(self) -> Stream:
        """Return a callable that takes the next frames, and gives the outputs that they complete.

        Pieces may have any size, and the outputs joined are those of ``predict`` on the whole
        recording. It carries the model's window, its recurrent state and its convolutions' past.
        ``reset()`` starts anew. If a convolution looks ahead, ``flush()`` gives the last outputs.

        Example::

            live = layerwise.Regressor([x.shape[1], (16, "gru"), 1]).stream()
            outputs = [live(frame[None]) for frame in x]
        """
        return Stream(self._state, gives_labels=self._state.is_classifier)

    def widen(self: Self, layer: str | int | Layer, size: int) -> Self:
        """Return a model that predicts the same, with ``size`` units in a hidden ``layer``.

        It keeps the scaling, the labels and the history, and this model stays as it is. The layer
        may be dense, convolutional, recurrent or an embedding. Where new units would change the
        predictions, as below a norm, it raises ``ConfigurationError``.

        Example::

            net = layerwise.Regressor([x.shape[1], 16, y.shape[1]]).finetune((x, y))
            net = net.widen("hid1", 256).finetune((x, y))
        """
        return self._twin(lambda state: growing.widen(state, layer, size))

    def deepen(self: Self, after: str | int | Layer, size: int | None = None) -> Self:
        """As :meth:`widen`, but add a dense layer above ``after``, by default of the same width.

        It has the activation ``prelu``, and starts as the identity. The other layers keep their
        names, and the next ``pretrain`` has a stage only for each new layer.
        """
        return self._twin(lambda state: growing.deepen(state, after, size))

    def _twin(self: Self, grow: Callable[[ModelState], ModelState]) -> Self:
        """Return a model with this one's attributes, and what ``grow`` makes of its state."""
        self._state.require_widths()
        with MODULES:
            modules = copy.deepcopy(self._state.network.modules)
        view, weights = self._state.uninitialized_copy(modules), self._state.weights
        for param in view.network.used_params:
            if not isinstance(param, ModuleParameter):
                param.values = weights[param.name]
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _state=grow(view))
        return twin

    def to_torch(
        self, input_shape: Shape | None = None, *, prepared: bool = False
    ) -> torch.nn.Module:
        """Return a copy on the CPU that computes the last layer's output, scaling included.

        It needs only torch, and the classes of any modules of yours. ``input_shape``, that of one
        row, is for a recurrent layer that torch has no cell for.

        For a table of numbers it takes the rows that ``predict`` takes, and fills their gaps. It
        cannot convert text or dates, and then takes the rows that :meth:`prepared` gives. It warns
        of that, or raises if the dates were numbers, unless you give ``prepared=True``.
        """
        self._require_exportable(prepared)
        return graph.to_torch(self._state, graph.row_shape(self._state, input_shape))

    def export(
        self,
        path: str | os.PathLike[str],
        input_shape: Shape | None = None,
        *,
        prepared: bool = False,
    ) -> None:
        """Write what :meth:`to_torch` gives as ``NAME.onnx``, ``.pt2`` or ``.safetensors``."""
        self._require_exportable(prepared)
        suffix = os.path.splitext(checks.checked("path", path, checks.path))[1].lower()
        if suffix not in formats.SUFFIXES:
            raise ConfigurationError(
                f"end the name in .onnx, .pt2 or .safetensors, not in {suffix!r}."
            )
        shape = graph.row_shape(self._state, input_shape)
        if suffix == ".onnx":
            formats.save_onnx(self._state, path, shape)
        elif suffix == ".pt2":
            formats.save_program(self._state, path, shape)
        else:
            formats.save_safetensors(self._state, path)

    def prepared(self, x: Any) -> NDArray[Any]:
        """Return raw rows as the numbers that an export takes, and that an autoencoder returns."""
        return export_inputs.prepared(self._state, x)

    def _require_memory(self, what: str) -> None:
        require_room_to_copy(self._state.network.used_params, what)

    def _require_disk(self, path: Path) -> None:
        """Raise at once if the weights would fill the disk on which ``path`` lies."""
        size = bytes_of(self._state.network.used_params)
        with contextlib.suppress(OSError):  # Writing will name what is wrong with the path.
            disk = shutil.disk_usage(path.parent)
            # Some file systems report no size at all, and a pipe or a device takes no room.
            if disk.total and size > disk.free and (path.is_file() or not path.exists()):
                raise CheckpointError(
                    f"cannot write {path}: the weights take {format_bytes(size)}, but its disk has "
                    f"{format_bytes(disk.free)} free. Free space, or use another disk."
                )

    def _require_exportable(self, prepared: bool) -> None:
        self._state.require_no_deferred_pretraining()
        self._state.require_widths()
        self._require_memory("an export")
        export_inputs.check_columns(self._state, checks.checked("prepared", prepared, checks.flag))

    def __repr__(self) -> str:
        return summary.describe(self._state)

    def __reduce__(self) -> tuple[Any, ...]:
        state, file = self._state, io.BytesIO()
        state.network.require_unchanged_modules()
        self._require_memory("a pickle")
        contents.save(file, state)
        settings = {name: getattr(state, name) for name in _NOT_IN_FILES} | {
            "device": str(state.device),
            "scratch_dir": state.scratch_dir and str(state.scratch_dir),
        }
        # The caller's own pickle may hold the classes of the model and of its modules.
        cls, own = pickling.picklable_parts(self)
        arguments = cls, file.getvalue(), state.network.modules, settings
        losses = [pickling.carried(loss.function, self) for loss in state.losses]
        return unpickled, arguments, (own, losses), None, None, restore

    def __copy__(self: Self) -> Self:
        """Return a model with weights of its own, which shares this one's attributes."""
        own, losses = vars(self).values(), (loss.function for loss in self._state.losses)
        return copy.deepcopy(self, {id(x): x for x in (*own, *losses)})

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        with MODULES:  # First, as an attribute may hold one of them too.
            modules = copy.deepcopy(self._state.network.modules, memo)
        for name, value in vars(self).items():
            if name != "_state":
                setattr(twin, name, copy.deepcopy(value, memo))
        twin._state = self._state.uninitialized_copy(modules)
        plan = plan_inference(twin._state)
        originals = {param.name: param for param in self._state.network.used_params}
        for theirs in twin._state.network.used_params:
            if (ours := originals[theirs.name]).place and not theirs.place:
                theirs.values = Store.copy_of(ours.values, plan.place_of(theirs, twin._state))
        return twin


class Regressor(Model):
    """A model that maps rows of inputs to rows of real values."""

    _kind = "Regressor"
    _default_loss = "mse"
    _output_activation = "linear"

    def predict(
        self, x: Any, out: Any = None, *, return_std: bool = False, **noise: Unpack[NoiseKeywords]
    ) -> Any:
        """Return the outputs for ``x`` as a (rows, outputs) array.

        If ``out`` is given, it is filled and returned. It may be an HDF5 dataset. The options of
        dropout and noise, such as ``hidden_dropout=0.2``, act as in training, and each call draws
        anew unless it is given a seed as ``rng``. With ``return_std``, a model with ``loss="gll"``
        returns its means and its standard deviations.
        """
        if not checks.checked("return_std", return_std, checks.flag):
            return self._output(x, out=out, noise=noise)
        if out is not None or not (self._state.has_intervals and self._state.losses[0].variance):
            raise ConfigurationError(
                "return_std needs a model with loss='gll' whose last layer is the mean, and takes "
                "no out. For any regressor, predict_interval gives error bars."
            )
        both = self._inference(Inputs(self._state, x), noise=noise).with_spread([None])
        return both[..., 0], both[..., 1]

    def predict_interval(self, x: Any, coverage: float = 0.9) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return ``(lower, upper)``, between which each target lies with probability ``coverage``.

        That holds on average, for rows that are like those of the last validation or of
        :meth:`calibrate`. Under ``loss="gll"``, intervals are wider where the noise is larger.
        """
        found = self._with_interval(x, coverage)
        return found[..., 1], found[..., 2]

    def _with_interval(self, x: Any, coverage: float, out: Any = None) -> Any:
        """Return the prediction, the lower bound and the upper one, on a new last axis."""
        coverage = checks.checked("coverage", coverage, _COVERAGE)
        self._require_intervals()
        widths = self._state.require_calibration().quantiles(coverage)
        return self._inference(Inputs(self._state, x)).with_spread([-widths, widths], out)

    def calibrate(self, data: Any, *, target: Names = None) -> "Regressor":
        """Base the intervals on ``data``, which is given as for training. Returns the model.

        The model must never have trained on those rows. The result is saved with it, and holds
        until it trains again.
        """
        self._require_intervals()
        state, checked = self._state, self._opened(data, target)
        is_seen = holding_out.is_among(state.seen.samples, checked)
        if is_seen or state.seen.has_trained_on(holding_out.describe(checked)):
            raise DataError(
                "the model has trained on these rows, so their errors would make the intervals too "
                "narrow. Calibrate on other rows."
            )
        self._inference(checked.first.x).evaluate(checked, residuals := Residuals(state))
        state.calibration = Calibration(residuals.sorted_scores(), stamp(state.weights))
        return self

    def _require_intervals(self) -> None:
        self._state.require_widths()
        if not self._state.has_intervals:
            raise ConfigurationError("intervals need a first loss that reads the last layer.")

    def score(self, x: Any, y: Any = None, w: Any = None, *, target: Names = None) -> float:
        """Return the mean R² of the columns of ``y``, with optional weights ``w``.

        Without ``y``, ``x`` is a table that holds the model's targets, or those named ``target``.
        """
        inference, data = self._scored([x, y], w, target)
        return inference.r_squared(data)


class Autoencoder(Model):
    """A model that reconstructs its input rows through a code."""

    _kind = "Autoencoder"
    _default_loss = "mse"
    _output_activation = "linear"

    def _check_network(self, network: Network) -> None:
        first, last = network.layers[0], network.layers[-1]
        if first.output_shape != last.output_shape:
            raise ConfigurationError(
                f"layer {len(network.layers) - 1} ({last.name}): it gives "
                f"{describe(last.output_shape)}, but an autoencoder must give back the shape of "
                f"its input, {describe(first.output_shape)}."
            )
        if network.vocabulary:
            raise ConfigurationError("an autoencoder cannot give back ids. Use a Classifier.")

    def predict(self, x: Any, out: Any = None, **noise: Unpack[NoiseKeywords]) -> Any:
        """Return the reconstruction of each row, in a new array or in ``out``.

        It takes dropout, noise and ``rng`` as :meth:`Regressor.predict` does.
        """
        return self._output(x, out=out, noise=noise)

    def encode(self, x: Any, layer: str | int | Layer | None = None, out: Any = None) -> Any:
        """Return the code of each row: the output of ``layer``, by default the middle one."""
        return self._output(x, self._code(layer).out, out)

    def decode(self, z: Any, layer: str | int | Layer | None = None, out: Any = None) -> Any:
        """Return the reconstruction from codes ``z``, taken as the output of ``layer``."""
        index = self.layers.index(self._code(layer))
        codes = Inputs(self._state, z, "code", self._state.network.above(index))
        return self._inference(codes, index).output(self.layers[-1].out, out)

    def score(self, x: Any, w: Any = None) -> float:
        """Return the mean R² of the columns' reconstructions, with optional weights ``w``."""
        inference, data = self._scored([x], w)
        return inference.r_squared(data)

    def _code(self, layer: str | int | Layer | None) -> Layer:
        return growing.named_layer(self._state, len(self.layers) // 2 if layer is None else layer)


class Classifier(Model):
    """A model that maps rows of inputs to labels. Its output layer has a unit for each label.

    With ``loss="bce"``, a row may have several labels. Targets and predictions are then rows of 0
    and 1, and a row counts as right if all of it is.
    """

    _kind = "Classifier"
    _default_loss = "xe"
    _output_activation = "softmax"

    @property
    def classes(self) -> NDArray[Any]:
        """The label of each output: the sorted labels of its training, or else 0, 1, ..."""
        return self._state.preprocessor.labels(self.layers[-1].size)

    def predict(self, x: Any, out: Any = None, **noise: Unpack[NoiseKeywords]) -> Any:
        """Return the most likely label of each row, or of each of its time steps.

        If ``out`` is given, it is filled and returned. It takes dropout, noise and ``rng`` as
        :meth:`Regressor.predict` does, and so do the two methods below.
        """
        is_plain = out is None and not noise
        if is_plain and (found := few_rows.predicted(self._state, x, True)) is not None:
            return found
        return self._inference(Inputs(self._state, x), noise=noise).labels(out)

    classify = predict

    def predict_proba(self, x: Any, out: Any = None, **noise: Unpack[NoiseKeywords]) -> Any:
        """Return the probability of each of ``classes``, in a new array or in ``out``."""
        return self._output(x, out=out, noise=noise)

    def predict_logit(self, x: Any, out: Any = None, **noise: Unpack[NoiseKeywords]) -> Any:
        """Return the output layer's values before its activation, in a new array or in ``out``."""
        return self._output(x, self.layers[-1].pre, out, noise)

    def predict_sequence(
        self, labels: Any, steps: int, streams: int = 1, rng: Any = None
    ) -> Iterator[Any]:
        """Yield ``steps`` labels, each drawn at random given ``labels`` and those drawn since.

        With several ``streams``, each goes its own way, and a step is a list with a label for each.
        """
        self._state.require_no_deferred_pretraining()
        self._state.require_widths()
        start = generation.checked_labels(self._state, labels)
        steps = checks.checked("steps", steps, checks.whole(0))
        streams = checks.checked("streams", streams, checks.whole(1))
        if not isinstance(rng, np.random.RandomState | np.random.Generator):
            rng = seeds.generator(checks.checked("rng", rng, checks.seed))
        drawn = generation.continuations(self._state, start, steps, streams, rng)
        return (each.tolist() if streams > 1 else each.item() for each in drawn)

    def score(self, x: Any, y: Any = None, w: Any = None, *, target: Names = None) -> float:
        """Return the accuracy: the share of rows, or of their weights ``w``, labelled right.

        Without ``y``, ``x`` is a table that holds the model's targets, or those named ``target``.
        """
        inference, data = self._scored([x, y], w, target)
        return inference.accuracy(data)


CLASSES = {kind._kind: kind for kind in (Regressor, Classifier, Autoencoder)}


def model_from_state(state: ModelState, cls: type[Model] | None = None) -> Model:
    """Wrap ``state`` in its public class, or in ``cls``, without calling ``__init__``."""
    model = object.__new__(cls or CLASSES[state.kind])
    model._state, state.subclass = state, overriding_class(type(model))
    return model


def _modules_by_name(given: Any) -> dict[str, torch.nn.Module]:
    named: dict[str, Any] = dict(given.items()) if hasattr(given, "items") else {"": None}
    if not all(isinstance(module, torch.nn.Module) for module in named.values()):
        raise checks.Expected("a dict from the names of layers to torch.nn.Modules")
    return named


# Pickles name this function, ``restore`` and ``load``, so all must stay importable from here.
def unpickled(
    cls: type[Model], file: bytes, modules: dict[str, torch.nn.Module], settings: dict[str, Any]
) -> Model:
    """Return the model that ``pickle.dump`` wrote, less a device or a folder that is missing."""
    for module in modules.values():
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.is_cpu and tensor.is_shared():  # multiprocessing sends the sender's memory.
                tensor.data = tensor.data.clone()
    folder = settings["scratch_dir"]
    folder = Path(folder) if folder and os.path.isdir(folder) else None
    with open_saved(io.BytesIO(file)) as saved:
        device: str | torch.device = "auto"
        with contextlib.suppress(ConfigurationError):
            device = devices.resolve(settings["device"], saved.model.dtype)
        state = saved.new_model(device, settings["memory_budget"], folder, modules)
    vars(state).update({name: settings[name] for name in _NOT_IN_FILES})
    if state.deferred_pretraining:
        state.deferred_pretraining = migration.deferred_call(state.deferred_pretraining)
    return model_from_state(state, cls)


def restore(model: Model, parts: tuple[Any, list[Any]]) -> None:
    pickling.restore(model, parts)


def load(
    path_or_file: PathOrFile,
    device: str | torch.device = "auto",
    memory_budget: int | str | None = None,
    modules: Mapping[str, torch.nn.Module] | None = None,
    *,
    scratch_dir: str | os.PathLike[str] | None = None,
    best: bool = False,
    theanets_version: str | None = None,
) -> Model:
    """Return the model in a model file, a progress file or a pickle of theanets'.

    It compares the checksum of our own files first, and runs no code from any file.

    :param path_or_file: A path or a binary file, gzipped or not.
    :param device: Any torch device. ``"auto"`` takes CUDA, then MPS, then the CPU.
    :param memory_budget: The most memory on the device, in bytes or as ``"4GB"``.
    :param modules: A new ``torch.nn.Module`` for each layer that was one, by the layer's name.
    :param scratch_dir: The folder for what does not fit in memory.
    :param best: From a file saved during a stage, take the stage's best weights, not its latest.
    :param theanets_version: The version that wrote a pickle of theanets', such as ``"0.7.3"``. It
        is needed only for a ``mut1`` layer, which 0.7.0 computed differently.
    """
    arguments = device, memory_budget, modules, scratch_dir, best
    return _new_model(Model, path_or_file, *arguments, _checked_version(theanets_version))


def _checked_version(given: object) -> str | None:
    check = checks.optional(checks.one_of(*VERSIONS))
    return cast(str | None, checks.checked("theanets_version", given, check))


def _new_model(
    cls: type[Model],
    path_or_file: PathOrFile,
    device: str | torch.device,
    memory_budget: int | str | None,
    modules: Mapping[str, torch.nn.Module] | None,
    scratch_dir: str | os.PathLike[str] | None,
    best: bool,
    theanets_version: str | None,
) -> Model:
    """Return the file's model as a ``cls``. ``Model`` stands for the class that the file names."""
    defaults = memory_defaults(memory_budget, scratch_dir)
    defaults["modules"] = checks.checked("modules", modules, checks.optional(_modules_by_name))
    with open_saved(path_or_file, or_theanets=True, theanets_version=theanets_version) as saved:
        if getattr(cls, "_kind", kind := saved.model.kind) != kind:
            raise MismatchError(f"the file holds a {kind}; use layerwise.load.")
        if cls in (Model, *CLASSES.values()):
            saved.model.require_plain_class()
        if best:
            saved.prefer_best_weights()
        state = saved.new_model(device, **defaults)
    return model_from_state(state, None if cls is Model else cls)
