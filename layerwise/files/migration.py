"""Turns the runs and the deferred calls in files of formats 1 to 4 into those of format 5."""

from typing import Any

from ..options.groups import RunOptions, StageOptions, Timing
from ..options.parsing import keywords_of

# The options for which the command had defaults of its own on a table.
_OF_THE_COMMAND = "learning_rate", "weight_decay", "schedule", "plateau_patience", "hidden_dropout"


def to_format_5(run: dict[str, Any]) -> dict[str, Any]:
    """Return the run with the options that it had for those that its caller left out.

    Those releases chose nothing: the declared defaults held. So nothing is listed, unless the run
    may be the command's. If a declared default ever changes, its old value belongs here.
    """
    settings, values, share = run["settings"], {}, 0.0
    stage = settings["stages"][-1]
    if settings.get("prepare") and stage.get("schedule") == "plateau":
        values = {name: stage[name] for name in (*_OF_THE_COMMAND, "subalgo") if name in stage}
        values |= {"batch_size": stage["batch_size * accum_steps"], "epochs": 200, "patience": 12}
        share = 0.1 if settings["training data"] != settings["validation data"] else 0.0
    if current := run["progress"].get("current"):  # They reported the error that they minimized.
        current["totals"]["callers_err"] = current["totals"]["err"]
    return run | {"left_out": {"stages": [values], "share": share, "is_migrated": True}}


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
