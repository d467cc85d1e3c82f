"""What a type checker, an editor and help() show of the options."""

import inspect
import pydoc
import re
import textwrap
from pathlib import Path

import jedi
import pytest
import torch
from mypy import api

import layerwise
from layerwise.network.losses import OPTION_NAMES, LossKeywords
from layerwise.options.groups import OPTIONS
from layerwise.options.help import HELP
from tools.write_options import COPIES

from ..helpers import regression

ROOT = Path(__file__).parents[2]
CALLS = "pretrain", "finetune", "train", "itertrain"
START = "import layerwise, pathlib, torch\nnet, data = layerwise.Regressor([2, 2]), ()\n"

RIGHT = """\
net.pretrain(data, 0.1, subalgo="adam", betas=(0.9, 0.99), stage_options=[{"epochs": 1}, None])
net.pretrain(momentum=0.9).finetune(data, epochs=2, patience=None, offload=False).predict(data)
net.finetune(data, memory_budget="4GB", save_progress=pathlib.Path("p"), schedule=lambda n: 1.0)
net.train(data, optimize="sgd", max_updates=3, hidden_dropouts=0.1, monitors={"hid1": (0, 1)})
next(net.itertrain(data, callback=print, ratios=[4, 3], recompute="auto", learning_rate=1))
net.plan("layerwise", 100, memory_budget=2e9, dropout={"hid*": 0.1})
layerwise.Optimizer(torch.nn.Linear(2, 2), "adamw", lr=1e-3, offload="cpu")
layerwise.Classifier([2, 2], weight=2)
"""
WRONG = {
    "net.finetune(data, epohcs=2)": 'did you mean "epochs"',
    'net.pretrain(batch_size="x")': 'Argument "batch_size"',
    "net.train(data, offload=True)": 'Argument "offload"',
    "net.plan(momentun=0.9)": '"momentun"',
    "layerwise.Optimizer(torch.nn.Linear(2, 2), epochs=2)": '"epochs"',
    "layerwise.Regressor([2, 2], standardise=True)": '"standardise"',
}


@pytest.mark.parametrize("path", COPIES, ids=lambda path: path.name)
def test_the_written_copies_are_in_step(path):
    assert path.read_text("utf-8") == COPIES[path](), "run python -m tools.write_options"


def test_the_loss_keywords_are_in_step():
    assert tuple(LossKeywords.__annotations__) == OPTION_NAMES


def test_mypy_objects_to_the_wrong_calls_and_only_to_those(tmp_path, monkeypatch):
    lines = [*(START + RIGHT).splitlines(), *WRONG]
    (tmp_path / "script.py").write_text("\n".join(lines))
    # Reading torch's annotations would take a minute.
    skipped = "torch,torch.*,numpy,numpy.*,matplotlib.*,pandas.*,sklearn.*,tqdm.*"
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT}\nfollow_imports = silent\n"
        f"[mypy-{skipped}]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    monkeypatch.chdir(tmp_path)
    errors = re.findall(r"script.py:(\d+): error: (.*)", api.run(["script.py"])[0])
    found = {lines[int(number) - 1]: message for number, message in errors}
    assert list(found) == list(WRONG)
    assert all(words in found[line] for line, words in WRONG.items())


@pytest.mark.parametrize("call", [*CALLS, "plan"])
def test_jedi_completes_the_options(call, tmp_path, monkeypatch):
    monkeypatch.setattr(jedi.settings, "cache_directory", str(tmp_path))
    code, own = f"{START}net.{call}(data, ", jedi.InterpreterEnvironment()
    script = jedi.Script(code, project=jedi.Project(ROOT), environment=own)
    assert {f"{name}=" for name in OPTIONS} <= {each.name for each in script.complete()}
    notebook = jedi.Interpreter(f"net.{call}(0, epo", [{"net": layerwise.Regressor([2, 2])}])
    assert "epochs=" in [each.name for each in notebook.complete()]


@pytest.mark.parametrize("call", CALLS)
def test_help_explains_each_option(call):
    shown = " ".join(pydoc.render_doc(getattr(layerwise.Classifier([2, 2]), call)).split())
    for name in OPTIONS:
        assert len(HELP[name].split()) > 2, name
        assert re.search(f"``{name}=.{{1,60}} {re.escape(HELP[name])}", shown), name
    assert f"``patience={10 if call in ('pretrain', 'finetune') else 5}``" in shown


@pytest.mark.parametrize("name", [*CALLS, "plan", "__init__", "Optimizer"])
def test_the_example_in_help_runs(name):
    text = inspect.getdoc(getattr(layerwise if name == "Optimizer" else layerwise.Regressor, name))
    example = re.search(r"Example::\n\n((?: {4}.*\n?)+)", text)[1]
    (x, y), module = regression(400), torch.nn.Linear(6, 3)
    names = {"layerwise": layerwise, "torch": torch, "x": x, "y": y, "module": module}
    before = module.weight.detach().clone()
    exec(textwrap.dedent(example), names := names | {"loader": [map(torch.from_numpy, (x, y))]})
    if name == "Optimizer":
        assert not torch.equal(module.weight, before)
    elif name in CALLS:
        assert names["net"].history[-1]["train"]["loss"] < names["net"].history[0]["train"]["loss"]
    else:
        assert isinstance(names["net"], layerwise.Regressor)
