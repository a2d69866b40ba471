"""The split of a step by kind of work, and what follows from it: the ceiling, the advice and a verdict's reason."""

import re
import time
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import compile_explorer as ce
from compile_explorer.present.markup import as_html
from compile_explorer.results.forecast import Findings, LibraryRate, advise
from compile_explorer.results.work_kinds import KINDS, ceiling_of, removable_ms
from compile_explorer.runtime.status import RegionStatus
from tests import planted
from tests.models import build, tokens


def profiled(*arguments, plan=None, **keywords):
    return ce.profile(ce.Workload(*arguments, **keywords), plan, in_process=True, progress=False)


def parts(**milliseconds):
    return dict.fromkeys(KINDS, 0.0) | milliseconds


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("kind", ["forward", "train"])
def test_each_module_is_charged_its_own_kind_of_work_and_operations_are_counted(kind, monkeypatch):
    monkeypatch.setattr("torch._dynamo.convert_frame._compile", pytest.fail)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, stride=2, padding=1),
        nn.ConvTranspose2d(4, 4, 2, stride=2),
        nn.Linear(16, 8),
        Calling(lambda x: functional.scaled_dot_product_attention(x, x, x)),
        nn.LayerNorm(8),
        Calling(lambda x: torch.cat([x, x])),
        nn.Flatten(),
    )
    x = torch.ones(2, 2, 16, 16)
    found = profiled(model, x, kind, **({"loss": torch.sum} if kind == "train" else {}))

    own = [{k for k, ms in found.eager[str(at)].parts.items() if ms} - {"overhead"} for at in range(7)]
    expected = ["convolutions", "convolutions", "products", "attention", "elementwise", "copies", None]
    if kind == "forward":
        assert own == [{name} - {None} for name in expected]
    for name in KINDS[:3]:  # With the backward's kernels, which run outside the module's range.
        spent_ms = sum(found.eager[str(at)].parts[name] for at in range(7) if expected[at] == name)
        assert spent_ms == pytest.approx(found.parts[name], rel=0.1)
    assert sum(found.parts.values()) == pytest.approx(found.eager_step_ms)
    assert 1 < found.eager["4"].ceiling < found.eager[""].ceiling <= found.ceiling
    with FlopCounterMode(display=False) as counter:
        output = model[:3](x)
        if kind == "train":
            output.sum().backward()
    spent_ms = found.parts["products"] + found.parts["convolutions"]
    assert found.library_rate.gflops * spent_ms * 1e6 == pytest.approx(counter.get_total_flops())


def test_generation_has_its_first_token_apart_and_alike_layers_rolled_up():
    model = build("llama", num_hidden_layers=2)
    found = profiled(model, {"input_ids": tokens(), "max_new_tokens": 4}, "generate")

    for kind in KINDS:
        assert found.first_token[kind] + 3 * found.later_token[kind] == pytest.approx(found.parts[kind])
    assert 0 < found.first_token["products"] < found.parts["products"]
    assert found.ceiling == pytest.approx(found.eager[""].ceiling)  # No plan reaches the loop of generate.
    mlps = found.layers["model.layers.*.mlp"]
    assert (mlps.paths, mlps.eager.calls) == (("model.layers.0.mlp", "model.layers.1.mlp"), 8)
    assert mlps.eager.share == pytest.approx(sum(found.eager[path].share for path in mlps.paths))
    assert "later token" in repr(found)


class SlowOptimizer(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        time.sleep(0.05)


@pytest.mark.timed
def test_python_raises_the_ceiling_unless_it_is_the_optimizers():
    waiting = profiled(planted.waiting_stack(), torch.ones(2, 8))
    assert waiting.ceiling > 5
    assert (waiting.advice[0].kind, waiting.advice[0].plan) == ("link", ce.Plan.linked())

    training = profiled(nn.Linear(8, 8), torch.ones(8), "train", loss=torch.sum, optimizer=SlowOptimizer)
    assert training.ceiling < 1.25
    assert [entry.kind for entry in training.advice] == ["fuse_optimizer", "stay_eager"]


@pytest.mark.parametrize(
    ("step", "others", "kinds", "plan"),
    [
        (parts(products=9, overhead=1), {}, ["stay_eager", "lower_precision"], ce.Plan()),
        (parts(products=0.02, overhead=0.05), {}, ["stay_eager"], ce.Plan()),
        (
            parts(products=9, overhead=1),
            {"rate": LibraryRate(30, 100)},
            ["pack_weights", "stay_eager", "lower_precision"],
            ce.Plan.linked(freeze_weights=True),
        ),
        (
            parts(products=9, overhead=1),
            {"rate": LibraryRate(30, 100), "is_full_precision": False},
            ["stay_eager"],
            ce.Plan(),
        ),
        (
            parts(products=9, overhead=1),
            {"rate": LibraryRate(30, 100), "has_backward": True},
            ["stay_eager", "lower_precision"],
            ce.Plan(),
        ),
        (parts(products=2, elementwise=7, overhead=1), {}, ["fuse", "fuse"], ce.Plan.regional()),
        (parts(products=2, overhead=8), {"blocks": None}, ["link"], ce.Plan.full()),
        (
            parts(products=2, overhead=8),
            {"device_type": "cuda"},
            ["cuda_graphs", "link", "fuse"],
            ce.Plan.linked(mode="reduce-overhead"),
        ),
    ],
)
def test_the_advice_follows_from_what_bounds_the_step(step, others, kinds, plan):
    ceiling = ceiling_of(sum(step.values()), removable_ms(step))
    usual = {"blocks": step, "optimizer": None, "rate": None, "device_type": "cpu", "is_full_precision": True}
    advice = advise(
        Findings(parts=step, ceiling=ceiling, **usual | {"has_backward": False} | others, generates=False)
    )
    assert ([entry.kind for entry in advice], advice[0].plan) == (kinds, plan)


@pytest.mark.parametrize(
    ("planned", "changes", "then"),
    [
        (parts(products=8, overhead=1), {}, "89% of what is left is matrix products"),
        (parts(products=8, overhead=5), {}, "ce.Plan.linked()"),
        (parts(products=8, overhead=5), {"plan": ce.Plan.linked()}, "a larger batch"),
        (parts(products=12, overhead=5), {}, "4 ms longer than eager's"),
        (parts(products=8, overhead=5), {"regions": {"a": RegionStatus("a", "partial")}}, "starting with a"),
        (parts(products=8, overhead=5), {"matches_eager": False}, "ce.blame"),
        (None, {}, "ce.profile"),
    ],
)
def test_the_reason_is_two_sentences_of_which_the_second_follows_from_what_is_left(planned, changes, then):
    fields = {"parts": planned, "eager_parts": parts(products=8, elementwise=1, overhead=1)}
    fields["regions"] = {"a": RegionStatus("a", "compiled", backend="inductor")}
    result = planted.result(1, 1.1, **fields | changes)

    first, second = re.split(r"(?<=\.) ", result.why)
    assert then in second
    assert ("matrix products, 80% of the eager step, went from 8 ms to" in first) == bool(planned)
    assert result.why in repr(result)
    assert ('title="matrix products"' in as_html(result.document())) == bool(planned)


@pytest.mark.slow
def test_a_trial_sees_inductors_kernels_and_the_phases_of_its_compile(measured, tmp_path):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(2)))
    result = measured(ce.Workload(model, torch.ones(4, 8)), ce.Plan.regional(backend="inductor"))

    assert sum(result.parts.values()) == pytest.approx(result.step_ms)
    assert sum(result.eager_parts.values()) == pytest.approx(result.eager_step_ms)
    assert {kind for kind, ms in result.parts.items() if ms} == {"products", "elementwise", "overhead"}
    phases = result.compile_phases
    assert sum(phases.values()) == pytest.approx(result.compile_s)
    assert all(phases[name] > 0 for name in ("tracing", "autograd", "lowering", "compiler"))
    assert result.regions["0"].calls == len(result.samples) + 3  # The profiled steps count in no figure.
    result.save(tmp_path / "result.json")
    assert ce.Result.load(tmp_path / "result.json").why == result.why != replace(result, parts=None).why


def test_the_warm_up_batches_alone_build_every_graph(capfd):
    model, plan = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), ce.Plan.regional(backend="eager")
    batches = [torch.ones(rows, 8) for rows in (4, 4, 6, 9, 1, 5)]
    workload = ce.Workload(model, batches=batches)
    result = ce.measure(workload, plan, sampling_s=0, warm_compile=False, in_process=True)
    assert result.warm_up_batches == (0, 2, 4)
    assert capfd.readouterr().err == ""  # Kineto has printed nothing.

    def serve(warm_up):
        torch.compiler.reset()
        served = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        with ce.apply(served, plan) as applied, torch.no_grad():
            for index in warm_up:
                served(batches[index])
            with applied.frozen():
                for batch in batches:
                    served(batch)

    serve(result.warm_up_batches)
    with pytest.raises(ce.errors.CompileError, match="frozen"):
        serve(result.warm_up_batches[:-1])


def test_a_trial_leaves_the_users_own_profiler_running():
    workload = ce.Workload(nn.Linear(8, 8), torch.ones(8))
    with torch.profiler.profile() as profiler:
        result = ce.measure(workload, ce.Plan(), sampling_s=0, in_process=True)
        torch.ones(2).cosh()
    assert "aten::cosh" in {event.name for event in profiler.events()}
    assert "not split" in result.why
