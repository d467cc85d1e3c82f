"""Every private name of torch that the package uses. Look here first when torch is upgraded."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.dropout import _DropoutNd
from torch.utils import _foreach_utils, _python_dispatch, _pytree, checkpoint

Function = TypeVar("Function", bound=Callable[..., Any])
BatchNorm, ConvNd, DropoutNd = _BatchNorm, _ConvNd, _DropoutNd

tree_leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
tree_map_only: Callable[..., Any] = _pytree.tree_map_only
foreach_norm, foreach_copy_ = torch._foreach_norm, torch._foreach_copy_
fp32_precision_of = torch._C._get_fp32_precision_getter  # The public way takes six times as long.
has_amx, has_avx512_bf16 = torch.cpu._is_amx_tile_supported, torch.cpu._is_avx512_bf16_supported
has_storage = torch._C._has_storage
can_take_data_of = torch._has_compatible_shallow_copy_type
dispatch_mode_count = torch._C._len_torch_dispatch_stack
are_functorch_transforms_active = torch._C._are_functorch_transforms_active
# Unlike ``torch.compiler.disable``, it imports the compiler only at the first call.
never_compiled: Callable[[Function], Function] = vars(torch)["_disable_dynamo"]
REPLICATE = "_replicate_for_data_parallel"  # The method by which ``DataParallel`` copies a module.

schema_of = attrgetter("_schema")  # Of an operator.
unwrapped = attrgetter("_op")  # An operator without its Python wrapper.
version_of = attrgetter("_version")  # Of a tensor. It rises at each change in place.
accumulation_hooks = attrgetter("_post_accumulate_grad_hooks")
# The dicts in which a module keeps its own tensors, and the buffers that it does not save.
parameter_table, buffer_table = attrgetter("_parameters"), attrgetter("_buffers")
unsaved_buffer_names = attrgetter("_non_persistent_buffers_set")

SOFTMAX_OPERATOR = torch.ops.aten._softmax.default
CONVERT_OPERATOR = torch.ops.aten._to_copy.default  # What ``Tensor.to`` runs.
# What ``nn.MultiheadAttention`` and ``nn.TransformerEncoderLayer`` run without gradients.
FUSED_ATTENTION_OPERATORS = (
    torch.ops.aten._native_multi_head_attention.default,
    torch.ops.aten._transformer_encoder_layer_fwd.default,
)
# torch's Python bindings. Calling one takes a third of the time of calling the operator.
FUNCTION_TABLES = torch._C._VariableFunctions, torch._C._nn
# torch's C extension, through which we find the OpenMP runtime that it links to.
EXTENSION_PATH = torch._C.__file__

# The public way to oneDNN, ``to_mkldnn()``, copies both operands.
_onednn = torch.ops.mkldnn
HAS_ONEDNN = torch.backends.mkldnn.is_available() and all(
    hasattr(_onednn, name) for name in ("_linear_pointwise", "_reorder_linear_weight")
)


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """``x @ weight.T``. The weight may be packed."""
    result: Tensor = _onednn._linear_pointwise(x, weight, None, "none", [], "")
    return result


def onednn_pack(weight: Tensor, rows: int) -> Tensor:
    """Return a copy of ``weight`` in oneDNN's own layout, for inputs of ``rows`` rows."""
    packed: Tensor = _onednn._reorder_linear_weight(weight.contiguous(), rows)
    return packed


def onednn_supports(half: torch.dtype) -> bool:
    name = "_is_mkldnn_bf16_supported" if half == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return HAS_ONEDNN and bool(getattr(_onednn, name)())


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode whose first use does not import the compiler, which takes seconds."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@functools.cache
def _watch_assignments_to_data() -> torch.library.Library:
    """Make ``other.data = wrapper`` call ``wrapper.take_memory()`` first.

    That assignment copies a pointer, and calls neither ``__torch_function__`` nor
    ``__torch_dispatch__``. Its only operator is this check. Plain tensors lack the dispatch key
    under which we answer it.
    """
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: Tensor, source: Tensor) -> Any:
        if isinstance(source, WrapperTensor):
            source.take_memory()
        return check._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(check, kernel, "PythonTLSSnapshot")
    return library  # The kernel is registered for as long as this lives.


class WrapperTensor(Tensor):
    """A tensor without memory, whose operators go to its class's ``__torch_dispatch__``."""

    def __new__(
        cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, **layout: Any
    ) -> Any:
        _watch_assignments_to_data()
        new = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device, **layout)
        torch._C._set_throw_on_mutable_data_ptr(new)
        return new

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def take_memory(self) -> None:
        """Put the values into memory, and point this tensor to it."""
        raise NotImplementedError

    def __init_subclass__(cls) -> None:
        _foreach_utils._foreach_supported_types.append(cls)  # Lets ``foreach=True`` accept it.


as_plain_tensors = torch._C.DisableTorchFunctionSubclass
UNSCALE_OPERATOR = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
FOREACH_OPERATORS = {  # Each with the operator that it applies to every tensor.
    torch.ops.aten._foreach_norm: torch.ops.aten.linalg_vector_norm,
    torch.ops.aten._foreach_mul_: torch.ops.aten.mul_,
    torch.ops.aten._foreach_div_: torch.ops.aten.div_,
    torch.ops.aten._foreach_zero_: torch.ops.aten.zero_,
}


class _NotReentrant(checkpoint.CheckpointFunction):
    users, original = 0, checkpoint.CheckpointFunction

    @classmethod
    def apply(cls, function: Any, preserves: bool, *args: Any) -> Any:
        return checkpoint.checkpoint(
            function, *args, use_reentrant=False, preserve_rng_state=preserves
        )


@contextlib.contextmanager
def without_reentrant_checkpoints() -> Iterator[None]:
    """Run torch's reentrant checkpoints in its other way, which has the same results.

    A reentrant one gives its weights no gradient unless its input needs one too, and there is no
    hook between the caller's code and that decision.
    """
    _NotReentrant.users += 1
    vars(checkpoint)["CheckpointFunction"] = _NotReentrant
    try:
        yield
    finally:
        _NotReentrant.users -= 1
        if not _NotReentrant.users:
            vars(checkpoint)["CheckpointFunction"] = _NotReentrant.original


def let_step_unscale(optimizer: torch.optim.Optimizer) -> None:
    """Make a ``GradScaler`` always call ``step``, with ``grad_scale`` and ``found_inf`` set."""
    vars(optimizer)["_step_supports_amp_scaling"] = True


def is_torch_clipping() -> bool:
    """Return whether the running code was called by torch's ``clip_grad_norm_`` or its kin."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return torch.nn.utils.clip_grad.__name__ in modules


def will_accumulate(node: Any) -> bool | None:
    """Return whether this backward pass will accumulate into ``.grad`` at a leaf's ``node``.

    The result is ``None`` inside ``autograd.grad``, which returns the leaf's gradient instead.
    """
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:
        return None


def is_forward_mode_active() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def is_compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Return ``function.apply`` without its support for ``torch.func``, which is slow."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


def run_backward(roots: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    """Run ``torch.autograd.backward`` without its checks, which are slow and import SymPy."""
    torch.autograd._engine_run_backward(  # type: ignore[attr-defined]
        tuple(roots), tuple(gradients), False, False, (), True, accumulate_grad=True
    )


def backward_hooks(tensor: Tensor) -> Collection[Any]:
    return (tensor._backward_hooks or {}).values()
