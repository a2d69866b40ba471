import pytest

import compile_explorer as ce
from compile_explorer.errors import Cancelled, SelectorError, TrialError
from compile_explorer.results.events import PlanChange, RegionUpdate, Sample
from compile_explorer.sessions.session import Session
from compile_explorer.worker.jobs.live_job import LiveJob
from compile_explorer.worker.jobs.measure_job import MeasureJob
from tests.planted import refusing
from tests.toys import sleeping, stack_workload, wait_until


class Live:
    def __init__(self, session, workload=None):
        session.workload, self.events = workload or stack_workload(), []
        self.run = session.start(LiveJob(ce.Plan()), self.events.append)
        self.next(PlanChange, 0)

    def next(self, kind, start):
        def found():
            if self.run.done:
                self.run.wait()
            return next((event for event in self.events[start:] if isinstance(event, kind)), None)

        return wait_until(found)

    def switch(self, plan):
        """Gives the change, the regions that compiled for it, and the first sample under it."""
        start = len(self.events)
        self.run.switch(plan)
        change = self.next(PlanChange, start)
        sample = self.next(Sample, self.events.index(change, start))
        updates = [event for event in self.events[start:] if isinstance(event, RegionUpdate)]
        return change, [update.status.path for update in updates if update.compiling], sample


@pytest.fixture
def live(session):
    live = Live(session)
    yield live
    live.run.cancel()
    with pytest.raises(Cancelled):
        live.run.wait()


@pytest.mark.parametrize("backend", ["eager", sleeping(0)], ids=["by name", "callable"])
def test_only_what_changed_compiles(live, backend):
    one = ce.Plan().compile("0", backend=backend)
    two = one.compile("1", backend=backend)
    other = two.compile("1", backend="aot_eager")

    changes = [live.switch(plan) for plan in (one, two, other, ce.Plan(), two)]

    assert [compiled for _, compiled, _ in changes] == [["0"], [], ["1"], [], []]
    assert [change.compile_s > 0 for change, _, _ in changes] == [True, False, True, False, False]
    last, _, sample = changes[-1]
    assert {path: status.state for path, status in last.regions.items()} == {"0": "compiled", "1": "reused"}
    assert (last.plan, last.index) == (two, sample.index)


def test_the_first_sample_after_a_change_is_of_the_new_plan(live):
    _, _, sample = live.switch(ce.Plan.regional(backend=sleeping(0.05)))
    assert sample.plan_ms >= 150
    assert not sample.recompiled


def test_a_switch_that_compiles_nothing_reports_its_regions_in_one_message(live):
    regional = ce.Plan.regional(backend="eager")
    live.switch(regional)
    live.switch(ce.Plan())
    start = len(live.events)
    change, _, _ = live.switch(regional)
    assert [status.calls for status in change.regions.values()] == [1, 1, 1]
    assert not [event for event in live.events[start:] if isinstance(event, RegionUpdate)]


def test_a_burst_of_switches_ends_on_the_last_plan_and_skips_no_sample_number(live):
    plans = [ce.Plan().compile(str(number % 3), backend="eager") for number in range(20)]
    for plan in plans:
        live.run.switch(plan)
    last = ce.Plan.regional(backend="eager")
    live.run.switch(last)
    change = wait_until(
        lambda: next((e for e in live.events if isinstance(e, PlanChange) and e.plan == last), None)
    )
    assert live.next(Sample, live.events.index(change)).index == change.index
    numbers = [event.index for event in live.events if isinstance(event, Sample)]
    assert numbers == list(range(len(numbers)))


def test_a_refused_plan_leaves_the_job_running(live):
    with pytest.raises(SelectorError):
        live.run.switch(ce.Plan().compile("7"))
    assert live.switch(ce.Plan().compile("2", backend="eager"))[1] == ["2"]


def test_another_explorers_trial_gets_its_turn_and_then_steps_go_on(live):
    with Session(stack_workload(), in_process=True) as other:
        run = other.start(MeasureJob(ce.Plan(), sampling_s=0))
        with pytest.raises(TrialError, match="Only a live job"):
            run.switch(ce.Plan())
        assert run.wait(timeout=60).matches_eager is True
    assert live.next(Sample, len(live.events)).plan_ms > 0


def test_a_switch_elsewhere_does_not_restart_a_region_that_fell_back(live):
    failing = ce.Plan().compile("0", backend=refusing)
    assert live.switch(failing)[1] == ["0"]

    change, compiled, _ = live.switch(failing.compile("1", backend="eager"))

    assert (compiled, change.regions["0"].state) == (["1"], "fell_back")


def test_a_region_that_recompiles_in_every_step_has_all_of_that_counted_and_keeps_its_limit(session):
    def growing(model, x):
        model.calls = getattr(model, "calls", 0) + 1
        return model(x[:1].repeat(model.calls, 1))

    live = Live(session, stack_workload(step=growing))
    plan = ce.Plan().compile("0", backend="eager", dynamic=False, recompile_limit=2)
    first, _, _ = live.switch(plan)
    second, compiled, _ = live.switch(plan.compile("2", backend="eager", dynamic=True))
    live.run.cancel()

    assert first.compile_s >= first.regions["0"].compile_s > 0
    assert (first.regions["0"].state, second.regions["0"].state, compiled) == (
        "fell_back",
        "fell_back",
        ["2"],
    )
    with pytest.raises(Cancelled):
        live.run.wait()
