"""Keeps a forked child from waiting for OpenMP threads that only its parent has."""

import ctypes
from collections.abc import Callable

import torch

from .torch_internals import EXTENSION_PATH

_OMP_PAUSE_SOFT = 1


def end_threads() -> Callable[[bool], None]:
    """Stop this thread's pool of GNU OpenMP threads, which a forked child would wait for forever.

    Each process starts a new pool when it needs one. If the pool cannot be stopped, the child uses
    a single thread. LLVM's runtime handles forks by itself.
    """
    runtime = ctypes.CDLL(EXTENSION_PATH)
    is_safe = hasattr(runtime, "__kmpc_fork_call") or not hasattr(runtime, "GOMP_parallel")
    if not is_safe and hasattr(runtime, "omp_pause_resource_all"):
        is_safe = not runtime.omp_pause_resource_all(_OMP_PAUSE_SOFT)
    return lambda is_child: torch.set_num_threads(1) if is_child and not is_safe else None
