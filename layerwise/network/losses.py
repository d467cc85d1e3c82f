"""Losses. Each gives unreduced values; the sum over a piece of a batch is taken in one place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from ..errors import ConfigurationError, unknown
from .layers import Output

LossFunction = Callable[[Tensor, Tensor], Tensor]


def _like(output: Output, targets: Tensor) -> Tensor:
    """Labels become one-hot rows."""
    if targets.is_floating_point():
        return targets
    return torch.zeros_like(output.value).scatter_(1, targets[:, None], 1.0)


def _cross_entropy(output: Output, targets: Tensor) -> Tensor:
    """``-log p[label]``, or ``-Σ t·log p`` where the targets are distributions."""
    if targets.is_floating_point():
        return -(targets * output.log()).sum(dim=1)
    return -output.log().gather(1, targets[:, None])[:, 0]


_BUILT_IN: dict[str, Callable[[Output, Tensor], Tensor]] = {
    "mse": lambda output, targets: mse_loss(output.value, _like(output, targets), reduction="none"),
    "mae": lambda output, targets: (output.value - _like(output, targets)).abs(),
    "xe": _cross_entropy,
}


@dataclass(frozen=True)
class Loss:
    """A built-in loss, or the caller's ``function``, of which files keep only the name."""

    name: str
    is_custom: bool = False
    function: LossFunction | None = None

    @classmethod
    def parse(cls, loss: Any) -> "Loss":
        if callable(loss):
            return cls(str(getattr(loss, "__name__", type(loss).__name__)), True, loss)
        if str(loss).lower() not in _BUILT_IN:
            raise ConfigurationError(unknown("loss", loss, _BUILT_IN))
        return cls(str(loss).lower())

    def require_function(self) -> None:
        if self.is_custom and self.function is None:
            raise ConfigurationError(
                f"this model was trained with the callable loss {self.name!r}, and files hold no "
                "code. Give it again with set_loss(...)."
            )

    def total(self, output: Output, targets: Tensor, weights: Tensor | None) -> Tensor:
        """The weighted sum of the losses. Divided by the rows or their weight, it is the mean."""
        losses = self._unreduced(output, targets)
        if weights is None:
            return losses.sum() / (losses.numel() // len(losses))
        if weights.ndim == 1:
            return (losses.reshape(len(losses), -1).mean(dim=1) * weights).sum()
        if weights.shape != losses.shape:
            raise ConfigurationError(
                f"the loss {self.name!r} gives shape {tuple(losses.shape)}, which weights of shape "
                f"{tuple(weights.shape)} do not fit. Give one weight per row."
            )
        return (losses * weights).sum()

    def couples_rows(self, outputs: Tensor, targets: Tensor) -> bool:
        """Whether the losses of these rows change when the rows are taken in two halves."""
        whole = self._unreduced(Output(outputs, outputs), targets)
        halves = zip(outputs.chunk(2), targets.chunk(2), strict=True)
        parts = [self._unreduced(Output(half, half), its_targets) for half, its_targets in halves]
        if parts[0].shape[1:] != whole.shape[1:]:
            return True
        return not torch.allclose(whole, torch.cat(parts), rtol=1e-4, atol=1e-6, equal_nan=True)

    def _unreduced(self, output: Output, targets: Tensor) -> Tensor:
        if self.function is None:
            return _BUILT_IN[self.name](output, targets)
        losses = self.function(output.value, targets)
        if not isinstance(losses, Tensor) or losses.shape[:1] != targets.shape[:1]:
            got = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses)
            raise ConfigurationError(
                f"the loss {self.name!r} must give a tensor of unreduced losses, one or more for "
                f"each of the {len(targets)} rows, but gave {got}. Leave out the mean or sum, or "
                "pass reduction='none'."
            )
        if output.value.requires_grad and not losses.requires_grad:
            raise ConfigurationError(
                f"the loss {self.name!r} has no gradient. Compute it from the output with "
                "differentiable torch operations."
            )
        return losses
