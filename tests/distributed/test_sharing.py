"""Measured ratios, each process's own plan, and what travels."""

import time

import pytest
import torch
import torch.distributed as dist

import layerwise
from layerwise.checkpoint.opening import open_saved
from layerwise.distributed.balancing import balanced

from .. import card_process
from ..helpers import (
    assert_same_weights,
    ignore_advice,
    is_training,
    regression,
    regressor,
    weights,
)
from ..worker_pool import WorkerPool

pytestmark = ignore_advice

WIDE = [256, 512, 512, 8]


@pytest.mark.parametrize(
    ("per_batch", "fixed", "shares"),
    [
        ([1, 3], [0, 0], [0.75, 0.25]),
        ([1, 3], [0.1, 0.3], [0.8, 0.2]),
        ([1, 1, 1], [0, 5, 0], [0.5, 0, 0.5]),
    ],
)
def test_balanced_shares_finish_together(per_batch, fixed, shares):
    assert balanced(per_batch, fixed) == pytest.approx(shares)


def on_a_made_up_clock(rank, path, epochs, slowness):
    """A row takes the last process ``slowness`` times as long."""
    now, computed = [0.0], []

    def loss(output, targets):
        if is_training(output):
            computed.append(len(output))
            now[0] += 0.01 * len(output) * (slowness if rank else 1)
        return (output - targets) ** 2

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: now[0])
        saving = {"save_progress": path, "resume": True}
        regressor(loss=loss).finetune(regression(160), ratios="auto", epochs=epochs, **saving)
    return computed


def test_auto_measures_once_and_a_resumed_run_keeps_the_result(worker_pools, path):
    first = worker_pools[2].results(on_a_made_up_clock, path, 1, slowness=3)
    assert first == [[16, 16, 24, 24, 24], [16, 16, 8, 8, 8]]
    with open_saved(path) as saved:
        assert saved.run.progress.sharding.ratios == pytest.approx([0.75, 0.25])
    assert worker_pools[2].results(on_a_made_up_clock, path, 2, slowness=1) == [[24] * 5, [8] * 5]


def elements_sent(rank, batch_size):
    sent, swap, add_up = [], dist.batch_isend_irecv, dist.all_reduce

    def counted_swap(posts):
        sent.extend(post.tensor.numel() for post in posts if post.op is dist.isend)
        return swap(posts)

    def counted_sum(tensor, **keywords):
        sent.append(tensor.numel())
        return add_up(tensor, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "batch_isend_irecv", counted_swap)
        patch.setattr(dist, "all_reduce", counted_sum)
        patch.setattr(dist, "broadcast", None)  # Weights that agree never travel.
        regressor(WIDE).finetune(regression(batch_size, 256, 8), batch_size=batch_size, epochs=1)
    return sum(sent)


def test_the_smaller_form_of_each_gradient_travels(worker_pools):
    biases, last = 512 + 512 + 8, 512 * 8
    assert worker_pools[2].results(elements_sent, 32) == [16 * (768 + 1024) + last + biases] * 2
    assert worker_pools[2].results(elements_sent, 400) == [512 * (256 + 512) + last + biases] * 2


def on_cards(rank, budgets, batch_size, failing=None):
    """The failing process has its card taken away in the second batch."""
    torch.card.capacity = card_process.CAPACITY
    torch.card.reset_peak_memory_stats()

    def schedule(updates):
        if rank == failing and updates == 1:
            torch.card.capacity = torch.card.max_memory_allocated() * 2 // 3
        return 1.0

    net = regressor(WIDE, device="card", memory_budget=budgets[rank])
    options = {"ratios": [3, 1], "batch_size": batch_size, "epochs": 1, "momentum": 0.9}
    planned = net.plan(**options).peak_bytes
    net.finetune(regression(2 * batch_size, 256, 8), schedule=schedule, **options)
    return weights(net), planned, torch.card.max_memory_allocated()


@pytest.fixture(scope="module")
def cards(processes):
    with WorkerPool(processes, 2, card_process.start) as pool:
        yield pool


def alone(batch_size):
    data = regression(2 * batch_size, 256, 8)
    return regressor(WIDE).finetune(data, batch_size=batch_size, epochs=1, momentum=0.9)


@pytest.mark.parametrize("batch_size", [32, 200, 600])
@pytest.mark.parametrize("budgets", [(None, None), (None, 2 * 10**6), (5 * 10**6, 10**7)], ids=str)
def test_each_card_keeps_to_its_own_budget(cards, budgets, batch_size):
    results = cards.results(on_cards, budgets, batch_size)
    for (found, planned, peak), budget in zip(results, budgets, strict=True):
        assert_same_weights(found, results[0][0])
        assert peak <= (budget or planned)
    assert_same_weights(results[0][0], alone(batch_size), 1e-9)


def test_one_process_runs_out_of_memory_and_goes_on(cards):
    for found, _, _ in cards.results(on_cards, (None, None), 200, failing=1):
        assert_same_weights(found, alone(200), 1e-9)


def in_the_callers_group(rank, path):
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    net = regressor().finetune(regression(), epochs=1, ratios=[1, 2])
    total = torch.ones(1)
    dist.all_reduce(total)
    dist.destroy_process_group()
    return weights(net), total.item()


def test_an_existing_group_is_used_and_left_working(processes, tmp_path):
    with WorkerPool(processes, 2) as pool:
        for attempt in "first", "second":
            for found, total in pool.results(in_the_callers_group, tmp_path / attempt):
                assert_same_weights(found, regressor().finetune(regression(), epochs=1), 1e-9)
                assert total == 2


def coupled(rank):
    def centred(output, targets):
        return (output - output.mean(dim=0) - targets) ** 2

    with pytest.warns(layerwise.TrainingWarning, match="'centred' couples rows") as caught:
        regressor(loss=centred).finetune(regression(), epochs=1)
    return len(caught)


def test_a_loss_that_couples_rows_warns(worker_pools):
    assert all(worker_pools[2].results(coupled))
