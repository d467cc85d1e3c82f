"""``algo="rbm"``: restricted Boltzmann machines, trained by contrastive divergence (Hinton 2002).

The update is the gradient of a difference: the free energy of the data, minus the free energy at
the end of a short Gibbs chain that starts from the data. So autograd computes it, and it comes in
two factors like any other gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ..core.errors import ConfigurationError
from ..core.seeds import Key
from ..network.building import Stack
from ..network.context import Context
from ..network.graph import Network
from ..network.layers.base import Layer
from ..network.layers.dense import Dense, Tied
from ..network.losses import Loss
from ..network.noise import bernoulli
from ..network.objective import Objective, weighted_sum
from ..network.passes import Pass, backward
from ..network.specs import LayerSpec
from ..network.state import ModelState
from ..options.declaration import names_in
from ..options.groups import OF_TARGETS, Penalties, Perturbations, RunOptions, StageOptions
from .base import layers_below
from .stage import Stage
from .unsupervised import DECODED, Unsupervised, unbounded_sources, with_bounded_input

_PENALTIES_ON_OUTPUTS = names_in(Penalties) - {"weight_l1", "weight_l2"}


class BoltzmannMachines(Unsupervised):
    """Trains each hidden layer as a machine, on the outputs of the frozen layers below it."""

    name = "rbm"
    staging_options = "freeze", "gibbs_steps", "visible"
    unused_options = OF_TARGETS | names_in(Perturbations) | _PENALTIES_ON_OUTPUTS | {"recompute"}
    defaults = {"subalgo": "adam", "batch_size": 100, "epochs": 10}
    rule_defaults = {"learning_rate": 3e-3}
    defaults_if_scaled = {"visible": "gaussian"}

    def layers(self, model: ModelState) -> list[Layer]:
        layers = super().layers(model)
        for layer in layers:
            _require_machine(layer)
        return layers

    def frozen(
        self, model: ModelState, options: StageOptions, layers: Sequence[Layer], index: int
    ) -> frozenset[str]:
        if layers[index].inputs == (model.network.layers[0].out,):
            return super().frozen(model, options, layers, index)
        return layers_below(model, layers, index)

    def objective(self, model: ModelState, options: StageOptions) -> Objective:
        loss = Loss(name="mse", output=f"{DECODED}:out")
        return _ChainObjective(losses=(loss,), gibbs_steps=options.staging.gibbs_steps)

    def stage(
        self, model: ModelState, run: RunOptions, layers: Sequence[Layer], index: int
    ) -> Stage:
        stage = replace(super().stage(model, run, layers, index), kind_of_pass=ContrastivePass)
        visible = stage.options.staging.visible
        # Stages are also made before the options are chosen, to check the call early.
        if run.chooser and model.scales_inputs and "visible" not in run.given:
            visible = self.defaults_if_scaled["visible"]
        if visible == "gaussian":
            return stage
        remedy = "visible='gaussian' and standardize=True"
        return with_bounded_input(model, stage, cause="visible='binary'", remedy=remedy)

    def network(self, model: ModelState, stage: Stage, key: Key) -> Network:
        whole = model.network
        is_binary = stage.unit_range_error or not unbounded_sources(whole, str(stage.reconstructs))
        activation = "logistic" if is_binary else "linear"
        return _with_visible_units(whole, whole.layer(stage.layer), activation, key)


@dataclass(frozen=True, kw_only=True)
class _ChainObjective(Objective):
    """A machine's objective. Its loss is the reconstruction error, which is only reported."""

    gibbs_steps: int


def _require_machine(layer: Layer) -> None:
    """Raise unless the layer can be the hidden half of a restricted Boltzmann machine."""
    if not isinstance(layer, Dense) or len(layer.inputs) > 1:
        raise ConfigurationError(
            f"algo='rbm' trains dense layers with one input, and {layer.name} is none. Use "
            "algo='pretrain'."
        )
    if layer.spec.activation != "logistic":
        raise ConfigurationError(
            f"algo='rbm' needs logistic units, and {layer.name} is {layer.spec.activation}. Write "
            f"it as ({layer.size}, 'logistic'), or use algo='pretrain'."
        )


def _with_visible_units(whole: Network, top: Layer, activation: str, key: Key) -> Network:
    """Return the layers up to ``top``, with a tied decoder on it that owns the visible bias.

    If the model has a decoder that is tied to ``top``, the machine shares that decoder's bias.
    """
    stack = Stack(whole.layers[: whole.layers.index(top) + 1], whole.dtype)
    spec = LayerSpec(name=DECODED, form="tied", activation=activation, partner=top.name)
    decoder = stack.add(spec, key, is_output=True)
    own = next((x for x in whole.layers if isinstance(x, Tied) and x.partner is top), None)
    if own and isinstance(decoder, Tied):
        decoder.b, decoder.params = own.b, [own.b]
    return replace(whole, layers=stack.layers).subgraph([decoder.out])


class ContrastivePass(Pass):
    """The pass of one machine. Hidden units are sampled, and visible ones take their means."""

    def train(
        self, segments: Sequence[Network], scale: float, on_peak_memory: Callable[[], None]
    ) -> None:
        (network,), (data,) = segments, self.batch.inputs
        *_, hidden, visible = network.layers
        assert isinstance(visible, Tied) and isinstance(self.objective, _ChainObjective)
        context = Context(self.access)
        bias = context.tensor(visible.b, data.device)

        def up(units: Tensor) -> tuple[Tensor, Tensor]:
            """Return the hidden units' probabilities, and the free energy up to a constant."""
            hidden.forward(values := {hidden.inputs[0]: units}, context)
            softplus = functional.softplus(values[str(hidden.pre)].to(network.dtype), threshold=40)
            return values[hidden.out].detach(), -softplus.sum(-1) - (units * bias).sum(-1)

        probabilities, energy = up(data)
        for step in range(steps := self.objective.gibbs_steps):
            with torch.no_grad():
                drawn = bernoulli(self.key, ("gibbs", step), self.batch.first_row, probabilities)
                visible.forward(values := {hidden.out: drawn}, context)
                if not step:
                    self._reported(self._pairs(), values, network.dtype)
                reached = values[visible.out]
                del values, drawn
            with torch.set_grad_enabled(step == steps - 1):
                probabilities, reached_energy = up(reached)
        on_peak_memory()
        backward([weighted_sum(energy - reached_energy, self.batch.row_weights())], scale)
