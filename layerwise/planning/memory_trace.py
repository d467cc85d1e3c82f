"""Records every tensor that a pass allocates and frees, with fakes in place of its weights."""

import math
import weakref
from collections import defaultdict
from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..network.context import ParameterAccess
from ..network.modules.outlines import ZEROS, keeps_axes, outline, tensors_in
from ..network.modules.shape_only import (
    MAPPED_FROM_ELEMENTS,
    ShapeOnlyMode,
    uncomputed,
    untouched_zeros,
)
from ..network.parameters import Parameter
from ..network.stats import Stats
from ..storage.gradient import MatrixGradient
from ..storage.product import Matrix
from ..storage.tiles import COPY_ELEMENTS
from .cpu_kernels import CONVOLUTIONS, Scratch, scratch_of


class Work(Enum):
    """The kinds of operation whose working memory is calculated instead of traced."""

    PRODUCT = auto()
    TRANSPOSED_PRODUCT = auto()
    GRADIENT = auto()
    CPU_SCRATCH = auto()  # Its "rows" are elements.


class Use(NamedTuple):
    """An operation whose own memory the trace cannot see. ``shape`` is (outputs, inputs)."""

    work: Work
    name: str
    shape: tuple[int, ...]
    itemsize: int


class MemoryTrace(ShapeOnlyMode):
    """A dispatch mode that records the allocations and releases of a pass.

    ``changes`` has a storage's number with 1 for each allocation, and -1 for each release. ``uses``
    gives, for each use, its place among the changes and the rows of its operand. ``factors`` gives
    the storages that each of a matrix's two gradient factors would keep. ``scratch`` has what CPU
    kernels take, for each operator and shape of its operands.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []
        self.changes: list[tuple[int, int]] = []
        self.uses: defaultdict[Use, list[tuple[int, int]]] = defaultdict(list)
        self.factors: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
        self.scratch: dict[tuple[Any, ...], Scratch] = {}
        self.stats = Stats()
        self._live: dict[int, tuple[int, object]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in(args):  # Those that NumPy made are first seen here.
            self.number(tensor)
        call = op, args, kwargs or {}
        result = uncomputed(*call) if _is_worth_skipping(*call) else self.run(*call)
        for tensor in tensors_in([result]):
            self.number(tensor)
        if scratch := scratch_of(op, args, result):
            self.note(Use(Work.CPU_SCRATCH, "", (), args[0].itemsize), scratch.elements)
            self.scratch[op, tuple(tensor.shape for tensor in tensors_in(args))] = scratch
        return result

    def note(self, use: Use, rows: int) -> None:
        self.uses[use].append((len(self.changes), rows))

    def number(self, tensor: Tensor, is_counted: bool = True) -> int:
        """Return the number of the tensor's storage, recording its allocation if it is new."""
        storage = tensor.untyped_storage()
        key = id(storage)
        if key not in self._live:
            changes, live = self.changes, self._live
            watcher = weakref.ref(storage, lambda _: changes.append((live.pop(key)[0], -1)))
            live[key] = len(self.sizes), watcher
            changes.append((len(self.sizes), 1))
            self.sizes.append(storage.nbytes() if is_counted else 0)
        return self._live[key][0]

    def close(self) -> None:
        """Stop recording releases."""
        self._live.clear()


def _is_worth_skipping(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether to skip computing a large call, and only make a result of its shape.

    A trace runs several rows, which a tight budget may have no room for. Indices and masks are
    always computed, because shapes may depend on them.
    """
    if op in ZEROS:
        return bool(math.prod(args[-1]) >= MAPPED_FROM_ELEMENTS)
    if any(x.numel() >= MAPPED_FROM_ELEMENTS for x in tensors_in(args)) and keeps_axes(op):
        return all(x.is_floating_point() for x in tensors_in([outline(op, args, kwargs)]))
    return op in CONVOLUTIONS


class _FakeMatrix(Matrix):
    """A matrix that records its products, and gives zeros for them."""

    def __init__(self, trace: MemoryTrace, param: Parameter, is_trained: bool) -> None:
        gradient = _FakeGradient(trace, param) if is_trained else None
        super().__init__(param.values, param.size, gradient)
        self._trace, self._name = trace, param.name

    def multiply(self, x: Tensor, transposed: bool, bias: Tensor | None = None) -> Tensor:
        work = Work.TRANSPOSED_PRODUCT if transposed else Work.PRODUCT
        self._trace.note(Use(work, self._name, self.values.shape, x.itemsize), len(x))
        return x.new_zeros(len(x), self.values.shape[transposed])


class _FakeGradient(MatrixGradient):
    """A gradient that records which storages its factors would keep."""

    def __init__(self, trace: MemoryTrace, param: Parameter) -> None:
        self._trace, self._param = trace, param

    def add(self, deltas: Tensor, inputs: Tensor) -> None:
        name, shape = self._param.name, self._param.values.shape
        self._trace.note(Use(Work.GRADIENT, name, shape, inputs.itemsize), len(inputs))
        for side, factor in enumerate((deltas, inputs)):
            self._trace.factors[name, side].add(self._trace.number(factor))

    def tile(self, rows: slice) -> Tensor:
        raise TypeError("a recorded gradient has no values")

    def bounds(self) -> Sequence[Tensor]:
        raise TypeError("a recorded gradient has no values")

    def clear(self) -> None:
        pass


class FakeParameters(ParameterAccess):
    """Parameter access that reads no weight. ``fetched`` are copied to the device at each use."""

    keeps_changes = False

    def __init__(
        self,
        trace: MemoryTrace,
        trained: Collection[Parameter],
        fetched: Collection[Parameter],
        half: torch.dtype | None,
    ) -> None:
        super().__init__(COPY_ELEMENTS, half=half)
        self._trace, self._trained, self._fetched = trace, trained, fetched
        self.stats = trace.stats

    def matrix(self, param: Parameter) -> Matrix:
        return _FakeMatrix(self._trace, param, param in self._trained)

    def tensor(self, param: Parameter, device: torch.device) -> Tensor:
        if param in self._fetched:
            return untouched_zeros(param.values.shape, param.values.dtype)
        return self._leaves[param]

    def prepare(self, params: Collection[Parameter]) -> None:
        """Make the tensors that would be on the device already. Call it before tracing."""
        for param in params:
            if not param.is_matrix:
                leaf = untouched_zeros(param.values.shape, param.values.dtype)
                self._leaves[param] = leaf.requires_grad_(param in self._trained)
                self._trace.number(leaf, is_counted=False)
