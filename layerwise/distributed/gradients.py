"""Turns each process's gradients and sums into those of the whole batch.

Each process then makes the same update from the same gradient. Factored gradients travel as their
factors, and the others are summed.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..backend import device_memory, oom, transfers
from ..core.serialization import from_plain, to_plain
from ..network.parameters import Parameter
from ..network.stats import MetricSums
from ..storage.gradient import FactoredGradient, Gradient, TwoSidedGradient, WholeGradient
from ..storage.tiles import tile_spans
from .group import ProcessGroup

Gradients = Mapping[Parameter, Gradient]
_Tile = tuple[WholeGradient, slice, tuple[int, ...]]


def all_reduce_batch(
    group: ProcessGroup,
    topic: str,
    gradients: Gradients,
    own: MetricSums | None,
    *,
    device: torch.device,
    factor_dtype: torch.dtype,
    tile_elements: int,
    needed_bytes: int,
) -> MetricSums | None:
    """Share the gradients in place, and return the batch's sums; ``None`` if the data has ended.

    Running out of memory can be retried only before the first collective. So this first checks that
    the device has the ``needed_bytes`` for the factors of all processes and for the update.
    """
    factored = {
        side: param
        for param, whole in gradients.items()
        for side in (whole.sides if isinstance(whole, TwoSidedGradient) else [whole])
        if isinstance(side, FactoredGradient)
    }
    device_memory.require_room(device, max(0, needed_bytes - sum(g.nbytes for g in factored)))
    rows = [gradient.depth for gradient in factored]
    message = own and {"sums": to_plain(own), "rows": rows, "tile": tile_elements}
    messages = group.all_gather(topic, message)
    if None in messages:
        return None
    sums = _total_sums(message["sums"] for message in messages)
    sums.weight /= group.size  # Each rank has sent the weight of the whole batch.
    if not sums.weight:
        return sums
    with group.aborting_on_error(), without_retry(device):
        row_counts = zip(*(message["rows"] for message in messages), strict=True)
        owned = [
            (chunks, counts, width)
            for (gradient, param), counts in zip(factored.items(), row_counts, strict=True)
            for chunks, width in zip(gradient.pieces, param.values.shape, strict=True)
        ]
        factors = group.all_gather_rows(owned, factor_dtype)
        for gradient in factored:
            gradient.add(factors.pop(0).to(device), factors.pop(0).to(device))
        try:
            for bucket in _buckets(gradients, min(message["tile"] for message in messages)):
                _all_reduce_bucket(group, bucket)
        finally:
            transfers.copier(device).finish()
    return sums


def all_reduce_sums(group: ProcessGroup, own: MetricSums) -> MetricSums:
    """Return the sums of a validation over all processes."""
    if group.is_single_process:
        return own
    return _total_sums(group.all_gather("a validation", to_plain(own)))


def without_retry(device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which running out of memory is final.

    The other processes have moved on, so this one cannot start the batch again by itself.
    """
    return oom.out_of_memory_as(
        f"{device} lost memory while the processes shared an update. Free some, or give this "
        "process a memory_budget, and resume."
    )


def _total_sums(plain: Iterable[dict[str, Any]]) -> MetricSums:
    sums = MetricSums()
    for own in plain:
        sums.add(from_plain(MetricSums, own))
    sums.monitored_weights = {}  # All processes have monitored the same outputs.
    return sums


def _all_reduce_bucket(group: ProcessGroup, bucket: list[_Tile]) -> None:
    flat = torch.cat([gradient.tile(rows).reshape(-1) for gradient, rows, _ in bucket])
    parts = group.all_reduce(flat).split([math.prod(shape) for *_, shape in bucket])
    for (gradient, rows, shape), part in zip(bucket, parts, strict=True):
        gradient.write(rows, part.view(shape))


def _buckets(gradients: Gradients, max_elements: int) -> Iterator[list[_Tile]]:
    """Group the tiles of whole gradients into buckets, since each message costs a round trip."""
    bucket: list[_Tile] = []
    size = 0
    for param, gradient in gradients.items():
        if not isinstance(gradient, WholeGradient):
            continue
        for rows in tile_spans(param.values.shape, max_elements):
            shape = rows.stop - rows.start, *param.values.shape[1:]
            if bucket and size + math.prod(shape) > max_elements:
                yield bucket
                bucket, size = [], 0
            bucket.append((gradient, rows, shape))
            size += math.prod(shape)
    if bucket:
        yield bucket
