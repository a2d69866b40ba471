import _thread
import time

import pytest

import compile_explorer as ce
from compile_explorer.errors import BackendError, PlanError, SelectorError, TrialError, WorkloadError
from tests.planted import backend, crashing, refusing, waiting_stack, waiting_workload

QUICK = {"sampling_s": 1, "warm_compile": False}


@pytest.mark.timed
def test_a_crash_loses_no_other_result_and_wrong_outputs_never_win(capfd):
    plans = {
        "right": ce.Plan.regional(backend=backend("right", step_s=0.003)),
        "crash": ce.Plan.regional(backend=crashing),
        "wrong": ce.Plan.regional(backend=backend("wrong", error=0.1)),
        "fell back": ce.Plan.regional(backend=refusing),
    }
    with pytest.warns(ce.ExplorerWarning, match="crash has no result. The worker process died .exit code 7"):
        found = ce.compare(waiting_workload(), plans, **QUICK)
    assert (list(found), list(found.failures)) == (["right", "wrong", "fell back"], ["crash"])
    assert [found[name].matches_eager for name in ("right", "wrong")] == [True, False]
    assert found["fell back"].verdict is None
    assert (found.best(1), found.best(10**9)) == (None, "right")
    assert "[3/4] wrong: its outputs differ from eager" in capfd.readouterr().err


@pytest.mark.timed
def test_an_interrupt_keeps_what_has_finished():
    def interrupting(graph, example_inputs):
        _thread.interrupt_main()
        time.sleep(1)
        return graph

    plans = {"first": ce.Plan(), "second": ce.Plan.full(backend=interrupting), "third": ce.Plan()}
    with pytest.warns(ce.ExplorerWarning, match="cancelled"):
        found = ce.compare(waiting_workload(), plans, in_process=True, sampling_s=0)
    assert (list(found), list(found.failures)) == (["first"], ["second", "third"])


def test_inputs_that_the_model_rejects_are_one_error():
    workload = ce.Workload(waiting_stack(), ("text",))
    with pytest.raises(WorkloadError, match="nothing compiled"):
        ce.compare(workload, {"a": ce.Plan(), "b": ce.Plan()}, in_process=True)


@pytest.mark.parametrize(
    ("plans", "keywords", "error", "message"),
    [
        ({}, {}, PlanError, "one or more plans by name"),
        ([ce.Plan()], {}, PlanError, "one or more plans by name"),
        ({"a": ce.Plan(), "b": "full"}, {}, PlanError, "In the plan 'b'"),
        ({"a": ce.Plan(), "b": ce.Plan().compile("nowhere")}, {}, SelectorError, "In the plan 'b'"),
        ({"a": ce.Plan.full(backend="inductr")}, {}, BackendError, "Nearest: 'inductor'"),
        ({"a": ce.Plan()}, {"executor": "slurm"}, TrialError, '"local" or "ray"'),
        ({"a": ce.Plan()}, {"executor": "ray"}, TrialError, r"Call ray.init\(\) first"),
        ({"a": ce.Plan()}, {"executor": "ray", "in_process": True}, TrialError, "leave out in_process"),
    ],
)
def test_mistakes_are_refused_before_any_trial(plans, keywords, error, message, capfd):
    with pytest.raises(error, match=message):
        ce.compare(waiting_workload(), plans, **keywords)
    assert "[1/" not in capfd.readouterr().err
