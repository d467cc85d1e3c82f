"""The stages of a caller's model. Each trains one block, and frees all that it took."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ...backend import device_memory, devices
from ...core import seeds
from ...core.errors import ConfigurationError, warn
from ...options.groups import Memory, StageOptions
from ...storage import widened
from ...storage.store import DEVICE, Place
from ..state import BUNDLE_ELEMENTS
from .blocks import Block, find_blocks
from .freezing import Freezer, borrowed, thaw
from .patching import LayerPatcher, is_under_ddp, module_with
from .plan import OptimizerPlan, make_plan
from .residence import InFiles, Streaming
from .rotation import Rotation, Turns
from .state import offload_place, slot_store, store_over, weight_store

# With offload, the parameters are cut into at least this many tiles, to keep each tile small.
_MIN_OFFLOADED_TILES = 128


@dataclass
class StatePlace:
    """Says where the state and the dense gradients belong. That may change during a run."""

    memory: Memory

    def __call__(self, device: torch.device) -> Place:
        return offload_place(self.memory, device)


class Stages:
    """Places a model as its plan says and, given ``turns``, changes its block in time.

    ``params`` are the optimizer's. ``state`` returns its state, which loading replaces.
    """

    def __init__(
        self,
        module: nn.Module | None,
        params: list[Tensor],
        turns: Turns | None,
        options: StageOptions,
        device: str | torch.device | None,
        layers: LayerPatcher,
        state: Callable[[], dict[Tensor, Any]],
    ) -> None:
        self._layers, self._state = layers, weakref.WeakMethod(state)
        self._module, self._params, self._options = module, params, options
        self._device = _device_for(params, device, bool(options.memory.memory_budget))
        self.tile_elements = _tile_elements(params, options.memory, self._device)
        self.place_for = StatePlace(options.memory)
        self.rotation: Rotation | None = None
        self._always: list[Tensor] | None = None
        self._residence: InFiles | Streaming | None = None
        self._freezer: Freezer | None = None
        self._is_only_planned, self._is_checked = any(x.is_meta for x in params), False
        # Of a model that we found ourselves, the other parameters may have another optimizer.
        self._owned = params if module is None else list(module.parameters())
        if turns or device or options.memory.memory_budget:
            self._module = module = module_with(params) if module is None else module
            self._find_blocks(module, turns)
            self.place_for.memory = replace(options.memory, offload=self.plan.offload)
            if not self._is_only_planned:
                self._take_over(module)
        elif module is not None:
            thaw(module, self._owned)

    @cached_property
    def plan(self) -> OptimizerPlan:
        module = module_with(self._params) if self._module is None else self._module
        blocks = self.rotation.blocks if self.rotation else ()
        always = (
            [x for x in self._params if x.requires_grad] if self._always is None else self._always
        )
        return make_plan(module, blocks, always, self._options, self._device, self.tile_elements)

    def close(self) -> None:
        """Give the model its own ``requires_grad`` back. Its weights stay where they are."""
        if self._freezer:
            self._unfreeze()
        self._module = None

    def add(self, params: Iterable[Tensor]) -> None:
        """Train a new group's parameters beside every block, unless they are frozen or in one."""
        if self.rotation and self._freezer:
            in_blocks = {param for block in self.rotation.blocks for param in block.params}
            self._freezer.release(x for x in params if x.requires_grad and x not in in_blocks)

    def before_step(self) -> None:
        """Refuse what cannot train, and make room for the state that a first step allocates."""
        if self._is_only_planned:
            raise ConfigurationError(
                "the model is on 'meta', so it can be planned but not trained."
            )
        if self.rotation and not self._is_checked and is_under_ddp(self._params[0]):
            raise ConfigurationError(
                "DistributedDataParallel shares only the gradients of the first block, so the "
                "processes would drift apart. Train blocks in one process, or leave out blocks=."
            )
        self._is_checked, states = True, self._states()
        is_new = not (self.rotation.step if self.rotation else states)
        if isinstance(self._residence, Streaming):
            self._residence.warn_if_undone(self.plan)
        if self._residence and is_new and self.place_for.memory.offload == DEVICE:
            self._residence.make_room(self.plan.state_bytes)

    def after_step(self) -> None:
        """Count an update, and go on to the next block after the last."""
        if not (rotation := self.rotation):
            return
        rotation.step += 1
        if rotation.step >= rotation.steps:
            if self._states().keys().isdisjoint(rotation.current.params):
                warn(
                    f"the block {rotation.current.name} got no gradient in its whole turn. If the "
                    "loss never depends on it, freeze it or leave it out of blocks, to save time."
                )
            self._round_weights(rotation.current, (rotation.seed, "rounding", rotation.turn))
            self._end_block(rotation.current)
            rotation.start(rotation.turn + 1)
            self._start_block()

    def load(self, saved: Mapping[str, Any] | None) -> None:
        """Go to a saved block and step. The optimizer's state must have been dropped."""
        if not (saved and self.rotation):
            return
        before = self.rotation.current
        self.rotation.load_state_dict(saved)
        if self.rotation.current is not before:
            self._end_block(before)
            self._start_block()

    def _find_blocks(self, module: nn.Module, turns: Turns | None) -> None:
        """Settle what trains. This changes nothing in the model, since the plan may yet fail."""
        frozen_by_us = borrowed(module, self._owned)
        if not frozen_by_us.issubset(self._params) and self._params_follow_freezing(module):
            raise ConfigurationError(
                "an earlier Optimizer has frozen all blocks but one, and these groups lack them. "
                "Call its close() before you build the groups, or a new trainer."
            )
        self._always = [x for x in self._params if x.requires_grad or x in frozen_by_us]
        if turns:
            trainable = set(self._always)
            blocks, self._always = find_blocks(
                module, trainable, turns.blocks, turns.size, turns.always
            )
            self.rotation = Rotation(blocks, turns)

    def _params_follow_freezing(self, module: nn.Module) -> bool:
        return set(self._params) == {x for x in module.parameters() if x.requires_grad}

    def _take_over(self, module: nn.Module) -> None:
        plan, device, folder = self.plan, self._device, self._options.memory.scratch_dir
        thaw(module, self._owned)
        if device != devices.HOST and plan.budget:
            self._residence = Streaming(
                module, plan, folder, self.tile_elements, self._offload_state
            )
        elif any(x.device != device for x in (*module.parameters(), *module.buffers())):
            module.to(device)
        if device == devices.HOST:
            self._residence = InFiles(plan, folder)
        if self.rotation:
            self._freezer = Freezer(module, self._owned)
            self._unfreeze = weakref.finalize(self, self._freezer.close)
        self._start_block()

    def _start_block(self) -> None:
        params = self.rotation.current.params if self.rotation else []
        if self._freezer:
            self._freezer.train_only(params, self._always or ())
        if self._residence:
            self._residence.start_training(params)

    def _end_block(self, block: Block) -> None:
        """Free a block's gradients and state, before the next one allocates its own."""
        for param in block.params:
            param.grad = None
            self._states().pop(param, None)
        self._layers.free_spare_gradients(block.params)
        if self._residence:
            self._residence.stop_training()
        device_memory.empty_cache(self._device)

    def _round_weights(self, block: Block, key: seeds.Key) -> None:
        """Round half-precision weights at random, since their extra bits are about to be freed."""
        random, states = seeds.generator(*key), self._states()
        for param in block.params:
            remainders = states.get(param, {}).get(widened.SLOT)
            if remainders is not None and isinstance(
                store := weight_store(param), widened.WidenedStore
            ):
                store.remainders = store_over(remainders)
                store.round_at_random(random, param.device)
                if not param.is_contiguous():
                    param.detach().copy_(store.rounded)

    def _offload_state(self) -> None:
        if self._options.memory.offload is None and self.place_for.memory.offload == DEVICE:
            self.place_for.memory = replace(self._options.memory, offload=self.plan.away)
            place = self.place_for(self._device)
            for param, state in self._states().items():
                for slot in state.keys() - {"step"}:
                    slot_store(param, state, place, slot)

    def _states(self) -> dict[Tensor, dict[str, Any]]:
        state = self._state()
        return state() if state else {}


def _device_for(params: Sequence[Tensor], given: Any, has_budget: bool) -> torch.device:
    found = [x.device for x in params if not x.is_meta] or [devices.HOST]
    own = next((device for device in found if device != devices.HOST), devices.HOST)
    if given is None and not (has_budget and own == devices.HOST):
        return own
    return devices.resolve(given or "auto", params[0].dtype if params else torch.float32)


def _tile_elements(params: Sequence[Tensor], options: Memory, device: torch.device) -> int:
    most = devices.tile_elements(device, rows=1)
    if offload_place(options, device) == Place(device) and not options.memory_budget:
        return most
    share = sum(param.numel() for param in params) // _MIN_OFFLOADED_TILES
    return max(BUNDLE_ELEMENTS, min(most, share))
