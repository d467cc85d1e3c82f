"""Calls a module with other tensors in its slots, and leaves it as it was."""

import contextlib
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ... import devices, seeds
from .outlining import tensors_in
from .tensors import LOCK, slots_of

GENERATORS = "torch", "random", "numpy"


class Harness:
    def __init__(self, module: nn.Module) -> None:
        self.module, self.slots = module, slots_of(module)
        self._parts = list(module.modules())
        self.batch_norms = [part for part in self._parts if isinstance(part, _BatchNorm)]

    def call(
        self,
        x: Tensor,
        tensors: Mapping[str, Tensor],
        *,
        is_training: bool,
        keeps_changes: bool,
        with_batch_statistics: bool = True,
    ) -> Any:
        """Without ``keeps_changes``, what it notes in its attributes is forgotten again."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(LOCK)
            stack.enter_context(self._in_mode(is_training))
            if not keeps_changes:
                stack.enter_context(self._unchanged())
            stack.enter_context(self._holding(tensors, x.device))
            for norm in () if with_batch_statistics else self.batch_norms:
                norm.training = False
            return self.module(x)

    @contextlib.contextmanager
    def _in_mode(self, is_training: bool) -> Iterator[None]:
        before = [part.training for part in self._parts]
        try:
            self.module.train(is_training)
            yield
        finally:
            for part, was_training in zip(self._parts, before, strict=True):
                vars(part)["training"] = was_training

    @contextlib.contextmanager
    def _unchanged(self) -> Iterator[None]:
        tables = [table for part in self._parts for table in (vars(part), part._buffers)]
        before = [dict(table) for table in tables]
        try:
            yield
        finally:
            for table, entries in zip(tables, before, strict=True):
                for key in table.keys() - entries.keys():
                    del table[key]
                table.update(entries)

    @contextlib.contextmanager
    def _holding(self, tensors: Mapping[str, Tensor], device: torch.device) -> Iterator[None]:
        own = {name: slots.get() for name, slots in self.slots.items()}
        elsewhere = [
            (part._buffers, key, tensor)
            for part in self._parts
            for key in part._non_persistent_buffers_set
            if (tensor := part._buffers.get(key)) is not None and tensor.device != device
        ]
        try:
            for name, slots in self.slots.items():
                slots.put(tensors[name])
            for table, key, tensor in elsewhere:
                table[key] = tensor.to(device)
            yield
            for name, slots in self.slots.items():  # As after ``self.count = self.count + 1``.
                if not slots.is_parameter and slots.get() is not tensors[name]:
                    tensors[name].detach().copy_(slots.get().detach())
        finally:
            for name, slots in self.slots.items():
                slots.put(own[name])
            for table, key, tensor in elsewhere:
                table[key] = tensor


class Linears(TorchFunctionMode):
    """Hands ``linear`` on one of the ``weights`` to ``multiply``, and reports any other use."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        multiply: Callable[[str, Tensor, Tensor | None], Tensor],
        on_other_use: Callable[[str], None],
    ) -> None:
        super().__init__()
        self._names = {id(weight): name for name, weight in weights.items()}
        self._multiply, self._on_other_use = multiply, on_other_use

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names, kwargs = self._names, kwargs or {}
        if func is functional.linear and len(args) == 3 and id(args[1]) in names:
            result, args = self._multiply(names[id(args[1])], args[0], args[2]), args[::2]
        else:
            result = func(*args, **kwargs)
        for tensor in tensors_in((*args, *kwargs.values())):
            if id(tensor) in names and next(tensors_in([result]), None) is not None:
                self._on_other_use(names[id(tensor)])  # Not if it only asked for its shape.
        return result


@contextlib.contextmanager
def seeded(key: seeds.Key, device: torch.device, kinds: Collection[str]) -> Iterator[None]:
    """These ``GENERATORS`` give what belongs to ``key``, and are then put back as they were."""
    with contextlib.ExitStack() as stack:
        if kinds:
            stack.enter_context(LOCK)
            seed = int(seeds.stream(*key).random_raw()) % 2**32
        if "torch" in kinds:
            stack.enter_context(devices.seeded(device, seed))
        if "random" in kinds:
            stack.callback(random.setstate, random.getstate())
            random.seed(seed)
        if "numpy" in kinds:
            stack.callback(np.random.set_state, np.random.get_state())
            np.random.seed(seed)
        yield
