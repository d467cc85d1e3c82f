"""Activation functions, each with the gain that keeps the variance of a signal through it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Activation:
    apply: Callable[[Tensor], Tensor]
    variance_gain: float = 1.0


ACTIVATIONS = {
    "linear": Activation(lambda x: x),
    "relu": Activation(torch.relu, variance_gain=2.0),
    "tanh": Activation(torch.tanh),
    "logistic": Activation(torch.sigmoid),
    "softmax": Activation(lambda x: torch.softmax(x, dim=-1)),
}

ALIASES = {"sigmoid": "logistic"}
