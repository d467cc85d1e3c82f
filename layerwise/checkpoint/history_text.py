"""A model's history as JSON. A run saves it again and again, so old rows are encoded only once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import container

_BLOCK_ROWS = 64
_UNCHANGING = str, int, float, np.generic, type(None)


class HistoryText:
    """Encodes a history in blocks of rows, and keeps the text of each block until it changes."""

    def __init__(self) -> None:
        self._blocks: list[tuple[Any, bytes]] = []  # A copy of the rows, and their text.

    def of(self, history: Sequence[Any]) -> list[bytes]:
        """Return the pieces of the history's text, without its brackets."""
        blocks = []
        for index, start in enumerate(range(0, len(history), _BLOCK_ROWS)):
            rows = history[start : start + _BLOCK_ROWS]
            if index < len(self._blocks) and _is_equal(self._blocks[index][0], rows):
                blocks.append(self._blocks[index])
            else:
                # It is nested as in the header, so that the limit on the depth is the same.
                text = container.encoded({"model": {"history": rows}})
                text = text[text.index(b"[") + 1 : text.rindex(b"]")]
                blocks.append((_copy(rows), b", " + text if index else text))
        self._blocks = blocks
        return [text for _, text in blocks]


def _copy(value: Any) -> Any:
    """Return a value that stays equal to this one until the caller edits that."""
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy, value))
    return value if isinstance(value, _UNCHANGING) else object()


def _is_equal(copy: Any, rows: Any) -> bool:
    try:
        return bool(copy == rows)
    except Exception:  # An array among the rows has no single truth value.
        return False
