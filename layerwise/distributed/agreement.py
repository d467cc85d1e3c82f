"""Checks that all processes were given the same model, options and data."""

import hashlib
import json
from typing import Any

from torch.utils.data import DistributedSampler

from ..core.errors import ConfigurationError, DataError, warn
from .group import ProcessGroup

_MAX_SHOWN_CHARACTERS = 200


def refuse_presplit(group: ProcessGroup, *given: Any) -> None:
    """Raise if a loader already splits the data between the processes."""
    samplers = (getattr(data, "sampler", None) for data in given)
    if not group.is_single_process and any(isinstance(x, DistributedSampler) for x in samplers):
        raise DataError(
            "the loader has a DistributedSampler, but each process takes its share of every batch "
            "by itself, so rows would be left out. Give the loader's dataset instead."
        )


def require_same_settings(group: ProcessGroup, own: dict[str, Any]) -> None:
    """Raise in all processes if any has other settings.

    The name of a stage's setting ends in ``@`` and the stage's number.
    """
    main, *others = group.all_gather("the comparison of settings", own)
    for rank, theirs in enumerate(others, start=1):
        names = [name for name in main | theirs if main.get(name) != theirs.get(name)]
        if "layers" in names or "algo" in names:  # Other differences would follow from these.
            names = [name for name in names if name in ("layers", "algo")]
        found = {name.partition("@")[0]: _difference(name, main, theirs, rank) for name in names}
        if found:
            kind = DataError if any(" data" in name for name in found) else ConfigurationError
            raise kind(
                f"the processes disagree: {'; '.join(found.values())}. Give each the same model, "
                "options and whole data; to train a model in each, pass distributed=False."
            )


def _difference(name: str, main: dict[str, Any], theirs: dict[str, Any], rank: int) -> str:
    if name in ("training data", "validation data"):
        return f"the {name} holds other values in process {rank} than in process 0"
    first, second = (_shown(name, each.get(name)) for each in (main, theirs))
    return f"{name.partition('@')[0]} is {first} in process 0 and {second} in process {rank}"


def _shown(name: str, value: Any) -> str:
    text = ("'auto'" if name == "ratios" else "unset") if value is None else repr(value)
    if len(text) <= _MAX_SHOWN_CHARACTERS:
        return text
    digest = hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]
    return f"{text[:_MAX_SHOWN_CHARACTERS]}... ({digest})"


def warn_of_unlike_batches(group: ProcessGroup, role: str, first_batch_hash: str) -> None:
    """Warn if a stream's first batch differs between the processes."""
    if len(set(group.all_gather("a first batch", first_batch_hash))) > 1:
        warn(
            f"the {role} data gives each process other batches. Each takes its share of its own, "
            "so rows are drawn at random, not once an epoch. Give a Dataset, or seed the source "
            "alike in all."
        )
