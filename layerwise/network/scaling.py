"""The shift and scale between the caller's units and the network's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..serialization import saved_as


@dataclass(frozen=True, eq=False)
class Scale:
    """The mean and spread of each column.

    They are in float64, so that a large offset does not swallow a small spread. With
    ``needs_float64``, the caller's own values, such as dates, were too fine for float32 too.
    """

    mean: NDArray[np.float64]
    spread: NDArray[np.float64]
    needs_float64: bool = False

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
