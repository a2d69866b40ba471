"""NVTX ranges, seen by recording the real calls."""

import gc
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import compile_explorer as ce
from tests.models import DEVICE, CountingBackend
from tests.runtime.blocks import Block, rows, stack, states

nvtx = pytest.importorskip("nvtx")


@pytest.fixture
def calls(monkeypatch):
    """Each range as "+name" when it opens and "-name" when it closes."""
    recorded, pushed = [], []
    push, pop, start, end = nvtx.push_range, nvtx.pop_range, nvtx.start_range, nvtx.end_range

    def push_range(name):
        pushed.append(name)
        recorded.append(f"+{name}")
        push(name)

    def pop_range():
        recorded.append(f"-{pushed.pop()}")
        pop()

    def start_range(name):
        recorded.append(f"+{name}")
        return name, start(name)

    def end_range(started):
        recorded.append(f"-{started[0]}")
        end(started[1])

    for function in (push_range, pop_range, start_range, end_range):
        monkeypatch.setattr(nvtx, function.__name__, function)
    return recorded


def around(name, *inside):
    return [f"+{name}", *inside, f"-{name}"]


FORWARD = [*around("layers.0"), *around("layers.1")]
BACKWARD = [*around("layers.1 backward"), *around("layers.0 backward")]


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor", "thunder"])
def test_each_region_has_a_range_forward_and_backward_inside_the_steps(backend, calls):
    model, x = stack(depth=2).to(DEVICE), rows().to(DEVICE)
    expected = model(x)
    applied = ce.apply(model, ce.Plan.regional(backend=backend, nvtx=True, fullgraph=True))
    with applied.step():
        output = model(x)
        output.sum().backward()
    assert_close(output, expected)
    assert calls == around("step", *FORWARD, *BACKWARD)
    assert states(applied) == {"compiled": 1, "reused": 1}


def test_a_call_of_the_model_is_a_step_and_only_regions_that_ask_get_a_range(calls):
    model, backend = stack(), CountingBackend()
    ce.apply(model, ce.Plan.regional(backend=backend, nvtx=True).compile("layers.2", backend=backend))
    with torch.no_grad():
        model(rows()), model(rows())
    assert calls == 2 * around("step", *FORWARD)
    assert backend.calls == 6


def test_ranges_balance_when_a_forward_raises(calls):
    model = stack(depth=2)
    ce.apply(model, ce.Plan.regional(backend="eager", nvtx=True))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(rows(width=5))
    assert calls == around("step", *around("layers.0"))


def test_ranges_balance_when_a_backward_raises(calls):
    class SpoilsItsGradient(Block):
        def forward(self, x):
            return self.linear(x).exp().add_(1) * 2

    model = stack(SpoilsItsGradient, 2)
    ce.apply(model, ce.Plan.regional(backend="eager", nvtx=True))
    loss = model(rows()).sum()
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()
    gc.collect()
    assert calls == [*around("step", *FORWARD), *around("layers.1 backward")]


def test_thunder_marks_single_operations_where_torch_can_and_else_says_so(monkeypatch):
    pushed = []
    push = torch.cuda.nvtx.range_push
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", lambda name: pushed.append(name) or push(name))
    model = stack(depth=2).to(DEVICE)
    applied = ce.apply(model, ce.Plan.regional(backend="thunder", nvtx=True))
    model(rows().to(DEVICE))
    assert states(applied) == {"compiled": 1, "reused": 1}
    is_cuda_build = torch.version.cuda is not None
    assert any("linear" in name for name in pushed) == is_cuda_build
    assert any("CUDA build" in note for note in applied.status()["layers.0"].notes) != is_cuda_build


@pytest.mark.slow
def test_without_the_package_only_a_plan_with_ranges_is_refused():
    program = """
import sys
sys.modules["nvtx"] = None
import pytest, torch, compile_explorer as ce, compile_explorer.cli.main
model = torch.nn.Linear(2, 2)
ce.measure, ce.nsys_command, ce.monitor
with ce.apply(model, ce.Plan.full(backend="eager")):
    model(torch.ones(2))
with pytest.raises(ce.errors.BackendError, match="pip install nvtx"):
    ce.apply(model, ce.Plan.full(backend="eager", nvtx=True))
assert ce.applied_to(model) is None
"""
    subprocess.run([sys.executable, "-c", program], check=True)
