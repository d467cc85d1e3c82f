"""The bytes that a stage holds under a given layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from .. import devices
from ..datasets.order import Batches
from ..network.graph import Network
from ..network.layers import Dense
from ..network.parameters import Parameter
from ..network.state import ModelState
from ..optim.rules import Formula
from ..optim.state import bundle, group_shape
from ..storage.store import nbytes
from ..storage.tiles import elements_per_tile, rows_per_tile
from .activations import Rehearsal
from .layout import DEVICE, Layout
from .stages import Stage

# What importing and running torch.compile adds to the process.
_COMPILER_BYTES = 256 * 2**20
# Reading a row can take two float64 copies of it.
_STAGING_BYTES_PER_ELEMENT = 16


@dataclass(frozen=True)
class Workload:
    """A stage and the size of its data. ``shares_data`` if it validates on what it trains."""

    model: ModelState
    stage: Stage
    batches: Batches
    shares_data: bool

    @cached_property
    def network(self) -> Network:
        return self.stage.network(self.model)

    @cached_property
    def matrices(self) -> list[Parameter]:
        return [param for param in self.network.params if param.is_matrix]

    @cached_property
    def formula(self) -> Formula:
        return Formula.of(self.stage.options.rule, self.stage.options.stepping)

    @property
    def half(self) -> int:
        return self.model.dtype.itemsize if self.stage.options.shortcuts.precision == "full" else 2

    @cached_property
    def head(self) -> list[Parameter]:
        return [] if self.stage.is_last else self.network.layers[-1].params

    @cached_property
    def best_bytes(self) -> int:
        kept = size_of(self.network.params) - size_of(self.head)
        return kept * self.stage.options.stopping.keep_best

    def bytes_by_kind(self, dense_gradients: Sequence[str]) -> dict[str, int]:
        """The size of each kind of store that has a home, wherever that is."""
        trained, batches = size_of(self.network.params), self.batches
        idle = size_of(self.model.network.params) - trained + size_of(self.head)
        rows = batches.train_rows + (0 if self.shares_data else batches.valid_rows)
        width = self.network.layers[0].size if self.stage.frozen else 0
        dense = set(dense_gradients)
        return {
            "weights": size_of(self.matrices),
            "state": trained * len(self.formula.state),
            "gradients": size_of([param for param in self.matrices if param.name in dense]),
            "aside": idle + self.best_bytes,
            "features": rows * width * self.model.dtype.itemsize,
        }

    @property
    def progress_file_bytes(self) -> int:
        """The largest file that the stage writes, but for its header."""
        state = size_of(self.network.params) * len(self.formula.state)
        return size_of(self.model.network.params) + size_of(self.head) + state + self.best_bytes


def size_of(params: Sequence[Parameter]) -> int:
    return sum(nbytes(param.values) for param in params)


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Bytes on the device, each kind at its largest. Activations and tiles are never both there,
    so ``peak`` is less than the sum. ``resident`` is what stays between two batches."""

    weights: int
    head: int
    state: int
    gradients: int
    activations: int
    tiles: int
    aside: int
    overhead: int
    resident: int
    peak: int


KINDS = "weights", "head", "state", "gradients", "activations", "tiles", "aside", "overhead"


def footprint(work: Workload, layout: Layout) -> Footprint:
    return _Reckoning(work, layout).total()


class _Reckoning:
    def __init__(self, work: Workload, layout: Layout) -> None:
        self.work, self.layout, self.choices = work, layout, layout.choices
        self.model, self.full = work.model, work.model.dtype.itemsize
        self.is_cpu = work.model.device == devices.HOST
        self.dense = set(layout.choices.dense_gradients)
        self.factored = [param for param in work.matrices if param.name not in self.dense]
        self.factor_row_bytes = sum(sum(param.shape) for param in self.factored) * work.half
        self.rehearsal = partial(
            Rehearsal,
            model=work.model,
            tile_elements=layout.choices.tile_elements,
            half=self.full,
            fetches_weights=self.is_fetched(layout.homes.weights),
        )

    def is_fetched(self, home: str) -> bool:
        """The CPU works on a mapped file in place."""
        return home != DEVICE and not self.is_cpu

    def total(self) -> Footprint:
        work, homes = self.work, self.layout.homes
        sizes = work.bytes_by_kind(self.choices.dense_gradients)
        held = {kind: size * (getattr(homes, kind) == DEVICE) for kind, size in sizes.items()}
        held["features"] *= self.choices.cached_features
        vectors = size_of(work.network.params) - sizes["weights"]
        head = size_of([p for p in work.head if not p.is_matrix or homes.weights == DEVICE])
        resident = sum(held.values()) + vectors
        factors = work.batches.rows * self.factor_row_bytes
        passes, update = self.passes(vectors), self.update()
        working = max(passes, vectors + factors + max(update, self.joining())) + self.scalars()
        overhead = self.overhead(working)
        return Footprint(
            weights=held["weights"] + vectors - head,
            head=head,
            state=held["state"],
            gradients=held["gradients"] + vectors + factors,
            activations=max(0, passes - vectors - factors),
            tiles=update,
            aside=held["aside"] + held["features"],
            overhead=overhead,
            resident=resident,
            peak=resident + working + overhead,
        )

    def passes(self, vector_gradients: int) -> int:
        """The peak of the forward and backward passes, with the factors of earlier pieces."""
        batches, micro = self.work.batches, self.choices.micro_batch
        whole, rest = divmod(batches.rows, micro)
        pieces = [((whole - 1) * micro, micro)] + [(whole * micro, rest)] * bool(rest)
        training = max(done * self.factor_row_bytes + self.piece(rows) for done, rows in pieces)
        validation = self.rehearsal(rows=micro).evaluate(self.work.network)
        return max(vector_gradients + training, validation, self.frozen_pass(micro))

    def piece(self, rows: int) -> int:
        rehearsal = self.rehearsal(
            rows=rows,
            half=self.work.half,
            noise=self.work.stage.noise,
            dense_gradients=self.dense,
            fetches_gradients=self.is_fetched(self.layout.homes.gradients),
        )
        trained = rehearsal.train(self.work.network.segments(self.layout.recompute))
        return trained if self.choices.cached_features else max(trained, self.frozen_pass(rows))

    def frozen_pass(self, rows: int) -> int:
        if not self.work.stage.frozen:
            return 0
        rehearsal = self.rehearsal(rows=rows, fetches_weights=not self.is_cpu)
        return rehearsal.infer(self.work.stage.frozen_network(self.model))

    def joining(self) -> int:
        """The pieces of each factor are joined into one tensor, a factor at a time."""
        rows = self.work.batches.rows
        widest = max((max(param.shape) for param in self.factored), default=0)
        return rows * widest * self.work.half * (self.choices.micro_batch < rows)

    def update(self) -> int:
        return max(self.update_of(group) for group in bundle(self.work.network.params))

    def update_of(self, group: Sequence[Parameter]) -> int:
        homes, formula, first = self.layout.homes, self.work.formula, group[0]
        tile = self.tile_bytes(group_shape(group))
        rule = tile * (formula.temporaries + len(formula.state) * self.is_fetched(homes.state))
        making = max(self.widened(param) + self.row_norms(param) for param in group)
        if len(group) > 1:
            fetching = tile * self.is_fetched(homes.weights)
            return tile + max(tile + max(rule, fetching), making)
        weights = tile * (first.is_matrix and self.is_fetched(homes.weights))
        return weights + tile * self.is_copied(first) + max(rule, making)

    def is_copied(self, param: Parameter) -> bool:
        """Whether a tile of the gradient is a new tensor, and not a view."""
        options = self.work.stage.options
        if any(vars(options.clipping).values()) or options.shortcuts.precision == "fp16":
            return True
        return param.is_matrix and (
            param.name not in self.dense
            or self.is_fetched(self.layout.homes.gradients)
            or any(vars(options.penalties).values())
        )

    def row_norms(self, param: Parameter) -> int:
        options = self.work.stage.options
        takes_norms = any(vars(options.clipping).values()) or any(vars(options.penalties).values())
        rows = rows_per_tile(param.values.shape, self.choices.tile_elements)
        return 2 * rows * self.full * (takes_norms and param.is_matrix)

    def widened(self, param: Parameter) -> int:
        if self.work.half == self.full or param not in self.factored:
            return 0
        layers = self.work.network.layers
        (layer,) = [layer for layer in layers if isinstance(layer, Dense) and layer.w is param]
        return self.rehearsal(rows=self.work.batches.rows, half=self.work.half).widened(layer)

    def tile_bytes(self, shape: tuple[int, ...]) -> int:
        return elements_per_tile(shape, self.choices.tile_elements) * self.full

    def scalars(self) -> int:
        """Norms and bounds: a few for each parameter, and for each tile of a matrix."""
        shapes = [param.values.shape for param in self.work.matrices]
        count = sum(-(-s[0] // rows_per_tile(s, self.choices.tile_elements)) for s in shapes)
        return (4 + 2 * len(self.work.network.params) + 2 * count) * self.full

    def overhead(self, working: int) -> int:
        device, layers = self.model.device, self.model.network.layers
        tile = max(self.tile_bytes(param.values.shape) for param in self.work.matrices)
        overhead = devices.context_bytes(device) + devices.allocator_slack(device, working, tile)
        if self.is_cpu:
            noisy = self.work.stage.noise.stds or self.work.stage.noise.dropouts
            widths = layers[0].size + layers[-1].size + bool(noisy) * max(x.size for x in layers)
            overhead += self.choices.micro_batch * widths * _STAGING_BYTES_PER_ELEMENT
            # The order of this pass and the last. The slack covers that of smaller data.
            overhead += 16 * max(0, self.work.batches.train_rows - 2**17)
            overhead += _COMPILER_BYTES * self.choices.compiled
        return overhead
