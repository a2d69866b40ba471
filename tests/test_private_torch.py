"""Private torch API stays inside `torch_private`, so that a new torch can only break what is checked there."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "compile_explorer"


def private_torch_names(source):
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute):
            names.add(ast.unparse(node))
    return {
        name
        for name in names
        if name.startswith(("torch.", "nn.", "fx."))
        and any(map(is_private, name.partition("(")[0].split(".")))
    }


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_nothing_outside_torch_private_names_a_private_part_of_torch():
    files = [path for path in PACKAGE.rglob("*.py") if "torch_private" not in path.parts]
    found = {path: private_torch_names(path.read_text(encoding="utf-8")) for path in files}
    assert len(found) > 100
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "line",
    ["import torch._new", "from torch.fx._new import f", "from torch.fx import _new", "torch.cuda._new()"],
)
def test_each_way_to_name_one_is_found(line):
    assert private_torch_names(line)
    assert not private_torch_names(line.replace("_new", "new"))
