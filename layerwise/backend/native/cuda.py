"""Compiles ``cuda.cu`` with NVRTC, and launches its kernels through the CUDA driver API.

torch's CUDA builds include NVRTC, so this needs no toolkit, host compiler or other package.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_longlong, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import compiler
from .templates import ADDRESS_FIELDS, BuildError, Launch, Operands, source

_WARP, _ROWS = 32, 4  # As in cuda.cu.
_BLOCK_THREADS = 128
_UPDATE_SPAN, _SQUARES_SPAN = 128, 1024
_REALS = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}
_OUT_OF_MEMORY = 2


def load_nvrtc(major: int) -> ctypes.CDLL:
    """Return the NVRTC library. torch has loaded its own on import, so the name is enough."""
    name = f"nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}"
    return ctypes.CDLL(name)


def load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _path_of(nvrtc: ctypes.CDLL) -> str:
    """Return the file from which NVRTC was loaded. Another process cannot find it by name."""
    if sys.platform == "win32":
        path = ctypes.create_unicode_buffer(2**15)
        ctypes.WinDLL("kernel32").GetModuleFileNameW(c_void_p(nvrtc._handle), path, len(path))
        return path.value
    info = (c_char_p * 4)()  # A Dl_info, whose first field is the path.
    ctypes.CDLL(None).dladdr(nvrtc.nvrtcCompileProgram, info)
    return os.fsdecode(info[0] or b"")


def compile_cubin(nvrtc: ctypes.CDLL, text: str, architecture: str) -> bytes:
    """Compile CUDA C to machine code. PTX would need a driver that is as new as NVRTC.

    A child process does it, because NVRTC takes over the handlers of SIGINT and SIGTERM.
    """
    if getattr(sys, "frozen", False) or not sys.executable:
        raise BuildError("this program has no Python to run NVRTC in. Pass compile=False")
    program = str(Path(__file__).with_name("nvrtc_child.py"))
    command = [sys.executable, "-I", "-S", program, _path_of(nvrtc), architecture]
    try:
        return compiler.run(command, input=text.encode())
    except subprocess.SubprocessError as error:
        raise BuildError(
            f"NVRTC failed for {architecture} ({compiler.complaint(error)!r}). Install a build of "
            "PyTorch that supports this card"
        ) from error


class Module:
    """A compiled CUDA module, loaded into the context that torch uses on a device."""

    def __init__(self, text: str, device: torch.device) -> None:
        if not torch.version.cuda:
            raise BuildError("this build of PyTorch is not for NVIDIA's CUDA. Pass compile=False")
        architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        cubin = compile_cubin(load_nvrtc(int(torch.version.cuda.split(".")[0])), text, architecture)
        self._driver = load_driver()
        self._device, card = device, c_int()
        self._context, self._module = c_void_p(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(card), device.index)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), card)
        with self._in_context():
            self._call("cuModuleLoadData", byref(self._module), cubin)

    def function(self, name: str) -> c_void_p:
        function = c_void_p()
        with self._in_context():
            self._call("cuModuleGetFunction", byref(function), self._module, name.encode())
        return function

    def launch(self, function: c_void_p, blocks: int, argument: ctypes.Structure) -> None:
        """Launch a kernel on torch's current stream. The driver copies ``argument`` at once."""
        stream = c_void_p(torch.cuda.current_stream(self._device.index).cuda_stream)
        sizes = blocks, 1, 1, _BLOCK_THREADS, 1, 1
        arguments = c_void_p(ctypes.addressof(argument))
        with self._in_context():
            self._call("cuLaunchKernel", function, *sizes, 0, stream, byref(arguments), None)

    @contextlib.contextmanager
    def _in_context(self) -> Iterator[None]:
        """Make the device's context current. This thread may have another device's, or none."""
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self._driver, name)(*arguments):
            cause = ": out of memory" if code == _OUT_OF_MEMORY else ""
            raise RuntimeError(f"{name} gave CUDA error {code}{cause}")


class CudaRule:
    """A ``NativeRule`` for CUDA: one kernel that updates, and one that takes norms."""

    max_depth = 64  # With more rows the matrix product dominates, and cuBLAS is faster at that.

    def __init__(self, dtype: torch.dtype, macros: Mapping[str, Any], device: torch.device) -> None:
        class Update(ctypes.Structure):
            _fields_ = (
                *((name, c_longlong) for name in ("rows", "columns", "depth", "stride", "span")),
                *((name, c_void_p) for name in (*ADDRESS_FIELDS, "squares")),
                ("scalars", _REALS[dtype] * macros["SCALAR_COUNT"]),
            )

        self._update, self._itemsize = Update, dtype.itemsize
        self._module = Module(source("cuda.cu", dtype, macros), device)
        self._apply_rule = self._module.function("apply_rule")
        self._sum_squares = self._module.function("sum_squares")

    def bind(self, operands: Operands) -> Launch:
        return self._bind(self._apply_rule, operands, _UPDATE_SPAN)

    def row_squares(self, operands: Operands, scalars: Sequence[float]) -> Tensor:
        rows, columns, *_ = operands.sizes()
        partial_sums = operands.inputs.new_empty((rows, _WARP * -(-columns // _SQUARES_SPAN)))
        self._bind(self._sum_squares, operands, _SQUARES_SPAN, partial_sums)(scalars)
        return partial_sums.sum(dim=1)

    def _bind(
        self, function: c_void_p, operands: Operands, span: int, squares: Tensor | None = None
    ) -> Launch:
        rows, columns, *_ = sizes = operands.sizes()
        address = None if squares is None else squares.data_ptr()
        argument = self._update(*sizes, span, *operands.addresses(), address)
        threads = _WARP * -(-rows // _ROWS) * -(-columns // span)
        blocks = -(-threads // _BLOCK_THREADS)

        def launch(scalars: Sequence[float], held: object = (operands, squares)) -> None:
            argument.scalars[: len(scalars)] = scalars
            self._module.launch(function, blocks, argument)

        return launch

    def scratch_bytes(self, rows: int, columns: int, takes_norms: bool) -> int:
        sums_per_row = 1 + _WARP * -(-columns // _SQUARES_SPAN)
        return rows * sums_per_row * self._itemsize if takes_norms else 0

    def discard(self) -> None:
        pass  # Nothing is cached on disk.
