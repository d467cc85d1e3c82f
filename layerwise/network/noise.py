"""Dropout and Gaussian noise that do not depend on how a batch is split."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import seeds
from ..errors import ConfigurationError, unknown
from ..options.groups import Perturbations
from .graph import Network


@dataclass(frozen=True)
class Noise:
    """The noise level and dropout rate of each output that has one."""

    stds: Mapping[str, float]
    dropouts: Mapping[str, float]

    @classmethod
    def resolve(cls, options: Perturbations, network: Network, frozen: int = 0) -> "Noise":
        """The output of ``frozen`` hidden layers counts as the input."""
        noise_by_role = options.input_noise, options.hidden_noise, options.output_noise
        dropout_by_role = options.input_dropout, options.hidden_dropout, options.output_dropout
        return cls(
            _levels(network, frozen, noise_by_role, options.noise),
            _levels(network, frozen, dropout_by_role, options.dropout),
        )

    def apply(self, key: seeds.Key, first_row: int, name: str, value: Tensor) -> Tensor:
        """Perturb rows of the batch that ``key`` names, from ``first_row`` on, into one copy."""
        if std := self.stds.get(name):
            normal = _normal(_bits((*key, "noise", name), first_row, value), value)
            value = normal.mul_(std).add_(value)
        if rate := self.dropouts.get(name):
            dropped = _bits((*key, "dropout", name), first_row, value) < int(rate * 2**32)
            mask = torch.from_numpy(dropped).to(value.device)
            value = value.masked_fill_(mask, 0) if std else value.masked_fill(mask, 0)
            value.div_(1 - rate)
        return value


def _levels(
    network: Network,
    frozen: int,
    by_role: tuple[float, float, float],
    by_pattern: Mapping[str, float],
) -> dict[str, float]:
    first, hidden, last = by_role
    roles = [*[0.0] * frozen, first, *[hidden] * (len(network.layers) - 2 - frozen), last]
    levels = {
        f"{layer.name}:out": level for layer, level in zip(network.layers, roles, strict=True)
    }
    names = [name for layer in network.layers for name in layer.output_names]
    for pattern, level in by_pattern.items():
        matches = [name for name in names if _matches(name, pattern)]
        if not matches:
            raise ConfigurationError(f"dropout and noise: {unknown('output', pattern, names)}")
        levels.update(dict.fromkeys(matches, level))
    return {name: level for name, level in levels.items() if level}


def _matches(name: str, pattern: str) -> bool:
    """A pattern without a colon names layers, and stands for their ``:out``."""
    pattern = pattern if ":" in pattern else f"{pattern}:out"
    return name == pattern or fnmatchcase(name, pattern)


def _bits(key: seeds.Key, first_row: int, like: Tensor) -> NDArray[np.uint32]:
    """32 bits per element. Jumping ahead in the batch's stream gives each row its own."""
    width = math.prod(like.shape[1:])
    words = (width + 1) // 2
    drawn = seeds.stream(*key).advance(first_row * words).random_raw((len(like), words))
    return drawn.view(np.uint32)[:, :width].reshape(like.shape)


def _normal(bits: NDArray[np.uint32], like: Tensor) -> Tensor:
    # Odd multiples of 2^-24 are exact in float32, and lie strictly between -1 and 1.
    odd = torch.from_numpy((bits.view(np.int32) >> 7) | 1)
    uniform = odd.to(torch.promote_types(like.dtype, torch.float32)).to(like.device).mul_(2.0**-24)
    return uniform.erfinv_().mul_(math.sqrt(2)).to(like.dtype)
