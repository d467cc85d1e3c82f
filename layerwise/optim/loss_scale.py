"""Keeps fp16 gradients in range: the loss is multiplied by a factor that adapts to overflows."""

from dataclasses import dataclass

from ..core.serialization import saved_as

_GROWTH_INTERVAL = 2000
_LARGEST = 2.0**24
_MAX_SKIPS_IN_A_ROW = 25  # Enough for the factor to fall from the largest to 1.


@dataclass
class LossScale:
    """The factor on an fp16 loss, which adapts as that of ``torch.amp.GradScaler`` does."""

    factor: float = saved_as("factor")
    updates_in_a_row: int = saved_as("updates_in_a_row", 0)
    skips_in_a_row: int = saved_as("skips_in_a_row", 0)

    @classmethod
    def for_batch(cls, output_elements: int) -> "LossScale":
        """Return a first scale that about cancels the loss's division by the size of the batch.

        A larger one would overflow, and the first updates would be skipped.
        """
        return cls(2.0 ** min(16, output_elements.bit_length() + 3))

    def update(self, is_finite: bool, is_loss_finite: bool = True) -> bool:
        """Adapt to a batch's outcome, and say whether another batch is worth trying.

        The factor is not lowered if the loss itself overflowed, since it has no effect on the
        forward pass. It never falls below 1, which would only round small gradients to zero.
        """
        self.skips_in_a_row = 0 if is_finite else self.skips_in_a_row + 1
        if is_finite:
            self.updates_in_a_row += 1
            if self.updates_in_a_row % _GROWTH_INTERVAL == 0:
                self.factor = min(2 * self.factor, _LARGEST)
        elif is_loss_finite:
            self.factor, self.updates_in_a_row = max(1.0, self.factor / 2), 0
        return self.skips_in_a_row <= _MAX_SKIPS_IN_A_ROW
