"""The memory that a stage owns. ``Workspace.arrange`` allocates it, and ``free`` frees it."""

import logging
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch

from ..algorithms.stage import Stage
from ..backend import device_memory, modes
from ..core import errors
from ..core.errors import ConfigurationError
from ..core.units import format_bytes, printable
from ..network.context import ParameterAccess
from ..network.parameters import Parameter, Role, elements_of
from ..network.state import ModelState, RunningStage
from ..optim import kernels
from ..optim.formula import AVERAGE, Formula
from ..optim.state import RuleState
from ..optim.updater import Updater
from ..planning.layout import Choices
from ..planning.placement import StagePlan
from ..storage.gradient import (
    AutogradGradient,
    DenseGradient,
    FactoredGradient,
    Gradient,
    TwoSidedGradient,
)
from ..storage.store import Place, Store, move_all, nbytes
from ..storage.tiles import ALL_ROWS
from ..system import concurrency, host
from .recorded_step import RecordedSteps
from .step import Step

logger = logging.getLogger("layerwise")

# The kinds of store, by their names in the plan.
_PURPOSES = {
    "head": "head",
    "state": "optimizer state",
    "gradients": "gradient buffers",
    "best": "best weights",
    "features": "cached features",
}


class Workspace:
    """Owns a stage's head, gradients, optimizer state, best weights and cached features.

    It is a context manager, and leaving it frees each store explicitly. So the memory comes back at
    once, even if something still refers to the workspace.
    """

    def __init__(
        self,
        model: ModelState,
        stage: Stage,
        call: int,
        plan: StagePlan,
        meter: device_memory.PeakMeter,
    ) -> None:
        self.model, self.stage, self.plan, self._meter = model, stage, plan, meter
        self.frozen, self.network = stage.networks(model, call)
        self.objective = replace(stage.objective, losses=model.with_units(stage.objective.losses))
        self.recorded_steps = RecordedSteps()
        self.step: Step | None = None  # The step that is not replayed. ``arrange`` makes it.
        self._kernel = stage.kernel(model, plan.layout.choices.is_native)
        self._dense: dict[Parameter, Store] = {}
        self._head = self.network.params_outside(model.network)
        self.buffers = [p for p in self.network.active_params if p.role is Role.BUFFER]
        self._states: list[RuleState] = []
        kept = self.network.changing_params if stage.options.stopping.keep_best else []
        keeps_head = stage.algorithm.compares_depths  # Its result may be kept as a model.
        self._kept = [param for param in kept if keeps_head or param not in self._head]
        self._best: dict[torch.dtype, Store] = {}
        self._owned: defaultdict[str, list[Store]] = defaultdict(list)
        self.forks_seen = 0
        # These two are copied from the plan, which takes too long to ask in every batch.
        self.trims_heap = False
        self.heap_limit: int | None = None

    @property
    def choices(self) -> Choices:
        return self.plan.layout.choices

    def eval_access(self, averaged: bool = False) -> ParameterAccess:
        """Return the access to parameters for passes without gradients, in full precision.

        With ``averaged``, it reads the weights' running average if the stage keeps one.
        """
        tile_elements, averages = self.choices.tile_elements, self.averages() if averaged else {}
        products = self._kernel.products and self._kernel.products.exact
        return ParameterAccess(tile_elements, None, None, products, averages)

    def averages(self) -> dict[Parameter, Store]:
        """Return the running average of each parameter, if the stage keeps those."""
        if not self.stage.options.optimizer.average:
            return {}
        named = {name: store for state in self._states for name, store in state.named().items()}
        return {param: named[f"{AVERAGE}/{param.name}"] for param in self.network.params}

    def __enter__(self) -> "Workspace":
        self._callers_error = sys.exc_info()[1]
        self._log_start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.drop_frames(error)
        self.free()

    def free(self) -> None:
        """Free all that the stage has allocated. The model's own weights stay where they are."""
        self.drop_steps()
        self._owned["head"] = [param.store for param in self._head if param.place]
        freed = {label: self._free_kind(kind) for kind, label in _PURPOSES.items()}
        self.model.running_stage, self.objective = None, self.stage.objective
        device_memory.empty_cache(self.model.device)
        parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in freed.items() if size)
        logger.info("%s: freed %s", self.stage, parts or "its buffers")

    def drop_frames(self, error: BaseException | None) -> None:
        """Clear the locals of an error's traceback, which hold tiles and activations."""
        errors.drop_frames(error, up_to=self._callers_error)

    def arrange(self) -> None:
        """Move every store to where ``plan`` wants it, and allocate those that are missing.

        If memory runs out, nothing is lost, and it can be called again with a smaller plan.
        """
        self.drop_steps()
        self._free_kind("gradients")
        trained = set(self.network.active_params)
        moves: list[tuple[Parameter | Store, Place]] = []
        for kind, stores in self._owned.items():
            moves += [(store, self.plan.place(kind)) for store in stores]
        needed = {*self.network.used_params, *self.frozen.used_params}
        moves += [
            (param, self.plan.place_of(param, param in trained))
            for param in [*self.model.network.used_params, *self._head]
            if param.place or param in needed
        ]
        move_all(moves, self.model.device)
        self._make_missing()
        self.step = self.new_step()
        held = self.plan.footprint.resident + device_memory.context_bytes(self.model.device)
        budget = self.plan.resources.budget_bytes
        self.model.running_stage = RunningStage(budget, held, self.plan.place("idle"))
        self.trims_heap, self.heap_limit = self.plan.trims_heap, self.plan.heap_limit

    def trim_heap_if_past_limit(self) -> None:
        """Return the heap's free memory to the system if the process has outgrown the plan."""
        if self.heap_limit is not None and self._meter.current_bytes() > self.heap_limit:
            host.release_freed_memory()

    def _make_missing(self) -> None:
        params = self.network.params
        if not self._states:
            self._free_kind("state")
            self._states = [self._new_state(*x) for x in self.stage.formulas(self.network).items()]
        for dtype in {param.values.dtype for param in self._kept} - self._best.keys():
            size = elements_of(param for param in self._kept if param.values.dtype == dtype)
            self._best[dtype] = self._allocate_best(size, dtype)
        for param in (param for param in params if param.name in self.choices.dense_gradients):
            self._dense[param] = self.allocate("gradients", param.values.shape)

    def _new_state(self, formula: Formula, params: list[Parameter]) -> RuleState:
        model, options = self.model, self.stage.options.optimizer
        kernel = kernels.choose(formula, model.dtype, model.device, self._kernel.is_native)
        biases = self.network.biases if formula.rule.needs_factors else {}
        return RuleState(
            params, kernel, lambda _, shape: self.allocate("state", shape), options, biases
        )

    def _allocate_best(self, size: int, dtype: torch.dtype) -> Store:
        """Allocate one store for all the best weights, so that they all fit on disk or none do."""
        try:
            return self.allocate("best", (size,), dtype)
        except ConfigurationError:
            if (fallback := self.plan.without_best_on_disk()) is None:
                raise
            self.plan = fallback
            return self.allocate("best", (size,), dtype)

    def _best_weights(self) -> Iterator[tuple[Parameter, Store]]:
        starts = Counter[torch.dtype]()
        for param in self._kept:
            dtype = param.values.dtype
            yield param, self._best[dtype].part(starts[dtype], param.values.shape)
            starts[dtype] += param.size

    def new_step(self) -> Step:
        """Make a step with its own gradients. Steps share only the stores of dense gradients."""
        stage, options, tile_elements = self.stage, self.stage.options, self.choices.tile_elements
        gradients = {param: self._gradient(param) for param in self.network.params}
        half, kernel = modes.half_dtype(options.amp.precision, self.model.device), self._kernel
        device, room = self.model.device, self.plan.footprint.tiles
        return Step(
            stage=stage,
            objective=self.objective.under(stage.noise),
            segments=stage.algorithm.segments(stage, self.network, self.plan.layout.recompute),
            gradients=gradients,
            access=ParameterAccess(tile_elements, gradients, half, kernel.products),
            updater=Updater(gradients, options, kernel, device, tile_elements, room),
            groups=[(group, state.kernel) for state in self._states for group in state.groups],
        )

    def allocate(
        self, kind: str, shape: tuple[int, ...], dtype: torch.dtype | None = None
    ) -> Store:
        """Make a store of zeros where the plan wants this ``kind``, to be freed with the rest."""
        store = Store.zeros(shape, dtype or self.model.dtype, self.plan.place(kind))
        self._owned[kind].append(store)
        return store

    def _free_kind(self, kind: str) -> int:
        stores = self._owned.pop(kind, [])
        for store in stores:
            store.free()
        return sum(map(nbytes, stores))

    def _gradient(self, param: Parameter) -> Gradient:
        if not param.is_matrix:
            return AutogradGradient(param.store)
        if self._kernel.formula.rule.needs_factors and len(self.network.biases[param]) > 1:
            return TwoSidedGradient(param.values.shape, self.model.dtype, self.model.device)
        if param not in self._dense:
            return FactoredGradient(param.values.shape, self.model.dtype, self.model.device)
        device, products = self.model.device, self._kernel.products
        return DenseGradient(self._dense[param], device, self.choices.tile_elements, products)

    def _log_start(self) -> None:
        own = set(self.network.params) - set(self._head)
        names = [layer.name for layer in self.network.layers if own.intersection(layer.params)]
        if self._head:
            names.append("temporary decoders" if self.stage.reconstructs else "a temporary head")
        size = elements_of(self.network.params)
        what = f"{printable(', '.join(names))} ({size:,} parameters)"
        logger.info("%s: training %s with %s", self.stage, what, self.stage.options.rule)

    def make_own(self) -> None:
        """After a fork, give this process its own copy of the stores that a batch changes."""
        self.forks_seen = concurrency.forks
        trained = [param.store for param in self.network.params]
        for store in (*trained, *self._dense.values(), *self._owned.get("state", ())):
            store.make_own()

    def copy_buffers(self) -> list[tuple[Store, torch.Tensor]]:
        """Return the store of each of the modules' buffers, with a copy of its values."""
        return [(p.store, p.store.read(ALL_ROWS, p.store.device).clone()) for p in self.buffers]

    def drop_steps(self) -> None:
        """Free the gradients, and the tensors that recorded steps keep."""
        if self.step:
            self.step.clear()
        self.step, self._dense, self.recorded_steps = None, {}, RecordedSteps()

    def own_stores(self) -> list[Store]:
        """Return every store that it holds now."""
        head = [param.store for param in self._head if param.place]
        return head + [store for stores in self._owned.values() for store in stores]

    def keep_as_best(self, has_updated: bool) -> None:
        """Copy the weights that a validation reads now over the best ones."""
        averages = self.averages() if has_updated else {}
        for param, best in self._best_weights():
            best.fill(averages.get(param, param.store))

    def exchange_with_result(self) -> None:
        """Swap the model's weights with the stage's result. A second call undoes it.

        The result is the best weights if the stage keeps them, or else the running average.
        """
        for param, other in list(self._best_weights()) or self.averages().items():
            param.store.exchange(other)

    def stores(self, with_spare: bool) -> dict[str, Store]:
        """Return the stores that a progress file holds beside the model.

        The spare weights are the copy that is not in the model: the best ones during training, and
        the latest after ``exchange_with_result``.
        """
        stores = {f"head/{param.name}": param.store for param in self._head}
        for state in self._states:
            stores |= {f"state/{name}": store for name, store in state.named().items()}
        if with_spare:
            for param, store in self._best_weights():
                stores[f"{'spare head' if param in self._head else 'spare'}/{param.name}"] = store
        return stores
