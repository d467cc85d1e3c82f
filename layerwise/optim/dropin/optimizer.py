"""``Optimizer``: our gradient forms, rules and offload behind torch's optimizer interface."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...backend import device_memory, replay
from ...backend.native.cpu import CpuProducts
from ...backend.native.templates import C_TYPES, is_plain
from ...backend.torch_internals import let_step_unscale, never_compiled
from ...core.errors import ConfigurationError, DivergenceError
from ...core.serialization import from_plain, to_plain
from ...options import checks
from ...options.groups import Clipping, Memory, Penalties, StageOptions
from ...options.help import with_options
from ...options.keywords import OptimizerKeywords, Unpack
from .. import kernels
from ..formula import Formula
from ..loss_scale import LossScale
from ..rules import RULES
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
from .plan import OptimizerPlan
from .rotation import Turns, require_same_blocks
from .scaling import AppliedScale
from .stages import Stages
from .state import slot_store, store_over
from .update import Update

_FIRST_LOSS_SCALE = 2.0**16


class Optimizer(torch.optim.Optimizer):
    """A ``torch.optim.Optimizer`` with factored gradients and offload, for your loop or a trainer.

    The weight of each plain ``nn.Linear``, ``nn.Embedding`` and GPT-2 ``Conv1D`` gets a ``.grad``
    that holds only its factors. Norms, scaling and zeroing keep the factors, and any other use
    makes it dense. Unlike torch's optimizers, :meth:`step` clears the gradients.

    With ``blocks``, it trains your model in stages, and frees each block's state before the next.
    With ``memory_budget``, the weights that do not fit come to the device only as they are used.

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
        blocks: str | Iterable[Any] | None = None,
        always: Any = None,
        block_steps: int | None = None,
        block_warmup: int | None = None,
        block_size: int | None = None,
        block_order: str | None = None,
        rng: int | None = None,
        device: str | torch.device | None = None,
        **options: Unpack[OptimizerKeywords],
    ) -> None:
        """Take over the layers that own these parameters, until :meth:`close`.

        The first argument may be a module, and ``param_groups`` can then select some of its
        parameters. It may also be parameters or groups, as for torch's optimizers, and can then
        be passed as ``params``.
        ``algo`` names the update rule: by default "rmsprop" for a module, and "adamw" otherwise.
        ``lr`` and ``eps`` are other names for ``learning_rate`` and ``rms_regularizer``.
        Given parameters, "adam" and "adamw" have torch's default rate, 1e-3, and ``weight_decay``
        is torch's under every rule. So it is with ``blocks``, whose default rule is "adamw".

        :param blocks: Train one block of the model at a time. ``"auto"`` takes the layers of its
            repeated stack. In a list, each module, name pattern or list of those is a block.
            Parameters that are in no block, or that you have frozen before, stay fixed.
        :param always: Modules or name patterns that train beside every block, such as a new head.
        :param block_steps: The updates that a block gets at each turn, 10 by default.
        :param block_warmup: How many of those ramp its rate up, by default half.
        :param block_size: How many adjacent layers make a block. By default one, but "auto" joins
            small layers, up to 20 million parameters and a sixth of the stack.
        :param block_order: ``"random"``, the default, ``"ascending"`` or ``"descending"``.
        :param rng: The seed of that order, and of the rounding of half-precision weights.
        :param device: Where the model is to run. Under a ``memory_budget``, it gets there only as
            far as it fits, and the default is a card if there is one. See :meth:`plan`.
        """
        module, given = module_and_params(module, params, param_groups)
        is_torchs = module is None or blocks is not None
        algo = ("adamw" if is_torchs else "rmsprop") if algo is None else algo
        self._options = parse_options(algo, OptimizerKeywords(**options), not is_torchs)
        turns = Turns.checked(
            blocks, always, block_steps, block_warmup, block_size, block_order, rng
        )
        products_for = partial(_products, Formula.of_stage(self._options), self._options.memory)
        self._layers = LayerPatcher(module, products_for)
        self._unpatch = weakref.finalize(self, undo, self._layers.overrides)
        self._loss_scale: LossScale | None = None
        self._applied_scale = AppliedScale()
        self._next_max_norm = 0.0  # What clip_grad_norm_() has set for the next step.
        self._has_implicit_group = self._is_built = False
        super().__init__(given, as_group(self._options.rule, self._options.optimizer))
        own = list(self._params())
        self._stages = Stages(module, own, turns, self._options, device, self._layers, self._state)
        self._patch_layers_of(own)
        self._has_implicit_group = module is not None and params is param_groups is None
        self._is_built = True
        if module is not None:  # A GradScaler then calls step() after an overflow, to clear it.
            let_step_unscale(self)

    @property
    def block(self) -> str | None:
        """The name of the block that is training, or ``None`` without ``blocks``."""
        return self._stages.rotation.current.name if self._stages.rotation else None

    def plan(self) -> OptimizerPlan:
        """Return where the weights, gradients and state live. Print it for a table.

        To plan for a model without loading it, build it on the device "meta".
        """
        return self._stages.plan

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
            self._stages.add(self.param_groups[-1]["params"])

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
        self._stages.before_step()
        is_finite = True  # A pass that skipped the block still uses up one of its steps.
        if update := self._new_update(options, self._scale_of_gradients()):
            is_finite = not getattr(self, "found_inf", 0) and update.run()
            self._adapt_scale_or_raise(is_finite)
        del update  # It holds the gradients and the state, which the block's end must free.
        self._end_step()
        if is_finite:
            self._stages.after_step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._next_max_norm = 0.0
        self._applied_scale.expect_new_gradients(self._params())

    def close(self) -> None:
        """Free the state and the gradients, and give the layers their own ``forward`` back.

        Blocks are unfrozen. Weights that a budget has moved stay where they are, and still work.
        """
        self._unpatch()
        self._stages.close()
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
        own = {"algo": self._options.rule, "loss_scale": to_plain(self._loss_scale)}
        if rotation := self._stages.rotation:
            own["blocks"] = rotation.state_dict()
        return super().state_dict() | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this rule or, under "adam" and "adamw", one of torch's Adam or AdamW.

        The state is copied straight to where ``offload`` puts it. A state that does not fit
        raises ``CheckpointError``, and changes nothing.
        """
        rule, name_of = self._options.rule, self._layers.name_of
        groups, states = checked_state(state_dict, rule, self.param_groups, name_of)
        require_same_blocks(state_dict.get("blocks"), self._stages.rotation)
        scale = state_dict.get("loss_scale")
        self._loss_scale = scale and from_plain(LossScale, scale)
        super().load_state_dict({"state": {}, "param_groups": groups})
        self._stages.load(state_dict.get("blocks"))
        for param, state in states.items():
            own = self.state[param] = {"step": int(state["step"])}
            place = self._stages.place_for(param.device)
            for slot in state.keys() - {"step"}:
                slot_store(param, own, place, slot).fill(store_over(state[slot]))

    def _end_step(self) -> None:
        self._applied_scale.forget()
        self.zero_grad()

    def _patch_layers_of(self, params: Iterable[Tensor]) -> None:
        stages, needs_factors = self._stages, RULES[self._options.rule].needs_factors
        self._layers.patch(params, Growth(stages.place_for, stages.tile_elements, needs_factors))

    def _state(self) -> dict[Tensor, Any]:
        return self.state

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
        stages, options = self._stages, replace(options, memory=self._stages.place_for.memory)
        return Update(
            self, params, self._layers, options, stages.tile_elements, loss_scale, stages.rotation
        )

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


def _products(formula: Formula, options: Memory, weight: Tensor) -> CpuProducts | None:
    is_supported = weight.is_cpu and weight.dtype in C_TYPES and replay.is_unobserved()
    if not (is_supported and weight.is_contiguous() and is_plain(weight.detach())):
        return None
    return kernels.choose(formula, weight.dtype, weight.device, options.compile).products
