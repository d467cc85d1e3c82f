"""The decisions that a plan makes for one stage."""

from dataclasses import dataclass

from ..core.serialization import saved_as
from ..storage.store import DEVICE

OFFLOADED = "away"  # During the search only: in host memory if there is room, else on disk.


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The decisions that affect rounding. A resumed run keeps them, so they are saved in files."""

    micro_batch: int = saved_as("micro_batch")
    dense_gradients: list[str] = saved_as("dense_gradients")
    tile_elements: int = saved_as("tile_elements")
    is_native: bool = saved_as("compiled")
    cached_features: bool = saved_as("cached_features", False)


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where each kind of store lives: on the device, in host memory or on disk.

    ``weights`` are the matrices that the stage trains, and ``gradients`` the dense ones. ``idle``
    are the layers that it does not train. On the CPU, the host is the device.
    """

    weights: str = DEVICE
    state: str = DEVICE
    gradients: str = DEVICE
    idle: str = DEVICE
    best: str = DEVICE
    features: str = DEVICE


@dataclass(frozen=True)
class Layout:
    """All the decisions for a stage. ``replays`` says whether its step is recorded and replayed."""

    choices: Choices
    placement: Placement
    recompute: bool
    replays: bool = False


@dataclass
class Sharding:
    """How several processes share the run.

    ``choices`` has each process's choices. ``ratios`` are their shares of a batch, or ``None``
    until those have been measured.
    """

    choices: list[list[Choices]] = saved_as("choices")
    ratios: list[float] | None = saved_as("ratios")
    is_measured: bool = saved_as("is_measured")
