"""Activation functions. ``a+b`` applies ``a``, then ``b``."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..core.errors import ConfigurationError, unknown

MAX_LINES = 1024
MAX_CHAINED = 16

_EPSILON = 1e-8
_MAXOUT = re.compile(r"maxout:([1-9][0-9]{0,8})")


@dataclass(frozen=True)
class Learned:
    """A parameter that an activation has for each unit, and its starting distribution."""

    name: str
    mean: float = 0.0
    std: float = 0.0
    per_unit: tuple[int, ...] = ()


@dataclass(frozen=True)
class Function:
    """One activation function. Starting weights with ``variance_gain`` keep a signal's variance."""

    apply: Callable[..., Tensor]
    variance_gain: float = 1.0
    learned: tuple[Learned, ...] = ()
    needs_full_precision: bool = False  # fp16 would round its epsilon to 0.


def _centred(x: Tensor) -> Tensor:
    return x - x.mean(dim=-1, keepdim=True)


def _divided(x: Tensor, by: Tensor) -> Tensor:
    return x / (by + _EPSILON)


def _by_deviation(x: Tensor) -> Tensor:
    # The norm's gradient at 0 is 0, where a square root's would be NaN.
    norm = torch.linalg.vector_norm(_centred(x), dim=-1, keepdim=True)
    return _divided(x, norm / x.shape[-1] ** 0.5)


def _maxout(x: Tensor, slope: Tensor, intercept: Tensor) -> Tensor:
    return torch.addcmul(intercept, x[..., None], slope).amax(dim=-1)


_normalization = functools.partial(Function, needs_full_precision=True)
_LEAK = Learned("leak", mean=0.25)

FUNCTIONS = {
    "linear": Function(lambda x: x),
    "relu": Function(torch.relu, variance_gain=2.0),
    "rect:min": Function(lambda x: x.clamp(max=1)),
    "rect:minmax": Function(lambda x: x.clamp(0, 1), variance_gain=2.0),
    "tanh": Function(torch.tanh),
    "logistic": Function(torch.sigmoid),
    "softplus": Function(lambda x: functional.softplus(x, threshold=40), variance_gain=2.0),
    "gelu": Function(functional.gelu, variance_gain=2.0),
    "silu": Function(functional.silu, variance_gain=2.0),
    "softmax": Function(lambda x: torch.softmax(x, dim=-1)),
    "norm:mean": _normalization(_centred),
    "norm:max": _normalization(lambda x: _divided(x, x.abs().amax(dim=-1, keepdim=True))),
    "norm:std": _normalization(_by_deviation),
    "norm:z": _normalization(lambda x: _by_deviation(_centred(x))),
    "prelu": Function(lambda x, leak: x * torch.where(x > 0, 1, leak), 2 / (1 + 0.25**2), (_LEAK,)),
    "lgrelu": Function(
        lambda x, gain, leak: x * torch.where(x > 0, gain, leak),
        2 / (1 + 0.25**2),
        (Learned("gain", mean=1.0), _LEAK),
    ),
}

ALIASES = {"sigmoid": "logistic", "rect:max": "relu"}
NAMES = *FUNCTIONS, *ALIASES, "maxout:2"


@dataclass(frozen=True)
class Activation:
    """A chain of activation functions, applied in order."""

    name: str
    functions: tuple[Function, ...]

    @property
    def learned(self) -> list[Learned]:
        return [learned for function in self.functions for learned in function.learned]

    def apply(self, x: Tensor, learned: Mapping[str, Tensor]) -> Tensor:
        """Return the activation of ``x``, given the ``learned`` parameters by name."""
        for function in self.functions:
            if function.needs_full_precision and x.itemsize < 4:
                x = function.apply(x.float()).to(x.dtype)
            elif function.learned:
                x = function.apply(x, *(learned[each.name] for each in function.learned))
            else:
                x = function.apply(x)
        return x


@functools.lru_cache(maxsize=256)
def parse_activation(text: str) -> Activation:
    """Return the activation that text such as ``"relu"`` or ``"relu+norm:z"`` names."""
    given = text.split("+", MAX_CHAINED - 1)
    names = [ALIASES.get(name := part.strip().lower(), name) for part in given]
    activation = Activation("+".join(names), tuple(map(_function, names)))
    if len({learned.name for learned in activation.learned}) < len(activation.learned):
        raise ConfigurationError(f"{text!r} would learn two parameters of one name; drop a part.")
    return activation


def _function(name: str) -> Function:
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    if not name.startswith("maxout"):
        raise ConfigurationError(unknown("activation", name, NAMES))
    match = _MAXOUT.fullmatch(name)
    if not match or int(match[1]) > MAX_LINES:
        raise ConfigurationError(
            f"maxout needs its number of lines, from 1 to {MAX_LINES}, as in 'maxout:3', not "
            f"{name!r}."
        )
    lines = (int(match[1]),)
    return Function(
        _maxout, learned=(Learned("slope", 0.0, 1.0, lines), Learned("intercept", per_unit=lines))
    )
