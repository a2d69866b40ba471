import logging

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close

import compile_explorer as ce
from tests.models import CountingBackend
from tests.runtime.blocks import Block, BreaksInChild, CountsItsCalls, Stack, rows, stack, states


def raises(graph, inputs):
    raise RuntimeError("no kernel for this")


def fails_when_run(graph, inputs):
    return lambda *args: raises(graph, args)


def our_log(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "compile_explorer"]


@pytest.mark.parametrize(
    "backend",
    [raises, fails_when_run, aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=raises)],
    ids=["forward", "running", "backward"],
)
@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
def test_a_failing_backend_gives_eagers_result_with_side_effects_once(backend, caplog):
    model, reference = stack(CountsItsCalls), stack(CountsItsCalls)
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    for each in (model, reference):
        with caplog.at_level(logging.WARNING):
            each(rows()).sum().backward()
            each(rows()).sum().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
    assert [layer.calls for layer in model.layers] == [2, 2, 2]
    assert states(applied) == {"fell_back": 3}
    assert all("RuntimeError: no kernel for this" in status.reason for status in applied.status().values())
    [message] = our_log(caplog)
    assert "layers.0" in message


def test_a_failure_after_a_graph_break_repeats_no_side_effect():
    class Logs(BreaksInChild):
        def forward(self, x):
            seen.append(self.index)
            return super().forward(x)

    def fails_on_cos(graph, inputs):
        return raises(graph, inputs) if "cos" in graph.code else graph.forward

    seen, model = [], stack(Logs)
    expected = model(rows())
    applied = ce.apply(model, ce.Plan.regional(backend=fails_on_cos))
    assert_close(model(rows()), expected)
    assert seen == [0, 1, 2, 0, 1, 2]
    assert states(applied) == {"fell_back": 3}


def test_fullgraph_on_a_block_with_a_break_falls_back_with_the_line():
    model, backend = stack(BreaksInChild), CountingBackend()
    expected = model(rows())
    applied = ce.apply(model, ce.Plan.regional(backend=backend, fullgraph=True))
    assert_close(model(rows()), expected)
    assert backend.calls == 0
    assert states(applied) == {"fell_back": 3}
    assert "graph break at" in applied.status()["layers.0"].reason
    assert "blocks.py:" in applied.status()["layers.0"].reason


def test_on_error_raise_names_the_layer_each_time():
    model = stack()
    ce.apply(model, ce.Plan().compile("layers.1", backend=raises, on_error="raise"))
    for _ in range(2):
        with pytest.raises(ce.ExplorerError, match=r"'layers\.1'.*no kernel for this"):
            model(rows())


class Validates(Block):
    def forward(self, x):
        if x.shape[-1] != 8:
            raise ValueError("eight columns, please")
        return self.linear(x)


@pytest.mark.parametrize("settings", [{}, {"fullgraph": True}, {"on_error": "raise"}], ids=str)
@pytest.mark.parametrize("block", [Block, Validates])
def test_a_bad_input_raises_the_users_error_and_the_next_good_call_is_compiled(block, settings, caplog):
    model, backend = stack(block), CountingBackend()
    with pytest.raises((RuntimeError, ValueError)) as eager:
        model(rows(width=5))
    applied = ce.apply(model, ce.Plan.regional(backend=backend, recompile_limit=1, **settings))
    for _ in range(2):
        with pytest.raises(eager.type) as compiled:
            model(rows(width=5))
        assert (compiled.type, str(compiled.value)) == (eager.type, str(eager.value))
    assert states(applied) == {"pending": 3}
    model(rows())
    assert (len(backend.graphs), backend.calls) == (1, 3)
    assert states(applied) == {"compiled": 1, "reused": 2}
    assert our_log(caplog) == []


def test_bad_data_inside_a_running_graph_is_the_users_error():
    model, backend = nn.Embedding(4, 8), CountingBackend("aot_eager")
    applied = ce.apply(model, ce.Plan.full(backend=backend))
    with pytest.raises(IndexError):
        model(torch.tensor([9]))
    model(torch.tensor([1]))
    assert backend.calls == 2
    assert states(applied) == {"compiled": 1}


@pytest.mark.parametrize("when", ["compiling", "running"])
@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (torch.OutOfMemoryError, "CUDA out of memory"),
        (RuntimeError, "MPS backend out of memory"),
        (RuntimeError, "DefaultCPUAllocator: can't allocate memory"),
    ],
)
def test_out_of_memory_is_raised_as_it_is(when, kind, message):
    full = [True]

    def allocate(now):
        if now == when and full:
            raise kind(message)

    def backend(graph, inputs):
        allocate("compiling")
        return lambda *args: allocate("running") or graph.forward(*args)

    model = stack()
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    with pytest.raises(kind, match=message):
        model(rows())
    full.clear()
    model(rows())
    assert states(applied) == {"compiled": 1, "reused": 2}


class Accumulates(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.total.add_(1)
        return x + self.total


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("block", [Accumulates, lambda: nn.BatchNorm1d(8, momentum=0.5)])
def test_a_graph_that_fails_after_writing_is_raised_once_and_never_run_twice(block, mode):
    def fails_at_the_end(graph, inputs):
        return lambda *args: raises(graph, graph.forward(*args))

    model, reference = Stack([block()]), Stack([block()])
    applied = ce.apply(model, ce.Plan().compile("layers", backend=fails_at_the_end))
    with mode():
        with pytest.raises(RuntimeError, match="no kernel"):
            model(rows())
        reference(rows())
        assert_close(model(rows()), reference(rows()))
    assert_close(model.state_dict(), reference.state_dict())
    assert states(applied) == {"fell_back": 1}


def test_the_users_suppress_errors_does_not_hide_a_failure():
    model = stack()
    applied = ce.apply(model, ce.Plan.regional(backend=raises))
    with torch._dynamo.config.patch(suppress_errors=True):
        model(rows())
    assert states(applied) == {"fell_back": 3}
