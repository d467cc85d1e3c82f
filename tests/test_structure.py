"""Properties of the source that keep it readable."""

import ast
import importlib
from pathlib import Path

import pytest

import layerwise

PACKAGE = Path(layerwise.__file__).parent
TREES = {path: ast.parse(path.read_text("utf-8")) for path in sorted(PACKAGE.rglob("*.py"))}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def names_defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", None)


def foreign_private_names(tree, ours):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root = ast.unparse(node).partition(".")[0]
            if is_private(node.attr) and (node.attr not in ours or root in ("torch", "nn")):
                yield node.attr
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from filter(is_private, [*node.module.split("."), *(x.name for x in node.names)])


def test_private_names_of_torch_stand_in_one_module():
    internals = PACKAGE / "backend/torch_internals.py"
    ours = {name for tree in TREES.values() for name in names_defined_in(tree)}
    ours |= {"_replace", "_asdict", "_fields", "_option_string_actions"}  # The standard library's.
    found = {path: set(foreign_private_names(tree, ours)) for path, tree in TREES.items()}
    assert {"_C", "_backward_hooks", "_pytree"} <= found.pop(internals)
    assert {path.name: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize("name", ["network.parameters.Parameter", "planning.plan.Plan"])
def test_what_the_reference_lists_keeps_its_path(name):
    module, _, kind = f"layerwise.{name}".rpartition(".")
    net = layerwise.Regressor([2, 2])
    made = net.plan() if kind == "Plan" else net.params[0]
    assert type(made) is getattr(importlib.import_module(module), kind)


def test_the_tests_mirror_the_parts():
    parts = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert {path.parent.name for path in Path(__file__).parent.glob("*/test_*.py")} <= parts
