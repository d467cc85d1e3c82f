"""Gives torch's own losses what they document, wherever a caller's loss calls them.

A callable gets the network's output, which may be probabilities with the classes last. torch's
losses of classification want logits or logarithms, with the classes on axis 1.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..errors import warn

# The losses that take logits or logarithms, by the activation that they would apply or undo.
_AFTER_SOFTMAX = {F.cross_entropy, F.nll_loss, F.kl_div, F.multi_margin_loss}
_AFTER_LOGISTIC = {F.binary_cross_entropy_with_logits, F.multilabel_soft_margin_loss}
_ON_LOGARITHMS = {F.nll_loss, F.kl_div}
_WITH_CLASSES_SECOND = {F.cross_entropy, F.nll_loss}
_AFTER: dict[str, set[Any]] = {
    "softmax": _AFTER_SOFTMAX,
    "logistic": _AFTER_LOGISTIC,
}

# The names of the functions that may copy values and leave them as they are.
_COPYING = {"clone", "contiguous", "reshape", "reshape_as", "flatten", "__getitem__"}
_COPYING |= {"to", "type", "type_as", "float", "double"}

ON_ANY_SCALE = {F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss}
ON_OWN_SCALE = {
    *_AFTER_SOFTMAX,
    *_AFTER_LOGISTIC,
    *(F.binary_cross_entropy, F.poisson_nll_loss, F.soft_margin_loss, F.hinge_embedding_loss),
}
"""The losses whose targets are probabilities, counts or signs, and cannot be standardized."""


class TorchLossInputs(TorchFunctionMode):
    """Converts ``output``, or a view or copy of it, on its way into one of torch's losses.

    ``activation`` gave it, from the ``logits`` if those are at hand. ``called`` gathers every torch
    function that ran.
    """

    def __init__(self, output: Tensor, activation: str, logits: Tensor | None = None) -> None:
        super().__init__()
        self._output, self._activation, self._logits = output, activation, logits
        self._storages = [output.untyped_storage()]
        self.called: set[Callable[..., Any]] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.called.add(func)
        if func in ON_OWN_SCALE and args and self._is_output(args[0]):
            given, targets, *rest = args
            scores = self._converted(func, given)
            if func in _WITH_CLASSES_SECOND and given is self._output and given.ndim > 2:
                scores = scores.movedim(-1, 1)
                targets = targets.movedim(-1, 1) if targets.is_floating_point() else targets
            args = scores, targets, *rest
        elif func in _AFTER.get(self._activation, ()) and not self._has_taken_logarithms():
            warn(
                f"the loss changes the output, which is probabilities, and gives it to torch's "
                f"{func.__name__}, which takes logits or logarithms. Take its logarithm first, or "
                "give the loss the values before the activation, with output_name='NAME:pre'."
            )
        result = func(*args, **kwargs or {})
        is_copy = getattr(func, "__name__", "") in _COPYING and isinstance(result, Tensor)
        if is_copy and args and self._is_output(args[0]):
            self._storages.append(result.untyped_storage())
        return result

    def _is_output(self, value: object) -> bool:
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return False
        return any(value.untyped_storage() is storage for storage in self._storages)

    def _has_taken_logarithms(self) -> bool:
        names = {getattr(function, "__name__", "") for function in self.called}
        return not names.isdisjoint(("log", "log1p", "logit", "special_logit"))

    def _converted(self, loss: Callable[..., Any], given: Tensor) -> Tensor:
        if loss not in _AFTER.get(self._activation, ()):
            return given
        logits, limits = self._logits if given is self._output else None, torch.finfo(given.dtype)
        if self._activation == "logistic":
            return given.logit(limits.eps) if logits is None else logits
        if logits is None:  # The logarithms serve as logits too.
            return given.clamp(min=limits.tiny).log()
        return logits.log_softmax(dim=-1) if loss in _ON_LOGARITHMS else logits
