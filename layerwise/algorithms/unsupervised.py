"""What the two unsupervised algorithms share: each stage reconstructs its own input."""

from collections.abc import Sequence
from dataclasses import replace

from ..core.errors import ConfigurationError
from ..network.graph import Network
from ..network.layers.base import Layer
from ..network.losses import hidden_layers
from ..network.state import ModelState
from ..options.groups import OF_TARGETS, RunOptions
from .base import Algorithm
from .stage import Stage

DECODED = "input:decoded"
"""The name of a stage's last decoder. It cannot clash, since callers' names have no colon."""

_BOUNDED_ACTIVATIONS = "logistic", "softmax", "rect:minmax"
_FORMS_THAT_KEEP_BOUNDS = "flat", "reshape", "pool", "concat", "product"


class Unsupervised(Algorithm):
    """An algorithm that has a stage for each hidden layer, and needs no targets.

    A stage reconstructs the model's input, or the output of its frozen layers if it has any.
    """

    unused_options = OF_TARGETS
    uses_targets = False
    is_staged = True

    def layers(self, model: ModelState) -> list[Layer]:
        if not (hidden := hidden_layers(model.losses, model.network)):
            raise ConfigurationError(
                f"algo={self.name!r} trains hidden layers, and this net has none."
            )
        if model.network.vocabulary:
            raise ConfigurationError(
                f"algo={self.name!r} reconstructs the input, which here holds ids. Use "
                "algo='layerwise'."
            )
        return hidden

    def stage(
        self, model: ModelState, run: RunOptions, layers: Sequence[Layer], index: int
    ) -> Stage:
        stage = super().stage(model, run, layers, index)
        source = layers[index].inputs[0] if stage.frozen else model.network.layers[0].out
        return replace(stage, reconstructs=source)


def with_bounded_input(model: ModelState, stage: Stage, cause: str, remedy: str) -> Stage:
    """Return a stage that requires what it reconstructs to lie between 0 and 1.

    If the layers or the scaling rule that out, raise now. If it depends on the data, the data is
    checked as it is read. ``cause`` and ``remedy`` are the options that the messages name.
    """
    if not (unbounded := unbounded_sources(model.network, str(stage.reconstructs))):
        return stage
    if others := unbounded - {model.network.layers[0].out}:
        raise ConfigurationError(
            f"{cause} needs values from 0 to 1, but a stage reconstructs {min(others)}. Make that "
            f"logistic, or give the stage {remedy}."
        )
    if model.scales_inputs:
        raise ConfigurationError(
            f"{cause} needs inputs from 0 to 1, but this model standardizes them. Give {remedy}."
        )
    message = f"{cause} needs inputs from 0 to 1. Scale them, or give {remedy}."
    return replace(stage, unit_range_error=message)


def unbounded_sources(network: Network, name: str) -> set[str]:
    """Return the outputs that could push the output ``name`` outside the range from 0 to 1."""
    found, left, seen = set(), [name], set()
    while left:
        seen.add(name := left.pop())
        layer = network.by_output[name]
        activation = layer.spec.activation if name == layer.out else "linear"
        if activation == "linear" and layer.spec.form in _FORMS_THAT_KEEP_BOUNDS:
            left += set(layer.inputs) - seen
        elif not activation.endswith(_BOUNDED_ACTIVATIONS):
            found.add(name)
    return found
