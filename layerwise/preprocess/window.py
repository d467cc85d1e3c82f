"""How a model's rows are cut from a series of frames."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..core.serialization import saved_as


@dataclass(frozen=True)
class Window:
    """A row has ``size`` frames, each of ``frame_shape``, and the next starts ``step`` later.

    Its target is the frame that lies ``lookahead`` before its last.
    """

    size: int = saved_as("size")
    step: int = saved_as("step")
    lookahead: int = saved_as("lookahead")
    is_flat: bool = saved_as("flatten")
    frame_shape: tuple[int, ...] = saved_as("frame_shape")

    def __post_init__(self) -> None:
        if not (self.step > 0 and 0 <= self.lookahead < self.size):
            raise ValueError("it has an impossible window")

    def column_names(self, of_frame: Sequence[str]) -> tuple[str, ...]:
        """Return the names of a row's columns, given those of a frame's."""
        if not self.is_flat:
            return tuple(of_frame)
        return tuple(f"{name}[{place}]" for place in range(self.size) for name in of_frame)

    def frame_names(self, of_row: Sequence[str] | None) -> list[str] | None:
        """Reverse ``column_names``."""
        if not self.is_flat:
            return list(of_row) if of_row else None
        return [name.removesuffix("[0]") for name in of_row or () if name.endswith("[0]")] or None
