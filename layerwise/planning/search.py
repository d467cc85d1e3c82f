"""Finds a layout that fits, trying the cheapest remedies first. It never changes the batch."""

import bisect
import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from .. import devices
from ..optim.state import BUNDLE_ELEMENTS
from ..storage.store import nbytes
from ..units import format_bytes
from .footprint import KINDS, Footprint, footprint
from .housing import StagePlan, house
from .layout import AWAY, DEVICE, HOST, Choices, Homes, Layout
from .resources import Resources
from .workload import Workload

_MOST_TILES_PER_MATRIX = 256

# Each round tries every home, with at least these rows in a piece and elements in a tile. Pieces
# or tiles below the first round's cost more time than offloading does.
_ROUNDS = (128, 2**19), (16, 2**16), (1, 1)


def smallest_tile(largest_matrix: int) -> int:
    """Any smaller, and a pass would spend its time in Python."""
    return max(BUNDLE_ELEMENTS, 2 ** (largest_matrix // _MOST_TILES_PER_MATRIX).bit_length() // 2)


def halvings(start: int, least: int) -> list[int]:
    return [
        start >> shift
        for shift in range(start.bit_length())
        if not shift or start >> shift >= least
    ]


class Search:
    """``may_split`` is asked only when a batch would be split without the caller's request."""

    def __init__(self, work: Workload, resources: Resources, may_split: Callable[[], bool]) -> None:
        self.work, self.resources = work, resources
        self._loss_allows_splitting = may_split
        self._options = work.stage.options.memory
        self._most_rows = min(
            self._options.micro_batch or work.own_rows, work.own_rows, work.batches.rows_at_a_time
        )
        self._pinned: Choices | None = None

    def _may_split(self) -> bool:
        return not self.work.obstacles_to_splitting and self._loss_allows_splitting()

    def pinned_to(self, common: Choices) -> "Search":
        """A search that keeps a team's gradient forms and kernel, and its tile if that fits."""
        search = copy.copy(self)
        search._pinned = common
        return search

    def best(self) -> StagePlan | None:
        return self._first(self._most_rows, is_fixed=bool(self._options.micro_batch))

    def keeping(self, choices: Choices) -> StagePlan | None:
        """A plan with the choices of an earlier run, if they still fit and obey the options."""
        options = self._options
        is_split_as_asked = choices.micro_batch == self._most_rows or (
            choices.micro_batch < self._most_rows and not options.micro_batch
        )
        is_kernel_as_asked = options.compile is None or choices.compiled == self._is_native()
        if not (is_split_as_asked and is_kernel_as_asked):
            return None
        bare = replace(choices, cached_features=False)
        for homes, recompute in itertools.product(self._homes(), self._recomputes()):
            layout = Layout(bare, homes, recompute)
            if self._fits(layout) and (
                plan := house(self.work, self.resources, layout, choices.cached_features)
            ):
                return plan
        return None

    def smaller(self, failed: StagePlan) -> StagePlan | None:
        """After running out of memory: pieces of half the size, or else a tenth less memory."""
        choices, budget = failed.layout.choices, self.resources.budget_bytes
        can_halve = choices.micro_batch > 1 and (
            choices.micro_batch < self.work.batches.rows or self._may_split()
        )
        limit = failed.peak_bytes if can_halve else failed.peak_bytes * 9 // 10
        self.resources = replace(self.resources, budget_bytes=min(budget, limit))
        rows = -(-choices.micro_batch // 2) if can_halve else choices.micro_batch
        return self._first(rows, is_fixed=not can_halve, like=choices)

    def least(self) -> Footprint:
        """What the most frugal layout that the options allow would hold."""
        is_fixed = bool(self._options.micro_batch) or not self._may_split()
        sizes = {self._most_rows} if is_fixed else {self._most_rows, 1}
        every = (x for compiled in self._kernels(None) for x in self._layouts(1, compiled))
        layouts = itertools.product(every, sizes)
        found = (footprint(self.work, _with_rows(layout, rows)) for layout, rows in layouts)
        return min(found, key=lambda candidate: candidate.peak)

    def refusal(self, least: Footprint) -> Exception:
        sizes = {kind: getattr(least, kind) for kind in KINDS}
        parts = ", ".join(f"{kind} {format_bytes(size)}" for kind, size in sizes.items() if size)
        names = "micro_batch", "offload", "offload_weights", "recompute", "compile"
        given = [name for name in names if getattr(self._options, name) is not None]
        widest = max(self.work.network.layers[1:], key=lambda layer: layer.size).name
        remedy = f"leave {' and '.join(given)} to the plan" if given else f"narrow {widest}"
        if (obstacles := self.work.obstacles_to_splitting) and not self._options.micro_batch:
            remedy = f"give micro_batch, which the plan will not choose as {obstacles[0]}"
        return self.resources.refusal(self.work.stage, least.peak, parts, remedy)

    def _first(self, rows: int, is_fixed: bool, like: Choices | None = None) -> StagePlan | None:
        cached = like.cached_features if like else None
        for compiled, (least_rows, least_tile) in itertools.product(self._kernels(like), _ROUNDS):
            for layout in self._layouts(least_tile, compiled):
                fitted = self._with_most_rows(layout, rows, rows if is_fixed else least_rows)
                if fitted and (plan := house(self.work, self.resources, fitted, cached)):
                    return plan
        return None

    def _layouts(self, least_tile: int, compiled: bool) -> Iterator[Layout]:
        """From the cheapest in time to the dearest."""
        work = self.work
        largest = max(param.size for param in work.network.used_params)
        most = devices.tile_elements(self.resources.device, work.batches.rows)
        tile_sizes = halvings(
            self._pinned.tile_elements if self._pinned else most,
            max(least_tile, smallest_tile(largest)),
        )
        for homes in self._homes():
            for dense, recompute, tile in itertools.product(
                self._forms(homes), self._recomputes(), tile_sizes
            ):
                choices = Choices(
                    micro_batch=1, dense_gradients=dense, tile_elements=tile, compiled=compiled
                )
                yield Layout(choices, homes, recompute)

    def _kernels(self, like: Choices | None) -> list[bool]:
        """The native one's scratch grows with the threads, so the eager one is the last remedy."""
        if earlier := like or self._pinned:
            return [earlier.compiled]
        is_native = self._is_native()
        return [True, False] if is_native and self._options.compile is None else [is_native]

    def _is_native(self) -> bool:
        return self.work.stage.kernel(self.work.model, self._options.compile).is_native

    def _recomputes(self) -> list[bool]:
        given = self._options.recompute if self.work.stage.may_recompute else False
        return [False, True] if given is None else [given]

    def _forms(self, homes: Homes) -> list[list[str]]:
        """The matrices with dense gradients: where those are smaller, or, off the device, all."""
        if self._pinned:
            return [self._pinned.dense_gradients]
        matrices, rows = self.work.matrices, self.work.batches.rows
        factors = self.work.training(recompute=False).factors
        smaller = [
            param.name
            for param in matrices
            if param.name not in factors  # A module left it out of the rehearsal.
            or rows * factors[param.name].held_bytes >= nbytes(param.values)
        ]
        is_all_worth_trying = homes.gradients != DEVICE and homes.weights != DEVICE
        return [smaller, [param.name for param in matrices]] if is_all_worth_trying else [smaller]

    def _homes(self) -> list[Homes]:
        """Each moves one more kind off the device, unless the options say where that lives."""
        given = {"state": self._options.offload, "weights": self._options.offload_weights}
        if self.resources.is_cpu:
            given = {kind: DEVICE if home == HOST else home for kind, home in given.items()}
        ladder = []
        kinds = "aside", "state", "gradients", "weights"
        for count in range(0 if self.resources.is_cpu else 1, len(kinds) + 1):
            homes = {kind: given.get(kind) or AWAY for kind in kinds[:count]}
            homes |= {kind: home for kind, home in given.items() if home}
            if "gradients" in homes:
                homes["gradients"] = homes["state"]
            ladder.append(Homes(**homes, best=homes.get("aside", DEVICE)))
        return list(dict.fromkeys(ladder))

    def _with_most_rows(self, layout: Layout, most: int, least: int) -> Layout | None:
        if self._fits(_with_rows(layout, most)):
            return _with_rows(layout, most)
        if least >= most or not self._fits(_with_rows(layout, least)) or not self._may_split():
            return None
        sizes = range(least + 1, most)
        rows = least + bisect.bisect(
            sizes, False, key=lambda n: not self._fits(_with_rows(layout, n))
        )
        batch = self.work.own_rows
        even = -(-batch // -(-batch // rows))  # As many pieces, of nearly one size.
        candidates = (_with_rows(layout, size) for size in (even, rows, least))
        return next(filter(self._fits, candidates))

    def _fits(self, layout: Layout) -> bool:
        return footprint(self.work, layout).peak <= self.resources.budget_bytes


def _with_rows(layout: Layout, rows: int) -> Layout:
    return replace(layout, choices=replace(layout.choices, micro_batch=rows))
