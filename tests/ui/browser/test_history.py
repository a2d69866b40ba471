"""What History says of its trials, and what going back to one and tuning leave alone."""

import re

import pytest
from playwright.sync_api import expect

from tests.ui.browser.page import button, rules, shown

pytestmark = pytest.mark.browser

TWO_TRIALS = """
import os, time

class Waiting(Block):
    def forward(self, x):
        if not torch.compiler.is_compiling():
            time.sleep(float(os.environ["EAGER_S"]))
        return super().forward(x)

ex = ce.explore(nn.Sequential(Waiting(), Waiting(), Waiting()), torch.ones(2, 8), in_process=True)
# NVTX ranges keep a plan from linking.
plans = ce.Plan.regional(backend="eager"), ce.Plan.linked(backend="eager", nvtx=True)
for ex.plan, os.environ["EAGER_S"] in zip(plans, ("0.005", "0.01")):
    ex.run(sampling_s=0, warm_compile=False); ex.wait()
ex
"""
# Inductor calls a library for a linear layer, and so builds no C++.
TWO_FOR_INDUCTOR = """
model = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 2)).eval()
ex = ce.explore(model, torch.ones(2, 8), in_process=True, plan=ce.Plan())
for name in "01":
    ex.plan = ce.Plan().compile(name, backend="inductor")
    ex.run(sampling_s=0, warm_compile=False); ex.wait()
ex
"""


def test_history_says_what_ran_and_a_search_that_is_cut_short_only_offers_its_plan(jupyter):
    explorer = shown(jupyter, TWO_TRIALS)
    button(explorer, "Tune…").click()
    expect(explorer.locator(".ce-history [data-title=Plan]")).to_have_text(
        ["not linked as planned; @repeated → eager, nvtx=True", "@repeated → eager"]
    )
    expect(explorer.locator(".ce-figure-break-even")).to_contain_text(
        re.compile(r"each trial's times are scaled here, by 0\.\d\d to 1\.\d\d")
    )

    jupyter.python(
        "import threading; has_begun, may_end = threading.Event(), threading.Event()\n"
        "class Held:\n"
        "    def __reduce__(self): return 'held'\n"
        "    def __call__(self, graph, inputs): has_begun.set(); may_end.wait(); return graph\n"
        "held = Held(); ex.tune(10**7, candidates=[{'backend': held}]); assert has_begun.wait(120)"
    )
    button(explorer, "Cancel").click()
    expect(explorer.locator(".ce-status")).to_contain_text(re.compile("Stopping|Cancelled"))
    jupyter.python("may_end.set()")
    expect(explorer.get_by_text("Your plan stays, since the search was cut short")).to_be_visible()
    expect(rules(explorer)).to_contain_text(["nvtx=True"])
    button(explorer, "Take that plan").click()
    expect(rules(explorer)).to_have_text(["@repeated → eager"])


def test_after_going_back_the_shown_trials_code_is_saved_with_a_line_that_uses_it(jupyter):
    explorer = shown(jupyter, TWO_FOR_INDUCTOR)
    for name in ("History", "Go back to trial 0", "Export", "Save compiled"):
        button(explorer, name).click()
    note = explorer.locator(".ce-note", has_text="Saved what trial 0 compiled as model.compiled")
    line = note.inner_text().splitlines()[-1]
    printed = jupyter.python(
        "import warnings\n"
        f"with warnings.catch_warnings(action='error', category=UserWarning), {line} as applied:\n"
        "    torch.no_grad()(model)(torch.ones(2, 8))\n"
        "    print([(path, status.state, status.notes) for path, status in applied.status().items()])"
    )
    assert printed == "[('0', 'compiled', ())]"  # Another trial's file would give a warning or a note.
