"""The monitor, while a cell trains."""

import pytest
from playwright.sync_api import expect

from tests.ui.browser.page import button, row, shown

pytestmark = pytest.mark.browser

LOOP = """
import os, time
ran = []
while not os.path.exists("stop"):
    model(torch.ones(2, 8)).sum().backward()
    time.sleep(0.005)
os.remove("stop")
"""


def test_a_switch_is_flipped_and_undone_while_the_loop_runs(jupyter):
    monitor = shown(jupyter, "model = Net(3); monitor = ce.monitor(model); monitor")
    expect(monitor).to_contain_text("No step yet")
    training = jupyter.run_cell(LOOP, 1, wait=False)
    expect(monitor.locator(".ce-figure-steps")).to_be_visible()
    queued = [jupyter.run_cell(f"ran.append({n}); print(ran)", n, wait=False) for n in (2, 3)]
    try:
        row(monitor, "layers").locator(".ce-twisty").click()
        row(monitor, "1").get_by_role("combobox").select_option("aot_eager")
        expect(row(monitor, "1")).to_contain_text("✓ compiled")
        expect(monitor.locator(".ce-steps tr", has_text="its first call")).to_contain_text("layers.1")
        row(monitor, "1").get_by_role("checkbox").click()
        expect(monitor.locator(".ce-status")).to_contain_text("Plan 3 is on")
        button(monitor, "Undo").click()
        expect(monitor.locator(".ce-results")).to_contain_text("Step, plan 4")
        button(monitor, "Run a trial").click()
        expect(monitor.locator(".ce-status")).to_contain_text("The trial starts when this cell ends")
        expect(training.locator(".jp-InputPrompt")).to_have_text("[*]:")
    finally:
        (jupyter.folder / "stop").touch()
    expect(queued[1].locator(".jp-OutputArea")).to_have_text("[2, 3]")
    assert jupyter.python("print([*dict.fromkeys(step.plan for step in monitor.steps)])") == "[1, 2, 3, 4]"
    expect(monitor.locator(".ce-trial").get_by_text("match eager")).to_be_visible()
    jupyter.python("monitor.close()")
    expect(monitor.locator(".ce-status").first).to_contain_text("Closed")
    assert jupyter.python("print(ce.applied_to(model))") == "None"
