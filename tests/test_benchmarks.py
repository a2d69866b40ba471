"""The benchmarks' own checks. No test here looks at a time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.side_by_side import page
from benchmarks.side_by_side.contenders import CONTENDERS

ROOT = Path(__file__).parents[1]


def test_gpu_check_runs_without_widgets_or_network_and_adds_to_its_file(tmp_path):
    for name in ("ipywidgets", "anywidget", "matplotlib"):
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError(__name__)")
    output = tmp_path / "report.json"
    output.write_text('{"earlier": {"passed": true}}')
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--output", output, "cuda-graphs"]
    subprocess.run(
        command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}, check=True
    )
    report = json.loads(output.read_text())
    assert list(report) == ["earlier", "cuda-graphs"]
    assert report["cuda-graphs"]["passed"]
    assert "reduce-overhead" in json.dumps(report["cuda-graphs"]["result"])


@pytest.mark.parametrize(("contender", "compiled"), [("eager", 0), ("ours", 8)])
def test_side_by_side_counts_the_layers_that_ran_compiled(contender, compiled, tmp_path):
    output = tmp_path / "figures.json"
    command = [sys.executable, "-m", "benchmarks.side_by_side.trial", "llama-8", contender, tmp_path, output]
    subprocess.run(command, cwd=ROOT, check=True)
    figures = json.loads(output.read_text())
    assert (figures["layers_compiled"], figures["layers"], figures["is_equal"]) == (compiled, 8, True)
    assert f"| {compiled} of 8 | equal |" in page.row(contender, figures)


def test_a_missed_target_is_shown_as_missed():
    figures = {name: {"first_call_s": 10, "warm_first_call_s": 1, "speedup": 1} for name in CONTENDERS}
    table = page.targets({page.TARGET_CASE: figures})
    assert (table.count("**missed**"), table.count("| met |")) == (3, 2)
