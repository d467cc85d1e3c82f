"""Plans inference: where a model's matrices live, and how many rows go through at a time."""

import itertools
import math
from dataclasses import dataclass, replace

from ..backend import device_memory, devices
from ..core.errors import MemoryBudgetError
from ..core.units import format_bytes
from ..network.objective import Objective
from ..network.parameters import Parameter, bytes_of
from ..network.shapes import Fixed
from ..network.state import ModelState, RunningStage
from ..options.groups import Memory
from ..storage.store import DEVICE, DISK, HOST, Place
from ..storage.tiles import elements_per_tile
from .footprint import STAGING_BYTES_PER_ELEMENT
from .memory_profile import MemoryProfile, ProductConfig
from .resources import Resources
from .search import halvings, smallest_tile
from .tracing import TraceSpec

_MAX_ROWS = 256
_MAX_INPUT_BYTES = 2**26  # The limit on the inputs of one micro-batch.
_MIN_ROWS_BEFORE_OFFLOAD = 16
# A net that needs less than this is assumed to fit on the host. Asking the system for the free
# memory would take longer than applying it.
_ALWAYS_FREE_BYTES = 2**27


@dataclass(frozen=True)
class InferencePlan:
    """How to apply a model. It allocates up to ``working_bytes`` on the device."""

    rows: int
    tile_elements: int
    matrices: Place
    working_bytes: int = 0

    def place_of(self, param: Parameter, model: ModelState) -> Place:
        """Return where ``param`` should live. Under a running stage, it stays where it is."""
        if model.running_stage:
            return param.place or self.matrices
        return self.matrices if param.is_matrix else Place(model.device)

    def is_slight(self, model: ModelState) -> bool:
        """Return whether it needs so little of the host's memory that there is always room."""
        return model.device == devices.HOST and self.working_bytes < _ALWAYS_FREE_BYTES


def plan_inference(
    model: ModelState, options: Memory | None = None, shape: Fixed | None = None, start: int = 0
) -> InferencePlan:
    """Plan for rows of ``shape`` that enter the network above the layer ``start``.

    Without a shape, it plans for the shortest rows that the network accepts.
    """
    params = model.network.used_params
    largest = max((param.size for param in params), default=1)
    tile_sizes = halvings(devices.tile_elements(model.device, rows=1), smallest_tile(largest))
    elements = math.prod(shape or model.network.some_input_shape(1))
    fitting = max(1, _MAX_INPUT_BYTES // (elements * model.dtype.itemsize))
    row_counts = [rows for rows in halvings(_MAX_ROWS, 1) if rows <= fitting]
    sizes = list(itertools.product(row_counts, tile_sizes))
    if shape is None and not model.running_stage and _has_ample_room(model, options or Memory()):
        return InferencePlan(*sizes[0], Place(model.device))
    profile = _memory_profile(model, shape or model.network.some_input_shape(1), start)
    if model.running_stage:
        return _during_stage(model, model.running_stage, sizes, profile)
    resources = Resources.survey(model, options or Memory())
    weights = bytes_of(param for param in params if param.is_matrix)
    offload = resources.offload_location(weights)
    fixed = bytes_of(params) - weights + device_memory.context_bytes(model.device)
    needs = []
    staging = elements * STAGING_BYTES_PER_ELEMENT if model.device == devices.HOST else 0
    enough_rows = min(_MIN_ROWS_BEFORE_OFFLOAD, row_counts[0])
    for location, min_rows in (DEVICE, enough_rows), (offload, 1), (DEVICE, 1):
        for rows, tile in (size for size in sizes if size[0] >= min_rows):
            working = _working_bytes(model, profile, rows, tile, location) + rows * staging
            needs.append(fixed + (weights if location == DEVICE else 0) + working)
            if needs[-1] <= resources.budget_bytes:
                resources.require_disk("the model", weights if location == DISK else 0)
                return InferencePlan(rows, tile, resources.place(location), working)
    parts = f"{format_bytes(fixed)} of it fixed"
    raise resources.refusal("applying the model", min(needs), parts, "narrow the widest layer")


def _has_ample_room(model: ModelState, options: Memory) -> bool:
    """Return whether the model fits by a wide margin.

    Loading a file can then skip the trace, which a file with odd layers could make very slow.
    """
    shapes = model.network.shapes(model.network.some_input_shape(1))
    working = 64 * _MIN_ROWS_BEFORE_OFFLOAD * sum(map(math.prod, shapes.values())) + 2**28
    fixed = bytes_of(model.network.used_params) + device_memory.context_bytes(model.device)
    return fixed + working <= Resources.survey(model, options).budget_bytes


def _memory_profile(model: ModelState, shape: Fixed, start: int) -> MemoryProfile:
    network, is_fetched = model.network, bool(model.running_stage) and model.device != devices.HOST
    if start:
        upper = network.above(start)
        return TraceSpec(whole=upper, network=upper, shape=shape).inference()
    objective = Objective(losses=model.losses, has_accuracy=model.is_classifier)
    return TraceSpec(
        whole=network,
        network=replace(network, outputs=(*network.outputs, *objective.reads)),
        shape=shape,
        objective=objective,
        weighted=model.weighted,
        fetched=set(network.used_params) if is_fetched else (),
    ).evaluation()


def _during_stage(
    model: ModelState, stage: RunningStage, sizes: list[tuple[int, int]], profile: MemoryProfile
) -> InferencePlan:
    """Return a plan that fits in what the running stage leaves free."""
    room = min(stage.budget_bytes - stage.held_bytes, device_memory.free_bytes(model.device))
    for rows, tile in sizes:
        if (needed := _working_bytes(model, profile, rows, tile, HOST)) <= room:
            return InferencePlan(rows, tile, stage.idle_place)
    raise MemoryBudgetError(
        f"applying the whole model needs {format_bytes(needed)}, but the running stage leaves only "
        f"{format_bytes(room)}. Raise memory_budget, or wait until training has ended.",
        stage.held_bytes + needed,
    )


def _working_bytes(
    model: ModelState, profile: MemoryProfile, rows: int, tile_elements: int, location: str
) -> int:
    is_fetched, itemsize = location != DEVICE and model.device != devices.HOST, model.dtype.itemsize
    fetched = model.weights if is_fetched else ()
    working = profile.peak(rows, ProductConfig(tile_elements, model.device, model.dtype, fetched))
    tiles = (elements_per_tile(x.shape, tile_elements) for x in model.weights.values())
    tile = itemsize * max(tiles, default=0)
    slack = device_memory.allocator_slack(model.device, working, tile)
    if model.device == devices.HOST:  # The last rows may be fewer, and get code of their own.
        slack += profile.kernel_bytes + 2 * profile.code_bytes
    return working + 8 * itemsize + slack
