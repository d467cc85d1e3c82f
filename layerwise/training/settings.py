"""The settings that make a run this run, and which a resumed call must therefore repeat."""

import json
from typing import Any

from ..algorithms.stage import Stage
from ..checkpoint.saved_run import SavedRun
from ..core.errors import MismatchError
from ..data.fingerprints import difference, fingerprint, hashes_of
from ..data.streams import Stream
from ..distributed import agreement
from ..network.parameters import Role
from ..network.state import ModelState
from ..options.groups import OPTIONS
from ..planning.job import Job
from ..storage.store import dtype_name
from . import samples

_MAY_DIFFER = "epochs", "patience"
_CALLABLE = "a callable"


def describe(job: Job) -> dict[str, Any]:
    """Return the job's settings as plain values, under the names by which errors speak of them."""
    model, classes = job.model, job.model.preprocessor.classes
    frozen = [param.name for param in model.network.used_params if param.role is Role.FIXED]
    settings = {
        "algo": job.algo,
        "loss": _losses(model),
        "weighted": model.weighted,
        "rng": model.seed,
        "dtype": dtype_name(model.dtype),
        "standardize": model.standardize,
        "prepare": model.prepare or None,
        "training data": (training := fingerprint(job.train)),
        "validation data": fingerprint(job.valid) if job.is_validated else training,
        "classes": classes.names if classes else None,
        "frozen parameters": frozen or None,
        "stages": [_stage_settings(job, stage) for stage in job.stages],
    }
    return dict(json.loads(json.dumps(settings)))


def _losses(model: ModelState) -> str:
    """Describe the losses, with only the options that are not the default."""
    plain, described = {"weight": 1.0, "output_name": model.network.outputs[0]}, []
    for loss in model.losses:
        options = [f"{k}={value}" for k, value in loss.options.items() if value != plain.get(k)]
        described.append(" ".join([_CALLABLE if loss.is_custom else loss.name, *options]))
    return " + ".join(described)


def _stage_settings(job: Job, stage: Stage) -> dict[str, Any]:
    """Return a stage's settings, without those that have their declared default."""
    options, batches = stage.options, job.batches(stage)
    settings: dict[str, Any] = {
        "subalgo": options.rule,
        "batch_size * accum_steps": batches.rows,
        "shuffle": batches.shuffle,
    }
    if batches.train.is_streamed:  # Its batches have their own sizes and order.
        settings = {"subalgo": options.rule, "accum_steps": options.batching.accum_steps}
    if options.batching.train_batches:
        settings["train_batches / accum_steps"] = batches.per_epoch
    if batches.valid.is_streamed:
        settings["valid_batches"] = options.batching.valid_batches
    elif batches.valid_limit:
        settings["valid_batches * batch_size"] = batches.valid_rows
    for group in options.learning_groups:
        for name, value in vars(group).items():
            default = OPTIONS[name].default if name in OPTIONS else ()
            if name not in _MAY_DIFFER and value != default:
                settings[name] = _CALLABLE if callable(value) else value
    if settings.get("rng") == job.model.seed:
        del settings["rng"]
    return settings


def require_same_in_all_processes(job: Job) -> None:
    """Raise unless all processes have one job. Memory options, devices and callables may differ."""
    described = describe(job)
    described |= {"layers": job.model.outline(), "ratios": job.ratios}
    for stage, own in zip(job.stages, described.pop("stages"), strict=True):
        own |= vars(stage.options.stopping) | vars(stage.options.monitoring)
        own["metrics"] = list(own["metrics"])
        described |= {f"{name}@{stage.number}": value for name, value in own.items()}
    roles = {"training": job.train, "validation": job.valid}
    for role, data in roles.items():
        described[f"length of the {role} data"] = getattr(data, "length", None)
        described[f"number of rows in the {role} data"] = described[f"{role} data"].pop("rows")
    hashes = {f"{role} data": described.pop(f"{role} data")["hashes"] for role in roles}
    agreement.require_same_settings(job.group, described)
    # One process may hash all of an array, while another has the same values in a large file.
    everyones = job.group.all_gather("the hashes of the data", hashes)
    shared = {
        name: {key: own[key] for key in own if all(key in each[name] for each in everyones)}
        for name, own in hashes.items()
    }
    agreement.require_same_settings(job.group, shared)
    for role, data in roles.items():
        if isinstance(data, Stream) and (role == "training" or data is not job.train):
            agreement.warn_of_unlike_batches(job.group, role, str(hashes_of(data.first)))


def require_same(saved: SavedRun, current: dict[str, Any], job: Job, path: object) -> None:
    """Raise unless a resumed call has the saved run's settings, data and code."""
    theirs, data = saved.settings, {"training data": job.train, "validation data": job.valid}
    apart = dict.fromkeys(["stages", "samples", *data])
    found = _differences(theirs | apart, current | apart)
    if not job.is_validated and theirs["validation data"] == theirs["training data"]:
        del data["validation data"]
    for name, own in data.items():
        if how := difference(theirs[name], current[name], own):
            found.append(f"the {name} {how}")
    found += samples.differences(theirs.get("samples"), current["samples"])
    if not found:
        for stages in zip(theirs["stages"], current["stages"], strict=True):
            found += _differences(*stages)
    if found := found or list(samples.schedule_differences(saved.progress, job)):
        raise MismatchError(
            f"cannot resume from {path}: {'; '.join(dict.fromkeys(found))}. Repeat the "
            "earlier call, or start a new run with another save_progress. To change course from "
            "the saved weights, load the file and train without resume."
        )


def _differences(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    return [
        f"{name} was {_shown(saved.get(name))} and is now {_shown(current.get(name))}"
        for name in saved | current
        if saved.get(name) != current.get(name)
    ]


def _shown(value: Any) -> str:
    return "the default" if value is None else repr(value)
