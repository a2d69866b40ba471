"""A result says what it was measured on and under, and a comparison heeds that."""

import copy
import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import FileError, TrialError
from compile_explorer.results.result_file import result_to_data
from compile_explorer.workloads.changed_settings import HIDDEN, changed_settings
from compile_explorer.workloads.model_identity import identify_model
from tests import planted
from tests.toys import TRACED, rows, stack, stack_workload

SCALARS = "torch._dynamo.config.capture_scalar_outputs"


def known(model=None, settings=None, **environment):
    old = planted.result(1, 2)
    return replace(
        old,
        model=identify_model(model or stack()),
        environment=replace(old.environment, settings=settings or {}, **environment),
    )


def newly_changed(before):
    return {name: value for name, value in changed_settings().items() if before.get(name, ...) != value}


def test_a_trial_records_the_callers_settings_and_none_of_its_own(measured, tmp_path):
    plain = measured(stack_workload(), ce.Plan.regional(backend="aot_eager", dynamo={"allow_rnn": True}))
    assert plain.environment.settings == changed_settings()
    with (
        torch._dynamo.config.patch(capture_scalar_outputs=True),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
    ):
        result = measured(stack_workload(), TRACED)
    changes = {SCALARS: True, "torch.backends.mkldnn.enabled": False}
    assert result.environment.settings == plain.environment.settings | changes
    assert f"{SCALARS} = True" in repr(result)
    assert result.model == plain.model == identify_model(stack())

    result.save(tmp_path / "result.json")
    assert ce.Result.load(tmp_path / "result.json") == result
    assert f"{SCALARS} is True, not torch's default" in repr(ce.Comparison({"a": plain, "b": result}))


@pytest.mark.slow
def test_environment_variables_count_and_paths_and_secrets_stay_out():
    variables = {
        "TORCHDYNAMO_CAPTURE_SCALAR_OUTPUTS": "1",
        "TORCHINDUCTOR_MAX_AUTOTUNE": "1",
        "TORCHINDUCTOR_FREEZING": "0",
        "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
        "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0",
        "TORCHINDUCTOR_CACHE_DIR": "/home/anna/cache",
        "TORCH_COMPILE_DEBUG_DIR": "/home/anna/debug",
        "TORCH_COMPILE_JOB_ID": "anna-1234",
        "TORCHINDUCTOR_API_TOKEN": "anna",
        "CXX": "/home/anna/bin/clang++",
        "CUDA_LAUNCH_BLOCKING": "1",
        "CI": "true",
    }
    code = f"import json, {changed_settings.__module__} as m; print(json.dumps(m.changed_settings()))"
    others = {name: value for name, value in os.environ.items() if not name.startswith(("TORCH", "PYTORCH"))}
    printed = subprocess.run(
        [sys.executable, "-c", code], env=others | variables, capture_output=True, check=True
    )
    assert json.loads(printed.stdout) == {
        SCALARS: True,
        "torch._inductor.config.max_autotune": True,
        "torch._inductor.config.fx_graph_cache": False,
        "torch._inductor.config.fx_graph_remote_cache": False,
        "torch._inductor.config.cpp.cxx": "clang++",
        "torch.compiler.config.job_id": HIDDEN,
        "CUDA_LAUNCH_BLOCKING": 1,
    }


def test_a_setting_that_was_put_back_is_no_change_and_code_is_recorded_by_name():
    before = changed_settings()
    passes = {
        "post_grad_custom_post_pass": known,
        "triton.cudagraphs": True,
        "aot_inductor.custom_op_libs": ["/a/b"],
    }
    with (
        torch._inductor.config.patch(passes),
        torch._dynamo.config.patch(reorderable_logging_functions={print}),
        torch._functorch.config.patch(activation_memory_budget=0.5),
        nn.attention.sdpa_kernel(
            [b for n, b in nn.attention.SDPBackend.__members__.items() if n != "MATH" and n != "ERROR"]
        ),
    ):
        assert newly_changed(before) == {
            "torch._inductor.config.post_grad_custom_post_pass": "known",
            "torch._inductor.config.triton.cudagraphs": True,
            "torch._inductor.config.aot_inductor.custom_op_libs": f"[{HIDDEN}]",
            "torch._dynamo.config.reorderable_logging_functions": "{print}",
            "torch._functorch.config.activation_memory_budget": 0.5,
            "torch.backends.cuda.math_sdp_enabled()": False,
        }
    assert changed_settings() == before


def test_a_models_identity_ignores_values_modes_caches_and_compiles():
    model = stack()
    identity = identify_model(model)
    nn.init.zeros_(next(model.parameters()))
    model.register_buffer("cache", torch.ones(3), persistent=False)
    with ce.apply(model.train(), ce.Plan.linked(backend="eager")):
        model(rows())
        assert identify_model(model) == identity
    assert identify_model(torch.compile(copy.deepcopy(model).to("meta"))) == identity


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (nn.Linear(4, 8), nn.Linear(4, 16)),
        (nn.Linear(4, 4), nn.Linear(4, 4).bfloat16()),
        (nn.ReLU(), nn.GELU()),
        (nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 3, stride=2)),
        (nn.MultiheadAttention(8, 2), nn.MultiheadAttention(8, 4)),
        (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), nn.Sequential(*[nn.Linear(4, 4)] * 2)),
    ],
)
def test_a_comparison_refuses_different_models(one, other):
    with pytest.raises(TrialError, match=r"different models.*'old' has Sequential with.*'new' has"):
        ce.Comparison(
            {
                "old": known(nn.Sequential(one)),
                "unknown": planted.result(1, 2),
                "new": known(nn.Sequential(other)),
            }
        )


@pytest.mark.parametrize("from_a_release", [False, True])
def test_a_saved_comparison_of_different_models_opens_says_so_and_names_no_best(from_a_release, tmp_path):
    old = planted.result(1, 2)
    fewer_blocks = replace(old, regions=dict(list(old.regions.items())[:1]))
    results = {"a": old, "b": fewer_blocks} if from_a_release else {"a": known(), "b": known(stack(32))}
    with pytest.raises(TrialError, match="different models"):
        ce.Comparison(results)
    data = json.loads(planted.SAMPLE.read_text()) | {
        "results": {n: result_to_data(r) for n, r in results.items()}
    }
    (file := tmp_path / "mixed.json").write_text(json.dumps(data))
    opened = ce.Comparison.load(file)
    assert dict(opened) == results
    assert "different models" in repr(opened)
    assert "is best" not in repr(opened)
    with pytest.raises(TrialError, match="different models"):
        opened.best(10**6)


def test_a_comparison_names_what_differs_and_what_is_unknown(tmp_path):
    alike = ce.Comparison({"a": known(settings={SCALARS: True}), "b": known(settings={SCALARS: True})})
    assert repr(alike).endswith(f"Measured with {SCALARS} = True.")
    mixed = ce.Comparison(
        {"old": planted.result(1, 2), "a": known(), "b": known(settings={SCALARS: True}, threads=64)}
    )
    assert "No model and no settings are on record for old" in repr(mixed)
    assert "b was measured under other conditions than a: threads is 64, not" in repr(mixed)
    mixed.save_csv(tmp_path / "table.csv")
    mixed.save_html(tmp_path / "report.html")
    for name in ("table.csv", "report.html"):
        assert all(
            word in (tmp_path / name).read_text("utf-8") for word in (SCALARS, "not recorded", "architecture")
        )


def test_quoted_settings_read_as_the_values_that_they_spell(tmp_path):
    result = known(settings={"on": True, "limit": 12, "share": 0.5, "name": "ATEN"})
    data = result_to_data(result)
    data["environment"]["settings"] = {
        name: str(value) for name, value in result.environment.settings.items()
    }
    (tmp_path / "result.json").write_text(json.dumps(data))
    assert ce.Result.load(tmp_path / "result.json") == result


def test_an_unknown_stays_unknown(tmp_path):
    old, file = planted.result(1, 2), tmp_path / "comparison.json"
    assert (old.model, old.environment.settings) == (None, None)
    assert "not recorded" in repr(old)
    results = {"old": old, "new": known()}
    ce.Comparison(results).save(file)
    assert dict(ce.Comparison.load(file)) == results
    data = json.loads(file.read_text())
    del data["results"]["new"]["model"]
    file.write_text(json.dumps(data))
    with pytest.raises(FileError, match=r"lacks 'results\.new\.model'"):
        ce.Comparison.load(file)
