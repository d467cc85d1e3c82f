"""The random generators that the caller's data draws from, so that a resumed run draws on.

A seeded script starts them at the same place each time. Without their state, a resumed loader would
shuffle as in its first epoch, and a callable would give its first batches again.
"""

import contextlib
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ...core.serialization import saved_as

_KEPT_MARKS = 4  # More than are ever read ahead.


class State(NamedTuple):
    """The state of the generators at one moment. ``of_torch`` starts with the global one's."""

    of_torch: list[torch.Tensor]
    of_python: Any
    of_numpy: Any

    def to_plain(self) -> list[Any]:
        own = self.of_numpy
        if own:
            own = own | {"state": own["state"] | {"key": list(map(int, own["state"]["key"]))}}
        return [[x.numpy().tobytes().hex() for x in self.of_torch], self.of_python, own]

    @classmethod
    def from_plain(cls, plain: list[Any]) -> "State":
        """Reverse ``to_plain``. Raises ``ValueError`` or the like if it is damaged."""
        texts, (version, words, gauss), own = plain
        if own and not 0 <= own["state"]["pos"] <= 624:  # NumPy does not check the position.
            raise ValueError("a generator has an impossible state")
        of_torch = [torch.frombuffer(bytearray.fromhex(x), dtype=torch.uint8) for x in texts]
        return cls(of_torch, (version, tuple(words), gauss), own)


class Generators:
    """The global generators of torch, Python and NumPy, and those of the given ``loaders``."""

    def __init__(self, loaders: Iterable[object] = ()) -> None:
        found = [torch.default_generator]
        for owner in loaders:
            samplers = [getattr(owner, name, None) for name in ("sampler", "batch_sampler")]
            parts = owner, *samplers, *(getattr(x, "sampler", None) for x in samplers)
            found += [getattr(part, "generator", None) for part in parts]  # type: ignore[misc]
        self._of_torch = [x for x in dict.fromkeys(found) if isinstance(x, torch.Generator)]

    def state(self) -> State:
        # NumPy's global generator is left out if the caller has replaced it with another kind.
        own: Any = np.random.get_state(legacy=False)
        of_numpy = own if own["bit_generator"] == "MT19937" else None
        return State([x.get_state() for x in self._of_torch], random.getstate(), of_numpy)

    def restore(self, state: State) -> None:
        for generator, own in zip(self._of_torch, state.of_torch, strict=False):
            with contextlib.suppress(RuntimeError):  # It may be on another kind of device now.
                generator.set_state(own)
        with contextlib.suppress(ValueError, TypeError, OverflowError, LookupError):
            random.setstate(state.of_python)
            if state.of_numpy:
                np.random.set_state(state.of_numpy)

    @contextlib.contextmanager
    def rewound_to(self, state: State) -> Iterator[None]:
        """Give the generators an earlier state for the block."""
        now = self.state()
        try:
            self.restore(state)
            yield
        finally:
            self.restore(now)


@dataclass(frozen=True)
class SavedDraws:
    """The generators' states before the next batch, and at the start of that batch's pass."""

    now: list[Any] = saved_as("now")
    at_pass: list[Any] | None = saved_as("at_pass")


class Draws:
    """Follows the generators through a run.

    Reading runs ahead of training, so their state is marked before each batch is read.
    """

    def __init__(self, generators: Generators) -> None:
        self._generators = generators
        self._at_pass: State | None = None
        self._marks: dict[int, tuple[State, State | None]] = {}

    def mark(self, batch: int) -> None:
        """Note the state with which a run would go on if it had finished so many batches."""
        if batch not in self._marks:
            kept = {n: x for n, x in self._marks.items() if n > batch - _KEPT_MARKS}
            self._marks = kept | {batch: (self._generators.state(), self._at_pass)}

    def forget_marks(self) -> None:
        self._marks = {}

    def opening_pass(self, skipped: int) -> contextlib.AbstractContextManager[None]:
        """Return the context in which to open a pass, and to skip the batches that were seen."""
        if skipped and self._at_pass:
            return self._generators.rewound_to(self._at_pass)
        self._at_pass = self._generators.state()
        return contextlib.nullcontext()

    def saved(self, batch: int) -> SavedDraws:
        # The order matters: a thread that reads ahead marks a batch before it draws for it.
        unmarked = self._generators.state(), self._at_pass
        now, at_pass = self._marks.get(batch, unmarked)
        return SavedDraws(now.to_plain(), at_pass.to_plain() if at_pass else None)

    def resume(self, saved: SavedDraws) -> None:
        self._generators.restore(State.from_plain(saved.now))
        self._at_pass = State.from_plain(saved.at_pass) if saved.at_pass else None
