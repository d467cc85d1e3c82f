"""theanets' helpers for sequences: random windows of long arrays, and of a text."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core import seeds
from ..core.errors import ConfigurationError, DataError
from ..data.sources.source import Source
from ..data.streams import Replayable
from ..options import checks


class _Windows(Replayable):
    """A callable that returns batches of random windows.

    ``cut`` makes a batch from the windows' starts, which are drawn from ``range(choices)``.
    """

    def __init__(
        self, cut: Callable[[NDArray[np.int64]], Any], choices: int, batch_size: int, rng: Any
    ) -> None:
        self._cut, self._choices = cut, choices
        self._rows = checks.checked("batch_size", batch_size, checks.whole(1))
        seed = checks.checked("rng", rng, checks.seed)
        self._key, self._random = () if rng is None else (seed,), seeds.generator(seed)

    def __call__(self) -> Any:
        return self._draw(self._random)

    def batch(self, key: seeds.Key) -> Any:
        return self._draw(seeds.generator(*self._key, *key))

    def _draw(self, random: np.random.Generator) -> Any:
        return self._cut(random.integers(self._choices, size=self._rows))


def batches(
    arrays: Sequence[Any], steps: int = 100, batch_size: int = 64, rng: Any = None
) -> Callable[[], list[NDArray[Any]]]:
    """Return a callable that gives ``batch_size`` random windows, at the same places in each array.

    The arrays have time as their first axis, and the windows are (batch_size, steps, ...).
    """
    if not isinstance(arrays, tuple | list):
        arrays = [arrays]
    sources = [Source(f"values of array {n}", array) for n, array in enumerate(arrays)]
    steps = checks.checked("steps", steps, checks.whole(1))
    lengths = {source.shape[0] for source in sources}
    if len(lengths) != 1 or min(lengths) < steps:
        raise DataError(
            f"the arrays have shapes {[source.shape for source in sources]}. They need one length, "
            f"of at least steps={steps}."
        )

    def cut(starts: NDArray[np.int64]) -> list[NDArray[Any]]:
        spans = [slice(start, start + steps) for start in starts]
        return [np.stack([source.read(span) for span in spans]) for source in sources]

    return _Windows(cut, min(lengths) - steps + 1, batch_size, rng)


class Text:
    """A text, and labels for its characters: 0 for ``unknown``, then those of ``alpha`` from 1.

    Unless it is given, ``alpha`` has the characters that occur at least ``min_count`` times.
    """

    def __init__(
        self, text: str, alpha: str | None = None, min_count: int = 2, unknown: str = "\0"
    ) -> None:
        if not isinstance(text, str):
            raise DataError(f"the text must be a str, not {type(text).__name__}. Decode it first.")
        if not isinstance(unknown, str) or len(unknown) != 1:
            raise ConfigurationError(f"unknown must be one character, not {unknown!r}.")
        if isinstance(alpha, int):  # As in Text(text, 5).
            alpha, min_count = None, alpha
        min_count = checks.checked("min_count", min_count, checks.whole(0))
        if alpha is None:
            alpha = "".join(sorted(char for char, n in Counter(text).items() if n >= min_count))
        self.alpha = "".join(dict.fromkeys(alpha)).replace(unknown, "")
        self._characters = unknown + self.alpha
        self._labels = {char: label for label, char in enumerate(self._characters)}
        self.text = text.translate({ord(char): unknown for char in set(text) - set(self.alpha)})

    def encode(self, text: str) -> list[int]:
        """Return the label of each character."""
        return [self._labels.get(char, 0) for char in text]

    def decode(self, labels: Iterable[int]) -> str:
        """Return the text that the labels stand for."""
        given = [int(label) for label in labels]
        if given and not 0 <= min(given) <= max(given) <= len(self.alpha):
            raise DataError(f"the labels of this text go from 0 to {len(self.alpha)}.")
        return "".join(self._characters[label] for label in given)

    def classifier_batches(
        self, steps: int, batch_size: int, rng: Any = None, *, one_hot: bool = True
    ) -> Callable[[], list[NDArray[Any]]]:
        """Return a callable that gives random windows, and the label after each character.

        The windows are one-hot rows of width ``1 + len(alpha)``, or else ids for an embedding.
        """
        steps = checks.checked("steps", steps, checks.whole(1))
        if len(self.text) <= steps:
            raise DataError(f"the text has {len(self.text)} characters, too few for {steps} steps.")

        def cut(starts: NDArray[np.int64]) -> list[NDArray[Any]]:
            labels = np.array([self.encode(self.text[at : at + steps + 1]) for at in starts])
            inputs = labels[:, :-1, None]
            if one_hot:
                inputs = (inputs == np.arange(len(self._characters))).astype(np.float32)
            return [inputs, labels[:, 1:]]

        return _Windows(cut, len(self.text) - steps, batch_size, rng)
