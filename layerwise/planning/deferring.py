"""Keeps the time to plan a deep net's stages in proportion to its depth.

Each stage has more layers than the one before, so planning them all would take quadratic time. But
a stage needs no more memory than a deeper one, unless its head is larger or it trains another kind
of layer alone. So it reuses the choices of that stage, its leader, and its own plan is completed
when its turn comes. The leader reserves room for a head that is only a little larger.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ..network.layers.base import Layer
from ..optim.state import BUNDLE_ELEMENTS
from ..storage.store import DISK
from .layout import Choices
from .placement import StagePlan
from .plan import DeferredStage, LazyStages, Plan, make_plan
from .resources import Resources
from .search import Search
from .workload import Workload

PLANNED_AHEAD = 8  # The first stages, which are never deferred.
_MOST_EXCESS_ELEMENTS = 2**16
_COPIES_OF_A_HEAD = (
    12  # Its weights, their state, a gradient, the best, and the rule's temporaries.
)


class Searches:
    """A search for each stage. Those in ``ahead`` are run before any stage trains."""

    def __init__(self, workloads: Sequence[Workload], may_split: Callable[[], bool]) -> None:
        options = dict.fromkeys(workload.stage.options.memory for workload in workloads)
        model, group = workloads[0].model, workloads[0].group
        surveys = {memory: Resources.survey(model, memory, group=group) for memory in options}
        self._leaders, self._all, code = _leaders(workloads), [], 0
        excess = [0] * len(workloads)
        for index, (each, leader) in enumerate(zip(workloads, self._leaders, strict=True)):
            if leader != index:  # Its small parameters may also fall into larger bundles.
                own = _excess(workloads[leader], each) + BUNDLE_ELEMENTS
                excess[leader] = max(excess[leader], own)
            reserved = excess[index] * _COPIES_OF_A_HEAD * model.dtype.itemsize
            workload = replace(each, earlier_code_bytes=code, reserved_bytes=reserved)
            self._all.append(Search(workload, surveys[each.stage.options.memory], may_split))
            code += workloads[leader].code_bytes(workloads[leader].training(recompute=False))
        self.ahead = [self._all[index] for index in sorted(set(self._leaders))]

    def pair_with(self, saved: Sequence[Choices]) -> dict[Search, Choices]:
        """Return a saved run's choices for each search, as far as this machine can follow them."""
        pairs = zip(self._all, saved, strict=False)
        return {search: search.with_available_kernel(choices) for search, choices in pairs}

    def with_deferred(self, ahead: Plan, saved: dict[Search, Choices]) -> Plan:
        """Add the other stages to the plan of those ``ahead``, with ``saved`` choices if any."""
        planned, peak = dict(zip(self.ahead, ahead.planned, strict=True)), ahead.peak_bytes
        entries: list[StagePlan | DeferredStage] = []
        for search, index in zip(self._all, self._leaders, strict=True):
            leader = self._all[index]
            if search is leader:
                entries.append(planned[search])
                continue
            choices = saved.get(search) or _adopted(planned[leader].layout.choices, leader, search)
            entries.append(DeferredStage(choices, partial(_plan_deferred, search, choices, peak)))
        return Plan(LazyStages(entries)) if len(entries) > len(planned) else ahead


def _leaders(workloads: Sequence[Workload]) -> list[int]:
    """Return the index of each stage's leader, which is at most twice as deep as the stage."""
    leaders, latest = list(range(len(workloads))), dict[object, int]()
    for index in reversed(range(PLANNED_AHEAD, len(workloads))):
        leader = latest.get(kind := _kind(workloads[index]))
        if leader is not None and _covers(workloads[leader], workloads[index]):
            leaders[index] = leader
        else:
            latest[kind] = index
    return leaders


def _kind(workload: Workload) -> object:
    """Return what a stage must have in common with its leader."""
    layer, shapes = _added(workload), workload.model.network.shapes(workload.batches.train.shape)
    inputs = [shapes[name] for name in layer.inputs]
    if workload.stage.frozen or len(shapes[layer.out]) > 1:
        return replace(layer.spec, name="", inputs=()), *inputs
    return "any layer that gives a vector"


def _covers(deeper: Workload, other: Workload) -> bool:
    """Return whether ``deeper``, which is of the same kind, can choose for ``other``."""
    is_near = deeper.stage.number <= 2 * other.stage.number
    is_alike = deeper.stage.options == other.stage.options
    # A supervised last stage has the real output layer for its head.
    has_same_head = not deeper.stage.is_last or deeper.stage.reconstructs is not None
    has_other_in_it = other.stage.layer in deeper.layer_names
    is_built_in = _added(deeper).spec.form != "module"
    is_covered = is_near and is_alike and has_same_head and has_other_in_it and is_built_in
    return is_covered and _excess(deeper, other) <= _MOST_EXCESS_ELEMENTS


def _excess(deeper: Workload, other: Workload) -> int:
    """Return how many more elements ``other`` has in its head, and in a batch of its inputs."""
    outputs = other.model.network.layers[-1].size
    return max(0, _added(other).size - _added(deeper).size) * (outputs + other.batches.rows)


def _added(workload: Workload) -> Layer:
    return workload.model.network.layer(workload.stage.layer)


def _adopted(choices: Choices, leader: Search, search: Search) -> Choices:
    """Return the leader's choices, with the same gradient forms for a layer that trains alone."""
    if not search.workload.stage.frozen:
        return choices
    dense = set(choices.dense_gradients)
    pairs = zip(_added(leader.workload).params, _added(search.workload).params, strict=True)
    own = [mine.name for theirs, mine in pairs if theirs.name in dense and mine.name not in dense]
    return replace(choices, dense_gradients=[*choices.dense_gradients, *own])


def _plan_deferred(search: Search, choices: Choices, peak: int) -> StagePlan:
    """Plan a stage with these choices, within the ``peak`` that the plan has stated if it can."""
    workload, resources = search.workload, search.resources
    on_disk = workload.model.network.bytes_in(resources.place(DISK))  # Earlier stages moved it.
    search.resources = resources = replace(resources, held_on_disk=on_disk)
    kept = search.within(peak).keeping(choices) or search.keeping(choices)
    search = search if workload.group.is_single_process else search.pinned_to(choices)
    return replace(make_plan([search], [kept]).planned[0], resources=resources)
