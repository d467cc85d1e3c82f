"""Calls a module with other tensors in place of its own, and leaves it as it was."""

import contextlib
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...backend import modes
from ...backend.torch_internals import (
    BatchNorm,
    buffer_table,
    is_compiler_loaded,
    unsaved_buffer_names,
)
from ...core import seeds
from ...core.errors import ConfigurationError
from ...system.concurrency import MODULES
from .generators import DropoutMode, States
from .linear import LinearMode, Route
from .recomputing import is_compiled, recomputing, tables_of
from .tensors import slots_of

GENERATORS = "torch", "random", "numpy"


class ModuleRunner:
    """A caller's module, with what is needed to call it on other tensors and to restore it."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self._parts = module, list(module.modules())
        _require_supported(self._parts)
        self.slots, self._parameters = slots_of(module), list(module.parameters())
        self._trained = [param.requires_grad for param in self._parameters]
        self.has_compiled_part = any(map(is_compiled, self._parts))
        self.generators: Collection[str] = ()  # Those that it is known to draw from.
        self._frozen_for_eval = {
            x for part in self._parts if _is_frozen_for_eval(part) for x in part.modules()
        }
        self.batch_norms = [
            x for x in self._parts if isinstance(x, BatchNorm) and x not in self._frozen_for_eval
        ]

    def change(self, with_freezing: bool) -> str | None:
        """Describe any change to the module, since it was wrapped, that a model cannot follow."""
        with MODULES:
            now = [*self.module.modules(), *self.module.parameters()]
        if list(map(id, now)) != list(map(id, [*self._parts, *self._parameters])):
            return "a child or a parameter has been added or replaced"
        if with_freezing and self._trained != [param.requires_grad for param in self._parameters]:
            return "requires_grad has changed"
        return None

    def unkept_state(self) -> list[str]:
        """Name what torch would save and we would not: extra state, or a buffer made later."""
        with MODULES:
            kept = {id(table[key]) for slots in self.slots.values() for table, key in slots.places}
            state = self.module.state_dict(keep_vars=True)
        return [
            name
            for name, value in state.items()
            if id(value) not in kept and not (isinstance(value, Tensor) and not value.numel())
        ]

    def linear_mode(
        self,
        tensors: Mapping[str, Tensor],
        multiply: Callable[[str, bool, Tensor, Tensor | None], Tensor],
        on_other_use: Callable[[str], None],
    ) -> LinearMode:
        """Return a mode that routes the weights of linear layers among ``tensors`` by name.

        ``multiply`` takes the name, whether the weight is transposed, the input and the bias.
        """
        routes = [
            Route(x, transposed, partial(multiply, name, transposed), partial(on_other_use, name))
            for name, x in tensors.items()
            for transposed in self.slots[name].orientations
        ]
        return LinearMode(routes)

    def call(
        self,
        x: Tensor,
        tensors: Mapping[str, Tensor],
        *,
        linears: LinearMode | None,
        dtype: torch.dtype,
        is_training: bool,
        keeps_changes: bool,
        with_batch_statistics: bool = True,
        dropout: DropoutMode | None = None,
        recomputes: bool = False,
    ) -> Any:
        """Call the module on ``x``, with ``tensors`` as its parameters and buffers.

        Without ``keeps_changes``, whatever it writes to its attributes is undone. If it
        ``recomputes``, its blocks keep no activations.
        """
        with contextlib.ExitStack() as stack:
            stack.enter_context(MODULES)
            stack.enter_context(self._in_mode(is_training))
            if not keeps_changes:
                stack.enter_context(self._unchanged())
                if is_compiler_loaded():  # A compiled part would compile for nothing.
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self._holding(tensors, keeps_changes))
            self._move_unsaved_buffers(x.device, dtype, keeps_changes)
            for norm in () if with_batch_statistics else self.batch_norms:
                norm.training = False
            if recomputes:
                snapshot = partial(self._snapshot, x.device, tensors, linears, dropout)
                stack.enter_context(recomputing(self.module, snapshot))
            with linears or contextlib.nullcontext(), dropout or contextlib.nullcontext():
                return self.module(x)

    def _snapshot(
        self,
        device: torch.device,
        tensors: Mapping[str, Tensor],
        linears: LinearMode | None,
        dropout: DropoutMode | None,
        parts: Sequence[nn.Module],
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context in which these parts do again what they are about to do now."""
        tables, states = tables_of(parts), States.now(device, self.generators)
        half, masks = modes.autocast_dtype(device), dropout and dropout.copy()

        @contextlib.contextmanager
        def as_it_was() -> Iterator[None]:
            with contextlib.ExitStack() as stack:
                for context in MODULES, self._unchanged(), self._holding(tensors, False):
                    stack.enter_context(context)
                for table, entries in tables:
                    table.update(entries)
                casting = torch.autocast(device.type, half) if half else modes.uncast(device)
                for mode in filter(None, (states.again(), casting, linears, masks)):
                    stack.enter_context(mode)
                yield

        return as_it_was()

    @contextlib.contextmanager
    def _in_mode(self, is_training: bool) -> Iterator[None]:
        before = [part.training for part in self._parts]
        try:
            self.module.train(is_training)
            for part in self._frozen_for_eval:
                part.training = False
            yield
        finally:
            for part, was_training in zip(self._parts, before, strict=True):
                vars(part)["training"] = was_training

    @contextlib.contextmanager
    def _unchanged(self) -> Iterator[None]:
        tables = [table for part in self._parts for table in (vars(part), buffer_table(part))]
        before = [dict(table) for table in tables]
        try:
            yield
        finally:
            for table, entries in zip(tables, before, strict=True):
                for key in table.keys() - entries.keys():
                    del table[key]
                table.update(entries)

    @contextlib.contextmanager
    def _holding(self, tensors: Mapping[str, Tensor], keeps_changes: bool) -> Iterator[None]:
        own = {name: slots.get() for name, slots in self.slots.items()}
        storages = {name: tensor.data for name, tensor in tensors.items()}
        try:
            for name, slots in self.slots.items():
                slots.put(tensors[name])
            yield
            for name, slots in self.slots.items() if keeps_changes else ():
                # The module may have replaced a tensor, as in ``self.count = self.count + 1`` or
                # ``self.weight.data = ...``. Its new values are then copied back.
                if slots.get().data_ptr() != storages[name].data_ptr():
                    storages[name].copy_(slots.get().detach())
        finally:
            for name, slots in self.slots.items():
                slots.put(own[name])

    def _move_unsaved_buffers(
        self, device: torch.device, dtype: torch.dtype, keeps_changes: bool
    ) -> None:
        """Move and cast non-persistent buffers. They have no store, as their shape may change."""
        for part in self._parts:
            for key in unsaved_buffer_names(part):
                if (tensor := buffer_table(part).get(key)) is not None:
                    wanted = dtype if tensor.is_floating_point() else tensor.dtype
                    buffer_table(part)[key] = tensor.to(device, wanted, copy=not keeps_changes)


def _is_frozen_for_eval(part: nn.Module) -> bool:
    """Return whether a part is frozen and in evaluation mode, like a pretrained backbone."""
    trained = [param.requires_grad for param in part.parameters()]
    return not part.training and bool(trained) and not any(trained)


def _require_supported(parts: list[nn.Module]) -> None:
    if any(isinstance(part, torch.jit.ScriptModule) for part in parts):
        raise ConfigurationError("its module is scripted or traced. Give the Python module itself.")
    if any(isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse for part in parts):
        raise ConfigurationError("its module has sparse gradients. Build it with sparse=False.")


@contextlib.contextmanager
def seeded(key: seeds.Key, device: torch.device, kinds: Collection[str]) -> Iterator[None]:
    """Seed these kinds of ``GENERATORS`` from ``key`` for the block, and then restore them."""
    with contextlib.ExitStack() as stack:
        if kinds:
            stack.enter_context(MODULES)
            seed = int(seeds.stream(*key).random_raw()) % 2**32
        if "torch" in kinds:
            stack.enter_context(modes.seeded(device, seed))
        if "random" in kinds:
            stack.callback(random.setstate, random.getstate())
            random.seed(seed)
        if "numpy" in kinds:
            stack.callback(np.random.set_state, np.random.get_state())
            np.random.seed(seed)
        yield
