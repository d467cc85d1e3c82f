"""Runs the CUDA path on the simulated card: its source through a C++ compiler, and its launches
through a stand-in for NVIDIA's driver, which checks the order and the types of the calls."""

import contextlib
import ctypes
import functools
from types import SimpleNamespace
from unittest import mock

import torch

from layerwise.backend import devices
from layerwise.backend.native import compiler, cuda
from layerwise.optim import kernels

_BEFORE = """
#include <math.h>
#define __CUDACC__
#define __device__
#define __global__
#define __forceinline__ inline
static struct { unsigned x; } blockIdx, blockDim, threadIdx;
"""
_AFTER = """
extern "C" void launch(void (*kernel)(Update), unsigned blocks, unsigned threads, void **given) {
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) kernel(*(Update *)given[0]);
}
"""
_CONTEXT, _STREAM = 0x7F00_0000_1000, 0x7F00_0000_2000  # Beyond 32 bits, as real handles are.


class Driver:
    """Each entry has the C types of the driver's own."""

    def __init__(self):
        self.launches, self._contexts, self._modules, self._owners = 0, [], {}, {}
        handle, number = ctypes.c_void_p, ctypes.c_uint
        to_handle = ctypes.POINTER(handle)
        for name, function, *types in [
            ("cuInit", lambda flags: flags, number),
            ("cuDeviceGet", self._give, ctypes.POINTER(ctypes.c_int), ctypes.c_int),
            ("cuDevicePrimaryCtxRetain", lambda to, n: self._give(to, _CONTEXT), to_handle, number),
            ("cuCtxPushCurrent_v2", lambda context: self._contexts.append(context) or 0, handle),
            ("cuCtxPopCurrent_v2", lambda to: self._give(to, self._contexts.pop()), to_handle),
            ("cuModuleLoadData", self._load, to_handle, ctypes.c_char_p),
            ("cuModuleGetFunction", self._find, to_handle, handle, ctypes.c_char_p),
            ("cuLaunchKernel", self._launch, handle, *[number] * 7, handle, handle, handle),
        ]:
            callback = ctypes.CFUNCTYPE(ctypes.c_int, *types)(function)
            setattr(self, f"_{name}", callback)
            # Untyped, as ctypes finds a function in a library.
            setattr(self, name, ctypes.cast(callback, ctypes.CDLL(None)._FuncPtr))

    def _give(self, to, value):
        to[0] = value
        return 0

    def _load(self, to, text):
        flags = "-xc++", "-O1", "-ffp-contract=off", "-w", "-nodefaultlibs"
        library = compiler.load(_BEFORE + text.decode() + _AFTER, flags)
        self._modules[library._handle] = library
        return self._give(to, library._handle) if self._contexts == [_CONTEXT] else 201

    def _find(self, to, module, name):
        address = ctypes.cast(self._modules[module][name.decode()], ctypes.c_void_p).value
        self._owners[address] = self._modules[module]
        return self._give(to, address)

    def _launch(self, function, blocks, *rest):
        *sizes, stream, arguments, extra = rest
        threads = sizes.pop(2)
        if (self._contexts, stream, extra, sizes) != ([_CONTEXT], _STREAM, None, [1, 1, 1, 1, 0]):
            return 1
        self.launches += 1
        pointers = ctypes.c_void_p(function), ctypes.c_void_p(arguments)
        self._owners[function].launch(pointers[0], blocks, threads, pointers[1])
        return 0


@contextlib.contextmanager
def emulated(compile_cubin=lambda nvrtc, text, architecture: text.encode()):
    """Within it, the simulated card has native kernels. Yields the driver."""
    driver, stream = Driver(), SimpleNamespace(cuda_stream=_STREAM)
    with contextlib.ExitStack() as stack:
        for owner, name, value in [
            (devices, "has_native_kernels", lambda device: True),
            (kernels, "_native", functools.cache(kernels._native.__wrapped__)),
            (kernels, "_warned_of", set()),
            (cuda, "load_nvrtc", lambda major: None),
            (cuda, "load_driver", lambda: driver),
            (cuda, "compile_cubin", compile_cubin),
            (torch.version, "cuda", "12.6"),
            (torch.cuda, "get_device_capability", lambda device: (5, 2)),
            (torch.cuda, "current_stream", lambda device: stream),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value))
        yield driver
