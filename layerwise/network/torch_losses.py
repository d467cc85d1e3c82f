"""Converts a network's output to the form that torch's losses expect, inside a callable loss.

A callable gets the network's output, which may be probabilities with the classes last. torch's
losses of classification want logits or logarithms, with the classes on axis 1.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..backend.torch_internals import version_of
from ..core.errors import ConfigurationError

# The losses that take logits or logarithms, by the activation that they would apply or undo.
_AFTER_SOFTMAX = {F.cross_entropy, F.nll_loss, F.kl_div, F.multi_margin_loss}
_AFTER_LOGISTIC = {F.binary_cross_entropy_with_logits, F.multilabel_soft_margin_loss}
_ON_LOGARITHMS = {F.nll_loss, F.kl_div}
_WITH_CLASSES_SECOND = {F.cross_entropy, F.nll_loss}
_AFTER: dict[str, set[Any]] = {
    "softmax": _AFTER_SOFTMAX,
    "logistic": _AFTER_LOGISTIC,
}

# The functions that pick, rearrange or cast values, and otherwise leave them as they are.
_REARRANGING = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel"}
_REARRANGING |= {"squeeze", "unsqueeze", "transpose", "permute", "movedim", "moveaxis", "swapaxes"}
_REARRANGING |= {"__getitem__", "narrow", "select", "chunk", "split", "unbind", "t", "__get__"}
_REARRANGING |= {"clone", "contiguous", "to", "type", "type_as", "float", "double"}
_LOGARITHMS = {"log", "log_", "log2", "log10", "log1p", "xlogy", "logit", "special_logit"}

_Picking = Callable[[Tensor], Tensor]


def names_of(functions: Iterable[object]) -> set[str]:
    return {getattr(function, "__name__", "") for function in functions}


def _not_logits(loss: Callable[..., Any]) -> ConfigurationError:
    return ConfigurationError(
        f"the loss changes the output, which is probabilities, and gives it to torch's "
        f"{loss.__name__}, which takes logits or logarithms. Take its logarithm first, or ask for "
        "the values before the activation, with output_name='NAME:pre'."
    )


class TorchLossInputs(TorchFunctionMode):
    """Converts ``output``, or a view or copy of it, on its way into one of torch's losses.

    ``output`` is the result of ``activation``, and ``logits`` is its input if that is available.
    ``called`` collects every torch function that ran. ``only_gathers`` tells whether ``nll_loss``
    is used merely to pick the labels' values.
    """

    def __init__(
        self,
        output: Tensor,
        activation: str,
        logits: Tensor | None = None,
        only_gathers: Callable[[], bool] = lambda: False,
    ) -> None:
        super().__init__()
        self._output, self._activation, self._logits = output, activation, logits
        self._only_gathers = only_gathers
        self.called: set[Callable[..., Any]] = set()
        # By id, each tensor that holds the output's values, and how it was made from the output.
        self._derived: dict[int, tuple[Tensor, int, _Picking]] = {}
        self._note(output, lambda whole: whole)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.called.add(func)
        pick, kwargs = self._picking(args[0]) if args else None, kwargs or {}
        if func in _AFTER.get(self._activation, ()) or func in _WITH_CLASSES_SECOND:
            args = self._converted(func, pick, *args)
        result = func(*args, **kwargs)
        if pick and getattr(func, "__name__", "") in _REARRANGING:

            def again(whole: Tensor) -> Any:
                return func(pick(whole), *args[1:], **kwargs)

            self._note(result, again)
        return result

    def _note(self, result: object, pick: Callable[[Tensor], Any]) -> None:
        if isinstance(result, Tensor):
            self._derived[id(result)] = result, version_of(result), pick
        for index, part in enumerate(result) if type(result) is tuple else ():
            self._note(part, lambda whole, index=index: pick(whole)[index])  # type: ignore[misc]

    def _picking(self, value: object) -> _Picking | None:
        found = self._derived.get(id(value))
        return found[2] if found and version_of(found[0]) == found[1] else None

    def _converted(
        self, loss: Callable[..., Any], pick: _Picking | None, given: Tensor, *rest: Any
    ) -> tuple[Any, ...]:
        scores, (targets, *others) = given, rest
        if loss in _AFTER.get(self._activation, ()):
            is_changed = not pick and given.requires_grad
            is_changed = is_changed and names_of(self.called).isdisjoint(_LOGARITHMS)
            if (pick or is_changed) and not (loss is F.nll_loss and self._only_gathers()):
                if not pick:
                    raise _not_logits(loss)
                scores = pick(self._scores_for(loss))
        if loss in _WITH_CLASSES_SECOND and given is self._output and given.ndim > 2:
            scores = scores.movedim(-1, 1)
            targets = targets.movedim(-1, 1) if targets.is_floating_point() else targets
        return scores, targets, *others

    def _scores_for(self, loss: Callable[..., Any]) -> Tensor:
        output, logits, limits = self._output, self._logits, torch.finfo(self._output.dtype)
        if self._activation == "logistic":
            return output.logit(limits.eps) if logits is None else logits
        if logits is None:  # The logarithms serve as logits too.
            return output.clamp(min=limits.tiny).log()
        return logits.log_softmax(dim=-1) if loss in _ON_LOGARITHMS else logits
