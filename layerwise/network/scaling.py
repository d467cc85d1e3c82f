"""The shift and scale between the caller's units and the network's."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..serialization import saved_as


@dataclass(frozen=True, eq=False)
class Scale:
    """The mean and spread of each column.

    They are in float64, so that a large offset does not swallow a small spread.
    """

    mean: NDArray[np.float64] = saved_as("mean")
    spread: NDArray[np.float64] = saved_as("spread")

    @cached_property
    def needs_float64(self) -> bool:
        """Whether a column, such as one of dates, varies too little beside its size for float32."""
        return bool((self.spread < 1e-3 * np.abs(self.mean)).any())

    def apply(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Convert from the caller's units to the network's."""
        result: NDArray[np.float64] = values - self.mean
        result /= self.spread
        return result

    def invert(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Convert from the network's units to the caller's."""
        return np.asarray(values * self.spread + self.mean)


@dataclass(frozen=True)
class Scaling:
    """The scales of a model's inputs and targets, where it standardizes them."""

    inputs: Scale | None = saved_as("inputs", None)
    targets: Scale | None = saved_as("targets", None)
