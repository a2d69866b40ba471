"""From a check to a wrong layer and a mended plan, by clicks alone."""

import pytest
from playwright.sync_api import expect

from tests.ui.browser.page import button, row, rules, shown

pytestmark = pytest.mark.browser
CELL = """
class Odd(Block):
    def forward(self, x):
        return super().forward(x) + (1 if torch.compiler.is_compiling() else 0)

model = nn.Sequential(Block(), Odd(), Block())
ex = ce.explore(model, torch.ones(2, 8), in_process=True, plan=ce.Plan().compile("*", backend="eager"))
ex.expand()
ex
"""


def test_check_then_blame_then_the_proposed_plan(jupyter):
    explorer = shown(jupyter, CELL)
    button(explorer, "Check").click()
    expect(explorer.get_by_text("Check: ok")).to_be_visible()
    jupyter.python("ex.run(sampling_s=0, warm_compile=False); ex.wait()")
    button(explorer, "Find the wrong layer").click()
    expect(explorer.get_by_text("Blame: 1 of 3 regions wrong")).to_be_visible()
    expect(explorer.locator(".ce-head .ce-bar-error")).to_be_visible()
    expect(row(explorer, "2").locator(".ce-bar-error")).to_have_text("0")
    expect(row(explorer, "1").locator(".ce-bar-error", has_text="✕")).to_be_visible()
    button(explorer, "Leave the culprits eager").click()
    expect(rules(explorer)).to_have_text(["* → eager", "1 → not compiled"])
