"""Warns of data that can be used as it is, but is probably not what the caller meant."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import warn
from ..preprocess.columns import CATEGORY, Columns
from ..preprocess.scaling import Scale
from .sources.source import Source

FAR_DEVIATIONS = 100
_ROWS_TO_READ, _ENOUGH_ROWS = 256, 10


def warn_of_unknown_columns(source: Source, columns: Columns) -> None:
    """Name the columns in whose first rows the model knows no value, and so learns nothing."""
    if source.shape[0] < 2 or source.shape[1:] != (len(columns),) or not source.reader.columns:
        return
    rows = source.read(slice(0, min(source.shape[0], _ROWS_TO_READ))).astype(np.float64)
    is_empty = np.count_nonzero(columns.is_gap(rows), axis=0) >= max(len(rows), _ENOUGH_ROWS)
    for index, column in enumerate(columns.each):
        is_new = column.kind == CATEGORY and (rows[:, index] == len(column.values)).all()
        if column.is_read and (
            (is_new and column.mixture) or (is_empty[index] and not column.has_gaps)
        ):
            known = f" It knows such values as {list(column.values[:3])}." if is_new else ""
            warn(
                f"the column {source.reader.columns[index]!r} has no value that the model knows, "
                f"in its first {len(rows)} rows.{known}"
            )


def warn_of_far_inputs(x: Tensor, scale: Scale, names: Sequence[str] | None) -> bool:
    """Name scaled inputs that are in other units than those of training. Return whether any are.

    Few rows show that only if much of them is far off, and many if most of one column is.
    """
    limit = (
        scale.limit + math.log1p(FAR_DEVIATIONS - scale.limit) if scale.limit else FAR_DEVIATIONS
    )
    if torch.linalg.vector_norm(x, math.inf) <= limit:  # This takes no memory on the device.
        return False
    shares = (x.cpu().abs() > limit).flatten(end_dim=-2).float().mean(dim=0)
    is_general, column = bool(shares.mean() > 0.25), int(shares.argmax())
    if not (is_general or (shares[column] > 0.5 and x.numel() >= _ENOUGH_ROWS * len(shares))):
        return False
    where = f" in the column {names[column]!r}" if names else f" in column {column}"
    warn(
        f"the inputs{'' if (shares > 0.25).sum() > 1 else where} lie over {FAR_DEVIATIONS} "
        "deviations from all that the model learned from, so its predictions mean little. Are they "
        "in other units, such as 16-bit samples where it had -1 to 1?"
    )
    return True


def warn_of_other_order(x: Any, y: Any) -> None:
    """Rows go by position. Say so if pandas would have paired them differently."""
    if not (hasattr(x, "iloc") and hasattr(y, "iloc")) or x.index.equals(y.index):
        return
    if len(x) == len(y) and x.index.is_unique and x.index.isin(y.index).all():
        warn(
            "the inputs and the targets have the same index in different orders, and are paired by "
            "position. To pair them by the index, give y.loc[x.index]."
        )
