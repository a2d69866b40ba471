import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import compile_explorer as ce
from compile_explorer.errors import PlanError, SelectorError
from compile_explorer.plans.regions import resolve
from tests.models import build
from tests.shapes import (
    Block,
    linear,
    models,
    models_with_aliases,
    process_group,
    skeleton,
    with_checkpoints,
    with_lora,
)


def plan_of(*rules):
    """Each rule is a selector and a backend's name, or None for eager."""
    plan = ce.Plan()
    for selector, backend in rules:
        plan = plan.eager(selector) if backend is None else plan.compile(selector, backend=backend)
    return plan


def backends(model, *rules):
    return {path: region.settings.backend for path, region in resolve(model, plan_of(*rules)).items()}


def stack():
    return Block(layers=nn.ModuleList(Block(attn=linear(), mlp=linear()) for _ in range(2)), head=linear())


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([], {}),
        ([("", "A")], {"": "A"}),
        ([("layers", "A")], {"layers.0": "A", "layers.1": "A"}),
        ([("@repeated", "A"), ("layers[-1]", "B")], {"layers.0": "A", "layers.1": "B"}),
        ([("layers[-1]", "B"), ("@repeated", "A")], {"layers.0": "A", "layers.1": "A"}),
        ([("@repeated", "A"), ("layers.0.attn", None)], {"layers.0.mlp": "A", "layers.1": "A"}),
        ([("layers.0.attn", None), ("", "A")], {"": "A"}),
        ([("", "A"), ("**.mlp", "A")], {"": "A"}),
        ([("", "A"), ("head", None), ("head", "A")], {"": "A"}),
        ([("**.mlp", "A"), ("", None)], {}),
        (
            [("", "A"), ("layers.1.mlp", "B")],
            {"layers.0": "A", "layers.1.attn": "A", "layers.1.mlp": "B", "head": "A"},
        ),
    ],
)
def test_rules_resolve_into_regions(rules, expected):
    assert list(backends(stack(), *rules).items()) == list(expected.items())


def test_containers_mean_their_children_and_a_sequential_is_called_whole():
    model = Block(heads=nn.ModuleDict({"x": nn.ModuleList([linear()]), "y": nn.Sequential(linear())}))
    assert backends(model, ("heads", "A")) == {"heads.x.0": "A", "heads.y": "A"}


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([("left.0", "A"), ("right.0", "B")], {"left.0": "B"}),
        ([("right", "A")], {"left.0": "A"}),
        ([("right", "A"), ("left", "B")], {"left.0": "B"}),
        ([("left", "A"), ("right", None)], {}),
    ],
)
def test_a_module_under_two_paths_is_one_region(rules, expected):
    shared = linear()
    assert backends(Block(left=nn.ModuleList([shared]), right=nn.ModuleList([shared])), *rules) == expected


def test_a_module_that_all_blocks_share_neither_nests_nor_splits_them():
    rope = linear()
    model = Block(rope=rope, layers=nn.ModuleList(Block(rope=rope, mlp=linear()) for _ in range(2)))
    assert backends(model, ("@repeated, @rest", "A")) == {"layers.0": "A", "layers.1": "A"}
    assert backends(model, ("@repeated", "A"), ("layers.0", None)) == {"layers.1": "A"}
    assert backends(model, ("@repeated", "A"), ("rope", None)) == {"layers.0.mlp": "A", "layers.1.mlp": "A"}


class Trainer(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.loss = model, nn.CrossEntropyLoss()

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss


def with_mixed_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]), mixed=True)


@pytest.mark.parametrize(
    "wrap",
    [
        with_lora,
        with_mixed_lora,
        with_checkpoints,
        DistributedDataParallel,
        Trainer,
        lambda model: DistributedDataParallel(with_lora(with_checkpoints(model))),
    ],
)
def test_a_plan_for_the_bare_model_picks_the_same_modules_inside_wrappers(wrap):
    plans = [
        ce.Plan.full(),
        ce.Plan.regional().eager("model.layers.0.self_attn"),
        ce.Plan().compile("@layers, @rest, !model.layers[0]"),
        ce.Plan().compile("model.layers.*.mlp").compile(["lm_head"]),
        ce.Plan().compile(":LlamaDecoderLayer"),
    ]
    model = build("llama", num_hidden_layers=2)
    bare = [[region.node.module for region in resolve(model, plan).values()] for plan in plans]
    with process_group():
        wrapped = wrap(model)
        by_real_path = dict(wrapped.named_modules())
        assert [[by_real_path[path] for path in resolve(wrapped, plan)] for plan in plans] == bare


def test_a_wrapper_is_never_a_region_even_by_name():
    model = with_lora(build("llama", num_hidden_layers=1))
    assert backends(model, ("base_model", "A")) == backends(model, ("**", "A")) == {"base_model.model": "A"}


def test_a_trainer_with_weights_of_its_own_is_a_model_itself():
    trainer = Trainer(linear())
    trainer.head = linear()
    assert ce.select(trainer, "@root") == [""]


def test_a_rule_that_matches_nothing_is_an_error():
    with pytest.raises(SelectorError, match=r"'\*\*.ffn' matches nothing in LlamaForCausalLM"):
        backends(skeleton("llama", num_hidden_layers=1), ("**.ffn", None))
    with pytest.raises(SelectorError, match=r"no repeated blocks; use ce.Plan.full"):
        resolve(linear(), ce.Plan.regional())
    with pytest.raises(PlanError, match=r"Expected a ce\.Plan"):
        resolve(linear(), "@repeated")


def draw_rules(data, model):
    paths = st.sampled_from([path for path, _ in model.named_modules(remove_duplicate=False)])
    rule = st.tuples(st.lists(paths, min_size=1, max_size=2), st.sampled_from(["A", "B", None]))
    return data.draw(st.lists(rule, min_size=1, max_size=4))


def lies_in(path, ancestor):
    return not ancestor or f"{path}.".startswith(f"{ancestor}.")


@given(models_with_aliases(), st.data())
def test_regions_never_nest_and_come_in_model_order(model, data):
    regions = backends(model, *draw_rules(data, model))
    assert list(regions) == [path for path, _ in model.named_modules() if path in regions]
    modules = {model.get_submodule(path) for path in regions}
    for module in modules:
        assert modules.intersection(module.modules()) == {module}
        assert not isinstance(module, nn.ModuleList | nn.ModuleDict)


@given(models, st.data())
def test_the_last_rule_wins_and_regions_are_as_large_as_it_allows(model, data):
    rules = draw_rules(data, model)
    regions = backends(model, *rules)
    modules = dict(model.named_modules())
    wanted = dict.fromkeys(modules)
    for paths, backend in rules:
        wanted.update({path: backend for path in modules if any(lies_in(path, p) for p in paths)})
    for path, module in modules.items():
        is_uniform = all(wanted[other] == wanted[path] for other in modules if lies_in(other, path))
        got = [backend for region, backend in regions.items() if lies_in(path, region)]
        if not is_uniform or wanted[path] is None:
            assert got == []
        elif not isinstance(module, nn.ModuleList | nn.ModuleDict):
            assert got == [wanted[path]]
