"""Calls ``cpu.c``, for thin matrix products, LSTMs and the update with a compiled formula."""

import ctypes
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_double, c_longlong, c_void_p
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import replay
from ..torch_internals import EXTENSION_PATH
from . import compiler
from .templates import ADDRESS_FIELDS, BuildError, Launch, Operands, addressable, is_plain, source

MAX_ROWS = 128  # As in cpu.c.
MAX_LSTM_UNITS = 208  # As in cpu_lstm.c.
_SCRATCH_BYTES = 800 * 1024  # For each thread, as in cpu.c.
# Below this much work, in multiplications, waking a second thread takes longer than it saves.
_THREADED_FROM = 2**19
_RULE_MULTIPLICATIONS = 16

TEMPLATE_FLAGS = "-O2", "-ffp-contract=fast"
RULE_FLAGS = "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"


class _Product(ctypes.Structure):
    """The arguments of a product, as ``cpu.c`` lays them out."""

    _fields_ = (
        *((name, c_longlong) for name in ("rows", "outputs", "inputs")),
        *((name, c_void_p) for name in ("x", "weights", "bias", "result")),
    )


class _Update(ctypes.Structure):
    """The arguments of an update, as ``cpu.c`` lays them out."""

    _fields_ = (
        *((name, c_longlong) for name in ("rows", "columns", "depth", "stride", "array_count")),
        *((name, c_void_p) for name in (*ADDRESS_FIELDS, "scalars", "squares", "ending")),
    )


class _Lstm(ctypes.Structure):
    """The arguments of an LSTM's pass, as ``cpu_lstm.c`` lays them out."""

    _fields_ = (
        *((name, c_longlong) for name in ("steps", "rows", "units")),
        *((name, c_void_p) for name in ("weights", "gates", "cells", "outputs", "by_cell")),
    )


def _openmp_entries() -> list[c_void_p | None]:
    """Return GNU's and LLVM's entry points in torch's OpenMP runtime, or ``None`` for each.

    Windows does not search a library's dependencies for symbols, so there we load it by name.
    """
    runtime = ctypes.CDLL("libiomp5md.dll" if sys.platform == "win32" else EXTENSION_PATH)
    entries = (getattr(runtime, name, None) for name in ("GOMP_parallel", "__kmpc_fork_call"))
    return [entry and ctypes.cast(entry, c_void_p) for entry in entries]


def _run(function: Any, job: ctypes.Structure, multiplications: int, held: object) -> None:
    """Call a C function on ``job``. ``held`` keeps alive the memory that the job points to."""
    if not function(job, torch.get_num_threads() if multiplications >= _THREADED_FROM else 1):
        raise MemoryError


class ThinProducts:
    """Kernels that multiply a few rows by a matrix, which BLAS would first copy and repack."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        more = ["cpu_lstm.c"] if dtype == torch.float32 else []
        self.library = library = compiler.load(source("cpu.c", dtype, {}, *more), TEMPLATE_FLAGS)
        library.set_runtime(*_openmp_entries())
        jobs = (library.forward, _Product), (library.backward, _Product), (library.update, _Update)
        for function, job in jobs:
            function.argtypes = ctypes.POINTER(job), c_longlong
        self._require_right_results()
        if more:
            for function in library.lstm_forward, library.lstm_backward:
                function.argtypes = ctypes.POINTER(_Lstm), c_longlong
            self._require_right_gates()

    def _can_read(self, x: Tensor) -> bool:
        return x.dtype == self.dtype and x.is_cpu and is_plain(x) and replay.is_unobserved()

    def suits(self, x: Tensor, shape: tuple[int, ...]) -> bool:
        """Return whether these kernels beat BLAS for ``x`` and a matrix of this shape."""
        if not self._can_read(x):
            return False
        return 4 <= x.shape[0] <= 64 and min(shape) >= 32 and shape[0] * shape[1] >= 2**17

    def multiply(self, x: Tensor, weights: Tensor, transposed: bool, bias: Tensor | None) -> Tensor:
        """Return ``x @ weights.T + bias``, or ``x @ weights + bias`` if ``transposed``."""
        (rows, width), shape = x.shape, weights.shape
        x_fits = rows <= MAX_ROWS and (width, x.dtype) == (shape[not transposed], weights.dtype)
        bias_fits = bias is None or (bias.shape, bias.dtype) == ((shape[transposed],), x.dtype)
        if not (x_fits and bias_fits):
            raise RuntimeError(f"shapes {tuple(x.shape)} and {tuple(shape)} cannot be multiplied")
        result = x.new_empty((rows, shape[transposed]))
        held = [each if each is None else addressable(each) for each in (x, weights, bias, result)]
        job = _Product(rows, *shape, *(each if each is None else each.data_ptr() for each in held))
        function = self.library.backward if transposed else self.library.forward
        replay.call(partial(_run, function, job, rows * weights.numel(), held))
        return result

    def suits_lstm(self, gates: Tensor) -> bool:
        return self.dtype == torch.float32 and self._can_read(gates)

    def lstm(
        self,
        weights: Tensor | None,
        gates: Tensor,
        cells: Tensor,
        outputs: Tensor,
        by_cell: Tensor | None = None,
    ) -> None:
        """Run the LSTM's forward pass in place, or its backward pass if ``by_cell`` is given.

        ``cpu_lstm.c`` describes the tensors.
        """
        (steps, rows, width), units = gates.shape, cells.shape[2]
        held = weights if weights is None else addressable(weights), gates, cells, outputs, by_cell
        shapes = [(width, units), (steps, rows, 4 * units), (steps + 1, rows, units)]
        shapes += [(steps + (by_cell is None), rows, units), (rows, units)]
        if (steps > 1 if weights is None else units > MAX_LSTM_UNITS) or not all(
            x is None or (x.shape, x.dtype, x.is_contiguous()) == (shape, torch.float32, True)
            for x, shape in zip(held, shapes, strict=True)
        ):
            raise RuntimeError(f"these tensors do not fit an LSTM with gates {tuple(gates.shape)}")
        job = _Lstm(steps, rows, units, *(x if x is None else x.data_ptr() for x in held))
        function = self.library.lstm_forward if by_cell is None else self.library.lstm_backward
        work = gates.numel() * (_RULE_MULTIPLICATIONS if weights is None else units)
        replay.call(partial(_run, function, job, work, held))

    def _require_right_gates(self) -> None:
        """Raise if the compiled exponential is wrong, which happens if a compiler reorders sums."""
        pre = torch.linspace(-9, 9, 4 * 19, dtype=self.dtype, device="cpu").view(1, 1, -1)
        gates, state = pre.clone(), pre.new_zeros(2, 2, 1, 19)
        self.lstm(None, gates, state[0], state[1])
        if not torch.allclose(gates[..., :38], pre[..., :38].sigmoid(), atol=0):
            compiler.discard(self.library)
            raise BuildError("the C compiler's exponentials are wrong. Name another compiler in CC")

    def _require_right_results(self) -> None:
        """Raise if the compiled products are wrong. Small integers make the comparison exact."""
        values = torch.arange(71 * 71, dtype=self.dtype, device="cpu").view(71, 71) * 5 % 13 - 6
        for transposed, weights in (False, values[:67]), (True, values[:, :67]):
            x, bias = values[:39], values[1, :67]
            expected = (x[:, :, None] * (weights if transposed else weights.T)).sum(1) + bias
            if not torch.equal(self.multiply(x, weights, transposed, bias), expected):
                compiler.discard(self.library)
                raise BuildError("the C compiler's products are wrong. Name another compiler in CC")


thin_products: Callable[[torch.dtype], ThinProducts] = functools.cache(ThinProducts)


class CpuRule:
    """A ``NativeRule`` for the CPU.

    ``cpu.c`` forms the gradient and passes it to a callback, the ``ending``, which is either
    ``apply_rule`` or ``sum_squares``. Only those two are compiled for each formula.
    """

    max_depth = MAX_ROWS

    def __init__(self, dtype: torch.dtype, macros: Mapping[str, Any]) -> None:
        self.products = thin_products(dtype)
        self._library = compiler.load(source("cpu_rule.c", dtype, macros), RULE_FLAGS)
        self._scalars = c_double * macros["SCALAR_COUNT"]
        self._apply_rule = ctypes.cast(self._library.apply_rule, c_void_p)
        self._sum_squares = ctypes.cast(self._library.sum_squares, c_void_p)

    def bind(self, operands: Operands) -> Launch:
        return self._bind(operands, self._apply_rule, None)

    def row_squares(self, operands: Operands, scalars: Sequence[float]) -> Tensor:
        squares = operands.inputs.new_zeros(operands.sizes()[0], dtype=torch.float64)
        replay.call(partial(self._bind(operands, self._sum_squares, squares), scalars))
        return squares.to(operands.inputs.dtype)

    def _bind(self, operands: Operands, ending: c_void_p, squares: Tensor | None) -> Launch:
        rows, columns, depth, _ = sizes = operands.sizes()
        scalars, update = self._scalars(), self.products.library.update
        results = ctypes.addressof(scalars), None if squares is None else squares.data_ptr()
        job = _Update(*sizes, len(operands.arrays), *operands.addresses(), *results, ending)
        multiplications = rows * columns * (depth + _RULE_MULTIPLICATIONS)

        def launch(given: Sequence[float]) -> None:
            scalars[: len(given)] = given
            _run(update, job, multiplications, (operands, squares))

        return launch

    def scratch_bytes(self, rows: int, columns: int, takes_norms: bool) -> int:
        return torch.get_num_threads() * _SCRATCH_BYTES + (16 * rows if takes_norms else 0)

    def discard(self) -> None:
        compiler.discard(self._library)
        compiler.discard(self.products.library)
