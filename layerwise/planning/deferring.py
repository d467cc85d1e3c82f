"""Keeps the time to plan a deep net's stages in proportion to its depth.

Each stage has more layers than the one before, so planning them all would take quadratic time. But
a stage needs no more memory than a deeper one that adds the same kind of layer. So it reuses the
choices of that stage, its leader, and its own plan is completed when its turn comes.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ..network.layers.base import Layer
from ..storage.store import DISK
from .layout import Choices
from .placement import StagePlan
from .plan import DeferredStage, LazyStages, Plan, make_plan
from .resources import Resources
from .search import Search
from .workload import Workload

PLANNED_AHEAD = 8  # The first stages, which are never deferred.


class Searches:
    """A search for each stage. Those in ``ahead`` are run before any stage trains."""

    def __init__(self, workloads: Sequence[Workload], may_split: Callable[[], bool]) -> None:
        options = dict.fromkeys(workload.stage.options.memory for workload in workloads)
        model, group = workloads[0].model, workloads[0].group
        surveys = {memory: Resources.survey(model, memory, group=group) for memory in options}
        self._leaders, self._all, code = _leaders(workloads), [], 0
        for each, leader in zip(workloads, self._leaders, strict=True):
            workload = replace(each, earlier_code_bytes=code)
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
        workload, layer = workloads[index], _added(workloads[index])
        shapes = workload.model.network.shapes(workload.batches.train.shape)
        inputs = tuple(shapes[name] for name in layer.inputs)
        kind = replace(layer.spec, name="", inputs=()), inputs
        leader = latest.get(kind)
        if leader is not None and _covers(workloads[leader], workload):
            leaders[index] = leader
        else:
            latest[kind] = index
    return leaders


def _covers(deeper: Workload, other: Workload) -> bool:
    """Return whether ``deeper``, which adds the same kind of layer, can choose for ``other``."""
    is_near = deeper.stage.number <= 2 * other.stage.number
    is_alike = deeper.stage.options == other.stage.options
    # A supervised last stage has the real output layer for its head.
    has_same_head = not deeper.stage.is_last or deeper.stage.reconstructs is not None
    has_other_in_it = other.stage.layer in deeper.layer_names
    is_built_in = _added(deeper).spec.form != "module"
    return is_near and is_alike and has_same_head and has_other_in_it and is_built_in


def _added(workload: Workload) -> Layer:
    return workload.model.network.layer(workload.stage.layer)


def _adopted(choices: Choices, leader: Search, search: Search) -> Choices:
    """Return the leader's choices, with the same gradient forms for this stage's new layer."""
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
