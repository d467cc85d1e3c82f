"""The memory plan of a whole training call, and the table that shows it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.units import format_bytes, printable
from ..storage.store import DEVICE, DISK, HOST
from .layout import Choices
from .placement import StagePlan
from .search import Search

_LOCATION_NAMES = {DEVICE: "device", HOST: "host", DISK: "disk"}


@dataclass(frozen=True)
class DeferredStage:
    """A stage whose ``choices`` are made, and which ``plan()`` completes when its turn comes."""

    choices: Choices
    plan: Callable[[], StagePlan]


class LazyStages(Sequence[StagePlan]):
    """The plans of a deep net's stages. Those that were deferred are made when they are read."""

    def __init__(self, entries: Sequence[StagePlan | DeferredStage]) -> None:
        self.entries, self._made = entries, dict[int, StagePlan]()

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(map(self.__getitem__, range(len(self))[index]))
        if isinstance(entry := self.entries[index], StagePlan):
            return entry
        if id(entry) not in self._made:
            self._made[id(entry)] = entry.plan()
        return self._made[id(entry)]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (list(self),)


@dataclass(frozen=True)
class Plan:
    """The memory and disk space that a training call would use, as ``model.plan()`` returns it.

    Print it for a table with a column for each stage. Each size is in bytes, and is the largest of
    any stage. ``stages`` holds the plan of each stage. ``chosen`` has the options, as
    ``model.chosen`` would after the call. ``assumption`` is text that names them, and what was
    assumed of the data.

    In a deep net, some stages reuse the plan of a deeper stage, which needs at least as much
    memory. The table and the sizes leave those out.
    """

    stages: Sequence[StagePlan]
    assumption: str = ""
    chosen: Mapping[str, Any] | None = None

    @property
    def _entries(self) -> Sequence[StagePlan | DeferredStage]:
        return self.stages.entries if isinstance(self.stages, LazyStages) else self.stages

    @property
    def planned(self) -> list[StagePlan]:
        """The plans of the stages that were not deferred."""
        return [entry for entry in self._entries if isinstance(entry, StagePlan)]

    @property
    def choices(self) -> list[Choices]:
        """What each stage has chosen that affects rounding."""
        return [x.layout.choices if isinstance(x, StagePlan) else x.choices for x in self._entries]

    @property
    def peak_bytes(self) -> int:
        """The peak memory on the model's device. This is what ``memory_budget`` limits."""
        return max(stage.peak_bytes for stage in self.planned)

    @property
    def host_bytes(self) -> int:
        """The host memory that holds what is offloaded from the device."""
        return max(stage.host_bytes for stage in self.planned)

    @property
    def scratch_bytes(self) -> int:
        """The disk space used in ``scratch_dir``."""
        return max(stage.scratch_bytes for stage in self.planned)

    @property
    def progress_file_bytes(self) -> int:
        """The size of the largest progress file, without its header."""
        return max(stage.progress_file_bytes for stage in self.planned)

    def __repr__(self) -> str:
        resources = max(self.planned, key=lambda stage: stage.peak_bytes).resources
        limit = "budgeted" if resources.is_budget_given else "free"
        title = (
            f"Peak {format_bytes(self.peak_bytes)} on {resources.device}, of "
            f"{format_bytes(resources.budget_bytes)} {limit}. Sizes are in MiB." + self.assumption
        )
        columns = [_column(stage) for stage in self.planned]
        labels = [label for label in columns[0] if any(column[label] != "-" for column in columns)]
        widths = [2 + max(len(column[label]) for label in labels) for column in columns]
        rows = [
            f"{label:16}" + "".join(c[label].rjust(w) for c, w in zip(columns, widths, strict=True))
            for label in labels
        ]
        return "\n".join([title, *rows])


def _column(stage: StagePlan) -> dict[str, str]:
    choices, placement = stage.layout.choices, stage.layout.placement
    sizes = stage.footprint.by_label() | {
        "peak": stage.peak_bytes,
        "host": stage.host_bytes,
        "scratch": stage.scratch_bytes,
        "progress file": stage.progress_file_bytes,
    }
    dense = f"{len(choices.dense_gradients)} on {_LOCATION_NAMES[placement.gradients]}"
    return {
        "stage": f"{stage.number} {printable(stage.layer)}",
        **{name: f"{max(size / 2**20, 0.1):,.1f}" if size else "-" for name, size in sizes.items()},
        "micro-batch": str(choices.micro_batch),
        "recompute": "yes" if stage.layout.recompute else "no",
        "weights on": _LOCATION_NAMES[placement.weights],
        "state on": _LOCATION_NAMES[placement.state],
        "dense gradients": dense if choices.dense_gradients else "none",
        "features on": _LOCATION_NAMES[placement.features] if choices.cached_features else "-",
        "tile elements": f"2^{choices.tile_elements.bit_length() - 1}",
        "update": "native" if choices.is_native else "eager",
    }


def make_plan(searches: Sequence[Search], kept: Sequence[StagePlan | None] = ()) -> Plan:
    """Plan each stage that has no plan in ``kept``, or raise for the one that needs the most."""
    kept = kept or [None] * len(searches)
    stages = [plan or search.best() for plan, search in zip(kept, searches, strict=True)]
    unmet = [search for search, plan in zip(searches, stages, strict=True) if plan is None]
    if unmet:
        search, smallest = max(((s, s.min_footprint()) for s in unmet), key=lambda x: x[1].peak)
        raise search.refusal(smallest)
    return Plan(tuple(plan for plan in stages if plan))
