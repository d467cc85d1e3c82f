"""torch's global flags for TF32 and cuDNN, which we set while we compute, and then put back."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..system.concurrency import FLAGS

_backends: Any = torch.backends
_cudnn, _onednn = _backends.cudnn, _backends.mkldnn
_CUDA_OPERATORS = _backends.cuda.matmul, _cudnn.conv, _cudnn.rnn
_CPU_OPERATORS = _onednn.matmul, _onednn.conv, _onednn.rnn
_OPERATORS = *_CUDA_OPERATORS, *_CPU_OPERATORS

# All threads share the flags. So the first call to enter saves them, and the last to leave
# restores them.
requests: list[bool] = []  # For each active call, whether it wants TF32.
_callers_flags = contextlib.ExitStack()


@contextlib.contextmanager
def overridden(tf32: bool) -> Iterator[None]:
    """Compute float32 at full precision, except on CUDA with ``tf32``. Also make cuDNN choose
    deterministic convolutions."""
    try:
        with FLAGS:
            requests.append(tf32)
            if len(requests) == 1:
                _callers_flags.callback(_restorer())
            _set(all(requests))
        yield
    finally:
        with FLAGS:
            requests.remove(tf32)
            if requests:
                _set(all(requests))
            else:
                _callers_flags.close()


def _set(tf32: bool) -> None:
    _cudnn.deterministic, _cudnn.benchmark = True, False
    # Parts of torch read its older flags, and raise if those disagree with the newer ones.
    _cudnn.allow_tf32 = _backends.cuda.matmul.allow_tf32 = tf32
    for operator in _OPERATORS:
        operator.fp32_precision = "tf32" if tf32 and operator in _CUDA_OPERATORS else "ieee"


def _restorer() -> Callable[[], None]:
    """Return a function that puts the flags back as they are now."""
    search = _cudnn.deterministic, _cudnn.benchmark
    precisions = [operator.fp32_precision for operator in _OPERATORS]
    # If the user has set the newer flags, reading the older ones raises. They have their defaults.
    allow_tf32, matmul_precision = True, "highest"
    with contextlib.suppress(RuntimeError):
        allow_tf32 = _cudnn.allow_tf32
    with contextlib.suppress(RuntimeError):
        matmul_precision = torch.get_float32_matmul_precision()

    def restore() -> None:
        _cudnn.deterministic, _cudnn.benchmark = search
        _cudnn.allow_tf32 = allow_tf32
        torch.set_float32_matmul_precision(matmul_precision)
        for operator, precision in zip(_OPERATORS, precisions, strict=True):
            operator.fp32_precision = "none"  # Try inheriting from the backend first.
            if operator.fp32_precision != precision:
                operator.fp32_precision = precision

    return restore
