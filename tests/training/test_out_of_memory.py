import gc
import itertools
import math
import re
import shutil
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import layerwise
from layerwise import MemoryBudgetError, TrainingWarning
from layerwise.optim.updater import Updater
from layerwise.system import host

from ..helpers import (
    assert_same_weights,
    ignore_advice,
    randomized,
    regression,
    regressor,
    train_losses,
    weights,
)

pytestmark = ignore_advice

LAYERS = [20, 250, 200, 3]
DATA = regression(64, 20)
OPTIONS = {
    "epochs": 3,
    "momentum": 0.9,
    "learning_rate": 1e-3,
    "hidden_dropout": 0.2,
    "max_global_norm": 0.5,
}


def undisturbed(**options):
    return randomized(regressor(LAYERS)).finetune(DATA, **OPTIONS | options)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("Invalid buffer size: 18.63 GB"),
    ],
)
def test_after_running_out_in_the_third_piece_the_same_batch_runs_in_smaller_ones(error):
    pieces = []

    def loss(output, target):
        if output.requires_grad:
            pieces.append(len(output))
            if len(pieces) == 3:
                raise error
        return (output - target).square()

    with pytest.warns(TrainingWarning, match="ran out of memory.*4 rows at a time"):
        net = randomized(regressor(LAYERS, loss=loss)).finetune(DATA, micro_batch=8, **OPTIONS)
    assert pieces == [8] * 3 + [4] * 16 * 3
    assert_same_weights(net, undisturbed(), 1e-9)
    assert train_losses(net) == pytest.approx(train_losses(undisturbed()), abs=1e-9)


def with_one_failure(card, allocation, options):
    """Returns ``None`` once the run makes fewer allocations than that."""
    numbers, count = itertools.count(), type(card)._count
    net, is_updating, update_all = (
        randomized(regressor(LAYERS, device="card")),
        [],
        Updater._update_all,
    )

    def failing(self, size):
        if size > 0 and not is_updating and next(numbers) == allocation:
            raise torch.OutOfMemoryError
        count(self, size)

    def shielded(*args):  # The update has made sure of its room just before.
        is_updating.append(True)
        update_all(*args)
        is_updating.clear()

    with (
        mock.patch.object(type(card), "_count", failing),
        mock.patch.object(Updater, "_update_all", shielded),
    ):
        net.finetune(DATA, **OPTIONS | options)
    left = card.memory_allocated() - sum(w.nbytes for w in weights(net).values())
    return (weights(net), left) if next(numbers) > allocation else None


@pytest.mark.parametrize(
    "options",
    [
        {"epochs": 2, "batch_size": 64, "max_global_norm": 0.1},
        {"epochs": 1, "batch_size": 64, "algo": "layerwise", "freeze": True},
    ],
    ids=["whole", "frozen"],
)
def test_running_out_at_any_allocation_changes_nothing(on_card, options):
    expected = undisturbed(**options)
    for allocation in itertools.count(0, 5):
        if not (result := on_card(with_one_failure, allocation, options)):
            break
        assert_same_weights(result[0], expected, 1e-9)
        assert result[1] <= 0
    assert allocation > 100


def squeezed(card, capacity, path):
    """Another program takes most of the card after the first epoch."""

    def squeeze(row):
        card.capacity = capacity

    def run(**options):
        net = randomized(regressor(LAYERS, device="card"))
        return weights(net.finetune(DATA, save_progress=path, resume=True, **OPTIONS | options))

    try:
        return run(callback=squeeze), None
    except MemoryBudgetError as error:
        needed = error.needed_bytes
    gc.collect()
    saved_epochs = len(layerwise.load(path, "cpu").history)
    card.capacity = needed
    return run(), saved_epochs


@pytest.mark.parametrize(
    ("capacity", "saved_epochs"), [(2_200_000, None), (1_000_000, None), (100_000, 1)]
)
def test_a_shrinking_card_offloads_or_else_saves_and_says_what_it_needs(
    on_card, path, capacity, saved_epochs
):
    result, saved = on_card(squeezed, capacity, path)
    assert saved == saved_epochs
    assert_same_weights(result, undisturbed(), 1e-9)


def remedies(card, fault):
    """Returns the weights, and the plan that each warning tells of."""
    net, zeros = randomized(regressor(LAYERS, device="card")), host.zeros
    options, hidden = {}, mock.patch.object(card, "mem_get_info", lambda *_: (2**32, 2**32))

    def only_on_disk(shape, dtype, folder=None):
        if folder is None and math.prod(shape) >= 250 * 200:
            raise MemoryError
        return zeros(shape, dtype, folder)

    if fault == "host":
        options = {"memory_budget": 2_000_000, "keep_best": False}
        hidden = mock.patch.object(host, "zeros", only_on_disk)
    elif fault == "stores":
        card.capacity = 1_700_000
    else:
        options = {"callback": lambda row: setattr(card, "capacity", 2_000_000)}
    with warnings.catch_warnings(record=True) as caught, hidden:
        warnings.simplefilter("always")
        net.finetune(DATA, **OPTIONS | options)
    plans = (re.search(r"(\d+) rows at a time, state on (\w+)", str(x.message)) for x in caught)
    return weights(net), [(int(plan[1]), plan[2]) for plan in plans if plan]


@pytest.mark.parametrize(
    ("fault", "last"), [("stores", (32, "cpu")), ("batch", (16, "cpu")), ("host", (32, "disk"))]
)
def test_the_remedy_fits_what_ran_out_though_the_counters_show_room(on_card, fault, last):
    result, plans = on_card(remedies, fault)
    assert plans[-1] == last
    assert_same_weights(result, undisturbed(), 1e-9)


def test_running_out_inside_an_update_is_never_retried_or_saved(path, monkeypatch):
    monkeypatch.setattr(Updater, "_update_tile", mock.Mock(side_effect=MemoryError))
    with pytest.raises(MemoryBudgetError, match="middle of an update"):
        undisturbed(save_progress=path)
    assert not path.exists()


def test_a_smaller_plan_may_reuse_the_runs_own_scratch_space(monkeypatch):
    failures = []

    def fill_disk(row):
        monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=0))
        failures.extend([MemoryError()] * (row["epoch"] == 1))

    def loss(output, target):
        if failures:
            raise failures.pop()
        return (output - target).square()

    with pytest.warns(TrainingWarning, match="ran out of memory"):
        net = randomized(regressor(LAYERS, loss=loss))
        net.finetune(DATA, offload="disk", callback=fill_disk, **OPTIONS)
    assert_same_weights(net, undisturbed(), 1e-9)
