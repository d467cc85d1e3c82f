"""Sends the plain ``nn.Linear`` children of a caller's module through ``product``, until undone."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import devices, torch_internals
from ..native.cpu import ThinProducts
from ..network.modules.linear import can_factor, factored_linear, linear_weight
from ..storage.product import Matrix
from ..storage.store import Place, Store
from .growing import GrowingGradient

Thin = Callable[[Tensor], ThinProducts | None]
"""Gives the thin products that serve a weight, if any do."""


class _Weight(Matrix):
    """A caller's ``nn.Linear`` weight as a ``Matrix``.

    It records factors only in a backward pass that would have given the parameter a gradient, and
    not in one that asks for the input's alone.
    """

    def __init__(self, gradient: GrowingGradient, watch: "_ResetWatch", thin: Thin) -> None:
        weight = self._parameter = gradient.weight
        self._watch = watch
        values = Store(weight.detach(), Place(weight.device))
        super().__init__(values, gradient.tile_elements, gradient, thin(weight))

    def anchor(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._parameter.view_as(self._parameter)

    def is_gradient_wanted(self, node: Any) -> bool:
        is_wanted: bool = torch_internals.will_backward_reach(node.next_functions[1][0])
        if is_wanted := is_wanted and self._parameter.requires_grad:
            self._watch.before_recording()
        return is_wanted


class _ResetWatch:
    """Notices a ``zero_grad`` from outside the module, since all other gradients are then gone.

    Only this optimizer's parameters count: another one may clear its own at any time.
    """

    def __init__(
        self, params: Iterable[Tensor], gradients: Mapping[Tensor, GrowingGradient]
    ) -> None:
        self._params, self._gradients = params, gradients
        self._seen: list[tuple[Tensor, weakref.ref[Tensor]]] = []
        self._task: int | None = None

    def before_recording(self) -> None:
        if (task := torch_internals.current_backward_id()) != self._task:
            self._task = task
            self._clear_if(p.grad is None or p.grad is not old() for p, old in self._seen)
            torch_internals.after_this_backward(self._note_gradients)

    def before_step(self) -> None:
        self._clear_if(param.grad is None for param, _ in self._seen)

    def _note_gradients(self) -> None:
        found = ((param, param.grad) for param in self._params if param.grad is not None)
        # Autograd adds to these in place, so a new tensor there means that the old was dropped.
        self._seen = [(p, weakref.ref(g)) for p, g in found if not (g.requires_grad or g.is_sparse)]

    def _clear_if(self, are_gone: Iterable[bool]) -> None:
        if self._seen and all(are_gone):
            for gradient in self._gradients.values():
                gradient.clear()
        self._seen = []


class _Override:
    """Replaces a method on one module. A copy of the module has the plain method again."""

    def __init__(self, owner: nn.Module, name: str, function: Callable[..., Any]) -> None:
        self.owner, self.name, self.function = owner, name, function
        vars(owner)[name] = self

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.function(*args, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.owner, self.name)  # Looked up before the copy has any attributes.

    @property
    def is_in_place(self) -> bool:
        return vars(self.owner).get(self.name) is self


def _is_replaceable(owner: nn.Module, name: str) -> bool:
    own = vars(owner).get(name)
    is_copied = getattr(own, "__func__", None) is getattr(type(owner), name)
    return own is None or isinstance(own, _Override) or is_copied


class _Forward(_Override):
    """The ``forward`` of an ``nn.Linear`` whose gradient is factored."""

    def __init__(
        self, linear: Any, gradient: GrowingGradient, watch: "_ResetWatch", thin: Thin
    ) -> None:
        self.gradient = gradient
        function = torch.compiler.disable(functools.partial(_linear, linear, gradient, watch, thin))
        super().__init__(linear, "forward", function)


def _linear(
    linear: nn.Linear, gradient: GrowingGradient, watch: _ResetWatch, thin: Thin, input: Tensor
) -> Tensor:
    weight, half = linear.weight, devices.autocast_dtype(input.device)
    half = half if weight.dtype == torch.float32 else None
    is_ours = weight is gradient.weight and torch.is_grad_enabled() and can_factor(weight)
    is_ours &= not torch_internals.accumulation_hooks(weight)
    is_usual = input.layout == torch.strided and not input.is_nested and input.numel() > 0
    fits = is_usual and input.shape[-1:] == weight.shape[1:] and input.device == weight.device
    if not (is_ours and fits and (half or input.dtype == weight.dtype)):
        return nn.Linear.forward(linear, input)  # It also has the better words for a misfit.
    dtype = half or weight.dtype
    return factored_linear(input, _Weight(gradient, watch, thin), linear.bias, dtype, dtype)


def _forwards_in(module: nn.Module) -> list[_Forward]:
    found = (vars(part).get("forward") for part in module.modules())
    return [forward for forward in found if isinstance(forward, _Forward)]


def _zero_grad(module: nn.Module, set_to_none: bool = True) -> None:
    type(module).zero_grad(module, set_to_none)
    for forward in _forwards_in(module):
        forward.gradient.clear()


class LinearPatcher:
    """Overrides ``forward`` on a module's plain ``nn.Linear`` children, and holds their gradients.

    It refers to no optimizer, so that dropping one can undo it.
    """

    def __init__(
        self, module: nn.Module, new_gradient: Callable[[Tensor], GrowingGradient], thin: Thin
    ) -> None:
        self._module, self._thin, self._new_gradient = module, thin, new_gradient
        self.gradients: dict[Tensor, GrowingGradient] = {}
        self._params: set[Tensor] = set()
        self.watch = _ResetWatch(self._params, self.gradients)
        self._forwards: list[_Forward] = []

    def take(self, params: Collection[Tensor]) -> None:
        """Patch the layers whose weights are among ``params``."""
        self._params.update(params)
        new = set(params) - self.gradients.keys()
        for linear in self._module.modules():
            weight = linear_weight(linear)
            if weight is not None and weight in new and _is_replaceable(linear, "forward"):
                gradient = self.gradients.setdefault(weight, self._new_gradient(weight))
                self._forwards.append(_Forward(linear, gradient, self.watch, self._thin))
        for part in self._module.modules():
            if _forwards_in(part) and _is_replaceable(part, "zero_grad"):
                _Override(part, "zero_grad", functools.partial(_zero_grad, part))

    def biases(self) -> dict[Tensor, Tensor]:
        """Return the bias of each patched weight, where the two are only used together."""
        pairs = {(x.gradient.weight, x.owner.bias) for x in self._forwards}
        uses = Counter(tensor for pair in pairs for tensor in pair)
        return {w: b for w, b in pairs if isinstance(b, Tensor) and uses[w] == uses[b] == 1}

    def name_of(self, weight: Tensor) -> str:
        return next(name for name, param in self._module.named_parameters() if param is weight)

    @property
    def is_taken_over(self) -> bool:
        return not all(forward.is_in_place for forward in self._forwards)

    def release(self) -> None:
        """Give the module its own methods back."""
        for forward in self._forwards:
            if forward.is_in_place:
                del vars(forward.owner)["forward"]
        for part in self._module.modules():
            if isinstance(vars(part).get("zero_grad"), _Override) and not _forwards_in(part):
                del vars(part)["zero_grad"]
        self.gradients.clear()
        self._params.clear()
        self._forwards = []
