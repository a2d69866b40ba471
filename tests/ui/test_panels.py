"""Clicks, and what the panels then hold. No job runs here."""

import ipywidgets
import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.runtime import thunder
from compile_explorer.ui.model.outline import class_hue
from tests.ui.widgets import (
    HOSTILE,
    Block,
    click,
    control,
    markup,
    on_row,
    row,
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


def test_the_form_has_every_setting(explore):
    ex = explore()
    on_row(ex, "inspect", "model.layers")
    values = {"backend": "inductor", "options": "{'cpp_wrapper': True}", "dynamic": "False", "nvtx": True}
    values |= {"fullgraph": True, "recompile_limit": 3, "on_error": "raise", "mode": "default"}
    assert set(values) == set(ce.Plan.regional().rules[0].settings.__class__.model_fields)
    for name, value in values.items():
        control(ex, name).value = value
    click(ex, "Compile with these settings")
    assert ex.plan == ce.Plan.regional(
        **values | {"options": {"cpp_wrapper": True}, "dynamic": False, "mode": None}
    )


def test_options_are_read_and_never_run(explore):
    ex = explore()
    ex.inspect("lm_head")
    control(ex, "options").value = "print('ran')"
    click(ex, "Compile with these settings")
    assert "Write a Python dict" in text(ex)
    assert control(ex, "options").value == "print('ran')"
    with pytest.raises(ce.ExplorerError, match="Write a Python dict"):
        ex.wait()


def test_a_click_handler_that_raises_is_shown_and_raised_from_wait(explore, monkeypatch):
    ex = explore()
    with monkeypatch.context() as patch:
        patch.setattr("compile_explorer.ui.model.editing.preset_plan", lambda *_: 1 / 0)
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
    control(ex, "backend").label = "thunder (unavailable)"
    assert reason in text(ex)


def test_export_offers_the_plans_own_code_first(explore):
    ex = explore(plan=ce.Plan.regional(backend="aot_eager").eager("model.layers.0"))
    click(ex, "Export")
    shown = text(ex)
    assert shown.index(f"plan = {ex.plan!r}\napplied = ce.apply") < shown.index(
        ex.plan.to_code(ex.workload.model)
    )


def test_a_plan_is_saved_and_loaded_by_clicks(explore, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ex = explore(plan=ce.Plan.regional(dynamic=True))
    for button in ("Export", "Save plan", "Eager", "Import", "Load plan"):
        click(ex, button)
    assert ex.plan == ce.Plan.load("plan.json") == ce.Plan.regional(dynamic=True)


def test_the_widget_starts_from_a_recipe_file(explore, tmp_path):
    recipe = tmp_path / "accelerate.yaml"
    recipe.write_text(
        "dynamo_config:\n  dynamo_backend: AOT_EAGER\n  dynamo_use_regional_compilation: true\n"
    )
    ex = explore()
    click(ex, "Recipe…")
    control(ex, "System").value, control(ex, "Recipe file").value = "accelerate", str(recipe)
    click(ex, "Load recipe")
    assert ex.plan == ce.recipes.load(recipe, system="accelerate", model=ex.workload.model)
    assert switch(ex, "model.layers") == ("on", "aot_eager")


def test_the_nsys_line_is_shown_for_its_plan_only(explore, tmp_path):
    ex = explore(*stack(), plan=ce.Plan.regional(nvtx=True))
    click(ex, "Export")
    control(ex, "nsys folder").value = str(tmp_path / "my run")
    click(ex, "Show nsys line")
    assert ex.nsys_command(tmp_path / "my run") in text(ex)
    assert "nsys profile" in text(ex)
    click(ex, "Whole model")
    assert "nsys profile" not in text(ex)


@pytest.mark.parametrize("name", [HOSTILE, "a'\"b", r"$\frac$"])
def test_a_modules_name_stays_text(explore, name):
    model = nn.Sequential()
    model.add_module(name, type(name, (Block,), {})())
    ex = explore(model, torch.ones(8))
    on_row(ex, "toggle", name)
    on_row(ex, "inspect", name)
    for tab in ("module", "export"):
        ex.show(tab)
        assert name in text(ex)
        assert "<img" not in markup(ex)
    assert list(ce.apply(model, eval(repr(ex.plan))).status()) == [name]


def test_the_number_of_widgets_does_not_grow_with_the_model(explore):
    def models(ex):
        shown = list(ex._shown().kit._widgets)
        return {
            part
            for w in shown
            for part in (w, w.layout, getattr(w, "style", w))
            if isinstance(part, ipywidgets.Widget)
        }

    small, large = explore(*stack()), explore(*stack(*(Block() for _ in range(1000))))
    assert len(models(small)) == len(models(large)) < 300
    assert set(visible(large._shown().widget)) < models(large)


def test_a_class_has_the_same_colour_in_every_session():
    assert class_hue("Linear") == 221
