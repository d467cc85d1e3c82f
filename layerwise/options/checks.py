"""Checks of single values. Each returns the plain value, or raises ``Expected``."""

import copy
import math
import numbers
import os
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import ConfigurationError
from ..core.units import parse_bytes, parse_seconds

Check = Callable[[Any], Any]


class Expected(Exception):
    """The error of a check. Its message completes "must be ..."."""


def checked(name: str, value: Any, check: Check) -> Any:
    """Return the checked value, or raise a ``ConfigurationError`` that names it."""
    try:
        return check(value)
    except Expected as wanted:
        raise ConfigurationError(f"{name} must be {wanted}, not {value!r}.") from None


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_finite(value: Any) -> bool:
    return value.bit_length() < 1024 if isinstance(value, int) else math.isfinite(value)


def real(wanted: str, accepts: Callable[[float], bool]) -> Check:
    def check(value: Any) -> float:
        if not (_is_number(value) and _is_finite(value) and accepts(value)):
            raise Expected(wanted)
        return float(value)

    return check


def whole(least: int) -> Check:
    as_real = real(f"a whole number, {least} or more", lambda v: v >= least and v == int(v))
    return lambda value: int(as_real(value))


finite = real("a finite number", lambda value: True)
positive = real("a number above 0", lambda value: value > 0)
non_negative = real("a number, 0 or more", lambda value: value >= 0)
share = real("a number from 0 to 1", lambda value: 0 <= value <= 1)
fraction = real("at least 0 and below 1", lambda value: 0 <= value < 1)


def optional(check: Check) -> Check:
    return lambda value: None if value is None else check(value)


def zero_when_off(check: Check) -> Check:
    return lambda value: 0.0 if value is None else check(value)


def flag(value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise Expected("True or False")
    return bool(value)


def auto_or_flag(value: Any) -> bool | None:
    return None if value is None or (isinstance(value, str) and value == "auto") else flag(value)


def one_of(*names: str) -> Check:
    def check(value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in names:
            raise Expected(f"{', '.join(map(repr, names[:-1]))} or {names[-1]!r}")
        return value.lower()

    return check


def flag_or_none(value: Any) -> bool:
    return value is not None and flag(value)


def word(value: Any) -> str:
    return str(value).lower()


def function(value: Any) -> Any:
    if not callable(value):
        raise Expected("a callable")
    return value


def head(value: Any) -> Any:
    if isinstance(value, str) and value.lower() == "output":
        return "output"
    if not callable(value) or hasattr(value, "state_dict"):  # Each stage needs a module of its own.
        raise Expected(
            "'output', or a function from the input's shape and the output's size to a new module"
        )
    return value


def path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise Expected("a path")
    return os.fsdecode(value)


def betas(value: Any) -> tuple[float, float]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise Expected("a pair of numbers")
    return fraction(value[0]), fraction(value[1])


def ratios(value: Any) -> str | tuple[float, ...]:
    if isinstance(value, str) and value.lower() == "auto":
        return "auto"
    given = value.tolist() if hasattr(value, "tolist") else value
    is_list = isinstance(given, tuple | list | range)
    are_shares = is_list and all(_is_number(x) and _is_finite(x) and x >= 0 for x in given)
    if not (are_shares and any(given)):
        raise Expected("'auto', or a number for each process, none below 0 and not all 0")
    return tuple(map(float, given))


def schedule(value: Any) -> Any:
    if isinstance(value, str) and value.lower() in ("cosine", "plateau"):
        return value.lower()
    if not callable(value):
        raise Expected("'cosine', 'plateau' or a callable from the update count to a factor")
    return value


def interval(value: Any) -> int | float:
    """Check an interval, and keep its type: an int means epochs, and a float minutes."""
    amount = non_negative(value)
    return int(amount) if isinstance(value, numbers.Integral) else float(amount)


def average(value: Any) -> float:
    if value is None or isinstance(value, bool | np.bool_):
        return 0.999 if value else 0.0
    return float(real("True, False, or at least 0 and below 1", lambda x: 0 <= x < 1)(value))


def seconds(value: Any) -> float:
    found = parse_seconds(value) if isinstance(value, str) else value
    return float(real("seconds above 0, or text such as '10min'", lambda x: x > 0)(found))


def by_pattern(check: Check) -> Check:
    def check_all(value: Any) -> dict[str, float]:
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise Expected("a dict such as {'hid*:out': 0.1}")
        return {pattern: check(level) for pattern, level in value.items()}

    return lambda value: {} if value is None else check_all(value)


def rates(value: Any) -> float | dict[str, float]:
    if not isinstance(value, Mapping):
        return non_negative(value)  # type: ignore[no-any-return]
    if not (value and all(isinstance(key, str) for key in value)):
        raise Expected("a number, or a dict such as {'out': 1e-3, '*': 1e-4}")
    return {pattern: non_negative(rate) for pattern, rate in value.items()}


def penalty_by_pattern(value: Any) -> tuple[str, float] | None:
    """Return a pattern, which is empty for the hidden layers, and a strength."""
    given = value if isinstance(value, Mapping) else {"weight": value or 0}
    pattern = given.get("pattern", "")
    if not ({"weight"} <= given.keys() <= {"weight", "pattern"} and isinstance(pattern, str)):
        raise Expected("a number, or a dict such as dict(weight=0.1, pattern='hid1:out')")
    return (pattern, weight) if (weight := non_negative(given["weight"])) else None


def patterns(value: Any) -> tuple[str, ...]:
    given = [value] if isinstance(value, str) else value
    if not (
        isinstance(given, list | tuple | set) and given and all(isinstance(x, str) for x in given)
    ):
        raise Expected("a list of layers' names or patterns, such as ['hid3', 'out']")
    return tuple(sorted(given))


def class_weight(value: Any) -> str | tuple[tuple[Any, float], ...]:
    """Return "balanced", or pairs of a label, as JSON can hold it, and a weight."""
    if isinstance(value, str) and value.lower() == "balanced":
        return "balanced"
    if not hasattr(value, "items"):
        raise Expected("'balanced', or a dict from labels to weights")
    pairs = []
    for label, weight in value.items():
        label = label.item() if isinstance(label, np.generic) else label
        label = label.decode("utf-8", "surrogateescape") if isinstance(label, bytes) else label
        pairs.append((label, non_negative(weight)))
    return tuple(sorted(pairs, key=repr))


def metrics(value: Any) -> dict[str, Callable[..., Any]]:
    scores = {} if value is None else value
    is_dict = isinstance(scores, Mapping)
    if not (is_dict and all(isinstance(name, str) and callable(x) for name, x in scores.items())):
        raise Expected("a dict from names to functions of y_true and y_pred")
    if not {"loss", "err", "acc"}.isdisjoint(scores):
        raise Expected("a dict with other names than 'loss', 'err' and 'acc', which are taken")
    return dict(scores)


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise Expected("a name")
    return value


def monitors(value: Any) -> tuple[tuple[str, float], ...]:
    """Return pairs of a pattern and a level. The caller may give several levels for a pattern."""
    try:
        pairs = list(value.items() if isinstance(value, Mapping) else value or ())
        return tuple(
            (pattern + "", finite(level))
            for pattern, levels in pairs
            for level in (levels if isinstance(levels, tuple | list) else [levels])
        )
    except (TypeError, ValueError, Expected):
        raise Expected("a dict such as {'hid*:out': 0.1} or {'hid1:out': (-0.9, 0.9)}") from None


def keyword_dicts(value: Any) -> tuple[dict[str, Any], ...]:
    if not isinstance(value, tuple | list) or not all(isinstance(v, Mapping | None) for v in value):
        raise Expected("a list with one dict of options per stage")
    return tuple(dict(item or {}) for item in value)


def seed(value: Any) -> int:
    """Return a seed: a new one for ``None``, or one from a copy of a NumPy generator."""
    if value is None:
        return secrets.randbits(63)
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return int.from_bytes(copy.deepcopy(value).bytes(8), "big")
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise Expected("a whole number, a NumPy generator or None")
    return int(value)


def size_in_bytes(value: Any) -> int:
    size = parse_bytes(value) if isinstance(value, str) else value
    return int(real("a number of bytes, or text such as '4GB' or '1.5GiB'", lambda v: v >= 1)(size))


def offload(value: Any) -> str:
    if isinstance(value, str) and value.lower() in ("cpu", "disk"):
        return value.lower()
    if value is not False:
        raise Expected("False, 'cpu' or 'disk'")
    return "device"


def folder(value: Any) -> Path:
    found = Path(os.path.expanduser(path(value))).absolute()
    if not (os.path.isdir(found) and os.access(found, os.W_OK)):
        raise Expected("a folder that exists and can be written to")
    return found


def precision(value: Any) -> str:
    return "full" if value is None else str(one_of("full", "tf32", "bf16", "fp16")(value))
