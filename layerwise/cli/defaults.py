"""What ``train`` does with a table, unless flags say otherwise. See benchmarks/tables.py."""

from collections.abc import Mapping
from typing import Any

from ..options.groups import ALIASES

LAYERS = "auto", 128, 128, "auto"
VALID = 0.1
RULE = "adamw"
_OF_ANY_RULE = {
    "epochs": 200,
    "patience": 12,
    "schedule": "plateau",
    "hidden_dropout": 0.1,
}
_BY_RULE: dict[str, dict[str, float]] = {
    "adamw": {"learning_rate": 2e-3, "weight_decay": 0.01},
    "whitened": {},  # Its own rate suits any width.
}
_OF_OTHER_RULES = {"learning_rate": 1e-3}
_STAGED = "layerwise", "supervised", "pretrain", "unsupervised", "local"


def completed(wanted: Mapping[str, Any], algo: str, rows: int) -> dict[str, Any]:
    """Return the ``wanted`` options, and the defaults of the others for so many rows."""
    if (rule := algo.lower()) == "sample":
        return dict(wanted)
    if rule == "rbm":  # It has its own defaults, but a table is standardized.
        return {"visible": "gaussian", **wanted}
    usual: dict[str, Any] = {"batch_size": min(256, max(32, rows // 100)), **_OF_ANY_RULE}
    if rule in _STAGED:
        rule = usual["subalgo"] = str(wanted.get("subalgo", RULE)).lower()
    usual |= _BY_RULE.get(rule, _OF_OTHER_RULES)
    if "schedule" not in wanted:
        usual["plateau_patience"] = 3
    given = {name for flag in wanted for name in ALIASES.get(flag, [flag])}
    return {name: value for name, value in usual.items() if name not in given} | dict(wanted)
