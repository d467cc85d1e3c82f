"""Lets only some of a model's parameters require a gradient, so that autograd stops at them."""

import contextlib
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...backend.torch_internals import without_reentrant_checkpoints

# On the model, the names of the parameters that required a gradient. A copy of it has them too.
_TRAINABLE = "_layerwise_trainable"


def borrowed(module: nn.Module) -> set[Tensor]:
    """Return the parameters that the caller wants trained, and an earlier optimizer has frozen."""
    return {param for each in module.modules() for param in _noted(each) if not param.requires_grad}


def thaw(module: nn.Module) -> None:
    """Give the parameters the ``requires_grad`` that they had before any block was chosen."""
    for each in module.modules():
        for param in _noted(each):
            param.requires_grad = True
        vars(each).pop(_TRAINABLE, None)


def _noted(module: nn.Module) -> list[Tensor]:
    names = set(vars(module).get(_TRAINABLE, ()))
    return [x for name, x in module.named_parameters() if name in names] if names else []


class Freezer:
    """Takes charge of ``requires_grad`` in a model, until ``close`` or until another one does."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)  # A finalizer holds this object.
        self._names = [name for name, param in module.named_parameters() if param.requires_grad]
        vars(module)[_TRAINABLE] = self._names
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(without_reentrant_checkpoints())
        for layer in set(_input_layers(module)):
            self._undo.enter_context(layer.register_forward_pre_hook(_detach_afterwards))

    def train_only(self, params: Collection[Tensor]) -> None:
        module, wanted = self._module(), set(params)
        for param in module.parameters() if module is not None else ():
            param.requires_grad, param.grad = param in wanted, None
            if param.dtype == torch.float16:  # A GradScaler refuses to unscale float16.
                param.grad_dtype = torch.float32 if param in wanted else param.dtype

    def close(self) -> None:
        self._undo.close()
        if (module := self._module()) is not None and vars(module).get(_TRAINABLE) is self._names:
            self.train_only(())
            thaw(module)


def _input_layers(module: nn.Module) -> Iterator[nn.Module]:
    for each in module.modules():
        if isinstance(each, nn.Embedding):
            yield each
        with contextlib.suppress(AttributeError, NotImplementedError):
            if isinstance(found := each.get_input_embeddings(), nn.Module):  # type: ignore[operator]
                yield found


def _detach_afterwards(layer: nn.Module, _: Any) -> None:
    """Undo the hook by which transformers makes a frozen layer's output require a gradient.

    With that hook, every backward pass would go down to the inputs. Ours is added at each call, so
    that it runs last.
    """

    def detach(layer: nn.Module, _: Any, output: Any) -> Any:
        handle.remove()
        is_forced = type(output) is Tensor and output.is_leaf and output.requires_grad
        return output.detach() if is_forced else None

    handle = layer.register_forward_hook(detach)
