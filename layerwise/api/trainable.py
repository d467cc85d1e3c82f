"""The base of the models: building, training and applying them. Below it, options are checked."""

import copy
import inspect
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, ClassVar, Literal, TypeVar

import torch
from numpy.typing import NDArray

from .. import algorithms
from ..algorithms import ALGORITHMS
from ..backend import devices
from ..checkpoint.limits import require_few_losses
from ..core.errors import ConfigurationError, DataError, unknown
from ..data.examples import Examples
from ..data.fields import Inputs
from ..data.fitting.fit import SHARE
from ..data.opening import open_data
from ..data.parts import DataSpec, split_parts
from ..data.sources.buffers import BufferConfig
from ..data.sources.files.table_file import is_file
from ..data.sources.recordings import require_window
from ..data.streams import Data
from ..data.table_parts import TableParts, inputs_of, is_table
from ..distributed.group import ProcessGroup
from ..inference import few_rows
from ..inference.predictor import Predictor
from ..network.graph import Network
from ..network.layers.base import Layer
from ..network.losses import OPTION_NAMES, Loss, LossFunction, LossKeywords
from ..network.parameters import Parameter
from ..network.shapes import fixed
from ..network.specs import (
    checked_shape,
    modules_in,
    parse_layers,
    with_variance_layer,
    without_auto,
)
from ..network.state import AUTO, INPUT, OUTPUT, ModelState, parse_dtype
from ..optim.rules import RULES
from ..options import checks, parsing
from ..options.groups import RunOptions
from ..options.help import with_options
from ..options.keywords import TrainingKeywords, Unpack
from ..planning.plan import Plan
from ..planning.planner import plan_without_data
from ..planning.stages import make_stages
from ..theanets import old_names
from ..training import calls
from ..training.run import Epochs, Losses, Run
from . import moving
from .subclasses import overriding_class

Self = TypeVar("Self", bound="Trainable")

_THEANETS_STOPPING = {"validate_every": 10, "patience": 5, "min_improvement": 0.0}


class Trainable:
    """A network with its losses, seed, device and history."""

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
        standardize: bool | Literal["auto"] = "auto",
        prepare: bool = False,
        memory_budget: int | str | None = None,
        scratch_dir: str | os.PathLike[str] | None = None,
        **loss_options: Unpack[LossKeywords],
    ) -> None:
        """Build the model. Its weights are made when they are first needed.

        :param layers: Input, hidden layers and output, as in ``[784, (256, "tanh"), 10]``.
            A layer may name a form, as in ``(64, "lstm")``; the manual's page on layers lists them.
            The first and the last may be ``"auto"``, to take their width from the training data.
        :param loss: A name, or a function from outputs and targets to unreduced losses.
        :param weighted: Whether training data is ``(x, y, weights)``.
        :param rng: The seed of weights, heads, row order and noise.
        :param device: Any torch device. ``"auto"`` takes CUDA, then MPS, then the CPU.
        :param dtype: ``"float32"`` or ``"float64"``.
        :param standardize: With ``"auto"``, the first ``pretrain`` or ``finetune`` of a new model
            scales the inputs and targets as suits the data, unless their range has a meaning. With
            ``True``, any first training call learns each column's mean and spread.
        :param prepare: Standardize, and also learn to read a raw table: text, categories and
            booleans become one-hot, dates become numbers, and gaps are filled and marked. Labels
            may be any values.
        :param memory_budget: The most memory on the device, in bytes or as ``"4GB"``.
        :param scratch_dir: The folder for what does not fit in memory.
        :param loss_options: As for :meth:`add_loss`.

        Example::

            net = layerwise.Regressor([20, 256, (128, "tanh"), 3])
        """
        if not hasattr(self, "_kind"):
            raise ConfigurationError("build a Regressor, a Classifier or an Autoencoder.")
        seed, precision = checks.checked("rng", rng, checks.seed), parse_dtype(dtype)
        layers, are_open = without_auto(layers)
        form = old_names.loss(loss, {})[0]
        is_binary = isinstance(form, str) and form.lower() == "bce"
        specs = parse_layers(
            old_names.layers(layers), "logistic" if is_binary else self._output_activation
        )
        modules, names = modules_in(layers, specs), [spec.name for spec in specs]
        is_gaussian = isinstance(form, str) and form.lower() == "gll"
        if is_gaussian and "covar" not in names and not loss_options.get("covar_name"):
            specs = with_variance_layer(specs)
        try:
            network = Network.build(specs, precision, seed, modules)
        except ConfigurationError as error:
            if not any(are_open):
                raise
            advice = "A layer that needs a certain width cannot go with 'auto', which is 2 for now."
            raise ConfigurationError(*error.args, advice) from error.__cause__
        if not any(are_open):
            self._check_network(network)
        prepare = checks.checked("prepare", prepare, checks.flag)
        is_scaled = checks.checked("standardize", standardize, checks.auto_or_flag)
        if strays := [name for name in loss_options if name not in OPTION_NAMES]:
            known = [*inspect.signature(Trainable).parameters, *OPTION_NAMES]
            raise ConfigurationError(unknown("argument", strays[0], set(known) - {"loss_options"}))
        self._state = ModelState(
            kind=self._kind,
            subclass=overriding_class(type(self)),
            network=network,
            losses=(self._loss(loss, dict(loss_options), network),),
            weighted=checks.checked("weighted", weighted, checks.flag),
            seed=seed,
            is_seed_random=rng is None,
            dtype=precision,
            standardize=AUTO if is_scaled is None else is_scaled or prepare,
            prepare=prepare,
            open_widths=frozenset(itertools.compress((INPUT, OUTPUT), are_open)),
            device=devices.resolve(device, precision),
            **moving.memory_defaults(memory_budget, scratch_dir),
        )

    def _check_network(self, network: Network) -> None:
        pass

    def _loss(self, given: Any, options: dict[str, Any], network: Network) -> Loss:
        form, options = old_names.loss(given, options)
        return Loss.parse(self._default_loss if form is None else form, options, network)

    @property
    def layers(self) -> list[Layer]:
        """From the input to the output. Each has ``name``, ``params`` and ``output_shape``."""
        self._state.require_widths()
        return list(self._state.network.layers)

    @property
    def params(self) -> list[Parameter]:
        """A handle on each parameter that training changes."""
        self._state.require_widths()
        return self._state.network.params

    @property
    def num_params(self) -> int:
        """The number of values in ``params``."""
        return sum(param.size for param in self.params)

    @property
    def history(self) -> list[dict[str, Any]]:
        """One plain dict for each epoch that the model has been trained."""
        return self._state.history

    @property
    def chosen(self) -> Mapping[str, Any]:
        """The options of the last training call: those that were given, and those that it chose."""
        return MappingProxyType(copy.deepcopy(self._state.chosen))

    @property
    def metadata(self) -> dict[str, Any]:
        """A dict of your own JSON values, such as a sample rate. Files and exports keep it."""
        return self._state.metadata

    @metadata.setter
    def metadata(self, values: Mapping[str, Any]) -> None:
        self._state.metadata = replace(self._state, metadata=dict(values)).plain_metadata()

    @property
    def device(self) -> torch.device:
        """Where it computes."""
        return self._state.device

    def find(self, layer: str | int, param: str | int) -> Parameter:
        """Return a parameter, by names or indices: ``find("hid1", "w")`` is ``find(1, 0)``."""
        network = self._state.network
        is_output = network.layer(layer) is network.layers[-1]
        self._state.require_widths([INPUT, OUTPUT] if is_output else [INPUT])
        return network.find(layer, param)

    def set_loss(self, loss: Any = None, **options: Any) -> None:
        """Make this the only loss. It takes the options of :meth:`add_loss`."""
        state, new = self._state, self._loss(loss, options, self._state.network)
        if new != state.losses[0] and (new.variance or state.losses[0].variance):
            state.calibration = None  # Under "gll", its errors count in predicted deviations.
        state.losses = (new,)

    def add_loss(self, loss: Any = None, **options: Any) -> None:
        """Add a loss: a name such as ``"mse"``, or a function of outputs and targets.

        ``weight`` multiplies it, and ``output_name`` names the output that it reads, by default the
        last. ``"gll"`` also takes ``mean_name``, ``covar_name`` and ``covar_eps``, and ``"mmd"``
        takes ``kernel``.
        """
        require_few_losses(len(self._state.losses) + 1)
        self._state.losses += (self._loss(loss, options, self._state.network),)

    @with_options(RULES, algorithms=ALGORITHMS)
    def pretrain(
        self: Self,
        train: Any = None,
        valid: Any = None,
        algo: str = "layerwise",
        *,
        target: str | Sequence[str] | None = None,
        **options: Unpack[TrainingKeywords],
    ) -> Self:
        """Train the hidden layers stage by stage, each under a temporary head. Returns the model.

        It chooses the options that you leave out, and :attr:`chosen` has them afterwards. Its
        stages are short, so follow it with :meth:`finetune`. Without data it only records the
        request, and the next training call runs it first.

        :param train: ``(x, y)``, or ``(x, y, weights)`` for a weighted model; for an autoencoder,
            ``x``. Each may be an array, a tensor, a DataFrame or an HDF5 dataset. It may also be a
            ``Dataset``, a loader of such batches, or a callable that returns one. Or it is one
            table: a DataFrame, a CSV, Parquet or Excel file, or a :func:`layerwise.table`.
        :param valid: Data like ``train``, or a share of ``train`` to hold out, such as 0.1. By
            default a share is held out, unless ``epochs`` is given.
        :param algo: ``"layerwise"`` fits the targets. ``"pretrain"`` reconstructs the input, and
            needs none; nor does ``"rbm"``, which trains logistic layers as Boltzmann machines.
            ``"local"`` trains all layers at once, with no gradient between them.
            ``"sample"`` sets the weights to rows of the data. ``subalgo`` picks the update rule.
        :param target: The column of a table to predict, or several. By default, the model's own.

        Example::

            net = layerwise.Regressor([x.shape[1], 256, 128, y.shape[1]])
            net.pretrain((x, y))
        """
        parsed = _parsed(algo, TrainingKeywords(**options), "pretrain", has_data=train is not None)
        if train is not None:
            train, valid = self._from_tables(parsed, train, valid, target)
            if self._state.has_deferred_begun:  # It failed, and this call takes its place.
                self._state.defer_pretraining(None)
            calls.train_to_end(self._state, parsed, train, valid)
        elif valid is not None or target is not None:
            given = "a target" if valid is None else "validation data"
            raise DataError(f"pretrain was given {given} but no training data.")
        else:
            make_stages(self._state, parsed)  # So that mistakes show at this call.
            self._state.defer_pretraining(parsed)
        return self

    @with_options(RULES, algorithms=ALGORITHMS)
    def finetune(
        self: Self,
        train: Any,
        valid: Any = None,
        algo: str = "rmsprop",
        *,
        target: str | Sequence[str] | None = None,
        **options: Unpack[TrainingKeywords],
    ) -> Self:
        """Train the whole net. Returns the model, whose ``history`` has a row for each epoch.

        It chooses the options that you leave out, and :attr:`chosen` has them afterwards.

        :param train: ``(x, y)``, or ``(x, y, weights)`` for a weighted model; for an autoencoder,
            ``x``. Each may be an array, a tensor, a DataFrame or an HDF5 dataset. It may also be a
            ``Dataset``, a loader of such batches, or a callable that returns one. Or it is one
            table: a DataFrame, a CSV, Parquet or Excel file, or a :func:`layerwise.table`.
        :param valid: Data like ``train``, or a share of ``train`` to hold out, such as 0.1. By
            default a share is held out, unless ``epochs`` is given.
        :param algo: The update rule, such as ``"rmsprop"``, ``"adam"`` or ``"sgd"``.
        :param target: The column of a table to predict, or several. By default, the model's own.

        Example::

            net = layerwise.Regressor([x.shape[1], 256, 128, y.shape[1]])
            net.finetune((x, y))
        """
        parsed = _parsed(algo, TrainingKeywords(**options), "finetune")
        calls.train_to_end(self._state, parsed, *self._from_tables(parsed, train, valid, target))
        return self

    @with_options(RULES, _THEANETS_STOPPING, algorithms=ALGORITHMS)
    def train(
        self,
        train: Any,
        valid: Any = None,
        algo: str = "rmsprop",
        *,
        target: str | Sequence[str] | None = None,
        **options: Unpack[TrainingKeywords],
    ) -> Losses:
        """Train with any ``algo``, and return the last training and validation losses.

        This is theanets' call, and has theanets' defaults: it chooses nothing, scales nothing
        unless the model has ``standardize=True``, validates every tenth epoch, and has a patience
        of 5.

        :param train: ``(x, y)``, or ``(x, y, weights)`` for a weighted model; for an autoencoder,
            ``x``. Each may be an array, a tensor, a DataFrame or an HDF5 dataset. It may also be a
            ``Dataset``, a loader of such batches, or a callable that returns one. Or it is one
            table: a DataFrame, a CSV, Parquet or Excel file, or a :func:`layerwise.table`.
        :param valid: Data like ``train``, or a share of ``train`` to hold out, such as 0.1.
            Without it, the training data decides when to stop, and gives the second losses.
        :param algo: Any that :meth:`pretrain` or :meth:`finetune` takes.
        :param target: The column of a table to predict, or several. By default, the model's own.

        Example::

            net = layerwise.Regressor([x.shape[1], 256, 128, y.shape[1]])
            training, validation = net.train((x, y), valid=0.1, epochs=5, learning_rate=1e-3)
            print(validation["loss"])
        """
        parsed = _parsed(algo, TrainingKeywords(**options), chooser=None)
        train, valid = self._from_tables(parsed, train, valid, target)
        return calls.train_to_end(self._state, parsed, train, valid)

    @with_options(RULES, _THEANETS_STOPPING, algorithms=ALGORITHMS)
    def itertrain(
        self,
        train: Any,
        valid: Any = None,
        algo: str = "rmsprop",
        *,
        target: str | Sequence[str] | None = None,
        **options: Unpack[TrainingKeywords],
    ) -> Epochs:
        """As :meth:`train`, but yield the training and the latest validation losses each epoch.

        Closing the generator saves progress, frees the stage and leaves the current weights.

        Example::

            net = layerwise.Regressor([x.shape[1], 256, 128, y.shape[1]])
            for training, validation in net.itertrain((x, y), epochs=5, learning_rate=1e-3):
                print(training["loss"])
        """
        parsed = _parsed(algo, TrainingKeywords(**options), chooser=None)
        train, valid = self._from_tables(parsed, train, valid, target)
        run = Run(self._state, self._state.draft(), parsed, train, valid)
        run.is_iterated = True
        return calls.start(self._state, run, train, valid)

    @with_options(RULES, algorithms=ALGORITHMS)
    def plan(
        self,
        algo: str = "rmsprop",
        rows: int | None = None,
        *,
        input_shape: tuple[int, ...] | None = None,
        valid: bool | float = False,
        **options: Unpack[TrainingKeywords],
    ) -> Plan:
        """Work out the memory that a run on ``rows`` rows would take, without data or allocation.

        It takes the ``algo`` and the options of :meth:`pretrain` or :meth:`finetune`, and chooses
        the others as they would. The result prints as a table, below the options.
        ``input_shape`` is that of one row, where the layers leave its length or size open.
        ``valid`` is ``True`` if the call will be given validation data, or the share that it will.

        Example::

            net = layerwise.Regressor([8192, 4096, 1025], memory_budget="1GiB")
            print(net.plan("layerwise", momentum=0.9))
        """
        self._state.require_widths()
        shape = checks.checked("input_shape", input_shape, checks.optional(checked_shape))
        rows = checks.checked("rows", rows, checks.optional(checks.whole(1)))
        valid = valid if isinstance(valid, bool) else checks.checked("valid", valid, SHARE)
        chooser = "pretrain" if checks.word(algo) not in RULES else "finetune"
        parsed = _parsed(algo, TrainingKeywords(**options), chooser, has_data=False)
        return plan_without_data(self._state, parsed, rows, shape and fixed(shape), valid)

    def _from_tables(
        self, options: RunOptions, train: Any, valid: Any, target: Any
    ) -> tuple[Any, Any]:
        """Return the training and validation data, with each whole table split into its parts."""
        if target is None and not (is_file(train) or is_file(valid)):
            return train, valid
        with ProcessGroup(options.sharing.distributed is True).propagating_errors():
            memory = [stage.memory for stage in (options.default_stage, *options.first_stages)]
            uses_targets = algorithms.named(options.algo).uses_targets
            parts = TableParts.for_model(self._state, target, memory, uses_targets=uses_targets)
            if is_file(train) or target is not None:
                train = parts.as_tuple(train)
            return train, parts.as_tuple(valid) if is_table(valid) else valid

    def evaluate(self, data: Any, *, target: str | Sequence[str] | None = None) -> dict[str, float]:
        """Return the mean losses on ``data``, which is given as for training, without noise."""
        checked = self._opened(data, target)
        return self._inference(checked.first.x).evaluate(checked)

    def _opened(self, data: Any, target: Any) -> Data:
        """Open data that is given as for training."""
        if is_file(data) or target is not None:
            self._state.require_widths()
            data = TableParts.for_model(self._state, target).as_tuple(data)
        opened = open_data(self._spec(self._state.losses, self._state.weighted), data)
        require_window(self._state.preprocessor.window, opened.first.x.source)
        return opened

    def feed_forward(self, x: Any) -> dict[str, NDArray[Any]]:
        """Return every layer's output for ``x``, by name: ``in:out``, ``hid1:pre`` and so on."""
        return self._inference(Inputs(self._state, x)).all_outputs()

    def _output(
        self,
        x: Any,
        name: str | None = None,
        out: Any = None,
        noise: Mapping[str, Any] | None = None,
    ) -> Any:
        is_plain = name is None and out is None and not noise
        if is_plain and (found := few_rows.predicted(self._state, x, False)) is not None:
            return found
        inference = self._inference(Inputs(self._state, x), noise=noise)
        return inference.output(name or self._state.network.layers[-1].out, out)

    def _inference(
        self, inputs: Inputs, start: int = 0, noise: Mapping[str, Any] | None = None
    ) -> Predictor:
        self._state.require_no_deferred_pretraining()
        predictor = Predictor(self._state, inputs, start)
        if noise:
            predictor.perturb(*parsing.parse_noise(old_names.renamed(noise)))
        return predictor

    def _spec(self, losses: Sequence[Loss], weighted: bool) -> DataSpec:
        self._state.require_widths()
        return DataSpec(self._state, losses, weighted, BufferConfig.of(self._state))

    def _scored(self, parts: list[Any], w: Any, target: Any = None) -> tuple[Predictor, Examples]:
        """Open data for a score, which is on the last output whatever the losses are."""
        x, has_targets = parts[0], any(part is not None for part in parts[1:])
        if has_targets and target is not None:
            raise ConfigurationError("give either y, or target= to name its column in x.")
        if is_file(x) and has_targets:
            parts = [inputs_of(self._state, x), *parts[1:]]
        elif is_file(x) or (len(parts) > 1 and not has_targets):
            self._state.require_widths()
            found = TableParts.for_model(self._state, target, needs_weights=False).of(x)
            w = found.pop("weights", w)
            parts = list(found.values())
        name = "bce" if self._state.is_classifier and not self._state.has_labels else "mse"
        plain = [Loss(name=name, output=self.layers[-1].out)]
        spec = self._spec(plain, w is not None)
        data = Examples(spec, split_parts(spec, parts if w is None else [*parts, w]))
        return self._inference(data.x), data

    def to(self: Self, device: str | torch.device, memory_budget: int | str | None = None) -> Self:
        """Move the model, and return it. A budget, if given, replaces the model's."""
        moving.move(self._state, device, memory_budget)
        return self


def _parsed(
    algo: object,
    keywords: Mapping[str, Any],
    chooser: str | None,
    has_data: bool = True,
) -> RunOptions:
    """Check a call's keywords. With data, the other processes must hear of a mistake too.

    Callers pass ``TrainingKeywords(**options)``, which is how Jedi finds what to complete.
    """
    is_shared = has_data and keywords.get("distributed", True) is True
    with ProcessGroup(is_shared).propagating_errors():
        defaults = None if chooser else _THEANETS_STOPPING
        algo, given = old_names.options(algo, keywords)
        return parsing.parse(algo, given, RULES, defaults, chooser=chooser, algorithms=ALGORITHMS)
