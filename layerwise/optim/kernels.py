"""Runs a formula on flat tiles: eagerly, or as one fused pass made by ``torch.compile``."""

import functools
import logging
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from .. import devices
from ..options.groups import Stepping
from .rules import Formula

logger = logging.getLogger("layerwise")

# Below this many parameters, compiling takes longer than it saves in a typical run.
COMPILE_FROM_PARAMETERS = 2**24
# The compiler decides from the first tile it sees whether to use threads.
_TRIAL_ELEMENTS = 2**16


class Kernel:
    """The eager kernel."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula

    def prepare(self, scalars: Sequence[float]) -> Sequence[Any]:
        """One update's scalars, in the form that ``run`` takes."""
        return scalars

    def run(self, w: Tensor, g: Tensor, state: Sequence[Tensor], scalars: Sequence[Any]) -> None:
        self.formula.apply(w, g, state, scalars)


class _CompiledKernel(Kernel):
    """Tiles have a dynamic length and scalars are tensors, so that it compiles only once."""

    def __init__(self, formula: Formula, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(formula)
        self._dtype, self._device = dtype, device
        # The compiler keeps at most eight variants of a code object, so each kernel gets its own.
        own = FunctionType(Formula.apply.__code__.replace(), Formula.apply.__globals__)
        self._fused = torch.compile(own, dynamic=True, fullgraph=True)

    def prepare(self, scalars: Sequence[float]) -> Sequence[Any]:
        return [torch.tensor(value, dtype=self._dtype, device=self._device) for value in scalars]

    def run(self, w: Tensor, g: Tensor, state: Sequence[Tensor], scalars: Sequence[Any]) -> None:
        if len(w) == 1:  # The compiler would make a variant for this one length.
            self.formula.apply(w, g, state, scalars)
        else:  # Detached, a tile is not a view, whose base the compiler would specialize on.
            self._fused(self.formula, w.detach(), g.detach(), [s.detach() for s in state], scalars)


@functools.lru_cache(maxsize=64)
def compiled(formula: Formula, dtype: torch.dtype, device: torch.device) -> Kernel | None:
    """The fused kernel, already tried on a tile; ``None`` where it cannot be built."""
    if not devices.may_compile(device):
        return None
    logger.info("compiling the update rule; the first time, this can take half a minute")
    try:
        kernel = _CompiledKernel(formula, dtype, device)
        with devices.computing(device, with_gradients=False):
            tile = torch.zeros(_TRIAL_ELEMENTS, dtype=dtype, device=device)
            w, g, *state = (tile.clone() for _ in range(2 + len(formula.state)))
            kernel.run(w, g, state, kernel.prepare(formula.scalars(Stepping(), 1.0, 1)))
    except Exception as error:  # Each missing tool fails in its own way.
        logger.info("the update rule did not compile: %s", str(error).partition("\n")[0])
        return None
    return kernel
