"""All that differs between the CPU, CUDA, MPS and other devices."""

import contextlib
import importlib.util
import itertools
import math
import mmap
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from .errors import ConfigurationError

HOST = torch.device("cpu")

_MAPPED_FROM_BYTES = 2**21
_mappings_made = itertools.count()

_ONEDNN_FROM_MULTIPLICATIONS = 2**25
_THIN = 64
_CPU_CAPABILITY = torch.backends.cpu.get_cpu_capability()
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)


def resolve(device: str | torch.device, dtype: torch.dtype) -> torch.device:
    """The device that ``device`` names, checked to hold ``dtype``."""
    if isinstance(device, str) and device == "auto":
        device = _best_device(dtype)
    try:
        probe = torch.zeros(1, dtype=dtype, device=device)
        probe.item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise ConfigurationError(
            f"device {device!r} cannot hold {dtype} tensors here ({reason}). "
            "Use 'auto', 'cpu' or a device that this build of PyTorch has."
        ) from error
    return probe.device


def _best_device(dtype: torch.dtype) -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() and dtype != torch.float64 else "cpu"


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A long-lived tensor. On the host, a large one is its own mapping, so freeing returns it."""
    count = math.prod(shape)
    if device != HOST or count * dtype.itemsize < _MAPPED_FROM_BYTES:
        return torch.zeros(shape, dtype=dtype, device=device)
    # On huge pages, tensors that start alike share cache sets, which made the update three times
    # slower. Multiples of 64 bytes keep the alignment, and with it every bit of a product.
    offset = next(_mappings_made) % 61 * 73 * 64
    memory = mmap.mmap(-1, offset + count * dtype.itemsize, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has huge pages on request.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype, offset=offset, count=count).view(shape)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right``, by the fastest route that the hardware has for these shapes."""
    if not _prefers_onednn(left, right):
        return torch.mm(left, right)
    if _prefers_flipped(left, right):
        flipped = _onednn_matmul(right.T, left.T.contiguous())
        return flipped.T.clone(memory_format=torch.contiguous_format)
    return _onednn_matmul(left, right)


def laid_out_for(left: Tensor, right: Tensor) -> Tensor:
    """``left`` in the layout that ``matmul`` wants, for use with many matrices like ``right``."""
    return left.T.contiguous().T if _prefers_flipped(left, right) else left


def _prefers_flipped(left: Tensor, right: Tensor) -> bool:
    """oneDNN repacks its second operand, so a few rows are better off there than a matrix is."""
    return len(left) <= _THIN and _prefers_onednn(left, right) and right.T.is_contiguous()


def _onednn_matmul(left: Tensor, right: Tensor) -> Tensor:
    """A private operator, but the public route, ``to_mkldnn()``, copies both operands."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return result


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """``total += left @ right``."""
    if _prefers_onednn(left, right):
        return total.add_(matmul(left, right))
    return total.addmm_(left, right)


def _prefers_onednn(left: Tensor, right: Tensor) -> bool:
    """Decided by shape and hardware, never by timing, so that runs repeat.

    MKL does not use AVX-512 on AMD processors, and oneDNN does. With AVX2, oneDNN wins only
    the thin products of a small batch.
    """
    if left.shape[0] * right.numel() < _ONEDNN_FROM_MULTIPLICATIONS:
        return False
    if not (_HAS_ONEDNN and left.is_cpu and left.dtype == torch.float32):
        return False
    if _CPU_CAPABILITY == "AVX2":
        return min(left.shape) <= _THIN
    return _CPU_CAPABILITY == "AVX512"


@contextlib.contextmanager
def computing(device: torch.device, with_gradients: bool) -> Iterator[None]:
    """Sets aside the caller's grad mode, inference mode and autocast."""
    is_cast = device.type in ("cpu", "cuda", "mps") and torch.is_autocast_enabled(device.type)
    uncast = torch.autocast(device.type, enabled=False) if is_cast else contextlib.nullcontext()
    with uncast, torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
        yield


def may_compile(device: torch.device) -> bool:
    """Whether ``torch.compile`` has a back end for the device. It may still lack a compiler."""
    if device.type == "cuda":
        has_triton = importlib.util.find_spec("triton") is not None
        return has_triton and torch.cuda.get_device_capability(device) >= (7, 0)
    return device == HOST


def empty_cache(device: torch.device) -> None:
    module = torch.get_device_module(device)
    if hasattr(module, "empty_cache"):
        module.empty_cache()


def bytes_in_use(device: torch.device) -> int:
    """Bytes of live tensors on an accelerator; on the CPU, the process's anonymous memory."""
    if device == HOST:
        return _anonymous_bytes()
    module = torch.get_device_module(device)
    if device.type == "mps":
        return int(module.current_allocated_memory())
    return int(module.memory_allocated(device)) if hasattr(module, "memory_allocated") else 0


def _anonymous_bytes() -> int:
    try:
        _, resident, file_backed, *_ = Path("/proc/self/statm").read_bytes().split()
    except OSError:  # Only Linux tells.
        return 0
    return (int(resident) - int(file_backed)) * mmap.PAGESIZE


class PeakMeter:
    """The most memory in use since the meter was made; on the CPU, above ``baseline`` bytes.

    The device's own peak counter belongs to the caller and is never reset. It is exact once it
    passes its earlier value; until then, and where there is none, samples stand in for it.
    """

    def __init__(self, device: torch.device, baseline: int) -> None:
        self._device = device
        self._baseline = baseline if device == HOST else 0
        self._earlier_peak = self._counter()
        self._sampled = 0

    def sample(self) -> None:
        self._sampled = max(self._sampled, bytes_in_use(self._device) - self._baseline)

    def peak_bytes(self) -> int:
        self.sample()
        counted = self._counter()
        return counted if counted > self._earlier_peak else self._sampled

    def _counter(self) -> int:
        module = torch.get_device_module(self._device)
        if not hasattr(module, "max_memory_allocated"):
            return 0
        return int(module.max_memory_allocated(self._device))
