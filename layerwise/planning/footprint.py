"""Calculates the bytes that a stage holds on the device under a given layout."""

from dataclasses import dataclass, replace

from ..backend import device_memory, devices
from ..network.parameters import Parameter, Role, bytes_of
from ..optim import kernels
from ..optim.formula import BY_UNIT, PENALTIES
from ..optim.kernels.base import TileSpec
from ..optim.updater import update_bytes
from ..optim.whitening import whitening_bytes
from ..storage.store import DEVICE
from ..storage.tiles import elements_per_tile, rows_per_tile
from .layout import Layout
from .memory_profile import Factors, ProductConfig
from .workload import Workload

MAX_RECORDINGS = 2  # For a full batch, and for the short one that ends an epoch.
# Reading a row can take two float64 copies of it, and is done while the last micro-batch is in use.
STAGING_BYTES_PER_ELEMENT = 24
# A pass that checks, hashes or standardizes the data holds up to four float64 copies of a piece,
# and ten sums for each column.
_PASS_BYTES_PER_ELEMENT, _SCALING_BYTES_PER_COLUMN = 32, 80
_DATA_BYTES_IN_SLACK = 2**21
# The similarity loss has a value for each pair of rows, which a trace cannot extrapolate.
_TABLES_OF_PAIRS = 5


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """The bytes that a stage holds on the device, each kind at its largest.

    Activations and tiles never exist at the same time, so ``peak`` is less than the sum.
    ``resident`` is what stays allocated between two batches. ``exchange`` is the most that is
    needed beyond that for the update, and for the gradient factors of all processes.
    """

    weights: int
    head: int
    state: int
    gradients: int
    activations: int
    tiles: int
    idle: int
    overhead: int
    resident: int
    exchange: int
    peak: int

    def by_label(self) -> dict[str, int]:
        """Return the sizes under the labels that the plan's table shows."""
        kinds = "weights", "head", "state", "gradients", "activations", "tiles"
        sizes = {kind: getattr(self, kind) for kind in kinds}
        return sizes | {"aside": self.idle, "overhead": self.overhead}


def footprint(workload: Workload, layout: Layout) -> Footprint:
    """Return what the workload would hold on the device under ``layout``."""
    return _Estimator(workload, layout).total()


def recording_bytes(workload: Workload, layout: Layout) -> int:
    """Return the size of a recorded step: all its tensors, and an operator call for each."""
    training, rows = workload.training(layout.recompute), workload.batches.rows
    # A factor's chunks are joined, and norms of adjusted gradients may form each tile twice.
    joined = sum(x.held_bytes for x in training.factors.values() if x.records > 1)
    takes_norms = workload.formula.steps or workload.stage.options.monitoring.monitor_gradients
    depth = rows * max((factors.rows for factors in training.factors.values()), default=1)
    is_fused = workload.kernel(layout.choices.is_native).fuses(depth)
    tiles = 0 if is_fused else bytes_of(workload.network.params) * (8 if takes_norms else 1)
    tiles += sum(
        sum(_whitening_bytes(workload, param, training.factors.get(param.name)))
        for param in workload.matrices
    )
    return training.total_bytes(rows) + rows * joined + tiles + 4 * training.graph_bytes


def _whitening_bytes(
    workload: Workload, param: Parameter, factors: Factors | None
) -> tuple[int, int]:
    if not (factors and workload.formula.rule.needs_factors):
        return 0, 0
    depth, sides = workload.batches.rows * factors.rows, len(workload.network.biases[param])
    itemsize = workload.model.dtype.itemsize
    return whitening_bytes(
        param.values.shape, depth, sides, itemsize, factors.use.itemsize < itemsize
    )


class _Estimator:
    """The parts of a footprint. Methods return bytes, unless they say otherwise."""

    def __init__(self, workload: Workload, layout: Layout) -> None:
        self.workload, self.layout, self.choices = workload, layout, layout.choices
        self.model, self.itemsize = workload.model, workload.model.dtype.itemsize
        self.monitors_gradients = workload.stage.options.monitoring.monitor_gradients
        self.is_cpu = workload.model.device == devices.HOST
        self.kernel = workload.kernel(layout.choices.is_native)
        self.training = workload.training(layout.recompute)
        self.dense = frozenset(layout.choices.dense_gradients)
        self.factored = {k: v for k, v in self.training.factors.items() if k not in self.dense}
        self.factor_row_bytes = sum(factors.held_bytes for factors in self.factored.values())
        fetched = [*workload.matrices] if self.is_fetched(layout.placement.weights) else []
        fetched += workload.untrained if self.is_fetched(layout.placement.idle) else []
        self.products = ProductConfig(
            tile_elements=layout.choices.tile_elements,
            device=workload.model.device,
            dtype=workload.model.dtype,
            fetched={param.name for param in fetched},
            dense_gradients=self.dense,
            fetches_gradients=self.is_fetched(layout.placement.gradients),
        )

    def is_fetched(self, location: str) -> bool:
        """Return whether a store there is copied for use. The CPU uses mapped files in place."""
        return location != DEVICE and not self.is_cpu

    def total(self) -> Footprint:
        workload, placement = self.workload, self.layout.placement
        sizes = workload.bytes_by_kind(self.choices.dense_gradients)
        held = {kind: size * (getattr(placement, kind) == DEVICE) for kind, size in sizes.items()}
        held["features"] *= self.choices.cached_features
        vectors = bytes_of(workload.network.params) - sizes["weights"]
        head = bytes_of(p for p in workload.head if not p.is_matrix or placement.weights == DEVICE)
        untrained = [param for param in workload.network.active_params if not param.is_trained]
        resident = sum(held.values()) + vectors + bytes_of(untrained)
        factors = workload.batches.rows * self.factor_row_bytes
        passes, update = self.passes(vectors), self.update()
        exchange = factors + max(update, self.packing(), self.joining(), self.summing())
        working = max(passes, vectors + exchange + self.units(0)) + self.scalars()
        working += bytes_of(p for p in untrained if p.role is Role.BUFFER)  # To undo a batch.
        overhead = self.overhead(working) + self.cpu_kernels()
        return Footprint(
            weights=held["weights"] + vectors + bytes_of(untrained) - head,
            head=head,
            state=held["state"],
            gradients=held["gradients"] + vectors + factors,
            activations=max(0, passes - vectors - factors),
            tiles=update,
            idle=held["idle"] + held["best"] + held["features"],
            overhead=overhead,
            resident=resident,
            exchange=exchange,
            peak=resident + working + overhead,
        )

    def passes(self, vector_gradients: int) -> int:
        """Return the peak of the passes, including what earlier micro-batches leave behind."""
        micro = self.choices.micro_batch
        whole, rest = divmod(self.workload.own_rows, micro)
        candidates = [((whole - 1) * micro, micro)]
        if rest:
            candidates.append((whole * micro, rest))
        training = max(
            done * self.factor_row_bytes + bool(done) * vector_gradients + self.micro_batch(rows)
            for done, rows in candidates
        )
        validation = self.validation(micro)
        # The check for dead units takes each one's largest output.
        validation += max((x.size for x in self.workload.network.hidden), default=0) * self.itemsize
        return max(training, validation, self.frozen_pass(micro))

    def validation(self, rows: int) -> int:
        """Return the peak of a validation. Any average of the weights lives with the state."""
        workload, products, fetched = self.workload, self.products, 0
        if workload.formula.has_average and self.is_fetched(self.layout.placement.state):
            names = {*products.fetched, *(param.name for param in workload.matrices)}
            products = replace(products, fetched=names)
            fetched = bytes_of(param for param in workload.network.params if not param.is_matrix)
        return workload.validation.peak(rows, products) + fetched + self.units(rows)

    def units(self, rows: int) -> int:
        """Return the bytes for converting outputs to the caller's units, which no trace sees."""
        if not self.workload.may_scale_targets:
            return 0
        last = self.model.network.layers[-1]
        elements = self.workload.row_elements[last.out]
        is_copied = any(not loss.is_one_of("mse", "mae") for loss in self.model.losses)
        converted = 2 * rows * (elements if is_copied else elements // last.size)
        constants = last.size * (3 if is_copied else len(self.model.losses))
        return (converted + constants + 8 * len(self.model.losses)) * self.itemsize

    def micro_batch(self, rows: int) -> int:
        trained = self.training.peak(rows, self.products) + self.units(rows)
        trained += _TABLES_OF_PAIRS * rows**2 * self.itemsize * self.workload.compares_rows
        return trained if self.choices.cached_features else max(trained, self.frozen_pass(rows))

    def frozen_pass(self, rows: int) -> int:
        return max((x.peak(rows, self.products) for x in self.workload.frozen_passes), default=0)

    def joining(self) -> int:
        """Return the bytes for joining each factor's chunks, one factor at a time."""
        rows = self.workload.batches.rows
        is_split = self.choices.micro_batch < rows or not self.workload.group.is_single_process
        joined = [x.larger_bytes for x in self.factored.values() if is_split or x.records > 1]
        return rows * max(joined, default=0)

    def summing(self) -> int:
        """Return the bytes of a bucket of gradients to all-reduce, and of the tiles in it."""
        whole = [p for p in self.workload.network.params if p.name not in self.factored]
        if self.workload.group.is_single_process or not whole:
            return 0
        max_tile = max(self.tile_bytes(param.values.shape) for param in whole)
        return 2 * min(max(self.choices.tile_elements * self.itemsize, max_tile), bytes_of(whole))

    def update(self) -> int:
        model, needs = self.model, []
        for formula, params in self.workload.formulas.items():
            kernel = kernels.choose(formula, model.dtype, model.device, self.choices.is_native)
            need = update_bytes(
                {param: self.spec(param) for param in params},
                kernel,
                self.choices.tile_elements,
                fetches_weights=self.is_fetched(self.layout.placement.weights),
                fetches_state=self.is_fetched(self.layout.placement.state),
            )
            needs.append(need)
        return max(needs)

    def spec(self, param: Parameter) -> TileSpec:
        """Return what the kernel needs to know to size its work on a tile of ``param``."""
        shape, factors = param.values.shape, self.factored.get(param.name)
        steps = self.kernel.formula.steps
        steps -= {*PENALTIES, BY_UNIT} if param.role is Role.OTHER else set()
        depth = self.workload.batches.rows * factors.rows if factors else 0
        if not self.kernel.fuses(depth):
            shape = rows_per_tile(shape, self.choices.tile_elements), *shape[1:]
        is_fetched = self.is_fetched(self.layout.placement.gradients)
        is_formed = param.is_matrix and (param.name not in self.dense or is_fetched)
        formed = self.tile_bytes(param.values.shape) if is_formed else 0
        widened = self.products.widened(factors.use, depth) if factors else 0
        takes_norms = "scale" in self.kernel.formula.steps or self.monitors_gradients
        whitening = _whitening_bytes(self.workload, param, factors)
        if whitening[0] and len(self.workload.network.biases[param]) > 1:
            widened += formed * (takes_norms or BY_UNIT in steps)  # Each side forms a tile.
        return TileSpec(shape, steps, depth, formed, widened, takes_norms, whitening)

    def tile_bytes(self, shape: tuple[int, ...]) -> int:
        return elements_per_tile(shape, self.choices.tile_elements) * self.itemsize

    def scalars(self) -> int:
        """Return the bytes of the unread scalars: sums of losses, and norms of gradients."""
        shapes = [param.values.shape for param in self.workload.network.params]
        count = sum(-(-s[0] // rows_per_tile(s, self.choices.tile_elements)) for s in shapes)
        return (4 + self.norms() + 2 * count) * self.itemsize + 16 * self.training.scalars

    def norms(self) -> int:
        """Return how many norms of whole parameters a step takes."""
        each = 1 + ("scale" in self.kernel.formula.steps) + self.monitors_gradients
        return each * len(self.workload.network.params)

    def packing(self) -> int:
        """Return the bytes for packing those scalars and the gradients' bounds into one tensor.

        After several micro-batches, that is done in float64.
        """
        count = self.training.scalars + 2 * self.norms() + 1
        is_split = self.choices.micro_batch < self.workload.own_rows
        return count * (2 * self.itemsize + 16 * is_split)

    def cpu_kernels(self) -> int:
        """Return the fixed scratch memory of the CPU's kernels, and the code that they generate."""
        workload, micro = self.workload, self.choices.micro_batch
        if not self.is_cpu:
            return 0
        profiles = self.training, workload.validation, *workload.frozen_passes
        code = workload.code_bytes(self.training, micro) + workload.earlier_code_bytes
        return code + max(profile.kernel_bytes for profile in profiles)

    def overhead(self, working: int) -> int:
        """Return the device's context and the allocator's slack.

        On the CPU, it also counts the data's staging buffers and row order, autograd's graph, and
        the recorded steps.
        """
        workload, device = self.workload, self.model.device
        tile = max(self.tile_bytes(param.values.shape) for param in workload.network.used_params)
        overhead = device_memory.context_bytes(device) + workload.reserved_bytes
        overhead += device_memory.allocator_slack(device, working, tile)
        if self.is_cpu:
            noise, sizes = workload.stage.noise, workload.row_elements
            read = [self.model.network.layers[0].out, *(x.output for x in self.model.losses)]
            is_random = noise.stds or noise.dropouts or workload.stage.objective.contractive
            elements = sum(sizes[name] for name in read) + bool(is_random) * max(sizes.values())
            staging = self.choices.micro_batch * elements * STAGING_BYTES_PER_ELEMENT
            overhead += max(staging, self.data_pass(max(sizes[name] for name in read)) - working)
            overhead += max(0, self.order() + self.reading() - _DATA_BYTES_IN_SLACK)
            overhead += self.training.graph_bytes + self.metrics()
            has_scratch = workload.has_kernel_scratch(self.layout.recompute)
            overhead += working // 3 * has_scratch  # The kernels' blocks leave gaps in the heap.
            if self.layout.replays:
                overhead += MAX_RECORDINGS * recording_bytes(workload, self.layout)
        return overhead

    def metrics(self) -> int:
        """Return the bytes of the copies of targets and outputs that the caller's metrics need."""
        elements = self.workload.row_elements[self.model.losses[0].output]
        return (
            48 * self.workload.batches.valid_rows * elements if self.workload.stage.metrics else 0
        )

    def data_pass(self, row_elements: int) -> int:
        """Return the bytes for the pass that checks and scales the data before the first batch.

        That pass reads pieces of several small rows, which fit in the slack. So this only counts a
        piece of one large row.
        """
        layers = self.model.network.layers
        columns = layers[0].size + layers[-1].size if self.model.standardize else 0
        return row_elements * _PASS_BYTES_PER_ELEMENT + columns * _SCALING_BYTES_PER_COLUMN

    def order(self) -> int:
        """Return the bytes of the shuffled row indices, for this pass and the previous one."""
        batches = self.workload.batches
        rows, windows = batches.train.rows, batches.train.windows
        return 16 * (rows if windows == 1 else 4 * rows // windows) * batches.shuffle

    def reading(self) -> int:
        """Return what the readers need. A file's next window is read during a validation too."""
        batches = self.workload.batches
        train, valid = batches.train.batch_bytes, batches.valid.batch_bytes
        # A stream keeps its first batch and the batches of two updates, and reads three ahead.
        streams = train * (1 + 2 * batches.rows // batches.train.rows) + 3 * max(train, valid)
        streams += 0 if self.workload.shares_data else valid
        return batches.train.reading_bytes + batches.valid.reading_bytes + streams
