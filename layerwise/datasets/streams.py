"""Data that comes as a callable, which gives one batch each time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .. import seeds
from ..network.losses import Loss
from ..network.state import ModelState
from .examples import Examples


class Replayable(ABC):
    """A callable that can also give the batch that belongs to a key, so runs resume exactly."""

    @abstractmethod
    def __call__(self) -> Any: ...

    @abstractmethod
    def batch(self, key: seeds.Key) -> Any: ...


class Stream:
    """``first`` is drawn at once, to check it and to plan for batches like it. It is not lost."""

    def __init__(
        self,
        model: ModelState,
        draw: Callable[[], Any],
        role: str,
        losses: Sequence[Loss],
        weighted: bool,
    ) -> None:
        self._draw = draw
        self._checked = partial(Examples, model, role=role, losses=losses, weighted=weighted)
        self._is_first_unused = False
        self.first = self.batch(("first",))
        self._is_first_unused = not isinstance(draw, Replayable)
        self.rows = self.first.rows

    def batch(self, key: seeds.Key) -> Examples:
        if self._is_first_unused:
            self._is_first_unused = False
            return self.first
        draw = self._draw
        batch = draw.batch(key) if isinstance(draw, Replayable) else draw()
        return self._checked(_copied(batch))


def _copied(batch: Any) -> Any:
    """A callable may fill the same arrays again, while an update still needs the last batch."""
    if isinstance(batch, tuple | list):
        return [_copied(part) if hasattr(part, "shape") else part for part in batch]
    copy = getattr(batch, "clone", None) or getattr(batch, "copy", None)
    return copy() if copy and hasattr(batch, "shape") else batch


Data = Examples | Stream


def open_data(model: ModelState, data: Any, role: str, losses: Sequence[Loss]) -> Data:
    return (Stream if callable(data) else Examples)(model, data, role, losses, model.weighted)
