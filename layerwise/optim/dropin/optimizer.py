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

from ...backend import device_memory, devices, modes, replay
from ...backend.native.cpu import ThinProducts
from ...backend.native.templates import C_TYPES, is_plain
from ...backend.torch_internals import let_step_unscale, never_compiled
from ...core.errors import ConfigurationError, DivergenceError
from ...core.serialization import from_plain, to_plain
from ...network.parameters import Parameter, Role
from ...network.stats import Stats
from ...options import checks
from ...options.groups import Clipping, Memory, OptimizerOptions, Penalties, StageOptions
from ...options.help import with_options
from ...options.keywords import OptimizerKeywords, Unpack
from ...storage import scratch, widened
from ...storage.gradient import DenseGradient, Gradient, TwoSidedGradient
from ...storage.store import Place, Store
from ...storage.tiles import ALL_ROWS
from .. import kernels
from ..formula import Formula, possible_steps
from ..kernels.base import Kernel
from ..loss_scale import LossScale
from ..rules import RULES
from ..state import BUNDLE_ELEMENTS, Group, RuleState
from ..updater import Updater
from ..whitening import Biases, formulas_for
from .grad_tensor import FactoredGrad
from .growing import Growth
from .loading import checked_state, slot_layout
from .param_groups import OPTION_NAMES, as_group, checked_group, options_of, parse_options
from .patching import LayerPatcher, undo

_TILES_PER_MODULE = 128  # At least, with offload, so that they stay small beside the weights.
_Gradients = dict[Tensor, tuple[Parameter, Gradient]]


class Optimizer(torch.optim.Optimizer):
    """A ``torch.optim.Optimizer`` with factored gradients and offload, for your loop or a trainer.

    The weight of each plain ``nn.Linear``, ``nn.Embedding`` and GPT-2 ``Conv1D`` gets a ``.grad``
    that holds only its factors. Norms, scaling and zeroing leave it so, and any other use makes it
    dense. Unlike torch's optimizers, :meth:`step` clears the gradients.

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

        The first argument is a module, among whose parameters ``param_groups`` may choose. Or it
        is parameters or groups, as for torch's optimizers, and may then be named ``params``.
        ``algo`` names the update rule: by default "rmsprop" for a module, and "adamw" otherwise.
        ``lr`` and ``eps`` are other names for ``learning_rate`` and ``rms_regularizer``.
        Given parameters, "adam" and "adamw" have torch's default rate, 1e-3.
        """
        module, given = _module_and_params(module, params, param_groups)
        algo = algo if algo is not None else "adamw" if module is None else "rmsprop"
        self._options = parse_options(algo, OptimizerKeywords(**options), module is not None)
        self._place_for = partial(_place_for, self._options.memory)
        self._needs_factors = RULES[self._options.rule].needs_factors
        self._layers = LayerPatcher(module, partial(_thin_products, self._options))
        self._release = weakref.finalize(self, undo, self._layers.overrides)
        self._loss_scale: LossScale | None = None
        self._next_norm = self._applied_scale = 0.0
        self._has_implicit_group = self._is_built = False
        super().__init__(given, as_group(self._options.rule, self._options.optimizer))
        self._tile_elements = _tile_elements(list(self._params()), self._options.memory)
        self._take(self._params())
        self._has_implicit_group = module is not None and params is param_groups is None
        self._is_built = True
        if module is not None:  # Then a loop may count on step() to clear an overflow too.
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
            self._take(self.param_groups[-1]["params"])

    def scale(self, loss: Tensor) -> Tensor:
        """Multiply an fp16 loss by the loss scale, as a ``GradScaler`` would.

        Call ``scale(loss).backward()``. ``step`` undoes the factor; if the gradient overflowed, it
        skips the update and lowers the factor.
        """
        self._loss_scale = self._loss_scale or LossScale(2.0**16)
        self._applied_scale = self._loss_scale.factor
        return loss * self._applied_scale

    @never_compiled
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Return the norm of all gradients together, which the next ``step`` holds to
        ``max_norm``."""
        is_limited = max_norm != math.inf
        self._next_norm = checks.checked("max_norm", max_norm, checks.positive) if is_limited else 0
        options = replace(self._options, clipping=Clipping(), penalties=Penalties())
        if not (updater := self._updater(self._gradients(), options, 1.0)):
            return torch.zeros(())
        with modes.computing(updater.device, with_gradients=False):
            updater.clipper.measure_unclipped(stats := Stats(), 1.0)
            norm = math.sqrt(sum(stats.read().values()))
        return torch.tensor(norm / (self._applied_scale or 1.0), dtype=torch.float64)

    @never_compiled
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
            with modes.computing(updater.device, with_gradients=False):
                self._update(updater, {param: pair[0] for param, pair in gradients.items()}, scale)
        self.zero_grad()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._next_norm = self._applied_scale = 0.0

    def close(self) -> None:
        """Free the state and the gradients, and give the layers their own ``forward`` back."""
        self._release()
        self._layers.forget()
        self.zero_grad()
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

        It is copied to where ``offload`` wants it, and never whole to the device. One that does not
        fit raises ``CheckpointError``, and changes nothing.
        """
        rule, name_of = self._options.rule, self._layers.name_of
        groups, states = checked_state(state_dict, rule, self.param_groups, name_of)
        scale = state_dict.get("loss_scale")
        self._loss_scale = scale and from_plain(LossScale, scale)
        super().load_state_dict({"state": {}, "param_groups": groups})
        for param, state in states.items():
            self.state[param] = {"step": int(state["step"])}
            for slot in state.keys() - {"step"}:
                self._state_store(param, slot).fill(_store(state[slot]))

    def _take(self, params: Iterable[Tensor]) -> None:
        growth = Growth(self._place_for, self._tile_elements, self._needs_factors)
        self._layers.patch(params, growth)

    def _params(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def _require_open(self) -> None:
        if not self._release.alive:
            raise ConfigurationError("this Optimizer is closed; make a new one.")

    def _gradients(self) -> _Gradients:
        self._require_open()
        found: _Gradients = {}
        for param in (
            param for param in self._params() if param.grad is not None and param.numel()
        ):
            if hasattr(param, "device_mesh"):
                raise ConfigurationError(
                    f"{self._layers.name_of(param)} is a DTensor, as under FSDP, which Optimizer "
                    "cannot update. Use DistributedDataParallel, or one of torch's optimizers."
                )
            state = self.state.get(param, {})
            if any(x.shape != slot_layout(param, k)[0] for k, x in state.items() if k != "step"):
                raise ConfigurationError(
                    f"{self._layers.name_of(param)} has changed its shape, so its state does not "
                    "fit. Delete optimizer.state[param], or make a new Optimizer."
                )
            role = Role.WEIGHTS if param.ndim > 1 else Role.OTHER
            found[param] = Parameter("", _weights(param), role), self._gradient_of(param)
        return found

    def _gradient_of(self, param: Tensor) -> Gradient:
        grad = param.grad
        growing = grad.gradient if isinstance(grad, FactoredGrad) else None
        if self._needs_factors and self._layers.is_matrix(param):
            if growing is None or not growing.is_factored:
                raise ConfigurationError(
                    f"{self._layers.name_of(param)} has a dense .grad, but the rule "
                    f"{self._options.rule!r} needs its factors. Use that weight only through its "
                    "layer, with no hook, second derivative or DistributedDataParallel, and only "
                    "measure, scale or zero its .grad. "
                    "For a penalty, use weight_decay."
                )
            if growing.growth.is_transposed:
                sides = TwoSidedGradient(growing.shape, _working_dtype(param), param.device)
                sides.add_transposed(*growing.factors()[::-1])
                return sides
        if growing:
            return growing
        assert grad is not None
        grad = torch.atleast_1d(grad.detach().to_dense())
        grad = grad.to(_working_dtype(param)) if grad.ndim == 1 else grad  # A step may replace it.
        return DenseGradient.holding(grad, self._tile_elements)

    def _updater(
        self, gradients: _Gradients, options: StageOptions, scale: float
    ) -> Updater | None:
        kinds = {(param.device, _working_dtype(param)) for param in gradients}
        if len(kinds) > 1 or any(dtype not in C_TYPES for _, dtype in kinds):
            found = " and ".join(sorted({f"{x.dtype} on {x.device}" for x in gradients}))
            raise ConfigurationError(
                f"the parameters are {found}, but Optimizer needs them on one device, and either "
                "all in float64, or each in float32, bfloat16 or float16."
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
        for param, handle in handles.items():
            if isinstance(handle.values, widened.WidenedStore):
                handle.values.remainders = self._state_store(param, widened.SLOT)
        groups, scalars, biases = [], {}, self._biases(handles)
        for group, rate in zip(self.param_groups, rates, strict=True):
            options, like = options_of(group), next(iter(handles))
            params = {handles[param]: param for param in group["params"] if param in handles}
            whole = Formula.of(self._options.rule, options, updater.steps)
            for formula, some in formulas_for(whole, list(params), biases).items():
                kernel = kernels.choose(
                    formula, _working_dtype(like), like.device, self._options.memory.compile
                )
                of_formula = functools.cache(partial(formula.scalars, options, rate))
                for handle in some:
                    number = self.state[params[handle]].setdefault("step", 0) + 1
                    scalars[handle] = adjustments[handle] + of_formula(number)
                    store_for = partial(self._state_store, params[handle])
                    state = RuleState([handle], kernel, store_for, options, biases)
                    groups.append((_with_scaling(state.groups[0], params[handle].grad), kernel))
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
        biases, found = self._layers.biases(), {}
        for weight in filter(self._layers.is_matrix, handles):
            bias = handles.get(biases[weight]) if weight in biases else None
            found[handles[weight]] = [None, bias] if _is_transposed(weight) else [bias]
        return found

    def _scale_in_force(self) -> float:
        if not hasattr(self, "found_inf"):
            return self._applied_scale or 1.0
        scale = getattr(self, "grad_scale", None)  # There is none after ``unscale_``.
        return 1.0 if scale is None else float(scale)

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
        old, (shape, dtype) = state.get(slot), slot_layout(param, slot)
        if old is None or (old.device, old.dtype) != (place.device, dtype):
            state[slot] = place.zeros(shape, dtype)
            if old is not None:
                state[slot].copy_(old)
        if place.folder:
            scratch.make_own(state[slot].data_ptr())
        return _store(state[slot])


def _working_dtype(param: Tensor) -> torch.dtype:
    return widened.working_dtype(param.dtype)


def _with_scaling(group: Group, grad: Tensor | None) -> Group:
    if not (group.whitening and isinstance(grad, FactoredGrad)):
        return group
    scaled = abs(float(grad.gradient.scaled_by)) or 1.0
    return group._replace(whitening=group.whitening._replace(scaled=scaled))


def _is_transposed(weight: Tensor) -> bool:
    return isinstance(weight.grad, FactoredGrad) and weight.grad.gradient.growth.is_transposed


def _kernel(
    options: StageOptions, rule_options: OptimizerOptions, steps: frozenset[str], like: Tensor
) -> Kernel:
    formula = Formula.of(options.rule, rule_options, steps)
    return kernels.choose(formula, _working_dtype(like), like.device, options.memory.compile)


def _thin_products(options: StageOptions, weight: Tensor) -> ThinProducts | None:
    is_served = weight.is_cpu and weight.dtype in C_TYPES and replay.is_unobserved()
    if not (is_served and weight.is_contiguous() and is_plain(weight.detach())):
        return None
    steps = possible_steps(options.clipping, options.penalties, is_scaled=False)
    return _kernel(options, options.optimizer, steps, weight).products


def _module_and_params(first: Any, *named: Iterable[Any] | None) -> tuple[nn.Module | None, Any]:
    """Return the module, if the first argument is one, and the parameters or groups."""
    module = first if isinstance(first, nn.Module) else None
    given = [x for x in (first, *named) if x is not None and x is not module]
    if len(given) > 1 or (not given and module is None):
        raise ConfigurationError(
            "Optimizer takes a module, with or without param_groups, or else parameters or groups."
        )
    found = given[0] if given else first.parameters()
    is_listed = isinstance(found, Iterable) and not isinstance(found, Tensor | str | Mapping)
    if not (is_listed and (listed := list(found))):
        what = "none" if is_listed else f"a {type(found).__name__}"
        raise ConfigurationError(
            f"Optimizer takes the module, or a list of parameters, but got {what}."
        )
    return module, listed


def _place_for(options: Memory, device: torch.device) -> Place:
    return Place.named(options.offload, device, options.scratch_dir)


def _tile_elements(params: list[Tensor], options: Memory) -> int:
    device, size = params[0].device if params else devices.HOST, sum(map(Tensor.numel, params))
    most = devices.tile_elements(device, rows=1)
    is_offloaded = _place_for(options, device) != Place(device)
    return max(BUNDLE_ELEMENTS, min(most, size // _TILES_PER_MODULE)) if is_offloaded else most


def _store(tensor: Tensor) -> Store:
    """Return a store over the tensor itself, or over a copy if it is not contiguous."""
    return Store(torch.atleast_1d(tensor.detach().contiguous()), Place(tensor.device))


def _weights(param: Tensor) -> Store:
    store = _store(param)
    return (
        store
        if store.dtype.itemsize != 2
        else widened.WidenedStore(store.read(ALL_ROWS, param.device))
    )
