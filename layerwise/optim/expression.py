"""Elementwise expressions, in which the update is stated once for all back ends.

``kernels/operators.py`` runs them with torch, and ``c_lines`` prints them as C and CUDA C.
"""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Expr:
    """An operation on ``args``, or a leaf. ``value`` is a constant's value or a leaf's index."""

    op: str
    args: tuple["Expr", ...] = ()
    value: float = 0

    @property
    def is_scalar(self) -> bool:
        return self.op in ("scalar", "constant")

    def __add__(self, other: "Expr | float") -> "Expr":
        return _commutative("add", self, other)

    def __sub__(self, other: "Expr | float") -> "Expr":
        return _operation("sub", self, other)

    def __mul__(self, other: "Expr | float") -> "Expr":
        return _commutative("mul", self, other)

    def __truediv__(self, other: "Expr") -> "Expr":
        if self.is_scalar:
            return _operation("reciprocal", other) * self
        return _operation("div", self, other)


GRADIENT = Expr("gradient")
UNIT_SCALE = Expr("unit_scale")
"""One factor for each row."""

Assignments = Mapping[Expr, Expr]
"""The new value of each array, all computed from the old ones."""


def array(index: int) -> Expr:
    """Return the leaf for an array. Array 0 is the weights, and the others are their state."""
    return Expr("array", value=index)


def scalar(index: int) -> Expr:
    """Return the leaf for a number that may change from one update to the next."""
    return Expr("scalar", value=index)


def _operation(op: str, first: Expr, *others: Expr | float) -> Expr:
    assert not first.is_scalar, "arithmetic on scalars alone belongs in the rule's scalars()"
    rest = (x if isinstance(x, Expr) else Expr("constant", value=x) for x in others)
    return Expr(op, (first, *rest))


def _commutative(op: str, left: Expr, right: Expr | float) -> Expr:
    """Return the operation with a scalar operand in second place, as torch requires."""
    if left.is_scalar and isinstance(right, Expr):
        return _operation(op, right, left)
    return _operation(op, left, right)


def sqrt(x: Expr) -> Expr:
    return _operation("sqrt", x)


def sign(x: Expr) -> Expr:
    return _operation("sign", x)


def maximum(x: Expr, least: Expr | float) -> Expr:
    return _operation("maximum", x, least)


def minimum(x: Expr, most: Expr | float) -> Expr:
    return _operation("minimum", x, most)


def clamp(x: Expr, least: Expr, most: Expr) -> Expr:
    return _operation("clamp", x, least, most)


def lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    """``start + weight * (end - start)``"""
    return _operation("lerp", start, end, weight)


def hardshrink(x: Expr, limit: float) -> Expr:
    """0 where the magnitude is at most ``limit``."""
    return _operation("hardshrink", x, limit)


# ``native/common.h`` defines real, ROOT, ABS, MULADD, larger and smaller.
_IN_C = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "reciprocal": "1 / {0}",
    "sqrt": "ROOT({0})",
    "sign": "({0} > 0 ? (real)1 : (real)0) - ({0} < 0 ? (real)1 : (real)0)",
    "maximum": "larger({0}, {1})",
    "minimum": "smaller({0}, {1})",
    "clamp": "smaller(larger({0}, {1}), {2})",
    "lerp": "MULADD({2}, {1}, MULADD(-{2}, {0}, {0}))",  # A weight of 1 gives the end exactly.
    "add_product": "MULADD({1}, {2}, {0})",
    "sub_product": "MULADD(-{1}, {2}, {0})",
    "product_sub": "MULADD({1}, {2}, -{0})",
    "hardshrink": "ABS({0}) <= {1} ? (real)0 : {0}",
}
_LEAVES_IN_C = {
    "gradient": "gradient",
    "unit_scale": "unit_scale",
    "array": "array{0}[at]",
    "scalar": "scalars[{0}]",
    "constant": "(real){0!r}",
}


def _contracted(node: Expr) -> tuple[str, tuple[Expr, ...]]:
    """Fuse a multiplication with the addition that follows it, where there is one.

    A compiler might fuse differently in a loop's tail than in its body, and so round differently.
    """
    if node.op in ("add", "sub"):
        left, right = node.args
        if right.op == "mul":
            return f"{node.op}_product", (left, *right.args)
        if left.op == "mul":
            return "add_product" if node.op == "add" else "product_sub", (right, *left.args)
    return node.op, node.args


def c_lines(results: Mapping[str, Expr]) -> str:
    """Return C statements that compute all the results, and then assign each to its name."""
    names: dict[Expr, str] = {}
    lines = []

    def name_of(node: Expr) -> str:
        if node not in names:
            if node.args:
                op, args = _contracted(node)
                text = _IN_C[op].format(*map(name_of, args))
            else:
                text = _LEAVES_IN_C[node.op].format(node.value)
            names[node] = f"t{len(names)}"
            lines.append(f"const real {names[node]} = {text};")
        return names[node]

    stores = [f"{target} = {name_of(node)};" for target, node in results.items()]
    return " ".join([*lines, *stores])


def c_assignments(assignments: Assignments) -> str:
    return c_lines({_LEAVES_IN_C["array"].format(x.value): new for x, new in assignments.items()})
