"""Each remedy lowers the peak, and none changes the result."""

import gc
import itertools
import os
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import layerwise
from layerwise.backend import transfers
from layerwise.optim.rules import RULES
from layerwise.system import limits

from ..helpers import (
    assert_same_weights,
    ignore_advice,
    learned,
    randomized,
    regression,
    regressor,
    suited,
    weights,
)

pytestmark = ignore_advice

# At batch 48 two gradients are factored and two dense; the widest matrix has several small tiles.
LAYERS = [20, 250, (200, "tanh"), 100, 3]
DATA = *regression(70, 20), np.linspace(0, 3, 70)
EVERYTHING = {
    "batch_size": 48,
    "epochs": 2,
    "momentum": 0.9,
    "learning_rate": 0.002,
    "hidden_dropout": 0.2,
    "input_noise": 0.1,
    "weight_l2": 0.1,
    "max_gradient_norm": 0.3,
    "max_global_norm": 0.4,
    "keep_best": False,
}
PLACES = [False, "cpu", "disk"]


def trained(card, device, options):
    net = randomized(regressor(LAYERS, weighted=True, device=device))
    return weights(net.finetune(DATA, **suited(EVERYTHING | options)))


@pytest.mark.parametrize("device", ["cpu", "card"])
def test_every_combination_gives_the_plain_runs_weights(on_card, device):
    plain = on_card(trained, device, {})
    for values in itertools.product(PLACES, PLACES, [False, True], [None, 13]):
        options = dict(
            zip(["offload", "offload_weights", "recompute", "micro_batch"], values, strict=True)
        )
        assert_same_weights(
            on_card(trained, device, options), plain, 1e-9 if options["micro_batch"] else 0
        )


@pytest.mark.parametrize("rule", RULES)
def test_offload_with_accumulation_and_clipping_changes_no_bit_under_any_rule(on_card, rule):
    options = {
        "algo": "layerwise",
        "subalgo": rule,
        "batch_size": 16,
        "accum_steps": 3,
        "epochs": 1,
        "keep_best": True,
    }
    offloaded = on_card(trained, "card", options | {"offload": "disk", "offload_weights": "cpu"})
    assert_same_weights(offloaded, on_card(trained, "card", options))


@pytest.mark.parametrize("budget", [2_200_000, 1_800_000, 1_500_000, 1_150_000, 950_000, 800_000])
def test_any_budget_gives_the_plain_runs_weights(on_card, budget):
    assert_same_weights(
        on_card(trained, "card", {"memory_budget": budget}), trained(None, "cpu", {}), 1e-9
    )


class LateCopier(transfers.Copier):
    """Like CUDA's, it lands its copies only when told to finish."""

    def __init__(self):
        self.waiting, self.count = [], 0

    def send(self, tile, destination):
        self.waiting.append((tile.cpu(), destination))
        self.count += 1

    def finish(self):
        while self.waiting:
            super().send(*self.waiting.pop(0))


def trained_with_late_copies(card, options):
    copier = LateCopier()
    with mock.patch.object(transfers, "copier", lambda device: copier):
        result = trained(card, "card", options)
    assert copier.count
    return result


def test_every_pass_waits_for_its_copies(on_card):
    options = {"memory_budget": 900_000, "batch_size": 70, "micro_batch": 10}
    assert_same_weights(
        on_card(trained_with_late_copies, options), on_card(trained, "card", options)
    )


def peak(card, layers, rows, options):
    net = layerwise.Regressor(layers, device="card")
    data = regression(rows, layers[0], layers[-1])
    net.finetune(
        data,
        [part[:1] for part in data],
        batch_size=rows,
        epochs=1,
        lr=1e-4,
        momentum=0.9,
        **options,
    )
    return card.max_memory_allocated()


WIDE, DEEP = [2048, 4096, 2048, 8], [32] * 18


@pytest.mark.parametrize(
    ("layers", "rows", "base", "remedy", "share"),
    [
        (WIDE, 8, {}, {"offload": "cpu"}, 0.45),
        (WIDE, 8, {"offload": "cpu"}, {"offload_weights": "disk"}, 0.5),
        (WIDE, 8, {"algo": "layerwise"}, {"freeze": True}, 0.6),
        (DEEP, 2000, {}, {"micro_batch": 100}, 0.2),
        (DEEP, 2000, {}, {"recompute": True}, 0.6),
        (DEEP, 2000, {}, {"precision": "bf16"}, 0.7),
        (DEEP, 2000, {}, {"precision": "fp16"}, 0.7),
    ],
)
def test_each_remedy_lowers_the_peak(on_card, layers, rows, base, remedy, share):
    assert on_card(peak, layers, rows, base | remedy) < share * on_card(peak, layers, rows, base)


def whole_job(card, folder, capacity):
    card.capacity = capacity
    layers, data, big = [400, 600, 500, 8], regression(40, 400, 8), regression(2000, 400, 8)[0]
    options = {"epochs": 2, "momentum": 0.9, "resume": True, "learning_rate": 1e-3}

    def script(callback):
        net = layerwise.Regressor(layers, device="card")
        net.pretrain(data, save_progress=folder / "pre.pkl", **options)
        return net.finetune(data, save_progress=folder / "fine.pkl", callback=callback, **options)

    with pytest.raises(ZeroDivisionError):
        script(lambda row: 1 / 0)
    gc.collect()
    net = script(lambda row: None)
    net.save(folder / "net.pkl")
    predicted, history = net.predict(big), learned(net)
    np.testing.assert_allclose(net.to("cpu").predict(big), predicted, atol=1e-5)
    assert card.memory_allocated() == 0
    np.testing.assert_array_equal(
        layerwise.load(folder / "net.pkl", "card").predict(big), predicted
    )
    return predicted, len(history)


def test_a_whole_job_fits_a_card_of_a_quarter_of_its_weights(on_card, tmp_path_factory):
    small, large = (
        on_card(whole_job, tmp_path_factory.mktemp("job"), size) for size in (540_000, 10**9)
    )
    np.testing.assert_allclose(small[0], large[0], atol=1e-3)
    assert small[1] == 6


def peak_with_predictions_in_the_callback(card, budget):
    data = regression(2000, 20)
    net = layerwise.Regressor([20, 100, 3000, 3], device="card")
    options = {"epochs": 1, "train_batches": 2, "valid_batches": 1, "memory_budget": budget}
    net.pretrain(data, callback=lambda row: net.predict(data[0]) is None, **options)
    return card.max_memory_allocated()


def test_predicting_during_a_run_stays_inside_its_budget(on_card):
    assert on_card(peak_with_predictions_in_the_callback, 10**6) <= 10**6


def resumed_under(card, path, first_budget, second_budget):
    def run(budget, **options):
        net = regressor(LAYERS, weighted=True, device="card", memory_budget=budget)
        return weights(net.finetune(DATA, **suited(EVERYTHING | options)))

    unbroken = run(first_budget)
    with pytest.raises(ZeroDivisionError):
        run(first_budget, save_progress=path, callback=lambda row: 1 / 0)
    gc.collect()
    card.reset_peak_memory_stats()
    with mock.patch("warnings.warn") as warn:
        resumed = run(second_budget, save_progress=path, resume=True)
    assert card.max_memory_allocated() <= second_budget
    return resumed, unbroken, any("planned again" in call.args[0] for call in warn.call_args_list)


@pytest.mark.parametrize(
    ("first", "second", "plans_again"),
    [(800_000, 800_000, False), (800_000, 10**9, False), (10**9, 800_000, True)],
)
def test_a_resumed_run_keeps_its_plan_wherever_that_fits(on_card, path, first, second, plans_again):
    resumed, unbroken, said_so = on_card(resumed_under, path, first, second)
    assert said_so == plans_again
    assert_same_weights(resumed, unbroken, 1e-9 if plans_again else 0)


linux_only = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads /proc")


def growth_under(budget, folder, answer):
    data, samples = regression(64, 2048, 8), []
    before = limits.anonymous_bytes()

    def sampling_loss(output, target):
        samples.append(limits.anonymous_bytes() - before)
        return (output - target).square()

    net = layerwise.Regressor(
        [2048, 4096, 1024, 8], sampling_loss, device="cpu", memory_budget=budget
    )
    net.pretrain(data, epochs=1, momentum=0.9, save_progress=folder / f"{budget}.pkl")
    layerwise.load(folder / f"{budget}.pkl", "cpu", budget).predict(data[0])
    answer.send(max(*samples, limits.anonymous_bytes() - before))


@linux_only
def test_a_budget_on_the_cpu_bounds_the_processs_growth(processes, tmp_path):
    growth = {}
    for budget in 40 * 2**20, 2**30:
        receiver, sender = processes.Pipe(duplex=False)
        process = processes.Process(target=growth_under, args=(budget, tmp_path, sender))
        process.start()
        sender.close()
        growth[budget] = receiver.recv()
        process.join()
    assert growth[40 * 2**20] < 40 * 2**20 < growth[2**30] / 4


def scratch_in_use(folder):
    return str(folder) in Path("/proc/self/maps").read_text()


def on_disk(folder, callback):
    return regressor().pretrain(
        regression(), epochs=1, offload="disk", scratch_dir=folder, callback=callback
    )


@linux_only
def test_scratch_files_are_gone_after_success_or_an_error(tmp_path):
    during = []
    on_disk(tmp_path, lambda row: during.append(scratch_in_use(tmp_path)))
    assert during == [True] * 3
    assert not scratch_in_use(tmp_path)
    with pytest.raises(ZeroDivisionError) as held:
        on_disk(tmp_path, lambda row: 1 / 0)
    assert held.value
    assert not scratch_in_use(tmp_path)
    assert os.listdir(tmp_path) == []


def kill_self(row):
    os.kill(os.getpid(), signal.SIGKILL)


def test_scratch_files_are_gone_after_a_kill(processes, tmp_path):
    process = processes.Process(target=on_disk, args=(tmp_path, kill_self))
    process.start()
    process.join(60)
    assert (process.exitcode, os.listdir(tmp_path)) == (-signal.SIGKILL, [])
