"""A torch whose private parts have moved gets a refusal, and never a trial of another program."""

import pytest
import torch

import compile_explorer as ce
from compile_explorer.errors import TrialError
from compile_explorer.torch_private.measuring.probes import require_known_torch
from tests.toys import CallJob, stack_workload


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (
            lambda patch: patch.delattr("torch.nn.modules.module._global_backward_hooks"),
            "_global_backward_hooks",
        ),
        (
            lambda patch: patch.setattr("torch._dynamo.mark_dynamic", lambda t, d: setattr(t, "_f", d)),
            "mark_dynamic",
        ),
        (
            lambda patch: patch.setattr(torch, "compile", lambda f, backend: lambda x: f(x)),
            "cannot be set aside",
        ),
        (
            lambda patch: patch.setattr(type(torch._dynamo.config), "_get_dict", None),
            "settings cannot be read",
        ),
    ],
)
def test_a_trial_is_refused_where_torch_has_changed(change, problem):
    workload = stack_workload()
    require_known_torch.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        change(patch)
        with pytest.raises(TrialError, match=f"{problem}.*install one of those"):
            ce.measure(workload, ce.Plan(), sampling_s=0, in_process=True)


def test_the_settings_of_torch_compiler_and_of_symbolic_shapes_reach_the_worker(session):
    from torch.fx.experimental import _config as shapes

    session.workload = stack_workload()
    with torch.compiler.config.patch(dynamic_sources="L['x']"), shapes.patch(use_duck_shape=False):
        job = CallJob(lambda _: (torch.compiler.config.dynamic_sources, shapes.use_duck_shape))
        assert session.start(job).wait() == ("L['x']", False)
