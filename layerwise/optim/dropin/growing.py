"""A matrix's gradient in the caller's own loop, where the size of a batch is not known ahead."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...backend import modes
from ...storage.gradient import DenseGradient, FactoredGradient, MatrixGradient, is_factored_smaller
from ...storage.store import Place, Store, cast
from ...storage.tiles import rows_of, tiles
from ...storage.widened import working_dtype


@dataclass
class Growth:
    """The settings that all the ``GrowingGradient`` objects of one weight share.

    ``place_for`` says where a dense gradient lives. With ``stays_factored``, a gradient never turns
    dense because of its size. ``is_transposed`` is set for a weight of (inputs, outputs).
    """

    place_for: Callable[[torch.device], Place]
    tile_elements: int
    stays_factored: bool = False
    is_transposed: bool = False
    _spare: Store | None = field(default=None, init=False)

    def offloaded_store(self, owner: "GrowingGradient", place: Place) -> Store:
        """Lend a store for as long as ``owner`` lives. Making a new one at each step is slow."""
        store, self._spare = self._spare, None
        wanted = place, owner.dtype, owner.shape
        if store is None or (store.place, store.dtype, store.shape) != wanted:
            store = Store.zeros(owner.shape, owner.dtype, place)
        weakref.finalize(owner, setattr, self, "_spare", store)
        return store

    def free_spare(self) -> None:
        self._spare = None


def gradient_dtype(like: Tensor) -> torch.dtype:
    return (like.grad_dtype if like.is_leaf else None) or like.dtype


def table_gradient(ids: Tensor, deltas: Tensor, start: int, stop: int) -> Tensor:
    """Return these rows of an embedding's gradient.

    This avoids ``index_add_``, which is not deterministic on CUDA.
    """
    count = stop - start
    ids = torch.where((ids >= start) & (ids < stop), ids - start, count)
    total: Tensor = torch.ops.aten.embedding_dense_backward(deltas, ids, count + 1, count, False)
    return total[:count]


class GrowingGradient(MatrixGradient):
    """A gradient that starts as factors, and turns dense once those would take more memory.

    For an embedding, it keeps the ids that were looked up and their deltas in the same way.
    ``dtype`` is that of ``.grad``. ``clipped_by`` is the factor by which torch's clipping has
    multiplied the gradient since the last backward pass.

    If it has to stay factored and the caller needs it whole, it keeps both forms, until the caller
    changes the whole one.
    """

    def __init__(self, like: Tensor, growth: Growth) -> None:
        self.shape, self.dtype, self.device = tuple(like.shape), gradient_dtype(like), like.device
        self.growth, self._wide = growth, working_dtype(like.dtype)
        self.tiles = tiles(self.shape, growth.tile_elements)
        self._form: FactoredGradient | DenseGradient = self._no_factors()
        self._lookups: list[tuple[Tensor, Tensor]] = []
        self._whole: Tensor | None = None
        self.clipped_by: Tensor | float = 1.0

    @property
    def is_factored(self) -> bool:
        return isinstance(self._form, FactoredGradient)

    @property
    def is_whole(self) -> bool:
        """Whether it is one tensor on the device, of which the caller may hold views."""
        return self._whole is not None

    @property
    def depth(self) -> int:
        return 0 if self._lookups else self._form.depth

    def check_factors(self) -> bool:
        """Return whether it is factored. Factors that no longer give the whole one are dropped."""
        if self._whole is not None and self.is_factored:
            pairs = ((rows_of(self._whole, x), self.tile(x).to(self.dtype)) for x in self.tiles)
            if not all(torch.allclose(*pair, 0, 0, equal_nan=True) for pair in pairs):
                self.become(self._whole)
        return self.is_factored

    def add(self, deltas: Tensor, inputs: Tensor) -> None:
        with torch.no_grad(), modes.uncast(self.device):
            if self._keeps_factors_with(deltas, inputs):
                deltas, inputs = deltas.clone(), inputs.clone()  # The caller may reuse them.
            self._form.add(deltas, inputs)
        self.clipped_by = 1.0
        self._refresh_whole()

    def add_rows(self, ids: Tensor, deltas: Tensor) -> None:
        """Add each row of ``deltas`` to the row with its id."""
        with torch.no_grad():
            if self._keeps_factors_with(ids, deltas):
                self._lookups.append((ids.clone(), deltas.clone()))
            else:
                self._add_lookup(ids, deltas)

    def add_dense(self, other: Tensor, alpha: float = 1) -> None:
        self._turn_dense()
        self._change(lambda tile, rows: tile.add_(rows_of(other, rows), alpha=alpha))

    def scale(self, factor: Tensor | float) -> None:
        if not isinstance(self._form, FactoredGradient):
            self._change(lambda tile, _: tile.mul_(factor))
            return
        pieces = self._form.pieces[self.growth.is_transposed]
        # Undoing a loss scale in fp16 would lose the small values that the scale was to keep.
        pieces[:] = (cast(x, self._wide) if x.dtype == torch.float16 else x for x in pieces)
        for deltas in (*pieces, *(deltas for _, deltas in self._lookups)):
            deltas.mul_(factor)
        self._refresh_whole()

    def clear(self) -> None:
        if self._whole is None or self.is_factored:
            self._form, self._lookups = self._no_factors(), []
        if self._whole is not None:
            self._whole.zero_()

    def whole(self) -> Tensor:
        """Turn the gradient into one dense tensor on the device, and return that tensor."""
        if self._whole is None:
            with torch.inference_mode(False):
                whole = torch.empty(self.shape, dtype=self.dtype, device=self.device)
                self._write_into(whole)
            self._whole = whole
            if not (self.growth.stays_factored and self.is_factored):
                self.become(whole)
        return self._whole

    def become(self, whole: Tensor) -> None:
        self._whole, self._lookups = whole, []
        self._form = DenseGradient.holding(whole, self.growth.tile_elements)

    def factors(self) -> tuple[Tensor, Tensor]:
        return self._form.factors()

    def tile(self, rows: slice) -> Tensor:
        with modes.uncast(self.device):
            tile = self._form.tile(rows)
        for ids, deltas in self._lookups:  # With lookups the tile is new, so it may be changed.
            tile += self._rows_looked_up(ids, deltas, rows)
        return tile

    def bounds(self) -> Sequence[Tensor]:
        looked_up = (cast(deltas, self._wide).abs().sum(0) for _, deltas in self._lookups)
        return [*self._form.bounds(), *looked_up]

    def _refresh_whole(self) -> None:
        if self._whole is not None and self.is_factored:
            self._write_into(self._whole)

    def _write_into(self, whole: Tensor) -> None:
        with torch.no_grad():
            for rows in self.tiles:
                rows_of(whole, rows).copy_(self.tile(rows))

    def _no_factors(self) -> FactoredGradient:
        return FactoredGradient(self.shape, self._wide, self.device)

    def _keeps_factors_with(self, *new: Tensor) -> bool:
        """Return whether these factors can be kept. If not, turn the gradient dense."""
        self.check_factors()
        if not isinstance(self._form, FactoredGradient):
            return False
        size = self._form.nbytes + sum(x.nbytes for pair in (new, *self._lookups) for x in pair)
        is_offloaded = self.growth.place_for(self.device) != Place(self.device)
        whole = self.shape[0] * self.shape[1] * self.dtype.itemsize
        if not (self.growth.stays_factored or is_factored_smaller(size, whole, is_offloaded)):
            self._turn_dense()
        return self.is_factored

    def _turn_dense(self) -> None:
        if not isinstance(factors := self._form, FactoredGradient):
            return
        if self._whole is not None:
            self.become(self._whole)
            return
        if (place := self.growth.place_for(self.device)) == Place(self.device):
            self._whole = torch.empty(self.shape, dtype=self.dtype, device=self.device)
            store = Store(self._whole, place)
        else:
            store = self.growth.offloaded_store(self, place)
            store.make_own()
        self._form = DenseGradient(store, self.device, self.growth.tile_elements)
        with modes.uncast(self.device):
            for pair in zip(*factors.pieces, strict=True):
                self._form.add(*pair)
        while self._lookups:
            self._add_lookup(*self._lookups.pop(0))

    def _add_lookup(self, ids: Tensor, deltas: Tensor) -> None:
        self._change(lambda tile, rows: tile.add_(self._rows_looked_up(ids, deltas, rows)))

    def _rows_looked_up(self, ids: Tensor, deltas: Tensor, rows: slice) -> Tensor:
        return table_gradient(ids, cast(deltas, self._wide), *rows.indices(self.shape[0])[:2])

    def _change(self, change: Callable[[Tensor, slice], object]) -> None:
        assert isinstance(self._form, DenseGradient)
        self._form.change(change)
