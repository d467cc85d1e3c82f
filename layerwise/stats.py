"""Scalars that stay on the device until one read brings all of them to the host."""

from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import Tensor

_Term = tuple[Hashable, float]


class Stats:
    """Sums by key, each of tensors times factors. The host multiplies and adds, in float64."""

    def __init__(self) -> None:
        self._terms: list[_Term] = []
        self._scalars: list[Tensor] = []
        self._folded: dict[tuple[_Term, ...], Tensor] = {}
        self._packed: Tensor | None = None

    def __len__(self) -> int:
        return len(self._terms)

    def add(self, key: Hashable, scalar: Tensor, factor: float = 1.0) -> None:
        self._terms.append((key, factor))
        self._scalars.append(scalar.detach() if scalar.requires_grad else scalar)

    def fold(self) -> None:
        """Add the scalars since the last fold to their likes, so that they do not pile up."""
        if self._scalars:
            terms, new = tuple(self._terms), torch.stack(self._scalars)
            self._terms, self._scalars = [], []
            if terms in self._folded:
                self._folded[terms] += new
            else:
                self._folded[terms] = new if new.is_mps else new.double()

    def pack(self) -> None:
        """Gather the scalars into one tensor. Nothing may be added after that."""
        if self._folded:
            self.fold()
            self._terms = [term for terms in self._folded for term in terms]
            self._packed, self._folded = torch.cat(list(self._folded.values())), {}
        elif self._scalars:
            self._packed, self._scalars = torch.stack(self._scalars), []

    def read(self) -> defaultdict[Hashable, float]:
        """Waits for the device, and lets go of the tensors."""
        self.pack()
        values, self._packed = [] if self._packed is None else self._packed.tolist(), None
        sums: defaultdict[Hashable, float] = defaultdict(float)
        for (key, factor), value in zip(self._terms, values, strict=True):
            sums[key] += value * factor
        return sums

    def copy(self) -> "Stats":
        """Of packed ones. It shares their tensor, which a replay fills again."""
        twin = Stats()
        twin._terms, twin._packed = self._terms, self._packed
        return twin
