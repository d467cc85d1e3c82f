"""The kernels that apply a formula to tiles, eager or native, and the choice between them."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import devices, replay
from ..errors import warn
from ..native.cpu import CpuRule, ThinProducts
from ..native.cuda import CudaRule
from ..native.templates import BuildError, Launch, NativeRule, Operands, addressable
from ..network.parameters import Parameter
from ..options.groups import Stepping
from ..storage.gradient import AutogradGradient, FactoredGradient, Gradient
from ..storage.store import Place, Store, cast
from ..storage.tiles import ALL_ROWS, rows_per_tile
from .eager import EagerProgram
from .expression import GRADIENT, c_assignments, c_lines
from .formula import BY_UNIT, FLUSH_EVERY_UPDATES, Adjustment, Formula, adjusted

# The eager rule goes over its tensors many times, so on the CPU they should stay in the cache.
_CACHED_ELEMENTS = 2**18
_UNADJUSTED = Adjustment()


class Scalars(NamedTuple):
    """All that differs between two updates but the gradient."""

    of_formula: tuple[float, ...]
    adjustments: Mapping[Parameter | None, Adjustment]

    def adjustment(self, param: Parameter | None) -> Adjustment:
        return self.adjustments.get(param, _UNADJUSTED)


class Tile(NamedTuple):
    """Some rows of a parameter's gradient. ``weights`` are the same rows on the device, and may
    be left out of a norm without penalties. ``unit_scales`` has a factor for each row."""

    param: Parameter | None
    gradient: Gradient
    rows: slice
    weights: Tensor | None
    unit_scales: Tensor | None = None


class TileSpec(NamedTuple):
    """A tile as the plan sees it. ``depth`` is the rows of its gradient's factors, or 0.

    Forming it with torch takes ``formed_bytes``, which stay, and ``forming_bytes`` for a moment.
    """

    shape: tuple[int, ...]
    steps: frozenset[str]
    depth: int = 0
    formed_bytes: int = 0
    forming_bytes: int = 0
    takes_norms: bool = False


class Kernel(ABC):
    """Applies a formula to tiles of one dtype. ``products`` serve the passes that go with it."""

    is_native = False
    products: ThinProducts | None = None

    def __init__(self, formula: Formula, dtype: torch.dtype) -> None:
        self.formula, self.dtype = formula, dtype

    def fuses(self, depth: int) -> bool:
        """Whether it takes factors of so many rows as they are, and stores no tile of theirs."""
        return False

    @abstractmethod
    def update(self, tile: Tile, state: Sequence[Tensor], scalars: Scalars) -> None:
        """Change the tile's weights and their ``state`` in place."""

    @abstractmethod
    def row_squares(self, tile: Tile, adjustment: Adjustment) -> Tensor:
        """The squared norm of each row of the adjusted gradient. A vector is one row."""

    @abstractmethod
    def scratch_bytes(self, tile: TileSpec) -> int:
        """The most that either call allocates at once."""


@functools.cache
def _adjusting(steps: frozenset[str]) -> EagerProgram:
    return EagerProgram({}, adjusted(steps))


class EagerKernel(Kernel):
    """Forms each tile of the gradient, and goes over it with torch's operators."""

    def __init__(self, formula: Formula, dtype: torch.dtype) -> None:
        super().__init__(formula, dtype)
        self._rule = EagerProgram(formula.assignments(GRADIENT))
        self._flush = EagerProgram(formula.flush(dtype))

    def adjusted(self, tile: Tile, adjustment: Adjustment) -> Tensor:
        """The gradient as the rule sees it."""
        gradient, unit_scales = tile.gradient.tile(tile.rows), tile.unit_scales
        if unit_scales is not None:
            unit_scales = unit_scales.view(-1, *[1] * (gradient.ndim - 1))
        elif adjustment == _UNADJUSTED:
            return gradient
        steps = adjustment.steps if unit_scales is None else adjustment.steps | {BY_UNIT}
        return _adjusting(steps)(gradient, [tile.weights], adjustment, unit_scales)

    def update(self, tile: Tile, state: Sequence[Tensor], scalars: Scalars) -> None:
        assert tile.weights is not None
        gradient = self.adjusted(tile, scalars.adjustment(tile.param))
        self.apply_rule(gradient, [tile.weights, *state], scalars)

    def apply_rule(self, gradient: Tensor, arrays: Sequence[Tensor], scalars: Scalars) -> None:
        """To a gradient that is adjusted already. ``arrays`` are the weights and their state."""
        values = *_UNADJUSTED, *scalars.of_formula
        operands = [gradient, *arrays]
        parts: Iterable[Sequence[Tensor]] = [operands]
        if gradient.is_cpu and gradient.numel() > _CACHED_ELEMENTS:
            parts = zip(
                *(x.split(rows_per_tile(x.shape, _CACHED_ELEMENTS)) for x in operands), strict=True
            )
        for part, *some in parts:
            self._rule(part, some, values)
            if values[-1]:
                self._flush(part, some, values)

    def row_squares(self, tile: Tile, adjustment: Adjustment) -> Tensor:
        return row_norms(self.adjusted(tile, adjustment)).square_()

    def scratch_bytes(self, tile: TileSpec) -> int:
        size = math.prod(tile.shape) * self.dtype.itemsize
        adjusting = max(tile.forming_bytes, size * _adjusting(tile.steps).temporaries)
        gradient = size if tile.steps else tile.formed_bytes
        return max(tile.formed_bytes + adjusting, gradient + size * self._rule.temporaries)


def row_norms(tile: Tensor, power: int = 2) -> Tensor:
    """Row by row, as one long float32 norm loses digits. A vector is one row."""
    norms: Tensor = torch.linalg.vector_norm(tile, power, tuple(range(tile.ndim > 1, tile.ndim)))
    return norms


class NativeKernel(Kernel):
    """The formula in C or CUDA C, in one pass that forms the gradient from its factors."""

    is_native = True

    def __init__(self, formula: Formula, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(formula, dtype)
        macros = native_macros(formula, dtype)
        self._rule: NativeRule
        if device == devices.HOST:
            self._rule = rule = CpuRule(dtype, macros)
            self.products = rule.products
        else:
            self._rule = CudaRule(dtype, macros, device)
        found, expected = _trial(device, self), _trial(device, eager(formula, dtype))
        if not torch.allclose(found, expected, rtol=1e-4):
            self._rule.discard()
            raise BuildError("it was compiled, but gave wrong values. Try another compiler")

    def fuses(self, depth: int) -> bool:
        return 0 < depth <= self._rule.most_depth

    def update(self, tile: Tile, state: Sequence[Tensor], scalars: Scalars) -> None:
        launch = self._rule.bind(self._operands(tile, state))
        replay.call(partial(_launch, launch, tile.param), scalars=scalars)

    def row_squares(self, tile: Tile, adjustment: Adjustment) -> Tensor:
        return self._rule.row_squares(self._operands(tile, ()), adjustment)

    def _operands(self, tile: Tile, state: Sequence[Tensor]) -> Operands:
        arrays, deltas = [] if tile.weights is None else [tile.weights, *state], None
        if self.fuses(tile.gradient.depth):
            deltas, inputs = tile.gradient.factors()
            deltas = addressable(cast(deltas, self.dtype))
            deltas = deltas if tile.rows is ALL_ROWS else deltas[:, tile.rows]
        else:
            inputs = tile.gradient.tile(tile.rows)
        return Operands(deltas, addressable(cast(inputs, self.dtype)), arrays, tile.unit_scales)

    def scratch_bytes(self, tile: TileSpec) -> int:
        rows = tile.shape[0] if len(tile.shape) > 1 else 1
        own = self._rule.scratch_bytes(rows, math.prod(tile.shape) // rows, tile.takes_norms)
        if self.fuses(tile.depth):  # The factors may need widening, or copying into row order.
            return own + tile.depth * sum(tile.shape) * self.dtype.itemsize
        return own + tile.formed_bytes + tile.forming_bytes


def _launch(launch: Launch, param: Parameter | None, scalars: Scalars) -> None:
    launch(scalars.adjustment(param) + scalars.of_formula)


def native_macros(formula: Formula, dtype: torch.dtype) -> dict[str, object]:
    """What the templates need to know of a formula."""
    gradient = adjusted(formula.steps)
    return {
        "SCALAR_COUNT": formula.scalar_count,
        "UPDATE": c_assignments(formula.assignments(gradient)),
        "FLUSH": c_assignments(formula.flush(dtype)),
        "ADJUST": c_lines({"adjusted": gradient}),
    }


def _trial(device: torch.device, kernel: Kernel) -> Tensor:
    """All that a kernel gives for made-up tiles: a factored one with edges, and a dense one."""

    def made_up(rows: int, columns: int, least: float) -> Tensor:
        steps = torch.arange(rows * columns, dtype=kernel.dtype, device=device) * 5 % 8
        return (steps / 8 + least).view(rows, columns)

    formula, shape, results = kernel.formula, (7, 131), []
    factored = FactoredGradient(shape, kernel.dtype, device)
    factored.add(made_up(3, shape[0], -0.5), made_up(3, shape[1], 0.125))
    dense = AutogradGradient(Store(made_up(*shape, 0), Place(device)))
    dense.write(ALL_ROWS, made_up(*shape, -0.5))
    wanted = Adjustment(0.5, 2**-7, 2**-10, -0.25, 0.25, 0.75)._asdict()
    wanted["least"] *= math.inf if "most" not in formula.steps else 1
    adjustment = Adjustment(**{k: v for k, v in wanted.items() if k in {*formula.steps, "least"}})
    options = Stepping(learning_rate=0.25, momentum=0.5, weight_decay=0.5)
    scalars = Scalars(formula.scalars(options, 0.25, FLUSH_EVERY_UPDATES), {None: adjustment})
    unit_scales = made_up(1, shape[0], 0.5)[0] if BY_UNIT in formula.steps else None
    for gradient in factored, dense:
        weights, state = made_up(*shape, 4), [made_up(*shape, 1 + 4 * n) for n in range(4)]
        tile = Tile(None, gradient, ALL_ROWS, weights, unit_scales)
        results.append(kernel.row_squares(tile, adjustment))
        kernel.update(tile, state[: len(formula.state)], scalars)
        results += [weights + 8, *state]
    return torch.cat([result.flatten() for result in results])


@functools.lru_cache(maxsize=256)
def eager(formula: Formula, dtype: torch.dtype) -> EagerKernel:
    return EagerKernel(formula, dtype)


@functools.cache
def _native(formula: Formula, dtype: torch.dtype, device: torch.device) -> NativeKernel | str:
    """Or why there is none. A lack of memory is no lasting cause."""
    if not devices.has_native_kernels(device):
        return "only the CPU and CUDA have one. Leave out compile=True"
    try:
        with devices.computing(device, with_gradients=False):
            return NativeKernel(formula, dtype, device)
    except BuildError as error:
        return str(error)
    except (OSError, RuntimeError, AttributeError) as error:  # Of a library or the driver.
        if devices.is_out_of_memory(error):
            raise
        return f"it cannot be loaded ({error}). Pass compile=False to do without"


_warned_of: set[str] = set()


def choose(
    formula: Formula, dtype: torch.dtype, device: torch.device, native: bool | None = None
) -> Kernel:
    """The native kernel, unless ``native`` is False or there is none to be had.

    It then warns, once in a process, unless the device has none and none was asked for.
    """
    if native is None:
        native = devices.has_native_kernels(device)
    found = _native(formula, dtype, device) if native else None
    if isinstance(found, str) and device.type not in _warned_of:
        _warned_of.add(device.type)
        warn(
            f"the update cannot be compiled for {device}: {found}. The eager rule runs instead; it "
            "is slower, and agrees to rounding."
        )
    return found if isinstance(found, Kernel) else eager(formula, dtype)
