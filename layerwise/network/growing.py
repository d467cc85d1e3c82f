"""Makes a model wider or deeper, while it goes on computing the same function.

A new unit gets random incoming weights and outgoing weights of zero. It changes no output, and yet
it has a gradient from the first update on (Chen, Goodfellow and Shlens 2016 copy units instead).
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backend import devices
from ..core.errors import ConfigurationError
from ..storage.store import Readable
from .graph import Network
from .layers.arranging import Concat, Flat, Pool
from .layers.base import Layer
from .layers.cells import MRNN, SCRN, Clockwork, Kind
from .layers.convolution import Convolution
from .layers.dense import Dense, Tied
from .layers.embedding import Embedding
from .layers.recurrent import Recurrent
from .losses import Loss
from .parameters import Diagonal, Initializer, ModuleParameter, Parameter
from .specs import LayerSpec
from .state import ModelState

Places = NDArray[np.int64]  # For each old unit or row, its index in the larger layer.

_NEVER_NEGATIVE = "relu", "rect:minmax", "logistic", "softplus", "softmax"


@dataclass(frozen=True)
class _Grown:
    """A tensor whose ``old`` values lie at these rows and columns. It is made when it is read.

    New rows are ``fresh``. New columns are zero in the old rows, unless they ``are_units``.
    """

    old: Readable
    fresh: Readable
    rows: Places
    columns: Places | None
    are_units: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.fresh.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.fresh.dtype

    def read(self, rows: slice, device: torch.device) -> Tensor:
        tile, (start, stop, _) = self.fresh.read(rows, devices.HOST), rows.indices(self.shape[0])
        first, end = np.searchsorted(self.rows, [start, stop]).tolist()
        if first < end:
            places = torch.from_numpy(self.rows[first:end] - start)
            values = old = self.old.read(slice(first, end), devices.HOST)
            if self.columns is not None:
                values = tile[places] if self.are_units else torch.zeros_like(tile[places])
                values[:, torch.from_numpy(self.columns)] = old
            tile[places] = values
        return tile.to(device)


def widened(
    model: ModelState, layer: Layer, size: int, modules: Mapping[str, torch.nn.Module]
) -> ModelState:
    """Return a model in which ``layer`` has ``size`` units. Its weights still read the old ones."""
    _require_widenable(model, layer, size)
    old = model.network
    moved = _places_after_widening(old, layer, size)
    specs = [
        replace(spec, size=size if x is layer else None) if x.out in moved else spec
        for x, spec in zip(old.layers, pinned_specs(old.layers), strict=True)
    ]
    grown = _rebuilt(model, specs, modules, layer.name)
    for before, after in zip(old.layers, grown.network.layers, strict=True):
        starts = np.cumsum([0, *(grown.network.by_output[x].size for x in after.inputs)])
        inputs = [moved.get(x, np.arange(old.by_output[x].size)) for x in before.inputs]
        joined = np.concatenate([x + start for x, start in zip(inputs, starts, strict=False)])
        for was, param in zip(before.params, after.params, strict=True):
            if was.values.shape != param.values.shape:
                columns = _columns(before, was, inputs, joined, moved.get(before.out))
                rows = _rows(before, after, was.values.shape[0])
                rows = moved[before.out] if isinstance(before, Concat | Flat | Pool) else rows
                are_units = isinstance(before, Embedding)
                param.values = _Grown(was.values, param.values, rows, columns, are_units)
    return grown


def _rows(before: Layer, after: Layer, count: int) -> Places:
    """Return the places of a parameter's rows. A cell stacks the rows of its gates."""
    if isinstance(before, Recurrent) and isinstance(after, Recurrent) and before.size != after.size:
        gate, unit = np.divmod(np.arange(count), before.cell.units)
        return np.asarray(gate * after.cell.units + unit)
    return np.arange(count)


def _columns(
    layer: Layer, param: Parameter, inputs: Sequence[Places], joined: Places, own: Places | None
) -> Places | None:
    """Return the places of a parameter's columns, or ``None`` if it has none that move."""
    if isinstance(layer, Dense) and param in layer.matrices:
        return inputs[layer.matrices.index(param)]
    if isinstance(layer, Recurrent) and param.is_matrix:
        name = param.name.rpartition(".")[2].removeprefix("fw_").removeprefix("bw_")
        kind = next(part.kind for part in layer.cell.parts if part.name == name)
        return np.arange(layer.cell.units) if kind is Kind.FED_BACK else joined
    if isinstance(layer, Convolution) and param is layer.w:
        return joined
    return own if isinstance(layer, Embedding) and param is layer.w else None


def _require_widenable(model: ModelState, layer: Layer, size: int) -> None:
    network, reason = model.network, _obstacle_to_new_units(layer)
    if layer is network.layers[0]:
        reason = "it is the input"
    elif layer not in network.hidden or any(
        x in layer.output_names for x in _read_by_losses(model)
    ):
        reason = reason or "it is an output, whose width the targets decide"
    elif size <= layer.size:
        reason = f"it has {layer.size} units already, so give a larger size than {size}"
    elif isinstance(layer, Recurrent) and size % len(layer.directions):
        reason = "its size must be even"
    if reason:
        raise ConfigurationError(f"{layer.name} cannot be widened: {reason}.")


def _read_by_losses(model: ModelState) -> list[str]:
    return [model.network.outputs[0], *(name for loss in model.losses for name in loss.reads)]


def _obstacle_to_new_units(layer: Layer) -> str | None:
    if not isinstance(layer, Dense | Convolution | Embedding | Recurrent):
        return f"a {layer.spec.form!r} layer has no units of its own; widen one below it"
    if isinstance(layer, Recurrent) and isinstance(layer.cell, MRNN | SCRN | Clockwork):
        return "its cell's factors, contexts or groups would change with its size"
    return _mixing_activation(layer)


def _mixing_activation(layer: Layer) -> str | None:
    names = layer.spec.activation.split("+")
    if mixing := next((x for x in names if x == "softmax" or x.startswith("norm:")), None):
        return f"the activation {mixing} of {layer.name} would mix new units into the old ones"
    return None


def _places_after_widening(network: Network, layer: Layer, size: int) -> dict[str, Places]:
    """Return where the old values lie in each output that grows. Raise if a reader would notice."""
    ways = len(layer.directions) if isinstance(layer, Recurrent) else 1
    way, unit = np.divmod(np.arange(layer.size), layer.size // ways)
    moved = dict.fromkeys(layer.output_names, way * (size // ways) + unit)
    sizes = dict.fromkeys(layer.output_names, size)
    for reader in network.layers:
        is_tied = isinstance(reader, Tied) and not moved.keys().isdisjoint(
            [*reader.inputs, reader.partner.out, *reader.partner.inputs]
        )
        if not is_tied and moved.keys().isdisjoint(reader.inputs):
            continue
        if isinstance(reader, Dense | Convolution | Recurrent):
            continue
        reason = _mixing_activation(reader)
        if is_tied or not isinstance(reader, Concat | Flat | Pool) or reader is network.layers[-1]:
            reason = f"the {reader.spec.form!r} layer {reader.name} depends on its width"
        if reason:
            raise ConfigurationError(f"{layer.name} cannot be widened: {reason}.")
        # Flattening joins the same input once for each of its steps or positions.
        below = network.by_output[reader.inputs[0]]
        names = reader.inputs * (reader.size // below.size if isinstance(reader, Flat) else 1)
        starts = np.cumsum([0, *(sizes.get(x, network.by_output[x].size) for x in names)])
        parts = (moved.get(x, np.arange(network.by_output[x].size)) for x in names)
        places = np.concatenate([x + start for x, start in zip(parts, starts, strict=False)])
        moved |= dict.fromkeys(reader.output_names, places)
        sizes |= dict.fromkeys(reader.output_names, int(starts[-1]))
    return moved


def deepened(model: ModelState, after: Layer, modules: Mapping[str, torch.nn.Module]) -> ModelState:
    """Return a model with a dense layer on ``after`` that starts as the identity."""
    old = model.network
    if all(after.out not in layer.inputs for layer in old.layers[1:]):
        raise ConfigurationError(
            f"no layer can follow {after.name}: it is an output. Deepen after one below it."
        )
    if after is old.layers[0] and (old.vocabulary or after.has_added_axis):
        raise ConfigurationError(f"no dense layer can read {after.name}. Deepen after the next.")
    numbered = (f"hid{number}" for number in itertools.count(max(1, len(old.layers) - 1)))
    name = next(x for x in numbered if all(x != layer.name for layer in old.layers))
    new = LayerSpec(name=name, form="ff", size=after.size, activation="prelu")
    specs, index = pinned_specs(old.layers), old.layers.index(after) + 1
    above = [
        replace(spec, inputs=tuple(f"{name}:out" if x == after.out else x for x in layer.inputs))
        for layer, spec in zip(old.layers[index:], specs[index:], strict=True)
    ]
    grown = _rebuilt(model, [*specs[:index], new, *above], modules, name)
    matrix, _, leak = grown.network.layer(name).params
    matrix.values = Diagonal(matrix.values.shape, model.dtype, mean=1.0)
    # A prelu passes what is never negative, and with a leak of 1 anything. A relu would soon die.
    if not (after.spec.activation.split("+")[-1] in _NEVER_NEGATIVE and after.is_activated_last):
        leak.values = Initializer(leak.values.shape, model.dtype, mean=1.0)
    return grown


def pinned_specs(layers: Sequence[Layer]) -> list[LayerSpec]:
    """Return the specs, with the partner that each tied layer has found."""
    return [
        replace(x.spec, partner=x.partner.name) if isinstance(x, Tied) else x.spec for x in layers
    ]


def with_layers(
    model: ModelState, specs: Sequence[LayerSpec], modules: Mapping[str, torch.nn.Module]
) -> ModelState:
    """Return a model like this one but for its layers, whose weights are uninitialized."""
    network = Network.build(_without_usual_inputs(specs), model.dtype, model.seed, modules)
    losses: tuple[Loss, ...] = tuple(loss.for_network(network) for loss in model.losses)
    history = [dict(row) for row in model.history]
    return replace(model, network=network, losses=losses, history=history, running_stage=None)


def _without_usual_inputs(specs: Sequence[LayerSpec]) -> list[LayerSpec]:
    """A layer reads the one before it unless it says otherwise."""
    pairs = itertools.pairwise(specs)
    rest = (
        replace(x, inputs=()) if x.inputs == (f"{below.name}:out",) else x for below, x in pairs
    )
    return [specs[0], *rest]


def _rebuilt(
    model: ModelState,
    specs: Sequence[LayerSpec],
    modules: Mapping[str, torch.nn.Module],
    new_layer: str,
) -> ModelState:
    """Return a model of these layers, with the old weights wherever their shapes are the same."""
    grown = with_layers(model, specs, modules)
    layers = {layer.name: layer for layer in grown.network.layers}
    for layer in model.network.layers:  # A matrix is named after its input, which may be new.
        for was, param in zip(layer.params, layers[layer.name].params, strict=True):
            if was.values.shape == param.values.shape and not isinstance(was, ModuleParameter):
                param.values = was.values
    if model.has_trained_output:
        grown.new_layers = model.new_layers | {new_layer}
    return grown
