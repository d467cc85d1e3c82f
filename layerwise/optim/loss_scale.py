"""Keeps fp16 gradients in range: the loss is multiplied by a factor that adapts to overflows."""

from dataclasses import dataclass

_GROWTH_INTERVAL = 2000
_LARGEST = 2.0**24
# By then the factor has shrunk a millionfold, so it is not the cause.
_MOST_SKIPS_IN_A_ROW = 20


@dataclass
class LossScale:
    factor: float
    updates_in_a_row: int = 0
    skips_in_a_row: int = 0

    @classmethod
    def for_batch(cls, output_elements: int) -> "LossScale":
        """Undoes the division by the batch's size, so that the first updates are not skipped."""
        return cls(2.0 ** min(16, output_elements.bit_length() + 3))

    def note_update(self) -> None:
        self.updates_in_a_row, self.skips_in_a_row = self.updates_in_a_row + 1, 0
        if self.updates_in_a_row % _GROWTH_INTERVAL == 0:
            self.factor = min(2 * self.factor, _LARGEST)

    def note_overflow(self) -> bool:
        """Halve the factor, and say whether another try is worthwhile."""
        self.updates_in_a_row, self.skips_in_a_row = 0, self.skips_in_a_row + 1
        self.factor /= 2
        return self.skips_in_a_row <= _MOST_SKIPS_IN_A_ROW and self.factor >= 1 / _LARGEST
