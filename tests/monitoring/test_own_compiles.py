"""What the program compiles by itself."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import compile_explorer as ce
from compile_explorer.errors import ExplorerWarning
from tests.models import CountingBackend, build, tokens
from tests.monitoring.loops import EAGER_BACKEND, states, train
from tests.toys import Block, rows, stack


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = stack()

    def forward(self, x):
        return self.layers(x)


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    torch.compiler.reset()


def in_place(module, backend):
    module.compile(backend=backend)
    return module


def its_forward(module, backend):
    module.forward = torch.compile(module.forward, backend=backend)
    return module


WAYS = [in_place, its_forward, lambda module, backend: torch.compile(module, backend=backend)]


@pytest.mark.parametrize("compile_it", WAYS)
def test_a_compiled_model_shows_its_own_graphs_and_a_switch_replaces_them(compile_it):
    backend = CountingBackend()
    model = compile_it(Net(), backend)
    with ce.monitor(model) as monitor:
        losses = train(model, (4, 4, 6))
        status = monitor.status()[""]
        assert (status.state, status.calls, status.eager_calls, len(status.graphs)) == ("compiled", 3, 0, 2)
        assert [len(step.compiles) for step in monitor.steps] == [1, 0, 1]
        assert "was not given" not in repr(monitor)
        assert "changed from 4 to 6" in monitor.steps[2].compiles[0].cause
        monitor.plan = EAGER_BACKEND
        train(model, [4])
        assert (backend.calls, [s.calls for s in monitor.status().values()]) == (3, [1] * 3)
        monitor.undo()
        train(model, [4])
        assert (backend.calls, monitor.status()[""].calls) == (4, 4)
    train(model, [4])
    assert (backend.calls, len(backend.graphs), len(monitor.steps)) == (5, 2, 5)
    assert_close(losses, train(Net(), (4, 4, 6)))


@torch.no_grad()
def test_layers_that_torch_leaves_eager_at_its_limit_are_named():
    model, backend = build("llama", num_hidden_layers=4), CountingBackend()
    for layer in model.model.layers:
        layer.compile(backend=backend)
    with torch._dynamo.config.patch(recompile_limit=2), ce.monitor(model) as monitor:
        model(tokens())
        model(tokens())
    assert states(monitor) == ["compiled", "compiled", "fell_back", "fell_back"]
    assert [status.eager_calls for status in monitor.status().values()] == [0, 0, 2, 2]
    assert all("recompile_limit" in status.reason for status in list(monitor.status().values())[2:])
    assert backend.calls == 4


def test_a_graph_break_has_its_line():
    class Breaks(Block):
        def forward(self, x):
            x = self.linear(x)
            torch._dynamo.graph_break()
            return x.tanh()

    model = in_place(Breaks(), "eager")
    with ce.monitor(model) as monitor:
        model(rows())
    assert (states(monitor), monitor.status()[""].breaks[0].source) == (
        ["partial"],
        "torch._dynamo.graph_break()",
    )


def test_graphs_from_before_the_monitor_are_not_taken_for_eager_calls():
    class Earlier(Block):
        def forward(self, x):
            return self.linear(x).sin()

    model = in_place(Earlier(), "eager")
    model(rows())
    with ce.monitor(model) as monitor:
        model(rows())
    status = monitor.status()[""]
    assert (status.state, status.eager_calls, len(monitor.steps)) == ("pending", 0, 1)
    assert "before the monitor opened" in status.reason


def test_what_is_compiled_after_the_monitor_opened_is_seen_too():
    model, backend = Net(), CountingBackend()
    with ce.monitor(model) as monitor:
        train(torch.compile(model, backend=backend), (4, 4))
        assert "forward() in test_own_compiles.py" in monitor.steps[0].compiles[0].path
        assert "1 of 1 ran compiled" in repr(monitor)
        assert "wrapper that the monitor was not given" in repr(monitor)
        model.layers[1].compile(backend=backend)
        train(model, (4, 4, 4))
        assert {path: status.state for path, status in monitor.status().items()} == {"layers.1": "compiled"}
    assert (len(monitor.steps), len(backend.graphs), backend.calls) == (5, 2, 5)


def test_the_users_apply_over_their_compile_leaves_no_gate_behind():
    model = in_place(Net(), "eager")
    compiled = model._compiled_call_impl
    with ce.monitor(model) as monitor:
        assert ce.Plan.from_model(model) == ce.Plan.full(backend="eager")
        with pytest.warns(ExplorerWarning, match="already holds"):
            applied = ce.apply(model, EAGER_BACKEND)
        train(model)
    applied.undo()
    assert (len(monitor.steps), model._compiled_call_impl) == (4, compiled)


@pytest.mark.parametrize("compile_it", WAYS[:2])
def test_a_compile_after_the_first_step_has_its_own_status_from_its_first_call(compile_it):
    model = Net()
    with ce.monitor(model) as monitor:
        train(model, [4])
        compile_it(model, "eager")
        train(model, [4])
    status = monitor.status()[""]
    assert (status.state, status.calls, status.graphs_built, len(monitor.steps)) == ("compiled", 1, 1, 2)


def test_a_recompiles_cause_is_what_changed_for_that_layer():
    model = Net()
    for layer in model.layers:
        layer.compile(backend="eager", dynamic=False)
    with ce.monitor(model) as monitor:
        train(model, (4, 6))
    causes = [status.recompiles[-1].cause for status in monitor.status().values() if status.recompiles]
    assert causes == ["the size of x in dimension 0 changed from 4 to 6"] * 2
