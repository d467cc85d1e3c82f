"""Completes a layout that fits the device, by finding room for all that it keeps elsewhere."""

from dataclasses import dataclass, replace

from ..backend import device_memory, transfers
from ..core.errors import ConfigurationError
from ..core.units import format_bytes
from ..network.parameters import Parameter
from ..storage.store import DEVICE, DISK, HOST, Place
from ..storage.tiles import elements_per_tile
from .footprint import Footprint, footprint, recording_bytes
from .layout import OFFLOADED, Layout, Placement
from .resources import Resources
from .workload import Workload

_BEST_ON_DISK_FROM_BYTES = 2**26
# A larger step is not recorded. Python's share of its time is small, and a recording would keep
# all of its tensors alive.
_MAX_RECORDED_BYTES = 2**23
_LARGE_ACTIVATIONS = 2**24
_WATCHED_ACTIVATIONS = 2**20  # For smaller batches, asking for the memory use takes too long.


@dataclass(frozen=True, kw_only=True)
class StagePlan:
    """The plan of one stage. ``host_bytes`` and ``scratch_bytes`` are kept off the device.

    ``pinned_bytes`` are the host's buffers through which those travel, beside ``host_bytes``.
    """

    number: int
    layer: str
    layout: Layout
    footprint: Footprint
    resources: Resources
    host_bytes: int
    pinned_bytes: int
    scratch_bytes: int
    progress_file_bytes: int
    has_kernel_scratch: bool = False

    @property
    def peak_bytes(self) -> int:
        return self.footprint.peak

    @property
    def headroom(self) -> float:
        """How many times the work on a batch would fit in the budget."""
        fixed = self.footprint.resident + device_memory.context_bytes(self.resources.device)
        return max(1.0, (self.resources.budget_bytes - fixed) / (self.peak_bytes - fixed))

    @property
    def trims_heap(self) -> bool:
        """Whether to return the heap's free memory to the system after each micro-batch.

        Getting it back costs page faults, which are negligible only beside the products of a large
        net.
        """
        activations, resident = self.footprint.activations, self.footprint.resident
        return self.resources.is_cpu and _LARGE_ACTIVATIONS <= activations <= resident / 16

    @property
    def heap_limit(self) -> int | None:
        """The memory use above which the heap is trimmed between micro-batches, if it is watched.

        malloc often fails to reuse a large aligned block, so the heap grows by one such block at a
        time. A kernel's scratch memory is such a block, in each layer and in both passes.
        """
        activations = self.footprint.activations
        is_watched = self.resources.is_cpu and activations >= _WATCHED_ACTIVATIONS
        room = activations * (2 + 2 * self.has_kernel_scratch)
        return self.resources.budget_bytes - room if is_watched else None

    def without_best_on_disk(self) -> "StagePlan | None":
        """Return the plan to fall back on if the disk refuses the best weights, if there is one."""
        placement = replace(self.layout.placement, best=self.layout.placement.idle)
        fallback = replace(self, layout=replace(self.layout, placement=placement))
        return fallback if placement != self.layout.placement else None

    def place(self, kind: str) -> Place:
        """Return the place for a ``kind`` of store, which is a field of ``Placement``."""
        return self.resources.place(getattr(self.layout.placement, kind))

    def place_of(self, param: Parameter, is_trained: bool) -> Place:
        """Return where ``param`` lives during the stage."""
        if is_trained and not param.is_matrix:
            return Place(self.resources.device)
        return self.place("weights" if is_trained else "idle")


def place_stage(
    workload: Workload, resources: Resources, layout: Layout, cached: bool | None
) -> StagePlan | None:
    """Return the plan for ``layout``, with a location for everything that it offloads.

    ``cached`` pins whether features are cached. If there is then no room, return None.
    """
    sizes = workload.bytes_by_kind(layout.choices.dense_gradients)
    features = sizes.pop("features")
    pinned = _pinned_bytes(workload, layout, sizes)
    whole, resources = (
        resources,
        replace(resources, host_bytes=max(0, resources.host_bytes - pinned)),
    )
    placement, used = vars(layout.placement).copy(), dict.fromkeys([DEVICE, HOST, DISK], 0)
    # The stores that already have a location claim their room first.
    for kind in sorted(sizes, key=lambda kind: placement[kind] == OFFLOADED):
        if placement[kind] == OFFLOADED:
            placement[kind] = resources.offload_location(used[HOST] + sizes[kind])
        used[placement[kind]] += sizes[kind]
    if placement["best"] == DEVICE and _keeps_best_on_disk(workload, resources, used[DISK]):
        placement["best"], used[DISK] = DISK, used[DISK] + sizes["best"]
    _require_room(workload, resources, used)
    layout = replace(layout, placement=Placement(**placement))
    if features and (_is_worth_caching(workload) if cached is None else cached):
        needed = {location: size + features for location, size in used.items()}
        layout = _with_cache(workload, resources, layout, needed)
    if cached and not layout.choices.cached_features:
        return None
    used[layout.placement.features] += features if layout.choices.cached_features else 0
    layout = _with_replay(workload, resources, layout)
    return StagePlan(
        number=workload.stage.number,
        layer=workload.stage.layer,
        layout=layout,
        footprint=footprint(workload, layout),
        resources=whole,
        host_bytes=used[HOST],
        pinned_bytes=pinned,
        scratch_bytes=used[DISK],
        progress_file_bytes=workload.progress_file_bytes,
        has_kernel_scratch=workload.has_kernel_scratch(layout.recompute),
    )


def _pinned_bytes(workload: Workload, layout: Layout, sizes: dict[str, int]) -> int:
    """Return the bytes of the buffers for the tiles that each update fetches and sends back."""
    kinds = "weights", "state", "gradients"
    if not any(sizes[kind] and getattr(layout.placement, kind) != DEVICE for kind in kinds):
        return 0
    shapes = (param.values.shape for param in workload.network.params)
    tile = max(elements_per_tile(shape, layout.choices.tile_elements) for shape in shapes)
    return transfers.pinned_bytes(workload.model.device, tile * workload.model.dtype.itemsize)


def _require_room(workload: Workload, resources: Resources, used: dict[str, int]) -> None:
    if used[HOST] > resources.host_bytes:
        raise ConfigurationError(
            f"{workload.stage} would offload {format_bytes(used[HOST])} to 'cpu', but the host has "
            f"{format_bytes(resources.host_bytes)} to spare. Offload to 'disk', or leave it to "
            "the plan."
        )
    resources.require_disk(workload.stage, used[DISK])


def _keeps_best_on_disk(workload: Workload, resources: Resources, on_disk: int) -> bool:
    """Return whether the best weights go to disk although they would fit in memory.

    They are written at most once per validation. So if no budget is given, a large copy goes to
    disk, provided that this leaves room for the progress files.
    """
    if resources.is_budget_given or workload.best_bytes < _BEST_ON_DISK_FROM_BYTES:
        return False
    return resources.has_disk(on_disk + workload.best_bytes + 2 * workload.progress_file_bytes)


def _with_replay(workload: Workload, resources: Resources, layout: Layout) -> Layout:
    """Turn on replay if the step is small, batches are not split, and the budget has room."""
    if not workload.may_replay or layout.choices.micro_batch < workload.batches.rows:
        return layout
    replaying = replace(layout, replays=True)
    is_small = recording_bytes(workload, layout) <= _MAX_RECORDED_BYTES
    fits = is_small and footprint(workload, replaying).peak <= resources.budget_bytes
    return replaying if fits else layout


def _is_worth_caching(workload: Workload) -> bool:
    """Return whether caching features pays. It does not if the stage sees only some rows, once."""
    epochs, batches = workload.stage.options.stopping.epochs, workload.batches
    return epochs is None or epochs * batches.per_epoch * batches.rows >= batches.train.rows


def _with_cache(
    workload: Workload, resources: Resources, layout: Layout, needed: dict[str, int]
) -> Layout:
    """Cache the frozen layers' features in memory, or else on disk, or else not at all.

    ``needed`` has the bytes that each location would hold with the cache.
    """
    choices = replace(layout.choices, cached_features=True)
    location = DEVICE if resources.is_cpu else resources.offload_location(needed[HOST])
    placement = replace(layout.placement, features=location)
    cached = replace(layout, choices=choices, placement=placement)
    if location != DISK and footprint(workload, cached).peak <= resources.budget_bytes:
        return cached
    if needed[DISK] <= resources.disk_bytes():
        return replace(cached, placement=replace(placement, features=DISK))
    return layout
