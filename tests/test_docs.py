"""The manual's code runs as it is shown, page by page, with nothing given but the reader's data.

Only the README's net is narrowed. Warnings are errors, so no page may draw one.
"""

import ast
import re
import shlex
import shutil
import textwrap
from pathlib import Path
from typing import NamedTuple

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
    for page in (*sorted(ROOT.glob("*.rst")), *sorted(ROOT.glob("docs/**/*.rst")))
}
REFERENCE_NET, NARROWED = "[8192, 8192, 4096, 2730, 2048, 1025, 1025]", "[6, 64, 48, 32, 24, 16, 3]"
GIVEN = {
    "README": "x y vx",
    "data": "d.h5",
    "recordings": "x y",
    "growing": "x y vx",
    "layers": "x y images labels",
    "optimizer": "x y",
    "progress": "x y",
    "tables": "d.h5",
    "theanets": "x y vx vy old.pkl.gz",
    "training": "x y",
}
# How each block begins that is not run here. They install, test, start several processes, or are no
# code at all. ``.ci/run`` runs the tests' own commands, and ``test_examples.py`` the examples.
NOT_RUN = {
    "README": ['pip install ".[speech]"', "pip install -e", "pip install --force-reinstall"],
    "contributing": ["pip install -e"],
    "memory": ["torchrun --nproc-per-node=2 examples/"],
    "progress": ["PROTO 5"],
    "tables": ['pip install ".[tables]"', "Validation accuracy"],
    "tutorial": ['pip install ".[plots]"'],
}
PROSE_DIRECTIVES = r"auto\w+|image|include|toctree"

random = np.random.default_rng(0)
X = random.standard_normal((600, 6), np.float32)
Y = np.tanh(X @ random.standard_normal((6, 3), np.float32))
LABELS = np.arange(200) % 10
DATA = {
    "x": X[:500],
    "y": Y[:500],
    "vx": X[500:],
    "vy": Y[500:],
    "images": random.normal(size=(10, 1, 8, 8))[LABELS] + random.normal(0, 0.3, (200, 1, 8, 8)),
    "labels": LABELS,
}


class Block(NamedTuple):
    language: str  # It is empty for a literal block.
    text: str

    @property
    def is_run(self):
        return self.language in ("python", "console")


def blocks(page):
    """Returns what is indented below each line with ``::``, unless that is a directive of prose."""
    opening = rf"(?! |\.\. (?:{PROSE_DIRECTIVES})::).*?::(?: (\w+))? *"
    found = re.findall(rf"(?m)^( *){opening}\n((?:\n|\1 +.*\n)+)", PAGES[page])
    return [Block(language, textwrap.dedent(text).strip()) for _, language, text in found]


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
    if "data/penguins.csv" in PAGES[page]:
        Path("data").mkdir()
        shutil.copy(ROOT / "data/penguins.csv", "data")
    if "d.h5" in given:
        with h5py.File("d.h5", "w") as file:
            file["x"], file["y"] = DATA["x"], DATA["y"]
    if "old.pkl.gz" in given:
        old = ROOT / "tests/fixtures/theanets/pickles/0.7.3-py2-classifier.pkl.gz"
        shutil.copy(old, "old.pkl.gz")
    return {name: DATA[name].copy() for name in given if name in DATA}


def run(page, net=REFERENCE_NET):
    """Runs the page's blocks in order, and returns its names after each Python block."""
    names, after = provide(page), []
    for language, text in blocks(page):
        if language == "python":
            exec(compile(text.replace(REFERENCE_NET, net), f"<{page}>", "exec"), names)
            after.append(dict(names))
        elif language == "console":
            for line in text.replace("\\\n", "").splitlines():
                prompt, program, *arguments = shlex.split(line)
                assert (prompt, program, main(arguments)) == ("$", "layerwise", 0)
    return after


def quoted_score(page):
    (score,) = re.findall(r"# (?:R²|Accuracy), about ([\d.]+)", PAGES[page])
    return float(score)


def assert_learned(net, calls):
    """In each of that many calls, the last stage ends with a lower loss than it first had."""
    assert {row["call"] for row in net.history} == set(range(1, calls + 1))
    for call in range(1, calls + 1):
        rows = [row for row in net.history if row["call"] == call]
        losses = [row["train"]["loss"] for row in rows if row["stage"] == rows[-1]["stage"]]
        assert losses[-1] < losses[0]


def test_readme():
    run("README", NARROWED)
    net = layerwise.load("net.pkl")
    stages = [(row["call"], row["stage"]) for row in net.history]
    assert list(dict.fromkeys(stages)) == [(1, 1), (1, 2), (1, 3), (1, 4), (1, 5), (2, 1)]
    assert net.score(DATA["vx"], DATA["vy"]) > 0.95
    assert run("README", NARROWED)[0]["net"].history == net.history  # It only loads its result.


def test_tutorial():
    names = run("tutorial")[-1]
    score = layerwise.load("net.pkl").score(*names["test"])
    assert score == pytest.approx(quoted_score("tutorial"), abs=0.01)
    assert names["classifier"].history[-1]["valid"]["acc"] > 0.95
    assert Path("history.png").stat().st_size


def test_tables(capsys):
    names = run("tables")[-1]
    line = r"Validation accuracy ([\d.]+), on (\d+) rows"
    printed, printed_rows = re.search(line, capsys.readouterr().out).groups()
    quoted, quoted_rows = re.search(line, PAGES["tables"]).groups()
    assert (float(printed), printed_rows) == (pytest.approx(float(quoted), abs=0.04), quoted_rows)

    written = pd.read_csv("species.csv")
    assert ",".join(written) in PAGES["tables"]
    assert np.mean(written["species"] == pd.read_csv("data/penguins.csv")["species"]) > 0.97
    assert np.mean(names["species"] == written["species"]) > 0.97
    score = names["net"].score(names["test"], names["test"]["body_mass_g"])
    assert score == pytest.approx(quoted_score("tables"), abs=0.02)

    net = layerwise.load("arrays.pkl")
    assert_learned(net, calls=1)
    assert np.load("y.npy") == pytest.approx(net.predict(DATA["x"]), abs=1e-5)
    assert Path("arrays.safetensors").stat().st_size


def test_data():
    names = run("data")[-1]
    assert_learned(names["net"], calls=1)
    with h5py.File("out.h5") as file:
        assert file["y"][:] == pytest.approx(names["net"].predict(DATA["x"]), abs=1e-5)


def test_recordings():
    names = run("recordings")[-1]
    assert np.mean((names["outputs"] - DATA["y"][2:-1]) ** 2) < 0.25 * DATA["y"].var()
    assert names["first"] == pytest.approx(
        names["effect"].predict(DATA["x"][None])[0, :10], abs=1e-5
    )


def test_layers():
    built, _, with_heads, with_own_loss = run("layers")
    assert built["classifier"].predict_proba(np.zeros((2, 28, 28, 1))).shape == (2, 10)
    assert built["regressor"].predict(np.zeros((2, 5, 8))).shape == (2, 5, 2)
    assert built["autoencoder"].encode(np.zeros((2, 784))).shape == (2, 30)
    assert_learned(with_heads["net"], calls=2)
    assert_learned(with_own_loss["net"], calls=1)


def test_training():
    names = run("training")[-1]
    assert names["net"].score(DATA["vx"], DATA["vy"]) > 0.95
    score = names["reader"].score(names["pixels"][1200:], names["digits"][1200:])
    assert score == pytest.approx(quoted_score("training"), abs=0.02)
    assert {path.stem for path in Path().glob("*.png")} == {"history", "filters"}
    logged = EventAccumulator("runs/first").Reload().Scalars("loss")
    assert [event.step for event in logged] == [1, 2, 3]


def test_growing():
    names = run("growing")[-1]
    assert names["net"].score(DATA["vx"], DATA["vy"]) > 0.95
    assert 0.8 < np.mean((names["lower"] <= DATA["vy"]) & (DATA["vy"] <= names["upper"])) < 0.98
    assert (names["std"] > 0).all()


def test_memory(capsys):
    plan = run("memory")[-1]["plan"]  # A plan makes no weights.
    assert "5 hid5" in capsys.readouterr().out
    assert plan.peak_bytes <= 2**30
    assert Path("plan.png").stat().st_size


def test_progress():
    names = run("progress")[-1]
    net = names["net"]
    assert_learned(net, calls=2)
    assert names["outputs"].detach().numpy() == pytest.approx(net.predict(DATA["x"]), abs=1e-5)
    assert Path("net.safetensors").stat().st_size and Path("net.onnx").stat().st_size
    assert run("progress")[-1]["net"].history == net.history  # Down to the seconds.


def test_optimizer():
    names = run("optimizer")[-1]
    x, y = torch.from_numpy(names["x"]), torch.from_numpy(names["y"])
    assert torch.nn.functional.mse_loss(names["module"](x), y) < y.var()
    assert sum(next(layer.parameters()).requires_grad for layer in names["stack"]) == 1


def test_sklearn():
    names = run("sklearn")[-1]
    assert names["search"].best_score_ > 0.9
    assert isinstance(names["net"], layerwise.Classifier)
    assert names["ensemble"].score(*names["load_diabetes"](return_X_y=True)) > 0.45


def test_theanets():
    assert_learned(run("theanets")[-1]["net"], calls=1)
    old, new = (layerwise.load(path).find(1, "w") for path in ("old.pkl.gz", "new.pkl"))
    assert np.array_equal(old.get_value(), new.get_value())


@pytest.mark.parametrize("page", PAGES)
def test_no_block_is_left_out(page):
    """A block is run by the test that is named for its page, or else it is listed in NOT_RUN."""
    found = blocks(page)
    openings = PAGES[page].count("::") - len(re.findall(f"(?:{PROSE_DIRECTIVES})::", PAGES[page]))
    assert len(found) == openings and ">>>" not in PAGES[page]
    assert not any(block.is_run for block in found) or f"test_{page.lower()}" in globals()
    left_out = [block.text for block in found if not block.is_run]
    for text, start in zip(left_out, NOT_RUN.get(page, []), strict=True):
        assert text.startswith(start)


def test_the_pages_and_files_that_are_named_exist():
    pages = re.findall(r"docs/(\w+)\.rst|manual's page on (\w+)", PAGES["README"])
    assert {"".join(page) for page in pages} <= set(PAGES)
    for name in re.findall(r"benchmarks\.(\w+)", "".join(PAGES.values())):
        assert (ROOT / f"benchmarks/{name}.py").is_file()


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
    (readme,) = (block.text for block in blocks("README") if block.language == "python")
    assert REFERENCE_NET in readme
    for program in example, readme:
        calls = [x for x in ast.walk(ast.parse(program)) if isinstance(x, ast.Call)]
        calls = [x for x in calls if getattr(x.func, "attr", None) in ("pretrain", "finetune")]
        assert len(calls) == 2
        given = {word.arg for call in calls for word in call.keywords}
        assert given <= {"algo", "save_progress", "resume", None}  # The last is for saving.
