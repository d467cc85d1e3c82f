"""Reports the options that ``policy.py`` has chosen: as ``model.chosen``, and in sentences."""

from collections.abc import Mapping
from typing import Any

from .. import algorithms
from ..optim.rules import RULES
from ..options import parsing
from ..options.groups import OPTIONS, RunOptions


def summary(options: RunOptions, share: float) -> dict[str, Any]:
    """Return what ``model.chosen`` shows: keywords that would repeat the call."""
    stages, given = (options.default_stage, *options.first_stages), options.given_by_stage
    shared, *own = (
        {k: v for k, v in parsing.keywords_of(x).items() if OPTIONS[k].is_chosen or k in names}
        for x, names in zip(stages, given, strict=True)
    )
    for stage in (x for x in (shared, *own) if x["schedule"] != "plateau"):
        del stage["plateau_patience"]  # Passing it back would make the call hold out rows.
    values = {"algo": options.algo, **({"valid": share} if share else {}), **shared}
    differing = [{k: v for k, v in each.items() if (k, v) not in shared.items()} for each in own]
    return values | ({"stage_options": differing} if own else {})


def explain(chosen: Mapping[str, Any], is_validated: bool) -> list[str]:
    """Return a few sentences that describe the result of ``summary``."""
    if not algorithms.named(chosen["algo"]).makes_updates:
        return []
    rates = chosen["learning_rate"]
    rates = sorted(set(rates.values())) if isinstance(rates, dict) else [rates]
    rate = f"{rates[0]:g}" if len(rates) == 1 else f"{rates[0]:g} to {rates[-1]:g} by layer"
    names = "momentum", "weight_decay", "warmup_steps", "average", "hidden_dropout"
    extras = "".join(f", {name}={chosen[name]:g}" for name in names if chosen.get(name))
    extras += f", dropout={chosen['dropout']}" if chosen["dropout"] else ""
    schedule = f", schedule={chosen['schedule']!r}" if isinstance(chosen["schedule"], str) else ""
    rule = f"The rule is {chosen['subalgo']}, with learning_rate={rate}{extras}{schedule}."
    length = f"up to {chosen['epochs']} epoch(s)" if chosen["epochs"] else "epochs"
    length += f" of {chosen['train_batches']} batches" if chosen["train_batches"] else ""
    each = "The run has" if chosen["algo"] in RULES else "Each stage has"
    patience = "" if chosen["patience"] is None else f" and patience={chosen['patience']}"
    batches = f"{each} {length}, with batch_size={chosen['batch_size']}{patience}."
    if share := chosen.get("valid"):
        return [f"{share:.0%} of the rows are held out for validation.", rule, batches]
    return [*([] if is_validated else ["All rows train, and none validate."]), rule, batches]
