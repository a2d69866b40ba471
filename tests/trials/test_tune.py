import random
import time
from dataclasses import replace

import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import BackendError, PlanError, TrialError
from compile_explorer.results.events import Finished, Progress
from compile_explorer.sessions.pool import Advance
from compile_explorer.sessions.session import Session
from compile_explorer.trials.tune import start_tune
from compile_explorer.trials.tuner import search
from compile_explorer.trials.tuner.candidates import (
    by_name,
    default_candidates,
    forecasts,
    given_candidates,
    left_out,
)
from compile_explorer.worker.jobs.block_jobs import BlocksJob, Survey, SurveyJob, Variant
from tests.models import CountingBackend, build, tokens
from tests.planted import Waiting, backend, refusing, result, waiting_stack, waiting_workload

pytestmark = pytest.mark.usefixtures("planted_clock")

LONG = 10**7
QUICK = backend("quick", step_s=0.001)


class Head(Waiting):
    pass


def ended_trials(events):
    return [event.text.partition(": ")[0] for event in events if isinstance(event, Advance)]


def tuned(backends, steps=LONG, workload=None, **keywords):
    candidates = [{"backend": one} for one in backends]
    return ce.tune(workload or waiting_workload(), steps, candidates=candidates, in_process=True, **keywords)


def test_only_leaders_are_confirmed_and_a_wrong_backend_is_none(capfd):
    found = tuned([backend("slow", step_s=0.03), backend("wrong", error=0.1), refusing, QUICK])
    assert list(found.blocks) == ["slow", "wrong", "refusing", "quick"]
    assert all(list(blocks) == ["0"] for blocks in found.blocks.values())
    assert set(found.results) <= {"regional quick", "linked quick", "full quick"}
    assert found.plan in [way(backend=QUICK) for way in (ce.Plan.regional, ce.Plan.linked, ce.Plan.full)]
    assert (found.result.verdict, found.result.matches_eager, found.stopped) == ("faster", True, "finished")
    assert found.total_s[found.name] == min(found.total_s.values())
    assert repr(found).count("ruled out") == 2
    assert "wrong on one block: its outputs differ from eager" in capfd.readouterr().err


def test_a_step_that_returns_nothing_lets_no_wrong_backend_win():
    def step(model, x):
        model(x)

    workload = ce.Workload(Waiting(), torch.ones(2, 8), step=step)
    found = tuned([backend("wrong", error=0.1), QUICK], workload=workload)
    assert (found.name, found.results["full wrong"].matches_eager) == ("full quick", False)


def test_a_plan_that_could_not_be_compared_neither_wins_nor_confirms_eager():
    workload = ce.Workload(
        Waiting(), torch.ones(2, 8), step=lambda model, x: model(x + random.SystemRandom().random())
    )
    with pytest.warns(
        ce.ExplorerWarning, match="full quick is faster, but may be wrong. Outputs were not compared"
    ):
        found = tuned([QUICK], workload=workload)
    assert (found.plan, found.confirmed) == (ce.Plan(), False)


def test_eager_wins_a_short_job():
    found = tuned([backend("costly", compile_s=2)], steps=15)
    assert (found.name, found.plan, found.result) == ("eager", ce.Plan(), None)
    assert (list(found.blocks), found.results) == (["costly"], {})


def test_a_job_shorter_than_any_compile_compiles_nothing():
    counting = CountingBackend()
    found = tuned([counting], steps=1, workload=ce.Workload(nn.Linear(8, 8), torch.ones(8)))
    assert (found.plan, found.stopped, counting.graphs) == (ce.Plan(), "finished", [])


def test_a_wider_plan_wins_where_time_goes_outside_the_blocks():
    model = nn.Sequential(waiting_stack(), Head(eager_s=0.03))
    found = tuned([QUICK], workload=ce.Workload(model, torch.ones(2, 8)))
    assert "regional quick" in found.results
    assert {"linked quick", "full quick"} & set(found.results)
    assert found.name in ("regional+rest quick", "linked quick", "full quick")


def test_the_rest_is_compiled_where_the_whole_model_cannot_be():
    def small_graphs_only(graph, example_inputs):
        is_large = sum(node.target is torch.tanh for node in graph.graph.nodes) > 1
        is_linked = "input_0" in graph.code
        return (refusing if is_large or is_linked else QUICK)(graph, example_inputs)

    model = nn.Sequential(waiting_stack(), Head(eager_s=0.03))
    found = tuned([small_graphs_only], workload=ce.Workload(model, torch.ones(2, 8)))
    assert found.results["full small_graphs_only"].verdict is None
    assert list(found.result.regions) == ["0.0", "0.1", "0.2", "1"]


def test_a_variant_that_compiling_slows_down_stays_eager():
    def picky(graph, example_inputs):
        is_wide = any(tensor.shape == (16, 16) for tensor in example_inputs)
        return backend("picky", step_s=0.03 if is_wide else 0)(graph, example_inputs)

    wide = nn.Sequential(Waiting(0, 16), Waiting(0, 16))
    model = nn.ModuleDict({"narrow": waiting_stack(), "widen": nn.Linear(8, 16)})
    model["wide"] = nn.ModuleList(wide)

    def step(model, x):
        return model["wide"][1](model["wide"][0](model["widen"](model["narrow"](x))))

    found = tuned([picky], workload=ce.Workload(model, torch.ones(2, 8), step=step))
    assert list(found.blocks["picky"]) == ["narrow.0", "wide.0"]
    assert list(found.result.regions) == ["narrow.0", "narrow.1", "narrow.2"]


def test_a_plan_past_the_memory_limit_does_not_win():
    hungry = backend("hungry", scratch_floats=2**20)
    found = tuned([hungry, backend("lean", step_s=0.005)], max_memory="1 MiB")
    assert found.results["regional hungry"].peak_memory_bytes > 2**22
    assert found.name in ("regional lean", "linked lean", "full lean")


def test_when_nothing_fits_it_says_so():
    with pytest.warns(ce.ExplorerWarning, match="Nothing that was measured stays within"):
        found = tuned([QUICK], workload=ce.Workload(Waiting(), torch.ones(2, 8)), max_memory=10)
    assert (found.within_memory, found.plan, list(found.results)) == (False, ce.Plan(), ["full quick"])


def test_blocks_that_cannot_run_alone_are_measured_in_the_model():
    class Outer(nn.Sequential):
        def forward(self, x):
            for block in self:
                block.eager_s = 0.01
                x = block(x)
                block.eager_s = None
            return x

    with pytest.warns(ce.ExplorerWarning, match="cannot run outside its model"):
        found = tuned([QUICK], workload=ce.Workload(Outer(Waiting(), Waiting()), torch.ones(2, 8)))
    assert (found.blocks, list(found.results)) == ({}, ["regional quick", "linked quick", "full quick"])


@pytest.mark.parametrize(
    ("name", "kind", "paths"),
    [
        ("llama", "train", ["model.layers.0"]),
        ("llama", "generate", ["model.layers.0"]),
        ("t5", "forward", ["encoder.block.0", "encoder.block.1", "decoder.block.0", "decoder.block.1"]),
    ],
)
def test_one_block_of_each_variant_runs_alone_on_its_real_arguments(name, kind, paths):
    model = build(name, **({"num_layers": 3} if name == "t5" else {"num_hidden_layers": 3}))
    before = {key: value.clone() for key, value in model.state_dict().items()}
    inputs = {"input_ids": tokens()} | ({"decoder_input_ids": tokens()} if name == "t5" else {})
    [settings] = given_candidates([{"backend": "eager"}])
    with Session(ce.Workload(model, inputs, kind), in_process=True) as session:
        variants = session.start(SurveyJob()).wait().variants
        blocks = session.start(BlocksJob(settings, variants, 0)).wait()
    assert [variant.paths[0] for variant in variants] == paths
    assert {(block.regions[""].state, block.matches_eager) for block in blocks} == {("compiled", True)}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in model.parameters())
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.timed
def test_cancel_and_the_budget_end_a_compile_and_give_the_best_so_far():
    def endless_on_the_whole(graph, example_inputs):
        blocks = sum(node.target is torch.tanh for node in graph.graph.nodes)
        time.sleep(3600 if blocks > 1 else 0)
        return backend("", step_s=0.005)(graph, example_inputs)

    events = []

    def cancel_in_the_last_compile(event):
        events.append(event)
        if isinstance(event, Progress) and event.stage == "full endless_on_the_whole: Compiling":
            run.cancel()

    with Session(waiting_workload(), warm=False) as session:
        run = start_tune(
            session, cancel_in_the_last_compile, LONG, candidates=[{"backend": endless_on_the_whole}]
        )
        found = run.wait(200)
        assert (found.stopped, found.name) == ("cancelled", "regional endless_on_the_whole")
        assert ended_trials(events) == ["eager", "endless_on_the_whole on one block", found.name]
        assert isinstance(events[-1], Finished)

        session.start(SurveyJob()).wait()
        endless = [{"backend": backend("endless", compile_s=3600)}]
        found = start_tune(session, steps=LONG, budget_s=4, candidates=endless).wait(60)
        assert (found.stopped, found.plan, found.failures) == ("budget", ce.Plan(), {})
        assert found.reason.startswith("Nothing was confirmed on the whole model: the budget of 4 s")


@pytest.mark.parametrize(
    ("device", "backends", "names"),
    [
        ("cpu", (), ["auto"]),
        ("cpu", ("inductor",), ["inductor", "inductor cpp_wrapper", "inductor max-autotune-no-cudagraphs"]),
        (
            "cuda:0",
            ("inductor", "thunder"),
            [
                *("inductor", "inductor reduce-overhead", "inductor max-autotune-no-cudagraphs"),
                *("inductor max-autotune", "thunder"),
            ],
        ),
    ],
)
def test_the_default_candidates_suit_the_device(device, backends, names):
    assert list(by_name(default_candidates(Survey(1.0, 0, device, backends, ("full",), ())))) == names


def test_where_packing_can_pay_both_routes_are_candidates_and_onnx_runtime_gets_the_whole_model():
    variant = Variant(("0", "1"), 2, 1)
    survey = Survey(10.0, 0, "cpu", ("inductor", "onnxruntime"), ("regional", "linked", "full"), (variant,))
    assert "onnxruntime" not in by_name(default_candidates(survey))

    survey = replace(survey, packing_can_pay=True)
    candidates = by_name(default_candidates(survey))
    assert list(candidates)[:2] == ["inductor freeze_weights", "onnxruntime"]
    screened = {"inductor freeze_weights": [result(1, 2)], "onnxruntime": [result(1, 1.2)]}
    scopes = {each.name: each.scope for each in forecasts(survey, candidates, screened, LONG)}
    assert scopes["full onnxruntime"] != scopes["full inductor freeze_weights"]
    slow_blocks = {"onnxruntime": [result(1, 0.8)]}
    [whole] = (f for f in forecasts(survey, candidates, slow_blocks, LONG) if f.name == "full onnxruntime")
    assert whole.hoped.step_s < survey.eager_step_ms / 1000 / 3
    assert "pip install" in left_out(replace(survey, backends=("inductor",)))[0]


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        *(
            ({"steps": steps}, TrialError, "whole number")
            for steps in (0, 1.5, "9", True, float("nan"), 10**400)
        ),
        ({"budget_s": -1}, TrialError, "budget_s"),
        *(({"max_memory": size}, TrialError, "24GiB") for size in (0, "lots", "1,5GiB", True, float("inf"))),
        *(
            ({"candidates": given}, PlanError, "list of settings")
            for given in ([], ["inductor"], {"mode": "x"})
        ),
        ({"candidates": [{"backend": "inductr"}]}, BackendError, "Nearest"),
        ({"candidates": [{"nvtx": True}]}, PlanError, "no verdict"),
    ],
)
def test_mistakes_are_refused_at_once(keywords, error, message):
    with pytest.raises(error, match=message):
        ce.tune(waiting_workload(), **keywords)


def searched(backends, workload=None, **keywords):
    with Session(workload or waiting_workload(), in_process=True) as session:
        return start_tune(
            session, steps=LONG, candidates=[{"backend": b} for b in backends], **keywords
        ).wait()


def test_without_evidence_nothing_is_called_best_and_the_plan_on_the_model_stays():
    workload, plan = waiting_workload(), ce.Plan.regional(backend=QUICK)
    with ce.apply(workload.model, plan), pytest.warns(ce.ExplorerWarning, match="Nothing was confirmed"):
        found = tuned([QUICK], workload=workload, budget_s=0)
    assert (found.confirmed, found.name, found.plan, found.stopped) == (False, "your plan", plan, "budget")


def test_trials_that_fail_are_no_evidence_for_eager(monkeypatch):
    def die(self, context):
        raise TrialError("The worker process died.")

    monkeypatch.setattr(search, "MeasureJob", type("Dying", (search.MeasureJob,), {"run": die}))
    found = searched([QUICK])
    assert (found.confirmed, found.stopped, found.results) == (False, "finished", {})
    assert "regional quick, full quick, linked quick failed" in found.reason


def test_the_users_plan_is_tried_and_can_win():
    own = ce.Plan.regional(backend=QUICK)
    found = searched([backend("slow", step_s=0.03)], own_plan=own)
    assert (found.confirmed, found.name, found.plan) == (True, "your plan", own)


def test_earlier_trials_of_this_workload_count_and_are_not_repeated():
    plan = ce.Plan.regional(backend=QUICK)
    earlier = ce.measure(waiting_workload(), plan, sampling_s=0, warm_compile=False, in_process=True)

    found = searched(
        [QUICK], own_plan=plan, earlier={"trial 0": earlier, "another model": result(1, 99, workload="other")}
    )

    assert found.results["trial 0"] is earlier
    assert set(found.results) <= {"trial 0", "linked quick", "full quick"}


def test_a_leader_is_confirmed_before_other_candidates_and_late_screening_is_never_stopped(monkeypatch):
    def late(graph, example_inputs):
        monkeypatch.setattr(search, "_SCREENING_SHARE", 0)
        time.sleep(0.1)  # The search asks several times whether to stop it.
        return backend("", step_s=0.008)(graph, example_inputs)

    events = []
    found = searched([QUICK, late, backend("too late")], on_event=events.append)

    ended = ended_trials(events)
    assert ended[:4] == ["eager", "quick on one block", "regional quick", "late on one block"]
    assert (list(found.blocks), found.stopped, found.confirmed) == (["quick", "late"], "budget", True)


def test_eager_wins_a_long_job_only_after_a_trial_of_the_whole_model():
    workload = ce.Workload(nn.Sequential(Waiting(1e-4), Waiting(1e-4)), torch.ones(2, 8))
    found = searched([backend("slow", step_s=0.03)], workload)
    assert (found.name, found.confirmed) == ("eager", True)
    assert {trial.verdict for trial in found.results.values()} == {"slower"}


def test_thunder_without_nvfuser_is_left_out_with_a_note():
    survey = Survey(1.0, 0, "cuda:0", ("inductor", "thunder"), ("full",), (), has_nvfuser=False)
    assert "thunder" not in by_name(default_candidates(survey))
    assert "without nvFuser" in left_out(survey)[0]
