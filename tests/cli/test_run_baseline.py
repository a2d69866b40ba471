"""`run --save` and `--baseline`, on a script that its environment edits."""

import json
import shutil
from pathlib import Path

import pytest

from tests.forked import run_script

pytestmark = pytest.mark.slow
TRAIN = """
import sys, torch
from torch import nn

steps, *flaws = sys.argv[1:]

class Block(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        if "break" in flaws:
            print(end="")
        return x.tanh()

def squared(output):
    output = output * output
    if "loss-break" in flaws:
        print(end="")
    return output + 1

def loss(output):
    return squared(output.sin()).mean()

model = nn.Sequential(Block(8, 8), Block(8, 8))
for block in model[: 0 if "planned" in flaws else 1 if "fewer" in flaws else 2]:
    block.compile(backend="eager", dynamic=False)
if "eager-loss" not in flaws:
    loss = torch.compile(loss, backend="eager")
for step in range(int(steps)):
    x = torch.ones(2 + step * ("growing" in flaws), 8, requires_grad=True)
    model(x[None] if "ranks" in flaws and step else x).sum().backward()
    loss(torch.ones(2, 8))
sys.exit(7 if "fail" in flaws else 0)
"""
SAVE, GUARD = "--save ok.json train.py", "--baseline ok.json train.py"


def run(folder, words, code=0):
    """Gives what it printed."""
    if not (folder / "train.py").exists():
        (folder / "train.py").write_text(TRAIN)
    (folder / "start.py").write_text(
        f"import sys\nfrom compile_explorer.cli.main import main\nsys.argv[1:] = {['run', *words.split()]}\nmain()"
    )
    assert run_script(folder / "start.py") == code
    return (folder / "start.log").read_text()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first checkout")
    run(folder, f"{SAVE} 3")
    return folder / "ok.json"


@pytest.fixture
def folder(tmp_path, saved):
    shutil.copy(saved, tmp_path)
    return tmp_path


def test_another_folder_moved_lines_and_more_steps_are_no_regression(folder):
    (folder / "train.py").write_text("\n" * 9 + TRAIN)
    assert "Nothing is worse" in run(folder, f"{GUARD} 5")
    regions = json.loads((folder / "ok.json").read_text())["regions"]
    assert list(regions) == ["Sequential.0", "Sequential.1", "loss() in train.py"]


@pytest.mark.parametrize(
    ("flaws", "problems"),
    [
        ("break loss-break", ["graph break: Sequential.0 and 1 more: ", "graph break: loss() in train.py: "]),
        ("growing", ["more graphs: Sequential.0: It runs 3 graphs, and ran 1: the size of x"]),
        ("fewer eager-loss", ["left eager: Sequential.1: ", "left eager: loss() in train.py: "]),
    ],
)
def test_a_regression_exits_3_and_leaves_the_baseline(folder, saved, flaws, problems):
    said = run(folder, f"--save ok.json {GUARD} 3 {flaws}", code=3)
    assert [problem for problem in problems if problem not in said] == []
    assert (folder / "ok.json").read_text() == saved.read_text()


def test_a_mend_and_a_known_recompile_pass_but_not_another_in_its_place(tmp_path):
    run(tmp_path, f"{SAVE} 3 growing loss-break")
    run(tmp_path, f"{GUARD} 4 growing")
    assert "recompile: Sequential.0: x has 3 dimensions" in run(
        tmp_path, f"{GUARD} 2 ranks loss-break", code=3
    )


def test_a_plan_is_guarded_too(tmp_path):
    run(tmp_path, f"--plan linked --backend eager {SAVE} 2 planned")
    said = run(tmp_path, f"--plan regional --backend eager {GUARD} 2 planned", code=3)
    assert "not linked: Sequential: " in said


RECORDED = """
import sys, pytest, torch, compile_explorer as ce
from tests.runtime.recorder import install

class Block(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()

steps, *flaws = sys.argv[1:]

def refuses(is_backward):
    if "late" in flaws and step == 3:
        torch._inductor.cudagraph_utils.log_cudagraph_skip_and_bump_counter("skipping cudagraphs due to mutated inputs")
        return True
    return is_backward and "backward" in flaws

install(pytest.MonkeyPatch()).refuses = refuses
model = torch.nn.Sequential(Block(8, 8))
ce.apply(model, ce.Plan().compile("0", backend="cudagraphs", dynamic=True))
for step, rows in enumerate([2] * int(steps) + [3] * ("last-batch" in flaws)):
    model(torch.ones(rows, 8)).sum().backward()
"""


def test_a_lost_cuda_graph_is_a_regression_but_not_one_that_is_yet_to_be_recorded(tmp_path):
    (tmp_path / "train.py").write_text(RECORDED)
    run(tmp_path, f"{SAVE} 4")
    run(tmp_path, f"{GUARD} 4 last-batch")
    run(tmp_path, f"{GUARD} 2")
    assert "no CUDA graph: Sequential.0: Its backward replayed" in run(
        tmp_path, f"{GUARD} 4 backward", code=3
    )
    assert "no CUDA graph: Sequential.0: It replayed whole" in run(tmp_path, f"{GUARD} 4 late", code=3)


@pytest.mark.parametrize(("arguments", "code"), [("0", 3), ("1 break fail", 7)])
def test_a_run_without_a_step_or_one_that_fails_neither_passes_nor_is_saved(folder, arguments, code):
    run(folder, f"--save new.json {GUARD} {arguments}", code)
    assert not (folder / "new.json").exists()


def test_a_checks_baseline_is_neither_used_nor_replaced(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "diagnoses" / "ok.json", tmp_path)
    for words in (GUARD, SAVE):
        assert "is a check's baseline" in run(tmp_path, f"{words} 1 fail", code=2)
