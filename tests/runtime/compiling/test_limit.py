"""At the recompile limit nothing more compiles, and nothing is lost."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.exc import RecompileError
from torch.testing import assert_close

import compile_explorer as ce
from tests.models import CountingBackend, build, tokens
from tests.runtime.blocks import Block, BreaksInChild, rows, stack, states


@pytest.mark.parametrize(("block", "pieces"), [(Block, 1), (BreaksInChild, 4)])
def test_alike_layers_share_the_limit_and_their_graphs_go_on_serving(block, pieces):
    model, reference, backend = stack(block), stack(block), CountingBackend()
    applied = ce.apply(model, ce.Plan.regional(backend=backend, dynamic=False, recompile_limit=2))
    for count in (2, 3, 4, 5, 2, 3, 6):
        assert_close(model(rows(count)), reference(rows(count)))
    assert (len(backend.graphs), backend.calls) == (2 * pieces, 4 * 3 * pieces)
    for status in applied.status().values():
        assert (status.state, status.calls, status.eager_calls) == ("fell_back", 7, 3)
        assert "the size of x in dimension 0 changed" in status.reason
        assert "3 of its 7 calls" in status.reason


def test_a_bad_input_at_the_limit_is_the_users_error_and_no_fallback():
    model = stack()
    applied = ce.apply(model, ce.Plan.regional(backend="eager", recompile_limit=1))
    model(rows())
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(rows(width=5))
    assert states(applied) == {"compiled": 1, "reused": 2}


def test_on_error_raise_refuses_only_the_calls_that_need_another_graph():
    model, backend = stack(), CountingBackend()
    ce.apply(model, ce.Plan.regional(backend=backend, recompile_limit=1, on_error="raise"))
    model(rows(4))
    for count in (5, 6):
        with pytest.raises(ce.ExplorerError, match=rf"'layers\.0'.*recompile_limit.* from 4 to {count}"):
            model(rows(count))
    model(rows(4))
    assert backend.calls == 6


def test_an_input_that_dynamo_gives_up_on_costs_the_others_no_graph():
    class LoopsWhenLong(Block):
        def forward(self, x):
            for _ in range(len(x) // 8):
                print(end="")
            return self.linear(x)

    model, backend = stack(LoopsWhenLong), CountingBackend()
    applied = ce.apply(model, ce.Plan.regional(backend=backend, dynamic=False))
    for count in (4, 16, 4):
        model(rows(count))
    assert (len(backend.graphs), backend.calls) == (1, 6)
    assert states(applied) == {"compiled": 1, "reused": 2}


@pytest.mark.parametrize(("block", "pieces"), [(Block, 1), (BreaksInChild, 4)])
def test_threads_that_make_the_first_call_together_build_each_graph_once(block, pieces):
    model, backend, outputs = stack(block), CountingBackend(), []
    expected, barrier = model(rows()), threading.Barrier(8)
    # Dynamo remembers the shapes that other tests gave the code after a break.
    applied = ce.apply(model, ce.Plan.regional(backend=backend, recompile_limit=2, dynamic=False))

    def work():
        barrier.wait()
        outputs.append(model(rows()))

    threads = [threading.Thread(target=work) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(outputs, [expected] * 8)
    assert (len(backend.graphs), backend.calls) == (pieces, 8 * 3 * pieces)
    assert [(status.eager_calls, status.recompiles) for status in applied.status().values()] == [(0, ())] * 3
    assert_close(model(rows(6)), stack(block)(rows(6)))
    assert len(backend.graphs) == 2 * pieces
    assert torch._dynamo.config.automatic_dynamic_shapes


@pytest.mark.parametrize("disabled", ["", "shortcut"])
@torch.no_grad()
def test_threads_that_take_turns_with_several_graphs_compile_nothing_more(disabled, monkeypatch):
    monkeypatch.setenv("COMPILE_EXPLORER_DISABLE", disabled)
    model, backend, batches = stack(), CountingBackend(), [rows(count).detach() for count in (2, 3, 4)]
    applied = ce.apply(model, ce.Plan.regional(backend=backend, dynamic=False))
    expected = list(map(model, batches))
    with ThreadPoolExecutor(6, initializer=torch.set_grad_enabled, initargs=[False]) as threads:
        assert_close(list(threads.map(model, batches * 200)), expected * 200)
    assert len(backend.graphs) == 3
    assert [(status.calls, status.eager_calls) for status in applied.status().values()] == [(603, 0)] * 3


BANS = {
    "error_on_recompile": lambda: torch._dynamo.config.patch(error_on_recompile=True),
    "fail_on_recompile": lambda: torch.compiler.set_stance("fail_on_recompile"),
    "skip_guard_eval_unsafe": lambda: torch.compiler.set_stance(skip_guard_eval_unsafe=True),
}


@pytest.mark.parametrize("ban", BANS)
@pytest.mark.parametrize("block", [Block, BreaksInChild, lambda i: torch.nn.Sequential(BreaksInChild())])
def test_a_ban_on_recompiles_raises_with_the_layer_and_the_cause(ban, block):
    model = stack(block)
    applied = ce.apply(model, ce.Plan.regional(backend="eager", dynamic=False))
    expected = model(rows(4))
    with BANS[ban]():
        assert_close(model(rows(4)), expected)
        with pytest.raises(RecompileError, match=rf"'layers\.0'.*size of .* from 4 to 5.*{ban}") as raised:
            model(rows(5))
    assert isinstance(raised.value, ce.ExplorerError)
    model(rows(5))
    assert all(status.ran_compiled and not status.eager_calls for status in applied.status().values())


def test_error_on_recompile_allows_the_first_graph_and_the_first_after_a_reset():
    model, backend = stack(), CountingBackend()
    ce.apply(model, ce.Plan.regional(backend=backend))
    with BANS["error_on_recompile"]():
        model(rows(4))
        torch.compiler.reset()
        model(rows(5))
    assert (len(backend.graphs), backend.calls) == (2, 6)


def test_fail_on_recompile_limit_hit_raises_at_the_regions_limit():
    model = stack()
    ce.apply(model, ce.Plan.regional(backend="eager", dynamic=False, recompile_limit=2))
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        model(rows(2)), model(rows(3))
        with pytest.raises(RecompileError, match=r"'layers\.0'.*recompile_limit"):
            model(rows(4))


@pytest.mark.parametrize(
    ("stance", "before", "graph_calls"),
    [("eager_on_recompile", [4], 6), ("eager_then_compile", [], 3), ("aot_eager_then_compile", [], 3)],
)
def test_a_stance_that_puts_compiling_off_is_kept_and_reported(stance, before, graph_calls):
    model, reference, backend = stack(), stack(), CountingBackend()
    applied = ce.apply(model, ce.Plan().compile("layers", backend=backend))
    for count in before:
        model(rows(count))
    with torch.compiler.set_stance(stance):
        assert_close([model(rows(5)), model(rows(4))], [reference(rows(5)), reference(rows(4))])
    assert backend.calls == graph_calls
    assert all(s.eager_calls == 1 and stance in s.reason for s in applied.status().values())


@torch.no_grad()
def test_a_recompiles_cause_is_the_guard_of_the_graph_of_its_own_kind():
    model = build("gemma2", num_hidden_layers=2)
    applied = ce.apply(model, ce.Plan.regional(backend="eager"))
    model(tokens(3)), model(tokens(4))
    assert all("size" in status.recompiles[-1].cause for status in applied.status().values())


def test_a_recompiles_cause_is_the_guard_of_the_graph_that_differs_least():
    model = stack(depth=1)
    applied = ce.apply(model, ce.Plan().compile("layers", backend="eager", dynamic=False))
    model(rows(4))
    with torch.no_grad():
        model(rows(4))
    model(rows(5))
    assert (
        applied.status()["layers.0"].recompiles[-1].cause
        == "the size of x in dimension 0 changed from 4 to 5"
    )
