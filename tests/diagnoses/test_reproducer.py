"""Each script runs in a process of its own, in which this package cannot be imported."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import compile_explorer as ce
from compile_explorer.errors import FileError
from tests.diagnoses.blocks import Plain, Printing, rows, stack, workload
from tests.diagnoses.test_blame import TwoFaced, keeping_weights
from tests.planted import refusing

RELU_BUG = "cpp.inject_relu_bug_TESTING_ONLY"
WITHOUT_US = """
import runpy, sys
sys.modules["compile_explorer"] = None
for script in sys.argv[1:]:
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as end:
        print("exit", end.code)
"""


def exit_codes(*scripts):
    """Starting torch is most of the cost, so one process runs them all."""
    command = [sys.executable, "-c", WITHOUT_US, *map(str, scripts)]
    environment = os.environ | {"PYTHONPATH": ""}
    ran = subprocess.run(
        command, capture_output=True, text=True, env=environment, cwd=scripts[0].parent, check=False
    )
    print(ran.stdout, ran.stderr)
    return [int(line.split()[1]) for line in ran.stdout.splitlines() if line.startswith("exit ")]


def mended(script, fault, cure):
    text = script.read_text()
    assert fault in text
    script.with_name("mended.py").write_text(text.replace(fault, cure))
    return script.with_name("mended.py")


class Rectified(Plain):
    def forward(self, x):
        return self.linear(x).relu()


class Checkpointed(Plain):
    def forward(self, x):
        return checkpoint(lambda y: self.linear(y).relu(), x.view(x.shape[0], -1), use_reentrant=False)


@pytest.mark.slow
def test_a_script_exits_1_while_its_fault_is_there_and_0_once_it_is_gone(tmp_path):
    plan = ce.Plan().compile("1", options={RELU_BUG: "accuracy"})
    found = ce.blame(workload(stack(Plain, Rectified)), plan, in_process=True)
    wrong = found.save_reproducer(tmp_path / "wrong")
    assert sorted(path.name for path in wrong.parent.iterdir()) == ["inputs.pt", "repro.py"]
    assert "sys.path" not in wrong.read_text()

    model = stack(Plain, Checkpointed)
    applied = ce.apply(model, ce.Plan().compile("1", dynamic=True, options={RELU_BUG: "compile_error"}))
    model(rows(3))
    failed = applied.save_reproducer("1", tmp_path / "failed")
    assert ": [0]},\n    weights_change=False" in failed.read_text()

    job = workload(stack(Plain), kind="train", loss=torch.sum)
    stale = ce.blame(job, ce.Plan.full(backend=keeping_weights()), in_process=True).save_reproducer(
        tmp_path / "stale"
    )

    scripts = [wrong, mended(wrong, '"accuracy"', "None"), failed, mended(failed, '"compile_error"', "None")]
    scripts += [stale, mended(stale, "weights_change=True", "weights_change=False")]
    assert exit_codes(*scripts) == [1, 0] * 3


def test_without_a_graph_that_shows_the_fault_it_says_why(tmp_path):
    plan = ce.Plan().compile("*", backend="eager", fullgraph=True)
    for kind, why in (
        (TwoFaced, "same compiled and uncompiled.*Dynamo's graph is"),
        (Plain, "no region is wrong"),
    ):
        with pytest.raises(FileError, match=why):
            ce.blame(workload(stack(kind)), plan, in_process=True).save_reproducer(tmp_path)
    applied = ce.apply(model := stack(Plain, Printing), plan)
    model(rows())
    for path, why in (
        ("0", "no graph of '0' has failed"),
        ("1", "before Dynamo had captured a graph.*print"),
    ):
        with pytest.raises(FileError, match=why):
            applied.save_reproducer(path, tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["repro.py", "inputs.pt"])
def test_it_replaces_an_earlier_reproducer_and_nothing_else(name, tmp_path):
    applied = ce.apply(model := nn.Linear(8, 8), ce.Plan.full(backend=refusing))
    model(rows())
    (tmp_path / name).write_text("mine")
    with pytest.raises(FileError, match="overwrite=True"):
        applied.save_reproducer("", tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}
    applied.save_reproducer("", tmp_path, overwrite=True)
    assert "no such kernel" in applied.save_reproducer("", tmp_path).read_text()
    assert any(torch.equal(saved, rows()) for saved in torch.load(tmp_path / "inputs.pt"))
