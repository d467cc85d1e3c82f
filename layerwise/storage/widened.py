"""Weights in half precision, which an update sees and changes in float32."""

import numpy as np
import torch
from torch import Tensor

from .store import Place, Store
from .tiles import tiles

SLOT, SLOT_DTYPE = "remainder", torch.int16
# A remainder is stored as a fraction of its weight, in multiples of _UNIT. Rounding to bfloat16
# leaves a remainder of up to 2**14 such units.
_UNIT, _MOST = 2.0**-22, 2**15 - 1
# Rounding adds one of so many fractions of a unit, which float32 holds exactly beside a weight.
_LEVELS, _EXPONENT, _SMALLEST = 2**12, 0x7F800000, 2.0**-100


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which weights of ``dtype`` are updated."""
    return torch.float32 if dtype.itemsize == 2 else dtype


class WidenedStore(Store):
    """A store that keeps each float32 value as a half-precision weight and its rounding error.

    Without these ``remainders``, an update of under 1/512 of a bfloat16 weight would be lost. They
    are relative to the weights. So if the caller overwrites a weight, its old remainder changes the
    new value by no more than a rounding error.
    """

    def __init__(self, weights: Tensor) -> None:
        super().__init__(weights, Place(weights.device))
        self.dtype = torch.float32
        self.remainders: Store | None = None

    @property
    def rounded(self) -> Tensor:
        return self._tensor

    def gives_views_on(self, device: torch.device) -> bool:
        return False

    def read(self, rows: slice | Tensor, device: torch.device) -> Tensor:
        tile = super().read(rows, device).float()
        if self.remainders:
            sizes = self._sizes(tile)
            tile.addcmul_(sizes, self.remainders.read(rows, device).float(), value=_UNIT)
        return tile

    def _sizes(self, rounded: Tensor) -> Tensor:
        """Return the magnitudes that the remainders are fractions of.

        They are at least the smallest normal value, because denormal values are evenly spaced.
        """
        return rounded.abs().clamp_(min=torch.finfo(self._tensor.dtype).tiny)

    def write_back(self, rows: slice, tile: Tensor) -> None:
        assert self.remainders is not None
        self.write(rows, half := tile.to(self._tensor.dtype))
        rounded = half.float()
        shares = tile.sub_(rounded).div_(self._sizes(rounded)).div_(_UNIT).nan_to_num_(0, 0, 0)
        self.remainders.write(rows, shares.clamp_(-_MOST, _MOST).round_().to(SLOT_DTYPE))

    def round_at_random(self, random: np.random.Generator, device: torch.device) -> None:
        """Round each value up or down, so that its mean is the value with its remainder.

        Rounding to the nearest would drop every change of under half a unit in the last place.
        """
        half = torch.finfo(self._tensor.dtype)
        for rows in tiles(self.shape):
            wide = self.read(rows, device)
            power_of_two = wide.view(torch.int32).bitwise_and(_EXPONENT).view(torch.float32)
            units = power_of_two.clamp_(min=max(half.tiny, _SMALLEST)).mul_(half.eps)
            draws = torch.from_numpy(random.integers(_LEVELS, size=wide.shape, dtype=np.int16))
            wide.div_(units).add_(draws.to(device), alpha=1 / _LEVELS).floor_().mul_(units)
            self.write(rows, wide.clamp_(half.min, half.max))
