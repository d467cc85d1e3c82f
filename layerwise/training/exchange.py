"""What the processes of a team send each other during a stage: sums, gradients and weights.

Each then makes the same update from the same gradient, so weights travel only if they differ.
"""

import contextlib
import logging
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch

from .. import devices
from ..errors import MemoryBudgetError
from ..network.objective import Totals
from ..network.parameters import Parameter
from ..storage.gradient import FactoredGradient, WholeGradient
from ..storage.store import Store, host_bytes
from ..storage.tiles import tile_spans, tiles
from ..team import Team
from .workspace import Workspace

logger = logging.getLogger("layerwise")

_Tile = tuple[WholeGradient, slice, tuple[int, ...]]


def share_batch(team: Team, work: Workspace, update: int, own: Totals | None) -> Totals | None:
    """Turn this process's gradients and sums into those of the whole batch.

    ``None`` where the data has ended. Only before the meeting can a lack of memory be retried.
    """
    factored = {p: g for p, g in work.step.gradients.items() if isinstance(g, FactoredGradient)}
    held = sum(gradient.nbytes for gradient in factored.values())
    devices.require_room(work.model.device, max(0, work.plan.footprint.exchange - held))
    rows = [gradient.depth for gradient in factored.values()]
    message = own and {"sums": asdict(own), "rows": rows, "tile": work.choices.tile_elements}
    messages = team.gather(f"update {update} of {work.stage}", message)
    if None in messages:
        return None
    totals = _added(message["sums"] for message in messages)
    totals.weight /= team.size  # Each has told the weight of the whole batch.
    if totals.weight:
        with team.transferring(), beyond_retry(team, work.model.device):
            _join_factors(team, work, factored, zip(*(x["rows"] for x in messages), strict=True))
            _sum_whole_gradients(team, work, min(message["tile"] for message in messages))
    return totals


def share_validation(team: Team, own: Totals) -> Totals:
    return own if team.is_alone else _added(team.gather("a validation", asdict(own)))


def _added(plain: Iterable[dict[str, Any]]) -> Totals:
    totals = Totals()
    for sums in plain:
        totals.add(Totals(**sums))
    totals.monitored_weights = {}  # All processes have monitored the same outputs.
    return totals


def beyond_retry(team: Team, device: torch.device) -> contextlib.AbstractContextManager[None]:
    """The others have gone on, so this process cannot start the batch again by itself."""
    return contextlib.nullcontext() if team.is_alone else _without_retry(device)


@contextlib.contextmanager
def _without_retry(device: torch.device) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not devices.is_out_of_memory(error):
            raise
        raise MemoryBudgetError(
            f"{device} lost memory while the processes shared an update. Free some, or give this "
            "process a memory_budget, and resume."
        ) from error


def _join_factors(
    team: Team,
    work: Workspace,
    gradients: Mapping[Parameter, FactoredGradient],
    counts: Iterable[Sequence[int]],
) -> None:
    owned = [
        (pieces, rows, width)
        for (param, gradient), rows in zip(gradients.items(), counts, strict=True)
        for pieces, width in zip(gradient.pieces, param.values.shape, strict=True)
    ]
    dtype = devices.HALF_DTYPES.get(work.stage.options.shortcuts.precision, work.model.dtype)
    factors = team.joined(owned, dtype)
    for gradient in gradients.values():
        gradient.add(factors.pop(0).to(work.model.device), factors.pop(0).to(work.model.device))


def _sum_whole_gradients(team: Team, work: Workspace, tile_elements: int) -> None:
    try:
        for bucket in _buckets(work, tile_elements):
            flat = torch.cat([gradient.tile(rows).reshape(-1) for gradient, rows, _ in bucket])
            parts = team.summed(flat).split([math.prod(shape) for *_, shape in bucket])
            for (gradient, rows, shape), part in zip(bucket, parts, strict=True):
                gradient.write(rows, part.view(shape))
            del flat, parts, part  # Before the next bucket is made.
    finally:
        devices.copier(work.model.device).finish()


def _buckets(work: Workspace, most: int) -> Iterator[list[_Tile]]:
    """Small tiles travel together, since each message costs a round trip."""
    bucket: list[_Tile] = []
    size = 0
    for param, gradient in work.step.gradients.items():
        if not isinstance(gradient, WholeGradient):
            continue
        for rows in tile_spans(param.values.shape, most):
            shape = rows.stop - rows.start, *param.values.shape[1:]
            if bucket and size + math.prod(shape) > most:
                yield bucket
                bucket, size = [], 0
            bucket.append((gradient, rows, shape))
            size += math.prod(shape)
    if bucket:
        yield bucket


def align(team: Team, stores: Mapping[str, Store]) -> None:
    """Give every process the values of process 0, wherever their checksums differ.

    Unlike hardware rounds the same update differently, and a resumed run has one reader.
    """
    if team.is_alone:
        return
    checksums = team.gather("a comparison of weights", list(map(_checksum, stores.values())))
    by_store = zip(stores, zip(*checksums, strict=True), strict=True)
    differing = [name for name, found in by_store if len(set(found)) > 1]
    with team.transferring():
        for store in (stores[name] for name in differing):
            for rows in tiles(store.shape):
                tile = store.read(rows, devices.HOST)
                team.broadcast(tile)
                store.write(rows, tile)
    if differing:
        logger.debug("sent process 0's %s to the others", ", ".join(differing))


def _checksum(store: Store) -> int:
    checksum = 0
    for tile in host_bytes(store):
        checksum = zlib.crc32(tile, checksum)
    return checksum
