"""The explorer draws in any window, however slowly its scripts load, and says when its kernel is gone."""

import pytest
from playwright.sync_api import expect

from tests.ui.browser.page import SETUP, button, expect_scrolled_to, row, rules, selector_box, shown

pytestmark = pytest.mark.browser

CUT_OFF = """(explorer) => [...explorer.querySelectorAll(".ce-name, .ce-rule, .ce-tree, button")]
    .filter((part) => {
        const [own, around] = [part, part.closest(".ce-module") ?? explorer].map((e) => e.getBoundingClientRect());
        return own.width && (part.scrollWidth > part.clientWidth + 1 || own.right > around.right + 1);
    })
    .map((part) => part.textContent)"""
SLOW_SCRIPTS = """from unittest import mock
from compile_explorer.ui.widgets import kit
def slow(*names, read=kit.front_end):
    return "await new Promise((done) => setTimeout(done, 2500));" + read(*names)
with mock.patch.object(kit, "front_end", slow):
    ex = blocks(plan=AOT); ex.selector = "layers.*"; ex.widget
ex"""


def test_names_come_first_when_narrow_and_plots_stand_beside_the_tree_when_wide(jupyter):
    explorer = shown(
        jupyter,
        """import ipywidgets
model = nn.Sequential()
model.add_module("transformer", nn.Sequential())
model[0].add_module("post_attention", Net(3))
ex = ce.explore(model, torch.ones(2, 8), plan=ce.Plan.regional(backend="eager", dynamic=False), in_process=True)
ex.profile(); ex.wait(); ex.run(sampling_s=0, warm_compile=False); ex.wait(); ex.expand()
place = ipywidgets.VBox([ex.widget], layout={"width": "1000px"})
display(place)
import PIL.Image; PIL.Image.new("RGB", (9, 9))""",
    )
    expect(explorer.get_by_text("Plan time")).to_be_visible()
    parts = (".ce-columns", ".ce-tree", ".ce-tabs", ".ce-figure-compile", ".ce-figure-latency")
    columns, tree, tabs, *plots = (explorer.locator(part).bounding_box() for part in parts)
    assert tabs["y"] == pytest.approx(tree["y"], abs=1)
    for plot in plots:
        assert tree["x"] + tree["width"] <= plot["x"] <= columns["x"] + columns["width"] + 1 - plot["width"]
    # Together they leave half of a laptop's window to the text, whose height depends on fonts and on warnings.
    assert plots[1]["y"] + plots[1]["height"] - plots[0]["y"] < 420
    # Only the explorer's own picture is hidden.
    expect(jupyter.page.locator(".jp-Cell").first.locator(".jp-RenderedImage img")).to_be_visible()

    jupyter.python("place.layout.width = '420px'")
    expect(explorer.get_by_text("Plan time")).to_be_hidden()
    expect(row(explorer, "layers").locator(".ce-chip")).to_be_visible()
    expect(row(explorer, "layers").get_by_role("combobox")).to_be_visible()
    assert explorer.evaluate(CUT_OFF) == []


def test_in_a_narrow_window_a_bars_row_an_opened_tab_and_the_newest_trial_come_into_view(jupyter):
    size = jupyter.page.viewport_size
    jupyter.page.set_viewport_size({"width": 900, "height": 700})
    try:
        explorer = shown(
            jupyter,
            """ex = blocks(20, plan=ce.Plan().compile("layers.0", backend="eager")); ex.expand("layers")
ex.run(sampling_s=0, warm_compile=False); ex._store.update(results=(ex.wait(),) * 12); ex""",
        )
        bar = explorer.locator(".ce-figure-compile").get_by_role("button", name="layers.0")
        bar.evaluate("(bar) => bar.scrollIntoView({block: 'start'})")
        expect(row(explorer, "0")).not_to_be_in_viewport()
        bar.click()
        expect_scrolled_to(explorer, "0")
        row(explorer, "0").locator(".ce-name").click()
        expect(explorer.get_by_role("textbox", name="recompile_limit")).to_be_in_viewport(ratio=1)
        button(explorer, "Tune…").click()
        expect(button(explorer, "Go back to trial 11")).to_be_in_viewport(ratio=1)
    finally:
        jupyter.page.set_viewport_size(size)


def test_scripts_that_load_slowly_still_draw_and_follow(jupyter):
    """After two seconds anywidget gives up on a widget's messages."""
    explorer = shown(jupyter, SLOW_SCRIPTS)
    expect(row(explorer, "layers")).to_have_attribute("aria-checked", "true")
    expect(selector_box(explorer)).to_have_value("layers.*")
    button(explorer, "Exclude matches").click()
    expect(row(explorer, "layers")).to_have_attribute("aria-checked", "false")


def test_the_page_can_draw_before_the_first_update(jupyter):
    explorer = shown(
        jupyter,
        """from unittest import mock
with mock.patch("compile_explorer.ui.widgets.view.View.draw"):
    ex = blocks(plan=AOT); display(ex)""",
    )
    expect(explorer.get_by_role("treeitem").first).to_have_attribute("aria-checked", "mixed")
    expect(selector_box(explorer)).to_be_visible()
    button(explorer, "Whole model").click()
    expect(rules(explorer)).to_have_text(["@root → aot_eager"])


def test_after_a_kernel_restart_it_says_to_run_the_cell_again(jupyter):
    explorer = shown(jupyter, "ex = blocks(); ex")
    expect(explorer.get_by_text("Run its cell again")).to_be_hidden()
    jupyter.restart_kernel()
    jupyter.python(SETUP)
    expect(explorer.get_by_text("Run its cell again")).to_be_visible()
    assert explorer.get_by_role("tree", include_hidden=True).evaluate("(tree) => !!tree.closest('[inert]')")


def test_after_the_kernel_is_shut_down_it_says_so_too(jupyter):
    explorer, session = shown(jupyter, "ex = blocks(); ex"), "jupyterapp.shell.currentWidget.sessionContext"
    jupyter.page.evaluate(f"async () => {{ await {session}.shutdown(); }}")
    try:
        expect(explorer.get_by_text("The kernel has ended")).to_be_visible()
    finally:
        jupyter.page.evaluate(f"async () => {{ await {session}.changeKernel({{name: 'explorer'}}); }}")
        jupyter.python(SETUP)
