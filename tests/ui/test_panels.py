"""Clicks, and what the panels then hold. No job runs here."""

import ipywidgets
import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.plans.settings import Settings
from compile_explorer.runtime import thunder
from compile_explorer.ui.model.outline import class_hue
from tests.ui.widgets import (
    HOSTILE,
    Block,
    click,
    form,
    markup,
    on_row,
    row,
    set_field,
    stack,
    switch,
    text,
    tree,
    visible,
)


def test_a_groups_switch_has_three_states(explore):
    ex = explore()
    assert switch(ex, "model.layers") == ("off", "")
    on_row(ex, "toggle", "model.layers.1")
    assert switch(ex, "model.layers") == ("mixed", "auto")
    assert switch(ex, "model.layers.1.mlp") == ("inside", "auto")
    on_row(ex, "toggle", "model.layers")
    assert (switch(ex, "model.layers"), ex.plan) == (("on", "auto"), ce.Plan.regional())
    on_row(ex, "toggle", "model.layers")
    assert ex.plan == ce.Plan()


def test_a_backend_on_a_partly_compiled_row_switches_nothing_more_on(explore):
    ex = explore(plan=ce.Plan().compile("model.layers[:2]"))
    on_row(ex, "backend", "model", name="aot_eager")
    assert ex.plan == ce.Plan().compile("model.layers[:2]", backend="aot_eager")


def test_python_can_take_back_what_the_page_unfolded(explore):
    ex = explore()
    at_first = list(tree(ex).expanded)
    tree(ex).set_state({"expanded": [*at_first, row(ex, "model.layers")]})
    assert "+ 3 LlamaDecoderLayer" in repr(ex)
    ex.collapse("model.layers")
    assert tree(ex).expanded == at_first


def test_dynamos_settings_outlast_other_edits(explore):
    ex, dynamo = explore(), {"capture_scalar_outputs": True}
    on_row(ex, "inspect", "model.layers")
    set_field(ex, "dynamo", repr(dynamo))
    set_field(ex, "backend", "eager")
    set_field(ex, "dynamo", '{"suppress_errors": True}')
    ex.preset("linked")
    assert ex.plan == ce.Plan.linked(backend="eager", dynamo=dynamo)
    set_field(ex, "dynamo", "")
    assert ex.plan.rules[0].settings.dynamo is None


def test_the_form_has_every_setting(explore):
    ex = explore()
    on_row(ex, "inspect", "model.layers")
    values = {"backend": "inductor", "options": "{'cpp_wrapper': True}", "dynamic": "False", "nvtx": True}
    values |= {"fullgraph": True, "recompile_limit": "3", "on_error": "raise", "mode": "default"}
    values |= {"dynamo": '{"allow_rnn": True}', "freeze_weights": True}
    assert set(values) == set(Settings.model_fields)
    assert {field["name"] for field in form(ex).fields} == {*values, "dimensions"}
    for name, value in values.items():
        set_field(ex, name, value)
    assert form(ex).shown["values"] == values | {"dimensions": ""}
    assert ex.plan == ce.Plan.regional(
        **values
        | {"options": {"cpp_wrapper": True}, "dynamic": False, "mode": None, "recompile_limit": 3}
        | {"dynamo": {"allow_rnn": True}}
    )


@pytest.mark.parametrize(
    ("name", "typed", "cause"),
    [
        ("options", "print('ran')", "Write a Python dict"),
        ("recompile_limit", "2.5", "recompile_limit=2.5: Input should be a valid integer"),
        ("recompile_limit", "0", "greater than 0"),
        ("recompile_limit", "many", "Cannot read 'many' as recompile_limit"),
    ],
)
def test_typed_settings_are_read_and_never_run_or_rounded(explore, capsys, name, typed, cause):
    ex = explore(*stack())
    ex.inspect("0")
    set_field(ex, name, typed)
    assert cause in text(ex)
    assert (ex.plan, capsys.readouterr().out) == (ce.Plan(), "")
    with pytest.raises(ce.ExplorerError, match=cause):
        ex.wait()


def test_a_click_handler_that_raises_is_shown_and_raised_from_wait(explore, monkeypatch):
    ex = explore()
    with monkeypatch.context() as patch:
        patch.setattr("compile_explorer.ui.model.plan_edits.preset_plan", lambda *_: 1 / 0)
        click(ex, "Regional")
    assert "ZeroDivisionError: division by zero" in text(ex)
    click(ex, "Whole model")
    with pytest.raises(ZeroDivisionError):
        ex.wait()
    assert ex.wait() is None


def test_without_thunder_the_choice_is_greyed_out_with_the_install_line(explore, monkeypatch):
    assert dict(tree(explore()).backends)["thunder"] == ""
    reason = f"Thunder is not installed. Install it with: {thunder.INSTALL_LINE}"
    monkeypatch.setattr(thunder, "why_unavailable", lambda: reason)
    ex = explore()
    assert dict(tree(ex).backends)["thunder"] == reason
    ex.inspect("lm_head")
    assert dict(form(ex).fields[0]["choices"])["thunder"] == reason


def test_export_offers_the_plans_own_code_first(explore):
    ex = explore(plan=ce.Plan.regional(backend="aot_eager").eager("model.layers.0"))
    click(ex, "Export")
    shown = text(ex)
    assert shown.index(f"plan = {ex.plan!r}\napplied = ce.apply") < shown.index(
        ex.plan.to_code(ex.workload.model)
    )


@pytest.mark.parametrize("name", [HOSTILE, "a'\"b", r"$\frac$"])
def test_a_modules_name_stays_text(explore, name):
    model = nn.Sequential()
    model.add_module(name, type(name, (Block,), {})())
    ex = explore(model, torch.ones(8))
    on_row(ex, "toggle", name)
    on_row(ex, "inspect", name)
    assert ex._shown().rules.link.rules[0]["selector"] == name
    for tab, shown in (("module", name), ("export", repr(ex.plan))):
        ex.show(tab)
        assert shown in text(ex)
        assert "<img" not in markup(ex)
    assert list(ce.apply(model, eval(repr(ex.plan))).status()) == [name]


def test_the_number_of_widgets_does_not_grow_with_the_model(explore):
    def models(ex):
        shown = list(ex._shown().kit._widgets)
        return {
            part
            for w in shown
            for part in (w, getattr(w, "layout", w), getattr(w, "style", w))
            if isinstance(part, ipywidgets.Widget)
        }

    small, large = explore(*stack()), explore(*stack(*(Block() for _ in range(1000))))
    assert len(models(small)) == len(models(large)) < 300
    assert set(visible(large._shown().widget)) < models(large)


def test_a_class_has_the_same_colour_in_every_session():
    assert class_hue("Linear") == 221
