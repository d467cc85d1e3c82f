"""Calls ``cpu.c``, for matrix products, LSTMs and the update with a compiled formula."""

import ctypes
import functools
import sys
from collections.abc import Mapping, Sequence
from ctypes import c_double, c_longlong, c_void_p
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import replay
from ..torch_internals import EXTENSION_PATH, has_amx, has_avx512_bf16
from . import compiler
from .templates import ADDRESS_FIELDS, BuildError, Launch, Operands, addressable, is_plain, source

MAX_LSTM_UNITS = 208  # As in cpu_lstm.c.
_SCRATCH_BYTES = 900 * 1024  # For each thread, as in cpu.c.
# Below this much work, in multiplications, waking a second thread takes longer than it saves.
_THREADED_FROM = 2**19
_RULE_MULTIPLICATIONS = 16
# BLAS is as fast on a smaller matrix, unless there are so many multiplications.
_LARGE, _MUCH_WORK = 2**17, 2**21
_CAPABILITY = torch.backends.cpu.get_cpu_capability()
_HAS_AVX512, _HAS_AMX = _CAPABILITY == "AVX512", has_amx()
# With more rows, repacking costs BLAS little, and except on AMD's cores it is tuned by their maker.
_MOST_ROWS = (2**62 if compiler.is_amd() else 256) if _CAPABILITY.startswith("AVX") else 64

TEMPLATE_FLAGS = "-O2", "-ffp-contract=fast"
RULE_FLAGS = "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"


def _fields(kind: type, *names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names]


class _Operand(ctypes.Structure):
    """A matrix with any strides. This and the next three are laid out as in ``cpu.c``."""

    _fields_ = (
        *_fields(c_void_p, "values"),
        *_fields(c_longlong, "rows", "depth", "row_stride", "depth_stride", "strip"),
        *_fields(c_void_p, "packed"),
    )

    @classmethod
    def of(cls, x: Tensor) -> "_Operand":
        return cls(x.data_ptr(), *x.shape, *x.stride())


class _Forward(ctypes.Structure):
    _fields_ = (
        *_fields(_Operand, "x"),
        *_fields(c_longlong, "outputs"),
        *_fields(c_void_p, "weights", "bias", "result"),
    )


class _Product(ctypes.Structure):
    _fields_ = (
        *_fields(_Operand, "left"),
        *_fields(c_longlong, "columns", "array_count"),
        *_fields(c_void_p, *ADDRESS_FIELDS[1:], "scalars", "squares", "ending"),
    )


class _Lstm(ctypes.Structure):
    _fields_ = (
        *_fields(c_longlong, "steps", "rows", "units"),
        *_fields(c_void_p, "weights", "gates", "cells", "outputs", "by_cell"),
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


def _readable(x: Tensor) -> Tensor:
    """Return a matrix that C can read. It need not be copied just because it is transposed."""
    return addressable(x.T).T if x.stride(0) == 1 else addressable(x)


class CpuProducts:
    """Kernels that multiply by a matrix where it lies, which BLAS would first copy and repack.

    If they ``round``, they multiply float32 operands in bfloat16, and sum in float32.
    """

    def __init__(self, dtype: torch.dtype, rounds: bool = False) -> None:
        self.dtype, self.rounds = dtype, rounds
        more = ["cpu_lstm.c"] if dtype == torch.float32 and not rounds else []
        text = source("cpu.c", dtype, {"PAIRS": int(rounds and pairs_are_faster())}, *more)
        self.library = library = compiler.load(text, TEMPLATE_FLAGS)
        library.set_runtime(*_openmp_entries())
        for function, job in (library.forward, _Forward), (library.product, _Product):
            function.argtypes = ctypes.POINTER(job), c_longlong
        self._require_right_results()
        if more:
            for function in library.lstm_forward, library.lstm_backward:
                function.argtypes = ctypes.POINTER(_Lstm), c_longlong
            self._require_right_gates()

    @property
    def exact(self) -> "CpuProducts":
        return products(self.dtype) if self.rounds else self

    def _can_read(self, x: Tensor) -> bool:
        return x.dtype == self.dtype and x.is_cpu and is_plain(x) and replay.is_unobserved()

    def suits(self, x: Tensor, shape: tuple[int, ...]) -> bool:
        """Return whether these kernels beat BLAS for ``x`` and a matrix of this shape."""
        rows, size = x.shape[0], shape[0] * shape[1]
        is_large = size >= _LARGE or (size * rows >= _MUCH_WORK and _HAS_AVX512)
        return is_large and 4 <= rows <= _MOST_ROWS and min(shape) >= 32 and self._can_read(x)

    def leaves_to_amx(self, x: Tensor, shape: tuple[int, ...]) -> bool:
        """Return whether oneDNN's bfloat16 product is so much faster that it repays the casts."""
        is_large = len(x) >= 128 and shape[0] * shape[1] >= _LARGE
        return self.rounds and _HAS_AMX and is_large and x.dtype == self.dtype

    def multiply(self, x: Tensor, weights: Tensor, transposed: bool, bias: Tensor | None) -> Tensor:
        """Return ``x @ weights.T + bias``, or ``x @ weights + bias`` if ``transposed``."""
        (rows, width), shape = x.shape, weights.shape
        x_fits = (width, x.dtype, x.dtype) == (shape[not transposed], weights.dtype, self.dtype)
        bias_fits = bias is None or (bias.shape, bias.dtype) == ((shape[transposed],), x.dtype)
        if not (x_fits and bias_fits):
            raise RuntimeError(f"shapes {tuple(x.shape)} and {tuple(shape)} cannot be multiplied")
        result = x.new_empty((rows, shape[transposed]))
        if transposed:
            self.accumulate(result, x, weights, is_first=True)
            return result if bias is None else result.add_(bias)
        held = [each if each is None else addressable(each) for each in (weights, bias, result)]
        addresses = (each if each is None else each.data_ptr() for each in held)
        job = _Forward(_Operand.of(x := _readable(x)), shape[0], *addresses)
        replay.call(partial(_run, self.library.forward, job, rows * weights.numel(), (x, held)))
        return result

    def accumulate(self, total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
        """Add ``left @ right`` to ``total``. With ``is_first``, overwrite ``total`` instead."""
        left, right = held = _readable(left), addressable(right)
        fits = (*total.shape, left.shape[1]) == (len(left), right.shape[1], len(right))
        if not (fits and total.is_contiguous() and total.dtype == left.dtype == right.dtype):
            raise RuntimeError(f"shapes {left.shape} and {right.shape} cannot be multiplied")
        ending = ctypes.cast(self.library.assign if is_first else self.library.add, c_void_p)
        job = _Product(_Operand.of(left), right.shape[1], 1, right.data_ptr(), ending=ending)
        job.array0, work = total.data_ptr(), len(left) * right.numel()
        replay.call(partial(_run, self.library.product, job, work, (total, held)))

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


@functools.cache
def products(dtype: torch.dtype, rounds: bool = False) -> CpuProducts:
    return CpuProducts(dtype, rounds)


def pairs_are_faster() -> bool:
    """Return whether AVX-512's bfloat16 instruction doubles the speed, as on AMD's Zen 4 and 5.

    On Intel's cores it issues too seldom to beat float32. Those with AMX use that, through oneDNN.
    """
    return _HAS_AVX512 and has_avx512_bf16() and compiler.is_amd()


class CpuRule:
    """A ``NativeRule`` for the CPU.

    ``cpu.c`` forms the gradient and passes it to a callback, the ``ending``, which is either
    ``apply_rule`` or ``sum_squares``. Only those two are compiled for each formula.
    """

    max_depth = max(128, _MOST_ROWS)

    def __init__(self, dtype: torch.dtype, macros: Mapping[str, Any], rounds: bool = False) -> None:
        is_rounded = rounds and dtype == torch.float32 and (_HAS_AMX or pairs_are_faster())
        self.products = products(dtype, rounds=True) if is_rounded else products(dtype)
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
        (rows, columns, depth, _), deltas = operands.sizes(), operands.deltas
        scalars, update = self._scalars(), self.products.library.product
        results = ctypes.addressof(scalars), None if squares is None else squares.data_ptr()
        left = _Operand(rows=rows) if deltas is None else _Operand.of(deltas.T)
        sizes = columns, len(operands.arrays)
        job = _Product(left, *sizes, *operands.addresses()[1:], *results, ending)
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
