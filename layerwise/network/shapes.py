"""Shapes of one row. Features or channels come last, and ``None`` is an axis of any length."""

import math
from collections.abc import Sequence

from ..core.errors import ConfigurationError

Shape = tuple[int | None, ...]
Fixed = tuple[int, ...]


def width(shape: Shape) -> int:
    """Return the size of the last axis."""
    assert shape[-1] is not None
    return shape[-1]


def fixed(shape: Shape) -> Fixed:
    """Return the shape of a layer's input, or raise if it has an axis of any length."""
    if None in shape:
        raise ConfigurationError(
            f"its input, {describe(shape)}, has an axis of any length. Give the first layer its "
            "whole shape, as in (50, 8) or (28, 28, 1), or average that axis away with 'pool'."
        )
    return tuple(size or 0 for size in shape)


def elements(shape: Shape) -> int:
    return math.prod(fixed(shape))


def shared_axes(shapes: Sequence[Shape]) -> Shape:
    """Return the axes before the last, or raise if a layer's inputs differ in them."""
    if len({shape[:-1] for shape in shapes}) > 1:
        raise ConfigurationError(
            f"its inputs, {' and '.join(map(describe, shapes))}, may differ only in their last "
            "axis. Flatten, pool or reshape one of them."
        )
    return shapes[0][:-1]


def fits(shape: Fixed, pattern: Shape) -> bool:
    """Return whether ``shape`` has no empty axis and matches ``pattern``."""
    return len(shape) == len(pattern) and all(
        size > 0 and wanted in (size, None) for size, wanted in zip(shape, pattern, strict=True)
    )


def describe(shape: Shape) -> str:
    """Return the shape as text, with the rows, as in ``(rows, any, 8)``."""
    sizes = ", ".join(str(size or "any") for size in shape)
    return f"(rows, {sizes})" if shape else "(rows,)"
