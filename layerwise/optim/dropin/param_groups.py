"""The arguments of ``Optimizer``, and its parameter groups in the form that schedulers expect."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from torch import Tensor, nn

from ...core.errors import ConfigurationError, unknown
from ...options import parsing
from ...options.declaration import options_in
from ...options.groups import Clipping, OptimizerOptions, StageOptions
from ..rules import RULES, betas_of

TORCHS_NAMES = {"lr": "learning_rate", "eps": "rms_regularizer"}
_SCHEDULE_OPTIONS = {"schedule", "plateau_patience", "warmup_steps"}
_PER_GROUP = {name for name, _ in options_in(OptimizerOptions)}
_PER_GROUP -= {*_SCHEDULE_OPTIONS, "average"}
_FOR_ALL_GROUPS = {"weight_l1", "weight_l2", "offload", "scratch_dir", "compile"}
_FOR_ALL_GROUPS |= {field.name for field in fields(Clipping)}
OPTION_NAMES = _PER_GROUP | _FOR_ALL_GROUPS
_HALFLIVES = {"beta1_halflife", "beta2_halflife"}
# These are never reported as unused, because a scheduler can give them an effect. Its factor is
# measured against the first rate, and it may turn momentum on.
_SCHEDULED = "learning_rate", "nesterov"
_FIRST_RATE = "first_learning_rate"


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
    """Check the keywords of ``Optimizer``. Without a module, Adam has torch's default rate."""
    if str(algo).lower() not in RULES:
        raise ConfigurationError(unknown("algo", algo, RULES))
    given = _under_our_names(keywords)
    for name in (name for name in given if name not in OPTION_NAMES):
        if name in _SCHEDULE_OPTIONS:
            raise ConfigurationError(f"Optimizer takes no {name}; use a torch.optim.lr_scheduler.")
        known = [*OPTION_NAMES, *TORCHS_NAMES, "params", "param_groups"]
        raise ConfigurationError(unknown("option", name, known))
    is_torchs = not has_module and str(algo).lower() in ("adam", "adamw")
    defaults = {"learning_rate": 1e-3} if is_torchs else {}
    return parsing.parse(algo, given, RULES, defaults, _SCHEDULED).default_stage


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
    is_decoupled = own.get("decoupled_weight_decay", defaults.decoupled_weight_decay)
    if not (RULES[rule].decays_weights or is_decoupled) and own.pop("weight_decay", 0):
        raise ConfigurationError(
            "a group can have a weight_decay of its own only under 'adamw' and 'whitened', or with "
            "decoupled_weight_decay=True."
        )
    for name in (name for name in ("maximize", "amsgrad") if given.get(name)):
        raise ConfigurationError(f"a group has {name}=True, which no rule here has.")
    if shared := _FOR_ALL_GROUPS & given.keys():
        raise ConfigurationError(
            f"{min(shared)} holds for all groups; give it to Optimizer itself."
        )
    options = parsing.parse(rule, own, RULES, vars(defaults), _SCHEDULED).default_stage
    return given | as_group(rule, options.optimizer)


def options_of(group: Mapping[str, Any]) -> OptimizerOptions:
    """Return a group's options.

    Their learning rate is the group's first one. Some rules divide the current rate by it, to find
    the scheduler's factor.
    """
    current = {name: group[name] for name in _PER_GROUP & group.keys()}
    if "eps" in group:  # The caller has set it later, under torch's name.
        current["rms_regularizer"] = group["eps"]
    return OptimizerOptions(**current | {"learning_rate": group[_FIRST_RATE]})
