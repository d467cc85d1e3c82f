"""Moves the weights of a caller's model as the plan says, and as blocks take their turns."""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...backend import device_memory, devices
from ...core.errors import ConfigurationError, warn
from ...core.units import format_bytes
from ...storage.store import DISK, Place, Store, nbytes
from ...storage.tiles import ALL_ROWS
from ...system import limits
from .plan import OptimizerPlan
from .state import store_over
from .streamed import StreamedStore, StreamedTensor, become

_RESERVED_SHARE, _CHECKED_SHARE = 1 / 8, 1 / 32


class InFiles:
    """Keeps a model on the CPU out of the process's own memory, as pages of files."""

    def __init__(self, plan: OptimizerPlan, folder: Path | None) -> None:
        self._folder, is_mapped = folder, limits.file_mappings()
        plain = [x for x in plan.streamed if x.is_contiguous() and not x.is_shared()]
        self._in_models_file = {param for param in plain if is_mapped(param.data_ptr())}
        for param in plain:
            if param not in plan.kept and param not in self._in_models_file:
                self._to_scratch(param)
        device_memory.empty_cache(devices.HOST)

    def start_training(self, params: Iterable[Tensor]) -> None:
        """Each changed page of the model's file would stay in memory, so trained weights move."""
        for param in self._in_models_file.intersection(params):
            self._in_models_file.remove(param)
            with contextlib.suppress(ConfigurationError):  # A full disk must not end the run.
                self._to_scratch(param)

    def stop_training(self) -> None:
        pass

    def make_room(self, size: int) -> None:
        pass

    def _to_scratch(self, param: Tensor) -> None:
        store = Store.copy_of(store_over(param), Place.named(DISK, devices.HOST, self._folder))
        param.data = store.read(ALL_ROWS, devices.HOST)


class Streaming:
    """Keeps an accelerator within the budget. It lives as long as the weights do.

    ``offload_state`` is the last remedy. It is held weakly, since the optimizer may end first.
    """

    def __init__(
        self,
        module: nn.Module,
        plan: OptimizerPlan,
        folder: Path | None,
        tile_elements: int,
        offload_state: Callable[[], None],
    ) -> None:
        assert plan.budget
        self._device, self._budget = plan.device, plan.budget
        self._offload_state = weakref.WeakMethod(offload_state)
        self._unchecked, self._has_warned = 0, False
        away = Place.named(plan.away, plan.device, folder)
        ordered = [param for param in module.parameters() if param in plan.streamed]
        with contextlib.ExitStack() as undo:
            stores = [_stream(x, away, plan.device, tile_elements, undo) for x in ordered]
            undo.pop_all()
        self._kept = [x for x, param in zip(stores, ordered, strict=True) if param in plan.kept]
        self._training: list[StreamedStore] = []
        for store in set(stores).difference(self._kept):
            store.send_away()
        module.to(plan.device)
        for store in self._kept:
            store.bring(plan.device)
        for store in stores:
            store.before_use = self._before_use
        for layer in module.modules():
            if not plan.streamed.isdisjoint(layer.parameters(recurse=False)):
                layer.register_state_dict_post_hook(_give_stored_weights)
        ours = [x for x in (*module.parameters(), *module.buffers()) if x not in plan.streamed]
        own = sum(x.nbytes for x in ours) + sum(map(nbytes, self._kept))
        # What else the caller has on the device does not count, but a CUDA context does.
        self._limit = device_memory.bytes_in_use(plan.device) - own + plan.budget
        self._limit -= device_memory.context_bytes(plan.device)

    def start_training(self, params: Iterable[Tensor]) -> None:
        self._training = [x.store for x in params if isinstance(x, StreamedTensor)]
        for store in self._training:
            self.make_room(nbytes(store) * (store.device != self._device))
            store.bring(self._device)

    def stop_training(self) -> None:
        leaving, self._training = set(self._training).difference(self._kept), []
        for store in leaving:
            store.send_away()

    def make_room(self, size: int) -> None:
        """Send fixed weights away, and then the state, until ``size`` more bytes fit."""
        self._unchecked, in_use = 0, device_memory.bytes_in_use(self._device)
        excess = in_use + size + _RESERVED_SHARE * self._budget - self._limit
        while excess > 0 and self._kept:
            if (store := self._kept.pop()) not in self._training:
                store.send_away()
                excess -= nbytes(store)
        if excess > _RESERVED_SHARE * self._budget and (offload := self._offload_state()):
            offload()
        if (
            not self._has_warned
            and excess > 0
            and device_memory.bytes_in_use(self._device) > self._limit
        ):
            self._has_warned = True
            warn(
                f"the activations do not fit in memory_budget, {format_bytes(self._budget)}, even "
                "with all fixed weights off the device. Turn on activation checkpointing, or "
                "accumulate smaller batches."
            )

    def warn_if_undone(self, plan: OptimizerPlan) -> None:
        if not self._has_warned and not all(type(x) is StreamedTensor for x in plan.streamed):
            self._has_warned = True
            warn(
                "the model has been moved or cast since its Optimizer was built, so memory_budget "
                "no longer holds its weights. Build a new Optimizer, and load this one's state."
            )

    def _before_use(self, size: int) -> None:
        self._unchecked += size
        if self._unchecked > _CHECKED_SHARE * self._budget:  # Asking CUDA takes time.
            self.make_room(size)


def _stream(
    param: Tensor, away: Place, device: torch.device, tile_elements: int, undo: contextlib.ExitStack
) -> StreamedStore:
    """Make a parameter a ``StreamedTensor``, without moving its values. Return its store."""
    if isinstance(param, StreamedTensor) and param.device == device:
        param.store.away, param.store.before_use = away, None
        return param.store
    values = param.stored() if isinstance(param, StreamedTensor) else param.data
    store, param.grad = StreamedStore(values.contiguous(), away, tile_elements), None
    try:
        become(param, before := StreamedTensor.parameter(store, param, device))
    except RuntimeError as error:
        raise ConfigurationError(
            "a weight cannot move while a view of it, an earlier output or a compiled function "
            "holds it. Delete those, or build the Optimizer first."
        ) from error
    undo.callback(become, param, before)  # The two have swapped their values.
    return store


def _give_stored_weights(layer: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Let ``state_dict`` give weights that are away as they are, so that saving copies nothing."""
    for name, param in layer.named_parameters(recurse=False):
        is_away = isinstance(param, StreamedTensor) and param.store.device != param.device
        if is_away and state.get(prefix + name, param) is not param:
            state[prefix + name] = param.stored()  # type: ignore[attr-defined]
