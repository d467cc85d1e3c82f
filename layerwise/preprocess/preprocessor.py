"""The one owner of all that a model has learned about its data, apart from its weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.serialization import from_plain, saved_as, to_plain
from .classes import Classes
from .columns import Columns
from .scaling import Scale
from .window import Window

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True, kw_only=True)
class Preprocessor:
    """How the caller's data becomes the network's numbers, and how outputs are turned back.

    Inputs are matched by ``input_names``, read as their ``columns`` say if the model prepares its
    data, and then scaled. Targets are scaled, or looked up among the ``classes``. What the model
    has not learned is ``None``, and that step is skipped.

    If the output layer was taken from another model, the output ``is_borrowed``: it keeps that
    model's classes or units until training gives it new ones.
    """

    input_names: tuple[str, ...] | None = saved_as("input_names", None)
    columns: Columns | None = saved_as("columns", None)
    window: Window | None = saved_as("window", None)  # If its rows are cut from recordings.
    input_scale: Scale | None = saved_as("input_scale", None)
    target_names: tuple[str, ...] | None = saved_as("target_names", None)
    classes: Classes | None = saved_as("classes", None)
    target_scale: Scale | None = saved_as("target_scale", None)
    is_borrowed: bool = saved_as("is_borrowed", False)

    @property
    def required_names(self) -> tuple[str, ...]:
        """The names of the input columns that make a difference. A table may lack the others."""
        names, columns = self.input_names or (), self.columns
        return tuple(x for i, x in enumerate(names) if not columns or columns.each[i].is_read)

    def labels(self, count: int) -> NDArray[Any]:
        """Return the label that each of ``count`` output units stands for."""
        return self.classes.labels.copy() if self.classes else np.arange(count, dtype=np.int64)

    def with_inputs_of(self, other: "Preprocessor") -> "Preprocessor":
        """Return a copy that reads its inputs as ``other`` does."""
        names, columns, scale = other.input_names, other.columns, other.input_scale
        return replace(
            self, input_names=names, columns=columns, input_scale=scale, window=other.window
        )

    def with_names(
        self, inputs: tuple[str, ...] | None, targets: tuple[str, ...] | None
    ) -> "Preprocessor":
        """Return a copy with these names for its columns, where it has none of its own."""
        inputs, targets = self.input_names or inputs, self.target_names or targets
        return replace(self, input_names=inputs, target_names=targets)

    def without_scales(self) -> "Preprocessor":
        """Return the part of it that JSON can hold."""
        return replace(self, input_scale=None, target_scale=None)

    def describe_scaling(self) -> str:
        """Return two sentences that say how the inputs and the targets are scaled."""
        scales = self.input_scale, self.target_scale
        inputs, targets = (scale.describe() if scale else "left as they are" for scale in scales)
        return f"Inputs are {inputs}. Targets are {targets}."

    def to_saved(self) -> tuple[dict[str, Any], Arrays]:
        """Return it as JSON values and named arrays, for a file or for another process."""
        scales = {"inputs": self.input_scale, "targets": self.target_scale}
        arrays = {
            f"{side}.{name}": values
            for side, scale in scales.items()
            for name, values in (scale.to_arrays() if scale else {}).items()
        }
        return to_plain(self.without_scales()), arrays

    @classmethod
    def from_saved(cls, plain: Any, array: Callable[[str], NDArray[Any] | None]) -> "Preprocessor":
        """Reverse ``to_saved``. ``array`` returns the array with a name, if there is one."""
        return replace(
            from_plain(cls, plain),
            input_scale=Scale.from_arrays(lambda name: array(f"inputs.{name}")),
            target_scale=Scale.from_arrays(lambda name: array(f"targets.{name}")),
        )

    def require_widths(self, inputs: int, outputs: int, classes: int) -> None:
        """Raise ``ValueError`` unless it fits a net of these widths, as a damaged one may not."""
        if self.classes and len(self.classes.names) != classes:
            raise ValueError("its classes do not fit its output layer")
        if (columns := self.columns) is not None:
            has_all_names = not self.input_names or len(self.input_names) == len(columns)
            if columns.width != inputs or not has_all_names:
                raise ValueError("its columns do not fit its input layer")
        for scale, width in (self.input_scale, inputs), (self.target_scale, outputs):
            if scale and not scale.mean.shape == scale.spread.shape == (width,):
                raise ValueError("its scaling does not fit its layers")
