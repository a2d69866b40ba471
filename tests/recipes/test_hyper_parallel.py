from collections import UserDict
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import compile_explorer as ce
from compile_explorer.errors import CompileError, PlanError, RecipeError, SelectorError
from tests.models import build, tokens
from tests.shapes import Block, linear, process_group

ON = ce.Plan().compile("@layers", dynamic=False, recompile_limit=256, on_error="raise")


def load(config, model=None):
    return ce.recipes.load(config, system="hyper-parallel", model=model)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (None, ce.Plan()),
        ({}, ON),
        ({"backend": None, "mode": "default"}, ON),
        ({"enabled": False}, ce.Plan()),
        (SimpleNamespace(mode="default"), ce.Plan()),
        (SimpleNamespace(enabled=True), ON),
        ({"train": {"steps": 3}, "compile": {"fullgraph": False}}, ON),
        ({"train": {"steps": 3}, "compile": True}, ON),
        ({"train": {"steps": 3}, "compile": None}, ce.Plan()),
    ],
)
def test_only_a_mapping_is_enabled_by_default(config, expected):
    assert load(config) == expected


def test_the_layers_compile_in_place_with_their_options_and_their_own_limit(llama, recorder):
    expected, layers, limit = (
        llama(tokens()).logits,
        list(llama.model.layers),
        torch._dynamo.config.recompile_limit,
    )
    plan = load({"backend": "recorder", "options": {"a": 1}, "dynamo_cache_size_limit": 2}, llama)
    with ce.apply(llama, plan):
        torch.testing.assert_close(llama(tokens()).logits, expected)
        assert recorder.take(llama) == [(f"model.layers.{i}", {"options": {"a": 1}}) for i in range(3)]
        assert list(llama.model.layers) == layers
        assert torch._dynamo.config.recompile_limit == limit
        llama(tokens(5))
        assert [graph.is_dynamic for graph in recorder.graphs] == [False, False]
        with pytest.raises(CompileError, match=r"'model\.layers\.0'.*recompile_limit"):
            llama(tokens(6))


def test_a_model_that_declares_its_layers_by_class_name(recorder):
    model = build("gpt2", n_layer=2)
    with ce.apply(model, load({"backend": "recorder"}, model)):
        model(tokens())
    assert recorder.ran(model) == ["transformer.h.0", "transformer.h.1"]


def test_a_model_that_declares_none_is_told_how():
    with pytest.raises(SelectorError, match="get_compile_layers"):
        load({}, Block(a=linear()))


def test_a_lazy_failure_names_the_layer(llama):
    def broken(graph, inputs):
        raise RuntimeError("no kernel")

    with (
        ce.apply(llama, load({"backend": broken})),
        pytest.raises(CompileError, match=r"'model\.layers\.0'.*no kernel"),
    ):
        llama(tokens())


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"use_joint_graph": True}, "use_joint_graph"),
        ({"compile": {"enabled": True}, "train": {"validate_placement": True}}, "validate_placement"),
    ],
)
def test_another_compiler_takes_over(config, key):
    with pytest.warns(ce.ExplorerWarning, match=f"{key} is on"):
        assert load(config) == ce.Plan()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"mode": "max-autotune", "options": {"a": 1}}, "'options' cannot go with mode"),
        *(
            ({"dynamo_cache_size_limit": bad}, "Invalid dynamo_cache_size_limit")
            for bad in (0, -1, 1.5, True, "x")
        ),
        ({"enable": True}, "Nearest: 'enabled'"),
        ({"a": {"compile": {}}, "b": {"compile": {}}}, "several compile sections: a.compile, b.compile"),
    ],
)
def test_a_wrong_section_is_refused(config, message):
    with pytest.raises(RecipeError, match=message):
        load(config)


def test_fullgraph_works_under_fsdp2_unless_a_layer_holds_a_sharded_child(llama, recorder):
    config = {"backend": "recorder", "fullgraph": True}
    expected = llama(tokens()).logits
    with process_group():
        mesh = init_device_mesh("cpu", (1,))
        for module in (*llama.model.layers, llama):
            fully_shard(module, mesh=mesh)
        with ce.apply(llama, load(config, llama)) as applied:
            torch.testing.assert_close(llama(tokens(), use_cache=False).logits, expected)
        assert [status.state for status in applied.status().values()] == ["compiled", "reused", "reused"]

        nested = build("llama", num_hidden_layers=2)
        fully_shard(nested.model.layers[1].mlp, mesh=mesh)
        with pytest.raises(PlanError, match=r"holds 'model\.layers\.1\.mlp'"):
            load(config, nested)


class Scaled(nn.Linear):
    def forward(self, x, settings):
        return super().forward(x) * settings.get("scale", 1.0) + settings.get("missing", 0.5)


@pytest.mark.parametrize("mapping", [dict, UserDict, MappingProxyType])
def test_mapping_get_breaks_no_graph(mapping, recorder):
    model = Block(layers=nn.ModuleList([Scaled(4, 4)]))
    inputs = torch.ones(4), mapping({"scale": 2.0})
    expected = model.layers[0](*inputs)
    with ce.apply(model, load({"backend": "recorder", "fullgraph": True}, model)):
        torch.testing.assert_close(model.layers[0](*inputs), expected)
    assert (len(recorder.graphs), recorder.ran(model)) == (1, ["layers.0"])
