"""Turns a call's keywords into options, and reports all that is wrong with them at once."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ..core.errors import ConfigurationError, unknown, warn
from . import checks, groups
from .algo_options import AlgoOptions, Algorithms
from .declaration import RuleOptions, names_in, options_in
from .groups import ALIASES, OPTIONS, STAGE_GROUPS, RunOptions, StageOptions

Group = TypeVar("Group")
Values = Mapping[str, Any]

NO_ALGORITHMS: "Algorithms" = {}  # For ``Optimizer``, which takes only rules.
_SAME_PENALTY = {"weight_decay", "weight_l2"}
_WITHOUT_FACTORS = {
    "max_gradient_elem": "max_gradient_norm",
    "weight_l1": "weight_decay",
    "weight_l2": "weight_decay",
    "contractive": "input_noise",
}
_HALFLIVES = "beta1_halflife", "beta2_halflife"
# class_weight cannot differ by stage, because the data is opened only once.
_OF_STAGES = names_in(*STAGE_GROUPS.values()) - {"class_weight"}
Rules = Mapping[str, RuleOptions]


def parse(
    algo: object,
    keywords: Values,
    rules: Rules,
    defaults: Values | None = None,
    may_be_unused: Collection[str] = (),
    chooser: str | None = None,
    algorithms: Algorithms = NO_ALGORITHMS,
) -> RunOptions:
    """Return the options of one training call. ``defaults`` replace the declared ones.

    ``algo`` names one of the ``rules`` or one of the ``algorithms``.
    """
    parser = _Parser(algo, rules, algorithms, defaults or {}, will_choose=bool(chooser))
    given = parser.checked(keywords, OPTIONS)
    overrides = [parser.checked(own, _OF_STAGES) for own in given.get("stage_options") or ()]
    saving = _group(groups.Saving, given)
    if saving.resume and keywords.get("save_progress") is None:
        parser.problems.append("resume=True needs save_progress, the file to go on from.")
    if saving.resume and "{}" in (saving.save_progress or ""):
        parser.problems.append(
            "resume=True needs one fixed file, but {} in save_progress makes a new name for each "
            "save. Remove the {}."
        )
    parser.raise_problems()
    default, *first = stages = [parser.stage(given, own) for own in ({}, *overrides)]
    parser.raise_problems()
    for name in (name for name in given if name not in may_be_unused):
        users = [x for x, own in zip(stages, [{}, *overrides], strict=True) if name not in own]
        parser.warn_if_unused(name, given[name], users)
    for stage, own in zip(first, overrides, strict=True):
        for name, value in own.items():
            parser.warn_if_unused(name, value, [stage])
    if saving.save_every and not saving.save_progress:
        warn("save_every has no effect without save_progress: nothing will be saved.")
    return RunOptions(
        algo=parser.algo,
        saving=saving,
        timing=_group(groups.Timing, given),
        reporting=_group(groups.Reporting, given),
        sharing=_group(groups.Sharing, given),
        default_stage=default,
        first_stages=tuple(first),
        given=given | ({"stage_options": tuple(overrides)} if overrides else {}),
        defaults=parser.defaults,
        chooser=chooser,
    )


def filled_in(
    options: RunOptions, values: Sequence[Values], rules: Rules, algorithms: Algorithms
) -> RunOptions:
    """Return the options with ``values`` filled in for those that the caller left out.

    The first mapping is for the default stage, and the others are for the entries of
    ``stage_options``.
    """
    overrides: list[Values] = [{}, *(options.given.get("stage_options") or ())]
    stages = []
    for own, some in zip(overrides, values, strict=True):
        parser = _Parser(options.algo, rules, algorithms, options.defaults, is_quiet=True)
        checked = parser.checked(some, OPTIONS)
        parser.raise_problems()
        parser.defaults = {**options.defaults, **checked}
        stages.append(parser.stage(options.given, own))
        parser.raise_problems()
    return replace(options, default_stage=stages[0], first_stages=tuple(stages[1:]))


def keywords_of(stage: StageOptions) -> dict[str, Any]:
    """Return all the options that decide what a stage learns, as a caller would give them."""
    values = {k: v for x in (stage.batching, *stage.learning_groups) for k, v in vars(x).items()}
    rates = dict(values.pop("rates_by_layer"))
    return values | {"learning_rate": rates or values["learning_rate"]}


def parse_noise(keywords: Values) -> tuple[groups.Perturbations, int]:
    """Return the dropout and noise of a prediction, and their seed."""
    declared, given = dict(options_in(groups.Perturbations)), dict(keywords)
    rng = given.pop("rng", None)
    if isinstance(rng, np.random.RandomState | np.random.Generator):
        # Drawing advances the caller's generator, so each call gets other noise.
        rng = int.from_bytes(rng.bytes(8), "big")
    for name in given.keys() - declared.keys():
        raise ConfigurationError(unknown("argument", name, [*declared, "rng", "out"]))
    values = {name: checks.checked(name, x, declared[name].check) for name, x in given.items()}
    return groups.Perturbations(**values), checks.checked("rng", rng, checks.seed)


def rules_reading(name: str, rules: Rules) -> list[str]:
    """Return the rules that read a rule-specific option. For any other option it is empty."""
    return [rule for rule, declared in rules.items() if name in declared.options]


def _group(group: type[Group], values: Values) -> Group:
    return group(**{name: values[name] for name, _ in options_in(group) if name in values})


class _Parser:
    """Checks the keywords of one call, and gathers their ``problems``.

    ``will_choose`` says that the options which the caller left out are still to be chosen.
    """

    def __init__(
        self,
        algo: object,
        rules: Rules,
        algorithms: Algorithms,
        defaults: Values,
        will_choose: bool = False,
        is_quiet: bool = False,
    ) -> None:
        self._will_choose, self._is_quiet = will_choose, is_quiet
        self.rules, self._algorithms, self.defaults = rules, algorithms, defaults
        self.problems: list[str] = []
        self._given: set[str] = set()
        known = {name: x for x in algorithms.values() for name in (x.name, *x.other_names)}
        word = checks.word(algo)
        self.algorithm = known.get(word, AlgoOptions())
        self.algo = self.algorithm.name or word
        self.fixed = {"subalgo": word} if word in rules else self.algorithm.fixed
        if word not in known and word not in rules:
            self.problems.append(unknown("algo", algo, [*known, *rules]))

    def raise_problems(self) -> None:
        if self.problems:
            raise ConfigurationError(*dict.fromkeys(self.problems))

    def checked(self, keywords: Values, known: Collection[str]) -> dict[str, Any]:
        """Return the valid values under their main names, and note a problem for each other one."""
        given, values = {k: v for k, v in keywords.items() if k not in ALIASES}, {}
        for alias in (name for name in keywords if name in ALIASES):
            first, *others = ALIASES[alias]
            if first in given and not others:
                self.problems.append(f"{alias} is another name for {first}; give only one of them.")
            given = dict.fromkeys(ALIASES[alias], keywords[alias]) | given
        for name, value in given.items():
            if name not in OPTIONS:
                self.problems.append(unknown("option", name, [*known, *ALIASES]))
            elif name not in known:
                self.problems.append(
                    f"{name} holds for the whole call; take it out of stage_options."
                )
            elif name in self.fixed and name != "subalgo":  # It is ignored, so it needs no check.
                values[name] = value
            else:
                try:
                    values[name] = checks.checked(name, value, OPTIONS[name].check)
                except ConfigurationError as error:
                    self.problems.append(str(error))
        if "subalgo" in values and values["subalgo"] not in self.rules:
            self.problems.append(unknown("subalgo", given["subalgo"], self.rules))
        self._given.update(values)
        return values

    def stage(self, shared: Values, own: Values) -> StageOptions:
        """Return the options of a stage that has its ``own`` values beside the ``shared`` ones."""
        given, of_algo = {**shared, **own, **self.fixed}, dict(self.algorithm.defaults)
        named = {**of_algo, **self.defaults, **given}
        rule_name = str(named.get("subalgo", OPTIONS["subalgo"].default))
        if rule_name == of_algo.get("subalgo"):
            of_algo |= self.algorithm.rule_defaults
        rule = self.rules[rule_name]
        if not (rule.decays_weights or named.get("decoupled_weight_decay")):
            given = self._with_decay_as_penalty(given, own)
        # With betas, progress files hold the declared half-lives, and not the rule's.
        replaced = _HALFLIVES if given.get("betas") else ()
        usual = {name: value for name, value in rule.defaults.items() if name not in replaced}
        usual |= of_algo
        values = {**usual, **self.defaults, **given, **rule.fixed}
        if isinstance(values.get("learning_rate"), dict):
            rates = tuple(values.pop("learning_rate").items())
        else:
            rates = ()
        values = usual | values  # A layer that no pattern matches gets the usual rate.
        options = StageOptions(**{k: _group(group, values) for k, group in STAGE_GROUPS.items()})
        options = replace(options, optimizer=replace(options.optimizer, rates_by_layer=rates))
        self.problems += self._conflicts(options, values)
        return options

    def _with_decay_as_penalty(self, given: dict[str, Any], own: Values) -> dict[str, Any]:
        """Rename ``weight_decay`` to ``weight_l2``. A stage's own value for either one wins."""
        if _SAME_PENALTY & own.keys():
            given = {k: v for k, v in given.items() if k in own or k not in _SAME_PENALTY}
        if "weight_decay" not in given:
            return given
        if given["weight_decay"] and not self._is_quiet:
            warn(
                "weight_decay means weight_l2 here: a penalty on the weights' mean square. "
                "For AdamW's kind of decay, give decoupled_weight_decay=True."
            )
        if given["weight_decay"] and "weight_l2" in given:
            self.problems.append(
                "weight_decay is another name for weight_l2 here; give only one of them."
            )
        given.setdefault("weight_l2", given.pop("weight_decay"))
        return given

    def _conflicts(self, options: StageOptions, values: Values) -> Iterator[str]:
        """Yield a message for each value that is valid alone, but not beside the others."""
        known = ["loss", "acc", *options.monitoring.metrics]
        if options.stopping.select_by not in known:
            yield f"select_by: {unknown('metric', options.stopping.select_by, known)}"
        for other in self._algorithms.values():
            for name, noun in other.exclusive_options.items():
                if values.get(name) and not self.algorithm.reads(name):
                    yield f"{name} is {noun} of algo={other.name!r}, not of {self.algo!r}."
        yield from self.algorithm.problems(options)
        for name, instead in _WITHOUT_FACTORS.items():
            if self.rules[options.rule].needs_factors and values.get(name):
                yield (
                    f"{name} has no factored form, which the rule {options.rule!r} needs. Use "
                    f"{instead}, or another rule."
                )
        if options.optimizer.rprop_min_step > options.optimizer.rprop_max_step:
            yield "rprop_min_step cannot be above rprop_max_step."

    def warn_if_unused(self, name: str, value: Any, stages: Sequence[StageOptions]) -> None:
        """Warn if none of the stages to which the caller gave this value has any use for it."""
        reasons = [self._why_unused(name, value, stage) for stage in stages]
        if all(reasons):
            warn(f"{name} has no effect {reasons[0]}.")

    def _why_unused(self, name: str, value: Any, stage: StageOptions) -> str | None:
        with_algo, with_rule = f"with algo={self.algo!r}", f"with the rule {stage.rule!r}"
        for fixed, cause in (self.fixed, with_algo), (self.rules[stage.rule].fixed, with_rule):
            if name in fixed:
                return None if value == fixed[name] else cause
        if not value or value == self.defaults.get(name, OPTIONS[name].default):
            return None
        if not self.algorithm.reads(name):
            return with_algo
        if (readers := rules_reading(name, self.rules)) and stage.rule not in readers:
            return f"{with_rule}: it is an option of {', '.join(readers)}"
        if name in _HALFLIVES and stage.optimizer.betas:
            return "with betas, which takes its place"
        optimizer = stage.optimizer
        is_settled = not self._will_choose or "learning_rate" in self._given
        is_scheduled = is_settled or "schedule" in self._given
        if name == "plateau_patience" and optimizer.schedule != "plateau" and is_scheduled:
            return "without schedule='plateau'"
        is_momentum_settled = is_settled or "momentum" in self._given
        if name == "nesterov" and not optimizer.momentum and is_momentum_settled:
            return "without momentum"
        if name == "recompute" and stage.penalties.contractive:
            return "with contractive, which needs every layer's activations"
        return None
