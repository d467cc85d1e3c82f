"""Recognizes out-of-memory errors, which each backend words differently."""

import contextlib
from collections.abc import Iterator

import torch

from ..core.errors import MemoryBudgetError

# These come, in order, from CUDA and MPS; cuBLAS and cuDNN 8; cuDNN 9; and MPS for a huge tensor.
_OUT_OF_MEMORY = "out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "Invalid buffer size"
# These come from torch on Unix; torch on Windows; C++; and cuDNN 9.
_OUT_OF_HOST_MEMORY = "can't allocate memory", "not enough memory", "bad_alloc", "HOST_ALLOCATION"


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether memory ran out. Most back ends raise a plain ``RuntimeError`` for that."""
    is_on_device = isinstance(error, torch.OutOfMemoryError) or _says(error, _OUT_OF_MEMORY)
    return is_on_device or is_out_of_host_memory(error)


def is_out_of_host_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or _says(error, _OUT_OF_HOST_MEMORY)


def _says(error: BaseException, phrases: tuple[str, ...]) -> bool:
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


@contextlib.contextmanager
def out_of_memory_as(message: str) -> Iterator[None]:
    """Turn running out of memory into a ``MemoryBudgetError``, in work that cannot be retried."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise MemoryBudgetError(message) from error
