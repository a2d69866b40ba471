"""`dynamic=` by argument and dimension."""

import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import PlanError
from tests.models import CountingBackend, build, tokens

SIZES = [(2, 5), (3, 7), (4, 16), (2, 9)]


class Scale(nn.Module):
    def forward(self, x, extra=None):
        return x.sin() if extra is None else x.sin() + extra["bias"]


class Broken(nn.Module):
    def forward(self, x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()


def symbolic(graph):
    """For each tensor that a graph takes, which of its sizes are symbols."""
    examples = (node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder"))
    return [[not isinstance(size, int) for size in e.shape] for e in examples if isinstance(e, torch.Tensor)]


@pytest.mark.parametrize("is_training", [False, True])
def test_one_graph_serves_a_decoder_at_every_size(is_training):
    model, backend = (
        build("llama", num_hidden_layers=3),
        CountingBackend("aot_eager" if is_training else "eager"),
    )

    def step(rows, length):
        model.zero_grad()
        with torch.set_grad_enabled(is_training):
            loss = model(tokens(length, rows), labels=tokens(length, rows)).loss
        if is_training:
            loss.backward()
        return loss, model.model.embed_tokens.weight.grad

    expected = [step(*size) for size in SIZES]
    with ce.apply(model, ce.Plan.regional(backend=backend, dynamic={"hidden_states": [0, 1]})):
        torch.testing.assert_close([step(*size) for size in SIZES], expected)
    assert (len(backend.graphs), backend.calls) == (1, 3 * len(SIZES))


@pytest.mark.parametrize("by_keyword", [False, True])
def test_only_the_named_dimensions_and_their_like_are_symbols_and_no_mark_stays(by_keyword):
    model, backend = Scale(), CountingBackend()
    x, extra = torch.ones(2, 3, 4), {"bias": torch.ones(3, 4)}
    with ce.apply(model, ce.Plan.full(backend=backend, dynamic={"x": -2})):
        model(x=x, extra=extra) if by_keyword else model(x, extra)
    assert symbolic(backend.graphs[0]) == [[False, True, False], [True, False]]
    assert (vars(x), vars(extra["bias"])) == ({}, {})


def test_a_users_own_mark_is_kept():
    model, backend, x = Scale(), CountingBackend(), torch.ones(2, 3, 4)
    torch._dynamo.maybe_mark_dynamic(x, 2)
    with ce.apply(model, ce.Plan.full(backend=backend, dynamic={"x": [0]})):
        model(x)
    assert (symbolic(backend.graphs[0]), x._dynamo_weak_dynamic_indices) == ([[True, False, True]], {2})


def test_the_pieces_after_a_graph_break_are_dynamic_too():
    model, backend = Broken(), CountingBackend()
    with ce.apply(model, ce.Plan.full(backend=backend, dynamic={"x": [0, 1]})):
        for size in SIZES:
            torch.testing.assert_close(model(torch.ones(size)), torch.ones(size).sin().cos())
    assert (len(backend.graphs), backend.calls) == (2, 2 * len(SIZES))


def test_a_size_that_the_code_fixes_or_that_is_missing_costs_no_result():
    model, x = nn.Linear(4, 4), torch.ones(3, 4)
    expected = model(x)
    with ce.apply(model, ce.Plan.full(backend="eager", dynamic={"input": [1, 5]})) as applied:
        torch.testing.assert_close(model(x), expected)
    status = applied.status()[""]
    assert (status.state, status.notes) == (
        "compiled",
        ("dynamic= names dimension 5 of input, which has only 2.",),
    )


def test_a_function_takes_them_too():
    backend = CountingBackend()
    compiled = ce.compile_function(lambda x: x.sin(), backend=backend, dynamic={"x": [0, 1]})
    for size in SIZES:
        compiled(torch.ones(size))
    assert len(backend.graphs) == 1
    with pytest.raises(PlanError, match="takes x"):
        ce.compile_function(lambda x: x, dynamic={"y": [0]})


def test_an_unknown_argument_is_refused_with_those_that_there_are(tmp_path):
    model, plan = build("llama", num_hidden_layers=2), ce.Plan.regional(dynamic={"hiden_states": [1]})
    plan.save(tmp_path / "plan.json")
    for call in (
        lambda: ce.apply(model, plan),
        lambda: ce.Plan.load(tmp_path / "plan.json", model),
        lambda: ce.measure(ce.Workload(model), plan, in_process=True),
    ):
        with pytest.raises(
            PlanError, match=r"Nearest: 'hidden_states'.*LlamaDecoderLayer takes hidden_states, att"
        ):
            call()


@pytest.mark.parametrize("dynamic", [{"x": []}, {"x": [True]}, {"x": "0"}, {"x": [10**9]}, {0: [0]}, [0, 1]])
def test_malformed_dimensions_are_refused(dynamic):
    with pytest.raises(PlanError, match="Invalid setting dynamic="):
        ce.Plan.full(dynamic=dynamic)


@pytest.mark.parametrize(
    "plan",
    [
        ce.Plan().compile(["a.@repeated"], dynamic={}),
        ce.Plan.regional(dynamic={"x": (1, 0)}),
        ce.Plan().compile_functions(dynamic={"x": 0}),
    ],
)
def test_a_plan_with_dimensions_comes_back_equal(plan, tmp_path):
    plan.save(path := tmp_path / "plan.json")
    assert ce.Plan.load(path) == plan == eval(repr(plan))


def test_exported_code_makes_every_size_dynamic_and_says_so():
    code = ce.Plan.full(dynamic={"x": [0]}).to_code(Scale())
    assert "every size is dynamic here" in code
    assert code.endswith("model.compile(dynamic=True)\n")
