"""Keeps a forked child from waiting for OpenMP threads that only its parent has."""

import ctypes
from collections.abc import Callable

import torch

from .torch_internals import EXTENSION_PATH

_OMP_PAUSE_SOFT = 1


def end_threads() -> Callable[[bool], None]:
    """End this thread's team in GNU's OpenMP, for which a child would wait for ever.

    Each process starts a new one when it needs it. LLVM's runtime sees to a fork by itself.
    """
    runtime = ctypes.CDLL(EXTENSION_PATH)
    is_safe = hasattr(runtime, "__kmpc_fork_call") or not hasattr(runtime, "GOMP_parallel")
    if not is_safe and hasattr(runtime, "omp_pause_resource_all"):
        is_safe = not runtime.omp_pause_resource_all(_OMP_PAUSE_SOFT)
    return lambda is_child: torch.set_num_threads(1) if is_child and not is_safe else None
