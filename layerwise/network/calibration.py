"""The errors on rows that never trained, from which split conformal prediction makes intervals."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from ..backend import devices
from ..core.errors import DataError
from ..storage.store import Readable
from ..storage.tiles import tiles

_SUMMED_ELEMENTS = 2**18  # Model files depend on this.


@dataclass(frozen=True, eq=False)
class Calibration:
    """The sorted absolute errors of each output, over the predicted deviation if there is one.

    A column with fewer rows ends in NaN. ``weights`` is the ``stamp`` of those that made them.
    """

    scores: NDArray[np.float32]
    weights: str

    def quantiles(self, coverage: float) -> NDArray[np.float64]:
        """Return the score of each output that a new row stays within, with this probability."""
        counts = np.count_nonzero(~np.isnan(self.scores), axis=0)
        ranks = np.ceil((counts + 1) * coverage - 1e-9).astype(np.int64).clip(1)
        if (ranks > counts).any():
            needed = math.ceil(coverage / (1 - coverage) - 1e-9)
            raise DataError(
                f"a coverage of {coverage:g} needs {needed:,} calibration rows, and the model has "
                f"{counts.min():,}. Call calibrate with more, or ask for less."
            )
        return np.asarray(self.scores[ranks - 1, np.arange(len(ranks))], np.float64)


def stamp(weights: Mapping[str, Readable]) -> str:
    """Return a checksum of the weights. Sums of their words take no longer than one prediction."""
    checksum = hashlib.sha256()
    for values in weights.values():
        for rows in tiles(values.shape, _SUMMED_ELEMENTS):
            raw = values.read(rows, devices.HOST).flatten().view(torch.uint8).numpy()
            words, rest = np.split(raw, [len(raw) // 4 * 4])
            checksum.update(words.view(np.uint32).sum(dtype=np.uint32).tobytes() + rest.tobytes())
    return checksum.hexdigest()[:16]
