"""Splits a training call into stages. Training the whole net at once is a single stage."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from ..core import seeds
from ..core.errors import ConfigurationError, unknown
from ..network import boltzmann, heads, local
from ..network.graph import Network
from ..network.layers.base import Layer
from ..network.layers.dense import Dense, Tied
from ..network.layers.module import ModuleLayer
from ..network.losses import Loss, hidden_layers, needed_for
from ..network.noise import Noise, matching
from ..network.objective import Objective
from ..network.parameters import Parameter
from ..network.passes import Pass
from ..network.state import ModelState
from ..optim import kernels
from ..optim.formula import Formula
from ..optim.kernels.base import Kernel
from ..optim.whitening import formulas_for
from ..options.groups import UNSUPERVISED, Perturbations, RunOptions, StageOptions
from . import reconstruction


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One phase of a training call, with its own network, objective and options.

    ``layer`` is the one that the stage adds, or the output layer if it trains the whole net. The
    ``frozen`` layers, if any, only supply its input. An unsupervised stage has as its targets the
    output that it ``reconstructs``. A Boltzmann machine's ``visible`` units have an activation, and
    a local stage has heads on its ``local_tops``.
    """

    number: int
    count: int
    layer: str
    frozen: frozenset[str]
    reconstructs: str | None
    options: StageOptions
    noise: Noise
    objective: Objective
    visible: str | None = None
    needs_shares: str = ""  # If the inputs must be from 0 to 1, the advice for those that are not.
    local_tops: tuple[str, ...] = ()
    layer_names: tuple[str, ...] = ()  # Only where rates go by layer.
    starts_at_zero: bool = True  # Whether the loss has a slope at an output of zero.

    def __str__(self) -> str:
        return f"stage {self.number}/{self.count}"

    @property
    def is_last(self) -> bool:
        return self.number == self.count

    @property
    def may_recompute(self) -> bool:
        """Whether activations may be recomputed. A derivative by the input needs all at once."""
        return not (self.objective.contractive or self.local_tops or self.visible)

    @property
    def kind_of_pass(self) -> type[Pass]:
        if self.visible:
            return boltzmann.ContrastivePass
        return local.LocalPass if self.local_tops else Pass

    @property
    def select_by(self) -> str:
        return "loss" if self.reconstructs else self.options.stopping.select_by

    @property
    def metrics(self) -> Mapping[str, Callable[..., Any]]:
        return {} if self.reconstructs else self.options.monitoring.metrics

    def learning_rate_of(self, param: Parameter) -> float:
        """Return a parameter's rate. A decoder or a local head has that of the stage's layer."""
        owners = (name for name in self.layer_names if param.name.startswith(f"{name}."))
        return self.rate_of_layer(max(owners, key=len, default=self.layer))

    def rate_of_layer(self, name: str) -> float:
        options = self.options.optimizer
        rates = (rate for pattern, rate in options.rates_by_layer if _matches(name, pattern))
        return next(rates, options.learning_rate)

    def segments(self, network: Network, recompute: bool) -> Sequence[Network]:
        """Return the parts of ``network`` that a training pass runs one after another."""
        if not self.local_tops:
            return network.segments(recompute)
        similarity = self.options.staging.similarity
        return local.blocks(network, self.local_tops, self.objective.losses, similarity)

    def validated(self, network: Network) -> Network:
        """Return the part of ``network`` that validation runs, which leaves out local heads."""
        return network.subgraph(self.objective.reads) if self.local_tops else network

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
        whole, key = model.network, (*self.key(model, call), "head")
        top, options, losses = whole.layer(self.layer), self.options.staging, self.objective.losses
        if self.visible:
            network = boltzmann.with_visible_units(whole, top, self.visible, key)
        elif self.reconstructs:
            network = heads.with_decoders(whole, top, self.reconstructs, options, key)
        elif self.local_tops:
            network = local.with_local_heads(whole, self.local_tops, losses, options, key)
        elif self.is_last:
            network = whole.subgraph(self.objective.reads)
        else:
            network = heads.with_heads(whole, top, self.objective.reads, options, key)
        for layer in () if self.starts_at_zero else set(network.layers) - set(whole.layers):
            layer.start_away_from_zero()
        frozen = {whole.layers[0], *(x for x in whole.layers if x.name in self.frozen)}
        ordered = tuple(sorted(network.layers, key=lambda layer: layer not in frozen))
        lower, upper = replace(network, layers=ordered).split(len(frozen.intersection(ordered)))
        outer = [x for x in upper.layers if isinstance(x, Tied) and x.partner in frozen]
        held = frozenset(param for layer in outer for param in layer.used_params)
        upper = replace(upper, held=held)
        patterns = self.options.learning.trainable
        return lower, upper if patterns is None else _training_only(upper, whole, patterns)


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _training_only(network: Network, whole: Network, patterns: Sequence[str]) -> Network:
    """Return a stage's network, which holds the model's layers that match none of the patterns."""
    idle = (x for x in whole.layers if not any(_matches(x.name, each) for each in patterns))
    held = network.held | {param for x in idle for param in x.own_params} & set(network.used_params)
    layers = list(network.layers)
    for index, layer in enumerate(layers):
        if isinstance(layer, ModuleLayer) and layer.used_params and held >= set(layer.used_params):
            frozen = layers[index] = copy.copy(layer)
            frozen.is_frozen, frozen.obstacle_to_splitting = True, None
    return replace(network, layers=tuple(layers), held=held)


def _check_layers_and_labels(model: ModelState, stage: Stage) -> None:
    """Raise if the stage's options name a layer, or need a loss, that the model lacks."""
    options, names = stage.options, [layer.name for layer in model.network.layers if layer.params]
    by_option = {
        "trainable": options.learning.trainable or (),
        "learning_rate": dict(options.optimizer.rates_by_layer),
    }
    for option, pattern in ((option, x) for option, some in by_option.items() for x in some):
        if not any(_matches(name, pattern) for name in names):
            raise ConfigurationError(f"{option}: {unknown('layer with weights', pattern, names)}")
    if options.learning.trainable and not stage.networks(model)[1].params:
        raise ConfigurationError(f"trainable leaves {stage} nothing to learn.")
    if stage.select_by == "acc" and not model.is_classifier:
        raise ConfigurationError("select_by='acc' is for a Classifier. Name one of your metrics.")
    is_smoothed = options.learning.label_smoothing and not stage.reconstructs
    if is_smoothed and not any(loss.is_one_of("xe") for loss in model.losses):
        raise ConfigurationError("label_smoothing is for the loss 'xe', which this model lacks.")


def make_stages(model: ModelState, options: RunOptions) -> list[Stage]:
    """Return the stages of a training call, or raise if the options do not suit the model."""
    added = _added_layers(model, options.algo)
    if len(options.first_stages) > len(added):
        raise ConfigurationError(
            f"stage_options has {len(options.first_stages)} entries, but algo={options.algo!r} "
            f"trains this net in {len(added)} stage(s). Remove the extra ones."
        )
    return [_stage(model, options, added, index) for index in range(len(added))]


def _local_tops(model: ModelState, options: StageOptions) -> tuple[str, ...]:
    """Return the layers that get local heads. The last hidden one learns from the real output."""
    shape = model.network.by_output[model.losses[0].output].output_shape
    if options.staging.similarity and all(size == 1 for size in shape):
        raise ConfigurationError(
            "similarity correlates rows of targets, which need two outputs or more."
        )
    return tuple(layer.name for layer in hidden_layers(model.losses, model.network)[:-1])


def _added_layers(model: ModelState, algo: str) -> list[Layer]:
    """Return the layer that each stage adds."""
    whole = model.network
    trained = needed_for(model.losses, whole)
    if not trained.params:
        raise ConfigurationError("no layer that the loss depends on has anything to learn.")
    if algo == "sample" and not any(isinstance(layer, Dense) for layer in trained.layers):
        raise ConfigurationError("algo='sample' sets dense layers, and this net has none.")
    hidden = hidden_layers(model.losses, model.network)
    if algo not in UNSUPERVISED:
        return hidden if algo == "layerwise" and hidden else [whole.layers[-1]]
    if not hidden:
        raise ConfigurationError(f"algo={algo!r} trains hidden layers, and this net has none.")
    if whole.vocabulary:
        raise ConfigurationError(
            f"algo={algo!r} reconstructs the input, which here holds ids. Use algo='layerwise'."
        )
    for layer in hidden if algo == "rbm" else ():
        reconstruction.require_machine(layer)
    return hidden


def _stage(model: ModelState, run: RunOptions, added: list[Layer], index: int) -> Stage:
    whole, layer, options = model.network, added[index], run.for_stage(index)
    is_endless = options.stopping.epochs is None and (not run.chooser or "epochs" in run.given)
    if options.optimizer.schedule == "cosine" and is_endless:
        raise ConfigurationError("schedule='cosine' needs epochs, to know where it ends.")
    frozen: frozenset[str] = frozenset()
    is_machine = run.algo == "rbm"
    if (options.staging.freeze and index) or (
        is_machine and layer.inputs != (whole.layers[0].out,)
    ):
        below = whole.subgraph([*layer.inputs, *(earlier.out for earlier in added[:index])])
        frozen = frozenset(each.name for each in below.layers)
    source = layer.inputs[0] if frozen else whole.layers[0].out
    reconstructs = source if run.algo in UNSUPERVISED else None
    staging = options.staging
    if run.chooser and model.scales_inputs and "visible" not in run.given:  # It will be chosen so.
        staging = replace(staging, visible="gaussian")
    visible, advice = reconstruction.visible_units(model, run.algo, staging, source)
    perturbations = Perturbations() if is_machine else options.perturbations
    stage = Stage(
        number=index + 1,
        count=len(added),
        layer=layer.name,
        frozen=frozen,
        reconstructs=reconstructs,
        options=options,
        noise=Noise.resolve(perturbations, whole, layer, frozen),
        objective=_objective(model, options, run.algo),
        visible=visible,
        needs_shares=advice,
        local_tops=_local_tops(model, options) if run.algo == "local" else (),
        layer_names=tuple(x.name for x in whole.layers) if options.optimizer.rates_by_layer else (),
    )
    _check_layers_and_labels(model, stage)
    return stage if is_machine else _with_penalties(stage, model)


def _objective(model: ModelState, options: StageOptions, algo: str) -> Objective:
    monitors = dict.fromkeys(
        (name, level)
        for pattern, level in options.monitoring.monitors
        for name in matching(model.network, pattern, "monitors")
    )
    if algo in UNSUPERVISED:
        name = "mse" if algo == "rbm" else options.staging.reconstruction_loss
        logits = f"{heads.DECODED}:pre" if name == "bce" else None
        return Objective(
            losses=(Loss(name=name, output=f"{heads.DECODED}:out", logits=logits),),
            monitors=tuple(monitors),
            gibbs_steps=options.staging.gibbs_steps * (algo == "rbm"),
        )
    losses = model.losses
    if smoothing := options.learning.label_smoothing:
        losses = tuple(replace(x, smoothing=smoothing) if x.is_one_of("xe") else x for x in losses)
    return Objective(
        losses=losses,
        has_accuracy=model.is_classifier,
        monitors=tuple(monitors),
        may_differentiate=bool(model.network.module_layers) and any(x.is_custom for x in losses),
    )


def _with_penalties(stage: Stage, model: ModelState) -> Stage:
    """Add the penalties on outputs, for those of the model's hidden layers that the stage runs."""
    penalties = stage.options.penalties
    in_time = {
        "recurrent_state": penalties.recurrent_state,
        "recurrent_norm": penalties.recurrent_norm,
    }
    if not any(
        [penalties.hidden_l1, penalties.hidden_l2, penalties.contractive, *in_time.values()]
    ):
        return stage
    network = stage.networks(model)[1]
    if penalties.contractive and network.vocabulary:
        raise ConfigurationError(
            "contractive penalizes derivatives by the input, which here holds ids. Leave it out."
        )
    own = {layer.out for layer in model.network.hidden}
    hidden, temporal = [layer.out for layer in network.hidden if layer.out in own], []
    for kind, (pattern, strength) in ((kind, x) for kind, x in in_time.items() if x):
        names = [x for x in hidden if len(network.by_output[x].output_shape) == 2] or hidden
        names = matching(model.network, pattern, kind) if pattern else names
        names = [name for name in names if name in network.by_output]
        temporal += [(kind, name, strength / len(names)) for name in names]
    objective = replace(
        stage.objective,
        hidden=tuple(hidden),
        temporal=tuple(temporal),
        hidden_l2=penalties.hidden_l2,
        hidden_l1=penalties.hidden_l1,
        contractive=penalties.contractive,
    )
    return replace(stage, objective=objective)
