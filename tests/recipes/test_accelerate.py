import pytest
import torch
from accelerate.commands.config.config_args import ClusterConfig
from accelerate.utils import TorchDynamoPlugin, compile_regions, other
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import RecipeError
from compile_explorer.plans.regions import resolve
from compile_explorer.structure.tree import ModuleTree
from tests.models import build, tokens
from tests.shapes import Block, OtherBlock, linear, skeleton

REGIONAL = {"dynamo_backend": "recorder", "dynamo_use_regional_compilation": True}


def load(config, model=None):
    return ce.recipes.load(config, system="accelerate", model=model)


def launcher_config(dynamo_config):
    return ClusterConfig("LOCAL_MACHINE", "NO", "bf16", True, False, dynamo_config=dynamo_config)


def ours(model):
    return set(resolve(model, load(REGIONAL | {"dynamo_backend": "eager"})))


def theirs(model):
    compiled = compile_regions(model, backend="eager")
    return {path for path, module in compiled.named_modules() if other.is_compiled_module(module)}


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "mixtral", "gpt2", "bert", "vit", "t5"])
def test_the_regions_are_those_of_accelerate(name):
    model = skeleton(name)
    assert ours(model) == theirs(model)
    assert len(ours(model)) > 12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "depth", "inputs"),
    [
        ("llama", {"num_hidden_layers": 2}, {"input_ids": tokens(), "use_cache": False}),
        ("gpt2", {"n_layer": 2}, {"input_ids": tokens(), "use_cache": False}),
        ("bert", {"num_hidden_layers": 2}, {"input_ids": tokens()}),
        ("vit", {"num_hidden_layers": 2}, {"pixel_values": torch.ones(1, 3, 32, 32)}),
        (
            "t5",
            {"num_layers": 2},
            {"input_ids": tokens(), "decoder_input_ids": tokens(4), "use_cache": False},
        ),
    ],
)
def test_the_same_weights_run_compiled_as_under_accelerate(name, depth, inputs, recorder):
    torch.compiler.reset()  # Accelerate's regions count against one limit for the whole process.
    model = build(name, **depth)
    expected = compile_regions(model, backend="recorder")(**inputs).logits
    under_accelerate = recorder.ran(model)
    torch.testing.assert_close(ce.compiled_copy(model, load(REGIONAL, model))(**inputs).logits, expected)
    assert recorder.ran(model) == under_accelerate
    assert len(under_accelerate) >= 4
    model(**inputs)
    assert recorder.ran(model) == []


def test_resnet_differs_because_no_two_stages_are_alike():
    model = skeleton("resnet")
    stages = {f"resnet.encoder.stages.{index}" for index in range(4)}
    assert theirs(model) - ours(model) == stages
    assert ours(model) - theirs(model) == set(ce.select(model, "resnet.encoder.stages.*.layers.*"))


@pytest.mark.parametrize(
    ("model", "under_accelerate", "here"),
    [
        (Block(a=linear(), b=linear()), {""}, {""}),
        (Block(a=nn.ModuleList([linear()]), b=linear()), {"a.0", "b"}, {""}),
        (Block(a=nn.Sequential(linear(), linear())), {""}, {"a.0", "a.1"}),
        (
            Block(a=nn.ModuleList([Block(), OtherBlock(), Block()])),
            {"a.0", "a.1", "a.2"},
            {"a.0", "a.1", "a.2"},
        ),
        (Block(a=nn.ModuleList([linear(), nn.ReLU(), linear()])), {""}, {"a.0", "a.1", "a.2"}),
    ],
)
def test_small_models_differ_as_the_docs_say(model, under_accelerate, here):
    assert (theirs(model), ours(model)) == (under_accelerate, here)


@pytest.mark.parametrize("suffix", ["yaml", "json"])
def test_a_file_that_accelerate_saved(tmp_path, suffix):
    answers = {
        "dynamo_backend": "INDUCTOR",
        "dynamo_mode": "reduce-overhead",
        "dynamo_use_fullgraph": True,
        "dynamo_use_dynamic": False,
        "dynamo_use_regional_compilation": True,
    }
    path = tmp_path / f"default_config.{suffix}"
    getattr(launcher_config(answers), f"to_{suffix}_file")(path)
    expected = ce.Plan().compile(
        "@repeated, @rest", backend="inductor", mode="reduce-overhead", fullgraph=True, dynamic=False
    )
    assert load(path) == load(launcher_config(answers)) == expected


def test_a_saved_file_without_dynamo_is_eager_with_a_notice(tmp_path):
    launcher_config({}).to_yaml_file(tmp_path / "config.yaml")
    with pytest.warns(ce.ExplorerWarning, match="no 'dynamo_config' section"):
        assert load(tmp_path / "config.yaml") == ce.Plan()


def test_settings_without_a_backend_are_eager_with_a_notice():
    with pytest.warns(ce.ExplorerWarning, match="no 'dynamo_backend'"):
        assert load({"dynamo_config": {"dynamo_mode": "max-autotune"}}) == ce.Plan()


def test_regional_off_compiles_the_whole_model_with_its_settings(llama, recorder):
    config = {"dynamo_backend": "RECORDER", "dynamo_mode": "max-autotune", "dynamo_use_dynamic": True}
    with ce.apply(llama, load({"dynamo_config": config}, llama)):
        llama(tokens())
    assert recorder.take(llama) == [("", {"mode": "max-autotune"})]
    assert recorder.graphs[0].is_dynamic


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("dynamo_config: {dynamo_backend: NO}", ce.Plan()),
        ("dynamo_config: {dynamo_backend: 'NO', dynamo_use_fullgraph: true}", ce.Plan()),
        (
            "dynamo_config: {backend: Eager, use_fullgraph: yes}",
            ce.Plan.full(backend="eager", fullgraph=True),
        ),
        ("{distributed_type: NO, dynamo_backend: INDUCTOR}", ce.Plan.full(backend="inductor")),
        ("dynamo_backend: eager", ce.Plan.full(backend="eager")),
    ],
)
def test_spellings(text, expected):
    assert ce.recipes.loads(text, system="accelerate") == expected


def test_its_plugin_object():
    plugin = TorchDynamoPlugin(backend="inductor", fullgraph=True, use_regional_compilation=True)
    assert load(plugin) == ce.Plan().compile("@repeated, @rest", backend="inductor", fullgraph=True)
    assert load(TorchDynamoPlugin()) == ce.Plan()


def test_the_environment_fills_in_and_the_file_wins(monkeypatch):
    values = {"BACKEND": "INDUCTOR", "MODE": "max-autotune", "USE_FULLGRAPH": "True", "USE_DYNAMIC": "False"}
    for name, value in (values | {"USE_REGIONAL_COMPILATION": "1"}).items():
        monkeypatch.setenv(f"ACCELERATE_DYNAMO_{name}", value)
    settings = {"backend": "inductor", "mode": "max-autotune", "dynamic": False}
    assert (
        load(None)
        == load(TorchDynamoPlugin())
        == ce.Plan().compile("@repeated, @rest", fullgraph=True, **settings)
    )
    assert load({"use_fullgraph": False, "use_regional_compilation": False}) == ce.Plan.full(**settings)
    assert load({"dynamo_config": {"dynamo_backend": False}}) == ce.Plan()
    monkeypatch.setenv("ACCELERATE_DYNAMO_USE_DYNAMIC", "perhaps")
    with pytest.raises(RecipeError, match=r"'perhaps'.*ACCELERATE_DYNAMO_USE_DYNAMIC"):
        load(None)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"dynamo_use_regional": True}, "Nearest: .*'dynamo_use_regional_compilation'"),
        ({"backend": "eager", "dynamo_backend": "inductor"}, "given twice"),
        ({"dynamo_use_fullgraph": "sometimes"}, "dynamo_use_fullgraph='sometimes'"),
    ],
)
def test_a_wrong_section_is_refused(section, message):
    with pytest.raises(RecipeError, match=message):
        load({"dynamo_config": section})


def test_a_copy_keeps_checkpoint_keys_indexing_aliases_and_its_own_hooks(recorder):
    model = Block(
        mixed=nn.ModuleList([linear(), nn.ReLU(), linear()]),
        named=nn.ModuleDict({"x": linear(), "y": linear()}),
    )
    model.alias = model.named["x"]
    model.remember = model.forward
    copy = ce.compiled_copy(model, load(REGIONAL, model))
    torch.testing.assert_close(copy(torch.ones(4)), model(torch.ones(4)))
    assert recorder.ran(model) == ["mixed.0", "mixed.2", "named.x", "named.y", "named.x"]
    assert list(copy.state_dict()) == list(model.state_dict())
    assert copy.alias is copy.named["x"]
    assert copy.mixed[2].weight is model.mixed[2].weight
    assert copy.remember.__self__ is copy
    assert ce.applied_to(copy).original is model


@pytest.mark.parametrize("in_place", [False, True])
def test_the_tree_answers_its_four_questions(llama, in_place):
    if in_place:
        other.compile_regions_deepspeed(llama, backend="eager")
    tree = ModuleTree(llama if in_place else compile_regions(llama, backend="eager"))
    assert {path for path, node in tree.nodes.items() if node.compiled_by_user} == ours(tree)
    assert [path for path, node in tree.nodes.items() if node.holds_compiled] == ["", "model", "model.layers"]
    [group] = ce.find_repeats(tree)
    assert (group.parent, len(group.paths)) == ("model.layers", 3)


def test_tf32_that_accelerate_would_turn_on_is_named(monkeypatch):
    section = {"dynamo_config": {"dynamo_backend": "eager"}}
    for quiet in ({"mixed_precision": "bf16"}, {"mixed_precision": "no", "use_cpu": True}):
        load(section | quiet)
    for off in ("no", False):
        with pytest.warns(ce.ExplorerWarning, match="turns TF32 on"):
            load(section | {"mixed_precision": off})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.warns(ce.ExplorerWarning, match="turns TF32 on"):
        load(section)


@pytest.mark.parametrize(("version", "dynamo"), [(1, None), (2, {"capture_scalar_outputs": True})])
def test_regional_compilation_under_fsdp2_captures_scalars(version, dynamo):
    config = {
        "distributed_type": "FSDP",
        "fsdp_config": {"fsdp_version": version},
        "dynamo_config": {"dynamo_backend": "eager", "dynamo_use_regional_compilation": True},
    }
    assert ce.recipes.load(config, "accelerate").rules[0].settings.dynamo == dynamo
