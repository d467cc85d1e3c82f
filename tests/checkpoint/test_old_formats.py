"""Files that releases wrote must open, whole, for ever."""

import contextlib
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import layerwise
from layerwise.checkpoint import container
from layerwise.checkpoint.opening import open_saved
from layerwise.cli import main
from layerwise.planning import policy

from ..helpers import ignore_advice, needs_compiler

FORMATS = Path(__file__).parents[1] / "fixtures/formats"
VERSIONS = range(1, container.VERSION + 1)

# Arithmetic, not a generator, whose stream may change between NumPy's versions.
X = (np.arange(40 * 4).reshape(40, 4) * 37 % 23 - 11) / 8
Y = X[:, :2] * X[:, 2:]


def new_regressor():
    return layerwise.Regressor(
        [4, 6, (5, "tanh"), 2], dtype="float64", standardize=True, device="cpu"
    )


def pretraining(net, path):
    """Its first stage gets worse in epoch 3, so the file also holds best weights."""
    options = {"epochs": 4, "validate_every": 1, "learning_rate": 0.3, "momentum": 0.5}
    options |= {"batch_size": 16, "shuffle": False, "stage_options": [{}, {"learning_rate": 0.01}]}
    return net.itertrain((X, Y), algo="layerwise", save_progress=path, resume=True, **options)


def every_form():
    """Between them, its layers and losses use every field that a file can give them."""
    layers = [
        4,
        {"form": "embedding", "size": 3, "vocabulary": 23, "std": 0.5, "mean": 0.1},
        {"form": "conv1", "size": 4, "filter_size": 2, "stride": 2, "border_mode": "full"},
        {"form": "bidirectional", "size": 4, "worker": "lstm", "sparsity": 0.2},
        {"form": "rnn", "size": 2, "direction": "backward", "activation": "prelu"},
        {"form": "reshape", "shape": (6,)},
        (5, "maxout:2"),
        {"form": "tied", "partner": "hid6"},
        {"name": "covar", "size": 2, "activation": "softplus", "inputs": ("hid5", "hid7:pre")},
        {"size": 2, "inputs": "hid7"},
    ]
    net = layerwise.Regressor(layers, "gll", covar_eps=0.5, dtype="float64", device="cpu")
    net.add_loss("mae", weight=0.25)
    return net.finetune((X * 8 + 11, Y), epochs=2, learning_rate=0.01, monitors={"hid1": 0})


def block():
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh())


def with_a_module(path, epochs):
    net = layerwise.Regressor([4, block(), 5, 2], dtype="float64", device="cpu")
    options = {"batch_size": 16, "shuffle": False, "learning_rate": 0.01, "similarity": 0.5}
    return net.pretrain(
        (X, Y), algo="local", epochs=epochs, save_progress=path, resume=True, **options
    )


def weighted(path, epochs):
    """Version 4 changed what such weights mean, and what such a loss is given."""
    loss, weights = nn.CrossEntropyLoss(reduction="none"), np.arange(40) % 7 // 2 * 3.0
    net = layerwise.Classifier([4, 6, 3], loss, weighted=True, dtype="float64", device="cpu")
    options = {"batch_size": 6, "learning_rate": 0.5, "save_progress": path, "resume": bool(path)}
    return net.finetune((X, X[:, :3].argmax(axis=1), weights), algo="sgd", epochs=epochs, **options)


def write_weighted(folder):
    weighted(folder / "weighted.pkl", epochs=2)
    (folder / "weighted.json").write_text(
        json.dumps(weighted(None, 4).predict_proba(X[:5]).tolist())
    )


TABLE = {
    "size": [1.5, None, 3, 4] * 5,
    "kind": ["a", "b"] * 10,
    "day": ["13/01/2020", "02/03/2021"] * 10,
}


def write_prepared(folder):
    net = layerwise.Classifier(["auto", 4, "auto"], prepare=True, dtype="float64", device="cpu")
    net.finetune((TABLE, [-1, 1, 1, 7] * 5), epochs=2, learning_rate=0.05).save(
        folder / "prepared.pkl"
    )
    (folder / "prepared.json").write_text(json.dumps(net.predict_proba(TABLE)[:4].tolist()))


def with_codes(path, epochs):
    """Format 4's release took whole numbers as text for categories, and "NA" for one too."""
    table = {"code": ["5", "6", "7", "6"] * 5, "kind": ["NA", "b"] * 10}
    net = layerwise.Classifier(["auto", 4, "auto"], prepare=True, dtype="float64", device="cpu")
    options = {"learning_rate": 0.05, "shuffle": False, "save_progress": path, "resume": True}
    return net.finetune((table, list("xyzy") * 5), epochs=epochs, **options).prepared(table)


def with_conv1d(path, epochs):
    """Format 4's release did not whiten such a layer."""
    from transformers.pytorch_utils import Conv1D

    net = layerwise.Regressor([4, nn.Sequential(Conv1D(8, 4), nn.Tanh()), 2], device="cpu")
    options = {"learning_rate": 0.02, "save_progress": path, "resume": True}
    return net.finetune((X, Y), algo="whitened", epochs=epochs, **options)


def with_no_options(path, **options):
    """It has a column with an outlier, a constant one, and rows to hold out."""
    x = np.column_stack([np.tile(X, (2, 1))[:, :3] ** 5, np.full(80, 7)])
    x[3, 0] = 1e9
    net = layerwise.Regressor([4, 6, 2], dtype="float64", device="cpu")
    options |= {"shuffle": False, "save_progress": path, "resume": bool(path)}
    return net.finetune((x, np.tile(Y, (2, 1))), **options).predict(x[:5] + 1)


def write_chosen(folder):
    def interrupt(row):
        if row["epoch"] == 3:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        with_no_options(folder / "chosen.pkl", callback=interrupt)
    (folder / "chosen.json").write_text(json.dumps(with_no_options(None).tolist()))


def write_files(folder):
    """Run once for each new format version."""
    folder.mkdir()
    stopped, finished = new_regressor(), new_regressor()
    with contextlib.closing(pretraining(stopped, folder / "progress.pkl")) as epochs:
        for _ in range(3):
            next(epochs)
    with open_saved(folder / "progress.pkl") as saved:
        assert not saved.run.progress.current.is_at_best
    list(pretraining(finished, folder / "finished.pkl"))
    classifier = layerwise.Classifier([4, 6, 3], device="cpu")
    classifier.finetune((X, X[:, :3].argmax(axis=1)), epochs=3, learning_rate=0.05)
    classifier.save(folder / "classifier.pkl.gz")
    (folder / "dumped.pkl").write_bytes(pickle.dumps(finished))
    (forms := every_form()).save(folder / "forms.pkl")
    with_a_module(folder / "module.pkl", epochs=2)
    extended = shutil.copy(folder / "module.pkl", folder / "extended.pkl")
    expected = {
        "module": layerwise.load(extended, modules={"hid1": block()}).predict(X[:5]).tolist(),
        "extended": with_a_module(extended, epochs=4).predict(X[:5]).tolist(),
        "forms": forms.evaluate((X * 8 + 11, Y))["loss"],
        "hid1.w": stopped.find("hid1", "w").get_value().tolist(),
        "finished": finished.predict(X[:5]).tolist(),
        "classifier": classifier.predict_proba(X[:5]).tolist(),
    }
    extended.unlink()
    write_weighted(folder)
    write_prepared(folder)
    write_chosen(folder)
    (folder / "expected.json").write_text(json.dumps(expected))


@pytest.fixture(params=VERSIONS)
def folder(request):
    return FORMATS / str(request.param)


@pytest.fixture
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("version", [version for version in VERSIONS if int(version) >= 4])
def test_a_saved_preparation_reads_raw_rows(version):
    net = layerwise.load(FORMATS / f"{version}/prepared.pkl")
    wanted = json.loads((FORMATS / f"{version}/prepared.json").read_text())
    row = {name: values[1:2] for name, values in TABLE.items()}  # Its date alone is ambiguous.
    np.testing.assert_allclose(net.predict_proba(row), wanted[1:2], atol=1e-12)
    assert net.classes.tolist() == [-1, 1, 7]


@pytest.mark.parametrize("version", [version for version in VERSIONS if version >= 5])
def test_a_run_goes_on_with_the_options_that_were_chosen_for_it(version, path, monkeypatch):
    monkeypatch.setattr(policy, "choose", None)  # Whatever would be chosen today plays no part.
    monkeypatch.setattr(policy, "held_out_share", None)
    folder = FORMATS / str(version)
    found = with_no_options(shutil.copy(folder / "chosen.pkl", path))
    np.testing.assert_allclose(found, json.loads((folder / "chosen.json").read_text()), atol=1e-6)


def test_a_run_of_the_old_command_goes_on_with_that_commands_defaults(tmp_path, monkeypatch):
    """This line wrote the file, with ``--epochs 2``."""
    monkeypatch.chdir(shutil.copytree(FORMATS / "4", tmp_path / "4"))
    line = "train table.csv --target y --layers auto,8,auto --device cpu --no-compile"
    line += " --output net.pkl --resume --save-progress table.pkl --epochs 4"
    before = layerwise.load("table.pkl").history
    assert main(line.split()) == 0
    history = layerwise.load("net.pkl").history
    assert history[:2] == before
    assert [(row["algo"], row["learning_rate"]) for row in history[2:]] == [("adamw", 2e-3)] * 2


def test_a_resumed_run_keeps_the_types_of_its_columns(path):
    prepared = with_codes(shutil.copy(FORMATS / "4/codes.pkl", path), epochs=4)
    assert prepared[0].tolist() == [1, 0, 0, 0, 1, 0, 0]
    assert len(layerwise.load(path).history) == 4


def test_a_layer_that_is_now_whitened_goes_on_learning(path):
    history = with_conv1d(shutil.copy(FORMATS / "4/conv1d.pkl", path), epochs=6).history
    losses = [row["train"]["loss"] for row in history]
    assert len(losses) == 6 and losses[-1] < losses[1]


def test_old_files_give_their_models(folder, expected):
    finished = folder / "finished.pkl"
    pickled = [pickle.loads(file.read_bytes()) for file in (finished, folder / "dumped.pkl")]
    for net in layerwise.load(finished), *pickled:
        np.testing.assert_allclose(net.predict(X[:5]), expected["finished"], atol=1e-12)
        assert len(net.history) == 8
    classifier = layerwise.load(folder / "classifier.pkl.gz")
    np.testing.assert_allclose(classifier.predict_proba(X[:5]), expected["classifier"], atol=1e-5)
    stopped = layerwise.load(folder / "progress.pkl")
    assert stopped.find("hid1", "w").get_value().tolist() == expected["hid1.w"]


@pytest.mark.parametrize("folder", [FORMATS / str(version) for version in VERSIONS[1:]])
def test_old_files_give_every_form_of_layer_and_loss(folder, expected):
    net = layerwise.load(folder / "forms.pkl")
    assert net.evaluate((X * 8 + 11, Y))["loss"] == pytest.approx(expected["forms"], abs=1e-12)


def told_of(folder, *changes):
    """Formats 1 to 3 lack today's hashes of the data, and a run that resumes one says so."""
    stack = contextlib.ExitStack()
    for words in ("only the number of its rows", *changes) if int(folder.name) < 4 else ():
        stack.enter_context(pytest.warns(layerwise.TrainingWarning, match=words))
    return stack


@ignore_advice
def test_an_old_run_resumes_to_its_recorded_end(folder, expected, path):
    net = new_regressor()
    with told_of(folder):
        assert len(list(pretraining(net, shutil.copy(folder / "progress.pkl", path)))) == 5
    np.testing.assert_allclose(net.predict(X[:5]), expected["finished"], atol=1e-8)


@pytest.mark.parametrize("folder", [FORMATS / str(version) for version in VERSIONS[2:]])
def test_old_files_give_their_modules_and_go_on(folder, expected, path):
    net = layerwise.load(folder / "module.pkl", modules={"hid1": block()})
    np.testing.assert_allclose(net.predict(X[:5]), expected["module"], atol=1e-12)
    with told_of(folder):
        net = with_a_module(shutil.copy(folder / "module.pkl", path), epochs=4)
    np.testing.assert_allclose(net.predict(X[:5]), expected["extended"], atol=1e-6)


@ignore_advice
@pytest.mark.parametrize("folder", [FORMATS / str(version) for version in VERSIONS[2:]])
def test_an_old_run_with_weights_and_a_torch_loss_goes_on(folder, path):
    """Format 3 computed both differently, so its run cannot reach the recorded end."""
    expected = json.loads((folder / "weighted.json").read_text())
    if folder.name == "3":
        net = layerwise.load(folder / "weighted.pkl")
        net.set_loss(nn.CrossEntropyLoss(reduction="none"))
        data = X, X[:, :3].argmax(axis=1), np.arange(40) % 7 // 2 * 3.0
        before = net.evaluate(data)["loss"]
    with told_of(folder, "mean weight", "logits"):
        weighted(shutil.copy(folder / "weighted.pkl", path), epochs=3)
    net = weighted(path, epochs=4)  # From today's format, and with no more to say.
    if folder.name == "3":
        assert len(net.history) == 4 and net.evaluate(data)["loss"] < 0.9 * before
    else:
        np.testing.assert_allclose(net.predict_proba(X[:5]), expected, atol=1e-10)


@needs_compiler
@pytest.mark.parametrize("compile", [True, None])
def test_a_run_whose_rule_torch_had_compiled_goes_on(path, compile):
    net, folder = new_regressor(), FORMATS / "3"
    options = {"epochs": 4, "batch_size": 16, "shuffle": False, "validate_every": 1}
    options |= {"learning_rate": 0.01, "momentum": 0.5, "compile": compile, "resume": True}
    saved = shutil.copy(folder / "compiled.pkl", path)
    with told_of(folder):
        assert len(list(net.itertrain((X, Y), save_progress=saved, **options))) == 2
    expected = json.loads((folder / "compiled.json").read_text())
    np.testing.assert_allclose(net.predict(X[:5]), expected, atol=1e-10)
