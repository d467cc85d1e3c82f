"""Asks a call's algorithm for its stages, and checks that the options suit the model."""

from dataclasses import replace

from .. import algorithms
from ..algorithms.stage import Stage, matches
from ..core.errors import ConfigurationError, unknown
from ..network.losses import needed_for
from ..network.noise import matching
from ..network.state import ModelState
from ..options.groups import RunOptions


def make_stages(model: ModelState, options: RunOptions) -> list[Stage]:
    """Return the stages of a training call, or raise if the options do not suit the model."""
    if not needed_for(model.losses, model.network).params:
        raise ConfigurationError("no layer that the loss depends on has anything to learn.")
    algorithm = algorithms.named(options.algo)
    layers = algorithm.layers(model)
    if len(options.first_stages) > len(layers):
        raise ConfigurationError(
            f"stage_options has {len(options.first_stages)} entries, but algo={options.algo!r} "
            f"trains this net in {len(layers)} stage(s). Remove the extra ones."
        )
    stages = []
    for index in range(len(layers)):
        _check_schedule(options, index)
        stage = algorithm.stage(model, options, layers, index)
        _check_layers_and_labels(model, stage)
        stages.append(_with_penalties(_with_monitors(stage, model), model))
    return stages


def _check_schedule(run: RunOptions, index: int) -> None:
    options = run.for_stage(index)
    is_endless = options.stopping.epochs is None and (not run.chooser or "epochs" in run.given)
    if options.optimizer.schedule == "cosine" and is_endless:
        raise ConfigurationError("schedule='cosine' needs epochs, to know where it ends.")


def _check_layers_and_labels(model: ModelState, stage: Stage) -> None:
    """Raise if the stage's options name a layer, or need a loss, that the model lacks."""
    options, names = stage.options, dict.fromkeys(x.name for x in model.network.layers if x.params)
    by_option = {
        "trainable": options.learning.trainable or (),
        "learning_rate": dict(options.optimizer.rates_by_layer),
    }
    for option, pattern in ((option, x) for option, some in by_option.items() for x in some):
        if pattern not in names and not any(matches(name, pattern) for name in names):
            raise ConfigurationError(f"{option}: {unknown('layer with weights', pattern, names)}")
    if options.learning.trainable and not stage.networks(model)[1].params:
        raise ConfigurationError(f"trainable leaves {stage} nothing to learn.")
    if stage.select_by == "acc" and not model.is_classifier:
        raise ConfigurationError("select_by='acc' is for a Classifier. Name one of your metrics.")
    is_smoothed = options.learning.label_smoothing and not stage.reconstructs
    if is_smoothed and not any(loss.is_one_of("xe") for loss in model.losses):
        raise ConfigurationError("label_smoothing is for the loss 'xe', which this model lacks.")


def _with_monitors(stage: Stage, model: ModelState) -> Stage:
    monitors = dict.fromkeys(
        (name, level)
        for pattern, level in stage.options.monitoring.monitors
        for name in matching(model.network, pattern, "monitors")
    )
    return replace(stage, objective=replace(stage.objective, monitors=tuple(monitors)))


def _with_penalties(stage: Stage, model: ModelState) -> Stage:
    """Add the penalties on outputs, for those of the model's hidden layers that the stage runs."""
    penalties = stage.algorithm.without_unused(stage.options.penalties)
    in_time = {
        "recurrent_state": penalties.recurrent_state,
        "recurrent_norm": penalties.recurrent_norm,
    }
    strengths = penalties.hidden_l1, penalties.hidden_l2, penalties.contractive, *in_time.values()
    if not any(strengths):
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
