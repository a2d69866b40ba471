import pytest
from playwright.sync_api import expect

from tests.ui.browser.page import button, row, rules, shown

pytestmark = pytest.mark.browser

PIPELINE = """
batches = [torch.ones(rows, 8) for rows in (2, 3, 5)]
plan = ce.Plan().compile("net.@repeated", backend="eager")
step = lambda pipe, x: pipe["head"](pipe["net"](x))
ex = ce.explore({"net": Net(2), "head": Block()}, step=step, batches=batches, plan=plan, in_process=True)
ex
"""


def test_the_shapes_tab_mends_a_pipelines_recompile_and_the_form_shows_how(jupyter):
    explorer = shown(jupyter, PIPELINE)
    expect(row(explorer, "head")).to_be_visible()
    jupyter.python("ex.run(sampling_s=0, warm_compile=False); ex.wait()")
    button(explorer, "Shapes").click()
    expect(explorer.locator(".ce-shapes tr").nth(2)).to_contain_text("dimension 0 changed from 2 to 3")
    jupyter.python("ex.eager('net.layers.1'); ex.compile('head', backend='aot_eager')")
    expect(explorer.get_by_text("These figures are of another plan").last).to_be_visible()
    button(explorer, "Use this setting").click()
    expect(rules(explorer)).to_contain_text(["dynamic={", "not compiled", "head → aot_eager"])
    expect(button(explorer, "Use this setting")).to_be_hidden()
    jupyter.python("ex.inspect('net.layers.0')")
    box = explorer.get_by_label("dimensions", exact=True)
    expect(box).to_have_value('{"input": [0]}')
    box.fill("")
    box.press("Enter")
    expect(rules(explorer).filter(has_text="dynamic")).to_have_count(0)
