"""From a check to a wrong layer and a mended plan, by clicks alone."""

import json

import pytest
from playwright.sync_api import expect

from tests.ui.browser.page import button, row, rules, shown

pytestmark = pytest.mark.browser
TINY_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2} | {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 64,
}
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
    expect(row(explorer, "0, 2")).to_contain_text("Block × 2")
    button(explorer, "Check").click()
    expect(explorer.get_by_text("Check: ok")).to_be_visible()
    button(explorer, "Run").evaluate("(run) => [run.click(), run.click()]")
    expect(explorer.get_by_text("do not use this plan")).to_be_visible()
    assert jupyter.python("ex.wait(); print(len(ex.results), ex._store.state.error)") == "1 None"
    button(explorer, "Find the wrong layer").dblclick()
    expect(explorer.get_by_text("Blame: 1 of 3 regions wrong")).to_be_visible()
    expect(explorer.locator(".ce-head .ce-bar-error")).to_be_visible()
    expect(row(explorer, "2").locator(".ce-bar-error")).to_have_text("0")
    expect(row(explorer, "1").locator(".ce-bar-error", has_text="✕")).to_be_visible()
    button(explorer, "Save a reproducer").click()
    expect(explorer.get_by_text("There is no reproducer, since the graph of '1'")).to_be_visible()
    button(explorer, "Leave the culprits eager").click()
    expect(rules(explorer)).to_have_text(["* → eager", "1 → not compiled"])

    # As one region the whole model is the culprit, and its other layers still stay compiled.
    button(explorer, "Whole model").click()
    expect(rules(explorer)).to_have_text(["@root → eager"])
    for name in ("Run", "Find the wrong layer", "Leave the culprits eager"):
        button(explorer, name).click()
    expect(rules(explorer).last).to_have_text("1 → not compiled")
    expect(explorer.locator(".ce-status")).to_contain_text("2 regions to compile")


def test_a_hub_that_is_down_or_busy_is_named_in_the_cell_and_in_the_widget(jupyter, hub):
    hub.files["config.json"] = json.dumps(TINY_LLAMA).encode()
    jupyter.python(
        "from unittest import mock; no_waits = mock.patch('huggingface_hub.utils._http.time'); no_waits.start()"
    )
    try:
        hub.trouble = 503
        with pytest.raises(RuntimeError, match="the hub answered 503, an error of its own"):
            jupyter.run_cell("ce.explore('mock/model', in_process=True)")
        hub.trouble = None
        explorer = shown(jupyter, "ex = ce.explore('mock/model', plan=AOT, in_process=True); ex")
        hub.trouble = 429
        button(explorer, "Run").click()
        expect(explorer.get_by_role("alert")).to_contain_text("429, too many requests. Try again in 7 s")
    finally:
        jupyter.python("no_waits.stop()")


def test_a_model_without_weights_leads_to_check_and_to_its_baseline(jupyter):
    explorer = shown(
        jupyter, "ex = ce.explore(Net(3).to('meta'), torch.ones(2, 8), plan=AOT, in_process=True); ex"
    )
    expect(explorer.locator(".ce-primary:visible")).to_have_text("Check")
    expect(button(explorer, "Run")).to_be_disabled()
    button(explorer, "Check").click()
    expect(explorer.get_by_text("Check: ok")).to_be_visible()
    for name in ("Export", "Save baseline", "Results"):
        button(explorer, name).click()
    button(explorer, "Check against it").click()
    expect(explorer.get_by_text("nothing is worse than in the baseline")).to_be_visible()
    row(explorer, "layers").get_by_role("checkbox").click()
    button(explorer, "Check against it").click()
    expect(explorer.get_by_text("✕ Check")).to_be_visible()
