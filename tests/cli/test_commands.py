import errno
import sys
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest
from torch import nn

import layerwise
from layerwise.cli import arguments, arrays, main, options
from layerwise.inference.predictor import Predictor
from layerwise.options.groups import OPTIONS
from layerwise.training.stage import StageTrainer

from ..helpers import assert_same_weights, classification, ignore_advice, regression

pytestmark = ignore_advice

X, Y = regression()
LABELS = classification()[1]
OLD = Path(__file__).parents[1] / "fixtures/theanets/pickles/0.7.3-py2-regressor.pkl"
TRAIN = "train --x d.h5:x --y d.h5:y --layers 6,9:tanh,3 --device cpu --output net.pkl"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with h5py.File("d.h5", "w") as file:
        file["x"], file["y"], file["deep/labels"] = X, Y, LABELS
        file["alias"], file["empty"] = h5py.SoftLink("/x"), h5py.Empty("f")
    np.savez("d.npz", x=X, kinds=np.array(["cat", "dög", "eel"])[LABELS])
    np.save("x.npy", X)
    layerwise.Regressor([6, 3]).save("plain.pkl")
    return tmp_path


@pytest.fixture
def run(capsys):
    def checked(line, *more, status=0):
        assert main([*line.split(), *more]) == status
        out, err = capsys.readouterr()
        assert err.count("\n") == bool(status), err
        return err if status else out

    return checked


def test_train_and_predict_equal_the_library_and_are_quiet_when_piped(run):
    flags = (
        "--epochs 2 --learning-rate 1e-2 --no-shuffle --keep-best false --algo adam --betas 0.8,0.9"
    )
    assert not run(f"{TRAIN} {flags} --standardize --valid 0.2 --memory-budget 1GiB --seed 4")
    net = layerwise.Regressor([6, (9, "tanh"), 3], rng=4, standardize=True, device="cpu")
    net.finetune(
        (X, Y),
        0.2,
        "adam",
        epochs=2,
        learning_rate=1e-2,
        shuffle=False,
        keep_best=False,
        betas=(0.8, 0.9),
    )
    assert_same_weights(layerwise.load("net.pkl"), net)
    for output in "y.npy", "d.h5:new/y", "d.npz:y", "d.h5:new/y", "d.npz:y":
        assert not run(f"predict net.pkl --x d.h5:x --device cpu --output {output}")
    with h5py.File("d.h5") as file, np.load("d.npz") as archive:
        for found in np.load("y.npy"), file["new/y"], archive["y"]:
            np.testing.assert_array_equal(found, net.predict(X))
        assert (set(file), archive.files) == (
            {"x", "y", "deep", "new", "alias", "empty"},
            ["x", "kinds", "y"],
        )


def test_the_targets_decide_the_kind(run):
    shared = "--epochs 1 --learning-rate 0.01 --output net.pkl"
    for data, kind in {
        "--layers 6,4,tied": "Autoencoder",
        "--layers 6,4,3 --y d.h5:/deep/labels": "Classifier",
        "--layers 6,4,1 --y d.h5:deep/labels": "Regressor",
        "--layers 6,4,3 --y d.npz:kinds": "Classifier",
    }.items():
        run(f"train --x x.npy {data} {shared}")
        assert run("info net.pkl").startswith(kind)
    assert "Classes: cat, dög, eel" in run("info net.pkl")
    run("predict net.pkl --x d.npz:x --output y.h5:kinds")
    run("predict net.pkl --x d.npz:x --output odds.npy --proba")
    with h5py.File("y.h5") as file:
        assert list(file["kinds"].asstr()) == list(
            np.array(["cat", "dög", "eel"])[np.load("odds.npy").argmax(1)]
        )


def test_a_stopped_run_is_described_and_resumes(run, monkeypatch):
    line, record = (
        f"{TRAIN} --layers 6,9,8,3 --algo layerwise --epochs 2",
        StageTrainer._record_epoch,
    )
    run(line, "--output", "unbroken.pkl")

    def stop(self):
        if len(self.job.model.history) == 3:
            raise KeyboardInterrupt
        record(self)

    with monkeypatch.context() as patch:
        patch.setattr(StageTrainer, "_record_epoch", stop)
        assert "interrupted" in run(f"{line} --resume --save-every 1", status=130)
    assert "unfinished run of layerwise, in stage 2 of 2, after 1 epoch" in run(
        "info net-progress.pkl"
    )
    run(f"{line} --resume")
    assert_same_weights(layerwise.load("net.pkl"), layerwise.load("unbroken.pkl"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* moved to net-earlier-1.pkl")
        run("train --from net.pkl --x x.npy --y d.h5:y --epochs 1 --output net.pkl")
    assert_same_weights(layerwise.load("net-earlier-1.pkl"), layerwise.load("unbroken.pkl"))
    assert "History: 5 epoch(s)" in run("info net.pkl")


def test_plan_prints_the_librarys_table(run):
    printed = run(
        "plan --layers 8192,8192,4096,1025 --momentum 0.9 --memory-budget 1GiB --device cpu"
    )
    net = layerwise.Regressor([8192, 8192, 4096, 1025], device="cpu")
    assert printed == f"{net.plan(momentum=0.9, memory_budget='1GiB')}\n"


def test_info_needs_no_modules_and_escapes_names(run):
    layerwise.Regressor([6, nn.Linear(6, 4), {"size": 3, "name": "\x1b[2Jout"}]).save("net.pkl")
    printed = run("info net.pkl")
    assert "Linear" in printed
    assert "\\x1b[2Jout" in printed


def test_convert(run):
    run("convert", str(OLD), "new.pkl.gz")
    assert_same_weights(layerwise.load("new.pkl.gz"), layerwise.load(OLD))
    assert run("info", str(OLD)) == run("info new.pkl.gz")
    run("convert new.pkl.gz --output new.safetensors")
    assert b"hid1.weight" in Path("new.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "required: COMMAND"),
        ("trian", "invalid choice"),
        (f"{TRAIN} --x d.h5:z", "no dataset 'z'; it has deep/labels, empty, x, y."),
        (f"{TRAIN} --x d.h5:deep", "no dataset 'deep'"),
        (f"{TRAIN} --x d.npz", "it has x, kinds."),
        (f"{TRAIN} --x x.npy:x", "without a name"),
        (f"{TRAIN} --x gone.h5:x", "there is no file gone.h5."),
        (f"{TRAIN} --x plain.pkl", "cannot read plain.pkl"),
        (f"{TRAIN} --epoch 3", "did you mean '--epochs'"),
        (f"{TRAIN} --epochs 0 --momentum high", "epochs must be .* momentum must be"),
        (f"{TRAIN} --layers 5,3", "needs \\(rows, 5\\)"),
        (f"{TRAIN} --layers 6,,3", "layer 1"),
        (f"{TRAIN} --memory-budget 1kB", "needs at least"),
        (f"{TRAIN} --output gone/net.pkl", "folder does not exist"),
        (f"{TRAIN} --output d.h5", "would overwrite an input"),
        (f"{TRAIN} --valid-x x.npy", "--valid-x and --valid-y"),
        (f"{TRAIN} --from plain.pkl", "either --layers"),
        ("predict plain.pkl --x d.h5:x --output d.h5:/x", "would overwrite an input"),
        ("predict plain.pkl --x d.h5:alias --output d.h5:x", "would overwrite an input"),
        ("predict plain.pkl --x d.npz:x --output d.npz:x", "would overwrite an input"),
        ("predict plain.pkl --x d.h5:empty --output y.npy", "no array of rows"),
        ("train --x x.npy --from plain.pkl --save-progress plain.pkl --output a.pkl", "overwrite"),
        (f"{TRAIN} --output d.npz", "would be a model file"),
        (f"{TRAIN} --layers [6,", "invalid layers"),
        ("predict plain.pkl --x d.h5:x --output d.h5:deep", "cannot make the dataset"),
        ("predict plain.pkl --x d.h5:x --output y.txt", "must be FILE.npy"),
        (
            "predict plain.pkl --x d.h5:y --output y.npy",
            "shape \\(103, 3\\), .* needs \\(rows, 6\\)",
        ),
        ("predict x.npy --x x.npy --output y.npy", "not a layerwise file"),
        ("info gone.pkl", "No such file"),
        ("convert plain.pkl plain.txt", "end the name"),
    ],
)
def test_bad_input_is_one_line_and_changes_no_file(line, words, capsys, folder):
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert main(line.split()) in (1, 2)
    (message,) = capsys.readouterr().err.splitlines()
    with pytest.raises(ValueError, match=f"^layerwise: error: .*{words}"):
        raise ValueError(message)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


@pytest.mark.parametrize("output", ["x2.npy", "d.h5:y", "d.npz:kinds"])
def test_an_output_is_never_left_half_written(run, monkeypatch, folder, output):
    np.save("x2.npy", X)
    np.save("long.npy", np.ones((600, 6)))
    before, values = {file: file.read_bytes() for file in folder.iterdir()}, Predictor._values

    def filling_the_disk(self, name):
        for rows, found in values(self, name):
            if rows.start:
                raise OSError(errno.ENOSPC, "No space left on device")
            yield rows, found

    monkeypatch.setattr(Predictor, "_values", filling_the_disk)
    assert "disk is full" in run(f"predict plain.pkl --x long.npy --output {output}", status=1)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_room_for_an_hdf5_output_is_tried_before_hdf5_writes(run):
    resource = pytest.importorskip("resource")
    np.save("long.npy", np.ones((30_000, 6)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        message = run("predict plain.pkl --x long.npy --output y.h5:y", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in message


def test_paths_with_spaces_accents_and_a_drive_letter(run):
    Path("C:").mkdir(exist_ok=True)
    data = Path("d.h5").rename("C:/mes données.h5")
    run(
        f"{TRAIN} --epochs 1", "--x", f"{data}:x", "--y", f"{data}:y", "--output", "C:/réseau 1.pkl"
    )
    run("predict", "C:/réseau 1.pkl", "--x", f"{data}:x", "--output", "C:/été 1.h5:a b")
    with h5py.File("C:/été 1.h5") as file:
        assert file["a b"].shape == Y.shape
    assert arrays.Address.parse(r"D:\a b\d.H5:g/x") == arrays.Address(Path(r"D:\a b\d.H5"), "g/x")
    assert arrays.Address.parse(r"D:\y.npy") == arrays.Address(Path(r"D:\y.npy"), None)


def test_a_missing_extra_names_its_command(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert 'pip install "layerwise[onnx]"' in run("convert plain.pkl net.onnx", status=1)


def test_a_terminal_gets_bars_and_a_last_line(capsys, monkeypatch):
    for stream in sys.stdout, sys.stderr:
        monkeypatch.setattr(stream, "isatty", lambda: True)
    assert main([*TRAIN.split(), "--epochs", "1", "--valid", "0.2"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("Saved net.pkl. Validation after epoch 1: loss")
    assert "epoch 1/1" in err


def test_layers_as_text():
    parsed = arguments.layers("28x28x1, flat,64:norm:z,8:maxout:2,anyx3:relu+norm:std")
    assert parsed == [
        (28, 28, 1),
        "flat",
        (64, "norm:z"),
        (8, "maxout:2"),
        ((None, 3), "relu+norm:std"),
    ]
    assert arguments.layers('[[null, 4], {"size": 2}]') == [[None, 4], {"size": 2}]


def test_every_option_but_the_callables_has_a_flag_and_help(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help"])
    shown, names = capsys.readouterr().out, OPTIONS
    assert {name for name in names if f"{options._flag(name)} " not in shown} == {
        "callback",
        "metrics",
    }
