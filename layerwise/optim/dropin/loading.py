"""Checks a ``state_dict`` for ``Optimizer``, and translates that of torch's Adam or AdamW."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ...core.errors import MismatchError
from ...storage import widened
from .. import whitening
from ..rules import RULES
from .state import slot_layout

_TORCHS_SLOTS = {"exp_avg": "mean", "exp_avg_sq": "square"}
_TORCHS_SPEED_OPTIONS = "foreach", "fused", "capturable", "differentiable"
_Groups = Sequence[Mapping[str, Any]]


def checked_state(
    saved: Mapping[str, Any], rule: str, groups: _Groups, name_of: Callable[[Tensor], str]
) -> tuple[list[dict[str, Any]], dict[Tensor, dict[str, Any]]]:
    """Return the saved groups and each parameter's state, if they fit these ``groups``."""
    if not (isinstance(saved, Mapping) and {"state", "param_groups"} <= saved.keys()):
        raise MismatchError("this is no optimizer's state_dict: it lacks state or param_groups.")
    params = [param for group in groups for param in group["params"]]
    sizes = [[len(group["params"]) for group in x] for x in (saved["param_groups"], groups)]
    if sizes[0] != sizes[1]:
        raise MismatchError(
            f"the state has groups of {sizes[0]} parameters, and this optimizer of {sizes[1]}"
            f"{_first_misplaced(groups, sizes[0], name_of)}. Build both with the same groups."
        )
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    pairs = zip(params, numbers, strict=True)
    states = {param: dict(saved["state"][n]) for param, n in pairs if saved["state"].get(n)}
    loaded = [dict(group) for group in saved["param_groups"]]
    if whose := _other_rule(saved, rule):
        first = f" of {name_of(next(iter(states or params)))}" if params else ""
        raise MismatchError(f"the state{first} is {whose}, and this optimizer is {rule!r}.")
    if "algo" not in saved:
        loaded = [_from_torch(*pair) for pair in zip(loaded, groups, strict=True)]
        states = {p: {_TORCHS_SLOTS.get(k, k): v for k, v in x.items()} for p, x in states.items()}
    for param, state in states.items():
        if problem := _misfit(param, state, rule):
            raise MismatchError(f"the state does not fit {name_of(param)}: {problem}.")
    return loaded, states


def _first_misplaced(
    groups: _Groups, sizes: Sequence[int], name_of: Callable[[Tensor], str]
) -> str:
    counts = zip(groups, [*sizes, *[0] * len(groups)], strict=False)
    extra = (param for group, count in counts for param in group["params"][count:])
    return next((f", so it has nothing for {name_of(param)}" for param in extra), "")


def _other_rule(saved: Mapping[str, Any], rule: str) -> str | None:
    """Name the optimizer that saved the state, or return ``None`` if ``rule`` can use the state."""
    if "algo" in saved:
        return None if saved["algo"] == rule else f"for {saved['algo']!r}"
    for group in saved["param_groups"]:
        if not {"amsgrad", "betas", "eps", "weight_decay"} <= group.keys():
            return "not layerwise's, nor for torch's Adam or AdamW"
        is_decoupled = group.get("decoupled_weight_decay", rule == "adamw")
        whose = f"for torch's {'AdamW' if is_decoupled else 'Adam'}"
        for option in "amsgrad", "maximize":
            if group.get(option):
                return f"{whose} with {option}, which no rule here has"
        if group["weight_decay"] and rule != ("adamw" if is_decoupled else "adam"):
            return whose if is_decoupled else f"{whose} with weight_decay"
        if rule not in ("adam", "adamw"):
            return whose
    return None


def _from_torch(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> dict[str, Any]:
    """Return our group with the options of torch's group, and any keys that a scheduler added."""
    unused = *_TORCHS_SPEED_OPTIONS, "amsgrad", "maximize", "decoupled_weight_decay", "eps"
    group = {**ours, **{key: value for key, value in theirs.items() if key not in unused}}
    numbers = {"lr": float(theirs["lr"]), "betas": tuple(map(float, theirs["betas"]))}
    return group | numbers | {"rms_regularizer": theirs["eps"], "decoupled_weight_decay": False}


def _misfit(param: Tensor, state: Mapping[str, Any], rule: str) -> str | None:
    rest, slots = RULES[rule].for_the_rest, state.keys() - {"step"}
    known = {*RULES[rule].state, *(rest.state if rest else ()), "velocity"}
    if "step" not in state or (lacking := set(RULES[rule].state) - slots):
        return f"it lacks {min(lacking) if 'step' in state else 'step'!r}"
    if foreign := slots - known - {whitening.SLOT, widened.SLOT}:
        return f"{rule!r} has no {min(foreign)!r}"
    for slot in sorted(slots):
        found, (wanted, _) = tuple(getattr(state[slot], "shape", ())), slot_layout(param, slot)
        if not isinstance(state[slot], Tensor) or found != wanted:
            return f"its {slot!r} has shape {found}, not {wanted}"
    return None
