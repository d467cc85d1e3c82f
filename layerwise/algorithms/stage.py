"""One stage of a training call. Training the whole net at once is a single stage."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from ..core import seeds
from ..network.graph import Network
from ..network.layers.dense import Tied
from ..network.layers.module import ModuleLayer
from ..network.noise import Noise
from ..network.objective import Objective
from ..network.parameters import Parameter
from ..network.passes import Pass
from ..network.state import ModelState
from ..optim import kernels
from ..optim.formula import Formula
from ..optim.kernels.base import Kernel
from ..optim.whitening import formulas_for
from ..options.groups import StageOptions

if TYPE_CHECKING:
    from .base import Algorithm


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One phase of a training call, with its own network, objective and options."""

    algorithm: "Algorithm"
    number: int
    count: int
    layer: str
    """The layer that the stage adds, or the output layer if it trains the whole net."""
    frozen: frozenset[str]
    """The layers that only compute the stage's input."""
    options: StageOptions
    noise: Noise
    objective: Objective
    kind_of_pass: type[Pass] = Pass
    reconstructs: str | None = None
    """In an unsupervised stage, the output that serves as its targets."""
    unit_range_error: str = ""
    """If the inputs must lie between 0 and 1, the error message for inputs that do not."""
    layer_names: tuple[str, ...] = ()
    """The names of the model's layers, if the learning rate differs by layer."""
    starts_at_zero: bool = True
    """Whether new heads start with zero weights. They cannot if the loss has no slope there."""

    def __str__(self) -> str:
        return f"stage {self.number}/{self.count}"

    @property
    def is_last(self) -> bool:
        return self.number == self.count

    @property
    def may_recompute(self) -> bool:
        """Whether activations may be recomputed in the backward pass.

        Only the plain pass can do that, and not with the contractive penalty, which needs all
        activations at once.
        """
        return self.kind_of_pass is Pass and not self.objective.contractive

    @property
    def select_by(self) -> str:
        return "loss" if self.reconstructs else self.options.stopping.select_by

    @property
    def metrics(self) -> Mapping[str, Callable[..., Any]]:
        return {} if self.reconstructs else self.options.monitoring.metrics

    def learning_rate_of(self, param: Parameter) -> float:
        """Return a parameter's rate. Decoders and local heads get the rate of the stage's layer."""
        owners = (name for name in self.layer_names if param.name.startswith(f"{name}."))
        return self.rate_of_layer(max(owners, key=len, default=self.layer))

    def rate_of_layer(self, name: str) -> float:
        options = self.options.optimizer
        rates = (rate for pattern, rate in options.rates_by_layer if matches(name, pattern))
        return next(rates, options.learning_rate)

    def kernel(self, model: ModelState, native: bool | None) -> Kernel:
        """Return the kernel for its updates. If ``native`` is None, the choice is automatic."""
        return kernels.choose(Formula.of_stage(self.options), model.dtype, model.device, native)

    def formulas(self, network: Network) -> dict[Formula, list[Parameter]]:
        """Return the parameters of its trained ``network``, by the formula that updates them."""
        formula = Formula.of_stage(self.options)
        biases = network.biases if formula.rule.needs_factors else {}
        return formulas_for(formula, network.params, biases)

    def key(self, model: ModelState, call: int) -> seeds.Key:
        """Return the key of its random streams in the model's training call number ``call``."""
        seed = self.options.learning.rng
        return model.seed if seed is None else seed, call, self.number

    def networks(self, model: ModelState, call: int = 0) -> tuple[Network, Network]:
        """Return the frozen network and the trained one. Heads are new and uninitialized."""
        whole = model.network
        network = self.algorithm.network(model, self, (*self.key(model, call), "head"))
        if not self.starts_at_zero:
            # A head may be a copy of one of the model's layers, which shares that layer's weights.
            of_model = set(whole.used_params)
            for layer in (x for x in network.layers if of_model.isdisjoint(x.params)):
                layer.start_away_from_zero()
        frozen = {whole.layers[0], *(x for x in whole.layers if x.name in self.frozen)}
        ordered = tuple(sorted(network.layers, key=lambda layer: layer not in frozen))
        lower, upper = replace(network, layers=ordered).split(len(frozen.intersection(ordered)))
        outer = [x for x in upper.layers if isinstance(x, Tied) and x.partner in frozen]
        held = frozenset(param for layer in outer for param in layer.used_params)
        upper = replace(upper, held=held)
        patterns = self.options.learning.trainable
        return lower, upper if patterns is None else _training_only(upper, whole, patterns)


def matches(name: str, pattern: str) -> bool:
    """Return whether a layer's name equals the pattern, or matches it as a glob."""
    return name == pattern or fnmatchcase(name, pattern)


def _training_only(network: Network, whole: Network, patterns: Sequence[str]) -> Network:
    """Return the network with the model's layers held fixed, unless they match a pattern."""
    idle = (x for x in whole.layers if not any(matches(x.name, each) for each in patterns))
    held = network.held | {param for x in idle for param in x.own_params} & set(network.used_params)
    layers = list(network.layers)
    for index, layer in enumerate(layers):
        if isinstance(layer, ModuleLayer) and layer.used_params and held >= set(layer.used_params):
            frozen = layers[index] = copy.copy(layer)
            frozen.is_frozen, frozen.obstacle_to_splitting = True, None
    return replace(network, layers=tuple(layers), held=held)
