"""Keeps ``standardize`` from rescaling targets that a caller's loss needs as they are."""

from dataclasses import replace

import numpy as np
import torch

from .. import devices
from ..errors import ConfigurationError, warn
from ..network.scaling import Scale
from ..network.state import ModelState
from ..network.torch_losses import OF_LIKELIHOODS, ON_ANY_SCALE, ON_OWN_SCALE, names_of
from .examples import Examples
from .fields import RowWeights, spread_over
from .readers import Rows

_LARGE_SPREAD = 20


class CustomLossTargets:
    """Finds the columns of the last output whose targets a callable loss must get unscaled.

    Those are all of them if it calls only torch's losses for probabilities, counts or signs, and
    none if only those for any real values. Otherwise they are the columns that look like such.
    """

    def __init__(self, model: ModelState, first: Examples) -> None:
        last = model.network.layers[-1]
        self._needs_all = self._keeps_shares = False
        self._watched: set[int] = set()  # Among the fields of targets.
        self._is_whole = np.ones(last.size, bool)
        for index, loss in enumerate(model.losses if first.targets else ()):
            if loss.function is None or loss.output not in last.output_names:
                continue
            shape = 2, *first.x.output_shapes[last.out]
            with devices.computing(model.device, with_gradients=False):
                dummy = torch.full(shape, 0.5, dtype=model.dtype, device=model.device)
                called = loss.torch_functions(dummy, dummy.clone())
            has_own, has_any = bool(called & ON_OWN_SCALE), bool(called & ON_ANY_SCALE)
            self._needs_all |= has_own and not has_any
            self._keeps_shares |= has_own
            if has_own or not has_any or names_of(called) & OF_LIKELIHOODS:
                self._watched.add(index % len(first.targets))
            if self._needs_all and model.scaling.targets:
                raise ConfigurationError(
                    f"this model standardizes its targets, which the loss {loss.name!r} cannot "
                    "take. Build a new model with that loss."
                )

    def add(self, data: Examples, rows: Rows, weights: RowWeights) -> None:
        """Look at the targets of some rows."""
        for index in self._watched if self._is_whole.any() else ():
            values = data.targets[index].values(rows, weights).astype(np.float64)
            is_whole = ((values % 1 == 0) & (values >= -1)) | (spread_over(weights, values) == 0)
            is_whole |= (values >= 0) & (values <= 1) & self._keeps_shares
            self._is_whole &= is_whole.reshape(-1, len(self._is_whole)).all(axis=0)

    def allowed(self, scale: Scale) -> Scale | None:
        """Return the scale of the targets, without the columns that must stay as they are."""
        if not self._watched:
            return scale
        is_kept = self._is_whole | self._needs_all
        if (
            not self._needs_all
            and (np.hypot(scale.mean, scale.spread)[is_kept] > _LARGE_SPREAD).any()
        ):
            warn(
                "the targets are large whole numbers, which a callable loss may take for counts, "
                "so they are not standardized. If they are no counts, scale them yourself."
            )
        if is_kept.all():
            return None
        mean, spread = np.where(is_kept, 0, scale.mean), np.where(is_kept, 1, scale.spread)
        return replace(scale, mean=mean, spread=spread)
