import itertools
import shutil
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import layerwise
from layerwise import CheckpointError, ConfigurationError, MemoryBudgetError
from layerwise.network.modules import shape_only
from layerwise.planning import tracing
from layerwise.system import limits

from ..helpers import assert_same_weights, ignore_advice, regression, regressor, weight_bytes
from ..zoo import ZOO, conv
from . import cases

pytestmark = ignore_advice

MIB = 2**20
REFERENCE = [8192, 8192, 4096, 2730, 2048, 1025, 1025]
LAYERS = [300, 500, 400, 200, 10]
DATA = regression(70, 300, 10)
OPTIONS = {"epochs": 1, "momentum": 0.9}


@pytest.mark.parametrize("seed", [*range(28), 119])
def test_the_planned_peak_is_just_above_the_measured_one(on_card, seed):
    planned, measured, budget = on_card(cases.planned_and_measured, seed)
    assert measured <= planned <= min(budget, 1.05 * measured)


@pytest.mark.parametrize("seed", [*range(9), *range(10, 14), 153, 239])
def test_so_it_is_for_layers_of_every_form(on_card, seed):
    planned, measured, budget = on_card(cases.graph_planned_and_measured, seed)
    assert measured <= planned <= min(budget, 1.1 * measured)


@pytest.mark.parametrize("case", [cases.planned_and_measured, cases.graph_planned_and_measured])
@pytest.mark.parametrize("seed", range(cases.WHITENED, cases.WHITENED + 10))
def test_the_plan_counts_what_whitening_takes(on_card, case, seed):
    """It also counts a copy inside the inversion, which the simulated card does not see."""
    planned, measured, budget = on_card(case, seed)
    assert measured <= planned <= min(budget, 1.8 * measured)


@pytest.mark.parametrize("name", ["learned activations", "several inputs", "conv2", "lstm"])
def test_a_rehearsal_that_computes_nothing_finds_the_same_peak(name, monkeypatch):
    def peak():
        net = ZOO[name].new(dtype="float32")
        shape = ZOO[name].row
        return net.plan(input_shape=shape, batch_size=500, hidden_dropout=0.1).stages[0].footprint

    computed = peak()
    monkeypatch.setattr(shape_only, "MAX_COMPUTED_ELEMENTS", 1)
    monkeypatch.setattr(tracing, "_slot", lambda *key: [])
    assert computed.activations <= peak().activations <= 1.3 * computed.activations


def test_a_plan_for_sequences_says_what_length_it_assumes_and_grows_with_it():
    net = layerwise.Regressor([30, (40, "lstm"), 2], device="cpu")
    assert "assumes input_shape=(100, 30)" in str(net.plan())
    short, long = (
        net.plan(input_shape=(n, 30), batch_size=32).stages[0].footprint for n in (100, 100_000)
    )
    assert long.activations == pytest.approx(1000 * short.activations, rel=0.05)
    with pytest.raises(layerwise.ConfigurationError, match=r"reads \(rows, any, 30\)"):
        net.plan(input_shape=(30,))


def reference_plan(card, capacity, options):
    card.capacity = capacity
    plan = layerwise.Regressor(REFERENCE, device="card").plan(momentum=0.9, **options)
    assert card.max_memory_allocated() == 0
    # The tests' own process does not know the card by name.
    stages = [replace(s, resources=replace(s.resources, device="card")) for s in plan.stages]
    return replace(plan, stages=stages)


@pytest.mark.parametrize(
    ("mib", "options", "state", "gradients", "weights"),
    [
        (3800, {}, "device", "device", "device"),
        (1024, {}, "cpu", "device", "device"),
        (1024, {"batch_size": 4096}, "cpu", "device", "device"),
        (600, {"batch_size": 4096}, "cpu", "cpu", "device"),
        (384, {"algo": "layerwise", "freeze": True}, "cpu", "device", "device"),
        (128, {}, "cpu", "cpu", "cpu"),
        (1500, {"offload": False}, "device", "device", "cpu"),
        (3800, {"offload": "disk", "offload_weights": "cpu"}, "disk", "device", "cpu"),
    ],
)
def test_the_plan_takes_the_cheapest_remedies_that_fit(
    on_card, mib, options, state, gradients, weights
):
    plan = on_card(reference_plan, mib * MIB, options)
    homes = plan.stages[0].layout.placement
    assert (homes.state, homes.gradients, homes.weights) == (state, gradients, weights)
    assert plan.peak_bytes <= mib * MIB


def test_the_batch_is_cut_up_before_anything_is_offloaded(on_card):
    whole, cut = (on_card(reference_plan, mib * MIB, {"batch_size": 4096}) for mib in (3800, 2500))
    assert (
        whole.stages[0].layout.choices.micro_batch
        == 4096
        > cut.stages[0].layout.choices.micro_batch
    )
    assert cut.stages[0].layout.placement == whole.stages[0].layout.placement


def test_the_table_gives_bytes_by_kind_and_the_choices(on_card):
    plan = on_card(reference_plan, 1024 * MIB, {"algo": "layerwise"})
    rows = {line[:16].strip(): line[16:].split() for line in str(plan).splitlines()[1:]}
    assert rows["weights"] == ["256.0", "384.0", "426.7", "448.0", "460.1"]
    assert rows["head"] == ["32.0", "16.0", "10.7", "8.0", "-"]
    assert rows["state on"] == ["host"] * 5
    assert plan.host_bytes == 4 * weight_bytes(REFERENCE)
    assert (plan.scratch_bytes, plan.progress_file_bytes) == (0, 5 * weight_bytes(REFERENCE))


def planned_with_host(card, free_bytes, options):
    original, limits.free_bytes = limits.free_bytes, lambda: free_bytes
    try:
        return reference_plan(card, 1024 * MIB, options)
    finally:
        limits.free_bytes = original


def test_what_the_host_cannot_hold_goes_to_disk_unless_told_otherwise(on_card):
    plan = on_card(planned_with_host, 1000 * MIB, {})
    assert (plan.host_bytes, plan.scratch_bytes) == (
        weight_bytes(REFERENCE),
        3 * weight_bytes(REFERENCE),
    )
    with pytest.raises(ConfigurationError, match="Offload to 'disk'"):
        on_card(planned_with_host, 1000 * MIB, {"offload": "cpu"})


def peak_with_context(card, context_bytes):
    original, layerwise.backend.device_memory.context_bytes = (
        layerwise.backend.device_memory.context_bytes,
        lambda _: context_bytes,
    )
    try:
        return reference_plan(card, 4000 * MIB, {}).peak_bytes
    finally:
        layerwise.backend.device_memory.context_bytes = original


def test_a_gpus_context_counts(on_card):
    assert on_card(peak_with_context, 500) == on_card(peak_with_context, 0) + 500


def refused_then_met(net, data, options):
    with pytest.raises(
        MemoryBudgetError, match=r"stage \d/\d needs at least.*memory_budget is 1 B"
    ) as caught:
        net.finetune(data, memory_budget=1, **options)
    needed = caught.value.needed_bytes
    with pytest.raises(MemoryBudgetError):
        net.finetune(data, memory_budget=needed - 1, **options)
    assert net.history == [] and not any(param.place for param in net.params)
    assert len(net.finetune(data, memory_budget=needed, **options).history) >= 1
    return needed


def peak_and_needed_on_card(card, options):
    needed = refused_then_met(layerwise.Regressor(LAYERS, device="card"), DATA, options)
    return card.max_memory_allocated(), needed


def growth_and_needed_on_cpu(options):
    """The net's weights and state are several times what the plan adds for malloc."""
    data, samples = regression(32, 3000, 10), []

    def sampling_loss(output, target):
        samples.append(limits.anonymous_bytes())
        return (output - target).square()

    warnings.simplefilter("ignore", layerwise.TrainingWarning)
    layerwise.Regressor(LAYERS, sampling_loss, device="cpu").finetune(DATA, **options)  # Imports.
    net = layerwise.Regressor([3000, 2000, 1000, 10], sampling_loss, device="cpu")
    net.plan(**options)
    before, samples[:] = limits.anonymous_bytes(), []
    needed = refused_then_met(net, data, options | {"batch_size": 4})
    return max(samples) - before, needed


@pytest.mark.parametrize("device", ["card", "cpu"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"algo": "layerwise"},
        {"algo": "layerwise", "freeze": True},
        {"offload": False, "micro_batch": 32},
    ],
    ids=str,
)
def test_needed_bytes_is_the_smallest_budget_that_works(on_card, processes, device, options):
    options = OPTIONS | options | {"train_batches": 1, "valid_batches": 1}
    if device == "card":
        peak, needed = on_card(peak_and_needed_on_card, options)
    elif sys.platform != "linux":
        pytest.skip("only Linux tells a process's memory")
    else:
        with ProcessPoolExecutor(1, processes) as pool:
            peak, needed = pool.submit(growth_and_needed_on_cpu, options).result()
    assert peak <= needed


def test_without_a_budget_large_best_weights_go_to_a_disk_that_has_room(monkeypatch):
    net, size = layerwise.Regressor(REFERENCE, device="cpu"), weight_bytes(REFERENCE)
    monkeypatch.setattr(limits, "free_bytes", lambda: 2**34)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=2**34))
    assert (net.plan().scratch_bytes, net.plan(memory_budget="8GB").scratch_bytes) == (size, 0)
    assert regressor(LAYERS).plan().scratch_bytes == 0
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=2 * size))
    assert net.plan().scratch_bytes == 0


def test_a_later_call_that_cannot_fit_fails_before_the_requested_pretraining():
    net = regressor().pretrain(epochs=1)
    with pytest.raises(MemoryBudgetError):
        net.finetune(regression(), memory_budget="1KB")
    assert net.history == []


def test_a_net_beyond_any_machine_is_refused_at_once():
    with pytest.raises(layerwise.Error, match="needs"):
        regressor([6, 2**26, 2**26, 3]).finetune(regression())


def rows_at_a_time(card, loss):
    net = layerwise.Regressor([10, 2000, 10], loss=loss, device="card")
    try:
        return net.plan(batch_size=1000, memory_budget="5MB").stages[0].layout.choices.micro_batch
    except MemoryBudgetError:
        return None


def plain(output, target):
    return (output - target).square()


def centred(output, target):
    return plain(output - output.mean(dim=0), target)


def test_a_batch_whose_loss_couples_rows_is_never_split_unasked(on_card):
    assert on_card(rows_at_a_time, plain) < 1000
    assert on_card(rows_at_a_time, centred) is None


@pytest.mark.parametrize(
    ("budget", "size"),
    [("4GB", 4 * 10**9), (" 1.5 gib", 3 * 2**29), ("300MiB", 300 * MIB), (2e8, 2 * 10**8)],
)
def test_budgets_are_read_as_people_write_them(budget, size, monkeypatch):
    monkeypatch.setattr(limits, "free_bytes", lambda: 2**40)
    assert regressor(memory_budget=budget).plan().stages[0].resources.budget_bytes == size
    assert (
        regressor(memory_budget=1).plan(memory_budget=budget).stages[0].resources.budget_bytes
        == size
    )


def test_free_memory_is_the_ceiling(monkeypatch):
    monkeypatch.setattr(limits, "free_bytes", lambda: 1000)
    with pytest.raises(MemoryBudgetError, match="only 1000 B is free on cpu"):
        regressor(memory_budget="1GB").plan()


@pytest.mark.parametrize("budget", ["lots", "4G", "1,5GB", "-1GB", "", 0, 0.5, True, float("inf")])
def test_an_unreadable_budget_is_refused(budget):
    for call in (
        lambda: regressor(memory_budget=budget),
        lambda: regressor().plan(memory_budget=budget),
    ):
        with pytest.raises(ConfigurationError, match="memory_budget must be"):
            call()


@pytest.mark.parametrize(
    "options",
    [
        {"scratch_dir": "no/such/folder"},
        {"offload": True},
        {"offload_weights": "gpu"},
        {"precision": "fp8"},
        {"batch_size": 0},
        {"rows": 0},
    ],
)
def test_a_plan_refuses_bad_options_by_name(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        regressor().plan(**options)


def test_too_little_disk_is_an_error_up_front(monkeypatch, path):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=MIB, total=MIB))
    net = regressor(LAYERS)
    with pytest.raises(ConfigurationError, match=r"of disk.*1,024 KiB free"):
        net.finetune(DATA, offload="disk")
    with pytest.raises(CheckpointError, match=r"of disk.*1,024 KiB is free"):
        net.finetune(DATA, save_progress=path)
    assert net.history == []
    assert_same_weights(net, regressor(LAYERS))


def test_the_progress_file_is_as_large_as_planned(path):
    x, y = DATA
    net = regressor(LAYERS).finetune(DATA, (x, -y), save_progress=path, **OPTIONS)
    assert 0 < path.stat().st_size - net.plan(valid=True, **OPTIONS).progress_file_bytes < 12_000


def test_needed_bytes_covers_a_requested_pretraining_too():
    def run(budget):
        net = regressor(LAYERS, memory_budget=budget).pretrain(offload=False, **OPTIONS)
        return net.finetune(DATA, epochs=1, train_batches=1)

    with pytest.raises(MemoryBudgetError) as caught:
        run(1)
    assert len(run(caught.value.needed_bytes).history) == 4


def test_a_scratch_folder_that_has_gone_is_named(tmp_path):
    net = regressor(scratch_dir=tmp_path)
    tmp_path.rmdir()
    with pytest.raises(ConfigurationError, match="scratch_dir"):
        net.finetune(regression(), offload="disk")


def peak_on_growing_batches(card, budget):
    lengths = itertools.chain([10, 10], itertools.repeat(200))

    def draw():
        return np.ones((16, length := next(lengths), 8)), np.ones((16, length, 3))

    net = layerwise.Regressor([8, 256, 256, 3], device="card", memory_budget=budget)
    net.finetune(draw, epochs=1, train_batches=3, valid_batches=2).evaluate(draw)
    return card.max_memory_allocated()


def test_batches_longer_than_the_first_are_cut_to_the_budget(on_card):
    assert on_card(peak_on_growing_batches, 4_000_000) <= 4_000_000


@pytest.mark.parametrize("top", [3, (3, "lstm")])
def test_an_open_length_is_planned_as_a_declared_one_is(top):
    layers = [64, conv("conv1", 4, 48), top]
    declared = layerwise.Regressor([(400, 4), *layers, "flat"], device="cpu").plan()
    left_open = layerwise.Regressor([4, *layers], device="cpu").plan(input_shape=(400, 4))
    assert left_open.peak_bytes == pytest.approx(declared.peak_bytes, rel=0.1)


def test_branches_that_agree_only_on_odd_lengths_are_planned():
    branches = [conv("conv1", 4, size, stride=2, inputs="in") for size in (2, 3)]
    joined = {"form": "concat", "inputs": ["hid1", "hid2"]}
    net = layerwise.Regressor([2, *branches, joined, (3, "gru"), 1], device="cpu")
    assert net.predict(np.zeros((3, 201, 2))).shape == (3, 100, 1)
    assert "(101, 2)" in str(net.plan())
