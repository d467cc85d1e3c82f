"""The gradient forms, rules and stores behind the interface of ``torch.optim.Optimizer``."""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import devices, replay
from ..distributed.rendezvous import rank_and_size
from ..errors import ConfigurationError, DivergenceError, MismatchError, warn
from ..native.cpu import ThinProducts
from ..native.templates import C_TYPES, is_plain
from ..network.parameters import Parameter, Role
from ..options import checks
from ..options.groups import Clipping, Memory, OptimizerOptions, Penalties, StageOptions
from ..options.help import with_options
from ..options.keywords import OptimizerKeywords, Unpack
from ..serialization import from_plain, to_plain
from ..stats import Stats
from ..storage import scratch
from ..storage.gradient import AutogradGradient, Gradient
from ..storage.store import Place, Store
from ..storage.tiles import ALL_ROWS
from ..torch_internals import UnscalingOptimizer
from . import kernels
from .formula import Formula, possible_steps
from .growing import GrowingGradient
from .kernel import Kernel
from .linears import LinearPatcher
from .loss_scale import LossScale
from .param_groups import OPTION_NAMES, as_group, checked_group, options_of, parse_options
from .rules import RULES
from .state import BUNDLE_ELEMENTS, RuleState
from .updater import Updater
from .whitening import SLOT, SLOT_SHAPE, Biases, formulas_for

_TILES_PER_MODULE = 128  # At least, with offload, so that they stay small beside the weights.
_Gradients = dict[Tensor, tuple[Parameter, Gradient]]


class Optimizer(UnscalingOptimizer):
    """A ``torch.optim.Optimizer`` with factored gradients and offload, for a loop of your own.

    The weights of the module's plain ``nn.Linear`` children get no ``.grad``, so torch's
    ``clip_grad_norm_``, ``GradScaler.unscale_`` and ``DistributedDataParallel`` cannot see their
    gradients. Use :meth:`clip_grad_norm_` or ``max_global_norm``, and :meth:`scale`.

    Example::

        optimizer = layerwise.Optimizer(module, "adamw", lr=1e-3)
        for x, y in loader:
            torch.nn.functional.mse_loss(module(x), y).backward()
            optimizer.step()
    """

    @with_options(RULES, names=OPTION_NAMES)
    def __init__(
        self,
        module: nn.Module,
        algo: str = "rmsprop",
        *,
        param_groups: Iterable[Any] | None = None,
        **options: Unpack[OptimizerKeywords],
    ) -> None:
        """Take over the module's ``nn.Linear`` layers, until :meth:`close`.

        ``param_groups`` chooses among its parameters, and ``algo`` names the update rule. ``lr``
        and ``eps`` are other names for ``learning_rate`` and ``rms_regularizer``.
        """
        _require_module(module)
        self._options = parse_options(algo, OptimizerKeywords(**options))
        size = sum(param.numel() for param in module.parameters())
        self._tile_elements = _tile_elements(module, size, self._options.memory)
        self._place_for = partial(_place_for, self._options.memory)
        thin = partial(_thin_products, self._options)
        self._needs_factors = RULES[self._options.rule].needs_factors
        new_gradient = partial(
            GrowingGradient,
            place_for=self._place_for,
            tile=self._tile_elements,
            stays_factored=self._needs_factors,
        )
        self._linears = LinearPatcher(module, new_gradient, thin)
        self._release = weakref.finalize(self, self._linears.release)
        self._loss_scale: LossScale | None = None
        self._next_norm = self._applied_scale = 0.0
        defaults = as_group(self._options.rule, self._options.optimizer)
        self._has_implicit_group = False
        params = module.parameters() if param_groups is None else param_groups
        try:
            super().__init__(params, defaults)
        except BaseException:
            self._release()
            raise
        self._has_implicit_group = param_groups is None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. Without ``param_groups``, its parameters leave the first group."""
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
        self._linears.take(self.param_groups[-1]["params"])

    def scale(self, loss: Tensor) -> Tensor:
        """Multiply an fp16 loss by the loss scale, as a ``GradScaler`` would.

        Call ``scale(loss).backward()``. ``step`` undoes the factor; if the gradient overflowed, it
        skips the update and lowers the factor.
        """
        self._loss_scale = self._loss_scale or LossScale(2.0**16)
        self._applied_scale = self._loss_scale.factor
        return loss * self._applied_scale

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Return the norm of all gradients together, which the next ``step`` holds to
        ``max_norm``."""
        is_limited = max_norm != math.inf
        self._next_norm = checks.checked("max_norm", max_norm, checks.positive) if is_limited else 0
        options = replace(self._options, clipping=Clipping(), penalties=Penalties())
        if not (updater := self._updater(self._gradients(), options, 1.0)):
            return torch.zeros(())
        with devices.computing(updater.device, with_gradients=False):
            updater.clipper.measure_unclipped(stats := Stats(), 1.0)
            norm = math.sqrt(sum(stats.read().values()))
        return torch.tensor(norm / (self._applied_scale or 1.0), dtype=torch.float64)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient, and clear all gradients.

        Raises ``DivergenceError``, with nothing changed, if a gradient is not finite.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        options = self._options
        if self._next_norm:
            clipping = replace(options.clipping, max_global_norm=self._next_norm)
            options = replace(options, clipping=clipping)
        gradients = self._gradients()
        scale = self._scale_in_force() if gradients else 1.0
        if updater := self._updater(gradients, options, scale):
            with devices.computing(updater.device, with_gradients=False):
                self._update(updater, {param: pair[0] for param, pair in gradients.items()}, scale)
        self.zero_grad()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._next_norm = self._applied_scale = 0.0
        for gradient in self._linears.gradients.values():
            gradient.clear()

    def close(self) -> None:
        """Free the state and the gradients, and give the module its own ``nn.Linear`` back."""
        self._release()
        self.zero_grad()
        self.state.clear()
        for device in {param.device for param in self._params()}:
            devices.empty_cache(device)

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
        """Load the state. It is copied to where ``offload`` wants it, and never whole to the
        device."""
        if (algo := state_dict.get("algo")) != self._options.rule:
            whose = f"for {algo!r}" if algo else "not layerwise's"
            raise MismatchError(
                f"the state is {whose}, and this optimizer is {self._options.rule!r}."
            )
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        pairs = zip(self._params(), numbers, strict=False)
        saved = {param: state_dict["state"][n] for param, n in pairs if n in state_dict["state"]}
        for param, state in saved.items():
            tensors = ((slot, x) for slot, x in state.items() if isinstance(x, Tensor))
            if any(x.shape != _slot_shape(param, slot) for slot, x in tensors):
                raise MismatchError(
                    f"the state does not fit a parameter of shape {tuple(param.shape)}."
                )
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        for param, state in saved.items():
            self.state[param] = {"step": int(state["step"])}
            for slot in state.keys() - {"step"}:
                self._state_store(param, slot).fill(_store(state[slot]))
        scale = state_dict["loss_scale"]
        self._loss_scale = scale and from_plain(LossScale, scale)

    def _params(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def _require_open(self) -> None:
        if not self._release.alive:
            raise ConfigurationError("this Optimizer is closed; make a new one.")
        if self._linears.is_taken_over:
            raise ConfigurationError(
                "a newer Optimizer has taken over this one's nn.Linear layers. Close this one, or "
                "give each its own parameters with param_groups."
            )

    def _gradients(self) -> _Gradients:
        self._require_open()
        self._linears.watch.before_step()
        found: _Gradients = {}
        for param in (param for param in self._params() if param.numel()):
            if param.grad is not None and param.grad.is_sparse:
                param.grad = param.grad.to_dense()
            growing = self._linears.gradients.get(param)
            if (growing is None or growing.is_empty) and param.grad is None:
                continue
            if self._needs_factors and growing is not None and param.grad is not None:
                raise ConfigurationError(
                    f"{self._linears.name_of(param)} has a dense .grad, but the rule "
                    f"{self._options.rule!r} needs its gradient's factors. Use that weight only "
                    "through its nn.Linear, with weight_decay for a penalty, or use another rule."
                )
            handle = Parameter("", _store(param), Role.WEIGHTS if param.ndim > 1 else Role.OTHER)
            is_factored = growing is not None and not growing.is_empty
            found[param] = handle, growing if growing and is_factored else _ordinary(param, handle)
        return found

    def _updater(
        self, gradients: _Gradients, options: StageOptions, scale: float
    ) -> Updater | None:
        kinds = {(param.device, param.dtype) for param in gradients}
        if len(kinds) > 1 or any(dtype not in C_TYPES for _, dtype in kinds):
            found = " and ".join(sorted(f"{dtype} on {device}" for device, dtype in kinds))
            raise ConfigurationError(
                f"the parameters are {found}, but Optimizer needs them on one device, in float32 "
                "or float64. For half precision, use torch.autocast."
            )
        if not kinds:
            return None
        steps = possible_steps(options.clipping, options.penalties, is_scaled=scale != 1)
        kernel = _kernel(options, options.optimizer, steps, like := next(iter(gradients)))
        return Updater(
            dict(gradients.values()), options, kernel, like.device, self._tile_elements, 0
        )

    def _update(self, updater: Updater, handles: Mapping[Tensor, Parameter], scale: float) -> None:
        given = (float(group["lr"]) for group in self.param_groups)
        rates = [checks.checked("lr", rate, checks.non_negative) for rate in given]
        adjustments = None
        if not getattr(self, "found_inf", 0):
            updater.measure(stats := Stats(), scale)
            adjustments = updater.check(stats.read(), max(rates), scale)
        self._note_outcome(adjustments is not None)
        if adjustments is None:
            return
        groups, scalars, biases = [], {}, self._biases(handles)
        for group, rate in zip(self.param_groups, rates, strict=True):
            options, like = options_of(group), next(iter(handles))
            params = {handles[param]: param for param in group["params"] if param in handles}
            whole = Formula.of(self._options.rule, options, updater.steps)
            for formula, some in formulas_for(whole, list(params), biases).items():
                kernel = kernels.choose(
                    formula, like.dtype, like.device, self._options.memory.compile
                )
                of_formula = functools.cache(partial(formula.scalars, options, rate))
                for handle in some:
                    number = self.state[params[handle]].setdefault("step", 0) + 1
                    scalars[handle] = adjustments[handle] + of_formula(number)
                    store_for = partial(self._state_store, params[handle])
                    state = RuleState([handle], kernel, store_for, options, biases)
                    groups.append((state.groups[0], kernel))
        if biases:  # A matrix works out its bias's step, which may be in an earlier group.
            groups.sort(key=lambda pair: not pair[0].whitening)
        updater.apply(groups, scalars)
        torch.autograd.graph.increment_version(list(handles))  # torch does not see a kernel write.
        for param, handle in handles.items():
            self.state[param]["step"] += 1
            if not param.is_contiguous():
                param.copy_(handle.store.read(ALL_ROWS, param.device))

    def _biases(self, handles: Mapping[Tensor, Parameter]) -> Biases:
        """Return the weights that are whitened, each with its bias."""
        if not self._needs_factors:
            return {}
        biases, weights = self._linears.biases(), self._linears.gradients.keys() & handles.keys()
        return {handles[w]: [handles.get(biases[w]) if w in biases else None] for w in weights}

    def _scale_in_force(self) -> float:
        if not hasattr(self, "found_inf"):
            return self._applied_scale or 1.0
        if (scale := getattr(self, "grad_scale", None)) is None:
            raise ConfigurationError(
                "GradScaler.unscale_ cannot see the gradients of nn.Linear weights. Leave it out: "
                "max_global_norm and Optimizer.clip_grad_norm_ clip after unscaling."
            )
        return float(scale)

    def _note_outcome(self, is_finite: bool) -> None:
        is_scaled = self._applied_scale or hasattr(self, "found_inf")
        scale = self._loss_scale = self._loss_scale or (LossScale(2.0**16) if is_scaled else None)
        if not (scale.update(is_finite) if scale and (is_scaled or is_finite) else is_finite):
            self.zero_grad()
            raise DivergenceError(
                "a gradient overflowed or is NaN, so no weight was changed. Lower the learning "
                "rate, or under fp16 call optimizer.scale(loss).backward()."
            )

    def _state_store(self, param: Tensor, slot: str, _: tuple[int, ...] = ()) -> Store:
        """Return a slot of a parameter's state. It is made at need, and follows a move or a
        cast."""
        state, place = self.state[param], self._place_for(param.device)
        old = state.get(slot)
        if old is None or (old.device, old.dtype) != (place.device, param.dtype):
            state[slot] = place.zeros(_slot_shape(param, slot), param.dtype)
            if old is not None:
                state[slot].copy_(old)
        if place.folder:
            scratch.make_own(state[slot].data_ptr())
        return _store(state[slot])


def _slot_shape(param: Tensor, slot: str) -> tuple[int, ...]:
    return SLOT_SHAPE if slot == SLOT else tuple(param.shape)


def _kernel(
    options: StageOptions, rule_options: OptimizerOptions, steps: frozenset[str], like: Tensor
) -> Kernel:
    formula = Formula.of(options.rule, rule_options, steps)
    return kernels.choose(formula, like.dtype, like.device, options.memory.compile)


def _thin_products(options: StageOptions, weight: Tensor) -> ThinProducts | None:
    is_served = weight.is_cpu and weight.dtype in C_TYPES and replay.is_unobserved()
    if not (is_served and weight.is_contiguous() and is_plain(weight.detach())):
        return None
    steps = possible_steps(options.clipping, options.penalties, is_scaled=False)
    return _kernel(options, options.optimizer, steps, weight).products


def _require_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise ConfigurationError(
            f"Optimizer takes the module, not a {type(module).__name__}, as it must find the "
            "nn.Linear layers. To choose parameters, add param_groups=[{'params': ...}, ...]."
        )
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise ConfigurationError(
            f"{type(module).__name__} cannot see the gradients of nn.Linear weights. For several "
            "devices, make the module a layer of a Regressor or Classifier, under torchrun."
        )
    if rank_and_size()[1] > 1:
        warn("Optimizer shares no gradients between processes, and DistributedDataParallel cannot.")


def _place_for(options: Memory, device: torch.device) -> Place:
    return Place.named(options.offload, device, options.scratch_dir)


def _tile_elements(module: nn.Module, size: int, options: Memory) -> int:
    device = next((param.device for param in module.parameters()), devices.HOST)
    most = devices.tile_elements(device, rows=1)
    is_offloaded = _place_for(options, device) != Place(device)
    return max(BUNDLE_ELEMENTS, min(most, size // _TILES_PER_MODULE)) if is_offloaded else most


def _store(tensor: Tensor) -> Store:
    """Return a store over the tensor itself, or over a copy if it is not contiguous."""
    return Store(torch.atleast_1d(tensor.detach().contiguous()), Place(tensor.device))


def _ordinary(param: Tensor, handle: Parameter) -> Gradient:
    assert param.grad is not None
    gradient = AutogradGradient(handle.store)
    gradient.leaf.grad = torch.atleast_1d(param.grad.detach())
    return gradient
