"""Restricted Boltzmann machines, trained by contrastive divergence (Hinton 2002).

Its update is the gradient of a difference of free energies: that of the data, less that of where a
short chain from the data ends. So it goes through autograd, and comes as factors like any other.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..core.seeds import Key
from .building import Stack
from .context import Context
from .graph import Network
from .heads import DECODED
from .layers.base import Layer
from .layers.dense import Tied
from .noise import bernoulli
from .objective import weighted_sum
from .passes import Pass, backward
from .specs import LayerSpec


def with_visible_units(whole: Network, top: Layer, activation: str, key: Key) -> Network:
    """Return the layers up to ``top``, with a tied decoder on it that owns the visible bias.

    If the model has a decoder that is tied to ``top``, the bias is that one's.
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
        assert isinstance(visible, Tied)
        context = Context(self.access)
        bias = context.tensor(visible.b, data.device)

        def up(units: Tensor) -> tuple[Tensor, Tensor]:
            """Return the hidden units' probabilities, and the free energy, less its constants."""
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
