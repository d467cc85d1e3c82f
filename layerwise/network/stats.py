"""Scalars that stay on the device until one read brings all of them to the host."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.serialization import saved_as
from ..core.units import printable

_Term = tuple[Hashable, float]


class Stats:
    """Sums of scalar tensors, by key. The host applies their factors and adds, in float64."""

    def __init__(self) -> None:
        self._terms: list[_Term] = []
        self._scalars: list[Tensor] = []
        self._folded: dict[tuple[_Term, ...], Tensor] = {}
        self._packed: Tensor | None = None

    def __len__(self) -> int:
        return len(self._terms)

    def add(self, key: Hashable, scalar: Tensor, factor: float = 1.0) -> None:
        """Add ``factor * scalar`` to the sum under ``key``, without waiting for the device."""
        self._terms.append((key, factor))
        self._scalars.append(scalar.detach() if scalar.requires_grad else scalar)

    def fold(self) -> None:
        """Add the new scalars to earlier ones of the same keys, so that they do not pile up."""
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
        """Return the sums by key. This waits for the device, and lets go of the tensors."""
        self.pack()
        values, self._packed = [] if self._packed is None else self._packed.tolist(), None
        sums: defaultdict[Hashable, float] = defaultdict(float)
        for (key, factor), value in zip(self._terms, values, strict=True):
            sums[key] += value * factor
        return sums

    def copy(self) -> "Stats":
        """Return a copy of packed stats. It shares their tensor, which a replay fills again."""
        clone = Stats()
        clone._terms, clone._packed = self._terms, self._packed
        return clone


class Monitor(NamedTuple):
    """The key of a monitor's sum in ``Stats``."""

    name: str


@dataclass
class MetricSums:
    """The sums of the loss and other metrics over rows, each row counted by its weight.

    ``err`` is the loss without penalties, and ``callers_err`` is the same in the caller's units.
    Each monitor has its own total weight, because a resumed call may add one in the middle of an
    epoch.
    """

    weight: float = saved_as("weight", 0.0)
    err: float = saved_as("err", 0.0)
    penalty: float = saved_as("penalty", 0.0)
    correct: float = saved_as("correct", 0.0)
    monitors: dict[str, float] = saved_as("monitors", default_factory=dict)
    monitored_weights: dict[str, float] = saved_as("monitored_weights", default_factory=dict)
    callers_err: float = saved_as("callers_err", 0.0)

    def add(self, other: "MetricSums") -> None:
        self.callers_err += other.callers_err
        self.weight += other.weight
        self.err += other.err
        self.penalty += other.penalty
        self.correct += other.correct
        for name, total in other.monitors.items():
            self.monitor(name, total)
            self.monitored_weights[name] = self.monitored_weights.get(name, 0.0) + other.weight

    def with_sums(self, values: Mapping[Hashable, float]) -> "MetricSums":
        """Add the values that were read from ``Stats``, and return ``self``."""
        self.err += (err := values.get("err", 0.0))
        self.callers_err += values.get("callers_err", err)
        self.penalty += values.get("penalty", 0.0)
        self.correct += values.get("correct", 0.0)
        for key, total in values.items():
            if type(key) is Monitor:
                self.monitor(key.name, total)
        return self

    def monitor(self, name: str, total: float) -> None:
        """Add ``total`` to the sum of the monitor with this name."""
        self.monitors[name] = self.monitors.get(name, 0.0) + total

    def means(self, with_accuracy: bool) -> dict[str, float]:
        """Return each metric's weighted mean, by the name that users see."""
        weight = self.weight or math.nan
        means = {"loss": (self.err + self.penalty) / weight, "err": self.callers_err / weight}
        if with_accuracy:
            means["acc"] = self.correct / weight
        weights = self.monitored_weights
        return means | {x: total / weights.get(x, weight) for x, total in self.monitors.items()}


def epoch_line(row: Mapping[str, Any]) -> str:
    """Return a row of the history as one line of text."""
    valid = {name: value for name, value in (row["valid"] or {}).items() if name != "err"}
    scores = ", ".join(f"{printable(name)} {value:.4g}" for name, value in valid.items())
    line = f"epoch {row['epoch']}: loss {row['train']['loss']:.4g}"
    return f"{line}; valid {scores}" if valid else line
