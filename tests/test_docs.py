"""The manual's code runs as it is shown, page by page, with nothing given but the reader's data.

Only the reference net is narrowed. Warnings are errors, so no page may draw one.
"""

import ast
import re
import shlex
import shutil
import textwrap
from pathlib import Path

import h5py
import matplotlib
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import layerwise
from layerwise.cli import main

matplotlib.use("agg")

ROOT = Path(__file__).parents[1]
PAGES = {
    page.stem: page.read_text("utf-8")
    for page in (ROOT / "README.rst", *sorted(ROOT.glob("docs/*.rst")))
}
REFERENCE_NET, NARROWED = "[8192, 8192, 4096, 2730, 2048, 1025, 1025]", "[6, 64, 48, 32, 24, 16, 3]"
GIVEN = {
    "README": "x y vx",
    "choices": "x y",
    "command": "d.h5",
    "data": "d.h5 frame",
    "export": "x y",
    "losses": "x y",
    "modules": "images labels",
    "optimizer": "x y",
    "plots": "x y vx vy",
    "progress": "x y vx vy",
    "theanets": "x y vx vy old.pkl.gz",
    "training": "x y vx vy",
    "whitened": "x y",
}

random = np.random.default_rng(0)
X = random.standard_normal((600, 6), np.float32)
Y = np.tanh(X @ random.standard_normal((6, 3), np.float32))
LABELS = np.arange(200) % 10
DATA = {
    "x": X[:500],
    "y": Y[:500],
    "vx": X[500:],
    "vy": Y[500:],
    "frame": pd.DataFrame(X)
    .add_prefix("c")
    .assign(kind=np.array(["cat", "dog", "eel"])[Y.argmax(1)]),
    "images": random.normal(size=(10, 1, 8, 8))[LABELS] + random.normal(0, 0.3, (200, 1, 8, 8)),
    "labels": LABELS,
}


def indented_after(opening, page):
    found = re.findall(rf"(?m)^( *){opening}\n((?:\n|\1 +.*\n)+)", PAGES[page])
    return [textwrap.dedent(block).strip() for _, block in found]


def blocks(page, language="python"):
    return indented_after(rf"\.\. code:: {language}", page)


def literal_blocks(page):
    return indented_after(r"(?!\.\. |\s).*::", page)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # For the starting weights of the pages' own modules.
        yield
    pyplot.close("all")


def provide(page):
    """Writes the files that a page takes as given, and returns its arrays."""
    given = GIVEN.get(page, "").split()
    if "d.h5" in given:
        with h5py.File("d.h5", "w") as file:
            file["x"], file["y"] = DATA["x"], DATA["y"]
    if "old.pkl.gz" in given:
        old = ROOT / "tests/fixtures/theanets/pickles/0.7.3-py2-classifier.pkl.gz"
        shutil.copy(old, "old.pkl.gz")
    return {name: DATA[name].copy() for name in given if name in DATA}


def run(page, net=NARROWED):
    """Returns the page's names as they stand after each block."""
    names, after = provide(page), []
    for block in blocks(page):
        exec(compile(block.replace(REFERENCE_NET, net), f"<{page}>", "exec"), names)
        after.append(dict(names))
    return after


def assert_learned(net, calls):
    """In each of that many calls, the last stage ends with a lower loss than it first had."""
    assert {row["call"] for row in net.history} == set(range(1, calls + 1))
    for call in range(1, calls + 1):
        rows = [row for row in net.history if row["call"] == call]
        losses = [row["train"]["loss"] for row in rows if row["stage"] == rows[-1]["stage"]]
        assert losses[-1] < losses[0]


def test_readme():
    run("README")
    net = layerwise.load("net.pkl")
    stages = [(row["call"], row["stage"]) for row in net.history]
    assert list(dict.fromkeys(stages)) == [(1, 1), (1, 2), (1, 3), (1, 4), (1, 5), (2, 1)]
    assert net.score(DATA["vx"], DATA["vy"]) > 0.95
    assert run("README")[0]["net"].history == net.history  # Run again, it only loads its result.


def test_tutorial():
    names = run("tutorial")[-1]
    quoted = float(re.search(r"R², about ([\d.]+)", PAGES["tutorial"])[1])
    assert layerwise.load("net.pkl").score(*names["test"]) == pytest.approx(quoted, abs=0.01)
    assert names["classifier"].history[-1]["valid"]["acc"] > 0.95
    assert Path("history.png").stat().st_size


def test_choices():
    assert run("choices")[-1]["net"].score(DATA["vx"], DATA["vy"]) > 0.95


def test_training():
    assert_learned(run("training")[-1]["net"], calls=2)


def test_transfer():
    names = run("transfer")[-1]
    quoted = float(re.search(r"About ([\d.]+)\.", PAGES["transfer"])[1])
    assert names["net"].score(*names["test"]) == pytest.approx(quoted, abs=0.02)


def test_whitened():
    assert_learned(run("whitened")[-1]["net"], calls=2)


def test_data():
    names = run("data")[-1]
    assert_learned(names["net"], calls=2)
    assert np.mean(names["classifier"].predict(names["features"]) == names["frame"]["kind"]) > 0.8


def test_export():
    names = run("export")[-1]
    assert_learned(names["net"], calls=1)
    expected = names["net"].predict(names["x"])
    assert names["outputs"].detach().numpy() == pytest.approx(expected, abs=1e-5)
    assert Path("net.safetensors").stat().st_size and Path("net.onnx").stat().st_size


def test_layers():
    names = run("layers")[-1]
    assert names["classifier"].predict_proba(np.zeros((2, 28, 28, 1))).shape == (2, 10)
    assert names["regressor"].predict(np.zeros((2, 5, 8))).shape == (2, 5, 2)
    assert names["autoencoder"].encode(np.zeros((2, 784))).shape == (2, 30)


def test_losses():
    summed, with_variance, own = run("losses")
    for names in summed, with_variance, own:
        assert_learned(names["net"], calls=1)
    assert (with_variance["variance"] > 0).all()


def test_memory(capsys):
    net = run("memory", net=REFERENCE_NET)[-1]["net"]  # A plan makes no weights.
    assert "5 hid5" in capsys.readouterr().out
    assert net.plan("layerwise", momentum=0.9).peak_bytes <= 2**30


def test_models():
    names = run("models")[-1]
    assert names["regressor"].find("hid1", "w").shape == (8192, 4096)
    assert names["classifier"].predict_proba(np.zeros((2, 784))).dtype == np.float64
    assert names["autoencoder"].predict(np.zeros((2, 784))).shape == (2, 784)


def test_modules():
    assert_learned(run("modules")[-1]["net"], calls=2)


def test_optimizer():
    names = run("optimizer")[-1]
    x, y = torch.from_numpy(names["x"]), torch.from_numpy(names["y"])
    assert torch.nn.functional.mse_loss(names["module"](x), y) < y.var()


def test_plots():
    net = run("plots")[-1]["net"]
    assert_learned(net, calls=2)
    assert {path.stem for path in Path().glob("*.png")} == {"history", "plan", "filters"}
    logged = EventAccumulator("runs/first").Reload().Scalars("loss/valid")
    assert [event.step for event in logged] == [7, 8]
    expected = [row["valid"]["loss"] for row in net.history[6:]]
    assert [event.value for event in logged] == pytest.approx(expected)


def test_progress():
    net = run("progress")[-1]["net"]
    assert_learned(net, calls=2)
    assert run("progress")[-1]["net"].history == net.history  # Down to the seconds.


def test_sklearn():
    names = run("sklearn")[-1]
    assert names["search"].best_score_ > 0.9
    assert isinstance(names["net"], layerwise.Classifier)


def test_theanets():
    assert_learned(run("theanets")[-1]["net"], calls=1)
    old, new = (layerwise.load(path).find(1, "w") for path in ("old.pkl.gz", "new.pkl"))
    assert np.array_equal(old.get_value(), new.get_value())


def run_commands(page):
    for line in "\n".join(blocks(page, "console")).replace("\\\n", "").splitlines():
        prompt, program, *arguments = shlex.split(line)
        assert (prompt, program, main(arguments)) == ("$", "layerwise", 0)


def test_tables(capsys):
    Path("data").mkdir()
    table = pd.read_csv(shutil.copy(ROOT / "data/penguins.csv", "data"))
    run_commands("tables")
    score = r"Validation (\S+) ([\d.]+), on (\d+) rows"
    printed, quoted = (re.findall(score, x) for x in (capsys.readouterr().out, PAGES["tables"]))
    for (name, value, rows), (our_name, ours, our_rows) in zip(quoted, printed, strict=True):
        assert (name, rows) == (our_name, our_rows)
        assert float(value) == pytest.approx(float(ours), abs=0.04)
    written = pd.read_csv("species.csv")
    assert ",".join(written) in PAGES["tables"]
    assert np.mean(written["species"] == table["species"]) > 0.97
    names = run("tables")[-1]
    quoted = float(re.search(r"About ([\d.]+)\.", PAGES["tables"])[1])
    test = names["test"]
    assert names["net"].score(test, test["body_mass_g"]) == pytest.approx(quoted, abs=0.02)


def test_command():
    provide("command")
    run_commands("command")
    net = layerwise.load("net.pkl")
    assert_learned(net, calls=1)
    assert np.load("y.npy") == pytest.approx(net.predict(DATA["x"]), abs=1e-5)
    assert Path("net.safetensors").stat().st_size


@pytest.mark.parametrize("page", PAGES)
def test_no_code_escapes(page):
    """Literal blocks hold only output, or commands that install, test or launch processes."""
    languages = set(re.findall(r"\.\. (?:code|code-block|sourcecode)::.*", PAGES[page]))
    allowed = {"python", "text", "console"} if page in ("command", "tables") else {"python", "text"}
    assert languages <= {f".. code:: {language}" for language in allowed}
    assert not blocks(page) or f"test_{page.lower()}" in globals()
    for block in literal_blocks(page):
        assert block.startswith(("pip install ", "torchrun ", "Peak ", "stage 1/"))


@pytest.mark.parametrize("page", GIVEN)
def test_a_page_says_which_data_is_the_readers(page):
    said = " ".join(part for part in PAGES[page].split("\n\n") if re.search(r"\byour\b", part))
    assert [name for name in GIVEN[page].split() if f"``{name}``" not in said] == []


def test_the_extras_and_examples_that_pages_name_exist():
    text, project = "".join(PAGES.values()), (ROOT / "setup.py").read_text("utf-8")
    extras = ",".join(re.findall(r'pip install (?:-e )?"\.\[(.+?)\]"', text)).split(",")
    assert [extra for extra in extras if f'"{extra}": ' not in project] == []
    assert all((ROOT / path).is_file() for path in re.findall(r"examples/\w+\.py", text))


def test_the_readme_and_the_speech_example_give_no_training_option():
    example = (ROOT / "examples/stft_denoise.py").read_text("utf-8")
    assert REFERENCE_NET in blocks("README")[0]
    for program in example, blocks("README")[0]:
        calls = [x for x in ast.walk(ast.parse(program)) if isinstance(x, ast.Call)]
        calls = [x for x in calls if getattr(x.func, "attr", None) in ("pretrain", "finetune")]
        assert len(calls) == 2
        given = {word.arg for call in calls for word in call.keywords}
        assert given <= {"algo", "save_progress", "resume", None}  # The last is for saving.
