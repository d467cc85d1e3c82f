"""Finds a layout that fits, trying the cheapest remedies first. It never changes the batch."""

import bisect
import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from .. import devices
from ..optim.state import BUNDLE_ELEMENTS
from ..storage.gradient import is_factored_smaller
from ..storage.store import DEVICE, HOST, nbytes
from ..units import format_bytes
from .footprint import Footprint, footprint
from .layout import OFFLOADED, Choices, Layout, Placement
from .placement import StagePlan, place_stage
from .resources import Resources
from .workload import Workload

_MAX_TILES_PER_MATRIX = 256

# Each round tries every home, with at least these rows in a piece and elements in a tile. Pieces
# or tiles below the first round's cost more time than offloading does.
_ROUNDS = (128, 2**19), (16, 2**16), (1, 1)


def smallest_tile(largest_matrix: int) -> int:
    """Any smaller, and a pass would spend its time in Python."""
    return max(BUNDLE_ELEMENTS, 2 ** (largest_matrix // _MAX_TILES_PER_MATRIX).bit_length() // 2)


def halvings(start: int, least: int) -> list[int]:
    return [
        start >> shift
        for shift in range(start.bit_length())
        if not shift or start >> shift >= least
    ]


class Search:
    """``may_split`` is asked only when a batch would be split without the caller's request."""

    def __init__(
        self, workload: Workload, resources: Resources, may_split: Callable[[], bool]
    ) -> None:
        self.workload, self.resources = workload, resources
        self._loss_allows_splitting = may_split
        self._options = workload.stage.options.memory
        self._max_rows = min(
            self._options.micro_batch or workload.own_rows,
            workload.own_rows,
            workload.batches.rows_at_a_time,
        )
        self._pinned: Choices | None = None

    def _may_split(self) -> bool:
        return not self.workload.obstacles_to_splitting and self._loss_allows_splitting()

    def pinned_to(self, common: Choices) -> "Search":
        """A search that keeps a team's gradient forms and kernel, and its tile if that fits."""
        search = copy.copy(self)
        search._pinned = common
        return search

    def best(self) -> StagePlan | None:
        return self._first(self._max_rows, is_fixed=bool(self._options.micro_batch))

    def with_available_kernel(self, choices: Choices) -> Choices:
        """A saved run's choices, with the eager kernel if its native one cannot be had here."""
        if not choices.is_native or self._options.compile is False:
            return choices
        return replace(choices, is_native=self.workload.kernel(True).is_native)

    def keeping(self, choices: Choices) -> StagePlan | None:
        """A plan with the choices of an earlier run, if they still fit and obey the options."""
        options = self._options
        is_split_as_asked = choices.micro_batch == self._max_rows or (
            choices.micro_batch < self._max_rows and not options.micro_batch
        )
        is_kernel_as_asked = options.compile is None or choices.is_native == self._is_native()
        if not (is_split_as_asked and is_kernel_as_asked):
            return None
        bare = replace(choices, cached_features=False)
        for placement, recompute in itertools.product(self._placements(), self._recomputes()):
            layout = Layout(bare, placement, recompute)
            if self._fits(layout) and (
                plan := place_stage(self.workload, self.resources, layout, choices.cached_features)
            ):
                return plan
        return None

    def smaller(self, failed: StagePlan) -> StagePlan | None:
        """After running out of memory: pieces of half the size, or else a tenth less memory."""
        choices, budget = failed.layout.choices, self.resources.budget_bytes
        can_halve = choices.micro_batch > 1 and (
            choices.micro_batch < self.workload.batches.rows or self._may_split()
        )
        limit = failed.peak_bytes if can_halve else failed.peak_bytes * 9 // 10
        self.resources = replace(self.resources, budget_bytes=min(budget, limit))
        rows = -(-choices.micro_batch // 2) if can_halve else choices.micro_batch
        return self._first(rows, is_fixed=not can_halve, like=choices)

    def least(self) -> Footprint:
        """What the most frugal layout that the options allow would hold."""
        is_fixed = bool(self._options.micro_batch) or not self._may_split()
        sizes = {self._max_rows} if is_fixed else {self._max_rows, 1}
        every = (x for is_native in self._kernels(None) for x in self._layouts(1, is_native))
        layouts = itertools.product(every, sizes)
        found = (footprint(self.workload, _with_rows(layout, rows)) for layout, rows in layouts)
        return min(found, key=lambda candidate: candidate.peak)

    def refusal(self, least: Footprint) -> Exception:
        sizes = least.by_label()
        parts = ", ".join(f"{kind} {format_bytes(size)}" for kind, size in sizes.items() if size)
        names = "micro_batch", "offload", "offload_weights", "recompute", "compile"
        given = [name for name in names if getattr(self._options, name) is not None]
        widest = max(self.workload.network.layers[1:], key=lambda layer: layer.size).name
        remedy = f"leave {' and '.join(given)} to the plan" if given else f"narrow {widest}"
        if (obstacles := self.workload.obstacles_to_splitting) and not self._options.micro_batch:
            remedy = f"give micro_batch, which the plan will not choose as {obstacles[0]}"
        return self.resources.refusal(self.workload.stage, least.peak, parts, remedy)

    def _first(self, rows: int, is_fixed: bool, like: Choices | None = None) -> StagePlan | None:
        cached = like.cached_features if like else None
        for is_native, (min_rows, min_tile) in itertools.product(self._kernels(like), _ROUNDS):
            for layout in self._layouts(min_tile, is_native):
                fitted = self._largest_fitting(layout, rows, rows if is_fixed else min_rows)
                if fitted and (plan := place_stage(self.workload, self.resources, fitted, cached)):
                    return plan
        return None

    def _layouts(self, min_tile: int, is_native: bool) -> Iterator[Layout]:
        """From the cheapest in time to the dearest."""
        workload = self.workload
        largest = max(param.size for param in workload.network.used_params)
        most = devices.tile_elements(self.resources.device, workload.batches.rows)
        tile_sizes = halvings(
            self._pinned.tile_elements if self._pinned else most,
            max(min_tile, smallest_tile(largest)),
        )
        for placement in self._placements():
            for dense, recompute, tile in itertools.product(
                self._forms(placement), self._recomputes(), tile_sizes
            ):
                choices = Choices(
                    micro_batch=1, dense_gradients=dense, tile_elements=tile, is_native=is_native
                )
                yield Layout(choices, placement, recompute)

    def _kernels(self, like: Choices | None) -> list[bool]:
        """The native one's scratch grows with the threads, so the eager one is the last remedy."""
        if earlier := like or self._pinned:
            return [earlier.is_native]
        is_native = self._is_native()
        return [True, False] if is_native and self._options.compile is None else [is_native]

    def _is_native(self) -> bool:
        return self.workload.kernel(self._options.compile).is_native

    def _recomputes(self) -> list[bool]:
        given = self._options.recompute if self.workload.stage.may_recompute else False
        return [False, True] if given is None else [given]

    def _forms(self, placement: Placement) -> list[list[str]]:
        """The matrices with dense gradients: where those are smaller, or, off the device, all."""
        if self._pinned:
            return [self._pinned.dense_gradients]
        matrices, rows = self.workload.matrices, self.workload.batches.rows
        factors = self.workload.training(recompute=False).factors
        smaller = [
            param.name
            for param in matrices
            if param.name not in factors  # A module left it out of the rehearsal.
            or not is_factored_smaller(rows * factors[param.name].held_bytes, nbytes(param.values))
        ]
        is_all_worth_trying = placement.gradients != DEVICE and placement.weights != DEVICE
        return [smaller, [param.name for param in matrices]] if is_all_worth_trying else [smaller]

    def _placements(self) -> list[Placement]:
        """Each moves one more kind off the device, unless the options say where that lives."""
        given = {"state": self._options.offload, "weights": self._options.offload_weights}
        if self.resources.is_cpu:
            given = {
                kind: DEVICE if location == HOST else location for kind, location in given.items()
            }
        ladder = []
        kinds = "idle", "state", "gradients", "weights"
        for count in range(0 if self.resources.is_cpu else 1, len(kinds) + 1):
            placement = {kind: given.get(kind) or OFFLOADED for kind in kinds[:count]}
            placement |= {kind: location for kind, location in given.items() if location}
            if "gradients" in placement:
                placement["gradients"] = placement["state"]
            ladder.append(Placement(**placement, best=placement.get("idle", DEVICE)))
        return list(dict.fromkeys(ladder))

    def _largest_fitting(self, layout: Layout, most: int, least: int) -> Layout | None:
        if self._fits(_with_rows(layout, most)):
            return _with_rows(layout, most)
        if least >= most or not self._fits(_with_rows(layout, least)) or not self._may_split():
            return None
        sizes = range(least + 1, most)
        rows = least + bisect.bisect(
            sizes, False, key=lambda n: not self._fits(_with_rows(layout, n))
        )
        batch = self.workload.own_rows
        even = -(-batch // -(-batch // rows))  # As many pieces, of nearly one size.
        candidates = (_with_rows(layout, size) for size in (even, rows, least))
        return next(filter(self._fits, candidates))

    def _fits(self, layout: Layout) -> bool:
        return footprint(self.workload, layout).peak <= self.resources.budget_bytes


def _with_rows(layout: Layout, rows: int) -> Layout:
    return replace(layout, choices=replace(layout.choices, micro_batch=rows))
