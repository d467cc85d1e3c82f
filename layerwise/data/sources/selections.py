"""Subsets of rows. Each is a function from its own indices to rows, so most need no memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...core import seeds
from ...core.errors import DataError

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Selection:
    """A subset of ``count`` rows. ``mapping`` takes places in the subset to rows of the whole.

    It ``is_sorted`` if a later place never has an earlier row.
    """

    count: int
    mapping: Callable[[Indices], Indices]
    is_sorted: bool = True

    def rows(self, places: Indices) -> Indices:
        """Return the rows at these places. Products of 32-bit places would overflow."""
        return self.mapping(places.astype(np.int64, copy=False))

    def all_rows(self) -> Indices:
        return self.rows(np.arange(self.count, dtype=np.int64))

    def then(self, inner: "Selection") -> "Selection":
        """Return the subset that ``inner`` selects from this one."""
        is_sorted = self.is_sorted and inner.is_sorted
        return Selection(inner.count, lambda places: self.rows(inner.rows(places)), is_sorted)


def select(index: Any, total: int) -> Selection:
    """Return the rows that a slice, an array or a mask selects from ``total``, as NumPy would."""
    if isinstance(index, slice):
        try:
            span = range(total)[index]
        except (TypeError, ValueError) as error:
            raise DataError(f"{index} cannot select rows: {error}.") from None
        return Selection(len(span), lambda places: span.start + places * span.step, span.step > 0)
    given = np.asarray(index.cpu() if isinstance(index, torch.Tensor) else index)
    if given.dtype == bool and given.shape == (total,):
        given = np.flatnonzero(given)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise DataError(
            f"rows are selected by a slice, a list of whole numbers or a mask of length {total}, "
            f"not by {given.dtype} values of shape {given.shape}."
        )
    if (is_outside := (given < -total) | (given >= total)).any():
        raise DataError(f"there is no row {given[is_outside][0]}; the data has {total}.")
    rows = given.astype(np.int64) % max(1, total)
    return Selection(len(rows), rows.__getitem__, bool((rows[1:] >= rows[:-1]).all()))


def first_places(selection: Selection, rows: Indices) -> Indices:
    """Return the first place at or past each of these rows, in a selection that is sorted."""
    low, high = np.zeros_like(rows), np.full_like(rows, selection.count)
    while (is_open := low < high).any():
        middle = np.minimum((low + high) // 2, selection.count - 1)
        is_before = is_open & (selection.rows(middle) < rows)
        low, high = (
            np.where(is_before, middle + 1, low),
            np.where(is_open & ~is_before, middle, high),
        )
    return low


def in_runs(edges: Indices, is_chosen: NDArray[np.bool_]) -> Selection:
    """Return the rows of the chosen runs, each of which lies between two ``edges``."""
    ends = np.diff(edges)[is_chosen].cumsum()
    shifts = edges[1:][is_chosen] - ends
    return Selection(int(ends[-1]), lambda x: x + shifts[np.searchsorted(ends, x, side="right")])


def hold_out(share: float, total: int, seed: int) -> tuple[Selection, Selection]:
    """Split ``total`` rows into those to train on and a ``share`` to validate on.

    One row is held out of each of equal stretches of the data. So both subsets cover data that is
    sorted, and neither needs a list of its rows.
    """
    held = min(total - 1, max(1, round(share * total)))
    if held < 1:
        raise DataError(f"valid={share} needs at least two rows, but the data has {total}.")
    salt = np.uint64(seeds.stream(seed, "held out").random_raw())

    def held_row(stretch: Indices) -> Indices:
        start, stop = stretch * total // held, (stretch + 1) * total // held
        return start + _scrambled(stretch, salt) % (stop - start)

    def kept_row(places: Indices) -> Indices:
        stretch = ((places + 1) * held - 1) // (total - held)
        return places + stretch + (places + stretch >= held_row(stretch))

    return Selection(total - held, kept_row), Selection(held, held_row)


def hold_out_stretches(
    share: float, total: int, gap: int, seed: int
) -> tuple[Selection, Selection] | None:
    """As ``hold_out``, but hold out up to 100 stretches, and leave ``gap`` rows unused on each side
    of them. Return ``None`` if that would leave too little to train on."""
    held = max(1, round(share * total))
    # With this many stretches, the gaps waste at most a quarter as many rows as are held out.
    count = max(1, min(100, held // max(1, 8 * gap)))
    length, period = held // count, total // count
    removed = length + 2 * gap
    if period - removed < (1 - share) * period / 2:  # The end of the data needs only one gap.
        if (kept := total - held - gap) < (1 - share) * total / 2:
            return None
        return select(slice(kept), total), select(slice(-held, None), total)
    offsets = seeds.generator(seed, "held out").integers(period - removed + 1, size=count)
    starts = np.arange(count) * period + offsets
    kept_before = starts - np.arange(count) * removed

    def held_row(places: Indices) -> Indices:
        return np.asarray(starts[places // length] + gap + places % length)

    def kept_row(places: Indices) -> Indices:
        return places + removed * np.searchsorted(kept_before, places, side="right")

    return Selection(total - count * removed, kept_row), Selection(count * length, held_row)


def _scrambled(numbers: Indices, salt: np.uint64) -> Indices:
    """Hash the numbers, by multiplying and shifting, so that neighbours get unrelated values."""
    bits = numbers.astype(np.uint64) + salt
    for _ in range(3):
        bits = (bits ^ bits >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15)
    return (bits >> np.uint64(24)).astype(np.int64)
