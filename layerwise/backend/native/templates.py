"""What the native back ends share: their source text, and the operands of an update."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..torch_internals import has_storage

MAX_ARRAYS = 6  # As in common.h.
C_TYPES = {torch.float32: "float", torch.float64: "double"}
# In the order of both templates' structs.
ADDRESS_FIELDS = "deltas", "inputs", "unit_scales", *(f"array{n}" for n in range(MAX_ARRAYS))

Launch = Callable[[Sequence[float]], None]
"""Runs a kernel on the tensors that it was bound to, with these scalars."""


class BuildError(Exception):
    """A native kernel cannot be built or loaded. The message says why, and what to do."""


def source(template: str, dtype: torch.dtype, macros: Mapping[str, object], *more: str) -> str:
    """Return the full source of ``template`` and ``more`` files, for this dtype and macros."""
    lines = [f"typedef {C_TYPES[dtype]} real;", *(f"#define {k} {v}" for k, v in macros.items())]
    names = "common.h", template, *more
    files = (Path(__file__).with_name(name).read_text("utf-8") for name in names)
    return "\n".join([*lines, *files])


def is_plain(tensor: Tensor) -> bool:
    """Return whether C can read the values by pointer. A subclass or ``vmap`` may hide them."""
    return type(tensor) is Tensor and has_storage(tensor)


def addressable(tensor: Tensor) -> Tensor:
    """Return the tensor with its values in memory in row order, copying it if need be.

    A copy is also needed where torch represents a zero tensor or a negation by a flag alone.
    """
    if tensor.is_contiguous() and tensor.data_ptr() and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class Operands(NamedTuple):
    """The tensors for the update of one tile.

    Its gradient is ``deltas.T @ inputs``, or without ``deltas`` just ``inputs``. ``arrays`` are the
    weights and their state. A vector counts as one row.
    """

    deltas: Tensor | None
    inputs: Tensor
    arrays: Sequence[Tensor]
    unit_scales: Tensor | None = None

    def sizes(self) -> tuple[int, int, int, int]:
        """Return rows, columns, depth and the stride of ``deltas``.

        Raises if a tensor does not fit them, which C would not notice.
        """
        deltas, inputs, arrays, unit_scales = self
        rows = inputs.shape[0] if inputs.ndim > 1 else 1
        columns, depth, stride = inputs.numel() // rows, 0, 0
        if deltas is not None:
            (depth, rows), stride = deltas.shape, deltas.stride(0)
        sizes = [(each, rows * columns) for each in arrays]
        for tensor, size in sizes if unit_scales is None else [*sizes, (unit_scales, rows)]:
            found = tensor.numel(), tensor.dtype, tensor.device, tensor.is_contiguous()
            if found != (size, inputs.dtype, inputs.device, True):
                raise ValueError(
                    f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} on {tensor.device} "
                    f"does not fit its gradient of {rows} x {columns}"
                )
        return rows, columns, depth, stride

    def addresses(self) -> list[int]:
        """Return the pointers for ``ADDRESS_FIELDS``. The padding arrays are never touched."""
        spare = [self.inputs] * (MAX_ARRAYS - len(self.arrays))
        tensors = self.deltas, self.inputs, self.unit_scales, *self.arrays, *spare
        return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


class NativeRule(Protocol):
    """An update formula, compiled for a device. It takes factors of up to ``max_depth`` rows."""

    max_depth: int

    def bind(self, operands: Operands) -> Launch:
        """Return a function that updates these tensors, given the step's scalars."""

    def row_squares(self, operands: Operands, scalars: Sequence[float]) -> Tensor:
        """Return the squared norm of each row of the adjusted gradient."""

    def scratch_bytes(self, rows: int, columns: int, takes_norms: bool) -> int:
        """Return the most memory that the rule allocates for such a tile."""

    def discard(self) -> None:
        """Remove the rule from any cache, because it has given a wrong result."""
