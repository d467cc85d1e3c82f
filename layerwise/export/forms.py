"""Rebuilds each form of layer from torch's own modules and functions, on ``torch.fx`` proxies."""

import copy
import keyword
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial, singledispatchmethod
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from ..backend import devices
from ..core.errors import ConfigurationError
from ..network.layers.arranging import Arranging
from ..network.layers.base import Layer, joined
from ..network.layers.cells import GRU, LSTM, RNN, Cell
from ..network.layers.convolution import Convolution
from ..network.layers.dense import Dense, Tied
from ..network.layers.embedding import Embedding
from ..network.layers.module import ModuleLayer
from ..network.layers.normalization import LayerNorm
from ..network.layers.recurrent import Direction, Recurrent
from ..network.parameters import Parameter
from ..network.shapes import Shape
from ..storage.tiles import ALL_ROWS
from ..system.concurrency import MODULES

_CELLS: dict[tuple[type[Cell], str], Any] = {
    (RNN, "tanh"): nn.RNN,
    (RNN, "relu"): partial(nn.RNN, nonlinearity="relu"),
    (GRU, "tanh"): nn.GRU,
    (LSTM, "tanh"): nn.LSTM,
}


class Builder:
    """Builds a ``torch.fx`` graph, a layer at a time.

    ``root`` holds the modules and tensors that ``graph`` refers to. ``read`` names the outputs that
    other layers use.
    """

    def __init__(self, layers: Sequence[Layer], read: set[str]) -> None:
        self.root, self.graph, self._read = nn.Module(), fx.Graph(), read
        self.tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self._names = {layer.name: _attribute(layer.name, n) for n, layer in enumerate(layers)}
        self._weights: dict[Parameter, str] = {}
        self._copies: dict[int, Any] = {}

    def layer(self, layer: Layer, inputs: list[Any], shape: Shape) -> tuple[Any, Any]:
        """Add a layer for inputs of ``shape``. Return its output before and after activation."""
        if isinstance(layer, Recurrent):
            return self._recurrent(layer, joined(inputs), shape[0])
        pre = self._transform(layer, inputs)
        return pre, self._activate(layer, pre)

    def constant(self, owner: str, name: str, value: Tensor) -> Any:
        """Register a parameter or a buffer as ``owner.name``, and return its proxy."""
        if not hasattr(self.root, owner):
            self.root.add_module(owner, nn.Module())
        holder = self.root.get_submodule(owner)
        if isinstance(value, nn.Parameter):
            holder.register_parameter(name, value)
        else:
            holder.register_buffer(name, value)
        return self.tracer.create_proxy("get_attr", f"{owner}.{name}", (), {})

    def _param(self, layer: Layer, param: Parameter) -> Any:
        """Return the proxy of a parameter that is stored outside the layer's torch module."""
        owner, name = f"_{self._names[layer.name]}", f"p{layer.params.index(param)}"
        if hasattr(getattr(self.root, owner, None), name):
            return self.tracer.create_proxy("get_attr", f"{owner}.{name}", (), {})
        return self.constant(owner, name, _copied(param))

    def _call(
        self, layer: Layer, module: nn.Module, x: Any, suffix: str = "", **params: Tensor
    ) -> Any:
        """Give ``module`` its ``params``, register it under the layer's name, and call it."""
        for key, value in params.items():
            setattr(module, key, value)
        self.root.add_module(name := self._names[layer.name] + suffix, module)
        return self.tracer.create_proxy("call_module", name, (x,), {})

    def _activate(self, layer: Layer, x: Any) -> Any:
        for function in layer.activation.functions:
            learned = [self._param(layer, layer.learned[each.name]) for each in function.learned]
            x = function.apply(x, *learned)
        return x

    @singledispatchmethod
    def _transform(self, layer: Layer, inputs: list[Any]) -> Any:
        """Return the layer's output before its activation."""
        assert isinstance(layer, Arranging)
        return layer.arrange(inputs)

    @_transform.register
    def _dense(self, layer: Dense, inputs: list[Any]) -> Any:
        weight = nn.Parameter(joined([_copied(matrix).data for matrix in layer.matrices]))
        self._weights[layer.w] = self._names[layer.name]
        linear = nn.Linear(weight.shape[1], layer.size, device="meta")
        return self._call(layer, linear, joined(inputs), weight=weight, bias=_copied(layer.b))

    @_transform.register
    def _tied(self, layer: Tied, inputs: list[Any]) -> Any:
        if (name := self._weights.get(layer.partner.w)) is None:  # The partner is not exported.
            weight = self.constant(self._names[layer.name], "weight", _copied(layer.partner.w))
        else:
            weight = self.tracer.create_proxy("get_attr", f"{name}.weight", (), {})
        return inputs[0] @ weight + self._param(layer, layer.b)

    @_transform.register
    def _convolution(self, layer: Convolution, inputs: list[Any]) -> Any:
        outputs, channels, *window = layer.w.shape
        kind: Any = nn.Conv1d if layer.needed_axes == 1 else nn.Conv2d
        module = kind(
            channels, outputs, window, layer.stride, dilation=layer.dilation, device="meta"
        )
        x = joined(inputs).permute(0, layer.needed_axes + 1, *range(1, layer.needed_axes + 1))
        x = functional.pad(x, [zeros for border in layer.borders[::-1] for zeros in border])
        y = self._call(layer, module, x, weight=_copied(layer.w), bias=_copied(layer.b))
        return y.permute(0, *range(2, layer.needed_axes + 2), 1)

    @_transform.register
    def _layer_norm(self, layer: LayerNorm, inputs: list[Any]) -> Any:
        norm = nn.LayerNorm(layer.size, device="meta")
        return self._call(layer, norm, inputs[0], weight=_copied(layer.w), bias=_copied(layer.b))

    @_transform.register
    def _embedding(self, layer: Embedding, inputs: list[Any]) -> Any:
        table = nn.Embedding.from_pretrained(_copied(layer.w), freeze=False)
        return self._call(layer, table, inputs[0])

    @_transform.register
    def _module(self, layer: ModuleLayer, inputs: list[Any]) -> Any:
        for tensor in layer.module.parameters():  # Copy to the host first, to use no GPU memory.
            own = nn.Parameter(tensor.detach().to(devices.HOST, copy=True), tensor.requires_grad)
            self._copies.setdefault(id(tensor), own)
        with MODULES:
            module = copy.deepcopy(layer.module, self._copies).to(devices.HOST)
        y = self._call(layer, module, inputs[0].clone() if layer.changes_input else inputs[0])
        y = y.reshape(-1, 1) if layer.output_shape == (1,) else y
        return y.clamp(min=1e-37).log() if layer.outputs_probabilities else y

    def _recurrent(self, layer: Recurrent, x: Any, steps: int | None) -> tuple[Any, Any]:
        kind = _CELLS.get((type(layer.cell), layer.spec.activation))
        if kind and not (layer.is_activated_last and layer.pre in self._read):
            out = joined([self._torch_rnn(layer, n, kind, x) for n in range(len(layer.directions))])
            return out, out
        if steps is None:
            raise ConfigurationError(
                f"torch has no cell like {layer.name} ({layer.spec.form}, {layer.spec.activation}),"
                " so its steps must be written out. Say how many with input_shape=(steps, ...)."
            )
        x, pres = x.unflatten(1, (steps,)), []  # That raises for any other length.
        activate = partial(self._activate, layer)
        for direction in layer.directions:
            proxies = {param: self._param(layer, param) for param in direction.params.values()}
            pres.append(layer.scan(x, steps, direction, _Proxies(direction, proxies, activate))[0])
        pre = joined(pres)
        return pre, joined(list(map(activate, pres))) if layer.is_activated_last else pre

    def _torch_rnn(self, layer: Recurrent, number: int, kind: Any, x: Any) -> Any:
        """Run one direction of the layer with torch's own RNN, GRU or LSTM."""
        direction = layer.directions[number]
        cell = kind(layer.cell.inputs, layer.cell.units, batch_first=True, device="meta")
        copies = (_copied(direction.params[name]) for name in ("xh", "hh", "b"))
        cell.weight_ih_l0, cell.weight_hh_l0, cell.bias_ih_l0 = copies
        cell.bias_hh_l0 = nn.Parameter(torch.zeros_like(cell.bias_ih_l0))
        suffix = "__back" if number else ""
        y = self._call(layer, cell, x.flip(1) if direction.is_backward else x, suffix)[0]
        return y.flip(1) if direction.is_backward and not layer.spec.leaves_reversed else y


@dataclass(frozen=True)
class _Proxies:
    """The ``Weights`` of a cell that is unrolled into the graph."""

    direction: Direction
    proxies: Mapping[Parameter, Any]
    activation: Callable[[Any], Any]

    def times(self, x: Tensor, matrix: str) -> Any:
        bias = self.direction.biases.get(matrix)
        return functional.linear(x, self.vector(matrix), self.proxies[bias] if bias else None)

    def vector(self, name: str) -> Any:
        return self.proxies[self.direction.params[name]]

    def activate(self, x: Tensor) -> Any:
        return self.activation(x)


@cache
def _taken_names() -> set[str]:
    return {*dir(fx.GraphModule(nn.Module(), fx.Graph())), "inputs", "targets"}


def _attribute(name: str, number: int) -> str:
    """Return a layer's attribute name. It appears in generated code, so it must be a plain word."""
    is_word = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    is_free = name not in _taken_names() and "__" not in name and not name.startswith("_")
    return name if is_word and is_free else f"layer__{number}"


def _copied(param: Parameter) -> nn.Parameter:
    return nn.Parameter(param.values.read(ALL_ROWS, devices.HOST).clone(), param.is_trained)
