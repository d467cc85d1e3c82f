"""Captures a run of recorded operators as a CUDA graph, which the host launches in one call."""

import threading
from collections.abc import Callable, Sequence

import torch

_streams = threading.local()


class GraphCapture:
    """Turns lists of steps into graphs. These share a memory pool, so they must run one at a time.

    The steps compute into tensors that exist already, and the pool holds only their scratch memory.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()

    def __call__(self, steps: Sequence[Callable[[], object]]) -> Callable[[], object]:
        """Return a function that does what the steps do. Capturing them runs nothing."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(_capture_stream(self._device)):
            # The thread that reads ahead may allocate pinned memory meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                for step in steps:
                    step()
            finally:
                graph.capture_end()
        return graph.replay


def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return this thread's stream for capturing, since the default stream cannot capture."""
    known: dict[str, torch.cuda.Stream] = vars(_streams)
    if str(device) not in known:
        with torch.cuda.stream(stream := torch.cuda.Stream(device)):
            # cuBLAS keeps a workspace for each stream. Made in a capture, it would pin the pool.
            ones = torch.ones(8, 8, device=device)
            torch.addmm(ones[0], ones @ ones, ones)
        known[str(device)] = stream
    return known[str(device)]
