"""A plan changes nothing of torch outside its own calls, and takes what `torch.compile` takes."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import compile_explorer as ce
from compile_explorer.errors import BackendError
from tests.models import CountingBackend
from tests.runtime.blocks import Block, rows, stack, states


def settings():
    modules = (torch._dynamo.config, torch._inductor.config, torch._functorch.config, torch.compiler.config)
    return [module.get_config_copy() for module in modules]


def test_training_under_a_plan_leaves_torchs_settings_and_the_order_of_its_cache(monkeypatch):
    model, switches = stack(), []
    stack().compile(backend="aot_eager")
    before = settings()
    monkeypatch.setattr(torch._C._dynamo.eval_frame, "_set_lru_cache", switches.append)
    with ce.apply(model, ce.Plan.regional(backend="aot_eager")) as applied:
        for count in (2, 3, 2):
            model(rows(count)).sum().backward()
        assert (settings(), switches) == (before, [])
    assert states(applied) == {"compiled": 1, "reused": 2}


class Cancels(Block):
    def forward(self, x):
        return (x + 1e8) - 1e8


@pytest.mark.slow
@torch.no_grad()
def test_a_kernel_built_with_unsafe_math_is_not_served_once_that_is_off():
    def result(is_unsafe):
        model = stack(Cancels)
        ce.apply(model, ce.Plan.regional(backend="inductor"))
        with torch._inductor.config.patch({"cpp.enable_unsafe_math_opt_flag": is_unsafe}):
            return model(rows(64))

    expected = stack(Cancels)(rows(64))
    assert not torch.equal(result(is_unsafe=True), expected)
    assert torch.equal(result(is_unsafe=False), expected)


PROGRAM = """
import torch, compile_explorer as ce
from tests.runtime.blocks import rows, stack, states
model = stack()
expected = model(rows())
applied = ce.apply(model, ce.Plan.regional(backend="aot_eager"))
torch.testing.assert_close(model(rows()), expected)
print(dict(states(applied)), applied.status()["layers.0"].notes)
"""


@pytest.mark.slow
def test_dynamos_precompile_cache_does_not_disturb_a_second_start(tmp_path):
    environment = os.environ | {"TORCH_CACHING_PRECOMPILE": "1", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    for _ in range(2):
        printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
        assert "{'compiled': 1, 'reused': 2}" in printed
        assert "precompile cache is not used" in printed


def test_an_inner_with_of_the_same_plan_leaves_the_outer_one_on():
    model, backend = stack(), CountingBackend()
    plan = ce.Plan.regional(backend=backend)
    with ce.apply(model, plan):
        with ce.apply(model, plan):
            model(rows())
        model(rows())
    model(rows())
    assert backend.calls == 6


class Scales(Block):
    scale = 2.0

    def forward(self, x):
        return self.linear(x) * self.scale


def test_a_guard_filter_decides_which_guards_are_kept(monkeypatch):
    def without_scale(guards):
        return ["scale" not in guard.name for guard in guards]

    model, backend = stack(Scales), CountingBackend()
    ce.apply(model, ce.Plan.regional(backend=backend, options={"guard_filter_fn": without_scale}))
    before = model(rows())
    monkeypatch.setattr(Scales, "scale", 3.0)
    assert_close(model(rows()), before)
    assert len(backend.graphs) == 1


def test_a_guard_filter_that_is_no_function_is_refused():
    with pytest.raises(BackendError, match="guard_filter_fn takes a function"):
        ce.apply(stack(), ce.Plan.regional(options={"guard_filter_fn": "all"}))


SHORT_LIVED_THREADS = """
import threading, time, compile_explorer as ce
from tests.runtime.blocks import rows, stack
model = stack()
applied = ce.apply(model, ce.Plan.regional(backend="eager", dynamic=False))
for count in range(1, 7):
    idle = [threading.Thread(target=time.sleep, args=[0.02]) for _ in range(12)]
    for threads in ([threading.Thread(target=model, args=[rows(count)])], idle):
        [thread.start() for thread in threads], [thread.join() for thread in threads]
print(applied.status()["layers.0"].graphs_built)
"""


@pytest.mark.slow
def test_each_compile_may_come_from_a_thread_that_ends_afterwards():
    assert subprocess.check_output([sys.executable, "-c", SHORT_LIVED_THREADS], text=True).strip() == "6"
