"""Two writers of one path, and file systems that refuse a call."""

import errno
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import layerwise
from layerwise import CheckpointError, TrainingWarning
from layerwise.checkpoint import atomic
from layerwise.cli import arrays
from layerwise.system import host

from ..helpers import assert_same_weights, ignore_advice, regression, regressor

pytestmark = ignore_advice
fcntl = pytest.importorskip("fcntl")


def train(path, **options):
    saving = {"save_progress": path, "save_every": 1, "resume": True} if path else {}
    return regressor().finetune(regression(), epochs=3, **saving | options)


def assert_finished(path):
    assert_same_weights(layerwise.load(path), train(None))
    assert os.listdir(path.parent) == [path.name]


def refusing(number):
    def refuse(*given, **more):
        raise OSError(number, os.strerror(number))

    return refuse


@pytest.fixture
def link(path, tmp_path_factory):
    (link := tmp_path_factory.mktemp("links") / "link.pkl").symlink_to(path)
    return link


def paused_with_a_child(path, pipe):
    def pause(row):
        if not os.fork():  # As a loader's worker, which outlives a kill of its parent.
            pipe.send("paused")
            pipe.poll(60)
            os._exit(0)
        time.sleep(60)

    train(path, callback=pause)


def test_a_second_process_is_refused_until_the_first_is_killed(processes, path, link):
    ours, theirs = processes.Pipe()
    first = processes.Process(target=paused_with_a_child, args=(path, theirs))
    first.start()
    try:
        assert ours.poll(60)
        before = os.listdir(path.parent)
        for name, resume in (path, True), (path, False), (link, True):
            with pytest.raises(CheckpointError, match=f"in another process.*{path.name}"):
                train(name, resume=resume)
        assert os.listdir(path.parent) == before != []
        first.kill()
        while first.is_alive():  # Its child keeps ``join`` waiting.
            time.sleep(0.01)
        train(path)
    finally:
        first.kill()
        ours.send("end")
    assert_finished(path)


def test_a_second_thread_is_refused_by_any_name_of_the_file(path, link):
    def start_another(row):
        with ThreadPoolExecutor(1) as pool, pytest.raises(CheckpointError, match="this process"):
            pool.submit(train, link).result()

    train(path, callback=start_another)
    assert_finished(path)


def test_runs_that_name_their_files_by_the_time_share_a_pattern(tmp_path):
    saving = {"path": tmp_path / "at-{}.pkl", "resume": False, "save_every": 0}
    train(**saving, callback=lambda row: not train(**saving))
    assert len(os.listdir(tmp_path)) == 4


def test_two_writes_at_once_leave_each_other_alone(path):
    with atomic.Destination(path).writing() as file:
        regressor().save(path)
        file.write(b"the later one")
    assert path.read_bytes() == b"the later one"
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    ("owner", "name", "number"),
    [
        (fcntl, "flock", errno.ENOLCK),
        (fcntl, "flock", errno.ENOSYS),
        (fcntl, "flock", errno.EACCES),
        (os, "chmod", errno.EPERM),
        (os, "fsync", errno.EINVAL),
        (shutil, "disk_usage", errno.ENOSYS),
    ],
)
def test_a_run_does_without_a_refused_call(owner, name, number, path, monkeypatch):
    monkeypatch.setattr(owner, name, refusing(number))
    destination = atomic.Destination(path)
    partial = destination.lock_path.with_name(f"{destination.lock_path.stem}-0.partial")
    for left_by_a_kill in destination.lock_path, partial, partial.with_suffix(".partial.lock"):
        left_by_a_kill.touch()
    train(path)
    assert_finished(path)


def test_another_users_lock_file_is_honored(path, monkeypatch):
    lock_path, open_ = atomic.Destination(path).lock_path, os.open

    def read_only(name, flags, *more, **keywords):
        is_refused = name == lock_path and flags & os.O_RDWR
        return (refusing(errno.EACCES) if is_refused else open_)(name, flags, *more, **keywords)

    with lock_path.open("w") as theirs:
        fcntl.flock(theirs, fcntl.LOCK_EX)
        monkeypatch.setattr(os, "open", read_only)
        with pytest.raises(CheckpointError, match="in another process"):
            train(path)
    train(path)
    assert_finished(path)


def block_renames(monkeypatch, path, blocked):
    replace, calls = os.replace, []

    def blocking(source, target):
        if target == path:
            calls.append(target)
        (refusing(errno.EACCES) if len(calls) in blocked else replace)(source, target)

    monkeypatch.setattr(atomic, "_RENAME_PAUSES", (0, 0))
    monkeypatch.setattr(os, "replace", blocking)


def test_a_rename_is_tried_again(path, monkeypatch):
    block_renames(monkeypatch, path, {1, 2})
    train(path)
    assert_finished(path)


def test_a_save_in_mid_run_that_stays_blocked_is_skipped(path, monkeypatch):
    block_renames(monkeypatch, path, {2, 3, 4})
    with pytest.warns(TrainingWarning, match="keeps its earlier progress"):
        train(path)
    assert_finished(path)


def test_the_last_save_is_never_skipped(path, monkeypatch):
    block_renames(monkeypatch, path, range(4, 99))
    with pytest.raises(CheckpointError, match="a rename is refused"):
        train(path)
    monkeypatch.undo()
    train(path)
    assert_finished(path)


def emulated_fallocate(descriptor, start, size):
    """As glibc's, which reads and writes at given places."""
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_APPEND | os.O_WRONLY):
        refusing(errno.EBADF)()
    os.pwrite(descriptor, b"\0", start + size - 1)


@pytest.mark.parametrize("fallocate", [emulated_fallocate, refusing(errno.EOPNOTSUPP)])
def test_room_is_reserved_without_fallocate(fallocate, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", fallocate, raising=False)
    with host.map_scratch_file(2**20 + 5, tmp_path) as memory:
        assert memory[:] == bytes(2**20 + 5)
    for name in "ab":
        with arrays.writing(arrays.Address(tmp_path / "o.h5", name), (3,), np.dtype("f")) as out:
            out[:] = ord(name)
    with h5py.File(tmp_path / "o.h5") as file:
        assert [list(file[name]) for name in "ab"] == [[97] * 3, [98] * 3]


def test_a_full_disk_is_not_taken_for_a_missing_call(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", refusing(errno.ENOSPC), raising=False)
    with pytest.raises(layerwise.ConfigurationError, match="No space"):
        host.map_scratch_file(100, tmp_path)


def test_a_run_is_saved_where_nothing_can_be_renamed(path, monkeypatch):
    replace = os.replace

    def refuse(source, target):
        if target == path:
            raise OSError(errno.ENOSYS, "Function not implemented")
        replace(source, target)

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.warns(layerwise.TrainingWarning, match="cannot rename"):
        net = regressor().finetune(regression(), epochs=2, save_progress=path, save_every=1)
    assert_same_weights(layerwise.load(path), net)
    assert list(path.parent.iterdir()) == [path]


def test_an_older_run_does_not_wake_to_overwrite_a_newer_ones_file(path):
    older = regressor(rng=1).itertrain(regression(), epochs=2, save_progress=path, save_every=0)
    next(older)
    newer = regressor().finetune(regression(), epochs=1, save_progress=path)
    with pytest.raises(layerwise.CheckpointError, match="a newer run has saved"):
        list(older)
    assert_same_weights(layerwise.load(path), newer)
