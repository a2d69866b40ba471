import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import compile_explorer as ce
from tests.models import CountingBackend, build, tokens
from tests.runtime import blocks
from tests.runtime.blocks import Block, Breaks, BreaksInChild, Stack, rows, stack, states


def line_of(text, owner):
    lines, first = inspect.getsourcelines(owner)
    return first + next(number for number, line in enumerate(lines) if text in line)


def test_a_module_that_is_never_called_stays_pending():
    model, backend = stack(), CountingBackend()
    model.unused = Block()
    applied = ce.apply(model, ce.Plan().compile(":Block", backend=backend))
    assert states(applied) == {"pending": 4}
    model(rows())
    assert backend.calls == 3
    assert (applied.status()["unused"].state, applied.status()["unused"].calls) == ("pending", 0)


def test_a_break_inside_a_child_gives_its_file_line_and_cause_for_every_region():
    model, backend = stack(BreaksInChild), CountingBackend()
    expected = model(rows())
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    assert_close(model(rows()), expected)
    assert backend.calls == 3 * len(backend.graphs) > 3
    for status in applied.status().values():
        assert status.state == "partial"
        [found] = status.breaks
        assert (found.file, found.line) == (blocks.__file__, line_of("graph_break()", Breaks))
        assert "graph_break" in found.cause
        assert found.source == "torch._dynamo.graph_break()"
        assert f"blocks.py:{found.line}" in status.reason


@pytest.mark.parametrize("breaking", [0, 1])
@pytest.mark.parametrize("block", [BreaksInChild, lambda index: nn.Sequential(nn.Linear(8, 8), Breaks())])
def test_beside_a_region_that_breaks_only_those_that_run_in_pieces_are_partial(block, breaking):
    model, backend = stack(block), CountingBackend()
    for index, child in enumerate(module for module in model.modules() if isinstance(module, Breaks)):
        child.enabled = index == breaking
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    model(rows()), model(rows())
    for index, (layer, status) in enumerate(zip(model.layers, applied.status().values(), strict=True)):
        before = backend.calls
        layer(rows())
        assert (status.state == "partial") == (backend.calls - before > 1)
        # Later siblings may pass the guards of its pieces, and then run those.
        assert index > breaking or (status.state == "partial") == (index == breaking)


def test_a_break_in_a_loop_that_leaves_nothing_compiled_is_no_graph():
    class Loops(Block):
        def forward(self, x):
            for _ in range(2):
                x = x.sin()
                print(end="")
            return x

    model, backend = stack(Loops), CountingBackend()
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    model(rows())
    assert backend.calls == 0
    assert states(applied) == {"no_graph": 3}
    assert all(f"test_status.py:{line_of('print(', Loops)}" in s.reason for s in applied.status().values())


def test_a_call_without_tensor_work_does_not_switch_off_alike_regions():
    class Optional(Block):
        def forward(self, x):
            return self.linear(x) if self.index else x

    model, backend = stack(Optional, 2), CountingBackend()
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    model(rows())
    assert backend.calls == 1
    assert [status.state for status in applied.status().values()] == ["no_graph", "compiled"]
    assert "no tensor operation" in applied.status()["layers.0"].reason


def test_a_new_shape_is_a_recompile_in_plain_words():
    model = stack()
    applied = ce.apply(model, ce.Plan.regional(backend="eager"))
    model(rows(4)), model(rows(6))
    first = applied.status()["layers.0"]
    assert [recompile.cause for recompile in first.recompiles] == [
        "the size of x in dimension 0 changed from 4 to 6"
    ]
    assert (first.graphs_built, first.calls, first.eager_calls) == (2, 2, 0)
    assert first.compile_s > 0 == applied.status()["layers.1"].compile_s


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_guard_that_changes_on_every_call_falls_back_and_is_named(fullgraph):
    class Moody(Block):
        def forward(self, x):
            return self.linear(x) * len(self.mood)

    model, backend = stack(Moody, 1), CountingBackend()
    applied = ce.apply(
        model, ce.Plan().compile("layers", backend=backend, recompile_limit=3, fullgraph=fullgraph)
    )
    for length in range(1, 7):
        model.layers[0].mood = "x" * length
        assert_close(model(rows()), model.layers[0].linear(rows()) * length)
    status = applied.status()["layers.0"]
    assert (len(backend.graphs), backend.calls) == (3, 3)
    assert (status.state, status.calls, status.eager_calls) == ("fell_back", 6, 3)
    assert "recompile_limit" in status.reason
    assert "self.mood" in status.reason


@pytest.mark.parametrize("hooked", ["layers.1", "layers.1.linear"])
def test_a_hook_added_after_the_first_call_fires(hooked):
    model, backend, fired = stack(), CountingBackend(), []
    ce.apply(model, ce.Plan.regional(backend=backend))
    before = model(rows())

    def hook(module, inputs, output):
        fired.append(1)
        return output * 0

    handle = model.get_submodule(hooked).register_forward_hook(hook)
    assert not torch.allclose(model(rows()), before)
    handle.remove()
    assert_close(model(rows()), before)
    assert (fired, backend.calls) == ([1], 9)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_first_call_under_a_dispatch_mode_does_not_switch_compilation_off(fullgraph):
    model, backend = stack(), CountingBackend()
    applied = ce.apply(model, ce.Plan.regional(backend=backend, fullgraph=fullgraph))
    with FlopCounterMode(display=False) as counter:
        model(rows())
    assert counter.get_total_flops() == 3 * 2 * 4 * 8 * 8
    assert states(applied) == {"no_graph": 3}
    assert "FlopCounterMode" in applied.status()["layers.0"].reason
    model(rows())
    assert backend.calls == 3
    assert states(applied) == {"compiled": 1, "reused": 2}


def test_a_stance_that_forces_eager_is_reported():
    model, backend = stack(), CountingBackend()
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    model(rows())
    with torch.compiler.set_stance("force_eager"):
        model(rows())
    assert backend.calls == 3
    assert states(applied) == {"no_graph": 3}
    assert "force_eager" in applied.status()["layers.0"].reason


def test_a_layer_that_dynamo_does_not_trace_says_so():
    model = nn.LSTM(8, 8)
    applied = ce.apply(model, ce.Plan.full(backend="eager"))
    model(rows())
    assert applied.status()[""].state == "no_graph"
    assert "rnn" in applied.status()[""].reason.lower()


def test_regions_inside_the_users_own_compile_say_that_they_were_traced_into_it():
    model, ours, theirs = stack(), CountingBackend(), CountingBackend()
    expected = model(rows())
    applied = ce.apply(model, ce.Plan.regional(backend=ours))
    assert_close(torch.compile(model, backend=theirs, fullgraph=True)(rows()), expected)
    assert (ours.calls, theirs.calls) == (0, 1)
    assert all(s.state == "pending" and "enclosing" in s.reason for s in applied.status().values())


def test_watchers_hear_of_a_compile_before_it_ends_and_of_nothing_in_later_steps():
    model, heard = Stack([Block(), Block()]), []
    applied = ce.apply(model, ce.Plan.regional(backend="eager"))
    applied.watch(lambda status, compiling: heard.append((status.path, status.state, compiling)))
    model(rows()), model(rows())
    assert heard == [
        ("layers.0", "pending", True),
        ("layers.0", "compiled", False),
        ("layers.1", "reused", False),
    ]


@torch.no_grad()
def test_transformers_output_hooks_give_eagers_hidden_states_and_a_truthful_state():
    model, backend = build("llama", num_hidden_layers=3), CountingBackend()
    expected = model(tokens(), output_hidden_states=True).hidden_states
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    assert_close(model(tokens(), output_hidden_states=True).hidden_states, expected)
    assert all(status.ran_compiled for status in applied.status().values())
    assert ("partial" in states(applied)) == (backend.calls > 3)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_block_gives_its_result_and_a_reason_if_it_is_not_compiled():
    model, backend = Stack(torch.jit.script(Block()) for _ in range(2)), CountingBackend()
    expected = model(rows())
    with ce.apply(model, ce.Plan().compile("layers", backend=backend)) as applied:
        assert_close(model(rows()), expected)
    for status in applied.status().values():
        assert status.ran_compiled == (backend.calls > 0)
        assert status.ran_compiled or status.reason
    assert_close(model(rows()), expected)


@pytest.mark.parametrize("preset", [ce.Plan.regional, ce.Plan.linked])
@pytest.mark.parametrize("limit", [1, 8])
def test_batches_that_alternate_send_no_updates_once_each_has_run(preset, limit):
    model, heard = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), []
    applied = ce.apply(model, preset(backend="eager", dynamic=False, recompile_limit=limit))
    for count in (2, 3, 2, 3):
        model(torch.ones(count, 8))
    applied.watch(lambda status, compiling: heard.append(status))
    for count in (2, 3, 2, 3):
        model(torch.ones(count, 8))
    assert (heard, applied.status()["1"].calls) == ([], 8)
