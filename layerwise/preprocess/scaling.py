"""The shift and scale between the caller's units and the network's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backend import transfers


@dataclass(frozen=True, eq=False)
class Scale:
    """The mean and spread of each column. An infinite spread turns a column into zeros.

    Both are float64, so that a large offset does not swallow a small spread. ``needs_float64``
    means that the caller's values, such as dates, are too fine for float32 as well. If ``limit`` is
    not 0, scaled values beyond it grow only logarithmically, which tames outliers.
    """

    mean: NDArray[np.float64]
    spread: NDArray[np.float64]
    needs_float64: bool = False
    limit: float = 0.0

    def apply(self, values: NDArray[Any], out: NDArray[Any]) -> None:
        """Convert from the caller's units to the network's, into ``out``."""
        if self.suits_float32:  # This is three times as fast, and a device gets the same bits.
            mean, spread = self._in_dtype(out.dtype)
            np.subtract(values, mean, out=out, dtype=out.dtype, casting="unsafe")
            out /= spread
        else:
            out[...] = (values - self.mean) / self.spread
        if self.limit and (is_far := np.abs(out) > self.limit).any():
            far = out[is_far]
            sizes = np.abs(far).clip(max=np.finfo(out.dtype).max)
            out[is_far] = np.copysign(self.limit + np.log1p(sizes - self.limit), far)

    def apply_on_device(self, values: Tensor) -> None:
        """As ``apply``, in place. It is only for a scale that ``suits_float32``."""
        parts = self._in_dtype(np.dtype(f"f{values.itemsize}"))
        mean, spread = (transfers.upload(torch.from_numpy(x), values.device) for x in parts)
        values.sub_(mean).div_(spread)
        if self.limit:
            inside = values.clamp(-self.limit, self.limit)
            values.sub_(inside).abs_().log1p_().copysign_(inside).add_(inside)

    @cached_property
    def suits_float32(self) -> bool:
        """Whether the scaling can be done in float32 without a loss of precision that matters."""
        is_used = np.isfinite(self.spread)
        mean, spread = np.abs(self.mean), self.spread[is_used]
        is_held = (spread > 1e-20) & (spread < 1e20) & (mean[is_used] < 30 * spread)
        return bool(is_held.all() and (mean < 1e20).all())

    @cached_property
    def _in_dtype(self) -> Callable[[Any], tuple[NDArray[Any], NDArray[Any]]]:
        mean, spread = self.mean, self.spread
        return cache(lambda dtype: (mean.astype(dtype), spread.astype(dtype)))

    def invert(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Convert from the network's units to the caller's."""
        if self.limit:
            beyond = (np.abs(values, dtype=np.float64) - self.limit).clip(min=0)
            values = values + np.copysign(np.expm1(beyond) - beyond, values)
        return np.asarray(values * self._finite_spread + self.mean)

    @cached_property
    def _finite_spread(self) -> NDArray[np.float64]:
        return np.nan_to_num(self.spread, posinf=0)

    def describe(self) -> str:
        """Return how it scales, in words."""
        spreads = self.spread[np.isfinite(self.spread)]
        is_shared = len(spreads) > 1 and np.median(spreads) == spreads.min() != 1 and not self.limit
        return "centred, and divided by one number" if is_shared else "standardized"

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return its fields as named arrays, leaving out those that have their default."""
        options = {"needs_float64": self.needs_float64, "limit": self.limit}
        given = {name: np.array([value], np.float64) for name, value in options.items() if value}
        return {"mean": self.mean, "spread": self.spread, **given}

    @classmethod
    def from_arrays(cls, array: Callable[[str], NDArray[Any] | None]) -> "Scale | None":
        """Reverse ``to_arrays``. Return ``None`` if there are no such arrays."""
        mean, spread, limit = array("mean"), array("spread"), array("limit")
        if mean is None and spread is None:
            return None
        if mean is None or spread is None:
            raise ValueError("it has only half of its scaling")
        needs_float64 = array("needs_float64") is not None
        return cls(mean, spread, needs_float64, 0.0 if limit is None else float(limit.item()))


class Units:
    """The scale of an output, for the losses that read it.

    If ``in_callers_units``, a loss gets the output and its targets unscaled. Otherwise it gets them
    scaled, and only the error that is reported is converted.
    """

    def __init__(self, scale: Scale, in_callers_units: bool) -> None:
        self.scale, self.in_callers_units = scale, in_callers_units
        self.largest = float(scale.spread.max())
        self.is_even = bool((scale.spread == self.largest).all())
        self._tensors: dict[str, Tensor] = {}

    def invert(self, values: Tensor) -> Tensor:
        """Convert from the network's units to the caller's."""
        mean = self._tensor("mean", self.scale.mean, values)
        return torch.addcmul(mean, values, self._tensor("spread", self.scale.spread, values))

    def shares(self, power: int, like: Tensor) -> Tensor:
        """Return ``(spread / largest) ** power`` for each column. The ratio cannot overflow."""
        return self._tensor(f"shares {power}", (self.scale.spread / self.largest) ** power, like)

    def _tensor(self, name: str, values: NDArray[np.float64], like: Tensor) -> Tensor:
        if name not in self._tensors:
            self._tensors[name] = torch.tensor(values, dtype=like.dtype).to(like.device)
        return self._tensors[name]
