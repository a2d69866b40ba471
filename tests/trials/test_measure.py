import os
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import BackendError, PlanError, SelectorError, TrialError, WorkloadError
from compile_explorer.protocol.device_lock import device_lock
from compile_explorer.results import ranking
from compile_explorer.results.events import Finished, Progress, RegionUpdate, Sample
from compile_explorer.runtime.apply import Applied
from compile_explorer.sessions.spare_worker import end_spare
from compile_explorer.worker.jobs.measure_job import MeasureJob
from compile_explorer.workloads.demo import demo_workload
from tests import planted
from tests.toys import TRACED, CallJob, rows, sleeping, stack, stack_workload, states, wait_until


@pytest.mark.slow
def test_the_built_in_model_runs_one_inductor_graph_and_streams_events(measured):
    events = []
    result = measured(demo_workload(), ce.Plan.regional(), warm_compile=True, on_event=events.append)

    assert states(result) == ["compiled"] + ["reused"] * 11
    assert {status.backend for status in result.regions.values()} == {"inductor"}
    assert result.matches_eager is True
    assert 0 < result.largest_difference < 1e-2
    assert min(result.toolchain_s, result.compile_s, result.warm_compile_s) > 0
    assert [status.compile_s > 0 for status in result.regions.values()] == [True] + [False] * 11
    assert "Inductor code" in result.artifacts["model.layers.0"]
    assert [event for event in events if isinstance(event, Sample)] == list(result.samples)
    first_update = next(event for event in events if isinstance(event, RegionUpdate))
    assert (first_update.status.path, first_update.compiling) == ("model.layers.0", True)
    assert events.index(Progress("Compiling")) < events.index(first_update) < events.index(Progress("Timing"))
    assert events[-1] == Finished()


@pytest.mark.slow
def test_cold_is_cold_the_second_time_and_warm_reads_the_disk(measured, session):
    def counters(context):
        return torch._dynamo.utils.counters["inductor"].copy()

    def misses_and_hits_of_a_trial():
        before = session.start(CallJob(counters)).wait()
        measured(workload, ce.Plan.regional(backend="inductor"), warm_compile=True)
        after = session.start(CallJob(counters)).wait()
        return [after[name] - before[name] for name in ("fxgraph_cache_miss", "fxgraph_cache_hit")]

    workload = stack_workload()
    misses_and_hits_of_a_trial()
    assert misses_and_hits_of_a_trial() == [1, 1]


@pytest.mark.slow
def test_measure_uses_a_worker_and_leaves_no_file_once_that_has_ended(tmp_path, monkeypatch):
    cache, temporary = tmp_path / "cache", tmp_path / "temporary"
    cache.mkdir()
    temporary.mkdir()
    (cache / "kernel.so").write_text("mine")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache))
    monkeypatch.setattr("tempfile.tempdir", str(temporary))

    with pytest.warns(ce.ExplorerWarning, match="returns no loss"):
        result = ce.measure(stack_workload(kind="train"), TRACED, sampling_s=0)

    assert not result.environment.in_process
    assert states(result) == ["compiled", "compiled", "reused"]  # The first block's input needs no gradient.
    assert list(cache.iterdir()) == [cache / "kernel.so"]
    end_spare()
    assert list(temporary.iterdir()) == []


def test_in_process_trials_are_cold_and_keep_what_the_user_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (tmp_path / "kernel.so").write_text("mine")
    built = []

    def counting(graph, example_inputs):
        built.append(os.environ["TORCHINDUCTOR_CACHE_DIR"])
        return graph.forward

    own = torch.compile(lambda x: x + 1, backend=counting)
    own(rows())
    workload = stack_workload()
    for _ in range(2):
        ce.measure(workload, ce.Plan.regional(backend=counting), sampling_s=0, in_process=True)
    own(rows())

    users, cold, warm, cold_again, warm_again = built
    assert cold == warm != cold_again == warm_again
    assert not Path(cold).exists()
    assert users == str(tmp_path) == os.environ["TORCHINDUCTOR_CACHE_DIR"]
    assert (tmp_path / "kernel.so").read_text() == "mine"


@pytest.mark.timed
def test_a_slower_plan_is_called_slower_and_never_breaks_even(measured):
    result = measured(stack_workload(), ce.Plan.regional(backend=sleeping(0.02)))

    assert (result.verdict, result.break_even_steps) == ("slower", None)
    assert result.speedup_interval[0] <= result.speedup <= result.speedup_interval[1] < 1
    assert result.step_p95_ms >= result.step_ms >= 60


class SlowInEager(nn.Module):
    def forward(self, x):
        if not torch.compiler.is_compiling():
            time.sleep(0.05)
        return x * 2


@pytest.mark.timed
def test_a_faster_plan_breaks_even_when_its_savings_cover_the_compile(measured):
    result = measured(ce.Workload(SlowInEager(), rows()), ce.Plan.full(backend=sleeping(0.001)))

    saved_s = result.eager_step_ms * (1 - 1 / result.speedup) / 1000
    assert result.verdict == "faster"
    assert (result.break_even_steps - 1) * saved_s < result.compile_s <= result.break_even_steps * saved_s


@pytest.mark.timed
def test_wrong_outputs_never_break_even(measured):
    def wrong(graph, example_inputs):
        return lambda x: [x * 3]

    result = measured(ce.Workload(SlowInEager(), rows()), ce.Plan.full(backend=wrong))

    assert (result.verdict, result.matches_eager, result.break_even_steps) == ("faster", False, None)
    assert "DIFFER FROM EAGER" in repr(result)


def test_no_verdict_where_nothing_ran_compiled(measured):
    def broken(graph, example_inputs):
        raise RuntimeError("no kernels today")

    result = measured(stack_workload(), ce.Plan.regional(backend=broken))

    assert result.verdict is None
    assert "Nothing ran compiled" in result.reason
    assert "no kernels today" in result.reason
    assert result.matches_eager is True


def test_a_region_that_is_never_called_is_named(measured):
    workload = stack_workload(step=lambda model, x: model[0](x))

    unreached = measured(workload, ce.Plan().compile("2", backend="eager"))
    partly = measured(workload, ce.Plan.regional(backend="eager"))

    assert (unreached.verdict, states(unreached)) == (None, ["pending"])
    assert "never calls" in unreached.reason
    assert partly.verdict is not None
    assert partly.notes == ("2 of 3 regions did not run compiled. 1: the step never calls it.",)


def test_the_empty_plan_is_eager_against_eager(measured):
    result = measured(stack_workload(), ce.Plan(), warm_compile=True)

    assert (result.regions, result.compile_s, result.warm_compile_s, result.toolchain_s) == ({}, 0, None, 0)
    assert (result.matches_eager, result.largest_difference) == (True, 0)
    assert result.verdict is not None


def test_nvtx_timings_are_labelled_and_give_no_verdict(measured):
    result = measured(stack_workload(), ce.Plan.regional(backend="eager", nvtx=True))

    assert (result.nvtx, result.verdict, result.break_even_steps) == (True, None, None)
    assert "NVTX" in result.reason


def test_a_step_that_recompiles_is_marked_and_left_out(measured):
    def slow_compiler(graph, example_inputs):
        time.sleep(1)
        return graph.forward

    def step(model, x):
        model.calls = getattr(model, "calls", 0) + 1
        return model(x[:2] if model.calls > 12 else x)

    result = measured(stack_workload(step=step), ce.Plan.regional(backend=slow_compiler))

    [marked] = [sample for sample in result.samples if sample.recompiled]
    assert len(result.samples) == 11
    assert result.step_p95_ms <= max(s.plan_ms for s in result.samples if not s.recompiled)
    assert marked.plan_ms >= 1000
    assert result.compile_s >= 2


def test_sampling_stops_once_the_interval_is_tight(planted_clock):
    def step(model, x):
        time.sleep(0.02)  # The first third of `sampling_s` has to pass.
        planted.spend(0.03)
        return model(x)

    result = ce.measure(stack_workload(step=step), TRACED, sampling_s=1, warm_compile=False, in_process=True)

    low, high = result.speedup_interval
    assert (result.verdict, len(result.samples)) == ("no clear difference", 10)
    assert high / low <= 1.02


@pytest.mark.parametrize(
    ("plan", "error", "message"),
    [
        (ce.Plan().compile("1.linaer"), SelectorError, "1.linear"),
        (ce.Plan.regional(backend="inducter"), BackendError, "Nearest: 'inductor'"),
        (ce.Plan.regional(mode="fastest"), BackendError, "no mode 'fastest'"),
        ("@repeated", PlanError, "Expected a ce.Plan"),
    ],
)
def test_a_bad_plan_is_refused_before_a_worker_starts(plan, error, message, monkeypatch):
    monkeypatch.setattr("compile_explorer.sessions.dispatch.WorkerProcess", None)
    with pytest.raises(error, match=message):
        ce.measure(stack_workload(), plan)


def test_bad_arguments_say_what_to_pass():
    with pytest.raises(WorkloadError, match=r"Pass ce.Workload\(model, inputs\)"):
        ce.measure(stack(), TRACED)
    for seconds in (-1, "10", float("nan"), None):
        with pytest.raises(TrialError, match="sampling_s is a number of seconds"):
            ce.measure(stack_workload(), TRACED, sampling_s=seconds)


def test_rejected_inputs_are_described_and_keep_the_worker(measured, session):
    measured(stack_workload(), ce.Plan())
    pid = session.worker_pid

    with pytest.raises(
        WorkloadError, match=r"(?s)float32\[4, 7\].*shapes cannot be multiplied.*takes: input"
    ):
        measured(ce.Workload(stack(), rows(width=7)), TRACED)

    assert session.worker_pid == pid


def here(workload, plan, **keywords):
    return ce.measure(workload, plan, **{"sampling_s": 0} | keywords, warm_compile=False, in_process=True)


@pytest.mark.usefixtures("planted_clock")
def test_percentiles_are_over_steps_and_a_job_adds_up_their_mean():
    def step(model, x):
        planted.spend(1.0 if len(x) == 64 else 0.02)
        return model(x)

    result = here(ce.Workload(stack(), batches=[rows(2)] * 3 + [rows(64)], step=step), ce.Plan())

    assert (result.step_ms, result.eager_step_ms) == pytest.approx((20, 20), rel=0.01)
    assert (result.step_p95_ms, result.eager_step_p95_ms) == pytest.approx((1000, 1000), rel=0.01)
    assert ranking.eager_line({"it": result}).step_s == pytest.approx(0.265, rel=0.01)


def test_batches_are_one_workload_only_with_the_same_shapes():
    def described(*sizes):
        return here(ce.Workload(stack(), batches=list(map(rows, sizes))), ce.Plan())

    assert len(ce.Comparison({"a": described(2, 3), "b": described(3, 2)})) == 2
    for one, other in [((2, 3), (2, 4)), ((2, 2, 3), (2, 3, 3)), ((1, 2, 3, 4, 5), (1, 2, 3, 4, 6))]:
        with pytest.raises(TrialError, match="different workloads"):
            ce.Comparison({"a": described(*one), "b": described(*other)})


class Breaking(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        torch._dynamo.graph_break()
        return x.relu()


def test_the_printed_result_names_breaks_recompiles_and_fallbacks():
    model = nn.Sequential(Breaking(16, 16), Breaking(16, 16), nn.Tanh())
    plan = ce.Plan().compile("0, 1", backend="eager").compile("2", backend=planted.refusing)

    lines = [
        " ".join(line.split())
        for line in repr(here(ce.Workload(model, batches=[rows(2), rows(3)]), plan)).split("\n")
    ]

    assert "regions 2 of 3 ran compiled (eager): 2 partial, 1 fell back" in lines
    assert any(line.startswith("graph break 0 and 1 more: ") and "test_measure.py" in line for line in lines)
    assert any(line.startswith("recompile 0") for line in lines)
    assert any(line.startswith("fell back 2: ") and "no such kernel" in line for line in lines)


def test_waiting_for_the_device_is_announced_at_once(capsys):
    said = []
    trial = threading.Thread(target=here, args=(stack_workload(), ce.Plan()))
    with device_lock(torch.device("cpu"), lambda: None):
        trial.start()
        wait_until(
            lambda: said.append(capsys.readouterr().err) or "Waiting for another trial" in "".join(said)
        )
    trial.join()


def test_a_notice_is_a_warning_at_the_users_line(monkeypatch):
    monkeypatch.setattr(MeasureJob, "run", lambda job, context: context.notice("Mind this."))
    with pytest.warns(ce.ExplorerWarning, match="Mind this") as caught:
        ce.measure(stack_workload(), ce.Plan(), in_process=True)
    assert caught[0].filename == __file__


def test_a_missing_library_is_to_be_installed():
    def step(model, x):
        import no_such_library  # noqa: F401

    with pytest.raises(WorkloadError, match="Install the library that provides 'no_such_library'"):
        here(stack_workload(step=step), ce.Plan())


@pytest.mark.parametrize(("nvtx", "verdict"), [(False, "no clear difference"), (True, None)])
@pytest.mark.usefixtures("planted_clock")
def test_only_a_plan_that_needs_steps_marked_pays_for_that(nvtx, verdict, monkeypatch):
    monkeypatch.setattr(Applied, "step", lambda self: nullcontext(planted.spend(0.01)))
    workload = stack_workload(step=lambda model, x: planted.spend(0.01) or model(x))

    result = here(workload, ce.Plan.regional(backend="eager", nvtx=nvtx))

    assert (result.verdict, round(result.speedup, 1)) == (verdict, 0.5 if nvtx else 1)
