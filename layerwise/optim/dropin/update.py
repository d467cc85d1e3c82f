"""Turns a torch optimizer's parameters, gradients and state into what ``Updater`` works on."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...backend import modes
from ...backend.native.templates import C_TYPES
from ...core.errors import ConfigurationError
from ...network.parameters import Parameter, Role
from ...network.stats import Stats
from ...options.groups import StageOptions
from ...storage import widened
from ...storage.gradient import DenseGradient, Gradient, TwoSidedGradient
from ...storage.store import Store
from ...storage.tiles import ALL_ROWS
from ...storage.widened import working_dtype
from .. import kernels
from ..formula import Formula, possible_steps
from ..kernels.base import Kernel, Scalars
from ..rules import RULES
from ..state import Group, RuleState
from ..updater import RateGroup, Updater
from ..whitening import Biases, formulas_for
from .grad_tensor import FactoredGrad
from .param_groups import options_of
from .patching import LayerPatcher
from .rotation import Rotation
from .state import offload_place, slot_layout, slot_store, weight_store


class Update:
    """One update of ``params``, which are the optimizer's parameters that have a gradient.

    It is built anew for each step, because the caller may replace any tensor between two steps.
    The gradients hold the factor ``loss_scale``. ``rotation`` may lower the rate of its block.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        params: list[Tensor],
        layers: LayerPatcher,
        options: StageOptions,
        tile_elements: int,
        loss_scale: float,
        rotation: Rotation | None,
    ) -> None:
        self._rotation = rotation
        self._optimizer, self._layers, self._options = optimizer, layers, options
        self._tile_elements, self._loss_scale = tile_elements, loss_scale
        self._needs_factors = RULES[options.rule].needs_factors
        self._handles = {param: self._handle(param) for param in params}
        self._params = {handle: param for param, handle in self._handles.items()}
        gradients = {handle: self._gradient(param) for param, handle in self._handles.items()}
        self._device, self._dtype = _common_device_and_dtype(params)
        self._place, self._biases = offload_place(options.memory, self._device), self._find_biases()
        steps = possible_steps(options.clipping, options.penalties, is_scaled=loss_scale != 1)
        kernel = self._kernel(Formula.of(options.rule, options.optimizer, steps))
        self._updater = Updater(gradients, options, kernel, self._device, tile_elements, 0)

    def gradient_norm(self) -> float:
        """Return the norm of all the gradients together, before clipping."""
        with modes.computing(self._device, with_gradients=False):
            self._updater.clipper.measure_unclipped(stats := Stats(), self._loss_scale)
            return math.sqrt(sum(stats.read().values()))

    def run(self) -> bool:
        """Update the parameters. If a gradient is not finite, change nothing and return False."""
        groups, stats = self._rate_groups(), Stats()
        with modes.computing(self._device, with_gradients=False):
            self._updater.measure(stats, self._loss_scale)
            _, scalars = self._updater.check(stats, groups, self._loss_scale)
            if scalars is not None:
                self._apply(groups, scalars)
        return scalars is not None

    def _handle(self, param: Tensor) -> Parameter:
        if hasattr(param, "device_mesh"):
            raise ConfigurationError(
                f"{self._layers.name_of(param)} is a DTensor, as under FSDP, which Optimizer "
                "cannot update. Use DistributedDataParallel, or one of torch's optimizers."
            )
        for slot, values in self._optimizer.state.get(param, {}).items():
            if slot != "step" and values.shape != slot_layout(param, slot)[0]:
                raise ConfigurationError(
                    f"{self._layers.name_of(param)} has changed its shape, so its state does not "
                    "fit. Delete optimizer.state[param], or make a new Optimizer."
                )
        return Parameter("", weight_store(param), Role.WEIGHTS if param.ndim > 1 else Role.OTHER)

    def _gradient(self, param: Tensor) -> Gradient:
        grad = param.grad
        growing = grad.gradient if isinstance(grad, FactoredGrad) else None
        assert grad is not None
        if (shape := growing.shape if growing else tuple(grad.shape)) != param.shape:
            raise ConfigurationError(
                f"{self._layers.name_of(param)} has the shape {tuple(param.shape)}, but its .grad "
                f"has {shape}. Call zero_grad() after changing a shape."
            )
        has_factors = growing is not None and growing.check_factors()
        if self._needs_factors and self._layers.is_matrix(param):
            if growing is None or not has_factors:
                raise ConfigurationError(
                    f"{self._layers.name_of(param)} has a dense .grad, but the rule "
                    f"{self._options.rule!r} needs its factors. Use that weight only through its "
                    "layer, with no hook, second derivative or DistributedDataParallel, and only "
                    "read, scale or zero its .grad. For a penalty, use weight_decay."
                )
            if growing.growth.is_transposed:
                sides = TwoSidedGradient(growing.shape, working_dtype(param.dtype), param.device)
                sides.add_transposed(*growing.factors()[::-1])
                return sides
        if growing:
            return growing
        grad = torch.atleast_1d(grad.detach().to_dense())
        if grad.ndim == 1:  # The whitened rule overwrites a bias's gradient, so it gets a copy.
            grad = grad.to(working_dtype(param.dtype), copy=self._needs_factors)
        return DenseGradient.holding(grad, self._tile_elements)

    def _find_biases(self) -> Biases:
        """Return the weights that are whitened, each with its bias."""
        if not self._needs_factors:
            return {}
        biases, found = self._layers.biases(), {}
        for weight in filter(self._layers.is_matrix, self._handles):
            bias = self._handles.get(biases[weight]) if weight in biases else None
            found[self._handles[weight]] = [None, bias] if _is_transposed(weight) else [bias]
        return found

    def _kernel(self, formula: Formula) -> Kernel:
        return kernels.choose(formula, self._dtype, self._device, self._options.memory.compile)

    def _rate_groups(self) -> list[RateGroup]:
        """Split each of torch's groups by formula, rate and the number of updates so far."""
        found, state = [], self._optimizer.state
        for group in self._optimizer.param_groups:
            rate, options = float(group["lr"]), options_of(group)
            whole = Formula.of(self._options.rule, options, self._updater.steps)
            if options.weight_decay and not whole.decays_weights:
                whole = replace(whole, adds_decay=True)
            handles = [self._handles[param] for param in group["params"] if param in self._handles]
            for formula, some in formulas_for(whole, handles, self._biases).items():
                alike = defaultdict[tuple[float, int], list[Parameter]](list)
                for handle in some:
                    param = self._params[handle]
                    factor = self._rotation.rate_factor(param) if self._rotation else 1.0
                    alike[rate * factor, state.get(param, {}).get("step", 0) + 1].append(handle)
                found += [RateGroup(formula, options, *key, each) for key, each in alike.items()]
        return found

    def _apply(self, rate_groups: list[RateGroup], scalars: Mapping[Parameter, Scalars]) -> None:
        groups = []
        for each in rate_groups:
            kernel = self._kernel(each.formula)
            groups += [(self._with_state(handle, kernel, each), kernel) for handle in each.params]
        if self._biases:  # A matrix works out its bias's step, so the matrices must come first.
            groups.sort(key=lambda pair: not pair[0].whitening)
        self._updater.apply(self._in_turn(groups), scalars)
        # Torch does not see a native kernel's writes, but autograd has to know about them.
        torch.autograd.graph.increment_version(list(self._handles))
        for each in rate_groups:
            # While the rate has only been 0, a rule that starts from it has not started.
            if each.options.learning_rate or not each.formula.rule.starts_from_rate:
                for handle in each.params:
                    self._optimizer.state[self._params[handle]]["step"] = each.number

    def _in_turn(self, groups: list[tuple[Group, Kernel]]) -> Iterator[tuple[Group, Kernel]]:
        """Yield each parameter for its update. One that is not contiguous is updated in a copy.

        That copy is read and written back at the parameter's turn, because another parameter may
        share its memory.
        """
        for group, kernel in groups:
            (handle,) = group.params
            if (param := self._params[handle]).is_contiguous():
                yield group, kernel
            else:
                handle.store.write(ALL_ROWS, param)
                yield group, kernel
                param.copy_(handle.store.read(ALL_ROWS, param.device))

    def _with_state(self, handle: Parameter, kernel: Kernel, rate_group: RateGroup) -> Group:
        """Return one parameter with the stores of its state, which are made if they are missing."""
        param = self._params[handle]
        state: dict[str, Any] = self._optimizer.state[param]
        state.setdefault("step", 0)

        def store_for(slot: str, shape: tuple[int, ...] = ()) -> Store:
            return slot_store(param, state, self._place, slot)

        if isinstance(handle.values, widened.WidenedStore):
            handle.values.remainders = store_for(widened.SLOT)
        (group,) = RuleState([handle], kernel, store_for, rate_group.options, self._biases).groups
        if group.whitening and isinstance(param.grad, FactoredGrad):
            clipped_by = float(param.grad.gradient.clipped_by) or 1.0
            return group._replace(whitening=group.whitening._replace(clipped_by=clipped_by))
        return group


def _common_device_and_dtype(params: list[Tensor]) -> tuple[torch.device, torch.dtype]:
    (device, dtype), *others = {(param.device, working_dtype(param.dtype)) for param in params}
    if others or dtype not in C_TYPES:
        found = " and ".join(sorted({f"{param.dtype} on {param.device}" for param in params}))
        raise ConfigurationError(
            f"the parameters are {found}, but Optimizer needs them on one device, and either "
            "all in float64, or each in float32, bfloat16 or float16."
        )
    return device, dtype


def _is_transposed(weight: Tensor) -> bool:
    return isinstance(weight.grad, FactoredGrad) and weight.grad.gradient.growth.is_transposed
