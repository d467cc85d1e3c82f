"""The memory that torch's CPU kernels take for themselves, which shows in no tensor of a trace.

``device_memory.allocator_slack`` covers a kernel that only copies its operands. These can take many
times as much. The figures for oneDNN were measured with AVX2.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backend import devices
from ..backend.torch_internals import FUSED_ATTENTION_OPERATORS
from ..network.modules.outlines import tensors_in

_aten = torch.ops.aten
CONVOLUTIONS = _aten.convolution.default, _aten.convolution_backward.default

_CHANNELS_IN_A_BLOCK = 16  # With AVX-512. Other processors have fewer.
# oneDNN unrolls a kernel's code over the last axis, and a filter's gradient over its taps too.
_CODE_BYTES_PER_STEP = 64
_MAX_UNROLLED_TAPS = 14  # For more, it unfolds one row on each thread.
_MAX_UNFOLDED_LONE_ROW = 20480  # A batch of one row of up to so many elements skips oneDNN.


class Scratch(NamedTuple):
    """What one call takes. ``elements`` grow with the rows, and ``fixed_bytes`` do not.

    ``code_bytes`` are generated for each shape of the operands, and stay until the process ends.
    """

    elements: int
    fixed_bytes: int = 0
    code_bytes: int = 0


def scratch_of(op: Any, args: Any, result: Any) -> Scratch | None:
    """Return what the call would take on the CPU, if it is one that takes much."""
    if op is _aten.convolution.default:
        return _convolution(args[0], args[1], result, args[6], is_backward=False)
    if op is _aten.convolution_backward.default:
        return _convolution(args[1], args[2], args[0], args[7], is_backward=True)
    if op in FUSED_ATTENTION_OPERATORS:
        # For each step, each head's scores and their softmax, and two of the widest projection.
        x, heads = args[0], [arg for arg in args if isinstance(arg, int)][1]
        widest = max(len(each) for each in tensors_in(args[1:]) if each.ndim == 1)
        return Scratch(x.numel() // x.shape[-1] * 2 * (heads * x.shape[-2] + widest))
    return None


def _convolution(
    x: Tensor, filters: Tensor, y: Tensor, is_transposed: bool, is_backward: bool
) -> Scratch:
    narrow = x if is_transposed else y
    unfolded = narrow.numel() // len(filters) * math.prod(filters.shape[1:])
    if devices.unfolds_convolutions(x.itemsize):
        return Scratch(unfolded)
    # Unless channels are last, oneDNN copies both sides into whole blocks of channels.
    is_copied = x.stride(1) != 1 or x.ndim == 3
    blocked = _in_whole_blocks(x) + _in_whole_blocks(y) if is_copied else 0
    taps, rows = filters.shape[-1], max(1, len(x))
    is_unrolled = taps <= _MAX_UNROLLED_TAPS
    if is_unrolled:
        unfolded_rows = 1 if x.numel() // rows <= _MAX_UNFOLDED_LONE_ROW else 0
    else:
        unfolded_rows = torch.get_num_threads()
    code = (
        _CODE_BYTES_PER_STEP * narrow.shape[-1] * (1 + taps if is_backward and is_unrolled else 1)
    )
    # The code grows in a buffer that is copied when it is full.
    return Scratch(blocked, max(code, unfolded_rows * unfolded // rows * x.itemsize), code)


def _in_whole_blocks(tensor: Tensor) -> int:
    channels = tensor.shape[1]
    return tensor.numel() // channels * (channels + -channels % _CHANNELS_IN_A_BLOCK)
