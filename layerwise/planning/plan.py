"""The memory plan of a whole training call, and the table that shows it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..storage.store import DEVICE, DISK, HOST
from ..units import format_bytes, printable
from .placement import StagePlan
from .resources import Resources
from .search import Search
from .workload import Workload

_LOCATION_NAMES = {DEVICE: "device", HOST: "host", DISK: "disk"}


@dataclass(frozen=True)
class Plan:
    """The memory and disk space that a training call would use, as ``model.plan()`` returns it.

    Print it for a table with a column for each stage. Each size is in bytes, and is the largest of
    any stage. ``stages`` holds the plan of each stage. ``assumption`` names the input shape that
    was assumed, if the model leaves it open and none was given.
    """

    stages: tuple[StagePlan, ...]
    assumption: str = ""

    @property
    def peak_bytes(self) -> int:
        """The peak memory on the model's device. This is what ``memory_budget`` limits."""
        return max(stage.peak_bytes for stage in self.stages)

    @property
    def host_bytes(self) -> int:
        """The host memory that holds what is offloaded from the device."""
        return max(stage.host_bytes for stage in self.stages)

    @property
    def scratch_bytes(self) -> int:
        """The disk space used in ``scratch_dir``."""
        return max(stage.scratch_bytes for stage in self.stages)

    @property
    def progress_file_bytes(self) -> int:
        """The size of the largest progress file, without its header."""
        return max(stage.progress_file_bytes for stage in self.stages)

    def __repr__(self) -> str:
        resources = max(self.stages, key=lambda stage: stage.peak_bytes).resources
        limit = "budgeted" if resources.is_budget_given else "free"
        title = (
            f"Peak {format_bytes(self.peak_bytes)} on {resources.device}, of "
            f"{format_bytes(resources.budget_bytes)} {limit}. Sizes are in MiB." + self.assumption
        )
        columns = [_column(stage) for stage in self.stages]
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


def make_searches(workloads: Sequence[Workload], may_split: Callable[[], bool]) -> list[Search]:
    """Return a search for each workload. Those with equal memory options share one survey."""
    options = dict.fromkeys(workload.stage.options.memory for workload in workloads)
    model, group = workloads[0].model, workloads[0].group
    surveys = {memory: Resources.survey(model, memory, group=group) for memory in options}
    searches, code = [], 0
    for each in workloads:
        workload = replace(each, earlier_code_bytes=code)
        searches.append(Search(workload, surveys[each.stage.options.memory], may_split))
        code += workload.code_bytes(workload.training(recompute=False))
    return searches


def make_plan(searches: Sequence[Search], kept: Sequence[StagePlan | None] = ()) -> Plan:
    """Plan each stage that has no plan in ``kept``, or raise for the one that needs the most."""
    kept = kept or [None] * len(searches)
    stages = [plan or search.best() for plan, search in zip(kept, searches, strict=True)]
    unmet = [search for search, plan in zip(searches, stages, strict=True) if plan is None]
    if unmet:
        search, smallest = max(((s, s.min_footprint()) for s in unmet), key=lambda x: x[1].peak)
        raise search.refusal(smallest)
    return Plan(tuple(plan for plan in stages if plan))
