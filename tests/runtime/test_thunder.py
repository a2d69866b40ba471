"""Real lightning-thunder, on a GPU where there is one."""

import inspect
import subprocess
import sys

import pytest
import torch
from torch._dynamo.variables import higher_order_ops
from torch.testing import assert_close

import compile_explorer as ce
from compile_explorer.runtime import thunder as bridge
from tests.models import DEVICE, build, tokens
from tests.runtime.blocks import Block, rows, stack, states

pytestmark = pytest.mark.slow

CLOSE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.fixture
def thunder_functions(monkeypatch):
    """Every function that Thunder is asked to build."""
    thunder, built = bridge.load(), []
    jit = thunder.jit
    monkeypatch.setattr(
        thunder, "jit", lambda *args, **kwargs: built.append(jit(*args, **kwargs)) or built[-1]
    )
    return built


def outputs_and_gradients(model):
    model.zero_grad()
    batch = tokens().to(DEVICE)
    output = model(input_ids=batch, labels=batch)
    output.loss.backward()
    return output.logits, {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_alike_blocks_share_one_trace_and_give_eagers_outputs_and_gradients(name, thunder_functions):
    model = build(name, **{"n_layer" if name == "gpt2" else "num_hidden_layers": 3}).to(DEVICE)
    expected = outputs_and_gradients(model)
    applied = ce.apply(model, ce.Plan.regional(backend="thunder"))
    assert_close(outputs_and_gradients(model), expected, **CLOSE)
    assert states(applied) == {"compiled": 1, "reused": 2}
    thunder = bridge.load()
    assert {(thunder.cache_misses(f), thunder.cache_hits(f)) for f in thunder_functions} == {(1, 2)}
    path, status = applied.status().popitem()
    assert sum(split.startswith("thunder:") for split in status.splits) == len(thunder_functions)
    assert "torch" in status.executors
    assert "backward" in applied.artifacts(path)["Thunder trace"]
    kernels = applied.kernels(path)
    assert {kernel.direction for kernel in kernels} == {"forward", "backward"}
    products = [k for k in kernels if k.direction == "forward" and {"linear", "matmul"} & {*k.operations}]
    assert products
    assert all("transformers" in kernel.lines[0].file for kernel in products)


def test_thunder_runs_beside_inductor_in_one_model(thunder_functions):
    model, x = stack().to(DEVICE), rows().to(DEVICE)
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    applied = ce.apply(model, ce.Plan.regional(backend="inductor").compile("layers[-1]", backend="thunder"))
    assert_close(torch.autograd.grad(model(x).sum(), list(model.parameters())), expected, **CLOSE)
    assert [(s.backend, s.state) for s in applied.status().values()] == [
        ("inductor", "compiled"),
        ("inductor", "reused"),
        ("thunder", "compiled"),
    ]
    assert len(thunder_functions) == 1
    assert "Inductor code" in applied.artifacts("layers.0")


def test_status_shows_the_piece_that_thunder_hands_on():
    class Conditional(Block):
        def forward(self, x):
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.linear(x),)) + 1

    model, x = stack(Conditional, 2).to(DEVICE), rows().detach().to(DEVICE)
    with torch.no_grad():
        expected = model(x)
        applied = ce.apply(model, ce.Plan.regional(backend="thunder"))
        assert_close(model(x), expected, **CLOSE)
    status = applied.status()["layers.1"]
    assert {"torch", "inductor"} <= set(status.executors)
    assert [split.split(":")[0] for split in status.splits[:3]] == ["thunder", "inductor", "thunder"]
    assert status.splits[3].startswith("split because")


def test_a_new_shape_counts_as_compiling_though_thunder_does_it_inside_the_call():
    model = stack().to(DEVICE)
    applied = ce.apply(model, ce.Plan.regional(backend="thunder"))
    counts = []
    for count in (4, 4, 6, 7, 7):
        model(rows(count).to(DEVICE))
        counts.append(applied.compilations)
    assert counts == [1, 1, 2, 3, 3]
    assert all(status.ran_compiled for status in applied.status().values())


def test_a_custom_autograd_function_keeps_its_own_gradient():
    class Reverses(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 1

        @staticmethod
        def backward(context, gradient):
            return -3 * gradient

    class Uses(Block):
        def forward(self, x):
            return Reverses.apply(self.linear(x))

    model, x = stack(Uses, 2).to(DEVICE), rows().to(DEVICE)
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    applied = ce.apply(model, ce.Plan.regional(backend="thunder"))
    assert_close(torch.autograd.grad(model(x).sum(), list(model.parameters())), expected, **CLOSE)
    statuses = applied.status().values()
    # A region that fell back gives eager's gradient too, so only one cause may excuse that.
    if "args_tensor_mask" in inspect.getsource(higher_order_ops):
        assert states(applied) == {"compiled": 1, "reused": 1}
    else:  # Thunder 0.2.6 reads this argument of a traced Function, which newer torch does not pass.
        assert states(applied) == {"fell_back": 2}
        assert all("KeyError: 'args_tensor_mask'" in status.reason for status in statuses)


def test_no_bridge_outlives_the_import():
    program = """
import torch, torch._dynamo
from compile_explorer.runtime import thunder

def state():
    names = ("align_as", "align_to", "has_names", "refine_names", "rename")
    tensor = [vars(torch.Tensor).get(name) for name in names]
    return tensor, vars(torch.autograd.Function).get("apply"), torch._dynamo.config.use_lazy_graph_module

before = state()
thunder.load()
assert state() == before, state()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_without_thunder_the_reason_has_the_install_line(monkeypatch):
    monkeypatch.delitem(sys.modules, "thunder", raising=False)
    monkeypatch.setattr(sys, "path", [])
    found = ce.backends(DEVICE)["thunder"]
    assert not found.available
    assert "pip install lightning-thunder" in found.reason
    with pytest.raises(ce.ExplorerError, match="pip install lightning-thunder"):
        ce.apply(stack(), ce.Plan.regional(backend="thunder"))
