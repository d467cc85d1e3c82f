"""Finds the blocks of a caller's model: the sets of parameters that train in turn."""

import fnmatch
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ...core.errors import ConfigurationError

# Small layers learn sooner if several train together, and their state is small in any case.
_PARAMETERS_IN_A_BLOCK, _FEWEST_BLOCKS = 20_000_000, 6
_LEAST_SHARE_OF_A_STACK = 0.25  # A smaller stack of another class is a head or a stem.


class Block(NamedTuple):
    """The parameters that train together, and the name of the module or modules that hold them."""

    name: str
    params: list[Tensor]


def find_blocks(
    module: nn.Module, trainable: set[Tensor], given: Any, size: int | None, always: Any
) -> tuple[list[Block], list[Tensor]]:
    """Return the blocks, of ``size`` parts each, and the parameters that always train."""
    names = _Names(module, trainable)
    permanent = names.block(always, "always").params if always else []
    if is_auto := isinstance(given, str) and given == "auto":
        parts = [
            Block(name, list(x.parameters())) for name, x in _stacked_modules(module, trainable)
        ]
    elif isinstance(given, str) or not isinstance(given, Iterable):
        raise ConfigurationError(
            "blocks is 'auto', or a list of modules, of lists of them or of name patterns, not "
            f"{given if isinstance(given, str) else type(given).__name__!r}."
        )
    else:
        parts = [names.block(each, "blocks") for each in given]
    wanted = trainable.difference(permanent)
    parts = [Block(name, [x for x in params if x in wanted]) for name, params in parts]
    if not (parts := [part for part in parts if part.params]):
        raise ConfigurationError(
            "no block has a parameter to train. Name some blocks, let their parameters require a "
            "gradient, and leave them out of always=."
        )
    size = size or (_default_size(parts) if is_auto else 1)
    blocks = [_joined(parts[start : start + size]) for start in range(0, len(parts), size)]
    _require_disjoint(blocks, names)
    return blocks, permanent


def _count(params: Iterable[Tensor]) -> int:
    return sum(param.numel() for param in params)


def _default_size(parts: Sequence[Block]) -> int:
    largest = max(_count(part.params) for part in parts)
    return max(1, min(_PARAMETERS_IN_A_BLOCK // max(1, largest), len(parts) // _FEWEST_BLOCKS))


def _joined(parts: Sequence[Block]) -> Block:
    name = parts[0].name if len(parts) == 1 else f"{parts[0].name} to {parts[-1].name}"
    return Block(name, list(dict.fromkeys(x for part in parts for x in part.params)))


class _Stack(NamedTuple):
    members: list[tuple[str, nn.Module]]
    kind: type
    size: int


def _stacks(module: nn.Module, trainable: set[Tensor], prefix: str = "") -> list[_Stack]:
    """Return the outermost containers in which a class with parameters occurs more than once.

    A container gives way to the stacks inside it if one of another class outweighs its repeats, or
    if only one of its members trains.
    """

    def size(modules: Iterable[nn.Module]) -> int:
        return _count(x for each in modules for x in each.parameters() if x in trainable)

    children = [(prefix + name, x) for name, x in module.named_children() if _count(x.parameters())]
    inner = {x: _stacks(x, trainable, f"{name}.") for name, x in children}
    if children and isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict):
        kinds = {x: type_before_parametrizations(x) for x in inner}
        ((kind, count),) = Counter(kinds[x] for _, x in children).most_common(1)
        repeats = size(x for x in inner if kinds[x] is kind)
        others = [stack.size for x in inner if kinds[x] is not kind for stack in inner[x]]
        is_wrapper = sum(bool(size([x])) for x in inner) == 1 and any(inner.values())
        if count > 1 and repeats >= max(others, default=0) and not is_wrapper:
            return [_Stack(children, kind, size([module]))]
    return [stack for stacks in inner.values() for stack in stacks]


def _stacked_modules(module: nn.Module, trainable: set[Tensor]) -> list[tuple[str, nn.Module]]:
    """Return the members of the largest stack and of its peers, such as a decoder's."""
    if not (stacks := _stacks(module, trainable)):
        raise ConfigurationError(
            f"{type(module).__name__} has no repeated stack of layers for blocks='auto' to take. "
            "Give blocks as a list of its modules, or of patterns for their names."
        )
    main = max(stacks, key=lambda stack: stack.size)
    peers = [
        x for x in stacks if x.kind is main.kind or x.size >= _LEAST_SHARE_OF_A_STACK * main.size
    ]
    return [member for stack in peers for member in stack.members]


class _Names:
    """Looks up the parameters that the caller names by a module, a pattern or themselves."""

    def __init__(self, module: nn.Module, trainable: set[Tensor]) -> None:
        self._params = dict(module.named_parameters(remove_duplicate=False))
        named = itertools.chain(module.named_modules(), module.named_parameters())
        self.of = {id(x): name or type(x).__name__ for name, x in named}
        self._trainable = trainable

    def block(self, given: Any, option: str) -> Block:
        block = self._part(given, option)
        if self._trainable.isdisjoint(block.params):
            raise ConfigurationError(
                f"{option} names {block.name}, which has no parameter that requires a gradient and "
                "is in the optimizer's groups. Unfreeze it, or leave it out."
            )
        return block

    def _part(self, given: Any, option: str) -> Block:
        if isinstance(given, str):
            patterns = (name := given.rstrip(".")), f"{name}.*"
            found = [x for own, x in self._params.items() if _matches(own, patterns)]
            if not found:
                raise ConfigurationError(
                    f"{option} has {given!r}, which matches no name. The names are those of "
                    f"named_parameters(), such as {list(self._params)[len(self._params) // 2]!r}."
                )
            return Block(name, list(dict.fromkeys(found)))
        if id(given) in self.of:
            params = [given] if isinstance(given, Tensor) else list(given.parameters())
            return Block(self.of[id(given)], params)
        is_list = isinstance(given, Iterable) and not isinstance(given, Tensor)
        if is_list and (parts := [self._part(each, option) for each in given]):
            return _joined(parts)
        raise ConfigurationError(
            f"{option} has a {type(given).__name__} that is no part of the model. Give its own "
            "modules, or patterns for their names."
        )


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _require_disjoint(blocks: Sequence[Block], names: _Names) -> None:
    owners: dict[Tensor, Block] = {}
    shared = [(x, x, b) for b in blocks for x in b.params if owners.setdefault(x, b) is not b]
    shared += [(a, b, owners[b]) for a, b in sharing_memory(owners) if owners[a] is not owners[b]]
    for param, _, other in shared:
        raise ConfigurationError(
            f"the blocks {owners[param].name} and {other.name} overlap: they share "
            f"{names.of[id(param)]}. Make them one block, or name that weight in always=."
        )


def sharing_memory(params: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield pairs of distinct parameters whose memory overlaps, as after ``a.data = b.data``."""
    real = (x for x in params if type(x) is nn.Parameter and not x.is_meta and x.numel())
    last, end = None, 0
    for param in sorted(real, key=Tensor.data_ptr):
        if last is not None and param.data_ptr() < end and param.device == last.device:
            yield last, param
        if param.data_ptr() + param.nbytes > end:
            last, end = param, param.data_ptr() + param.nbytes
