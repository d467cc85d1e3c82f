"""The plan for applying a model: where its matrices rest, and how many rows go at a time."""

import itertools
import math
from dataclasses import dataclass

from .. import devices
from ..errors import MemoryBudgetError
from ..network.parameters import Parameter
from ..network.state import BesideStage, ModelState
from ..options.groups import Memory
from ..storage.store import Place
from ..storage.tiles import elements_per_tile
from ..units import format_bytes
from .activations import Rehearsal
from .footprint import size_of
from .layout import DEVICE, DISK, HOST
from .resources import Resources
from .search import SMALL_BATCH_TILE_ELEMENTS, halvings, smallest_tile

_MOST_ROWS = 256
_LEAST_ROWS_BEFORE_OFFLOAD = 16


@dataclass(frozen=True)
class InferencePlan:
    rows: int
    tile_elements: int
    matrices: Place

    def place_of(self, param: Parameter, model: ModelState) -> Place:
        if model.beside_stage:
            return param.place or self.matrices
        return self.matrices if param.is_matrix else Place(model.device)

    def settle(self, model: ModelState) -> None:
        """Put the weights in place; first those that leave the device, to make room."""
        moves = [(param, self.place_of(param, model)) for param in model.network.params]
        for param, place in sorted(moves, key=lambda move: move[1] == Place(model.device)):
            param.move(place)


def plan_inference(model: ModelState, options: Memory | None = None) -> InferencePlan:
    matrices = [param for param in model.network.params if param.is_matrix]
    largest = max(math.prod(param.shape) for param in matrices)
    tile_sizes = halvings(SMALL_BATCH_TILE_ELEMENTS, smallest_tile(largest))
    sizes = list(itertools.product(halvings(_MOST_ROWS, 1), tile_sizes))
    if model.beside_stage:
        return _beside_stage(model, model.beside_stage, sizes)
    resources, weights = Resources.survey(model, options or Memory()), size_of(matrices)
    away = resources.away(weights)
    vectors = size_of(model.network.params) - weights
    fixed = vectors + devices.context_bytes(model.device)
    needs = []
    for home, least_rows in (DEVICE, _LEAST_ROWS_BEFORE_OFFLOAD), (away, 1), (DEVICE, 1):
        for rows, tile in (size for size in sizes if size[0] >= least_rows):
            needs.append(
                fixed + weights * (home == DEVICE) + _working_bytes(model, rows, tile, home)
            )
            if needs[-1] <= resources.budget_bytes:
                resources.require_disk("the model", weights * (home == DISK))
                return InferencePlan(rows, tile, resources.place(home))
    parts = f"{format_bytes(fixed)} of it fixed"
    raise resources.refusal("applying the model", min(needs), parts, "narrow the widest layer")


def _beside_stage(
    model: ModelState, stage: BesideStage, sizes: list[tuple[int, int]]
) -> InferencePlan:
    room = min(stage.budget_bytes - stage.held_bytes, devices.free_bytes(model.device))
    for rows, tile in sizes:
        if (needed := _working_bytes(model, rows, tile, HOST)) <= room:
            return InferencePlan(rows, tile, stage.idle_place)
    raise MemoryBudgetError(
        f"applying the whole model needs {format_bytes(needed)}, but the running stage leaves only "
        f"{format_bytes(room)}. Raise memory_budget, or wait until training has ended.",
        stage.held_bytes + needed,
    )


def _working_bytes(model: ModelState, rows: int, tile_elements: int, home: str) -> int:
    network, itemsize = model.network, model.dtype.itemsize
    working = Rehearsal(
        model=model,
        rows=rows,
        tile_elements=tile_elements,
        half=itemsize,
        fetches_weights=home != DEVICE and model.device != devices.HOST,
    ).evaluate(network)
    tile = max(
        elements_per_tile(values.shape, tile_elements) * values.dtype.itemsize
        for values in model.weights.values()
    )
    return working + 8 * itemsize + devices.allocator_slack(model.device, working, tile)
