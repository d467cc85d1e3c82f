"""Copies between the host and a device. On CUDA they use pinned memory and side streams."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .devices import HOST

COPIES_IN_FLIGHT = 4


def pinned_bytes(device: torch.device, tile_bytes: int) -> int:
    """Return the host memory that the copier pins for tiles of this size, in both directions.

    torch rounds each buffer up to a power of two, and keeps it for reuse.
    """
    if device.type != "cuda" or not tile_bytes:
        return 0
    return 2 * (COPIES_IN_FLIGHT + 1) * (1 << (tile_bytes - 1).bit_length())


def _pinned_or_pageable(empty: Callable[..., Tensor]) -> Tensor:
    """Call ``empty`` for a pinned tensor, or for a pageable one if the driver refuses.

    WSL2 pins less than 1 GB, and its error reads as if the card were full. Copies through pageable
    memory give the same result, but the host waits for them.
    """
    try:
        return empty(pin_memory=True)
    except RuntimeError:
        return empty()


class Copier:
    """Moves tiles between the host and a device."""

    def fetch(self, tile: Tensor, device: torch.device) -> Tensor:
        """Return a copy on ``device`` of a tile on the host."""
        return tile.to(device)

    def send(self, tile: Tensor, destination: Tensor) -> None:
        """Copy a tile to ``destination`` on the host, which may be used only after ``finish``."""
        destination.copy_(tile)

    def finish(self) -> None:
        """Wait until every tile that was sent has arrived."""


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
        if len(self._fetched) > COPIES_IN_FLIGHT:  # Keep tiles from piling up on the device.
            self._fetched.popleft().synchronize()
        with contextlib.suppress(RuntimeError):  # If the driver refuses, pageable memory serves.
            tile = tile.pin_memory()
        with torch.cuda.stream(self._inward):
            copy = tile.to(device, non_blocking=True)
        work.wait_stream(self._inward)
        copy.record_stream(work)
        return copy

    def send(self, tile: Tensor, destination: Tensor) -> None:
        pinned = _pinned_or_pageable(partial(torch.empty_like, destination))
        self._outward.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._outward):
            pinned.copy_(tile, non_blocking=True)
        tile.record_stream(self._outward)
        self._sent.append((self._outward.record_event(), pinned, destination))
        self._complete_sends(keep=COPIES_IN_FLIGHT)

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

    It comes from torch's allocator, which reuses pinned blocks and gives every tensor the same
    alignment. That matters because the rounding of BLAS kernels depends on the alignment.
    """
    if device.type == "cuda":
        return _pinned_or_pageable(partial(torch.empty, shape, dtype=dtype, device=HOST))
    return torch.empty(shape, dtype=dtype, device=HOST)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on ``device``.

    On CUDA the copy runs on a stream of its own, and the host does not wait for it.
    """
    return tensor if tensor.device == device else copier(device).fetch(tensor, device)
