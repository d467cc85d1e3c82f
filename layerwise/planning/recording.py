"""Notes every tensor that a pass makes and frees, while stand-ins take the place of its weights."""

import math
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ..network.context import Context
from ..network.parameters import Parameter
from ..network.state import dtype_name
from ..storage.gradient import MatrixGradient
from ..storage.product import Matrix

_aten = torch.ops.aten
_MOST_COMPUTED_ELEMENTS = 2**20


class Work(Enum):
    PRODUCT = auto()
    TRANSPOSED_PRODUCT = auto()
    GRADIENT = auto()
    CONVOLUTION = auto()


class Use(NamedTuple):
    """Work whose own memory the recording cannot see. ``shape`` is (outputs, inputs)."""

    work: Work
    name: str
    shape: tuple[int, ...]
    itemsize: int


class Recording(TorchDispatchMode):
    """``changes`` has a storage's number with 1 for each allocation, and -1 for each release.

    ``uses`` gives, for each use, its place among the changes and the rows of its operand.
    ``factors`` gives the storages that each of a matrix's two gradient factors would keep.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sizes: list[int] = []
        self.changes: list[tuple[int, int]] = []
        self.uses: defaultdict[Use, list[tuple[int, int]]] = defaultdict(list)
        self.factors: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
        self._live: dict[int, tuple[int, object]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first recording would import the compiler, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in _tensors(args):  # Those that NumPy made are first seen here.
            self.number(tensor)
        result = _run(op, args, kwargs or {})
        for tensor in _tensors([result]):
            self.number(tensor)
        if op is _aten.convolution.default:
            self._note_convolution(result, args[1])
        elif op is _aten.convolution_backward.default:
            self._note_convolution(args[0], args[2])
        return result

    def _note_convolution(self, output: Tensor, filters: Tensor) -> None:
        shape = len(filters), math.prod(filters.shape[1:])
        self.note(Use(Work.CONVOLUTION, "", shape, output.itemsize), output.numel() // len(filters))

    def note(self, use: Use, rows: int) -> None:
        self.uses[use].append((len(self.changes), rows))

    def number(self, tensor: Tensor, is_counted: bool = True) -> int:
        storage = tensor.untyped_storage()
        key = id(storage)
        if key not in self._live:
            changes, live = self.changes, self._live
            watcher = weakref.ref(storage, lambda _: changes.append((live.pop(key)[0], -1)))
            live[key] = len(self.sizes), watcher
            changes.append((len(self.sizes), 1))
            self.sizes.append(storage.nbytes() * is_counted)
        return self._live[key][0]

    def close(self) -> None:
        self._live.clear()


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Large results get their shapes from the meta device, and memory that is never touched.

    Small ones are computed, as the first use of that device imports for seconds.
    """
    if op is _aten.embedding_dense_backward.default:
        return _untouched_zeros((args[2], args[0].shape[-1]), args[0].dtype)
    sizes = [tensor.numel() for tensor in _tensors(args)]
    if op in (_aten.zeros.default, _aten.new_zeros.default):
        sizes = [math.prod(args[-1])]
    if op.is_view or max(sizes, default=0) <= _MOST_COMPUTED_ELEMENTS:
        return op(*args, **kwargs)
    if op._schema.is_mutable:
        return args[0]
    given = tree_map_only(Tensor, partial(_unfilled, device="meta"), args)
    outline = op(*given, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    return tree_map_only(Tensor, partial(_unfilled, device="cpu"), outline)


def _unfilled(like: Tensor, device: str) -> Tensor:
    tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
    return tensor if like.numel() > _MOST_COMPUTED_ELEMENTS else tensor.zero_()


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)


def _untouched_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The system gives such pages only when they are written to."""
    return torch.from_numpy(np.zeros(shape, dtype_name(dtype)))


@dataclass(frozen=True, kw_only=True)
class _NotedMatrix(Matrix):
    recording: Recording
    name: str

    def multiply(self, x: Tensor, transposed: bool) -> Tensor:
        work = Work.TRANSPOSED_PRODUCT if transposed else Work.PRODUCT
        self.recording.note(Use(work, self.name, self.values.shape, x.itemsize), len(x))
        return x.new_zeros(len(x), self.values.shape[transposed])


class NotedGradient(MatrixGradient):
    def __init__(self, recording: Recording, param: Parameter) -> None:
        self._recording, self._param = recording, param

    def add(self, deltas: Tensor, inputs: Tensor) -> None:
        name, shape = self._param.name, self._param.values.shape
        self._recording.note(Use(Work.GRADIENT, name, shape, inputs.itemsize), len(inputs))
        for side, factor in enumerate((deltas, inputs)):
            self._recording.factors[name, side].add(self._recording.number(factor))

    def tile(self, rows: slice) -> Tensor:
        raise TypeError("a recorded gradient has no values")

    def bound(self) -> Tensor:
        raise TypeError("a recorded gradient has no values")

    def clear(self) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class StandIns(Context):
    """A context that never reads a weight. ``fetched`` are copied to the device at each use."""

    recording: Recording
    trained: Collection[Parameter] = ()
    fetched: Collection[Parameter] = ()
    leaves: dict[Parameter, Tensor] = field(default_factory=dict)

    def matrix(self, param: Parameter) -> Matrix:
        gradient = NotedGradient(self.recording, param) if param in self.trained else None
        return _NotedMatrix(param.values, 0, gradient, recording=self.recording, name=param.name)

    def tensor(self, param: Parameter, device: torch.device) -> Tensor:
        if param in self.fetched:
            return _untouched_zeros(param.values.shape, param.values.dtype)
        return self.leaves[param]

    def prepare(self, params: Collection[Parameter]) -> None:
        """Before recording, make what would be on the device already."""
        for param in params:
            if not param.is_matrix:
                leaf = _untouched_zeros(param.values.shape, param.values.dtype)
                self.leaves[param] = leaf.requires_grad_(param in self.trained)
                self.recording.number(leaf, is_counted=False)
