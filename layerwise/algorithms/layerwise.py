"""``algo="layerwise"``: greedy layerwise training on the targets (Bengio et al. 2007)."""

import copy
from collections.abc import Collection
from dataclasses import replace

from ..core.seeds import Key
from ..network.building import Stack
from ..network.context import owner
from ..network.graph import Network
from ..network.heads import add_head_like
from ..network.layers.base import Layer
from ..network.layers.dense import Tied
from ..network.losses import hidden_layers
from ..network.state import ModelState
from ..options.groups import Staging
from .base import Algorithm
from .stage import Stage


class Layerwise(Algorithm):
    """Adds one hidden layer in each stage, and fits the targets through a temporary head.

    The last stage uses the real output layer instead of a head. A net that has grown has a stage
    only for each new layer, under its own upper layers, since a head would undo what they learned.
    """

    name = "layerwise"
    other_names = ("supervised",)
    staging_options = "freeze", "head"
    is_staged = True
    compares_depths = True
    has_output_heads = True

    def layers(self, model: ModelState) -> list[Layer]:
        hidden = hidden_layers(model.losses, model.network)
        return [x for x in hidden if x.name in model.new_layers] or hidden or super().layers(model)

    def network(self, model: ModelState, stage: Stage, key: Key) -> Network:
        if stage.is_last or model.new_layers:
            return super().network(model, stage, key)
        whole, top = model.network, model.network.layer(stage.layer)
        return _with_heads(whole, top, stage.objective.reads, stage.options.staging, key)


def _with_heads(
    whole: Network, top: Layer, outputs: Collection[str], options: Staging, key: Key
) -> Network:
    """Return the layers up to ``top``, with a head on it for each of ``outputs`` that they lack."""
    below = whole.layers[: whole.layers.index(top) + 1]
    if not callable(options.head) and (grown := _with_own_decoders(whole, below, outputs)):
        return grown
    if options.head == "output" and (grown := _with_own_output(whole, below, outputs)):
        return grown
    stack = Stack(below, whole.dtype)
    missing = dict.fromkeys(whole.by_output[x] for x in outputs if owner(x) not in stack.by_name)
    for number, like in enumerate(missing):
        add_head_like(
            stack, whole, top, like, like.name, options, (*key, number) if number else key
        )
    return replace(whole, layers=stack.layers).subgraph(outputs)


def _with_own_decoders(
    whole: Network, below: tuple[Layer, ...], outputs: Collection[str]
) -> Network | None:
    """If a later layer is tied to the top one, return the net without the layers between them."""
    for index, layer in enumerate(whole.layers):
        if isinstance(layer, Tied) and layer.partner is below[-1]:
            moved = copy.copy(layer)
            moved.inputs = (below[-1].out,)
            grown = replace(whole, layers=(*below, moved, *whole.layers[index + 1 :]))
            grown = grown.subgraph(outputs)
            read = {*outputs, *(name for each in grown.layers for name in each.inputs)}
            has_same_axes = layer.output_shape[:-1] == below[-1].output_shape[:-1]
            owned = {param for each in grown.layers for param in each.params}
            is_whole = read <= grown.by_output.keys() and owned.issuperset(grown.used_params)
            return grown if has_same_axes and is_whole else None
    return None


def _with_own_output(
    whole: Network, below: tuple[Layer, ...], outputs: Collection[str]
) -> Network | None:
    """Connect the top layer straight to the model's own output layer, skipping those between.

    Return ``None`` if the top layer's shape differs from that of the last hidden layer.
    """
    top, read = below[-1], {owner(name) for name in outputs}
    last = [x for x in whole.subgraph(outputs).hidden if x.name not in read or x in below][-1]
    if last in below or top.output_shape != last.output_shape:
        return None
    above = [copy.copy(layer) for layer in whole.layers[whole.layers.index(last) + 1 :]]
    for layer in above:
        layer.inputs = tuple(top.out if name == last.out else name for name in layer.inputs)
    grown = replace(whole, layers=(*below, *above)).subgraph(outputs)
    needed = {*outputs, *(name for layer in grown.layers for name in layer.inputs)}
    owned = {param for layer in grown.layers for param in layer.own_params}
    return grown if needed <= grown.by_output.keys() and owned >= {*grown.used_params} else None
