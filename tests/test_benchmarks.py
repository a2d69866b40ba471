"""The benchmarks' own checks. No test here looks at a time."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks import gpu_check, gpu_kit, gpu_trials
from benchmarks.pretrained import page as pretrained_page
from benchmarks.side_by_side import page
from benchmarks.side_by_side.contenders import CONTENDERS
from benchmarks.side_by_side.targets import TARGET_CASE, targets
from compile_explorer.protocol.user_code import is_installed
from compile_explorer.runtime.status import CudaGraphs, RegionStatus

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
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
    assert "| cuda-graphs | yes |" in gpu_check.table(report)


@pytest.mark.parametrize(
    ("graphs", "problem"),
    [
        (None, "no CUDA graph was tried"),
        (CudaGraphs(0, 0, 0, "It mutates an input."), "never replayed. It mutates an input."),
        (CudaGraphs(1, 9, 0, "Its backward did not."), "Its backward did not."),
    ],
)
def test_gpu_check_fails_where_cuda_graphs_did_not_replay(graphs, problem):
    def found(graphs):
        result = SimpleNamespace(
            matches_eager=True, regions={"0": RegionStatus("0", "compiled", cuda_graphs=graphs)}
        )
        return gpu_trials.problem(result, needs_replays=True)

    assert problem in found(graphs)
    assert found(CudaGraphs(1, 9, 0, "")) == ""


def test_a_part_that_outlasts_its_stage_is_stopped_and_fails():
    assert gpu_check.run_part("eager", dict(os.environ), 0.05) == {
        "passed": False,
        "summary": "stopped after 0 s",
    }


def test_only_the_wheels_that_are_missing_or_newer_come_out_of_the_kit(tmp_path, monkeypatch):
    folder = tmp_path / "{}.{}".format(*sys.version_info)
    folder.mkdir()
    for name, version in (("absent", "1.0"), ("pytest", "1.10"), ("nvtx", "99.0")):
        with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
    monkeypatch.setattr(gpu_kit, "KIT", tmp_path)
    gpu_kit.unpack(tmp_path)
    unpacked = sorted(gpu_kit.site_in(tmp_path).iterdir())
    assert [(path.stem, is_installed(str(path))) for path in unpacked] == [("absent", True), ("nvtx", True)]


@pytest.mark.parametrize(("contender", "compiled"), [("eager", 0), ("ours", 8)])
@pytest.mark.slow
def test_side_by_side_counts_the_layers_that_ran_compiled(contender, compiled, tmp_path):
    output = tmp_path / "figures.json"
    command = [sys.executable, "-m", "benchmarks.side_by_side.trial", "llama-8", contender, tmp_path, output]
    subprocess.run(command, cwd=ROOT, check=True)
    figures = json.loads(output.read_text())
    assert (figures["layers_compiled"], figures["layers"], figures["is_equal"]) == (compiled, 8, True)
    assert (figures["calls_compiled"], figures["calls"]) == (compiled, 8)
    assert f"| {compiled} of 8 | equal |" in page.row(contender, figures)


def level_figures():
    figures = {"first_call_s": 10, "warm_first_call_s": 1, "speedup": 1, "interval": [0.99, 1.01]}
    return dict.fromkeys(CONTENDERS, figures)


def test_a_missed_target_is_shown_as_missed():
    text = page.misses({TARGET_CASE: level_figures()})
    assert (text.count(", missed"), text.count("too close to tell")) == (4, 2)
    assert "Of the 9 targets" in text
    assert "3 are met" in text


def test_a_step_target_inside_the_interval_is_neither_met_nor_missed():
    assert "1.00× (0.98 to 1.02) for a target of 1×, too close to tell" in page.misses(
        {"bert": level_figures()}
    )


@pytest.mark.parametrize("contender", ["ours", "accelerate"])
def test_a_contender_that_failed_gives_no_ratio(contender):
    found = targets({"bert": level_figures() | {contender: {"error": "boom"}}, "vit": level_figures()})
    assert {target.case for target in found if "accelerate" in target.what} == {"vit"}


def test_the_page_keeps_its_own_text_between_the_parts_that_are_rewritten(tmp_path, monkeypatch):
    results = json.loads((ROOT / "docs" / "performance.json").read_text())
    (tmp_path / "docs" / "images").mkdir(parents=True)
    path, end = tmp_path / "docs" / "performance.md", "<!-- make bench: end -->\n"
    path.write_text(f"<!-- make bench: figures -->\n{end}## Method\n<!-- make bench: misses -->\n{end}")
    monkeypatch.setattr(page, "ROOT", tmp_path)
    page.write(results)
    figures, misses = path.read_text(encoding="utf-8").split("## Method")
    assert page.table(results) in figures
    assert page.misses(results) in misses


def test_the_table_for_a_gpu_hides_no_failure_wrong_output_or_eager_layer(tmp_path, monkeypatch):
    good = {"first_call_s": 2, "step_ms": 5, "eager_ms": 9, "is_equal": True, "machine": "a card"}
    good |= {"layers": 16, "layers_compiled": 16, "calls": 16, "calls_compiled": 16}
    half = good | {"layers_compiled": 8, "calls_compiled": 8}
    found = {"ours": good, "linked": good | {"is_equal": False}, "accelerate": half, "whole": {"error": "no"}}
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "gpu.md").write_text("<!-- make bench: figures -->\n<!-- make bench: end -->\n")
    monkeypatch.setattr(page, "ROOT", tmp_path)
    page.write_gpu({"1b-forward": found})
    row = "| 9.0 ms | 2.0 s, 5.0 ms | 2.0 s, **outputs differ** | 2.0 s, 5.0 ms (8 of 16 layers) | failed |"
    assert row in (tmp_path / "docs" / "gpu.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_every_test_that_gpu_check_names_is_found_with_only_what_the_kit_brings(tmp_path):
    for name in ("ipywidgets", "anywidget", "matplotlib", "diffusers", "peft", "onnxruntime", "ray"):
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError(__name__)")
    named = [test for tests in gpu_check.TESTS.values() for test in tests]
    command = [sys.executable, "-m", "pytest", "--collect-only", "-qq", *named]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)


def test_on_pretrained_models_a_wrong_or_eager_plan_misses_and_a_wrong_peer_sets_no_bar():
    def ratios(**changed):
        sound = {"is_equal": True, "speedup": 2, "first_call_s": 1}
        found = {name: sound | changed.get(name, {}) for name in ("eager", "whole", "tune")}
        return [ratio for _, _, ratio, _ in pretrained_page.targets({"minilm 8": found})]

    assert ratios(whole={"speedup": 4}) == [0.5]
    assert ratios(whole={"speedup": 4, "is_equal": False}) == [1]
    assert ratios(tune={"is_equal": False}) == ratios(tune={"problem": "It ran eager."}) == [0]
