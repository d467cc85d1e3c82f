"""Turns a call's keywords into options, and reports all that is wrong with them at once."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any, TypeVar, get_type_hints

from ..errors import ConfigurationError, unknown, warn
from . import checks
from .groups import Reporting, RunOptions, Saving, StageOptions

Group = TypeVar("Group")

_STAGED_ALGOS = {"layerwise": "layerwise", "supervised": "layerwise"}
_ALIASES = {
    "max_updates": ("epochs",),
    "iteration_size": ("train_batches", "valid_batches"),
    "weight_decay": ("weight_l2",),
}
_STAGE_GROUPS = {
    name: kind for name, kind in get_type_hints(StageOptions).items() if kind is not str
}
_STAGE_NAMES = {"subalgo"} | {f.name for group in _STAGE_GROUPS.values() for f in fields(group)}
_RUN_NAMES = {"stage_options"} | {f.name for group in (Saving, Reporting) for f in fields(group)}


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
        algo = self.choice("algo", given_algo, [*_STAGED_ALGOS, *self.rules])
        algo = _STAGED_ALGOS.get(algo, algo)
        given = self.canonical(keywords, _STAGE_NAMES | _RUN_NAMES)
        stage_options = given.get("stage_options")
        overrides = self.value(
            "stage_options", stage_options, checks.optional(checks.keyword_dicts)
        )
        return RunOptions(
            algo=algo,
            saving=self.saving(given),
            reporting=self.group(Reporting, given),
            default_stage=self.stage(algo, given),
            first_stages=tuple(
                self.stage(algo, given | self.canonical(override, _STAGE_NAMES))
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
        if alias == "weight_decay":
            warn("weight_decay means weight_l2 here: a penalty on the mean square of the weights.")
        names = _ALIASES[alias]
        if len(names) == 1 and names[0] in given:
            self.problems.append(f"{alias} is another name for {names[0]}; give only one of them.")
        for name in names:
            given.setdefault(name, value)

    def stage(self, algo: str, given: Mapping[str, Any]) -> StageOptions:
        rule = self.choice("subalgo", given.get("subalgo", "rmsprop"), self.rules)
        if algo in self.rules:
            if "subalgo" in given and rule != algo:
                warn(f"subalgo={rule!r} has no effect: algo={algo!r} has no stages.")
            if given.get("freeze") is True:
                warn(f"freeze=True has no effect: algo={algo!r} has no stages.")
            rule = algo
        if rule == "nag":
            given = {**given, "nesterov": True}
        groups = {name: self.group(group, given) for name, group in _STAGE_GROUPS.items()}
        return StageOptions(rule=rule, **groups)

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
