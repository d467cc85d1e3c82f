"""Chooses the device, and says what each kind of device can do."""

import functools
import os

import torch

from ..core.errors import ConfigurationError
from .oom import is_out_of_memory
from .torch_internals import HAS_ONEDNN

HOST = torch.device("cpu")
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
    """Raise if this build of torch has no kernels for the GPU. We run one to find out."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if is_out_of_memory(error):  # The plan gives the clearer error.
            return
        if "no kernel image" not in str(error) and "invalid device function" not in str(error):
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
    """Return an ID for the device that is the same in all processes, however they number it."""
    is_cuda = device.type == "cuda"
    return str(torch.cuda.get_device_properties(device).uuid if is_cuda else device)


def synchronize(device: torch.device) -> None:
    if device.type in ("cuda", "mps"):
        torch.accelerator.synchronize(device)


def unfolds_convolutions(itemsize: int) -> bool:
    """Return whether the CPU's convolution may use im2col, which copies each window."""
    return itemsize != 4 or not HAS_ONEDNN


def tile_elements(device: torch.device, rows: int) -> int:
    """Return the number of elements in the fastest tile for a batch of ``rows`` rows.

    A small batch is limited by memory bandwidth, so its tiles should fit in the cache. A large one
    is limited by its matrix products, which are faster on large tiles. On a GPU, small tiles would
    leave the device waiting for Python.
    """
    if device.type == "cuda":
        return 2**24
    return 2**22 if rows >= 256 else 2**21


def has_native_kernels(device: torch.device) -> bool:
    """Return whether ``native/`` has a template for the device. A compiler may still be missing."""
    return device == HOST or (device.type == "cuda" and not torch.version.hip)
