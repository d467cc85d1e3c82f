"""Keeps track of the loss scale that the gradients in a caller's loop hold."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge


class AppliedScale:
    """The ``factor`` on the loss from which the gradients came, or 0 if it was not scaled.

    Only backward passes change the factor. So it does not matter when the caller scales a loss or
    zeroes the gradients, nor whether they take gradients out and put them back.
    """

    def __init__(self) -> None:
        self.factor = 0.0
        # Each node is kept beside its hook, because a parameter holds its node only weakly.
        self._hooks: list[tuple[Any, Any]] = []

    def scaled(self, loss: Tensor, factor: float) -> Tensor:
        """Return ``loss * factor``. A backward pass through it sets ``factor``."""
        result = loss * factor
        if result.requires_grad:
            result.register_hook(partial(self._on_backward, factor))
        return result

    def expect_new_gradients(self, params: Iterable[Tensor]) -> None:
        """Forget the factor if the next backward pass to these parameters is not scaled."""
        if self.factor and not self._hooks:
            nodes = (get_gradient_edge(param).node for param in params if param.requires_grad)
            self._hooks = [(node, node.register_prehook(lambda _: self.forget())) for node in nodes]

    def forget(self) -> None:
        self.factor = 0.0
        while self._hooks:
            self._hooks.pop()[1].remove()

    def _on_backward(self, own: float, gradient: Tensor) -> Tensor:
        # A loss that was scaled before the last step may have another factor than the others.
        shared = own if self._hooks else self.factor or own
        self.forget()
        self.factor = shared
        return gradient if shared == own else gradient * (shared / own)
