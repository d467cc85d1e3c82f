"""The bytes that a stage holds under a given layout."""

from collections.abc import Sequence
from dataclasses import dataclass

from .. import devices
from ..network.parameters import Parameter, Role, bytes_of
from ..optim.formula import BY_UNIT, PENALTIES
from ..optim.kernel import TileSpec
from ..optim.state import bundle, group_shape
from ..storage.tiles import elements_per_tile, rows_per_tile
from .layout import DEVICE, Layout
from .rehearsal import Products
from .workload import Workload

MOST_RECORDINGS = 2  # For a full batch, and for the short one that ends an epoch.
# Reading a row can take two float64 copies of it, and is done while the last piece is in use.
_STAGING_BYTES_PER_ELEMENT = 24
# The similarity loss has a value for each pair of rows, which a rehearsal cannot extrapolate.
_TABLES_OF_PAIRS = 5


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Bytes on the device, each kind at its largest. Activations and tiles are never both there,
    so ``peak`` is less than the sum. ``resident`` is what stays between two batches, and
    ``exchange`` the most that a team's factors and update need beside that."""

    weights: int
    head: int
    state: int
    gradients: int
    activations: int
    tiles: int
    aside: int
    overhead: int
    resident: int
    exchange: int
    peak: int


KINDS = "weights", "head", "state", "gradients", "activations", "tiles", "aside", "overhead"


def footprint(work: Workload, layout: Layout) -> Footprint:
    return _Reckoning(work, layout).total()


def recording_bytes(work: Workload, layout: Layout) -> int:
    """A recorded step keeps all its tensors, and for each an operator with its arguments."""
    training, rows = work.training(layout.recompute), work.batches.rows
    # Each piece of a factor is joined, and norms of adjusted gradients may form each tile twice.
    joined = sum(x.held_bytes for x in training.factors.values() if x.records > 1)
    takes_norms = work.formula.steps or work.stage.options.monitoring.monitor_gradients
    is_fused = work.stage.kernel(work.model, layout.choices.compiled).fuses(
        rows * max((factors.rows for factors in training.factors.values()), default=1)
    )
    tiles = 0 if is_fused else bytes_of(work.network.params) * (8 if takes_norms else 1)
    return training.total_bytes(rows) + rows * joined + tiles + 4 * training.graph_bytes


class _Reckoning:
    def __init__(self, work: Workload, layout: Layout) -> None:
        self.work, self.layout, self.choices = work, layout, layout.choices
        self.model, self.full = work.model, work.model.dtype.itemsize
        self.options = work.stage.options
        self.is_cpu = work.model.device == devices.HOST
        self.kernel = work.stage.kernel(work.model, layout.choices.compiled)
        self.training = work.training(layout.recompute)
        self.dense = frozenset(layout.choices.dense_gradients)
        self.factored = {
            name: factors
            for name, factors in self.training.factors.items()
            if name not in self.dense
        }
        self.factor_row_bytes = sum(factors.held_bytes for factors in self.factored.values())
        fetched = [*work.matrices] * self.is_fetched(layout.homes.weights)
        fetched += [*work.untrained] * self.is_fetched(layout.homes.aside)
        self.products = Products(
            tile_elements=layout.choices.tile_elements,
            device=work.model.device,
            dtype=work.model.dtype,
            fetched={param.name for param in fetched},
            dense_gradients=self.dense,
            fetches_gradients=self.is_fetched(layout.homes.gradients),
        )

    def is_fetched(self, home: str) -> bool:
        """The CPU works on a mapped file in place."""
        return home != DEVICE and not self.is_cpu

    def total(self) -> Footprint:
        work, homes = self.work, self.layout.homes
        sizes = work.bytes_by_kind(self.choices.dense_gradients)
        held = {kind: size * (getattr(homes, kind) == DEVICE) for kind, size in sizes.items()}
        held["features"] *= self.choices.cached_features
        vectors = bytes_of(work.network.params) - sizes["weights"]
        head = bytes_of([p for p in work.head if not p.is_matrix or homes.weights == DEVICE])
        untrained = [param for param in work.network.active_params if not param.is_trained]
        resident = sum(held.values()) + vectors + bytes_of(untrained)
        factors = work.batches.rows * self.factor_row_bytes
        passes, update = self.passes(vectors), self.update()
        exchange = factors + max(update, self.packing(), self.joining(), self.summing())
        working = max(passes, vectors + exchange) + self.scalars()
        working += bytes_of(p for p in untrained if p.role is Role.BUFFER)  # To undo a batch.
        overhead = self.overhead(working)
        return Footprint(
            weights=held["weights"] + vectors + bytes_of(untrained) - head,
            head=head,
            state=held["state"],
            gradients=held["gradients"] + vectors + factors,
            activations=max(0, passes - vectors - factors),
            tiles=update,
            aside=held["aside"] + held["best"] + held["features"],
            overhead=overhead,
            resident=resident,
            exchange=exchange,
            peak=resident + working + overhead,
        )

    def passes(self, vector_gradients: int) -> int:
        """The peak of the forward and backward passes, with what earlier pieces have left."""
        micro = self.choices.micro_batch
        whole, rest = divmod(self.work.own_rows, micro)
        pieces = [((whole - 1) * micro, micro)] + [(whole * micro, rest)] * bool(rest)
        training = max(
            done * self.factor_row_bytes + bool(done) * vector_gradients + self.piece(rows)
            for done, rows in pieces
        )
        validation = self.work.validation.peak(micro, self.products)
        # The watch for dead units takes each one's largest output.
        validation += max((x.size for x in self.work.network.hidden), default=0) * self.full
        return max(training, validation, self.frozen_pass(micro))

    def piece(self, rows: int) -> int:
        trained = self.training.peak(rows, self.products)
        trained += _TABLES_OF_PAIRS * rows**2 * self.full * self.work.compares_rows
        return trained if self.choices.cached_features else max(trained, self.frozen_pass(rows))

    def frozen_pass(self, rows: int) -> int:
        return max((each.peak(rows, self.products) for each in self.work.frozen_passes), default=0)

    def joining(self) -> int:
        """The pieces of each factor are joined into one tensor, a factor at a time."""
        rows = self.work.batches.rows
        is_split = self.choices.micro_batch < rows or not self.work.team.is_alone
        joined = [x.larger_bytes for x in self.factored.values() if is_split or x.records > 1]
        return rows * max(joined, default=0)

    def summing(self) -> int:
        """A bucket of the gradients that a team adds up, and the tiles that it is made from."""
        whole = [p for p in self.work.network.params if p.name not in self.factored]
        if self.work.team.is_alone or not whole:
            return 0
        most = max(
            self.choices.tile_elements * self.full,
            *(self.tile_bytes(p.values.shape) for p in whole),
        )
        return 2 * min(most, bytes_of(whole))

    def update(self) -> int:
        return max(self.update_of(group) for group in bundle(self.work.network.params, self.kernel))

    def update_of(self, group: Sequence[Parameter]) -> int:
        homes, first = self.layout.homes, group[0]
        tile = self.tile_bytes(group_shape(group))
        state = tile * len(self.kernel.formula.state) * self.is_fetched(homes.state)
        making = max(self.kernel.scratch_bytes(self.spec(p)) + self.row_norms(p) for p in group)
        if len(group) == 1:
            return tile * (first.is_matrix and self.is_fetched(homes.weights)) + state + making
        fetched = bytes_of(p for p in group if p.is_matrix) * self.is_fetched(homes.weights)
        rule = self.kernel.scratch_bytes(TileSpec(group_shape(group), frozenset()))
        before = tile - min(self.tile_bytes(param.values.shape) for param in group)
        return fetched + max(before + making, 2 * tile + state + rule)

    def spec(self, param: Parameter) -> TileSpec:
        shape, factors = param.values.shape, self.factored.get(param.name)
        steps = self.kernel.formula.steps
        steps -= {*PENALTIES, BY_UNIT} if param.role is Role.OTHER else set()
        depth = self.work.batches.rows * factors.rows if factors else 0
        if not self.kernel.fuses(depth):
            shape = rows_per_tile(shape, self.choices.tile_elements), *shape[1:]
        is_fetched = self.is_fetched(self.layout.homes.gradients)
        is_formed = param.is_matrix and (param.name not in self.dense or is_fetched)
        formed = self.tile_bytes(param.values.shape) * is_formed
        return TileSpec(shape, steps, depth, formed, self.widened(param), self.takes_norms)

    @property
    def takes_norms(self) -> bool:
        return "scale" in self.kernel.formula.steps or self.options.monitoring.monitor_gradients

    def row_norms(self, param: Parameter) -> int:
        steps = self.kernel.formula.steps
        rows = rows_per_tile(param.values.shape, self.choices.tile_elements)
        is_taken = len(param.shape) > 1 and bool(self.takes_norms or steps & PENALTIES)
        return (2 + (BY_UNIT in steps)) * rows * self.full * is_taken

    def widened(self, param: Parameter) -> int:
        factors = self.factored.get(param.name)
        if factors is None:
            return 0
        return self.products.widened(factors.use, self.work.batches.rows * factors.rows)

    def tile_bytes(self, shape: tuple[int, ...]) -> int:
        return elements_per_tile(shape, self.choices.tile_elements) * self.full

    def scalars(self) -> int:
        """Those that wait for the read: the passes' sums, and norms of parameters and tiles."""
        shapes = [param.values.shape for param in self.work.network.params]
        count = sum(-(-s[0] // rows_per_tile(s, self.choices.tile_elements)) for s in shapes)
        return (4 + self.norms() + 2 * count) * self.full + 16 * self.training.scalars

    def norms(self) -> int:
        is_monitored = self.options.monitoring.monitor_gradients
        each = 1 + ("scale" in self.kernel.formula.steps) + is_monitored
        return each * len(self.work.network.params)

    def packing(self) -> int:
        """The bounds join them, and all are gathered: after several pieces, in float64."""
        count = self.training.scalars + 2 * self.norms() + 1
        is_split = self.choices.micro_batch < self.work.own_rows
        return count * (2 * self.full + 16 * is_split)

    def overhead(self, working: int) -> int:
        work, device = self.work, self.model.device
        tile = max(self.tile_bytes(param.values.shape) for param in work.network.used_params)
        overhead = devices.context_bytes(device) + devices.allocator_slack(device, working, tile)
        if self.is_cpu:
            noise, sizes = work.stage.noise, work.row_elements
            read = [self.model.network.layers[0].out, *(x.output for x in self.model.losses)]
            is_random = noise.stds or noise.dropouts or work.stage.objective.contractive
            elements = sum(sizes[name] for name in read) + bool(is_random) * max(sizes.values())
            overhead += self.choices.micro_batch * elements * _STAGING_BYTES_PER_ELEMENT
            # The order of this pass and the last. The slack covers that of smaller data.
            rows, windows = work.batches.train.rows, work.batches.train.windows
            overhead += 16 * max(0, (rows if windows == 1 else 4 * rows // windows) - 2**17)
            overhead += self.training.graph_bytes
            if self.layout.replays:
                overhead += MOST_RECORDINGS * recording_bytes(work, self.layout)
        return overhead
