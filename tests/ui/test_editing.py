import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import compile_explorer as ce
from compile_explorer.plans.plan import Rule
from compile_explorer.plans.regions import resolve
from compile_explorer.plans.settings import Settings
from compile_explorer.structure.selectors import select_nodes
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.ui.model.outline import Outline
from compile_explorer.ui.model.plan_edits import describe, with_rule
from compile_explorer.ui.model.selector_help import completions
from tests.models import build

LLAMA = Outline(ModuleTree(build("llama", num_hidden_layers=6)))
ON, OFF, AOT = Settings(), None, Settings(backend="aot_eager")


def clicked(plan, *clicks):
    for selector, settings in clicks:
        plan = with_rule(LLAMA, plan, Rule(describe(LLAMA, select_nodes(LLAMA.tree, selector)), settings))
    return [(rule.selector, rule.settings) for rule in plan.rules]


def layers(numbers, settings, inside=""):
    return [(f"model.layers.{number}{inside}", settings) for number in numbers]


@pytest.mark.parametrize(
    ("start", "clicks", "rules"),
    [
        (ce.Plan(), layers([2], ON), [("model.layers.2", ON)]),
        (ce.Plan(), layers([2, 0, 1], ON), [("model.layers[:3]", ON)]),
        (ce.Plan(), layers([0, 2, 4], ON), [("model.layers[::2]", ON)]),
        (ce.Plan(), layers([0, 1, 5], ON), [("model.layers[:2], model.layers.5", ON)]),
        (ce.Plan(), layers(range(6), ON), [("@repeated", ON)]),
        (ce.Plan(), layers(range(6), ON, ".mlp"), [("model.layers.*.mlp", ON)]),
        (ce.Plan(), layers([0, 1, 2], ON) + layers([2], OFF), [("model.layers[:2]", ON)]),
        (ce.Plan(), layers([3], ON) + layers([3], OFF), []),
        (ce.Plan(), layers([3], ON) + layers([3], AOT), [("model.layers.3", AOT)]),
        (ce.Plan.regional(), layers([0, 1], OFF), [("@repeated", ON), ("model.layers[:2]", OFF)]),
        (ce.Plan.regional(), layers([0], OFF) + layers([0], ON), [("@repeated", ON)]),
        (ce.Plan.regional(), [("@root", AOT)], [("@root", AOT)]),
        (ce.Plan().compile("**.mlp"), layers([0], OFF), [("**.mlp", ON), ("model.layers.0", OFF)]),
    ],
)
def test_clicks_give_short_rules(start, clicks, rules):
    assert clicked(start, *clicks) == rules


@given(
    st.lists(st.tuples(st.sampled_from(list(LLAMA.tree.nodes)), st.sampled_from([ON, OFF, AOT])), max_size=8)
)
def test_shortened_rules_compile_what_the_clicks_asked_for(clicks):
    def effect(rules):
        regions = resolve(LLAMA.tree, ce.Plan(tuple(Rule(*rule) for rule in rules)))
        return {path: region.settings for path, region in regions.items()}

    rules = clicked(ce.Plan(), *clicks)
    assert effect(rules) == effect(clicks)
    assert len(rules) <= len(clicks)


def test_names_with_selector_signs_become_literal_paths():
    outline = Outline(ModuleTree(nn.ModuleDict({"a,b": nn.Linear(2, 2), "*": nn.ReLU(), "c": nn.Tanh()})))
    assert describe(outline, {outline.tree.nodes["a,b"], outline.tree.nodes["*"]}) == ("a,b", "*")


@pytest.mark.parametrize(
    ("text", "offers"),
    [
        ("@re", ["@repeated", "@rest"]),
        ("model.la", ["model.layers"]),
        ("model.layers.*.m", ["model.layers.*.mlp"]),
        ("model.layers[:2].self", ["model.layers[:2].self_attn"]),
        ("@repeated, !lm", ["@repeated, !lm_head"]),
        (":llamaml", [":LlamaMLP"]),
        ("**.gate", ["**.gate_proj"]),
        ("model.layers[:", []),
        ("nonsense.m", []),
    ],
)
def test_completions(text, offers):
    assert completions(LLAMA.tree, text) == offers
