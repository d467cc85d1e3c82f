"""Checks that an unsupervised stage suits its layer, and what that layer reads."""

from ..core.errors import ConfigurationError
from ..network.graph import Network
from ..network.layers.base import Layer
from ..network.layers.dense import Dense
from ..network.state import ModelState
from ..options.groups import Staging

_GIVE_SHARES = "logistic", "softmax", "rect:minmax"
_KEEP_SHARES = "flat", "reshape", "pool", "concat", "product"


def require_machine(layer: Layer) -> None:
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


def _unbounded(network: Network, name: str) -> set[str]:
    """Return the outputs on which it depends whether this one lies between 0 and 1."""
    found, left, seen = set(), [name], set()
    while left:
        seen.add(name := left.pop())
        layer = network.by_output[name]
        activation = layer.spec.activation if name == layer.out else "linear"
        if activation == "linear" and layer.spec.form in _KEEP_SHARES:
            left += set(layer.inputs) - seen
        elif not activation.endswith(_GIVE_SHARES):
            found.add(name)
    return found


def visible_units(
    model: ModelState, algo: str, options: Staging, source: str
) -> tuple[str | None, str]:
    """Return the activation of a machine's visible units, if the stage is one. If the model's
    inputs must then lie between 0 and 1, also return the advice for those that do not."""
    if algo == "rbm":
        given, remedy = "visible='binary'", "visible='gaussian' and standardize=True"
    elif algo == "pretrain" and options.reconstruction_loss == "bce":
        given, remedy = "reconstruction_loss='bce'", "reconstruction_loss='mse'"
    else:
        return None, ""
    unbounded, visible = _unbounded(model.network, source), "logistic" if algo == "rbm" else None
    if not unbounded:
        return visible, ""
    if visible and options.visible == "gaussian":
        return "linear", ""
    if others := unbounded - {model.network.layers[0].out}:
        raise ConfigurationError(
            f"{given} needs values from 0 to 1, but a stage reconstructs {min(others)}. Make that "
            f"logistic, or give the stage {remedy}."
        )
    if model.scales_inputs:
        raise ConfigurationError(
            f"{given} needs inputs from 0 to 1, but this model standardizes them. Give {remedy}."
        )
    return visible, f"{given} needs inputs from 0 to 1. Scale them, or give {remedy}."
