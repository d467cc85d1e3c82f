"""The gradient of a matrix in a loop of the caller's, where the size of a batch is unknown."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import devices
from ..storage.gradient import DenseGradient, FactoredGradient, MatrixGradient, is_factored_smaller
from ..storage.store import Place, Store


class GrowingGradient(MatrixGradient):
    """A gradient that keeps its factors while those are the smaller form, and then turns dense,
    unless it ``stays_factored``."""

    def __init__(
        self,
        weight: Tensor,
        place_for: Callable[[torch.device], Place],
        tile: int,
        stays_factored: bool,
    ) -> None:
        self._stays_factored = stays_factored
        self.weight, self._place_for, self.tile_elements = weight, place_for, tile
        self._offloaded: Store | None = None
        self._form: FactoredGradient | DenseGradient | None = None

    @property
    def is_empty(self) -> bool:
        return self._form is None

    def add(self, deltas: Tensor, inputs: Tensor) -> None:
        weight, deltas, inputs = self.weight, deltas.detach(), inputs.detach()
        form = self._form or FactoredGradient(tuple(weight.shape), weight.dtype, weight.device)
        if isinstance(form, FactoredGradient):
            place = self._place_for(weight.device)
            size = form.nbytes + deltas.nbytes + inputs.nbytes
            is_offloaded = place != Place(weight.device)
            if self._stays_factored or is_factored_smaller(size, weight.nbytes, is_offloaded):
                deltas, inputs = deltas.clone(), inputs.clone()  # The caller may refill its own.
            else:
                form = self._multiplied_out(form, place)
        with torch.no_grad(), devices.uncast(weight.device):
            form.add(deltas, inputs)
        self._form = form

    def _multiplied_out(self, factors: FactoredGradient, place: Place) -> DenseGradient:
        weight, store = self.weight, self._offloaded
        if store is None or (store.place, store.dtype) != (place, weight.dtype):
            store = Store.zeros(tuple(weight.shape), weight.dtype, place)
            self._offloaded = None if place == Place(weight.device) else store
        dense = DenseGradient(store, weight.device, self.tile_elements)
        with torch.no_grad(), devices.uncast(weight.device):
            for pair in zip(*factors.pieces, strict=True):
                dense.add(*pair)
        return dense

    @property
    def depth(self) -> int:
        return self._form.depth if self._form and self.weight.grad is None else 0

    def factors(self) -> tuple[Tensor, Tensor]:
        assert self._form is not None
        return self._form.factors()

    def tile(self, rows: slice) -> Tensor:
        assert self._form is not None
        tile, outside = self._form.tile(rows), self.weight.grad
        return tile if outside is None else tile + outside[rows]

    def bounds(self) -> Sequence[Tensor]:
        assert self._form is not None
        if self.weight.grad is None:
            return self._form.bounds()
        return (self.largest(tuple(self.weight.shape), self.tile_elements),)

    def clear(self) -> None:
        self._form = None
