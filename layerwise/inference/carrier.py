"""Runs a net over a sequence a piece at a time, and carries its state from piece to piece."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..network.context import Context, Values
from ..network.graph import Network
from ..network.layers.arranging import Align
from ..network.layers.base import Layer
from ..network.layers.convolution import Convolution1
from ..network.layers.recurrent import Recurrent


def obstacle_to_carrying(network: Network) -> str | None:
    """Name the first layer that needs a whole sequence at once, if there is one."""
    for layer in network.layers[1:]:
        if isinstance(layer, Recurrent) and layer.looks_ahead:
            return f"its layer {layer.name} runs backward, and so reads the future without bound"
        is_local = layer.is_pointwise or isinstance(layer, Recurrent | Convolution1 | Align)
        if not is_local or len(layer.output_shape) > 2:
            return f"its {layer.spec.form!r} layer {layer.name} may read the whole sequence"
    return None


class Carrier:
    """A network's state in time, for sequences of the shape (rows, steps, features).

    ``state`` has what recurrent layers keep, and for each other layer the steps that it has been
    given but cannot use yet. No tensor in it is ever changed, so a shallow copy is a snapshot.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        self.state: dict[Any, Any] = {}

    def push(self, x: Tensor | None, context: Context, is_last: bool = False) -> None:
        """Take the next steps, and give the context's hook all outputs that they complete."""
        context = replace(context, carried=self.state)
        values = {} if x is None else self._network.bind_inputs([x])
        for layer, released in zip(self._network.layers, self._network.released_after, strict=True):
            inputs = self._in_step(layer, values)
            if isinstance(layer, Convolution1 | Align):
                inputs = self._in_reach(layer, inputs, is_last)
            if inputs:
                layer.forward(inputs, context)
                values |= {name: inputs[name] for name in layer.output_names}
            for name in released:
                values.pop(name, None)

    def _in_step(self, layer: Layer, values: Values) -> Values:
        """Return the steps that all the layer's inputs have reached. One may lag behind."""
        names = set(layer.inputs)
        if len(names) == 1:
            return {name: values[name] for name in names & values.keys()}
        found = {x: _joined(self.state.pop((layer.name, x), None), values.get(x)) for x in names}
        count = min(0 if each is None else each.shape[1] for each in found.values())
        known = {name: each for name, each in found.items() if each is not None}
        for name, each in known.items():
            if each.shape[1] > count:
                self.state[layer.name, name] = each[:, count:].clone()
        return {name: each[:, :count] for name, each in known.items()} if count else {}

    def _in_reach(self, layer: Convolution1 | Align, new: Values, is_last: bool) -> Values:
        """Return the steps under the filter, with its borders, for each output that is complete."""
        (before, after), stride, reached = layer.borders[0], layer.stride[0], {}
        span = (layer.spans[0] if isinstance(layer, Convolution1) else 1) + max(0, -after)
        for name in set(layer.inputs):
            kept, skips = self.state.get(key := (layer.name, name, "borders"), (None, -before))
            if (x := _joined(kept, new.get(name))) is None:
                continue
            if skips or is_last:  # A negative count stands for the zeros before the first step.
                x = functional.pad(x, [0, 0, max(0, -skips), max(0, after) * is_last])
                x, skips = x[:, max(0, skips) :], max(0, skips - x.shape[1])
            count = max(0, (x.shape[1] - span) // stride + 1)
            self.state[key] = (
                x[:, count * stride :].clone(),
                skips + max(0, count * stride - x.shape[1]),
            )
            if count:
                reached[name] = x[:, : (count - 1) * stride + span + min(0, after)]
        return reached


def _joined(earlier: Tensor | None, later: Tensor | None) -> Tensor | None:
    if earlier is None or later is None:
        return later if earlier is None else earlier
    return torch.cat([earlier, later], dim=1)
