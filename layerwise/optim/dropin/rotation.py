"""Says which block trains at each step, and at what share of the rate."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...core import seeds
from ...core.errors import ConfigurationError, MismatchError
from ...options import checks
from .blocks import Block

_ORDERS, _STEPS = ("random", "ascending", "descending"), 10


class Turns(NamedTuple):
    """What the caller has said about blocks. ``Optimizer`` describes the fields."""

    blocks: Any
    always: Any
    steps: int
    warmup: int
    size: int | None
    order: str
    seed: int

    @classmethod
    def checked(cls, blocks: Any, *given: Any) -> "Turns | None":
        always, steps, warmup, size, order, rng = given
        if blocks is None:
            if any(value is not None for value in given):
                raise ConfigurationError("always, rng and the block_ options need blocks=.")
            return None
        steps = checks.checked("block_steps", _STEPS if steps is None else steps, checks.whole(1))
        warmup = steps // 2 if warmup is None else warmup
        return cls(
            blocks,
            always,
            steps,
            checks.checked("block_warmup", warmup, checks.whole(0)),
            checks.checked("block_size", size, checks.optional(checks.whole(1))),
            checks.checked("block_order", order or "random", checks.one_of(*_ORDERS)),
            checks.checked("rng", rng or 0, checks.whole(0)),
        )


class Rotation:
    """The blocks and their turns. ``turn`` counts those that have ended, and ``step`` the updates
    of the current one. The order of a round follows from its number, so these two say it all."""

    def __init__(self, blocks: Sequence[Block], turns: Turns) -> None:
        self.blocks, self.steps, self.warmup = blocks, turns.steps, turns.warmup
        self.order, self.seed = turns.order, turns.seed
        self.start(0)

    def start(self, turn: int) -> None:
        rounds, place = divmod(turn, count := len(self.blocks))
        self._round = list(range(count))[:: -1 if self.order == "descending" else 1]
        if self.order == "random":
            self._round = seeds.generator(self.seed, "blocks", rounds).permutation(count).tolist()
        self.turn, self.step, self.current = turn, 0, self.blocks[self._round[place]]
        self._params = set(self.current.params)

    def rate_factor(self, param: Tensor) -> float:
        """Return the share of the rate that a parameter gets. A new block's state starts cold."""
        is_warming = self.step < self.warmup and param in self._params
        return (self.step + 1) / self.warmup if is_warming else 1.0

    def state_dict(self) -> dict[str, Any]:
        return {
            "names": [block.name for block in self.blocks],
            "block": self.current.name,
            "round": self._round,
            **{name: getattr(self, name) for name in ("turn", "step", "order", "seed")},
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.order, self.seed = str(saved["order"]), int(saved["seed"])
        self.start(int(saved["turn"]))
        self.step = int(saved["step"])


def require_same_blocks(saved: Mapping[str, Any] | None, rotation: Rotation | None) -> None:
    """Raise unless a state and the optimizer that is to load it have the same blocks, or none."""
    theirs = list(saved["names"]) if saved else []
    ours = [block.name for block in rotation.blocks] if rotation else []
    if theirs != ours:
        pair = next((x for x in zip(theirs, ours, strict=False) if x[0] != x[1]), None)
        raise MismatchError(
            f"the state has {len(theirs)} block(s), and this optimizer {len(ours)}"
            f"{f': {pair[0]} is now {pair[1]}' if pair else ''}. Build both with the same blocks."
        )
