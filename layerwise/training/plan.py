"""Decides how a stage's work is cut up. The loop obeys, and decides nothing about memory."""

import math
from dataclasses import dataclass

import torch

from .. import devices
from ..datasets.order import Batches
from ..network.graph import Network
from ..options.groups import Memory

# Below this many parameters, compiling takes longer than it saves in a typical run.
_COMPILE_FROM_PARAMETERS = 2**24
# A small batch is bound by memory, and wants tiles that stay in cache; a large one is bound by
# its products, and wants them few and large.
_SMALL_BATCH_TILE_ELEMENTS = 2**21
_LARGE_BATCH_TILE_ELEMENTS = 2**22
_LARGE_BATCH_ROWS = 256

PREDICT_ROWS = 256
PREDICT_TILE_ELEMENTS = 2**21


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The choices that affect rounding. A resumed run keeps them, and so every bit."""

    micro_batch: int
    dense_gradients: list[str]
    tile_elements: int
    compiled: bool

    def obey(self, options: Memory, batches: Batches) -> bool:
        if options.compile not in (None, self.compiled):
            return False
        if options.micro_batch is None:
            return self.micro_batch <= batches.rows_at_a_time
        return self.micro_batch == min(options.micro_batch, batches.rows_at_a_time)


def choose(network: Network, options: Memory, batches: Batches, device: torch.device) -> Choices:
    compiled = options.compile
    if compiled is None:
        size = sum(math.prod(param.shape) for param in network.params)
        compiled = size >= _COMPILE_FROM_PARAMETERS and devices.may_compile(device)
    return Choices(
        micro_batch=min(options.micro_batch or batches.rows, batches.rows_at_a_time),
        dense_gradients=[
            param.name
            for param in network.params
            if param.is_matrix and batches.rows * sum(param.shape) >= math.prod(param.shape)
        ],
        tile_elements=_LARGE_BATCH_TILE_ELEMENTS
        if batches.rows >= _LARGE_BATCH_ROWS
        else _SMALL_BATCH_TILE_ELEMENTS,
        compiled=compiled,
    )
