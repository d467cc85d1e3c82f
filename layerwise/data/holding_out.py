"""Splits the training data, to validate on rows that share nothing with those that train."""

import math
from collections.abc import Sequence

import numpy as np
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler

from ..core import seeds
from ..core.errors import DataError
from ..network.seen_rows import Sample, Split
from ..network.state import ModelState
from .examples import Examples
from .fingerprints import hashes_of, row_hashes, short_name
from .sources.selections import (
    Selection,
    first_places,
    hold_out,
    hold_out_stretches,
    in_runs,
    select,
)
from .sources.source import Source
from .sources.windows import WindowReader
from .streams import Data, IterableStream, Stream, with_sampler

_SAMPLED_ROWS, _MOST_COMPARED_VALUES, _MOST_DUPLICATES = 256, 2**24, 0.02
_CHUNKS_TO_SAMPLE = 16 * _SAMPLED_ROWS  # With fewer, a sample would read much of a file again.


def known_rows(data: Data) -> int | None:
    """Return the number of rows in a pass over the data, roughly for batches, if that is known."""
    if isinstance(data, Examples):
        return data.rows
    return data.length and data.length * data.rows


def describe(data: Data, share: float = 0.0, seed: int = 0) -> Split:
    """Return what a model remembers of data from which ``split`` holds out this share."""
    if not share:
        return Split(short_name(data))
    batches = isinstance(data, Stream) and not _shuffles_a_dataset(data.given) and data.length
    return Split(short_name(data), share, f"{seed} {batches or 'rows'}")


def sample_of(data: Data) -> list[Sample]:
    """Return a sample of the rows, unless they repeat so often that new data would match it too."""
    if not isinstance(data, Examples):
        return []
    readers = [source.reader for source in data.sources]
    if not all(x.is_held or x.chunk_rows * _CHUNKS_TO_SAMPLE <= data.rows for x in readers):
        return []
    count = min(_SAMPLED_ROWS, data.rows)
    hashes = set(row_hashes(data, np.arange(count) * data.rows // count))
    is_varied = len(hashes) >= (1 - _MOST_DUPLICATES) * count
    return [Sample(data.rows, sorted(hashes))] if is_varied else []


def is_among(samples: Sequence[Sample], data: Data) -> bool:
    """Return whether most of the data's first rows are among those that a sample stands for."""
    if not (samples and isinstance(data, Examples)):
        return False
    count = min(data.rows, 2**20, 1 + _MOST_COMPARED_VALUES // math.prod(data.x.shape))
    hashes = row_hashes(data, slice(0, count))
    return any(sample.covers(hashes) for sample in samples)


def unseen_share(model: ModelState, data: Data, usual: float) -> float:
    """Return a share to hold out, on whose rows the model has never trained. It may be 0."""
    wanted = describe(data, usual, model.seed) if model.seen.trained else None
    if not (wanted and (earlier := model.seen.split_of(wanted.data))):
        return usual
    return earlier.share if earlier.order == wanted.order else 0.0


def split(data: Data, share: float, seed: int, separates_windows: bool = True) -> tuple[Data, Data]:
    """Return the data to train on and a ``share`` to validate on, or raise ``CannotSplit``."""
    if isinstance(data, Stream):
        return _split_batches(data, share, seed)
    overlap = max(source.reader.overlap for source in data.sources) if separates_windows else 0
    if whole := _whole_recordings(data.x.source, share, seed):
        kept, held = whole
    elif not overlap:
        kept, held = hold_out(share, data.rows, seed)
    else:
        kept, held = _stretches(share, data.rows, overlap, seed, "windows")
        if (own := data.x.source.selection) and not own.is_sorted:
            in_time = select(np.argsort(own.all_rows(), kind="stable"), data.rows)
            kept, held = in_time.then(kept), in_time.then(held)
    parts = data.selecting(kept), data.selecting(held)
    if data.w and not all(part.total_weight(slice(0, part.rows)) for part in parts):
        raise CannotSplit(
            f"with valid={share:g}, every weight of the training or the held-out rows is 0. "
            "Leave out the rows without weight, or give validation data."
        )
    return parts


def _whole_recordings(
    source: Source, share: float, seed: int
) -> tuple[Selection, Selection] | None:
    """Hold out whole recordings, if some add up to about the share. Their frames are alike."""
    if not isinstance(reader := source.reader, WindowReader) or len(reader.windows.lengths) < 2:
        return None
    own, edges = source.selection, reader.windows.edges
    if own and not own.is_sorted:
        return None
    edges = first_places(own, edges) if own else edges
    sizes, wanted, total = np.diff(edges), share * edges[-1], 0
    is_held = np.zeros(len(sizes), bool)
    for number in seeds.generator(seed, "held out").permutation(len(sizes)):
        # Take each recording that brings the total nearer to the share.
        is_held[number] = sizes[number] < 2 * (wanted - total)
        total += sizes[number] * is_held[number]
    if not wanted / 2 <= total < edges[-1]:
        return None
    return in_runs(edges, ~is_held), in_runs(edges, is_held)


class CannotSplit(DataError):
    """No rows can be held out that are sure to stay apart from the others."""


def _stretches(
    share: float, total: int, gap: int, seed: int, what: str
) -> tuple[Selection, Selection]:
    if found := hold_out_stretches(share, total, gap, seed):
        return found
    raise CannotSplit(
        f"valid={share:g} cannot be held out of {total} {what} with a gap of {gap} beside it. Give "
        "validation data."
    )


def _split_batches(data: Stream, share: float, seed: int) -> tuple[Stream, Stream]:
    """Hold out whole stretches, since neighbouring batches are often cut from one recording. A
    loader that shuffles is split as its dataset would be."""
    if isinstance(data, IterableStream):
        if _shuffles_a_dataset(loader := data.given):
            parts = hold_out(share, len(loader.dataset), seed)
            kept, held = (part.all_rows().tolist() for part in parts)
            shuffled = SubsetRandomSampler(kept, loader.sampler.generator or loader.generator)
            loaders = with_sampler(loader, shuffled), with_sampler(loader, held)
            return data.over(loaders[0]), data.over(loaders[1])
        if data.length and hashes_of(data.first) == hashes_of(next(data.batches(()))):
            parts = _stretches(share, data.length, int(data.length >= 20), seed, "batches")
            return data.selecting(parts[0]), data.selecting(parts[1])
    raise CannotSplit(
        f"valid={share:g} cannot be held out of batches that differ from pass to pass, or have no "
        "length. Give validation data."
    )


def _shuffles_a_dataset(batches: object) -> bool:
    if type(batches) is not DataLoader or batches.batch_size is None:
        return False
    sampler = batches.sampler
    if type(sampler) is not RandomSampler:
        return False
    return not sampler.replacement and len(sampler) == len(sampler.data_source)
