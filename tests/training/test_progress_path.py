"""A run destroys no file that it did not write, and shows none to more people than before."""

import os
import stat

import pytest

import layerwise
from layerwise import CheckpointError, TrainingWarning
from layerwise.checkpoint.atomic import Destination

from ..helpers import assert_same_weights, ignore_advice, regression, regressor

pytestmark = ignore_advice

DATA = regression()


def train(path, net=None, **options):
    return (net or regressor()).finetune(DATA, **{"epochs": 2, "save_progress": path} | options)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("kind", ["model", "finished run"])
def test_a_model_or_a_finished_run_is_moved_aside_and_its_mode_is_kept(kind, path):
    old = train(path, regressor(rng=1))
    if kind == "model":
        old.save(path)
    path.chmod(0o600)
    before = path.read_bytes()
    with pytest.warns(TrainingWarning, match=f"holds a {kind}. It was moved to progress-earlier-1"):
        train(path)
    assert path.with_name("progress-earlier-1.pkl").read_bytes() == before
    assert {mode_of(file) for file in path.parent.iterdir()} == {0o600}


def test_a_second_call_on_the_same_model_keeps_the_first_ones_file(path):
    train(path, train(path))
    assert [len(layerwise.load(x).history) for x in sorted(path.parent.iterdir())] == [2, 4]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_a_new_file_is_never_more_open_than_the_one_that_it_replaces(mode, path):
    path.touch()
    path.chmod(mode)
    with Destination(path).replacing() as partial:
        assert not mode_of(partial) & ~mode
    assert mode_of(path) == mode


@pytest.mark.parametrize("name", ["p.pkl", "p-{}.pkl"])
def test_a_run_stays_in_its_folder_when_a_link_moves(name, tmp_path):
    first, second, latest = (tmp_path / folder for folder in ("first", "second", "latest"))
    first.mkdir(), second.mkdir(), latest.symlink_to(first)
    train(latest / name, callback=lambda row: latest.unlink() or latest.symlink_to(second))
    assert [len(layerwise.load(file).history) for file in first.iterdir()] == [2]
    assert not os.listdir(second)


def test_a_file_that_appears_during_a_run_stays_and_the_run_is_saved_beside_it(path):
    other = regressor(rng=1)
    with pytest.warns(TrainingWarning, match="now saves to progress-continued-1.pkl"):
        net = train(path, save_every=1, callback=lambda row: other.save(path) and False)
    assert_same_weights(layerwise.load(path), other)
    assert_same_weights(layerwise.load(path.with_name("progress-continued-1.pkl")), net)


def test_a_file_that_was_only_touched_is_still_the_runs_own(path):
    train(path, save_every=1, callback=lambda row: path.exists() and os.utime(path, (0, 0)))
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("resume", [False, True])
def test_odd_paths_are_refused_at_once(resume, tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    for path in tmp_path / "pipe", tmp_path / ("a" * 300), "p.pkl", f"{tmp_path}/a\0b":
        with pytest.raises(CheckpointError, match="cannot write"):
            train(path, resume=resume)


def test_a_file_with_the_longest_name_can_be_moved_aside(tmp_path):
    (path := tmp_path / ("é" * 127)).write_text("notes")
    with pytest.warns(TrainingWarning, match="moved"):
        train(path)
    assert b"notes" in [file.read_bytes() for file in tmp_path.iterdir()]


def test_a_refused_call_leaves_an_unfinished_run_where_it_is(path):
    with pytest.raises(ZeroDivisionError):
        train(path, callback=lambda row: 1 / 0)
    with pytest.raises(layerwise.MemoryBudgetError):
        train(path, memory_budget=1000)
    assert os.listdir(path.parent) == [path.name]


def test_more_pretraining_is_named_as_the_reason_why_finetuning_cannot_resume(path):
    def script(epochs, file):
        saving = {"save_progress": path.with_name("pre.pkl"), "resume": True}
        return train(file, regressor().pretrain(DATA, epochs=epochs, **saving), resume=True)

    script(1, path)
    with pytest.raises(CheckpointError, match=r"before this call have changed.*another save_prog"):
        script(2, path)
    script(2, path.with_name("new.pkl"))
