"""The arguments of ``Optimizer``, and its parameter groups in the form that schedulers expect."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

from torch import Tensor, nn

from ...core.errors import ConfigurationError, unknown
from ...options import checks, parsing
from ...options.declaration import options_in
from ...options.groups import Clipping, OptimizerOptions, StageOptions
from ..rules import RULES, betas_of

TORCHS_NAMES = {"lr": "learning_rate", "eps": "rms_regularizer"}
STAGE_NAMES = (
    "blocks",
    "always",
    "block_steps",
    "block_warmup",
    "block_size",
    "block_order",
    "device",
)
_SCHEDULE_OPTIONS = {"schedule", "plateau_patience", "warmup_steps"}
_PER_GROUP = {name for name, _ in options_in(OptimizerOptions)}
_PER_GROUP -= {*_SCHEDULE_OPTIONS, "average"}
_FOR_ALL_GROUPS = {"weight_l1", "weight_l2", "offload", "scratch_dir", "compile", "memory_budget"}
_FOR_ALL_GROUPS |= {field.name for field in fields(Clipping)}
OPTION_NAMES = _PER_GROUP | _FOR_ALL_GROUPS
_HALFLIVES = {"beta1_halflife", "beta2_halflife"}
# These are never reported as unused, because a scheduler can give them an effect. Its factor is
# measured against the first rate, and it may turn momentum on.
_SCHEDULED = "learning_rate", "nesterov"
_FIRST_RATE, _PEAK_RATE = "first_learning_rate", "peak_learning_rate"
# A first rate that is later exceeded by more than this factor was only the start of a warm-up.
_LARGEST_RISE = 16


def module_and_params(first: Any, *named: Iterable[Any] | None) -> tuple[nn.Module | None, Any]:
    """Return the module, if the first argument is one, and the parameters or groups."""
    module = first if isinstance(first, nn.Module) else None
    given = [x for x in (first, *named) if x is not None and x is not module]
    if len(given) > 1 or (not given and module is None):
        raise ConfigurationError(
            "Optimizer takes a module, with or without param_groups, or else parameters or groups."
        )
    found = given[0] if given else first.parameters()
    is_iterable = isinstance(found, Iterable) and not isinstance(found, Tensor | str | Mapping)
    if not (is_iterable and (listed := list(found))):
        what = "none" if is_iterable else f"a {type(found).__name__}"
        raise ConfigurationError(
            f"Optimizer takes the module, or a list of parameters, but got {what}."
        )
    return module, listed


def _under_our_names(keywords: Mapping[str, Any]) -> dict[str, Any]:
    for theirs, ours in TORCHS_NAMES.items():
        if theirs in keywords and ours in keywords:
            raise ConfigurationError(f"{theirs} is another name for {ours}; give only one of them.")
    if any(isinstance(keywords.get(name), Mapping) for name in ("lr", "learning_rate")):
        raise ConfigurationError("Optimizer takes one rate; for several, give parameter groups.")
    return {TORCHS_NAMES.get(name, name): value for name, value in keywords.items()}


def parse_options(algo: object, keywords: Mapping[str, Any], has_module: bool) -> StageOptions:
    """Check the keywords of ``Optimizer``. Without a module, rates and decay are as in torch."""
    if str(algo).lower() not in RULES:
        raise ConfigurationError(unknown("algo", algo, RULES))
    given = _under_our_names(keywords)
    for name in (name for name in given if name not in OPTION_NAMES):
        if name in _SCHEDULE_OPTIONS:
            raise ConfigurationError(f"Optimizer takes no {name}; use a torch.optim.lr_scheduler.")
        known = [*OPTION_NAMES, *TORCHS_NAMES, "params", "param_groups", *STAGE_NAMES]
        raise ConfigurationError(unknown("option", name, known))
    is_torchs = not has_module and str(algo).lower() in ("adam", "adamw")
    defaults = {"learning_rate": 1e-3} if is_torchs else {}
    if has_module:
        return parsing.parse(algo, given, RULES, defaults, _SCHEDULED).default_stage
    return _parse_with_torchs_decay(str(algo), given, defaults)


def _parse_with_torchs_decay(
    rule: str, given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> StageOptions:
    """Parse options, and keep the ``weight_decay`` that the models would take for ``weight_l2``."""
    if "weight_decay" not in given or RULES[rule.lower()].decays_weights:
        return parsing.parse(rule, given, RULES, defaults, _SCHEDULED).default_stage
    rest = {name: value for name, value in given.items() if name != "weight_decay"}
    decay = checks.checked("weight_decay", given["weight_decay"], checks.non_negative)
    used = *_SCHEDULED, "decoupled_weight_decay"
    options = parsing.parse(rule, rest, RULES, defaults, used).default_stage
    return replace(options, optimizer=replace(options.optimizer, weight_decay=decay))


def as_group(rule: str, rule_options: OptimizerOptions) -> dict[str, Any]:
    """Return the options as a parameter group.

    It has ``betas`` only if the rule reads them, because a scheduler that cycles momentum changes
    ``betas`` if the group has them, and ``momentum`` otherwise.
    """
    names = _PER_GROUP - _HALFLIVES - {"betas"}
    group = {name: value for name, value in vars(rule_options).items() if name in names}
    group["lr"] = group[_FIRST_RATE] = group.pop("learning_rate")
    return group | ({"betas": betas_of(rule_options)} if "betas" in RULES[rule].options else {})


def checked_group(
    rule: str, defaults: OptimizerOptions, group: Mapping[str, Any]
) -> dict[str, Any]:
    """Check and complete a caller's group. Keys such as a name are kept as they are."""
    given = _under_our_names(group)
    own = {name: given.pop(name) for name in _PER_GROUP & given.keys()}
    for name in (name for name in ("maximize", "amsgrad") if given.get(name)):
        raise ConfigurationError(f"a group has {name}=True, which no rule here has.")
    if shared := _FOR_ALL_GROUPS & given.keys():
        raise ConfigurationError(
            f"{min(shared)} holds for all groups; give it to Optimizer itself."
        )
    return given | as_group(rule, _parse_with_torchs_decay(rule, own, vars(defaults)).optimizer)


def note_rate(group: dict[str, Any]) -> None:
    """Check a group's current rate, and remember it if it is the highest so far."""
    rate = checks.checked("lr", float(group["lr"]), checks.non_negative)
    group[_PEAK_RATE] = max(rate, group.get(_PEAK_RATE, 0.0))


def options_of(group: Mapping[str, Any]) -> OptimizerOptions:
    """Return a group's options.

    Some rules divide the current rate by the options' rate, to find the scheduler's factor. That
    rate is the group's first one or, if the group was built with a rate near 0, its highest so far.
    """
    current = {name: group[name] for name in _PER_GROUP & group.keys()}
    if "eps" in group:  # The caller has set it later, under torch's name.
        current["rms_regularizer"] = group["eps"]
    first, peak = group[_FIRST_RATE], group[_PEAK_RATE]
    rate = first if peak <= _LARGEST_RISE * first else peak
    return OptimizerOptions(**current | {"learning_rate": rate})
