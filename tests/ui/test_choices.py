"""The plan holds what the user chose, and nothing else."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import compile_explorer as ce
from compile_explorer.plans.plan import Rule
from compile_explorer.plans.settings import Settings
from compile_explorer.structure.selectors import select_nodes
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.ui.model import plan_edits, selector_help, switching
from compile_explorer.ui.model.outline import Outline
from tests.models import build
from tests.ui.widgets import answer, click, effect, form, messages, on_row, send, set_field, switch

LLAMA = Outline(ModuleTree(build("llama", num_hidden_layers=4)))
BACKENDS = {"model.layers.0": "eager", "model.layers.1": "aot_eager", "model.layers.2": "inductor"}
THREE = ce.Plan(tuple(Rule(path, Settings(backend=name)) for path, name in BACKENDS.items()))


def three(**more):
    return {path: {"backend": name, **more} for path, name in BACKENDS.items()}


def test_one_layers_setting_does_not_spread_to_the_next(explore):
    ex = explore()
    ex.compile("model.layers.0", fullgraph=True)
    on_row(ex, "backend", "model.layers.1", name="aot_eager")
    on_row(ex, "toggle", "model.layers.2")
    assert list(effect(ex).values()) == [{"fullgraph": True}, {"backend": "aot_eager"}, {}]
    assert "0 LlamaDecoderLayer" not in repr(ex)
    assert "settings differ" in repr(ex)
    ex.expand("model.layers")
    assert [line.split()[2] for line in repr(ex).splitlines() if "fullgraph=True" in line] == ["0"]


def test_a_choice_that_was_undone_is_forgotten(explore):
    ex = explore()
    on_row(ex, "backend", "model.layers.1", name="eager")
    click(ex, "Undo")
    click(ex, "Regional")
    assert ex.plan == ce.Plan.regional()


def test_a_preset_keeps_only_what_the_plan_uses_throughout(explore):
    plan = ce.Plan.regional(dynamic=True, backend="inductor", mode="max-autotune")
    ex = explore(plan=plan.compile("lm_head", dynamic=True, mode="max-autotune", fullgraph=True))
    ex.preset("full")
    assert ex.plan == ce.Plan.full(dynamic=True)


def test_the_chosen_preset_keeps_redo(explore):
    ex = explore(plan=ce.Plan.regional())
    for name in ("Whole model", "Undo", "Regional", "Redo"):
        click(ex, name)
    assert ex.plan == ce.Plan.full()


def test_only_the_named_setting_changes_on_layers_that_differ(explore):
    ex = explore(plan=THREE)
    ex.compile("model.layers[:3]", dynamic=True)
    assert effect(ex) == three(dynamic=True)
    assert len(ex.plan.rules) == 3

    ex.inspect("model.layers")
    assert "backend" not in form(ex).shown["values"]
    set_field(ex, "dynamic", "None")
    assert effect(ex) == three()

    ex.selector = "model.layers.*"
    click(ex, "Compile matches")
    assert effect(ex) == three() | {"model.layers.3": {}}
    ex.undo()
    on_row(ex, "toggle", "model.layers")
    assert effect(ex) == three() | {"model.layers.3": {}}


def test_a_layer_comes_back_with_the_settings_of_the_rule_that_reaches_it(explore):
    plan = ce.Plan.full(backend="aot_eager")
    ex = explore(plan=plan)
    on_row(ex, "toggle", "model.layers.1")
    on_row(ex, "toggle", "model.layers.1")
    assert ex.plan == plan


@pytest.mark.parametrize(
    "plan",
    [
        THREE,
        ce.Plan.regional(backend="aot_eager").compile("model.layers.1", backend="eager", fullgraph=True),
        ce.Plan.regional(dynamic={"hidden_states": [1]}),
        ce.Plan.linked(backend="aot_eager"),
    ],
)
@pytest.mark.parametrize("paths", [["model.layers.1"], ["model.layers.1", "model.layers.0.mlp"]])
def test_what_is_switched_off_and_on_comes_back_as_it_was(explore, plan, paths):
    ex = explore(plan=plan)
    before = effect(ex)
    for path in paths * 2:
        on_row(ex, "toggle", path)
    assert (effect(ex), ex.plan.is_linked) == (before, plan.is_linked)


def test_a_position_after_a_keyword_is_explained_wherever_it_matches_nothing(explore):
    ex, selector, meant = explore(), "@repeated[-3:].mlp", "model.layers[-3:].mlp"
    assert selector_help.hint(LLAMA, selector).selector == meant
    assert selector_help.hint(LLAMA, "model.layers.*[-3:].mlp").selector == meant
    for use in (ex.compile, lambda text: ce.apply(ex.workload.model, ce.Plan().compile(text))):
        with pytest.raises(ce.ExplorerError, match=re.escape(meant)):
            use(selector)


def test_a_switch_that_cannot_get_past_partly_on_goes_off(explore):
    ex = explore(plan=THREE)
    on_row(ex, "toggle", "")
    assert switch(ex, "")[0] == "mixed"
    assert effect(ex).items() > three().items()
    on_row(ex, "toggle", "")
    assert ex.plan == ce.Plan()


SELECTORS = st.sampled_from(
    ["@root", "model", "model.layers", "@repeated", "model.layers[:2]", "model.layers.1", "**.mlp", ":Linear"]
)
SETTINGS = st.sampled_from([None, Settings(), Settings(backend="eager"), Settings(fullgraph=True)])


@given(st.lists(st.builds(Rule, SELECTORS, SETTINGS), max_size=4), SELECTORS)
def test_switching_on_changes_one_setting_of_the_matches_and_nothing_else(rules, selector):
    def of_leaves(rules):
        regions = plan_edits.effect_of(LLAMA, tuple(rules)).items()
        return {leaf: s.changed() for node, s in regions for leaf in node.walk() if not leaf.children}

    before = of_leaves(rules)
    after = of_leaves(switching.switched_on(LLAMA, ce.Plan(tuple(rules)), selector, {"nvtx": True}, {}).rules)
    inside = {
        leaf for node in select_nodes(LLAMA.tree, selector) for leaf in node.walk() if not leaf.children
    }
    assert after.keys() == before.keys() | inside
    assert all(after[leaf]["nvtx"] for leaf in inside)
    assert all(
        after[leaf] == had | ({"nvtx": True} if leaf in inside else {}) for leaf, had in before.items()
    )


def test_matches_inside_regions_say_so_and_can_be_compiled_alone(explore):
    plan = ce.Plan.regional(backend="aot_eager").compile("lm_head")
    ex = explore(plan=plan)
    ex.selector = "**.mlp"
    click(ex, "Compile matches")
    assert ex.plan == plan
    assert messages(ex) == ["Nothing changed: the matches are compiled already, as parts of larger regions."]
    answer(ex, "Compile only the matches")
    assert ex.plan == ce.Plan().compile("lm_head").compile("**.mlp", backend="aot_eager")
    assert messages(ex) == []
    ex.eager("model.norm")
    assert messages(ex) == ["Nothing changed: none of the matches is compiled."]


@pytest.mark.parametrize(
    ("selector", "cause", "matches_instead"),
    [
        ("model.layers[:4].self_attn, !model.layers.2", "a module around the matches", 3),
        ("**.gate_proj, ! model.layers[:2], !lm_head", "a module around the matches", 2),
        ("**.gate_proj, lm_head, !:LlamaMLP", "a module around the matches", 1),
        ("@repeated, !model.layers.2.mlp", "then exclude model.layers.2.mlp", None),
        ("@repeated, !lm_head", "none of the matches", None),
        ("@repeated, !**.nonesuch", "no module", None),
    ],
)
def test_an_exclusion_that_takes_nothing_out_is_explained(selector, cause, matches_instead):
    hint = selector_help.hint(LLAMA, selector)
    assert cause in hint.text
    assert (len(select_nodes(LLAMA.tree, hint.selector)) if hint.selector else None) == matches_instead


def test_an_idle_exclusion_from_python_is_mentioned_and_a_working_one_is_not(explore):
    ex = explore()
    ex.compile("**.mlp, !model.layers.2")
    assert len(effect(ex)) == 4
    assert "Write '**.mlp, !model.layers.2.**'." in messages(ex)[0]
    ex.eager("**.mlp, !model.layers.2.**")
    assert (list(effect(ex)), messages(ex)) == (["model.layers.2.mlp"], [])


def test_rules_are_listed_moved_and_removed(explore):
    ex = explore(plan=ce.Plan.regional().eager("model.layers.0").compile_functions(dynamic=True))
    rules = ex._shown().rules.link
    send(rules, action="up", index=1, **rules.rules[1])
    assert [(rule["selector"], rule["outcome"], rule["idle"]) for rule in rules.rules] == [
        ("model.layers.0", "not compiled", True),
        ("@repeated", "auto", False),
        ("functions, such as the loss", "auto, dynamic=True", False),
    ]
    first, _, last = rules.rules
    send(rules, action="up", index=1, **first)
    send(rules, action="remove", index=0, **first)
    send(rules, action="remove", index=0, **first)
    assert messages(ex) == ["Nothing was done, since the rule for model.layers.0 has changed meanwhile."]
    send(rules, action="remove", index=2, **last)
    assert ex.plan == ce.Plan.regional()
