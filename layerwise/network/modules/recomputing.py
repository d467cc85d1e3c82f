"""Drops the activations inside the blocks of a module, and computes them again going backward.

``torch.utils.checkpoint`` cannot do this here. It imports the compiler, which takes more memory
than many a budget, and by the backward pass the module holds its own tensors again, not the pass's.
"""

import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from ...backend.torch_internals import buffer_table, tree_map_only, version_of
from ...core.errors import ConfigurationError

# Called as a block begins, with the block's parts. It returns the context in which to repeat it.
Snapshot = Callable[[Sequence[nn.Module]], AbstractContextManager[object]]


@contextlib.contextmanager
def recomputing(module: nn.Module, snapshot: Snapshot) -> Iterator[None]:
    """Give the module's blocks a ``forward`` that keeps only its arguments, for one call."""
    with contextlib.ExitStack() as stack:
        for part, forward in dict(_forwards(module, _size(module), snapshot)).items():
            if "forward" not in vars(part):
                vars(part)["forward"] = forward
                stack.callback(vars(part).pop, "forward")
        yield


def _forwards(
    part: nn.Module, whole: int, snapshot: Snapshot
) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    """Yield the blocks within ``part``, each with its new ``forward``.

    A block is a child that is more than one of torch's own layers. A child that makes up most of
    the whole module is searched in turn, since recomputing it in one piece would save nothing.
    """
    if is_compiled(part):
        return  # Compiled code does not look up its children's methods again.
    if type(part).forward is nn.Sequential.forward and isinstance(part, nn.Sequential):
        yield part, partial(_in_runs, part, snapshot)
    for child in part.children():
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if is_list or 2 * _size(child) > whole:
            yield from _forwards(child, whole, snapshot)
        elif not _is_single_layer(child):
            yield child, partial(_call, child.forward, [child], snapshot)


def is_compiled(part: nn.Module) -> bool:
    return hasattr(part, "_orig_mod") or bool(getattr(part, "_compiled_call_impl", None))


def _size(part: nn.Module) -> int:
    return sum(1 for _ in part.modules())


def _is_single_layer(part: nn.Module) -> bool:
    return type(part).__module__.startswith("torch.nn.") and _size(part) == 1


def _in_runs(sequence: nn.Sequential, snapshot: Snapshot, x: Any) -> Any:
    """Run a ``Sequential``. Of n single layers in a row, about √n at a time make a block."""
    for are_single, group in itertools.groupby(sequence, _is_single_layer):
        parts = list(group)
        size = math.isqrt(len(parts) - 1) + 1
        for run in (parts[start : start + size] for start in range(0, len(parts), size)):
            if are_single and len(run) > 1:
                x = _call(partial(_in_turn, run), run, snapshot, x)
            else:
                x = _in_turn(run, x)
    return x


def _in_turn(parts: Sequence[nn.Module], x: Any) -> Any:
    for part in parts:
        x = part(x)
    return x


def _call(
    forward: Callable[..., Any],
    parts: Sequence[nn.Module],
    snapshot: Snapshot,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # An argument such as a cache of keys would be changed twice.
    if not (torch.is_grad_enabled() and _is_plain([*args, *kwargs.values()])):
        return forward(*args, **kwargs)
    every = [each for part in parts for each in part.modules()]
    block = _Block(forward, _copied((args, kwargs)), snapshot(every))
    with saved_tensors_hooks(block.drop, block.fetch):
        return forward(*args, **kwargs)


def _is_plain(value: object) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))  # type: ignore[call-overload]
    return isinstance(value, Tensor | int | float | str | None)


def _copied(arguments: Any) -> Any:
    """Copy the tensors, which the block or later code may change in place."""
    copies: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:  # Attention asks whether its query is its key.
            copies[id(tensor)] = tensor.clone()
        return copies[id(tensor)]

    return tree_map_only(Tensor, copy, arguments)


@dataclass
class _Saved:
    """What autograd holds in place of a tensor. It gets its ``tensor`` when the block repeats."""

    shape: torch.Size
    tensor: Tensor | None = None


class _Block:
    """One call of a block, with what it takes to repeat it."""

    def __init__(
        self, forward: Callable[..., Any], arguments: Any, as_it_was: AbstractContextManager[object]
    ) -> None:
        self._repeat: Any = forward, arguments, as_it_was
        self._saved: list[weakref.ref[_Saved]] = []

    def drop(self, tensor: Tensor) -> _Saved:
        self._saved.append(weakref.ref(saved := _Saved(tensor.shape)))
        return saved

    def fetch(self, saved: _Saved) -> Tensor:
        if self._repeat:
            self._compute()
        assert saved.tensor is not None
        return saved.tensor

    def _compute(self) -> None:
        (forward, (args, kwargs), as_it_was), self._repeat = self._repeat, None
        found: list[Tensor] = []
        versions: list[int] = []

        def keep(tensor: Tensor) -> int:
            found.append(tensor.detach())
            versions.append(version_of(tensor))
            return len(found) - 1

        with as_it_was, torch.enable_grad(), saved_tensors_hooks(keep, found.__getitem__):
            forward(*args, **kwargs)
        if list(map(version_of, found)) != versions:  # Under hooks, autograd does not check this.
            raise RuntimeError("an inplace operation has changed a tensor that a gradient needs.")
        pairs = [(ref(), x) for ref, x in zip(self._saved, found, strict=False)]
        if len(found) != len(self._saved) or any(s and s.shape != x.shape for s, x in pairs):
            raise ConfigurationError(
                "a block of a module took other steps when it was computed again, so its gradient "
                "would be wrong. Give recompute=False."
            )
        for saved, tensor in pairs:
            if saved:
                saved.tensor = tensor


def tables_of(parts: Sequence[nn.Module]) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Return each part's table of attributes and of buffers, beside a copy as it is now."""
    attributes = [(vars(part), dict(vars(part))) for part in parts]
    return attributes + [(buffer_table(x), _copied(dict(buffer_table(x)))) for x in parts]
