import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import FileError
from compile_explorer.trials import nsys
from compile_explorer.worker.jobs.replay_job import REPEATS
from tests.planted import waiting_workload
from tests.toys import stack_workload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Stands where nsys would, and runs what follows its options.
LAUNCHER = '#!/bin/sh\nshift\nwhile [ "${1#--}" != "$1" ]; do shift; done\nexec "$@" --json\n'


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
@pytest.mark.slow
def test_a_shell_runs_the_command_on_a_model_from_a_notebook(tmp_path):
    class Local(nn.Linear):
        pass

    model = nn.Sequential(Local(8, 8), Local(8, 8)).to(DEVICE)
    folder = tmp_path / "a b'\"; touch x $(touch y) `touch z` 100%p"
    workload = ce.Workload(model, torch.ones(8, device=DEVICE), "train", loss=lambda output: output.sum())
    command = ce.nsys_command(workload, ce.Plan.regional(backend=lambda graph, inputs: graph), folder)
    assert f"--output={str(folder).replace('%', '%%')}/report" in shlex.split(command)

    (tmp_path / "nsys").write_text(LAUNCHER)
    (tmp_path / "nsys").chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join([str(Path(ce.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]),
    }
    output = subprocess.check_output(command, shell=True, cwd=tmp_path, env=environment)
    assert [region["state"] for region in json.loads(output)["regions"].values()] == ["compiled", "compiled"]
    assert set(tmp_path.iterdir()) == {folder, tmp_path / "nsys"}


@pytest.mark.parametrize(
    ("plan", "step"),
    [(ce.Plan.regional(backend="eager"), ["step", "0", "1", "2"]), (ce.Plan(), ["step"])],
)
def test_the_recorded_steps_have_nvtx_ranges(tmp_path, monkeypatch, plan, step):
    import nvtx

    pushed, push = [], nvtx.push_range
    monkeypatch.setattr(nvtx, "push_range", lambda name: (pushed.append(name), push(name)))
    ce.nsys_command(waiting_workload(), plan, tmp_path)
    nsys.replay(tmp_path, lambda event: None)
    assert pushed[pushed.index("steady steps") + 1 :] == step * REPEATS


def test_a_linked_plan_is_replayed_linked(tmp_path, monkeypatch):
    import nvtx

    pushed = []
    monkeypatch.setattr(nvtx, "push_range", pushed.append)
    monkeypatch.setattr(nvtx, "pop_range", lambda: None)
    ce.nsys_command(stack_workload(), ce.Plan.linked(backend="eager"), tmp_path)
    statuses = nsys.replay(tmp_path, lambda event: None).values()
    assert {(status.ran_compiled, status.notes) for status in statuses} == {(True, ())}
    assert pushed == ["steady steps", *["step"] * REPEATS]


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE != "cuda" or not shutil.which("nsys"), reason="needs CUDA and Nsight Systems")
def test_nsight_systems_writes_a_report(tmp_path):
    workload = ce.Workload(
        nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).cuda(), torch.ones(8, device="cuda")
    )
    subprocess.run(
        ce.nsys_command(workload, ce.Plan.regional(backend="aot_eager"), tmp_path), shell=True, check=True
    )
    assert list(tmp_path.glob("report.*"))


def test_on_cuda_only_the_steady_steps_are_captured():
    assert "--capture-range=cudaProfilerApi" in nsys.nsys_arguments(Path("run"), torch.device("cuda"))
    assert "--capture-range=cudaProfilerApi" not in nsys.nsys_arguments(Path("run"), torch.device("cpu"))


def test_windows_gets_powershell_quotes():
    assert nsys.quoted(["nsys", r"C:\it's $HOME’"], "win32") == r"& 'nsys' 'C:\it''s $HOME’’'"


def test_a_folder_that_cannot_be_used_is_refused(tmp_path):
    (tmp_path / "file").write_text("kept")
    with pytest.raises(FileError, match="Cannot write into"):
        ce.nsys_command(waiting_workload(), ce.Plan(), tmp_path / "file")
    with pytest.raises(FileError, match="Cannot read"):
        nsys.replay(tmp_path, print)
