"""The memory of a pass over any number of rows, from two runs of the real code over a few.

Every tensor's size is some bytes plus some bytes per row, and two runs tell both. Products are
left out of the runs and reckoned here, since their memory is all that a layout changes.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import devices
from ..network.graph import Network
from ..network.noise import Noise
from ..network.objective import Objective, Piece, Totals
from ..network.parameters import Parameter
from ..network.passes import Pass
from ..network.shapes import Fixed
from ..storage.tiles import elements_per_tile
from .recording import Recording, StandIns, Use, Work

_ROWS = 2, 3  # With one row, torch skips some copies.
# Longer sequences and larger images are rehearsed at this length, and count as more rows.
_LONGEST_AXIS = 48


@dataclass(frozen=True, kw_only=True)
class Products:
    """How a layout treats matrices, by name. Fetched ones are copied to the device by tiles."""

    tile_elements: int
    device: torch.device
    dtype: torch.dtype
    fetched: Collection[str] = ()
    dense_gradients: frozenset[str] = frozenset()
    fetches_gradients: bool = False

    def working_bytes(self, use: Use, rows: int) -> int:
        """The most that the work holds at once. For a product, that includes its result."""
        (outputs, inputs), full, half = use.shape, self.dtype.itemsize, use.itemsize
        if use.work is Work.CONVOLUTION:
            return rows * inputs * half * devices.unfolds_convolutions(self.device, half)
        tile = elements_per_tile(use.shape, self.tile_elements)
        if use.work is Work.GRADIENT:
            adding = tile * full * self.fetches_gradients + self.widened(use, rows)
            return adding * (use.name in self.dense_gradients)
        is_cast, is_fetched = half != full, use.name in self.fetched
        fetching = tile * (full * is_fetched + half * is_cast)
        copy = tile * half * (is_cast or is_fetched)
        is_transposed = use.work is Work.TRANSPOSED_PRODUCT
        result = rows * (inputs if is_transposed else outputs) * half
        if tile == inputs * outputs:
            return max(fetching, copy + result)
        if is_transposed:
            return rows * inputs * full + max(fetching, copy + result * is_cast)
        return result + max(fetching, copy + rows * tile // inputs * half)

    def widened(self, use: Use, rows: int) -> int:
        """The full-precision copies of half-precision factors that make a tile of the gradient."""
        inputs, full = use.shape[1], self.dtype.itemsize
        elements = rows * (inputs + elements_per_tile(use.shape, self.tile_elements) // inputs)
        return elements * full * (use.itemsize != full)


@dataclass(frozen=True)
class Factors:
    """For each row of a batch: what a matrix's factored gradient holds, the larger factor of it,
    and the rows of each factor."""

    use: Use
    held_bytes: int
    larger_bytes: int
    rows: int
    records: int


class Rehearsal:
    """``stretch`` is how many rehearsed rows one real row counts as."""

    def __init__(self, record: Callable[[int], Recording], stretch: float) -> None:
        self._stretch = stretch
        few, more = map(record, _ROWS)
        per_row = np.subtract(more.sizes, few.sizes)
        self._sizes = np.stack([np.array(few.sizes) - _ROWS[0] * per_row, per_row])
        self._changes = np.array(few.changes)
        self._kept = dict(few.factors)
        self._places: dict[tuple[Use, int], list[int]] = {}
        for use, notes in few.uses.items():
            for place, rows in notes:
                self._places.setdefault((use, rows // _ROWS[0]), []).append(place)
        self._live: dict[frozenset[str], NDArray[np.int64]] = {}
        self.factors = {
            use.name: self._factors(use, notes)
            for use, notes in few.uses.items()
            if use.work is Work.GRADIENT
        }

    def _factors(self, use: Use, notes: list[tuple[int, int]]) -> Factors:
        rows = sum(count for _, count in notes) // _ROWS[0]
        joined = [rows * width * use.itemsize for width in use.shape]
        views = [int(self._sizes[1, list(self._kept[use.name, side])].sum()) for side in (0, 1)]
        sizes = sum(map(max, joined, views)), max(joined), rows
        held, larger, rows = (math.ceil(size * self._stretch) for size in sizes)
        return Factors(use, held, larger, rows, len(notes))

    def peak(self, rows: int, products: Products) -> int:
        """With the factors and the gradients under autograd that the pass leaves."""
        stretched = rows * self._stretch
        fixed, per_row = self._live_bytes(products.dense_gradients)
        live = fixed + np.ceil(stretched * per_row)
        peaks = [
            int(live[places].max()) + products.working_bytes(use, math.ceil(stretched * count))
            for (use, count), places in self._places.items()
        ]
        return max(int(live.max()), *peaks, 0)

    def _live_bytes(self, dense_gradients: frozenset[str]) -> NDArray[np.int64]:
        """Before each change, and after the last. Factors are never freed."""
        if dense_gradients not in self._live:
            kept = [
                n for (name, _), ns in self._kept.items() if name not in dense_gradients for n in ns
            ]
            is_release = self._changes < 0
            numbers = np.where(is_release, ~self._changes, self._changes)
            signs = np.where(is_release, np.isin(numbers, kept) - 1, 1)
            steps = np.pad(self._sizes[:, numbers] * signs, ((0, 0), (1, 0)))
            self._live[dense_gradients] = steps.cumsum(axis=1)
        return self._live[dense_gradients]


@dataclass(frozen=True, kw_only=True)
class Scene:
    """A pass to rehearse. ``shape`` is that of a row of the input of ``whole``, which ``network``
    is part of. ``reconstructs`` names an entry that serves as the targets."""

    whole: Network
    network: Network
    shape: Fixed
    objective: Objective | None = None
    weighted: bool = False
    reconstructs: str | None = None
    fetched: Collection[Parameter] = ()
    noise: Noise = field(default_factory=lambda: Noise({}, {}))
    half: torch.dtype | None = None

    def inference(self) -> Rehearsal:
        def run(piece: Piece, context: StandIns) -> None:
            self.network.forward(self.network.entering(piece.inputs), context)

        return self._rehearse(run, trained=())

    def evaluation(self) -> Rehearsal:
        return self._rehearse(lambda *given: self._pass(*given).evaluate(self.network), trained=())

    def training(self, recompute: bool) -> Rehearsal:
        segments = self.network.segments(recompute)

        def run(piece: Piece, context: StandIns) -> None:
            self._pass(piece, context).train(segments, 1.0, lambda: None)

        return self._rehearse(run, trained=set(self.network.params))

    def _pass(self, piece: Piece, context: StandIns) -> Pass:
        assert self.objective is not None
        objective = without_callers_code(self.objective).under(self.noise)
        return Pass(objective=objective, piece=piece, context=context, totals=Totals())

    def _rehearse(
        self, run: Callable[[Piece, StandIns], None], trained: Collection[Parameter]
    ) -> Rehearsal:
        real, shapes = self.whole.shapes(self.shape), self.whole.shapes(self._shortened())

        def record(rows: int) -> Recording:
            recording = Recording()
            context = StandIns(
                tile_elements=0,
                tap=partial(self.noise.apply, (), 0),
                half=self.half,
                recording=recording,
                trained=trained,
                fetched=self.fetched,
            )
            with devices.computing(devices.HOST, with_gradients=bool(trained)):
                context.prepare(self.network.used_params)
                with recording:
                    run(self._piece(rows, shapes), context)
            recording.close()
            return recording

        return Rehearsal(record, max(math.prod(real[x]) / math.prod(shapes[x]) for x in real))

    def _shortened(self) -> Fixed:
        (pattern,) = [each for each in self.whole.input_patterns if len(each) == len(self.shape)]
        if None not in pattern:
            return self.shape
        short = self.whole.some_input_shape(_LONGEST_AXIS, pattern)
        return tuple(map(min, short, self.shape))

    def _piece(self, rows: int, shapes: Mapping[str, Fixed]) -> Piece:
        """With the most that data can have, so that a plan made without data is the run's own."""

        def zeros(shape: Fixed, dtype: torch.dtype = self.whole.dtype) -> Tensor:
            return torch.zeros((rows, *shape), dtype=dtype, device=devices.HOST)

        network = self.network
        inputs = {x.out: zeros(shapes[x.out], network.dtype_of(x)) for x in network.entries}
        if self.objective is None:
            return Piece(list(inputs.values()), [], None)
        if self.reconstructs:
            targets, weighed = [inputs[self.reconstructs]], shapes[self.reconstructs]
        else:
            first, *others = self.objective.losses
            shape, has_labels = shapes[first.output], self.objective.has_accuracy
            targets = [zeros(shape[:-1], torch.int64) if has_labels else zeros(shape)]
            targets += [zeros(shapes[loss.output]) for loss in others]
            weighed = shape[:-1] if has_labels or first.is_one_of("xe") else shape
        return Piece(list(inputs.values()), targets, zeros(weighed) if self.weighted else None)


def without_callers_code(objective: Objective) -> Objective:
    """A callable loss may reject made-up values, or hold tensors on its own device."""
    losses = (replace(x, function=_guess) if x.is_custom else x for x in objective.losses)
    return replace(objective, losses=tuple(losses))


def _guess(output: Tensor, targets: Tensor) -> Tensor:
    """Holds up to six tensors of the output's size, and keeps three."""
    return (output.tanh() * output.cos() + output.sin()).tanh()
