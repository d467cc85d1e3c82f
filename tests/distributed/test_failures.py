"""Bad input and faults end every process, with the cause, and the run resumes."""

import logging
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import layerwise
from layerwise.checkpoint.opening import open_saved
from layerwise.distributed import gradients, group
from layerwise.distributed.rendezvous import _restart_token

from ..helpers import (
    LAYERS,
    assert_same_weights,
    ignore_advice,
    learned,
    regression,
    regressor,
    weights,
)
from ..worker_pool import WorkerPool

pytestmark = ignore_advice

OPTIONS = {"epochs": 2, "momentum": 0.9, "hidden_dropout": 0.1, "learning_rate": 1e-2}
RUN = {"layers": LAYERS, "rng": 13, "rows": 103, "seed": 0, "algo": "rmsprop"}


def never(*given):
    raise AssertionError("training has begun")


def differing(rank, shared, last):
    given = RUN | {"epochs": 1} | shared | (last if rank == 2 else {})
    net = regressor(given.pop("layers"), rng=given.pop("rng"))
    data = regression(given.pop("rows"), seed=given.pop("seed"))
    net.train(data, schedule=never, **given)


@pytest.mark.parametrize(
    ("shared", "last", "kind", "words"),
    [
        ({"ratios": [4, 3]}, {}, "Configuration", "2 entries, but 3 process"),
        ({"ratios": [4, -1, 3]}, {}, "Configuration", "none below 0"),
        ({"ratios": [0, 0, 0]}, {}, "Configuration", "not all 0"),
        ({}, {"ratios": [1, 1]}, "Configuration", "2 entries, but 3 process"),
        ({}, {"ratios": "auto"}, "Configuration", "and 'auto' in process 2"),
        ({}, {"layers": [6, 5, 3]}, "Configuration", "layers is .*hid1 9.* in process 0 .*hid1 5"),
        ({}, {"algo": "layerwise"}, "Configuration", "algo is 'rmsprop' in process 0"),
        ({}, {"learning_rate": 0.1}, "Configuration", "learning_rate is .* 0.1 in process 2"),
        ({}, {"epochs": 2}, "Configuration", "epochs is 1 in process 0 and 2 in process 2"),
        ({}, {"rng": 14}, "Configuration", "rng is 13 in process 0 and 14"),
        ({}, {"epoch": 2}, "Configuration", "did you mean 'epochs'"),
        ({}, {"rows": 100}, "Data", "rows in the training data is 103 in process 0 and 100"),
        ({}, {"seed": 1}, "Data", "training data holds other values in process 2"),
        ({}, {"rows": 0}, "Data", "same number of rows"),
        ({}, {"memory_budget": 1000}, "MemoryBudget", "needs at least"),
        ({"save_progress": "no/such/folder/p.pkl"}, {}, "Checkpoint", "folder does not exist"),
    ],
)
def test_bad_input_raises_on_every_process_before_training(worker_pools, shared, last, kind, words):
    for error in worker_pools[3].errors(differing, shared, last):
        with pytest.raises(getattr(layerwise, f"{kind}Error"), match=words):
            raise error


@pytest.mark.parametrize("ratios", [[1, 1], [], [np.nan], [True], "equal", 1])
def test_one_process_checks_its_ratios_too(ratios):
    with pytest.raises(layerwise.ConfigurationError, match="ratios"):
        regressor().finetune(regression(), ratios=ratios)


@pytest.mark.parametrize("ratios", [[2], np.ones(1), "AUTO"])
def test_one_process_takes_the_whole_batch(ratios):
    alone, given = (regressor().finetune(regression(), epochs=1, ratios=r) for r in (None, ratios))
    assert_same_weights(alone, given)


def presplit(rank):
    data = TensorDataset(*map(torch.from_numpy, regression()))
    regressor().finetune(DataLoader(data, 8, sampler=DistributedSampler(data, 2, rank)))


def test_a_loader_that_is_split_already_is_refused(worker_pools):
    for error in worker_pools[2].errors(presplit):
        assert isinstance(error, layerwise.DataError)
        assert "DistributedSampler" in str(error)


def fail():
    raise ZeroDivisionError("the cause")


def run(rank, path, victim=None, fault=fail, **options):
    """The victim meets its fault in the second epoch of stage 2. Only process 0 sees the file."""
    calls = []

    def schedule(updates):
        if net._state.running_stage:  # Before that, a resumed call only compares the schedule.
            calls.append(updates)
        if rank == victim and len(calls) == 14:
            fault()
        return 1.0

    net = regressor(standardize=True)
    saving = {"save_progress": path and (path.with_name("elsewhere") if rank else path)}
    net.pretrain(regression(), schedule=schedule, resume=bool(path), **OPTIONS | saving | options)
    return weights(net), learned(net), len(calls)


def position(path):
    with open_saved(path) as saved:
        return saved.run.progress.stage, saved.run.progress.current.updates


def assert_resumes_exactly(pool, path, updates_left=11, **options):
    unbroken = pool.results(run, None, **options)[0]
    for found, history, updates in pool.results(run, path, **options):
        assert_same_weights(found, unbroken[0])
        assert (history, updates) == (unbroken[1], updates_left)
    assert [file.name for file in path.parent.iterdir()] == [path.name]


def test_one_process_raises(worker_pools, path):
    *others, own = worker_pools[3].errors(run, path, victim=2, ratios=[3, 2, 1])
    assert isinstance(own, ZeroDivisionError)
    for error in others:
        assert isinstance(error, layerwise.ProcessError)
        assert "process 2 stopped: it raised ZeroDivisionError('the cause')" in str(error)
    assert position(path) == (1, 5)
    assert_resumes_exactly(worker_pools[3], path, ratios=[3, 2, 1])
    assert_resumes_exactly(worker_pools[3], path, updates_left=0, ratios=[3, 2, 1])


def test_the_leader_raises(worker_pools, path):
    own, other = worker_pools[2].errors(run, path, victim=0)
    assert isinstance(own, ZeroDivisionError)
    assert "process 0 stopped" in str(other)
    assert_resumes_exactly(worker_pools[2], path)


def interrupt():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("victim", [0, 1])
def test_ctrl_c_in_any_process_saves(worker_pools, path, victim):
    found = worker_pools[2].errors(run, path, victim, interrupt)
    assert isinstance(found[victim], KeyboardInterrupt)
    assert "KeyboardInterrupt" in str(found[1 - victim])
    assert_resumes_exactly(worker_pools[2], path, updates_left=10)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def terminate():
    signal.raise_signal(signal.SIGTERM)


def fail_in_a_transfer():
    gradients._all_reduce_bucket = lambda *given: fail()


@pytest.mark.parametrize(
    ("fault", "own", "words", "updates_left"),
    [
        (kill, BrokenProcessPool, "lost contact with process", 11),
        (terminate, BrokenProcessPool, "process 1 stopped: it was terminated", 10),
        (fail_in_a_transfer, ZeroDivisionError, "lost contact with", 11),
    ],
)
def test_one_process_is_lost(processes, worker_pools, path, fault, own, words, updates_left):
    with WorkerPool(processes, 3) as doomed:
        found = doomed.errors(run, path, 1, fault)
    assert [type(error) for error in found] == [layerwise.ProcessError, own, layerwise.ProcessError]
    assert words in str(found[0])
    assert_resumes_exactly(worker_pools[3], path, updates_left)


def signalled_while_waiting(rank, path, number, where):
    """Process 1 stops for good. Process 0 gets the signal while it waits."""
    group._SECONDS_AFTER_SIGNAL = 0.3
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def stop(*given):
        os.kill(os.getpid(), signal.SIGSTOP)

    def fault():
        if not rank:
            threading.Timer(0.2, os.kill, (os.getpid(), number)).start()
        elif where == "message":
            stop()
        else:
            gradients._all_reduce_bucket = stop

    run(rank, path, rank, fault)


@pytest.mark.parametrize(
    ("number", "where", "own"),
    [(signal.SIGTERM, "message", BrokenProcessPool), (signal.SIGINT, "sum", KeyboardInterrupt)],
)
def test_a_signal_ends_the_wait_for_a_stopped_process(
    processes, worker_pools, path, number, where, own
):
    with WorkerPool(processes, 2) as doomed:
        first, _ = doomed._start(signalled_while_waiting, (path, number, where), {})
        assert isinstance(first.exception(60), own)
    assert os.listdir(path.parent) == [path.name]
    assert_resumes_exactly(worker_pools[2], path)


def interrupted_alone(rank, is_training):
    group._SECONDS_AFTER_SIGNAL = 0.3
    signal.signal(signal.SIGINT, signal.default_int_handler)
    next(epochs := regressor().itertrain(regression()))
    if rank:
        os.kill(os.getpid(), signal.SIGSTOP)
    elif is_training:
        epochs.throw(KeyboardInterrupt)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    regressor().finetune(regression())


@pytest.mark.parametrize("is_training", [True, False])
def test_ctrl_c_needs_no_answer_from_a_stopped_process(processes, is_training):
    with WorkerPool(processes, 2) as doomed:
        first, _ = doomed._start(interrupted_alone, (is_training,), {})
        assert isinstance(first.exception(60), KeyboardInterrupt)


def test_tasks_of_plain_srun_are_told_that_they_train_alone(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.warns(layerwise.TrainingWarning, match="srun has started 4 tasks"):
        regressor().finetune(regression(), epochs=1)
    regressor().finetune(regression(), epochs=1, distributed=False)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    regressor().finetune(regression(), epochs=1)


def replanned(rank, path, **options):
    with pytest.warns(layerwise.TrainingWarning, match="planned again"):
        return run(rank, path, **options)


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1), (1, 2)])
def test_resume_with_another_number_of_processes(worker_pools, path, before, after):
    if before == 1:
        with pytest.raises(KeyboardInterrupt):
            run(0, path, 0, interrupt)
    else:
        worker_pools[before].errors(run, path, 0, interrupt, ratios="auto")
    results = worker_pools[after].results(replanned, path) if after > 1 else [replanned(0, path)]
    for found, _, updates in results:
        assert_same_weights(found, run(0, None)[0], 1e-9)
        assert updates == 10


def stopping(rank, how):
    net = regressor()
    if how == "callback":
        net.finetune(regression(), epochs=5, callback=lambda row: rank and row["epoch"] == 2)
    else:
        for epoch, _ in enumerate(net.itertrain(regression(), epochs=5), start=1):
            if epoch == 2 and (rank or how == "all break"):
                break
        regressor().finetune(regression(), epochs=1)
    return len(net.history)


def test_any_callback_ends_the_stage_for_all(worker_pools):
    assert worker_pools[2].results(stopping, "callback") == [2, 2]


def test_all_must_leave_itertrain_together(worker_pools):
    assert worker_pools[2].results(stopping, "all break") == [2, 2]
    for error in worker_pools[2].errors(stopping, "one breaks"):
        assert "leave itertrain at the same epoch" in str(error)


def closing_at_other_moments(rank):
    epochs = regressor().itertrain(regression())
    next(epochs)
    net = regressor().finetune(regression(), epochs=2, callback=lambda row: rank and epochs.close())
    return len(net.history)


def test_each_process_may_close_an_abandoned_run_at_its_own_time(worker_pools):
    assert worker_pools[2].results(closing_at_other_moments) == [2, 2]


def terminated_in_a_callback(rank, path):
    run(rank, path, callback=lambda row: row["stage"] == 2 and terminate())


def test_a_sigterm_during_the_callers_code_saves_too(processes, path):
    with WorkerPool(processes, 2) as doomed:
        assert isinstance(doomed.errors(terminated_in_a_callback, path)[0], BrokenProcessPool)
    assert position(path) == (1, 4)


def test_a_restart_does_not_take_the_dead_processes_name():
    store, names = dist.HashStore(), []
    for _ in range(2):
        with ThreadPoolExecutor(3) as pool:
            names += set(pool.map(_restart_token, [store] * 3, range(3), [3] * 3))
    assert len(names) == len(set(names)) == 2


def bad_row(rank):
    x, y = regression()
    x[61, 2] = np.nan
    regressor().finetune((x, y), regression(), shuffle=False)


def test_a_bad_row_of_one_process_is_named_in_all(worker_pools):
    for error in worker_pools[2].errors(bad_row):
        assert isinstance(error, layerwise.DataError)
        assert "row 61" in str(error)


def reported(rank, folder):
    records, logger = [], logging.getLogger("layerwise")
    with pytest.MonkeyPatch.context() as patch, open(folder / f"bars{rank}", "w") as bars:
        patch.setattr(logger, "callHandlers", records.append)
        patch.setattr(logger, "isEnabledFor", lambda level: True)
        patch.setattr("sys.stderr", bars)
        net = regressor().finetune(regression(), epochs=1, progress=True)
    for _ in range(20):
        net.save(folder / "net.pkl")
    assert_same_weights(layerwise.load(folder / "net.pkl", "cpu"), net)
    return bool(records), bool((folder / f"bars{rank}").read_text())


def test_one_process_logs_and_draws_and_all_may_save_to_one_path(worker_pools, tmp_path):
    assert worker_pools[3].results(reported, tmp_path) == [
        (True, True),
        (False, False),
        (False, False),
    ]
