"""All that differs between the CPU, CUDA, MPS and other devices."""

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ..core.errors import ConfigurationError, MemoryBudgetError
from ..system import host, limits
from . import flags
from .torch_internals import HAS_ONEDNN, fp32_precision_of

HOST = torch.device("cpu")

_AUTOCASTING = "cpu", "cuda", "mps"
_COPIES_IN_FLIGHT = 4
HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

# In the words of CUDA and MPS, cuBLAS and cuDNN 8, cuDNN 9, and MPS for one huge tensor.
_OUT_OF_MEMORY = "out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "Invalid buffer size"
# In those of torch on Unix and on Windows, C++, and cuDNN 9.
_OUT_OF_HOST_MEMORY = "can't allocate memory", "not enough memory", "bad_alloc", "HOST_ALLOCATION"
_BUILDS = "https://pytorch.org/get-started/locally/"
_INSTALL_FOR_OLD_CARDS = (
    'pip install --force-reinstall "torch<2.15" --index-url https://download.pytorch.org/whl/cu126'
)


def resolve(device: str | torch.device, dtype: torch.dtype) -> torch.device:
    """Return the device that ``device`` names. Raise if it cannot hold ``dtype`` tensors."""
    if isinstance(device, str) and device == "auto":
        device = _best_device(dtype)
    try:
        if str(device) == "cuda":
            _select_local_gpu()
        probe = torch.empty(0, dtype=dtype, device=device)
        if probe.is_meta:
            raise TypeError("it keeps no values")
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        advice = "Use 'auto', 'cpu' or a device that this build of PyTorch has."
        if str(device).startswith("cuda") and not torch.backends.cuda.is_built():
            advice += f" For a card, install a build with CUDA from {_BUILDS}."
        raise ConfigurationError(
            f"device {device!r} cannot hold {dtype} tensors here ({reason}). {advice}"
        ) from error
    if probe.is_cuda:
        _require_kernels(probe.device)
    return probe.device


@functools.cache
def _require_kernels(device: torch.device) -> None:
    """Raise if this build of torch has no code for the card. Only running some tells for sure."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if is_out_of_memory(error):  # The plan gives the clearer error.
            return
        if not _says(error, ("no kernel image", "invalid device function")):
            raise
        major, minor = capability = torch.cuda.get_device_capability(device)
        advice = f"Install a newer build from {_BUILDS}"
        if capability < (5, 0):
            advice = "No build of PyTorch 2.11 or later has any. Use a newer card"
        elif capability < (7, 5):
            advice = f"Install the build for CUDA 12.6 with `{_INSTALL_FOR_OLD_CARDS}`"
        raise ConfigurationError(
            f"PyTorch {torch.__version__} has no code for the {torch.cuda.get_device_name(device)} "
            f"(compute capability {major}.{minor}). {advice}, or give device='cpu'."
        ) from error


def _best_device(dtype: torch.dtype) -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() and dtype != torch.float64 else "cpu"


def _select_local_gpu() -> None:
    """Under torchrun, select the GPU of the local rank, unless the caller has chosen one.

    Processes share GPUs if there are too few.
    """
    if "LOCAL_RANK" in os.environ and not torch.cuda.current_device():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def identity(device: torch.device) -> str:
    """Return a name that tells a machine's devices apart, however each process numbers them."""
    is_cuda = device.type == "cuda"
    return str(torch.cuda.get_device_properties(device).uuid if is_cuda else device)


def synchronize(device: torch.device) -> None:
    if device.type in ("cuda", "mps"):
        torch.accelerator.synchronize(device)


def computing(
    device: torch.device, with_gradients: bool, tf32: bool = False
) -> AbstractContextManager[object]:
    """Return a context that overrides the caller's grad mode, inference mode, autocast and
    precision of float32. Only CUDA has ``tf32``."""
    has_flags = device.type == "cuda" or bool(flags.requests) or _may_round_on_cpu()
    if has_flags or autocast_dtype(device) or torch.is_inference_mode_enabled():
        overridden = flags.overridden(tf32) if has_flags else contextlib.nullcontext()
        return _in_own_modes(device, with_gradients, overridden)
    return torch.set_grad_enabled(with_gradients)


def _may_round_on_cpu() -> bool:
    """Return whether the caller has let float32 products on the CPU keep fewer bits."""
    precisions = fp32_precision_of("mkldnn", "matmul"), fp32_precision_of("mkldnn", "conv")
    return "tf32" in precisions or "bf16" in precisions


@contextlib.contextmanager
def _in_own_modes(
    device: torch.device, with_grad: bool, flags: AbstractContextManager[None]
) -> Iterator[None]:
    with uncast(device), flags, torch.inference_mode(False), torch.set_grad_enabled(with_grad):
        yield


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype that autocast casts to on this device, or ``None`` if it is off."""
    is_cast = device.type in _AUTOCASTING and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_cast else None


def uncast(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which autocast is off."""
    is_cast = autocast_dtype(device)
    return torch.autocast(device.type, enabled=False) if is_cast else contextlib.nullcontext()


@contextlib.contextmanager
def autocast(
    device: torch.device, full: torch.dtype, half: torch.dtype | None
) -> Iterator[torch.dtype | None]:
    """Turn on autocast to ``half`` and yield that, or yield ``None`` if torch cannot do so here."""
    can_cast = half and full == torch.float32 and device.type in _AUTOCASTING
    with torch.autocast(device.type, half) if can_cast else contextlib.nullcontext():
        yield half if can_cast else None


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed torch's global generators for the CPU and this device, and restore them on exit."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if device != HOST:
            module = torch.get_device_module(device)
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
            is_cuda = device.type == "cuda"
            (module.default_generators[device.index] if is_cuda else module).manual_seed(seed)
        torch.default_generator.manual_seed(seed)
        yield


def unfolds_convolutions(itemsize: int) -> bool:
    """Return whether the CPU's convolution may be the plain one, which copies each window."""
    return itemsize != 4 or not HAS_ONEDNN


def tile_elements(device: torch.device, rows: int) -> int:
    """Return the size of the fastest tile for a batch of so many rows.

    A small batch is bound by memory, and wants tiles that stay in cache; a large one is bound by
    its products, and wants them few and large. A GPU would wait for Python between small ones.
    """
    if device.type == "cuda":
        return 2**24
    return 2**22 if rows >= 256 else 2**21


def has_native_kernels(device: torch.device) -> bool:
    """Return whether ``native/`` has a template for the device. A compiler may still be missing."""
    return device == HOST or (device.type == "cuda" and not torch.version.hip)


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
    if device == HOST:  # malloc keeps what was freed, and BLAS packs its operands.
        return (14 + torch.get_num_threads()) * 2**20 + working_bytes + 4 * tile_bytes
    if device.type == "cuda":  # Segments of 2 and 20 MiB, and tiles whose copies are under way.
        return 64 * 2**20 + working_bytes // 4 + 2 * _COPIES_IN_FLIGHT * tile_bytes
    return 0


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


def require_room(device: torch.device, size: int) -> None:
    """Run out of memory now if ``size`` more bytes cannot be had. The CPU would not tell."""
    if device != HOST:
        # On CUDA, tiles whose copies are under way stay too. The plan's slack has room for this.
        torch.empty(size * (2 if device.type == "cuda" else 1), dtype=torch.uint8, device=device)


class Copier:
    """Moves tiles between the host and a device."""

    def fetch(self, tile: Tensor, device: torch.device) -> Tensor:
        """Return a copy on ``device`` of a tile on the host."""
        return tile.to(device)

    def send(self, tile: Tensor, destination: Tensor) -> None:
        """Copy a tile to ``destination`` on the host, which may be used only after ``finish``."""
        destination.copy_(tile)

    def finish(self) -> None:
        """Wait until all that was sent has arrived."""


class _CudaCopier(Copier):
    """A copier that goes through pinned buffers, on CUDA streams of its own.

    Python runs ahead of the GPU, so the next tile arrives and the last one leaves while this one is
    worked on. Torch reuses a pinned buffer only once its copy has ended.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._inward, self._outward = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._fetched: deque[torch.cuda.Event] = deque()
        self._sent: deque[tuple[torch.cuda.Event, Tensor, Tensor]] = deque()

    def fetch(self, tile: Tensor, device: torch.device) -> Tensor:
        work = torch.cuda.current_stream(device)
        self._fetched.append(work.record_event())
        if len(self._fetched) > _COPIES_IN_FLIGHT:  # Or tiles would pile up on the device.
            self._fetched.popleft().synchronize()
        with torch.cuda.stream(self._inward):
            copy = tile.pin_memory().to(device, non_blocking=True)
        work.wait_stream(self._inward)
        copy.record_stream(work)
        return copy

    def send(self, tile: Tensor, destination: Tensor) -> None:
        pinned = torch.empty_like(destination, pin_memory=True)
        self._outward.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._outward):
            pinned.copy_(tile, non_blocking=True)
        tile.record_stream(self._outward)
        self._sent.append((self._outward.record_event(), pinned, destination))
        self._complete_sends(keep=_COPIES_IN_FLIGHT)

    def finish(self) -> None:
        self._complete_sends(keep=0)

    def _complete_sends(self, keep: int) -> None:
        """Wait for all but the last ``keep`` sends, and copy them to their destinations."""
        while len(self._sent) > keep:
            copied, pinned, destination = self._sent.popleft()
            copied.synchronize()
            destination.copy_(pinned)


_PLAIN_COPIER = Copier()
_copiers = threading.local()


def copier(device: torch.device) -> Copier:
    """Return this thread's copier. A pass over tiles must call its ``finish`` at the end."""
    if device == HOST:
        return _PLAIN_COPIER
    known: dict[str, Copier] = vars(_copiers)
    if str(device) not in known:
        known[str(device)] = _CudaCopier(device) if device.type == "cuda" else _PLAIN_COPIER
    return known[str(device)]


def staging(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an empty host tensor for values that go to ``device``, pinned if that is CUDA.

    torch reuses pinned blocks, and aligns all alike, which matters since BLAS kernels round by
    alignment.
    """
    return torch.empty(shape, dtype=dtype, device=HOST, pin_memory=device.type == "cuda")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on ``device``.

    On CUDA the copy runs on a stream of its own, and the host does not wait for it.
    """
    return tensor if tensor.device == device else copier(device).fetch(tensor, device)


class PeakMeter:
    """Measures the peak memory since it was made; on the CPU, that above ``baseline`` bytes.

    The device's own peak counter belongs to the caller and is never reset. It is exact once it
    passes its earlier value; until then, and where there is none, the largest sample is used.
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
