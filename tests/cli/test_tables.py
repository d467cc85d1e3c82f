import csv
import signal
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import layerwise
from layerwise.cli import main, training
from layerwise.data.sources.selections import hold_out

from ..helpers import assert_same_weights

pytestmark = pytest.mark.filterwarnings("always::layerwise.TrainingWarning")

random = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "size": random.normal(5, 2, 60).round(2),
        "home town": random.choice(["Oslo", "Bø, upper", "Rome"], 60),
        "sold": pd.Timestamp("2021-01-20") + pd.to_timedelta(random.integers(0, 300, 60), "D"),
        "code": random.choice(["007", "012", "130"], 60),
    }
)
FRAME["y"] = np.where(FRAME["size"] > 5, "big", "small")
FRAME.loc[3, "size"] = FRAME.loc[5, "home town"] = FRAME.loc[7, "sold"] = None
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
SMALL = "--layers auto,8,auto --epochs 2 --valid 0.1 --device cpu"
TRAIN = f"train t.csv --target y {SMALL} --output net.pkl"
PREDICT = "predict net.pkl --x t.csv --device cpu --output y.csv"


def text_of(frame=FRAME, **keywords):
    return frame.to_csv(**{"index": False, "lineterminator": "\n", **keywords})


def with_cell(column, value, frame=FRAME):
    frame = frame.astype({column: object})
    frame.loc[9, column] = value
    return text_of(frame)


def write(text, name="t.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(CLEAN)


@pytest.fixture
def run(capsys):
    def checked(line, *more, status=0):
        found, said = main([*line.split(), *more]), capsys.readouterr()
        assert found == status, said.err
        return said

    return checked


@pytest.fixture(scope="module")
def library_net():
    """What the command must make of the clean table."""
    net = layerwise.Classifier(["auto", 8, "auto"], prepare=True, device="cpu")
    return net.finetune((FRAME.drop(columns="y"), FRAME["y"]), 0.1, epochs=2)


def predictions():
    return pd.read_csv("y.csv", dtype=str, keep_default_na=False)


SAME = {
    "clean": (CLEAN, ""),
    "semicolons": (text_of(sep=";"), ""),
    "tabs": (text_of(sep="\t"), ""),
    "byte-order mark": ("\ufeff" + CLEAN, ""),
    "Windows": (text_of(lineterminator="\r\n"), ""),
    "quotes": (text_of(quoting=csv.QUOTE_ALL), ""),
    "blank lines": ("\n\n" + CLEAN.replace("big\n", "big\n\n", 2) + "\n", ""),
    "spaces": (text_of(sep=";").replace(";", " ; "), ""),
    "no-break spaces": (CLEAN.replace(", upper", ",\xa0upper", 3), ""),
    "an index": (text_of(index=True), ""),
    "NA": (text_of(na_rep="NA"), ""),
    "question marks": (text_of(na_rep="?"), "--na-values ?"),
    "day first": (text_of(date_format="%d.%m.%Y"), ""),
    "month first": (text_of(date_format="%m/%d/%y"), ""),
    "month's name": (text_of(date_format="%b %d, %Y"), ""),
    "date as a number": (text_of(date_format="%Y%m%d"), ""),
    "decimal commas": (text_of(sep=";", decimal=","), ""),
    "cp1252": (CLEAN.encode("cp1252"), "--encoding cp1252"),
}


@pytest.mark.parametrize("form", SAME)
def test_the_table_as_people_save_it_gives_what_the_library_makes_of_it(run, library_net, form):
    text, flags = SAME[form]
    write(text)
    run(f"{TRAIN} {flags}")
    assert_same_weights(layerwise.load("net.pkl"), library_net)
    assert run(f"{PREDICT} --proba {flags}").out == ""
    found = predictions()
    assert list(found) == ["y", "p(big)", "p(small)"]
    assert found["y"].tolist() == library_net.predict(FRAME).tolist()
    assert np.array_equal(found.iloc[:, 1:].astype("float32"), library_net.predict_proba(FRAME))


BAD_FILES = {
    r"'size' .*'\?' in line 11.*--na-values": with_cell("size", "?"),
    "'#DIV/0!' in line 11.*missing value": with_cell("size", "#DIV/0!"),
    "'size' holds 'inf' in line 11": with_cell("size", np.inf),
    "'sold' .*whether the day or month is first": text_of(FRAME.assign(sold="03/04/2021")),
    "two columns named 'size'": CLEAN.replace("\n", ",size\n"),
    "no rows": CLEAN.partition("\n")[0],
    "is empty": "\n",
    "line 2 of t.csv has 6 cell.*header in line 1 has 5": CLEAN.replace("\n", ",1\n").replace(
        "y,1\n", "y\n", 1
    ),
    "line 62 of t.csv has 2 cell": CLEAN + "1,Oslo\n",
    "a quote in line 62 of t.csv": CLEAN + '1,"Oslo\n2,Rome,,007,big\n',
    r"line \d+ of t.csv is not text in utf-8.*--encoding": CLEAN.encode("cp1252"),
}


@pytest.mark.parametrize("words", BAD_FILES)
@pytest.mark.parametrize("command", ["train", "predict"])
def test_an_unclear_file_is_refused_by_its_cause(run, library_net, words, command):
    write(BAD_FILES[words])
    library_net.save("net.pkl")
    line = f"{TRAIN} --output new.pkl" if command == "train" else PREDICT
    assert_refused(run(line, status=1), words)
    assert {path.name for path in Path().iterdir()} == {"t.csv", "net.pkl"}


def assert_refused(said, words):
    assert "epoch" not in said.err and not said.out
    with pytest.raises(ValueError, match=f"^layerwise: error: .*(?:{words})"):
        raise ValueError(said.err.splitlines()[-1])


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        (CLEAN, "--target Sise", "no column 'Sise' for --target. Did you mean 'size'"),
        (CLEAN, "--target y --drop cod", "no column 'cod' for --drop. Did you mean 'code'"),
        (CLEAN, "", "give --target.*'size', 'home town'"),
        (CLEAN, "--target y --sep ;", "separator as --sep"),
        (CLEAN, "--target y --kind regressor", "'y' must hold numbers, but holds '.*' in line 2"),
        (CLEAN, "--target y --output t.csv", "would overwrite an input"),
        (CLEAN, "--target y --y y.npy", "--y is for arrays"),
        (text_of(FRAME.assign(y="big")), "--target y", "'y' has only one class, 'big'"),
        (with_cell("y", None), "--target y", "'y' has no value in line 11"),
        (with_cell("y", "NA"), "--target y", "line 11.*if 'NA' is a label, name it in --cat"),
        (with_cell("size", "-", FRAME.fillna({"size": 1})), "--target size", "mostly numbers"),
        (text_of(sep=";"), "--target y --decimal ,", "'size' .* holds .* has a point"),
        (
            text_of(sep=";", decimal=",", na_rep="?"),
            "--target y --decimal ,",
            r"'size' .* holds '\?' in line 5",
        ),
        ("label\n1\n2\n", "--target label", "no column left for the inputs"),
        ("y\n1\n2\n", "--target y --sep ,", "no column left for the inputs"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_bad_input_is_named_before_any_training(run, text, flags, words):
    write(text)
    assert_refused(run(f"train t.csv --output net.pkl {flags}", status=1), words)
    assert not Path("net.pkl").exists()


def test_predict_goes_by_name_and_knows_codes_that_lost_their_zeros(run, library_net):
    library_net.save("net.pkl")
    write(text_of(FRAME.assign(code=FRAME["code"].astype(float), note="?").iloc[:, ::-1]))
    run(f"{PREDICT} --proba --output y.npy")
    assert np.array_equal(np.load("y.npy"), library_net.predict_proba(FRAME))
    run(f"{PREDICT} --output y.h5:y")
    with h5py.File("y.h5") as file:
        assert file["y"].asstr()[:].tolist() == library_net.predict(FRAME).tolist()
    write(text_of(FRAME.rename(columns={"code": "Codes"})))
    assert_refused(run(PREDICT, status=1), "no column 'code' .* Did you mean 'Codes'")


@pytest.mark.parametrize("name", ["size", "home town", "温度"])
def test_a_single_column(run, name):
    column = FRAME[name if name in FRAME else "size"].rename(name)
    write(text_of(pd.concat([column, FRAME["y"]], axis=1), sep=";"))
    run(TRAIN)
    expected = layerwise.load("net.pkl").predict_proba(column.to_frame())
    both = column.to_frame().assign(other=1)
    for text in text_of(column), text_of(column, quoting=csv.QUOTE_ALL), text_of(both), None:
        write(text + "\n" if text else text_of(both, sep=";"))
        run(f"{PREDICT} --proba --output y.npy")
        assert np.array_equal(np.load("y.npy"), expected)
    for empty in "", "  ":
        write(text_of(column).replace('""', empty))
        assert_refused(run(PREDICT, status=1), "line . of t.csv is empty.*may be a gap or no row")


def test_accents_have_one_spelling_and_another_case_is_matched(run):
    write(text_of(pd.DataFrame({"x": ["é", "e\u0301", "a"] * 9, "y": ["e\u0301", "é", "b"] * 9})))
    run(TRAIN)
    net = layerwise.load("net.pkl")
    assert net.classes.tolist() == ["b", "é"]
    assert net.prepared({"x": ["é", "e\u0301"]}).tolist() == [[0, 1, 0]] * 2
    assert net.prepared({"x": ["A"]}).tolist() == [[1, 0, 0]]


@pytest.mark.parametrize(
    ("labels", "flags", "written"),
    [
        (["NA", "EU", "None"], "--categories y", None),
        (["01", "1", "10"], "", None),
        (["-1", "1", "5"], "--class-weight=-1=2,5=3", None),
        (["TRUE", "FALSE"], "--class-weight true=2", ["True", "False"]),
        (["=1+1", "@a", "-b", "-2", "a=b"], "", ["'=1+1", "'@a", "'-b", "-2", "a=b"]),
    ],
)
def test_labels_come_back_as_written_and_never_as_formulas(run, labels, flags, written):
    count = 60 // len(labels)
    write(text_of(pd.DataFrame({"x": list("abcde"[: len(labels)]) * count, "y": labels * count})))
    assert "a classifier" in run(f"{TRAIN} --lr 0.05 --epochs 12 {flags}").err
    run(PREDICT)
    assert predictions()["y"].tolist() == (written or labels) * count


def test_na_stays_a_category_beside_real_gaps_and_a_flag_makes_numbers_categories(run):
    write(text_of(FRAME.assign(code=["NA", "EU", ""] * 20, size=[1, 2, 3] * 20)))
    run(f"{TRAIN} --categories size --drop", "sold,home town")
    size, code = layerwise.load("net.pkl")._state.preprocessor.columns.each
    assert (size.values, code.values, code.has_gaps) == (("1", "2", "3"), ("EU", "NA"), True)


def test_the_target_decides_the_kind(run):
    for count, flags, kind in (
        (20, "", "Classifier"),
        (21, "", "Regressor"),
        (20, "--kind regressor", "Regressor"),
        (21, "--kind classifier", "Classifier"),
    ):
        write(text_of(FRAME.assign(y=np.arange(60) % count)))
        assert f"Training a {kind.lower()} on 60 rows" in run(f"{TRAIN} {flags}").err
        assert type(layerwise.load("net.pkl")).__name__ == kind


def test_with_no_options_it_learns_and_says_its_score(run):
    x = np.random.default_rng(1).normal(size=300)
    frame = pd.DataFrame({"x": x, "side": ["up", "down"] * 150, "y": 1e3 * x * ([1, -1] * 150)})
    write(text_of(frame))
    out, err = run("train t.csv --target y --output net.pkl")
    run(PREDICT)
    held = hold_out(0.2, 300, 13)[1].all_rows()
    y, found = frame["y"][held], pd.read_csv("y.csv")["y"][held]
    score = 1 - ((y - found) ** 2).mean() / y.var(ddof=0)
    assert score > 0.97
    assert out == f"Validation R^2 {score:.3f}, on 60 rows. Saved net.pkl.\n"
    epochs = [line.partition(":")[0] for line in err.splitlines()[1:]]
    assert epochs == [f"epoch {row['epoch']}" for row in layerwise.load("net.pkl").history]


def test_a_terminal_gets_bars_in_place_of_lines(run, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    err = run(TRAIN).err
    assert "epoch 2/2 |" in err and "epoch 2:" not in err


@pytest.mark.parametrize(
    "flags",
    [
        "--algo whitened --max-updates 1",
        "--algo layerwise --schedule cosine --lr hid*=1e-2,*=1e-3",
        "--algo sgd --valid 0.3 --select-by acc --class-weight balanced",
        "--algo sample",
    ],
)
def test_options_replace_the_defaults_without_a_warning(run, flags):
    line = TRAIN.replace("--epochs 2", "") if "updates" in flags or "sample" in flags else TRAIN
    assert "warning" not in run(f"{line} {flags}").err


def test_weights_a_validation_table_and_several_targets(run):
    frame = FRAME.assign(y=np.arange(60) / 7, z=np.arange(60) % 3, w=np.arange(60) % 4)
    write(text_of(frame[:40]))
    write(text_of(frame[40:].iloc[:, ::-1], sep=";"), "v.csv")
    out = run(f"{TRAIN.replace('--valid 0.1', '--valid-x v.csv')} --target z --weights w").out
    net, valid = layerwise.load("net.pkl"), frame[40:]
    assert f"{net.score(valid, valid[['y', 'z']], valid['w']):.3f}, on 20 rows" in out
    run(PREDICT)
    assert list(predictions()) == ["y", "z"]


def test_from_a_model_with_some_layers_trainable(run):
    run(TRAIN)
    write(text_of(FRAME.iloc[:, ::-1]))
    run("train t.csv --from net.pkl --trainable out --epochs 1 --no-keep-best --output more.pkl")
    old, new = layerwise.load("net.pkl"), layerwise.load("more.pkl")
    same = [np.array_equal(*(x.find(n, "w").get_value() for x in (old, new))) for n in (1, 2)]
    assert same == [True, False]


def test_pretraining_on_a_table_without_targets(run):
    run(f"train t.csv --drop y --algo pretrain --kind classifier {SMALL} --output first.pkl")
    said = run("train t.csv --target y --from first.pkl --epochs 1 --output b.pkl").out
    assert said.startswith("All rows trained, so there is no validation score.")
    assert layerwise.load("b.pkl").classes.tolist() == ["big", "small"]
    assert "R^2" in run(f"train t.csv --kind autoencoder {SMALL} --output c.pkl").out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "net-progress.pkl. To go on, run the same command with --resume."),
        ("--save-progress none", "No progress was saved."),
        ("--resume", "net-progress.pkl. To go on, run the same command again."),
        ("--save-progress p.pkl", "in p.pkl. To go on, run the same command with --resume."),
    ],
)
def test_ctrl_c_says_what_was_saved_and_the_run_goes_on(
    run, monkeypatch, library_net, flags, words
):
    with monkeypatch.context() as patch:
        patch.setattr(training, "_log_epoch", lambda row: signal.raise_signal(signal.SIGINT))
        assert words in run(f"{TRAIN} {flags}", status=130).err
    again = run(f"{TRAIN} {flags} {'' if 'none' in flags else '--resume'}")
    assert ("epoch 1:" in again.err) == ("none" in flags)
    assert_same_weights(layerwise.load("net.pkl"), library_net)


def test_progress_that_nobody_asked_for_is_removed_and_no_other_file(run):
    run(TRAIN)
    assert {path.name for path in Path().iterdir()} == {"t.csv", "net.pkl"}
    run(f"{TRAIN} --resume")
    finished = Path("net-progress.pkl").read_bytes()
    run("train t.csv --from net-progress.pkl --epochs 1 --output net.pkl")
    run(TRAIN)
    assert finished in [path.read_bytes() for path in Path().iterdir()]


def test_the_model_that_training_starts_from_is_kept(run):
    run(TRAIN)
    before = Path("net.pkl").read_bytes()
    run("train t.csv --from net.pkl --epochs 1 --output net.pkl")
    assert Path("net-earlier-1.pkl").read_bytes() == before != Path("net.pkl").read_bytes()


def test_text_stays_text_under_any_separator(run):
    labels = ["007", "3/4", "a;=1+1", "b\t@c", "=2+2", "plain"]
    write(text_of(pd.DataFrame({"x": list("abcdef") * 10, "y": labels * 10})))
    run(f"{TRAIN} --lr 0.05 --epochs 12")
    assert "spreadsheet" in run(f"{PREDICT} --proba").err
    assert predictions()["y"].tolist()[:6] == [*labels[:4], "'=2+2", "plain"]
    lines = Path("y.csv").read_text().splitlines()
    assert lines[1].startswith("007,")
    for sep in ",;\t":
        assert not [x for row in csv.reader(lines, delimiter=sep) for x in row if x[0] in "=@"]


def test_arrays_take_auto_and_prepare_and_give_csv(run):
    x = FRAME[["size"]].to_numpy()
    np.savez("d.npz", x=x, y=np.where(FRAME["y"] == "big", 1, -1))
    line = f"train --x d.npz:x --y d.npz:y {SMALL} --prepare --output net.pkl"
    assert_refused(run(line, status=1), "give --kind")
    assert_refused(run(f"{line} --drop a", status=1), "--drop is for a table")
    assert run(f"{line} --kind classifier") == ("", "")
    run("predict net.pkl --x d.npz:x --output y.csv")
    expected = layerwise.load("net.pkl").predict(x).tolist()
    assert pd.read_csv("y.csv")["prediction"].tolist() == expected


def test_a_model_without_names_reads_a_table_by_position(run):
    net = layerwise.Regressor([2, 1], device="cpu")
    net.save("net.pkl")
    write("a,b\n1,2\n3,4\n")
    run(PREDICT)
    assert np.array_equal(pd.read_csv("y.csv", dtype="float32"), net.predict([[1, 2], [3, 4]]))
    for text, words in {
        "1,2\n3,4\n": "Give it a header",
        "a,b,c\n1,2,3\n": "3 column.* takes 2",
        "a,b\n1,\n": "NaN in row 0, column 'b'",
    }.items():
        write(text)
        assert_refused(run(PREDICT, status=1), words)


def train_in(rank, folder):
    with pytest.MonkeyPatch.context() as patch, open(folder / f"said{rank}", "w") as said:
        patch.chdir(folder)
        patch.setattr("sys.stdout", said)
        patch.setattr("sys.stderr", said)
        return main(TRAIN.split())


def test_processes_share_the_run_and_one_speaks(worker_pools, tmp_path, library_net):
    assert worker_pools[2].results(train_in, tmp_path) == [0, 0]
    assert "epoch 2:" in Path("said0").read_text() and not Path("said1").read_text()
    found = layerwise.load("net.pkl").predict_proba(FRAME)
    assert found == pytest.approx(library_net.predict_proba(FRAME), abs=1e-5)


@pytest.mark.parametrize("first", ["--algo pretrain --drop y", "--algo rbm --target y"])
def test_a_table_is_pretrained_on_and_then_gets_its_kind_of_output(run, first):
    run(f"train t.csv {first} --layers auto,8:logistic,auto --epochs 2 --output pre.pkl")
    run("train t.csv --from pre.pkl --target y --trainable out --epochs 2 --output net.pkl")
    before, net = layerwise.load("pre.pkl"), layerwise.load("net.pkl")
    assert net.classes.tolist() == ["big", "small"]
    np.testing.assert_array_equal(*(x.find("hid1", "w").get_value() for x in (before, net)))
