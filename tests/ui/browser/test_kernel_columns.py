"""From a line of a cell to its kernel and back, by mouse and by keyboard."""

import pytest
from playwright.sync_api import expect

from tests.ui.browser.page import shown

pytestmark = pytest.mark.browser
CELL = """
class Wave(nn.Linear):
    def forward(self, x):
        h = super().forward(x)
        return torch.sin(h) * x  # <b>text</b>

model = nn.Sequential(Wave(8, 8), Wave(8, 8))
monitor = ce.monitor(model)
ce.apply(model, ce.Plan.regional())
model(torch.ones(2, 8))
with torch.no_grad():
    model(torch.ones(2, 8))
monitor
"""


def test_a_picked_line_is_marked_in_the_other_columns(jupyter):
    monitor = shown(jupyter, CELL)
    monitor.get_by_role("treeitem").first.get_by_text("Sequential").click()
    source, graph, kernels = (
        monitor.get_by_role("listbox", name=name) for name in ("Source", "Graph", "Generated code")
    )
    code = monitor.get_by_label("The kernel's code")
    expect(source).to_contain_text("forward · Cell In[")
    monitor.get_by_role("combobox", name="Graph").select_option(index=1)
    expect(kernels).not_to_contain_text("Backward")

    source.get_by_text("# <b>text</b>").click()
    expect(graph.locator(".ce-marked")).to_have_text(
        ["sin: float32[2, 8] = sin(h)", "mul: float32[2, 8] = mul(sin, x)"]
    )
    expect(kernels.locator(".ce-marked")).to_contain_text("cpp_fused_mul_sin")
    expect(code).to_contain_text(".sin()")

    for key in ("ArrowRight", "ArrowRight", "ArrowUp"):
        jupyter.page.keyboard.press(key)
    expect(kernels.get_by_role("option", selected=True)).to_contain_text("addmm")
    expect(source.locator(".ce-marked")).to_contain_text("h = super().forward(x)")
    expect(code).to_contain_text("extern_kernels.addmm(")
