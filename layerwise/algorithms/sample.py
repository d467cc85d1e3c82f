"""``algo="sample"``: gives each unit of the dense layers a row of the data as its weights."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..backend import modes
from ..core import seeds
from ..core.errors import ConfigurationError, DataError
from ..data.examples import Examples
from ..data.loading.order import representative_rows
from ..data.sources.readers import Rows
from ..data.streams import Data
from ..network.context import Context, ParameterAccess
from ..network.graph import Network
from ..network.layers.base import Layer
from ..network.layers.dense import Dense
from ..network.losses import needed_for
from ..network.parameters import Parameter
from ..network.state import ModelState
from ..options.declaration import names_in
from ..options.groups import OF_TARGETS, Clipping, OptimizerOptions, Perturbations, Stopping
from ..storage.tiles import ALL_ROWS
from .base import Algorithm

Read = Callable[[Examples, Rows], Tensor]

# If there are more units than rows, rows are reused with this much noise added. Units with the
# same weights would get the same gradients for ever.
_JITTER_OF_REPEATS = 0.05


class Sample(Algorithm):
    """Sets the weights from rows of the data, and makes no updates."""

    name = "sample"
    makes_updates = False
    fixed = {
        "subalgo": "sgd",
        "momentum": 0.0,
        "keep_best": False,
        "epochs": 1,
    }  # No state is kept.
    unused_options = (
        (names_in(Stopping, OptimizerOptions, Clipping, Perturbations) - {"weight_decay"})
        | OF_TARGETS
        | {"accum_steps", "shuffle", "precision", "monitor_gradients", "offload", "recompute"}
    )

    def layers(self, model: ModelState) -> list[Layer]:
        if not any(isinstance(x, Dense) for x in needed_for(model.losses, model.network).layers):
            raise ConfigurationError("algo='sample' sets dense layers, and this net has none.")
        return super().layers(model)

    def set_weights(
        self,
        model: ModelState,
        network: Network,
        access: ParameterAccess,
        data: Data,
        max_rows: int,
        key: seeds.Key,
    ) -> Iterator[None]:
        """Set the dense layers from the bottom up, each from the outputs of those already set.

        A hidden unit's weights become one row of its layer's input. In the output layer, the
        weights that leave each input become one row of the targets.
        """
        fill = partial(_fill, model.device, data, max_rows, key)
        for layer in (layer for layer in network.layers if isinstance(layer, Dense)):
            for name, matrix in zip(layer.inputs, layer.matrices, strict=True):
                if matrix in network.held:
                    continue
                if layer is not model.network.layers[-1]:
                    yield from fill(matrix, _output_reader(network, access, name), axis=0)
                elif model.losses[0].output == layer.out and not model.is_classifier:
                    yield from fill(matrix, _read_targets, axis=1)


def _output_reader(network: Network, access: ParameterAccess, name: str) -> Read:
    below, context = network.subgraph([name]), Context(access)
    return lambda data, rows: below.forward(below.bind_inputs([data.x.read(rows)]), context)[name]


def _read_targets(data: Examples, rows: Rows) -> Tensor:
    return data.targets[0].loader()(rows, data.weights(rows))


def _fill(
    device: torch.device,
    data: Data,
    max_rows: int,
    key: seeds.Key,
    matrix: Parameter,
    read: Read,
    axis: int,
) -> Iterator[None]:
    """Set each row (``axis`` 0) or column of the store to a sample of length 1."""
    store, key, done = matrix.store, (*key, matrix.name), 0
    wanted, width = store.shape[axis], store.shape[1 - axis]
    for part, rows, is_repeat in _draws(data, wanted, max_rows, key):
        with modes.computing(device, with_gradients=False):
            values = read(part, rows).cpu().view(len(rows), -1, width)
        numbered = enumerate(values, start=done)
        samples = torch.stack([_unit_vector(row, is_repeat, (*key, n)) for n, row in numbered])
        span, done = slice(done, done + len(rows)), done + len(rows)
        store.write((ALL_ROWS, span) if axis else span, samples.T if axis else samples)
        yield


def _unit_vector(steps: Tensor, is_repeat: bool, key: seeds.Key) -> Tensor:
    """Pick one of a row's time steps or positions, and normalize it. Zeros become random."""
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
