"""The main flows, from the first click to a result."""

import os
import re

import psutil
import pytest
from playwright.sync_api import expect

from scripts.jupyter_browser import PATIENCE_S
from tests.ui.browser.page import button, row, rules, shown
from tests.ui.widgets import HOSTILE

pytestmark = pytest.mark.browser


def test_the_kernel_has_the_versions_asked_for(jupyter):
    import ipykernel
    import ipywidgets

    here = f"{ipywidgets.__version__} {ipykernel.__version__}"
    wanted = "7.7.1 6.17.1" if "EXPLORER_KERNEL_PACKAGES" in os.environ else here
    assert (
        jupyter.python("import ipywidgets as w, ipykernel as k; print(w.__version__, k.__version__)")
        == wanted
    )


def test_selector_switch_run_and_live_plots_on_the_built_in_model(jupyter):
    explorer = shown(jupyter, "ex = ce.explore(plan=ce.Plan().compile('lm_head', backend='aot_eager')); ex")
    explorer.get_by_role("combobox", name="Selector").press_sequentially("model.layers.*.mlp")
    expect(explorer.locator(".ce-count")).to_have_text("12 matches")
    row(explorer, "layers").locator(".ce-twisty").click()
    row(explorer, "0").get_by_role("combobox").select_option("aot_eager")
    expect(row(explorer, "layers")).to_have_attribute("aria-checked", "mixed")
    assert (
        jupyter.python("print(ex.selector, ex.plan.rules[0].selector)")
        == "model.layers.*.mlp model.layers.0, lm_head"
    )

    explorer.evaluate(
        """(explorer) => {
            window.plots = new Set();
            const plot = explorer.querySelector(".ce-figure-latency");
            new MutationObserver(() => {
                const text = explorer.querySelector(".ce-results").textContent;
                if (/Step so far[0-9]/.test(text) || !text.includes("Verdict")) plots.add(plot.innerHTML);
            }).observe(plot, { subtree: true, childList: true });
        }"""
    )
    button(explorer, "Run").click()
    expect(button(explorer, "Cancel")).to_be_enabled()
    assert jupyter.python("print(ex.running)") == "True"  # The kernel is free.
    expect(explorer.get_by_text("match eager")).to_be_visible()
    assert jupyter.page.evaluate("plots.size") >= 2  # Empty, then with the first samples.
    expect(row(explorer, "0")).to_contain_text("✓ compiled")

    # A bar selects its layer, and the selector box a bar.
    chosen = explorer.locator(".ce-figure-compile [aria-pressed=true]")
    expect(chosen).to_have_text([re.compile("^model.layers.0")])
    explorer.locator(".ce-figure-compile").get_by_role("button", name="lm_head").click()
    expect(chosen).to_have_text([re.compile("^lm_head")])
    expect(row(explorer, "lm_head")).to_have_attribute("aria-current", "true")

    # A clear verdict may end a Run before another drawing is due. Live goes on.
    jupyter.page.evaluate("plots.clear()")
    button(explorer, "Live").click()
    jupyter.page.wait_for_function("plots.size > 3")
    button(explorer, "Stop").click()
    expect(explorer.locator(".ce-status")).to_contain_text("Stopped")

    # Running the cell again leaves no worker behind.
    worker = psutil.Process(int(jupyter.python("other = ex; print(ex._store.session.worker_pid)")))
    shown(jupyter, "ex = blocks(); ex")
    worker.wait(PATIENCE_S)
    assert jupyter.python("print(len(other.results))") == "1"


def test_the_selector_box_completes_counts_and_explains(jupyter):
    explorer = shown(jupyter, "ex = blocks(); ex")
    box = explorer.get_by_role("combobox", name="Selector")
    box.fill("lay")
    expect(explorer.get_by_role("listbox", name="Completions")).to_have_text("layers")
    box.press("Tab")
    box.press_sequentially("[:2]")
    expect(explorer.locator(".ce-count")).to_have_text("2 matches")
    button(explorer, "Compile matches").click()
    expect(rules(explorer)).to_have_text(["layers[:2] → auto"])

    row(explorer, "layers").get_by_text("2 matches").click()
    look = (
        "(row) => [getComputedStyle(row).backgroundColor, getComputedStyle(row, '::before').borderLeftColor]"
    )
    match, plain = row(explorer, "1").evaluate(look), row(explorer, "2").evaluate(look)
    assert match[0] != plain[0]
    assert match[1] == plain[1] != "rgba(0, 0, 0, 0)"
    expect(row(explorer, "1")).to_have_attribute("aria-label", re.compile("selector match"))

    box.fill("layres.0")
    expect(explorer.locator(".ce-selector-error")).to_contain_text("Nearest: 'layers.0'")
    expect(button(explorer, "Compile matches")).to_be_disabled()
    jupyter.python("ex.selector = ':Linear'")
    expect(box).to_have_value(":Linear")


def test_a_large_tree_is_used_by_keyboard_and_draws_only_what_is_in_view(jupyter):
    explorer = shown(jupyter, "ex = blocks(500); ex")
    tree = explorer.get_by_role("tree")
    for key in ("ArrowDown", "ArrowRight", "End", "Space", "Enter"):
        tree.press(key)
    expect(row(explorer, "499")).to_have_attribute("aria-checked", "true")
    expect(explorer.locator(".ce-detail .ce-title")).to_have_text("layers.499")
    assert explorer.get_by_role("treeitem").count() < 40
    row(explorer, "499").get_by_role("combobox").select_option("aot_eager")
    expect(rules(explorer)).to_have_text(["layers.499 → aot_eager"])
    button(explorer, "Undo").click()
    expect(rules(explorer)).to_have_text(["layers.499 → auto"])

    explorer.get_by_role("searchbox").fill("317")
    expect(explorer.get_by_role("treeitem")).to_have_count(3)
    jupyter.python("ex.search(''); ex.inspect('layers.250.1')")
    expect(explorer.locator("[aria-current=true]")).to_be_in_viewport()


def test_live_mode_marks_changes_and_plots_follow_the_theme(jupyter):
    explorer = shown(jupyter, "ex = blocks(plan=AOT); ex")
    button(explorer, "Live").click()
    expect(explorer.locator(".ce-tiles")).to_contain_text(re.compile(r"Step, plan 1\d"))
    row(explorer, "layers").get_by_role("checkbox").click()
    expect(explorer.locator(".ce-tiles")).to_contain_text(re.compile(r"Step, plan 2\d"))
    numbered = explorer.locator(".ce-live-plans tr:has(td)")
    expect(numbered).to_have_text([re.compile("^2nothing compiled"), re.compile("^1@repeated → aot_eager")])
    button(explorer, "Stop").click()
    expect(explorer.locator(".ce-status")).to_contain_text("Stopped")

    plot = explorer.locator(".ce-figure-latency")
    plot.get_by_role("img").press("ArrowLeft")
    expect(plot.get_by_role("status")).to_have_text(
        re.compile(r"step [\d,]+eager: [\d.]+ msplan: [\d.]+ msplan 2: nothing compiled")
    )
    for theme, is_light_ink in (("Dark", True), ("Light", False)):
        jupyter.set_theme(theme)
        ink = plot.locator(".ce-mark-label").last.evaluate("(label) => getComputedStyle(label).fill")
        assert (int(re.findall(r"\d+", ink)[0]) > 128) is is_light_ink


def test_names_stay_text_and_an_unavailable_backend_is_greyed_out(jupyter):
    explorer = shown(
        jupyter,
        f"""from unittest import mock
model = nn.Sequential()
model.add_module({HOSTILE!r}, type({HOSTILE!r}, (Block,), {{}})())
ex = ce.explore(model, torch.ones(8), plan=ce.Plan().compile("*", backend="eager"), in_process=True)
with mock.patch("compile_explorer.runtime.thunder.why_unavailable", lambda: "Not installed. pip install it"):
    display(ex)
ex.eager("*"); ex.compile([{HOSTILE!r}], backend="eager"); ex.run(sampling_s=0); ex.wait();""",
    )
    expect(row(explorer, HOSTILE).locator(".ce-name")).to_have_text(HOSTILE)
    thunder = row(explorer, HOSTILE).locator("option[value=thunder]")
    expect(thunder).to_have_attribute("disabled", "")
    expect(thunder).to_have_text("thunder: Not installed. pip install it")
    row(explorer, HOSTILE).locator(".ce-name").click()
    expect(explorer.locator(".ce-detail .ce-title")).to_have_text(HOSTILE)
    button(explorer, "History").click()
    expect(explorer.get_by_role("table", name="Trials")).to_contain_text(f"{HOSTILE} → eager")
    expect(jupyter.page.locator("img[src=x]")).to_have_count(0)

    button(explorer, "Eager").click()
    button(explorer, "Go back to trial 0").click()
    expect(rules(explorer)).to_have_text(f"{HOSTILE} → eager")


def test_two_explorers_are_independent_and_one_outlives_the_other(jupyter):
    first, second = shown(jupyter, "ex = blocks(); ex"), shown(jupyter, "other = blocks(plan=AOT); other", 1)
    button(first, "Whole model").click()
    expect(rules(first)).to_have_text("@root → auto")
    expect(rules(second)).to_have_text("@repeated → aot_eager")
    jupyter.python("ex.close()")
    expect(first).to_have_count(0)
    button(second, "Profile").click()
    expect(second.get_by_text("Eager time")).to_be_visible()
    expect(second.locator(".ce-row").first).to_have_css("height", "26px")


def test_a_job_goes_on_through_a_page_reload_and_into_notebook_7(jupyter):
    explorer = shown(jupyter, "ex = blocks(plan=AOT); ex.selector = ':ReLU'; ex.live(); ex")
    jupyter.reload()
    expect(explorer.get_by_role("combobox", name="Selector")).to_have_value(":ReLU")
    button(explorer, "Exclude matches").click()
    expect(explorer.locator(".ce-tiles")).to_contain_text(re.compile(r"Step, plan 2\d"))
    button(explorer, "Stop").click()
    expect(button(explorer, "Run")).to_be_enabled()

    jupyter.command("docmanager:save")
    jupyter.open("test.ipynb", "notebook")
    assert jupyter.page.evaluate("jupyterapp.name") == "Jupyter Notebook"
    explorer = shown(jupyter, "ex.close(); ex = blocks(plan=AOT); ex")
    explorer.get_by_role("combobox", name="Selector").fill("layers.0")
    button(explorer, "Exclude matches").click()
    button(explorer, "Run").click()
    expect(explorer.get_by_text("match eager")).to_be_visible()
    expect(row(explorer, "layers")).to_contain_text("✓ 2 compiled")
    jupyter.command("docmanager:save")
    jupyter.open("test.ipynb")


def test_one_click_applies_a_remedy(jupyter):
    explorer = shown(
        jupyter,
        """class Scaled(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        return x * x.max().item()
plan = ce.Plan.regional(backend="aot_eager").eager("2")
ex = ce.explore(nn.Sequential(*(Scaled(8, 8) for _ in range(3))), torch.ones(2, 8), plan=plan, in_process=True)
ex.run(sampling_s=0, warm_compile=False); ex.wait(); ex.inspect("0"); ex""",
    )
    expect(explorer.locator(".ce-detail").last).to_contain_text("of the forward's time is outside the graphs")
    button(explorer, "Use the remedy").click()
    expect(rules(explorer).first).to_contain_text("capture_scalar_outputs")
    expect(rules(explorer)).to_have_count(2)
    expect(button(explorer, "Use the remedy")).to_be_hidden()


def test_a_graph_break_is_located_by_its_cell(jupyter):
    explorer = shown(
        jupyter,
        """class Loops(nn.Module):
    def forward(self, x):
        for _ in range(2):
            print(end="")
        return x + 1
number = len(In) - 1
ex = ce.explore(Loops(), torch.ones(2), plan=ce.Plan.full(backend="eager"), in_process=True)
ex.run(sampling_s=0, warm_compile=False); ex.wait(); ex.inspect("@root"); ex""",
    )
    advice = explorer.locator(".ce-detail").last
    if int(jupyter.python("import IPython; print(IPython.version_info[0])")) < 8:
        pytest.skip("IPython names cells since version 8")
    expect(advice).to_contain_text(
        f"Mend the line at Cell In[{jupyter.python('print(number)')}], line 4 (print("
    )
    expect(advice).not_to_contain_text("ipykernel")
