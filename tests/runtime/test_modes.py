"""A call that a graph cannot serve gives eager's result, says why, and costs the next call nothing."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import compile_explorer as ce
from tests.models import CountingBackend
from tests.runtime.blocks import Block, Stack, gradients, rows, stack, states


class DoublesTanh(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (
            function(*args, **kwargs or {}) * 2
            if "tanh" in function.__name__
            else function(*args, **kwargs or {})
        )


def tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


def under(context):
    def call(model, x):
        with context():
            return model(x)

    return call


SPECIAL_CALLS = {
    "vmap": (lambda model, x: torch.vmap(model)(x), "torch.func"),
    "grad": (lambda model, x: torch.func.grad(lambda x: model(x).sum())(x), "torch.func"),
    "jacrev": (lambda model, x: torch.func.jacrev(model)(x), "torch.func"),
    "jvp": (lambda model, x: torch.func.jvp(model, (x,), (x,)), "torch.func"),
    "dual tensors": (tangent, "forward-mode"),
    "export": (lambda model, x: torch.export.export(model, (x,)).module()(x), "torch.export"),
    "make_fx": (lambda model, x: make_fx(model)(x)(x), "tracer"),
    "a function mode": (under(DoublesTanh), "DoublesTanh"),
    "a forced backend": (under(lambda: torch.compiler.set_stance(force_backend="eager")), "force_backend"),
}


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("name", SPECIAL_CALLS)
def test_a_special_call_gives_eagers_result_and_the_next_is_compiled(name, is_warm):
    call, cause = SPECIAL_CALLS[name]
    model, reference, backend = stack(), stack(), CountingBackend("aot_eager")
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    if is_warm:
        model(rows())
    assert_close(call(model, rows().detach()), call(reference, rows().detach()))
    assert all(s.state == "no_graph" and cause in s.reason for s in applied.status().values())
    assert_close(model(rows()), reference(rows()))
    assert (len(backend.graphs), backend.calls) == (1, 3 + 3 * is_warm)
    assert states(applied) == {"compiled": 1, "reused": 2}
    assert all(s.eager_calls == 1 and cause in s.reason for s in applied.status().values())


def test_strict_export_traces_through_the_plan():
    model, backend = stack(), CountingBackend()
    expected = model(rows())
    ce.apply(model, ce.Plan.regional(backend=backend))
    assert_close(torch.export.export(model, (rows(),), strict=True).module()(rows()), expected)
    model(rows())
    assert backend.calls == 3


def test_a_default_device_is_a_function_mode_that_leaves_regions_compiled():
    model, backend, x = stack(), CountingBackend(), rows()
    ce.apply(model, ce.Plan.regional(backend=backend))
    with torch.device("cpu"):
        model(x)
    assert backend.calls == 3


def test_a_global_hook_that_makes_compiling_fail_costs_nothing_once_it_is_gone():
    model = stack()
    applied = ce.apply(model, ce.Plan.regional(backend="aot_eager"))
    with torch.nn.modules.module.register_module_forward_hook(lambda _, __, output: output.contiguous()):
        assert_close(model(rows()), stack()(rows()))
    model(rows())
    assert all(status.ran_compiled for status in applied.status().values())


def test_a_region_that_ran_mostly_eager_is_partial():
    model = stack()
    applied = ce.apply(model, ce.Plan.regional(backend="eager"))
    for _ in range(4):
        torch.vmap(model)(rows())
    model(rows())
    assert states(applied) == {"partial": 3}
    assert "4 of its 5 calls ran eager" in applied.status()["layers.0"].reason


def on_linear(change):
    return lambda module, *values: change(*values) if isinstance(module, nn.Linear) else None


GLOBAL_HOOKS = {
    "forward": lambda: modules.register_module_forward_hook(on_linear(lambda inputs, output: output * 2)),
    "pre": lambda: modules.register_module_forward_pre_hook(on_linear(lambda inputs: (inputs[0] + 1,))),
    "backward": lambda: modules.register_module_full_backward_hook(
        on_linear(lambda into, out: (into[0] * 3,))
    ),
}


@pytest.mark.parametrize("kind", GLOBAL_HOOKS)
def test_a_global_hook_counts_from_when_it_is_added_until_it_is_removed(kind, monkeypatch):
    def step(model):
        model.zero_grad()
        output = model(rows())
        output.sum().backward()
        return output, gradients(model)

    monkeypatch.setattr(modules, "_global_is_full_backward_hook", None)
    model, reference, backend = stack(), stack(), CountingBackend("aot_eager")
    ce.apply(model, ce.Plan.regional(backend=backend))
    step(model)
    for _ in range(2):
        with GLOBAL_HOOKS[kind]():
            assert_close(step(model), step(reference))
    built, calls = len(backend.graphs), backend.calls
    assert_close(step(model), step(reference))
    assert (len(backend.graphs), backend.calls) == (built, calls + 3)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_bad_data_in_a_graph_that_writes_to_buffers_is_the_users_error(backend):
    model = nn.Sequential(nn.Embedding(4, 4), nn.BatchNorm1d(4))
    applied = ce.apply(model, ce.Plan.full(backend=backend))
    model(torch.tensor([1, 2]))
    with pytest.raises(IndexError):
        model(torch.tensor([1, 9]))
    model(torch.tensor([1, 2]))
    assert (states(applied), model[1].num_batches_tracked) == ({"compiled": 1}, 2)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_bad_data_inside_a_mode_leaves_that_mode(backend):
    class LooksUp(nn.Embedding):
        def forward(self, ids):
            with torch.no_grad(), torch.autocast("cpu"):
                return super().forward(ids)

    model = LooksUp(4, 4)
    ce.apply(model, ce.Plan.full(backend=backend))
    model(torch.tensor([1]))
    with pytest.raises(IndexError):
        model(torch.tensor([9]))
    assert (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == (True, False)


@pytest.mark.parametrize("when_compiling", [True, False])
def test_an_error_in_a_watcher_is_raised_as_it_is_and_costs_no_graph(when_compiling):
    model, backend = Stack([Block()]), CountingBackend()
    applied = ce.apply(model, ce.Plan().compile("layers", backend=backend))
    applied.watch(lambda status, compiling: compiling == when_compiling and 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(rows())
    model(rows())
    assert (states(applied), len(backend.graphs), backend.calls) == ({"compiled": 1}, 1, 2)
