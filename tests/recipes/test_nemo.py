from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import RecipeError
from compile_explorer.plans.regions import resolve
from tests.models import tokens
from tests.shapes import skeleton, with_lora

LAYERS = [f"model.layers.{index}" for index in range(3)]
TARGET = "nemo_automodel.components.utils."


def load(config, model=None):
    return ce.recipes.load(config, system="nemo", model=model)


def regions(selector, model):
    return list(resolve(model, load({"module_selector": selector}, model)))


class Trainer(nn.Module):
    def __init__(self, **held):
        super().__init__()
        for name, module in held.items():
            setattr(self, name, module)

    def training_step(self, batch):
        raise NotImplementedError


def test_the_torch_form_compiles_the_selected_layers_with_its_keywords(llama, recorder):
    expected = llama(tokens()).logits
    keywords = {"backend": "recorder", "mode": "max-autotune", "dynamic": True}
    with ce.apply(llama, load({"module_selector": "model.layers.*", "kwargs": keywords}, llama)):
        torch.testing.assert_close(llama(tokens()).logits, expected)
    assert recorder.take(llama) == [(path, {"mode": "max-autotune"}) for path in LAYERS]
    assert [graph.is_dynamic for graph in recorder.graphs] == [True]


def test_the_thunder_form_runs_thunder_with_nvtx(llama):
    expected = llama(tokens()).logits
    plan = load({"module_selector": "model.layers.1.mlp", "profile": True}, llama)
    assert plan == ce.Plan().compile("model.layers.1.mlp", backend="thunder", nvtx=True)
    with ce.apply(llama, plan) as applied:
        torch.testing.assert_close(llama(tokens()).logits, expected)
    [status] = applied.status().values()
    assert (status.path, status.state, status.backend) == ("model.layers.1.mlp", "compiled", "thunder")
    assert status.executors


@dataclass
class ThunderConfig:
    module_selector: str = ""


@dataclass
class JitConfig:
    module_selector: str = ""
    use_torch: bool = False
    torch_kwargs: dict = field(default_factory=dict)
    use_thunder: bool = False
    profile_thunder: bool = False


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (None, ce.Plan()),
        ({}, ce.Plan.full()),
        ({"module_selector": None}, ce.Plan.full()),
        ({"module_selector": "*"}, ce.Plan.full()),
        ({"module_selector": 0}, ce.Plan().compile("0")),
        ({"_target_": TARGET + "TorchCompileConfig"}, ce.Plan.full()),
        ({"_target_": TARGET + "ThunderConfig"}, ce.Plan.full(backend="thunder")),
        ({"profile": False}, ce.Plan.full(backend="thunder")),
        (ThunderConfig("lm_head"), ce.Plan().compile("lm_head", backend="thunder")),
        (
            {"kwargs": {"fullgraph": True, "options": {"debug": False}}},
            ce.Plan.full(fullgraph=True, options={"debug": False}),
        ),
        ({"kwargs": {"disable": True}}, ce.Plan()),
        (JitConfig(), ce.Plan()),
        (JitConfig(use_torch=True, torch_kwargs={"dynamic": False}), ce.Plan.full(dynamic=False)),
        (JitConfig(use_thunder=True, profile_thunder=True), ce.Plan.full(backend="thunder", nvtx=True)),
        ({"use_torch": True, "apply_pre_wrap": True}, ce.Plan.full()),
        (
            [{"module_selector": "a"}, None, {"module_selector": "b", "profile": False}],
            ce.Plan().compile("a").compile("b", backend="thunder"),
        ),
        ({"optim": {"lr": 0.1}, "jit": None}, ce.Plan()),
        (
            {"optim": {"kwargs": {"lr": 0.1}}, "jit": {"kwargs": {"dynamic": True}}},
            ce.Plan.full(dynamic=True),
        ),
        (
            {
                "jit": False,
                "trainer": {"callbacks": [{"every": 3}, {"config": JitConfig("a", use_torch=True)}]},
            },
            ce.Plan().compile("a"),
        ),
    ],
)
def test_each_form_gives_its_plan(config, expected):
    assert load(config) == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_torch": True, "use_thunder": True}, "both on"),
        ({"module_selecter": "a"}, "'module_selecter'.*Nearest: 'module_selector'"),
        ({"kwargs": {"fulgraph": True}}, "'fulgraph'.*Nearest: 'fullgraph'"),
        ({"_target_": TARGET + "ThunderConfg"}, "Nearest: 'ThunderConfig'"),
        ({"_target_": TARGET + "TorchCompileConfig", "profile": True}, "no key 'profile'"),
        ({"module_selector": "model.layerz"}, "'model.layerz' does not exist.*Nearest: 'layers'"),
        ({"module_selector": "model.config"}, "'model.config' is no module"),
        ({"module_selector": "model.x*"}, "matches no child of model"),
        ({"jit": True}, "must hold keys and values"),
    ],
)
def test_a_wrong_configuration_is_refused_with_its_cause(config, message):
    with pytest.raises(RecipeError, match=message):
        load(config, skeleton("llama"))


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"apply_pre_wrap": False}, "apply_pre_wrap"),
        ({"kwargs": {"name": "mine"}}, "name"),
        ({"kwargs": {"backend": "aot_eager", "mode": "max-autotune"}}, "mode"),
        ({"use_torch": True, "profile_thunder": True}, "profile_thunder"),
    ],
)
def test_a_key_that_is_not_honoured_is_named(config, key):
    with pytest.warns(ce.ExplorerWarning, match=f"{key}.* is not used"):
        assert len(load(config).rules) == 1


def test_everything_after_the_first_wildcard_is_dropped(llama, recorder):
    with pytest.warns(ce.ExplorerWarning, match="drops all after the first wildcard"):
        plan = load({"module_selector": "model.layers.*.mlp", "kwargs": {"backend": "recorder"}})
    with ce.apply(llama, plan):
        llama(tokens())
    assert recorder.ran(llama) == LAYERS


@pytest.mark.parametrize("with_model", [True, False])
def test_a_wildcard_matches_the_start_of_a_name(with_model):
    model = skeleton("llama")
    with pytest.warns(ce.ExplorerWarning, match="at the start of a name"):
        plan = load({"module_selector": "model.layers.*1"}, model if with_model else None)
    assert list(resolve(model, plan)) == ["model.layers.1", "model.layers.10", "model.layers.11"]


def test_there_is_no_notice_where_both_grammars_agree():
    assert regions("model.layers.0.self_attn.*_proj", skeleton("llama")) == [
        f"model.layers.0.self_attn.{name}_proj" for name in "qkvo"
    ]


def test_a_regular_expression_needs_the_model():
    with pytest.raises(RecipeError, match="Pass model="):
        load({"module_selector": "model.layers.[23]*"})
    with pytest.warns(ce.ExplorerWarning, match="regular expression"):
        assert regions("model.layers.[23]*", skeleton("llama")) == ["model.layers.2", "model.layers.3"]


def test_a_container_means_its_children(llama):
    with pytest.warns(ce.ExplorerWarning, match="never called"):
        assert regions("model.layers", llama) == LAYERS


@pytest.mark.parametrize("name", ["module", "model"])
@pytest.mark.parametrize("others", [{}, {"teacher": nn.Linear(2, 2)}])
def test_selectors_start_inside_a_trainer(llama, name, others):
    trainer = Trainer(**{name: llama}, **others)
    assert regions("", trainer) == [name]
    assert regions("model", trainer) == [f"{name}.model"]
    assert regions("model.layers.*", trainer) == [f"{name}.{path}" for path in LAYERS]


def test_module_goes_before_model_and_a_bare_model_is_its_own_root(llama):
    assert regions("lm_head", Trainer(model=nn.Linear(2, 2), module=llama)) == ["module.lm_head"]
    assert regions("", llama) == [""]
    assert regions("model", llama) == ["model"]


def test_it_applies_after_adapters_and_twice_compiles_once(llama, recorder):
    config = {"module_selector": "model.layers.*", "kwargs": {"backend": "recorder"}}
    model = with_lora(llama)
    for _ in range(2):
        applied = ce.apply(model, load(config, model))
        model(tokens())
        assert recorder.ran(model) == [f"base_model.model.{path}" for path in LAYERS]
    assert len(recorder.graphs) == 1
    assert "lora_A" in applied.artifacts("base_model.model.model.layers.0")["FX graph"]


AUTOMODEL = """
model:
  _target_: nemo_automodel.NeMoAutoModelForCausalLM.from_pretrained
compile:
  enabled: true
  mode: "default"
  fullgraph: false
  backend: null
"""


def test_automodel_compiles_the_whole_model_with_static_shapes(llama, recorder):
    plan = ce.recipes.loads(AUTOMODEL.replace("null", "recorder"), "nemo", llama)
    with ce.apply(llama, plan) as applied:
        for length in (4, 5):
            llama(tokens(length), use_cache=False)
    assert plan.rules[0].settings.dynamic is False
    assert [(path, status.graphs_built) for path, status in applied.status().items()] == [("", 2)]
    assert ce.recipes.loads(AUTOMODEL) == ce.Plan.full(
        dynamic=False, recompile_limit=256, dynamo={"capture_scalar_outputs": True}
    )
    assert ce.recipes.load({"enabled": True}) == ce.recipes.loads(AUTOMODEL)


def test_automodel_is_off_unless_enabled_and_refuses_what_it_does_not_know():
    assert ce.recipes.loads(AUTOMODEL.replace("enabled: true", "enabled: false")) == ce.Plan()
    with pytest.warns(ce.ExplorerWarning, match="no 'enabled: true'"):
        assert ce.recipes.loads(AUTOMODEL.replace("enabled: true", "")) == ce.Plan()
    with pytest.raises(RecipeError, match="Nearest: 'fullgraph'"):
        ce.recipes.loads(AUTOMODEL.replace("fullgraph", "fulgraph"))
    with pytest.raises(RecipeError, match="'options' cannot go with"):
        ce.recipes.loads(AUTOMODEL.replace("default", "max-autotune") + "  options: {cpp_wrapper: true}")


@pytest.mark.parametrize("section", ["distributed", "fsdp"])
def test_automodels_enable_compile_compiles_each_layer_with_torchs_defaults(llama, section):
    plan = load({section: {"tp_size": "${nowhere}", "enable_compile": True}}, llama)
    assert plan == ce.Plan().compile("@layers")
    assert list(resolve(llama, plan)) == [f"model.layers.{index}" for index in range(3)]
    assert load({section: {"enable_compile": False}}) == ce.Plan()


def test_automodels_two_ways_to_compile_depend_on_the_strategy():
    whole = ce.recipes.loads(AUTOMODEL)
    assert ce.recipes.loads(AUTOMODEL + "distributed: {strategy: ddp}") == whole
    with pytest.warns(ce.ExplorerWarning, match="With FSDP2, Automodel 0.7 skips that section"):
        assert ce.recipes.loads(AUTOMODEL + "distributed: {strategy: fsdp2}") == whole
    with pytest.warns(ce.ExplorerWarning, match="'compile' section is not used"):
        assert ce.recipes.loads(AUTOMODEL + "distributed: {enable_compile: true}") == ce.Plan().compile(
            "@layers"
        )
    with pytest.raises(RecipeError, match="only with the strategy 'fsdp2', not 'ddp'"):
        load({"distributed": {"strategy": "ddp", "enable_compile": True}})


def test_automodels_asynchronous_tensor_parallelism_compiles_the_layers_too():
    keys = {"enable_compile": False, "enable_async_tensor_parallel": True}
    assert load({"distributed": keys | {"tp_size": 1}}) == ce.Plan()
    with pytest.warns(ce.ExplorerWarning, match="does not shard"):
        assert load({"distributed": keys | {"tp_size": 2}}) == ce.Plan().compile("@layers")
