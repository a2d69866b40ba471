from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import compile_explorer as ce
from compile_explorer.errors import CompileError, PlanError
from tests.diagnoses.blocks import Plain, Printing, rows, stack
from tests.models import CountingBackend
from tests.planted import refusing


def warmed(model, **settings):
    applied = ce.apply(model, ce.Plan().compile("*", **{"backend": "eager"} | settings))
    model(rows())
    return applied


def test_warm_calls_run_and_a_new_shape_raises_before_it_compiles():
    model, backend = stack(Plain, Printing), CountingBackend()
    applied, expected = warmed(model, backend=backend), model(rows())
    built = len(backend.graphs)
    with applied.frozen():
        assert torch.equal(model(rows()), expected)
        with pytest.raises(CompileError, match=r"'0' would recompile because the size of x .* frozen"):
            model(rows(3))
        assert torch.equal(model(rows()), expected)
    assert len(backend.graphs) == built
    model(rows(3))
    assert [status.eager_calls for status in applied.status().values()] == [0, 0]


def test_it_holds_in_other_threads_until_the_outermost_ends_and_for_this_plan_alone():
    model, other = stack(Plain), stack(Plain)
    applied, _ = warmed(model), warmed(other)
    with applied.frozen(), ThreadPoolExecutor(1) as pool:
        with applied.frozen():
            other(rows(3))
        assert isinstance(pool.submit(model, rows(3)).exception(), CompileError)


def test_a_call_past_the_recompile_limit_raises():
    model = stack(Plain)
    applied = warmed(model, dynamic=False, recompile_limit=1)
    model(rows(3))
    with applied.frozen(), pytest.raises(CompileError, match=r"'0' .* frozen"):
        model(rows(3))


@pytest.mark.parametrize(
    ("kind", "backend", "why"),
    [(Plain, refusing, "no such kernel"), (nn.Identity, "eager", "no tensor operation")],
)
def test_a_region_without_a_graph_raises(kind, backend, why):
    model = stack(kind)
    with warmed(model, backend=backend).frozen(), pytest.raises(CompileError, match=rf"'0' .* eager.*{why}"):
        model(rows())


def test_a_mode_that_would_run_it_eager_raises_and_pausing_does_not():
    model = stack(Plain)
    with (applied := warmed(model)).frozen(), FlopCounterMode(display=False):
        with pytest.raises(CompileError, match="'0' would run eager"):
            model(rows())
        with applied.paused():
            model(rows())


def test_a_region_that_calls_no_longer_reach_raises_on_leaving():
    model = stack(Plain, Plain)
    with pytest.raises(CompileError, match="'1' gets no calls"), warmed(model).frozen():
        model[1] = Plain()


def test_an_undone_plan_cannot_be_frozen():
    applied = warmed(stack(Plain))
    applied.undo()
    with pytest.raises(PlanError, match="undone"):
        applied.frozen()
