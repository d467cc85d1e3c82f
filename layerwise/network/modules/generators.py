"""The random numbers of a caller's module: seeded by the batch, and repeatable."""

import contextlib
import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...backend import devices
from ...backend.torch_internals import DispatchMode
from ...core import seeds

_BERNOULLI = torch.ops.aten.bernoulli_.float
_BLOCK_ELEMENTS = 2**16


class DropoutMode(DispatchMode):
    """A dispatch mode that gives each row the same dropout masks, however its batch is split.

    On the CPU, every kind of torch's dropout fills its mask with ``bernoulli_``. Each such call
    gets a stream of its own, in which it jumps ahead to the first row of the micro-batch. Other
    devices keep their own generator, since drawing on the host would take longer than the layer.
    """

    def __init__(self, key: seeds.Key, first_row: int, rows: int, calls: int = 0) -> None:
        super().__init__()
        self._key, self._first_row, self._rows, self._calls = key, first_row, rows, calls

    def copy(self) -> "DropoutMode":
        """Return a mode that will draw what this one draws from now on."""
        return DropoutMode(self._key, self._first_row, self._rows, self._calls)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is _BERNOULLI and args[0].is_cpu and kwargs.get("generator") is None:
            self._calls += 1
            if args[0].ndim and not len(args[0]) % self._rows:
                return self._fill(*args)
        return op(*args, **kwargs)

    def _fill(self, mask: Tensor, probability: float = 0.5) -> Tensor:
        start, size = mask.numel() // self._rows * self._first_row, mask.numel()
        stream = seeds.stream(*self._key, self._calls).advance(start // 2)
        # Each word of the stream serves two elements.
        drawn = np.empty(-(-(size + start % 2) // 2) * 2, bool)
        for done in range(0, len(drawn), _BLOCK_ELEMENTS):
            block = drawn[done : done + _BLOCK_ELEMENTS]
            bits = stream.random_raw(len(block) // 2).view(np.uint32)
            np.less(bits, np.int64(probability * 2**32), out=block)
        return mask.copy_(torch.from_numpy(drawn[start % 2 :][:size]).view(mask.shape))


@dataclass(frozen=True)
class States:
    """The states of the global generators at one moment."""

    device: torch.device
    by_kind: dict[str, Any]

    @classmethod
    def now(cls, device: torch.device, kinds: Collection[str]) -> "States":
        found: dict[str, Any] = {}
        if "torch" in kinds:
            found["torch"] = torch.get_rng_state()
            if device != devices.HOST:
                found["device"] = torch.get_device_module(device).get_rng_state(device)
        if "random" in kinds:
            found["random"] = random.getstate()
        if "numpy" in kinds:
            found["numpy"] = np.random.get_state()
        return cls(device, found)

    def _put(self) -> None:
        setters: dict[str, Any] = {
            "torch": torch.set_rng_state,
            "device": lambda x: torch.get_device_module(self.device).set_rng_state(x, self.device),
            "random": random.setstate,
            "numpy": np.random.set_state,
        }
        for kind, state in self.by_kind.items():
            setters[kind](state)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Put the generators back to these states for the block."""
        current = States.now(self.device, self.by_kind)
        try:
            self._put()
            yield
        finally:
            current._put()
