"""What an algorithm provides. The defaults here train the whole net in one stage."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..core.seeds import Key
from ..data.streams import Data
from ..network.context import ParameterAccess
from ..network.graph import Network
from ..network.layers.base import Layer
from ..network.noise import Noise
from ..network.objective import Objective
from ..network.state import ModelState
from ..options.algo_options import AlgoOptions
from ..options.groups import RunOptions, StageOptions
from .stage import Stage


class Algorithm(AlgoOptions):
    """A way to train a net. A subclass overrides only what it does differently.

    ``AlgoOptions`` has its names and what it declares about the options. An algorithm has no state,
    and only ``set_weights`` may change the model.
    """

    uses_targets = True
    """Whether it reads the targets and trains the output layer."""
    is_staged = False
    """Whether it has a stage for each hidden layer. "local" and "sample" have only one stage."""
    compares_depths = False
    """Whether each stage is a deeper model of the targets, so that their losses can be compared."""
    has_output_heads = False
    """Whether it puts copies of the output layer on hidden layers, which learn at its rate."""
    defaults_if_scaled: Mapping[str, Any] = {}
    """The options that are chosen for it if the model scales its inputs."""

    def layers(self, model: ModelState) -> list[Layer]:
        """Return the layer that each stage adds, or raise if the algorithm cannot train the net."""
        return [model.network.layers[-1]]

    def frozen(
        self, model: ModelState, options: StageOptions, layers: Sequence[Layer], index: int
    ) -> frozenset[str]:
        """Return the names of the layers that only compute the input of stage ``index``."""
        return (
            layers_below(model, layers, index) if options.staging.freeze and index else frozenset()
        )

    def objective(self, model: ModelState, options: StageOptions) -> Objective:
        """Return the losses of a stage. Monitors and penalties are added to them later."""
        losses = model.losses
        if amount := options.learning.label_smoothing:
            losses = tuple(replace(x, smoothing=amount) if x.is_one_of("xe") else x for x in losses)
        has_custom_loss = any(loss.is_custom for loss in losses)
        return Objective(
            losses=losses,
            has_accuracy=model.is_classifier,
            may_differentiate=has_custom_loss and bool(model.network.module_layers),
        )

    def stage(
        self, model: ModelState, run: RunOptions, layers: Sequence[Layer], index: int
    ) -> Stage:
        """Return stage ``index``. Extend this to set its other fields, such as its pass."""
        whole, layer, options = model.network, layers[index], run.for_stage(index)
        frozen = self.frozen(model, options, layers, index)
        has_rates_by_layer = bool(options.optimizer.rates_by_layer)
        return Stage(
            algorithm=self,
            number=index + 1,
            count=len(layers),
            layer=layer.name,
            frozen=frozen,
            options=options,
            noise=Noise.resolve(self.without_unused(options.perturbations), whole, layer, frozen),
            objective=self.objective(model, options),
            layer_names=tuple(x.name for x in whole.layers) if has_rates_by_layer else (),
        )

    def network(self, model: ModelState, stage: Stage, key: Key) -> Network:
        """Return all the layers that a stage runs. ``key`` seeds the weights of any new heads."""
        return model.network.subgraph(stage.objective.reads)

    def segments(self, stage: Stage, network: Network, recompute: bool) -> Sequence[Network]:
        """Return the parts of the stage's ``network`` that its pass runs one after another."""
        return network.segments(recompute)

    def validated(self, stage: Stage, network: Network) -> Network:
        """Return the part of the stage's ``network`` that validation runs."""
        return network

    def coupling_loss(self, stage: Stage) -> str | None:
        """Name a loss of its own that compares rows, so that splitting a batch would change it."""
        return None

    def set_weights(
        self,
        model: ModelState,
        network: Network,
        access: ParameterAccess,
        data: Data,
        max_rows: int,
        key: Key,
    ) -> Iterator[None]:
        """Set the weights directly. This replaces the batches if ``makes_updates`` is false.

        It may read ``max_rows`` rows at a time, and yields wherever the run may be interrupted.
        """
        raise NotImplementedError


def layers_below(model: ModelState, layers: Sequence[Layer], index: int) -> frozenset[str]:
    """Return the names of the layers that feed ``layers[index]``, or that earlier stages added."""
    outputs = [*layers[index].inputs, *(earlier.out for earlier in layers[:index])]
    return frozenset(layer.name for layer in model.network.subgraph(outputs).layers)
