"""Runs a formula on tiles: eagerly, or as one fused pass made by torch's compiler."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import devices
from ..options.groups import Stepping
from ..storage.tiles import tiles
from .formula import Formula

logger = logging.getLogger("layerwise")

# The compiler decides from the first tile it sees whether to use threads.
_TRACED_ELEMENTS = 2**16
# The eager rule goes over its tensors many times, so on the CPU they should stay in the cache.
_CACHED_ELEMENTS = 2**20
# Eagerly, a flush costs a pass over the state, and few values can turn denormal in between.
FLUSH_EVERY_UPDATES = 8

Update = Callable[[Tensor, Tensor, Sequence[Tensor]], None]
"""Changes a tile of weights and its tiles of state, given the tile of the gradient."""


class Kernel:
    """The eager kernel."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula

    def update(self, options: Stepping, learning_rate: float, number: int) -> Update:
        """The update of this ``number``, counted from 1."""
        formula, scalars = self.formula, self.formula.scalars(options, learning_rate, number)
        apply = Formula.apply if number % FLUSH_EVERY_UPDATES else _apply_and_flush

        def run(w: Tensor, g: Tensor, state: Sequence[Tensor]) -> None:
            if w.numel() <= _CACHED_ELEMENTS or not w.is_cpu:
                apply(formula, w, g, state, scalars)
                return
            for rows in tiles(tuple(w.shape), _CACHED_ELEMENTS):
                apply(formula, w[rows], g[rows], [tile[rows] for tile in state], scalars)

        return run


class _CompiledKernel(Kernel):
    """Tiles are flat, of any length, and scalars come in a tensor, so that it compiles only once.

    It goes to ``torch.compile``'s back end directly. The front end would check at each call that
    nothing has changed, which takes as long as updating 200,000 weights.
    """

    def __init__(self, formula: Formula, dtype: torch.dtype, device: torch.device) -> None:
        from torch import _inductor  # It takes seconds to import.
        from torch.fx.experimental.proxy_tensor import make_fx

        def flat(scalars: Tensor, w: Tensor, g: Tensor, *state: Tensor) -> None:
            _apply_and_flush(formula, w, g, state, scalars.unbind())

        super().__init__(formula)
        self._dtype, self._device = dtype, device
        examples = _made_up_tiles(formula, _TRACED_ELEMENTS, dtype, device)
        scalars = self._as_tensor(formula.scalars(Stepping(), 1.0, 1))
        with _as_torch_compiles():
            graph = make_fx(flat, tracing_mode="symbolic")(scalars, *examples)
            inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
            # torch 2.11 cannot make a cache key of such inputs. The machine code is cached anyway.
            self._fused = _inductor.compile(graph, inputs, {"fx_graph_cache": False})

    def update(self, options: Stepping, learning_rate: float, number: int) -> Update:
        scalars = self._as_tensor(self.formula.scalars(options, learning_rate, number))

        def run(w: Tensor, g: Tensor, state: Sequence[Tensor]) -> None:
            self._fused(scalars, w.view(-1), g.contiguous().view(-1), *[s.view(-1) for s in state])

        return run

    def _as_tensor(self, scalars: Sequence[float]) -> Tensor:
        return torch.tensor(scalars, dtype=self._dtype, device=self._device)


@contextlib.contextmanager
def _as_torch_compiles() -> Iterator[None]:
    """Tracing patches torch for all threads. So it takes ``torch.compile``'s lock, and sets the
    flag by which compiled code in another thread knows that it is not the one being traced."""
    from torch._dynamo.convert_frame import compile_lock

    with compile_lock, getattr(torch.compiler, "_compile_session_context", _session_in_2_11)():
        yield


@contextlib.contextmanager
def _session_in_2_11() -> Iterator[None]:
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def _apply_and_flush(
    formula: Formula, w: Tensor, g: Tensor, state: Sequence[Tensor], scalars: Sequence[Any]
) -> None:
    formula.apply(w, g, state, scalars)
    formula.flush(state)


def is_worth_compiling(parameters: int, updates_per_epoch: int = 0) -> bool:
    """Compiling takes several seconds, and saves a nanosecond or two a parameter at each update.

    The limit on epochs has no say, since a run that is extended must equal one that was not.
    """
    return parameters >= 2**24 or (parameters >= 2**17 and parameters * updates_per_epoch >= 2**30)


def compiled(formula: Formula, dtype: torch.dtype, device: torch.device) -> Kernel | None:
    """The fused kernel, found to agree with the eager one; ``None`` where it cannot be built."""
    threads = torch.get_num_threads()  # They are part of the generated code.
    return _built(formula, dtype, device, threads)


@functools.lru_cache(maxsize=64)
def _built(formula: Formula, dtype: torch.dtype, device: torch.device, _: int) -> Kernel | None:
    if not devices.may_compile(device):
        return None
    logger.info("compiling the update rule; the first time, this can take half a minute")
    try:
        with devices.computing(device, with_gradients=False):
            kernel = _CompiledKernel(formula, dtype, device)
            results = []
            for each in kernel, Kernel(formula):
                w, g, *state = _made_up_tiles(formula, 101, dtype, device)
                each.update(Stepping(momentum=0.5), 0.5, 2)(w, g, state)
                results.append(torch.stack([w, *state]))
            if not torch.allclose(results[0], results[1], rtol=1e-3, atol=1e-3):
                raise ArithmeticError("the compiled rule gives other values")
    except Exception as error:  # Each missing tool fails in its own way.
        logger.info("the update rule did not compile: %s", str(error).partition("\n")[0])
        return None
    return kernel


def _made_up_tiles(
    formula: Formula, length: int, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """Weights, their gradient, and their state."""
    count = 2 + len(formula.state)
    return [torch.linspace(0.2, 0.6, length, dtype=dtype, device=device) for _ in range(count)]
