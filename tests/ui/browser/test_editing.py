"""Changing the plan with real keys and clicks. Nothing compiles here."""

import time

import pytest
from playwright.sync_api import expect

from scripts.jupyter_browser import PATIENCE_S
from tests.ui.browser.page import button, expect_scrolled_to, row, rules, selector_box, shown

pytestmark = pytest.mark.browser

NOTEBOOK = """() => {
    const notebook = jupyterapp.shell.currentWidget.content;
    return [notebook.activeCellIndex, ...notebook.widgets.map(({ model }) => [model.type, model.executionCount])];
}"""


def test_keys_act_on_the_control_and_never_on_the_notebook(jupyter):
    jupyter.run_cell("pass", 1)
    explorer = shown(jupyter, "ex = blocks(plan=AOT); ex.inspect('layers.1'); ex")
    keyboard, backend = jupyter.page.keyboard, row(explorer, "1").get_by_role("combobox")
    row(explorer, "1").locator(".ce-name").click()
    before = jupyter.page.evaluate(NOTEBOOK)

    def press_the_notebooks_keys():
        for key in ("x", "b", "m", "Shift+Enter"):
            keyboard.press(key)

    press_the_notebooks_keys()
    keyboard.press("Tab")
    expect(backend).to_be_focused()
    for key in ("ArrowUp", "ArrowUp", "Escape", "ArrowUp", "ArrowDown", "ArrowDown", "Enter"):
        keyboard.press(key)
    expect(rules(explorer)).to_have_text(["@repeated → aot_eager", "layers.1 → eager"])
    assert jupyter.python("print(len(ex._store.state.undoable))") == "1"  # None on the way was applied.
    expect(backend).to_have_value("eager")

    explorer.get_by_role("combobox", name="mode").focus()
    keyboard.press("m")
    keyboard.press("Tab")
    expect(rules(explorer).last).to_have_text("layers.1 → eager, mode=max-autotune")
    for place in (button(explorer, "Module"), explorer.locator(".ce-status")):
        place.click()
        press_the_notebooks_keys()
    assert jupyter.page.evaluate(NOTEBOOK) == before

    explorer.get_by_role("tree").focus()
    with jupyter.page.expect_response(
        lambda response: response.request.method == "PUT" and ".ipynb" in response.url
    ):
        keyboard.press("ControlOrMeta+s")


def test_tab_leaves_a_finished_selector_and_enter_compiles_it(jupyter):
    explorer = shown(jupyter, "ex = blocks(25); ex")
    box = selector_box(explorer)
    box.press_sequentially("layers.2")
    expect(explorer.get_by_role("option", name="layers.20")).to_be_visible()
    box.press("Tab")
    expect(button(explorer, "Compile matches")).to_be_focused()
    expect(box).to_have_value("layers.2")
    box.press("Enter")
    expect(rules(explorer)).to_have_text(["layers.2 → auto"])


def test_a_selector_that_would_do_nothing_says_so_and_offers_what_works(jupyter):
    explorer = shown(jupyter, "ex = blocks(plan=AOT); ex")
    selector_box(explorer).fill("layers.*.0, !layers.2")
    expect(explorer.get_by_text("'!layers.2' excludes nothing")).to_be_visible()
    button(explorer, "Use layers.*.0, !layers.2.**").click()
    expect(explorer.locator(".ce-count")).to_have_text("2 matches")
    jupyter.page.keyboard.press("Enter")
    button(explorer, "Compile only the matches").click()
    expect(row(explorer, "layers")).to_have_attribute("aria-checked", "mixed")
    assert jupyter.python("print(*ex._store.state.regions)") == "layers.0.0 layers.1.0 layers.2"


def test_found_rows_and_matches_come_into_view_and_unfold(jupyter):
    explorer = shown(jupyter, "ex = blocks(400); ex")
    selector_box(explorer).fill("layers.317")
    expect_scrolled_to(explorer, "317")
    selector_box(explorer).fill("layers[200:204]")
    expect_scrolled_to(explorer, "200")

    search = explorer.get_by_role("searchbox")
    search.press_sequentially("layers.317")
    expect(explorer.get_by_role("treeitem")).to_have_count(3)
    jupyter.page.keyboard.press("Enter")
    jupyter.page.keyboard.press("ArrowRight")
    expect(explorer.get_by_role("treeitem")).to_have_count(5)
    deadline = time.monotonic() + PATIENCE_S  # The page folds first, and tells the kernel afterwards.
    while jupyter.python("print(len(repr(ex).splitlines()))") != "5":
        assert time.monotonic() < deadline
    search.fill("")
    expect_scrolled_to(explorer, "317")


def test_rules_are_moved_and_removed_and_rows_show_their_settings(jupyter):
    explorer = shown(
        jupyter, "ex = blocks(plan=AOT.compile('layers.1', fullgraph=True)); ex.expand('layers'); ex"
    )
    expect(row(explorer, "1").locator(".ce-tag-settings")).to_have_text("fullgraph=True")
    button(explorer, "Move rule 2 up").click()
    expect(rules(explorer)).to_have_text(["layers.1 → auto, fullgraph=True", "@repeated → aot_eager"])
    expect(explorer.get_by_role("listitem").first).to_contain_text("no effect")
    expect(row(explorer, "1").locator(".ce-tag-settings")).to_be_hidden()
    button(explorer, "Remove rule 2").press("Enter")
    expect(rules(explorer)).to_have_text(["layers.1 → auto, fullgraph=True"])


def test_the_form_keeps_an_edit_when_another_row_is_clicked_and_refuses_a_fraction(jupyter):
    explorer = shown(jupyter, "ex = blocks(plan=AOT); ex.inspect('layers.0'); ex")
    limit = explorer.get_by_role("textbox", name="recompile_limit")
    limit.fill("3")
    row(explorer, "1").locator(".ce-name").click()
    expect(rules(explorer).last).to_have_text("layers.0 → aot_eager, recompile_limit=3")
    expect(limit).to_have_value("8")

    limit.fill("2.5")
    limit.press("Enter")
    expect(explorer.get_by_role("alert")).to_contain_text("recompile_limit=2.5")
    expect(limit).to_have_value("2.5")
    expect(rules(explorer)).to_have_count(2)
    limit.press("Escape")
    expect(limit).to_have_value("8")

    limit.press_sequentially("many")
    button(explorer, "Run").click()
    expect(explorer.get_by_role("alert")).to_contain_text("Nothing was started")
    expect(limit).to_have_attribute("aria-invalid", "true")
    assert jupyter.python("print(ex._store.run)") == "None"

    row(explorer, "layers").locator(".ce-name").click()
    expect(limit).to_have_attribute("placeholder", "several")
    explorer.get_by_role("checkbox", name="nvtx").click()
    expect(rules(explorer)).to_have_text(
        ["@repeated → aot_eager, nvtx=True", "layers.0 → aot_eager, nvtx=True, recompile_limit=3"]
    )


def test_a_click_that_ends_the_typing_hits_the_rule_that_was_pressed(jupyter):
    plan = "ce.Plan().compile('layers.0', recompile_limit=3).compile('layers.1', backend='eager').compile('layers.2')"
    explorer = shown(jupyter, f"ex = blocks(plan={plan}); ex.inspect('layers.0'); ex")
    limit = explorer.get_by_role("textbox", name="recompile_limit")
    for typed, delay_ms, pressed, left in (
        ("4", 500, "Remove rule 2", ["layers.2 → auto", "layers.0 → auto, recompile_limit=4"]),
        ("8", 0, "Move rule 2 up", ["layers.0, layers.2 → auto"]),
    ):
        limit.fill(typed)
        button(explorer, pressed).click(delay=delay_ms)
        expect(rules(explorer)).to_have_text(left)
    expect(explorer.get_by_text("has changed meanwhile")).to_be_visible()


def test_a_layer_comes_back_as_it_was_and_keys_stay_on_what_is_seen(jupyter):
    explorer = shown(
        jupyter, "ex = blocks(plan=ce.Plan().compile('layers.1', backend='eager')); ex.expand(); ex"
    )
    keyboard = jupyter.page.keyboard
    explorer.get_by_role("searchbox").fill("nonesuch")
    expect(explorer.get_by_role("treeitem")).to_have_count(0)
    explorer.get_by_role("tree", include_hidden=True).press("Space")
    explorer.get_by_role("searchbox").fill("Block")
    switch = explorer.get_by_role("treeitem", name="1, Block").get_by_role("checkbox")
    for left in ([], ["layers.1 → eager"]):
        switch.click()
        expect(rules(explorer)).to_have_text(left)

    button(explorer, "Undo").focus()
    for left in ([], ["layers.1 → eager"]):
        keyboard.press("Enter")
        expect(rules(explorer)).to_have_text(left)
    expect(button(explorer, "Undo")).to_be_disabled()
    expect(explorer.locator(".ce-line:focus")).to_have_count(1)


def test_paste_upload_save_and_copy(jupyter):
    explorer = shown(jupyter, "ex = blocks(); ex.show('import'); ex")
    config = "dynamo_config:\n  dynamo_backend: eager\n"
    explorer.get_by_role("textbox", name="Configuration").press_sequentially(config)
    button(explorer, "Load text").click()
    expect(explorer.get_by_text("Loaded the pasted text as accelerate reads it")).to_be_visible()

    file = jupyter.folder / "nemo.yaml"
    file.write_text("module_selector: layers.1\n", "utf-16")
    with jupyter.page.expect_file_chooser() as chooser:
        button(explorer, "Upload…").click()
    chooser.value.set_files(file)
    expect(rules(explorer)).to_have_text(["layers.1 → auto"])

    button(explorer, "Export").click()
    path = explorer.get_by_role("textbox", name="Plan")
    path.fill(file.name)
    path.press("Enter")
    expect(button(explorer, "Overwrite")).to_be_in_viewport()
    assert file.read_text("utf-16") == "module_selector: layers.1\n"
    button(explorer, "Overwrite").click()
    expect(explorer.get_by_text("Saved the plan as nemo.yaml.")).to_be_visible()
    expect(path).to_be_focused()

    button(explorer, "Copy").first.click()
    expect(button(explorer, "Copied")).to_be_visible()
    for name in ("Eager", "Import"):
        button(explorer, name).click()
    pasted = explorer.get_by_role("textbox", name="Configuration")
    pasted.clear()
    pasted.press("ControlOrMeta+v")
    expect(pasted).to_have_value(
        'import compile_explorer as ce\n\nplan = ce.Plan().compile("layers.1")\napplied = ce.apply(model, plan)'
    )
    explorer.get_by_role("textbox", name="File").fill(file.name)
    jupyter.page.keyboard.press("Enter")
    expect(rules(explorer)).to_have_text(["layers.1 → auto"])
