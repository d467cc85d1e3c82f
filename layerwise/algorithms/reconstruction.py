"""``algo="pretrain"``: stacked autoencoders, which learn to reconstruct their input."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..core.seeds import Key
from ..network.building import Stack
from ..network.graph import Network
from ..network.heads import add_head
from ..network.layers.arranging import Flat
from ..network.layers.base import Layer
from ..network.layers.dense import Dense
from ..network.losses import Loss
from ..network.objective import Objective
from ..network.specs import LayerSpec
from ..network.state import ModelState
from ..options.groups import RunOptions, StageOptions, Staging
from .stage import Stage
from .unsupervised import DECODED, Unsupervised, with_bounded_input


class Reconstruction(Unsupervised):
    """Adds one hidden layer in each stage, and trains it under temporary decoders."""

    name = "pretrain"
    other_names = ("unsupervised",)
    staging_options = "freeze", "head", "reconstruction_loss"

    def problems(self, options: StageOptions) -> Iterator[str]:
        if options.staging.head == "output":
            yield f"head='output' is for algo='layerwise', not for {self.name!r}."

    def objective(self, model: ModelState, options: StageOptions) -> Objective:
        name = options.staging.reconstruction_loss
        logits = f"{DECODED}:pre" if name == "bce" else None
        return Objective(losses=(Loss(name=name, output=f"{DECODED}:out", logits=logits),))

    def stage(
        self, model: ModelState, run: RunOptions, layers: Sequence[Layer], index: int
    ) -> Stage:
        stage = super().stage(model, run, layers, index)
        if stage.options.staging.reconstruction_loss != "bce":
            return stage
        return with_bounded_input(
            model, stage, cause="reconstruction_loss='bce'", remedy="reconstruction_loss='mse'"
        )

    def network(self, model: ModelState, stage: Stage, key: Key) -> Network:
        whole, top = model.network, model.network.layer(stage.layer)
        return _with_decoders(whole, top, str(stage.reconstructs), stage.options.staging, key)


def _with_decoders(whole: Network, top: Layer, source: str, options: Staging, key: Key) -> Network:
    """Return the layers up to ``top``, with decoders from it back to the output ``source``.

    Decoders are tied where every layer on the way is dense; otherwise one head does the job.
    """
    stack = Stack(whole.layers[: whole.layers.index(top) + 1], whole.dtype)
    activation = "logistic" if options.reconstruction_loss == "bce" else "linear"
    way_back = [] if callable(options.head) else _dense_way_back(whole, top, source)
    for number, layer in enumerate(way_back):
        below = whole.by_output[layer.inputs[0]]
        is_last = layer is way_back[-1]
        spec = LayerSpec(
            name=DECODED if is_last else f"{layer.name}:decoder",
            form="reshape" if isinstance(layer, Flat) else "tied",
            activation=activation if is_last else below.spec.activation,
            partner=layer.name,
            shape=below.output_shape,
        )
        stack.add(spec, (*key, number), is_output=is_last)
    if not way_back:
        spec = LayerSpec(name=DECODED, form="ff", activation=activation)
        add_head(stack, top, spec, whole.by_output[source].output_shape, options, key)
    outputs = [f"{DECODED}:out"]
    if activation == "logistic":
        outputs.append(f"{DECODED}:pre")
    return replace(whole, layers=stack.layers).subgraph(outputs)


def _dense_way_back(whole: Network, layer: Layer, source: str) -> list[Layer]:
    """Return the layers from ``layer`` down to ``source``, if all are dense or flat; else none."""
    way: list[Layer] = []
    while isinstance(layer, Dense | Flat) and len(layer.inputs) == 1:
        way.append(layer)
        if layer.inputs[0] == source:
            return way
        layer = whole.by_output[layer.inputs[0]]
    return []
