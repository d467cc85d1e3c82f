"""A deep net's stages are planned ahead only in part, and train as if all had been."""

import contextlib
import itertools
import pickle

import numpy as np
import pytest

import layerwise
from layerwise.planning import deferring, tracing

from ..helpers import assert_same_weights, ignore_advice, regression, regressor

pytestmark = ignore_advice

DATA = regression(24)
DEEP = [6, *[(8, "tanh"), (5, "tanh")] * 7, 3]
QUICK = {"epochs": 1, "batch_size": 12, "learning_rate": 0.01}
KINDS = list(itertools.product(["layerwise", "pretrain"], [False, True]))


@pytest.fixture
def traced_layers(monkeypatch):
    counts, profile = [], tracing.TraceSpec._profile

    def counting(spec, *args):
        counts.append(len(spec.network.layers))
        return profile(spec, *args)

    monkeypatch.setattr(tracing.TraceSpec, "_profile", counting)
    return counts


WIDTHS = {
    "equal": lambda depth: [64] * depth,
    "rising": lambda depth: range(4, 4 + depth),
    "falling": lambda depth: range(4 + depth, 4, -1),
    "mixed": lambda depth: np.random.default_rng(0).integers(4, 200, depth).tolist(),
}
CASES = [(*kind, x) for kind in KINDS for x in WIDTHS if not kind[1] or x == "equal"]


@pytest.mark.parametrize(("algo", "freeze", "widths"), CASES)
def test_the_traced_layers_grow_with_the_depth(traced_layers, algo, freeze, widths):
    def count(depth):
        traced_layers.clear()
        tracing._slot.cache_clear()
        regressor([*WIDTHS[widths](depth), 1]).plan(algo, freeze=freeze)
        return sum(traced_layers)

    assert count(80) <= 4 * count(20)


@pytest.mark.parametrize(("algo", "freeze"), KINDS)
def test_deferred_stages_train_to_the_same_bits(monkeypatch, algo, freeze):
    options = QUICK | {"algo": algo, "freeze": freeze}
    plan = regressor(DEEP).plan(**options)
    assert len(plan.planned) < len(plan.stages) == 14
    net = regressor(DEEP).pretrain(DATA, **options)
    monkeypatch.setattr(deferring, "PLANNED_AHEAD", 100)
    assert_same_weights(net, regressor(DEEP).pretrain(DATA, **options))


@pytest.mark.parametrize(("algo", "freeze", "widths"), CASES)
def test_the_least_budget_holds_every_stage(algo, freeze, widths):
    net, options = regressor([6, *WIDTHS[widths](12), 30]), {"freeze": freeze, "batch_size": 100}
    with pytest.raises(layerwise.MemoryBudgetError) as refused:
        net.plan(algo, memory_budget=1, **options)
    for budget in refused.value.needed_bytes, 2 * refused.value.needed_bytes, None:
        plan = net.plan(algo, memory_budget=budget, **options)
        assert [stage.layout.choices for stage in plan.stages] == plan.choices
        assert max(stage.peak_bytes for stage in plan.stages) == plan.peak_bytes
        assert plan.peak_bytes <= (budget or plan.peak_bytes)
    assert len(pickle.loads(pickle.dumps(plan)).stages) == 12


@pytest.mark.filterwarnings("ignore:training was closed")
def test_a_run_resumes_inside_a_deferred_stage(path):
    options = QUICK | {"algo": "layerwise", "epochs": 2, "micro_batch": 5}
    options |= {"validate_every": 1, "min_improvement": 0, "patience": 5}
    assert 9 not in [stage.number for stage in regressor(DEEP).plan(**options).planned]
    with contextlib.closing(regressor(DEEP).itertrain(DATA, save_progress=path, **options)) as run:
        list(itertools.islice(run, 17))
    del options["micro_batch"]  # The saved choices hold, in the later deferred stages too.
    net = regressor(DEEP).pretrain(DATA, save_progress=path, resume=True, **options)
    assert_same_weights(net, regressor(DEEP).pretrain(DATA, micro_batch=5, **options))
