"""Decides where the weights, gradients and state of a caller's model live, within a budget."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ...backend import device_memory, devices, transfers
from ...core.errors import MemoryBudgetError
from ...core.units import format_bytes
from ...network.modules.linear import as_linear
from ...options.groups import StageOptions
from ...storage import widened
from ...storage.gradient import OFFLOADED_FACTOR_SHARE
from ...storage.store import DEVICE, DISK, HOST
from ...system import limits
from ..formula import Formula
from .blocks import Block, sharing_memory
from .streamed import StreamedTensor

# The rest of a budget is for activations, whose size only the caller's batches decide.
_PLANNED_SHARE = 0.75
_TILES_IN_AN_UPDATE = 8
_STATE = "optimizer state"
_PLACE_NAMES = {DEVICE: "device", HOST: "host", DISK: "disk"}


@dataclass(frozen=True)
class OptimizerPlan:
    """Where an ``Optimizer`` keeps a model, as ``optimizer.plan()`` returns it. Print it.

    ``rows`` has what is kept, its place and its bytes, while the largest block trains.
    ``peak_bytes`` is the sum of those on the device, and leaves out the activations. If they come
    near the ``budget``, fixed weights and then the state leave an accelerator during the run.
    """

    device: torch.device
    budget: int | None
    rows: tuple[tuple[str, str, int], ...]
    offload: str
    away: str  # The place of weights that are not on the device.
    streamed: frozenset[Tensor] = field(repr=False)  # The weights that may be away.
    kept: frozenset[Tensor] = field(repr=False)  # Those of them that start on the device.

    @property
    def peak_bytes(self) -> int:
        return sum(size for _, place, size in self.rows if place == DEVICE)

    @property
    def state_bytes(self) -> int:
        return next(size for what, _, size in self.rows if what == _STATE)

    def __str__(self) -> str:
        lines = [f"{x:28}{_PLACE_NAMES[y]:8}{format_bytes(z):>12}" for x, y, z in self.rows if z]
        total = f"On {self.device}: {format_bytes(self.peak_bytes)}"
        if self.budget:
            left = format_bytes(self.budget - self.peak_bytes)
            total += f" of {format_bytes(self.budget)}, which leaves {left} for activations"
        return "\n".join([*lines, f"{total}."])


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


class _Planner:
    def __init__(
        self,
        module: nn.Module,
        blocks: Sequence[Block],
        always: Sequence[Tensor],
        options: StageOptions,
        device: torch.device,
        tile_elements: int,
    ) -> None:
        params, self.device, self._budget = (
            list(module.parameters()),
            device,
            options.memory.memory_budget,
        )
        pinned = {param for pair in sharing_memory(params) for param in pair}
        # Torch's recurrent layers keep their weights in one buffer, for cuDNN.
        pinned |= {p for x in module.modules() if isinstance(x, nn.RNNBase) for p in x.parameters()}
        movable = dict.fromkeys(x for x in params if _is_movable(x) and x not in pinned)
        self._small = _bytes(x for x in params if x not in movable) + _bytes(module.buffers())
        self._tiled = {
            x.weight for x in module.modules() if as_linear(x) or type(x) is nn.Embedding
        }
        self._trained = [[*always, *block.params] for block in blocks] or [list(always)]
        self._always = frozenset(x for x in always if x in movable)
        self._fixed = [x for x in movable if x not in self._always]
        self._block = max((_bytes(x for x in b.params if x in movable) for b in blocks), default=0)
        slots = len(Formula.of_stage(options).state)
        self.state = max(sum(_state_bytes(x, slots) for x in some) for some in self._trained)
        tile = min(tile_elements, max(x.numel() for x in params))
        tile *= max(widened.working_dtype(x.dtype).itemsize for x in params)
        # Other weights than those of linear layers and embeddings are fetched whole.
        whole = max((_bytes([x]) for x in movable if x not in self._tiled), default=0)
        whole *= transfers.COPIES_IN_FLIGHT + 1 if device.type == "cuda" else device != devices.HOST
        self._working = _TILES_IN_AN_UPDATE * tile + whole + device_memory.context_bytes(device)
        self._working += device_memory.allocator_slack(device, 0, tile)

    def _gradients(self, some: Sequence[Tensor], is_offloaded: bool) -> int:
        """Return the most that gradients take on the device, while one of them turns dense."""
        share = OFFLOADED_FACTOR_SHARE if is_offloaded else 1
        sizes = [x.numel() * (4 if x.dtype == torch.float16 else x.itemsize) for x in some]
        sizes = [
            int(n * share) if x in self._tiled else n for x, n in zip(some, sizes, strict=True)
        ]
        return sum(sizes) + max(sizes, default=0)

    def plan(self, offload: str, away: str, streams_trained: bool, keeps: bool) -> OptimizerPlan:
        """Return the plan with these remedies. If it ``keeps`` fixed weights, they fill it."""
        is_offloaded = offload != DEVICE
        rows = [
            ("vectors and buffers", DEVICE, self._small),
            (
                "weights that always train",
                away if streams_trained else DEVICE,
                _bytes(self._always),
            ),
            ("weights of a block", DEVICE, self._block),
            ("gradients", DEVICE, max(self._gradients(x, is_offloaded) for x in self._trained)),
            (_STATE, offload, self.state),
            ("working memory", DEVICE, self._working),
        ]
        room = _PLANNED_SHARE * (self._budget or math.inf) if keeps else 0
        room -= sum(size for _, place, size in rows if place == DEVICE)
        fixed, kept = _bytes(self._fixed) - self._block, []
        if self.device == devices.HOST:  # A file is as fast, and activations cannot evict weights.
            room = room - (self._budget or 0) / 4
        if fixed <= room:
            kept = self._fixed
        elif self.device != devices.HOST:
            kept = [x for x in self._fixed if (room := room - _bytes([x])) >= 0]
        on_device = min(fixed, _bytes(kept))
        rows += [("fixed weights", DEVICE, on_device), ("fixed weights", away, fixed - on_device)]
        streamed = frozenset(self._fixed) | (self._always if streams_trained else frozenset())
        return OptimizerPlan(
            self.device, self._budget, tuple(rows), offload, away, streamed, frozenset(kept)
        )


def make_plan(
    module: nn.Module,
    blocks: Sequence[Block],
    always: Sequence[Tensor],
    options: StageOptions,
    device: torch.device,
    tile_elements: int,
) -> OptimizerPlan:
    """Return the fastest plan that fits. Fixed weights leave first, since they travel one way."""
    planner, budget = (
        _Planner(module, blocks, always, options, device, tile_elements),
        options.memory.memory_budget,
    )
    has_room = limits.free_bytes() > 2 * (_bytes(module.parameters()) + planner.state)
    away = HOST if has_room and not device_memory.uses_host_memory(device) else DISK
    given = options.memory.offload
    given = DEVICE if given == HOST and device == devices.HOST else given
    remedies = [(given or DEVICE, False), (given or away, False), (given or away, True)]
    for offload, streams_trained in remedies:
        needed = planner.plan(offload, away, streams_trained, keeps=False).peak_bytes
        if budget is None or needed <= _PLANNED_SHARE * budget:
            return planner.plan(offload, away, streams_trained, keeps=True)
    least = math.ceil(needed / _PLANNED_SHARE)
    what, remedy = ("one block", "smaller blocks") if blocks else ("an update", "blocks='auto'")
    raise MemoryBudgetError(
        f"memory_budget is {format_bytes(budget or 0)}, but {what} needs at least "
        f"{format_bytes(least)} ({least:,} bytes), with a quarter left for activations. Raise it, "
        f"or give {'offload' if given == DEVICE else remedy}.",
        least,
    )


def _is_movable(param: Tensor) -> bool:
    """Vectors are small, and subclasses such as quantized weights have their own ways to move."""
    return type(param) in (nn.Parameter, StreamedTensor) and param.ndim > 1 and param.numel() > 0


def _state_bytes(param: Tensor, slots: int) -> int:
    remainder = widened.SLOT_DTYPE.itemsize if param.itemsize == 2 else 0
    return param.numel() * (slots * widened.working_dtype(param.dtype).itemsize + remainder)
