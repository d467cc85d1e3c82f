import copy
import errno
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

import layerwise
from layerwise import CheckpointError, TrainingWarning
from layerwise.checkpoint import container
from layerwise.optim.rules import RULES

from ..helpers import (
    Watched,
    assert_same_weights,
    ignore_advice,
    learned,
    randomized,
    regression,
    regressor,
    same_options_for_all_rules,
    weights,
)

pytestmark = ignore_advice

DATA, VALID = regression(), regression(37, seed=3)
OPTIONS = {"epochs": 2, "learning_rate": 0.01, "momentum": 0.5, "hidden_dropout": 0.2}
EVERY_BATCH = 1e-9
SPIKED = np.where(np.arange(103)[:, None] == 50, 30_000, DATA[1])


def stopped_early(path, epochs=1, net=None, **options):
    net = net or regressor()
    run = net.itertrain(
        DATA,
        VALID,
        validate_every=1,
        patience=10,
        min_improvement=1e-3,
        save_progress=path,
        **OPTIONS | options,
    )
    for _ in range(epochs):
        next(run)
    run.close()
    return net


def resumed(path, net=None, data=DATA, valid=VALID, **options):
    return (net or regressor()).finetune(
        data, valid, save_progress=path, resume=True, **OPTIONS | options
    )


@pytest.mark.parametrize(
    "options",
    [
        *({"algo": rule} for rule in RULES),
        {"algo": "layerwise", "schedule": "cosine", "micro_batch": 20},
        {"algo": "rmsprop", "epochs": None, "patience": 2, "learning_rate": 0.1, "batch_size": 52},
        {
            "algo": "layerwise",
            "validate_every": 5,
            "epochs": 9,
            "callback": lambda row: row["epoch"] == 1,
        },
        {"algo": "layerwise", "freeze": True, "offload": "disk", "offload_weights": "disk"},
        {"algo": "sgd", "precision": "fp16", "data": (DATA[0], SPIKED)},
        {"algo": "adam", "keep_best": False, "train_batches": 3, "warmup_steps": 5},
    ],
    ids=lambda options: "-".join([options["algo"], *list(options)[1:]]),
)
@same_options_for_all_rules
def test_resuming_from_any_save_is_bit_identical(options, path, snapshots, monkeypatch):
    def run(file, **saving):
        return resumed(
            file, regressor(dtype="float32", standardize="data" not in options), **options, **saving
        )

    unbroken = run(path, save_every=EVERY_BATCH)
    monkeypatch.undo()
    assert len(snapshots) > 10
    if "precision" in options:
        assert unbroken.history[-1]["updates"] < 8
    if "patience" in options:
        assert [row["best"] for row in unbroken.history[-3:]] == [False] * 3
    for snapshot in snapshots:
        net = run(snapshot)
        assert_same_weights(net, unbroken)
        assert learned(net) == learned(unbroken)


def test_a_file_from_stage_one_holds_the_whole_net(path):
    with pytest.warns(TrainingWarning, match="never trained"):
        net = stopped_early(path, algo="layerwise")
    assert_same_weights(layerwise.load(path), net)
    assert_same_weights(pickle.loads(path.read_bytes()), net)


def test_a_rerun_loads_finished_pretraining_and_goes_on_finetuning(tmp_path):
    def script(data, callback=None):
        net = regressor(standardize=True)
        net.pretrain(data, VALID, save_progress=tmp_path / "pre.pkl", resume=True, **OPTIONS)
        return resumed(tmp_path / "fine.pkl", net, callback=callback)

    with pytest.raises(ZeroDivisionError):
        script(DATA, callback=lambda row: 1 / 0)
    reads, rows = [], []
    net = script((Watched(DATA[0], reads.append), DATA[1]), rows.append)
    assert [len(read) for read in reads] == [8, len(DATA[0])]  # Its name and hashes alone.
    assert [row["epoch"] for row in rows] == [2]
    unbroken = (
        regressor(standardize=True)
        .pretrain(DATA, VALID, **OPTIONS)
        .finetune(DATA, VALID, **OPTIONS)
    )
    assert_same_weights(net, unbroken)
    assert learned(net) == learned(unbroken)


def test_a_finished_run_returns_its_last_losses_and_is_not_written_again(path):
    first = regressor().train(DATA, save_progress=path, **OPTIONS)
    written = path.stat().st_mtime_ns
    assert regressor().train(DATA, save_progress=path, resume=True, **OPTIONS) == first
    assert path.stat().st_mtime_ns == written


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ({"epochs": 2}, {"epochs": 5}),
        ({"epochs": None, "patience": 1}, {"epochs": None, "patience": 4}),
    ],
)
def test_raised_limits_extend_a_finished_run_exactly(short, long, path):
    first = resumed(path, learning_rate=0.1, **short)
    assert_same_weights(layerwise.load(path), first)
    extended = resumed(path, learning_rate=0.1, **long)
    unbroken = regressor().finetune(DATA, VALID, **OPTIONS | {"learning_rate": 0.1} | long)
    assert len(extended.history) > len(first.history)
    assert_same_weights(extended, unbroken)
    assert learned(extended) == learned(unbroken)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rate": 0.02}, "learning_rate was 0.01 and is now 0.02"),
        ({"weight_l2": 0.1}, "weight_l2 was the default and is now 0.1"),
        ({"batch_size": 16}, "batch_size"),
        ({"algo": "adam"}, "algo was 'rmsprop'"),
        ({"schedule": lambda n: 1}, "schedule"),
        ({"data": regression(90)}, "training data had 103 rows and now has 90"),
        ({"data": (DATA[0], -DATA[1])}, "training data holds other values"),
        ({"valid": None}, "validation data"),
        ({"net": regressor([6, 9, 3])}, "other layers"),
        ({"net": regressor(rng=1)}, "rng was 13"),
        ({"net": regressor(loss="mae")}, "loss was 'mse'"),
        ({"net": randomized(regressor())}, "weights are neither"),
    ],
)
def test_another_run_is_refused_by_name_and_nothing_is_lost(change, message, path):
    stopped_early(path)
    change = {"net": regressor()} | change
    saved, before = path.read_bytes(), weights(change["net"])
    with pytest.raises(CheckpointError, match=message):
        resumed(path, **change)
    assert path.read_bytes() == saved
    assert_same_weights(change["net"], before)


def used_once(net):
    net.predict(DATA[0])
    return net


@pytest.mark.parametrize(
    "start", [regressor, lambda: used_once(regressor()), lambda: randomized(regressor())]
)
@pytest.mark.parametrize(
    "holder", ["the same model", "a loaded one", "a new one", "a used new one"]
)
def test_the_starting_weights_and_the_files_own_may_resume(start, holder, path):
    stopped = stopped_early(path, net=start())
    holders = {"the same model": stopped, "a loaded one": layerwise.load(path, "cpu")}
    holders |= {"a new one": start(), "a used new one": used_once(start())}
    assert_same_weights(resumed(path, holders[holder]), start().finetune(DATA, VALID, **OPTIONS))


def test_the_saved_split_is_kept_unless_another_is_asked_for(path):
    unbroken = regressor().finetune(DATA, VALID, micro_batch=5, **OPTIONS)
    stopped_early(path, micro_batch=5)
    other = shutil.copy(path, path.with_name("other.pkl"))
    assert_same_weights(resumed(path, data=[part.astype(float) for part in DATA]), unbroken)
    with pytest.warns(TrainingWarning, match="planned again"):
        net = resumed(other, batch_size=4, accum_steps=8)
    assert_same_weights(net, unbroken, 1e-9)


@pytest.mark.parametrize(
    ("save_every", "saves"), [(None, 3), (0, 3), (0.0, 3), (2, 9), (np.int64(5), 6), (5.0, 3)]
)
def test_save_every_counts_epochs_or_minutes_and_braces_become_the_time(
    save_every, saves, tmp_path
):
    regressor().pretrain(
        DATA, epochs=5, save_progress=tmp_path / "at-{}.pkl", save_every=save_every
    )
    files = sorted(tmp_path.iterdir())
    assert len(files) == saves
    assert len(layerwise.load(files[-1]).history) == 15


def test_without_resume_an_unfinished_file_is_moved_aside(path):
    for number in 1, 2:
        path.unlink(missing_ok=True)
        stopped_early(path)
        unfinished = path.read_bytes()
        with pytest.warns(TrainingWarning, match="unfinished run"):
            regressor().finetune(DATA, epochs=1, save_progress=path)
        assert path.with_name(f"progress-unfinished-{number}.pkl").read_bytes() == unfinished
    assert len(os.listdir(path.parent)) == 3


def test_resume_leaves_a_damaged_file_or_a_plain_model_alone(path):
    regressor().save(path)
    for content, message in (path.read_bytes(), "no progress"), (path.read_bytes()[:-1], "cut off"):
        path.write_bytes(content)
        with pytest.raises(CheckpointError, match=message):
            resumed(path)
        assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing/p.pkl", "does not exist"), (".", "folder"), ("file/p.pkl", "directory")],
)
def test_an_unwritable_path_fails_before_the_first_epoch(name, message, tmp_path):
    (tmp_path / "file").touch()
    net = regressor().pretrain(epochs=1)
    with pytest.raises(CheckpointError, match=message):
        net.finetune(DATA, save_progress=tmp_path / name)
    assert net.history == []


def test_a_full_disk_says_so_and_the_run_resumes_from_the_previous_file(path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk(row):
        if row["epoch"] == 2:
            monkeypatch.setattr(os, "fsync", no_space)

    with pytest.raises(CheckpointError, match="disk is full"):
        resumed(path, save_every=1, callback=fill_disk)
    monkeypatch.undo()
    assert os.listdir(path.parent) == [path.name]
    assert len(layerwise.load(path).history) == 1
    assert_same_weights(resumed(path), regressor().finetune(DATA, VALID, **OPTIONS))


def test_extending_an_epoch_at_a_time_does_not_use_up_patience(path):
    options = {"learning_rate": 0, "patience": 1, "validate_every": 4}
    for epochs in range(1, 12):
        net = resumed(path, epochs=epochs, **options)
    assert len(net.history) == 8


def test_a_run_that_a_callback_ended_returns_its_final_validation_each_time(path):
    options = {"callback": lambda row: row["epoch"] == 3, "save_progress": path, "resume": True}
    net = regressor()
    assert net.train(DATA, **options) == regressor().train(DATA, **options)
    assert regressor().train(DATA, **options)[1] == pytest.approx(net.evaluate(DATA))


def test_data_that_cannot_be_read_saves_the_run(path):
    def fail(rows):
        if net.history:
            raise OSError("the share is gone")

    net = regressor()
    with pytest.raises(layerwise.DataError, match="share is gone"):
        resumed(path, net, data=(Watched(DATA[0], fail), DATA[1]))
    assert_same_weights(resumed(path, net), regressor().finetune(DATA, VALID, **OPTIONS))


def test_an_abandoned_run_does_not_save_over_a_newer_one(path):
    abandoned = regressor().itertrain(DATA, save_progress=path, **OPTIONS)
    next(abandoned)
    newer = regressor().finetune(DATA, save_progress=path, **OPTIONS)
    with pytest.warns(TrainingWarning, match="without saving"):
        abandoned.close()
    assert_same_weights(layerwise.load(path), newer)


def test_a_run_left_open_at_exit_is_saved(path):
    script = (
        "import sys, layerwise; net = layerwise.Regressor([1, 1]);"
        "epochs = net.itertrain(([1], [1]), save_progress=sys.argv[1]); next(epochs)"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
    assert len(layerwise.load(path).history) == 1


def test_after_a_divergence_the_file_gives_the_best_weights_on_request(path):
    net = regressor()
    with pytest.raises(layerwise.DivergenceError):
        resumed(
            path,
            net,
            algo="sgd",
            epochs=99,
            patience=None,
            batch_size=0,
            save_every=1,
            schedule=lambda n: 1 if n < 2 else 1e6,
        )
    assert layerwise.load(path).score(*DATA) < -1
    assert_same_weights(layerwise.load(path, best=True), net)
    assert_same_weights(regressor().load(path, best=True), net)


def test_old_rows_of_the_history_are_encoded_once_but_an_edit_is_saved(path, monkeypatch):
    net, sizes, encoded = regressor().finetune(DATA, epochs=1), [], container.encoded
    net.history[:] = [copy.deepcopy(net.history[0]) for _ in range(1000)]
    net.history[-1]["note"] = np.zeros(2)

    def edit(row):
        if row["epoch"] == 9:
            net.history[5]["train"]["loss"] = 7.0
            net.history[999]["note"] += 1

    monkeypatch.setattr(container, "encoded", lambda x: sizes.append(len(encoded(x))) or encoded(x))
    net.finetune(DATA, epochs=10, save_progress=path, save_every=1, callback=edit)
    assert sum(sizes) < 2.5 * path.stat().st_size
    net.history[999]["note"] = [1.0, 1.0]
    assert layerwise.load(path).history == net.history
