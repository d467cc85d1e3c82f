"""Turns the models, runs and deferred calls in files of formats 1 to 4 into those of format 5."""

from collections.abc import Sequence
from typing import Any

from ..network.graph import Network
from ..network.losses import Loss, hidden_layers
from ..options.groups import ALIASES, RunOptions, StageOptions, Timing
from ..options.parsing import keywords_of

# The options for which the command had defaults of its own on a table.
_OF_THE_COMMAND = "learning_rate", "weight_decay", "schedule", "plateau_patience", "hidden_dropout"
_UNSUPERVISED = "pretrain", "rbm"  # All that those releases had.


def model_to_format_5(
    model: dict[str, Any], network: Network, losses: Sequence[Loss]
) -> dict[str, Any]:
    """Return the entries that an older model lacks. Its history tells what has been trained."""
    names, history = dict(model.get("names", {})), [dict(row) for row in model["history"]]
    dtype = names.get("label_dtype") or ("bytes" if names.get("classes_are_bytes") else "str")
    preprocessor = {
        "input_names": names.get("inputs"),
        "columns": names.get("preparation") and {"each": names["preparation"]["columns"]},
        "target_names": names.get("targets"),
        "classes": {"names": names["classes"], "dtype": dtype} if names.get("classes") else None,
        "is_borrowed": names.get("is_borrowed", False),
    }
    last, top = history[-1] if history else {}, hidden_layers(losses, network) or network.layers
    was_stopped = last.get("algo") == "layerwise" and last.get("layer") != top[-1].name
    return {
        "preprocessor": preprocessor,
        "has_trained_output": any(x.get("algo", "rbm") not in _UNSUPERVISED for x in history),
        "is_output_pending": was_stopped or last.get("algo") in _UNSUPERVISED,
    }


def run_to_format_5(run: dict[str, Any]) -> dict[str, Any]:
    """Return an older run, with notes on what will be done differently from here on.

    Those releases chose no options and held out no rows, so ``left_out`` is empty and the declared
    defaults hold. If a declared default ever changes, its old value belongs here.
    """
    progress, settings = dict(run["progress"]), run["settings"]
    if current := progress.get("current"):  # They reported the same error that they minimized.
        current["totals"]["callers_err"] = current["totals"]["err"]
    is_format_4 = progress.pop("converts_for_torch_losses", False)
    has_callable = "a callable" in str(settings.get("loss"))
    data = settings["training data"]
    changes = {
        "a batch is divided by the data's mean weight, and not by its own weight": (
            settings.get("weighted") and not is_format_4
        ),
        "torch's losses get logits or logarithms, and not probabilities": (
            has_callable and not is_format_4
        ),
        "a callable loss gets your own units, and not scaled targets": (
            has_callable and settings.get("standardize")
        ),
    }
    notes = [
        f"an earlier release began this run. From here on, {change}."
        for change, holds in changes.items()
        if holds
    ]
    if data.get("sample") and not data.get("hashes"):
        notes.append(
            "an earlier release began this run, so only the number of its rows could be checked. "
            "Make sure that the data is the same."
        )
    left_out = {"stages": [{}], "share": 0.0, "is_migrated": True}
    return run | {"progress": progress, "left_out": left_out, "notes": notes}


def flags_of_table_run(settings: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return the options that the command once supplied for a table, as its run's settings tell."""
    stage = settings["stages"][-1]
    if settings.get("algo") in ("rbm", "sample"):
        return {name: stage[name] for name in ["visible"] if name in stage}
    values = {name: stage[name] for name in _OF_THE_COMMAND if name in stage}
    size = stage["batch_size * accum_steps"] // given.get("accum_steps", 1)
    values |= {"epochs": 200, "patience": 12, "batch_size": max(32, size)}
    values |= {"subalgo": stage["subalgo"]} if settings.get("algo") != stage["subalgo"] else {}
    names = {name for flag in given for name in ALIASES.get(flag, [flag])}
    return {name: value for name, value in values.items() if name not in names}


def deferred_call(options: RunOptions) -> RunOptions:
    """Return the options of a pickled ``pretrain()`` without data, with all of today's fields."""
    if "given" in vars(options):
        return options

    def completed(stage: StageOptions) -> StageOptions:
        return StageOptions(**{name: type(x)(**vars(x)) for name, x in vars(stage).items()})

    stages = [completed(stage) for stage in (options.default_stage, *options.first_stages)]
    shared, *own = (keywords_of(x) | vars(x.memory) | vars(x.monitoring) for x in stages)
    return RunOptions(
        algo=options.algo,
        saving=options.saving,
        timing=Timing(),
        reporting=options.reporting,
        sharing=options.sharing,
        default_stage=stages[0],
        first_stages=tuple(stages[1:]),
        given=shared | {"stage_options": tuple(own)},
        defaults={},
    )
