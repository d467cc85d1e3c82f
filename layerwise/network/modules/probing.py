"""Tries a module on a few dummy rows, on the CPU, to learn how it behaves."""

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...backend import devices, modes
from ...backend.torch_internals import SOFTMAX_OPERATOR, are_functorch_transforms_active, version_of
from ...core import seeds
from ...core.errors import ConfigurationError
from ..shapes import Fixed, describe
from .generators import DropoutMode
from .outlines import tensors_in
from .runner import GENERATORS, ModuleRunner, seeded
from .shape_only import MAX_COMPUTED_ELEMENTS, ShapeOnlyMode, untouched_zeros

_MAX_ROWS = 4
_SHORT_LENGTHS = 64, 16, 4
SAMPLED_VALUES = 8
_LARGER = 16


@dataclass
class Trial:
    """What one call of a module on dummy rows has shown.

    ``multiplied`` and ``used_otherwise`` name the weights of its linear layers, by how they
    were used.
    """

    shape: Fixed = ()
    output: Tensor | None = None
    multiplied: set[str] = field(default_factory=set)
    used_otherwise: set[str] = field(default_factory=set)
    generators: set[str] = field(default_factory=set)
    changes_input: bool = False
    ends_in_softmax: bool = False


class _TrialMode(ShapeOnlyMode):
    """A dispatch mode that notes random operators and a final softmax, and refuses real weights."""

    def __init__(self, trial: Trial, computes_all: bool, real: Collection[Tensor]) -> None:
        super().__init__()
        self._trial, self._computes_all, self._real = trial, computes_all, set(map(id, real))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Fused attention is tagged as random, but the CPU uses it only when there is no dropout.
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name():
            self._trial.generators.add("torch")
        if not op.is_view:
            self._trial.ends_in_softmax = op is SOFTMAX_OPERATOR
        if any(id(tensor) in self._real for tensor in tensors_in(args)):
            raise ValueError("it reaches a parameter through a list or an alias; use its attribute")
        return op(*args, **kwargs or {}) if self._computes_all else self.run(op, args, kwargs or {})


@dataclass(frozen=True)
class Probe:
    """Runs trials of a module. They change neither the module nor the global generators.

    Any ``tensors`` take the place of the module's own, by name.
    """

    runner: ModuleRunner
    dtype: torch.dtype
    reads_ids: bool = False
    drops_last_axis: bool = False
    computes_all: bool = False
    tensors: Mapping[str, Tensor] = field(default_factory=dict)

    def run(self, shape: Fixed, rows: int = 2, is_training: bool = False) -> Trial:
        """Run one trial. Raise ``ConfigurationError`` unless the output has the same rows."""
        return self._run_on(self._dummy_input(shape, rows), is_training)

    def _run_on(self, x: Tensor, is_training: bool) -> Trial:
        trial, name = Trial(), type(self.runner.module).__name__
        x = x.squeeze(-1) if self.drops_last_axis else x
        rows, shape = len(x), tuple(x.shape[1:])
        with_gradients = is_training and not self.computes_all
        try:
            with seeded(("probe",), devices.HOST, GENERATORS):
                before = _other_generators()
                with modes.computing(devices.HOST, with_gradients=with_gradients):
                    output = self._call(trial, x, is_training)
                after = _other_generators()
                trial.generators |= {kind for kind in after if after[kind] != before[kind]}
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise ConfigurationError(
                f"its module, a {name}, cannot take its input, {describe(shape)}: "
                f"{type(error).__name__}: {reason}"
            ) from error
        trial.shape = row_shape(output, rows, name)
        return trial

    def _call(self, trial: Trial, x: Tensor, is_training: bool) -> Any:
        slots, version = self.runner.slots, version_of(x)
        tensors = {name: self._fake(x.get(), self.tensors.get(name)) for name, x in slots.items()}

        def multiply(name: str, is_transposed: bool, x: Tensor, bias: Tensor | None) -> Tensor:
            is_recorded = torch.is_grad_enabled() or not is_training
            is_recorded &= not are_functorch_transforms_active()
            (trial.multiplied if is_recorded else trial.used_otherwise).add(name)
            return functional.linear(x, tensors[name].T if is_transposed else tensors[name], bias)

        real = [each.get() for each in slots.values() if each.get().requires_grad]
        linears = self.runner.linear_mode(tensors, multiply, trial.used_otherwise.add)
        with _TrialMode(trial, self.computes_all, real):
            output = self.runner.call(
                x,
                tensors,
                linears=linears,
                dtype=self.dtype,
                is_training=is_training,
                keeps_changes=False,
            )
        trial.changes_input = version_of(x) != version
        if self.computes_all and isinstance(output, Tensor):
            trial.output = output.detach()
        return output

    def _fake(self, own: Tensor, other: Tensor | None) -> Tensor:
        own = own if other is None else other.view(own.shape)
        dtype = self.dtype if own.is_floating_point() else own.dtype
        if own.numel() > MAX_COMPUTED_ELEMENTS and self.computes_all:
            return own.detach().to(devices.HOST, dtype)
        if own.numel() > MAX_COMPUTED_ELEMENTS:
            return untouched_zeros(tuple(own.shape), dtype).requires_grad_(own.requires_grad)
        return own.detach().to(devices.HOST, dtype, copy=True).requires_grad_(own.requires_grad)

    def _dummy_input(self, shape: Fixed, rows: int) -> Tensor:
        """Return dummy rows. A smaller batch is the start of a larger one."""
        dtype = torch.int64 if self.reads_ids else self.dtype
        if math.prod(shape) * _MAX_ROWS > MAX_COMPUTED_ELEMENTS:
            return untouched_zeros((rows, *shape), dtype)
        values = seeds.generator("probe").uniform(0.1, 1.9, (rows, *shape))
        return torch.from_numpy(values).to(dtype)

    def computable_shape(self, shape: Fixed) -> Fixed | None:
        """Return ``shape``, or one with shorter axes, whose rows are small enough to compute."""
        shorter = (
            tuple(size if axis == kept else min(size, length) for axis, size in enumerate(shape))
            for length, kept in itertools.product(_SHORT_LENGTHS, (len(shape) - 1, 0, None))
        )
        for each in dict.fromkeys([shape, *shorter]):
            with contextlib.suppress(ConfigurationError):
                if _is_computable(each) and _is_computable(self.run(each).shape):
                    return each
        return None

    def couples_rows(self, shape: Fixed, is_training: bool) -> bool:
        """Return whether a row's output depends on the other rows, or on its place among them."""
        # A branch that starts at zero would hide what it does once it has learned.
        own = {name: x.get().detach() for name, x in self.runner.slots.items() if x.is_parameter}
        awake = {name: _awakened(x) for name, x in own.items() if x.is_floating_point()}
        exact, x = (
            replace(self, computes_all=True, tensors=awake),
            self._dummy_input(shape, _MAX_ROWS),
        )

        def output(rows: Tensor) -> Tensor:
            result = exact._run_on(rows.clone(), is_training).output
            assert result is not None
            return result

        whole = exact._run_on(x.clone(), is_training)
        assert whole.output is not None
        if not whole.generators:
            return _differ(whole.output, [output(half) for half in x.chunk(2)])
        # Only a batch of the same shape gets the same draws. So one half is kept at a time, beside
        # other rows.
        first, second = x.chunk(2)
        changed = torch.cat([first, first.flip(0)]), torch.cat([second.flip(0), second])
        return _differ(whole.output, [output(changed[0])[:2], output(changed[1])[2:]])

    def sample_output(self, shape: Fixed) -> list[float]:
        """Return random projections of the output for two rows, and then for two larger ones.

        The larger rows show a setting that acts only far from zero, such as a limit.
        """
        x = self._dummy_input(shape, 2)
        if self.reads_ids:
            return self._projections(x)
        for rows in torch.stack([x[0], -x[1]]), x:  # It may refuse negative numbers.
            if found := self._projections(rows):
                return found + self._projections(_LARGER * rows)
        return []

    def _projections(self, rows: Tensor) -> list[float]:
        """Return none if the module refuses the rows, or has a generator that we cannot seed."""
        exact, outputs = replace(self, computes_all=True), []
        try:
            for _ in range(2):
                with DropoutMode(("sample",), 0, len(rows)):  # torch's masks differ by machine.
                    output = exact._run_on(rows.clone(), is_training=False).output
                assert output is not None
                outputs.append(output.double().nan_to_num(0, 0, 0))
        except ConfigurationError:
            return []
        if _differ(outputs[0], outputs[1:]):
            return []
        values, draw = outputs[0].flatten().numpy(), seeds.generator("sample").random
        return [float((draw(len(values)) - 0.5) @ values) for _ in range(SAMPLED_VALUES)]

    def needs_two_rows(self, shape: Fixed) -> bool:
        """Return whether batch norm in the module cannot train on a single row."""
        try:
            if self.runner.batch_norms:
                self.run(shape, rows=1, is_training=True)
        except ConfigurationError:
            return True
        return False


def _is_computable(shape: Fixed) -> bool:
    return math.prod(shape) * _MAX_ROWS <= MAX_COMPUTED_ELEMENTS


def _awakened(weights: Tensor) -> Tensor:
    """Return the weights, or small random ones if they are all zero."""
    if weights.any():
        return weights
    size = 1 / math.sqrt(math.prod(weights.shape[1:]))
    drawn = seeds.generator("awake").random(weights.numel(), np.float32)
    return torch.from_numpy(drawn).sub_(0.25).mul_(size)


def _differ(whole: Tensor, parts: list[Tensor]) -> bool:
    """Return whether the parts, one after another, differ from the whole by more than rounding."""
    if any(part.shape[1:] != whole.shape[1:] for part in parts):
        return True
    rounding = max(1e-4, 8 * torch.finfo(whole.dtype).eps)
    noise = rounding * float(whole.nan_to_num(0, 0, 0).abs().max())
    return not torch.allclose(torch.cat(parts), whole, rtol=1e-3, atol=noise, equal_nan=True)


def row_shape(output: object, rows: int, name: str) -> Fixed:
    """Return the shape of a row of a module's output, or raise if that is not real-valued rows."""
    if not isinstance(output, Tensor):
        raise ConfigurationError(
            f"its module, a {name}, returns a {type(output).__name__}, not a single tensor. Wrap "
            "it in a module that picks the tensor to pass on."
        )
    if output.shape[:1] != (rows,) or not output.numel() or not output.is_floating_point():
        raise ConfigurationError(
            f"its module, a {name}, turns {rows} rows into a {output.dtype} tensor of shape "
            f"{tuple(output.shape)}. It must give real numbers for each row, with the rows first."
        )
    return tuple(output.shape[1:]) or (1,)


def draws(function: Callable[[], object], device: torch.device) -> bool:
    """Return whether ``function`` uses a global generator. They are all left as they were."""

    def state_after(call: Callable[[], object]) -> object:
        with seeded(("probe",), device, GENERATORS):
            call()
            on_host, on_device = torch.rand(2), torch.rand(2, device=device)
            return _other_generators(), on_host.tolist(), on_device.tolist()

    return state_after(function) != state_after(lambda: None)


def _other_generators() -> dict[str, Collection[object]]:
    state: Any = np.random.get_state()
    return {"random": random.getstate(), "numpy": (state[1].tobytes(), state[2])}
