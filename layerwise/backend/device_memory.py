"""How much memory a device has in use and free, and what its allocator adds."""

import contextlib
import functools

import torch

from ..system import host, limits
from .devices import HOST
from .transfers import COPIES_IN_FLIGHT


def empty_cache(device: torch.device) -> None:
    """Give the allocator's unused memory back to the system."""
    module = torch.get_device_module(device)
    if device == HOST:
        host.release_freed_memory()
    elif hasattr(module, "empty_cache"):
        module.empty_cache()


def bytes_in_use(device: torch.device) -> int:
    """Return the bytes of an accelerator's live tensors, or the process's anonymous memory."""
    if device == HOST:
        return limits.anonymous_bytes()
    module = torch.get_device_module(device)
    if device.type == "mps":
        return int(module.current_allocated_memory())
    return int(module.memory_allocated(device)) if hasattr(module, "memory_allocated") else 0


def free_bytes(device: torch.device) -> int:
    """Return the bytes that can still be allocated, the allocator's own cache included."""
    if device == HOST:
        return limits.free_bytes()
    module = torch.get_device_module(device)
    if device.type == "mps":
        used = bytes_in_use(device)
        cached = module.driver_allocated_memory() - used
        return int(min(module.recommended_max_memory() - used, limits.free_bytes() + cached))
    if not hasattr(module, "mem_get_info"):
        return limits.UNLIMITED
    (free, total), used = module.mem_get_info(device), module.memory_allocated(device)
    share = module.get_per_process_memory_fraction(device) if device.type == "cuda" else 1
    return int(min(free + module.memory_reserved(device), share * total) - used)


def uses_host_memory(device: torch.device) -> bool:
    """Return whether the device's tensors take the host's memory, as those of a Mac's GPU do."""
    return device.type in ("cpu", "mps")


@functools.cache
def context_bytes(device: torch.device) -> int:
    """Return the bytes that a CUDA process holds for its context and cuBLAS's workspaces."""
    if device.type != "cuda":
        return 0
    before = torch.cuda.memory_allocated(device)
    with contextlib.suppress(RuntimeError):  # On a full GPU, the plan gives the clearer error.
        torch.mm(*torch.ones(2, 8, 8, device=device))  # The libraries load at their first use.
    workspace = max(torch.cuda.memory_allocated(device) - before, 9 * 2**20)  # 0 if made earlier.
    free, total = torch.cuda.mem_get_info(device)
    # Other processes' memory shows here too, and a context takes 300 to 700 MB.
    context = min(total - free - torch.cuda.memory_reserved(device), 700 * 10**6)
    return context + 2 * workspace  # Autograd's thread gets a workspace of its own.


def allocator_slack(device: torch.device, working_bytes: int, tile_bytes: int) -> int:
    """Return the allocator's overhead around ``working_bytes`` of short-lived tensors."""
    if device == HOST:  # malloc keeps freed blocks, and BLAS copies its operands.
        return (14 + torch.get_num_threads()) * 2**20 + working_bytes + 4 * tile_bytes
    if device.type == "cuda":  # Torch allocates 2 or 20 MiB at a time, and copies are in flight.
        return 64 * 2**20 + working_bytes // 4 + 2 * COPIES_IN_FLIGHT * tile_bytes
    return 0


def require_room(device: torch.device, size: int) -> None:
    """Raise torch's out-of-memory error now if ``size`` more bytes do not fit on an accelerator.

    The CPU is not checked, because there an allocation succeeds even if memory is short.
    """
    if device != HOST:
        # On CUDA, tiles that are still being copied take memory too. allocator_slack covers this.
        torch.empty(size * (2 if device.type == "cuda" else 1), dtype=torch.uint8, device=device)


class PeakMeter:
    """Measures the peak memory since its creation. On the CPU, ``baseline`` is subtracted.

    We never reset torch's peak counter, because the user may rely on it. Once the counter exceeds
    its starting value, it gives the exact peak. Until then, and on devices without a counter, the
    largest sample is used.
    """

    def __init__(self, device: torch.device, baseline: int) -> None:
        self._device = device
        self._baseline = baseline if device == HOST else 0
        self._earlier_peak = self._counter()
        self._sampled = 0

    def current_bytes(self) -> int:
        return bytes_in_use(self._device) - self._baseline

    def sample(self) -> None:
        """Note the memory that is in use now."""
        self._sampled = max(self._sampled, self.current_bytes())

    def peak_bytes(self) -> int:
        self.sample()
        counted = self._counter()
        return counted if counted > self._earlier_peak else self._sampled

    def _counter(self) -> int:
        counter = getattr(torch.get_device_module(self._device), "max_memory_allocated", None)
        return int(counter(self._device)) if counter else 0
