"""Data that comes in batches: from a callable, or from a ``DataLoader`` or other re-iterable."""

import contextlib
import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sized
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..core import seeds
from ..core.errors import DataError
from .examples import Examples
from .loading.generators import Draws, Generators
from .parts import DataSpec, Parts, split_parts
from .sources.selections import Selection
from .sources.source import mark_data_error

STREAMED_BATCHES = 100
_LOADER_ARGUMENTS = (
    *("batch_size", "collate_fn", "pin_memory", "generator", "timeout", "num_workers"),
    *("worker_init_fn", "multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


class Replayable(ABC):
    """A callable that can also give the batch that belongs to a key, so runs resume exactly."""

    @abstractmethod
    def __call__(self) -> Any:
        """Return the next batch."""

    @abstractmethod
    def batch(self, key: seeds.Key) -> Any:
        """Return the batch that belongs to ``key``."""


class Stream(ABC):
    """Data that can only be read batch after batch.

    The first batch is read at once, so that a new model can be fitted to it and the plan can expect
    batches like it. ``length`` is the number of batches in a pass, if there are passes and their
    length is known.
    """

    has_passes = is_replayable = False
    length: int | None = None
    representative_batches: int | None = STREAMED_BATCHES
    first_parts: Parts

    def __init__(self, spec: DataSpec, given: Any) -> None:
        self._spec, self.given = spec, given
        self.generators = Generators([given])
        self.state_before_first = self.generators.state()

    @cached_property
    def first(self) -> Examples:
        return Examples(self._spec, self.first_parts)

    @property
    def rows(self) -> int:
        return self.first.rows

    def batches(
        self, key: seeds.Key, start: int = 0, draws: Draws | None = None
    ) -> Iterator[Examples]:
        """Yield the batches from number ``start`` on, to the end of a pass if there is one.

        With ``draws``, a pass that is taken up again is shuffled as it was before.
        """
        return map(partial(Examples, self._spec), self._read(key, start, draws))

    def endless(self, key: seeds.Key, start: int, draws: Draws | None) -> Iterator[Examples]:
        """Yield the batches from number ``start`` on, through one pass after another."""
        return self.batches(key, start)

    def note_resumed(self) -> None:  # noqa: B027
        """Take note that the generators now have the state of a saved run."""

    @abstractmethod
    def reopened(self) -> "Stream":
        """Return the same stream, with a newly read first batch."""

    @abstractmethod
    def _read(self, key: seeds.Key, start: int, draws: Draws | None) -> Iterator[Parts]:
        """As ``batches``, but before they are checked against the model."""

    def _parts(self, batch: Any, number: int) -> Parts:
        role = f"{self._spec.role} batch {number}'s".strip()
        return split_parts(replace(self._spec, role=role), _copied(batch))


class CallableStream(Stream):
    """An endless stream from a function that returns one batch at each call."""

    def __init__(self, spec: DataSpec, function: Any) -> None:
        super().__init__(spec, function)
        self.is_replayable = isinstance(function, Replayable)
        self.first_parts = self._parts(self._call(("first",)), 0)
        self._unused = [] if self.is_replayable else [self.first_parts]
        self._draws = self.generators.state().to_plain() != self.state_before_first.to_plain()

    def note_resumed(self) -> None:
        if self._draws:  # The saved run has had this batch already.
            self._unused = []

    def reopened(self) -> "CallableStream":
        return CallableStream(self._spec, self.given)

    def _read(self, key: seeds.Key, start: int, draws: Draws | None) -> Iterator[Parts]:
        for number in itertools.count(start):
            if self._unused:
                yield self._unused.pop()
            else:
                yield self._parts(self._call((*key, number)), number)

    def _call(self, key: seeds.Key) -> Any:
        try:
            return self.given.batch(key) if self.is_replayable else self.given()
        except StopIteration as error:
            message = f"the {self._spec.name} ran out of batches. A callable must never end."
            raise DataError(message) from error
        except Exception as error:
            raise mark_data_error(error) from error.__cause__


class IterableStream(Stream):
    """A stream from a re-iterable, such as a ``DataLoader``. Each iteration is one pass."""

    has_passes = True

    def __init__(self, spec: DataSpec, batches: Iterable[Any]) -> None:
        super().__init__(spec, batches)
        if isinstance(batches, Iterator):
            raise DataError(
                f"the {spec.name} is a {type(batches).__name__}, which can be read only once. "
                "Give a list, a DataLoader, or a callable that returns one batch."
            )
        self._picked: frozenset[int] | None = None  # The numbers of the batches, if not all.
        with contextlib.suppress(TypeError):  # A DataLoader has a length only if its dataset has.
            self.length = len(batches) if isinstance(batches, Sized) else None
        self._pass_length = self.length
        self._tokens: dict[int, object] = {}
        self.representative_batches = None if self.length else spec.max_batches
        self.first_parts = next(self._read((), 0, None))
        if self.length is None and spec.counts_batches:
            count = sum(1 for _ in itertools.islice(self._read((), 0, None), spec.max_batches))
            if count != spec.max_batches:
                self.length, self.representative_batches = count, None

    def over(self, batches: Iterable[Any]) -> "IterableStream":
        """Return a stream of other batches of the same kind."""
        return IterableStream(self._spec, batches)

    def reopened(self) -> "IterableStream":
        return IterableStream(replace(self._spec, counts_batches=False), self.given)

    def selecting(self, selection: Selection) -> "IterableStream":
        """Return a stream of the selected batches of each pass."""
        clone = copy.copy(self)
        clone._picked = frozenset(selection.all_rows().tolist())
        clone.length = clone._pass_length = selection.count
        return clone

    def endless(self, key: seeds.Key, start: int, draws: Draws | None) -> Iterator[Examples]:
        while True:
            if start and self._pass_length:  # A pass is read to its end, where a sampler may draw.
                start = (start - 1) % self._pass_length + 1
            yield from self.batches(key, start, draws)
            start = start if start > (self._pass_length or 0) else 0  # It lay beyond this pass.

    def _read(self, key: seeds.Key, start: int, draws: Draws | None) -> Iterator[Parts]:
        try:
            while (stopped_at := (yield from self._until_reset(start, draws))) is not None:
                start = stopped_at
        except Exception as error:
            raise mark_data_error(error) from error.__cause__

    def _until_reset(self, start: int, draws: Draws | None) -> Generator[Parts, None, int | None]:
        """Yield a pass's batches. If its iterator is reset meanwhile, return where to go on.

        A loader with persistent workers has one iterator, which a validation would reset.
        """
        with draws.opening_pass(start) if draws else contextlib.nullcontext():
            iterator = iter(self.given)
            token = self._tokens[id(iterator)] = object()
            picked = self._picked_parts(iterator, start)
            count = sum(1 for _ in itertools.islice(picked, start))
        for parts in picked:
            assert parts
            count += 1
            yield parts
            del parts
            if self._tokens[id(iterator)] is not token:
                return count
        if not count:
            raise DataError(f"the {self._spec.name} gave no batches. Each pass must start anew.")
        self._pass_length = count
        return None

    def _picked_parts(self, iterator: Iterator[Any], start: int) -> Iterator[Parts | None]:
        """Yield the selected batches of a pass, with ``None`` for each one before ``start``."""
        number, end = 0, object()
        for place in itertools.count():
            if (batch := next(iterator, end)) is end:
                return
            if self._picked is None or place in self._picked:
                # The copy replaces the loader's batch, so that only one of them stays in memory.
                batch = self._parts(batch, place) if number >= start else None
                number += 1
                yield batch


def with_sampler(loader: Any, sampler: Any, **changes: Any) -> DataLoader[Any]:
    """Return a loader like this one, which reads the items that ``sampler`` gives."""
    same = {name: getattr(loader, name) for name in _LOADER_ARGUMENTS}
    same["drop_last"] = loader.drop_last and len(sampler) >= loader.batch_size
    return DataLoader(loader.dataset, sampler=sampler, **same | changes)


def _copied(batch: Any) -> Any:
    """Return a copy of the batch's arrays.

    A reader may fill the same arrays again, while an update still needs the last batch.
    """
    if isinstance(batch, tuple | list):
        return [_copied(part) if hasattr(part, "shape") else part for part in batch]
    if isinstance(batch, torch.Tensor):
        return batch.clone()
    return batch.copy() if hasattr(type(batch), "copy") and hasattr(batch, "shape") else batch


Data = Examples | Stream
