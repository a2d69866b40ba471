"""The monitor, while a cell trains."""

import csv
import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.ui.browser.page import button, row, selector_box, shown

pytestmark = pytest.mark.browser

LOOP = """
ran = []
with {context}:
    while not os.path.exists("stop"):
        model(torch.ones(2, 8)).sum().backward()
        time.sleep(0.005)
os.remove("stop")
"""
OPEN = """import contextlib, os, time
from unittest import mock
model = Net(3); monitor = ce.monitor(model); monitor"""
LONG_RUN = """
with torch.no_grad():
    for index in range(12_021):
        if index in (11, 21):
            monitor.plan = ce.Plan().compile(f"**.layers.{index // 10}", backend="eager", dynamic=index == 21)
        model(torch.ones(2, 8))
"""
SUBSHELLS = (
    "(how) => { jupyterapp.shell.currentWidget.sessionContext.session.kernel.commsOverSubshells = how; }"
)


@contextmanager
def training(jupyter, context="contextlib.nullcontext()"):
    jupyter.run_cell(LOOP.format(context=context), 1, wait=False)
    try:
        yield
    finally:
        (jupyter.folder / "stop").touch()


def ask_for_a_trial(monitor):
    button(monitor, "Run a trial").click()
    expect(monitor.locator(".ce-status").first).to_contain_text("The trial starts when this cell ends")


@pytest.fixture
def _quick_trials(jupyter):
    jupyter.python(
        "from unittest import mock; from compile_explorer.ui.explorer import jobs\n"
        "quick = mock.patch.dict(jobs.run.__wrapped__.__kwdefaults__, sampling_s=0, warm_compile=False); quick.start()"
    )
    yield
    jupyter.python("quick.stop()")


@pytest.mark.usefixtures("_quick_trials")
def test_switches_and_trials_while_the_loop_runs(jupyter):
    monitor = shown(jupyter, OPEN).first
    expect(monitor).to_contain_text("No step yet")
    with training(jupyter):
        expect(monitor.locator(".ce-figure-steps").get_by_role("img")).to_be_visible()
        queued = [jupyter.run_cell(f"ran.append({n}); print(ran)", n, wait=False) for n in (2, 3)]
        row(monitor, "layers").locator(".ce-twisty").click()
        row(monitor, "1").get_by_role("combobox").select_option("aot_eager")
        expect(row(monitor, "1")).to_contain_text("✓ compiled")
        expect(monitor.locator(".ce-steps tr", has_text="its first call")).to_contain_text("layers.1")
        row(monitor, "1").get_by_role("checkbox").click()
        expect(monitor.locator(".ce-status")).to_contain_text("Plan 3 is on")
        button(monitor, "Undo").click()
        expect(monitor.locator(".ce-results")).to_contain_text("Step, plan 4")
        style = jupyter.page.add_style_tag(content=".ce-steps .ce-scroll { max-height: 30px !important }")
        table = monitor.locator(".ce-steps .ce-scroll").last
        table.evaluate("(box) => new Promise((done) => { box.onscroll = done; box.scrollTop = 20; })")
        expect(table).not_to_have_text(table.text_content())
        expect(table).to_have_js_property("scrollTop", 20)
        style.evaluate("(style) => style.remove()")
        ask_for_a_trial(monitor)
    expect(queued[1].locator(".jp-OutputArea")).to_have_text("[2, 3]")
    assert jupyter.python("print([*dict.fromkeys(step.plan for step in monitor.steps)])") == "[1, 2, 3, 4]"
    trials = monitor.locator(".ce-trial")
    expect(trials.get_by_text("match eager")).to_be_visible()

    # The block closes the monitor before its cell ends, and the first trial stays.
    with training(jupyter, "monitor"):
        row(monitor, "2").first.get_by_role("combobox").select_option("eager")
        button(trials, "Run").click()  # The trial's explorer answers too, and starts no job beside the loop.
        expect(trials.get_by_role("alert")).to_contain_text("your loop is using the model")
        ask_for_a_trial(monitor)
        row(monitor, "2").first.get_by_role("checkbox").click()  # The trial is of the plan at the click.
        expect(row(monitor, "2").first.get_by_role("checkbox")).not_to_be_checked()
    expect(monitor.locator(".ce-status").first).to_contain_text("Closed")
    expect(button(monitor, "Run a trial")).to_be_enabled()
    assert (
        jupyter.python("print([len(r.regions) for r in monitor.results], ce.applied_to(model))")
        == "[1, 2] None"
    )
    button(trials, "History").click()
    expect(trials.locator(".ce-figure-break-even .ce-plot-legend")).to_contain_text(
        re.compile("0: layers.1 → aot_eager.*1: layers.1 → aot_eager; layers.2 → eager")
    )
    report = jupyter.python("monitor.save_report('run.html'); print(open('run.html').read())")
    picture = jupyter.python("print(ce.present.shown.as_text(monitor._store.own_blocks()))")
    for text in (report, picture):
        assert all(part in text for part in ("▼1", "Trials against eager", "layers.2 → eager"))
    # The kernel is shared, and a box that holds a closed widget would keep later pages from restoring any.
    jupyter.python("trial = monitor._view._trial; trial.explorer_box.children = (); trial._explorer.close()")


def test_after_a_reload_in_a_loop_the_plot_and_the_switches_answer(jupyter):
    monitor, page = shown(jupyter, OPEN), jupyter.page
    plot, memory = monitor.locator(".ce-figure-steps"), monitor.locator(".ce-figure-memory")
    # A page that gets no answer about all widgets at once, as in a long step, asks each of them.
    jupyter.python("targets = get_ipython().kernel.comm_manager.targets")
    with training(
        jupyter, "mock.patch.dict(targets, {'jupyter.widget.control': lambda comm, _: comm.close()})"
    ):
        expect(plot.get_by_role("img")).to_be_visible()
        jupyter.command("docmanager:save")
        page.reload()
        expect(plot.get_by_role("img")).to_be_visible()
    jupyter.python("pass")
    with training(jupyter):
        jupyter.command("docmanager:save")
        page.reload()
        row(monitor, "layers").locator(".ce-twisty").click()
        row(monitor, "1").get_by_role("combobox").select_option("eager")
        mark = plot.get_by_role("button", name=re.compile("compiled layers.1 for .*its first call"))
        row(monitor, "layers").locator(".ce-twisty").click()
        mark.click()
        expect(row(monitor, "1")).to_have_attribute("aria-current", "true")
        expect(mark).to_have_attribute("aria-pressed", "true")
        selector_box(monitor).fill("")
        selector_box(monitor).blur()
        for name, is_pressed in (("0", "false"), ("1", "true")):
            row(monitor, name).locator(".ce-name").click()
            button(monitor, "Steps").click()
            expect(mark).to_have_attribute("aria-pressed", is_pressed)
    steps = jupyter.python("print(len(monitor.steps))")
    expect(monitor.locator(".ce-tiles")).to_contain_text(f"Steps{int(steps):,}")

    area = plot.get_by_role("img")
    area.hover(position={"x": area.bounding_box()["width"] - 2, "y": 80})
    last = jupyter.python("print(f'{monitor.steps[-1].index:,}train: {monitor.steps[-1].ms:.3g}')")
    expect(plot.get_by_role("status")).to_have_text(f"step {last} msplan 2: layers.1 → eager")
    whole = plot.locator(".ce-x-tick").all_text_contents()
    area.drag_to(area, source_position={"x": 60, "y": 80}, target_position={"x": 100, "y": 80})
    expect(plot.locator(".ce-x-tick")).not_to_have_text(whole)
    expect(memory.locator(".ce-x-tick")).to_have_text(plot.locator(".ce-x-tick").all_text_contents())
    button(memory, "Show all").click()
    expect(plot.locator(".ce-x-tick")).to_have_text(whole)


def test_a_long_run_of_a_compile_wrapper_keeps_each_plan_and_tells_close_marks_apart(jupyter):
    monitor = shown(
        jupyter, "model = torch.compile(Net(3), backend='eager'); monitor = ce.monitor(model); monitor"
    )
    jupyter.run_cell(LONG_RUN, 1)
    expect(monitor.locator(".ce-tiles")).to_contain_text("Steps12,021")
    expect(monitor.get_by_role("alert")).to_have_count(0)
    paces = monitor.locator(".ce-steps table").last.locator("tr:has(td)")
    expect(paces).to_have_text([re.compile("^3eval11,999"), re.compile("^2eval9"), re.compile("^1eval10")])
    assert monitor.locator(".ce-steps .ce-scroll").last.evaluate(
        "(box) => box.scrollWidth <= box.clientWidth"
    )

    # The marks lie within a pixel of each other, and the outer ones are hit on their own sides.
    marks = monitor.locator(".ce-figure-steps .ce-compile-mark")
    expect(marks).to_have_count(3)
    marks.last.scroll_into_view_if_needed()
    box = marks.last.bounding_box()
    for mark, offset, path in ((marks.first, -4, "@root"), (marks.last, 4, "layers.2")):
        jupyter.page.mouse.click(box["x"] + box["width"] / 2 + offset, box["y"] + box["height"] / 2)
        expect(selector_box(monitor)).to_have_value(path)
        expect(monitor.locator(".ce-plot-tip").first).to_have_text(mark.get_attribute("aria-label"))

    button(monitor, "Export").click()
    monitor.get_by_role("textbox", name="Report").fill("r.csv")
    button(monitor, "Save report").click()
    expect(monitor.get_by_text("Saved the report as r.csv")).to_be_visible()
    _, *lines = csv.reader((jupyter.folder / "r.csv").read_text("utf-8-sig").splitlines())
    assert [(line[2], line[5]) for line in lines] == [("1", "10"), ("2", "9"), ("3", "11999")]


def test_with_subshells_a_trial_still_waits_for_the_cell(jupyter):
    jupyter.page.evaluate(SUBSHELLS, "perCommTarget")
    try:
        monitor = shown(jupyter, OPEN)
        jupyter.python(
            "import threading; threads, started = [], []\n"
            # ipykernel 7.4 would hand the click to the shell that last wrote to the button.
            "monitor._view._trial._button.comm._reply_subshell_for = None\n"
            "monitor._store.workload = lambda: threads.append(threading.current_thread())\n"
            "monitor._view._trial._start = lambda plan: started.append(len(monitor.steps))"
        )
        with training(jupyter):
            expect(monitor.locator(".ce-figure-steps").get_by_role("img")).to_be_visible()
            ask_for_a_trial(monitor)
        expect(button(monitor, "Run a trial")).to_be_enabled()
        assert jupyter.python("print(threads[0] is threading.main_thread())") == "False"
        assert jupyter.python("print(started == [len(monitor.steps)])") == "True"
    finally:
        jupyter.page.evaluate(SUBSHELLS, "disabled")
