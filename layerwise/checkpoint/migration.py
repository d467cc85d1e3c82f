"""Turns the runs and the deferred calls in files of formats 1 to 4 into those of format 5."""

from typing import Any

from ..options.groups import ALIASES, RunOptions, StageOptions, Timing
from ..options.parsing import keywords_of

# The options for which the command had defaults of its own on a table.
_OF_THE_COMMAND = "learning_rate", "weight_decay", "schedule", "plateau_patience", "hidden_dropout"


def to_format_5(run: dict[str, Any]) -> dict[str, Any]:
    """Return the run with the options that it had for those that its caller left out.

    Those releases chose nothing and held out nothing: the declared defaults held. So nothing is
    listed. If a declared default ever changes, its old value belongs here.
    """
    if current := run["progress"].get("current"):  # They reported the error that they minimized.
        current["totals"]["callers_err"] = current["totals"]["err"]
    return run | {"left_out": {"stages": [{}], "share": 0.0, "is_migrated": True}}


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
