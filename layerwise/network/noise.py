"""Dropout and Gaussian noise that do not depend on how a batch is split."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backend import replay, transfers
from ..core import seeds
from ..core.errors import ConfigurationError, unknown
from ..options.groups import Perturbations
from .context import Hook, identity_hook
from .graph import Network
from .layers.base import Layer
from .specs import output_name

_FromBits = Callable[[NDArray[np.uint32]], NDArray[Any]]


@dataclass(frozen=True)
class Noise:
    """The noise level and dropout rate of each output that has one."""

    stds: Mapping[str, float]
    dropouts: Mapping[str, float]

    @classmethod
    def resolve(
        cls, options: Perturbations, network: Network, added: Layer, frozen: Collection[str]
    ) -> "Noise":
        """Return the noise that the options give to each output of the network.

        If there are ``frozen`` layers, input noise applies to the input of the ``added`` layer.
        """
        inputs = added.inputs if frozen else (network.layers[0].out,)
        hidden = [layer.out for layer in network.hidden if layer.name not in frozen]
        roles = inputs, hidden, (network.layers[-1].out,)
        noise_by_role = options.input_noise, options.hidden_noise, options.output_noise
        dropout_by_role = options.input_dropout, options.hidden_dropout, options.output_dropout
        stds = _levels(network, zip(roles, noise_by_role, strict=True), options.noise)
        dropouts = _levels(network, zip(roles, dropout_by_role, strict=True), options.dropout)
        noise = cls(stds, dropouts)
        if network.vocabulary and noise.touches(network.layers[0].out):
            raise ConfigurationError(
                "the input holds ids, which noise and dropout would turn into other ids. Apply "
                "them to the embedding's output, as in dropout={'hid1': 0.1}."
            )
        return noise

    def touches(self, name: str) -> bool:
        return name in self.stds or name in self.dropouts

    def hook(self, key: seeds.Key, first_row: int) -> Hook:
        """Return a hook that applies the noise to one micro-batch."""
        return partial(self.apply, key, first_row) if self.stds or self.dropouts else identity_hook

    def apply(self, key: seeds.Key, first_row: int, name: str, value: Tensor) -> Tensor:
        """Return a perturbed copy of ``value``, whose rows start at ``first_row`` of the batch."""
        if std := self.stds.get(name):
            odd = _draw(key, ("noise", name), first_row, value, partial(_odd, value.itemsize))
            normal = odd.mul_(2.0**-24).erfinv_().mul_(math.sqrt(2)).to(value.dtype)
            del odd  # In half precision, it is a wider copy.
            value = normal.mul_(std).add_(value)
        if rate := self.dropouts.get(name):
            mask = _draw(key, ("dropout", name), first_row, value, lambda x: x < int(rate * 2**32))
            value = value.masked_fill_(mask, 0) if std else value.masked_fill(mask, 0)
            value.div_(1 - rate)
        return value


def _levels(
    network: Network, by_role: Iterable[tuple[Sequence[str], float]], by_glob: Mapping[str, float]
) -> dict[str, float]:
    """Return each output's level, if it is not 0. Globs override roles."""
    levels = {name: level for names, level in by_role for name in names}
    for pattern, level in by_glob.items():
        levels |= dict.fromkeys(matching(network, pattern, "dropout and noise"), level)
    return {name: level for name, level in levels.items() if level}


def matching(network: Network, pattern: str, option: str) -> list[str]:
    """Return the outputs that a glob names, or raise. Without a colon, it means ``:out``."""
    full = output_name(pattern)
    names = [name for name in network.by_output if name == full or fnmatchcase(name, full)]
    if not names:
        raise ConfigurationError(f"{option}: {unknown('output', pattern, network.by_output)}")
    return names


def signs(key: seeds.Key, site: seeds.Key, first_row: int, like: Tensor) -> Tensor:
    """Return 1 or -1 for each element of ``like``, with equal probability."""
    drawn = _draw(key, site, first_row, like, lambda bits: (bits >> 31).astype(np.int8) * 2 - 1)
    return drawn.to(like.dtype)


def bernoulli(key: seeds.Key, site: seeds.Key, first_row: int, probabilities: Tensor) -> Tensor:
    """Return 1 with each of these probabilities, and otherwise 0."""
    uniform = _draw(key, site, first_row, probabilities, lambda bits: (bits >> 8).astype("f4"))
    return (uniform.mul_(2.0**-24) < probabilities).to(probabilities.dtype)


def _draw(
    key: seeds.Key, site: seeds.Key, first_row: int, like: Tensor, from_bits: _FromBits
) -> Tensor:
    """Return a tensor shaped as ``like``, made from 32 random bits for each element.

    Jumping ahead in the batch's stream gives a row the same bits in any micro-batch.
    """
    shape, width = like.shape, math.prod(like.shape[1:])
    words = (width + 1) // 2

    def on_host(key: seeds.Key) -> Tensor:
        drawn = seeds.stream(*key, *site).advance(first_row * words).random_raw((shape[0], words))
        return torch.from_numpy(from_bits(drawn.view(np.uint32)[:, :width].reshape(shape)))

    return transfers.upload(replay.call(on_host, {"key": key}), like.device)


def _odd(itemsize: int, bits: NDArray[np.uint32]) -> NDArray[Any]:
    """Return odd numbers that, times 2^-24, are exact in float32 and strictly between -1 and 1."""
    return np.asarray((bits.view(np.int32) >> 7) | 1, f"f{max(4, itemsize)}")
