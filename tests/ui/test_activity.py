from torch import nn

import compile_explorer as ce
from compile_explorer.results.events import PlanChange, Sample
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.ui.model.activity import KEPT_SAMPLES, Activity
from compile_explorer.ui.plots.summary import live_plans


def test_an_earlier_plan_keeps_its_step_time_however_long_live_goes_on():
    tree, plan = ModuleTree(nn.Linear(2, 2)), ce.Plan.full(backend="eager")
    activity, index = Activity("live", plan, {}), 0
    for times in ([1.0, 2.0, 9.0], [], [5.0] * (KEPT_SAMPLES + 1)):
        activity = activity.after(PlanChange(plan, index, 0.0, {}), tree)
        for step_ms in times:
            activity, index = activity.after(Sample(index, 7.0, step_ms), tree), index + 1
    assert len(activity.samples) == KEPT_SAMPLES
    assert [(line[0], line[2]) for line in live_plans(activity).rows] == [
        ("3", "5 ms"),
        ("2", "–"),
        ("1", "2 ms"),
    ]
