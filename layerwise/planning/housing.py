"""Completes a layout that fits the device, by finding room for all that it keeps elsewhere."""

from dataclasses import dataclass, replace

from .. import devices
from ..errors import ConfigurationError
from ..network.parameters import Parameter
from ..storage.store import Place
from ..units import format_bytes
from .footprint import Footprint, footprint, recording_bytes
from .layout import AWAY, DEVICE, DISK, HOST, Homes, Layout
from .resources import Resources
from .workload import Workload

_BEST_ON_DISK_FROM_BYTES = 2**26
# A larger step spends its time in its operators, and gains more from reusing memory.
_MOST_RECORDED_BYTES = 2**23


@dataclass(frozen=True, kw_only=True)
class StagePlan:
    """``host_bytes`` and ``scratch_bytes`` are what the stage keeps off the device."""

    number: int
    layer: str
    layout: Layout
    footprint: Footprint
    resources: Resources
    host_bytes: int
    scratch_bytes: int
    progress_file_bytes: int

    @property
    def peak_bytes(self) -> int:
        return self.footprint.peak

    @property
    def headroom(self) -> float:
        """How many times the work on a batch would fit in the budget."""
        fixed = self.footprint.resident + devices.context_bytes(self.resources.device)
        return max(1.0, (self.resources.budget_bytes - fixed) / (self.peak_bytes - fixed))

    def place(self, kind: str) -> Place:
        return self.resources.place(getattr(self.layout.homes, kind))

    def place_of(self, param: Parameter, is_trained: bool) -> Place:
        if is_trained and not param.is_matrix:
            return Place(self.resources.device)
        return self.place("weights" if is_trained else "aside")


def house(
    work: Workload, resources: Resources, layout: Layout, cached: bool | None
) -> StagePlan | None:
    """``cached`` pins whether features are cached. If there is then no room, there is no plan."""
    sizes = work.bytes_by_kind(layout.choices.dense_gradients)
    features = sizes.pop("features")
    homes, used = vars(layout.homes).copy(), dict.fromkeys([DEVICE, HOST, DISK], 0)
    for kind in sorted(sizes, key=lambda kind: homes[kind] == AWAY):  # Given homes fill up first.
        if homes[kind] == AWAY:
            homes[kind] = resources.away(used[HOST] + sizes[kind])
        used[homes[kind]] += sizes[kind]
    if homes["best"] == DEVICE and _keeps_best_on_disk(work, resources, used[DISK]):
        homes["best"], used[DISK] = DISK, used[DISK] + sizes["best"]
    _require_room(work, resources, used)
    layout = replace(layout, homes=Homes(**homes))
    if features and (_is_worth_caching(work) if cached is None else cached):
        layout = _with_cache(
            work, resources, layout, {home: size + features for home, size in used.items()}
        )
    if cached and not layout.choices.cached_features:
        return None
    used[layout.homes.features] += features * layout.choices.cached_features
    layout = _with_replay(work, resources, layout)
    return StagePlan(
        number=work.stage.number,
        layer=work.stage.layer,
        layout=layout,
        footprint=footprint(work, layout),
        resources=resources,
        host_bytes=used[HOST],
        scratch_bytes=used[DISK],
        progress_file_bytes=work.progress_file_bytes,
    )


def _require_room(work: Workload, resources: Resources, used: dict[str, int]) -> None:
    if used[HOST] > resources.host_bytes:
        raise ConfigurationError(
            f"{work.stage} would offload {format_bytes(used[HOST])} to 'cpu', but the host has "
            f"{format_bytes(resources.host_bytes)} to spare. Offload to 'disk', or leave it to "
            "the plan."
        )
    resources.require_disk(work.stage, used[DISK])


def _keeps_best_on_disk(work: Workload, resources: Resources, on_disk: int) -> bool:
    """They are written once a validation at most, so without a budget to spend, a large copy goes
    to a disk that has room for it and for progress files."""
    if resources.is_budget_given or work.best_bytes < _BEST_ON_DISK_FROM_BYTES:
        return False
    return resources.has_disk(on_disk + work.best_bytes + 2 * work.progress_file_bytes)


def _with_replay(work: Workload, resources: Resources, layout: Layout) -> Layout:
    """Where the step is small, a batch is one piece, and the budget has room to spare."""
    if not work.may_replay or layout.choices.micro_batch < work.batches.rows:
        return layout
    replaying = replace(layout, replays=True)
    is_small = recording_bytes(work, layout) <= _MOST_RECORDED_BYTES
    fits = is_small and footprint(work, replaying).peak <= resources.budget_bytes
    return replaying if fits else layout


def _is_worth_caching(work: Workload) -> bool:
    """Not if the stage will see only some of the rows, once."""
    epochs, batches = work.stage.options.stopping.epochs, work.batches
    return epochs is None or epochs * batches.per_epoch * batches.rows >= batches.train.rows


def _with_cache(
    work: Workload, resources: Resources, layout: Layout, needed: dict[str, int]
) -> Layout:
    """In memory, else on disk, else not at all. ``needed`` is each home's load with the cache."""
    choices = replace(layout.choices, cached_features=True)
    home = DEVICE if resources.is_cpu else resources.away(needed[HOST])
    cached = replace(layout, choices=choices, homes=replace(layout.homes, features=home))
    if home != DISK and footprint(work, cached).peak <= resources.budget_bytes:
        return cached
    if needed[DISK] <= resources.disk_bytes():
        return replace(cached, homes=replace(layout.homes, features=DISK))
    return layout
