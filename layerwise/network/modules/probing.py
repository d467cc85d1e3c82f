"""Tries a module on a few made-up rows, on the CPU, to learn what the rest must allow for."""

import math
import random
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ... import devices, seeds
from ...errors import ConfigurationError
from ...torch_internals import SOFTMAX_OPERATOR, are_functorch_transforms_active, version_of
from ..shapes import Fixed, describe
from .linear import LinearMode
from .runner import GENERATORS, ModuleRunner, seeded
from .shape_only import MAX_COMPUTED_ELEMENTS, ShapeOnlyMode, tensors_in, untouched_zeros

_MAX_ROWS = 4


@dataclass
class Trial:
    """``multiplied`` and ``used_otherwise`` name the weights of plain ``nn.Linear`` children."""

    shape: Fixed = ()
    output: Tensor | None = None
    multiplied: set[str] = field(default_factory=set)
    used_otherwise: set[str] = field(default_factory=set)
    generators: set[str] = field(default_factory=set)
    changes_input: bool = False
    ends_in_softmax: bool = False


class _Watch(ShapeOnlyMode):
    def __init__(self, trial: Trial, computes_all: bool, real: Collection[Tensor]) -> None:
        super().__init__()
        self._trial, self._computes_all, self._real = trial, computes_all, set(map(id, real))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Fused attention is marked as random even without dropout, and with it the CPU has none.
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name():
            self._trial.generators.add("torch")
        if not op.is_view:
            self._trial.ends_in_softmax = op is SOFTMAX_OPERATOR
        if any(id(tensor) in self._real for tensor in tensors_in(args)):
            raise ValueError("it reaches a parameter through a list or an alias; use its attribute")
        return op(*args, **kwargs or {}) if self._computes_all else self.run(op, args, kwargs or {})


@dataclass(frozen=True)
class Probe:
    """Trials change neither the module nor the global generators."""

    runner: ModuleRunner
    dtype: torch.dtype
    reads_ids: bool = False
    computes_all: bool = False

    def run(self, shape: Fixed, rows: int = 2, is_training: bool = False) -> Trial:
        """Raises ``ConfigurationError`` unless the module gives a tensor with the same rows."""
        trial, name = Trial(), type(self.runner.module).__name__
        try:
            with seeded(("probe",), devices.HOST, GENERATORS):
                before = _other_generators()
                with devices.computing(
                    devices.HOST, with_gradients=is_training and not self.computes_all
                ):
                    output = self._call(trial, self._dummy_input(shape, rows), is_training)
                trial.generators |= {
                    k for k, now in _other_generators().items() if now != before[k]
                }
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
        tensors = {name: self._fake(each.get()) for name, each in slots.items()}
        weights = {name: tensors[name] for name, each in slots.items() if each.is_linear_weight}

        def multiply(name: str, given: Tensor, bias: Tensor | None) -> Tensor:
            is_recorded = torch.is_grad_enabled() or not is_training
            is_recorded &= not are_functorch_transforms_active()
            (trial.multiplied if is_recorded else trial.used_otherwise).add(name)
            return functional.linear(given, weights[name], bias)

        real = [each.get() for each in slots.values() if each.get().requires_grad]
        linears = LinearMode(weights, multiply, trial.used_otherwise.add)
        with _Watch(trial, self.computes_all, real):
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

    def _fake(self, own: Tensor) -> Tensor:
        dtype = self.dtype if own.is_floating_point() else own.dtype
        if own.numel() > MAX_COMPUTED_ELEMENTS and self.computes_all:
            return own.detach().to(devices.HOST, dtype)
        if own.numel() > MAX_COMPUTED_ELEMENTS:
            return untouched_zeros(tuple(own.shape), dtype).requires_grad_(own.requires_grad)
        return own.detach().to(devices.HOST, dtype, copy=True).requires_grad_(own.requires_grad)

    def _dummy_input(self, shape: Fixed, rows: int) -> Tensor:
        """Fewer rows are the first of more."""
        dtype = torch.int64 if self.reads_ids else self.dtype
        if math.prod(shape) * _MAX_ROWS > MAX_COMPUTED_ELEMENTS:
            return untouched_zeros((rows, *shape), dtype)
        values = seeds.generator("probe").uniform(0.1, 1.9, (rows, *shape))
        return torch.from_numpy(values).to(dtype)

    def couples_rows(self, shape: Fixed, two_rows: Trial, is_training: bool) -> bool:
        """By its real weights. Random draws hide it, and rows too large to compute do."""
        largest = max(map(math.prod, (shape, two_rows.shape))) * _MAX_ROWS
        if two_rows.generators or largest > MAX_COMPUTED_ELEMENTS:
            return False
        exact = replace(self, computes_all=True)
        few, more = (exact.run(shape, rows, is_training).output for rows in (2, _MAX_ROWS))
        assert few is not None and more is not None
        return not torch.allclose(more[:2], few, rtol=1e-3, atol=1e-4, equal_nan=True)

    def needs_two_rows(self, shape: Fixed) -> bool:
        """Whether batch norm in it cannot train on a single row."""
        try:
            if self.runner.batch_norms:
                self.run(shape, rows=1, is_training=True)
        except ConfigurationError:
            return True
        return False


def row_shape(output: object, rows: int, name: str) -> Fixed:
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


def _other_generators() -> dict[str, Collection[object]]:
    state: Any = np.random.get_state()
    return {"random": random.getstate(), "numpy": (state[1].tobytes(), state[2])}
