import contextlib
import errno
import faulthandler
import itertools
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import layerwise
from layerwise.system.signals import Interrupts

from ..helpers import Watched, assert_same_weights, ignore_advice, regression, regressor

pytestmark = ignore_advice

X, Y = regression()
VALID = regression(37, seed=3)
OPTIONS = {
    "epochs": 2,
    "learning_rate": 0.01,
    "momentum": 0.9,
    "hidden_dropout": 0.2,
    "micro_batch": 16,
}


def handlers():
    return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)


def pretrain(net, path=None, x=X, valid=VALID, **options):
    return net.pretrain((x, Y), valid, save_progress=path, resume=bool(path), **OPTIONS | options)


def signalling(array, net, number):
    """Sends the signal once, on the first read after the third epoch: inside stage 2."""
    unsent = [number]
    return Watched(
        array, lambda rows: len(net.history) == 3 and unsent and signal.raise_signal(unsent.pop())
    )


@pytest.mark.parametrize("moment", ["update", "validation", "callback"])
def test_ctrl_c_in_stage_two_saves_and_raises(moment, path):
    net, before = regressor(), handlers()
    how = {
        "update": {"x": signalling(X, net, signal.SIGINT)},
        "validation": {"valid": (signalling(VALID[0], net, signal.SIGINT), VALID[1])},
        "callback": {
            "callback": lambda row: row["stage"] == 2 and signal.raise_signal(signal.SIGINT)
        },
    }
    with pytest.raises(KeyboardInterrupt) as caught:
        pretrain(net, path, **how[moment])
    if hasattr(caught.value, "add_note"):
        assert f"saved in {path}" in caught.value.__notes__[0]
    assert handlers() == before
    assert [row["stage"] for row in net.history] == [1, 1, 2]
    assert_same_weights(layerwise.load(path), net)
    assert_same_weights(pretrain(regressor(), path), pretrain(regressor()))


def test_the_callers_code_runs_under_the_callers_handlers():
    before, seen = handlers(), []
    for _ in regressor().itertrain((X, Y), epochs=2, callback=lambda row: seen.append(handlers())):
        seen.append(handlers())
    assert seen == [before] * 4


def test_the_previous_handler_runs_after_the_save_and_may_let_the_run_go_on(path):
    net, epochs_saved = regressor(), []
    previous = signal.signal(
        signal.SIGTERM, lambda *_: epochs_saved.append(len(layerwise.load(path).history))
    )
    try:
        pretrain(net, path, x=signalling(X, net, signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert epochs_saved == [3]
    assert_same_weights(net, pretrain(regressor()))


def test_training_works_in_a_thread(path):
    with ThreadPoolExecutor(1) as pool:
        net = pool.submit(pretrain, regressor(), path).result()
    assert_same_weights(net, pretrain(regressor()))


def test_watching_for_signals_keeps_an_event_loops_wakeup_descriptor():
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    reader.settimeout(30)
    threads, interrupts = threading.active_count(), Interrupts(lambda: None)
    with reader, writer:
        previous = signal.set_wakeup_fd(writer.fileno())
        interrupts.hold()
        signal.raise_signal(signal.SIGTERM)
        interrupts.release()
        assert signal.set_wakeup_fd(previous) == writer.fileno()
        assert reader.recv(8) == bytes([signal.SIGTERM])
    assert threading.active_count() == threads


def exit_code(process):
    process.join(60)
    process.kill()
    return process.exitcode


def terminated(path):
    net = regressor()
    pretrain(net, path, x=signalling(X, net, signal.SIGTERM))


def test_sigterm_saves_and_then_ends_the_process(processes, path):
    process = processes.Process(target=terminated, args=(path,))
    process.start()
    assert exit_code(process) == -signal.SIGTERM
    assert len(layerwise.load(path).history) == 3
    assert_same_weights(pretrain(regressor(), path), pretrain(regressor()))


def killed_while_saving(path):
    calls, sync = itertools.count(), os.fsync
    os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == 2 else sync(file)
    pretrain(regressor(), path)


def test_a_kill_during_a_save_leaves_the_previous_file_and_the_next_run_clears_up(processes, path):
    process = processes.Process(target=killed_while_saving, args=(path,))
    process.start()
    assert exit_code(process) == -signal.SIGKILL
    assert len(list(path.parent.glob(".*.partial"))) == 1
    assert len(layerwise.load(path).history) == 2
    pretrain(regressor(), path)
    assert os.listdir(path.parent) == [path.name]


def test_a_loaders_dying_workers_cannot_break_the_save(path):
    """A DataLoader's SIGCHLD handler raises, and SIGTERM to a process group ends its workers."""

    def worker_died(*signalled):
        raise RuntimeError("a worker was killed")

    def schedule(updates):
        if updates == 2:
            signal.raise_signal(signal.SIGCHLD)
            signal.raise_signal(signal.SIGINT)
        return 1.0

    regressor().plan()  # Compiles the kernels now, as the compiler's exit also sends SIGCHLD.
    previous = signal.signal(signal.SIGCHLD, worker_died)
    try:
        with pytest.raises(RuntimeError, match="a worker was killed"):
            regressor().finetune(regression(), schedule=schedule, save_progress=path)
    finally:
        assert signal.signal(signal.SIGCHLD, previous) is worker_died
    assert layerwise.load(path).find("out", "w").get_value().any()


def signalled(path, number, where):
    net = regressor()
    if where == "update":
        pretrain(net, path, x=signalling(X, net, number))
    elif where == "callback":
        pretrain(net, path, callback=lambda row: row["stage"] == 2 and signal.raise_signal(number))
    else:  # Two runs are paused, and both must be saved.
        files = path, path.with_name("other.pkl")
        runs = [regressor().itertrain((X, Y), epochs=9, save_progress=file) for file in files]
        for epoch, _ in enumerate(zip(*runs, strict=True), start=1):
            if epoch == 3:
                signal.raise_signal(number)


@pytest.mark.parametrize("where", ["update", "callback", "loop body"])
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGUSR1"])
def test_a_signal_without_a_handler_saves_and_ends_the_process(name, where, processes, path):
    process = processes.Process(target=signalled, args=(path, getattr(signal, name), where))
    process.start()
    assert exit_code(process) == -getattr(signal, name)
    epochs = [len(layerwise.load(file).history) for file in path.parent.iterdir()]
    assert epochs == ([3, 3] if where == "loop body" else [3])


def terminated_on_a_full_disk(path, where):
    sys.stderr = path.with_name("said").open("w")

    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def terminate(*given):
        os.fsync = no_space
        signal.raise_signal(signal.SIGTERM)
        return 1

    regressor().finetune((X, Y), epochs=2, save_progress=path, **{where: terminate})


@pytest.mark.parametrize("where", ["schedule", "callback"])
def test_a_save_that_fails_on_sigterm_says_so(where, processes, path):
    process = processes.Process(target=terminated_on_a_full_disk, args=(path, where))
    process.start()
    assert exit_code(process) == -signal.SIGTERM
    assert f"cannot write {path}: the disk is full" in path.with_name("said").read_text()


def test_a_handler_that_python_does_not_know_of_is_left_alone(path):
    with path.with_name("stacks").open("w") as stacks:
        faulthandler.register(signal.SIGUSR1, stacks)
        try:
            pretrain(regressor(), path, callback=lambda row: signal.raise_signal(signal.SIGUSR1))
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert "most recent call first" in path.with_name("stacks").read_text()


def test_the_callers_handlers_come_back_wherever_an_exception_lands(path, monkeypatch):
    """A handler of the caller's, such as that of a timeout, may raise after any step."""
    before, set_handler, left = list(map(signal.getsignal, range(1, 32))), signal.signal, [0]

    def setting(number, handler):
        set_handler(number, handler)
        left[0] -= 1
        if not left[0]:
            raise TimeoutError

    monkeypatch.setattr(signal, "signal", setting)
    for step in itertools.count(1):
        left[0] = step
        with contextlib.suppress(TimeoutError):
            regressor([6, 3]).train((X, Y), epochs=1, save_progress=path.with_name(f"{step}.pkl"))
        assert list(map(signal.getsignal, range(1, 32))) == before
        if left[0] > 0:
            break
