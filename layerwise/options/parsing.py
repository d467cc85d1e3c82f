"""Turns a call's keywords into options, and reports all that is wrong with them at once."""

import math
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any, TypeVar, get_type_hints

from ..errors import ConfigurationError, unknown, warn
from . import checks
from .groups import Reporting, RunOptions, Saving, Sharing, StageOptions

Group = TypeVar("Group")

_OTHER_ALGOS = {
    "layerwise": "layerwise",
    "supervised": "layerwise",
    "pretrain": "pretrain",
    "unsupervised": "pretrain",
    "local": "local",
    "sample": "sample",
}
_ALIASES = {
    "max_updates": ("epochs",),
    "iteration_size": ("train_batches", "valid_batches"),
}
_SAME_PENALTY = {"weight_decay", "weight_l2"}
_RULES_WITH_TORCHS_BETAS = "adamw", "adabound", "amsbound"
_STAGE_GROUPS = {
    name: kind for name, kind in get_type_hints(StageOptions).items() if kind is not str
}
_STAGE_NAMES = {"subalgo"} | {f.name for group in _STAGE_GROUPS.values() for f in fields(group)}
_RUN_NAMES = {"stage_options"} | {
    f.name for group in (Saving, Reporting, Sharing) for f in fields(group)
}


def parse(algo: object, keywords: Mapping[str, Any], rules: Collection[str]) -> RunOptions:
    """The options of one training call. ``rules`` names the update rules that exist."""
    parser = _Parser(rules)
    options = parser.run(algo, keywords)
    if parser.problems:
        raise ConfigurationError("\n".join(dict.fromkeys(parser.problems)))
    return options


class _Parser:
    def __init__(self, rules: Collection[str]) -> None:
        self.rules = rules
        self.problems: list[str] = []

    def run(self, given_algo: object, keywords: Mapping[str, Any]) -> RunOptions:
        algo = self.choice("algo", given_algo, [*_OTHER_ALGOS, *self.rules])
        algo = _OTHER_ALGOS.get(algo, algo)
        given = self.canonical(keywords, _STAGE_NAMES | _RUN_NAMES)
        stage_options = given.get("stage_options")
        overrides = self.value(
            "stage_options", stage_options, checks.optional(checks.keyword_dicts)
        )
        return RunOptions(
            algo=algo,
            saving=self.saving(given),
            reporting=self.group(Reporting, given),
            sharing=self.group(Sharing, given),
            default_stage=self.stage(algo, given, {}),
            first_stages=tuple(
                self.stage(algo, given, self.canonical(override, _STAGE_NAMES))
                for override in overrides or ()
            ),
        )

    def canonical(self, keywords: Mapping[str, Any], known: set[str]) -> dict[str, Any]:
        """The keywords under their main names, less those that are unknown."""
        given = {name: value for name, value in keywords.items() if name in known}
        for name, value in keywords.items():
            if name in _ALIASES:
                self.add_alias(given, name, value)
            elif name in _RUN_NAMES - known:
                self.problems.append(
                    f"{name} holds for the whole call; take it out of stage_options."
                )
            elif name not in known:
                self.problems.append(unknown("option", name, [*known, *_ALIASES]))
        return given

    def add_alias(self, given: dict[str, Any], alias: str, value: Any) -> None:
        names = _ALIASES[alias]
        if len(names) == 1 and names[0] in given:
            self.problems.append(f"{alias} is another name for {names[0]}; give only one of them.")
        for name in names:
            given.setdefault(name, value)

    def stage(self, algo: str, shared: Mapping[str, Any], own: Mapping[str, Any]) -> StageOptions:
        given = {**shared, **own}
        rule = self.choice("subalgo", given.get("subalgo", "rmsprop"), self.rules)
        self.warn_of_idle_options(algo, given)
        if algo in self.rules:
            if "subalgo" in given and rule != algo:
                warn(f"subalgo={rule!r} has no effect: algo={algo!r} has no stages.")
            rule = algo
        if algo == "sample":  # It takes no steps, so it needs no state.
            rule, given = "sgd", {**given, "momentum": 0, "keep_best": False, "epochs": 1}
        if rule != "adamw" and _SAME_PENALTY & own.keys():
            given = {k: v for k, v in given.items() if k in own or k not in _SAME_PENALTY}
        given = self.for_rule(rule, given)
        groups = {name: self.group(group, given) for name, group in _STAGE_GROUPS.items()}
        options = StageOptions(rule=rule, **groups)
        if not self.problems:
            self.check_combinations(algo, options)
        return options

    def warn_of_idle_options(self, algo: str, given: Mapping[str, Any]) -> None:
        if given.get("freeze") is True and algo in (*self.rules, "local"):
            warn(f"freeze=True has no effect: algo={algo!r} has no stages.")
        if given.get("head") is not None and algo in (*self.rules, "sample"):
            warn(f"head has no effect: algo={algo!r} has no heads.")
        if given.get("recompute") is True and algo == "local":
            warn("recompute=True has no effect: algo='local' keeps one layer's activations anyway.")

    def for_rule(self, rule: str, given: dict[str, Any]) -> dict[str, Any]:
        if rule == "nag":
            given["nesterov"] = True
        if rule in _RULES_WITH_TORCHS_BETAS and given.get("betas") is None:
            halflives = "beta1_halflife", "beta2_halflife"
            given |= {
                name: given.get(name, -1 / math.log2(beta))
                for name, beta in zip(halflives, (0.9, 0.999), strict=True)
            }
        if rule == "adamw":
            given.setdefault("weight_decay", 0.01)
        elif "weight_decay" in given:
            warn("weight_decay means weight_l2 here: a penalty on the mean square of the weights.")
            if "weight_l2" in given:
                self.problems.append(
                    "weight_decay is another name for weight_l2 here; give only one of them."
                )
            given["weight_l2"] = given.pop("weight_decay")
        return given

    def check_combinations(self, algo: str, options: StageOptions) -> None:
        if options.heads.similarity and algo != "local":
            self.problems.append(f"similarity is a loss of algo='local', not of {algo!r}.")
        if options.penalties.contractive and algo == "local":
            self.problems.append(
                "contractive needs a gradient through all layers, which algo='local' has not."
            )
        if options.optimizer.rprop_min_step > options.optimizer.rprop_max_step:
            self.problems.append("rprop_min_step cannot be above rprop_max_step.")
        if options.penalties.contractive and options.memory.recompute:
            warn("recompute=True has no effect: contractive needs every layer's activations.")

    def saving(self, given: Mapping[str, Any]) -> Saving:
        saving = self.group(Saving, given)
        if saving.resume and "{}" in (saving.save_progress or ""):
            self.problems.append(
                "resume=True needs one fixed file, but {} in save_progress makes a new name for "
                "each save. Remove the {}."
            )
        if given.get("save_progress") is None:
            if saving.resume:
                self.problems.append("resume=True needs save_progress, the file to go on from.")
            elif saving.save_every:
                warn("save_every has no effect without save_progress: nothing will be saved.")
        return saving

    def group(self, group: type[Group], given: Mapping[str, Any]) -> Group:
        values = {
            field.name: self.value(field.name, given[field.name], field.metadata["check"])
            for field in fields(group)  # type: ignore[arg-type]
            if field.name in given
        }
        return group(**values)

    def value(self, name: str, value: Any, check: checks.Check) -> Any:
        try:
            return checks.checked(name, value, check)
        except ConfigurationError as error:
            self.problems.append(str(error))
            return None

    def choice(self, kind: str, given: object, known: Collection[str]) -> str:
        name = str(given).lower()
        if name not in known:
            self.problems.append(unknown(kind, given, known))
        return name
