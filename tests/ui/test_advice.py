"""The next step for each way in which a region really fails to run compiled."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import compile_explorer as ce
from compile_explorer.ui.model import advice
from compile_explorer.ui.model.activity import Activity
from tests.ui.widgets import Block


class BreaksInALoop(Block):
    def forward(self, x):
        for _ in range(2):
            x = self.linear(x)
            print(end="")
        return x


class BreaksInATry(Block):
    def forward(self, x):
        try:
            x = self.linear(x)
            print(end="")
        finally:
            x = x + 1
        return x


class HasNoTensorWork(nn.Module):
    def forward(self, x):
        return x


def call(model):
    model(torch.ones(2, 8))


def advised(block, step=call, **settings):
    """The state, its meaning and the next step, after a finished step."""
    model = nn.Sequential(block)
    with ce.apply(model, ce.Plan().compile("0", **{"backend": "eager"} | settings)) as applied:
        step(model)
        status = applied.status()["0"]
    state = Activity("trial", ce.Plan(), {}, running=False, statuses={"0": status}).state("0")
    return state, advice.meaning(status, state), advice.next_step(status, state)


@pytest.mark.parametrize("block", [BreaksInALoop, BreaksInATry])
def test_a_break_that_leaves_no_graph_is_named_by_its_line(block):
    state, _, step = advised(block())
    assert state == "no_graph"
    assert step.startswith(f"Mend the line at {__file__}:")
    assert 'print(end="")' in step
    assert "parent" not in step


def test_only_a_module_without_tensor_work_is_told_to_compile_its_parent():
    assert "compile its parent" in advised(HasNoTensorWork())[2]


def test_a_break_under_fullgraph_is_not_blamed_on_the_backend():
    state, _, step = advised(BreaksInALoop(), backend="aot_eager", fullgraph=True)
    assert (state, "turn fullgraph off" in step, "aot_eager" in step) == ("fell_back", True, False)


@pytest.mark.parametrize(
    ("backend", "expected"),
    [("aot_ts", "Try aot_eager"), ("aot_eager", "Try the eager backend"), ("eager", "No other backend")],
)
def test_a_failing_backend_is_told_to_try_the_next_simpler_one(monkeypatch, backend, expected):
    def fails(graph, inputs):
        raise RuntimeError("no kernel")

    monkeypatch.setattr("compile_explorer.runtime.backends._function", lambda *_: fails)
    state, _, step = advised(Block(), backend=backend)
    assert state == "fell_back"
    assert step.startswith(expected)


def test_at_the_limit_the_graphs_are_said_to_go_on_serving():
    def sizes(model):
        for rows in (2, 3):
            model(torch.ones(rows, 8))

    state, meaning, step = advised(Block(), sizes, dynamic=False, recompile_limit=1)
    assert (state, "go on serving" in meaning, "set dynamic to True" in step) == ("fell_back", True, True)


def test_mostly_eager_calls_are_not_called_pieces():
    def mostly_counted(model):
        with FlopCounterMode(display=False):
            call(model)
            call(model)
        call(model)

    assert advised(Block(), mostly_counted) == (
        "partial",
        "It has a graph, but most of its calls ran eager.",
        "Remove the cause above from the step, or switch it off.",
    )


def test_a_layer_that_was_swapped_out_is_not_waited_for():
    def swap(model):
        model[0] = Block()
        call(model)

    state, meaning, step = advised(Block(), swap)
    assert (state, meaning, "before you explore it" in step) == ("pending", "Calls do not reach it.", True)
