"""``algo="sample"``: gives each unit of the dense layers a row of the data as its weights."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..backend import modes
from ..core import seeds
from ..core.errors import DataError
from ..data.examples import Examples
from ..data.loading.order import representative_rows
from ..data.sources.readers import Rows
from ..data.streams import Data
from ..network.context import Context
from ..network.layers.dense import Dense
from ..network.parameters import Parameter
from ..storage.tiles import ALL_ROWS
from .events import Event
from .workspace import Workspace

Read = Callable[[Examples, Rows], Tensor]

# Units with the same weights would get the same gradients for ever.
_JITTER_OF_REPEATS = 0.05


def sample_weights(workspace: Workspace, data: Data, key: seeds.Key) -> Iterator[Event]:
    """Set the dense layers from the bottom up, so that each samples what those below now give.

    A hidden unit points at one of its inputs; each input of the output layer stands for one row of
    targets.
    """
    model = workspace.model
    for layer in (layer for layer in workspace.network.layers if isinstance(layer, Dense)):
        for name, matrix in zip(layer.inputs, layer.matrices, strict=True):
            if matrix in workspace.network.held:
                continue
            if layer is not model.network.layers[-1]:
                read = _output_reader(workspace, name)
                yield from _fill(workspace, matrix, data, read, key, axis=0)
            elif model.losses[0].output == layer.out and not model.is_classifier:
                yield from _fill(workspace, matrix, data, _read_targets, key, axis=1)


def _output_reader(workspace: Workspace, name: str) -> Read:
    below, context = workspace.network.subgraph([name]), Context(workspace.eval_access)
    return lambda data, rows: below.forward(below.bind_inputs([data.x.read(rows)]), context)[name]


def _read_targets(data: Examples, rows: Rows) -> Tensor:
    return data.targets[0].loader()(rows, data.weights(rows))


def _fill(
    workspace: Workspace, matrix: Parameter, data: Data, read: Read, key: seeds.Key, axis: int
) -> Iterator[Event]:
    """Set each row (``axis`` 0) or column of the store to a sample of length 1."""
    store, key, done = matrix.store, (*key, matrix.name), 0
    wanted, width = store.shape[axis], store.shape[1 - axis]
    for part, rows, is_repeat in _draws(data, wanted, workspace.choices.micro_batch, key):
        with modes.computing(workspace.model.device, with_gradients=False):
            values = read(part, rows).cpu().view(len(rows), -1, width)
        numbered = enumerate(values, start=done)
        samples = torch.stack([_unit_vector(row, is_repeat, (*key, n)) for n, row in numbered])
        span, done = slice(done, done + len(rows)), done + len(rows)
        store.write((ALL_ROWS, span) if axis else span, samples.T if axis else samples)
        yield Event.PAUSE


def _unit_vector(steps: Tensor, is_repeat: bool, key: seeds.Key) -> Tensor:
    """Return one of a row's time steps or positions at length 1; for zeros, a random direction."""
    random = seeds.generator(*key)
    vector = _normalized(steps[int(random.integers(len(steps)))].double())
    if is_repeat or not vector.any():
        noise = _normalized(torch.from_numpy(random.standard_normal(len(vector))))
        vector = _normalized(vector + _JITTER_OF_REPEATS * noise)
    return vector


def _normalized(vector: Tensor) -> Tensor:
    return torch.nn.functional.normalize(vector, dim=0, eps=1e-300)


def _draws(
    data: Data, count: int, max_rows: int, key: seeds.Key
) -> Iterator[tuple[Examples, np.ndarray, bool]]:
    """Yield ``count`` random rows whose weight is not 0, none twice until all have been used."""
    for turn in itertools.count():
        before = count
        for part, *_ in representative_rows(data, key=(*key, turn)):
            usable = seeds.generator(*key, turn, count).permutation(_weighted_rows(part))[:count]
            for start in range(0, len(usable), max_rows):
                yield part, usable[start : start + max_rows], turn > 0
            if not (count := count - len(usable)):
                return
        if count == before:
            raise DataError(
                "every weight in the training data is 0, so there is nothing to sample."
            )


def _weighted_rows(data: Examples) -> np.ndarray:
    if data.w is None:
        return np.arange(data.rows, dtype=np.int64)
    parts = (data.w.values(span) for span in data.pieces(slice(0, data.rows)))
    is_weighted = [part.reshape(len(part), -1).any(axis=1) for part in parts]
    return np.flatnonzero(np.concatenate(is_weighted))
