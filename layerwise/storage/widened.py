"""Weights in half precision, which an update sees and changes in float32."""

import torch
from torch import Tensor

from .store import Place, Store
from .tiles import rows_of

SLOT, SLOT_DTYPE = "remainder", torch.int16
# A remainder is a share of its weight, in this unit. Rounding to bfloat16 leaves up to 2**14 of it.
_UNIT, _MOST = 2.0**-22, 2**15 - 1


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which weights of ``dtype`` are updated."""
    return torch.float32 if dtype.itemsize == 2 else dtype


class WidenedStore(Store):
    """A store of float32 values, as half-precision weights and what rounding took from each.

    Without the ``remainders``, an update of under 1/512 of a bfloat16 weight would be lost. They
    are shares, so one that outlives its weight changes the next by no more than a rounding.
    """

    def __init__(self, weights: Tensor) -> None:
        super().__init__(weights, Place(weights.device))
        self.dtype = torch.float32
        self.remainders: Store | None = None

    def gives_views_on(self, device: torch.device) -> bool:
        return False

    def read(self, rows: slice | Tensor, device: torch.device) -> Tensor:
        tile = rows_of(self._tensor, rows).float()
        if self.remainders:
            tile.addcmul_(
                self._sizes(tile), self.remainders.read(rows, device).float(), value=_UNIT
            )
        return tile

    def _sizes(self, rounded: Tensor) -> Tensor:
        """Return what remainders are shares of. Below the least normal value, steps are all
        alike."""
        return rounded.abs().clamp_(min=torch.finfo(self._tensor.dtype).tiny)

    def write_back(self, rows: slice, tile: Tensor) -> None:
        assert self.remainders is not None
        rounded = rows_of(self._tensor, rows).copy_(tile).float()
        shares = tile.sub_(rounded).div_(self._sizes(rounded)).div_(_UNIT).nan_to_num_(0, 0, 0)
        self.remainders.write(rows, shares.clamp_(-_MOST, _MOST).round_().to(SLOT_DTYPE))
