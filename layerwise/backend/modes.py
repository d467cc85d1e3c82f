"""Grad mode, autocast and the random generators, set for a block of code and then restored."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch

from . import flags
from .devices import HOST
from .torch_internals import fp32_precision_of

_AUTOCASTING = "cpu", "cuda", "mps"


def half_dtype(precision: str, device: torch.device) -> torch.dtype | None:
    """Return the dtype to which a pass casts its activations and weights, if any.

    On the CPU, such casts would cost more than bfloat16 gains. There the native products round
    their operands as they read them.
    """
    halves = {"fp16": torch.float16, "bf16": None if device == HOST else torch.bfloat16}
    return halves.get(precision)


def computing(
    device: torch.device, with_gradients: bool, tf32: bool = False
) -> AbstractContextManager[object]:
    """Return a context that overrides the user's grad mode, inference mode, autocast and float32
    precision. ``tf32`` has an effect only on CUDA."""
    needs_flags = device.type == "cuda" or bool(flags.requests) or _is_cpu_precision_reduced()
    if needs_flags or autocast_dtype(device) or torch.is_inference_mode_enabled():
        overridden = flags.overridden(tf32) if needs_flags else contextlib.nullcontext()
        return _in_own_modes(device, with_gradients, overridden)
    return torch.set_grad_enabled(with_gradients)


def _is_cpu_precision_reduced() -> bool:
    """Return whether the user allows TF32 or bfloat16 in float32 products on the CPU."""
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
