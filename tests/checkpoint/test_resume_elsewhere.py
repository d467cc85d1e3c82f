"""Resuming in another process, and with no memory to spare."""

from concurrent.futures import ProcessPoolExecutor

import pytest

import layerwise

from ..helpers import assert_same_weights, ignore_advice, learned, regressor, weights
from .test_resume import DATA, EVERY_BATCH, OPTIONS, resumed

pytestmark = ignore_advice


def pretrained(path, **options):
    net = resumed(path, regressor([6, 9, 7, 3]), algo="layerwise", **options)
    return weights(net), learned(net)


def test_every_save_resumes_in_a_new_process(processes, path, snapshots):
    """Mid-epoch, at an epoch's end and at a stage's end."""
    unbroken = pretrained(path, save_every=EVERY_BATCH)
    assert len(snapshots) > 2 * 2 * 4
    with ProcessPoolExecutor(1, processes) as pool:
        for found, history in pool.map(pretrained, snapshots):
            assert_same_weights(found, unbroken[0])
            assert history == unbroken[1]


def test_a_run_resumes_under_the_least_budget_that_it_met_when_fresh(path):
    layers = [6, 300, 300, 3]
    with pytest.raises(layerwise.MemoryBudgetError) as refusal:
        regressor(layers).finetune(DATA, memory_budget=1, **OPTIONS)
    budget = {"memory_budget": refusal.value.needed_bytes, "valid": None}
    with pytest.raises(ZeroDivisionError):
        resumed(path, regressor(layers), callback=lambda row: 1 / 0, **budget)
    unbroken = regressor(layers).finetune(DATA, **OPTIONS, **budget)
    assert_same_weights(resumed(path, regressor(layers), **budget), unbroken)
