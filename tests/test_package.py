"""An installed copy does the main job from outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
ALONE = ["--no-deps", "--no-build-isolation"]

MAIN_JOB = """
import os, pathlib, sys
sys.modules.update(dict.fromkeys(["thunder", "ray", "jupyterlab", "accelerate", "peft"]))  # No extras.
import compile_explorer as ce

home = pathlib.Path(ce.__file__).parent
assert home.parent == pathlib.Path(os.environ["PYTHONPATH"])
with ce.explore(plan=ce.Plan.regional(backend="aot_eager")) as ex:
    ex._shown()  # It builds the widgets, from the front end's files.
    ex.run(sampling_s=0.1, warm_compile=False)
    result = ex.wait()
assert result.matches_eager and all(status.ran_compiled for status in result.regions.values())
"""


def built_wheel(folder):
    subprocess.run([*PIP, "wheel", *ALONE, "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def git_address(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, git_address])
@pytest.mark.slow
def test_an_installed_copy_explores_a_model(source, tmp_path):
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", *ALONE, "--target", site, source(tmp_path)], check=True)
    front_end = Path("compile_explorer", "ui", "widgets", "front_end")
    assert {file.name for file in (site / front_end).iterdir()} == {
        file.name for file in (ROOT / front_end).iterdir()
    }
    assert list(site.glob("bin/compile-explorer*"))
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", MAIN_JOB], cwd=tmp_path, env=environment, check=True)


@pytest.mark.slow
def test_a_training_script_loads_no_front_end():
    program = """
import sys, torch, compile_explorer as ce
model = torch.nn.Linear(2, 2)
with ce.apply(model, ce.Plan.full(backend="eager")):
    model(torch.ones(2))
ce.measure, ce.recipes.load
assert not {"ipywidgets", "anywidget", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_the_first_use_of_a_name_draws_no_random_number_of_the_users():
    program = "import random, compile_explorer as ce; s = random.getstate(); ce.measure; assert s == random.getstate()"
    subprocess.run([sys.executable, "-c", program], check=True)
