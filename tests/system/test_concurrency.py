"""Models under threads, forks and pickles."""

import contextlib
import copy
import gc
import multiprocessing
import os
import pickle
import platform
import signal
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import layerwise
from layerwise.storage.store import Place, Store
from layerwise.system import concurrency, limits

from ..helpers import (
    LAYERS,
    Watched,
    assert_same_weights,
    ignore_advice,
    randomized,
    regression,
    regressor,
    weights,
)

pytestmark = [ignore_advice, pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")]
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")

X, Y = DATA = regression()
QUICK = {"epochs": 1, "keep_best": False, "compile": False, "momentum": 0.9}
ON_DISK = QUICK | {"offload": "disk", "offload_weights": "disk"}


@contextlib.contextmanager
def forked(function):
    """Fork now. The child waits to call ``function`` until what is yielded is called."""
    ours, theirs = multiprocessing.Pipe()

    def child():
        theirs.recv()
        theirs.send(function())

    def result():
        ours.send(None)
        assert ours.poll(60), "the child hangs"
        return ours.recv()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    theirs.close()
    try:
        yield result
    finally:
        os.kill(process.pid, signal.SIGKILL)
        process.join()


def scratch_files(folder):
    """The bytes of disk that each open file in the folder takes."""
    links = [x for x in Path("/proc/self/fd").iterdir() if x.is_symlink()]
    return [512 * x.stat().st_blocks for x in links if str(folder) in os.readlink(x)]


def with_module(dropout=0.0, **arguments):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(6, 9), nn.Dropout(dropout), nn.Linear(9, 9))
    return regressor([6, block, 3], **arguments)


@needs_linux
@pytest.mark.parametrize("build", [regressor, with_module])
def test_parent_and_child_each_train_their_own_weights_on_disk(build):
    net, same, opposite = (build().finetune(DATA, **ON_DISK) for _ in range(3))
    with forked(lambda: weights(net.finetune((X, -Y), **ON_DISK))) as result:
        net.finetune(DATA, **ON_DISK)
        assert_same_weights(result(), opposite.finetune((X, -Y), **ON_DISK))
    assert_same_weights(net, same.finetune(DATA, **ON_DISK))


@needs_linux
def test_a_child_keeps_what_its_parent_frees_or_writes_behind_the_stores_back(tmp_path):
    stores = [Store.copy_of(Store(torch.ones(5000)), Place(folder=tmp_path)) for _ in range(2)]
    views = [store.read(slice(None), store.device) for store in stores]
    with forked(lambda: [view.add_(1).sum().item() for view in views]) as result:
        views.pop(), stores.pop()
        views[0].fill_(7)
        assert result() == [10000, 10000]
    stores[0].make_own()
    assert views[0].sum() == 35000


@needs_linux
def test_a_fork_in_a_run_leaves_its_result_its_file_and_its_memory_alone(path):
    def is_private():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return any(" rw-p " in line for line in lines if str(path.parent) in line)

    options, net = ON_DISK | {"epochs": 2, "lr": 1e-4}, regressor(scratch_dir=path.parent)
    epochs = net.itertrain(DATA, save_progress=path, save_every=5, **options)
    next(epochs)
    with forked(lambda: bool(net.finetune((X, -Y), **ON_DISK))) as result:
        assert result() and is_private() and not path.exists()
    next(epochs)
    assert not is_private()
    epochs.close()
    assert_same_weights(net, regressor().finetune(DATA, **options))


@needs_linux
def test_an_optimizers_state_on_disk_is_each_processs_own():
    def stepped(module, optimizer, sign):
        (sign * module(torch.from_numpy(X)).square().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return module.weight.tolist()

    def started():
        torch.manual_seed(0)
        module = nn.Linear(6, 3)
        optimizer = layerwise.Optimizer(module, momentum=0.9, offload="disk", compile=False)
        stepped(module, optimizer, 1)
        return module, optimizer

    pair = started()
    with forked(lambda: stepped(*pair, -1)) as result:
        assert stepped(*pair, 1) == stepped(*started(), 1)
        assert result() == stepped(*started(), -1)


class Sums(torch.utils.data.IterableDataset):
    def __init__(self, stores, go):
        self.stores, self.go = stores, go

    def __iter__(self):
        self.go.wait(60)
        yield sum(x.read(slice(None), x.device).sum().item() for x in self.stores)


@needs_linux
def test_a_loaders_workers_cause_no_copy(monkeypatch):
    tensors = TensorDataset(*map(torch.from_numpy, DATA))
    loader = DataLoader(tensors, 32, num_workers=1, multiprocessing_context="fork")
    monkeypatch.delattr(os, "pwrite")
    net = regressor().finetune(loader, DATA, **ON_DISK | {"epochs": 2})
    assert_same_weights(net, regressor().finetune(list(loader), DATA, **QUICK | {"epochs": 2}))


@needs_linux
def test_a_loaders_worker_keeps_a_store_that_its_parent_frees(tmp_path):
    stores = [Store.copy_of(Store(torch.ones(5000)), Place(folder=tmp_path)) for _ in range(2)]
    go = multiprocessing.get_context("fork").Event()
    sums = iter(DataLoader(Sums(stores, go), num_workers=1, multiprocessing_context="fork"))
    stores.pop().free()
    go.set()
    assert list(sums) == [10000]


@needs_linux
def test_a_child_inherits_no_held_lock_and_no_module_in_mid_call():
    net = randomized(with_module(memory_budget="1GB"))
    inside, forked_now = threading.Event(), threading.Event()
    expected = net.predict(X)

    def pause(module, inputs):
        if not inside.is_set():
            inside.set()
            forked_now.wait(0.1)  # The fork waits for the module, so this times out.

    def hold():
        with concurrency.HDF5_CACHE, concurrency.BARS, net._state.turn:
            net.predict(X)
            forked_now.wait(60)

    def child():
        with concurrency.HDF5_CACHE, concurrency.BARS, ThreadPoolExecutor(1) as pool:
            return pool.submit(net.predict, X).result()

    net.layers[1].module.register_forward_pre_hook(pause)
    (thread := threading.Thread(target=hold)).start()
    inside.wait(60)
    with forked(child) as result:
        forked_now.set()
        np.testing.assert_array_equal(result(), expected)
    thread.join()


@needs_linux
def test_a_child_computes_on_several_threads_after_its_parent_has():
    def work():
        return torch.ones(2**18).exp().sum().item(), torch.get_num_threads()

    torch.set_num_threads(2)
    try:
        expected = work()
        with forked(work) as result:
            assert result() == work() == expected
    finally:
        torch.set_num_threads(1)


@needs_linux
def test_a_run_on_disk_takes_one_descriptor_and_leaves_none(tmp_path):
    counts, net = [], regressor([6, *[9] * 20, 3], scratch_dir=tmp_path)
    net.finetune(DATA, callback=lambda row: counts.append(len(scratch_files(tmp_path))), **ON_DISK)
    del net
    gc.collect()
    assert counts == [1] and not scratch_files(tmp_path)


@needs_linux
def test_freed_stores_give_their_disk_back(tmp_path):
    kept = Store.zeros((10,), torch.float32, place := Place(folder=tmp_path))
    for _ in range(10):
        Store.zeros((2**23,), torch.float32, place).free()
    assert sum(scratch_files(tmp_path)) < 2**26 and kept.place == place


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        self.threads = set()

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        self.threads.add(threading.get_ident())
        return torch.from_numpy(X[row]) + torch.randn(6), Y[row]


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: DataLoader(data, 32, True)])
def test_no_reader_races_a_modules_dropout(wrap):
    data = Augmented()
    nets = [with_module(0.3).finetune(wrap(data), prefetch=x, **QUICK) for x in (None, True, False)]
    assert data.threads == {threading.get_ident()}
    assert_same_weights(nets[0], nets[2])
    regressor().finetune(wrap(data), **QUICK)
    assert len(data.threads) > 1


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), np.random.rand, lambda: 0.5])
def test_no_reader_races_a_loss_that_draws(draw):
    data, is_random = Augmented(), draw() != draw()
    regressor(loss=lambda y, t: (y - t) ** 2 * draw()).finetune(data, **QUICK)
    assert (data.threads == {threading.get_ident()}) == is_random


def test_a_model_with_a_module_is_applied_and_copied_from_threads():
    net = randomized(with_module())
    expected = net.predict(X)
    net.layers[1].module.register_forward_pre_hook(lambda module, inputs: time.sleep(0.002))
    calls = [lambda: net.predict(X)] * 7 + [lambda: copy.deepcopy(net).predict(X)]
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda call: call(), calls * 3):
            np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("budget", ["1GB", None])
def test_threads_take_turns_only_under_a_budget(budget):
    net, both = regressor(memory_budget=budget), threading.Barrier(2)

    class Out(Watched):
        def __setitem__(self, rows, values):
            with contextlib.suppress(threading.BrokenBarrierError):
                both.wait(0.2 if budget else 60)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: net.predict(X, out=Out(np.zeros((len(X), 3)), None)), range(2)))
    assert both.broken == bool(budget)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_threads_keep_no_memory_of_their_calls():
    def growth():
        net, x = regressor([6, 4096, 3], memory_budget="64MiB"), np.ones((1024, 6))
        net.predict(x)
        before = limits.anonymous_bytes()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(net.predict, [x] * 8))
            return limits.anonymous_bytes() - before

    with forked(growth) as result:
        assert result() < 2**26


def test_evaluated_data_may_apply_the_same_model():
    net = regressor(memory_budget="1GB")

    class Labelled(Augmented):
        def __len__(self):
            return 300

        def __getitem__(self, row):
            return X[0], net.predict(X[:1])[0] if row > 290 else np.zeros(3)

    assert net.evaluate(Labelled())["loss"] == 0


class Positive(layerwise.Regressor):
    def predict(self, x):
        return np.exp(super().predict(x))

    def loss(self, outputs, targets):
        return self.factor * (outputs - targets).abs()


def test_a_pickle_keeps_what_a_deep_copy_does(tmp_path):
    net = randomized(Positive(LAYERS, device="cpu", memory_budget="300MB", scratch_dir=tmp_path))
    net.factor, net.itself = 2, [net]
    net.set_loss(net.loss, weight=0.5)
    net.pretrain(epochs=1, compile=False)
    back = pickle.loads(pickle.dumps(net))
    assert type(back) is Positive and back.itself[0] is back
    assert back._state.losses[0].function.__self__ is back
    assert (back._state.memory_budget, back._state.scratch_dir) == (300 * 10**6, tmp_path)
    assert_same_weights(back.finetune(DATA, **QUICK), net.finetune(DATA, **QUICK))
    np.testing.assert_array_equal(back.predict(X), net.predict(X))


def test_a_pickle_opens_without_its_device_its_folder_or_its_loss(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    net = randomized(regressor(scratch_dir=folder, loss=lambda y, t: (y - t) ** 2))
    expected, script = net.predict(X), types.ModuleType("script")
    exec("def loss(y, t): return y - t", vars(script))
    net.add_loss(script.loss)
    net._state.device = torch.device("cuda", 99)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "script", script)
        data = pickle.dumps(net)
    folder.rmdir()
    back = pickle.loads(data).to("cpu")
    np.testing.assert_array_equal(back.predict(X), expected)
    assert back._state.scratch_dir is None
    with pytest.raises(layerwise.ConfigurationError, match="set_loss"):
        back.evaluate(DATA)


def test_a_pickle_does_without_a_class_or_an_attribute_that_it_cannot_hold():
    class Local(Positive):
        pass

    net = randomized(Local(LAYERS, device="cpu"))
    net.factor, net.hook = 2, lambda: None
    with pytest.warns(layerwise.TrainingWarning, match="class Local and the attribute hook"):
        back = pickle.loads(pickle.dumps(net))
    assert type(back) is Positive and back.factor == 2
    assert_same_weights(back, net)


def test_joblibs_pickler_keeps_a_lambda():
    cloudpickle = pytest.importorskip("cloudpickle")
    net = regressor(loss=lambda y, t: (y - t) ** 4)
    assert pickle.loads(cloudpickle.dumps(net)).evaluate(DATA) == net.evaluate(DATA)


@needs_linux
def test_a_module_sent_to_a_worker_is_not_trained_in_the_sender():
    net = with_module()
    before, (ours, theirs) = weights(net), multiprocessing.Pipe()
    with forked(lambda: bool(theirs.recv().finetune(DATA, **QUICK))) as result:
        ours.send(net)
        assert result()
    assert_same_weights(net, before)


class Ensemble:
    def __init__(self):
        self.members = [regressor(rng=seed, loss=self.loss) for seed in range(4)]

    def loss(self, output, target):
        return (output - target) ** 4


def test_models_whose_losses_refer_to_each_other_are_pickled_once():
    back = pickle.loads(data := pickle.dumps(ensemble := Ensemble()))
    assert len(data) < 5 * len(pickle.dumps(regressor()))
    assert back.members[3]._state.losses[0].function.__self__ is back
    assert back.members[3].evaluate(DATA) == ensemble.members[3].evaluate(DATA)


class Slotted(layerwise.Regressor):
    __slots__ = ("factor",)


class Restoring(layerwise.Regressor):
    def __setstate__(self, attributes):
        self.__dict__ = attributes


@pytest.mark.parametrize("kind", [Slotted, Restoring])
def test_a_subclass_may_keep_its_attributes_in_its_own_way(kind):
    net = randomized(kind(LAYERS, device="cpu"))
    net.factor = 2
    back = pickle.loads(pickle.dumps(net))
    assert back.factor == 2
    assert_same_weights(back, net)


def test_a_shallow_copy_has_weights_of_its_own():
    net = randomized(regressor())
    net.notes, before = [], weights(net)
    assert copy.copy(net).finetune(DATA, **QUICK).notes is net.notes
    assert_same_weights(net, before)


def test_data_may_be_made_by_the_model_in_another_thread():
    net = randomized(regressor(memory_budget="1GB"))
    with ThreadPoolExecutor(1) as pool:

        def targets():
            return pool.submit(net.predict, X).result(timeout=30)

        assert net.evaluate((X, Watched(targets(), lambda rows: targets())))["loss"] == 0
        assert len(net.predict(Watched(X, lambda rows: targets()))) == len(X)


def test_a_module_may_call_a_model_whose_turn_is_taken():
    teacher, student = regressor(memory_budget="1GB"), with_module()
    student.layers[1].module.register_forward_pre_hook(
        lambda *_: teacher.predict(X) is None or None
    )
    with ThreadPoolExecutor(1) as pool, teacher._state.turn:
        assert len(pool.submit(student.predict, X).result(timeout=30)) == len(X)


def test_no_thread_waits_for_a_turn_while_it_holds_the_modules_lock():
    net = regressor(memory_budget="1GB")

    def predict():
        with concurrency.MODULES:  # As in a loss that draws random numbers.
            return net.predict(X)

    with ThreadPoolExecutor(1) as pool, net._state.turn:
        assert len(pool.submit(predict).result(timeout=30)) == len(X)
