"""A trial repeats its lengths, so it must not pass off replays as what a growing cache would get."""

import pytest

import compile_explorer as ce
from compile_explorer.trials.tuner.candidates import default_candidates, left_out
from compile_explorer.worker.jobs.block_jobs import Survey
from compile_explorer.worker.stepping.cache_growth import RECORDS_EACH_LENGTH
from tests.models import build, tokens


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_result_says_when_each_length_was_recorded(cache, recorder, monkeypatch):
    monkeypatch.setattr(
        type(recorder), "__reduce__", lambda self: "recorder"
    )  # The trial must not get a copy.
    inputs = {"input_ids": tokens(), "max_new_tokens": 6, "cache_implementation": cache}
    workload = ce.Workload(build("llama", num_hidden_layers=2), inputs, kind="generate")
    plan = ce.Plan.regional(backend="cudagraphs")
    result = ce.measure(workload, plan, sampling_s=0, warm_compile=False, in_process=True)
    assert result.matches_eager
    assert (RECORDS_EACH_LENGTH in result.notes) == (cache == "dynamic")
    recorded = sum(status.cuda_graphs.recorded for status in result.regions.values())
    assert recorded >= 6 if cache == "dynamic" else recorded == 2


def test_tune_leaves_cuda_graphs_out_where_the_cache_grows():
    survey = Survey(1.0, 0, "cuda:0", ("inductor",), ("full",), (), cache_grows=True)
    assert [settings.mode for settings in default_candidates(survey)] == [None, "max-autotune-no-cudagraphs"]
    assert RECORDS_EACH_LENGTH in left_out(survey)[0]
