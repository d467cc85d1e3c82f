"""Loss functions. Each gives unreduced values, which a pass sums over its micro-batch."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor
from torch.nn import functional

from ..core.errors import ConfigurationError, unknown
from ..options import checks
from ..preprocess.scaling import Units
from ..storage.store import cast
from .context import Values
from .graph import Network
from .layers.base import Layer
from .layers.dense import Tied
from .shapes import describe
from .specs import output_name
from .torch_losses import TorchLossInputs

LossFunction = Callable[[Tensor, Tensor], Tensor]

_MIN_OUTPUT, _MIN_PROBABILITY = 1e-8, 1e-7
_ON_LOGITS = "xe", "kl", "hinge"
_MSE_LOSS, _UNREDUCED = torch.ops.aten.mse_loss.default, 0


class _Output(NamedTuple):
    """The tensors that a loss reads.

    ``logits`` is set if ``value`` is their softmax, or under "bce" their logistic.
    """

    value: Tensor
    logits: Tensor | None = None
    variance: Tensor | None = None
    smoothing: float = 0.0
    kernel: float = 1.0

    def log(self) -> Tensor:
        if self.logits is not None:
            return torch.log_softmax(self.logits, dim=-1)
        return self.value.clamp(min=_MIN_OUTPUT).log()


def as_real(targets: Tensor, output: Tensor) -> Tensor:
    """Return real targets as they are, and labels as one-hot rows like those of ``output``."""
    if targets.is_floating_point():
        return targets
    return torch.zeros_like(output).scatter_(-1, targets[..., None], 1.0)


def _squared_error(output: _Output, targets: Tensor) -> Tensor:
    """Return ``(y - t)²`` by the operator, as ``functional.mse_loss`` has slow checks."""
    squares: Tensor = _MSE_LOSS(output.value, as_real(targets, output.value), _UNREDUCED)
    return squares


def _cross_entropy(output: _Output, targets: Tensor) -> Tensor:
    """Return ``-log p[label]``, or ``-Σ t·log p`` where the targets are distributions."""
    logs = output.log()
    if targets.is_floating_point():
        losses = -(targets * logs).sum(dim=-1)
    else:
        losses = -logs.gather(-1, targets[..., None]).squeeze(-1)
    return losses.lerp(-logs.mean(dim=-1), output.smoothing) if output.smoothing else losses


def _binary_cross_entropy(output: _Output, targets: Tensor) -> Tensor:
    """Return ``-t·log y - (1 - t)·log(1 - y)``."""
    logits = output.value.logit(_MIN_PROBABILITY) if output.logits is None else output.logits
    real = as_real(targets, logits)
    return functional.binary_cross_entropy_with_logits(logits, real, reduction="none")


def _divergence(output: _Output, targets: Tensor) -> Tensor:
    """Return ``t·log(t/y) - t + y``, which is smallest at ``y = t`` whatever the two sum to."""
    targets, value = as_real(targets, output.value), output.value
    if output.logits is None:  # Mirroring at the floor gives smaller outputs a gradient.
        value = (value - _MIN_OUTPUT).abs() + _MIN_OUTPUT
    return torch.xlogy(targets, targets) - targets * (output.log() + 1) + value


def _hinge(output: _Output, targets: Tensor) -> Tensor:
    """Return ``max(0, 1 + best other score - score[label])``; for t of ±1, ``max(0, 1 - t·y)``."""
    if targets.is_floating_point():
        return (1 - targets * output.value).relu()
    scores, labels = output.value if output.logits is None else output.logits, targets[..., None]
    best_other = scores.scatter(-1, labels, -math.inf).amax(dim=-1)
    return (1 + best_other - scores.gather(-1, labels).squeeze(-1)).relu()


def _gaussian(output: _Output, targets: Tensor) -> Tensor:
    """Return ``(log 2πv + (t - y)² / v) / 2``."""
    assert output.variance is not None
    squares = _squared_error(output, targets)
    return (output.variance.log() + squares / output.variance + math.log(2 * math.pi)) / 2


def _discrepancy(output: _Output, targets: Tensor) -> Tensor:
    """Return each row's part of the squared maximum mean discrepancy (Gretton et al. 2012)."""
    t, y = as_real(targets, output.value).flatten(1), output.value.flatten(1)
    centre = t.mean(dim=0)  # Without centring, a large offset would round the distances away.
    t, y = t - centre, y - centre

    def nearness(a: Tensor, b: Tensor) -> Tensor:
        squares = torch.addmm(a.square().sum(1, keepdim=True) + b.square().sum(1), a, b.T, alpha=-2)
        return (squares.clamp(min=0) / -output.kernel).exp().mean(dim=1)

    return nearness(t, t) - 2 * nearness(t, y) + nearness(y, y)


_BUILT_IN: dict[str, Callable[[_Output, Tensor], Tensor]] = {
    "mse": _squared_error,
    "mae": lambda output, targets: (output.value - as_real(targets, output.value)).abs(),
    "xe": _cross_entropy,
    "bce": _binary_cross_entropy,
    "kl": _divergence,
    "hinge": _hinge,
    "gll": _gaussian,
    "mmd": _discrepancy,
}
_OPTIONS = {"weight": checks.non_negative, "output_name": output_name}
_GAUSSIAN_OPTIONS = {
    "mean_name": output_name,
    "covar_name": output_name,
    "covar_eps": checks.positive,
}
_OWN_OPTIONS = {"gll": _GAUSSIAN_OPTIONS, "mmd": {"kernel": checks.positive}}
OPTION_NAMES = *_OPTIONS, *(name for options in _OWN_OPTIONS.values() for name in options)


class LossKeywords(TypedDict, total=False):
    """The options of a loss, for type checkers."""

    weight: float
    output_name: str
    mean_name: str
    covar_name: str
    covar_eps: float
    kernel: float


@dataclass(frozen=True, kw_only=True)
class Loss:
    """A built-in loss, or the caller's ``function``, of which files keep only the name.

    ``output``, ``logits`` and ``variance`` name the outputs that it reads.
    """

    name: str
    output: str
    weight: float = 1.0
    logits: str | None = None
    variance: str | None = None
    min_variance: float = 0.0
    smoothing: float = 0.0
    kernel: float = 1.0
    is_custom: bool = False
    function: LossFunction | None = None
    # The output's activation, which is undone for any of torch's losses that a callable calls.
    activation: str | None = None
    units: Units | None = field(default=None, compare=False)  # If the output is scaled.
    _found: dict[str, bool] = field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def parse(cls, form: Any, options: Mapping[str, Any], network: Network) -> "Loss":
        """Return the loss for a name or a callable, with its options checked for the network."""
        name = str(form).lower()
        if callable(form):
            name = str(getattr(form, "__name__", type(form).__name__))
        elif name not in _BUILT_IN:
            raise ConfigurationError(unknown("loss", form, _BUILT_IN))
        is_gaussian = name == "gll" and not callable(form)
        given = _checked(options, _OPTIONS | ({} if callable(form) else _OWN_OPTIONS.get(name, {})))
        usual = "mean:out" if is_gaussian and "mean:out" in network.by_output else None
        output = given.get("mean_name") or given.get("output_name") or usual or network.outputs[0]
        _require_output(network, output)
        loss = cls(name=name, output=output, weight=given.get("weight", 1.0))
        loss, layer = replace(loss, kernel=given.get("kernel", 1.0)), network.by_output[output]
        activations = layer.spec.activation.split("+") if output == layer.out else ["linear"]
        pre = layer.pre if layer.is_activated_last else None  # A gated cell has no logits.
        if callable(form):
            logits = pre if activations in (["softmax"], ["logistic"]) else None
            loss = replace(loss, logits=logits, activation=activations[-1])
            return replace(loss, is_custom=True, function=form)
        if is_gaussian:
            variance = _variance(network, output, given.get("covar_name"))
            return replace(loss, variance=variance, min_variance=given.get("covar_eps", 1e-3))
        if name == "bce":
            if activations not in (["logistic"], ["linear"]):
                raise ConfigurationError(
                    f"the loss 'bce' needs a logistic output, or a linear one that gives logits, "
                    f"but {output} is {layer.spec.activation}. Build the model with loss='bce'."
                )
            return replace(loss, logits=pre if activations == ["logistic"] else output)
        reads_logits = activations == ["softmax"] and loss.is_one_of(*_ON_LOGITS)
        return replace(loss, logits=pre) if reads_logits else loss

    @property
    def options(self) -> dict[str, Any]:
        """The options that ``parse`` needs, besides the form, to give this loss again."""
        options = {"weight": self.weight, "output_name": self.output}
        options |= {"kernel": self.kernel} if self.is_one_of("mmd") else {}
        gaussian = {"covar_name": self.variance, "covar_eps": self.min_variance}
        return options | gaussian if self.variance else options

    def for_network(self, network: Network) -> "Loss":
        """Return the same loss for another network that has the outputs which it reads."""
        parsed = Loss.parse(
            self.function or ("mse" if self.is_custom else self.name), self.options, network
        )
        return replace(parsed, name=self.name, is_custom=self.is_custom)

    @property
    def reads(self) -> list[str]:
        """The names of the outputs that it reads."""
        return [name for name in (self.output, self.logits, self.variance) if name]

    def labels(self, outputs: Any) -> Any:
        """Return the class of each row of a tensor or an array, or under "bce" a flag for each."""
        if not self.is_one_of("bce"):
            return outputs.argmax(-1)
        return outputs > (0 if self.logits == self.output else 0.5)

    def is_one_of(self, *names: str) -> bool:
        """Return whether it is one of these built-in losses."""
        return not self.is_custom and self.name in names

    def unreduced(self, values: Values, targets: Tensor, dtype: torch.dtype) -> Tensor:
        """Return one or more losses for each row, in ``dtype``."""
        value = cast(values[self.output], dtype)
        if self.units and self.units.in_callers_units:
            value = self.units.invert(value)
        logits = cast(values[self.logits], dtype) if self.logits else None
        if self.function is not None:
            gathers = partial(self._only_gathers, value, targets)
            mode = self.activation and TorchLossInputs(value, self.activation, logits, gathers)
            with mode or contextlib.nullcontext():
                losses = self.function(value, targets)
            return self._checked_result(losses, value, targets)
        variance = None
        if self.variance:  # A variance below the floor keeps its gradient, so it can rise again.
            raw = values[self.variance].to(dtype)
            variance = raw.detach().clamp(min=self.min_variance) + (raw - raw.detach())
        return _BUILT_IN[self.name](
            _Output(value, logits, variance, self.smoothing, self.kernel), targets
        )

    def _only_gathers(self, like: Tensor, targets: Tensor) -> bool:
        """Return whether the callable passes probabilities to ``nll_loss`` on purpose.

        A focal loss may do so to pick each label's probability. A callable that mistakes
        probabilities for logarithms gives itself away by losses below 0.
        """
        if "gathers" not in self._found:
            assert self.function is not None
            even = torch.full_like(like, 1 / like.shape[-1])
            with contextlib.suppress(RuntimeError):  # torch wants the classes on another axis.
                self._found["gathers"] = bool(self.function(even, targets).sum() > 0)
        return self._found.get("gathers", False)

    def couples_rows(self, outputs: Tensor, targets: Tensor) -> bool:
        """Return whether the losses of these rows change when the rows are taken in two halves."""
        pairs = zip((outputs, *outputs.chunk(2)), (targets, *targets.chunk(2)), strict=True)
        alone = replace(self, logits=None)
        whole, *parts = (alone.unreduced({self.output: y}, t, outputs.dtype) for y, t in pairs)
        if parts[0].shape[1:] != whole.shape[1:]:
            return True
        return not torch.allclose(whole, torch.cat(parts), rtol=1e-4, atol=1e-6, equal_nan=True)

    def slopes(self, outputs: Tensor, targets: Tensor) -> Tensor | None:
        """Return a callable loss's gradient at these outputs, or ``None`` if it rejects them.

        It is the gradient of the mean loss times the number of outputs, so a squared error gives
        ``2(y - t)``.
        """
        alone, leaf = replace(self, logits=None), outputs.detach().requires_grad_()
        try:
            with torch.enable_grad():
                total = alone.unreduced({self.output: leaf}, targets.clone(), leaf.dtype).mean()
                return torch.autograd.grad(total * leaf.numel(), leaf)[0]
        except Exception:  # The loss may reject made-up values and still work on real ones.
            return None

    def _checked_result(self, losses: object, value: Tensor, targets: Tensor) -> Tensor:
        if not isinstance(losses, Tensor) or losses.shape[:1] != targets.shape[:1]:
            got = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses)
            raise ConfigurationError(
                f"the loss {self.name!r} must give a tensor of unreduced losses, one or more for "
                f"each of the {len(targets)} rows, but gave {got}. Leave out the mean or sum, or "
                "pass reduction='none'."
            )
        if value.requires_grad and not losses.requires_grad:
            raise ConfigurationError(
                f"the loss {self.name!r} has no gradient. Compute it from the output with "
                "differentiable torch operations."
            )
        return losses


def needed_for(losses: Iterable[Loss], network: Network) -> Network:
    """Return a network of only the layers that these losses depend on."""
    return network.subgraph([name for loss in losses for name in loss.reads])


def hidden_layers(losses: Iterable[Loss], network: Network) -> list[Layer]:
    """Return the hidden layers that these losses depend on, and that have weights of their own."""
    return [layer for layer in needed_for(losses, network).hidden if not isinstance(layer, Tied)]


def _checked(options: Mapping[str, Any], known: Mapping[str, checks.Check]) -> dict[str, Any]:
    for key in options:
        if key not in known:
            raise ConfigurationError(unknown("option", key, known))
    given = {key: value for key, value in options.items() if value is not None}
    return {key: checks.checked(key, value, known[key]) for key, value in given.items()}


def _require_output(network: Network, name: str) -> None:
    names = [each for each in network.by_output if each != network.layers[0].out]
    if name not in names:
        raise ConfigurationError(f"the loss reads an {unknown('output', name, names)}")


def _variance(network: Network, mean: str, given: str | None) -> str:
    name = given or "covar:out"
    if not given and name not in network.by_output:
        raise ConfigurationError(
            "the loss 'gll' needs a layer that gives the variance. Name one 'covar', or say which "
            "with covar_name=."
        )
    _require_output(network, name)
    shapes = [network.by_output[each].output_shape for each in (mean, name)]
    if name == mean or shapes[0] != shapes[1]:
        raise ConfigurationError(
            f"the loss 'gll' needs two outputs of one shape, but the mean is {mean} "
            f"{describe(shapes[0])} and the variance is {name} {describe(shapes[1])}. Choose them "
            "with mean_name= and covar_name=."
        )
    return name
