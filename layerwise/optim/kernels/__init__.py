"""The choice of a kernel, for the plan, the workspace and ``Optimizer`` alike."""

import functools

import torch

from ...backend import devices, modes, oom
from ...backend.native.templates import BuildError
from ...core.errors import warn
from ..formula import Formula
from .base import Kernel
from .eager import eager_kernel
from .native import NativeKernel


@functools.cache
def _native(formula: Formula, dtype: torch.dtype, device: torch.device) -> NativeKernel | str:
    """Return the native kernel, or the reason why there is none.

    Running out of memory raises instead, so that the failure is not cached.
    """
    if not devices.has_native_kernels(device):
        return "only the CPU and CUDA have one. Leave out compile=True"
    try:
        with modes.computing(device, with_gradients=False):
            return NativeKernel(formula, dtype, device)
    except BuildError as error:
        return str(error)
    except (OSError, RuntimeError, AttributeError) as error:  # From a library or the driver.
        if oom.is_out_of_memory(error):
            raise
        return f"it cannot be loaded ({error}). Pass compile=False to do without"


_warned_of: set[str] = set()


def choose(
    formula: Formula, dtype: torch.dtype, device: torch.device, native: bool | None = None
) -> Kernel:
    """Return the native kernel, or the eager one if ``native`` is False or the native one fails.

    By default, the native kernel is tried on devices that have one. A failure warns once for each
    type of device.
    """
    if native is None:
        native = devices.has_native_kernels(device)
    found = _native(formula, dtype, device) if native else None
    if isinstance(found, str) and device.type not in _warned_of:
        _warned_of.add(device.type)
        warn(
            f"the update cannot be compiled for {device}: {found}. The eager rule runs instead; it "
            "is slower, and agrees to rounding."
        )
    return found if isinstance(found, Kernel) else eager_kernel(formula, dtype)
