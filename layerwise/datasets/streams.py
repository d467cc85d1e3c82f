"""Data that comes in batches: from a callable, or from a ``DataLoader`` or other re-iterable."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from .. import seeds
from ..errors import DataError
from .examples import Examples, Purpose
from .sources import blamed_on_data


class Replayable(ABC):
    """A callable that can also give the batch that belongs to a key, so runs resume exactly."""

    @abstractmethod
    def __call__(self) -> Any: ...

    @abstractmethod
    def batch(self, key: seeds.Key) -> Any: ...


class Stream(ABC):
    """``first`` is read at once, to check it and to plan for batches like it. ``length`` is the
    number of batches in a pass, where there are passes and that is known."""

    has_passes = is_replayable = False
    length: int | None = None
    first: Examples

    def __init__(self, purpose: Purpose) -> None:
        self._purpose = purpose

    @property
    def rows(self) -> int:
        return self.first.rows

    @abstractmethod
    def batches(self, key: seeds.Key, start: int = 0) -> Iterator[Examples]:
        """Those from number ``start`` on, to the end of a pass if there is one."""

    def endless(self, key: seeds.Key, start: int) -> Iterator[Examples]:
        return self.batches(key, start)

    def _checked(self, batch: Any) -> Examples:
        return Examples(self._purpose, _copied(batch))


class Calls(Stream):
    def __init__(self, purpose: Purpose, draw: Any) -> None:
        super().__init__(purpose)
        self._draw, self.is_replayable = draw, isinstance(draw, Replayable)
        self.first = self._checked(self._call(("first",)))
        self._unused = [] if self.is_replayable else [self.first]

    def batches(self, key: seeds.Key, start: int = 0) -> Iterator[Examples]:
        for number in itertools.count(start):
            yield self._unused.pop() if self._unused else self._checked(self._call((*key, number)))

    def _call(self, key: seeds.Key) -> Any:
        try:
            return self._draw.batch(key) if self.is_replayable else self._draw()
        except StopIteration as error:
            message = f"the {self._purpose.name} ran out of batches. A callable must never end."
            raise DataError(message) from error
        except Exception as error:
            raise blamed_on_data(error) from error.__cause__


class Passes(Stream):
    has_passes = True

    def __init__(self, purpose: Purpose, batches: Iterable[Any]) -> None:
        super().__init__(purpose)
        if isinstance(batches, Iterator):
            raise DataError(
                f"the {purpose.name} is a {type(batches).__name__}, which can be read only once. "
                "Give a list, a DataLoader, or a callable that returns one batch."
            )
        self._batches = batches
        with contextlib.suppress(TypeError):  # A DataLoader has a length only if its dataset has.
            self.length = len(batches) if isinstance(batches, Sized) else None
        self._counted = self.length
        self.first = next(self.batches(()))

    def endless(self, key: seeds.Key, start: int) -> Iterator[Examples]:
        while True:
            start = start % self._counted if self._counted else start
            yield from self.batches(key, start)
            start = start if start > (self._counted or 0) else 0  # It lay beyond this pass.

    def batches(self, key: seeds.Key, start: int = 0) -> Iterator[Examples]:
        number = -1
        try:
            for number, batch in enumerate(self._batches):
                if number >= start:
                    yield self._checked(batch)
        except Exception as error:
            raise blamed_on_data(error) from error.__cause__
        if number < 0:
            raise DataError(f"the {self._purpose.name} gave no batches. Each pass must start anew.")
        self._counted = number + 1


def _copied(batch: Any) -> Any:
    """A reader may fill the same arrays again, while an update still needs the last batch."""
    if isinstance(batch, tuple | list):
        return [_copied(part) if hasattr(part, "shape") else part for part in batch]
    copy = getattr(batch, "clone", None) or getattr(batch, "copy", None)
    return copy() if copy and hasattr(batch, "shape") else batch


Data = Examples | Stream
