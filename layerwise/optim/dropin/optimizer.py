"""``Optimizer``: our gradient forms, rules and offload behind torch's optimizer interface."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...backend import device_memory, devices, replay
from ...backend.native.cpu import ThinProducts
from ...backend.native.templates import C_TYPES, is_plain
from ...backend.torch_internals import let_step_unscale, never_compiled
from ...core.errors import ConfigurationError, DivergenceError
from ...core.serialization import from_plain, to_plain
from ...options import checks
from ...options.groups import Clipping, Memory, Penalties, StageOptions
from ...options.help import with_options
from ...options.keywords import OptimizerKeywords, Unpack
from ...storage.store import Place
from .. import kernels
from ..formula import Formula
from ..loss_scale import LossScale
from ..rules import RULES
from ..state import BUNDLE_ELEMENTS
from .growing import Growth
from .loading import checked_state
from .param_groups import (
    OPTION_NAMES,
    as_group,
    checked_group,
    module_and_params,
    note_rate,
    parse_options,
)
from .patching import LayerPatcher, undo
from .scaling import AppliedScale
from .state import offload_place, slot_store, store_over
from .update import Update

_FIRST_LOSS_SCALE = 2.0**16
# With offload, the parameters are cut into at least this many tiles, to keep each tile small.
_MIN_OFFLOADED_TILES = 128


class Optimizer(torch.optim.Optimizer):
    """A ``torch.optim.Optimizer`` with factored gradients and offload, for your loop or a trainer.

    The weight of each plain ``nn.Linear``, ``nn.Embedding`` and GPT-2 ``Conv1D`` gets a ``.grad``
    that holds only its factors. Norms, scaling and zeroing keep the factors, and any other use
    makes it dense. Unlike torch's optimizers, :meth:`step` clears the gradients.

    Example::

        optimizer = layerwise.Optimizer(module.parameters(), "adamw", lr=1e-3)
        for x, y in loader:
            torch.nn.functional.mse_loss(module(x), y).backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
    """

    @with_options(RULES, names=OPTION_NAMES)
    def __init__(
        self,
        module: nn.Module | Iterable[Any] | None = None,
        algo: str | None = None,
        *,
        params: Iterable[Any] | None = None,
        param_groups: Iterable[Any] | None = None,
        **options: Unpack[OptimizerKeywords],
    ) -> None:
        """Take over the layers that own these parameters, until :meth:`close`.

        The first argument may be a module, and ``param_groups`` can then select some of its
        parameters. It may also be parameters or groups, as for torch's optimizers, and can then
        be passed as ``params``.
        ``algo`` names the update rule: by default "rmsprop" for a module, and "adamw" otherwise.
        ``lr`` and ``eps`` are other names for ``learning_rate`` and ``rms_regularizer``.
        Given parameters, "adam" and "adamw" have torch's default rate, 1e-3, and ``weight_decay``
        is torch's under every rule.
        """
        module, given = module_and_params(module, params, param_groups)
        if algo is None:
            algo = "adamw" if module is None else "rmsprop"
        self._options = parse_options(algo, OptimizerKeywords(**options), module is not None)
        thin_for = partial(_thin_products, Formula.of_stage(self._options), self._options.memory)
        self._layers = LayerPatcher(module, thin_for)
        self._unpatch = weakref.finalize(self, undo, self._layers.overrides)
        self._loss_scale: LossScale | None = None
        self._applied_scale = AppliedScale()
        self._next_max_norm = 0.0  # What clip_grad_norm_() has set for the next step.
        self._has_implicit_group = self._is_built = False
        super().__init__(given, as_group(self._options.rule, self._options.optimizer))
        self._tile_elements = _tile_elements(list(self._params()), self._options.memory)
        self._patch_layers_of(self._params())
        self._has_implicit_group = module is not None and params is param_groups is None
        self._is_built = True
        if module is not None:  # A GradScaler then calls step() after an overflow, to clear it.
            let_step_unscale(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. If only a module was given, its parameters leave the first group."""
        self._require_open()
        group = checked_group(self._options.rule, self._options.optimizer, param_group)
        given = group["params"]
        given = given.parameters() if isinstance(given, nn.Module) else given
        group["params"] = given if isinstance(given, Tensor | set) else list(given)
        if self._has_implicit_group:
            moved = {given} if isinstance(given, Tensor) else set(group["params"])
            first = self.param_groups[0]
            first["params"] = [param for param in first["params"] if param not in moved]
        super().add_param_group(group)
        if self._is_built:
            self._patch_layers_of(self.param_groups[-1]["params"])

    @never_compiled
    def scale(self, loss: Tensor) -> Tensor:
        """Multiply an fp16 loss by the loss scale, as a ``GradScaler`` would.

        Call ``scale(loss).backward()``. ``step`` undoes the factor; if the gradient overflowed, it
        skips the update and lowers the factor.
        """
        self._loss_scale = self._loss_scale or LossScale(_FIRST_LOSS_SCALE)
        return self._applied_scale.scaled(loss, self._loss_scale.factor)

    @never_compiled
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Return the norm of all gradients together. The next ``step`` clips it to ``max_norm``."""
        is_limited = max_norm != math.inf
        limit = checks.checked("max_norm", max_norm, checks.positive) if is_limited else 0.0
        self._next_max_norm = limit
        options = replace(self._options, clipping=Clipping(), penalties=Penalties())
        if not (update := self._new_update(options, 1.0)):
            return torch.zeros(())
        norm = update.gradient_norm() / (self._applied_scale.factor or 1.0)
        return torch.tensor(norm, dtype=torch.float64)

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient, and clear all gradients.

        Raises ``DivergenceError``, with nothing changed, if a gradient is not finite.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            note_rate(group)
        options = self._options
        if self._next_max_norm:
            clipping = replace(options.clipping, max_global_norm=self._next_max_norm)
            options = replace(options, clipping=clipping)
        if update := self._new_update(options, self._scale_of_gradients()):
            is_finite = not getattr(self, "found_inf", 0) and update.run()
            self._adapt_scale_or_raise(is_finite)
        self._end_step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._next_max_norm = 0.0
        self._applied_scale.expect_new_gradients(self._params())

    def close(self) -> None:
        """Free the state and the gradients, and give the layers their own ``forward`` back."""
        self._unpatch()
        self._layers.forget()
        self._end_step()
        self.state.clear()
        for device in {param.device for param in self._params()}:
            device_memory.empty_cache(device)

    def __enter__(self) -> "Optimizer":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        raise ConfigurationError(
            "an Optimizer belongs to its module; save or copy its state_dict()."
        )

    def state_dict(self) -> dict[str, Any]:
        scale = to_plain(self._loss_scale)
        return super().state_dict() | {"algo": self._options.rule, "loss_scale": scale}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this rule or, under "adam" and "adamw", one of torch's Adam or AdamW.

        The state is copied straight to where ``offload`` puts it. A state that does not fit
        raises ``CheckpointError``, and changes nothing.
        """
        rule, name_of = self._options.rule, self._layers.name_of
        groups, states = checked_state(state_dict, rule, self.param_groups, name_of)
        scale = state_dict.get("loss_scale")
        self._loss_scale = scale and from_plain(LossScale, scale)
        super().load_state_dict({"state": {}, "param_groups": groups})
        for param, state in states.items():
            own = self.state[param] = {"step": int(state["step"])}
            place = offload_place(self._options.memory, param.device)
            for slot in state.keys() - {"step"}:
                slot_store(param, own, place, slot).fill(store_over(state[slot]))

    def _end_step(self) -> None:
        self._applied_scale.forget()
        self.zero_grad()

    def _patch_layers_of(self, params: Iterable[Tensor]) -> None:
        place_for = partial(offload_place, self._options.memory)
        needs_factors = RULES[self._options.rule].needs_factors
        self._layers.patch(params, Growth(place_for, self._tile_elements, needs_factors))

    def _params(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def _require_open(self) -> None:
        if not self._unpatch.alive:
            raise ConfigurationError("this Optimizer is closed; make a new one.")

    def _new_update(self, options: StageOptions, loss_scale: float) -> Update | None:
        """Return the update of the parameters that have a gradient, or ``None`` if none has."""
        self._require_open()
        params = [param for param in self._params() if param.grad is not None and param.numel()]
        if not params:
            return None
        return Update(self, params, self._layers, options, self._tile_elements, loss_scale)

    def _scale_of_gradients(self) -> float:
        """Return the loss scale that the gradients still hold.

        While a ``GradScaler`` calls ``step``, it sets ``found_inf`` and ``grad_scale`` here.
        """
        if not hasattr(self, "found_inf"):
            return self._applied_scale.factor or 1.0
        scale = getattr(self, "grad_scale", None)  # There is none after ``unscale_``.
        return 1.0 if scale is None else float(scale)

    def _adapt_scale_or_raise(self, is_finite: bool) -> None:
        """Tell the loss scale how the step went. Raise for an overflow that no scale can mend."""
        is_scaled = self._applied_scale.factor or hasattr(self, "found_inf")
        if is_scaled and not self._loss_scale:
            self._loss_scale = LossScale(_FIRST_LOSS_SCALE)
        can_go_on = is_finite
        if self._loss_scale and (is_scaled or is_finite):
            can_go_on = self._loss_scale.update(is_finite)
        if not can_go_on:
            self._end_step()
            raise DivergenceError(
                "a gradient overflowed or is NaN, so no weight was changed. Lower the learning "
                "rate, or under fp16 call optimizer.scale(loss).backward()."
            )


def _thin_products(formula: Formula, options: Memory, weight: Tensor) -> ThinProducts | None:
    is_supported = weight.is_cpu and weight.dtype in C_TYPES and replay.is_unobserved()
    if not (is_supported and weight.is_contiguous() and is_plain(weight.detach())):
        return None
    return kernels.choose(formula, weight.dtype, weight.device, options.compile).products


def _tile_elements(params: list[Tensor], options: Memory) -> int:
    device = params[0].device if params else devices.HOST
    most = devices.tile_elements(device, rows=1)
    if offload_place(options, device) == Place(device):
        return most
    share = sum(param.numel() for param in params) // _MIN_OFFLOADED_TILES
    return max(BUNDLE_ELEMENTS, min(most, share))
