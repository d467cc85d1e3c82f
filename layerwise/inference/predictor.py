"""Applies a model to any number of rows, a bounded number at a time."""

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..backend import devices, modes, transfers
from ..core.errors import ConfigurationError, DataError, MemoryBudgetError
from ..data.doubts import warn_of_far_inputs
from ..data.examples import Examples
from ..data.fields import Inputs
from ..data.loading.batches import Loader, is_slow
from ..data.sources.buffers import BufferConfig
from ..data.streams import Data
from ..network.context import Context, ParameterAccess, identity_hook
from ..network.evaluation import evaluate, require_weight
from ..network.graph import Network
from ..network.micro_batch import MicroBatch
from ..network.noise import Noise
from ..network.objective import Objective
from ..network.residuals import Residuals
from ..network.state import ModelState
from ..network.stats import MetricSums
from ..options.groups import Perturbations
from ..planning.inference import InferencePlan
from ..preprocess.moments import Moments, broadcast_weights_to
from ..storage.store import dtype_name
from ..storage.tiles import spans
from ..system import concurrency, host, limits
from .carrier import Carrier, obstacle_to_carrying
from .outputs import Chunks, collect, warn_if_too_coarse
from .settling import settled_plan

_SLIGHT_GROWTH_BYTES, _THREAD_HEAP_BYTES = 2**20, 2**26
_PIECES_OF_TIME = [4**power for power in range(8, 1, -1)]
_Found = dict[str, NDArray[Any]]


class Predictor:
    """Computes a model's outputs and scores for some inputs, in the caller's units.

    The ``inputs`` enter above layer ``start``. A sequence that is too long for the memory goes
    through a piece of time at a time, if the layers allow that.
    """

    def __init__(self, model: ModelState, inputs: Inputs, start: int = 0) -> None:
        model.network.require_unchanged_modules()
        self._model, self._inputs, self._start = model, inputs, start
        self._has_turn = self._has_warned = False
        self._noise, self._seed = Noise({}, {}), 0

    def perturb(self, options: Perturbations, seed: int) -> None:
        """Apply dropout and noise from now on. A row's draws depend only on its number."""
        network = self._model.network
        self._noise, self._seed = Noise.resolve(options, network, network.layers[-1], ()), seed

    @contextlib.contextmanager
    def _planned(self, may_cut_time: bool = True) -> Iterator[bool]:
        """Plan a call, and yield whether it runs alone.

        A plan may use the whole budget, so threads take turns unless there is plenty of memory.
        """
        model = self._model
        with concurrency.taking(model.turn) as self._has_turn:
            is_noisy = self._noise.stds or self._noise.dropouts  # That takes copies of outputs.
            plan, self._steps = self._plan(may_cut_time and not is_noisy)
            self._rows = max(1, plan.rows // 4) if is_noisy else plan.rows
            self.context = Context(ParameterAccess(plan.tile_elements))
            if model.memory_budget or model.running_stage or not plan.is_slight(model):
                with _leaving_no_memory(model, plan.working_bytes):
                    yield True
                return
        self._has_turn = False
        yield False

    def _plan(self, may_cut_time: bool) -> tuple[InferencePlan, int | None]:
        """Return the plan, and the steps that it takes at a time if whole rows do not fit."""
        shape, network = self._inputs.shape, self._inputs.network
        try:
            return settled_plan(self._model, shape, self._start), None
        except MemoryBudgetError:
            if len(shape) != 2 or not may_cut_time or obstacle_to_carrying(network):
                raise
            pieces = (x for x in _PIECES_OF_TIME if x < shape[0])
            for steps in pieces:
                with contextlib.suppress(MemoryBudgetError, ConfigurationError):
                    # Half of that is left for what the layers keep from the piece before.
                    plan = settled_plan(self._model, (steps, shape[1]), self._start)
                    return replace(plan, rows=1), steps // 2
            raise

    def _reading(self, is_callers_code: bool) -> AbstractContextManager[None]:
        """Return the context in which to read data."""
        is_given_up = is_callers_code and self._has_turn
        return concurrency.giving_up(self._model.turn) if is_given_up else contextlib.nullcontext()

    def _read_in_turn(self, batches: Iterator[MicroBatch], data: Data) -> Iterator[MicroBatch]:
        while True:
            with self._reading(is_slow(data)):
                read = list(itertools.islice(batches, 1))
            if not read:
                return
            yield read.pop()

    def output(self, name: str, out: Any = None) -> Any:
        """Return the output with this name for all rows, in ``out`` if that is given."""
        dtype, buffering = dtype_name(self._model.dtype_of(name)), BufferConfig.of(self._model)
        warn_if_too_coarse(out, self._model.scale_of(name))
        with self._planned():
            return collect(self._values(name), self._shape(name), dtype, out, buffering)

    def with_spread(self, widths: Sequence[Any], out: Any = None) -> Any:
        """Return the predictions, with the sum of them and each of ``widths`` on a new last axis.

        Under "gll", the widths count in predicted deviations. ``None`` asks for the deviation.
        """
        model, name = self._model, self._model.network.outputs[0]
        variance = model.losses[0].variance
        model.require_trained_output()

        def chunks() -> Chunks:
            for rows, found in self._passes([name, variance] if variance else [name]):
                mean, unit = found[name], np.sqrt(found[variance]) if variance else 1
                parts = (unit if x is None else mean + x * unit for x in widths)
                yield rows, np.stack([mean, *parts], axis=-1)

        shape, dtype = (*self._shape(name), 1 + len(widths)), dtype_name(model.dtype_of(name))
        with self._planned():
            return collect(chunks(), shape, dtype, out, BufferConfig.of(model))

    def all_outputs(self) -> dict[str, NDArray[Any]]:
        """Return the output of every layer, by name."""
        names, dtype_of = list(self._model.network.by_output), self._model.dtype_of
        results = {name: np.empty(self._shape(name), dtype_name(dtype_of(name))) for name in names}
        with self._planned():
            for rows, found in self._passes(names):
                for name, values in found.items():
                    results[name][rows] = values
        return results

    def labels(self, out: Any = None) -> Any:
        """Return the most probable class of each row, in ``out`` if that is given."""
        *shape, count = whole = self._shape(self._model.network.outputs[0])
        if not self._model.has_labels:
            with self._planned():
                return collect(self._labels(), whole, "int64", out, BufferConfig.of(self._model))
        classes = self._model.preprocessor.labels(count)
        chunks = ((rows, classes[numbers]) for rows, numbers in self._labels())
        with self._planned():
            return collect(chunks, tuple(shape), classes.dtype, out, BufferConfig.of(self._model))

    def accuracy(self, data: Examples) -> float:
        """Return the weighted share of labels that are predicted correctly."""
        correct, total = 0.0, 0.0
        with self._planned():
            for rows, labels in self._labels():
                given = data.weights(rows)
                hits = labels == data.targets[0].values(rows, given)
                hits = hits if self._model.has_labels else hits.all(axis=-1)
                weights = broadcast_weights_to(given, hits)
                correct += float(weights[hits].sum())
                total += float(weights.sum())
        return correct / _positive(total)

    def r_squared(self, data: Examples) -> float:
        """Return the mean R² of the columns, each taken about its own mean."""
        moments = Moments(data.targets[0].shape[-1])
        residuals = np.zeros_like(moments.mean)
        with self._planned():
            for rows, predicted in self._values(self._model.network.outputs[0]):
                given = data.weights(rows)
                targets = data.targets[0].values(rows, given).astype(np.float64)
                squares = broadcast_weights_to(given, targets) * (targets - predicted) ** 2
                residuals += squares.reshape(-1, len(residuals)).sum(axis=0)
                moments.add(targets, given)
        _positive(float(moments.weight.sum()))
        is_constant = moments.is_constant()
        explained = 1 - residuals / np.where(is_constant, 1, moments.squares)
        return float(np.where(is_constant, residuals == 0, explained)[moments.weight > 0].mean())

    def evaluate(self, data: Data, residuals: Residuals | None = None) -> dict[str, float]:
        """Return the mean loss and error over ``data``, and a classifier's accuracy."""
        model = self._model
        model.require_usable_losses()
        model.require_trained_output()
        objective = Objective(
            losses=model.with_units(model.losses), has_accuracy=model.is_classifier
        )
        network, sums = model.network.subgraph(objective.reads), MetricSums()
        with self._planned(may_cut_time=False) as is_alone:
            # A prefetching thread could deadlock on the model's lock, or race a module's dropout.
            in_turn = is_alone or any(layer.draws for layer in network.module_layers)
            loader = Loader(self._rows, math.prod(self._inputs.shape), calls_in_turn=in_turn)
            with contextlib.closing(loader.for_evaluation(data)) as batches:
                access, read = self.context.access, self._read_in_turn(batches, data)
                read, hook = (
                    (residuals.watching(read), residuals) if residuals else (read, identity_hook)
                )
                for _ in evaluate(sums, read, network, objective, access, model.device, hook):
                    pass
        require_weight(sums)
        return sums.means(model.is_classifier)

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._inputs.rows, *self._inputs.output_shapes[name]

    def _labels(self) -> Chunks:
        values = self._values(self._model.network.outputs[0])
        decide = self._model.losses[0].labels
        return ((rows, decide(scores).astype(np.int64)) for rows, scores in values)

    def _values(self, name: str) -> Chunks:
        return ((rows, found[name]) for rows, found in self._passes([name]))

    def _passes(self, names: Sequence[str]) -> Iterator[tuple[slice, dict[str, NDArray[Any]]]]:
        """Yield each span of rows with its outputs. Each leaves the device once it is made."""
        network = self._inputs.network.pruned_for_hook(tuple(names))
        if len(names) == 1 and names[0] in self._model.network.layers[-1].output_names:
            self._model.require_trained_output()
        found: dict[str, NDArray[Any]] = {}

        variances = {loss.variance: loss for loss in self._model.losses if loss.variance}

        def take(name: str, value: Tensor) -> Tensor:
            value = perturb(name, value)
            if name in names:
                values, scale = value.cpu().numpy(), self._model.scale_of(name)
                found[name] = scale.invert(values) if scale else values
                if name in variances:
                    found[name] = self._model.variance_in_units(variances[name], values)
            return value

        for rows in spans(self._inputs.rows, self._rows):
            perturb = self._noise.hook((self._seed, "predict"), rows.start)
            context = replace(self.context, hook=take)
            with modes.computing(self._model.device, with_gradients=False):
                if self._steps:
                    found |= self._by_pieces(rows, network, context, found, names)
                else:
                    with self._reading(self._inputs.source.reader.is_slow):
                        entering = network.bind_inputs([self._noted(self._inputs.read(rows))])
                    network.forward(entering, context)
            yield rows, found

    def _by_pieces(
        self, row: slice, network: Network, context: Context, found: _Found, names: Sequence[str]
    ) -> _Found:
        """Return one long row's outputs. The context's hook puts a piece's into ``found``."""
        assert self._steps
        found.clear()
        with self._reading(self._inputs.source.reader.is_slow):
            values, carrier = self._inputs.values(row), Carrier(network)
        dtypes = {name: dtype_name(self._model.dtype_of(name)) for name in names}
        whole = {name: np.empty((1, *self._shape(name)[1:]), dtypes[name]) for name in names}
        ends = dict.fromkeys(names, 0)
        for steps in spans(values.shape[1], self._steps):
            x = transfers.upload(self._inputs.cast(values[:, steps]), self._model.device)
            carrier.push(self._noted(x), context, is_last=steps.stop == values.shape[1])
            while found:
                name, piece = found.popitem()
                start, ends[name] = ends[name], ends[name] + piece.shape[1]
                whole[name][:, start : ends[name]] = piece
        return whole

    def _noted(self, x: Tensor) -> Tensor:
        """Return the scaled inputs, after warning once if they are far from those of training."""
        known = self._model.preprocessor
        if known.input_scale and not (self._start or self._has_warned):
            names = None if known.columns else known.input_names
            self._has_warned = warn_of_far_inputs(x, known.input_scale, names)
        return x


@contextlib.contextmanager
def _leaving_no_memory(model: ModelState, working_bytes: int) -> Iterator[None]:
    """On the CPU, keep each thread from holding on to a call's worth of memory."""
    is_main = threading.current_thread() is threading.main_thread()
    before = 0 if is_main or model.device != devices.HOST else limits.anonymous_bytes()
    yield
    if before and (growth := limits.anonymous_bytes() - before) > _SLIGHT_GROWTH_BYTES:
        host.release_threads_memory(working_bytes + min(growth, _THREAD_HEAP_BYTES))


def _positive(total_weight: float) -> float:
    if not total_weight:
        raise DataError("every weight is 0, so there is nothing to score.")
    return total_weight
