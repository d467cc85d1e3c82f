"""Gives every process the model of process 0, so that only that one needs the progress file."""

import logging
import zlib
from collections.abc import Callable, Mapping

import numpy as np

from ..backend import devices
from ..core.serialization import from_plain, to_plain
from ..core.units import printable
from ..network.parameters import Parameter
from ..network.seen_rows import SeenRows
from ..network.state import ModelState
from ..preprocess.preprocessor import Preprocessor
from ..storage.store import Place, Store, host_bytes
from ..storage.tiles import tiles
from .group import ProcessGroup

logger = logging.getLogger("layerwise")


def broadcast_history(group: ProcessGroup, model: ModelState) -> None:
    """Share the history, and how far the output layer has been trained."""
    if not group.is_single_process:
        own = [model.history, model.has_trained_output, model.is_output_pending]
        taken = group.from_main("the history", own)
        model.history[:], model.has_trained_output, model.is_output_pending = taken
        broadcast_seen_rows(group, model)


def broadcast_seen_rows(group: ProcessGroup, model: ModelState) -> None:
    if not group.is_single_process:
        model.seen = from_plain(SeenRows, group.from_main("the seen rows", to_plain(model.seen)))


def broadcast_preprocessor(group: ProcessGroup, model: ModelState) -> None:
    if not group.is_single_process:
        plain, arrays = model.preprocessor.to_saved()
        lists = {name: values.tolist() for name, values in arrays.items()}
        plain, lists = group.from_main("the preprocessor", [plain, lists])
        arrays = {name: np.array(values) for name, values in lists.items()}
        model.preprocessor = Preprocessor.from_saved(plain, arrays.get)


def broadcast_weights(
    group: ProcessGroup, model: ModelState, place: Callable[[Parameter], Place]
) -> None:
    """Share the weights, except those that every process will draw from the same seed."""
    if group.is_single_process:
        return
    params = model.network.used_params
    keys = group.all_gather("the weights", [param.initializer_key for param in params])
    stores = {
        param.name: param.store if param.place else param.move(place(param))
        for param, *found in zip(params, *keys, strict=True)
        if None in found or len(set(found)) > 1
    }
    broadcast_stores(group, stores)


def broadcast_stores(group: ProcessGroup, stores: Mapping[str, Store]) -> None:
    """Give every process the values of process 0, wherever their checksums differ.

    Different hardware rounds the same update differently, and only process 0 reads the progress
    file.
    """
    if group.is_single_process:
        return
    checksums = group.all_gather("a comparison of weights", list(map(_checksum, stores.values())))
    by_store = zip(stores, zip(*checksums, strict=True), strict=True)
    differing = [name for name, found in by_store if len(set(found)) > 1]
    with group.aborting_on_error():
        for store in (stores[name] for name in differing):
            for rows in tiles(store.shape):
                tile = store.read(rows, devices.HOST)
                group.broadcast(tile)
                store.write(rows, tile)
    if differing:
        logger.debug("sent process 0's %s to the others", printable(", ".join(differing)))


def _checksum(store: Store) -> int:
    checksum = 0
    for tile in host_bytes(store):
        checksum = zlib.crc32(tile, checksum)
    return checksum
