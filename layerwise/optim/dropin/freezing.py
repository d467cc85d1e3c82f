"""Lets only some of a model's parameters require a gradient, so that autograd stops at them."""

import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...backend.torch_internals import tree_leaves, tree_map_only, without_reentrant_checkpoints

_LOANS = "_layerwise_loans"  # On the model, where a later optimizer and a copy find them.


class _Loan(dict[Tensor, bool]):
    """The parameters that the caller wants trained, and the ``requires_grad`` that we gave each."""

    def frozen(self) -> list[Tensor]:
        """Return those to unfreeze. If the caller has frozen even the block, as ``peft`` does with
        a whole model, they are all meant to stay fixed."""
        is_ours = any(param.requires_grad for param, flag in self.items() if flag)
        return [param for param in self if is_ours and not param.requires_grad]

    def end(self) -> None:
        _unfrozen(self.frozen())
        for param in self:
            param.grad = None
            if param.dtype == torch.float16:
                param.grad_dtype = param.dtype
        self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unfrozen, (self.frozen(),)  # A copy of the model has no optimizer to unfreeze it.


def _unfrozen(params: Iterable[Tensor]) -> _Loan:
    for param in params:
        param.requires_grad = True
    return _Loan()


def _loans(module: nn.Module, params: Collection[Tensor]) -> list[_Loan]:
    loans = (loan for each in module.modules() for loan in vars(each).get(_LOANS, ()))
    return [loan for loan in loans if not loan.keys().isdisjoint(params)]


def borrowed(module: nn.Module, params: Collection[Tensor]) -> set[Tensor]:
    """Return what an earlier optimizer of some of these parameters has frozen."""
    return {param for loan in _loans(module, params) for param in loan.frozen()}


def thaw(module: nn.Module, params: Collection[Tensor]) -> None:
    """Take these parameters from any earlier optimizer, and undo its freezing."""
    for loan in _loans(module, params):
        loan.end()


class Freezer:
    """Takes charge of ``requires_grad`` in ``params``, until ``close`` or another one does."""

    def __init__(self, module: nn.Module, params: Iterable[Tensor]) -> None:
        loan = _Loan((x, True) for x in params if x.requires_grad)
        vars(module)[_LOANS] = [*filter(None, vars(module).get(_LOANS, ())), loan]
        # A finalizer holds this object, and must not keep the weights alive.
        self._module, self._weak_loan = weakref.ref(module), weakref.ref(loan)
        self._undo, self._undo_for_block = contextlib.ExitStack(), contextlib.ExitStack()
        self._undo.enter_context(self._undo_for_block)
        self._undo.enter_context(without_reentrant_checkpoints())
        for layer in set(_input_layers(module)):
            self._undo.enter_context(layer.register_forward_pre_hook(_detach_afterwards))

    @property
    def _loan(self) -> _Loan:
        return self._weak_loan() or _Loan()

    def train_only(self, block: list[Tensor], always: Iterable[Tensor]) -> None:
        wanted = {*block, *always}
        for param in self._loan:
            self._loan[param] = param.requires_grad = param in wanted
            param.grad = None
            if param.dtype == torch.float16:  # A GradScaler refuses to unscale float16.
                param.grad_dtype = torch.float32 if param in wanted else param.dtype
        self._undo_for_block.close()
        owner = self._module()
        while owner is not None:
            self._undo_for_block.enter_context(owner.register_forward_hook(_allow_backward))
            owners = (x for x in owner.children() if set(x.parameters()).issuperset(block))
            owner = next(owners, None)

    def release(self, params: Iterable[Tensor]) -> None:
        """Leave these parameters' ``requires_grad`` as it is from now on."""
        for param in params:
            self._loan.pop(param, None)

    def close(self) -> None:
        self._undo.close()
        self._loan.end()


def _allow_backward(module: nn.Module, _: Any, output: Any) -> Any:
    """Keep ``backward`` from raising after a pass that skipped the block, as LayerDrop may."""
    # Hugging Face's outputs may also hold results of the block that the logits do not depend on.
    main = output.get("logits", output) if isinstance(output, Mapping) else output
    tensors = (x for x in tree_leaves(main) if isinstance(x, Tensor))
    if not torch.is_grad_enabled() or any(x.requires_grad for x in tensors):
        return None
    if not any(param.requires_grad for param in module.parameters()):
        return None

    def attached(x: Tensor) -> Tensor:
        is_loose = x.is_floating_point() and not x.requires_grad
        return x.detach().requires_grad_().clone() if is_loose else x

    return tree_map_only(Tensor, attached, output)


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
