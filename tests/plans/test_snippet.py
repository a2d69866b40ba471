"""Every snippet here is run, and what it compiles is compared with what ce.apply compiles."""

import ast
import copy
import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import PlanError
from compile_explorer.plans.path_loops import path_loops
from tests.models import build, tokens
from tests.recording import registered_recorder
from tests.shapes import Block, linear, skeleton, with_checkpoints, with_lora


@pytest.fixture
def recorder():
    """Snippets use Dynamo's shared caches and raise its limits."""
    torch.compiler.reset()
    limits = {
        name: getattr(torch.compiler.config, name)
        for name in ("recompile_limit", "accumulated_recompile_limit")
    }
    with registered_recorder() as recorder, torch.compiler.config.patch(limits), torch.no_grad():
        yield recorder


def run(plan, model, **names):
    namespace = {"model": model, **names}
    exec(plan.to_code(model), namespace)
    return namespace


def compiled_by_both(plan, model, recorder, step):
    with ce.apply(model, plan):
        expected = step(model)
    under_apply = recorder.take(model)
    run(plan, model)
    torch.testing.assert_close(step(model), expected)
    assert recorder.take(model) == under_apply
    return [path for path, _ in under_apply]


def logits(model):
    return model(tokens()).logits


@pytest.mark.slow
def test_twelve_layers_with_a_kv_cache_all_run_compiled(recorder):
    plan, model = ce.Plan.regional(backend="recorder"), build("llama")
    code = plan.to_code(model)
    assert compiled_by_both(plan, model, recorder, logits) == [f"model.layers.{i}" for i in range(12)]
    assert len(recorder.graphs) == 1 + 12
    assert "KV cache" in code
    assert "recompile limit" in code
    assert code.endswith(
        'for i in range(12):\n    model.get_submodule(f"model.layers.{i}").compile(backend="recorder")\n'
    )


def test_mixed_settings_stock_layers_and_an_eager_child(recorder):
    plan = (
        ce.Plan.regional(backend="recorder", mode="max-autotune")
        .compile("lm_head", backend="recorder", options={"a": (1, "b")})
        .eager("model.layers.0.self_attn")
    )
    model = build("llama", num_hidden_layers=2)
    assert "stock layers" in plan.to_code(model)
    assert compiled_by_both(plan, model, recorder, logits) == [
        *(f"model.layers.0.{name}" for name in ("input_layernorm", "post_attention_layernorm", "mlp")),
        "model.layers.1",
        "lm_head",
    ]


@pytest.mark.parametrize(
    ("wrap", "selector", "calls"),
    [(lambda model: model, "@root", 1), (with_lora, "@root", 1), (with_checkpoints, "@repeated", 2)],
    ids=["bare", "PEFT", "checkpointed"],
)
def test_inside_wrappers(recorder, wrap, selector, calls):
    model = wrap(build("llama", num_hidden_layers=2))
    plan = ce.Plan().compile(selector, backend="recorder")
    assert (
        len(compiled_by_both(plan, model, recorder, lambda m: m(tokens(), use_cache=False).logits)) == calls
    )


def test_stock_transformer_layers(recorder):
    layer = nn.TransformerEncoderLayer(8, 2, 16)
    model = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False).eval()
    ran = compiled_by_both(
        ce.Plan.regional(backend="recorder"), model, recorder, lambda m: m(torch.ones(2, 1, 8))
    )
    assert ran == ["layers.0", "layers.1", "layers.2"]


def test_a_later_copy_or_pickle_runs_its_own_weights(recorder):
    model, plan = nn.Sequential(linear(), linear()), ce.Plan.regional(backend="recorder")
    run(plan, model)
    expected = model(torch.ones(4))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        nn.init.zeros_(other[1].weight), nn.init.zeros_(other[1].bias)
        assert not other(torch.ones(4)).any()
    assert ce.Plan.from_model(model) == plan
    with ce.apply(model, plan):
        assert torch.equal(copy.deepcopy(model)(torch.ones(4)), expected)
    assert torch.equal(model(torch.ones(4)), expected)


def test_names_stay_data(recorder):
    names = ["a'\"b", "{x}", "x\nraise SystemExit", "<img src=x>", "\\", '")#', "é*[0]"]
    model = Block({name: nn.ModuleList([linear(), linear()]) for name in names})
    ran = compiled_by_both(ce.Plan.regional(backend="recorder"), model, recorder, lambda m: m(torch.ones(4)))
    assert ran == [f"{name}.{index}" for name in names for index in range(2)]


def test_a_callable_goes_by_its_name_and_functions_get_a_helper(recorder):
    def mine(graph, inputs, **keywords):
        return recorder(graph, inputs, **keywords)

    model = Block(a=linear())
    plan = ce.Plan.full(backend=mine, dynamic=True).compile_functions(backend=mine, mode="reduce-overhead")
    compile_function = run(plan, model, mine=mine)["compile_function"]
    compile_function(lambda x: x.sum())(model(torch.ones(3, 4)))
    assert [(g.keywords, g.is_dynamic) for g in recorder.graphs] == [
        ({}, True),
        ({"mode": "reduce-overhead"}, False),
    ]
    with pytest.raises(PlanError, match="cannot be written as code"):
        ce.Plan.full(backend=lambda graph, inputs: graph).to_code(model)


@pytest.mark.slow
def test_thunder_runs_in_a_process_without_this_package():
    build_model = "torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())"
    code = ce.Plan().compile("0", backend="thunder", nvtx=True).to_code(eval(build_model))
    script = f"""
import sys, torch
model = {build_model}
expected = model(torch.ones(2, 4))
{code}
splits = []
call = ThunderCompiler.__call__
ThunderCompiler.__call__ = lambda self, *args: splits.append(self.subgraph_infos) or call(self, *args)
torch.testing.assert_close(model(torch.ones(2, 4)), expected)
print(len(splits[0][0].thunder_compiled_fns), "compile_explorer" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout == "1 False\n", done.stderr


def test_the_code_does_not_grow_with_depth_and_imports_only_torch():
    plan = ce.Plan().compile("@repeated, @rest").eager("model.layers[::2].self_attn")
    shallow, deep = (plan.to_code(skeleton("llama", num_hidden_layers=depth)) for depth in (10, 80))
    assert len(deep.splitlines()) == len(shallow.splitlines()) < 45
    imports = [node for node in ast.walk(ast.parse(deep)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert list(map(ast.unparse, imports)) == ["import torch"]


def test_an_eager_plan_is_a_comment():
    assert ast.parse(ce.Plan().to_code(linear())).body == []


_names = st.sampled_from(["a", "b07", "{", "'", "٣"]) | st.integers(0, 12).map(str) | st.text(max_size=2)
_grids = st.sets(st.tuples(st.integers(0, 9), st.integers(0, 3))).map(
    lambda s: {f"a{i}.{{b}}.{j}" for i, j in s}
)


@given(st.sets(st.lists(_names, max_size=4).map(".".join), max_size=12) | _grids)
def test_loops_give_each_path_once(paths):
    produced = [
        path for loop in path_loops(paths) for path in eval(f"[{' '.join([loop.path, *loop.loops])}]")
    ]
    assert sorted(produced) == sorted(paths)
