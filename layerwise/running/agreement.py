"""What the processes of a team settle before they train: one run, and plans that fit together."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from torch.utils.data import DistributedSampler

from ..datasets.statistics import hashed_sample
from ..datasets.streams import Data, Stream
from ..errors import ConfigurationError, DataError, warn
from ..planning.layout import Choices
from ..planning.plan import Plan, make_plan
from ..planning.search import Search
from ..team import Team
from ..training.job import Job
from . import settings

_MOST_SHOWN_CHARACTERS = 200


def refuse_presplit(team: Team, *given: Any) -> None:
    samplers = (getattr(data, "sampler", None) for data in given)
    if not team.is_alone and any(isinstance(each, DistributedSampler) for each in samplers):
        raise DataError(
            "the loader has a DistributedSampler, but each process takes its share of every batch "
            "by itself, so rows would be left out. Give the loader's dataset instead."
        )


def require_same_run(job: Job) -> None:
    """Memory options, devices and callables are each process's own."""
    if job.team.is_alone:
        return
    leaders, *others = job.team.gather("the comparison of settings", _described(job))
    for rank, theirs in enumerate(others, start=1):
        names = [name for name in leaders | theirs if leaders.get(name) != theirs.get(name)]
        if "layers" in names or "algo" in names:  # Then much else differs too.
            names = [name for name in names if name in ("layers", "algo")]
        found = {name.partition("@")[0]: _difference(name, leaders, theirs, rank) for name in names}
        if found:
            kind = DataError if any(" data" in name for name in found) else ConfigurationError
            raise kind(
                f"the processes disagree: {'; '.join(found.values())}. Give each the same model, "
                "options and whole data; to train a model in each, pass distributed=False."
            )
    _warn_of_unlike_batches(job.team, "training", job.train)
    if job.valid is not job.train:
        _warn_of_unlike_batches(job.team, "validation", job.valid)


def _described(job: Job) -> dict[str, Any]:
    described = settings.describe(job)
    described |= {"layers": job.model.outline(), "ratios": job.ratios}
    for stage, own in zip(job.stages, described.pop("stages"), strict=True):
        own |= asdict(stage.options.stopping) | asdict(stage.options.monitoring)
        described |= {f"{name}@{stage.number}": value for name, value in own.items()}
    for role, data in ("training", job.train), ("validation", job.valid):
        described[f"length of the {role} data"] = getattr(data, "length", None)
        described[f"number of rows in the {role} data"] = described[f"{role} data"].pop("rows")
    return described


def _difference(name: str, leaders: dict[str, Any], theirs: dict[str, Any], rank: int) -> str:
    if name in ("training data", "validation data"):
        return f"the {name} holds other values in process {rank} than in process 0"
    first, second = (_shown(name, each.get(name)) for each in (leaders, theirs))
    return f"{name.partition('@')[0]} is {first} in process 0 and {second} in process {rank}"


def _shown(name: str, value: Any) -> str:
    text = ("'auto'" if name == "ratios" else "unset") if value is None else repr(value)
    if len(text) <= _MOST_SHOWN_CHARACTERS:
        return text
    digest = hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]
    return f"{text[:_MOST_SHOWN_CHARACTERS]}... ({digest})"


def _warn_of_unlike_batches(team: Team, role: str, data: Data) -> None:
    is_stream = isinstance(data, Stream)
    if is_stream and len(set(team.gather("a first batch", hashed_sample(data.first)))) > 1:
        warn(
            f"the {role} data gives each process other batches. Each takes its share of its own, "
            "so rows are drawn at random, not once an epoch. Give a Dataset, or seed the source "
            "alike in all."
        )


def common_plan(team: Team, searches: Sequence[Search], own: Plan) -> Plan:
    """Gradients must have one form to be shared, and updates one kernel and tile to round alike.

    Each process plans the rest again around the most frugal choices that any has made.
    """
    if team.is_alone:
        return own
    proposals = team.gather("the plan", [asdict(stage.layout.choices) for stage in own.stages])
    pinned, kept = [], []
    for search, stage, *proposed in zip(searches, own.stages, *proposals, strict=True):
        dense = {name for each in proposed for name in each["dense_gradients"]}
        common: Choices = replace(
            stage.layout.choices,
            dense_gradients=[param.name for param in search.work.matrices if param.name in dense],
            tile_elements=min(each["tile_elements"] for each in proposed),
            compiled=all(each["compiled"] for each in proposed),
        )
        pinned.append(search.pinned_to(common))
        kept.append(stage if common == stage.layout.choices else None)
    return make_plan(pinned, kept)
