"""Dropout and Gaussian noise that do not depend on how a batch is split."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import seeds
from ..errors import ConfigurationError, unknown
from ..options.groups import Perturbations
from .context import Tap, untapped
from .graph import Network
from .layers.base import Layer
from .specs import output_name


@dataclass(frozen=True)
class Noise:
    """The noise level and dropout rate of each output that has one."""

    stds: Mapping[str, float]
    dropouts: Mapping[str, float]

    @classmethod
    def resolve(
        cls, options: Perturbations, network: Network, added: Layer, frozen: Collection[str]
    ) -> "Noise":
        """Above ``frozen`` layers, what the ``added`` one reads counts as the input."""
        inputs = added.inputs if frozen else (network.layers[0].out,)
        hidden = [layer.out for layer in network.hidden if layer.name not in frozen]
        roles = inputs, hidden, (network.layers[-1].out,)
        noise_by_role = options.input_noise, options.hidden_noise, options.output_noise
        dropout_by_role = options.input_dropout, options.hidden_dropout, options.output_dropout
        noise = cls(
            _levels(network, roles, noise_by_role, options.noise),
            _levels(network, roles, dropout_by_role, options.dropout),
        )
        if network.vocabulary and noise.touches(network.layers[0].out):
            raise ConfigurationError(
                "the input holds ids, which noise and dropout would turn into other ids. Apply "
                "them to the embedding's output, as in dropout={'hid1': 0.1}."
            )
        return noise

    def touches(self, name: str) -> bool:
        return name in self.stds or name in self.dropouts

    def tap(self, key: seeds.Key, first_row: int) -> Tap:
        return partial(self.apply, key, first_row) if self.stds or self.dropouts else untapped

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
    roles: Sequence[Sequence[str]],
    by_role: tuple[float, float, float],
    by_pattern: Mapping[str, float],
) -> dict[str, float]:
    levels = {name: level for names, level in zip(roles, by_role, strict=True) for name in names}
    for pattern, level in by_pattern.items():
        levels |= dict.fromkeys(matching(network, pattern, "dropout and noise"), level)
    return {name: level for name, level in levels.items() if level}


def matching(network: Network, pattern: str, option: str) -> list[str]:
    """The outputs that a glob names. Without a colon it names layers, and means their ``:out``."""
    full = output_name(pattern)
    names = [name for name in network.by_output if name == full or fnmatchcase(name, full)]
    if not names:
        raise ConfigurationError(f"{option}: {unknown('output', pattern, network.by_output)}")
    return names


def signs(key: seeds.Key, first_row: int, like: Tensor) -> Tensor:
    """1 or -1 for each element, with equal odds."""
    drawn = torch.from_numpy((_bits(key, first_row, like) >> 31).astype(np.int8) * 2 - 1)
    return drawn.to(like.device).to(like.dtype)


def _bits(key: seeds.Key, first_row: int, like: Tensor) -> NDArray[np.uint32]:
    """32 bits per element. Jumping ahead in the batch's stream gives each row its own."""
    width = math.prod(like.shape[1:])
    words = (width + 1) // 2
    drawn = seeds.stream(*key).advance(first_row * words).random_raw((len(like), words))
    return drawn.view(np.uint32)[:, :width].reshape(like.shape)


def _normal(bits: NDArray[np.uint32], like: Tensor) -> Tensor:
    # Odd multiples of 2^-24 are exact in float32, and lie strictly between -1 and 1.
    odd = ((bits.view(np.int32) >> 7) | 1).astype(f"f{max(4, like.itemsize)}")
    uniform = torch.from_numpy(odd).to(like.device).mul_(2.0**-24)
    return uniform.erfinv_().mul_(math.sqrt(2)).to(like.dtype)
