"""``keep_stages`` leaves a model for each depth."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import layerwise
from layerwise import ConfigurationError, TrainingWarning

from ..helpers import assert_same_weights, ignore_advice, regression, regressor, weights

pytestmark = ignore_advice
CONV = {"form": "conv1", "size": 3, "filter_size": 4}
TRAIN, VALID = regression(64), regression(seed=1)
# The layers, the shape of a row, and more arguments for the model and for the call.
CASES = {
    "dense": ([6, 9, 8, 7, 3], (6,), {}, {}),
    "averaged": ([6, 9, 8, 3], (6,), {}, {"average": 0.9}),
    "frozen": ([6, 9, 8, 7, 3], (6,), {}, {"freeze": True}),
    "own output": ([6, 8, 8, 3], (6,), {}, {"head": "output"}),
    "own head": ([6, 9, 8, 3], (6,), {}, {"head": lambda shape, size: nn.Linear(shape[0], size)}),
    "variance": ([6, 9, 8, 3], (6,), {"loss": "gll", "standardize": True}, {}),
    "tied": ([6, 5, 4, "tied", "tied"], (6,), {}, {}),
    "recurrent": ([2, (4, "gru"), (4, "lstm"), 1], (5, 2), {}, {}),
    "unpadded": (
        [2, CONV, CONV | {"stride": 2}, CONV | {"border_mode": "full"}, 1],
        (20, 2),
        {},
        {},
    ),
    "flattened": ([(9, 2), CONV, CONV, "flat", 2], (9, 2), {}, {}),
    "pooled": ([2, CONV, "pool", 5, 2], (9, 2), {}, {}),
    "reshaped": ([6, 8, {"form": "reshape", "shape": (4, 2)}, 3, 2], (6,), {}, {}),
    "stretched": ([(3, 2), 4, "flat", 8, {"form": "reshape", "shape": (4, 2)}, 2], (3, 2), {}, {}),
    "module between": ([(None, 2), 4, nn.Linear(4, 4), 3, 1], (5, 2), {}, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_kept_stage_scores_what_it_validated_and_trains_and_exports(name, tmp_path):
    (layers, shape, arguments, options), random = CASES[name], np.random.default_rng(0)
    net, x = regressor(layers, **arguments), random.normal(size=(80, *shape))
    y = random.normal(size=net.predict(x).shape) + x.reshape(80, -1)[:, 0].reshape(
        -1, *[1] * (net.predict(x).ndim - 1)
    )
    train, valid = (x[:50], y[:50]), (x[50:], y[50:])
    net.pretrain(train, valid, keep_stages=tmp_path, epochs=6, lr=0.03, **options)
    stages = range(1, net.history[-1]["stage"] + 1)
    assert sorted(x.name for x in tmp_path.iterdir()) == [f"stage-{n}.pkl" for n in stages]
    for stage in stages:
        modules = {"hid2": nn.Linear(4, 4)} if name == "module between" and stage > 1 else {}
        modules = {"out": nn.Linear(9, 3)} if name == "own head" and stage == 1 else modules
        kept = layerwise.load(tmp_path / f"stage-{stage}.pkl", "cpu", modules=modules)
        rows = [row for row in net.history if row["stage"] == stage]
        best = min([rows[0]["before"], *(row["valid"] for row in rows)], key=lambda x: x["loss"])
        assert kept.evaluate(valid) == pytest.approx(best, rel=1e-9)
        assert kept.history[-1] == rows[-1]
        exported = kept.to_torch()(torch.tensor(x)).detach()
        np.testing.assert_allclose(exported, kept.predict(x), atol=1e-9)
        lower, upper = kept.predict_interval(valid[0], 0.8)
        assert np.mean((lower <= valid[1]) & (valid[1] <= upper)) == pytest.approx(0.82, abs=0.04)
        kept.finetune(train, epochs=1)


def test_another_process_gets_the_same_scores(tmp_path):
    net = regressor().pretrain(TRAIN, VALID, keep_stages=tmp_path, epochs=3, lr=0.03)
    np.savez(tmp_path / "valid.npz", *VALID)
    script = """
import glob, layerwise, numpy
for name in sorted(glob.glob("stage-*.pkl")):
    print(layerwise.load(name).evaluate(tuple(numpy.load("valid.npz").values()))["loss"])
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    best = {row["stage"]: row["valid"]["loss"] for row in net.history if row["best"]}
    assert [float(line) for line in printed.split()] == pytest.approx(list(best.values()))


def test_a_resumed_run_leaves_the_same_files(tmp_path, path, snapshots):
    options = {"epochs": 4, "lr": 0.1, "save_progress": path, "save_every": 1, "resume": True}
    net = regressor().pretrain(TRAIN, VALID, keep_stages=tmp_path / "a", **options)
    assert not all(row["best"] for row in net.history if row["stage"] == 1)
    wanted = [weights(layerwise.load(x)) for x in sorted(tmp_path.glob("a/*"))]
    for snapshot in list(snapshots):
        path.write_bytes(snapshot.read_bytes())
        regressor().pretrain(TRAIN, VALID, keep_stages=tmp_path / "a", **options)
        for file, own in zip(sorted(tmp_path.glob("a/*")), wanted, strict=True):
            assert_same_weights(layerwise.load(file), own)
    with pytest.warns(TrainingWarning, match="stage-1.pkl cannot be written"):
        regressor().pretrain(TRAIN, VALID, keep_stages=tmp_path / "b", **options)


def test_another_runs_stage_is_moved_aside_and_other_algorithms_are_refused(tmp_path):
    first = regressor([6, 4, 3]).pretrain(TRAIN, keep_stages=tmp_path, epochs=1)
    with pytest.warns(TrainingWarning, match="moved to stage-1-earlier-1.pkl"):
        regressor([6, 5, 3]).pretrain(TRAIN, keep_stages=tmp_path, epochs=1)
    assert_same_weights(layerwise.load(tmp_path / "stage-1-earlier-1.pkl"), first)
    with pytest.raises(ConfigurationError, match="keep_stages is for algo='layerwise'"):
        regressor().finetune(TRAIN, keep_stages=tmp_path)
    with pytest.raises(ConfigurationError, match="cannot make the folder"):
        regressor().pretrain(TRAIN, keep_stages=tmp_path / "stage-1.pkl")


def peaks(card, folder):
    net = layerwise.Regressor([6, 400, 300, 200, 3], device="card")
    net.pretrain(TRAIN, VALID, epochs=2, keep_stages=folder)
    return (
        [row["peak_bytes"] for row in net.history],
        card.max_memory_allocated(),
        card.memory_allocated(),
    )


def test_keeping_stages_takes_nothing_of_the_card(on_card, tmp_path):
    assert on_card(peaks, tmp_path) == on_card(peaks, None)


@pytest.mark.parametrize(
    ("more", "steps"),
    [
        ({}, slice(3, -3)),
        ({"stride": 2, "filter_size": 1}, slice(None, None, 4)),
        ({"border_mode": "causal"}, slice(None)),
    ],
)
def test_a_head_reads_the_steps_that_line_up_with_the_targets(more, steps):
    conv, x = (
        CONV | {"filter_size": 3, "activation": "linear"} | more,
        np.random.default_rng(0).normal(size=(64, 41, 1)),
    )
    net = regressor([1, conv, conv, *[conv] * (not more), 1])
    net.pretrain((x, x[:, steps]), 0.2, subalgo="adam", lr=0.03, epochs=12, batch_size=8)
    assert max(row["valid"]["loss"] for row in net.history if row["epoch"] == 12) < 0.02
