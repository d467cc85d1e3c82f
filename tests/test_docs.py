"""The manual's code runs, page by page. Its pages take the names below as given."""

import re
import shlex
import shutil
import textwrap
from pathlib import Path

import h5py
import matplotlib
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import layerwise
from layerwise.cli import main
from layerwise.progress import StageProgress

from .helpers import classification, ignore_advice, regression

pytestmark = ignore_advice
matplotlib.use("agg")

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in (ROOT / "README.rst", *sorted(ROOT.glob("docs/*.rst")))}
REFERENCE_NET = "[8192, 8192, 4096, 2730, 2048, 1025, 1025]"


def blocks(page, language):
    found = re.findall(
        rf"\.\. code:: {language}\n((?:\n| {{4}}.*\n)+)", PAGES[page].read_text("utf-8")
    )
    return [textwrap.dedent(block).strip() for block in found]


@pytest.fixture
def given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (x, y), (vx, vy), layers = regression(), regression(20, seed=1), [6, 9, 8, 3]
    with h5py.File("d.h5", "w") as file:
        file["x"], file["y"] = x, y
    shutil.copy(ROOT / "tests/data/theanets/pickles/0.7.3-py2-classifier.pkl.gz", "old.pkl.gz")
    frame = (
        pd.DataFrame(x)
        .add_prefix("c")
        .assign(kind=[["cat", "dog", "eel"][n] for n in classification()[1]])
    )
    net = layerwise.Regressor(layers, device="cpu").finetune((x, y), epochs=1)
    train, valid, module, n, out = (x, y), (vx, vy), torch.nn.Linear(6, 3), 6, 3
    loader, images = (
        [tuple(map(torch.from_numpy, train))],
        regression(20, 64)[0].reshape(20, 1, 8, 8),
    )
    yield locals() | {
        "layerwise": layerwise,
        "torch": torch,
        "h5py": h5py,
        "labels": list(range(10)) * 2,
    }
    pyplot.close("all")


def run(page, names):
    for block in blocks(page, "python"):
        exec(compile(block.replace(REFERENCE_NET, "layers"), PAGES[page], "exec"), names)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page not in ("tutorial", "plots")]
)
def test_a_pages_code_runs(page, given, monkeypatch):
    monkeypatch.setattr(StageProgress, "has_ended", lambda self, options: self.epochs > 0)
    before = dict(given)
    run(page, given)
    made = [value for name, value in given.items() if value is not before.get(name)]
    assert len(made) > 1 or len(given["net"].history) > 1  # exec adds one name of its own.


def test_the_tutorial_stands_alone_and_learns(given):
    run("tutorial", names := {})
    assert layerwise.load("net.pkl").score(*names["test"]) > 0.96
    assert names["classifier"].history[-1]["valid"]["acc"] > 0.95
    assert Path("history.png").stat().st_size


def test_the_callback_logs_to_tensorboard(given):
    run("plots", given)
    logged = EventAccumulator("runs/first").Reload().Scalars("loss/valid")
    expected = [row["valid"]["loss"] for row in given["net"].history[1:]]
    assert [event.step for event in logged] == [2, 3]
    assert [event.value for event in logged] == pytest.approx(expected)


def test_the_commands_run(given):
    lines = [line for block in blocks("command", "console") for line in block.splitlines()]
    assert [main(shlex.split(line)[2:]) for line in lines] == [0] * 5
