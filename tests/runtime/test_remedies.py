"""Each break says what to do about it, and offers a plan only where a trace shows that the break goes."""

import gc
import logging
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

import compile_explorer as ce

SCALARS = {"capture_scalar_outputs": True}
_library = torch.library.Library("remedies", "DEF")
_library.define("opaque(Tensor x) -> Tensor")
_library.impl("opaque", lambda x: x + 1, "CPU")
log = logging.getLogger(__name__)


class Block(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.linear, self.middle = nn.Linear(4, 4), middle

    def forward(self, x):
        return self.middle(self.linear(x)).relu()


def scaled(x):
    return x * x.max().item()


def masked(x):
    return x + x[x > 0].sum()


def counted_then_tested(x):
    number = (x > 0).sum().item()
    return x if number > 1 else -x


def printed_then_scaled(x):
    print("halfway")
    x = x.sin()
    return x * x.max().item()


def hooked():
    inner = nn.Linear(4, 4)
    inner.register_forward_hook(lambda module, args, output: log.debug("ran"))
    return inner


def quantised():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))


def run(model, plan, calls=1):
    with ce.apply(model, plan) as applied, torch.no_grad():
        outputs = [model(torch.linspace(-1, 2, 8).view(2, 4)) for _ in range(calls)]
    return applied.status(), outputs[-1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    ("middle", "kind", "words"),
    [
        (lambda: lambda x: x if x.sum() > 0 else -x, "branch", "torch.where"),
        (lambda: lambda x: (print(end=""), x)[1], "logging", "change what you see"),
        (lambda: lambda x: torch.from_numpy(np.unwrap(x.numpy())), "numpy", "numpy"),
        (lambda: lambda x: torch.ops.remedies.opaque(x), "operator", "register_fake"),
        (hooked, "logging", "in a hook"),
        (quantised, "quantised", "torchao"),
    ],
)
def test_each_kind_of_break_has_its_own_remedy(middle, kind, words):
    found = run(Block(middle()), ce.Plan.full(backend="eager"))[0][""].breaks[0]
    assert (found.kind, found.remedy.plan) == (kind, None)
    assert words in found.remedy.text


@pytest.mark.parametrize(("middle", "kind"), [(scaled, "scalar"), (masked, "shape")])
def test_a_remedys_plan_keeps_the_rules_and_mends_the_break(middle, kind):
    model = nn.Sequential(*(Block(middle) for _ in range(3)))
    plan = ce.Plan.regional(backend="aot_eager", recompile_limit=3).eager("2")
    statuses, expected = run(model, plan)
    [found] = statuses["1"].breaks
    dynamo = dict.fromkeys(found.remedy.settings, True)
    assert (found.kind, any("config" in hint for hint in found.remedy.hints)) == (kind, True)
    assert found.remedy.plan == ce.Plan.regional(backend="aot_eager", recompile_limit=3, dynamo=dynamo).eager(
        "2"
    )
    statuses, output = run(model, found.remedy.plan)
    assert [status.state for status in statuses.values()] == ["compiled", "reused"]
    torch.testing.assert_close(output, expected)


def test_a_setting_that_only_moves_the_break_is_not_offered():
    [found] = run(Block(counted_then_tested), ce.Plan.full(backend="eager"))[0][""].breaks
    assert found.remedy.plan is None
    assert "still breaks at `return x if number > 1 else -x`" in found.remedy.text


def test_the_trace_runs_nothing_waits_for_the_steps_end_and_keeps_nothing_alive(capsys):
    model, inside, x = Block(printed_then_scaled), [], torch.ones(2, 4)
    with ce.apply(model, ce.Plan.full(backend="eager")) as applied:
        hook = model.register_forward_hook(lambda *_: inside.append(applied.status()[""].breaks[1].remedy))  # noqa: F821
        model(x)
        hook.remove()
        given, x = weakref.ref(x), None
        gc.collect()
        assert given() is None
        state, compilations = torch.get_rng_state(), applied.compilations
        after = applied.status()[""].breaks[1].remedy
    assert (inside[0].plan, after.plan) == (None, ce.Plan.full(backend="eager", dynamo=SCALARS))
    assert capsys.readouterr().out == "halfway\n"
    assert torch.equal(state, torch.get_rng_state())
    assert compilations == applied.compilations
    alive = weakref.ref(model)
    del model, applied
    gc.collect()
    assert alive() is None


def test_a_models_output_is_copied_without_its_tensors():
    def through_an_output(x):
        output = BaseModelOutput(last_hidden_state=x.sin())
        hold(output)
        return x * output.last_hidden_state.max().item()

    model, held = Block(through_an_output), []
    hold = torch.compiler.disable(lambda output: held.append(weakref.ref(output.last_hidden_state)))
    with ce.apply(model, ce.Plan.full(backend="eager")) as applied, torch.no_grad():
        model(torch.ones(2, 4))
    gc.collect()
    assert held[0]() is None
    assert applied.status()[""].breaks[-1].remedy.plan == ce.Plan.full(backend="eager", dynamo=SCALARS)


def test_a_compiled_function_gets_a_plan_for_functions():
    function = ce.compile_function(scaled, backend="eager")
    function(torch.ones(3))
    assert function.status().breaks[0].remedy.plan == ce.Plan().compile_functions(
        backend="eager", dynamo=SCALARS
    )


def test_a_partial_region_says_how_much_runs_eager(monkeypatch):
    def looping(x):
        for _ in range(2):
            x = x.sin()
            tick()
        return x

    now = [0.0]
    tick = torch.compiler.disable(lambda: now.append(now[-1] + 3))

    def backend(graph, inputs):
        return lambda *given: (now.append(now[-1] + 1), graph(*given))[1]

    monkeypatch.setattr("compile_explorer.runtime.region.perf_counter", lambda: now[-1] + 1)
    monkeypatch.setattr("compile_explorer.runtime.compiling.compiled_graph.perf_counter", lambda: now[-1] + 1)
    status = run(Block(looping), ce.Plan.full(backend=backend), calls=2)[0][""]
    assert status.eager_share == pytest.approx(6 / 8)
    assert status.reason.endswith("looping eager.")


def test_checks_and_results_show_and_keep_remedies(tmp_path):
    workload = ce.Workload(nn.Sequential(Block(scaled), Block(scaled)), torch.ones(2, 4))
    plan, mended = (
        ce.Plan.regional(backend="aot_eager"),
        ce.Plan.regional(backend="aot_eager", dynamo=SCALARS),
    )
    report = ce.check(workload, plan, in_process=True)
    assert report.regions["1"].breaks[0].remedy.plan == mended
    assert "traced with that" in " ".join(str(report).split())
    report.save(baseline := tmp_path / "ok.json")
    assert "traced with that" in baseline.read_text()
    baseline.write_text(baseline.read_text().replace("traced with that", "reworded"))
    ce.check(workload, plan, baseline=baseline, in_process=True).require()

    result = ce.measure(workload, plan, in_process=True, sampling_s=0.05, warm_compile=False)
    result.save(tmp_path / "result.json")
    loaded = ce.Result.load(tmp_path / "result.json")
    assert loaded.regions["0"].breaks[0].remedy == result.regions["0"].breaks[0].remedy
    assert loaded.regions["0"].breaks[0].remedy.plan == mended
    assert "outside the graphs" in " ".join(str(loaded).split())
