"""What the explorer does where a job could cost the user something, or mislead them."""

import time
from dataclasses import replace

import pytest
import torch

import compile_explorer as ce
from compile_explorer.results.events import PlanChange, RegionUpdate
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.trials.tuner import search
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.plots import summary
from tests.planted import backend, waiting_stack, waiting_workload
from tests.ui.widgets import QUICK, answer, click, messages, stack, text

FAST = ce.Plan.regional(backend=backend("quick", step_s=0.001))


def test_a_click_runs_on_a_copy_of_what_the_step_reaches(explore):
    log = []
    ex = explore(*stack(), step=lambda model, x: log.append(1) or model(x))
    click(ex, "Profile")
    assert ex.wait(60).eager
    assert (log, messages(ex)) == ([], [])


def test_a_trial_in_the_background_leaves_the_users_draws_alone(explore):
    ex = explore(*stack(), plan=ce.Plan.regional(backend="eager"))
    mine, expected = [], torch.Generator().manual_seed(3)
    torch.manual_seed(3)

    ex.run(**QUICK)
    while ex.running:
        mine.append(torch.rand(()).item())
        time.sleep(0.005)

    assert ex.wait().matches_eager is True
    assert mine == [torch.rand((), generator=expected).item() for _ in mine]


@pytest.mark.usefixtures("planted_clock")
def test_wrong_outputs_are_the_headline_of_the_tile_and_the_history(explore):
    ex = explore(waiting_workload(), plan=ce.Plan.regional(backend=backend("wrong", error=0.1)))
    ex.run(**QUICK)

    assert ex.wait(60).verdict == "faster"
    assert "Verdict wrong outputs" in text(ex)
    assert "faster" not in text(ex)
    ex.show("history")
    [trial] = ex._shown().panels["history"].table.trials
    assert (trial["cells"][1:3], trial["tone"]) == (["wrong outputs", "–"], "bad")


def test_a_search_that_confirms_nothing_keeps_the_plan(explore):
    ex = explore(waiting_workload(), plan=FAST)
    ex.tune(budget_s=0)

    assert ex.wait(60).plan == ex.plan == FAST
    assert "Nothing was confirmed" in text(ex)


@pytest.mark.usefixtures("planted_clock")
def test_a_search_starts_from_the_history_and_repeats_none_of_it(explore, monkeypatch):
    monkeypatch.setattr(search, "BLOCK_SAMPLING_S", 0)
    monkeypatch.setattr(search, "MODEL_SAMPLING_S", 0)
    ex = explore(waiting_workload(), plan=FAST)
    ex.run(**QUICK)
    measured = ex.wait(60)
    ex.preset("eager")

    ex.tune(10**7, candidates=[{"backend": backend("slow", step_s=0.03)}])

    assert (ex.wait(60).name, ex.plan) == ("trial 0", FAST)
    assert [result for result in ex.results if result.plan == FAST] == [measured]


@pytest.mark.parametrize("stopped", ["budget", "cancelled", "finished"])
@pytest.mark.usefixtures("planted_clock")
def test_a_search_that_is_cut_short_or_overtaken_by_an_edit_only_offers_its_plan(
    explore, monkeypatch, stopped
):
    monkeypatch.setattr(search, "BLOCK_SAMPLING_S", 0)
    monkeypatch.setattr(search, "MODEL_SAMPLING_S", 0)
    ex, conclude = explore(waiting_workload()), search.Search._tuning

    def ending(self):
        if stopped == "finished":
            ex.compile("0", backend="eager")
        return replace(conclude(self), stopped=stopped)

    monkeypatch.setattr(search.Search, "_tuning", ending)
    ex.tune(10**7, candidates=[{"backend": FAST.rules[0].settings.backend}])
    best = ex.wait(60).plan
    assert best.rules
    assert ex.plan == (ce.Plan().compile("0", backend="eager") if stopped == "finished" else ce.Plan())
    answer(ex, "Take that plan")
    assert ex.plan == best


def test_history_calls_a_trial_linked_only_if_it_ran_so(explore):
    ex = explore(*stack(), plan=ce.Plan.linked(backend="eager", nvtx=True))
    ex.run(**QUICK)
    ex.wait(60)
    ex.show("history")
    [trial] = ex._shown().panels["history"].table.trials
    assert trial["cells"][0] == "not linked as planned; @repeated → eager, nvtx=True"
    assert list(summary.compared(ex._store.state)) == [f"0: {trial['cells'][0]}"]


def test_lives_compile_time_counts_what_compiles_after_the_switch():
    tree = ModuleTree(waiting_stack())
    activity = Activity("live", ce.Plan(), {})
    for event in (
        PlanChange(FAST, 0, 1.5, {"0": RegionStatus("0", "compiled", compile_s=1.0)}),
        RegionUpdate(RegionStatus("0", "compiled", compile_s=5.0)),
    ):
        activity = activity.after(event, tree)

    assert [tile.value for tile in summary.tiles(activity) if tile.title.startswith("Compile")] == ["5.5 s"]
