"""A parameter that says it is on the device, while its values may be in the host's memory.

The caller's code therefore sees an ordinary model, which ``model.to(device)`` leaves alone.
Autograd saves this tensor and not its values, so the backward pass fetches them again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...backend import devices, transfers
from ...backend.torch_internals import (
    CONVERT_OPERATOR,
    WrapperTensor,
    as_plain_tensors,
    can_take_data_of,
    never_compiled,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from ...network.modules.linear import factored_linear, linear_call, product_dtype
from ...storage.product import FixedMatrix
from ...storage.store import Place, Store
from ...storage.tiles import ALL_ROWS

_aten = torch.ops.aten
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
# A loss takes several float32 copies of the last layer's output, with no weight in between.
_COPIES_OF_A_RESULT = 10


class StreamedStore(Store):
    """A store that visits the device. It keeps its copy on the host until its values change.

    ``before_use`` is told how many more bytes the device is about to need.
    """

    def __init__(self, tensor: Tensor, away: Place, tile_elements: int) -> None:
        super().__init__(tensor, Place(tensor.device))
        self.away, self.tile_elements = away, tile_elements
        self.before_use: Callable[[int], None] | None = None
        self._unchanged: Store | None = None

    def copy(self) -> "StreamedStore":
        """Return a copy that is away."""
        values = Store.copy_of(self, self.away).read(ALL_ROWS, devices.HOST)
        copy = StreamedStore(values, self.away, self.tile_elements)
        copy.place = self.away
        return copy

    def bring(self, device: torch.device) -> None:
        if self.device != device:
            self._unchanged = Store(self._tensor, self.place)
            self.move(Place(device))

    def send_away(self) -> None:
        if self._unchanged:
            self._tensor, self.place = self._unchanged._tensor, self._unchanged.place
            self._unchanged = None
        elif self.device != devices.HOST:
            self.move(self.away)

    def make_own(self) -> None:
        """Prepare for writes. In a model's own file, each page that is written stays in memory."""
        self._unchanged = None
        if self.device == devices.HOST:
            self.move(self.away)
        super().make_own()


class StreamedTensor(WrapperTensor):
    """A store's values, or a view of them. Each operator fetches what it needs, and lets it go."""

    cell: list[StreamedStore]  # Its views share the list, so that all can be given another store.

    @property
    def store(self) -> StreamedStore:
        return self.cell[0]

    @classmethod
    def over(
        cls, cell: list[StreamedStore], device: torch.device, like: Tensor
    ) -> "StreamedTensor":
        layout = {"strides": like.stride(), "storage_offset": like.storage_offset()}
        tensor: StreamedTensor = cls(like.shape, cell[0].dtype, device, **layout)
        tensor.cell = cell
        return tensor

    @classmethod
    def parameter(cls, store: StreamedStore, like: Tensor, device: torch.device) -> Tensor:
        whole = cls.over([store], device, torch.empty(store.shape, device="meta"))
        return nn.Parameter(whole, like.requires_grad)

    def stored(self) -> Tensor:
        """Return the values as a plain tensor, wherever they are, without a copy."""
        whole = self.store.read(ALL_ROWS, self.store.device)
        start = whole.storage_offset() + self.storage_offset()
        return whole.as_strided(self.shape, self.stride(), start)

    # Libraries find tied weights by their memory.

    def data_ptr(self) -> int:
        return self.stored().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.stored().untyped_storage()

    def take_memory(self) -> None:
        raise RuntimeError("a weight under memory_budget has no fixed memory; use its clone().")

    def tolist(self) -> Any:
        return self.stored().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StreamedTensor({self.stored()!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        store = self.store.copy()
        if isinstance(self, nn.Parameter):
            return self.parameter(store, self, self.device)
        return self.over([store], self.device, self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle it as a plain tensor on the host."""
        plain = self.stored().cpu()
        plain = nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain
        return plain.__reduce_ex__(protocol)

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with as_plain_tensors():
            if func is can_take_data_of and isinstance(args[0], cls):
                return True
            if func == _SET_DATA:
                return _set_data(*args)
            if (call := linear_call(func, args, kwargs)) and (y := _linear(*call)) is not None:
                return y
            return func(*args, **kwargs or {})

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        with as_plain_tensors():
            # Under inference_mode, operators such as reshape and linear arrive in one piece.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            if not isinstance(first, cls):
                return _run_on_fetched(func, args, kwargs)
            if func.is_view and func is not _aten.view.dtype:
                return _view(func, first, args[1:], kwargs)
            if func is _aten.embedding.default and first.store.device != first.device:
                rows = func(first.stored(), _fetched(args[1]).cpu(), *args[2:], **kwargs)
                return transfers.upload(rows, first.device)
            if func is CONVERT_OPERATOR and kwargs.get("device") == devices.HOST:
                return func(first.stored(), **kwargs)
            if func is _aten.copy_.default:
                first.store.make_own()
                first.stored().copy_(tree_map_only(cls, cls.stored, args[1]))
                return first
            return _run_on_fetched(func, args, kwargs)


def become(param: Tensor, other: Tensor) -> None:
    """Give a parameter another's class and values. Its owners keep the object that they hold."""
    own = {name: x for name, x in vars(param).items() if name not in ("cell", "_is_param")}
    torch.utils.swap_tensors(param, other)
    vars(param).update(own)


def _set_data(tensor: StreamedTensor, values: Tensor) -> None:
    if (values.shape, values.dtype, values.device) != (tensor.shape, tensor.dtype, tensor.device):
        become(tensor, nn.Parameter(_fetched(values), tensor.requires_grad))
    elif values.data_ptr() != tensor.data_ptr() or values.stride() != tensor.stride():
        values, store = values.detach().clone(), tensor.store
        # An earlier ``.data`` must keep the old values, since EMA and SAM put it back later.
        tensor.cell[0], tensor.cell = store.copy(), [store]
        tensor.data.copy_(values)


def _linear(x: Any, weight: Any, bias: Tensor | None, is_transposed: bool) -> Tensor | None:
    """Multiply by a fixed matrix a tile at a time. Return ``None`` to leave the call to torch."""
    is_whole = isinstance(weight, StreamedTensor) and weight.shape == weight.store.shape
    if not (is_whole and weight.ndim == 2 and weight.is_contiguous()):
        return None
    is_trained = weight.requires_grad and torch.is_grad_enabled()
    if is_trained or not (dtype := product_dtype(x, weight, is_transposed)):
        return None
    store = weight.store
    if store.before_use:
        result_bytes = x.nbytes // x.shape[-1] * weight.shape[is_transposed]
        store.before_use(_COPIES_OF_A_RESULT * result_bytes)
    return factored_linear(x, FixedMatrix(store, store.tile_elements), is_transposed, bias, dtype)


def _view(func: Any, base: StreamedTensor, args: Any, kwargs: Any) -> Any:
    layout = base.shape, base.stride(), base.storage_offset()
    outline = torch.empty(base.store.shape, dtype=base.dtype, device="meta").as_strided(*layout)
    views = func(outline, *args, **kwargs)
    with torch.inference_mode(base.is_inference()):
        return tree_map_only(Tensor, partial(StreamedTensor.over, base.cell, base.device), views)


def _fetched(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, StreamedTensor):
        return tensor
    return transfers.upload(_unexpanded(tensor), tensor.device).expand(tensor.shape)


def _unexpanded(tensor: StreamedTensor) -> Tensor:
    """Return the stored values once, though ``matmul`` may have repeated them for each row."""
    return tensor.stored()[tuple(slice(None if step else 1) for step in tensor.stride())]


def _run_on_fetched(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator on copies of the weights, and store those that it has changed."""
    declared = schema_of(func).arguments
    given = dict(zip((x.name for x in declared), args, strict=False)) | kwargs
    changed = [given.get(x.name) for x in declared if x.alias_info and x.alias_info.is_write]
    written = [x for x in tree_leaves(changed) if isinstance(x, StreamedTensor)]
    tensors = [x for x in tree_leaves(given) if isinstance(x, Tensor)]
    streamed = [x for x in tensors if isinstance(x, StreamedTensor)]
    if before_use := streamed[0].store.before_use:  # The result is about as large as the input.
        inputs = sum(x.nbytes for x in tensors if not isinstance(x, StreamedTensor))
        away = sum(_unexpanded(x).nbytes for x in streamed if x.store.device != x.device)
        before_use(away + _COPIES_OF_A_RESULT * inputs)
    copies = {id(x): _fetched(x) for x in streamed}
    args, kwargs = tree_map_only(StreamedTensor, lambda x: copies[id(x)], (args, kwargs))
    result = func(*args, **kwargs)
    for tensor in written:
        tensor.store.make_own()
        tensor.stored().copy_(copies[id(tensor)])
    originals = {id(copies[id(tensor)]): tensor for tensor in written}
    return tree_map_only(Tensor, lambda x: originals.get(id(x), x), result) if written else result
