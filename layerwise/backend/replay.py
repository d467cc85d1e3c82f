"""Records the operators that a function runs on the CPU, and replays them without its Python.

A recording keeps every tensor that the function made. A replay computes into those same tensors, so
it makes no views and needs no autograd graph.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from .torch_internals import (
    FUNCTION_TABLES,
    DispatchMode,
    dispatch_mode_count,
    foreach_copy_,
    schema_of,
    tree_leaves,
    tree_map_only,
    unwrapped,
)

Result = TypeVar("Result", bound=Tensor | None)

_aten = torch.ops.aten
# Their results, or the shapes of those, would differ in a replay.
_UNREPEATABLE_TAGS = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
}
_UNINITIALIZED_FACTORIES = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty}
_FACTORY_ARGUMENTS = {"dtype", "layout", "device", "pin_memory"}


class _Current(threading.local):
    """The recording that this thread is making, if any."""

    recording: "Recording | None" = None


_current = _Current()


def call(function: Callable[..., Result], variables: Mapping[Any, Any] | None = None) -> Result:
    """Return ``function(*variables.values())``, and add the call to any current recording.

    This is for work that torch does not see, as in C or NumPy. A replay calls the function again,
    with its own values for variables of those keys.
    """
    if (recording := _current.recording) is None:
        return function(*variables.values()) if variables else function()
    return recording.add_call(function, variables or {})


def is_unobserved() -> bool:
    """Return whether no dispatch mode but ours is active. A FLOP counter would miss a ``call``."""
    return dispatch_mode_count() == (_current.recording is not None)


class Recording(DispatchMode):
    """A record of the operators that ran inside ``capturing``. It can replay if ``is_complete``."""

    def __init__(self) -> None:
        super().__init__()
        self.is_complete = True
        self._steps: list[Callable[[], object]] = []
        self._variables: dict[Any, Any] = {}

    @contextmanager
    def capturing(self) -> Iterator[None]:
        with self, _as_current(self):
            yield

    def replay(self, variables: Mapping[Any, Any]) -> None:
        """Run the recorded steps again, with these values for the variables of each ``call``."""
        self._variables.update(variables)
        for step in self._steps:
            step()

    def add_call(self, function: Callable[..., Result], variables: Mapping[Any, Any]) -> Result:
        """Call ``function`` now, and record it as one step, without the operators inside it."""
        with _as_current(None):
            result = function(*variables.values())
        keys, look_up = tuple(variables), self._variables.__getitem__
        step = (lambda: function(*map(look_up, keys))) if keys else function
        self._steps.append(step if result is None else partial(_compute_into, _alias(result), step))
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if _current.recording is self:
            self._add_operator(op, *tree_map_only(Tensor, _alias, (args, kwargs or {}, result)))
        return result

    def _add_operator(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if _UNREPEATABLE_TAGS.intersection(op.tags):
            self.is_complete = False
        elif op.overloadpacket in _UNINITIALIZED_FACTORIES or torch.Tag.inplace_view in op.tags:
            pass
        elif schema_of(op).is_mutable:
            name = op.overloadpacket.__name__
            in_place = getattr(Tensor, name, None) if name.endswith("_") else None
            self._steps.append(partial(in_place or unwrapped(op), *args, **kwargs))
        elif not _storages(result) <= _storages((args, kwargs)):  # Views need no replay.
            self._steps.append(_replay_step(op, args, kwargs, result))


@contextmanager
def _as_current(recording: Recording | None) -> Iterator[None]:
    before, _current.recording = _current.recording, recording
    try:
        yield
    finally:
        _current.recording = before


def _alias(tensor: Tensor) -> Tensor:
    """Return a tensor that keeps the same memory alive, but not autograd's graph."""
    with _as_current(None):
        return tensor.detach()


def _storages(values: Any) -> set[int]:
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor) and x.numel())
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


def _replay_step(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Callable[[], object]:
    """Return a step that computes the operator into ``result`` again, by the fastest call."""
    if op is _aten.relu.default:  # Its own ``out=`` computes elsewhere, and then copies.
        return partial(torch.clamp_min, *args, 0, out=result)
    if isinstance(result, Tensor) and (found := _out_variant(op)):
        variant, out, names = found
        given = {name: value for name, value in kwargs.items() if name in names}
        for bindings in FUNCTION_TABLES:
            with suppress(AttributeError, TypeError):
                function = getattr(bindings, op.overloadpacket.__name__)
                function(*args, **given, out=result)
                return partial(function, *args, **given, out=result)
        return partial(unwrapped(variant), *args, **given, **{out: result})
    return partial(_compute_into, result, partial(unwrapped(op), *args, **kwargs))


@functools.cache
def _out_variant(op: Any) -> tuple[Any, str, set[str]] | None:
    """Return the operator's ``out=`` overload, its name for ``out``, and all its argument names."""

    def signature(schema: Any) -> list[tuple[str, str]]:
        arguments = (x for x in schema.arguments if not x.is_out)
        return [(x.name, str(x.type)) for x in arguments if x.name not in _FACTORY_ARGUMENTS]

    for name in op.overloadpacket.overloads():
        variant = getattr(op.overloadpacket, name)
        outs = [x.name for x in schema_of(variant).arguments if x.is_out]
        if len(outs) == 1 and signature(schema_of(variant)) == signature(schema_of(op)):
            return variant, outs[0], {x.name for x in schema_of(variant).arguments}
    return None


def _compute_into(kept: Any, compute: Callable[[], Any]) -> None:
    found = compute()
    if isinstance(kept, Tensor):
        kept.copy_(found)
    else:
        pairs = [pair for pair in zip(kept, found, strict=True) if pair[0] is not None]
        foreach_copy_([pair[0] for pair in pairs], [pair[1] for pair in pairs])
