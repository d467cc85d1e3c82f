"""Finds a layout that fits, trying the cheapest remedies first. It never changes the batch."""

import bisect
import contextlib
import copy
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from ..backend import device_memory, devices
from ..core.errors import ConfigurationError
from ..core.units import format_bytes
from ..optim.state import BUNDLE_ELEMENTS
from ..storage.gradient import is_factored_smaller
from ..storage.store import DEVICE, DISK, HOST, nbytes
from .footprint import Footprint, footprint
from .layout import OFFLOADED, Choices, Layout, Placement
from .placement import StagePlan, place_stage
from .resources import Pool, Resources
from .workload import Workload

_MAX_TILES_PER_MATRIX = 256

# Each round tries every placement, with at least these rows in a micro-batch and elements in a
# tile. Sizes below the first round's cost more time than offloading does.
_ROUNDS = (128, 2**19), (16, 2**16), (1, 1)


def smallest_tile(largest_matrix: int) -> int:
    """Return the smallest useful tile size. Below it, a pass would spend its time in Python."""
    return max(BUNDLE_ELEMENTS, 2 ** (largest_matrix // _MAX_TILES_PER_MATRIX).bit_length() // 2)


def halvings(start: int, minimum: int) -> list[int]:
    """Return ``start``, then its half, its quarter and so on, down to ``minimum``."""
    halves = (start >> shift for shift in range(start.bit_length()))
    return [size for size in halves if size == start or size >= minimum]


@dataclass(frozen=True, kw_only=True)
class Shortage:
    """Describes an out-of-memory error.

    It says whether the host ran out, whether that happened while the stores were allocated, and how
    many attempts at the same task had already failed.
    """

    is_on_host: bool
    is_in_stores: bool
    earlier_tries: int


class Search:
    """The search for one stage's plan.

    ``may_split`` is called only when a batch would be split without the caller's request.
    """

    def __init__(
        self, workload: Workload, resources: Resources, may_split: Callable[[], bool]
    ) -> None:
        self.workload, self.resources = workload, resources
        self._loss_allows_splitting = may_split
        self._options = workload.stage.options.memory
        max_rows = min(workload.own_rows, workload.batches.rows_at_a_time)
        self._max_rows = min(self._options.micro_batch or max_rows, max_rows)
        self._pinned: Choices | None = None
        # The pools that overflowed under layouts that did fit the budget, by the bytes needed.
        self._overflows: dict[int, Pool] = {}

    def _may_split(self) -> bool:
        return not self.workload.obstacles_to_splitting and self._loss_allows_splitting()

    def pinned_to(self, common: Choices) -> "Search":
        """Return a search that keeps the gradient forms and kernel that the processes agreed on.

        It keeps their tile size too, if that fits.
        """
        search = copy.copy(self)
        search._pinned = common
        return search

    def within(self, limit: int) -> "Search":
        """Return a search whose budget is at most ``limit``."""
        search, budget = copy.copy(self), min(limit, self.resources.budget_bytes)
        search.resources = replace(self.resources, budget_bytes=budget)
        return search

    def best(self) -> StagePlan | None:
        """Return the fastest plan that fits, if any does."""
        return self._first_fitting(self._max_rows, is_fixed=bool(self._options.micro_batch))

    def with_available_kernel(self, choices: Choices) -> Choices:
        """Return a saved run's choices, with the eager kernel if the native one is missing here."""
        if not choices.is_native or self._options.compile is False:
            return choices
        return replace(choices, is_native=self.workload.kernel(True).is_native)

    def keeping(self, choices: Choices) -> StagePlan | None:
        """Return a plan with an earlier run's choices, if they still fit and obey the options."""
        options, rows, max_rows = self._options, choices.micro_batch, self._max_rows
        is_split_as_asked = rows == max_rows if options.micro_batch else rows <= max_rows
        is_kernel_as_asked = options.compile is None or choices.is_native == self._is_native()
        if not (is_split_as_asked and is_kernel_as_asked):
            return None
        bare, cached = replace(choices, cached_features=False), choices.cached_features
        for placement, recompute in itertools.product(self._placements(), self._recomputes()):
            layout = Layout(bare, placement, recompute)
            if self._fits(layout, rows) and (plan := self._placed(layout, cached)):
                return plan
        return None

    def smaller(self, failed: StagePlan, shortage: Shortage) -> StagePlan | None:
        """Return a plan that needs less than ``failed`` of what ran out, if there is one."""
        choices, peak, free = failed.layout.choices, failed.peak_bytes, self.resources
        rows = choices.micro_batch
        # Never count on more host memory than the failed plan did.
        host_bytes = min(free.host_bytes, failed.resources.host_bytes)
        was_asked_for = HOST in (self._options.offload, self._options.offload_weights)
        spares_host = shortage.is_on_host and not (free.is_cpu or was_asked_for)
        if spares_host:
            host_bytes = min(host_bytes, failed.host_bytes // 2)

        def within(limit: int, rows: int, is_fixed: bool) -> StagePlan | None:
            budget = min(free.budget_bytes, limit)
            room = free.host_bytes if was_asked_for else host_bytes
            self.resources = replace(free, budget_bytes=budget, host_bytes=room)
            return self._first_fitting(rows, is_fixed, like=choices)

        def halved() -> StagePlan | None:
            may_halve = rows > 1 and (rows < self.workload.batches.rows or self._may_split())
            return within(peak, -(-rows // 2), is_fixed=False) if may_halve else None

        def leaner() -> StagePlan | None:
            context = device_memory.context_bytes(free.device)
            offloading = within(context + failed.footprint.resident - 1, rows, is_fixed=True)
            return offloading or within(context + (peak - context) * 9 // 10, rows, is_fixed=True)

        if free.budget_bytes < peak or (spares_host and failed.host_bytes):  # The cause is known.
            return within(peak, rows, is_fixed=bool(self._options.micro_batch)) or halved()
        # If the stores did not fit, fewer rows would not help. During a batch the cause is unknown,
        # so the attempts alternate between offloading more and halving the micro-batch.
        if shortage.is_in_stores or shortage.earlier_tries % 2:
            with contextlib.suppress(ConfigurationError):  # There is nowhere to offload to.
                if plan := leaner():
                    return plan
        return halved() or leaner()

    def min_footprint(self) -> Footprint:
        """Return the footprint of the smallest layout that the options allow."""
        is_fixed = bool(self._options.micro_batch) or not self._may_split()
        sizes = {self._max_rows} if is_fixed else {self._max_rows, 1}
        every = (x for is_native in self._kernels(None) for x in self._layouts(1, is_native))
        layouts = itertools.product(every, sizes)
        found = (footprint(self.workload, _with_rows(layout, rows)) for layout, rows in layouts)
        return min(found, key=lambda candidate: candidate.peak)

    def refusal(self, smallest: Footprint) -> Exception:
        """Return the error which says that even ``smallest`` does not fit, and what would help."""
        if self._overflows:
            needed = min(self._overflows)
            return self._overflows[needed].refusal(self.workload.stage, needed)
        sizes = smallest.by_label()
        parts = ", ".join(f"{kind} {format_bytes(size)}" for kind, size in sizes.items() if size)
        names = "micro_batch", "offload", "offload_weights", "recompute", "compile"
        given = [name for name in names if getattr(self._options, name) is not None]
        widest = max(self.workload.network.layers[1:], key=lambda layer: layer.size).name
        remedy = f"leave {' and '.join(given)} to the plan" if given else f"narrow {widest}"
        if (obstacles := self.workload.obstacles_to_splitting) and not self._options.micro_batch:
            remedy = f"give micro_batch, which the plan will not choose as {obstacles[0]}"
        return self.resources.refusal(self.workload.stage, smallest.peak, parts, remedy)

    def _first_fitting(
        self, rows: int, is_fixed: bool, like: Choices | None = None
    ) -> StagePlan | None:
        """Return the first plan that fits.

        Its micro-batches have ``rows`` rows, or fewer unless ``is_fixed``. It keeps the kernel and
        the caching of ``like``.
        """
        cached = like.cached_features if like else None
        for is_native, (min_rows, min_tile) in itertools.product(self._kernels(like), _ROUNDS):
            for layout in self._layouts(min_tile, is_native):
                fitted = self._largest_fitting(layout, rows, rows if is_fixed else min_rows)
                if fitted and (plan := self._placed(fitted, cached)):
                    return plan
        return None

    def _placed(self, layout: Layout, cached: bool | None) -> StagePlan | None:
        if not self.resources.pools:
            return place_stage(self.workload, self.resources, layout, cached)
        left = self.resources.beside(footprint(self.workload, layout).peak)
        plan = place_stage(self.workload, left, layout, cached)
        if not (plan and plan.layout.choices.cached_features):
            return plan
        loads = {DEVICE: plan.peak_bytes, HOST: plan.host_bytes, DISK: plan.scratch_bytes}
        if self._fits_pools(loads):
            return plan
        return None if cached else place_stage(self.workload, left, layout, cached=False)

    def _layouts(self, min_tile: int, is_native: bool) -> Iterator[Layout]:
        """Yield the candidate layouts, from the fastest to the slowest."""
        workload = self.workload
        largest = max(param.size for param in workload.network.used_params)
        usual = devices.tile_elements(self.resources.device, workload.batches.rows)
        max_tile = self._pinned.tile_elements if self._pinned else usual
        tiles = halvings(max_tile, max(min_tile, smallest_tile(largest)))
        for placement in self._placements():
            forms = self._dense_gradient_lists(placement)
            for dense, recompute, tile in itertools.product(forms, self._recomputes(), tiles):
                choices = Choices(
                    micro_batch=1, dense_gradients=dense, tile_elements=tile, is_native=is_native
                )
                yield Layout(choices, placement, recompute)

    def _kernels(self, like: Choices | None) -> list[bool]:
        """Return the values of ``is_native`` to try.

        The native kernel's scratch memory grows with the threads, so the eager kernel is the last
        resort.
        """
        if earlier := like or self._pinned:
            return [earlier.is_native]
        is_native = self._is_native()
        return [True, False] if is_native and self._options.compile is None else [is_native]

    def _is_native(self) -> bool:
        return self.workload.kernel(self._options.compile).is_native

    def _recomputes(self) -> list[bool]:
        given = self._options.recompute if self.workload.stage.may_recompute else False
        return [False, True] if given is None else [given]

    def _dense_gradient_lists(self, placement: Placement) -> list[list[str]]:
        """Return the lists of matrices to try giving dense gradients.

        The first has those whose dense gradient is smaller than its factors. If weights and
        gradients are both offloaded, a second list has all matrices.
        """
        if self._pinned:
            return [self._pinned.dense_gradients]
        if self.workload.formula.rule.needs_factors:
            return [[]]
        matrices, rows = self.workload.matrices, self.workload.batches.rows
        factors = self.workload.training(recompute=False).factors
        smaller = [
            param.name
            for param in matrices
            if param.name not in factors  # A module left it out of the trace.
            or not is_factored_smaller(rows * factors[param.name].held_bytes, nbytes(param.values))
        ]
        is_all_worth_trying = placement.gradients != DEVICE and placement.weights != DEVICE
        return [smaller, [param.name for param in matrices]] if is_all_worth_trying else [smaller]

    def _placements(self) -> list[Placement]:
        """Return the placements to try.

        Each moves one more kind of store off the device, unless the options say where that kind
        lives.
        """
        given = {"state": self._options.offload, "weights": self._options.offload_weights}
        if self.resources.is_cpu:
            given = {kind: DEVICE if where == HOST else where for kind, where in given.items()}
        ladder = []
        runs_idle_layers = bool(self.workload.stage.options.learning.trainable)
        if runs_idle_layers and not self.resources.is_cpu and given["weights"] in (None, DEVICE):
            # First try to keep the untrained layers on the device, or each pass would fetch them.
            ladder.append(Placement(state=given["state"] or DEVICE, best=OFFLOADED))
        kinds = "idle", "state", "gradients", "weights"
        for count in range(0 if self.resources.is_cpu else 1, len(kinds) + 1):
            placement = {kind: given.get(kind) or OFFLOADED for kind in kinds[:count]}
            placement |= {kind: location for kind, location in given.items() if location}
            if "gradients" in placement:
                placement["gradients"] = placement["state"]
            ladder.append(Placement(**placement, best=placement.get("idle", DEVICE)))
        return list(dict.fromkeys(ladder))

    def _largest_fitting(self, layout: Layout, max_rows: int, min_rows: int) -> Layout | None:
        """Return the layout with the largest micro-batch in this range that fits, if any does."""
        fits = partial(self._fits, layout)
        if fits(max_rows):
            return _with_rows(layout, max_rows)
        if min_rows >= max_rows or not fits(min_rows) or not self._may_split():
            return None
        sizes = range(min_rows + 1, max_rows)
        rows = min_rows + bisect.bisect(sizes, False, key=lambda size: not fits(size))
        batch = self.workload.own_rows
        even = -(-batch // -(-batch // rows))  # As many micro-batches, of nearly one size.
        return _with_rows(layout, next(filter(fits, (even, rows, min_rows))))

    def _fits(self, layout: Layout, rows: int) -> bool:
        peak = footprint(self.workload, _with_rows(layout, rows)).peak
        if peak > self.resources.budget_bytes or not self.resources.pools:
            return peak <= self.resources.budget_bytes
        loads = Counter[str]()
        for kind, size in self.workload.bytes_by_kind(layout.choices.dense_gradients).items():
            location = getattr(layout.placement, kind)
            loads[DISK if location == OFFLOADED else location] += size
        return self._fits_pools({**loads, DEVICE: peak})

    def _fits_pools(self, loads: dict[str, int]) -> bool:
        full = {x.load(loads): x for x in self.resources.pools if x.load(loads) > x.size}
        self._overflows |= full
        return not full


def _with_rows(layout: Layout, rows: int) -> Layout:
    return replace(layout, choices=replace(layout.choices, micro_batch=rows))
