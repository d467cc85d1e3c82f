import re
import tracemalloc
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

import layerwise
from layerwise import ConfigurationError, DataError, MemoryBudgetError, TrainingWarning
from layerwise.cli import main
from layerwise.data.sources.buffers import BufferConfig
from layerwise.data.sources.files import text
from layerwise.data.sources.files.opened import OpenedTable

from ...helpers import assert_same_weights
from .table_forms import CLEAN, FRAME, REFUSED, SAME, text_of, with_line, workbook, written

X, Y = FRAME.drop(columns="y"), FRAME[["y"]]
PATH = "t[1].data"  # Neither a pattern nor a suffix means anything.
TRAIN = f"train {PATH} --target y --layers auto,8,auto --epochs 2 --device cpu --output new.pkl"
PREDICT = f"predict net.pkl --x {PATH} --device cpu --output y.csv"
quietly = pytest.mark.filterwarnings("ignore:.*left out:layerwise.TrainingWarning")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content, name=PATH):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def new(kind=layerwise.Regressor, **keywords):
    return kind(["auto", 8, "auto"], device="cpu", **keywords)


@pytest.fixture(scope="module")
def net():
    """What pandas' own values give, with no file involved."""
    return new(prepare=True).finetune((X, Y), epochs=2)


def read(content, *names, **keywords):
    opened = OpenedTable(layerwise.table(saved(content), **keywords), names, BufferConfig())
    return opened.read(names, keeps_empty_rows=True)


@quietly
@pytest.mark.parametrize("form", SAME)
def test_each_form_gives_the_same_model_and_predictions(net, form):
    saved(SAME[form])
    net.save("net.pkl")
    assert main(TRAIN.split()) == main(PREDICT.split()) == 0
    assert_same_weights(layerwise.load("new.pkl"), net)
    assert_same_weights(new().finetune(Path(PATH), target="y", epochs=2), net)
    np.testing.assert_array_equal(pd.read_csv("y.csv", dtype="float32"), net.predict(X))
    np.testing.assert_array_equal(net.predict(PATH), net.predict(X))


@pytest.mark.parametrize("form", REFUSED)
def test_a_form_that_is_in_doubt_is_refused_by_file_and_cause(net, form, capsys):
    content, words = REFUSED[form]
    saved(content)
    net.save("net.pkl")
    for line in TRAIN, PREDICT:
        assert main(line.split()) == 1
        said = capsys.readouterr().err.splitlines()[-1]
        assert re.search(words, said) and PATH in said and "layerwise.table" not in said
    for call in lambda: new().finetune(PATH, target="y", epochs=2), lambda: net.predict(PATH):
        with pytest.raises(DataError, match=words):
            call()
    assert {path.name for path in Path().iterdir()} == {PATH, "net.pkl"}


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ("title", "above its header.* line 1"),
        ("footer", "below its last row.* line 43"),
        ("header again", "header again.* line 12"),
    ],
)
def test_each_line_that_is_left_out_is_named(net, form, words):
    with pytest.warns(TrainingWarning, match=words):
        net.predict(saved(SAME[form]))


def test_a_line_of_separators_is_predicted_but_not_trained_on(net):
    path = saved(with_line(",,,,") + ",,,,\n")
    gaps = X.reindex([*range(10), -1, *range(10, 40), -2])
    with pytest.warns(TrainingWarning, match=r"2 line.* of empty cells.* line 12"):
        assert_same_weights(new().finetune(path, target="y", epochs=2), net)
    np.testing.assert_array_equal(net.predict(path), net.predict(gaps))


def test_rows_know_their_lines_despite_breaks_in_cells_and_blank_lines():
    table = read('"a\r\nb",n\r\n"one, two\r\nthree",1\r\n\r\nx,2\r\n"5"" pipe",3', "a\nb")
    assert table.series[0].to_dict() == {3: "one, two\nthree", 6: "x", 7: '5" pipe'}


@quietly
def test_a_sheets_rows_know_their_lines():
    assert read(workbook((3, 2), [["Sales"]]), "y").series[0].index[0] == 5


def test_a_merged_cell_belongs_to_each_of_its_rows_and_an_error_keeps_its_text():
    book = openpyxl.Workbook()
    for row in [None, "a", "b"], [None, "x", 1], [None, None, "#DIV/0!"], [None, None, 3]:
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    a, b = read(written(book.save), "a", "b").series
    assert (a.tolist(), b.tolist()) == (["x", "x", ""], ["1", "#DIV/0!", "3"])


def test_a_header_that_numpy_wrote_has_its_first_name():
    np.savetxt(PATH, FRAME[["y", "share"]], "%.3f", ",", header="y,share")
    plain = new().finetune(FRAME[["y", "share"]], target="y", epochs=1)
    assert_same_weights(new().finetune(PATH, target="y", epochs=1), plain)


def test_a_cell_that_equals_the_targets_name_is_no_header():
    with pytest.raises(DataError, match=r"line 3 .* line 1 above"):
        new().finetune(saved("a,b,answer\n1,2,n\n3,4,y\n5,6,n\n"), target="y")


def test_a_long_cell_is_read_up_to_the_limit(monkeypatch):
    content = f"a,b\n1,{'x' * 200_000}\n"
    assert len(read(content, "b").series[0].iloc[0]) == 200_000
    monkeypatch.setattr(text, "MAX_ROW_BYTES", 2**17)
    with pytest.raises(DataError, match=r"line 2 .* longer than 128 KiB"):
        read(content, "b")


def test_the_line_of_a_byte_that_is_no_text_is_exact():
    with pytest.raises(DataError, match="line 5002 "):
        read(b"a,b\n" + b"1,plain\n" * 5000 + b"2,\xf8\n", "b")


def test_a_large_table_takes_no_memory_of_its_own():
    rows = 150_000
    saved("a,b\n\n" + "".join(f"{i},{'text ' * 20}\n" for i in range(rows)) + "\n1,end\n")
    opened = OpenedTable(layerwise.table(PATH), ["a"], BufferConfig())
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        table = opened.read(["a", "b"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**23 and pa.total_allocated_bytes() - before < 2**16
    assert table.series[0].iloc[[70_000, -1]].to_dict() == {70_003: "70000", rows + 4: "1"}


def test_a_workbook_that_does_not_fit_the_budget_is_refused():
    with pytest.raises(MemoryBudgetError, match="save it as CSV"):
        OpenedTable(layerwise.table(saved(workbook())), ["y"], BufferConfig.within(1000, None))


def test_table_says_what_the_flags_say():
    frame = FRAME.assign(id=range(40), code=[1, 2] * 20, w=[1.0, 3.0] * 20)
    content = text_of(frame, sep="~", na_rep="?").encode("cp1252")
    names = {"drop": "id", "categories": ["code"], "weights": "w"}
    file = layerwise.table(saved(content), na_values="?", encoding="cp1252", **names)
    found = new(weighted=True).finetune(file, saved(content, "v.csv"), target="y", epochs=2)
    parts = X.assign(code=frame["code"].astype("category")), Y, frame["w"]
    assert_same_weights(found, new(weighted=True, prepare=True).finetune(parts, parts, epochs=2))
    assert found.evaluate(file) == found.evaluate(parts)
    sheet = layerwise.table(saved(REFUSED["two sheets"][0]), sheet="Sheet")
    assert new().finetune(sheet, target="y", epochs=1).predict(sheet).shape == (40, 1)


def test_every_call_takes_a_file_or_a_dataframe(net):
    path = saved(CLEAN)
    assert_same_weights(new().finetune(FRAME, target="y", epochs=2), net)
    assert net.evaluate(path) == net.evaluate(FRAME, target="y") == net.evaluate((X, Y))
    assert net.score(path) == net.score(FRAME) == net.score(path, Y) == net.score(X, Y)
    for call in "pretrain", "train":
        ours, theirs = new(), new(prepare=True)
        getattr(ours, call)(path, path, target="y", epochs=1)
        getattr(theirs, call)((X, Y), (X, Y), epochs=1)
        assert_same_weights(ours, theirs)
    coder = new(layerwise.Autoencoder).finetune(path, epochs=1)
    assert coder.score(path) == coder.score(FRAME)


def test_a_classifier_keeps_the_labels_of_a_file():
    labels = ["4.10", "4.1"] * 20
    path = saved(text_of(FRAME.assign(y=labels)))
    net = new(layerwise.Classifier).finetune(path, target="y", epochs=1)
    assert net.classes.tolist() == ["4.1", "4.10"]
    np.testing.assert_array_equal(net.predict_proba(path), net.predict_proba(X))
    assert net.score(path) == np.mean(net.predict(X) == labels)


def test_a_model_of_fixed_widths_reads_a_files_numbers():
    frame = FRAME[["share", "y"]]
    ours, theirs = (layerwise.Regressor([1, 4, 1], device="cpu") for _ in range(2))
    ours.finetune(saved(text_of(frame)), target="y", epochs=2)
    assert_same_weights(ours, theirs.finetune((frame[["share"]], Y), epochs=2))
    np.testing.assert_array_equal(ours.predict(saved(CLEAN)), theirs.predict(frame))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: new().finetune(PATH), ConfigurationError, "give target=.*'town'"),
        (lambda: new().finetune("gone.csv", target="y"), DataError, "no file gone.csv"),
        (lambda: new().finetune(".", target="y"), DataError, "is a folder"),
        (
            lambda: layerwise.Regressor([4, 1]).finetune(PATH, target="y"),
            DataError,
            "'auto'",
        ),
        (lambda: new().finetune((X, Y), target="y"), DataError, "is a tuple"),
        (lambda: new().finetune((PATH, Y)), DataError, "path by itself"),
        (lambda: new().finetune(FRAME, target="prize"), DataError, "Did you mean 'price'"),
        (lambda: new(weighted=True).finetune(PATH, target="y"), ConfigurationError, "weights="),
        (lambda: layerwise.table(PATH, encoding="latin-99"), ConfigurationError, "encoding="),
    ],
)
def test_a_mistaken_call_names_its_remedy(call, error, words):
    saved(CLEAN)
    with pytest.raises(error, match=words):
        call()
